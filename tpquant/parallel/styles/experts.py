"""Styles for a stack of experts: each rank has a part of every expert, or some experts whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.comm.collectives import all_gather, all_sum, all_to_all, fan_out
from tpquant.comm.transport import Transfer
from tpquant.linear import TPContext
from tpquant.linear.stages import transfers_of
from tpquant.nn import experts as routing
from tpquant.nn import modules
from tpquant.nn.experts import Routing, Stacks
from tpquant.parallel.styles import dropout
from tpquant.parallel.styles.base import Site, Style
from tpquant.parallel.styles.blocks import Gather
from tpquant.parallel.styles.gathering import computes_exactly
from tpquant.parallel.styles.splitter import Splitter, balanced
from tpquant.sharding.layout import Layout, end_to_end


@dataclass(frozen=True)
class Experts(Gather):
    """Runs a stack of experts whose weights the plan splits."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        module: Any = site.module
        if not _reduces_in_down_proj(module, site.layouts):
            return super().forward(site, *args, **kwargs)
        stacks = routing.stacks_of(module, site.local)
        if _suits_transformers(module, stacks, site.layouts):
            return super().forward(site, *args, **kwargs)
        # The ranks have to reduce inside the down projection, to agree on scales and add before rounding.
        down = TPContext(site.group, site.layouts["down_proj"], splits_inputs=True, reduces=site.group.size > 1)
        routed = routing.routing_of(module, stacks.down.shape[0], args, kwargs)
        return routing.through_experts(module, routed, stacks, (site.tp_contexts[routing.up_name(module)], down))

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        if not _reduces_in_down_proj(module, layouts):
            return super()._traffic(module, layouts, tokens, model)
        stacks = routing.stacks_of(module, module.__getattr__)
        rows = tokens if _suits_transformers(module, stacks, layouts) else tokens * _slots(module, model)
        return transfers_of(stacks.down, layouts["down_proj"], rows)


@dataclass(frozen=True)
class SplitExperts(Experts):
    """Splits the hidden width of every expert."""

    def layouts(self, module: Any, splitter: Splitter) -> dict[str, Layout]:
        _check_is_stack(module)
        outputs_dim, inputs_dim = (2, 1) if modules.stores_transposed(module) else (1, 2)
        down = splitter.layout(inputs_dim, module.down_proj.shape[inputs_dim], summed=True)
        name = routing.up_name(module)
        if name == "up_proj":
            up = down._replace(dim=outputs_dim)
        elif getattr(module, "is_concatenated", True):
            up = splitter.layout(outputs_dim, 2 * down.size, parts=2)
        else:  # each gate stands beside its up
            pairs = tuple(((2 * start, 2 * stop),) for ((start, stop),) in down.ranges)
            up = Layout(outputs_dim, 2 * down.size, pairs)
        bias = {f"{name}_bias": up._replace(dim=1)} if getattr(module, "has_bias", False) else {}
        return {name: up, "down_proj": down, **bias}


@dataclass(frozen=True)
class WholeExperts(Style):
    """Expert parallelism with replicated tokens: each rank has a run of experts, and the outputs are all-reduced.

    Args:
        keeps_order: Adds up each token's experts in its own order, as exact ones always do.
    """

    keeps_order: bool = False

    def layouts(self, module: Any, splitter: Splitter) -> dict[str, Layout]:
        _check_is_stack(module)
        count, names = module.down_proj.shape[0], [routing.up_name(module), "down_proj"]
        names += [f"{name}_bias" for name in names] if getattr(module, "has_bias", False) else []
        return dict.fromkeys(names, Layout(0, count, end_to_end(balanced(count, splitter.world_size))))

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        module, group, layout = site.module, site.group, site.layouts["down_proj"]
        routed = routing.routing_of(module, layout.size, args, kwargs)
        stacks, ((first, stop),) = routing.stacks_of(module, site.local), layout.ranges[group.rank]
        local_chosen = (routed.chosen - first).masked_fill(
            (routed.chosen < first) | (routed.chosen >= stop), layout.size
        )
        slots = routing.slot_outputs(module, fan_out(routed.tokens, group), local_chosen, stacks)
        if routed.weights is None or self._combines_in_order(module):
            return routing.combined(module, all_sum(slots, group), routed)  # adding the others' zeros rounds nothing
        return all_sum(routing.combined(module, slots, routed._replace(weights=fan_out(routed.weights, group))), group)

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        down = routing.stacks_of(module, module.__getattr__).down
        sends_each_slot = modules.takes_every_token(module) or self._combines_in_order(module)
        return [Transfer("sum", down.dtype, tokens * (_slots(module, model) if sends_each_slot else 1) * down.shape[1])]

    def _combines_in_order(self, module: Any) -> bool:
        """Whether the ranks exchange each slot's output. Each token's sum is less to send, but rounds another way."""
        return self.keeps_order or computes_exactly(module) or getattr(module, "has_post_expert_norm", False)


@dataclass(frozen=True)
class DispatchedExperts(WholeExperts):
    """Expert parallelism with all-to-all: each rank has other tokens, which travel to their experts and back."""

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        module, layout = site.module, site.layouts["down_proj"]
        routed = routing.routing_of(module, layout.size, *dropout.without_marks((args, kwargs)))
        return routing.combined(module, _dispatched(site, routed, routing.stacks_of(module, site.local)), routed)

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        down = routing.stacks_of(module, module.__getattr__).down
        slots = tokens * model.config.get_text_config().num_experts_per_tok
        one_way = Transfer("all_to_all", down.dtype, slots * down.shape[1])
        return [Transfer("all_gather", torch.int64, down.shape[0]), one_way, one_way]


def _dispatched(site: Site, routed: Routing, stacks: Stacks) -> Tensor:
    group, layout = site.group, site.layouts["down_proj"]
    experts, order = routed.chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(layout.size + 1, device=experts.device))
    counts = all_gather(ends.diff().unsqueeze(0), 0, [1] * group.size, group)  # by rank and expert
    by_holder = counts.split(layout.sizes, 1)
    traffic = torch.stack([held.sum(1) for held in by_holder], 1).tolist()  # by sender and receiver
    sent, received = traffic[group.rank], [row[group.rank] for row in traffic]
    for count in (*sent, *received):
        torch_private.assume(count >= 0)

    outgoing = routed.tokens[order[: sum(sent)] // routed.chosen.shape[-1]]
    arrived = all_to_all(outgoing, sent, received, group)
    local_experts = torch.arange(layout.sizes[group.rank], device=experts.device).repeat(group.size)
    chosen = local_experts.repeat_interleave(by_holder[group.rank].flatten(), output_size=sum(received))
    results = routing.slot_outputs(site.module, arrived, chosen.unsqueeze(1), stacks)
    returned = all_to_all(results, received, sent, group)
    return returned.new_zeros((len(order), returned.shape[1])).index_copy(0, order[: sum(sent)], returned)


def _reduces_in_down_proj(experts: Any, layouts: dict[str, Layout]) -> bool:
    if not (modules.is_experts(experts) and routing.up_name(experts) in layouts and "down_proj" in layouts):
        return False
    return layouts["down_proj"].dim == (1 if modules.stores_transposed(experts) else 2)


def _suits_transformers(module: Any, stacks: Stacks, layouts: dict[str, Layout]) -> bool:
    """Whether transformers' float kernels can run a shard. They need no bias, and rows of a multiple of 16 bytes."""
    is_aligned = all(size and size * stacks.down.dtype.itemsize % 16 == 0 for size in layouts["down_proj"].sizes)
    return is_aligned and modules.is_gated_experts(module) and routing.are_plain_floats(module, stacks)


def _slots(module: Any, model: Any) -> int:
    """Returns how many rows the experts make of a token."""
    if modules.takes_every_token(module):
        return module.down_proj.shape[0]
    config = getattr(module, "config", model.config).get_text_config()
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")
    return next((count for name in names if type(count := getattr(config, name, None)) is int), 1)


def _check_is_stack(module: nn.Module) -> None:
    if not modules.is_experts(module):
        raise TypeError(f"it takes one of transformers' stacks of experts, not a {type(module).__name__}")
