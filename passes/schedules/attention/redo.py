"""Keeps a value that is not finite from the queries that do not see it.

An MMA multiplies a hidden value by a probability of zero, which is NaN unless the value is finite.
Such a value reaches every row, so a tile whose first is not finite is computed again, slowly,
with no MMA for the values.
"""

from collections.abc import Callable
from dataclasses import replace
from math import gcd, inf

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import Queries
from tilegate.passes.schedules.schedule import MMA_STEP, uniform
from tilegate.passes.schedules.softmax import OnlineSoftmax

COLUMNS = 64


def store_or_redo(queries: Queries, acc: tl.Value, store: Callable[[], None]) -> None:
    if not (queries.op.causal or "key_mask" in queries.buffers):
        return store()
    is_finite = abs(uniform(tl.reduce("sum", acc, tl.COLUMNS))) < inf
    with tl.when(is_finite):
        store()
    with tl.when(~is_finite):
        columns = gcd(acc.shape[tl.COLUMNS], COLUMNS)
        for first in tl.loop(0, acc.shape[tl.COLUMNS], columns):
            _redo(replace(queries, column=queries.column + first), columns)


def _redo(queries: Queries, columns: int) -> None:
    softmax, acc = OnlineSoftmax(queries.rows), tl.Variable(tl.zeros((queries.rows, columns)))
    start, stop = queries.key_range(MMA_STEP)
    for first_key in tl.loop(start, stop, MMA_STEP):
        keys, qk = tl.Span(first_key, MMA_STEP), tl.Variable(tl.zeros((queries.rows, MMA_STEP)))
        for first in tl.loop(0, queries.op.input_types["q"].extent(-1), MMA_STEP):
            k = queries.key_window("k", keys, MMA_STEP, first).load()
            qk.set(tl.mma(queries.q.load(tl.Span(first, MMA_STEP)), k.T, qk))
        rescale, probs = queries.update(softmax, qk, keys)
        acc.set(acc * rescale)
        probs = tl.where(queries.sees(keys), probs, -1.0)
        for key in tl.loop(0, MMA_STEP):
            prob = tl.reduce("sum", tl.where(tl.iota(MMA_STEP, tl.COLUMNS) == key, probs, 0.0), tl.COLUMNS)
            value = queries.key_window("v", tl.Span(first_key + key, 1), columns).load().to(f32)
            acc.set(tl.where(prob < 0.0, acc, acc + prob * value))
    queries.store(softmax, acc)
