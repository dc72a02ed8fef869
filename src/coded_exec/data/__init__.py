"""Users' data, wherever it lies and whatever form it has, for products and sums alike.

- `sources.py` tells what `encode` or `scatter` was given, and runs tasks over parts that are in files or in Ray's
  object store. Start there.
- `parts.py` makes the parts that `scatter` places. `cutting.py` cuts data by rows, and `alignment.py` makes the
  frames of several Parquet files agree.
- `inputs.py` and `dataframes.py` check matrices, vectors and data frames, and turn them into arrays.
- `formats/` reads files.
"""
