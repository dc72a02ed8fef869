"""The coded matrix: encode, send, decode, record."""
