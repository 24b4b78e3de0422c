"""A checkpoint's weights, read one at a time under the model's keys.

`from_pretrained` would hold them all on the host. Its rules for renaming and stacking are used as they are.
"""

from __future__ import annotations

import copy
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from tilegate.pytorch.stepping.skeleton import Readers, Skeleton, set_dtype, tensors_of
from tilegate.runtime.errors import InputError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADS = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_TOKENIZERS = ("tokenizer*", "vocab*", "tekken.json", "*.model")
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Stored(NamedTuple):
    """A tensor in a file."""

    file: Any
    key: str

    def read(self) -> Tensor:
        """It is mapped, not copied."""
        return self.file.get_tensor(self.key)

    def on_meta(self) -> Tensor:
        return torch.empty(self.file.get_slice(self.key).get_shape(), device="meta")


class _Conversion(NamedTuple):
    """Of stored tensors into some of the model's. Without a converter, the one tensor is as it should be."""

    key: str
    converter: Any
    sources: list[tuple[Stored, str]]
    """Each with the converter's pattern that it matched."""


def open_checkpoint(name: str | os.PathLike[str], dtype: torch.dtype | None) -> Skeleton:
    folder = _folder_of(name)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as problem:
        raise InputError(
            f"model: cannot read the configuration in {folder}: {_first_line(problem)}"
        ) from None
    if scheme := _quantization_of(config):
        raise InputError(f"model: {folder} is quantised by {scheme}; expected weights of bf16, f16 or f32")
    stored = _stored_in(folder)
    model = _empty_model(folder, config, dtype or _own_dtype(config, stored))
    tokenizer = str(folder) if any(any(folder.glob(files)) for files in _TOKENIZERS) else None
    return Skeleton(model, _computed_buffers(model) | _readers(folder, model, stored), tokenizer)


def _folder_of(name: str | os.PathLike[str]) -> Path:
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
        raise InputError(f"{got}: {_first_line(problem)}") from None


def _quantization_of(config: Any) -> str | None:
    settings = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next((str(each.get("quant_method")) for each in settings if each), None)


def _stored_in(folder: Path) -> dict[str, Stored]:
    names = [_WHOLE]
    if not (folder / _WHOLE).exists() and (folder / _INDEX).exists():
        try:
            names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as problem:
            raise InputError(f"model: cannot read {folder / _INDEX}: {problem!r}") from None
    stored: dict[str, Stored] = {}
    for name in names:
        try:
            file = safetensors.safe_open(folder / name, "pt")
        except (OSError, safetensors.SafetensorError) as problem:
            raise InputError(f"model: {folder / name} is missing or cut short: {problem}") from None
        stored |= {key: Stored(file, key) for key in file.keys()}  # noqa: SIM118
    return stored


def _own_dtype(config: Any, stored: Mapping[str, Stored]) -> torch.dtype:
    said = config.dtype or config.get_text_config().dtype
    found = (_FLOATS.get(file.get_slice(key).get_dtype()) for file, key in stored.values())
    return said if said in _FLOATS.values() else next(filter(None, found), torch.float32)


def _empty_model(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"model: {folder} holds a {config.model_type}; expected a causal language model")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    if model._get_dtype_plan(dtype):
        set_dtype(model, dtype)
    if (folder / "generation_config.json").exists():
        try:
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError, TypeError) as problem:
            raise InputError(f"model: cannot read {folder / 'generation_config.json'}: {problem}") from None
    return model.eval().requires_grad_(False)


def _computed_buffers(model: Any) -> Readers:
    """Those that no checkpoint holds, such as RoPE's frequencies."""
    readers: Readers = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if not (
            names := [n for n in module._non_persistent_buffers_set if module._buffers.get(n) is not None]
        ):
            continue
        empty = {name: module._buffers[name] for name in names}
        module._buffers |= {name: torch.zeros_like(buffer, device="cpu") for name, buffer in empty.items()}
        _owner_of(model, path)._init_weights(module)
        readers |= {f"{path}.{name}".removeprefix("."): module._buffers[name].detach for name in names}
        module._buffers |= empty
    return readers


def _owner_of(model: Any, path: str) -> Any:
    """The innermost whole model around a module."""
    module = model.get_submodule(path)
    return (
        module
        if isinstance(module, transformers.PreTrainedModel)
        else _owner_of(model, path.rpartition(".")[0])
    )


def _readers(folder: Path, model: Any, stored: Mapping[str, Stored]) -> Readers:
    expected, readers = model.state_dict(keep_vars=True), Readers()
    for conversion in _conversions(model, stored):
        for key, tensor in _convert(folder, model, conversion, Stored.on_meta).items():
            if key in expected and tensor.shape != expected[key].shape:
                got = f"model: {key} in {folder} has the shape {list(tensor.shape)}"
                raise InputError(f"{got}; its configuration needs {list(expected[key].shape)}")
            readers[key] = partial(_read, folder, model, conversion, key)
    tied = defaultdict(list)
    for key, tensor in expected.items():
        tied[id(tensor)].append(key)
    for keys in tied.values():
        if not (found := [key for key in keys if key in readers]):
            raise InputError(f"model: {folder} lacks the weight {keys[0]}")
        for key in found[1:]:
            _untie_if_different(model, key, readers[key](), readers[found[0]]())
        readers |= {key: readers[found[0]] for key in keys if key not in found}
    return readers


def _untie_if_different(model: Any, key: str, own: Tensor, tied: Tensor) -> None:
    """As Transformers does for a checkpoint that holds both, whatever its configuration says."""
    if not torch.equal(own, tied):
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, copy.deepcopy(tensors_of(model)[key]))


def _conversions(model: Any, stored: Mapping[str, Stored]) -> list[_Conversion]:
    rules, expected = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    conversions: dict[str, _Conversion] = {}
    for own in sorted(stored, key=core_model_loading.dot_natural_key):
        key, pattern = core_model_loading.rename_source_key(
            own, renamings, converters, model.base_model_prefix, expected
        )
        if key not in expected:
            key, pattern = own, None
        if key in expected:
            conversion = conversions.setdefault(key, _Conversion(key, by_pattern.get(pattern), []))
            conversion.sources.append((stored[own], pattern))
    return list(conversions.values())


def _convert(folder: Path, model: Any, conversion: _Conversion, read: Any) -> dict[str, Tensor]:
    key, converter, sources = conversion
    if converter is None:
        return {key: read(sources[0][0])}
    converter = copy.deepcopy(converter)
    for source, pattern in sources:
        converter.add_tensor(key, source.key, pattern, partial(read, source))
    try:
        results = converter.convert(key, model=model, config=model.config)
    except (RuntimeError, ValueError) as problem:
        raise InputError(f"model: the parts of {key} in {folder} do not fit together: {problem}") from None
    return {key: tensor[0] if isinstance(tensor, list) else tensor for key, tensor in results.items()}


def _read(folder: Path, model: Any, conversion: _Conversion, key: str) -> Tensor:
    return _convert(folder, model, conversion, Stored.read)[key]


def _first_line(problem: Exception) -> str:
    return str(problem).strip().partition("\n")[0]
