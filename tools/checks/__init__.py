"""Correctness and accuracy checks that need real data or a GPU."""
