"""Schedules: each kernel as a program on tiles, with the rules for choosing and tiling it."""
