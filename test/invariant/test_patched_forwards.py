"""A `forward` that a user or a library has set on a module that `invariant_` needs to run itself."""

import functools

import pytest
import torch
from support import grpo
from support.helpers import assert_equal
from support.models import TOKENS

from tpquant import invariant_


def wrap_forward(module):
    module.forward = functools.partial(module.forward)


@pytest.mark.parametrize("name", ["model", "model.layers.0.linear_attn"])
def test_one_that_would_hide_padding_is_refused_unless_it_comes_second(name):
    model = grpo.policy("hybrid")
    wrap_forward(model.get_submodule(name))
    with pytest.raises(ValueError, match=f"{name} has a forward of its own.*Call invariant_ first"):
        invariant_(model)
    assert [key for key, module in model.named_modules() if "forward" in vars(module)] == [name]
    model = invariant_(grpo.policy("hybrid"))
    wrap_forward(model.get_submodule(name))
    padded = invariant_(model)(TOKENS, attention_mask=(torch.arange(7) >= 3).expand(2, 7)).logits
    assert_equal(padded[:, 3:], model(TOKENS[:, 3:]).logits)
