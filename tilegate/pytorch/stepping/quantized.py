"""Keeps a checkpoint's quantised weights packed, wherever a kernel can read them so."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from tilegate.pytorch.quantization import packed
from tilegate.pytorch.quantization.joining import CannotPack, Joined, row_numbers
from tilegate.pytorch.quantization.lazy import FP8, Lazy
from tilegate.pytorch.quantization.matrices import Matrix
from tilegate.pytorch.stepping.conversions import Conversion
from tilegate.pytorch.stepping.skeleton import Readers

Sources = Sequence[Matrix | Lazy]


def shaped_for(layer: nn.Module | None, conversion: Conversion, matrix: Matrix) -> Lazy:
    """Its numbers, as they would be stored if they were not quantised."""
    is_turned = layer is not None and _is_turned(layer, conversion, matrix)
    return matrix.decoded().mT if is_turned and matrix.quantized.values.dtype not in FP8 else matrix.decoded()


def pack_weights(model: Any, origins: Mapping[str, tuple[Conversion, Sources]]) -> Readers:
    """Changes a model on the meta device. A weight that it leaves is decoded as it is loaded."""
    layers = {key: layer for key, layer in packed.packable(model).items() if key in origins}
    matrices, obstacles = dict[str, Matrix](), dict[str, CannotPack]()
    for key, layer in layers.items():
        try:
            matrices[key] = _matrix(key, layer, *origins[key])
            if matrices[key].order is not None and key.endswith(".down_proj"):
                _reorder_units(key, layer, matrices, origins)
        except CannotPack as reason:
            matrices.pop(key, None)
            obstacles[key] = reason
    if obstacles:
        key, cause = next(iter(obstacles.items()))
        warnings.warn(
            f"{len(obstacles)} weights take their unquantised size, such as {key}: {cause}", stacklevel=2
        )
    readers: Readers = {}
    for key, matrix in matrices.items():
        readers |= packed.pack(layers[key], key, matrix.quantized, matrix.order)
    return readers


def _matrix(key: str, layer: nn.Module, conversion: Conversion, sources: Sources) -> Matrix:
    if conversion.converter is not None and not conversion.only_transposes:
        return _joined(key, layer, conversion, sources).matrix()
    matrix = sources[0]
    assert isinstance(matrix, Matrix)
    if matrix.quantized.values.dtype not in FP8 or not _is_turned(layer, conversion, matrix):
        return matrix
    if (turned := matrix.transposed()) is None:
        raise CannotPack("its scales run along the outputs")
    return turned


def _is_turned(layer: nn.Module, conversion: Conversion, matrix: Matrix) -> bool:
    """Whether the weight would be stored with a column for each output. FP8 then is, but no packed type."""
    if not conversion.only_transposes:
        return conversion.converter is None and packed.is_transposed(layer)
    stored = matrix.decoded().on_meta()
    is_optional = conversion.converter.operations[0].check_dims
    is_kept = is_optional and stored.shape == conversion.model.get_parameter(conversion.key).shape
    return packed.is_transposed(layer) == is_kept


def _joined(key: str, layer: nn.Module, conversion: Conversion, sources: Sources) -> Joined:
    """Converting the rows' numbers, in place of the rows, shows where each one goes."""
    matrices = [source for source in sources if isinstance(source, Matrix)]
    if len(matrices) < len(sources):
        raise CannotPack("only some of its parts are quantised")

    def rows() -> Tensor:
        numbers = row_numbers([matrix.shape for matrix in matrices])
        return conversion([partial(Tensor.unsqueeze, own, -1) for own in numbers])[key]

    try:
        is_by_rows = rows().shape == (*conversion.model.get_parameter(key).shape[:-1], 1)
    except ValueError:
        is_by_rows = False
    depths = {matrix.shape[-1] for matrix in matrices}
    if (
        not is_by_rows
        or packed.is_transposed(layer)
        or depths != {conversion.model.get_parameter(key).shape[-1]}
    ):
        raise CannotPack("Transformers rearranges its columns")
    return Joined(matrices, lambda: rows()[..., 0])


def _reorder_units(
    key: str, layer: Any, matrices: dict[str, Matrix], origins: Mapping[str, tuple[Conversion, Sources]]
) -> None:
    """The experts' first matrices then give their results in the order in which the second take them."""
    first = key.removesuffix("down_proj") + ("gate_up_proj" if layer.has_gate else "up_proj")
    if first not in matrices or layer.has_bias:
        raise CannotPack("the experts' first matrices cannot follow its activation order")
    quantized, order = matrices[key]
    assert order is not None
    joined = _joined(first, layer, *origins[first]).with_units_in(order, not layer.is_concatenated)
    matrices[first], matrices[key] = joined.matrix(), Matrix(quantized)
