"""Linear attention: its cases, other libraries' GPU kernels, and Transformers' CPU code."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tilegate import reference
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peers
from tilegate.tools.bench.limits import Demand


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


@dataclass(frozen=True)
class GatedDeltaRule(Case):
    operator = "linear_attention"
    narrow_limit = 5e-3
    lengths: tuple[int, ...]
    key_heads: int
    value_heads: int
    width: int = 128
    value_width: int | None = None
    """If it differs."""
    has_channel_gates: bool = False
    """This makes it KDA."""
    delta: bool = True
    """Without it, this is Mamba-2's core or GLA."""
    l2norm: bool = False

    @property
    def peer_group(self) -> str:
        is_usual = self.delta and not self.has_channel_gates and self.width == 128
        return self.operator if is_usual else "other recurrences"

    def _draw(self) -> Arguments:
        tokens, heads = sum(self.lengths), self.value_heads
        # Gates as Qwen3-Next's initialisation makes them: some heads decay at once and some hardly at all.
        rate, step = torch.empty(heads).uniform_(0, 16), 10 ** torch.empty(heads).uniform_(-3, -1)
        noise = torch.randn(tokens, heads)
        if self.has_channel_gates:
            rate, step = rate[:, None], 10 ** torch.empty(heads, self.width).uniform_(-3, -1)
            noise = torch.randn(tokens, heads, self.width)
        q, k = (self._normal(tokens, self.key_heads, self.width) for _ in "qk")
        arguments = {"q": q, "k": k, "l2norm": True} if self.l2norm else {"q": _unit(q), "k": _unit(k)}
        arguments |= {
            "v": self._normal(tokens, heads, self.value_width or self.width),
            "log_gate": -rate * functional.softplus(noise + step.expm1().log()),
            "cu_seqlens": torch.tensor([0, *self.lengths]).cumsum(0).int(),
        }
        return arguments | (
            {"beta": torch.randn(tokens, heads).sigmoid(), "delta": True} if self.delta else {}
        )

    def expected(self, arguments: Arguments) -> list[Expected]:
        """The last two sequences, in the last head and in the one that decays slowest."""
        decay = arguments["log_gate"].sum(0).reshape(self.value_heads, -1).sum(1)
        heads = [int(decay.argmax()), self.value_heads - 1]
        key_heads = [head * self.key_heads // self.value_heads for head in heads]
        bounds = arguments["cu_seqlens"][-3:]
        start = int(bounds[0])
        sliced = arguments | {"cu_seqlens": bounds - start}
        sliced |= {name: arguments[name][start:, key_heads] for name in ("q", "k")}
        sliced |= {
            name: arguments[name][start:, heads] for name in arguments.keys() & {"v", "log_gate", "beta"}
        }
        sliced |= {name: arguments[name][heads] for name in arguments.keys() & {"A_log", "dt_bias"}}
        o, state = reference.linear_attention(**sliced)
        return [Expected(np.s_[start:, heads], o), Expected(np.s_[-2:, heads], state)]

    def demand(self, arguments: Arguments) -> Demand:
        read = sum(arguments[name].nbytes for name in arguments.keys() & {"q", "k", "v", "log_gate", "beta"})
        state = self.width * arguments["v"][0].numel()
        return Demand(
            6 * sum(self.lengths) * state, read + arguments["v"].nbytes + 4 * len(self.lengths) * state
        )


@dataclass(frozen=True)
class BoundedKda(GatedDeltaRule):
    """As a model calls it, and as FlashKDA takes it: raw queries, keys and gates, which are at least -5."""

    @property
    def peer_group(self) -> str:
        return "bounded KDA"

    def _draw(self) -> Arguments:
        tokens, heads = sum(self.lengths), self.value_heads
        return {name: self._normal(tokens, heads, self.width) for name in ("q", "k", "v", "log_gate")} | {
            "beta": self._normal(tokens, heads),
            "A_log": torch.empty(heads).uniform_(-1, 1),
            "dt_bias": torch.randn(heads, self.width) - 4,
            "cu_seqlens": torch.tensor([0, *self.lengths]).cumsum(0).int(),
            "delta": True,
            "l2norm": True,
            "gate": "sigmoid",
            "gate_bound": -5.0,
            "beta_activation": "sigmoid",
        }


@dataclass(frozen=True)
class GatedDeltaStep(Case):
    operator = "linear_attention_step"
    narrow_limit = 5e-3
    updated = ("pool",)
    batch: int
    key_heads: int
    value_heads: int
    width: int = 128
    has_slots: bool = False
    """The states lie in the pool in random order."""

    def _draw(self) -> Arguments:
        tokens = GatedDeltaRule((self.batch,), self.key_heads, self.value_heads, self.width, dtype=self.dtype)
        arguments = {name: value for name, value in tokens._draw().items() if name != "cu_seqlens"}
        pool = torch.randn(self.batch, self.value_heads, self.width, self.width)
        slots = {"slots": torch.randperm(self.batch).int()} if self.has_slots else {}
        return arguments | slots | {"pool": pool, "state_layout": "vk"}

    def expected(self, arguments: Arguments) -> list[Expected]:
        """The last two sequences, after the first call."""
        slots = arguments.get("slots", torch.arange(self.batch))[-2:].tolist()
        sliced = {name: arguments[name][-2:] for name in ("q", "k", "v", "log_gate", "beta")}
        o, pool = reference.linear_attention_step(
            **sliced, pool=arguments["pool"][slots], delta=True, state_layout="vk"
        )
        return [Expected(np.s_[-2:], o), Expected(slots, pool)]

    def demand(self, arguments: Arguments) -> Demand:
        moved = sum(arguments[name].nbytes for name in ("q", "k", "v", "v", "pool", "pool"))
        return Demand(6 * arguments["pool"].numel(), moved)


def fla(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, cu_seqlens: Tensor, **others: Any) -> Call:
    module = ("simple_gla", "gla", "gated_delta_rule", "kda")[2 * ("delta" in others) + (log_gate.ndim == 3)]
    chunked = getattr(import_module(f"fla.ops.{module}"), f"chunk_{module}")
    lengths = cu_seqlens.diff().tolist()
    batch, bounds = (len(lengths), None) if len(set(lengths)) == 1 else (1, cu_seqlens.long())
    options: Arguments = {"output_final_state": True, "cu_seqlens": bounds}
    if "delta" in others:
        options |= {
            "beta": others["beta"].unflatten(0, (batch, -1)),
            "use_qk_l2norm_in_kernel": "l2norm" in others,
        }
    else:  # these share no heads; the copies are not timed
        q, k = (tensor.repeat_interleave(v.shape[1] // k.shape[1], 1) for tensor in (q, k))
    batched = [tensor.unflatten(0, (batch, -1)) for tensor in (q, k, v, log_gate)]

    def call() -> tuple[Tensor, Tensor]:
        o, state = chunked(*batched, **options)
        return o.flatten(0, 1), state

    return call


def flash_kda(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, cu_seqlens: Tensor, **others: Any
) -> Call:
    import_module("vllm._flashkda_C")
    library, (tokens, heads, width), sequences = torch.ops._flashkda_C, q.shape, len(cu_seqlens) - 1
    workspace = q.new_empty(library.get_workspace_size(tokens, heads, sequences), dtype=torch.uint8)
    o, state = torch.empty_like(v), q.new_empty((sequences, heads, width, width), dtype=torch.float32)
    batched = [tensor[None] for tensor in (q, k, v, log_gate, beta)]
    gates = [others[name] for name in ("A_log", "dt_bias", "gate_bound")]

    def call() -> tuple[Tensor, Tensor]:
        library.fwd(*batched, width**-0.5, o[None], workspace, *gates, cu_seqlens, final_state=state)
        return o, state.mT

    return call


def fla_step(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, pool: Tensor, **others: Any
) -> Call:
    """It has no pool, so it gets its states in order."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    slots = others.get("slots", torch.arange(len(pool), device=pool.device))
    q, k, v, log_gate, beta = (tensor[:, None] for tensor in (q, k, v, log_gate, beta))
    options = {
        "initial_state": pool[slots],
        "output_final_state": True,
        "state_v_first": True,
    }
    order, is_first = slots.argsort(), iter([True])

    def call() -> tuple[Tensor, Tensor]:
        o, state = fused_recurrent_gated_delta_rule(q, k, v, g=log_gate, beta=beta, **options)
        # Only the first call is checked, and the others must not be timed with this copy.
        return o[:, 0], state[order] if next(is_first, False) else state

    return call


def flashinfer(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, cu_seqlens: Tensor, **others: Any
) -> Call:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    gate = log_gate.exp()
    options = {"cu_seqlens": cu_seqlens.long(), "max_seqlen": int(cu_seqlens.diff().max())}
    options["use_qk_l2norm_in_kernel"] = "l2norm" in others

    def call() -> tuple[Tensor, Tensor]:
        o, state = chunk_gated_delta_rule(q, k, v, gate, beta, output_final_state=True, **options)
        return o, state.mT

    return call


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, cu_seqlens: Tensor, **_: Any
) -> Call:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    batched = [tensor.unflatten(0, (len(cu_seqlens) - 1, -1)) for tensor in (q, k, v, log_gate, beta)]

    def call() -> tuple[Tensor, Tensor]:
        o, state = torch_chunk_gated_delta_rule(*batched, output_final_state=True)
        return o.flatten(0, 1), state

    return call


_RAGGED = tuple(np.random.default_rng(0).integers(1, 1025, 64).tolist())

GPU_CASES: dict[str, Case] = {
    "L1": GatedDeltaRule(lengths=(8192,), key_heads=16, value_heads=32),
    "L1-long": GatedDeltaRule(lengths=(81920,), key_heads=16, value_heads=32),
    "L2": GatedDeltaRule(lengths=(2048,) * 8, key_heads=16, value_heads=32),
    "L2-long": GatedDeltaRule(lengths=(20480,) * 8, key_heads=16, value_heads=32),
    "L2-l2norm": GatedDeltaRule(lengths=(2048,) * 8, key_heads=16, value_heads=32, l2norm=True),
    "L3": GatedDeltaRule(lengths=(32768,), key_heads=4, value_heads=8),
    "L4": GatedDeltaRule(lengths=_RAGGED, key_heads=16, value_heads=32),
    "L5": GatedDeltaStep(batch=128, key_heads=16, value_heads=32),
    "L5-pool": GatedDeltaStep(batch=128, key_heads=16, value_heads=32, has_slots=True),
    "L6": GatedDeltaRule(lengths=(2048,) * 8, key_heads=16, value_heads=32, has_channel_gates=True),
    "L5-1": GatedDeltaStep(batch=1, key_heads=16, value_heads=32),
    "L5-8": GatedDeltaStep(batch=8, key_heads=16, value_heads=32),
    "L5-32": GatedDeltaStep(batch=32, key_heads=16, value_heads=32),
    "L7": BoundedKda(lengths=(8192,), key_heads=32, value_heads=32),
    "L7-batch": BoundedKda(lengths=(2048,) * 8, key_heads=32, value_heads=32),
    "L7-split": BoundedKda(lengths=(8192,), key_heads=4, value_heads=4),
    "L8": GatedDeltaRule(lengths=(1,) * 63 + (8000,), key_heads=16, value_heads=32),
    "L9": GatedDeltaRule((8192,), 4, 4, width=256, value_width=512, has_channel_gates=True, delta=False),
    "L10": GatedDeltaRule((8192,), 1, 64, value_width=64, delta=False),
    "L11": GatedDeltaRule((8192,), 6, 6, width=256, value_width=512),
}
GPU_PEERS: Peers = {
    "linear_attention": {"FlashInfer": flashinfer, "flash-linear-attention": fla},
    "other recurrences": {"flash-linear-attention": fla},
    "bounded KDA": {"FlashKDA": flash_kda},
    "linear_attention_step": {"flash-linear-attention": fla_step},
}
CPU_SHAPES: dict[str, Case] = {
    "L1": GatedDeltaRule(lengths=(2048,), key_heads=16, value_heads=32),
}
CPU_PEERS: Peers = {
    "linear_attention": {"Transformers": gated_delta_rule},
}
