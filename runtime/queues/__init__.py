"""Device memory, and work that is recorded once and then replayed in order, without waiting.

with open_queue(program) as queue:
    x = queue.zeros((4, 64), "f32")
    step = queue.record(x)
    queue.upload(x, values)
    queue.submit(step)
    y = queue.download(step.results[0]).result()
"""

from collections.abc import Callable

from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program
from tilegate.runtime.queues.arrays import DeviceArray
from tilegate.runtime.queues.backends import Backend, IreeBackend, StreamBackend
from tilegate.runtime.queues.queue import Queue, Recording
from tilegate.runtime.queues.transfers import Download

__all__ = ["DeviceArray", "Download", "Queue", "Recording", "open_queue"]

_EXECUTORS: dict[str, Callable[[Program, int], Backend]] = {"iree": IreeBackend, "stream": StreamBackend}


def open_queue(
    program: Program, gpu: int = 0, executor: str | Callable[[Program, int], Backend] | None = None
) -> Queue:
    """`executor` is "iree", "stream" or what makes another back end.

    Left out, it is "stream" wherever that can run, being the faster.
    """
    if executor is None:
        executor = "stream" if program.runs_on_stream else "iree"
    if not callable(executor) and executor not in _EXECUTORS:
        raise InputError(f'executor: got {executor!r}; expected "iree", "stream" or None')
    return Queue(program, (executor if callable(executor) else _EXECUTORS[executor])(program, gpu))
