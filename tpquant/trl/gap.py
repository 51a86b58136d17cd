"""Logs the gap between the trainer's log-probabilities and the sampler's, and raises unless it is zero."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

_METRIC = "sampling/sampling_logp_difference"  # TRL's name


class GapError(RuntimeError):
    """Every process raises it at once, before the batch has changed a weight."""


def log_and_check(gaps: Tensor, accelerator: Accelerator, metrics: dict[str, list[float]]) -> None:
    """Takes the gap of each token that this process sampled. Every process calls it."""
    local = torch.stack([gaps.sum(), F.pad(gaps, (0, 1)).max(), gaps.new_tensor(len(gaps))])
    sums, maxima, counts = accelerator.gather(local[None]).T
    largest = maxima.max().item()
    metrics[f"{_METRIC}/mean"].append((sums.sum() / counts.sum().clamp(min=1)).item())
    metrics[f"{_METRIC}/max"].append(largest)
    if sums.sum() != 0:  # also for NaN
        raise GapError(
            f"the trainer's log-probabilities differ from its sampler's, by up to {largest:.3g}. The model may add "
            "noise in training, depend on its padding, or have got a hook or another change since the trainer was made"
        )
