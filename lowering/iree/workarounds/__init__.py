"""Rewrites of the kernels and commands that IREE forms, where they would be wrong."""
