"""Runs a model's `forward` on tensors without values, with a symbol for each dynamic size."""

import copy
import inspect
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._export import non_strict_utils
from torch._export.utils import _compiling_state_context
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from tilegate.compiler import progress
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.symbolic import symbols_in
from tilegate.frontend import tracing
from tilegate.pytorch.importer import attention, decompositions
from tilegate.pytorch.importer.aliasing import Traced
from tilegate.pytorch.importer.arguments import Arguments
from tilegate.pytorch.importer.complex_pairs import Pair
from tilegate.pytorch.importer.nodes import HELD, innermost_module, origin_of, users_frame, with_layer
from tilegate.pytorch.importer.symbols import Symbols
from tilegate.pytorch.importer.tracer import Tracer
from tilegate.pytorch.importer.weights import LiveWeights
from tilegate.pytorch.patching import forwards, patch_copy
from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import Spec
from tilegate.runtime.strides import overlapping_pairs

_EXAMPLES = (13, 3, 1031)
"""The first symbol's value in each attempt. A model may need sizes above or below some bound."""


class Exported(NamedTuple):
    """All that the translation reads. It holds no tensor that has values."""

    graph: Graph
    """It returns the model's results, and then the new values of `updated`."""
    symbols: Symbols
    inputs: dict[Node, tuple[str, Spec]]
    keys: dict[Node, list[str]]
    """For the placeholder of each weight, all of its keys."""
    updated: list[Node]
    """The placeholders that the model writes to."""
    aliases: dict[int, Node]
    """The results that are such an argument itself, and no copy of it."""
    returns_tuple: bool
    place: tuple[str, int] | None
    """Where `forward` begins."""
    left: list[str]
    """The layers that stay as they are, and why."""


def _argument_specs(model: nn.Module, arguments: Sequence[Any]) -> dict[str, Spec]:
    names = tracing.parameter_names(model.forward, len(arguments))
    if not names:
        raise InputError("arguments: got none; expected a Spec or an example array for each input")
    return {name: arrays.spec_of(name, given) for name, given in zip(names, arguments, strict=True)}


def export(
    model: nn.Module, arguments: Sequence[Any], sizes: Mapping[str, int] | None = None
) -> tuple[Exported, LiveWeights]:
    specs = _argument_specs(model, arguments)
    types = list(map(tracing.array_type, specs.values()))
    progress.note("exporting")
    names = sorted({name for array in types for size in array.formulas for name in symbols_in(size)})
    ours, problems = _with_our_operators(model), []
    attempts = [dict(zip(names, count(first, 2))) for first in (_EXAMPLES if names else _EXAMPLES[:1])]
    for examples in [sizes] if sizes else attempts:
        symbols = Symbols(examples)
        try:
            exported = _export(model, ours, specs, symbols, must_vary=not sizes)
            if not sizes:
                symbols.require_free()
            return exported
        except Exception as problem:
            problems.append((problem, symbols))
    raise _failure(model, ours, *problems[0]) from problems[0][0]


def _export(
    model: nn.Module, ours: nn.Module, specs: Mapping[str, Spec], symbols: Symbols, must_vary: bool
) -> tuple[Exported, LiveWeights]:
    weights, paths = LiveWeights(ours), {id(module): path for path, module in ours.named_modules()}
    device = next((tensor.device for tensor in weights.values() if tensor.is_cuda), torch.device("cpu"))
    tracer = Tracer(decompositions.table(), symbols.shape_env, device, partial(origin_of, paths))
    with torch.inference_mode(), _restoring(ours):
        arguments = Arguments(tracer, symbols)
        inputs = [arguments.add(name, spec) for name, spec in specs.items()]
        stand_ins = {key: _stand_in(tracer, tensor) for key, tensor in weights.items()}
        weights.replace(stand_ins)
        if must_vary and ours is not model:
            forwards.observe(ours, partial(_require_free, symbols))
        with _as_torch_exports(), arguments.open(), tracer:
            returned = ours(*inputs)
            _store_assignments(weights, stand_ins)
            leaves = [leaf if isinstance(leaf, Traced) else leaf.clone() for leaf in _leaves(returned)]
            results = [leaf.read() for leaf in leaves]
        left = _left_behind(ours)
    updates = {node: memory.node for node, memory in tracer.memories.items() if memory.node is not node}
    graph = tracer.recording.finish([*results, *updates.values()])
    held = {node: node.meta.pop(HELD) for node in graph.find_nodes(op="placeholder") if HELD in node.meta}
    live = LiveWeights(model)
    keys = dict(zip(held, live.keys_of(list(held.values())), strict=True))
    _refuse_shared_state(held, keys, updates)
    owners = {tracer.memories[node]: node for node in updates if node not in held}
    aliases = {
        place: owners[leaf.memory]
        for place, leaf in enumerate(leaves)
        if leaf.memory in owners and leaf.node is leaf.origin
    }
    is_tuple = type(returned) in (tuple, list)
    return Exported(
        graph, symbols, arguments.specs, keys, list(updates), aliases, is_tuple, _place_of(model), left
    ), live


def _require_free(symbols: Symbols, self: nn.Module, *_: Any) -> None:
    """As a hook, which `_restoring` removes, it fails in the layer that has fixed a size."""
    symbols.require_free()


def _left_behind(model: nn.Module) -> list[str]:
    paths = defaultdict[tuple[str, str], list[str]](list)
    for path, module in model.named_modules():
        if reason := forwards.why_left(module):
            paths[type(module).__name__, reason].append(path or "the model")
    return [
        f"{first}{f' and {len(others)} more' if others else ''} ({kind}): {reason}"
        for (kind, reason), (first, *others) in paths.items()
    ]


def _place_of(model: nn.Module) -> tuple[str, int] | None:
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)


@contextmanager
def _as_torch_exports() -> Iterator[None]:
    """Libraries then avoid reading values, and slices, `min` and `max` keep their sizes symbolic."""
    with (
        _compiling_state_context(),
        _without_vendor_kernels(),
        non_strict_utils._override_builtin_ops(),
        non_strict_utils._NonStrictTorchFunctionHandler(),
    ):
        yield


@contextmanager
def _without_vendor_kernels() -> Iterator[None]:
    """An op such as `lstm` would otherwise decompose into a call of one."""
    with ExitStack() as cleanup:
        for library in torch.backends.mkldnn, torch.backends.nnpack, torch.backends.cudnn:
            cleanup.callback(library.set_flags, *library.set_flags(False))
        yield


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Puts back each module's attributes, and what their lists, sets and dictionaries hold."""
    tables = [vars(module) for module in model.modules()]
    tables += [value for table in tables for value in table.values() if isinstance(value, dict | list | set)]
    saved = [(table, list(table.items() if isinstance(table, dict) else table)) for table in tables]
    try:
        yield
    finally:
        for table, contents in saved:
            now = list(table.values() if isinstance(table, dict) else table)
            before = [value for _, value in contents] if isinstance(table, dict) else contents
            if list(map(id, now)) != list(map(id, before)):
                table.clear()
                table.extend(contents) if isinstance(table, list) else table.update(contents)


def _stand_in(tracer: Tracer, tensor: Tensor) -> Traced:
    traced = tracer.adopt(tensor)
    traced._is_param = isinstance(tensor, nn.Parameter)
    return traced


def _store_assignments(weights: LiveWeights, stand_ins: Mapping[str, Traced]) -> None:
    """`self.count = self.count + 1` is a write. A plain attribute that was never read holds no state."""
    changed = {key: new for key, old in stand_ins.items() if (new := weights.get(key)) is not old}
    assigned = {
        key: new for key, new in changed.items() if key in weights.buffers or stand_ins[key].origin.users
    }
    for key, new in assigned.items():
        if new is None or new.dtype != stand_ins[key].dtype or new.shape != stand_ins[key].shape:
            raise RuntimeError(f"{key} is replaced by {new}, but must keep its shape and type")
    for key, new in {key: weights[key].clone() for key in assigned}.items():
        stand_ins[key].copy_(new)


def _refuse_shared_state(
    held: Mapping[Node, Tensor], keys: Mapping[Node, list[str]], updated: Collection[Node]
) -> None:
    """The trace takes each of the model's tensors to have memory of its own."""
    used = [node for node, tensor in held.items() if not tensor.is_meta and (node.users or node in updated)]
    for pair in overlapping_pairs([held[node] for node in used]) if updated else ():
        if any(used[number] in updated for number in pair):
            names = " and ".join(keys[used[number]][0] for number in pair)
            raise RuntimeError(f"{names} share memory that is written to; take the view inside forward")


def _leaves(returned: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(returned):
        if isinstance(leaf, Pair):
            raise RuntimeError(f"forward returns {leaf.dtype}, which cannot be stored")
        if isinstance(leaf, Tensor):
            yield leaf
        elif not isinstance(leaf, int | float | str | None):
            raise RuntimeError(f"forward returns a {type(leaf).__name__}, which is no tensor")


def _with_our_operators(model: nn.Module) -> nn.Module:
    """A Transformers model is changed in a copy, which shares its weights."""
    if forwards.is_installed(model) or not any(map(attention.is_of_transformers, model.modules())):
        return model
    patched = copy.deepcopy(model, {id(tensor): tensor for tensor in LiveWeights(model).values()})
    patch_copy(patched)
    attention.install(patched)
    return patched


def _failure(model: nn.Module, ours: nn.Module, problem: Exception, symbols: Symbols) -> CompileError:
    frames = traceback.extract_tb(problem.__traceback__)
    place = users_frame((frame.filename, frame.lineno) for frame in reversed(frames)) or _place_of(model)
    cause = "\n    ".join(
        line[:300] for line in symbols.with_our_names(str(problem)).strip().splitlines()[:4]
    )
    layer = innermost_module(problem, paths := {module: path for path, module in ours.named_modules()})
    return CompileError(
        f"tracing cannot follow {type(model).__name__}",
        at=place and "{}:{}".format(*place),
        note=with_layer(f"{type(problem).__name__}: {cause}", paths[layer], type(layer).__name__),
        help="no size or branch may depend on a tensor's values, and each named size must be free to vary",
    )
