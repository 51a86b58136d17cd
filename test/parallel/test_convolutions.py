"""Blocks with a depthwise convolution, split by heads: the gated delta rule, Mamba-2 and short convolutions."""

import copy
import io
import sys
import warnings

import peft
import pytest
import torch
from support.architectures import CAUSAL, tiny_model
from support.helpers import assert_close, assert_equal, assert_same_state, varied
from support.models import TOKENS, prefill_and_decode, tiny
from support.pickles import STABLE_NAMES, names_in, pickled
from support.plans import described, plan_of
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant.nn.modules import slot_named
from tpquant.parallel.plan.match import as_spec
from tpquant.parallel.state.state_dict import gather

_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_HYBRID = _ATTENTION | {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _HYBRID | {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_MAMBA = _ATTENTION | {"mamba_n_heads": 8, "mamba_d_head": 24, "mamba_d_state": 8, "mamba_chunk_size": 4}
_FALCON = _MAMBA | {"mamba_d_ssm": 192, "mamba_n_groups": 2, "ssm_multipliers": [0.5, 0.7, 1.1, 1.3, 0.9]}
_SHORT = _ATTENTION | {"layer_types": ["conv", "full_attention"], "conv_bias": True}
_KIMI = {"linear_num_heads": 2, "linear_head_dim": 8, "num_key_value_heads": 4, "kv_lora_rank": 16}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 4, "ssm_state_size": 8, "chunk_size": 4}
_ZAMBA = {"n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 4, "num_key_value_heads": 4}
# Each has the family, its options, and the heads that ranks hold by world size. Short convolutions have no heads.
CASES = {
    "qwen3_5": ("qwen3_5_text", _DELTA, {2: [3, 3], 3: [2, 1, 3]}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SHARED, {2: [3, 3], 3: [2, 1, 3]}),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED, {2: [3, 3], 3: [2, 1, 3]}),
    "olmo_hybrid": ("olmo_hybrid", _DELTA | {"linear_num_key_heads": 3}, {2: [4, 2], 3: [2, 2, 2]}),
    "kimi_linear": ("kimi_linear", _HYBRID | _EXPERTS | _KIMI, {2: [1, 1], 3: [1, 1, 1]}),
    "bamba": ("bamba", _MAMBA | {"attn_layer_indices": [1], "mamba_proj_bias": True}, {2: [4, 4], 3: [3, 3, 2]}),
    "granitemoehybrid": (
        "granitemoehybrid",
        _MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32},
        {2: [4, 4], 3: [3, 3, 2]},
    ),
    "falcon_h1": ("falcon_h1", _FALCON | {"mamba_rms_norm": True}, {2: [4, 4], 3: [2, 2, 4]}),
    "falcon_h1_no_norm": ("falcon_h1", _FALCON, {2: [4, 4], 3: [2, 2, 4]}),
    "mamba2": (
        "mamba2",
        {"num_heads": 2, "head_dim": 96, "n_groups": 1, "state_size": 8, "chunk_size": 4},
        {2: [1, 1], 3: [1, 1, 1]},
    ),
    "nemotron_h": (
        "nemotron_h",
        _ATTENTION | _NEMOTRON | {"layers_block_type": ["mamba", "attention"], "head_dim": 16},
        {2: [4, 4], 3: [4, 2, 2]},
    ),
    "zamba2": ("zamba2", _ATTENTION | _ZAMBA | {"layers_block_type": ["mamba", "hybrid"]}, {2: [2, 2], 3: [2, 1, 1]}),
    "lfm2": ("lfm2", _SHORT, None),
    "lfm2_moe": ("lfm2_moe", _SHORT | _EXPERTS | {"num_dense_layers": 1}, None),
}
KINDS = ["qwen3_next", "falcon_h1", "lfm2"]
OTHER_KINDS = ["qwen3_5", "bamba"]


def hybrid(case):
    family, options, _ = CASES[case]
    return tiny(family, **options)


def assert_same_gradients(model, whole):
    """Compares each gradient as a whole, since single heads' can be all but zero."""
    trained = {name: x.grad for name, x in whole.named_parameters() if x.grad is not None}
    assert trained
    for name, expected in trained.items():
        slot = slot_named(model, name)
        error = (gather(slot.get().grad, slot) - expected).norm() / expected.norm().clamp(min=1e-6)
        assert error < 2e-3, f"{name} is off by {error:.2g}"


def train(*models):
    for model in models:
        model.train()(TOKENS, labels=TOKENS, use_cache=False).loss.backward()


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("case", quick_and_slow(KINDS, [case for case in CASES if case not in KINDS]))
def test_each_rank_runs_and_keeps_only_its_heads(mesh, case):
    whole, heads = hybrid(case), CASES[case][2]
    model = tpquant.parallelize(copy.deepcopy(whole), mesh)
    assert_close(prefill_and_decode(model), prefill_and_decode(whole), 1e-4)
    with torch.no_grad():
        states, whole_states = (each(TOKENS, use_cache=True).cache.layers[0] for each in (model, whole))
    if heads is None:
        assert states.conv_states[0].shape[1] * mesh.size() == whole_states.conv_states[0].shape[1]
    else:
        assert states.conv_states[0].shape[1] < whole_states.conv_states[0].shape[1]
        assert states.recurrent_states[0].shape[1] == heads[mesh.size()][mesh.get_local_rank()]
    train(model, whole)
    assert_same_gradients(model, whole)


@pytest.mark.slow
@on_ranks(3)
@pytest.mark.parametrize("family", ["inkling_text", "inkling2_text", "lara_mini", "lfm3", "qwen4_text"])
def test_their_relatives_and_attention_with_convolutions(mesh, family):
    whole = tiny_model(CAUSAL[family], family)
    model = tpquant.parallelize(copy.deepcopy(whole), mesh)
    channels = [sum(x.groups for x in each.modules() if isinstance(x, nn.Conv1d)) for each in (model, whole)]
    assert channels[0] < channels[1]
    assert_close(prefill_and_decode(model), prefill_and_decode(whole), 1e-4)
    train(model, whole)
    assert_same_gradients(model, whole)


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("case", quick_and_slow([], [*KINDS, *OTHER_KINDS, "kimi_linear", "olmo_hybrid"]))
def test_loading_saving_updating_and_pickling(mesh, case, tmp_path):
    whole = hybrid(case)
    if mesh.get_local_rank() == 0:
        whole.save_pretrained(tmp_path / "float")
    torch.distributed.barrier(mesh.get_group())
    model, reference = tpquant.load(tmp_path / "float", mesh, "int8"), tpquant.quantize_(copy.deepcopy(whole), "int8")
    assert_same_state(tpquant.full_state_dict(model), reference.state_dict())
    assert_close(prefill_and_decode(model), prefill_and_decode(reference), 1e-4)
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": (TOKENS != 9).long()}
    assert_equal(model.generate(TOKENS, **options), reference.generate(TOKENS, **options))

    changed = {name: x.detach() * 1.1 for name, x in whole.named_parameters()}
    for each in (model, reference):
        tpquant.update_weights_(each, changed)
    tpquant.save(model, tmp_path / "saved")
    assert_same_state(tpquant.load(tmp_path / "saved").state_dict(), reference.state_dict())
    model.load_state_dict(model.state_dict())
    saved = pickled(model)
    assert names_in(saved) <= STABLE_NAMES
    reopened = torch.load(io.BytesIO(saved), weights_only=False)
    assert_close(prefill_and_decode(reopened), prefill_and_decode(reference), 1e-4)


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("case", quick_and_slow(["bamba"], [*KINDS, *OTHER_KINDS]))
def test_the_same_bits_in_a_forward_pass_a_generator_and_a_trainer(mesh, case):
    whole = tpquant.invariant_(tpquant.quantize_(hybrid(case), "int8-exact"))
    model = tpquant.invariant_(tpquant.parallelize(tpquant.quantize_(hybrid(case), "int8-exact"), mesh))
    with torch.no_grad():
        expected = whole(TOKENS).logits
        assert_equal(model(TOKENS).logits, expected)
    assert_equal(prefill_and_decode(model), prefill_and_decode(whole))
    _, generated = tpquant.Generator(model)._forced_logits(TOKENS.tolist(), 4)
    assert_equal(generated, expected[1, -len(generated) :])
    trainer = tpquant.parallelize(tpquant.invariant_(tpquant.quantize_for_training_(hybrid(case), "int8-exact")), mesh)
    logits = trainer.train()(TOKENS, use_cache=False).logits
    assert_equal(logits.detach(), expected)
    logits.square().mean().backward()


@on_ranks(3)
@pytest.mark.parametrize("case", quick_and_slow([], KINDS))
def test_lora_and_activation_checkpointing(mesh, case):
    def adapted(model):
        torch.manual_seed(1)
        model.config.model_type = "other"  # peft refuses Mamba's out_proj, since the fused kernel skips it
        config = peft.LoraConfig(r=2, target_modules=r".*\.(in_proj\w*|out_proj)", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    whole = adapted(hybrid(case))
    for model in (tpquant.parallelize(copy.deepcopy(whole), mesh), adapted(tpquant.parallelize(hybrid(case), mesh))):
        whole.zero_grad()
        model.gradient_checkpointing_enable()
        train(model, whole)
        assert_same_gradients(model, whole)


@pytest.mark.slow
@on_ranks(3)
def test_a_split_block_compiles(mesh):
    model, whole, x = tpquant.parallelize(hybrid("falcon_h1"), mesh), hybrid("falcon_h1"), varied(1, 4, 96).tanh()
    block, whole_block = (each.model.layers[0].mamba.train() for each in (model, whole))
    for each in (torch.compile(block, backend="eager", fullgraph=True), whole_block):
        each(x).square().sum().backward()
    assert_same_gradients(model, whole)
    assert block.training and "mup_vector" not in vars(block)


@on_ranks(2)
def test_training_avoids_the_kernel_that_would_skip_the_collectives(mesh):
    whole = hybrid("bamba")
    model, source = tpquant.parallelize(copy.deepcopy(whole), mesh), sys.modules[type(whole).__module__]
    train(whole)
    with pytest.MonkeyPatch.context() as patch:  # as if mamba_ssm were installed
        patch.setattr(source, "mamba2_split_conv1d_scan_combined", lambda *_, **__: pytest.fail("it was called"))
        train(model)
    assert_same_gradients(model, whole)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("case", quick_and_slow([], [*KINDS, "kimi_linear"]))
def test_the_printed_plan_can_be_passed_back(case):
    found = plan_of(model := hybrid(case), None, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        written = plan_of(model, as_spec(found), 3)
    assert described(written)[1:] == described(found)[1:]
    assert (written.resolved.counts, written.resolved.borrowed) == (found.resolved.counts, found.resolved.borrowed)


class Convolved(nn.Module):
    def __init__(self, groups):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.conv, self.down = nn.Linear(8, 50), nn.Conv1d(50, 50, 3, groups=groups), nn.Linear(50, 8)

    def forward(self, x):
        return self.down(self.conv(self.up(x).transpose(1, 2)).transpose(1, 2))


class Shifted(Convolved):
    def forward(self, x):
        x = self.conv(self.up(x).transpose(1, 2)).transpose(1, 2)
        return self.down(x + torch.arange(x.shape[-1]))


@on_ranks(3)
@pytest.mark.parametrize(("groups", "shifts", "is_split"), [(50, False, True), (2, False, False), (50, True, False)])
def test_a_users_convolution_is_split_only_where_that_is_right(mesh, groups, shifts, is_split):
    whole, x = (Shifted if shifts else Convolved)(groups), varied(2, 6, 8)
    model = tpquant.parallelize(copy.deepcopy(whole), mesh, "auto", example_inputs=(x,))
    assert (model.conv.out_channels < 50) == is_split
    assert_close(model(x), whole(x))
