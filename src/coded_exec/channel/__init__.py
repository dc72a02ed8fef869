"""Carries tasks from the master to its workers, and their replies back.

A Ray actor call costs about a millisecond, which is more than a whole small job. So by default the master keeps a
socket of its own to each worker: the direct transport. The Ray transport carries the same messages in actor calls,
for clusters where no port can be opened. The master's end of either is a `Transport`, and a worker's is a `Port`.

    master                                         worker
    DirectTransport -- Link ==== socket ==== Link -- SocketPort
    RayTransport ----------- actor calls ----------- CallPort

A task and its reply travel like this on the direct transport:

1. Beforehand, the worker was sent an `Invitation` through Ray, and connected with it (handshake.py).
2. `DirectTransport.run` (direct.py) turns the task into a `RunFrame`, and packs it (frames.py). A small argument
   follows the frame. A larger one is put in shared memory once for each node (slots.py), and the frame points to it.
3. `flush` writes the bytes to the worker's socket (link.py).
4. `SocketPort.receive` (ports.py) parses them, and hands the frame and its argument to the worker's loop. A small
   product that repeats an earlier one is answered on the spot instead (fast_path.py).
5. The worker sends `PiecesFrame`s with its results, unless a `StopFrame` gets there first.
6. `DirectTransport.poll` reads them, and calls the master's `Listener`.

On several hosts, large values pass between the workers themselves. Each process then also has a hub (hub.py), and each
worker's hub has a second link to the master (worker_hub.py).

Only frames and numeric arrays cross a socket, so nothing is ever unpickled from one. Functions, resident data and
exceptions go through Ray.

Start with frames.py, which defines the messages, and then read transport.py.
"""
