"""Sources, row parts, frames and file formats."""
