"""What a model's own plan would have each rank hold and send, worked out on the meta device."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from tpquant import modules
from tpquant.layout import Layout, take
from tpquant.parallel.plan import resolve
from tpquant.parallel.splitter import Splitter
from tpquant.parallel.styles import Colwise, Rowwise, Style
from tpquant.parallel.styles.base import Share
from tpquant.parallel.styles.blocks import Gather
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.quantized import stored_bytes
from tpquant.tensor.summed_linear import bytes_per_token


class Costs(NamedTuple):
    layouts: dict[str, Layout]
    bytes_per_rank: list[int]
    transfers: list[int]  # for one token: the most bytes that a rank contributes to each collective


def costs_of(model: Any, world_size: int) -> Costs:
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
    transfers = [
        size
        for name, style in resolved.styles.items()
        for size in _transfers(model.get_submodule(name), name, style, resolved.layouts, model)
    ]
    return Costs(resolved.layouts, totals, transfers if world_size > 1 else [])


def _transfers(module: Any, name: str, style: Style, layouts: dict[str, Layout], model: Any) -> list[int]:
    if isinstance(style, Gather):
        config, down = model.config.get_text_config(), getattr(module, "down_proj", None)
        if modules.is_gated_experts(module) and isinstance(down, QuantizedTensor):
            sizes = _summed(down, layouts[modules.join(name, "down_proj")])
            return [size * config.num_experts_per_tok for size in sizes]
        return [config.hidden_size * model.dtype.itemsize]
    if not isinstance(style, Colwise | Rowwise) or style.local:
        return []
    weight, layout = module.weight, layouts[modules.join(name, "weight")]
    if isinstance(style, Colwise):
        return [max(layout.sizes) * weight.itemsize] if style.output_dim is None else []
    if isinstance(module, nn.Embedding):
        return [weight.shape[1] * weight.itemsize]
    return _summed(weight.t() if modules.stores_transposed(module) else weight, layout)


def _summed(weight: Tensor, layout: Layout) -> list[int]:
    return bytes_per_token(weight, Share(layout, 0).split)
