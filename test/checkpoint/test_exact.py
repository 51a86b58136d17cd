"""`load(exact=True)` keeps other libraries' integer codes, and gives the same bits at any world size."""

import copy
import functools
import io
import json
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import other_writers as other
from support.helpers import MLP, assert_close, assert_equal, assert_same_state, varied
from support.models import TOKENS, real_tokenizer, tiny
from support.ranks import on_ranks, run_command
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant import Int4Config, Int8Config, QuantizedTensor, full_state_dict
from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.cli.convert import convert
from tpquant.tensor.queries import is_exact, stored_bytes

PLAN = {"up": "colwise", "down": "rowwise"}
UP = "model.layers.0.mlp.up_proj"
WIDTH, HIDDEN, GROUP = 64, 160, 32  # three ranks cut through groups
HALF_A_UNIT = {4: 2.0**-25, 8: 2.0**-29}
MOST_STEPS = {4: 15, 8: 128}


def write_static_w8a8(folder):
    """With zero points for its activations, which only an exact load can do without."""
    written = other.write_compressed_tensors(folder, "W8A8")
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme["config_groups"]["group_0"]["input_activations"] |= {"dynamic": False, "symmetric": False}
    other.edit_config(folder, quantization_config=scheme)
    parts = {"input_scale": torch.tensor([0.001]), "input_zero_point": torch.tensor([7], dtype=torch.int8)}
    other.edit_tensors(folder, {name[:-6] + part: value for name in written[0] for part, value in parts.items()})
    return written


def write_ours(folder, config):
    tpquant.save(model := tpquant.quantize_(other.source(), config), folder)
    return {name: value.dequantize() for name, value in model.state_dict().items() if hasattr(value, "qdata")}, None


WRITERS = {
    **{name: (other.write_compressed_tensors, name) for name in ("W8A8", "W8A16", "W4A16", "W4A16_ASYM")},
    "static W8A8": (write_static_w8a8,),
    "gptq": (other.write_gptq, "gptq"),
    "gptq, one group": (other.write_gptq, "gptq_v2", -1),
    "gptq, desc_act": (other.write_gptq, "gptq_v2", 64, True),
    "gptq, 8 bits": (other.write_gptq, "gptq", 64, False, "llama", 8),
    "gptq, Conv1D": (other.write_gptq, "gptq", 64, False, "gpt2"),
    "awq": (other.write_awq,),
    "torchao int8": (other.write_torchao, "Int8DynamicActivationInt8WeightConfig"),
    "torchao int4": (other.write_torchao_int4, "unpacked"),
    "our int4": (write_ours, "int4"),
    "our nested int4": (write_ours, Int4Config(nested=True)),
    "our grouped int8": (write_ours, Int8Config(32, torch.int8)),
}
# These have groups with float32 scales, which are no whole units.
ROUNDED = {"W8A16": 8, "W4A16": 4, "W4A16_ASYM": 4, "torchao int4": 4, "our grouped int8": 8}


def written(kind, folder):
    write, *arguments = WRITERS[kind]
    return write(folder, *arguments)[0]


def assert_is_the_product(out, x, values):
    """The only error left is that of 16-bit activations."""
    x, values = x.double(), values.double()
    bound = x.abs().amax(-1, keepdim=True) / 65534 * values.abs().sum(-1) + 1e-6 * (x.abs() @ values.abs().T)
    assert ((out - x @ values.T).abs() <= bound).all()


@pytest.mark.parametrize("kind", quick_and_slow(["static W8A8", "W4A16_ASYM", "gptq, desc_act"], WRITERS))
@torch.no_grad()
def test_the_codes_stay_and_the_sums_are_exact(kind, tmp_path):
    expected = written(kind, tmp_path)
    state = (model := tpquant.load(tmp_path, exact=True)).state_dict()
    assert expected and {name for name, value in state.items() if isinstance(value, QuantizedTensor)} == expected.keys()
    for name, values in expected.items():
        assert is_exact(state[name]) and state[name].format.activations == torch.int16
        assert 8 * stored_bytes(state[name]) < 9.1 * values.numel()
        bits = ROUNDED.get(kind)
        moved = MOST_STEPS[bits] * HALF_A_UNIT[bits] if bits else 0
        torch.testing.assert_close(state[name].dequantize(), values, atol=moved, rtol=2**-22 if bits else 0)
        weight = state[name].T if "Conv1D" in kind else state[name]
        for tokens in (1, 9):
            x = varied(tokens, weight.shape[1])
            assert_is_the_product(F.linear(x, weight), x, weight.dequantize())
    tpquant.save(model, tmp_path / "again")
    assert_same_state(tpquant.load(tmp_path / "again").state_dict(), state)
    assert_equal(tpquant.load(tmp_path / "again", exact=True)(TOKENS).logits, model(TOKENS).logits)


@pytest.fixture(params=quick_and_slow(["gptq, desc_act"], WRITERS))
def published(request, tmp_path):
    written(request.param, tmp_path)
    return tmp_path


@on_ranks(3, slow=[2])
@torch.no_grad()
def test_logits_do_not_depend_on_the_ranks_or_the_batch(mesh, published):
    whole, sharded = tpquant.load(published, exact=True), tpquant.load(published, mesh, exact=True)
    assert_same_state(full_state_dict(sharded), whole.state_dict())
    expected = whole(TOKENS).logits
    assert_equal(sharded(TOKENS).logits, expected)
    assert_equal(sharded(TOKENS[1:, :3]).logits, expected[1:, :3])
    first, _ = tpquant.Generator(sharded).generate(TOKENS.tolist(), max_new_tokens=4)
    tokens = torch.tensor([TOKENS[0].tolist() + first.token_ids])
    assert_equal(first.logprobs, tpquant.logprobs(whole(tokens).logits[0, -5:-1], tokens[0, -4:]))


@pytest.fixture(params=[False, True], ids=["in order", "desc_act"])
def mixtral(request, tmp_path):
    """Under desc_act, each expert's gate and up have orders of their own."""
    torch.save(other.write_gptq(tmp_path, "gptq", 64, request.param, "mixtral")[0], tmp_path / "oracle.pt")
    return tmp_path


@pytest.mark.slow
@on_ranks(3)
@torch.no_grad()
def test_experts(mesh, mixtral):
    whole, expected = tpquant.load(mixtral, exact=True, dtype=torch.bfloat16), torch.load(mixtral / "oracle.pt")
    values = [expected[f"model.layers.0.block_sparse_moe.experts.{e}.w2.weight"] for e in range(4)]
    assert_equal(whole.model.layers[0].mlp.experts.down_proj.float().dequantize(), torch.stack(values))
    for expert_parallel in (False, True):
        sharded = tpquant.load(mixtral, mesh, exact=True, dtype=torch.bfloat16, expert_parallel=expert_parallel)
        assert_equal(sharded(TOKENS).logits, whole(TOKENS).logits)


def written_mlp(folder, bits, scales_for):
    """Writes a compressed-tensors MLP by that format's formulas, and returns its values in float64."""
    torch.manual_seed(0)
    tensors, values = {}, {}
    for name, (outputs, inputs) in {"up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}.items():
        codes, scales = torch.randint(2**bits, (outputs, inputs)), scales_for(outputs, inputs // GROUP)
        words = (codes.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()
        parts = {"packed": words, "scale": scales, "shape": torch.tensor(codes.shape)}
        tensors |= {f"{name}.weight_{part}": value for part, value in parts.items()}
        values[name] = (codes - 2 ** (bits - 1)) * scales.double().repeat_interleave(GROUP, 1)
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": "int", "group_size": GROUP}}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"config_groups": {"group_0": group}}}))
    return values


def load_mlp(folder, mesh=None, **options):
    return tpquant.load(folder, mesh, model=MLP(WIDTH, HIDDEN, False), plan=mesh and PLAN, exact=True, **options)


def awkward_scales(dtype):
    """Negative ones, zeros, and a half of the weight so tiny that the rank that holds it sees nothing else."""

    def scales_for(rows, cols):
        scales = torch.randn(rows, cols) / 64
        scales[::5, 0] = 0
        scales[HIDDEN // 2 :] *= 1e-6
        scales[:, 3:] *= 1e-6
        return scales.to(dtype)

    return scales_for


@on_ranks(3, slow=[2])
@torch.no_grad()
def test_scales_of_any_dtype_and_sign(mesh, tmp_path):
    folder, x = tmp_path / str(mesh.get_local_rank()), varied(9, WIDTH)
    for bits in (4, 8):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            values = written_mlp(folder, bits, awkward_scales(dtype))
            whole, sharded = load_mlp(folder), load_mlp(folder, mesh)
            for name, layer in whole.named_children():
                moved = (layer.weight.dequantize() - values[name]).abs()
                if dtype == torch.float16:
                    assert not moved.any()
                if dtype == torch.bfloat16:  # only the tiny ones have bits below the unit
                    assert moved.any() and not moved[: HIDDEN // 2, : 3 * GROUP][values[name][:80, :96] > 1e-3].any()
                assert (moved <= MOST_STEPS[bits] * HALF_A_UNIT[bits] + values[name].abs() * 2**-23).all()
            for tokens in (x[:1], x):
                assert_is_the_product(whole.up(tokens), tokens, whole.up.weight.dequantize())
                assert_equal(sharded(tokens), whole(x)[: len(tokens)])
            assert_same_state(full_state_dict(sharded), whole.state_dict())


@on_ranks(2)
def test_scales_that_exact_sums_cannot_hold_are_refused_on_every_rank(mesh, tmp_path):
    def one_huge(rows, cols):
        return torch.full((rows, cols), 0.01).index_fill(0, torch.tensor([0]), 20.0)

    def tiny_ones(rows, cols):
        return torch.rand(rows, cols) * 1e-7

    folder = tmp_path / str(mesh.get_local_rank())
    for bits in (4, 8):
        for scales_for, message in [(one_huge, "its scales allow weights of"), (tiny_ones, "too fine")]:
            written_mlp(folder, bits, scales_for)
            with pytest.raises(ValueError, match=f"up.weight cannot be exact: .*{message}"):
                load_mlp(folder, mesh)


@on_ranks(2)
def test_a_plan_that_adds_floats_is_refused(mesh, tmp_path):
    written_mlp(folder := tmp_path / str(mesh.get_local_rank()), 4, awkward_scales(torch.float16))
    model, plan = MLP(WIDTH, HIDDEN, False), {"up": "local_colwise", "down": "local_rowwise", "": "gather"}
    with pytest.raises(ValueError, match="adds floats across the ranks"):
        tpquant.load(folder, mesh, model=model, plan=plan, exact=True)
    assert type(model.up.weight) is nn.Parameter and not model.up.weight.is_meta


INEXACT = {
    "FP8": (write_ours, "fp8"),
    "MXFP8": (write_ours, "mxfp8"),
    "MXFP4": (other.write_gpt_oss,),
    "NVFP4": (other.write_compressed_tensors, "NVFP4"),
    "int4 with float offsets": (other.write_torchao_int4, "packed"),
}


@pytest.fixture(params=quick_and_slow(["FP8", "int4 with float offsets"], INEXACT))
def inexact(request, tmp_path):
    write, *arguments = INEXACT[request.param]
    write(tmp_path, *arguments)
    return tmp_path, request.param


@on_ranks(2)
def test_other_formats_are_refused_by_name_before_a_weight_is_read(mesh, inexact):
    (folder, name), read, sizes = inexact, Entry.read, [0]

    def counted(entry, ranges=None):
        sizes.append((values := read(entry, ranges)).numel())
        return values

    refusal = pytest.raises(ValueError, match=f"is {name}, which cannot be exact.* int8-exact")
    with mock.patch.object(Entry, "read", counted), refusal:
        tpquant.load(folder, mesh, exact=True)
    assert max(sizes) <= 2  # a weight's shape


@torch.no_grad()
def test_floats_need_an_exact_config(tmp_path):
    tpquant.save(floats := tiny("llama", num_hidden_layers=1), tmp_path)
    with pytest.raises(ValueError, match="holds floats"):
        tpquant.load(tmp_path, exact=True)
    with pytest.raises(ValueError, match=r"'int8' sums in floats.* int8-exact"):
        tpquant.load(tmp_path / "not even looked for", config="int8", exact=True)
    model = tpquant.load(tmp_path, config="int8-dynamic", exact=True)
    expected = tpquant.invariant_(tpquant.quantize_(floats, "int8-dynamic"))(TOKENS).logits
    assert_equal(model(TOKENS).logits, expected)
    tpquant.save(model, tmp_path / "saved")  # which is exact already, so its int8 activations stay
    assert_equal(tpquant.load(tmp_path / "saved", exact=True)(TOKENS).logits, expected)


def test_a_layer_that_falls_back_to_float_sums_is_refused(tmp_path):
    huge, model = MLP(WIDTH, HIDDEN), MLP(WIDTH, HIDDEN)
    huge.down.weight.data[0, 0] = 1000
    tpquant.save(huge, tmp_path)
    with pytest.warns(UserWarning, match="last bits"), pytest.raises(ValueError, match=r"down\.weight cannot be exact"):
        tpquant.load(tmp_path, model=model, config=Int8Config(32, torch.int16), exact=True)
    assert type(model.up.weight) is nn.Parameter


@pytest.mark.parametrize("kind", quick_and_slow(["gptq"], ["gptq", "W8A16", "W4A16", "static W8A8"]))
@torch.no_grad()
def test_it_pickles_converts_and_takes_updates_and_adapters(kind, tmp_path):
    written(kind, source := tmp_path / "source")
    expected = (model := tpquant.load(source, exact=True))(TOKENS).logits
    torch.save(model, file := io.BytesIO())
    assert_equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(TOKENS).logits, expected)
    convert(str(source), tmp_path / "converted", exact=True)
    assert_same_state(tpquant.load(tmp_path / "converted").state_dict(), model.state_dict())

    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(source, save_embedding_layers=False)
    assert not torch.equal(adapted(TOKENS).logits, expected)
    assert_equal(tpquant.load(source, exact=True)(TOKENS).logits, adapted(TOKENS).logits)

    weight = model.get_submodule(UP).weight
    tpquant.update_weights_(model, {f"{UP}.weight": (new := torch.randn(weight.shape))})
    assert is_exact(weight)
    assert_close(weight.dequantize(), new, 0.25)
    assert_is_the_product(F.linear(x := varied(3, weight.shape[1]), weight), x, weight.dequantize())


@pytest.fixture(params=quick_and_slow(["down_proj"], ["down_proj", "experts", "adapter"]))
def partly_float(request, tmp_path):
    """GPTQ with a float head, as published, and with more floats that the ranks would have to add."""
    expected, _ = other.write_gptq(tmp_path, "gptq", family="mixtral" if request.param == "experts" else "llama")
    floats = {name: values.contiguous() for name, values in expected.items() if request.param in name}
    stored = load_file(tmp_path / "model.safetensors")
    other.edit_tensors(tmp_path, {name: None for name in stored if request.param in name} | floats)
    if request.param == "adapter":
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(tpquant.load(tmp_path), config).save_pretrained(tmp_path, save_embedding_layers=False)
    return tmp_path


@on_ranks(3, slow=[2])
@torch.no_grad()
def test_layers_left_in_float_are_invariant_too(mesh, partly_float):
    test_logits_do_not_depend_on_the_ranks_or_the_batch.__wrapped__(mesh, partly_float)


def report(*arguments):
    result = run_command(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def in_a_subfolder(tmp_path):
    """A GPTQ model with a tokenizer, as the arguments that name it."""
    small = functools.partial(other.source, vocab_size=49152, max_position_embeddings=128)
    with mock.patch.object(other, "source", small):
        other.write_gptq(tmp_path / "gptq", "gptq")
    real_tokenizer().save_pretrained(tmp_path / "gptq")
    return tmp_path, "--subfolder", "gptq"


@pytest.mark.slow
def test_the_commands(in_a_subfolder, tmp_path):
    options = "--exact", "--max-new-tokens", 4, "--temperature", 1
    alone, split = (report("generate", *in_a_subfolder, *options, "--tp", ranks) for ranks in (1, 3))
    assert (alone["token_ids"], alone["logprobs"]) == (split["token_ids"], split["logprobs"])
    assert report("plan", *in_a_subfolder, "--exact", "--tp", 3)["bytes_per_rank"] == split["bytes_per_rank"]
    (run,) = report("verify", *in_a_subfolder, "--exact", "--tp", 2)["runs"]
    assert all(run[against]["equal_bits"] for against in ("unsharded", "batch", "phase"))
    assert 0 < run["float"]["largest_error"] < 0.01
    assert run_command("convert", *in_a_subfolder, tmp_path / "out", "--exact").returncode == 0
    assert report("generate", tmp_path / "out", *options)["logprobs"] == alone["logprobs"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "verify", "plan", "convert"])
def test_the_commands_refuse_what_is_not_exact(command, tmp_path):
    write_ours(tmp_path / "fp8", "fp8")
    tpquant.save(other.source(), tmp_path / "floats")
    for folder, options, message in [
        ("fp8", [], "is FP8, which cannot be exact"),
        ("floats", ["--quant", "none"], "holds floats"),
        ("floats", ["--quant", "int8"], "sums in floats"),
    ]:
        real_tokenizer().save_pretrained(tmp_path / folder)
        destination = [tmp_path / "out"] if command == "convert" else []
        result = run_command(command, tmp_path / folder, *destination, "--exact", *options)
        assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
