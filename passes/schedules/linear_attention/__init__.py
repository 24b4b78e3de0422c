"""Chunked linear attention."""
