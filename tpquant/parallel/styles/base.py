"""What a style is, and what it is given when its module runs."""

import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tpquant._support import torch_private
from tpquant.comm.collectives import fan_out, needs_grad
from tpquant.comm.group import Group, group_of
from tpquant.comm.transport import Transfer, resized
from tpquant.linear import TPContext
from tpquant.nn import dispatch, modules
from tpquant.nn.shards import marked_slots
from tpquant.nn.state import state_of
from tpquant.parallel.styles import dropout
from tpquant.parallel.styles.convolutions import Borrowed
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import Layout, indices


class Style:
    """How one module is split. This base splits nothing; a subclass overrides either method or both."""

    def layouts(self, module: nn.Module, splitter: Splitter) -> dict[str, Layout]:
        """Returns the layout of each of the module's parameters that is split, by name. It must not change anything."""
        return {}

    def forward(self, site: "Site", *args: Any, **kwargs: Any) -> Any:
        """Runs in place of the module's `forward`."""
        return site.run_module(args, kwargs)

    def _traffic(self, module: nn.Module, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        """Returns the most that a rank sends in a forward pass over this many tokens, for `tpquant plan`."""
        return []


@dataclass(frozen=True)
class Context:
    """What a style may need to know about the rest of the model and the plan."""

    config: Any
    lacks_sequence_gather: bool
    compress: bool
    # Whether a rowwise layer takes the colwise layers' outputs. Otherwise the caller does, and gets plain tensors.
    has_rowwise: bool = False


LIVE_SITES: "weakref.WeakSet[Site]" = weakref.WeakSet()
# What a pickle holds of a site. The rest is derived from these.
STORED_FIELDS: tuple[str, ...] = ("name", "module", "style", "mesh", "group", "context", "layouts", "whole", "summed")
STORED_FIELDS += ("borrowed", "first_argument")


class Site:
    """A module under a style, on one rank.

    Attributes:
        module: The module.
        mesh: Its 1-D device mesh.
        name: Its name in the model, for error messages.
    """

    # Whole parameters of which each rank sees a part of the gradient.
    summed: frozenset[str] = frozenset()
    borrowed: Borrowed | None = None
    # Whether the model is in evaluation mode but a dropout module is not, as for Monte Carlo dropout.
    has_dropout_on = False

    def __init__(
        self,
        name: str,
        module: nn.Module,
        style: Style,
        mesh: DeviceMesh,
        layouts: Mapping[str, Layout],
        context: Context,
        whole: bool = False,
    ) -> None:
        """With `whole`, the module keeps all of each parameter, and this rank's part is taken as it runs."""
        self.name, self.module, self.style, self.mesh = name or type(module).__name__, module, style, mesh
        self.group, self.context = group_of(mesh)._replace(compress=context.compress), context
        self.layouts, self.whole = dict(layouts), whole
        self.first_argument = next(iter(modules.forward_signature(module).parameters), None)
        self._activate()

    def _activate(self) -> None:
        # Working these out on each call would add a fifth to a small layer's time.
        self.sizes = {attribute: layout.sizes for attribute, layout in self.layouts.items()}
        self.tp_contexts = {attribute: TPContext(self.group, layout) for attribute, layout in self.layouts.items()}
        self.shared = {attribute for attribute, layout in self.layouts.items() if self.whole or layout.overlaps}
        LIVE_SITES.add(self)

    def __reduce__(self) -> Any:
        return restore_site, ({name: getattr(self, name) for name in STORED_FIELDS},)

    def on_shallow_copy(self, module: nn.Module) -> "Site":
        """Returns a site like this one, for a copy of its module that shares the parameters."""
        site = object.__new__(Site)
        vars(site).update(vars(self), module=module)
        return site

    @property
    def may_drop_out(self) -> bool:
        return self.module.training or self.has_dropout_on

    def as_shard(self, x: Tensor) -> Tensor:
        """Marks this rank's part of an activation while the module trains, so that dropout draws its own mask."""
        return dropout.marked(x) if self.may_drop_out and self.context.has_rowwise and self.group.size > 1 else x

    def local(self, attribute: str) -> Any:
        """Returns this rank's part of a parameter, as a plain or quantized tensor. None stays None."""
        table = torch_private.own_parameters(self.module)
        # peft's adapter on a stack of experts takes it out of the table, and computes it.
        parameter = table[attribute] if attribute in table else getattr(self.module, attribute)
        local: Any = parameter if parameter is None else torch_private.local_tensor(parameter)
        if attribute not in self.shared or not (self.whole or needs_grad(local)):
            return fan_out(local, self.group) if attribute in self.summed else local
        # Ranks that hold the same element each see part of its gradient. Passing through the whole adds those up.
        layout = self.layouts[attribute]
        held = indices(layout.ranges[self.group.rank], local.device)
        if not self.whole:
            local = local.new_zeros(resized(local, layout.dim, layout.size)).index_copy(layout.dim, held, local)
        return fan_out(local, self.group).index_select(layout.dim, held)

    def run_module(self, args: tuple, kwargs: dict[str, Any], parameters: Mapping[str, Tensor] | None = None) -> Any:
        """Calls the module's own `forward`. It sees its split parameters as local tensors, or `parameters`."""
        stand_ins = (
            {name: self.local(name) for name in (*self.layouts, *self.summed)} if parameters is None else parameters
        )
        forward = dispatch.beneath_style(self.module)
        if self.borrowed is not None:
            forward = functools.partial(self.borrowed.run, self.module, self.group.rank, forward)
        return dispatch.with_parameters(self.module, stand_ins, forward, args, kwargs)


def restore_site(fields: dict[str, Any]) -> Site:
    _check_rank(fields["group"])
    site = object.__new__(Site)
    vars(site).update(fields)
    site._activate()
    return site


def _check_rank(stored: Group) -> None:
    """Raises if a pickled shard would run on another rank than the one that saved it."""
    try:
        group = torch_private.process_group(stored.name)
    except (RuntimeError, ValueError):
        return  # with no such group the model cannot run, but its tensors can be read
    if (group.rank(), group.size()) != (stored.rank, stored.size):
        raise RuntimeError(
            f"this pickled model holds the shards of rank {stored.rank} of {stored.size}, but this is rank "
            f"{group.rank()} of {group.size()}. Have each rank open its own file, or use tpquant.save and tpquant.load"
        )


def held_shards() -> dict[int, modules.Slot]:
    """Returns every live parameter that is a shard and no DTensor, by its id."""
    return {id(slot.get()): slot for site in LIVE_SITES for slot in marked_slots(site.module)}


def site_of(module: nn.Module) -> Site | None:
    return state_of(module).site


def install(site: Site) -> None:
    dispatch.set_site(site.module, site)
