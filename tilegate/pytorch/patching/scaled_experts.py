"""Experts that all take every token, scaled by a score that is 0 for most of them, as in Llama 4."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, distributed

from tilegate.frontend.operators.moe import moe
from tilegate.pytorch.patching import experts, forwards, gates
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.quantization import packed


def prepare(block: Any, group: distributed.ProcessGroup | None) -> Callable[[], None] | None:
    """The block around the experts makes their input, so it is the one to change."""
    is_one = forwards.uses(block, ["router", "repeat", "experts", "shared_expert", "sum"])
    if not (is_one and hasattr(block, "top_k") and packed.is_stack_of_experts(block.experts)):
        return None
    if group is not None:
        raise Unsupported("its experts scale their input, and so cannot be shared out")
    if obstacle := _obstacle(block.experts):
        raise Unsupported(obstacle)
    experts.check_weights(block.experts)

    def change() -> None:
        experts.rearrange(block.experts)
        forwards.install(block, partial(_forward, block))
        forwards.mark(block.experts)

    return change


def _obstacle(stack: Any) -> str | None:
    if not (packed.is_stack_of_experts(stack) and all(map(forwards.runs_as_written, (stack, stack.act_fn)))):
        return "its experts are adapted or hooked"
    name = type(stack.act_fn).__name__
    return None if name in gates.GATED else f"its activation is {name}"


def _forward(block: Any, hidden_states: Tensor) -> Any:
    if _obstacle(block.experts):
        return type(block).forward(block, hidden_states)
    scores, logits = block.router(x := hidden_states.flatten(0, -2))
    weights, ids = scores.topk(block.top_k)
    matrices = (experts.operand(block.experts, name) for name in ("gate_up_proj", "down_proj"))
    activation, cast = gates.GATED[type(block.experts.act_fn).__name__], x.to(block.experts.down_proj.dtype)
    y = moe(cast, next(matrices), next(matrices), ids, weights, activation, weights_on_input=True)
    return block.shared_expert(x) + y.to(x.dtype), logits
