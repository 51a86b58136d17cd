"""What other libraries do to a parameter."""

import copy
import io
import os
import signal

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import torch.autograd.forward_ad as forward_ad
from support.helpers import MLP, assert_close, assert_equal, linear_layer, quantized, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from torch import nn

from tpquant import Float8Config, Int8Config, QuantizedTensor, full_state_dict, kernels, parallelize, quantize_
from tpquant.tensor.quantized import as_weight

ASKING_FOR_MEMORY = [
    lambda x: x.share_memory_(),
    lambda x: x.untyped_storage().share_memory_(),
    lambda x: x.untyped_storage().tolist(),
    lambda x: x.untyped_storage()[0],
    lambda x: x.untyped_storage().clone(),
    lambda x: x.untyped_storage().fill_(0),
    lambda x: torch.save(x.untyped_storage(), io.BytesIO()),
    lambda x: torch.empty(0).set_(x.untyped_storage()).sum(),
    lambda x: torch.from_dlpack(x).sum(),
    lambda x: torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(x)).sum(),
    lambda x: safetensors.torch.save({"x": x}),
    lambda x: torch.Tensor.share_memory_(x),
    lambda x: x.as_subclass(torch.Tensor).sum(),
    lambda x: x.numpy().sum(),
    lambda x: x.tolist(),
    lambda x: torch.ones(x.shape).set_(x).sum(),
]


def survives(action, tensor):
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        torch.set_num_threads(1)
        try:
            action(tensor)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def test_no_way_of_asking_for_memory_crashes():
    assert [index for index, ask in enumerate(ASKING_FOR_MEMORY) if not survives(ask, quantized(8, 8))] == []


@on_ranks(2)
def test_shared_memory(mesh):
    whole = quantize_(MLP(8, 40), "int8-exact")
    expected = whole(varied(3, 8))
    sharded = parallelize(copy.deepcopy(whole), mesh, {"up": "colwise", "down": "rowwise"})
    assert whole.share_memory().up.weight.is_shared() and whole.up.weight.scale.is_shared()
    assert sharded.share_memory().up.weight.to_local().qdata.is_shared()
    with torch.no_grad():
        assert_equal([whole(varied(3, 8)), sharded(varied(3, 8))], [expected, expected])


@torch.no_grad()
def test_new_codes_or_scales_count_at_once():
    layer, x = quantize_(linear_layer(16, 8, bias=False)), varied(2, 16)
    first = layer(x)
    layer.weight.scale = layer.weight.scale * 2
    assert_equal(layer(x), first * 2)
    layer.weight.qdata = (-layer.weight.qdata).t().contiguous().t()
    assert_close(layer(x), first * -2)
    layer.weight.qdata.data = (-layer.weight.qdata).contiguous()
    assert_equal(layer(x), first * 2)
    for bad in (layer.weight.scale.bfloat16(), layer.weight.scale[:4]):
        with pytest.raises(ValueError, match=r"\.scale must stay torch\.float32 of \[8, 1\]"):
            layer.weight.scale = bad
    layer.weight.scale.data = layer.weight.scale.bfloat16()
    with pytest.raises(RuntimeError, match="parts have been changed"):
        layer(x)


@torch.no_grad()
def test_accelerate_offloads_it(tmp_path):
    model, x = quantize_(MLP(8, 40), "fp8-block"), varied(3, 8)
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu"))
    assert_equal([offloaded(x), offloaded(x)], [model(x)] * 2)
    assert offloaded.up.weight.is_meta
    with pytest.raises(TypeError, match=r"\.dequantize\(\)"):
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("preset", ["int8", "int8-dynamic"])
def test_derivatives_of_every_kind(preset, bias):
    layer, x, tangent = quantize_(linear_layer(16, 8, bias), preset), varied(16), varied(16, seed=1)
    floats = layer.weight.dequantize()
    assert_close(torch.func.jvp(layer, (x,), (tangent,))[1].detach(), floats @ tangent)
    with forward_ad.dual_level(), torch.no_grad():
        assert_close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent, floats @ tangent)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(jacobian(layer)(x).detach(), floats)
    assert_equal(torch.func.vmap(layer)(varied(3, 16)), layer(varied(3, 16)))
    assert_close(torch.autograd.functional.hessian(lambda x: layer(x).square().sum(), x), 2 * floats.T @ floats)


@on_ranks(2)
def test_forward_mode_through_ranks_raises(mesh):
    model = parallelize(MLP(8, 40), mesh, {"up": "colwise", "down": "rowwise"})
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.func.jvp(model, (varied(8),), (varied(8),))


def test_export():
    model, x = quantize_(MLP(8, 40), "int8-exact"), varied(3, 8)
    for strict in (False, True):
        assert_equal(torch.export.export(model, (x,), strict=strict).module()(x), model(x))


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_attention(training):
    model = quantize_(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)).train(training)
    floats, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), varied(2, 5, 16)
    floats.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert_close(model(x), floats(x))
        assert_close(model.self_attn(x, x, x)[0], floats.self_attn(x, x, x)[0])


@on_ranks(2)
def test_every_split_weight_gets_a_gradient_if_asked(mesh):
    whole = quantize_(MLP(8, 40)).requires_grad_(True)
    sharded = parallelize(quantize_(MLP(8, 40)), mesh, {"up": "colwise", "down": "rowwise"}).requires_grad_(True)
    for model in (whole, sharded):
        model(varied(3, 8)).square().sum().backward()
    for name, expected in whole.named_parameters():
        assert_close(sharded.get_parameter(name).grad.full_tensor(), expected.grad)


@on_ranks(2)
@pytest.mark.parametrize("config", [Int8Config("tensor"), Float8Config((16, 8))], ids=str)
def test_rows_that_are_wiped_out_are_named(mesh, config):
    def fused():
        model = MLP(8, 12)
        model.up.weight.data[:6] *= 1e8
        return model

    plan = {"up": "packed_colwise"}
    for model in (fused(), parallelize(fused(), mesh, plan), parallelize(fused(), mesh, {"up": "rowwise"})):
        with pytest.raises(ValueError, match=r"up\.weight turns 6 of its 12 rows into zeros"):
            quantize_(model, config)
        assert not any(hasattr(value, "qdata") for value in full_state_dict(model).values())
    with pytest.raises(ValueError, match="6 of its 12 rows"):
        QuantizedTensor.from_float(fused().up.weight, config)
    assert QuantizedTensor.from_float(torch.eye(8) * torch.arange(8), config).dequantize()[1:].any(1).all()


@pytest.mark.parametrize("preset", ["int8-exact", "int8-dynamic", "int4-exact"])
def test_exact_outputs_overflow_only_where_the_result_does(preset):
    weight = QuantizedTensor.from_float(torch.full((2, 64), 1e-3), preset)
    x = torch.tensor([[1.0], [1e30], [3e38]]).expand(3, 64)
    out = nn.functional.linear(x, weight)
    assert_close(out, x.double() @ weight.dequantize().double().T, 1e-4)
    assert_equal(out, kernels.reference.linear(x, as_weight(weight), None))


def trained_and_reloaded(family, tmp_path, **options):
    """An adapter after one step on a quantized base, and the same step on that base's floats."""
    logits = []
    for is_quantized in (True, False):
        base = quantize_(tiny(family, num_hidden_layers=1, tie_word_embeddings=False))
        if not is_quantized:
            floats = tiny(family, num_hidden_layers=1, tie_word_embeddings=False)
            floats.load_state_dict(base.state_dict())
            base = floats
        fresh, untrained = copy.deepcopy(base), base(TOKENS).logits.detach()
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(**options))
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
        model.save_pretrained(tmp_path)
        with torch.no_grad():
            logits.append(model(TOKENS).logits)
            assert_equal(peft.PeftModel.from_pretrained(fresh, tmp_path)(TOKENS).logits, logits[-1])
            assert not torch.equal(logits[-1], untrained)
    return logits


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": ["lm_head"]}),
    ],
)
def test_peft_works_as_on_a_float_base(family, options, tmp_path):
    assert_close(*trained_and_reloaded(family, tmp_path, **options), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config", ["int8", "int4-exact", "fp8"])
def test_batched_gradients_pass_through_a_layer(config, dtype):
    layer = quantize_(linear_layer(32, 8).to(dtype), config)
    x, grads = varied(2, 32, dtype=dtype).requires_grad_(), varied(3, 2, 8, seed=1, dtype=dtype)
    x_grads, bias_grads = torch.autograd.grad(layer(x), (x, layer.bias), grads, is_grads_batched=True)
    assert_close(x_grads, grads.double() @ layer.weight.dequantize().double())
    assert_close(bias_grads, grads.double().sum(1))
