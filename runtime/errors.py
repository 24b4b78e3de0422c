"""The runtime's one kind of error."""


class InputError(ValueError):
    """An argument or a file that cannot be used: which, what was given, and what would work."""
