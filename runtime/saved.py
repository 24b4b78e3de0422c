"""Saved files. A module is a .vmfb whose entry point carries a seal and the launch plan.

It ends in a zip archive, which IREE ignores, and which says how to build it again for another IREE.
"""

import hashlib
import io
import os
import re
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tilegate.runtime.errors import InputError

FORMAT_VERSION = 3
GRAPH, _IREE_VERSION = "graph.mlir", "iree-version.txt"
SEAL_KEY, PLAN_KEY = "tilegate.seal", "tilegate.plan"
_BLANK_CHECKSUM = b"0" * 64
BLANK_SEAL = f"tilegate-module format={FORMAT_VERSION} sha256={_BLANK_CHECKSUM.decode()}"
# The seal is found by search, because IREE can crash on a damaged file.
_SEAL = re.compile(rb"tilegate-module format=(\d{1,9}) (?:sha256=([0-9a-f]{64}))?")
_PTX = re.compile(rb"\.version \d+\.\d+\n\.target [^\0]+")


class Origin(NamedTuple):
    iree: str
    """The version of the compiler."""
    graph: str | None
    """The text of that stage, unless the compile began at a later one."""


def seal(vmfb: bytes, origin: Origin) -> bytes:
    """Appends the origin, and fills in the blank checksum."""
    file = io.BytesIO()
    file.write(vmfb)
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in (_IREE_VERSION, origin.iree), (GRAPH, origin.graph):
            if text is not None:
                archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)  # with no date
    vmfb = file.getvalue()
    found = _SEAL.search(vmfb)
    assert found is not None
    return _with_checksum(vmfb, found, _checksum(vmfb, found))


def origin_of(vmfb: bytes, name: str) -> Origin:
    if check_seal(vmfb, name) < 3:
        return Origin("3.14.0", None)  # the only one that ever wrote these formats
    with zipfile.ZipFile(io.BytesIO(vmfb)) as archive:
        graph = archive.read(GRAPH).decode() if GRAPH in archive.namelist() else None
        return Origin(archive.read(_IREE_VERSION).decode(), graph)


def ptx_in(vmfb: bytes) -> dict[str, str]:
    """Each NVIDIA kernel's code, which IREE stores as a string."""
    texts = (found.decode() for found in _PTX.findall(vmfb))
    return {name: text for text in texts for name in re.findall(r"\.entry (\S+)\(", text)}


def check_seal(vmfb: bytes, name: str) -> int:
    """Returns the format's version."""
    found = _SEAL.search(vmfb)
    if found is None:
        raise InputError(
            f"{name} is not a tilegate module, or is cut short; expected a file from Module.save"
        )
    if int(found[1]) > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {int(found[1])}, but this tilegate reads up to {FORMAT_VERSION}; "
            "upgrade tilegate"
        )
    if found[2] is None or found[2] != _checksum(vmfb, found):
        raise InputError(
            f"{name} is damaged or cut short: its checksum does not match; copy or save it again"
        )
    return int(found[1])


def as_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{name}: got a {type(path).__name__}; expected a str or a Path")
    return Path(path)


def write_file(path: str | os.PathLike[str], content: bytes | Callable[[Path], None]) -> None:
    """To a path from the user, whole or not at all. An error names `path`, and not the temporary file."""
    file = as_path(path)
    try:
        if file.exists() and not file.is_file():  # a pipe or a device must not be replaced
            content(file) if callable(content) else file.write_bytes(content)
        else:
            write_atomically(file.resolve(), content)
    except OSError as problem:
        raise type(problem)(problem.errno, problem.strerror, os.fspath(path)) from None


def write_atomically(path: Path, content: bytes | Callable[[Path], None]) -> None:
    """Readers see the old file or the whole new one. A function in place of the bytes writes them."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = partial.stat().st_mode
        content(partial) if callable(content) else partial.write_bytes(content)
        partial.chmod(mode)  # a writer may have put a private file in its place
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(vmfb: bytes, found: re.Match[bytes]) -> bytes:
    return hashlib.sha256(_with_checksum(vmfb, found, _BLANK_CHECKSUM)).hexdigest().encode()


def _with_checksum(vmfb: bytes, found: re.Match[bytes], checksum: bytes) -> bytes:
    return vmfb[: found.start(2)] + checksum + vmfb[found.end(2) :]
