"""Loads compiled modules, checks their arguments and runs them. Needs no compiler."""
