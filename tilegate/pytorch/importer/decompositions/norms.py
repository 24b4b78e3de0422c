"""Norms, distances and losses."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from tilegate.pytorch.importer.decompositions.registry import replaces, widened


def _scaled_by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


def _by_channel(numbers: Tensor, x: Tensor) -> Tensor:
    return numbers.reshape(numbers.numel(), *[1] * (x.ndim - 2))


@replaces("native_group_norm")
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    rows = widened(x).reshape(batch, groups, channels // groups * area)
    variance, mean = torch.var_mean(rows, 2, correction=0)
    scale = (variance + eps).rsqrt()
    normal = ((rows - mean[..., None]) * scale[..., None]).view(x.shape)
    return tuple(y.to(x.dtype) for y in (_scaled_by_channel(normal, weight, bias), mean, scale))


@replaces("native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if training:
        variance, mean = torch.var_mean(widened(x), [0, *range(2, x.ndim)], correction=0)
        count = x.numel() // x.shape[1]
        if running_mean is not None:
            running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
            running_variance.copy_(
                running_variance * (1 - momentum) + variance * count / (count - 1) * momentum
            )
    else:
        variance, mean = widened(running_variance), widened(running_mean)
    scale = (variance + eps).rsqrt()
    y = _scaled_by_channel((widened(x) - _by_channel(mean, x)) * _by_channel(scale, x), weight, bias)
    return tuple(each.to(x.dtype) for each in (y, *((mean, scale) if training else (mean[:0], scale[:0]))))


@replaces("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> tuple[Tensor, ...]:
    return _batch_norm(x, weight, bias, None, None, *options)


@replaces("_batch_norm_with_update")
def _batch_norm_in_training(*arguments: Any) -> tuple[Tensor, ...]:
    *arrays, momentum, eps = arguments
    return *partial(_batch_norm, *arrays)(True, momentum, eps), arrays[0].new_empty(0, dtype=torch.uint8)


@replaces("_native_batch_norm_legit_no_training")
def _batch_norm_in_evaluation(*arguments: Any) -> tuple[Tensor, ...]:
    *arrays, momentum, eps = arguments
    return partial(_batch_norm, *arrays)(False, momentum, eps)


@replaces("var_mean.correction")
def _var_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@replaces("binary_cross_entropy_with_logits")
def _cross_entropy(x: Tensor, target: Tensor, *options: Any) -> Tensor:
    """torch's decomposition subtracts numbers that it has rounded to 16 bits."""
    return decompositions.binary_cross_entropy_with_logits(widened(x), widened(target), *options).to(x.dtype)


@replaces("_cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float, _: Any = None) -> Tensor:
    differences = widened(a)[..., :, None, :] - widened(b)[..., None, :, :]
    return (torch.linalg.vector_norm(differences, p, -1) if differences.numel() else differences.sum(-1)).to(
        a.dtype
    )


@replaces("_pdist_forward")
def _distances_within(x: Tensor, p: float = 2) -> Tensor:
    rows, columns = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _distances(x, x, p)[rows, columns]
