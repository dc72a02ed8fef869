"""Readers of matrices and traces."""
