"""Queues: the same order and results through IREE on a CPU, and through both executors on a GPU."""

import gc
import signal
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import tilegate as tg
from tilegate.runtime import devices, saved
from tilegate.runtime.queues import open_queue, transfers

torch = pytest.importorskip("torch")

ROWS = tg.Spec(("T", 64), "f32")
ON_GPU = [pytest.param(executor, marks=pytest.mark.gpu) for executor in ("iree", "stream")]


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            torch.nn.Parameter(torch.from_numpy(whole_numbers(64, 64, seed=seed))) for seed in (1, 2)
        )

    def forward(self, x):
        return (x @ self.first.T + 1) @ self.second


def twice(x):
    return Twice()(torch.from_numpy(x)).detach().numpy()


class Lazy(Mapping):
    """Makes each array anew, as a reader of files would."""

    def __init__(self, arrays):
        self.arrays, self.fetched, self.most_alive = arrays, [], 0

    def __getitem__(self, key):
        self.fetched.append(weakref.ref(array := self.arrays[key].detach().numpy().copy()))
        self.most_alive = max(self.most_alive, sum(each() is not None for each in self.fetched))
        return array

    def __iter__(self):
        return iter(self.arrays)

    def __len__(self):
        return len(self.arrays)


@cache
def model_for(target):
    return tg.compile(Twice(), ROWS, target=target)


@cache
def square_for(target):
    return tg.compile(lambda x: x * x, ROWS, target=target)._program


@pytest.fixture(params=["cpu", *ON_GPU])
def place(request):
    """A target, and an executor for it."""
    return ("cpu", None) if request.param == "cpu" else (devices.best_target(), request.param)


@pytest.fixture
def queue(place):
    with open_queue(model_for(place[0])._program, executor=place[1]) as queue:
        yield queue


def test_steps_run_in_order_although_nobody_waits(queue):
    x, values, pending = queue.zeros((5, 64), "f32"), np.empty((5, 64), "f4"), []
    recordings = {rows: queue.record(x[:rows]) for rows in (1, 5, 0, 3)}
    for step, rows in enumerate([5, 1, 3, 0, 5] * 8):
        values[...] = whole_numbers(5, 64, seed=step)
        queue.upload(x, values)
        queue.submit(recordings[rows])
        pending.append((queue.download(recordings[rows].results[0]), twice(values[:rows])))
    for download, expected in reversed(pending):
        np.testing.assert_array_equal(download.result(), expected, strict=True)


def test_another_program_reads_the_first_ones_result(queue, place):
    x, values = queue.zeros((4, 64), np.float32), whole_numbers(2, 64)
    first = queue.record(x)
    second = queue.record(first.results[0][1:3], program=square_for(place[0]))
    queue.upload(x[1:3], values)
    queue.submit(first)
    queue.submit(second)
    np.testing.assert_array_equal(queue.download(second.results[0]).result(), twice(values) ** 2)


def test_loaded_programs_fetch_each_weight_once_between_them(place, tmp_path):
    model_for(place[0]).save(tmp_path / "model.vmfb")
    source, values = Lazy(Twice().state_dict()), whole_numbers(3, 64)
    programs = [tg.load(tmp_path / "model.vmfb", weights=source)._program for _ in range(2)]
    with open_queue(programs[0], executor=place[1]) as queue:
        queue.upload(x := queue.zeros((3, 64), "f32"), values)
        for program in programs:
            queue.submit(recording := queue.record(x, program=program))
            np.testing.assert_array_equal(queue.download(recording.results[0]).result(), twice(values))
    assert len(source.fetched) == 2
    assert place[0] == "cpu" or source.most_alive == 1
    assert all(array() is None for array in source.fetched)


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["iree", "stream"])
def test_weights_on_the_gpu_are_borrowed(executor):
    model, values = Twice().cuda().requires_grad_(False), whole_numbers(3, 64)
    with open_queue(tg.compile(model, ROWS)._program, executor=executor) as queue:
        queue.upload(x := queue.zeros((3, 64), "f32"), values)
        recording = queue.record(x)
        model.second.mul_(2)
        torch.cuda.synchronize()
        queue.submit(recording)
        np.testing.assert_array_equal(queue.download(recording.results[0]).result(), 2 * twice(values))


def test_a_saved_module_yields_its_ptx():
    program = square_for("sm_80")
    found = saved.ptx_in(program.vmfb)
    assert found.keys() == program.ptx.keys()
    assert all(program.ptx[name].endswith(text) and ".target sm_80" in text for name, text in found.items())


def test_arrays_longer_than_the_ring_go_through_it_in_pieces(place, monkeypatch):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1024)
    values = np.arange(6000, dtype=np.int32).reshape(20, 100, 3).T
    with open_queue(square_for(place[0]), executor=place[1]) as queue:
        zeros = queue.download(array := queue.zeros(values.shape, "i32"))
        queue.upload(array, values)
        filled = queue.download(array)
    assert not zeros.result().any()
    np.testing.assert_array_equal(filled.result(), values, strict=True)


def test_rows_are_cleared_in_order(queue):
    array, values = queue.zeros((4, 3), "i8"), np.ones((4, 3), np.int8)
    queue.upload(array, values)
    before = queue.download(array)
    queue.clear(array[1:3])
    queue.clear(array[4:])
    after = queue.download(array)
    assert before.result().all()
    values[1:3] = 0
    np.testing.assert_array_equal(after.result(), values)


def test_values_are_converted_within_their_kind(queue):
    ids, scale = queue.zeros((1, 3), "i32"), queue.zeros((), "bf16")
    queue.upload(ids, np.array([1, -1, 2**40]))
    queue.upload(scale, np.array(0.5))
    assert queue.download(ids.reshape(-1)).result().tolist() == [1, -1, 2**31 - 1]
    assert queue.download(scale).result() == 0.5
    for wrong in (np.ones(3), np.ones(4, "i4")):
        with pytest.raises(tg.InputError, match=r"values: got .*; expected i32\[1, 3\]"):
            queue.upload(ids, wrong)


def test_what_cannot_be_used_is_named(queue, place):
    with pytest.raises(tg.InputError, match=r"takes 4,096\.00 GiB, and .* has [\d.,]+ [GM]iB free"):
        queue.zeros((2**20, 2**20), "f32")
    with pytest.raises(tg.InputError, match=r"x: got f32\[2, 32\]; expected f32\[T, 64\]"):
        queue.record(queue.zeros((2, 32), "f32"))
    with pytest.raises(tg.InputError, match="x: got a ndarray; expected one that this queue made"):
        queue.record(whole_numbers(2, 64))
    with open_queue(square_for(place[0])) as other, pytest.raises(tg.InputError, match="of another queue"):
        queue.download(other.zeros((1,), "f32"))
    with pytest.raises(tg.InputError, match="the queue is closed"):
        other.wait()
    with pytest.raises(tg.InputError, match='code for cpu, which only the executor "iree" runs'):
        open_queue(square_for("cpu"), executor="stream")


def test_memory_is_freed_when_dropped_and_at_the_end(queue, monkeypatch):
    freed, free = [], queue._backend.memory.free
    monkeypatch.setattr(queue._backend.memory, "free", lambda at, **how: (freed.append(at), free(at, **how)))
    kept, dropped = (queue.zeros((2, 64), "f32") for _ in range(2))
    recording, addresses = queue.record(kept[1:]), (kept.address, dropped.address)
    del kept, dropped
    gc.collect()
    queue.wait()
    assert [address in freed for address in addresses] == [False, True]
    queue.close()
    assert {addresses[0], recording.workspace.address} <= set(freed)


def test_the_queue_works_after_interruptions_and_from_another_thread(queue):
    x, values = queue.zeros((2, 64), "f32"), whole_numbers(2, 64)
    recording = queue.record(x)

    def step():
        queue.upload(x, values)
        queue.submit(recording)
        return queue.download(recording.results[0]).result()

    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for microseconds in range(100, 1000, 17):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                while True:
                    step()
    finally:
        signal.signal(signal.SIGALRM, earlier)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(step).result(), twice(values))
