"""Ops, types, verifiers, layouts and the table of hardware targets."""
