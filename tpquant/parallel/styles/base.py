"""What a style is, and what it is given when its module runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tpquant import _torch
from tpquant.comm.collectives import fan_out, needs_grad
from tpquant.comm.group import group_of
from tpquant.layout import Layout
from tpquant.parallel.splitter import Splitter
from tpquant.tensor.summed_linear import InputSplit


class Style:
    """How one module is split. This base splits nothing; a subclass overrides either method or both."""

    def layouts(self, module: nn.Module, splitter: Splitter) -> dict[str, Layout]:
        """Which of the module's own parameters are split, by name, and how. It must not change anything."""
        return {}

    def forward(self, site: "Site", *args: Any, **kwargs: Any) -> Any:
        """Runs in place of the module's `forward`."""
        return site.run_module(args, kwargs)


class Share:
    """One rank's part of a layout, worked out once so that a forward pass only reads it."""

    def __init__(self, layout: Layout, rank: int) -> None:
        self.dim, self.size, self.sizes, self.ranges = (
            layout.dim,
            layout.size,
            layout.sizes,
            layout.ranges[rank],
        )
        self.is_chunked = layout.is_chunked
        self.overlaps = sum(self.sizes) > self.size
        self.split = InputSplit(layout.size, layout.cuts, tuple(edge for edges in self.ranges for edge in edges))
        # Where each piece of the whole is, once all ranks' parts lie end to end.
        self.pieces = [(sum(self.sizes[:owner]) + start, count) for owner, start, count in layout.sources()]
        self.is_in_order = not self.overlaps and self.pieces == sorted(self.pieces)


@dataclass(frozen=True)
class Context:
    """What a style may need to know about the rest of the model and the plan."""

    config: Any
    lacks_sequence_gather: bool


class Site:
    """A module under a style, on one rank.

    Attributes:
        module: The module.
        mesh: Its 1-D device mesh.
        name: Its name in the model, for error messages.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        style: Style,
        mesh: DeviceMesh,
        layouts: Mapping[str, Layout],
        context: Context,
    ) -> None:
        self.name, self.module, self.style, self.mesh = name or type(module).__name__, module, style, mesh
        self.group, self.context = group_of(mesh), context
        self.shares = {attribute: Share(layout, self.group.rank) for attribute, layout in layouts.items()}
        self.repeated = {attribute for attribute, share in self.shares.items() if share.overlaps}
        self.patched_forward: Callable[..., Any] | None = module.__dict__.get("forward")

    def local(self, attribute: str) -> Any:
        """This rank's part of a parameter, as a plain or quantized tensor. None stays None."""
        parameter = _torch.own_parameters(self.module)[attribute]
        local: Any = parameter if parameter is None else _torch.local_tensor(parameter)
        if attribute not in self.repeated or not needs_grad(local):
            return local
        share = self.shares[attribute]
        # Ranks that repeat a head each see part of its gradient. Passing through the whole adds those up.
        indices = torch.cat([torch.arange(start, stop, device=local.device) for start, stop in share.ranges])
        shape = [share.size if dim == share.dim else size for dim, size in enumerate(local.shape)]
        whole = local.new_zeros(shape).index_copy(share.dim, indices, local)
        return fan_out(whole, self.group).index_select(share.dim, indices)

    def run_module(self, args: tuple, kwargs: dict[str, Any], parameters: Mapping[str, Tensor] | None = None) -> Any:
        """Calls the module's own `forward`. It sees its split parameters as local tensors, or `parameters`."""
        table = _torch.own_parameters(self.module)
        stand_ins = {name: self.local(name) for name in self.shares} if parameters is None else parameters
        originals = {name: table[name] for name, tensor in stand_ins.items() if tensor is not table[name]}
        for name in originals:
            table[name] = stand_ins[name]
        try:
            if self.patched_forward is not None:
                return self.patched_forward(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)
        finally:
            for name, original in originals.items():
                table[name] = original


def site_of(module: nn.Module) -> Site | None:
    return module.__dict__.get("_tpquant_site")


def styled_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    site = module._tpquant_site
    return site.style.forward(site, *args, **kwargs)
