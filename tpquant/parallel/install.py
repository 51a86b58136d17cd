"""Carries out a plan: splits the parameters, and puts each style in charge of its module's forward pass."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpquant._support import patches
from tpquant.nn import modules
from tpquant.nn.modules import Slot
from tpquant.nn.shards import mark_shard
from tpquant.parallel.plan.values import Resolved
from tpquant.parallel.shard import shard
from tpquant.parallel.state import adapters, optimizers, state_dict
from tpquant.parallel.styles import Colwise, PrepareInput, Rowwise
from tpquant.parallel.styles.attention import leave_fast_paths
from tpquant.parallel.styles.base import Context, Site, install, site_of
from tpquant.parallel.styles.convolutions import set_counts
from tpquant.parallel.styles.gathering import GatheredInputs
from tpquant.parallel.styles.heads import take_local_heads
from tpquant.parallel.styles.stock import PrepareAny
from tpquant.sharding.layout import take
from tpquant.sharding.region import as_dtensor
from tpquant.tensor.from_torchao import adopted


@torch.no_grad()
def install_plan(model: nn.Module, mesh: DeviceMesh, resolved: Resolved) -> None:
    for slots in modules.slots_by_parameter(model):
        if named := [slot for slot in slots if slot.fqn in resolved.layouts]:
            _split_parameter(named, mesh, resolved)
    tied = {id(slots[0].get()) for slots in modules.slots_by_parameter(model) if len(slots) > 1}
    config, lacks_gather = getattr(model, "config", None), _lacks_sequence_gather(resolved)
    context = Context(config, lacks_gather, resolved.compress, _has_rowwise(model, resolved))
    for name, style in resolved.styles.items():
        module = model.get_submodule(name)
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        layouts = resolved.layouts_of(name, module)
        has_whole_bias = "bias" in parameters and "bias" not in layouts and id(parameters["bias"]) not in tied
        if isinstance(parameters.get("weight"), DTensor) and layouts and has_whole_bias:
            _replace([Slot(module, "bias", modules.join(name, "bias"))], lambda x: shard(x, mesh, [Replicate()]))
        site = Site(name, module, style, mesh, layouts, context)
        site.summed = frozenset(key for key in parameters if modules.join(name, key) in resolved.summed)
        site.borrowed = resolved.borrowed.get(name)
        install(site)
        state_dict.install_hooks(module)
        if layouts:
            optimizers.watch()
            patches.ask_for_whole_adapters(module)
    state_dict.install_model_hook(model)
    for name, splitter in resolved.attention.items():
        splitter.localize(model.get_submodule(name), mesh.get_local_rank())
    for name, counts in resolved.counts.items():
        set_counts(model.get_submodule(name), counts, mesh.get_local_rank())
    for name, arguments in resolved.arguments.items():
        take_local_heads(model.get_submodule(name), arguments, mesh.get_local_rank())
    leave_fast_paths(model, set(resolved.styles))
    for wrapper in adapters.pending(model):
        adapters.follow(*wrapper)


def _split_parameter(slots: list[Slot], mesh: DeviceMesh, resolved: Resolved) -> None:
    name, layout = slots[0].fqn, resolved.layouts[slots[0].fqn]
    wrap = layout.is_chunked and not any(slot.fqn in resolved.plain for slot in slots)

    def split(whole: Tensor) -> Tensor:
        local = adopted(whole, name).detach()
        if name not in resolved.presharded:
            local = take(local, layout.dim, layout.ranges[mesh.get_local_rank()])
        if not local.is_meta and local.device.type != mesh.device_type:
            local = local.to(mesh.device_type)
        shape = [layout.size if dim == layout.dim else size for dim, size in enumerate(whole.shape)]
        return as_dtensor(local, mesh, [Shard(layout.dim)], shape) if wrap else local

    _replace(slots, split)
    for slot in () if wrap else slots:
        mark_shard(slot, layout, mesh)


def _replace(slots: list[Slot], distribute: Callable[[Tensor], Tensor]) -> None:
    """Distributes a parameter, and any gradient that it has accumulated."""
    old = slots[0].get()
    new = modules.with_attributes_of(old, nn.Parameter(distribute(old), old.requires_grad))
    if old.grad is not None:
        new.grad = distribute(old.grad.to_dense())
    modules.replace(slots, new)


def _has_rowwise(model: nn.Module, resolved: Resolved) -> bool:
    styles = [*resolved.styles.values(), *(site.style for module in model.modules() if (site := site_of(module)))]
    return any(isinstance(style, Rowwise | GatheredInputs) for style in styles)


def _lacks_sequence_gather(resolved: Resolved) -> bool:
    styles = resolved.styles.values()
    dims = [style.input_dim for style in styles if isinstance(style, Colwise | PrepareInput)]
    dims += [dim for style in styles if isinstance(style, PrepareAny) for dim in style.input_dims]
    return bool(dims) and all(dim is None for dim in dims)
