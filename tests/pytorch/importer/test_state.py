"""Models that write to their arguments and buffers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tilegate as tg

POOL, ROWS, PLACES = tg.Spec(("N", 4, 8), "f32"), tg.Spec(("T", 4, 8), "f32"), tg.Spec(("T",), "i64")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pool, rows, places):
        return self.function(pool, rows, places)


def arguments(pool=None):
    torch.manual_seed(0)
    return torch.randn(9, 4, 8) if pool is None else pool, torch.randn(3, 4, 8), torch.tensor([5, 1, -2])


def run(module, *given):
    return module(*given) if module.target == "cpu" else tg.simulate(module, *given)


def assert_does_as_torch(function, target="cpu", pool=None):
    module = tg.compile(Calling(function), POOL, ROWS, PLACES, target=target)
    ours = arguments(pool)
    theirs = [tensor.clone() for tensor in ours]
    got, expected = run(module, *ours), function(*theirs)
    torch.testing.assert_close((got, ours), (expected, theirs))
    assert (got is ours[0]) == (expected is theirs[0])
    return module


def writing_rows(pool, rows, places):
    pool[places] = rows


def scaling(pool, rows, places):
    return pool.mul_(0.5).add_(rows.sum(0))


def writing_a_slice(pool, rows, places):
    pool[2:4, 1:] = rows[0, 1:]


def writing_within_a_view(pool, rows, places):
    pool[:, 2][places] = rows[:, 0]


def writing_a_slice_of_a_view(pool, rows, places):
    pool[:, 2, 1:7:2][:, 1] = rows.sum()


IN_PLACE = [writing_rows, scaling, writing_a_slice, writing_within_a_view, writing_a_slice_of_a_view]


def keeping_every_version(pool, rows, places):
    before = pool.clone()
    pool.index_add_(0, places % 2, rows)
    between = pool.clone()
    pool[0] = pool[1]
    return before, between, pool.clone(), pool[places]


def swapping(pool, rows, places):
    old = pool[places]
    pool[places] = rows
    rows.copy_(old)


def shifting(pool, rows, places):
    pool.copy_(pool.roll(1, 0))
    return pool.transpose(1, 2).tril_().sum(0)


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize("function", [*IN_PLACE, keeping_every_version, swapping, shifting])
def test_an_argument_ends_up_as_in_torch(function, target):
    assert_does_as_torch(function, target)


@pytest.mark.parametrize("function", IN_PLACE)
def test_no_array_is_made_beside_the_argument(function):
    plan = tg.compile(Calling(function), POOL, ROWS, PLACES, target="cpu")._program.plan
    assert plan.updated == [0]
    assert not [a for a in [*plan.results, *plan.temporaries] if "N" in str(a.shape) and 0 not in a.shape]


@pytest.mark.parametrize("function", IN_PLACE)
def test_a_strided_argument_is_written_where_it_lies(function):
    both = torch.randn(9, 2, 4, 8)
    other = both[:, 0].clone()
    module = assert_does_as_torch(function, pool=both[:, 1])
    assert torch.equal(both[:, 0], other)
    given = arguments(both[:, 1])
    assert module._variants.program_for(given).signature.steps_in_place(0, given[0].numpy())


def test_an_updated_argument_may_share_no_element_with_another():
    module = tg.compile(Calling(writing_rows), POOL, ROWS, PLACES, target="cpu")
    pool, _, places = arguments()
    with pytest.raises(tg.InputError, match="pool: got memory that rows has too"):
        module(pool, pool[4:7], places)
    both = torch.randn(9, 2, 4, 8)
    module(both[:, 1], both[:3, 0], places)
    assert torch.equal(both[places, 1], both[:3, 0])


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8).requires_grad_(False)
        self.register_buffer("history", torch.zeros(16, 2, 8)[:, 1])
        self.register_buffer("length", torch.tensor(0), persistent=False)
        self.average = torch.zeros(8)

    def forward(self, x):
        self.history[self.length + torch.arange(x.shape[0])] = self.mix(x)
        self.length += x.shape[0]
        self.average = (self.average + x.mean(0)) / 2
        return self.history.sum(0) * self.average, self.length, self.mix.bias


def state_of(model):
    return model.history, model.length, model.average


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_buffers_carry_over_from_call_to_call(target):
    theirs = copy.deepcopy(ours := Remembering())
    module, state = tg.compile(ours, tg.Spec(("T", 8), "f32"), target=target), state_of(ours)
    for x in torch.randn(6, 8).split([3, 1, 2]):
        torch.testing.assert_close(got := run(module, x), theirs(x))
        torch.testing.assert_close(state, state_of(theirs))
    assert got[1].data_ptr() != ours.length.data_ptr()
    with pytest.raises(tg.InputError, match=r"got 2; expected 1: x$"):
        module(x, x)


def test_a_saved_module_goes_on_from_the_saved_buffers(tmp_path):
    model, x = Remembering(), torch.randn(2, 8)
    module = tg.compile(model, tg.Spec(("T", 8), "f32"), target="cpu")
    module(x)
    module.save(tmp_path / "model.vmfb", weights=tmp_path / "model.safetensors")
    loaded = tg.load(tmp_path / "model.vmfb", weights=tmp_path / "model.safetensors")
    for _ in range(2):
        np.testing.assert_allclose(loaded(x.numpy())[0], model(x)[0], atol=1e-5)


def test_buffers_that_overlap_are_refused():
    model = Remembering()
    model.average = model.history[0]
    with pytest.raises(tg.CompileError, match="share memory that is written to"):
        tg.compile(model, tg.Spec(("T", 8), "f32"), target="cpu")


def test_a_buffer_that_grows_is_refused():
    class Growing(Remembering):
        def forward(self, x):
            self.history = torch.cat([self.history, x])
            return self.history

    with pytest.raises(tg.CompileError, match=r"history is replaced by .* must keep its shape"):
        tg.compile(Growing(), tg.Spec(("T", 8), "f32"), target="cpu")
