"""The step that counts what a plan would have each rank hold and send. It works on the meta device."""

import dataclasses
from typing import Any

from torch import nn

from tpquant.comm.transport import Transfer
from tpquant.nn import modules
from tpquant.parallel.plan.values import Costs, Plan
from tpquant.parallel.state import adapters
from tpquant.sharding.layout import take
from tpquant.tensor.queries import stored_bytes

# The trace's memory grows with these, and a config can state any. They are far above any real model's.
_WIDEST_LAYER = 1 << 19
_LARGEST_VOCABULARY = 1 << 22
_MOST_INPUTS = 1 << 26  # of all layers together
_MOST_BUFFER_BYTES = 1 << 29


def cost(plan: Plan) -> Plan:
    """Adds `costs`, if the request has token counts."""
    if not plan.request.token_counts:
        return plan
    model, world_size, resolved = plan.request.model, plan.request.world_size, plan.resolved
    totals = [0] * world_size
    known: dict[Any, list[int]] = {}  # most layers are alike
    for name, parameter in model.named_parameters():
        layout = resolved.layouts.get(name)
        key = (layout, parameter.shape, parameter.dtype, stored_bytes(parameter))
        if key not in known:
            parts = (
                [take(parameter, layout.dim, held) for held in layout.ranges] if layout else [parameter] * world_size
            )
            known[key] = [stored_bytes(part) for part in parts]
        totals = [total + part for total, part in zip(totals, known[key])]
    transfers: dict[int, list[Transfer]] = {tokens: [] for tokens in plan.request.token_counts}
    for name, style in resolved.styles.items() if world_size > 1 else ():
        module = model.get_submodule(name)
        layouts, parent = resolved.layouts_of(name, module), model.get_submodule(modules.parent_of(name))
        for tokens in transfers:
            transfers[tokens] += style._traffic(module, layouts, tokens, model)
            if getattr(parent, adapters.BASE, None) is module:
                transfers[tokens] += adapters.traffic(parent, style, layouts, tokens, model)
    return dataclasses.replace(plan, costs=Costs(totals, transfers))


def refuse_absurd_sizes(model: Any) -> None:
    """Raises if a transformers model that was built from a config alone is too large to trace."""
    vocabulary, inputs = getattr(model.get_output_embeddings(), "out_features", 0), 0
    if vocabulary > _LARGEST_VOCABULARY:
        raise ValueError(f"the config has a vocabulary of {vocabulary:,}, which is too large to plan for")
    for slot, *_ in modules.slots_by_parameter(model):
        shape = slot.get().shape
        has_row_for_each_token = isinstance(slot.module, nn.Embedding) or shape[:1] == (vocabulary,)
        if max(shape[has_row_for_each_token:], default=0) > _WIDEST_LAYER:
            raise ValueError(f"the config gives {slot.fqn} the shape {list(shape)}, which is too large to plan for")
        inputs += shape[-1] if len(shape) > 1 else 0
    if inputs > _MOST_INPUTS:
        raise ValueError(f"the config gives the layers {inputs:,} inputs in all, which is too many to plan for")
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > _MOST_BUFFER_BYTES:
        raise ValueError(f"the config asks for {size:,} bytes of buffers, which is too much to plan for")
