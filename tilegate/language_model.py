"""`LanguageModel`, which compiles a model's step, or loads one, and generates from it."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from tilegate.compiling import compile_step
from tilegate.generation import saved
from tilegate.generation.answers import Request, Stream, answer_of
from tilegate.generation.engine import Engine
from tilegate.generation.memory import Capacity
from tilegate.generation.runner import Runner
from tilegate.generation.scheduler import Scheduler
from tilegate.generation.sequences import Sequence
from tilegate.generation.settings import Settings, count, token_ids
from tilegate.generation.text import Prompt, Text, Tokenizer, are_several, stop_strings
from tilegate.module import Module, load
from tilegate.runtime import devices
from tilegate.runtime.errors import InputError
from tilegate.runtime.queues import open_queue
from tilegate.runtime.saved import as_path

_SIMULATOR = "simulator"
_CHUNK_TOKENS = {True: 512, False: 8192}
"""By whether the target is the CPU."""


class LanguageModel:
    """A causal language model of Transformers, compiled, with its caches on the device.

    `model` is a hub name, a checkpoint's folder, a model in memory, or a folder from `save`.
    docs/generation.md has the rest. Threads may share one, and their prompts then run together.
    """

    def __init__(
        self,
        model: Any,
        target: str | None = None,
        dtype: Any = None,
        quantize: str | Mapping[str, str] | None = None,
        max_sequences: int = 32,
        cache_tokens: int | None = None,
        tokenizer: Any = None,
        device: Any = None,
        *,
        chunk_tokens: int | None = None,
        page_size: int | None = None,
        executor: str | None = None,
    ) -> None:
        self._gpu, target = _placement(device, target)
        sequences = count("max_sequences", max_sequences, 1, 4096)
        cache = None if cache_tokens is None else count("cache_tokens", cache_tokens, 1)
        chunk = None if chunk_tokens is None else count("chunk_tokens", chunk_tokens, 1, 2**17)
        page = None if page_size is None else count("page_size", page_size, 1, 1024)
        given = None if tokenizer is None else Tokenizer(tokenizer)
        if saved.is_saved(model):
            folder = saved.Saved(as_path(model))
            self.module: Module = load(folder.folder / saved.STEP, weights=folder.weights())
            self._facts, self._tokenizer = folder.facts, given or Tokenizer(folder.tokenizer, is_saved=True)
            folder.require(
                {"target": target, "dtype": dtype, "quantize": quantize, "page_size": page},
                self.module.target,
            )
        else:
            target = target or devices.best_target()
            self.module, self._facts, own = compile_step(model, target, dtype, quantize, page)
            self._tokenizer = given or Tokenizer(own)
        is_cpu = self.module.target == "cpu"
        self._capacity = Capacity(sequences, chunk or max(_CHUNK_TOKENS[is_cpu], sequences), cache)
        self._is_resident = hasattr(model, "device") and (model.device.type == "cpu") == is_cpu
        self._executor = _simulator() if device == _SIMULATOR else executor
        self._started: Engine | None = None
        self._starting, self._is_closed = threading.Lock(), False
        # Without its device, it can still be inspected and saved.
        if is_cpu or any(self.module.target in gpu.targets for gpu in devices.gpus()):
            self._engine()

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its answer together."""
        return self._facts.context

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer.loaded

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        *,
        stop: str | Iterable[str] | None = None,
        repetition_penalty: float = 1.0,
        template_options: Mapping[str, Any] | None = None,
        details: bool = False,
    ) -> Any:
        """The new tokens for one prompt, or a list of those for a list of prompts.

        A string or a list of chat messages gives a string, and a list of ids gives ids.
        """
        settings = Settings.checked(
            max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, self._stop_ids(stop_ids)
        )
        named = {f"prompts[{i}]": each for i, each in enumerate(prompts)} if are_several(prompts) else None
        requests = [
            self._request(name, prompt, settings, stop, template_options, place)
            for place, (name, prompt) in enumerate(({"prompt": prompts} if named is None else named).items())
        ]
        self._finish([request.sequence for request in requests])
        answers = [answer_of(request) for request in requests]
        results = [each if details else each.ids if each.text is None else each.text for each in answers]
        return results[0] if named is None else results

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        *,
        stop: str | Iterable[str] | None = None,
        repetition_penalty: float = 1.0,
        template_options: Mapping[str, Any] | None = None,
    ) -> Stream:
        """`generate` for one prompt, as ids or as pieces of text. Dropping it frees its slot."""
        settings = Settings.checked(
            max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, self._stop_ids(stop_ids)
        )
        if are_several(prompt):
            raise InputError("prompt: got several; expected one, or use generate")
        return Stream(self._engine(), self._request("prompt", prompt, settings, stop, template_options))

    def logits(self, ids: Any) -> np.ndarray:
        """f32 [len(ids), vocabulary], through the same caches and kernels."""
        prompt = token_ids("ids", ids, self._facts.vocabulary)
        self._require_room("ids", len(prompt), len(prompt))
        sequence = Sequence(prompt, Settings(1), self.context + 1)
        sequence.logits = np.empty(
            (len(prompt), int(self.module._program.plan.outputs[2].shape[1])), np.float32
        )
        self._finish([sequence])
        return sequence.logits

    def save(self, folder: str | os.PathLike[str]) -> None:
        """With its weights and tokenizer. `LanguageModel(folder)` needs neither torch nor the compiler."""
        self._require_open()
        saved.save(as_path(folder, "folder"), self.module._program, self._facts, self._tokenizer.loaded)

    def close(self) -> None:
        """Frees the device."""
        with self._starting:
            self._is_closed = True
            if self._started:
                self._started.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tilegate.LanguageModel for {self.module.target}, with a context of {self.context}>"

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("the model is closed")

    def _engine(self) -> Engine:
        with self._starting:
            self._require_open()
            if self._started is None:
                program, (sequences, chunk, _) = self.module._program, self._capacity
                runner = Runner(
                    open_queue(program, self._gpu, self._executor),
                    program,
                    self._facts,
                    self._capacity,
                    self._is_resident,
                )
                scheduler = Scheduler(
                    sequences, runner.pages, self._facts.page_size, chunk, runner.is_recurrent
                )
                self._started = Engine(runner, scheduler)
            return self._started

    def _stop_ids(self, given: Any) -> list[int]:
        return self._facts.stop_ids if given is None else token_ids("stop_ids", given, self._facts.vocabulary)

    def _request(
        self, name: str, given: Any, settings: Settings, stop: Any, template_options: Any, place: int = 0
    ) -> Request:
        prompt: Prompt = self._tokenizer.encode(name, given, self._facts.vocabulary, template_options or {})
        length = len(prompt.ids)
        self._require_room(name, length, min(length + settings.max_new_tokens, self.context) - 1)
        sequence = Sequence(prompt.ids, settings, self.context, place, is_chat=prompt.is_chat)
        if not (strings := stop_strings(stop)) and not prompt.is_text:
            return Request(sequence, None)
        text = Text(self._tokenizer.required("stop" if strings else name), prompt, strings)
        sequence.completes_stop_string = text.add
        return Request(sequence, text if prompt.is_text else None)

    def _require_room(self, name: str, length: int, cached: int) -> None:
        if not 0 < length <= self.context:
            raise InputError(
                f"{name}: got {length} tokens; expected from 1 to {self.context}, the model's context"
            )
        if not (scheduler := self._engine().scheduler).fits(cached):
            room = min(group.count * group.page_size for group in scheduler.groups)
            got = f"{name}: its {length} tokens and their answer need a cache of {cached}, not {room}"
            raise InputError(f"{got}; raise cache_tokens, or lower max_new_tokens")

    def _finish(self, sequences: list[Sequence]) -> None:
        engine = self._engine()
        try:
            engine.add(sequences)
            for sequence in sequences:
                engine.run_until(sequence.has_ended)
        finally:
            for sequence in sequences:
                sequence.drop()


def _placement(device: Any, target: str | None) -> tuple[int, str | None]:
    """The GPU's index, and the target if `device` implies one."""
    if device is None or device == _SIMULATOR:
        if device and (target is None or str(target).lower() == "cpu"):
            raise InputError(f'target: got {target!r}; the simulator expects a GPU\'s, such as "sm_90a"')
        return 0, target
    found = re.fullmatch(r"(cpu)|(?:cuda|hip)?:?(\d*)", str(device).lower())
    if not found or not found[0]:
        raise InputError(f'device: got {device!r}; expected a GPU\'s index, "cuda:1", "cpu" or "simulator"')
    if target is not None and bool(found[1]) != (str(target).lower() == "cpu"):
        raise InputError(f"device: got {device!r}, on which the target {target} does not run")
    if found[1]:
        return 0, "cpu"
    if (index := int(found[2] or 0)) >= len(gpus := devices.gpus()):
        raise InputError(f"device: got {device!r}, but this machine has {len(gpus)} GPUs")
    return index, target or next(iter(gpus[index].targets), None)


def _simulator() -> Any:
    from tilegate.simulator import SimulatedBackend

    return SimulatedBackend
