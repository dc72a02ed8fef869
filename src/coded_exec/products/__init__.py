"""Products with a coded matrix: `Cluster.encode`, and the `CodedMatrix` that it returns.

Start with `encode.py`, which runs these steps:

1. `matrix_sources.py` surveys the matrix, in memory or in row parts (`row_parts.py`, `transposes.py`).
2. With k="auto", `probing.py` times the workers to choose k.
3. `loading.py` encodes the shards and hands them to the workers.

Then each `A @ x` goes from `coded_matrix.py` to `product.py`, which prepares the job and decodes its pieces.
`recoding.py` encodes a matrix with no k again when the workers change. `shard_kernel.py` is the worker's half.
The algebra is in `codes`, and jobs are run by `engine`.
"""
