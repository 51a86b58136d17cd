"""What a model's own plan would have each rank hold and send, worked out on the meta device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tpquant._support import modules
from tpquant.comm.transport import Transfer
from tpquant.parallel.plan import resolve
from tpquant.parallel.splitter import Splitter
from tpquant.parallel.styles import Colwise, Rowwise, Style
from tpquant.parallel.styles.base import Share
from tpquant.parallel.styles.blocks import Gather
from tpquant.sharding.layout import Layout, take
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.quantized import stored_bytes
from tpquant.tensor.summed_linear import transfers_of


class Costs(NamedTuple):
    layouts: dict[str, Layout]
    bytes_per_rank: list[int]
    transfers: dict[int, list[Transfer]]  # of a forward pass, by its number of tokens; the most that a rank puts in


def costs_of(model: Any, world_size: int, token_counts: Sequence[int] = (1,)) -> Costs:
    resolved = resolve(model, None, Splitter(world_size))
    totals = [0] * world_size
    known: dict[Any, list[int]] = {}  # most layers are alike
    for name, parameter in model.named_parameters():
        layout = resolved.layouts.get(name)
        key = (layout, parameter.shape, parameter.dtype, stored_bytes(parameter))
        if key not in known:
            parts = [take(parameter, layout.dim, own) for own in layout.ranges] if layout else [parameter] * world_size
            known[key] = [stored_bytes(part) for part in parts]
        totals = [total + part for total, part in zip(totals, known[key])]
    styles = resolved.styles if world_size > 1 else {}
    transfers = {
        tokens: [sent for name in styles for sent in _transfers(model, name, styles[name], resolved.layouts, tokens)]
        for tokens in token_counts
    }
    return Costs(resolved.layouts, totals, transfers)


def _transfers(model: Any, name: str, style: Style, layouts: dict[str, Layout], tokens: int) -> list[Transfer]:
    module = model.get_submodule(name)
    if isinstance(style, Gather):
        config, down = model.config.get_text_config(), getattr(module, "down_proj", None)
        if modules.is_gated_experts(module) and isinstance(down, QuantizedTensor):
            return _summed(down, layouts[modules.join(name, "down_proj")], tokens * config.num_experts_per_tok)
        return [Transfer("sum", model.dtype, tokens * config.hidden_size)]
    if not isinstance(style, Colwise | Rowwise) or style.local:
        return []
    weight, layout = module.weight, layouts[modules.join(name, "weight")]
    if isinstance(style, Colwise):
        return [Transfer("all_gather", weight.dtype, tokens * max(layout.sizes))] if style.output_dim is None else []
    if isinstance(module, nn.Embedding):
        return [Transfer("sum", weight.dtype, tokens * weight.shape[1])]
    return _summed(weight.t() if modules.stores_transposed(module) else weight, layout, tokens)


def _summed(weight: Tensor, layout: Layout, tokens: int) -> list[Transfer]:
    return transfers_of(weight, Share(layout, 0).split, tokens, len(layout.ranges))
