"""`DataParallel`, against plain PyTorch in one process on the same batches."""

import contextlib
import copy
import io
import itertools
import random
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import eventually, kill, paused, script
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

import coded_exec as ce
from coded_exec.torch import DataParallel
from coded_exec.torch.sampling import rows_taken

ROWS, SEED = 50, 7
# As in a user's script, these travel by value.
MODELS = script(
    """
import torch
from torch import nn

def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 5))

def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU(),
        nn.Dropout(0.3), nn.Flatten(), nn.Linear(48, 5), nn.BatchNorm1d(5, momentum=None),
    )

class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(5, 8), nn.Embedding(16, 8).requires_grad_(False)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.head, self.unused = nn.Linear(8, 5, bias=False), nn.Linear(2, 2)
        self.head.weight = self.words.weight

    def forward(self, x):
        return self.head(self.layer(self.words((2 * x.abs()).long() % 5) + self.places.weight).mean(1))

def loss(model, batch, scale=1):
    return scale * nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
)
loss = MODELS["loss"]
_generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(ROWS, 16, generator=_generator), torch.randint(5, (ROWS,), generator=_generator)


def make(name):
    torch.manual_seed(0)
    return MODELS[name]()


@pytest.fixture
def data(small):
    """Its third member numbers the rows."""
    return small.scatter((X, Y, torch.arange(ROWS)), parts=4)


def batches(data, steps, **options):
    """The rows that each step takes of each part, in order, as the gradient of a probe shows them."""

    def spy(model, batch):
        rows = batch[2]
        return model.weight[0, rows] @ (1 + torch.arange(len(rows))).double()

    probe, found = nn.Linear(ROWS, 1, bias=False).double(), []
    parallel = DataParallel(probe, data, spy, **options)
    for step in steps:
        probe.zero_grad()
        parallel.backward(step)
        marks = probe.weight.grad[0]
        parts = [marks[rows].nonzero()[:, 0] + rows.start for rows in data.map(lambda _: ce.this_part().rows)]
        found.append([rows[marks[rows].argsort()] for rows in parts])
    return found


def plain_backward(model, step, parts, *args):
    """The documented reference: a loop over each part's batch. It returns the mean loss."""
    rows, before = sum(map(len, parts)), copy.deepcopy(dict(model.named_buffers()))
    total, means = 0.0, dict.fromkeys(before, 0.0)
    for index, chosen in enumerate(parts):
        if len(chosen):
            model.load_state_dict(before, strict=False)
            torch.manual_seed(int(ce.PartInfo(index, None).rng(SEED, "step", step).integers(2**63)))
            value = loss(model, (X[chosen], Y[chosen]), *args) * len(chosen) / rows
            value.backward()
            total += value.item()
            for name, buffer in model.named_buffers():
                means[name] += buffer.double() * len(chosen) / rows
    model.load_state_dict(
        {n: m if before[n].is_floating_point() else m.round() for n, m in means.items()}, strict=False
    )
    return total


@pytest.mark.parametrize("name", ["mlp", "convolutional", "Transformer"])
@pytest.mark.parametrize("batch_size", [None, 20])
def test_training_matches_one_process(data, name, batch_size):
    models = ours, theirs = make(name), make(name)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05, momentum=0.9) for model in models]
    parallel = DataParallel(ours, data, loss, batch_size=batch_size, seed=SEED)
    for step, parts in enumerate(batches(data, range(7), batch_size=batch_size, seed=SEED)):
        for model, optimizer in zip(models, optimizers, strict=True):
            list(model.children())[2].train(step != 3)  # one module's mode
            if step != 5:  # so that two steps' gradients accumulate
                optimizer.zero_grad()
        assert parallel.backward(step, 1 + step / 10) == pytest.approx(
            plain_backward(theirs, step, parts, 1 + step / 10), rel=1e-4
        )
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, other.grad, rtol=1e-3, atol=1e-4)  # None only equals None
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
    held_out = data.transform(lambda part: {"x": part[0][1:], "y": part[1][1:]})
    keep = torch.ones(ROWS, dtype=torch.bool).index_fill(0, torch.tensor([0, 12, 25, 37]), False)
    state = copy.deepcopy(ours.state_dict())
    found = parallel.evaluate(
        lambda model, batch: (
            functional.cross_entropy(model(batch["x"]), batch["y"], reduction="sum"),
            len(batch["y"]),
            torch.is_grad_enabled(),
        ),
        held_out,
    )
    assert ours.training and all(map(torch.equal, state.values(), ours.state_dict().values()))
    expected = functional.cross_entropy(ours.eval()(X[keep]), Y[keep], reduction="sum").item()
    assert (found[0].item(), *found[1:]) == (pytest.approx(expected, rel=1e-5), 46, 0)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any))
def test_parts_give_rows_in_proportion(sizes):
    order = sorted(
        (Fraction(2 * row + 1, size), part) for part, size in enumerate(sizes) for row in range(size)
    )
    for count in range(len(order) + 1):
        assert rows_taken(sizes, count) == [
            sum(p == part for _, p in order[:count]) for part in range(len(sizes))
        ]


@pytest.mark.parametrize("batch_size", [3, 16, 99])
def test_an_epoch_takes_each_row_once_and_the_next_takes_another_order(data, batch_size):
    steps = DataParallel(make("mlp"), data, loss, batch_size=batch_size).steps_per_epoch
    assert steps == -(-ROWS // batch_size)
    taken = [torch.cat(parts).tolist() for parts in batches(data, range(2 * steps), batch_size=batch_size)]
    assert [len(rows) for rows in taken[:steps]] == [batch_size] * (steps - 1) + [
        ROWS - batch_size * (steps - 1)
    ]
    first, second = (list(itertools.chain(*epoch)) for epoch in (taken[:steps], taken[steps:]))
    assert sorted(first) == sorted(second) == list(range(ROWS)) and (first != second) == (batch_size < ROWS)


def test_the_same_bits_with_a_pause_a_kill_and_a_resume(small):
    def train(steps, saved=None, before=lambda step: None):
        model = make("convolutional")
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for each, state in zip(
            (model, optimizer), torch.load(io.BytesIO(saved)) if saved else (), strict=False
        ):
            each.load_state_dict(state)
        parallel = DataParallel(model, small.scatter((X, Y), parts=4, tolerate=2), loss, batch_size=25)
        for step in steps:
            before(step)
            optimizer.zero_grad()
            parallel.backward(step)
            optimizer.step()
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        return model.state_dict(), file.getvalue()

    expected, pid = train(range(12))[0], small.workers[0].pid
    resumed = train(range(5, 12), train(range(5))[1])[0]
    with contextlib.ExitStack() as pause:
        events = {3: lambda: pause.enter_context(paused(small, 1)), 6: lambda: kill(small, 0)}
        disturbed = train(range(12), before=lambda step: events.get(step, int)())[0]
    for found in resumed, disturbed:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    eventually(lambda: small.workers[0].pid != pid)


def test_frozen_weights_are_sent_again_only_when_they_change_and_attributes_are_followed(small, data):
    model, keys = make("Transformer").eval(), small._context.master.keys
    parallel = DataParallel(model, data, loss)

    def agrees():
        return parallel.backward(0) == pytest.approx(loss(model, (X, Y)).item(), rel=1e-5)

    assert agrees()
    before = next(keys)
    with torch.no_grad():
        model.words.weight.mul_(2)
    assert agrees() and next(keys) == before + 1
    with torch.no_grad():
        model.places.weight.mul_(3)
    assert agrees()
    model.layer.norm2.eps = 5.0
    assert agrees()
    model.places.requires_grad_()
    assert agrees() and model.places.weight.grad is not None


def test_a_dataset_is_read_on_the_workers_under_the_steps_seed(small):
    class Noisy(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, row):
            return {"x": torch.rand(1) + np.random.random() + random.random(), "row": row}

    model, data = nn.Linear(1, 1), small.scatter(Noisy(), parts=4)
    parallel = DataParallel(model, data, lambda model, batch: model(batch["x"]).mean(), batch_size=8)
    values = [parallel.backward(step) for step in (0, 1)]
    small.stragglers = ce.Stragglers.fixed({0: 999})
    assert parallel.backward(0) == values[0] != values[1]
    rows = DataParallel(
        model,
        data,
        lambda model, batch: 0 * model.bias + batch,
        collate_fn=lambda samples: np.mean([s["row"] for s in samples]),
    )
    assert rows.backward(0) == 3.5


def test_arrays_autocast_a_device_and_a_sparse_gradient(small):
    def checked(model, batch):
        assert model(batch[0]).dtype == torch.bfloat16
        return loss(model, batch)

    model = make("mlp")
    data = small.scatter((X.numpy(), Y.numpy()), parts=4)
    value = DataParallel(model, data, checked, autocast=torch.bfloat16, device="cpu").backward(0)
    assert (
        value == pytest.approx(loss(model, (X, Y)).item(), rel=0.02)
        and model[1].weight.grad.dtype == torch.float32
    )
    table = nn.Embedding(9, 2, sparse=True)
    DataParallel(table, data, lambda model, batch: model(batch[1]).mean()).backward(0)
    assert table.weight.grad.is_sparse
    torch.testing.assert_close(table.weight.grad.to_dense()[:, 0], Y.bincount(minlength=9) / ROWS / 2)
    torch.optim.SparseAdam(table.parameters()).step()


def test_errors_name_the_cause(small, data):
    locked = make("mlp")
    locked.lock = threading.Lock()
    for model, function, options, error, words in [
        (
            make("mlp"),
            lambda model, batch: model(batch[0]).sum(1),
            {},
            TypeError,
            r"one number.*shape \(1[23],\)",
        ),
        (make("mlp"), lambda model, batch: 1.0, {}, TypeError, "one number"),
        (make("mlp"), lambda model, batch: batch[0].mean(), {}, ValueError, "none of the model's"),
        (make("mlp"), nn.MSELoss(), {}, TypeError, "function of the model and a batch"),
        (locked, loss, {}, TypeError, "the model.*cannot be pickled"),
        (nn.LazyLinear(5), loss, {}, ValueError, "Call the model once"),
        (make("convolutional"), loss, {"batch_size": 4}, ValueError, "parts="),
        (
            nn.Embedding(5, 9, max_norm=0.1),
            lambda model, batch: model(batch[1]).mean(),
            {},
            ValueError,
            "in place",
        ),
    ]:
        with pytest.raises(error, match=words):
            DataParallel(model, data, function, **options).backward(0)
    with pytest.raises(TypeError, match=r"cluster\.scatter"):
        DataParallel(locked, (X, Y), loss)


def test_a_gradient_that_would_be_lost_is_refused_but_a_teacher_is_not(data):
    model, teacher, scale = make("mlp"), nn.Linear(16, 5), nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match="attribute of the model"):
        DataParallel(model, data, lambda model, batch: loss(model, batch, scale)).backward(0)
    with pytest.raises(ValueError, match="attribute of the model"):
        DataParallel(model, data, loss).backward(0, scale)

    def distilled(model, batch):
        with torch.no_grad():
            target = teacher(batch[0])
        return functional.mse_loss(model(batch[0]), target)

    assert DataParallel(model, data, distilled).backward(0) == pytest.approx(distilled(model, [X]).item())


def test_a_parametrized_module(data):
    model = make("mlp")
    nn.utils.parametrizations.weight_norm(model[1])
    DataParallel(model, data, loss).backward(0)
    expected = torch.autograd.grad(loss(model, (X, Y)), list(model.parameters()))
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
