"""Chunked access to files that may not fit in memory."""
