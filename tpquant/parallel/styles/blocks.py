"""Styles that split no weight themselves, and act around a module's own `forward`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant._support import modules, torch_private
from tpquant.comm.collectives import all_sum, fan_out, needs_grad
from tpquant.parallel.styles import activations
from tpquant.parallel.styles.activations import Placements, split_dim
from tpquant.parallel.styles.base import Site, Style
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.expert_linear import expert_linear


@dataclass(frozen=True)
class Local(Style):
    """The module sees plain local tensors in place of DTensor inputs."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        def local(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            value = value.to_local() if isinstance(value, DTensor) else value
            # Split layers do this for their own inputs, but a bare split parameter cannot.
            return fan_out(value, site.group) if site.shares else value

        return site.run_module(tuple(map(local, args)), {name: local(value) for name, value in kwargs.items()})


@dataclass(frozen=True)
class Gather(Local):
    """Adds up the ranks' partial outputs: the first output, if there are several."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        return _with_first_output(super().forward(site, *args, **kwargs), lambda out: all_sum(out, site.group))


@dataclass(frozen=True)
class Experts(Gather):
    """For a stack of experts whose weights are each split."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        module: Any = site.module
        share = site.shares.get("down_proj")
        if not (len(args) == 3 and share and share.dim == 2 and modules.is_gated_experts(module)):
            return super().forward(site, *args, **kwargs)
        gate_up, down = site.local("gate_up_proj"), site.local("down_proj")
        if not all(isinstance(stack, QuantizedTensor) and not needs_grad(stack) for stack in (gate_up, down)):
            return super().forward(site, *args, **kwargs)
        # The ranks have to meet inside the down projection, to agree on scales and add before rounding.
        tokens, chosen, weights = args
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(down.shape[0], device=experts.device), right=True)
        hidden = expert_linear(fan_out(tokens, site.group)[order // chosen.shape[-1]], gate_up, ends)
        out = expert_linear(module._apply_gate(hidden), down, ends, share.split, site.group)
        return (out[order.argsort()].unflatten(0, chosen.shape) * weights.unsqueeze(-1)).sum(1).to(tokens.dtype)


@dataclass(frozen=True)
class SummedGradients(Style):
    """For a replicated module that each rank runs on different data, such as a norm on each head."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        own = torch_private.own_parameters(site.module)
        shared = {name: fan_out(site.local(name), site.group) for name in own if own[name] is not None}
        return site.run_module(args, kwargs, shared)


@dataclass(frozen=True, kw_only=True)
class SequenceParallel(SummedGradients):
    """For a norm or dropout that runs on this rank's tokens. A plain input already is this rank's tokens.

    Args:
        sequence_dim: The dim that is split.
        use_local_output: True for a plain output, False for a DTensor. By default, the input's kind.
    """

    sequence_dim: int = 1
    use_local_output: bool | None = None

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        x, *others = args
        dim = self.sequence_dim % x.ndim
        as_dtensor = isinstance(x, DTensor) if self.use_local_output is None else not self.use_local_output
        if not isinstance(x, DTensor):
            if not as_dtensor and site.context.lacks_sequence_gather:
                raise RuntimeError(
                    f"{site.name} gives each rank different tokens, but the plan's colwise layers take their "
                    "input for replicated. Put sequence_gather on their block and rowwise_scatter on its last layer"
                )
            local, size = x, activations.chunked_size(site, x, dim) if as_dtensor else 0
        elif activations.dtensor_dim(site, x) == dim:
            local, size = x.to_local(), x.shape[dim]
        else:
            local, size = (
                activations.own_chunk(site, activations.replicated(site, x, None), dim),
                x.shape[dim],
            )
        out = super().forward(site, local, *others, **kwargs)
        return _with_first_output(out, lambda first: activations.wrapped(site, first, dim, size)) if as_dtensor else out


@dataclass(frozen=True, kw_only=True)
class PrepareInput(Style):
    """Moves a module's first input to another placement, once for all the layers inside.

    Args:
        input_layouts: The placement that a plain input has.
        desired_input_layouts: The placement that the module should see; replicated by default.
        use_local_output: True to hand the module a plain tensor, False for a DTensor.
    """

    input_layouts: Placements = None
    desired_input_layouts: Placements = None
    use_local_output: bool = True

    input_dim: int | None = field(init=False, repr=False)
    desired_dim: int | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_dim", split_dim(self.input_layouts, None))
        object.__setattr__(self, "desired_dim", split_dim(self.desired_input_layouts, None))

    def gathered(self, site: Site, x: Tensor) -> Tensor:
        return activations.replicated(site, x, self.input_dim)

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        def prepared(x: Tensor) -> Tensor:
            return activations.placed(site, self.gathered(site, x), self.desired_dim, not self.use_local_output)

        if args:
            return site.run_module((prepared(args[0]), *args[1:]), kwargs)
        first = site.first_argument if site.first_argument in kwargs else next(iter(kwargs))
        return site.run_module(args, {**kwargs, first: prepared(kwargs[first])})


@dataclass(frozen=True)
class LatentKeys(Style):
    """For latent attention's `kv_a_proj`, whose rotary outputs go straight to every rank's heads."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        out, width = site.run_module(args, kwargs), site.context.config.get_text_config().qk_rope_head_dim
        return torch.cat([out[..., :-width], fan_out(out[..., -width:], site.group)], -1)


def _with_first_output(out: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if out is None:
        return None
    if not isinstance(out, (tuple, list)):
        return change(out)
    items = [change(out[0]), *out[1:]]
    return type(out)(*items) if hasattr(out, "_fields") else type(out)(items)
