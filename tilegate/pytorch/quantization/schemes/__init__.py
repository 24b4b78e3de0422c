"""How each library stores quantised matrices, with a file for each.

Which layers are quantised is read from their tensors, as the lists in configurations are often incomplete.
"""

from collections.abc import Mapping
from typing import Any

from tilegate.pytorch.quantization.schemes.awq import Awq
from tilegate.pytorch.quantization.schemes.compressed import CompressedTensors
from tilegate.pytorch.quantization.schemes.floats import Fp8, ModelOpt, Mxfp4
from tilegate.pytorch.quantization.schemes.gptq import Gptq
from tilegate.pytorch.quantization.schemes.scheme import Scheme, one_of

_SCHEMES: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
}


def scheme_of(settings: Mapping[str, Any]) -> Scheme:
    """From a `quantization_config`. It raises a ValueError that names any setting that we do not know."""
    implied = "modelopt" if "quant_algo" in settings else None
    return _SCHEMES[one_of(settings, "quant_method", _SCHEMES, implied)](settings)
