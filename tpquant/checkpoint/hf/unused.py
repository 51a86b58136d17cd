"""Tells whether a stored tensor that a model does not use shows that the model is not the one that was stored."""

import re
from typing import Any

from torch import nn

from tpquant.checkpoint.io import files
from tpquant.checkpoint.lazy.stored import Stored
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.nn import modules


def is_misfit(model: Any, name: str, stored: Stored | None) -> bool:
    """A transformers model may leave out a whole part, such as another task's head, but nothing within a part."""
    if not _is_a_weight(name, stored):
        return False
    if not modules.is_transformers_model(model):
        return True
    within_base = name.removeprefix(f"{model.base_model_prefix}.")
    return not _is_for_drafting(model, name) and (
        _is_within_a_part(model.base_model, within_base) or _is_own_weight_of_a_layer(model, name)
    )


def _is_a_weight(name: str, stored: Stored | None) -> bool:
    """Old files also hold masks and tables that a model now computes."""
    if "rotary_emb." in name:
        return False
    if not isinstance(stored, files.Entry):
        return True
    if stored.dtype not in FLOAT_DTYPES:
        return False
    if name.endswith("bias"):
        # GPTQ's packers give every layer one, of zeros if it had none.
        return len(stored.shape) in (1, 2) and bool(stored.read().any())
    return len(stored.shape) > 1 or name.endswith("weight")


def _is_within_a_part(base: nn.Module, name: str) -> bool:
    path, owner = name.split("."), base
    found = 0
    while found < len(path) - 1 and isinstance(child := getattr(owner, path[found], None), nn.Module):
        owner, found = child, found + 1
    # Outside the repeated blocks, a loose tensor can be another task's too, as a mask token is.
    is_in_a_block = any(part.isdigit() for part in path[: found + 1])
    return found > 0 and (is_in_a_block or path[-1] in ("weight", "bias"))


def _is_own_weight_of_a_layer(model: nn.Module, name: str) -> bool:
    return modules.is_layer(dict(model.named_modules()).get(modules.parent_of(name)))


def _is_for_drafting(model: Any, name: str) -> bool:
    """Layers for multi-token prediction are stored after the last one, and only the config counts them."""
    config, index = model.config.get_text_config(), re.search(r"\blayers\.(\d+)\.", name)
    count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None)
    return bool(index and count and 0 <= int(index[1]) - config.num_hidden_layers < count)
