"""The runtime's one kind of error."""


class InputError(ValueError):
    """An argument or a file that cannot be used: which, what was given, and what would work."""


def bytes_in_words(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"
