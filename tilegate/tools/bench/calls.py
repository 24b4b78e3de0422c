"""One call of an operator, split into a program for `tg.compile` and the arrays to run it on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tilegate as tg
from tilegate.dialect.formats import PARTS
from tilegate.runtime.quantized import formats_of, spread

_DYNAMIC_FIRST_AXIS = {
    **dict.fromkeys(["logits", "x", "ids", "weights", "shared_weights", "token_scales", "x_scales"], "T"),
    **dict.fromkeys(["q", "k", "v", "log_gate", "beta", "indices", "topk_length", "cos", "sin"], "T"),
    "route_map": "P",
    "row_bias": "P",
    **dict.fromkeys(["scores", "lengths", "starts", "extra_indices", "extra_topk_length"], "T"),
    **dict.fromkeys(["kv", "keys", "key_scales", "cache"], "S"),
    "extra_cache": "E",
    "cu_seqlens": "B",
}
_OWN_AXES: dict[str, dict[str, tuple[str, ...]]] = {
    "attention": {"q": ("B", "T"), **dict.fromkeys(["k", "v", "key_mask"], ("B", "S"))},
    "paged_attention": {"k_cache": ("P",), "v_cache": ("P",), "block_table": ("N", "M"), "seq_lens": ("N",)},
    "block_maxima": {"key_rows": ("N", "L"), "owners": ("T",)},
    "causal_conv": {"pool": ("S",), "slots": ("N",)},
    "paged_indexer": {"owners": ("T",), "block_table": ("N", "M")},
}


@dataclass(frozen=True)
class Program:
    """Calls that differ only in their numbers of tokens, sequences or cache rows have equal programs."""

    operator: str
    names: tuple[str, ...]
    specs: tuple[tg.Spec, ...]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: Any) -> Any:
        given = dict(zip(self.names, arrays, strict=True)) | dict(self.options)
        for name in [name for name in self.names if f"{name}_format" in given]:
            companions = (given.pop(f"{name}_{part}", None) for part in PARTS)
            given[name] = tg.Quantized(given.pop(f"{name}_format"), given[name], *companions)
        return getattr(tg, self.operator)(**given)


def split_call(operator: str, arguments: Mapping[str, Any]) -> tuple[Program, list[Any]]:
    arrays = {name: value for name, value in arguments.items() if hasattr(value, "shape")}
    options = tuple((name, value) for name, value in arguments.items() if name not in arrays)
    dynamic = _DYNAMIC_FIRST_AXIS | (_state_axes(arrays) if operator.startswith("linear_attention") else {})
    dynamic = {name: size for name, size in dynamic.items() if name != "beta" or "q" in arrays}
    flat = spread(arrays)
    leading: dict[str, tuple[str | int, ...]] = {name: (size,) for name, size in dynamic.items()}
    leading |= {"keys": ("R",), "key_rows": ("S",)} if "key_rows" in arrays else {}
    leading |= _OWN_AXES.get(operator, {})
    specs = tuple(
        tg.Spec((*(axes := leading.get(name, ())), *array.shape[len(axes) :]), array.dtype)
        for name, array in flat.items()
    )
    return Program(operator, tuple(flat), specs, options + tuple(formats_of(arrays).items())), list(
        flat.values()
    )


def _state_axes(arrays: Mapping[str, Any]) -> dict[str, str | int]:
    """The first axis of q counts the sequences in a batch and in a step, and else their tokens."""
    is_step = "pool" in arrays and "cu_seqlens" not in arrays
    sequences = "N" if "cu_seqlens" in arrays else "T" if is_step or arrays["q"].ndim == 4 else 1
    axes = dict.fromkeys(["initial_state", "slots", "write_slots", "checkpoint_starts"], sequences)
    axes |= {"pool": "S" if "slots" in arrays else "T", "checkpoints": "T" if is_step else "C"}
    gate = arrays.get("log_gate")
    return {**axes, **({"log_gate": len(gate)} if gate is not None and gate.ndim == 1 else {})}


def through_iree(module: tg.Module, *tensors: Any) -> Any:
    """On CUDA tensors, for which `module(*tensors)` would use torch's stream."""
    program = module._variants.program_for(tensors)
    outputs = program.run(program.signature.adopt(tensors), tensors[0].get_device())
    return program.signature.present(tensors, outputs)
