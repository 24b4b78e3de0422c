"""vLLM's engine with and without the plugin, at full size with random weights.

Each runs in a process of its own, which is this module, and starts from empty caches.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from tilegate.compat.vllm import SWITCH
from tilegate.tools.bench import generation

_SHORT_PROMPT = 1024
_CONTEXTS = {1: _SHORT_PROMPT, 32: _SHORT_PROMPT, 128: 400}
"""By the number of sequences. With longer ones, 80 GB would not hold 128 beside Qwen3.5."""
_CACHES = "TILEGATE_CACHE_DIR VLLM_CACHE_ROOT TRITON_CACHE_DIR FLASHINFER_WORKSPACE_BASE CUDA_CACHE_PATH"


@dataclass(frozen=True)
class Serving:
    architecture: str
    model_type: str
    config: Mapping[str, Any]
    max_model_len: int = generation.Timer.LONGEST

    def save(self, folder: str) -> None:
        from transformers import AutoConfig

        AutoConfig.for_model(
            self.model_type, architectures=[self.architecture], **self.config
        ).save_pretrained(folder)


@dataclass
class Result:
    alone: dict[str, float]
    with_plugin: dict[str, float]
    is_right = True
    """The plugin's tests compare the answers."""

    def lines(self, name: str) -> Iterator[str]:
        for work, theirs in self.alone.items():
            ours = self.with_plugin[work]
            yield f"{name:<9} {work:<40} {ours:11.3f} ms, {ours / theirs:.2f} times vLLM's {theirs:.3f}"


def measure(case: Serving, rounds: int) -> Result:
    return Result(*(_in_a_process(case, rounds, switch) for switch in "01"))


def _in_a_process(case: Serving, rounds: int, switch: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        case.save(folder)
        settings = {name: f"{folder}/{name}" for name in _CACHES.split()} | {SWITCH: switch}
        settings |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", __name__, folder, str(case.max_model_len), str(rounds)]
        subprocess.run(command, env=os.environ | settings, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "times.json").read_text())


def _times(folder: str, max_model_len: int, rounds: int) -> dict[str, float]:
    began = time.perf_counter()
    llm = _engine(folder, max_model_len=max_model_len)
    timer = _timer(llm, rounds)
    timer.ms(1, 1, 1)
    first = generation.Row("the first answer, from empty caches", 1e3 * (time.perf_counter() - began))
    llm.apply_model(_spread_routing)
    rows = [first, timer.prefill(_SHORT_PROMPT), timer.prefill(), *starmap(timer.decoding, _CONTEXTS.items())]
    return {row.work: row.ms for row in rows}


def _engine(folder: str, **options: Any) -> Any:
    from vllm import LLM

    limits = {"max_num_seqs": max(_CONTEXTS), "max_num_batched_tokens": 8192}  # the second is its server's
    without = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    return LLM(folder, dtype="bfloat16", **limits | without | {"gpu_memory_utilization": 0.95} | options)


def _timer(llm: Any, rounds: int) -> generation.Timer:
    from vllm import SamplingParams

    def generate(prompts: list[list[int]], tokens: int) -> None:
        options = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], options, use_tqdm=False)

    return generation.Timer(generate, llm.model_config.get_vocab_size(), rounds)


@torch.no_grad()
def _spread_routing(model: torch.nn.Module) -> None:
    """With vLLM's own tiny random weights, all sequences would come to choose the same experts."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.dtype == torch.bfloat16:
            weight.normal_(0, 1 if "embed_tokens" in name else 0.02)


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "quantization_config": _FP8}
GPU_CASES = {
    "V1": Serving("Qwen3MoeForCausalLM", "qwen3_moe", generation.GPU_CASES["T1"].config),
    "V2": Serving("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", {}),
    "V3": Serving("DeepseekV32ForCausalLM", "deepseek_v32", _DEEPSEEK | {"num_hidden_layers": 8}, 163840),
}

if __name__ == "__main__":
    Path(sys.argv[1], "times.json").write_text(json.dumps(_times(sys.argv[1], *map(int, sys.argv[2:]))))
