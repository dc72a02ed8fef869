"""Tensors as parts, arguments and results."""

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import coded_exec as ce
from coded_exec.shipping import kinds, values

GRID = torch.arange(12.0).reshape(3, 4)
PLAIN = [
    *[
        GRID.to(dtype)
        for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.int8, torch.cfloat)
    ],
    GRID.T,
    GRID[1:2, 2],
    GRID[:0],
    GRID[1, 1],
    GRID.to(torch.cfloat).conj(),
    GRID.clone().requires_grad_(),
]


@pytest.mark.parametrize("tensor", [*PLAIN, GRID.to_sparse(), torch.nn.Parameter(GRID)])
def test_a_tensor_arrives_as_it_was_and_a_plain_one_needs_no_pickle(tensor):
    packed = values.pack_reply([tensor, 1.0], b"key").joined()
    arrived, _ = values.unpack(packed, b"key")
    torch.testing.assert_close(arrived, tensor, rtol=0, atol=0)
    assert (type(arrived), arrived.requires_grad) == (type(tensor), tensor.requires_grad)
    assert values.is_signed(packed) == all(tensor is not each for each in PLAIN)


def test_tensors_add_in_wide_dtypes(small):
    data = small.scatter(torch.ones(1001, 2, dtype=torch.bfloat16), parts=1001)
    for small.stragglers in None, ce.Stragglers.fixed({0: 999}):
        total = data.sum(
            lambda part: [part[0], part[0] > 0, (100 * part[0]).to(torch.int8), part.to_sparse()]
        )
        assert [each.to_dense().flatten()[0].item() for each in total] == [1001, 1001, 100_100, 1001]
        assert [each.dtype for each in total] == [torch.float32, torch.int64, torch.int64, torch.float32]
    assert kinds.add(kinds.add(0, torch.tensor(1.5)), 0) == 1.5
    with pytest.raises(OverflowError):
        kinds.add(torch.tensor(2**62), torch.tensor(2**62))
    with pytest.raises(ValueError, match="shape"):
        kinds.add(torch.ones(2), torch.ones(1))


@pytest.mark.parametrize("load", [None, lambda part: {"x": part["x"] * 1}])
def test_a_write_to_a_part_or_an_argument_is_an_error_that_spoils_no_other_call(small, load):
    def write_and_raise(part):
        part["x"].mul_(5)
        raise KeyError

    data, weight = small.scatter({"x": torch.ones(16)}, load=load), torch.ones(1)
    for function, error in [
        (lambda part, w: part["x"][:1].mul_(2).sum(), ValueError),
        (lambda part, w: w.mul_(2).sum(), ValueError),
        (lambda part, w: write_and_raise(part), KeyError),
    ]:
        with pytest.raises(error, match="in place" if error is ValueError else None):
            data.sum(function, weight)
        assert data.sum(lambda part, w: part["x"] @ w, weight) == 16


def test_each_part_gets_a_gradient_of_its_own(small):
    def slope(part, w):
        (part @ w).sum().backward()
        return w.grad

    assert small.scatter(torch.ones(16, 2)).sum(slope, torch.ones(2, requires_grad=True)).tolist() == [16, 16]


def test_a_datasets_parts_are_datasets(small):
    class Squares(Dataset):
        def __len__(self):
            return 7

        def __getitem__(self, row):
            return (torch.tensor(row**2),)

    for dataset in Squares(), TensorDataset(torch.arange(7) ** 2):
        found = small.scatter(dataset, parts=3).map(
            lambda part: ([part[i][0].item() for i in range(len(part))], ce.this_part().rows)
        )
        assert found == [([0, 1], slice(0, 2)), ([4, 9], slice(2, 4)), ([16, 25, 36], slice(4, 7))]
    with pytest.raises(TypeError, match="map-style"):
        small.scatter(type("Stream", (IterableDataset,), {"__iter__": lambda self: iter(())})())
