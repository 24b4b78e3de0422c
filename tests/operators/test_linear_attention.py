from typing import NamedTuple

import numpy as np
import pytest

from tilegate import reference

from .checks import assert_close, assert_same_bits, bf16, f16, f32, normal
from .places import Interpreter

# Chunks round the state, the inverse and the updates as well. The 16-bit limits are the numbers
# in FlashInfer's tests of the output; the fastest Hopper kernels measure 4e-3 to 5e-3 in bf16.
RMS_LIMIT = {bf16: 1e-2, f16: 2e-3, f32: 2e-5}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class Heads(NamedTuple):
    q: int
    k: int
    v: int
    dk: int
    dv: int
    dtype: np.dtype

    def __str__(self):
        return "-".join(map(str, self))

    def inputs(self, lengths, seed=0, decay=(0.9, 1.0)):
        """The gated delta rule on a ragged batch. Gates near 1 let faults in the carried state show."""
        rng = np.random.default_rng(seed)
        tokens, heads = sum(lengths), max(self.q, self.v)
        return {
            "q": unit(rng.standard_normal((tokens, self.q, self.dk))).astype(self.dtype),
            "k": unit(rng.standard_normal((tokens, self.k, self.dk))).astype(self.dtype),
            "v": normal(rng, (tokens, self.v, self.dv), self.dtype),
            "log_gate": np.log(rng.uniform(*decay, (tokens, heads))).astype(f32),
            "beta": rng.random((tokens, heads), f32),
            "delta": True,
            "cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32),
            "initial_state": normal(rng, (len(lengths), heads, self.dk, self.dv), f32, 0.3),
        }


ODD = Heads(1, 1, 3, 21, 37, bf16)
ODD_F32 = Heads(4, 2, 2, 21, 37, f32)
HOPPER = Heads(1, 1, 2, 128, 128, bf16)
HOPPER_GQA = Heads(4, 2, 2, 128, 128, f16)
OLMO = Heads(1, 1, 1, 96, 192, bf16)
both_schedules = pytest.mark.parametrize("heads", [ODD_F32, HOPPER], ids=str)


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


def check(run, inputs, limit=None):
    o, state = run("linear_attention", **inputs)
    assert (o.dtype, state.dtype) == (inputs["q"].dtype, f32)
    expected_o, expected_state = reference.linear_attention(**inputs)
    assert_close(o, expected_o, limit or RMS_LIMIT[o.dtype])
    assert_close(state, expected_state, limit or RMS_LIMIT[o.dtype])
    return o, state


@pytest.mark.small
@pytest.mark.parametrize("heads", [ODD, ODD_F32, HOPPER, HOPPER_GQA, OLMO], ids=str)
def test_gated_delta_rule_on_a_ragged_batch(run, heads):
    check(run, heads.inputs([1, 63, 64, 65, 300]))


@pytest.mark.parametrize(
    ("heads", "left_out"),
    [
        (HOPPER, ["log_gate", "initial_state"]),
        (HOPPER, ["delta", "cu_seqlens"]),
        (HOPPER, ["delta", "log_gate", "beta", "cu_seqlens", "initial_state"]),
        (ODD_F32, ["delta", "beta", "initial_state"]),
    ],
    ids=["delta rule", "gated", "plain", "gated-odd"],
)
def test_other_members_of_the_family(run, heads, left_out):
    check(run, without(heads.inputs([200]), *left_out))


def test_worked_example(run):
    columns = {
        "q": [[[1, 0]], [[1, 1]], [[0, 1]]],
        "k": [[[1, 0]], [[0.6, 0.8]], [[0, 1]]],
        "v": [[[2]], [[1]], [[3]]],
        "log_gate": np.log([[0.5], [0.5], [0.25]]),
        "beta": [[1], [0.5], [0.5]],
        "initial_state": [[[[4], [2]]]],
    }
    inputs = {name: np.array(values, f32) for name, values in columns.items()}
    o, state = run("linear_attention", **inputs, delta=True, scale=1.0)
    np.testing.assert_allclose([*o.ravel(), *state.ravel()], [2, 1.5, 1.5625, 0.25, 1.5625], rtol=1e-5)


@both_schedules
@pytest.mark.parametrize("decay", [(1, 1), (0.99, 1), (0, 1)], ids=str)
def test_gates_from_none_to_strong(run, heads, decay):
    check(run, heads.inputs([330], decay=decay))


@both_schedules
def test_tiny_decay_overflows_nothing(run, heads):
    check(run, heads.inputs([64, 70], decay=(1e-12, 1e-12)))


@both_schedules
def test_a_gate_of_zero_forgets_everything_before_it(run, heads):
    inputs = heads.inputs([150])
    inputs["log_gate"][90] = -np.inf
    check(run, inputs)


@both_schedules
def test_beta_up_to_two(run, heads):
    inputs = heads.inputs([200])
    check(run, inputs | {"beta": 2 * inputs["beta"]})


def test_one_key_repeated_keeps_the_inverse_stable(run):
    inputs = HOPPER.inputs([1024 if isinstance(run, Interpreter) else 16384], decay=(0.9999, 1))
    inputs["k"][:] = inputs["k"][0]
    inputs["beta"][:] = 1 / (1 + np.exp(-8))
    check(run, inputs, limit=2e-2)  # FlashQLA's limit; every update here is a difference of near equals


@pytest.mark.small
@both_schedules
@pytest.mark.parametrize("lengths", [[0, 70, 0], [0, 0], []], ids=str)
def test_an_empty_sequence_keeps_its_initial_state(run, heads, lengths):
    inputs = heads.inputs(lengths)
    _, state = check(run, inputs)
    is_empty = np.array(lengths) == 0
    assert_same_bits([state[is_empty]], [inputs["initial_state"][is_empty]])


@pytest.mark.small
@both_schedules
def test_tokens_outside_every_sequence_give_zeros_and_are_never_used(run, heads):
    inputs = heads.inputs([100, 100]) | {"cu_seqlens": np.array([3, 40, 110], np.int32)}
    for name in ("q", "k", "v", "log_gate", "beta"):
        inputs[name][:3] = inputs[name][110:] = np.nan
    check(run, inputs)


@pytest.mark.parametrize("heads", [ODD, HOPPER], ids=str)
def test_l2norm_takes_raw_queries_and_keys(run, heads):
    rng, inputs = np.random.default_rng(1), heads.inputs([70, 130])
    inputs |= {name: normal(rng, inputs[name].shape, heads.dtype) for name in ("q", "k")}
    inputs["q"][5] = inputs["k"][6] = 0
    check(run, inputs | {"l2norm": True, "scale": 0.25})


@both_schedules
def test_a_sequence_resumes_from_its_final_state(run, heads):
    whole = heads.inputs([301])

    def part(start, stop, state):
        tokens = {name: whole[name][start:stop] for name in ("q", "k", "v", "log_gate", "beta")}
        bounds = np.array([0, stop - start], np.int32)
        return run("linear_attention", **whole | tokens | {"cu_seqlens": bounds, "initial_state": state})

    o, state = part(300, 301, part(0, 300, whole["initial_state"])[1])
    expected_o, expected_state = reference.linear_attention(**whole)
    assert_close(o, expected_o[300:], RMS_LIMIT[heads.dtype])
    assert_close(state, expected_state, RMS_LIMIT[heads.dtype])


@both_schedules
def test_any_batch_is_right_and_gives_the_same_bits_twice(run, heads):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(0, 140, rng.integers(1, 5)).tolist()
        inputs = heads.inputs(lengths, seed, decay=(1 - 10 ** rng.uniform(-3, 0), 1))
        assert_same_bits(check(run, inputs), run("linear_attention", **inputs))
