"""`tpquant.trl.GRPOTrainer` in one process."""

import itertools

import pytest
import torch
from support import grpo
from support.selection import quick_and_slow

CASES = list(itertools.product(grpo.MODELS, ["int8-exact", "int4-exact"], ["full", "lora"]))


@pytest.mark.parametrize(
    ("kind", "quant", "method"),
    quick_and_slow([("experts", "int8-exact", "full"), ("hybrid", "int4-exact", "lora")], CASES),
)
def test_no_gap_with_default_settings(tmp_path, kind, quant, method):
    run = grpo.trainer(tmp_path, grpo.policy(kind), quant, grpo.lora() if method == "lora" else None)
    assert run.accelerator.mixed_precision == "bf16" and run.args.activation_checkpointing
    before = grpo.trained_weights(run)
    grpo.assert_trains_with_no_gap(run)
    assert [name for name, x in grpo.trained_weights(run).items() if torch.equal(x, before[name])] == []
    first, *_ = run.reward_funcs[0].seen
    assert len({len(prompt) for prompt, _ in first}) > 1 and len({len(ids) for _, ids in first}) > 1  # it had padding
