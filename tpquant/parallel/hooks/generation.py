"""Keeps transformers' `generate` and `generate_batch` in step across ranks."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from tpquant._support import patches, torch_private
from tpquant.comm.collectives import all_max
from tpquant.comm.group import Group, exchange
from tpquant.nn.shallow_copy import shallow_copy
from tpquant.parallel.state import adapters
from tpquant.parallel.styles import Colwise
from tpquant.parallel.styles.base import Site, site_of
from tpquant.parallel.styles.randomness import default_generator

# They decide from the tokens alone, which all ranks share.
_DETERMINISTIC_CRITERIA = ("MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria", "ConfidenceCriteria")
# Options that change which tokens come out. Others, such as a streamer, may be for one rank alone.
_DECIDING_OPTIONS = (
    *("max_new_tokens", "min_new_tokens", "max_length", "min_length", "max_time", "eos_token_id", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "num_return_sequences"),
)


def synchronize(model: nn.Module, group: Group) -> None:
    if group.size == 1 or not hasattr(type(model), "generate"):
        return
    patches.override_generation(
        model,
        generate=functools.partial(generate, model, group),
        stopping_criteria=functools.partial(stopping_criteria, model, group),
        batch=functools.partial(generate_batch, model, group),
        batching=functools.partial(start_batching, model, group),
    )
    patches.size_static_caches_by_their_keys(model)


def gather_logits_(model: Any) -> None:
    """Has the head return all logits, where the plan leaves each rank a part of the vocabulary."""
    for site in _split_heads(model):
        whole: dict[str, Any] = {"output_layouts": Replicate(), "use_local_output": True, "local": False}
        site.style = dataclasses.replace(site.style, **whole)  # type: ignore[type-var]


def _split_heads(model: Any) -> list[Site]:
    """Returns the sites of the head and of its adapters whose output stays split."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    sites = filter(None, map(site_of, head.modules())) if isinstance(head, nn.Module) else ()
    return [site for site in sites if isinstance(site.style, Colwise) and site.style.output_dim is not None]


def _with_whole_logits(model: Any) -> Any:
    if not _split_heads(model):
        return model
    adapters.follow_waiting(model)
    gather_logits_(copy := shallow_copy(model))
    return copy


def generate(model: Any, group: Group, *args: Any, **kwargs: Any) -> Any:
    """Runs `generate` with rank 0's random state on all ranks, so that a seed gives the unsharded model's text."""
    device = next(model.parameters()).device
    generators = list(dict.fromkeys([torch.default_generator, default_generator(device)]))
    local_states = [generator.get_state() for generator in generators]
    states, requests = zip(*exchange((local_states, _request(args, kwargs)), group))
    _check_same(requests)
    for generator, state in zip(generators, states[0]):
        generator.set_state(state)
    try:
        return type(model).generate(_with_whole_logits(model), *args, **kwargs)
    finally:
        # A rank that had a stream of its own gets it back. Ranks that shared one still do.
        for generator, state, first in zip(generators, local_states, states[0]):
            if not torch.equal(state, first):
                generator.set_state(state)


def generate_batch(model: Any, group: Group, *args: Any, **kwargs: Any) -> Any:
    _check_same(exchange(_request(args, kwargs) | {"inputs": args[0] if args else kwargs.get("inputs")}, group))
    return type(model).generate_batch(model, *args, **kwargs)


def start_batching(model: Any, group: Group, *args: Any, **kwargs: Any) -> Any:
    manager = type(model).init_continuous_batching(_with_whole_logits(model), *args, **kwargs)
    patches.schedule_on_first_rank(manager, torch_private.process_group(group.name))
    return manager


def _request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {"inputs": args[0], **kwargs} if args else kwargs
    config = args[1] if len(args) > 1 else kwargs.get("generation_config")
    options = {name: repr(given.get(name, getattr(config, name, None))) for name in _DECIDING_OPTIONS}
    tensors = {name.replace("input_ids", "inputs"): x for name, x in given.items() if isinstance(x, Tensor)}
    return options | {name: _described(x) for name, x in tensors.items() if name not in options}


def _described(x: Tensor) -> Any:
    # Floats, such as an image, may differ in their last bits from host to host.
    return (tuple(x.shape), x.float().norm().item()) if x.is_floating_point() else x.tolist()


def _check_same(requests: Any) -> None:
    for rank, request in enumerate(requests):
        for name in sorted({*request, *requests[0]}):
            if not _are_alike(request.get(name), requests[0].get(name)):
                raise ValueError(f"every rank must generate with the same {name}, but rank {rank}'s is not rank 0's")


def _are_alike(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return one[0] == other[0] and not abs(one[1] - other[1]) > 1e-3 * one[1]
    return one == other


def stopping_criteria(model: Any, group: Group, *args: Any, **kwargs: Any) -> Any:
    criteria = type(model)._get_stopping_criteria(model, *args, **kwargs)
    local = [criterion for criterion in criteria if type(criterion).__name__ not in _DETERMINISTIC_CRITERIA]
    if not any(exchange(bool(local), group)):
        return criteria
    return type(criteria)(
        [*(criterion for criterion in criteria if criterion not in local), _StopTogether(type(criteria)(local), group)]
    )


class _StopTogether:
    """A criterion that stops a sequence once any rank's criteria say so. A clock reads differently on each."""

    def __init__(self, criteria: Any, group: Group) -> None:
        self._criteria, self._group = criteria, group
        for criterion in criteria:  # transformers looks for this, to pad the sequences that have stopped
            if hasattr(criterion, "eos_token_id"):
                self.eos_token_id = criterion.eos_token_id

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return all_max(self._criteria(*args, **kwargs).int(), self._group).bool()
