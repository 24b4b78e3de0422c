"""Divisions by sizes, which the host does or turns into multiplications."""

import re

import numpy as np
import pytest

import tilegate as tg
from tests.support.tile_programs import module_of
from tilegate.dialect.tile import language as tl
from tilegate.lowering.gpu.kernel import MOST_CONSTANTS

WAYS = [
    pytest.param(tg.simulate, id="simulated"),
    pytest.param(
        lambda module, *arrays: module(*arrays), id="sm_90a", marks=pytest.mark.gpu(target="sm_90a")
    ),
]
COUNT = 48


def compiled(program, outputs):
    inputs = {"numbers": f"{COUNT}:i32", "sized": "D,1:i32"}
    return tg.compile(module_of(program, inputs, outputs, target="sm_90a"))


def divisions_in(module):
    return len(re.findall(r"\b(?:div|rem)\.[us]\d", module.asm()))


def divide(numbers, sized, out):
    divisor = tl.unsigned(sized.size(0) * sized.size(0))
    for place in tl.loop(0, COUNT):
        number = tl.unsigned(numbers.read(place))
        out[place, tl.Span(0, 1)].store(number // divisor)
        out[place, tl.Span(1, 1)].store(number % divisor)


@pytest.mark.parametrize("run", WAYS)
def test_a_reciprocal_gives_the_exact_quotient_of_any_number(run):
    module, random = compiled(divide, {"out": f"{COUNT},2:i32"}), np.random.default_rng(0)
    assert divisions_in(module) == 0
    for size in (1, 2, 3, 7, 256, 641, 46340):
        divisor = size * size
        multiples = divisor * random.integers(1, (2**31 - 1) // divisor, 22, endpoint=True)
        numbers = np.array([0, 1, 2**31 - 2, 2**31 - 1, *multiples, *multiples - 1], np.int32)
        out = run(module, numbers, np.zeros((size, 1), np.int32))
        np.testing.assert_array_equal(out, np.stack(np.divmod(numbers, divisor), 1))


@pytest.mark.parametrize("run", WAYS)
def test_the_kernel_divides_by_itself_once_its_constants_are_used_up(run):
    divisors = np.arange(1, MOST_CONSTANTS + 8)

    def program(numbers, sized, out):
        for place, more in enumerate(divisors.tolist()):
            out[tl.Span(place, 1)].store(10**6 // tl.unsigned(sized.size(0) + more))

    module = compiled(program, {"out": f"{len(divisors)}:i32"})
    assert 0 < divisions_in(module) < 16
    out = run(module, np.zeros(COUNT, np.int32), np.zeros((5, 1), np.int32))
    np.testing.assert_array_equal(out, 10**6 // (5 + divisors))


@pytest.mark.parametrize("run", WAYS)
def test_the_host_does_not_divide_by_zero_where_the_kernel_would_not(run):
    def program(numbers, sized, out):
        out[tl.Span(0, 2)].store(-1)
        with tl.when(sized.size(0) > 0):
            out[tl.Span(0, 1)].store(100 // sized.size(0))
            out[tl.Span(1, 1)].store(tl.unsigned(numbers.read(0)) // sized.size(0))

    module, numbers = compiled(program, {"out": "2:i32"}), np.full(COUNT, 50, np.int32)
    for size, expected in (0, [-1, -1]), (7, [14, 7]):
        assert run(module, numbers, np.zeros((size, 1), np.int32)).tolist() == expected
