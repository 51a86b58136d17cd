"""What all ranks hold stays equal through training, or the run says why not."""

import copy

import accelerate
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.helpers import MLP, assert_close, assert_close_gradients, assert_equal, varied, with_reference
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from tpquant import colwise_shard, full_state_dict, parallelize, quantize_, rowwise_shard
from tpquant.comm.group import exchange, group_of

PLAN, PACKED = {"up": "colwise", "down": "rowwise"}, {"up": "packed_colwise", "down": "packed_rowwise"}


def assert_same_on_all_ranks(tensors, mesh):
    first, *others = exchange([tensor.detach() for tensor in tensors], group_of(mesh))
    for other in others:
        assert_equal(other, first)


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(varied(5, 8)).square().sum() if isinstance(model, MLP) else model(TOKENS, labels=TOKENS).loss).backward()
        optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_on_unequal_heads(mesh, checkpointing):
    model = parallelize(tiny("gpt2"), mesh).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), steps=3)
    assert_same_on_all_ranks([weight for name, weight in model.named_parameters() if "ln_" in name], mesh)
    assert not torch.equal(model(TOKENS).logits, model(TOKENS).logits)


def compiled(model, backend):
    """With the model's hooks inside the graph."""
    return torch.compile(lambda *args, **kwargs: model(*args, **kwargs), fullgraph=True, backend=backend)


@on_ranks(2)
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_a_norm_that_lacks_its_style_is_refused_whenever_it_starts_to_train(mesh, backend):
    model = nn.Sequential(nn.LayerNorm(8).requires_grad_(False), MLP(8, 40))
    parallelize(model, mesh, {"1": "sequence_gather", "1.up": "colwise", "1.down": "rowwise_scatter"})
    run, x = compiled(model, backend) if backend else model, varied(2, 6, 8).chunk(2, 1)[mesh.get_local_rank()]
    for _ in range(3):
        run(x).square().sum().backward()
    model[0].requires_grad_()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"different gradients for 0\.weight, 0\.bias.*sequence_parallel"):
            run(x).square().sum().backward()


@on_ranks(2)
def test_different_targets_outside_the_model_are_refused(mesh):
    model = parallelize(MLP(8, 40), mesh, PLAN)
    with pytest.raises(RuntimeError, match=r"different gradients for down\.bias.*the same loss"):
        (model(varied(5, 8)) - varied(5, 8, seed=mesh.get_local_rank())).square().sum().backward()


@on_ranks(2)
@pytest.mark.parametrize("target", ["lm_head", "down_proj"])
def test_an_adapter_follows_with_no_second_call(mesh, target):
    models = with_reference(tiny("llama", num_hidden_layers=1, tie_word_embeddings=False), "int8")
    parallelize(models[0], mesh)
    for model, seed in zip(models, (mesh.get_local_rank(), 0)):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=[target]))
        train(adapted, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1), steps=2)
    assert_close_gradients(*models)


@on_ranks(2)
@pytest.mark.parametrize("plan", [PLAN, PACKED, {"up": "colwise_rep", "down": "rowwise_rep"}], ids=str)
def test_an_overflow_on_one_rank_skips_the_step_on_all(mesh, plan):
    model, reference = with_reference(MLP(8, 40), None)
    parallelize(model, mesh, plan)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 4.0)
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(model(varied(5, 8)).square().sum()).backward()
        if overflows and mesh.get_local_rank() == 1:
            grad = model.up.weight.grad
            (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = torch.inf
        scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
    torch.testing.assert_close(full_state_dict(model), reference.state_dict())


@on_ranks(3)
@pytest.mark.parametrize("config", [None, "int8"])
@pytest.mark.parametrize(
    "plan",
    [PLAN, {"up": "colwise_rep", "down": "rowwise_rep"}, {"up": "colwise", "down": "rowwise_scatter"}],
    ids=["plain", "gathered", "scattered"],
)
def test_a_gradient_penalty(mesh, plan, config):
    model, reference = with_reference(MLP(8, 40), config)
    parallelize(model, mesh, plan)
    inputs = [varied(2, 5, 8).requires_grad_() for _ in range(2)]
    for each, x in zip((model, reference), inputs):
        (slope,) = torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_close(*(x.grad for x in inputs), 1e-4)
    assert_close_gradients(model, reference)


@on_ranks(2)
def test_a_group_that_is_added_later_resumes_exactly(mesh, tmp_path):
    def started():
        model = parallelize(MLP(8, 40), mesh, PACKED)
        optimizer = torch.optim.Adam([model.down.bias], lr=0.1)
        train(model, optimizer)
        optimizer.add_param_group({"params": [model.up.weight, model.down.weight]})
        train(model, optimizer)
        return model, optimizer

    (model, optimizer), (resumed, resumed_optimizer) = started(), started()
    train(model, optimizer, steps=2)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path, process_group=mesh.get_group())
    dcp.load(
        state := get_optimizer_state_dict(resumed, resumed_optimizer),
        checkpoint_id=tmp_path,
        process_group=mesh.get_group(),
    )
    set_optimizer_state_dict(resumed, resumed_optimizer, state)
    resumed.load_state_dict(copy.deepcopy(model.state_dict()))
    train(model, optimizer), train(resumed, resumed_optimizer)
    assert_equal(full_state_dict(resumed), full_state_dict(model))


@on_ranks(2)
@pytest.mark.parametrize("plan", [PLAN, PACKED], ids=["even", "packed"])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimizer_from_before_sharding_trains(mesh, plan, steps_before, kind):
    models = with_reference(MLP(8, 40), None)
    optimizers = [kind(model.parameters(), lr=0.1, eps=1e-3) for model in models]
    for model, optimizer in zip(models, optimizers):
        train(model, optimizer, steps_before)
    parallelize(models[0], mesh, plan)
    for model, optimizer in zip(models, optimizers):
        model(varied(5, 8, seed=1)).sum().backward()  # which zero_grad has to clear
        train(model, optimizer, 2)
    torch.testing.assert_close(full_state_dict(models[0]), models[1].state_dict())


@on_ranks(2)
def test_an_optimizer_follows_layers_that_are_sharded_one_by_one(mesh):
    model, reference = with_reference(MLP(8, 40), None)
    optimizer, listed = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), list(model.parameters())
    colwise_shard(model.up, mesh), rowwise_shard(model.down, mesh)
    train(model, optimizer, 2), train(reference, torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.5), 2)
    torch.testing.assert_close(full_state_dict(model), reference.state_dict())
    with pytest.raises(RuntimeError, match=r"pass model\.parameters\(\) anew"):
        torch.nn.utils.clip_grad_norm_(listed, 1.0)


def test_an_optimizer_from_before_quantizing_is_refused():
    model = MLP(8, 40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(model, optimizer)
    bias = quantize_(model).up.bias.detach().clone()
    with pytest.raises(RuntimeError, match=r"holds up\.weight, which has been quantized"):
        optimizer.step()
    assert_equal(model.up.bias.detach(), bias)


@on_ranks(3)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_torchs_clipping_finds_the_true_norm(mesh, family):
    model, reference = with_reference(tiny(family, num_hidden_layers=1), None)
    parallelize(model, mesh)
    for each in (model, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    for order in (1, 2, 3.5, "inf"):
        for pick in (lambda weight: weight.grad.detach(), lambda weight: weight):
            norms = [get_total_norm(map(pick, each.parameters()), order) for each in (model, reference)]
            torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5, foreach=True) for each in (model, reference)]
    torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
    assert_close_gradients(model, reference)
    # As Accelerator.clip_grad_norm_ does, without a process-wide Accelerator.
    norm = accelerate.Accelerator._clip_grad_norm_dtensor_aware(None, list(model.parameters()), 0.1)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1), rtol=1e-4, atol=0)
    assert_close_gradients(model, reference)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torchs_clipping_compiles(mesh, backend):
    model, reference = with_reference(tiny("mistral", num_hidden_layers=1), None)
    parallelize(model, mesh)
    for each in (model, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    clip = torch.compile(torch.nn.utils.clip_grad_norm_, fullgraph=True, backend=backend)
    norm = compiled(lambda: torch.nn.utils.clip_grad_norm_(list(model.parameters()), 0.5), backend)()
    torch.testing.assert_close(norm, clip(list(reference.parameters()), 0.5), rtol=1e-4, atol=0)
    assert_close_gradients(model, reference)


@on_ranks(2)
def test_a_trained_copy_of_a_repeated_head_is_saved(mesh, tmp_path):
    def base():
        return tiny("mistral", num_hidden_layers=1)

    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["k_proj"])
    model = peft.get_peft_model(parallelize(base(), mesh), config)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    model.save_pretrained(tmp_path, is_main_process=mesh.get_local_rank() == 0)
    torch.distributed.barrier(mesh.get_group())
    for loaded in (base(), parallelize(base(), mesh)):
        assert_close(peft.PeftModel.from_pretrained(loaded, tmp_path)(TOKENS).logits, model(TOKENS).logits)
