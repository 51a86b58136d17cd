"""The steps that read a spec: they give a style to each module and parameter that it names or implies."""

import dataclasses
import difflib
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from tpquant._support import torch_private
from tpquant.nn import modules
from tpquant.nn.modules import is_layer, parent_of
from tpquant.parallel import styles
from tpquant.parallel.plan.common import GATHERED_COLWISE, WHOLE_ROWWISE, blaming
from tpquant.parallel.plan.declared import declared_plan
from tpquant.parallel.plan.trace.graph import has_computed_weights
from tpquant.parallel.plan.values import AUTO, Plan, Request
from tpquant.parallel.state import adapters
from tpquant.parallel.styles.attention import MultiheadAttention, is_stock_attention
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.blocks import PrepareInput, SequenceParallel
from tpquant.parallel.styles.experts import DispatchedExperts, Experts, SplitExperts, WholeExperts
from tpquant.parallel.styles.layers import Colwise, LayerStyle, Rowwise
from tpquant.parallel.styles.stock import PrepareAny

# transformers gives experts' weights one of these and their module another. The later one here holds.
_EXPERT_STYLES = (Experts, WholeExperts, DispatchedExperts)


def match(plan: Plan) -> Plan:
    """Adds the styles that the spec names, and those of stacked experts."""
    request, model = plan.request, plan.request.model
    plan = dataclasses.replace(
        plan, modules=dict(model.named_modules()), slots=tuple(modules.slots_by_parameter(model))
    )
    entries = _entries(request)
    module_names = dict(model.named_modules(remove_duplicate=False)) if entries else {}
    by_module, by_parameter = _sorted_out(plan, _named_styles(request, entries, module_names), module_names)
    names_pairs = any(isinstance(style, Colwise) and style.stays_split for style in by_module.values())
    plan = dataclasses.replace(plan, styles=by_module, parameter_styles=by_parameter, names_pairs=names_pairs)
    plan = _with_expert_styles(plan)
    if not request.finds:
        _refuse_computed_weights(plan)
    return plan


def style_dependent_layers(plan: Plan) -> Plan:
    """Adds the styles that follow from others."""
    return _with_tied_layers(_with_attention_outputs(plan))


def _entries(request: Request) -> Mapping[str, Any]:
    spec = request.spec
    if spec is None:
        return declared_plan(request.model)
    if isinstance(spec, ParallelStyle):  # as `parallelize_module` takes one for the module itself
        return {"": spec}
    if isinstance(spec, Mapping) or spec == AUTO:
        return spec if isinstance(spec, Mapping) else {}
    given = repr(spec) if isinstance(spec, str) else type(spec).__name__
    raise TypeError(f'a plan is a dict from names to styles, or "auto"; got {given}')


def _named_styles(
    request: Request, entries: Mapping[str, Any], module_names: Mapping[str, nn.Module]
) -> dict[str, Style]:
    """Returns the style of each name that a key matches.

    A model's own plan also covers modules that only some of its sizes have, and its first word on one holds.
    """
    model = request.model
    inner = [name for name, module in module_names.items() if modules.unwrapped(module) is module]
    parameters = (
        modules.join(name, key)
        for name, module in module_names.items()
        for key, parameter in torch_private.own_parameters(module).items()
        if parameter is not None
    )
    names = {name: modules.plain_name(name) for name in (*inner, *parameters)}
    found: dict[str, Style] = {}
    for key, value in entries.items():
        if not isinstance(key, str):
            raise TypeError(f"a plan's keys are names of modules or parameters; got {key!r}")
        plain_key = modules.plain_name(key)
        pattern, ending = re.compile(re.escape(plain_key).replace(r"\*", "[^.]+")), plain_key.rpartition("*")[2]
        hits = [name for name, plain in names.items() if plain.endswith(ending) and pattern.fullmatch(plain)]
        if not hits and request.is_written:
            close = difflib.get_close_matches(key, set(map(modules.kind_of, names.values())), 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"plan key {key!r} matches no module or parameter of {type(model).__name__}{hint}")
        with blaming(key, None):
            looked_up = styles.lookup(value) if hits else Style()
        for hit in hits:
            name, style = _holder(hit, looked_up, module_names)
            if type(style) in _EXPERT_STYLES and type(found.get(name)) in _EXPERT_STYLES:
                found[name] = max(style, found[name], key=lambda option: _EXPERT_STYLES.index(type(option)))
            elif found.setdefault(name, style) != style and request.is_written:
                raise ValueError(f"plan key {key!r} gives {name} a second style")
    return found


def _holder(name: str, style: Style, module_names: Mapping[str, nn.Module]) -> tuple[str, Style]:
    """Returns the name that takes this style, and its style. Some modules are split as one, whichever part is named."""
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


def _sorted_out(
    plan: Plan, found: dict[str, Style], module_names: Mapping[str, nn.Module]
) -> tuple[dict[str, Style], dict[str, LayerStyle]]:
    """Returns the styles of modules, and those of parameters."""
    by_module, by_parameter = dict[str, Style](), dict[str, LayerStyle]()
    first_names = {id(module): name for name, module in plan.modules.items()}
    for name, style in found.items():
        if name in module_names:
            if by_module.setdefault(first_names[id(module_names[name])], style) != style:
                raise ValueError(f"{name} is a module that the plan gives another style under another name")
        elif isinstance(style, LayerStyle):
            by_parameter[name] = style
        elif type(style) is not Style:
            raise ValueError(f"{name} is a parameter, but {type(style).__name__} is a style for modules")
    return by_module, by_parameter


def _with_expert_styles(plan: Plan) -> Plan:
    model, expert_parallel, splits_all = plan.request.model, plan.request.expert_parallel, not plan.request.is_written
    stacks = [name for name, module in plan.modules.items() if modules.is_experts(module)]
    if expert_parallel and not stacks:
        raise ValueError(
            f"expert_parallel needs transformers' stacked experts, and this {type(model).__name__} has none"
        )
    # With nothing else split, the ranks have no reason to hold the same tokens.
    is_alone = not splits_all and all(
        any(modules.is_within(name, stack) for stack in stacks) for name in (*plan.styles, *plan.parameter_styles)
    )
    added: dict[str, Style] = {}
    for name in stacks if expert_parallel or splits_all else ():
        if not expert_parallel:
            added[name] = SplitExperts()
        elif not isinstance(plan.styles.get(name), WholeExperts):
            added[name] = DispatchedExperts() if is_alone or _sees_local_tokens(name, plan.styles) else WholeExperts()
    replaced = {inner for name in added for inner, _ in model.get_submodule(name).named_modules(prefix=name)}
    by_module = {name: style for name, style in plan.styles.items() if name not in replaced}
    by_parameter = {name: style for name, style in plan.parameter_styles.items() if parent_of(name) not in replaced}
    return dataclasses.replace(plan, styles=by_module | added, parameter_styles=by_parameter)


def _sees_local_tokens(name: str, by_module: Mapping[str, Style]) -> bool:
    """Whether the plan is sequence-parallel, and no block around this module gathers the tokens."""
    around = (style for block, style in by_module.items() if modules.is_within(name, block))
    is_gathered = any(isinstance(style, PrepareInput | PrepareAny) for style in around)
    return not is_gathered and any(isinstance(style, SequenceParallel) for style in by_module.values())


def _refuse_computed_weights(plan: Plan) -> None:
    for name, style in plan.styles.items():
        is_split = isinstance(style, LayerStyle | MultiheadAttention)
        if is_split and has_computed_weights(plan.modules[name]):
            raise ValueError(
                f"{name or 'the model'} computes its weight or bias from other parameters, as under weight_norm, "
                "spectral_norm, prune or parametrize, so it cannot be split. "
                "Leave it out of the plan, or remove that first"
            )


def _with_attention_outputs(plan: Plan) -> Plan:
    """Splits an `nn.MultiheadAttention` and its `out_proj` together, since the one never calls the other."""
    by_module = dict(plan.styles)
    for name in (name for name, module in plan.modules.items() if is_stock_attention(module)):
        out_proj = modules.join(name, "out_proj")
        if isinstance(by_module.get(out_proj), LayerStyle):
            if not isinstance(by_module[out_proj], Rowwise):
                raise ValueError(f"{out_proj} follows the heads of its attention, so it can only be rowwise")
            if not isinstance(by_module.setdefault(name, MultiheadAttention()), MultiheadAttention):
                raise ValueError(f"{out_proj} is split, so {name} needs the style multihead_attention")
        if isinstance(by_module.get(name), MultiheadAttention):
            by_module.setdefault(out_proj, Rowwise())
    return dataclasses.replace(plan, styles=by_module)


def _with_tied_layers(plan: Plan) -> Plan:
    """Splits a layer that shares its weight with a split one in the same way. It keeps its whole output."""
    by_module = dict(plan.styles)
    for slots in (slots for slots in plan.slots if len(slots) > 1):
        layers = {parent_of(slot.fqn): slot.module for slot in slots if slot.attribute == "weight"}
        styled = [(style, layers[name]) for name in layers if isinstance(style := by_module.get(name), LayerStyle)]
        for name, module in layers.items():
            if styled and name not in by_module and is_layer(module):
                dim = styled[0][0].weight_dim(styled[0][1])
                whole = GATHERED_COLWISE, WHOLE_ROWWISE
                by_module[name] = next(style for style in whole if style.weight_dim(module) == dim)
    return dataclasses.replace(plan, styles=by_module)


def as_spec(plan: Plan) -> dict[str, str]:
    """Returns the plan as a user would write it. A name has `*` for an index where all such have one style."""
    model = plan.request.model
    named = {modules.plain_name(name): style for name, style in {**plan.styles, **plan.parameter_styles}.items()}
    everything = [*dict(model.named_modules()), *dict(model.named_parameters(remove_duplicate=False))]
    by_kind = defaultdict(list)
    for name in dict.fromkeys(map(modules.plain_name, everything)):
        by_kind[modules.kind_of(name)].append(name)
    spec: dict[str, str] = {}
    for kind, names in by_kind.items():
        entries = {name: styles.name_of(named[name]) for name in names if name in named}
        # A `*` would also match a module that has a name in that place.
        pattern = re.compile(re.escape(kind).replace(r"\*", "[^.]+"))
        is_uniform = len(entries) == len(names) > 1 and len(set(entries.values())) == 1
        is_uniform = is_uniform and not any(pattern.fullmatch(other) for other in by_kind if other != kind)
        spec |= {kind: entries[names[0]]} if is_uniform else entries
    return spec
