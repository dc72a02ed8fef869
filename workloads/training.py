"""Trains a small PyTorch network on the digits, once undisturbed and once with a worker stopped and another killed.

The weights must be the same bit for bit, and the losses must match training in one process.
It needs the extra: pip install '.[torch,workloads]'
"""

import argparse
import contextlib
import sys

import common
import numpy as np
import psutil
from sklearn import datasets

import coded_exec as ce

try:
    import torch
except ImportError:
    sys.exit("error: this needs PyTorch. Install it with: pip install torch")

RATE, BATCHES = 0.5, 4


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))


def load(part):
    """Runs once on each holder of the part. This is where it would move to a device."""
    return network(), *map(torch.tensor, part)


def batch(numbers, step):
    """It depends on the step alone, so every copy of a part picks the same samples."""
    return numbers % BATCHES == step % BATCHES


def gradient(part, weights, step):
    model, images, labels, numbers = part
    chosen = batch(numbers, step)
    own = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    scores = torch.func.functional_call(model, own, images[chosen])
    loss = torch.nn.functional.cross_entropy(scores, labels[chosen], reduction="sum")
    loss.backward()
    return loss.item(), int(chosen.sum()), {name: tensor.grad.numpy() for name, tensor in own.items()}


def train(data, steps, before_step=lambda step: None):
    weights, losses = {name: tensor.numpy() for name, tensor in network().state_dict().items()}, []
    for step in range(steps):
        before_step(step)
        loss, count, slopes = data.sum(gradient, weights, step)
        weights = {name: array - RATE / count * slopes[name] for name, array in weights.items()}
        losses.append(loss / count)
    return weights, losses


def train_here(samples, steps):
    """The oracle: PyTorch's own optimiser, on whole minibatches."""
    model, images, labels, numbers = load(samples)
    optimiser, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(steps):
        chosen = batch(numbers, step)
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images[chosen]), labels[chosen])
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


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
    args = parser.parse_args(argv)
    if min(args.workers, args.steps) < 3:
        raise ValueError("to lose two workers on the way, it needs at least 3 --workers and 3 --steps")
    images, labels = datasets.load_digits(return_X_y=True)
    samples, times = ((images / 16).astype(np.float32), labels, np.arange(len(labels))), {}

    # A Ray of its own, since the workers that it stops and kills must be on this machine.
    with ce.Cluster(args.workers, address="local", log=args.log) as cluster:
        data = cluster.scatter(samples, tolerate=2, load=load, name="digits")
        train(data, 2)  # PyTorch's first call is slow
        with common.timed(times, "undisturbed"):
            expected, _ = train(data, args.steps)
        with disturbing(cluster, args.steps) as disturb, common.timed(times, "disturbed"):
            weights, losses = train(data, args.steps, disturb)
        print("The last step was summed by workers", cluster.records[-1].used)

    if any(weights[name].tobytes() != expected[name].tobytes() for name in expected):
        sys.exit("error: wrong answer. The weights differ from those of the undisturbed run.")
    print(f"The weights are the same bit for bit. The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
    oracle = np.array(train_here(samples, args.steps))
    common.check({"losses": losses}, lambda ours: abs(ours / oracle - 1).max(), 1e-3, "one process")


if __name__ == "__main__":
    main()
