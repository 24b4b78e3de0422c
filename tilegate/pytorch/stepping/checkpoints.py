"""A checkpoint's weights, read one at a time under the model's keys.

`from_pretrained` would hold them all on the host.
"""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tilegate.pytorch.quantization import packed
from tilegate.pytorch.quantization.lazy import FLOATS, Lazy
from tilegate.pytorch.quantization.matrices import Matrix, Tensors
from tilegate.pytorch.quantization.schemes import Scheme
from tilegate.pytorch.stepping import files, quantized
from tilegate.pytorch.stepping.conversions import conversions_for
from tilegate.pytorch.stepping.skeleton import Readers, Skeleton, set_dtype, tensors_of
from tilegate.runtime.errors import InputError


def open_checkpoint(name: str | os.PathLike[str], dtype: torch.dtype | None) -> Skeleton:
    folder = files.folder_of(name)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, AttributeError) as problem:
        raise InputError(
            f"model: cannot read the configuration in {folder}: {files.first_line(problem)}"
        ) from None
    scheme, stored = files.scheme_in(folder, config), files.tensors_in(folder)
    model = _empty_model(folder, config, dtype or _own_dtype(config, stored))
    readers = _computed_buffers(model) | _readers(folder, model, stored, scheme)
    return Skeleton(model, readers, str(folder.absolute()))


def _own_dtype(config: Any, stored: Tensors) -> torch.dtype:
    weights = (tensor.dtype for key, tensor in stored.items() if key.endswith("weight"))
    return next(
        (each for each in (config.dtype, config.get_text_config().dtype, *weights) if each in FLOATS),
        torch.float32,
    )


def _empty_model(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    if config.is_encoder_decoder or not (found := _text_model(config)):
        raise InputError(f"model: {folder} holds a {config.model_type}; expected a causal language model")
    with torch.device("meta"):
        model = found[0].from_config(found[1], dtype=dtype, trust_remote_code=False)
    if model._get_dtype_plan(dtype):
        set_dtype(model, dtype)
    if (folder / "generation_config.json").exists():
        try:
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError, TypeError) as problem:
            raise InputError(f"model: cannot read {folder / 'generation_config.json'}: {problem}") from None
    return model.eval().requires_grad_(False)


def _text_model(config: Any) -> tuple[Any, Any] | None:
    """Its class and configuration. Of a multimodal model, only the weights that text needs are read."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM, config
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    if type(text := config.get_text_config()) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText, config
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    return transformers.AutoModelForCausalLM, text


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


def _readers(folder: Path, model: Any, stored: Tensors, scheme: Scheme | None) -> Readers:
    """Quantised weights are checked by the shapes that they stand for, and only then packed."""
    expected, layers, readers, origins = (
        model.state_dict(keep_vars=True),
        packed.packable(model),
        Readers(),
        {},
    )
    for conversion in conversions_for(model, stored, scheme.weight_of if scheme else str):
        sources = [
            _source(folder, stored, own, scheme, expected[conversion.key]) for own in conversion.sources
        ]
        layer = layers.get(conversion.key)
        tensors = [
            quantized.shaped_for(layer, conversion, own) if isinstance(own, Matrix) else own
            for own in sources
        ]
        try:
            results = conversion([tensor.on_meta for tensor in tensors])
        except ValueError as problem:
            raise InputError(f"model: in {folder}, {problem}") from None
        for key, tensor in results.items():
            if key in expected and tensor.shape != expected[key].shape:
                got = f"model: {key} in {folder} has the shape {list(tensor.shape)}"
                raise InputError(f"{got}; its configuration needs {list(expected[key].shape)}")
            readers[key] = conversion.reader([tensor.read for tensor in tensors], key)
            if any(isinstance(own, Matrix) for own in sources):
                origins[key] = conversion, sources
    _tie(folder, model, readers)
    return readers | quantized.pack_weights(model, origins)


def _source(folder: Path, stored: Tensors, key: str, scheme: Scheme | None, wanted: Tensor) -> Matrix | Lazy:
    tensor = stored[key]
    is_plain = tensor.dtype in (*FLOATS, torch.float64) or not wanted.is_floating_point()
    if is_plain and (scheme is None or scheme.weight_of(key) == key):
        return tensor
    if scheme is None:
        raise InputError(
            f"model: {key} in {folder} is {tensor.dtype}, but config.json has no quantization_config"
        )
    try:
        return scheme.matrix(stored, key)
    except ValueError as problem:
        raise InputError(f"model: cannot read {key} in {folder}: {problem}") from None


def _tie(folder: Path, model: Any, readers: Readers) -> None:
    tied = defaultdict(list)
    for key, tensor in model.state_dict(keep_vars=True).items():
        tied[id(tensor)].append(key)
    for keys in tied.values():
        if not (found := [key for key in keys if key in readers]):
            raise InputError(f"model: {folder} lacks the weight {keys[0]}")
        for key in found[1:]:
            _untie_if_different(model, key, readers[key](), readers[found[0]]())
        readers |= {key: readers[found[0]] for key in keys if key not in found}


def _untie_if_different(model: Any, key: str, own: Tensor, tied: Tensor) -> None:
    """As Transformers does for a checkpoint that holds both, whatever its configuration says."""
    if not torch.equal(own.to(tied.dtype), tied):
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, copy.deepcopy(tensors_of(model)[key]))
