"""Arithmetic in finite fields, one kind of field a file."""
