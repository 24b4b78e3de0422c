"""What the steps share about the nodes of an FX graph."""

import contextlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Node

from tilegate.dialect.ir.errors import CompileError

T = TypeVar("T")
UPDATE = auto_functionalized_v2
"""The target of the functional form of one of our ops that works in place."""
HELD = "held"
"""Where a placeholder's `meta` has the tensor that it stands for, unless it is an argument."""
_PLACE = "place"
_CALL = torch.nn.Module._call_impl.__code__
_INTERPRET = torch.fx.Interpreter.run_node.__code__
_LIBRARIES = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parents[2]}/",
    inspect.getfile(contextlib),
    "<eval",
    "<string>",
)


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a list of those."""
    return node.meta.get("val")


def once_per_type(question: Callable[..., T]) -> Callable[..., T]:
    """For a function of fake tensors, which are slow to ask. Those of one type are mostly one object."""

    @wraps(question)
    def remembering(tensor: torch.Tensor, *others: Any) -> T:
        answers = vars(tensor).setdefault("answers", {})
        key = question, *(id(other) if isinstance(other, torch.Tensor) else other for other in others)
        if key not in answers:
            answers[key] = question(tensor, *others), others  # which keep their ids
        return answers[key][0]

    return remembering


def is_size(node: Node) -> bool:
    return isinstance(value_of(node), torch.SymInt | int) and not isinstance(value_of(node), bool)


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "tilegate" or is_update(node)


def is_update(node: Node) -> bool:
    return node.target is UPDATE


def users_frame(frames: Iterable[tuple[str, Any]]) -> tuple[str, int] | None:
    """Of files and lines from the innermost outwards, the first that are neither torch's nor ours."""
    return next(((file, int(line)) for file, line in frames if not file.startswith(_LIBRARIES)), None)


def origin_of(paths: Mapping[int, str]) -> dict[str, Any]:
    """The user's line that is running, and its module, if `paths` has that module's `id`."""
    origin: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if _PLACE not in origin and not frame.f_code.co_filename.startswith(_LIBRARIES):
            origin[_PLACE] = frame.f_code.co_filename, frame.f_lineno
        if frame.f_code is _INTERPRET and _PLACE not in origin:
            return _as_noted_by_dynamo(frame.f_locals["n"])
        if frame.f_code is _CALL and id(module := frame.f_locals["self"]) in paths:
            origin.setdefault("nn_module_stack", {"": (paths[id(module)], type(module).__name__)})
            if _PLACE in origin or not paths[id(module)]:
                break
        frame = frame.f_back
    return origin


def _as_noted_by_dynamo(node: Node) -> dict[str, Any]:
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    layers = node.meta.get("nn_module_stack", {}).items()
    stack = {key: (re.sub(r"^L\['\w+'\]\.?", "", path), kind.__name__) for key, (path, kind) in layers}
    return {
        _PLACE: users_frame(reversed(lines)),
        "nn_module_stack": {"": [*stack.values()][-1]} if stack else {},
    }


def place_of(node: Node) -> tuple[str, int] | None:
    return node.meta.get(_PLACE)


def error_in(node: Node, message: str, note: str | None = None, help: str | None = None) -> CompileError:
    place = place_of(node)
    layer = node.meta.get("nn_module_stack", {}).get("", ("", ""))
    return CompileError(
        message, at=place and "{}:{}".format(*place), note=with_layer(note, *layer), help=help
    )


def with_layer(note: str | None, path: str, kind: str) -> str | None:
    return "\n    ".join(filter(None, [note, path and f"in {path} ({kind})"])) or None


def innermost_module(problem: Exception, modules: Collection[torch.nn.Module]) -> torch.nn.Module:
    """The one that was running, or else the first."""
    selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(problem.__traceback__)]
    running = (own for own in selves[::-1] if isinstance(own, torch.nn.Module) and own in modules)
    return next(running, next(iter(modules)))
