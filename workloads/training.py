"""Trains a network with BatchNorm and dropout on the digits, twice, and evaluates it on held-out rows.

In the second run one worker is stopped, the training is resumed from a checkpoint, and another worker is killed. Its
weights must be those of the first run, bit for bit. It needs the extras: pip install '.[torch,workloads]'
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import common
import psutil
from sklearn import datasets

try:
    import torch
except ImportError:
    sys.exit("error: this needs PyTorch. Install it with: pip install torch")

from torch import nn

from coded_exec.torch import DataParallel

TRAINING_ROWS, BATCH_SIZE = 1500, 150


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def loss(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def correct(model, batch):
    images, labels = batch
    return (model(images).argmax(dim=1) == labels).sum().item()


def train(data, steps, checkpoint=None, before_step=lambda step: None):
    """Goes on from the checkpoint, if there is one, until `steps` are done."""
    model, first = network(), 0
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    parallel = DataParallel(model, data, loss, batch_size=BATCH_SIZE)
    for step in range(first, steps):
        before_step(step)
        optimizer.zero_grad()
        parallel.backward(step)
        optimizer.step()
        if checkpoint and ((step + 1) % parallel.steps_per_epoch == 0 or step + 1 == steps):
            save(checkpoint, model=model.state_dict(), optimizer=optimizer.state_dict(), step=step + 1)
    return model, parallel


def save(checkpoint, **state):
    """The step's number decides the batches and the dropout, so no random state has to be saved."""
    torch.save(state, unfinished := checkpoint.with_suffix(".tmp"))
    unfinished.replace(checkpoint)  # so that a crash while saving leaves the previous checkpoint whole


@contextlib.contextmanager
def disturbing(cluster, steps):
    """Yields what to call before each step."""
    stopped, killed = (psutil.Process(worker.pid) for worker in cluster.workers[:2])
    try:
        yield lambda step: {steps // 3: stopped.suspend, 2 * steps // 3: killed.kill}.get(step, int)()
    finally:
        stopped.resume()


@common.plain_errors()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=common.count, default=4, help="at least 3 (default: %(default)s)")
    parser.add_argument("--steps", type=common.count, default=150, help="at least 3 (default: %(default)s)")
    parser.add_argument("--log", help="append each job's record to this file")
    # A Ray of its own, since the workers that it stops and kills must be on this machine.
    parser.set_defaults(address="local")
    args = parser.parse_args(argv)
    if min(args.workers, args.steps) < 3:
        raise ValueError("to lose two workers on the way, it needs at least 3 --workers and 3 --steps")
    images, labels = map(torch.from_numpy, datasets.load_digits(return_X_y=True))
    images, times = (images / 16).float(), {}
    held_out = images[TRAINING_ROWS:], labels[TRAINING_ROWS:]

    with common.start(args) as cluster, tempfile.TemporaryDirectory() as folder:
        samples = images[:TRAINING_ROWS], labels[:TRAINING_ROWS]
        data = cluster.scatter(samples, tolerate=2, parts=args.workers, name="digits")
        train(data, 2)  # PyTorch's first call is slow
        with common.timed(times, "undisturbed"):
            expected, _ = train(data, args.steps)
        checkpoint = Path(folder, "checkpoint.pt")
        with disturbing(cluster, args.steps) as disturb, common.timed(times, "disturbed"):
            train(data, args.steps // 2, checkpoint, disturb)
            model, parallel = train(data, args.steps, checkpoint, disturb)
        print("The last step was summed by workers", cluster.records[-1].used)
        found = parallel.evaluate(correct, cluster.scatter(held_out, name="held out"))

    if not all(map(torch.equal, model.state_dict().values(), expected.state_dict().values())):
        sys.exit("error: wrong answer. The weights differ from those of the undisturbed run.")
    print(f"The weights are the same bit for bit. {found} of {len(held_out[1])} held-out digits are right.")
    here = correct(model.eval(), held_out)
    common.check({"evaluation": found}, lambda ours: abs(ours - here), 0, "one process")


if __name__ == "__main__":
    main()
