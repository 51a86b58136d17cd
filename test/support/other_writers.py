"""Has other libraries quantize a small model. Each writer returns what that library says the weights are."""

import importlib
import json

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from support.models import TOKENS, tiny


def source(family="llama", **overrides):
    return tiny(family, hidden_size=256, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1, **overrides)


def write_compressed_tensors(folder, scheme, weights=None):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = source(), ct.preset_name_to_scheme(scheme, ["Linear"])
    if weights:
        scheme.weights = ct.QuantizationArgs(**weights)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    expected = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        rows, cols = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks = layer.weight.data.unflatten(1, (cols, -1)).unflatten(0, (rows, -1))
        outer = None
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(100)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, outer)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.0625)
        expected[f"{name}.weight"] = ct.fake_quantize(
            layer.weight.data,
            layer.weight_scale.data,
            zero.reshape(layer.weight_scale.shape),
            scheme.weights,
            global_scale=outer,
        )
    with torch.no_grad():
        logits = model(TOKENS).logits
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected, logits


def write_fine_grained(folder, family="llama"):
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    source(family).save_pretrained(folder)
    config = transformers.FineGrainedFP8Config()
    quantizer, tensors, expected = SimpleNamespace(quantization_config=config), {}, {}
    for name, value in load_file(folder / "model.safetensors").items():
        if "layers" not in name or value.ndim != 2 or name.endswith("gate.weight"):
            tensors[name] = value.clone()
            continue
        tensors |= (parts := Fp8Quantize(quantizer).convert({name: [value]}))
        expected[name] = Fp8Dequantize(quantizer)._dequantize_one(
            parts[name], parts[f"{name}_scale_inv"], torch.float32
        )
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=config.to_dict())
    return expected, None


def write_torchao(folder, config):
    import torchao.quantization as ao
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    model = source()
    model.config.save_pretrained(folder)
    ao.quantize_(model.model.layers, getattr(ao, config)(set_inductor_config=False))
    state = {name: value for name, value in model.state_dict().items() if name != "lm_head.weight"}
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, folder / "model.safetensors", metadata)
    return {name: value.dequantize() for name, value in state.items() if hasattr(value, "qdata")}, None


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def edit_tensors(folder, changes):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()} | changes
    with safe_open(folder / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    kept = {name: value.clone() for name, value in tensors.items() if value is not None}
    save_file(kept, folder / "model.safetensors", metadata)


def write_layer_by_layer(folder, pack, scheme, family="llama", **overrides):
    """Writes a checkpoint with `pack(weight)`, which returns a layer's tensors by their last names, and its values."""
    source(family, **overrides).save_pretrained(folder)
    changes, expected = {}, {}
    for name, value in load_file(folder / "model.safetensors").items():
        if "layers" in name and value.ndim == 2 and not name.endswith("gate.weight"):
            parts, expected[name] = pack(value)
        elif ".h." in name and value.ndim == 2:  # GPT-2's Conv1D, which these writers treat as an nn.Linear
            parts, values = pack(value.T.contiguous())
            expected[name] = values.T
        if name in expected:
            module = name.removesuffix("weight")
            changes |= {name: None} | {module + part: tensor.contiguous() for part, tensor in parts.items()}
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config=scheme)
    return expected, None


def int4_problem(weight, group_size):
    """Returns a layer, and scales and zero points `[outputs, groups]`. Six-bit scales keep float16 decoders exact."""
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.data, groups = weight.clone(), weight.unflatten(1, (-1, group_size))
    mantissa, exponent = ((groups.amax(-1) - groups.amin(-1)) / 15).frexp()
    scales = ((mantissa * 64).round() / 64).ldexp(exponent)
    return layer, scales, (-groups.amin(-1) / scales).round().clamp(1, 15)


def int8_problem(weight, group_size):
    """The same for symmetric 8-bit codes, whose scales can have only three bits."""
    layer, _, zeros = int4_problem(weight, group_size)
    mantissa, exponent = (weight.unflatten(1, (-1, group_size)).abs().amax(-1) / 127).frexp()
    return layer, ((mantissa * 8).ceil() / 8).ldexp(exponent), torch.full_like(zeros, 128)


def write_gptq(folder, layout, group_size=64, desc_act=False, family="llama", bits=4):
    module = "qlinear_torch_zp" if layout == "gptq" else "qlinear_torch"
    packer = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear

    def pack(weight):
        (outputs, inputs), size = weight.shape, group_size if group_size > 0 else weight.shape[1]
        packed = packer(bits, group_size, inputs, outputs, bias=False, g_idx=outputs <= inputs)
        packed.device = "cpu"
        packed.pack(*(int4_problem if bits == 4 else int8_problem)(weight, size), device="cpu")
        if desc_act:
            packed.g_idx = packed.g_idx[torch.randperm(inputs)]
        bias = {} if family == "gpt2" else {"bias": torch.zeros(outputs).half()}
        return packed.state_dict() | bias, packed(torch.eye(inputs)).T

    scheme = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": bits == 8}
    # With g_idx, this decoder needs a layer to have no more outputs than inputs.
    return write_layer_by_layer(folder, pack, scheme | {"checkpoint_format": layout}, family, intermediate_size=256)


def write_awq(folder, family="llama"):
    awq = importlib.import_module("auto_round.export.export_to_awq.utils")

    def pack(weight):
        layer, scales, zeros = int4_problem(weight, 128)
        packed = awq.WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T, zeros=zeros.T, device="cpu")
        return packed.state_dict(), awq.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).T.float()

    scheme = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    return write_layer_by_layer(folder, pack, scheme, family)


def write_modelopt(folder, family="llama"):
    packer = importlib.import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor

    def pack(weight):
        packed, scale, factor = packer.quantize(weight, 16)
        values = packed.dequantize(torch.float32, scale=scale, double_scale=factor, block_sizes={-1: 16})
        parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": factor}
        return parts | {"input_scale": torch.tensor(0.01)}, values

    return write_layer_by_layer(folder, pack, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, family)


def write_gpt_oss(folder):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tiny("gpt_oss", intermediate_size=160).save_pretrained(folder)
    changes, expected = {}, {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if stack.ndim == 3:
            packed = MXTensor.to_mx(stack.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
            blocks = packed.qdata.view(torch.uint8).unflatten(-1, (-1, 16))
            scales = packed.scale.view(torch.uint8).view(blocks.shape[:-1])
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return expected, None


def torchao_int4(weight, kind):
    """Returns torchao's tensor and its values. Packing an Int4Tensor needs a GPU, so this follows its docstring."""
    import torchao.quantization as ao

    outputs, inputs = weight.shape
    if kind == "unpacked":
        tensor = ao.IntxUnpackedToInt8Tensor.from_hp(
            weight, (1, 32), torch.int4, mapping_type=ao.MappingType.ASYMMETRIC
        )
        return tensor, tensor.dequantize()
    codes = torch.randint(-8, 8, (outputs, inputs), dtype=torch.int8)
    scale, offset = torch.rand(2, inputs // 32, outputs).bfloat16().float() / 32
    tensor = ao.Int4Tensor(
        codes[:, ::2] & 15 | codes[:, 1::2] << 4, scale.clone(), offset.clone(), [1, 32], weight.shape
    )
    return tensor, codes * scale.T.repeat_interleave(32, 1) + offset.T.repeat_interleave(32, 1)


def write_torchao_int4(folder, kind):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    model, expected = source(), {}
    model.config.save_pretrained(folder)
    state = {name: value for name, value in model.state_dict().items() if name != "lm_head.weight"}
    for name in [name for name, value in state.items() if "layers" in name and value.ndim == 2]:
        state[name], expected[name] = torchao_int4(state[name], kind)
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, folder / "model.safetensors", metadata)
    return expected, None
