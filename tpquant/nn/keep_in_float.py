"""Finds the modules that should keep their floats: routers, and those that a model says it keeps in float32."""

from torch import nn

from tpquant.nn import modules

_ROUTER_NAMES = ("router", "gate", "gating", "shared_expert_gate")


def modules_kept_in_float(model: nn.Module) -> set[str]:
    """Returns the names of the modules that should keep their floats, and of all inside them."""
    roots = routers(model)
    for prefix, owner in model.named_modules():
        kept = [*_listed(owner, "_keep_in_fp32_modules"), *_listed(owner, "_keep_in_fp32_modules_strict")]
        for name, _ in owner.named_modules(prefix=prefix) if kept else ():
            if any(f".{part}." in f".{modules.plain_name(name)}.weight." for part in kept):
                roots.add(name)
    return _with_all_inside(model, roots)


def routers(model: nn.Module) -> set[str]:
    """Returns the names of the routers. Rounding one sends tokens to other experts, and saves little."""
    found = set()
    for prefix, module in model.named_modules():
        children = dict(module.named_children())
        if is_router_class(module):
            found.add(prefix)
        elif any(name.endswith("experts") or modules.is_experts(child) for name, child in children.items()):
            found |= {modules.join(prefix, name) for name in children if name in _ROUTER_NAMES}
    return _with_all_inside(model, found)


def is_router_class(module: nn.Module) -> bool:
    has_experts = any(name.endswith("experts") for name, _ in module.named_children())
    return type(module).__name__.endswith(("Router", "Gating")) and not has_experts


def _listed(module: nn.Module, attribute: str) -> list[str]:
    return list(getattr(module, attribute, None) or ())


def _with_all_inside(model: nn.Module, roots: set[str]) -> set[str]:
    return {name for root in roots for name, _ in model.get_submodule(root).named_modules(prefix=root)}
