"""Carries out a plan: splits the parameters, and puts each style in charge of its module's forward pass."""

from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpquant._support import modules
from tpquant._support.modules import Slot
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group, Ranks, as_mesh, exchange, group_of
from tpquant.parallel import adapters, calls, generation, optimizers, replicas, state
from tpquant.parallel.plan import Plan, Resolved, Shapes, resolve
from tpquant.parallel.shard import shard
from tpquant.parallel.splitter import ChunkSplitter, Splitter
from tpquant.parallel.styles import Colwise, PrepareInput, Rowwise, Style
from tpquant.parallel.styles.base import Context, Site, install
from tpquant.parallel.styles.stock import PrepareAny
from tpquant.sharding.layout import take
from tpquant.sharding.marks import mark_shard
from tpquant.sharding.region import as_dtensor
from tpquant.tensor.from_torchao import adopted
from tpquant.tensor.linear.stages import EXACT_AND_COMPRESSED
from tpquant.tensor.quantized import is_exact

M = TypeVar("M", bound=nn.Module)


def parallelize(model: M, mesh: Ranks = None, plan: Plan | None = None, *, compress: bool = False) -> M:
    """Shards a model in place, quantized or not, and returns it. Every rank calls this with the same model.

    The whole plan is checked first. If it is refused, every rank raises and the model is unchanged.
    After adding LoRA adapters to a sharded model, call this again with no plan before compiling it.

    Args:
        mesh: A 1-D device mesh or a process group, of any size. By default, all ranks.
        plan: Maps module or parameter names, with `*` for an index, to styles, which can be torch's own. By
            default, the model's plan.
        compress: Sends the layers' sums as int8, for slow links. Exact formats refuse it.
    """
    mesh = _mesh_for(model, mesh)
    group, inner = group_of(mesh), adapters.unwrapped(model)
    shapes = exchange({name: tuple(p.shape) for name, p in inner.named_parameters(remove_duplicate=False)}, group)
    with failing_together(group):
        resolved = resolve(inner, plan, Splitter(group.size), shapes)
        resolved.compress = compress
        if compress and any(is_exact(parameter) for parameter in inner.parameters()):
            raise ValueError(EXACT_AND_COMPRESSED)
    if resolved.styles:  # with none, only adapters are left to do, and the ranks hold different shards already
        _check_agreement(resolved, shapes, group)
        replicas.warn_of_different_weights(inner, group, skipped=resolved.presharded)
    _apply(inner, mesh, resolved)
    calls.watch(inner, group)
    generation.synchronize(inner, group)
    return model


def colwise_shard(module: M, mesh: Ranks = None) -> M:
    """Splits the outputs of a linear layer, or of every one in `module`, in place. Returns the module."""
    return _shard_linears(module, mesh, Colwise())


def rowwise_shard(module: M, mesh: Ranks = None) -> M:
    """Splits the inputs of a linear layer, or of every one in `module`, in place. Returns the module."""
    return _shard_linears(module, mesh, Rowwise())


def _mesh_for(model: nn.Module, ranks: Ranks) -> DeviceMesh:
    first = next(model.parameters(), None)
    return as_mesh(ranks, "cpu" if first is None else first.device.type.replace("meta", "cpu"))


def _shard_linears(module: M, ranks: Ranks, style: Style) -> M:
    mesh = _mesh_for(module, ranks)
    splitter = ChunkSplitter(group_of(mesh).size)
    plan = {
        name: style
        for name, layer in module.named_modules()
        if modules.is_linear(layer) and not modules.is_adapter_part(name)
    }
    if not plan:
        raise ValueError(f"this {type(module).__name__} has no linear layer to shard")
    _apply(module, mesh, resolve(module, plan, splitter))
    return module


def _check_agreement(resolved: Resolved, shapes: list[Shapes], group: Group) -> None:
    own = {name: _describe(style) for name, style in resolved.styles.items()}
    own |= {name: str(layout) for name, layout in resolved.layouts.items()}
    plans = exchange(own | {"compress": str(resolved.compress)}, group)
    for rank in range(1, group.size):
        for what, (ours, theirs) in {
            "plan": (plans[0], plans[rank]),
            "model": (shapes[0], shapes[rank]),
        }.items():
            for name in sorted({*ours, *theirs} - (resolved.presharded if what == "model" else set())):
                if ours.get(name) != theirs.get(name):
                    raise ValueError(
                        f"ranks disagree on the {what}: for {name or 'the model'}, rank 0 has {ours.get(name)} "
                        f"and rank {rank} has {theirs.get(name)}"
                    )


def _describe(style: Style) -> str:
    # The default repr holds an address, which differs between ranks.
    return type(style).__name__ if type(style).__repr__ is object.__repr__ else repr(style)


@torch.no_grad()
def _apply(model: nn.Module, mesh: DeviceMesh, resolved: Resolved) -> None:
    for slots in modules.slots_by_parameter(model):
        if slots[0].fqn in resolved.layouts:
            _split_parameter(slots, mesh, resolved)
    context = Context(getattr(model, "config", None), _lacks_sequence_gather(resolved), resolved.compress)
    for name, style in resolved.styles.items():
        module = model.get_submodule(name)
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        layouts = resolved.layouts_of(name, module)
        if isinstance(own.get("weight"), DTensor) and "bias" in own and "bias" not in layouts and layouts:
            module.bias = nn.Parameter(shard(own["bias"], mesh, [Replicate()]), own["bias"].requires_grad)
        install(Site(name, module, style, mesh, layouts, context))
        state.install_hooks(module)
        if layouts:
            optimizers.watch()
            adapters.ask_for_whole_adapters(module)
    for name, splitter in resolved.attention.items():
        splitter.localize(model.get_submodule(name), mesh.get_local_rank())
    for wrapper in adapters.pending(model):
        adapters.follow(*wrapper)


def _split_parameter(slots: list[Slot], mesh: DeviceMesh, resolved: Resolved) -> None:
    whole, layout = slots[0].get(), resolved.layouts[slots[0].fqn]
    local = adopted(whole, slots[0].fqn).detach()
    if slots[0].fqn not in resolved.presharded:
        local = take(local, layout.dim, layout.ranges[mesh.get_local_rank()])
    if not local.is_meta and local.device.type != mesh.device_type:
        local = local.to(mesh.device_type)
    wrap = layout.is_chunked and not any(slot.fqn in resolved.plain for slot in slots)
    if wrap:
        shape = [layout.size if dim == layout.dim else size for dim, size in enumerate(whole.shape)]
        local = as_dtensor(local, mesh, [Shard(layout.dim)], shape)
    parameter = nn.Parameter(local, whole.requires_grad)
    optimizers.note_replaced(whole, slots[0].fqn)
    for slot in slots:
        setattr(slot.module, slot.attribute, parameter)
        if not wrap:
            mark_shard(slot, layout, mesh)


def _lacks_sequence_gather(resolved: Resolved) -> bool:
    styles = resolved.styles.values()
    dims = [style.input_dim for style in styles if isinstance(style, Colwise | PrepareInput)]
    dims += [dim for style in styles if isinstance(style, PrepareAny) for dim in style.input_dims]
    return bool(dims) and all(dim is None for dim in dims)
