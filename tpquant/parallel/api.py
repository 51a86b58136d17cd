"""The functions that shard a model: they have a plan worked out, agreed on, checked and carried out."""

from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group, Ranks, as_mesh, exchange, group_of
from tpquant.linear.stages import EXACT_AND_COMPRESSED
from tpquant.nn import fused_heads, modules
from tpquant.nn.arguments import Inputs, arguments_of
from tpquant.nn.coverage import warn_if_much_is_left
from tpquant.nn.shards import slot_groups
from tpquant.parallel import checks
from tpquant.parallel.hooks import calls, generation
from tpquant.parallel.hooks.whole_outputs import keep_outputs_whole
from tpquant.parallel.install import install_plan
from tpquant.parallel.plan.pipeline import make_plan, make_untraced_plan
from tpquant.parallel.plan.values import PlanSpec, Request, Resolved, Shapes
from tpquant.parallel.state import adapters, replicas
from tpquant.parallel.styles import Colwise, Rowwise, Style
from tpquant.tensor.queries import refuses_compress

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    mesh: Ranks = None,
    plan: PlanSpec | None = None,
    *,
    compress: bool = False,
    example_inputs: Inputs | None = None,
    expert_parallel: bool = False,
) -> M:
    """Shards a model in place, quantized or not, and returns it. Every rank calls this with the same model.

    The whole plan is checked first. If it is refused, every rank raises and the model is unchanged. Otherwise weights
    that differ between the ranks become rank 0's.
    After adding LoRA adapters to a sharded model, call this again with no plan before compiling it.

    Args:
        mesh: A 1-D device mesh or a process group, of any size. By default, all ranks.
        plan: Maps module or parameter names, with `*` for an index, to styles, which can be torch's own. "auto" finds
            one by following the model's data. By default, the model's own plan.
        compress: Sends the layers' sums as int8, for slow links. Exact formats refuse it.
        example_inputs: The arguments of a call, as a tuple or by name in a dict. With them, the outputs and gradients
            under the plan are compared with those of the whole model.
        expert_parallel: Gives each rank whole experts, and not a part of every one.
    """
    mesh = _mesh_for(model, mesh)
    group, inner = group_of(mesh), adapters.unwrapped(model)
    shapes = exchange({name: tuple(p.shape) for name, p in inner.named_parameters(remove_duplicate=False)}, group)
    with failing_together(group):
        example = None if example_inputs is None else arguments_of(example_inputs)
        planned = make_plan(Request(inner, plan, group.size, example, shapes, expert_parallel, compress))
        resolved = planned.resolved
        if compress and any(refuses_compress(parameter) for parameter in inner.parameters()):
            raise ValueError(EXACT_AND_COMPRESSED)
    if resolved.styles:  # with none, only adapters are left to do, and the ranks hold different shards already
        _check_agreement(resolved, example is not None, shapes, group)
    with replicas.first_ranks_weights(inner, mesh, skipped=resolved.presharded):
        if resolved.styles and example is not None:
            checks.check(inner, mesh, planned, example)
        if resolved.styles and group.size > 1:
            _warn_of_whole_weights(inner, resolved)
    keep_outputs_whole(inner, group, planned)
    install_plan(inner, mesh, resolved)
    calls.install(inner, group)
    if inner is not modules.unwrapped(model):
        calls.install_on_wrapper(model.base_model, inner)
    fused_heads.guard(model)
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
    plan = {
        name: style
        for name, layer in module.named_modules()
        if modules.is_linear(layer) and not modules.is_adapter_part(name)
    }
    if not plan:
        raise ValueError(f"this {type(module).__name__} has no linear layer to shard")
    resolved = make_untraced_plan(Request(module, plan, group_of(mesh).size, chunks=True)).resolved
    with replicas.first_ranks_weights(module, mesh):
        install_plan(module, mesh, resolved)
    return module


def _warn_of_whole_weights(model: nn.Module, resolved: Resolved) -> None:
    warn_if_much_is_left(
        model,
        lambda slot: slot.fqn in resolved.layouts or bool(slot_groups(slot)),
        "whole on every rank",
        'Name them in a plan, or pass "auto" with example_inputs that reach them',
    )


def _check_agreement(resolved: Resolved, has_example: bool, shapes: list[Shapes], group: Group) -> None:
    described = {name: _describe(style) for name, style in resolved.styles.items()}
    described |= {name: str(layout) for name, layout in resolved.layouts.items()}
    plans = exchange(described | {"compress": str(resolved.compress), "example_inputs": str(has_example)}, group)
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
