"""Delimited text tables, and the ASCII rows of PLY and PCD files."""
