import pickle

import numpy as np
import pytest

from coded_exec.codes.encoding import scheme
from coded_exec.codes.layout import adaptive_code, layout
from coded_exec.codes.shard import assemble
from coded_exec.codes.survey import survey
from coded_exec.data.inputs import check_matrix


def shipped(value):
    """A copy as Ray's object store gives it, with read-only arrays."""
    buffers = []
    frame = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(frame, buffers=[bytes(buffer.raw()) for buffer in buffers])


def sent(array):
    """A copy as the channel gives it, from raw bytes."""
    assert type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.kind in "iufc"
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class Coded:
    """A matrix taken through the calls that the driver and the workers make. A tuple is row parts."""

    def __init__(self, matrix, n, k, code=None, chunks=1, tolerate=None, **options):
        parts = [check_matrix(part) for part in (matrix if isinstance(matrix, tuple) else [matrix])]
        asked = layout(code, n, k, chunks) if k else adaptive_code(code, n, tolerate)
        surveys = [shipped(survey(part)) for part in parts]
        self.scheme = scheme(asked, surveys, default_code=code is None, **options)
        self.layout = self.scheme.code
        exponents, shards = zip(*(shipped(self.scheme).encode(part) for part in parts), strict=True)
        self.shards = [assemble(shipped(worker)) for worker in zip(*shards, strict=True)]
        self.codec = self.scheme.codec(shipped(exponents))
        assert len(self.shards) == n

    def run(self, x):
        """A function that decodes this job from any of its pieces, and gives (value, bound)."""
        query = self.codec.prepare(x)
        payload = sent(query.payload)
        results = {
            piece: sent(shard.multiply(place, payload, lambda: False))
            for shard, held in zip(self.shards, self.layout.held, strict=True)
            for place, piece in enumerate(held)
        }
        return lambda pieces: self.codec.decode(query, {piece: results[piece] for piece in pieces})

    def __matmul__(self, x):
        """The product from the last k workers, which have the most to decode."""
        return self.run(x)([piece for held in self.layout.held[-self.layout.k :] for piece in held])[0]


@pytest.fixture(scope="session")
def coded():
    return Coded


@pytest.fixture
def rng():
    return np.random.default_rng(0)
