"""Split-KV for dense attention, on devices with enough cores to call for it."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.frontend.operators.test_attention import ENCODER, GEMMA, NARROW, Layer, check
from tests.support.checks import assert_same_bits, bf16, f32
from tests.support.passes import run_pass
from tests.support.places import Cpu, as_tuple, thread_stage, tile_stage
from tilegate.compiling import lower
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels import KernelOp
from tilegate.simulator import simulate_ir
from tilegate.simulator.tile import interpret
from tilegate.tools.bench.calls import split_call

SMALL = Layer(3, 1, 24, 16, bf16)
SLIDING = Layer(6, 2, 21, 37, f32, window=600)


@dataclass(frozen=True)
class WithCores:
    cores: int
    target: str | None = None

    def __call__(self, operator, **arguments):
        program, arrays = split_call(operator, arguments)
        if self.target:
            return as_tuple(simulate_ir(thread_stage(program, self.target), *arrays, cores=self.cores))
        return as_tuple(interpret(tile_stage(program), *arrays, cores=self.cores))


def running(layer, sequences, queries, keys, target="sm_90a", cores=132):
    """The options of the launches that run, with their labels and the number of their splits."""
    program, _ = split_call("attention", layer.inputs(1, 1, 1))
    module = run_pass("decompose-operators", lower(program, *program.specs, target=target, stage="graph"))
    symbols = {"B": sequences, "T": queries, "S": keys, str(sizes.CORES): cores}

    def value_of(formula):
        return sizes.evaluate(sizes.parse(formula), symbols)

    with module.context:
        ops = [op for op in find(module, KernelOp) if value_of(op.only_if)]
        return [
            op.options | {"label": op.label, "splits": value_of(op.options.get("splits", 1))} for op in ops
        ]


def launched(*arguments, **options):
    return {op["label"]: op["splits"] for op in running(*arguments, **options)}


def test_the_sizes_of_a_call_decide():
    layer = Layer(16, 2, 256, 256, bf16)
    assert launched(layer, 1, 1, 32768) == {"split_kv_attention": 66, "combine_attention": 1}
    assert launched(layer, 8, 1, 32768)["split_kv_attention"] == 66 + 7
    for lengths in [(1, 1, 100), (1, 8192, 8192)]:
        assert launched(layer, *lengths) == {"attention": 1}
    assert launched(NARROW, 1, 1, 32768) == {"attention": 1}  # its window is short


@pytest.mark.parametrize(
    "layer", [SMALL, SLIDING, ENCODER, pytest.param(GEMMA, marks=pytest.mark.slow)], ids=str
)
def test_any_lengths_and_any_number_of_splits(layer):
    for cores, lengths in [
        (132, (1, 1, 1100)),
        (16, (2, 3, 650)),
        (24, (1, 30, 700)),
        (6, (4, 1, 600)),
        (8, (0, 1, 600)),
    ]:
        check(WithCores(cores), layer.inputs(*lengths))


def test_more_splits_than_the_combine_kernel_loads_at_once():
    check(WithCores(132), SMALL.inputs(1, 1, 9000))


def test_queries_that_see_few_keys_or_none():
    check(WithCores(132), Layer(1, 1, 16, 16, bf16).inputs(1, 600, 520))


@pytest.mark.parametrize("run", [WithCores(32), Cpu()], ids=["interpreter", "cpu"])
def test_splits_and_sequences_of_padding_alone_change_nothing(run):
    inputs = SMALL.inputs(3, 2, 900)
    mask = inputs["key_mask"]
    mask[0, :700], mask[1, 30:], mask[2] = 0, 0, 0
    clean = check(run, inputs)
    inputs["k"][mask == 0], inputs["v"][mask == 0] = np.nan, 1e4
    assert_same_bits(run("attention", **inputs), [clean])


def test_a_split_that_is_done_again_keeps_its_keys():
    inputs = SMALL.inputs(1, 1, 700)
    inputs["key_mask"][0, 400], inputs["v"][0, 400] = 0, np.inf
    check(WithCores(4), inputs)


def test_equal_scores_too_large_for_fractions_weigh_the_same_in_every_split():
    inputs = SMALL.inputs(1, 1, 700)
    inputs["q"][:], inputs["k"][:], inputs["sinks"][:] = 32768, 16384, -np.inf
    check(WithCores(8), inputs)


@pytest.mark.parametrize(
    "target", ["sm_90a", *(pytest.param(t, marks=pytest.mark.slow) for t in ("sm_80", "gfx942"))]
)
def test_every_thread(target):
    check(WithCores(3, target), SMALL.inputs(1, 2, 520))


@pytest.mark.parametrize("layer", [Layer(16, 2, 256, 256, bf16), SLIDING, ENCODER, GEMMA], ids=str)
def test_a_long_context_on_a_gpu(gpu, layer):
    for lengths in [(1, 1, 20_000), (5, 3, 1500), (70, 1, 700), (1, 70, 3000)]:
        inputs = layer.inputs(*lengths)
        assert_same_bits([check(gpu, inputs)], gpu("attention", **inputs))


def test_many_sequences_are_split_only_if_equal_blocks_would_leave_half_of_the_sms_idle():
    layer = Layer(32, 8, 256, 256, bf16)
    assert "split_kv_attention" in launched(layer, 17, 1, 2000)
    for sequences, keys in (17, 300), (20, 2000), (36, 2000):
        assert launched(layer, sequences, 1, keys) == {"attention": 1}


@pytest.mark.parametrize(
    ("sequences", "keys", "shares"),
    [(17, 600, True), (17, 9000, True), (40, 200, True), (16, 600, False), (40, 2000, False)],
)
def test_narrow_heads_share_sms_where_tiles_are_brief_or_just_outnumber_them(sequences, keys, shares):
    (op,) = running(Layer(32, 8, 128, 128, bf16), sequences, 1, keys)
    assert op.get("shares_sms", False) == shares


def test_blocks_that_share_sms():
    layer = Layer(4, 2, 24, 16, bf16)
    assert running(layer, 4, 2, 140, cores=3)[0]["shares_sms"]
    check(WithCores(3, "sm_90a"), layer.inputs(4, 2, 140))


@pytest.mark.parametrize("width", [64, 128])
def test_blocks_that_share_sms_on_a_gpu(gpu, width):
    for lengths in [(17, 1, 1100), (45, 3, 150)]:
        check(gpu, Layer(32, 8, width, width, bf16).inputs(*lengths))


@pytest.mark.parametrize(
    ("queries", "keys", "are_few"),
    [(200, 200, True), (2100, 2100, True), (2200, 2200, False), (1000, 9000, True), (2100, 9000, False)],
)
def test_a_prefill_of_few_tiles_takes_low_ones(queries, keys, are_few):
    (op,) = running(Layer(8, 1, 128, 128, bf16), 1, queries, keys)
    assert op.get("has_few_tiles", False) == are_few


def test_low_tiles_of_a_prefill_take_two_waves():
    layer = Layer(2, 1, 24, 16, bf16)
    assert running(layer, 1, 170, 170, cores=3)[0]["has_few_tiles"]
    check(WithCores(3, "sm_90a"), layer.inputs(1, 170, 170))
