"""Compiles a real mixture-of-experts model whole, and compares its logits at several lengths.

    python examples/granite_compiled.py                    # in f32 the logits must be the same
    python examples/granite_compiled.py --dtype bfloat16   # as it is stored; both sides then round
    python examples/granite_compiled.py --save granite     # also writes granite.vmfb and granite.safetensors

It needs torch, Transformers and a download of 2.7 GB.
"""

import argparse
import resource
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilegate as tg

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTHS = (1, 7, 64, 100)
LIMITS = {"float32": 1e-4, "bfloat16": 1e-1}
"""Of the relative RMS difference."""


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=list(LIMITS), default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--save", metavar="STEM")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=args.dtype).to(args.device)
    text = AutoTokenizer.from_pretrained(MODEL)(__doc__, return_tensors="pt").input_ids.to(args.device)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())

    start = time.perf_counter()
    module = tg.compile(model, tg.Spec((1, "T"), "i64"), target="cpu" if args.device == "cpu" else None)
    print(f"compiled for {module.target} in {time.perf_counter() - start:.0f} s")
    print(f"peak memory so far: {peak_bytes() / weight_bytes:.2f} times the weights")
    ours = {length: module(text[:, :length]) for length in LENGTHS}
    print(f"peak memory after running: {peak_bytes() / weight_bytes:.2f} times the weights")

    worst = 0.0
    for length, logits in ours.items():
        expected = model(text[:, :length]).logits.double()
        difference = float((logits - expected).norm() / expected.norm())
        same = float((logits.argmax(-1) == expected.argmax(-1)).double().mean())
        print(
            f"{length:4} tokens: logits differ by {difference:.1e}; {same:.0%} of the likeliest tokens agree"
        )
        worst = max(worst, difference)
    if args.save:
        module.save(f"{args.save}.vmfb", weights=f"{args.save}.safetensors")
    return 0 if worst <= LIMITS[args.dtype] else 1


if __name__ == "__main__":
    raise SystemExit(main())
