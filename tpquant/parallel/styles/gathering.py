"""Styles that gather a split width where summing over it would add floats across the ranks.

The order of such a sum, and so its last bits, would depend on the world size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.comm.collectives import fan_out
from tpquant.comm.transport import Transfer
from tpquant.linear import NO_TP
from tpquant.nn import modules
from tpquant.nn.dispatch import linear_fn_of
from tpquant.parallel.styles import activations, dropout, randomness
from tpquant.parallel.styles.base import Site, Style
from tpquant.parallel.styles.layers import Rowwise
from tpquant.parallel.styles.padded import PaddedRowwise
from tpquant.sharding.layout import Layout
from tpquant.tensor.queries import is_exact


def computes_exactly(layer: nn.Module) -> bool:
    """Whether a linear layer or a stack of experts adds integers, by its weights or by its training recipe."""
    weight = torch_private.own_parameters(layer).get("down_proj" if modules.is_experts(layer) else "weight")
    return weight is not None and (getattr(linear_fn_of(layer), "is_exact", False) or is_exact(weight))


@dataclass(frozen=True)
class GatheredInputs(Style):
    """Gathers the arguments of a module that needs the whole width, as the norm over a group of Mamba-2's heads."""

    layout: Layout

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        if site.may_drop_out:
            randomness.leave_split_region()
        parts = [dropout.unmarked(x) for x in torch_private.tensors_in((args, kwargs))]
        # One collective for all. A rank that only repeats another's head has no share.
        local = torch.stack(parts)[..., : self.layout.sizes[site.group.rank]]
        wholes = iter(activations.all_features(site, local, self.layout).unbind())
        args, kwargs = torch_private.map_tensors(Tensor, lambda x: next(wholes).to(x.dtype), (args, kwargs))
        return site.run_module(args, kwargs)

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        arguments = len(modules.forward_signature(module).parameters)
        return [Transfer("all_gather", next(model.parameters()).dtype, arguments * tokens * max(self.layout.sizes))]


@dataclass(frozen=True, kw_only=True)
class GatheringRowwise(Rowwise):
    """Takes and gives what `Rowwise` does, but gathers the input. The weight is split by outputs, or is whole.

    Args:
        inputs: How the input's features are split.
        is_padded: Whether the input has the whole width, of which only this rank's features are right.
    """

    inputs: Layout
    is_padded: bool = False

    def linear(self, site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if site.may_drop_out:
            randomness.leave_split_region()
        whole, linear_fn = self._whole_input(site, dropout.unmarked(x)), linear_fn_of(site.module)
        if "weight" in site.layouts:
            local = linear_fn(fan_out(whole, site.group), weight, bias, site.tp_contexts["weight"])
            out = activations.all_features(site, local, site.layouts["weight"])
        else:
            out = linear_fn(whole, weight, bias, NO_TP)
        return activations.placed(site, out, self.output_dim, self.wants_dtensor(x))

    def _whole_input(self, site: Site, x: Tensor) -> Tensor:
        if self.is_padded:
            ((start, stop),) = self.inputs.ranges[site.group.rank]
            return activations.all_features(site, x[..., start:stop], self.inputs)
        if (local := self.local_input(site, x, self.inputs)) is not None:
            return activations.all_features(site, local, self.inputs)
        return self.replicated_input(site, x)

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        gathered = [self.inputs] * self.stays_split + [layouts[name] for name in layouts.keys() & {"weight"}]
        return [Transfer("all_gather", module.weight.dtype, tokens * max(layout.sizes)) for layout in gathered]


def gathering(style: Rowwise, inputs: Layout) -> GatheringRowwise:
    """Returns the style that can take the place of a rowwise one, whose input is split as `inputs`."""
    if isinstance(style, GatheringRowwise):
        return style
    return GatheringRowwise(
        input_layouts=style.input_layouts,
        output_layouts=style.output_layouts,
        use_local_output=style.use_local_output,
        inputs=inputs,
        is_padded=isinstance(style, PaddedRowwise),
    )
