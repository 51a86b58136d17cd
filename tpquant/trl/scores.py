"""Log-probabilities with a sampler's bits, and entropies, with no copy of the logits but their gradient."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpquant._support.heap import with_huge_pages
from tpquant.engine import limits
from tpquant.kernels import invariant as kernels
from tpquant.nn import modules

_AT_ONCE = {"cpu": 1 << 18}  # logits, so that they stay in the cache
_AT_ONCE_ELSEWHERE = 1 << 26


def score_completions(
    model: nn.Module, ids: Tensor, mask: Tensor, count: int, temperature: float, wants_aux_loss: bool
) -> tuple[Any, ...]:
    """Returns the log-probabilities and entropies of the last `count` tokens, and the routers' auxiliary loss."""
    language_model: Any = limits.language_model(model)
    options: dict[str, Any] = {"output_router_logits": True} if wants_aux_loss else {}
    if "logits_to_keep" in modules.forward_signature(language_model).parameters:
        options["logits_to_keep"] = count + 1
    out = model(input_ids=ids, attention_mask=mask, use_cache=False, **options)
    # The last logits are for no token. Cutting them off first would copy all the others.
    logits = out.logits if out.logits.shape[1] == count + 1 else out.logits[:, -count - 1 :]
    logprobs, entropies = scores(logits, F.pad(ids[:, -count:], (0, 1)), temperature)
    is_padding = mask[:, -count:] == 0
    aux_loss = _balancing_loss(out, language_model.config.get_text_config(), mask) if wants_aux_loss else None
    return logprobs[:, :-1].masked_fill(is_padding, 0), entropies[:, :-1].masked_fill(is_padding, 0), aux_loss


def _balancing_loss(out: Any, config: Any, mask: Tensor) -> Tensor:
    """Returns the loss that TRL adds for a mixture of experts, which is Mixtral's for any model."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not (routed := getattr(out, "router_logits", None)):
        return out.logits.new_zeros(())
    floats = tuple(logits.float() for logits in routed)
    return load_balancing_loss_func(floats, floats[0].shape[-1], config.num_experts_per_tok, mask)


def scores(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns what `tpquant.logprobs` does, and the entropy of each row of logits. Both are differentiable."""
    chosen, entropies = _Scores.apply(logits.flatten(0, -2), tokens.reshape(-1, 1), float(temperature))
    return chosen.view(tokens.shape), entropies.view(tokens.shape)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        chosen, entropies = (logits.new_empty(tokens.shape, dtype=torch.float32) for _ in range(2))
        for rows in _chunks(logits):
            logs = kernels.softmax(logits[rows], temperature, True)
            chosen[rows] = logs.gather(-1, tokens[rows])
            entropies[rows] = -logs.exp().mul_(logs).nansum(-1, keepdim=True)  # a logit may be -inf
        ctx.save_for_backward(logits, tokens, entropies)
        ctx.set_materialize_grads(False)
        ctx.temperature = temperature
        return chosen, entropies

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, chosen_grad: Tensor | None, entropy_grad: Tensor | None) -> Any:
        logits, tokens, entropies = ctx.saved_tensors
        grad, temperature = with_huge_pages(torch.empty_like(logits)), ctx.temperature
        chosen_grad = torch.zeros_like(entropies) if chosen_grad is None else chosen_grad / temperature
        for rows in _chunks(logits):
            probabilities, factor = kernels.softmax(logits[rows], temperature, False), chosen_grad[rows]
            if entropy_grad is not None:
                logs = probabilities.log().nan_to_num_(neginf=0)
                factor = factor + (logs + entropies[rows]) * (entropy_grad[rows] / temperature)
            grad[rows] = probabilities.mul_(-factor).scatter_add_(-1, tokens[rows], chosen_grad[rows])
        return grad, None, None


def _chunks(logits: Tensor) -> Iterator[slice]:
    count = max(1, _AT_ONCE.get(logits.device.type, _AT_ONCE_ELSEWHERE) // logits.shape[-1])
    return (slice(start, start + count) for start in range(0, len(logits), count))
