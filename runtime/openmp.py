"""Keeps torch's threads off the cores while IREE's workers need them.

After each of torch's parallel ops, its OpenMP threads spin for milliseconds in wait for the next.
That is longer than a decoding step's kernels take, and would leave those half of each core.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in Linux's /proc/self/stat
_PAUSE_SOFT = 1  # omp_pause_resource_t
_ReadWriteLock = ctypes.c_int64 * 8  # zeros are an open pthread_rwlock_t


@contextmanager
def torch_threads_asleep() -> Iterator[None]:
    """Opens a parallel region of torch's own threads, in which they wait for a lock that we hold."""
    torch = sys.modules.get("torch")
    if torch is None or torch.get_num_threads() == 1 or (library := _library(os.getpid())) is None:
        yield
        return
    library.pthread_rwlock_wrlock(lock := _ReadWriteLock())
    try:
        library.GOMP_parallel_start(library.pthread_rwlock_rdlock, lock, torch.get_num_threads())
        yield
    finally:
        library.pthread_rwlock_unlock(lock)
        library.GOMP_parallel_end()


def end_torch_threads() -> None:
    """For a loop without torch, where a region at each step would itself leave them spinning."""
    if sys.modules.get("torch") and (library := _library(os.getpid())):
        library.omp_pause_resource_all(_PAUSE_SOFT)


@cache
def _library(process: int) -> Any:
    """torch's, in which the loader also finds libc's functions and those of its OpenMP runtime."""
    torch = sys.modules["torch"]
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    if process != _IMPORTED_BY or flags & _FORKED_WITHOUT_EXEC:
        return None  # OpenMP would wait for ever for the parent's threads
    library = ctypes.CDLL(torch._C.__file__)
    # Our region starts the threads. If they end before a fork, the child's torch does not wait for them.
    os.register_at_fork(before=lambda: library.omp_pause_resource_all(_PAUSE_SOFT))
    return library
