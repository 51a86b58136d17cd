import copy

import peft
import pytest
import torch
from support.helpers import MLP, assert_close, assert_close_gradients, assert_equal, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tpquant
from tpquant import Int4Config, Int8Config, invariant_, parallelize, quantize_, quantize_for_training_

PROMPTS = [[5, 100, 17], list(range(20, 41)), list(range(20, 41))]
CONFIGS = ["int8", "int8-dynamic", Int8Config("tensor", torch.int16), Int8Config(7, torch.int8), Int8Config((5, 9))]
CONFIGS += ["int4-exact", Int4Config(7, nested=True)]


def trainer_for(family, dtype=torch.float32):
    return invariant_(quantize_for_training_(tiny(family, intermediate_size=100).to(dtype), "int8-exact"))


def sampler_for(family, dtype):
    return quantize_(tiny(family, intermediate_size=100).to(dtype), "int8-exact")


def agree_and_train(trainer, sampler, steps=2):
    """The trainer takes all rollouts as one batch, padded on the left."""
    generator, optimizer, seen = tpquant.Generator(sampler), torch.optim.SGD(trainer.parameters(), 0.1), []
    for _ in range(steps):
        rollouts = generator.generate(PROMPTS, 6, temperature=0.9, seeds=range(3))
        ids = torch.tensor(
            [[0] * (21 - len(prompt)) + prompt + new.token_ids for prompt, new in zip(PROMPTS, rollouts)]
        )
        mask = torch.arange(27) >= torch.tensor([[21 - len(prompt)] for prompt in PROMPTS])
        scored = tpquant.logprobs(trainer(ids, attention_mask=mask).logits[:, 20:-1], ids[:, 21:], 0.9)
        assert torch.equal(scored, torch.stack([rollout.logprobs for rollout in rollouts]))
        seen.append(scored.detach())
        optimizer.zero_grad()
        scored.mean().backward()
        optimizer.step()
        tpquant.update_weights_(sampler, trainer.state_dict())
    assert not torch.equal(*seen[:2])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_agrees_with_the_sampler_on_one_rank(family, dtype):
    agree_and_train(trainer_for(family, dtype), sampler_for(family, dtype))


@on_ranks(3, slow=[2, 4])
def test_agrees_across_world_sizes(mesh):
    family, dtype = {2: ("gemma", torch.bfloat16), 3: ("mixtral", torch.float32), 4: ("llama", torch.bfloat16)}[
        mesh.size()
    ]
    agree_and_train(trainer_for(family, dtype), parallelize(sampler_for(family, dtype), mesh))
    agree_and_train(parallelize(trainer_for(family, dtype), mesh), sampler_for(family, dtype))


@on_ranks((2, 2), slow=[3])
def test_agrees_under_fsdp(mesh):
    trainer, data, serving = trainer_for("llama"), mesh, mesh
    if mesh.ndim == 2:
        trainer, data, serving = parallelize(trainer, mesh["tp"]), mesh["dp"], mesh["dp"]
    for module in (*trainer.model.layers, trainer):
        fully_shard(module, mesh=data, mp_policy=MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False))
    agree_and_train(trainer, parallelize(sampler_for("llama", torch.bfloat16), serving))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_gradients_are_those_of_the_dequantized_model(family):
    trainer, oracle = quantize_for_training_(tiny(family), "int8"), tiny(family)
    rounded = quantize_(tiny(family)).state_dict()
    oracle.load_state_dict({name: x.dequantize() if hasattr(x, "qdata") else x for name, x in rounded.items()})
    for model in (trainer, oracle):
        model(TOKENS, labels=TOKENS).loss.backward()
    for actual, expected in zip(trainer.parameters(), oracle.parameters()):
        assert type(actual) is torch.nn.Parameter
        assert_close(actual.grad.flatten(), expected.grad.flatten(), 1e-4)


@on_ranks(3)
@pytest.mark.parametrize("config", quick_and_slow(["int8-dynamic", Int8Config((5, 9))], CONFIGS), ids=str)
def test_every_integer_config_computes_the_quantized_forward(mesh, config):
    for family in ("phi3", "llama"):
        floats = parallelize(tiny(family, num_hidden_layers=1), mesh)
        expected = quantize_(copy.deepcopy(floats), config)(TOKENS).logits
        assert_equal(quantize_for_training_(floats, config)(TOKENS).logits, expected)


@on_ranks(2)
@pytest.mark.parametrize(
    ("preset", "packed"), quick_and_slow([("int8-exact", "")], [("int4-exact", ""), ("int4-exact", "packed_")])
)
def test_sharded_and_compiled_gradients(mesh, preset, packed):
    whole, x = quantize_for_training_(MLP(24, 50), preset), varied(5, 24)
    sharded = parallelize(copy.deepcopy(whole), mesh, {"up": f"{packed}colwise", "down": f"{packed}rowwise"})
    outs = torch.compile(sharded, fullgraph=True, backend="aot_eager")(x), whole(x)
    assert_equal(*outs)
    for out in outs:
        out.backward(varied(5, 24, seed=1))
    assert_close_gradients(sharded, whole)


@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_fused_loss_that_would_skip_the_heads_rounding_is_refused(with_adapter):
    model = base = quantize_for_training_(tiny("llama", num_hidden_layers=1), "int4-exact")
    if with_adapter:
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    assert model(input_ids=TOKENS).logits.shape == (2, 7, 101)

    def fused(input_ids, **unused):  # as TRL sets one
        return {"loss": (base.model(input_ids).last_hidden_state @ base.lm_head.weight.T).sum()}

    base.forward = fused
    with pytest.raises(NotImplementedError, match="would skip its rounding"):
        model(input_ids=TOKENS)
