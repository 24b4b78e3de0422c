import re
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import tilegate as tg
from tests.support.checks import assert_close, assert_same_bits, bf16, f16, f32, normal
from tests.support.places import GPUS, PLACES, Cpu, Interpreter
from tilegate import reference
from tilegate.compiling import lower
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import MAIN, body_of, find, symbol
from tilegate.dialect.kernels.linear_attention import PlanSegments
from tilegate.lowering.gpu.kernel import MOST_BINDINGS
from tilegate.simulator.tile import interpret
from tilegate.tools.bench.calls import split_call

# Chunks round the state, the inverse and the updates as well, so they err more than one product.
RMS_LIMIT = {bf16: 5e-3, f16: 1e-3, f32: 2e-5}
PER_TOKEN = ("q", "k", "v", "log_gate", "beta")
MEMBERS = {  # the axes of the gate, and whether the delta rule applies
    "plain": (None, False),
    "Lightning": ("H", False),
    "Mamba-2": ("TH", False),
    "GLA": ("THk", False),
    "delta rule": (None, True),
    "gated delta rule": ("TH", True),
    "KDA": ("THk", True),
}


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

    def inputs(self, lengths, seed=0, decay=(0.9, 1.0), member="gated delta rule"):
        """A ragged batch. Gates near 1 let faults in the carried state show."""
        rng = np.random.default_rng(seed)
        tokens, heads = sum(lengths), max(self.q, self.v)
        gate_axes, delta = MEMBERS[member]
        gate_shape = [{"T": tokens, "H": heads, "k": self.dk}[axis] for axis in gate_axes or ""]
        inputs = {
            "q": unit(rng.standard_normal((tokens, self.q, self.dk))).astype(self.dtype),
            "k": unit(rng.standard_normal((tokens, self.k, self.dk))).astype(self.dtype),
            "v": normal(rng, (tokens, self.v, self.dv), self.dtype),
            "log_gate": np.log(rng.uniform(*decay, gate_shape)).astype(f32),
            "beta": rng.random((tokens, heads), f32),
            "delta": delta,
            "cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32),
            "initial_state": normal(rng, (len(lengths), heads, self.dk, self.dv), f32, 0.3),
        }
        return without(inputs, *["log_gate"] * (not gate_axes), *["beta"] * (not delta))


ODD = Heads(1, 1, 3, 21, 37, bf16)
ODD_F32 = Heads(4, 2, 2, 21, 37, f32)
HOPPER = Heads(1, 1, 2, 128, 128, bf16)
HOPPER_GQA = Heads(2, 1, 1, 128, 128, f16)
OLMO = Heads(1, 1, 1, 96, 192, bf16)
LONE = Heads(1, 1, 1, 64, 72, bf16)
both_schedules = pytest.mark.parametrize("heads", [ODD_F32, HOPPER], ids=str)
on_gpu_schedules = pytest.mark.parametrize("run", [place for place in PLACES if place.id != "cpu"])
each_kind_of_chunk = pytest.mark.parametrize(
    ("heads", "member"),
    [(ODD_F32, "gated delta rule"), (HOPPER, "gated delta rule"), (HOPPER, "KDA")],
    ids=str,
)


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


def check(run, inputs, limit=None, operator="linear_attention"):
    """Compares every result with the recurrence, and leaves `inputs` as they are."""
    results = run(operator, **{name: copy(value) for name, value in inputs.items()})
    assert results[0].dtype == inputs["q"].dtype
    for result, expected in zip(results, getattr(reference, operator)(**inputs), strict=True):
        assert_close(result, expected, limit or max(RMS_LIMIT[result.dtype], RMS_LIMIT[inputs["q"].dtype]))
    return results


def with_many_cores(run):
    """Enough to split sequences of any kind."""
    return replace(run, cores=8) if isinstance(run, Interpreter) else run


def tokens_of(inputs, index):
    return inputs | {name: inputs[name][index] for name in PER_TOKEN if name in inputs}


def with_raw_gates(inputs, seed=1):
    """What a model passes when it leaves the norm and the activations to the operator."""
    rng, gate = np.random.default_rng(seed), inputs["log_gate"]
    raw = {
        name: normal(rng, inputs[name].shape, inputs["q"].dtype) for name in ("q", "k", "log_gate", "beta")
    }
    per_head = gate.shape[inputs["q"].ndim - 2 :]
    parameters = {"A_log": normal(rng, per_head[:1], f32), "dt_bias": normal(rng, per_head, f32) - 4}
    return inputs | raw | parameters | {"l2norm": True, "gate": "softplus", "beta_activation": "sigmoid"}


@pytest.mark.small
@pytest.mark.parametrize("heads", [ODD, ODD_F32, HOPPER, HOPPER_GQA, OLMO], ids=str)
def test_gated_delta_rule_on_a_ragged_batch(run, heads):
    check(run, heads.inputs([1, 63, 64, 65, 200]))


@on_gpu_schedules
@pytest.mark.parametrize("member", MEMBERS)
def test_every_member_of_the_family(run, member):
    check(run, HOPPER.inputs([150], member=member))


def test_the_widest_heads_without_cu_seqlens_or_a_state(run):
    check(run, without(Heads(1, 1, 1, 256, 256, bf16).inputs([100]), "cu_seqlens", "initial_state"))


@pytest.mark.small
@on_gpu_schedules
@pytest.mark.parametrize(
    ("heads", "member"),
    [
        (Heads(1, 1, 2, 128, 16, bf16), "KDA"),
        pytest.param(Heads(1, 1, 1, 256, 16, bf16), "GLA", marks=pytest.mark.slow),
        pytest.param(Heads(1, 1, 1, 256, 16, bf16), "gated delta rule", marks=pytest.mark.slow),
        pytest.param(Heads(1, 1, 1, 256, 16, f16), "KDA", marks=pytest.mark.slow),
        pytest.param(Heads(2, 1, 1, 136, 21, bf16), "KDA", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_prepared_chunks_of_a_ragged_batch_with_raw_gates(run, heads, member):
    inputs = heads.inputs([3, 0, 66, 1], member=member)
    check(run, with_raw_gates(inputs | {"beta": np.ones((70, max(heads.q, heads.v)))}))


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
@pytest.mark.parametrize("decay", [(0.99, 1), (0, 1)], ids=str)
def test_gates_from_none_to_strong(run, heads, decay):
    check(run, heads.inputs([330], decay=decay))


@each_kind_of_chunk
def test_tiny_decay_overflows_nothing(run, heads, member):
    check(run, heads.inputs([64, 70], decay=(1e-12, 1e-12), member=member))


def test_no_decay_is_the_ungated_delta_rule(run):
    inputs = HOPPER.inputs([330], decay=(1, 1))
    assert_same_bits(check(run, inputs), run("linear_attention", **without(inputs, "log_gate")))


@on_gpu_schedules
@pytest.mark.parametrize(("member", "dk"), [("KDA", 128), ("KDA", 64), ("KDA", 16), ("gated delta rule", 16)])
def test_gates_that_hardly_decay_let_no_rounding_build_up(run, member, dk):
    inputs = Heads(1, 1, 1, dk, 64, bf16).inputs([1000], member=member, decay=(0.999, 1))
    check(run, without(inputs, "beta"))


@on_gpu_schedules
@pytest.mark.parametrize(
    "lengths",
    [[600, 0, 500, 510, 520], [30, 2050, 0], [450, 440, 430, 460, 420], [400, 350, 1100, 380]],
    ids=["even", "uneven", "one left over", "one outlasts"],
)
def test_kda_shares_a_batch_between_its_two_ways(run, lengths):
    """The bounds leave out the first three tokens, and one channel is steep for a while."""
    is_interpreted = isinstance(run, Interpreter)
    heads = Heads(1, 1, 1 if is_interpreted else 33, 128, 16, bf16)
    inputs = served(heads, lengths, [4, 1, -1, 0, 2][: len(lengths)], member="KDA") | {"l2norm": True}
    inputs["cu_seqlens"][0], inputs["log_gate"][100:170, :, 7] = 3, -9
    check(replace(run, cores=4) if is_interpreted else run, inputs)


@on_gpu_schedules
def test_a_sequence_that_outlasts_the_others_has_its_columns_shared_out(run):
    is_interpreted = isinstance(run, Interpreter)
    inputs = Heads(1, 1, 1 if is_interpreted else 64, 16, 72, bf16).inputs([3, 600, 0])
    check(replace(run, cores=2) if is_interpreted else run, inputs)


def test_neighbouring_channels_may_forget_at_once_and_never(run):
    inputs = HOPPER.inputs([150], member="KDA")
    inputs["log_gate"][..., ::3], inputs["log_gate"][..., 1::3] = -25, 0
    check(run, inputs)


@pytest.mark.parametrize("log_gate", [-1.7, -1.8, -3.5, -6.9, -7])
def test_channel_gates_on_either_side_of_each_limit_of_range(run, log_gate):
    """Over 32, 16 or 8 tokens they decay by about 2**-80. Only one channel does, and only for a while."""
    inputs = HOPPER.inputs([130], member="KDA")
    inputs["log_gate"][40:, :, 77] = log_gate
    inputs["q"][..., 77], inputs["k"][..., 77] = 0.7, 0.5
    check(run, inputs)


@each_kind_of_chunk
def test_a_gate_of_zero_forgets_everything_before_it(run, heads, member):
    inputs = heads.inputs([150], member=member)
    inputs["log_gate"][90] = -np.inf
    check(run, inputs)


@both_schedules
def test_beta_up_to_two(run, heads):
    inputs = heads.inputs([200])
    check(run, inputs | {"beta": 2 * inputs["beta"]})


@pytest.mark.parametrize(
    ("tokens", "beta", "is_one_key", "peers_errors"),
    [
        (16384, 1 / (1 + np.exp(-8)), True, (1.758e-2, 5.043e-2)),
        (1024, 1 / (1 + np.exp(-8)), True, (1.522e-2, 2.983e-2)),
        (1024, 1.95, False, (1.143e-2, 1.348e-2)),
    ],
    ids=["one key repeated", "one key repeated, short", "beta near 2 and no decay"],
)
def test_ill_conditioned_inputs_keep_the_inverse_stable(run, tokens, beta, is_one_key, peers_errors):
    """The errors are those of flash-linear-attention 0.6.2 on an H100, on these very inputs."""
    if (tokens, is_one_key) != (1024, True) and isinstance(run, Interpreter):
        pytest.skip("too long to interpret")
    rng = np.random.default_rng(0)
    q, k = (unit(rng.standard_normal((tokens, 1, 128))).astype(bf16) for _ in "qk")
    inputs = HOPPER.inputs([tokens]) | {
        "q": q,
        "k": k[:1].repeat(tokens, 0) if is_one_key else k,
        "v": normal(rng, (tokens, 2, 128), bf16),
        "log_gate": np.full((tokens, 2), -5e-5 if is_one_key else 0, f32),
        "beta": np.full((tokens, 2), beta, f32),
    }
    inputs["initial_state"][:] = 0
    results, expected = run("linear_attention", **inputs), reference.linear_attention(**inputs)
    for result, values, peers_error in zip(results, expected, peers_errors, strict=True):
        assert_close(result, values, 1.5 * peers_error)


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


def test_l2norm_takes_raw_queries_and_keys(run):
    rng, inputs = np.random.default_rng(1), HOPPER.inputs([70, 130])
    inputs |= {name: normal(rng, inputs[name].shape, bf16) for name in ("q", "k")}
    inputs["q"][5] = inputs["k"][6] = 0
    check(run, inputs | {"l2norm": True, "scale": 0.25})


@pytest.mark.parametrize(
    ("heads", "member", "options"),
    [
        (HOPPER, "gated delta rule", {}),
        (ODD_F32, "KDA", {"gate": "sigmoid", "gate_bound": -5.0, "beta_activation": "double_sigmoid"}),
    ],
    ids=["softplus", "bounded"],
)
def test_the_models_activations_are_fused(run, heads, member, options):
    check(run, with_raw_gates(heads.inputs([70, 130], member=member)) | options)


def test_a_gate_may_be_given_as_the_decay_itself(run):
    inputs = ODD_F32.inputs([100])
    inputs["log_gate"][50] = -np.inf
    linear = check(run, inputs | {"log_gate": np.exp(inputs["log_gate"]), "gate": "linear"})
    for result, from_logarithms in zip(linear, run("linear_attention", **inputs), strict=True):
        assert_close(result, from_logarithms, RMS_LIMIT[f32])


@pytest.mark.parametrize("member", ["gated delta rule", "GLA"])
def test_a_batch_of_equal_lengths_needs_no_cu_seqlens(run, member):
    inputs = without(LONE.inputs([70] * 3, member=member), "cu_seqlens") | {"state_dtype": "bf16"}
    o, state = check(run, tokens_of(inputs, np.arange(210).reshape(3, 70)))
    assert (o.shape[:2], state.dtype) == ((3, 70), bf16)


def served(heads, lengths, slots, dtype=f32, **options):
    """With a pool of five, keys last, and a checkpoint every 128 tokens behind one row that is not ours."""
    rng, inputs = np.random.default_rng(2), heads.inputs(lengths, **options)
    state = inputs.pop("initial_state").mT.shape[1:]
    starts = np.cumsum([1, *(length // 128 for length in lengths)], dtype=np.int32)
    return inputs | {
        "pool": normal(rng, (5, *state), dtype, 0.3),
        "slots": np.array(slots, np.int32),
        "state_layout": "vk",
        "checkpoints": np.ones((starts[-1], *state), f32),
        "checkpoint_starts": starts[:-1],
        "checkpoint_every": 128,
    }


@pytest.mark.small
@pytest.mark.parametrize(("heads", "dtype"), [(ODD_F32, f32), (HOPPER, bf16)], ids=str)
def test_a_pool_is_updated_at_its_slots_and_checkpoints_are_kept(run, heads, dtype):
    inputs = served(heads, [300, 0, 127, 128], [4, 1, -1, 0], dtype)
    _, pool, checkpoints = check(run, inputs)
    assert_same_bits([pool[1:4], checkpoints[0]], [inputs["pool"][1:4], inputs["checkpoints"][0]])


def with_every_array():
    return with_raw_gates(served(HOPPER, [300, 0, 127, 128], [4, 1, -1, 0], bf16))


def test_every_array_reaches_the_kernels_although_a_gpu_has_too_few_bindings():
    program, _ = split_call("linear_attention", with_every_array())
    hal = lower(program, *program.specs, target="sm_90a", stage="hal")
    layouts = re.findall(r"bindings = \[(.*?)\]", str(hal))
    assert 13 < max(layout.count("storage_buffer") for layout in layouts) <= MOST_BINDINGS


@pytest.mark.parametrize("run", GPUS)
def test_every_optional_array_at_once(run):
    check(run, with_every_array())


@on_gpu_schedules
@pytest.mark.parametrize("member", ["gated delta rule", "Mamba-2", "GLA", "KDA"])
def test_a_long_sequence_is_cut_exactly(run, member):
    """Gates so near 1, and writes so weak, that the initial state still counts at the end."""
    inputs = served(LONE, [0, 2100], [0, 3], decay=(0.999, 1), member=member)
    inputs["beta"] = np.full((2100, 1), 0.02, f32)
    check(with_many_cores(run), inputs)


def planned(lengths, cores):
    """The table of segments that the first launch makes."""
    program, arrays = split_call("linear_attention", LONE.inputs(lengths))
    module = lower(program, *program.specs, target="sm_90a", stage="tile")
    with module.context:
        plan, *others, finish = body_of(symbol(module, MAIN)).operations
        for index, result in enumerate(list(plan.results)[:2]):
            finish.operands[index] = result
        for launch in reversed(others):
            launch.erase()
    segments, (count,) = interpret(module, *arrays, cores=cores)
    return segments[:count, :3].tolist()


def test_the_plan_puts_long_segments_first_and_cuts_only_what_would_leave_cores_idle():
    assert planned([5, 300, 0, 100], cores=6) == [[1, 5, 305], [3, 305, 405], [0, 0, 5], [2, 305, 305]]
    assert planned([2100, 2100, 2100], cores=4) == [[0, 0, 2100], [1, 2100, 4200], [2, 4200, 6300]]
    cut = [[1, 10 + start, min(10 + start + 448, 3010)] for start in range(0, 3000, 448)]
    assert planned([10, 3000], cores=8) == [*cut, [0, 0, 10]]


@pytest.mark.parametrize(
    ("lengths", "is_planned"),
    [([7, 122, 71], False), ([600, 5], False), ([600, 5, 9], True), ([1] * 99, False), ([4000], True)],
)
def test_a_plan_is_launched_only_where_it_could_split_or_its_order_could_pay(lengths, is_planned):
    specs = [tg.Spec(("T", 32, 128), bf16)] * 3 + [tg.Spec(("N+1",), "i32")]
    module = lower(
        lambda q, k, v, bounds: tg.linear_attention(q, k, v, cu_seqlens=bounds),
        *specs,
        target="sm_90a",
        stage="kernels",
    )
    with module.context:
        (guard,) = (sizes.parse(plan.only_if) for plan in find(module, PlanSegments))
    assert sizes.evaluate(guard, {"T": sum(lengths), "N": len(lengths), str(sizes.CORES): 132}) == is_planned


def test_the_plan_cuts_long_sequences_among_many_short_ones():
    lengths = [1] * 70 + [3000] + [2] * 70 + [3000]
    starts, table = np.cumsum([0, *lengths]).tolist(), planned(lengths, cores=7)
    cut = [
        [i, starts[i] + at, min(starts[i] + at + 1024, starts[i + 1])]
        for i in (70, 141)
        for at in (0, 1024, 2048)
    ]
    assert table[:6] == cut
    assert sorted(table[6:]) == [[i, starts[i], starts[i + 1]] for i in range(141) if i != 70]


@pytest.mark.slow
@on_gpu_schedules
def test_long_sequences_among_single_tokens(run):
    check(with_many_cores(run), LONE.inputs([1] * 5 + [2100] + [1] * 62 + [2050], decay=(0.99, 1)))


def test_more_sequences_than_are_planned_together(run):
    check(run, LONE.inputs(np.random.default_rng(0).integers(0, 4, 70).tolist()))


@pytest.mark.parametrize("bounds", [[0, 90, 40], [0, 40, 101], [-7, 2**31 - 1, 3]], ids=str)
def test_wild_cu_seqlens_are_refused_in_host_memory_and_harmless_elsewhere(run, bounds):
    inputs = HOPPER.inputs([50, 50]) | {"cu_seqlens": np.array(bounds, np.int32)}
    if isinstance(run, Cpu):
        with pytest.raises(tg.InputError, match="cu_seqlens"):
            run("linear_attention", **inputs)
        return
    inputs["cu_seqlens"] = np.clip(inputs["cu_seqlens"], 0, 100)
    _, state = run("linear_attention", **inputs | {"cu_seqlens": np.array(bounds, np.int32)})
    assert_close(state, reference.linear_attention(**inputs)[1], RMS_LIMIT[bf16])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate": "exp"}, "gate: got 'exp'; expected 'log', 'linear', 'softplus' or 'sigmoid'"),
        ({"A_log": np.ones(4, f32)}, "gate: got 'log', which has no use for A_log"),
        ({"gate": "sigmoid", "gate_bound": 5}, "gate_bound: got 5.0; expected less than 0"),
        ({"beta": None, "beta_activation": "sigmoid"}, "beta: got nothing"),
        ({"state_layout": "vk"}, r"initial_state: got f32\[1, 4, 21, 37\]; expected shape \[N, H, dv, dk\]"),
        ({"slots": np.zeros(1, np.int32)}, "initial_state: got it beside a pool"),
        ({"checkpoint_every": 100}, "checkpoint_every: got 100; expected a positive multiple of 64"),
        ({"checkpoint_every": 64}, "checkpoints: got nothing"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(tg.InputError, match=message):
        tg.linear_attention(**ODD_F32.inputs([3]) | change)


@pytest.mark.parametrize("seed", range(len(MEMBERS)))
def test_any_member_heads_and_lengths_are_right_and_give_the_same_bits_twice(run, seed):
    rng = np.random.default_rng(seed)
    groups, ratio = rng.integers(1, 3), rng.integers(1, 4)
    q, v = rng.permutation([groups, groups * ratio]).tolist()
    heads = Heads(q, min(q, v), v, *rng.choice([16, 40, 64, 100], 2).tolist(), [bf16, f16, f32][seed % 3])
    for least_decay in (0, 0.999):
        lengths = rng.integers(0, 140, rng.integers(1, 3)).tolist()
        inputs = heads.inputs(lengths, seed, (least_decay, 1), list(MEMBERS)[seed])
        results = check(run, inputs)
    assert_same_bits(results, run("linear_attention", **inputs))


@pytest.mark.small
@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_a_batch_with_no_more_tokens_than_sequences_takes_the_recurrence_itself(run, layout):
    inputs = served(ODD_F32, [1, 0, 2, 1, 0, 0], [4, 1, 2, -1, -1, 0])
    inputs = without(inputs, "checkpoints", "checkpoint_starts", "checkpoint_every")
    inputs["pool"] = np.ascontiguousarray(inputs["pool"].mT if layout == "kv" else inputs["pool"])
    inputs["cu_seqlens"][-4:] = 3, 3, 3, 3  # the last token is padding
    o, _ = check(run, inputs | {"state_layout": layout})
    assert o[:3].all() and not o[3].any()
