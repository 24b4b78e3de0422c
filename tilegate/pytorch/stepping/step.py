"""The model's own forward over packed tokens, between looking up their ids and sampling."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.frontend.operators.sampling import sample
from tilegate.generation import interface
from tilegate.pytorch.importer import argument
from tilegate.pytorch.importer.nodes import innermost_module
from tilegate.pytorch.patching import forwards, patch_copy
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.stepping import attention, batch, compression, indexer, recurrent, skeleton
from tilegate.pytorch.stepping.mixing import refusal
from tilegate.runtime.spec import Spec, dtype_name

_LENGTHS = (2, 3, 2**20)
"""Between them, these break any bound or divisor that a model's code may assume of its input."""


class Step(nn.Module):
    """It shares the model's submodules, so that weights and layers keep their names."""

    def __init__(self, own: skeleton.Skeleton, page_size: int) -> None:
        """Changes the skeleton."""
        super().__init__()
        object.__setattr__(self, "_model", model := own.model)  # as no submodule
        self._modules, self._parameters, self._buffers = model._modules, model._parameters, model._buffers
        self._runs_tilegate = True
        stop_ids = model.generation_config.eos_token_id
        stop_ids = [] if stop_ids is None else [stop_ids] if isinstance(stop_ids, int) else list(stop_ids)
        vocabulary = len(model.get_input_embeddings().weight)
        context, dtype = skeleton.fix_frequencies(own), dtype_name(model.dtype)
        self.facts = interface.Facts(vocabulary, context, page_size, stop_ids, dtype, None)

        skeleton.store_rows_first(model)
        for layers in (attention, compression, indexer, recurrent):
            layers.bind(model)
        patch_copy(model, only_experts=True)
        forwards.observe(model, _require_any_length)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        owners: Tensor,
        cu_seqlens: Tensor,
        seq_lens: Tensor,
        slots: Tensor,
        kept: Tensor,
        kept_slots: Tensor,
        settings: Tensor,
        seeds: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments are `interface.TABLES`."""
        paths = {module: path for path, module in self._model.named_modules()}
        latest = argument(interface.LATEST, Spec((interface.SLOTS,), "i32"))
        # The host has checked these. The clamps only show that, so that no kernel checks them again.
        ids = torch.where(ids < 0, latest[(-1 - ids).clamp(0, latest.shape[0] - 1)], ids)
        ids, kept = ids.clamp(0, self.facts.vocabulary - 1), kept.clamp(0, ids.shape[0] - 1)
        places = positions.clamp(0, self.facts.context - 1)
        try:
            with batch.tracing(
                batch.Batch(self.facts, paths, positions, owners, cu_seqlens, seq_lens, slots)
            ):
                logits = self._logits(ids[None].long(), places[None].long(), kept.long())
        except Exception as problem:
            layer = problem.args[1] if isinstance(problem, _FixedLength) else innermost_module(problem, paths)
            cause = problem.args[0] if isinstance(problem, Unsupported) else repr(problem)
            raise refusal(self._model, paths[layer], cause) from problem
        seen = argument(interface.SEEN, Spec((interface.SLOTS, logits.shape[1]), "i8"))
        return *sample(logits, settings, seeds, kept_slots, latest, seen)[:2], logits

    def _logits(self, ids: Tensor, positions: Tensor, kept: Tensor) -> Tensor:
        given = {"input_ids": ids, "position_ids": positions, "use_cache": False, "return_dict": True}
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            return self._model(**given, logits_to_keep=kept).logits[0]
        return self._model(**given).logits[0][kept]


class _FixedLength(Unsupported):
    pass


def _require_any_length(module: nn.Module, *_: Any) -> None:
    tokens = batch.current().positions.shape[0]
    symbol = tokens.node._expr
    for assumed in (guard.expr for guard in tokens.node.shape_env.guards):
        if assumed.free_symbols == {symbol} and not all(assumed.subs(symbol, n) for n in _LENGTHS):
            raise _FixedLength("it loops or branches on the number of tokens", module)
