"""A model's index out of range is an error, as in torch."""

import numpy as np
import pytest
import torch
from torch import nn

import tilegate as tg
from tests.pytorch.importer.test_ops import ROWS, Function, check, compiled, graph_of, randn
from tilegate.runtime.queues import open_queue

IDS = tg.Spec(("N",), "i64")


def brackets(x, ids):
    return x[ids]


def gathered(x, ids):
    return x.gather(0, ids[:, None].expand(-1, 8))


def added(x, ids):
    return x.index_add(0, ids, x[:1].expand(ids.shape[0], 8))


def in_float64(x, ids):
    return x.double()[ids].float()


@pytest.mark.parametrize(
    ("function", "least"), [(brackets, -5), (gathered, 0), (added, -5), (in_float64, -5)]
)
def test_the_error_names_the_index_and_the_line(function, least, device):
    module, x = compiled(function, ROWS, IDS, device=device), randn(5, 8)
    line = function.__code__.co_firstlineno + 1
    for index in (5, least - 1, 2**40):
        with pytest.raises(tg.InputError, match=rf"checks\.py:{line}: got the index {index}; .* length T"):
            for _ in range(2):  # a call on a stream does not wait, so the next one raises
                module(x.to(device), torch.tensor([1, index if _ == 0 else 0], device=device)).cpu()
    check(module, function, x, torch.tensor([4, max(least, 0)]), device=device)


def test_indices_that_are_sure_to_be_in_range_cost_nothing():
    def look(x, ids):
        places, last = torch.arange(x.shape[0]), x.shape[0] - 1
        chosen = x.gather(1, x.argmax(1, keepdim=True)), *x.topk(2), *x.sort()
        return *chosen, x[ids.clamp(0, last)], x[ids % x.shape[0]], x[places - 1], x.cumprod(0)

    assert "tg.index_checks" not in graph_of(look, ROWS, IDS)
    assert "tg.index_checks" in graph_of(lambda x: x[torch.arange(x.shape[0]) + 1], ROWS)


def test_a_check_takes_no_launch_and_is_simulated():
    module = tg.compile(nn.Embedding(96, 64), IDS, target="sm_90a")
    assert module.ir("tile").count('"tile.launch"') == 1
    with pytest.raises(tg.InputError, match="got the index 96; expected one within an axis of length 96"):
        tg.simulate(module, torch.tensor([3, 96]))


def test_a_queue_raises_at_its_next_wait_and_goes_on(device):
    module = tg.compile(Function(brackets), ROWS, IDS, target="cpu" if device == "cpu" else None)
    with open_queue(module._program) as queue:
        x, ids = queue.zeros((5, 8), "f32"), queue.zeros((1,), "i64")
        queue.upload(x, randn(5, 8))
        step = queue.record(x, ids)
        for index in (7, 2):
            queue.upload(ids, np.array([index]))
            queue.submit(step)
        with pytest.raises(tg.InputError, match="got the index 7"):
            queue.wait()
        (y,) = step.results
        np.testing.assert_array_equal(queue.download(y).result(), randn(5, 8)[2:3])
