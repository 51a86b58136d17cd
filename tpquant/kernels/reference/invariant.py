"""The kernels between the linear layers, whose result for a token depends on nothing around it.

Torch's own sums change their order with the shape, so these add integers. Its float32 functions can round another way
in a loop's tail, so these work in float64 and round once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.kernels.functions import PAGE, Function

_SUM_BITS = 40  # below the largest term, which leaves int64 room for 8 million terms


def normalize(x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centers: bool, adds_one: bool) -> Tensor:
    """An RMS norm over the last dim, or with `centers` a layer norm. `adds_one` multiplies by `1 + gain`."""
    doubles, width = x.double(), x.shape[-1]
    if centers:
        doubles = doubles - _sum(doubles) / width
    doubles = doubles / (_sum(doubles * doubles) / width + eps).sqrt()
    if gain is not None:
        doubles = doubles * (gain.double() + adds_one)
    return (doubles if bias is None else doubles + bias.double()).to(x.dtype)


def elementwise(x: Tensor, factor: Tensor | None, function: int, cap: float) -> Tensor:
    """`function(x) * factor`"""
    values = plain_function(x.double(), function, cap)
    return (values if factor is None else values * factor.double()).to(x.dtype)


def plain_function(x: Tensor, function: int, cap: float) -> Tensor:
    if function == Function.SILU:
        return F.silu(x)
    if function == Function.SOFT_CAP:
        return (x / cap).tanh() * cap
    if function in (Function.COS, Function.SIN):
        return x.cos() if function == Function.COS else x.sin()
    return F.gelu(x, approximate="tanh" if function == Function.GELU_TANH else "none")


def softmax(x: Tensor, temperature: float, takes_log: bool) -> Tensor:
    """Returns the softmax of `x / temperature` over the last dim, or its logarithm, as float32."""
    doubles = x.double()
    shifted = (doubles - doubles.amax(-1, keepdim=True)) / temperature
    total = _sum(shares := shifted.exp())
    return (shifted - total.log() if takes_log else shares / total).float()


def ordered_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for a few float rows, such as a router's."""
    doubles = x.double()
    return torch.cat([_sum(doubles * row) for row in weight.double()], -1).to(x.dtype)


def new_pages(like: Tensor, count: int, for_keys: bool) -> Tensor:
    """Returns unset pages `[count, heads, PAGE, size]` for keys or values like these `[tokens, heads, size]`."""
    return like.new_empty(count, like.shape[1], PAGE, like.shape[2])


def store(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Puts each token's key and value in its slot, which counts through all pages."""
    keys[slots // PAGE, :, slots % PAGE] = key
    values[slots // PAGE, :, slots % PAGE] = value


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    spans: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
) -> Tensor:
    """Returns the paged attention `[tokens, heads, value size]` of a query of `[tokens, heads, key size]`.

    A row of `table` lists a sequence's pages. A token's span is its sequence, and the first key that it sees there and
    the one after the last. An empty span gives zeros. A sink is a score with no value, and a `cap` of 0 is none.
    """
    out = query.new_zeros(*query.shape[:2], values.shape[-1])
    for token, (sequence, first, stop) in enumerate(spans.tolist()):
        if first == stop:
            continue
        seen = torch.arange(first, stop, device=query.device)
        pages, within = table[sequence, seen // PAGE], seen % PAGE
        seen_keys, seen_values = (cache[pages, :, within].double().transpose(0, 1)[:, None] for cache in (keys, values))
        grouped = query[token].double().unflatten(0, (keys.shape[1], -1))
        scores = _sum(grouped[:, :, None] * seen_keys)[..., 0] * scale  # [KV heads, group, keys]
        if cap:
            scores = plain_function(scores, Function.SOFT_CAP, cap)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double().view(*scores.shape[:2], 1)], -1)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        mixed = _sum(weights[:, :, None, : stop - first] * seen_values.mT)[..., 0]
        out[token] = (mixed / _sum(weights)).flatten(0, 1)
    return out


def _sum(terms: Tensor) -> Tensor:
    """Sums the last dim, which is kept, to the same bits in any order."""
    peak = terms.abs().amax(-1, keepdim=True)
    unit = peak.clamp(min=2.0**-900) * 2.0**-_SUM_BITS  # a term that is not finite makes this and the sum so
    return (terms / unit).nan_to_num(0).round().long().sum(-1, keepdim=True) * unit
