"""What becomes of ATen's ops while a model is traced: our operators, or ops that have a rule in `aten_rules`.

registry     how a decomposition is declared
matmuls      products, attention and convolutions
mathematics  elementwise functions
norms        norms, distances and losses
ordering     sorts, searches and running results
pooling      windows over images
lookups      rarer gathers and scatters, and views
"""

from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tilegate.pytorch.importer.decompositions import (
    lookups,
    mathematics,
    matmuls,
    norms,
    ordering,
    pooling,
)
from tilegate.pytorch.importer.decompositions.registry import DECOMPOSITIONS

aten = torch.ops.aten

_BEYOND_CORE = """addmv dist elu grid_sampler_2d linalg_vector_norm max_pool2d_with_indices_backward
narrow_copy permute_copy unbind_copy"""
"""torch has decompositions of these too."""


def table() -> dict[Any, Any]:
    rules = dict(_core_aten_decompositions_post_autograd())
    del rules[aten.select_scatter.default]  # which would write all of the array
    return rules | get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()]) | DECOMPOSITIONS
