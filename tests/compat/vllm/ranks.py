"""The program of one of two ranks on gloo: ranks.py RANK FOLDER."""

import sys
from pathlib import Path

from tests.compat.vllm import checkpoints, layers
from tests.compat.vllm.serving import loaded

_EXPERTS = {"enable_expert_parallel": True}
CASES = {
    "tensor": ("qwen3_next", {}, [layers.check_experts, layers.check_recurrent]),
    "experts": ("qwen3_moe", _EXPERTS, [layers.check_experts]),
    "one and a half FP8 blocks": ("qwen3_moe+fp8", {}, [layers.check_experts]),
    "one and a half MXFP4 blocks": ("gpt_oss+mxfp4", {}, [layers.check_experts]),
    "MXFP4 experts": ("gpt_oss+mxfp4", _EXPERTS, [layers.check_experts]),
    "round robin": (
        "deepseek_v32",
        _EXPERTS | {"expert_placement_strategy": "round_robin"},
        [layers.check_experts, layers.check_sparse],
    ),
    "KDA": ("kimi_linear", {}, [layers.check_recurrent]),
    "Mamba-2": ("mamba2", {}, [layers.check_recurrent]),
}


def main(rank, folder):
    for number, (case, (name, options, checks)) in enumerate(CASES.items()):
        saved, original = checkpoints.write(name, folder / f"{case} {rank}")
        with loaded(saved, rank, folder / f"store{number}", tensor_parallel_size=2, **options) as served:
            for check in checks:
                check(served, original)
        print("passed:", case, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
