"""A forked child works and ends, whatever its parent had running."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
FORKING = """
import os, signal, sys, threading
import numpy as np
import tilegate as tg

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()
    print(os.waitpid(child, 0)[1], end=" ", flush=True)

double = tg.compile(lambda x: x + x, tg.Spec(("T", 4), "f32"), target="cpu")
x = np.ones((3, 4), "f4")
"""


def statuses(script):
    command, environment = [sys.executable, "-c", FORKING + script], os.environ | {"OMP_NUM_THREADS": "2"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()


def test_a_child_exits_calls_compiles_and_forks_again_while_a_thread_is_calling():
    script = """
def call():
    assert (double(x) == 2).all()

def compile_anew():
    assert (tg.compile(lambda x: x * x * x, x, target="cpu")(2 * x) == 8).all()

def keep_calling():
    while not done.is_set():
        call()

call()
done = threading.Event()
threading.Thread(target=keep_calling).start()
for work in lambda: None, call, lambda: globals().pop("double"), compile_anew:
    in_a_child(work)
in_a_child(lambda: (call(), in_a_child(call)))
done.set()
"""
    assert statuses(script) == ["0"] * 6


def test_a_child_leaves_its_parents_queue_and_recordings_alone():
    script = """
from tilegate.runtime import hal
from tilegate.runtime.queues import open_queue

hal.LEAST_LAUNCHES = 1
queue = open_queue(double._program)
step = queue.record(array := queue.zeros((3, 4), "f32"))
queue.upload(array, x)
for _ in range(50):
    queue.submit(step)
    double(x)

def is_refused():
    try:
        queue.submit(step)
    except tg.InputError:
        return
    sys.exit(1)

def open_another():
    with open_queue(double._program) as own:
        own.submit(own.record(own.zeros((3, 4), "f32")))

def drop_all():
    global step, queue, double
    del step, queue, double

for work in lambda: None, is_refused, open_another, drop_all:
    in_a_child(work)
assert (queue.download(step.results[0]).result() == 2).all()
"""
    assert statuses(script) == ["0"] * 4


@pytest.mark.slow
def test_a_call_leaves_no_threads_that_a_childs_torch_would_wait_for():
    pytest.importorskip("torch")
    script = """
import torch
double(torch.ones(3, 4))
in_a_child(lambda: double(torch.ones(4, 2**17).T))
assert double(torch.ones(4, 2**17).T).sum() == 2**20
"""
    assert statuses(script) == ["0"]
