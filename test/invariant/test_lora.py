"""An adapter's matmuls are as invariant as its exact base."""

import copy

import peft
import pytest
import torch
from support.models import tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow

import tpquant

CASES = [
    (family, preset, dtype, autocast)
    for family, preset in [("llama", "int4-exact"), ("phi3", "int8-exact"), ("gpt2", "int8-exact")]
    for dtype, autocast in [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
]


@on_ranks(3, slow=[1, 2, 4])
@pytest.mark.parametrize(("family", "preset", "dtype", "autocast"), quick_and_slow([CASES[1]], CASES))
def test_a_trainer_agrees_with_a_sampler_at_any_batch_and_world_size(mesh, family, preset, dtype, autocast):
    base = tpquant.quantize_(tiny(family, num_hidden_layers=1).to(dtype), preset)
    whole = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    assert {x.dtype for x in whole.parameters() if x.requires_grad} == {torch.float32}  # whatever the base's is
    sharded = tpquant.parallelize(copy.deepcopy(whole), mesh)
    prompts = torch.randint(3, 100, (9, 5)).tolist()
    with torch.autocast("cpu", enabled=autocast):
        rollouts = tpquant.Generator(sharded, max_batch=4).generate(prompts, 4, temperature=1.0, seeds=range(9))
    ids = torch.tensor([prompt + rollout.token_ids for prompt, rollout in zip(prompts, rollouts)])
    expected = torch.stack([rollout.logprobs for rollout in rollouts])

    def scored(model, batch):
        with torch.autocast("cpu", enabled=autocast):
            logits = torch.cat([model(part).logits for part in ids.split(batch)])
        return tpquant.logprobs(logits[:, 4:-1], ids[:, 5:])

    for trainer in map(tpquant.invariant_, (whole, sharded)):
        for batch in (1, 4, 9):
            assert (actual := scored(trainer, batch)).requires_grad and torch.equal(actual, expected)
    with whole.disable_adapter():
        assert not torch.equal(scored(whole, 9), expected)
