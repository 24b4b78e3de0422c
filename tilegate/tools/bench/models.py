"""Whole layers of a Transformers model: compiled whole, by Inductor, and as they come."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import tilegate as tg
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peers

_CHECKED_TOKENS = 1024


@dataclass(frozen=True)
class Prefill(Case):
    """`settings` change Transformers' defaults for the family."""

    operator = "layers"
    narrow_limit = 2e-2
    is_model = True
    family: str
    settings: dict[str, Any] = field(default_factory=dict)
    tokens: int = 8192
    layers: int = 4

    def _draw(self) -> Arguments:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(
            self.family, num_hidden_layers=self.layers, vocab_size=16, **self.settings
        )
        experts = {"experts_implementation": "grouped_mm"} if hasattr(config, "num_experts") else {}
        model = AutoModel.from_config(config, dtype=self.dtype, attn_implementation="sdpa", **experts)
        return {"model": model.eval(), "x": self._normal(1, self.tokens, config.hidden_size)}

    def ours(self, arguments: Arguments) -> Call:
        x = arguments["x"]
        spec = tg.Spec((1, "T", x.shape[2]), x.dtype)
        return partial(tg.compile(Layers(arguments["model"]), spec, target=None if x.is_cuda else "cpu"), x)

    def expected(self, arguments: Arguments) -> list[Expected]:
        """Transformers' own result for the first tokens, so the error counts its roundings too."""
        y = Layers(arguments["model"]).forward(arguments["x"][:, :_CHECKED_TOKENS])
        return [Expected((0, slice(_CHECKED_TOKENS)), y[0].cpu().double().numpy())]

    def work(self, arguments: Arguments) -> tuple[float, str]:
        return 1e-3 * self.tokens, "ktok/s"


class Layers(nn.Module):
    """A model without its embedding and its last norm."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        rotation = self.model.rotary_emb(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.model.layers:
            x = layer(x, position_embeddings=rotation)
        return x


def transformers(model: nn.Module, x: Tensor) -> Call:
    if "linear_attention" in (getattr(model.config, "layer_types", None) or ()):
        import_module("fla.ops.gated_delta_rule")  # without it, Transformers would use slow code of its own
    return partial(Layers(model).forward, x)


def inductor(model: nn.Module, x: Tensor) -> Call:
    # Up to torch 2.13, Dynamo claims to export, so Transformers would unroll its reference in place of fla.
    code = import_module(type(model).__module__)
    if hasattr(code, "torch_chunk_gated_delta_rule"):
        vars(code)["torch_chunk_gated_delta_rule"] = torch.compiler.disable(code.torch_chunk_gated_delta_rule)
    return torch.compile(transformers(model, x), dynamic=False)


GPU_CASES: dict[str, Case] = {
    "Q1": Prefill("qwen3_next"),
    "Q2": Prefill("qwen3_moe", {"head_dim": 128}),
    "Q3": Prefill("llama", {"intermediate_size": 14336, "num_key_value_heads": 8}),
}
GPU_PEERS: Peers = {"layers": {"Inductor": inductor, "Transformers": transformers}}
