"""Generates with transformers' own loop, for encoder-decoders and the other models that a `Generator` refuses."""

import functools
from typing import Any

import torch
from torch import Tensor

from tpquant.comm.group import Group
from tpquant.engine import sampler
from tpquant.engine.agreement import Call, agreed_requests, ranks_of
from tpquant.engine.generator import OnStep
from tpquant.engine.purity import is_pure
from tpquant.engine.requests import Request
from tpquant.nn.shallow_copy import shallow_copy, unlink_
from tpquant.parallel.state import adapters

# The loop needs these to run some models at all. Any other setting could change the logits, or when it stops.
_NEEDED_SETTINGS = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache", "cache_implementation")


def complete(model: Any, call: Call, on_step: OnStep) -> list[Request]:
    groups = ranks_of(model)
    requests = agreed_requests(model, groups, call)
    adapters.follow_waiting(model)
    copy, settings = shallow_copy(model), model.generation_config
    if is_pure(copy):
        unlink_(copy)
    copy.generation_config = type(settings)(**{name: getattr(settings, name) for name in _NEEDED_SETTINGS})
    for request in requests:
        prompt = torch.tensor([request.tokens], device=model.device)
        copy.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.sampling.max_new_tokens,
            eos_token_id=list(request.sampling.stop_token_ids) or None,
            logits_processor=[functools.partial(_choose, request, groups, on_step)],
        )
    return requests


def _choose(request: Request, groups: list[Group], on_step: OnStep, tokens: Tensor, logits: Tensor) -> Tensor:
    if request.finish_reason is None:  # on a GPU the loop can run a step past the end
        sampler.extend([request], logits, groups)
        if request.error:
            raise request.error
        on_step([request])
    only_ours = torch.full_like(logits, -torch.inf)
    only_ours[:, request.tokens[-1]] = 0
    return only_ours
