"""The disk cache: a zip file for each program, kernel and imported model, which appears whole or not at all.

Plain files need no lock, so processes can share them over NFS, which SQLite-based caches cannot.
"""

import hashlib
import io
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tilegate.runtime import devices, saved
from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program

_MODULE, _PART = "module.vmfb", "part"
_PACKAGE = Path(__file__).parents[1]
_DEFAULT_SIZE = "2G"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?")
_OURS = re.compile(r"[0-9a-f]{64}\.(zip|part|json)|\.[0-9a-f]{32}\.partial")
"""Entries, tuning records and what a killed writer left. The folder may hold the user's files too."""
_REPRODUCER = re.compile(r".*-\w+-[0-9a-f]{8}\.mlir")


def directory() -> Path:
    import platformdirs  # a machine that only loads modules may lack it

    return Path(os.environ.get("TILEGATE_CACHE_DIR") or platformdirs.user_cache_dir("tilegate")).expanduser()


def size_limit() -> int:
    given = os.environ.get("TILEGATE_CACHE_SIZE") or _DEFAULT_SIZE
    if not (size := _SIZE.fullmatch(given.strip().lower())):
        raise InputError(f"TILEGATE_CACHE_SIZE: got {given!r}; expected bytes, or a size such as 500M or 2G")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def fetch(source: bytes, target: str, build: Callable[[], Program]) -> Program:
    """The program that `source` stands for. Processes that race both build it, and either one wins."""
    size_limit()  # a wrong one is refused before the compile, not after
    key = key_of(source, target)
    path = directory() / f"{key}.zip"
    with suppress(Exception):  # zipfile has many ways to refuse a damaged entry; each means "build again"
        return _program_of(_read(path), str(path))
    program = build()
    ptx = {f"{kernel}.ptx": text.encode() for kernel, text in program.ptx.items()}
    store(path, _pack(key, {_MODULE: program.vmfb, **ptx}))
    return program


def fetch_parts(sources: Sequence[bytes], make: Callable[[list[bytes]], list[bytes]]) -> list[bytes]:
    """What each source stands for. `make` gets those that the cache lacks, all at once."""
    size_limit()
    keys, found = {source: key_of(source, "") for source in sources}, {}
    for source, key in keys.items():
        with suppress(Exception):
            found[source] = _read(directory() / f"{key}.part")[_PART]
    if missing := [source for source in keys if source not in found]:
        for source, part in zip(missing, make(missing), strict=True):
            found[source] = part
            _write(directory() / f"{keys[source]}.part", _pack(keys[source], {_PART: part}))
        _evict()
    return [found[source] for source in sources]


def key_of(source: bytes, target: str) -> str:
    machine = devices.cpu_features() if target == "cpu" else []
    return hashlib.sha256(repr((_compiler_digest(), target, machine)).encode() + source).hexdigest()


def store(path: Path, content: bytes) -> bool:
    """Whether it could be written. A cache that cannot costs only time."""
    if is_written := _write(path, content):
        _evict(but=path)
    return is_written


def _write(path: Path, content: bytes) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        saved.write_atomically(path, content)
    except OSError:
        return False
    return True


def _evict(but: Path | None = None) -> None:
    """The least recently used go first. Whoever has one open can still read it, and others build it again."""
    folder, files = directory(), {}
    for place, names in (folder, _OURS), (folder / "reproducers", _REPRODUCER):
        for path in _files_in(place, names):
            with suppress(OSError):  # another process may be evicting too
                files[path] = path.stat()
    excess = sum(status.st_size for status in files.values()) - size_limit()
    last_used = {path: max(status.st_atime, status.st_mtime) for path, status in files.items() if path != but}
    for path in sorted(last_used, key=last_used.__getitem__):
        if excess <= 0:
            break
        with suppress(OSError):
            path.unlink(missing_ok=True)
            excess -= files[path].st_size


def _files_in(folder: Path, names: re.Pattern[str]) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if names.fullmatch(name)]
    except OSError:
        return []


@cache
def _compiler_digest() -> str:
    """Of our source and IREE's version, which is read as a file because importing it is slow."""
    iree = find_spec("iree.compiler")
    theirs = [Path(iree.origin).with_name("version.py")] if iree and iree.origin else []
    return hashlib.sha256(b"".join(path.read_bytes() for path in _sources() + theirs)).hexdigest()


def _sources() -> list[Path]:
    """All of the package, so that no new folder can be forgotten. In a checkout, some are symbolic links."""
    folders = os.walk(_PACKAGE, followlinks=True)
    files = (Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))
    return sorted(filter(Path.is_file, files))


def _read(path: Path) -> dict[str, bytes]:
    """Its files lie under its key, so an entry with another's name has none."""
    with zipfile.ZipFile(path) as entry:
        names = map(Path, entry.namelist())
        files = {name.name: entry.read(name.as_posix()) for name in names if name.parent.name == path.stem}
    with suppress(OSError):
        os.utime(path)
    return files


def _program_of(files: Mapping[str, bytes], name: str) -> Program:
    ptx = {file.removesuffix(".ptx"): text.decode() for file, text in files.items() if file.endswith(".ptx")}
    program = Program(files[_MODULE], name, ptx)
    if program.plan.driver == "cuda" and any(launch.kernel not in ptx for launch in program.plan.dispatches):
        raise zipfile.BadZipFile(f"{name} lacks a kernel")
    return program


def _pack(key: str, files: Mapping[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as entry:
        for name, file in files.items():
            entry.writestr(f"{key}/{name}", file)
    return content.getvalue()
