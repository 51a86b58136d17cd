"""Has every rank start a call with the same requests."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import nn

from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group, exchange
from tpquant.engine.requests import Request, Sampling, checked_prompts, integers, token_ids
from tpquant.invariant.functions import check_temperature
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


def ranks_of(model: nn.Module) -> list[Group]:
    return [group for group in groups_of(model) if group.size > 1]


def agreed_requests(model: Any, groups: list[Group], call: Call, limits: Any = None) -> tuple[list[Request], Sampling]:
    """Checks a call, and that every rank has the same one and the same `limits`."""
    with failing_together(*groups):
        vocabulary, stops = model.config.get_text_config().vocab_size, call.stop_token_ids
        prompts = checked_prompts(call.prompts, vocabulary)
        check_temperature(call.temperature)
        stops = _own_stops(model) if stops is None else token_ids("stop_token_ids", stops, vocabulary)
        sampling = Sampling(call.max_new_tokens, call.temperature, call.top_k, call.top_p, tuple(sorted(stops)))
        seeds = None if call.seeds is None else integers("seeds", call.seeds)
        if seeds is not None and len(seeds) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts and {len(seeds)} seeds; each prompt needs its own")
    given = {"prompts": prompts, "seeds": seeds, "options": (sampling, limits)}
    digests = {name: hashlib.sha256(repr(value).encode()).digest() for name, value in given.items()}
    if seeds is None and call.temperature:
        seeds = torch.randint(1 << 62, (len(prompts),), device="cpu").tolist()
    for group in groups:
        (first, seeds), *others = exchange((digests, seeds), group)
        if different := [name for name in first for other, _ in others if other[name] != first[name]]:
            raise ValueError(f"every rank must generate with the same {different[0]}, but they differ")
    return [Request(prompt, seed) for prompt, seed in zip(prompts, seeds or [0] * len(prompts))], sampling


def all_min(value: int, groups: list[Group]) -> int:
    for group in groups:
        value = min(exchange(value, group))
    return value


def _own_stops(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
