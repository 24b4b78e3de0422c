"""Whole models on the simulator: called with their weights, and replayed by a queue."""

from functools import cache

import numpy as np
import pytest

import tilegate as tg
from tilegate.runtime.queues import open_queue
from tilegate.simulator import SimulatedBackend

torch = pytest.importorskip("torch")
targets = pytest.mark.parametrize("target", ["sm_90a", "gfx942"])


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mix = torch.nn.Embedding(10, 32), torch.nn.Parameter(torch.randn(32, 32))

    def forward(self, ids):
        return torch.sigmoid(self.table(ids) @ self.mix)


@cache
def module_for(target):
    return tg.compile(Gated(), tg.Spec(("T",), "i64"), target=target)


def assert_is_torchs(result, ids):
    np.testing.assert_allclose(result, Gated()(torch.from_numpy(ids)).detach().numpy(), atol=1e-5)


@targets
def test_a_model_is_simulated_with_its_weights(target):
    assert_is_torchs(tg.simulate(module_for(target), ids := np.array([3, 9, 0])), ids)


@targets
def test_a_queue_replays_a_model_and_a_program_that_keeps_state(target):
    def accumulate(total, x):
        total[...] = total + x
        return total

    rows, steps = tg.Spec(("T", 32), "f32"), np.array([[1, 2], [7, 7]])
    adder = tg.compile(accumulate, rows, rows, target=target)._program
    with open_queue(module_for(target)._program, executor=SimulatedBackend) as queue:
        ids, total = queue.zeros((2,), "i64"), queue.zeros((4, 32), "f32")
        model = queue.record(ids)
        add = queue.record(total[1:3], model.results[0], program=adder)
        seen = []
        for step in steps:
            queue.upload(ids, step)
            queue.submit(model)
            queue.submit(add)
            seen.append(queue.download(model.results[0]).result())
            assert_is_torchs(seen[-1], step)
        queue.clear(total[2:3])
        expected = np.zeros((4, 32), np.float32)
        expected[1] = sum(seen)[0]
        np.testing.assert_array_equal(queue.download(total).result(), expected)
