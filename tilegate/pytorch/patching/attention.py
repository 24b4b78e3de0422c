"""The attention layers that Transformers would compute wastefully: latent ones and sparse ones.

Their own `forward` runs, and finds our function in its attention interface.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from tilegate.pytorch.patching import choices, compression, forwards, latent, sparse_attention
from tilegate.pytorch.patching.choices import Chosen, Entries
from tilegate.pytorch.patching.forwards import Unsupported

INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def prepare(module: nn.Module) -> Callable[[], None] | None:
    is_latent, compressor = hasattr(module, "kv_b_proj"), getattr(module, "compressor", None)
    if is_latent:
        forwards.require_use(module, ["expand_kv"])
        if not latent.can_absorb(module) or type(module.kv_b_proj.weight.data) is not Tensor:
            kind = type(module.kv_b_proj).__name__
            raise Unsupported(f"kv_b_proj ({kind}) is adapted, hooked, quantised or offloaded")
    elif isinstance(compressor, nn.Module):
        if not (compression.is_compressor(compressor) and forwards.has_own_forward(compressor)):
            raise Unsupported("its compressor is of a form that we do not know")
    elif not forwards.uses(module, choices.NAMES) or getattr(module, "indexer", module) is None:
        return None
    forwards.require_use(module, [INTERFACE])

    def change() -> None:
        if is_latent:
            module.expand_kv = partial(latent.keys_and_values, module)
        elif compressor is not None:
            forwards.install(compressor, compression.Compressor(compressor, compression.NAMES))
        kind = _LatentForward if is_latent else forwards.Forward
        forwards.install(module, kind(module, {INTERFACE: _Ours, **choices.NAMES}))

    return change


class _LatentForward(forwards.Forward):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.function if latent.can_absorb(self.module) else type(self.module).forward
        return forward(self.module, *arguments, **keywords)


class _Ours:
    @staticmethod
    def get_interface(name: str, eager: Callable[..., Any]) -> Callable[..., tuple[Tensor, Any]]:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        return partial(_attend, ALL_ATTENTION_FUNCTIONS.get_interface(name, eager))


def _attend(
    own: Callable[..., Any], module: nn.Module, query: Tensor, key: Any, value: Any, mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    """Tensors are [batch, heads, tokens, d], and the result is [batch, tokens, heads, d]."""
    softmax = options.get("scaling") or query.shape[-1] ** -0.5, options.get("s_aux")
    if isinstance(key, Entries):
        mask, window = mask.beside if isinstance(mask, Entries) else mask, options["sliding_window"]
        return sparse_attention.over_window_and_entries(query, key, mask, window, *softmax), None
    if "expand_kv" not in vars(module):
        if isinstance(mask, Chosen):
            return sparse_attention.over_keys(query, key, value, mask, *softmax), None
        result: tuple[Tensor, Any] = own(module, query, key, value, mask, **options)
        return result
    if (indices := sparse_attention.chosen_latents(module, mask, options.get("indices"))) is not None:
        return sparse_attention.over_latents(module, query, key, indices, *softmax), None
    return latent.attend(own, module, query, key, value, mask, **options)
