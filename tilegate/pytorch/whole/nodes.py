"""What the steps share about the nodes of an FX graph."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from tilegate.dialect.errors import CompileError

_LIBRARIES = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parents[2]) + "/", "<")


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a list of those."""
    return node.meta.get("val")


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "tilegate" or is_update(node)


def is_update(node: Node) -> bool:
    """Whether it is the functional twin that torch makes of one of our ops that works in place."""
    return "auto_functionalized" in str(node.target) and node.args[0].namespace == "tilegate"


def users_frame(frames: Iterable[tuple[str, Any]]) -> tuple[str, int] | None:
    """The innermost file and line that are neither torch's nor ours; failing that, the innermost."""
    places = [(file, int(line)) for file, line in frames]
    return next(
        iter([place for place in places if not place[0].startswith(_LIBRARIES)][-1:] + places[-1:]), None
    )


def place_of(node: Node) -> tuple[str, int] | None:
    return users_frame(re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or ""))


def error_in(node: Node, message: str, note: str | None = None, help: str | None = None) -> CompileError:
    place = place_of(node)
    return CompileError(message, at=place and "{}:{}".format(*place), note=note, help=help)
