"""The workloads' graphs, tables and symmetric matrices, from a user's file or by default."""

import numpy as np
from scipy import sparse

import coded_exec as ce

GRAPH = "an edge list with two node numbers a line, or a sparse adjacency matrix (default: a random graph)"
UNDIRECTED = "let every edge run both ways (default: from the first node to the second)"
TABLE = "a table of numbers, with a sample in each row and the target in the last column"


def graph(path, undirected=False):
    """The nodes' numbers, and the adjacency matrix: 1 at (i, j) for an edge from the i-th to the j-th."""
    nodes, adjacency = _directed(path)
    return nodes, adjacency.maximum(adjacency.T).tocsr() if undirected else adjacency


def _directed(path):
    edges = _random_edges() if path is None else _read(path)
    if sparse.issparse(edges):
        if edges.shape[0] != edges.shape[1]:
            raise ValueError(f"{path} has shape {edges.shape}, but an adjacency matrix is square")
        return np.arange(edges.shape[0]), (edges != 0).astype(np.int64)
    if edges.shape[1] != 2:
        raise ValueError(f"an edge list has two columns, from and to, but {path} has {edges.shape[1]}")
    if edges.dtype.kind not in "iu":
        # Past 2⁵³, two nodes could have been rounded to one.
        if (bad := (edges != np.round(edges.real)) | (abs(edges) >= 2**53)).any():
            raise ValueError(f"{path}: {edges[bad][0]} cannot number a node. Use whole numbers.")
        edges = edges.real.astype(np.int64)
    nodes, ends = np.unique(edges, return_inverse=True)
    present = sparse.csr_array((np.ones(len(edges), bool), ends.reshape(-1, 2).T), (len(nodes), len(nodes)))
    return nodes, present.astype(np.int64)  # an edge that is listed twice counts once


def _random_edges():
    """Low numbers are popular, and the last 200 nodes link to nothing."""
    rng = np.random.default_rng(0)
    return np.column_stack([rng.integers(1800, size=12_000), (2000 * rng.random(12_000) ** 2).astype(int)])


def samples(path, load_default):
    """Standardised features with a last column of ones, and the targets."""
    if path is None:
        features, targets = load_default(return_X_y=True)
    else:
        table = _read(path)
        if min(table.shape) < 2 or table.dtype.kind == "c":
            raise ValueError(f"{path} must hold real numbers, in at least two rows and two columns")
        table = (table.toarray() if sparse.issparse(table) else table).astype(float)
        features, targets = table[:, :-1], table[:, -1]
    spread = np.where(np.ptp(features, axis=0) > 0, features.std(axis=0), np.inf)
    return np.column_stack([(features - features.mean(axis=0)) / spread, np.ones(len(features))]), targets


def symmetric(path):
    """A real symmetric or complex Hermitian matrix."""
    matrix = _read(path) * 1.0
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{path} has shape {matrix.shape}, but this method needs a square matrix")
    if abs(matrix - matrix.conj().T).max() > 1e-12 * abs(matrix).max():
        raise ValueError(f"{path} is not symmetric or Hermitian, as this method needs")
    return matrix.astype(np.result_type(matrix.dtype, float))


def _read(path):
    matrix = ce.read_matrix(path)
    if not np.isfinite(matrix.data if sparse.issparse(matrix) else matrix).all():
        raise ValueError(f"{path} holds NaN or infinity. Remove or replace those entries.")
    return matrix
