"""infer-layouts, and the rules that it follows."""

import pytest

import tilegate as tg
from tests.passes.layout.programs import SQUARE, after, assert_meaning_survives, gram, is_positive
from tests.support.passes import filecheck
from tilegate.dialect.ir.dtypes import bf16, f32, i32
from tilegate.dialect.tile import language as tl

GPUS = ["sm_80", "sm_90a", "gfx942"]


def assert_layouts(program, checks="CHECK-NOT: tile.convert", target="sm_90a", **options):
    module = after("infer-layouts", program, target, **options)
    filecheck(module, checks)
    assert_meaning_survives(module, program, **options)


def other_layout(x):
    """A square whose layout is fixed, and is not an accumulator's."""
    return tl.scan(x[SQUARE].load().to(f32), tl.COLUMNS)


def test_an_mma_anchors_the_work_on_its_result():
    def program(x, y):
        y[SQUARE].store(gram(x) + x[SQUARE].load().to(f32))

    assert_layouts(program, """
        CHECK: tile.mma{{.*}} -> tensor<64x64xf32, #tile.layout<"4c2 8r1 4r16">>
        CHECK: tile.load{{.*}} -> tensor<64x64xbf16, #tile.layout<"4c2 8r1 4r16">>
        CHECK-NOT: tile.convert
    """)  # fmt: skip


def test_a_tile_that_nothing_anchors_is_moved_by_coalesced_vectors():
    def program(x, y):
        y[SQUARE].store(x[SQUARE].load())

    assert_layouts(program, 'CHECK: tile.store{{.*}}#tile.layout<"16c4 8r1">')


@pytest.mark.parametrize("target", GPUS)
def test_a_result_feeds_the_next_mma_without_moving(target):
    def program(x, y):
        operand = tl.staged("x", x[SQUARE], bf16)
        scores = tl.mma(operand, operand.T)
        y[SQUARE].store(tl.mma(scores - tl.reduce("max", scores, tl.COLUMNS), operand))

    assert_layouts(program, target=target)


def test_a_load_is_repeated_in_each_layout_at_its_own_place():
    def program(x, y):
        loaded, scores = x[SQUARE].load().to(f32), gram(x)
        y[SQUARE].store(scores + loaded)
        y[SQUARE].store(tl.scan(loaded, tl.ROWS))

    assert_layouts(program, "CHECK-COUNT-2: tile.load\nCHECK: tile.mma\nCHECK-NOT: {{tile.(load|convert)}}")


def test_layouts_that_disagree_are_converted_once_for_all_users():
    def program(x, y):
        scores, other = gram(x), other_layout(x)
        y[SQUARE].store((scores + other) * other)

    assert_layouts(program, """
        CHECK: %[[OTHER:.+]] = "tile.scan"
        CHECK: "tile.convert"(%[[OTHER]])
        CHECK-NOT: tile.convert
    """)  # fmt: skip


def test_a_reduction_across_warps_first_brings_each_line_into_one_warp():
    def program(x, y):
        y[SQUARE].store(tl.reduce("sum", gram(x), tl.ROWS))

    assert_layouts(program, "CHECK: tile.mma\nCHECK-NEXT: tile.convert\nCHECK-NEXT: tile.reduce")


@pytest.mark.parametrize(
    ("rearranged", "checks"),
    [
        (lambda acc: acc[:, 16:32], "CHECK-NOT: tile.convert"),
        (lambda acc: tl.deinterleave(acc, 2, tl.COLUMNS)[1], "CHECK-NOT: tile.convert"),
        (lambda acc: acc[16:32, :], "CHECK: tile.convert\nCHECK-NEXT: tile.slice"),
        (
            lambda acc: tl.deinterleave(acc, 4, tl.COLUMNS)[1],
            "CHECK: tile.convert\nCHECK-NEXT: tile.deinterleave",
        ),
    ],
)
def test_taking_part_of_a_tile_moves_nothing_if_each_thread_keeps_its_own(rearranged, checks):
    def program(x, y):
        part = rearranged(gram(x))
        y[tl.Span(0, part.shape[0]), tl.Span(0, part.shape[1])].store(part)  # of which y keeps a corner

    assert_layouts(program, checks, y="16,16:f32")


def once(x):
    yield from tl.loop(0, is_positive(x).to(i32))


def conditionally(x):
    with tl.when(is_positive(x)):
        yield


carriers = pytest.mark.parametrize("carrier", [once, conditionally])


@carriers
@pytest.mark.parametrize("target", GPUS)
def test_a_carried_accumulator_starts_in_the_layout_of_its_mma(carrier, target):
    def program(x, y):
        acc = tl.Variable(x[SQUARE].load().to(f32))
        for _ in carrier(x):
            acc.set(gram(x, acc=acc))
        y[SQUARE].store(acc)

    assert_layouts(program, target=target)


@carriers
def test_a_carried_tile_keeps_the_layout_that_it_comes_in(carrier):
    def program(x, y):
        acc = tl.Variable(gram(x))
        for _ in carrier(x):
            acc += x[SQUARE].load().to(f32)
        y[SQUARE].store(acc)

    assert_layouts(program)


@carriers
def test_a_carried_tile_that_nothing_anchors_follows_its_user(carrier):
    def program(x, y):
        bias, rescale = tl.Variable(tl.zeros((64, 64))), tl.Variable(tl.full((64, 1), 1.0))
        for _ in carrier(x):
            bias.set(x[SQUARE].load().to(f32))
            rescale *= 2.0
        y[SQUARE].store(gram(x, acc=bias) * rescale)

    assert_layouts(program)


@carriers
def test_a_carried_vector_is_found_behind_a_chain_with_countless_paths(carrier):
    def program(x, y):
        rescale, column = tl.Variable(tl.full((64, 1), 1.0)), x[tl.Span(0, 64), tl.Span(0, 1)].load().to(f32)
        for _ in carrier(x):
            rescale *= 2.0
        for _ in range(40):
            column = tl.maximum(column, -column)
        y[SQUARE].store(gram(x) * (column + rescale))

    assert_layouts(program)


@pytest.mark.parametrize("is_condition_first", [False, True])
def test_a_rare_update_is_converted_inside_its_condition_and_nowhere_else(is_condition_first):
    def program(x, y):
        acc = tl.Variable(tl.zeros((64, 64)))
        for step in tl.loop(0, 2):
            if not is_condition_first:
                acc.set(gram(x, acc=acc))
            with tl.when(is_positive(x, step)):
                acc.set(other_layout(x))
            if is_condition_first:
                acc.set(gram(x, acc=acc))
        y[SQUARE].store(acc)

    assert_layouts(program, """
        CHECK-NOT: tile.convert
        CHECK: tile.scan
        CHECK-NEXT: tile.convert
        CHECK-NOT: tile.convert
    """)  # fmt: skip


def test_a_loop_around_a_conditional_mma_converts_only_its_initial_value():
    def program(x, y):
        acc = tl.Variable(other_layout(x))
        for step in tl.loop(0, 3):
            with tl.when(is_positive(x, step)):
                acc.set(gram(x, acc=acc))
            acc *= 2.0
        y[SQUARE].store(acc)

    assert_layouts(program, "CHECK: tile.convert\nCHECK-NEXT: scf.for\nCHECK-NOT: tile.convert")


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("is_issued_inside", [False, True])
def test_an_asynchronous_result_passes_through_a_condition_unconverted(is_issued_inside, column):
    def program(x, y):
        operand, other = tl.staged("x", x[SQUARE], bf16), other_layout(x)
        acc = tl.Variable(other if is_issued_inside else tl.mma(operand, operand.T, is_async=True))
        with tl.when(is_positive(x, column)):
            acc.set(tl.mma(operand, operand.T, is_async=True) if is_issued_inside else other)
        y[SQUARE].store(*tl.mma_wait(acc))

    assert_layouts(program, """
        CHECK: %[[OTHER:.+]] = "tile.scan"
        CHECK: "tile.convert"
        CHECK-SAME: (%[[OTHER]])
        CHECK-NOT: tile.convert
    """)  # fmt: skip


def tile_outside_roles(x, y):
    ones = tl.full((64, 64), 1.0)
    with tl.role("epilogue", warps=4):
        y[SQUARE].store(ones)


def tile_in_a_condition_outside_roles(x, y):
    with tl.when(is_positive(x)):
        y[SQUARE].store(1.0)
    with tl.role("epilogue", warps=4):
        y[SQUARE].store(2.0)


@pytest.mark.parametrize("program", [tile_outside_roles, tile_in_a_condition_outside_roles])
def test_a_tile_that_belongs_to_no_role_is_refused_at_its_line(program):
    with pytest.raises(tg.CompileError, match=r"test_inference.py:\d+: this tile belongs to no role"):
        after("infer-layouts", program)
