"""Whole models generating, at full size with random weights."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import register_parametrization

import tilegate as tg
from tilegate.generation.interface import pools_of
from tilegate.generation.memory import row_bytes
from tilegate.runtime.quantized import arrays_in
from tilegate.tools.bench.limits import BYTES_PER_MS
from tilegate.tools.bench.timing import launch_times

_PROMPT, _SHORT, _LONG, _PREFILL = 1024, 16, 144, 8192


@dataclass(frozen=True)
class Generation:
    model_type: str
    config: Mapping[str, Any]
    batches: tuple[int, ...] = (1, 8, 32)
    long_context: int | None = None
    quantize: str | dict[str, str] | None = None
    logprob_limit: float = 0.25
    """For the median difference from Transformers. In bf16, a random router's near ties fall either way."""

    def model(self, device: str) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(self.model_type, **self.config)
        torch.manual_seed(0)
        with torch.device(device):
            model = (
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
            )
        # Beside the default's 0.02, each layer would replace the residual stream, and amplify roundings.
        model.get_input_embeddings().weight.normal_()
        if self.quantize:
            _share_experts(model)
        return model


def _share_experts(model: Any) -> None:
    """The model then fits beside its quantised copy, in which each layer has experts of its own again."""
    layers = [module for module in model.modules() if hasattr(module, "_apply_gate")]
    for layer in layers[1:]:
        layer._parameters |= layers[0]._parameters
    torch.cuda.empty_cache()


@dataclass
class Row:
    work: str
    ms: float
    limit_ms: float | None = None
    """The bytes that the step must read, at the memory's rate."""
    experts_hit: float | None = None
    kernels_ms: dict[str, float] = field(default_factory=dict)


@dataclass
class Result:
    rows: list[Row]
    logprob_error: float
    logprob_limit: float
    weight_bytes: int
    """What the launch plan binds on the device."""
    checkpoint_bytes: int

    @property
    def is_right(self) -> bool:
        return self.logprob_error < self.logprob_limit

    def lines(self, name: str) -> Iterator[str]:
        for row in self.rows:
            limit = f"   memory allows {row.limit_ms:.2f}" if row.limit_ms else ""
            experts = f", with {row.experts_hit:.0f} experts hit" if row.experts_hit else ""
            yield f"{name:<9} {row.work:<40} {row.ms:9.3f} ms{limit}{experts}"
            yield from (f"{'':<50} {ms:9.3f} ms   {kernel}" for kernel, ms in row.kernels_ms.items())
        share = self.weight_bytes / self.checkpoint_bytes
        yield f"{name:<9} weights take {1e-9 * self.weight_bytes:.2f} GB, {share:.1%} of a checkpoint's"
        verdict = "" if self.is_right else " WRONG"
        yield f"{name:<9} log-probabilities differ from Transformers' by {self.logprob_error:.3f}{verdict}"


def measure(
    case: Generation, model: Any, rounds: int, with_kernels: bool, executor: str | None = None
) -> Result:
    most, longest = max(case.batches), max(case.long_context or 0, _PREFILL)
    room = max(most * (_PROMPT + _LONG + 64), longest + _LONG)
    with tg.LanguageModel(
        model, quantize=case.quantize, max_sequences=most, cache_tokens=room, executor=executor
    ) as lm:
        timer = Timer(partial(lm.generate, stop_ids=[]), model.config.vocab_size, rounds)
        shapes = [(batch, _PROMPT) for batch in case.batches]
        shapes += [(1, case.long_context)] if case.long_context else []
        rows = [timer.decoding(*shape) for shape in shapes] + [timer.prefill()]
        if with_kernels:
            for row, shape in zip(rows, shapes, strict=False):
                row.kernels_ms = _decoding_kernels(lm, timer.prompts(*shape))
            rows[-1].kernels_ms = _kernel_times(lambda: timer.ms(1, _PREFILL, 1))
        answers = lm.generate(timer.prompts(most, _PROMPT), _SHORT, stop_ids=[], details=True)
    stored = {key: tensor.nbytes for key, tensor in model.state_dict().items()}
    for key in model.all_tied_weights_keys:
        stored.pop(key, None)
    if case.quantize:
        stored |= _round_in_place(model, case.quantize)
    logprobs, routings = _reference(_in_f32(model), answers)
    error = float(np.median(abs(logprobs - [answer.logprobs for answer in answers])))
    for row, (batch, context) in zip(rows, shapes, strict=False):
        hits = {path: len(choices[:batch].unique()) for path, choices in routings.items()}
        row.limit_ms = _bytes_read(lm, model, hits, batch, context) / BYTES_PER_MS
        row.experts_hit = statistics.mean(hits.values()) if hits else None
    bound = sum(int(weight.bytes) for weight in lm.module._program.plan.weights)
    return Result(rows, error, case.logprob_limit, bound, sum(stored.values()))


class Timer:
    """Times any engine, whose `generate` takes prompts and a number of new tokens."""

    LONGEST = _PREFILL + 1

    def __init__(
        self, generate: Callable[[list[list[int]], int], object], vocabulary: int, rounds: int
    ) -> None:
        self._generate, self._vocabulary, self._rounds = generate, vocabulary, rounds
        self._random = np.random.default_rng(0)

    def prompts(self, batch: int, length: int) -> list[list[int]]:
        return self._random.integers(self._vocabulary, size=(batch, length)).tolist()

    def decoding(self, batch: int, context: int = _PROMPT) -> Row:
        """A token's time is the difference between runs of 144 and 16 new tokens, over 128."""
        self.ms(batch, context, _SHORT)
        pairs = [
            (self.ms(batch, context, _SHORT), self.ms(batch, context, _LONG)) for _ in range(self._rounds)
        ]
        ms = statistics.median(long - short for short, long in pairs) / (_LONG - _SHORT)
        return Row(f"a token for each of {batch}, after {context}", ms)

    def prefill(self, length: int | None = None) -> Row:
        length = length or _PREFILL
        times = [self.ms(1, length, 1) for _ in range(2 + self._rounds)]
        return Row(f"the first token after {length}", statistics.median(times[1:]))

    def ms(self, batch: int, context: int, tokens: int) -> float:
        prompts, start = self.prompts(batch, context), time.perf_counter()
        self._generate(prompts, tokens)
        return 1e3 * (time.perf_counter() - start)


def _decoding_kernels(lm: tg.LanguageModel, prompts: list[list[int]]) -> dict[str, float]:
    streams = [lm.stream(prompt, 40 + 8 * len(prompts), stop_ids=[]) for prompt in prompts]
    for stream in streams:
        next(stream)
    return _kernel_times(lambda: [next(streams[-1]) for _ in range(8)])


def _kernel_times(run: Callable[[], object]) -> dict[str, float]:
    """For one step."""
    launches = launch_times(run)
    ends = [place + 1 for place, (name, _) in enumerate(launches) if name.startswith("sample")]
    times: dict[str, list[float]] = defaultdict(list)
    for name, ms in launches[ends[-2] : ends[-1]] if len(ends) > 1 else launches:
        times[name].append(ms)
    return {f"{name} x {len(each)}": sum(each) for name, each in times.items()}


def _round_in_place(model: Any, choice: str | dict[str, str]) -> dict[str, int]:
    """Returns the bytes that each quantised weight is stored in."""
    from tilegate.pytorch.quantization import packed, rounding

    layers, sizes = packed.packable(model), {}
    rounded: dict[Any, int] = {}  # layers may share a tensor
    for key, format in rounding.formats_for(model, choice).items():
        if (weight := model.get_parameter(key)) not in rounded:
            rows = weight.mT if packed.is_transposed(layers[key]) else weight
            quantized = tg.quantize(rows.contiguous(), format)
            rows.copy_(quantized.dequantize())
            rounded[weight] = sum(array.nbytes for array in arrays_in([quantized]))
        sizes[key] = rounded[weight]
    return sizes


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def _in_f32(model: Any) -> Any:
    """Each weight is widened as it is used, since the whole model would not fit."""
    for module in list(model.modules()):
        for name in dict(module.named_parameters(recurse=False)):
            register_parametrization(module, name, _Widen(), unsafe=True)
    return model


@torch.no_grad()
def _reference(model: Any, answers: list[Any]) -> tuple[np.ndarray, dict[str, torch.Tensor]]:
    """Transformers' log-probabilities, and the experts that its routers choose for each one's last token."""
    ids = torch.tensor([answer.prompt_ids + answer.ids for answer in answers], device=model.device)
    chosen, logprobs = defaultdict(list), []
    hooks = [
        module.register_forward_pre_hook(
            lambda _, given, path=path: chosen[path].append(
                given[1].unflatten(0, (-1, ids.shape[1] - 1))[:, -1]
            )
        )
        for path, module in model.named_modules()
        if hasattr(module, "_apply_gate")
    ]
    for part in ids.split(4):
        logits = model(part[:, :-1], use_cache=False, logits_to_keep=_SHORT).logits
        logprobs.append(logits.log_softmax(2).gather(2, part[:, -_SHORT:, None])[..., 0].cpu().numpy())
    for hook in hooks:
        hook.remove()
    return np.concatenate(logprobs), {path: torch.cat(parts) for path, parts in chosen.items()}


def _bytes_read(lm: tg.LanguageModel, model: Any, hits: Mapping[str, int], batch: int, context: int) -> float:
    """Weights, but for experts not hit and an embedding of its own; the caches; and states, both ways."""
    plan, total = lm.module._program.plan, 0.0
    for weight in plan.weights:
        owner = model.get_submodule(path := weight.name.rpartition(".")[0])
        if owner is not model.get_input_embeddings() or weight.aliases:
            total += int(weight.bytes) * (hits[path] / int(weight.shape[0]) if path in hits else 1)
    for pool in pools_of(plan):
        rows = min(context, pool.window) / pool.row[0] if pool.window else 2 * pool.is_recurrent
        total += batch * rows * row_bytes(pool)
    return total


_QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
_LLAMA_8B = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32, "initializer_range": 0.01}
"""At the default's 0.02, its few wide experts make each near tie of a router change the whole result."""
GPU_CASES = {
    "T1": Generation("qwen3_moe", _QWEN3_30B, long_context=32768),
    "T2": Generation("qwen3_5_moe_text", {}),  # its defaults are Qwen3.5-35B-A3B
    "T3": Generation("llama", _LLAMA_8B),
    "T4": Generation("gpt_oss", _GPT_OSS_20B, quantize={"*.experts": "mxfp4"}, logprob_limit=0.025),
    "T5": Generation("qwen3_moe", _QWEN3_30B, quantize="fp8_block"),
    "T6": Generation("llama", _LLAMA_8B, quantize="int4"),
}
