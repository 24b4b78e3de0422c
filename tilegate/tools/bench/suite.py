"""All cases and peers."""

from dataclasses import replace

import torch

from tilegate.tools.bench import (
    attention,
    dense,
    fused,
    linear_attention,
    models,
    moe,
    paged_attention,
    sparse_mla,
)

_ON_A_GPU = (sparse_mla, linear_attention, moe, attention, paged_attention, dense, fused, models)
GPU_CASES = {name: case for module in _ON_A_GPU for name, case in module.GPU_CASES.items()}
GPU_PEERS = {group: peers for module in _ON_A_GPU for group, peers in module.GPU_PEERS.items()}
_ON_A_CPU = (sparse_mla, linear_attention, moe, paged_attention)
CPU_PEERS = {group: peers for module in _ON_A_CPU for group, peers in module.CPU_PEERS.items()}
CPU_CASES = {
    f"{name}-{label}": replace(case, dtype=dtype)
    for module in _ON_A_CPU
    for name, case in module.CPU_SHAPES.items()
    for label, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16))
}
