"""The real engine's log-probabilities, with the plugin if the environment asks: engine.py MODEL FOLDER.

Each request may only repeat one token, so that every run sees the same sequences.
"""

import os
import sys
from pathlib import Path

import torch

from tests.compat.vllm.checkpoints import VOCABULARY, write

MODELS = {"qwen3_moe": {}, "qwen3_next": {}, "deepseek_v32": {"index_topk": 512}}
NEW_TOKENS = 12


def rounds_of_prompts():
    """The longest takes two chunks. Later rounds begin as the first does, and the last is short."""
    random = torch.Generator().manual_seed(0)
    first = [torch.randint(VOCABULARY, (n,), generator=random).tolist() for n in (1, 1300, 37, 700, 130)]
    short = [first[3][:320] + first[1][:150], first[1][500:800], first[2]]
    return first, [first[1] + first[2], first[3][:650] + first[4], first[0]], short


def main(name, folder):
    from vllm import LLM, SamplingParams

    from tests.compat.vllm.serving import import_model
    from tilegate.compat.vllm import chosen_parts

    original = write(name, folder, **MODELS[name])[1]
    import_model(folder)
    # To start sooner. vLLM's default experts would take minutes to build.
    kernels = dict.fromkeys(
        ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune"), False
    )
    kernels["moe_backend"] = "auto" if chosen_parts() else "triton"
    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=2048,
        max_num_batched_tokens=1024,
        max_num_seqs=8,
        max_logprobs=VOCABULARY,
        enable_prefix_caching=True,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.02,
        kernel_config=kernels,
        compilation_config={"cudagraph_capture_sizes": [1, 4, 8, 64]},
    )
    cache = Path(os.environ["TILEGATE_CACHE_DIR"])
    compiled, sequences, cached_tokens = set(cache.rglob("*")), [], 0
    for prompts in rounds_of_prompts():
        options = {"temperature": 0, "logprobs": VOCABULARY, "detokenize": False}
        sampling = [
            SamplingParams(max_tokens=NEW_TOKENS - i, allowed_token_ids=[i], **options)
            for i in range(len(prompts))
        ]
        for answer in llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False):
            (output,), cached_tokens = answer.outputs, cached_tokens + answer.num_cached_tokens
            logprobs = [[step[token].logprob for token in range(VOCABULARY)] for step in output.logprobs]
            sequences.append(([*answer.prompt_token_ids, *output.token_ids[:-1]], torch.tensor(logprobs)))
    late = len(set(cache.rglob("*")) - compiled)
    expected = [
        original(torch.tensor([ids]), use_cache=False).logits[0, -len(own) :].log_softmax(1)
        for ids, own in sequences
    ]
    result = {"sequences": sequences, "transformers": expected, "cached_tokens": cached_tokens}
    torch.save(result | {"compiled_late": late}, f"{folder}.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
