"""Device memory, and work that is recorded once and then replayed in order, without waiting.

with open_queue(program) as queue:
    x = queue.zeros((4, 64), "f32")
    step = queue.record(x)
    queue.upload(x, values)
    queue.submit(step)
    y = queue.download(step.results[0]).result()
"""

from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program
from tilegate.runtime.queues.arrays import DeviceArray
from tilegate.runtime.queues.backends import IreeBackend, StreamBackend
from tilegate.runtime.queues.queue import Queue, Recording
from tilegate.runtime.queues.transfers import Download

__all__ = ["DeviceArray", "Download", "Queue", "Recording", "open_queue"]


def open_queue(program: Program, gpu: int = 0, executor: str | None = None) -> Queue:
    """`executor` is "iree" or "stream". Left out, it is "stream" wherever that can run, being the faster."""
    if executor not in (None, "iree", "stream"):
        raise InputError(f'executor: got {executor!r}; expected "iree", "stream" or None')
    is_stream = program.runs_on_stream if executor is None else executor == "stream"
    return Queue(program, (StreamBackend if is_stream else IreeBackend)(program, gpu))
