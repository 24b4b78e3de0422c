"""Runs one MoE layer of a real model through tilegate, and compares the result with Transformers'.

    python examples/granite_moe_layer.py                            # the whole layer, on the best device
    python examples/granite_moe_layer.py --save-shard s.safetensors # also keep its four busiest experts
    python examples/granite_moe_layer.py --shard s.safetensors      # needs no network, model or Transformers

It needs torch and safetensors and, except with --shard, Transformers and a download of 2.7 GB.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import tilegate as tg

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SENTENCE = (
    "The lighthouse keeper climbed the 212 steps every evening at dusk, trimmed the wick, wound the "
    "clockwork that turned the lens, and wrote down the wind, the weather and each ship that passed."
)
LAYER = 12
TOP_K = 8
SHARD_EXPERTS = 4
ERROR_LIMIT = 1e-2


def moe_layer(logits: Any, x: Any, w_gate_up: Any, w_down: Any) -> Any:
    """Experts beyond those in the weights add nothing, so this serves the shard too."""
    ids, weights = tg.route(logits, TOP_K, method="renormalize")
    return tg.moe(x, w_gate_up, w_down, ids, weights)


@torch.no_grad()
def record_layer() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What Transformers feeds the layer and gets from it: for all experts, and for the busiest alone."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    del model.layers[LAYER + 1 :]
    block = model.layers[LAYER].block_sparse_moe
    seen: dict[str, Tensor] = {}
    block.register_forward_hook(lambda _, inputs, output: seen.update(x=inputs[0][0], expected=output[0]))
    model(AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt").input_ids)
    logits, weights, ids = block.router(seen["x"])
    experts = block.experts

    # bf16 logits often tie for the last place, and torch.topk may take either. Keep its choice.
    lost_a_tie = (logits == logits.gather(1, ids[:, -1:])).scatter(1, ids, False)
    logits = logits.masked_fill(lost_a_tie, -torch.inf)
    whole = seen | {
        "logits": logits,
        "w_gate_up": experts.gate_up_proj.data,
        "w_down": experts.down_proj.data,
    }

    by_load = ids.flatten().bincount(minlength=logits.shape[1]).argsort(descending=True, stable=True)
    busiest = by_load[:SHARD_EXPERTS]
    shard = {
        "x": seen["x"],
        "logits": logits[:, by_load],  # renumbers the experts, so that the busiest come first
        "w_gate_up": experts.gate_up_proj[busiest],
        "w_down": experts.down_proj[busiest],
        "expected": experts(seen["x"], ids, weights * torch.isin(ids, busiest)),
    }
    return whole, shard


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", help="cpu, sm_80 or sm_90a (default: the best device present)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--save-shard", type=Path, metavar="FILE", help="write the shard to FILE")
    source.add_argument("--shard", type=Path, metavar="FILE", help="run the shard in FILE")
    args = parser.parse_args()

    if args.shard:
        layer = load_file(args.shard)
    else:
        layer, shard = record_layer()
        if args.save_shard:
            save_file({name: tensor.contiguous() for name, tensor in shard.items()}, args.save_shard)

    inputs = [layer[name] for name in ("logits", "x", "w_gate_up", "w_down")]
    module = tg.compile(moe_layer, *inputs, target=args.target)
    device = "cpu" if module.target == "cpu" else "cuda"
    y = module(*(tensor.to(device) for tensor in inputs)).cpu().double()
    error = float((y - layer["expected"].double()).norm() / layer["expected"].double().norm())

    print(module.explain())
    print(f"layer {LAYER} of {MODEL}: {len(y)} tokens, {len(layer['w_down'])} experts, on {module.target}")
    print(f"relative RMS error against Transformers in bf16: {error:.2e} (limit {ERROR_LIMIT:.0e})")
    return 0 if error <= ERROR_LIMIT else 1


if __name__ == "__main__":
    raise SystemExit(main())
