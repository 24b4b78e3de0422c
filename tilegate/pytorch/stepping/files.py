"""A checkpoint's folder: its tensors, and how they are quantised."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub import snapshot_download

from tilegate.pytorch.quantization.lazy import Lazy
from tilegate.pytorch.quantization.matrices import Tensors
from tilegate.pytorch.quantization.schemes import Scheme, scheme_of
from tilegate.runtime.errors import InputError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADS = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_OLDER_SETTINGS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


def folder_of(name: str | os.PathLike[str]) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        if not (path / "config.json").is_file():
            raise InputError(f"model: {path} has no config.json; expected a checkpoint, or a saved model")
        return path
    if path.exists() or not isinstance(name, str):
        raise InputError(f"model: {path} is not a folder; expected that of a checkpoint, or a hub name")
    try:
        return Path(snapshot_download(name, allow_patterns=_DOWNLOADS))
    except (OSError, ValueError) as problem:
        got = f"model: {name} is not a folder, and cannot be downloaded"
        raise InputError(f"{got}: {first_line(problem)}") from None


def tensors_in(folder: Path) -> Tensors:
    """Each is mapped when it is read, not copied."""
    names = [_WHOLE]
    if not (folder / _WHOLE).exists() and (folder / _INDEX).exists():
        with _reading(folder / _INDEX):
            names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    tensors = Tensors()
    for name in names:
        try:
            file = safetensors.safe_open(folder / name, "pt")
        except (OSError, safetensors.SafetensorError) as problem:
            raise InputError(f"model: {folder / name} is missing or cut short: {problem}") from None
        for key in file.keys():  # noqa: SIM118
            if (dtype := (entry := file.get_slice(key)).get_dtype()) not in _DTYPES:
                raise InputError(
                    f"model: {key} in {folder / name} has the type {dtype}, which no scheme uses"
                )
            tensors[key] = Lazy(tuple(entry.get_shape()), _DTYPES[dtype], partial(file.get_tensor, key))
    return tensors


def scheme_in(folder: Path, config: Any) -> Scheme | None:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    path, settings = folder / "config.json", next(filter(None, found), None)
    for name, method in _OLDER_SETTINGS.items():
        if not settings and (folder / name).exists():
            with _reading(path := folder / name):
                given = json.loads(path.read_bytes())
                settings = {"quant_method": method} | given.get("quantization", given)
    with _reading(path):
        return scheme_of(settings.get("quantization", settings)) if settings else None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as problem:
        raise InputError(f"model: cannot read {path}: {problem}") from None
    except (LookupError, TypeError, AttributeError) as problem:
        raise InputError(f"model: cannot read {path}: {problem!r}") from None


def first_line(problem: Exception) -> str:
    return str(problem).strip().partition("\n")[0]
