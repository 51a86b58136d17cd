"""Has every rank go on with the same requests."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group
from tpquant.comm.transport import exchange_integers
from tpquant.engine import limits
from tpquant.engine.requests import Request
from tpquant.engine.sampling import checked_prompts, checked_sampling, integers
from tpquant.nn.shards import groups_of


class Call(NamedTuple):
    """The arguments of `Generator.generate`, as yet unchecked."""

    prompts: Any
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seeds: Any
    stop_token_ids: Any
    settings: Mapping[str, Any] = {}  # the other fields of `Sampling`


def ranks_of(model: nn.Module) -> list[Group]:
    return [group for group in groups_of(model) if group.size > 1]


def agreed_requests(model: Any, groups: list[Group], call: Call, options: Any = None) -> list[Request]:
    """Checks a call, and that every rank has the same one and the same `options`."""
    with failing_together(*groups):
        prompts = checked_prompts(call.prompts, vocabulary := limits.vocabulary(model))
        settings = {name: getattr(call, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p")}
        stops = limits.stop_tokens(model) if call.stop_token_ids is None else call.stop_token_ids
        sampling = checked_sampling({**settings, "stop_token_ids": stops, **call.settings}, vocabulary)
        seeds = None if call.seeds is None else integers("seeds", call.seeds)
        if seeds is not None and len(seeds) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts and {len(seeds)} seeds; each prompt needs its own")
    check_same({"prompts": prompts, "seeds": seeds, "options": (sampling, options)}, groups)
    if seeds is None and call.temperature and prompts:
        seeds = torch.randint(1 << 62, (len(prompts),), device="cpu").tolist()
        for group in groups:
            seeds = exchange_integers(seeds, group)[0]
    return [Request(prompt, seed, sampling) for prompt, seed in zip(prompts, seeds or [0] * len(prompts))]


def check_same(given: dict[str, Any], groups: list[Group]) -> None:
    """Raises on every rank unless all have these values."""
    for group in groups:
        digests = [int(hashlib.sha256(ascii(value).encode()).hexdigest()[:15], 16) for value in given.values()]
        for name, theirs in zip(given, zip(*exchange_integers(digests, group))):
            if len(set(theirs)) > 1:
                raise ValueError(f"every rank must generate with the same {name}, but they differ")


def all_min(value: int, groups: list[Group]) -> int:
    for group in groups:
        (value,) = min(exchange_integers([int(value)], group))
    return value
