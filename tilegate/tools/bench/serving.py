"""vLLM's engine with and without the plugin, at full size with random weights.

Each runs in a process of its own, which is this module, and starts from empty caches.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilegate.compat.vllm import SWITCH
from tilegate.tools.bench import generation

_PROMPT, _SHORT, _LONG, _PREFILL, _BATCHES = 1024, 16, 144, 8192, (1, 32, 128)
_CACHES = "TILEGATE_CACHE_DIR VLLM_CACHE_ROOT TRITON_CACHE_DIR FLASHINFER_WORKSPACE_BASE CUDA_CACHE_PATH"


@dataclass(frozen=True)
class Serving:
    architecture: str
    model_type: str
    config: Mapping[str, Any]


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
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model(case.model_type, architectures=[case.architecture], **case.config)
        config.save_pretrained(folder)
        settings = {name: f"{folder}/{name}" for name in _CACHES.split()} | {SWITCH: switch}
        settings |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", __name__, folder, str(rounds)]
        subprocess.run(command, env=os.environ | settings, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "times.json").read_text())


def _times(folder: str, rounds: int) -> dict[str, float]:
    """A token's time is the difference between runs of 144 and 16 new tokens, over 128."""
    began = time.perf_counter()
    from vllm import LLM, SamplingParams

    def ms(batch: int, context: int, tokens: int) -> float:
        prompts = [{"prompt_token_ids": ids} for ids in torch.randint(100_000, (batch, context)).tolist()]
        options = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, options, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start)

    limits = {"max_model_len": _PREFILL + 1, "max_num_seqs": max(_BATCHES), "gpu_memory_utilization": 0.95}
    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enable_prefix_caching=False,
        **limits,
    )
    ms(1, _SHORT, 1)
    times = {"the first answer, from empty caches": 1e3 * (time.perf_counter() - began)}
    llm.apply_model(_spread_routing)
    times[f"the first token after {_PREFILL}"] = statistics.median(
        [ms(1, _PREFILL, 1) for _ in range(rounds + 1)][1:]
    )
    for batch in _BATCHES:
        ms(batch, _PROMPT, _SHORT)
        longer = [ms(batch, _PROMPT, _LONG) - ms(batch, _PROMPT, _SHORT) for _ in range(rounds)]
        times[f"a token for each of {batch}, after {_PROMPT}"] = statistics.median(longer) / (_LONG - _SHORT)
    return times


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
    "V3": Serving("DeepseekV32ForCausalLM", "deepseek_v32", _DEEPSEEK | {"num_hidden_layers": 8}),
}

if __name__ == "__main__":
    Path(sys.argv[1], "times.json").write_text(json.dumps(_times(sys.argv[1], int(sys.argv[2]))))
