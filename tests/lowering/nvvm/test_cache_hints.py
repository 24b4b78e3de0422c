"""What an MoE layer tells L2. Its results do not depend on that."""

from ctypes import addressof, c_uint32, c_uint64, c_void_p

import pytest
import torch

import tilegate as tg
from tests.support.passes import filecheck
from tilegate.compiling import lower
from tilegate.dialect import tile
from tilegate.dialect.ir.ops import find, symbol_name
from tilegate.lowering.nvvm.tensor_maps import PROMOTE_256_BYTES, PROMOTION_WORD
from tilegate.runtime import cuda


def layer(intermediate, stage):
    shapes = (1500, 2048), (128, 2 * intermediate, 2048), (128, 2048, intermediate)
    specs = (
        *(tg.Spec(shape, "bf16") for shape in shapes),
        tg.Spec((1500, 8), "i32"),
        tg.Spec((1500, 8), "f32"),
    )
    return lower(
        lambda x, up, down, ids, w: tg.moe(x, up, down, ids, w), *specs, target="sm_90a", stage=stage
    )


@pytest.mark.parametrize(("intermediate", "hint"), [(192, (True, False)), (768, (False, True))])
def test_small_experts_are_evicted_first_and_large_ones_promoted(intermediate, hint):
    module = layer(intermediate, "tile")
    gemms = [k for k in tile.kernels(module) if symbol_name(k).startswith("experts")]
    assert len(gemms) == 2
    for kernel in gemms:
        hints = {(copy.evict_first is not None, copy.l2_promotion) for copy in find(kernel, tile.Copy)}
        assert hints == {hint, (False, False)}


def test_the_hints_reach_the_instructions():
    filecheck(layer(192, "nvvm"), """
        CHECK: cp.async.bulk.tensor{{.*}}L2::cache_hint
        CHECK: ld.global.cs.v4
    """)  # fmt: skip


@pytest.mark.gpu(target="sm_90a")
def test_the_driver_encodes_l2_promotion_in_the_same_bits():
    matrix, bf16, swizzle_128 = torch.zeros(64, 64, dtype=torch.bfloat16, device="cuda"), 9, 3

    def words(promotion):
        room = (c_uint32 * 64)()
        tensor_map = (c_uint32 * 32).from_buffer(room, -addressof(room) % 128)
        shape = (c_uint64 * 2)(64, 64), (c_uint64 * 1)(128), (c_uint32 * 2)(64, 64), (c_uint32 * 2)(1, 1)
        fields = bf16, 2, c_void_p(matrix.data_ptr()), *shape, 0, swizzle_128, promotion, 0
        cuda.call("cuTensorMapEncodeTiled", tensor_map, *fields)
        return list(tensor_map)

    plain = words(0)
    plain[PROMOTION_WORD] |= PROMOTE_256_BYTES
    assert words(3) == plain != words(0)
