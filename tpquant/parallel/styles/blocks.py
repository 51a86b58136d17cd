"""Styles that split no weight themselves, and act around a module's own `forward`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.comm.collectives import all_sum, fan_out
from tpquant.comm.transport import Transfer
from tpquant.parallel.styles import activations, dropout
from tpquant.parallel.styles.activations import Placements, split_dim
from tpquant.parallel.styles.base import Site, Style
from tpquant.sharding.layout import Layout


@dataclass(frozen=True)
class Local(Style):
    """Hands the module plain local tensors in place of DTensor inputs."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        def local(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            value = value.to_local() if isinstance(value, DTensor) else value
            # Split layers do this for their own inputs, but a bare split parameter cannot.
            return fan_out(value, site.group) if site.layouts else value

        return site.run_module(tuple(map(local, args)), {name: local(value) for name, value in kwargs.items()})


@dataclass(frozen=True)
class Gather(Local):
    """Adds up the ranks' partial outputs: the first output, if there are several."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        return _with_first_output(
            super().forward(site, *args, **kwargs), lambda out: all_sum(dropout.unmarked(out), site.group)
        )

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        return [Transfer("sum", model.dtype, tokens * model.config.get_text_config().hidden_size)]


@dataclass(frozen=True)
class SummedGradients(Style):
    """All-reduces the gradients of a replicated module that sees different data on each rank, as a head's norm does."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        parameters = torch_private.own_parameters(site.module)
        shared = {name: fan_out(site.local(name), site.group) for name in parameters if parameters[name] is not None}
        return site.run_module(args, kwargs, shared)


@dataclass(frozen=True, kw_only=True)
class SequenceParallel(SummedGradients):
    """Runs a norm or dropout on this rank's tokens. A plain input already is this rank's tokens.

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
            whole = activations.replicated(site, x, None)
            local, size = activations.local_chunk(site, whole, dim), x.shape[dim]
        out = super().forward(site, site.as_shard(local), *others, **kwargs)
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
            whole = self.gathered(site, dropout.unmarked(x))
            return activations.placed(site, whole, self.desired_dim, not self.use_local_output)

        if args:
            return site.run_module((prepared(args[0]), *args[1:]), kwargs)
        first = site.first_argument if site.first_argument in kwargs else next(iter(kwargs))
        return site.run_module(args, {**kwargs, first: prepared(kwargs[first])})


@dataclass(frozen=True)
class LatentKeys(Style):
    """Sums the gradient of the rotary outputs of latent attention's `kv_a_proj`, which go to every rank's heads."""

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
