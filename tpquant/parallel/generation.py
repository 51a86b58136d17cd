"""Keeps transformers' `generate` in step across ranks."""

import functools
from typing import Any

import torch
from torch import nn

from tpquant.comm.group import Group, exchange


def synchronize(model: nn.Module, group: Group) -> None:
    if group.size == 1 or not hasattr(type(model), "generate"):
        return
    model.__dict__["generate"] = functools.partial(_generate, model, group)
    # The config's head count is not this rank's, so a static cache must take its shape from the first keys.
    model.__dict__["_get_static_cache_init_shape"] = type(None)


def _generate(model: Any, group: Group, *args: Any, **kwargs: Any) -> Any:
    """All ranks sample with rank 0's random state, so a seed gives the text that it gives unsharded."""
    device = next(model.parameters()).device
    generators = [torch.default_generator]
    if device.type != "cpu":
        generators.append(torch.get_device_module(device).default_generators[device.index])
    own = [generator.get_state() for generator in generators]
    for generator, state in zip(generators, exchange(own, group)[0]):
        generator.set_state(state)
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        for generator, state in zip(generators, own if group.rank else ()):
            generator.set_state(state)
