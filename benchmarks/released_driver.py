"""The driver of `peers.Released`, which starts it with an earlier commit on its path and sends its orders."""

import os
import pickle
import sys

from peers import Coded

import coded_exec as ce

answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # Ray prints too
n, log = int(sys.argv[1]), sys.argv[2]
with ce.Cluster(n, log=log) as cluster:
    peer = Coded(cluster, n)
    answer = peer.pids
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        if not sys.stdin.buffer.peek(1):
            break
        method, *arguments = pickle.load(sys.stdin.buffer)
        answer = getattr(peer, method)(*arguments)
