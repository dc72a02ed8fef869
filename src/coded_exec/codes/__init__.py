"""The algebra: one code a file, with its kernels."""
