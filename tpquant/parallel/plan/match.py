"""Reads a plan: gives each module and parameter that it names a style."""

import contextlib
import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ParallelStyle

from tpquant.nn import modules
from tpquant.nn.modules import is_layer, parent_of
from tpquant.parallel import styles
from tpquant.parallel.state import adapters
from tpquant.parallel.styles.attention import MultiheadAttention, is_stock_attention
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.experts import DispatchedExperts, Experts, WholeExperts
from tpquant.parallel.styles.layers import Colwise, LayerStyle, Rowwise

Plan = Mapping[str, str | Style | ParallelStyle] | ParallelStyle | str
GATHERED_COLWISE, WHOLE_ROWWISE = Colwise(output_layouts=Replicate()), Rowwise(input_layouts=Replicate())
# transformers gives experts' weights one of these and their module another. The later one here holds.
_EXPERT_STYLES = (Experts, WholeExperts, DispatchedExperts)


@dataclass
class Matched:
    """All names are full names in the model."""

    modules: dict[str, Style] = field(default_factory=dict)
    parameters: dict[str, LayerStyle] = field(default_factory=dict)

    def forget(self, name: str) -> None:
        """Takes away the styles of a module and of its own parameters."""
        self.modules.pop(name, None)
        self.parameters = {own: style for own, style in self.parameters.items() if parent_of(own) != name}


def match(model: nn.Module, entries: Mapping[str, Any], is_own: bool) -> Matched:
    """A model's own plan also covers modules that only some of its sizes have, and its first word on one holds."""
    module_names = dict(model.named_modules(remove_duplicate=False))
    inner = [name for name, module in module_names.items() if modules.unwrapped(module) is module]
    names = {name: modules.plain_name(name) for name in [*inner, *dict(model.named_parameters(remove_duplicate=False))]}
    found: dict[str, Style] = {}
    for key, value in entries.items():
        if not isinstance(key, str):
            raise TypeError(f"a plan's keys are names of modules or parameters; got {key!r}")
        pattern = re.compile(re.escape(modules.plain_name(key)).replace(r"\*", "[^.]+"))
        hits = [name for name, plain in names.items() if pattern.fullmatch(plain)]
        if not hits and not is_own:
            close = difflib.get_close_matches(key, set(map(modules.kind_of, names.values())), 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"plan key {key!r} matches no module or parameter of {type(model).__name__}{hint}")
        for hit in hits:
            with blaming(key, None):
                name, style = _holder(hit, styles.lookup(value), module_names)
            if type(style) in _EXPERT_STYLES and type(found.get(name)) in _EXPERT_STYLES:
                found[name] = max(style, found[name], key=lambda own: _EXPERT_STYLES.index(type(own)))
            elif found.setdefault(name, style) != style and not is_own:
                raise ValueError(f"plan key {key!r} gives {name} a second style")
    return _sorted_out(model, found, module_names)


def _holder(name: str, style: Style, module_names: Mapping[str, nn.Module]) -> tuple[str, Style]:
    """Some modules are split as one, whichever part of them a plan names."""
    parent = module_names.get(parent_of(name))
    if name not in module_names and (
        isinstance(style, WholeExperts) or (isinstance(style, LayerStyle) and is_layer(parent))
    ):
        name, parent = parent_of(name), module_names.get(parent_of(parent_of(name)))
    if not isinstance(style, LayerStyle):
        return name, style
    if name in module_names and is_stock_attention(module_names[name]):
        return name, MultiheadAttention()
    if name and parent is not None and is_stock_attention(parent) and name not in module_names:
        return parent_of(name), MultiheadAttention()
    return modules.join(name, adapters.BASE) if adapters.is_wrapper(module_names.get(name)) else name, style


def _sorted_out(model: nn.Module, found: dict[str, Style], module_names: Mapping[str, nn.Module]) -> Matched:
    matched = Matched()
    first_names = {id(module): name for name, module in model.named_modules()}
    for name, style in found.items():
        if name in module_names:
            if matched.modules.setdefault(first_names[id(module_names[name])], style) != style:
                raise ValueError(f"{name} is a module that the plan gives another style under another name")
        elif isinstance(style, LayerStyle):
            matched.parameters[name] = style
        elif type(style) is not Style:
            raise ValueError(f"{name} is a parameter, but {type(style).__name__} is a style for modules")
    return matched


def style_attention_outputs(model: nn.Module, matched: Matched) -> None:
    """`nn.MultiheadAttention` never calls its `out_proj`, so the two are split together or not at all."""
    for name, module in model.named_modules():
        out_proj = modules.join(name, "out_proj")
        if is_stock_attention(module) and isinstance(matched.modules.get(out_proj), LayerStyle):
            if not isinstance(matched.modules[out_proj], Rowwise):
                raise ValueError(f"{out_proj} follows the heads of its attention, so it can only be rowwise")
            if not isinstance(matched.modules.setdefault(name, MultiheadAttention()), MultiheadAttention):
                raise ValueError(f"{out_proj} is split, so {name} needs the style multihead_attention")
        if isinstance(matched.modules.get(name), MultiheadAttention) and is_stock_attention(module):
            matched.modules.setdefault(out_proj, Rowwise())


def style_tied_layers(model: nn.Module, matched: Matched) -> None:
    """A layer that shares its weight with a split one is split the same way, and keeps its whole output."""
    by_module = matched.modules
    for slots in modules.slots_by_parameter(model):
        layers = {parent_of(slot.fqn): slot.module for slot in slots if slot.attribute == "weight"}
        styled = [(style, layers[name]) for name in layers if isinstance(style := by_module.get(name), LayerStyle)]
        for name, module in layers.items():
            if styled and name not in by_module and is_layer(module):
                dim = styled[0][0].weight_dim(styled[0][1])
                whole = GATHERED_COLWISE, WHOLE_ROWWISE
                by_module[name] = next(style for style in whole if style.weight_dim(module) == dim)


def as_plan(model: nn.Module, matched: Matched) -> dict[str, str]:
    """The shortest spelling: a name has `*` for its indices where all such modules have one style."""
    named = {modules.plain_name(name): style for name, style in (matched.modules | matched.parameters).items()}
    everything = [*dict(model.named_modules()), *dict(model.named_parameters(remove_duplicate=False))]
    by_kind = defaultdict(list)
    for name in dict.fromkeys(map(modules.plain_name, everything)):
        by_kind[modules.kind_of(name)].append(name)
    plan: dict[str, str] = {}
    for kind, names in by_kind.items():
        own = {name: styles.name_of(named[name]) for name in names if name in named}
        # A `*` would also match a module that has a name in that place.
        pattern = re.compile(re.escape(kind).replace(r"\*", "[^.]+"))
        is_uniform = len(own) == len(names) > 1 and len(set(own.values())) == 1
        is_uniform = is_uniform and not any(pattern.fullmatch(other) for other in by_kind if other != kind)
        plan |= {kind: own[names[0]]} if is_uniform else own
    return plan


@contextlib.contextmanager
def blaming(name: str, style: Style | None) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        what = f"cannot apply {type(style).__name__} to" if style else "plan entry for"
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what} {name or 'the model'}: {error}") from None
