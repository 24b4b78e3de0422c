"""One mixture-of-experts layer with its experts shared out among processes.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/expert_parallel.py

It uses NCCL if every process has a GPU, and gloo on the CPU otherwise.
"""

import os

import torch
from torch import distributed

import tilegate as tg
from tilegate.pytorch import expert_parallel_moe, local_experts

EXPERTS, TOP_K, HIDDEN, INNER = 16, 4, 256, 128
ERROR_LIMIT = 1e-5


def main() -> int:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = "cuda" if on_gpus else "cpu"
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    rank, mine = distributed.get_rank(), local_experts(EXPERTS)

    # Every rank draws all experts only to check the result. A real one would load `mine` alone.
    torch.manual_seed(0)
    w_gate_up = torch.randn(EXPERTS, 2 * INNER, HIDDEN).to(device) * HIDDEN**-0.5
    w_down = torch.randn(EXPERTS, HIDDEN, INNER).to(device) * INNER**-0.5
    torch.manual_seed(1 + rank)
    x = torch.randn(100 * rank, HIDDEN).to(device)  # rank 0 has no tokens, and still serves the others
    ids, weights = tg.route(torch.randn(len(x), EXPERTS).to(device), TOP_K)

    y = expert_parallel_moe(x, w_gate_up[mine], w_down[mine], ids, weights, EXPERTS)

    alone = tg.moe(x, w_gate_up, w_down, ids, weights)
    error = float((y - alone).norm() / alone.norm()) if len(x) else 0.0
    print(f"rank {rank}: experts {mine.start} to {mine.stop - 1}, {len(x)} tokens, error {error:.1e}")
    distributed.destroy_process_group()
    return 0 if error <= ERROR_LIMIT else 1


if __name__ == "__main__":
    raise SystemExit(main())
