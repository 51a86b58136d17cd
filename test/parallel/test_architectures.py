"""The architectures of `make sweep` that have each gone wrong in a way of their own."""

import json

import pytest
from support.architectures import CAUSAL, IMAGE_TEXT
from support.selection import quick_and_slow

from tools import sweep

QUICK = [
    "codegen",  # query, key and value interleaved in one layer
    "falcon_h1",  # a state-space mixer beside attention
    "llava",  # a vision tower
    "minimax",  # linear attention
]
SLOW = ["deepseek_v4", "diffllama", "gemma3n_text", "hunyuan_v1_moe", "prophetnet", "rwkv"]


@pytest.mark.parametrize("model_type", quick_and_slow(QUICK, SLOW))
def test_it_is_split_and_right(model_type, pool, tmp_path):
    class_name = CAUSAL.get(model_type) or IMAGE_TEXT[model_type]
    sweep.check_architecture(pool, 2, class_name=class_name, model_type=model_type, folder=tmp_path)
    row = json.loads((tmp_path / "row.json").read_text())
    assert {"prefill", "`load`", "`generate`"} <= set(row["tested"])
    assert row["split"] > 0.5
