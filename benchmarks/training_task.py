"""The model and data of training.py. As a script it is one rank of DistributedDataParallel."""

import itertools
import os
import sys

import torch
from timing import times
from torch import distributed, nn

ROWS, BATCH_SIZE = 19_200, 192


def network(width):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(128, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def samples():
    torch.manual_seed(1)
    return torch.randn(ROWS, 128), torch.randint(10, [ROWS])


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def serve(store, width, ranks, rank):
    """Answers each number on standard input with the times of that many steps."""
    # Only the hosts of network.py, which have no route out, name another interface.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get(
        "BENCH_INTERFACE", "lo0" if sys.platform == "darwin" else "lo"
    )
    torch.set_num_threads(1)  # as torchrun sets it
    distributed.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    model, (features, labels) = nn.parallel.DistributedDataParallel(network(width)), samples()
    optimizer = torch.optim.Adam(model.parameters())
    # Plain indexing, since a DataLoader would slow DDP down.
    batches = itertools.cycle(torch.randperm(ROWS)[rank::ranks].split(BATCH_SIZE // ranks))

    def step():
        rows = next(batches)
        optimizer.zero_grad()
        loss(model, (features[rows], labels[rows])).backward()
        optimizer.step()

    for line in sys.stdin:
        print(*times(step, int(line)), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    serve(sys.argv[1], *map(int, sys.argv[2:]))
