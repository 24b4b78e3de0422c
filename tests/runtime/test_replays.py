"""A call that comes again with the same sizes and addresses is recorded, and then replayed."""

import numpy as np
import pytest

import tilegate as tg
from tests.lowering.host.launches import module_with, result_of
from tests.lowering.programs import small_integers
from tilegate.runtime.replays import Replays

READS = [[0], [1], [0, 2], [1, 3], [4]]


def test_only_a_recent_call_that_repeats_is_recorded_and_only_once():
    replays = Replays()
    assert replays.find("a", object) is None
    recorded = replays.find("a", object)
    assert recorded is not None and replays.find("a", object) is recorded
    assert not any(replays.find(other, object) for other in range(100))
    assert replays.find("a", object) is None


def test_a_replay_reads_new_values_and_other_sizes_get_their_own():
    program = tg.compile(module_with(READS))._program
    executor, (x, y, workspace) = program.hal_executor(None), np.zeros((3, 64, 64), np.float32)
    weights, addresses = program.weights.on(executor.device), [a.ctypes.data for a in (x, y, workspace)]
    for step, rows in enumerate([2, 5, 2, 5, 2, 5]):
        x[...], y[...] = small_integers(x.shape, "f32") + step, -1
        executor.run(program.sizes_for({"T": rows}, executor), addresses, weights)
        np.testing.assert_array_equal(y[:rows], result_of(READS, x[:rows]))
        assert (y[rows:] == -1).all()
    assert [bool(commands) for commands in weights.replays._latest.values()] == [True, True]


def test_a_replay_follows_weights_that_change_or_move():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5))).requires_grad_(False)
    module, x = tg.compile(model, tg.Spec(("T", 8), "f32"), target="cpu"), torch.ones(2, 8)
    for step in range(20):
        if step == 10:
            model[4].weight.data = -model[4].weight.data
        model[4].bias += 1
        torch.testing.assert_close(module(x), model(x))
