"""`tilegate generate`."""

import argparse
import sys
import time
from typing import Any

from tilegate.generation.settings import Settings
from tilegate.language_model import LanguageModel
from tilegate.runtime.errors import InputError

EXAMPLES = """examples:
  tilegate generate HuggingFaceTB/SmolLM2-135M-Instruct --chat "Why is the sky blue?"
  tilegate generate ./checkpoint --max-new-tokens 50 < beginning.txt
  tilegate generate ibm-granite/granite-3.1-1b-a400m-instruct      (a chat, on a terminal)"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a checkpoint's folder or a saved model")
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: standard input, or a chat")
    parser.add_argument("--chat", action="store_true", help="put the prompt into the model's chat template")
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="default: 128")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest that sum to P")
    parser.add_argument("--seed", type=int, metavar="S", help="default: a new one")
    parser.add_argument("--target", metavar="T", help="default: the best device present")
    parser.add_argument("--dtype", metavar="D", help="bf16, f16 or f32 (default: the model's own)")
    parser.add_argument("--quantize", metavar="F", help="a format to quantise the weights to, such as fp8")


def run(args: argparse.Namespace) -> int:
    options = {
        name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    }
    Settings.checked(**options, repetition_penalty=1.0, stop_ids=())  # before the seconds of loading
    is_interactive = args.prompt is None and sys.stdin.isatty()
    prompt = "" if is_interactive else _standard_input() if args.prompt is None else args.prompt
    if not (prompt or is_interactive):
        raise InputError("PROMPT: got an empty one; expected some text")
    with LanguageModel(args.model, args.target, args.dtype, args.quantize, max_sequences=1) as model:
        if is_interactive:
            _converse(model, options)
        else:
            _answer(model, [{"role": "user", "content": prompt}] if args.chat else prompt, options)
    return 0


def _standard_input() -> str:
    """As a file's text, without the line break that ends it."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as problem:
        raise InputError(f"standard input: byte {problem.start} is not UTF-8") from None
    return text.replace("\r\n", "\n").removesuffix("\n")


def _converse(model: LanguageModel, options: dict[str, Any]) -> None:
    """Ctrl-C drops the turn, and Ctrl-D ends the chat. A model with no template continues each line."""
    messages: list[dict[str, str]] = []
    while print("> ", end="", file=sys.stderr, flush=True) or (line := sys.stdin.readline()):
        if not line.strip():
            continue
        turn = [*messages, {"role": "user", "content": line.strip()}]
        try:
            has_template = getattr(model.tokenizer, "chat_template", None)
            answer = _answer(model, turn if has_template else line.strip(), options)
            messages = [*turn, {"role": "assistant", "content": answer}]
        except KeyboardInterrupt:
            print()
        except InputError as problem:
            print(f"tilegate: {problem}", file=sys.stderr)


def _answer(model: LanguageModel, prompt: Any, options: dict[str, Any]) -> str:
    stream, start = model.stream(prompt, **options), time.perf_counter()
    first, counted = None, 0
    try:
        for piece in stream:
            if first is None:
                first, counted = time.perf_counter(), len(stream.answer.ids)
            sys.stdout.write(piece)
            sys.stdout.flush()
        end, answer = time.perf_counter(), stream.answer
    finally:
        stream.close()
    print(flush=True)
    summary = (
        f"{len(answer.prompt_ids)} tokens read in {(first or end) - start:.2f} s; {len(answer.ids)} generated"
    )
    if first and len(answer.ids) > counted:
        summary += f", {(len(answer.ids) - counted) / (end - first):.1f} tokens/s"
    ending = {"length": "; stopped at --max-new-tokens", "context": "; the model's context is full"}
    print(summary + ending.get(answer.reason, ""), file=sys.stderr)
    return answer.text or ""
