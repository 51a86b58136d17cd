"""The architectures of `make sweep` that have each gone wrong in a way of their own."""

import json

import pytest
from support.ranks import one_in

from tools import sweep

CHOSEN = ["codegen", "gemma3n_text", "diffllama", "falcon_h1", "hunyuan_v1_moe", "minimax", "deepseek_v4", "llava"]
CHOSEN += ["prophetnet", "rwkv"]


@pytest.mark.parametrize("model_type", one_in(12, CHOSEN))
def test_it_is_split_and_right(model_type, pool, tmp_path):
    class_name = sweep.CAUSAL.get(model_type) or sweep.IMAGE_TEXT[model_type]
    sweep.check_architecture(pool, 2, class_name=class_name, model_type=model_type, folder=tmp_path)
    row = json.loads((tmp_path / "row.json").read_text())
    assert {"prefill", "`load`", "`generate`"} <= set(row["tested"])
    assert row["split"] > 0.5
