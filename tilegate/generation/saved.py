"""A folder with all of a model: a manifest, the step's module, its weights in shards, and the tokenizer."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from tilegate.generation.interface import Facts
from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program
from tilegate.runtime.spec import dtype_name
from tilegate.runtime.weights import TensorFile

MANIFEST, STEP, _TOKENIZER = "tilegate.json", "step.vmfb", "tokenizer.json"
_FORMAT = 1
_SHARD_BYTES = 2 << 30
"""No more of the weights than a shard, or the largest of them, is on the host at once."""


class Saved:
    def __init__(self, folder: Path) -> None:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] != _FORMAT:
                raise InputError(
                    f"model: {folder} has format {manifest['format']}; upgrade tilegate to read it"
                )
            self.facts, self.files = (
                Facts(**manifest["facts"]),
                [Path(name).name for name in manifest["files"]],
            )
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as problem:
            raise InputError(f"model: cannot read {folder / MANIFEST}: {problem!r}") from None
        self.folder, self.tokenizer = folder, folder if _TOKENIZER in self.files else None

    def require(self, asked: Mapping[str, Any], target: str) -> None:
        """That options which only a compile can change are left out, or are as they were."""
        own = self.facts._asdict() | {"target": target}
        for name, value in asked.items():
            if value is not None and dtype_name(value) != dtype_name(own[name]):  # in any spelling
                got = f"{name}: got {value!r}, but {self.folder} was saved with {own[name]!r}"
                raise InputError(f"{got}; leave it out, or load the checkpoint")

    def weights(self) -> Mapping[str, np.ndarray]:
        return _Shards([self.folder / name for name in self.files if name.endswith(".safetensors")])


class _Shards(Mapping[str, np.ndarray]):
    def __init__(self, paths: list[Path]) -> None:
        self._files: dict[str, TensorFile] = {}
        for path in paths:
            try:
                file = TensorFile(path)
            except (OSError, safetensors.SafetensorError) as problem:
                raise InputError(f"model: {path} is missing or cut short: {problem}") from None
            self._files |= dict.fromkeys(file.keys, file)

    def __getitem__(self, key: str) -> np.ndarray:
        return self._files[key].read(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def is_saved(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and os.path.isfile(os.path.join(model, MANIFEST))


def save(folder: Path, program: Program, facts: Facts, tokenizer: Any) -> None:
    """Replaces an earlier save, once all is written. It overwrites no other file."""
    earlier = {MANIFEST, *Saved(folder).files} if is_saved(folder) else set()
    if (folder / "config.json").exists():
        raise InputError(f"folder: {folder} holds a checkpoint; expected a folder of its own")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
            names = _write(staging := Path(temporary), program, facts, tokenizer)
            if taken := [name for name in names if name not in earlier and (folder / name).exists()]:
                raise InputError(f"folder: {folder} already has a {taken[0]}; expected a folder of its own")
            for name in names:
                (staging / name).replace(folder / name)
        for name in earlier - set(names):
            (folder / name).unlink(missing_ok=True)
    except OSError as problem:
        raise InputError(f"folder: cannot write {folder}: {problem.strerror or problem}") from None


def _write(folder: Path, program: Program, facts: Facts, tokenizer: Any) -> list[str]:
    """Returns the files' names, the manifest's last."""
    (folder / STEP).write_bytes(program.vmfb)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder, save_jinja_files=False)
    for number, shard in enumerate(_shards(program), 1):
        program.weights.write(folder / f"weights-{number:05}.safetensors", shard)
    files = sorted(path.name for path in folder.iterdir())
    manifest = {"format": _FORMAT, "facts": facts._asdict(), "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return [*files, MANIFEST]


def _shards(program: Program) -> Iterator[slice]:
    start = filled = 0
    for index, weight in enumerate(weights := program.plan.weights):
        if filled and filled + int(weight.bytes) > _SHARD_BYTES:
            yield slice(start, index)
            start, filled = index, 0
        filled += int(weight.bytes)
    yield slice(start, len(weights))
