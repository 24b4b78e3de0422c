"""Tile programs to per-thread code, the host program, and the calls into IREE."""
