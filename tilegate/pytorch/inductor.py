"""Keeps Inductor from returning a pool in place of a snapshot of it.

It drops a `clone` between two updates of an argument as a no-op, and then runs the second update in place
without seeing that the graph returns the old value.
"""

import sys
from functools import cache
from typing import Any

import torch


def protect_snapshots() -> None:
    """Does nothing unless Inductor is in use, since its passes take seconds to import."""
    if "torch._inductor.compile_fx" in sys.modules:
        _register()


@cache
def _register() -> None:
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    update = CallFunctionVarArgs(torch.ops.higher_order.auto_functionalized_v2)
    register_graph_pattern(update, pass_dict=pass_patterns[-1])(_clone_what_is_returned)


def _clone_what_is_returned(match: Any, operator: Any, **keywords: Any) -> None:
    node, output = match.nodes[-1], match.graph.output_node()
    for pool in keywords["_all_bases"] if operator.namespace == "tilegate" else ():
        for returned in _returned_views(pool, output):
            with match.graph.inserting_before(max(node, returned.next)):
                snapshot = match.graph.call_function(torch.ops.aten.clone.default, (returned,))
            snapshot.meta["val"] = returned.meta["val"].clone()
            output.replace_input_with(returned, snapshot)


def _returned_views(array: Any, output: Any) -> list[Any]:
    views = [user for user in array.users if getattr(user.target, "is_view", False)]
    inner = [found for view in views for found in _returned_views(view, output)]
    return [array, *inner] if output in array.users and array.op != "placeholder" else inner
