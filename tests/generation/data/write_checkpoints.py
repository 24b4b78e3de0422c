"""Has each maker's library write a tiny checkpoint, and records the logits of the weights as it reads them.

Run it in an environment of its own, which has compressed-tensors 0.21, nvidia-modelopt 0.49, auto-gptq 0.7.1,
gptqmodel 7.7 and autoawq 0.2.9. Arguments choose among the checkpoints.
"""

import importlib.util
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

PROMPT = [3, 14, 15, 9, 2, 6, 5, 8]
GROUP = 16
CONFIG = {
    "vocab_size": 16,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "initializer_range": 0.2,
}


def original():
    """Its configuration, and its tensors, with each expert's under their own keys."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", **CONFIG)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tensors = {key: own.clone() for key, own in load_file(f"{folder}/model.safetensors").items()}
    tensors["model.layers.0.mlp.experts.0.up_proj.weight"][1].abs_()  # its zero point is 0
    return config, tensors


def layers_of(tensors, dtype=torch.float32):
    """A tree of modules that holds the projections under their keys."""
    root = nn.Module()
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        parent, (*path, name, _) = root, key.split(".")
        for part in path:
            parent = parent._modules.setdefault(part, nn.Module())
        parent.add_module(name, layer := nn.Linear(*tensors[key].shape[::-1], bias=False))
        layer.weight = nn.Parameter(tensors[key].to(dtype), requires_grad=False)
    return root


def linears(root):
    return {path: layer for path, layer in root.named_modules() if isinstance(layer, nn.Linear)}


def copied(root):
    return {key: tensor.clone().contiguous() for key, tensor in root.state_dict().items()}


def compressed(tensors, **weights):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    root, scheme = layers_of(tensors), weights.pop("preset", None)
    scheme = (
        q.preset_name_to_scheme(scheme, ["Linear"])
        if scheme
        else q.QuantizationScheme(targets=["Linear"], weights=weights)
    )
    q.apply_quantization_config(root, q.QuantizationConfig(config_groups={"group_0": scheme}))
    own = scheme.weights
    for layer in linears(root).values():
        rows, depth = layer.weight.shape
        height, width = own.block_structure or (
            rows if own.strategy == "tensor" else 1,
            own.group_size or depth,
        )
        blocks = layer.weight.view(rows // height, height, depth // width, width)
        whole = None
        if own.strategy == "tensor_group":
            whole = layer.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own, whole)
        layer.weight_scale.data = scale.view_as(layer.weight_scale).float()
        layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    stored = copied(root)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        settings = json.loads(path.read_text())["quantization_config"]
    compressor.decompress_model(root)
    read = {path: layer.weight for path, layer in root.named_modules() if path.endswith("_proj")}
    for path in read if own.strategy == "tensor_group" else ():  # NVFP4 has been rounded to bf16
        values, scale, whole = (
            stored[f"{path}.weight_{part}"] for part in ("packed", "scale", "global_scale")
        )
        numbers = unpack_fp4_from_uint8(values, 32, 32, torch.float32)
        read[path] = dequantize(numbers, scale.float(), args=own, global_scale=whole, dtype=torch.float32)
    return settings, stored, read


def modelopt(tensors, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import quant_utils, unified_export_hf
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization import qtensor

    root = layers_of(tensors)
    mtq.quantize(root, getattr(mtq, preset))
    settings, read = convert_hf_quant_config_format(quant_utils.get_quant_config(root)), {}
    for path, layer in linears(root).items():
        unified_export_hf._export_quantized_weight(layer, torch.float32)
        scales = layer.weight_scale, getattr(layer, "weight_scale_2", None)
        if layer.weight.dtype == torch.uint8:
            stored = qtensor.NVFP4QTensor(torch.Size([32, 32]), torch.float32, layer.weight.data)
            read[path] = stored.dequantize(scale=scales[0], double_scale=scales[1], block_sizes={-1: 16})
        else:
            read[path] = qtensor.FP8QTensor(layer.weight.shape, torch.float32, layer.weight.data).dequantize(
                scale=scales[0]
            )
    return settings, {key: own for key, own in copied(root).items() if "quantizer" not in key}, read


def imported(name):
    """Without its package's `__init__`, which needs an older Transformers."""
    package, *parts = name.split(".")
    folder = (
        Path(importlib.util.find_spec(package).origin).parent
        if package not in sys.modules
        else Path(sys.modules[package].__path__[0])
    )
    for depth in range(len(parts)):
        parent = sys.modules.setdefault(".".join([package, *parts[:depth]]), ModuleType(package))
        parent.__path__ = [str(folder.joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def rounded(layer, bits, groups, is_symmetric, least_zero=1):
    """Rounds a weight with AutoGPTQ's quantiser, and returns its scales and zero points [rows, groups]."""
    quantizer, found = imported("auto_gptq.quantization.quantizer").Quantizer(), []
    quantizer.configure(bits, perchannel=True, sym=is_symmetric)
    for group in groups.unique():
        quantizer.find_params(layer.weight[:, groups == group], weight=True)
        quantizer.scale, quantizer.zero = quantizer.scale.half().float(), quantizer.zero.clamp(min=least_zero)
        layer.weight[:, groups == group] = quantizer.quantize(layer.weight[:, groups == group])
        found.append((quantizer.scale, quantizer.zero))
    return [torch.cat(parts, 1) for parts in zip(*found, strict=True)]


def gptq(tensors, bits, sym, desc_act, maker="auto_gptq", checkpoint_format="gptq"):
    stored, read = {}, {}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": sym, "desc_act": desc_act}
    for path, layer in linears(layers_of(tensors)).items():
        groups = torch.arange(32, dtype=torch.int32) // GROUP
        if desc_act:  # layers with the same input have the same order
            seed = sum(path.replace("up_", "gate_").encode())
            groups = groups[torch.randperm(32, generator=torch.Generator().manual_seed(seed))]
        scales, zeros = rounded(layer, bits, groups, sym, least_zero=maker == "auto_gptq")
        if maker == "auto_gptq":
            ours = imported("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
                bits, GROUP, 32, 32, True
            )
            ours.pack(layer, scales, zeros, groups)
            own = copied(ours)
            read[path] = ours.float()(torch.eye(32)).T
        else:
            from gptqmodel.nn_modules.qlinear.torch import TorchLinear
            from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

            ours = TorchLinear(bits, GROUP, sym, desc_act, 32, 32, register_buffers=True)
            ours.pack_original(layer, scales, zeros, groups)
            own = copied(ours)
            ours.post_init()
            ours.scales = ours.scales.float()
            read[path] = ours.dequantize_weight().T.clone()
            if checkpoint_format == "gptq":
                convert_gptq_v2_to_v1_format_module(ours, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
                own["qzeros"] = ours.qzeros.clone()
            settings |= {"checkpoint_format": checkpoint_format, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
        stored |= {f"{path}.{name}": tensor for name, tensor in own.items()}
    return settings, stored, read


def awq(tensors):
    gemm, stored, read = imported("awq.modules.linear.gemm"), {}, {}
    for path, layer in linears(layers_of(tensors)).items():
        scales, zeros = rounded(layer, 4, torch.arange(32) // GROUP, False, least_zero=0)
        ours = gemm.WQLinear_GEMM.from_linear(
            layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        stored |= {f"{path}.{name}": tensor for name, tensor in copied(ours).items()}
        read[path] = gemm.dequantize_gemm(ours.qweight, ours.qzeros, ours.scales.float(), 4, GROUP).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return settings, stored, read


WRITERS = {
    "compressed-fp8-tensor": partial(compressed, preset="FP8"),
    "compressed-fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "compressed-fp8-block": partial(compressed, type="float", strategy="block", block_structure=[16, 16]),
    "compressed-nvfp4": partial(compressed, preset="NVFP4A16"),
    "compressed-mxfp4": partial(compressed, preset="MXFP4A16"),
    "compressed-mxfp8": partial(compressed, preset="MXFP8"),
    "compressed-int4": partial(compressed, num_bits=4, group_size=GROUP),
    "compressed-int4-zero-points": partial(compressed, num_bits=4, group_size=GROUP, symmetric=False),
    "compressed-int8-zero-points": partial(compressed, num_bits=8, strategy="channel", symmetric=False),
    "compressed-w8a8": partial(compressed, preset="W8A8"),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "autogptq-int4-ordered": partial(gptq, bits=4, sym=False, desc_act=True),
    "autogptq-int8": partial(gptq, bits=8, sym=True, desc_act=False),
    "gptqmodel-v1": partial(gptq, bits=4, sym=False, desc_act=False, maker="gptqmodel"),
    "gptqmodel-v2": partial(
        gptq, bits=4, sym=False, desc_act=False, maker="gptqmodel", checkpoint_format="gptq_v2"
    ),
    "autoawq": awq,
}


@torch.no_grad()
def write(name):
    config, tensors = original()
    settings, stored, read = WRITERS[name]({key: tensor.clone() for key, tensor in tensors.items()})
    decoded = {f"{path}.weight": weight.float().contiguous() for path, weight in read.items()}
    assert all((own - tensors[key]).norm() < 0.2 * own.norm() for key, own in decoded.items())
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors | decoded
    )
    logits = model(torch.tensor([PROMPT])).logits[0].numpy().astype(np.float64).round(6)
    about = {
        "config": config.to_diff_dict() | {"quantization_config": settings},
        "prompt": PROMPT,
        "logits": logits.tolist(),
    }
    rest = {key: tensor for key, tensor in tensors.items() if key not in decoded}
    save_file(rest | stored, Path(__file__).with_name(f"{name}.safetensors"), {"about": json.dumps(about)})


if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        write(name)
