"""All cases and peers."""

from dataclasses import replace

import torch

from tilegate.tools.bench import attention, dense, fused, linear_attention, models, moe, sparse_mla

_ON_A_GPU = (sparse_mla, linear_attention, moe, attention, dense, fused, models)
GPU_CASES = {name: case for module in _ON_A_GPU for name, case in module.GPU_CASES.items()}
GPU_PEERS = {group: peers for module in _ON_A_GPU for group, peers in module.GPU_PEERS.items()}
CPU_PEERS = sparse_mla.CPU_PEERS | linear_attention.CPU_PEERS | moe.CPU_PEERS
CPU_CASES = {
    f"{name}-{label}": replace(case, dtype=dtype)
    for name, case in (sparse_mla.CPU_SHAPES | linear_attention.CPU_SHAPES | moe.CPU_SHAPES).items()
    for label, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16))
}
