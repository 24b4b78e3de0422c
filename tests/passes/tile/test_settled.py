"""find-settled-buffers, on decoding, whose plan should be made before the launch waits."""

import pytest

import tilegate as tg
from tests.frontend.operators.test_paged_attention import AXES, QWEN
from tests.support.passes import filecheck
from tilegate.compiling import lower
from tilegate.dialect import tile
from tilegate.dialect.ir.ops import symbol

ARRAYS = [QWEN.inputs([(70, 1)])[name] for name in AXES]


def attend(q, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens):
    return tg.paged_attention(q * 2, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens)


def attend_twice(q, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens):
    out, *caches = attend(q, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens)
    return attend(out, k, v, *caches, block_table, cu_seqlens, seq_lens + 1)


@pytest.mark.parametrize(("function", "unchanged"), [(attend, {"seq_lens"}), (attend_twice, set())])
def test_only_arguments_that_stay_unchanged_in_all_launches_are_settled(function, unchanged):
    facts = tile.kernel_facts(symbol(lower(function, *ARRAYS, target="sm_90a", stage="tile"), "paged_decode"))
    settled = {facts["buffers"][place] for place in facts["settled"]}
    assert settled == {"k", "v", "block_table", "cu_seqlens"} | unchanged


def test_decoding_finds_and_prefetches_its_pages_before_it_waits():
    filecheck(str(symbol(lower(attend, *ARRAYS, target="sm_90a", stage="nvvm"), "paged_decode")), """
        CHECK: llvm.load
        CHECK: prefetch.global.L2
        CHECK: griddepcontrol.wait
        CHECK: cp.async.cg
    """)  # fmt: skip
