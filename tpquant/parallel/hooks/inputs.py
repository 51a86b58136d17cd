"""Finds the inputs of a sharded model that have to be the same on every rank."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn, strided
from torch.distributed.tensor import DTensor

from tpquant.nn import modules
from tpquant.parallel.styles.base import Site, Style, site_of
from tpquant.parallel.styles.blocks import PrepareInput, SequenceParallel
from tpquant.parallel.styles.experts import DispatchedExperts
from tpquant.parallel.styles.layers import Colwise, Rowwise
from tpquant.parallel.styles.stock import PrepareAny

Replicated = Literal["all", "first", "none"]


def replicated_inputs(model: nn.Module) -> Replicated:
    """Returns which arguments the plan takes to be whole. Where it scatters the tokens, only the first must be."""
    sites = {name: site for name, module in model.named_modules() if (site := site_of(module)) and not site.whole}
    follows_a_split = False
    for name, site in sites.items():
        if _takes_local_tokens(site.style):
            return "none"
        if not follows_a_split and (_is_unknown(site.style) or _takes_local_features(model, name, sites)):
            return "none"
        if _scatters_tokens(site.style):
            return "first"
        follows_a_split |= bool(site.layouts)
    return "all"


def _takes_local_tokens(style: Style) -> bool:
    if isinstance(style, PrepareAny):
        return any(dim is not None for dim in style.input_dims)
    if isinstance(style, Rowwise):
        return style.input_dim not in (None, -1)
    if isinstance(style, Colwise | PrepareInput):
        return style.input_dim is not None
    return isinstance(style, SequenceParallel | DispatchedExperts)


def _scatters_tokens(style: Style) -> bool:
    if isinstance(style, PrepareAny):
        moves = (*style.inputs, *dict(style.named_inputs).values(), *style.outputs)
        return any(move and move.desired is not None for move in moves)
    return getattr(style, "output_dim", None) not in (None, -1) or getattr(style, "desired_dim", None) is not None


def _is_unknown(style: Style) -> bool:
    """Whether a user wrote the style's `forward`, which may then gather its input."""
    return not type(style).forward.__module__.startswith("tpquant.")


def _takes_local_features(model: nn.Module, name: str, sites: dict[str, Site]) -> bool:
    """Whether the model's first split layer takes an input that is already split by features.

    Outside a Sequential, the colwise layer that feeds it may be defined after it.
    """
    site, parent = sites[name], modules.parent_of(name)
    if isinstance(site.module, nn.Embedding) or not isinstance(site.style, Rowwise) or site.style.input_dim is None:
        return False
    beside = (sibling.style for other, sibling in sites.items() if modules.parent_of(other) == parent)
    is_fed = any(isinstance(style, Colwise) and style.stays_split for style in beside)
    return not is_fed or isinstance(model.get_submodule(parent), nn.Sequential)


def add_values(found: dict[str, Any], name: str, value: Any) -> None:
    """Adds the numbers and plain tensors in an argument, but for cached keys and values: those are a rank's own."""
    if isinstance(value, DTensor):
        if all(placement.is_replicate() for placement in value.placements):
            found[name] = value.to_local()
    elif isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == strided and not value.is_nested
        if is_plain and not (value.is_floating_point() and _is_cache(name, value)):
            found[name] = value
    elif isinstance(value, (bool, int, float)):
        found[name] = value
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            add_values(found, f"{name}[{index}]", item)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            add_values(found, f"{name}.{key}", item)
    elif hasattr(type(value), "__dataclass_fields__"):
        for key in type(value).__dataclass_fields__:
            add_values(found, f"{name}.{key}", getattr(value, key, None))


def _is_cache(name: str, value: Tensor) -> bool:
    is_in_a_list_of_pairs = value.ndim == 4 and name.count("[") > 1
    return is_in_a_list_of_pairs or any(word in name for word in ("cache", "past", "kv"))
