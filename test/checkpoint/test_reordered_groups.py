"""Weights with reordered groups (desc_act, actorder) stay in 4 bits, and act as their floats do."""

import copy
import io
import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from support import other_writers as other
from support.helpers import MLP, assert_close, assert_equal, assert_same_state, varied
from support.models import TOKENS
from support.ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard

import tpquant
from tpquant import full_state_dict
from tpquant.tensor.queries import stored_bytes

PLAN = {"up": "colwise", "down": "rowwise"}
SCHEME = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "checkpoint_format": "gptq_v2"}


def packed(outputs, inputs, seed=0):
    """A layer's tensors by the formula of GPTQ v2, and its values. The order depends on the seed and the inputs."""
    groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // 128
    count = int(groups.max()) + 1
    codes, zeros = torch.randint(16, (outputs, inputs)), torch.randint(16, (count, outputs))
    scales = (torch.rand(count, outputs) / 64 + 2**-10).half()

    def words(nibbles):
        return (nibbles.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()

    parts = {"qweight": words(codes).T.contiguous(), "qzeros": words(zeros), "scales": scales, "g_idx": groups.int()}
    return parts, (codes - zeros[groups].T) * scales[groups].T.float()


def loaded_mlp(folder, mesh=None, seed=0):
    """The checkpoint's model, and a float one with the same values. The hidden width ends within a group."""
    torch.manual_seed(0)
    reference, tensors = MLP(256, 1000), {}
    for name, layer in reference.named_children():
        parts, layer.weight.data = packed(*layer.weight.shape, seed)
        tensors |= {f"{name}.{part}": value for part, value in (parts | {"bias": layer.bias.data}).items()}
    folder = Path(tempfile.mkdtemp(dir=folder))  # each rank writes its own
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": SCHEME}))
    return tpquant.load(folder, mesh, model=MLP(256, 1000), plan=mesh and PLAN), reference


def bits_of(weight):
    return 8 * stored_bytes(weight) / getattr(weight, "_local_tensor", weight).numel()


def assert_same_function(model, reference):
    x, expected_x = (varied(2, 3, 256).requires_grad_() for _ in range(2))
    out, expected = model(x), reference(expected_x)
    assert_close(out, expected, 1e-4)
    out.square().sum().backward()
    expected.square().sum().backward()
    assert_close(x.grad, expected_x.grad, 1e-4)
    with torch.inference_mode():
        assert_close(model(x), expected, 1e-4)


@on_ranks(3)
def test_whole_and_on_ranks(mesh, tmp_path):
    (whole, reference), (sharded, _) = loaded_mlp(tmp_path), loaded_mlp(tmp_path, mesh)
    assert_equal(whole.down.weight.dequantize(), reference.down.weight.data)
    assert max(bits_of(whole.up.weight), bits_of(whole.down.weight)) < 4.5
    for model in (whole, sharded, tpquant.parallelize(copy.deepcopy(whole), mesh, PLAN)):
        assert bits_of(model.up.weight) < 4.5 and bits_of(model.down.weight) < 6.6
        assert_same_function(model, reference)
        assert_same_state(full_state_dict(model), whole.state_dict())
        model.load_state_dict(whole.state_dict())
    tpquant.save(sharded, tmp_path / "saved")
    assert (tmp_path / "saved/model.safetensors").stat().st_size < 2 * 256_000 * 5 / 8
    assert_same_state(tpquant.load(tmp_path / "saved", model=MLP(256, 1000)).state_dict(), whole.state_dict())


@pytest.mark.slow
@on_ranks(3)
def test_compiled_on_ranks(mesh, tmp_path):
    sharded, reference = loaded_mlp(tmp_path, mesh)
    assert_same_function(torch.compile(sharded, fullgraph=True, backend="aot_eager"), reference)


def test_compiled(tmp_path):
    (model, reference), x = loaded_mlp(tmp_path), varied(3, 256)
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), reference(x), 1e-4)


def test_ops_commute_with_dequantizing(tmp_path):
    model, reference = loaded_mlp(tmp_path)
    weight, values = model.down.weight.detach(), reference.down.weight.data
    ops = [
        lambda w: w[3:77, 100:901:3],
        lambda w: w[:, 5:400].clone(),
        lambda w: w[:, :0],
        lambda w: w[:0],
        lambda w: w.t()[7:].contiguous(),
        lambda w: w[5],
        lambda w: w[:, -5],
        lambda w: w.view(2, 128, 1000)[1],
        lambda w: w.unsqueeze(0).expand(2, -1, -1),
        lambda w: torch.cat([w[None], w[None]]).mT[1],
        lambda w: torch.cat(w.chunk(3, 1)[::-1], 1),
        lambda w: w[torch.tensor([4, 1])],
        lambda w: F.pad(w, (0, 3, 0, 2)),
        lambda w: w.clone().mul_(4).double(),
    ]
    for index, op in enumerate(ops):
        assert torch.equal(op(weight).dequantize(), op(values)), index
    assert_equal(F.embedding(TOKENS, weight), F.embedding(TOKENS, values))
    assert_close(varied(3, 256) @ weight, varied(3, 256) @ values, 1e-4)
    assert_close(F.linear(varied(3, 500), weight[:, 500:]), F.linear(varied(3, 500), values[:, 500:]), 1e-4)
    torch.save(weight, file := io.BytesIO())
    assert_same_state({"w": torch.load(io.BytesIO(file.getvalue()))}, {"w": weight})


def test_only_values_with_the_same_groups_can_be_written(tmp_path):
    (model, reference), (another, _) = loaded_mlp(tmp_path), loaded_mlp(tmp_path, seed=1)
    weight = model.down.weight.detach()
    with pytest.raises(ValueError, match="their groups differ"):
        weight.copy_(another.down.weight)
    with pytest.raises(ValueError, match="cannot write floats"):
        weight.copy_(reference.down.weight.data)
    weight[:8].copy_(weight[8:16].clone())
    reference.down.weight.data[:8] = reference.down.weight.data[8:16]
    assert_same_function(model, reference)


def test_beside_a_nested_weight(tmp_path):
    model, reference = loaded_mlp(tmp_path)
    model.up = tpquant.quantize_(reference.up, "int4-exact")
    tpquant.save(model, tmp_path / "both")
    with safe_open(tmp_path / "both/model.safetensors", "pt") as file:
        assert file.metadata()["tpquant_version"] == "4" and json.loads(file.metadata()["tpquant:up.weight"])["nested"]
    assert_same_state(tpquant.load(tmp_path / "both", model=MLP(256, 1000)).state_dict(), model.state_dict())


def test_a_checkpoint_with_a_scale_for_each_weight_gets_small_again(tmp_path):
    """That is how version 2 stored reordered groups."""
    model, _ = loaded_mlp(tmp_path)
    expected = copy.deepcopy(model.state_dict())
    for layer in model.children():
        layer.weight = nn.Parameter(layer.weight.in_order(), requires_grad=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tpquant.checkpoint.writers.native, "_version_for", lambda weight: "2")
        patch.setattr(tpquant.tensor.reordering, "sorted_by_group", lambda weight: weight)
        tpquant.save(model, tmp_path / "old")
    assert (tmp_path / "old/model.safetensors").stat().st_size > 2 * 256_000 * 2
    assert_same_state(tpquant.load(tmp_path / "old", model=MLP(256, 1000)).state_dict(), expected)


@pytest.mark.slow
@on_ranks(2)
def test_with_torchs_distributed_tools(mesh, tmp_path):
    (whole, reference), (sharded, _) = loaded_mlp(tmp_path), loaded_mlp(tmp_path, mesh)
    dcp.save(sharded.state_dict(), checkpoint_id=tmp_path / "dcp", process_group=mesh.get_group())
    whole.down.weight.detach().mul_(2)
    dcp.load(whole.state_dict(), checkpoint_id=tmp_path / "dcp", process_group=mesh.get_group())
    assert_same_function(whole, reference)
    with pytest.warns(UserWarning, match="more memory than bfloat16"):
        fully_shard(whole, mesh=mesh)
    assert_close(whole(varied(3, 256)), reference(varied(3, 256)), 1e-4)
    sharded.down.weight.requires_grad_()
    reference.zero_grad()
    for model in (sharded, reference):
        model(varied(3, 256)).square().sum().backward()
    assert_close(sharded.down.weight.grad.full_tensor(), reference.down.weight.grad, 1e-4)


@pytest.fixture(params=["mixtral", "gpt2"])
def family(request, tmp_path):
    def pack(weight):
        return packed(*weight.shape, seed=weight.shape[1] if weight.shape[1] == 256 else int(torch.randint(99, ())))

    expected, _ = other.write_layer_by_layer(tmp_path / "gptq", pack, SCHEME, request.param)
    other.source(request.param).save_pretrained(tmp_path / "floats")
    other.edit_tensors(tmp_path / "floats", {name: values.contiguous() for name, values in expected.items()})
    return tmp_path


@pytest.mark.slow
@on_ranks(2)
def test_experts_and_conv1d(mesh, family):
    with torch.no_grad():
        expected = tpquant.load(family / "floats")(TOKENS).logits
        tpquant.save(sharded := tpquant.load(family / "gptq", mesh), family / "saved")
        for model in (sharded, tpquant.load(family / "gptq"), whole := tpquant.load(family / "saved")):
            assert_close(model(TOKENS).logits, expected, 1e-3)
        assert_close(torch.compile(whole, backend="aot_eager")(TOKENS).logits, expected, 1e-3)
    assert max(bits_of(weight) for weight in whole.parameters() if hasattr(weight, "qdata")) < 4.7
    prompt = [TOKENS[0].tolist()]
    ours, floats = (tpquant.Generator(model) for model in (sharded, tpquant.load(family / "floats")))
    assert (
        ours.generate(prompt, max_new_tokens=8)[0].token_ids == floats.generate(prompt, max_new_tokens=8)[0].token_ids
    )
