"""A sum over ranks that crosses the wire as int8, for slow links.

Every 32 consecutive elements share a bfloat16 scale. Ranks add the decoded values in float32 and in rank order,
so all get the same bits. An element's error is under 1/125 of the sum of the ranks' largest magnitudes in its block.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.comm.process_group import ProcessGroupTransport
from tpquant.formats import casts

BLOCK = 32
_PACKED = BLOCK + 2


def all_sum(x: Tensor, ranks: int, transport: ProcessGroupTransport) -> Tensor:
    if not x.numel():
        return x.clone()
    # Two ranks just swap. More would each receive too much, so each sums one share and passes that on.
    shares = 1 if ranks == 2 else ranks
    packed = _packed(F.pad(x.flatten().float(), (0, -x.numel() % (shares * BLOCK))).view(-1, BLOCK))
    if shares == 1:
        total = _summed(transport.all_gather(packed))
    else:
        local_sum = _summed(transport.all_to_all(packed.view(shares, len(packed) // shares, _PACKED)))
        total = _unpacked(transport.all_gather(_packed(local_sum)))
    return total.flatten()[: x.numel()].view(x.shape).to(x.dtype)


def packed_bytes(numel: int) -> int:
    return -(-numel // BLOCK) * _PACKED


def _packed(blocks: Tensor) -> Tensor:
    exact = casts.scale_for(blocks.abs().amax(-1, keepdim=True), torch.int8, "float")
    scale = (exact * (1 + 2**-8)).bfloat16()  # never below the exact one, so nothing saturates
    codes = casts.round_to(blocks / scale, torch.int8)
    return torch.cat([codes, scale.view(torch.int8)], -1)


def _unpacked(packed: Tensor) -> Tensor:
    return packed[..., :BLOCK].float().mul_(packed[..., BLOCK:].contiguous().view(torch.bfloat16))


def _summed(by_rank: Tensor) -> Tensor:
    first, *others = _unpacked(by_rank)
    return sum(others, first)
