"""Has peft's LoRA adapters follow the layers that they wrap.

An adapter stays whole on every rank, so peft saves and loads it as ever, at any world size. Each rank computes
with its part of it, and the ranks add up their gradients.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.comm.transport import Transfer
from tpquant.nn import modules
from tpquant.nn.state import state_of, update_state
from tpquant.parallel.styles import activations
from tpquant.parallel.styles.base import Site, Style, install, site_of
from tpquant.parallel.styles.blocks import SummedGradients
from tpquant.parallel.styles.gathering import GatheringRowwise, computes_exactly, gathering
from tpquant.parallel.styles.layers import LayerStyle
from tpquant.sharding.layout import Layout

BASE = "base_layer"


def unwrapped(model: Any) -> nn.Module:
    """Returns the model inside a PeftModel, which is the one that a plan's names refer to."""
    model = modules.unwrapped(model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_wrapper(module: nn.Module | None) -> bool:
    return module is not None and BASE in dict(module.named_children())


def check(name: str, wrapper: Any, style: Style, layout: Layout | None) -> None:
    """Raises unless the wrapper's adapters can follow this style and layout of its base layer's weight."""
    if not isinstance(style, LayerStyle) or layout is None:
        return
    if not (modules.is_linear(wrapper.base_layer) and hasattr(wrapper, "lora_A")) or wrapper.lora_variant:
        raise NotImplementedError(
            f"{name} has an adapter other than plain LoRA on a linear layer, so no plan can take it, even for one "
            "rank. Merge the adapter, or load the model with no mesh"
        )
    splits_rank = (style.input_dim if style.splits_outputs else style.output_dim) == -1
    repeats_bias = (
        style.local and not style.splits_outputs and any(up.bias is not None for up in wrapper.lora_B.values())
    )
    if splits_rank or repeats_bias or style.use_local_output is False:
        raise NotImplementedError(f"{name} has a LoRA adapter, which cannot follow {style}")
    for split in (wrapper.lora_B if style.splits_outputs else wrapper.lora_A).values():
        if split.weight.shape[style.weight_dim(split)] != layout.size:
            raise ValueError(f"the adapter of {name} was sized for one shard; add it before the model is sharded")


def check_adapted_parameters(model: nn.Module, is_split: Callable[[nn.Module], bool]) -> None:
    """Raises if a module that is split has an adapter which peft adds to a whole parameter, as on stacked experts."""
    wrappers: dict[str, Any] = {name: module for name, module in model.named_modules() if is_wrapper(module)}
    for name, wrapper in wrappers.items():
        if hasattr(wrapper, "parameter_name") and is_split(wrapper.get_base_layer()):
            raise NotImplementedError(
                f"{name} is split, and has an adapter on its parameter {wrapper.parameter_name}, which must be whole. "
                "Use one rank, merge the adapter first, or adapt only linear layers, by name: peft's "
                '"all-linear" takes in stacked experts'
            )


def split_width(style: Style, layouts: dict[str, Layout]) -> Layout:
    """Returns the layout of a layer's split outputs, or of the inputs of a rowwise one."""
    return style.inputs if isinstance(style, GatheringRowwise) else layouts["weight"]


def _split_matrices(wrapper: Any, style: Any, layout: Layout) -> dict[str, tuple[nn.Module, Style, dict[str, Layout]]]:
    """Returns each adapter's matrix that meets the layer's split width, with its style and layouts."""
    # An adapter's floats are not added across the ranks where its layer's are not.
    is_exact = isinstance(style, GatheringRowwise) or computes_exactly(wrapper.base_layer)
    gathers = is_exact and not style.splits_outputs and not style.local
    found: dict[str, tuple[nn.Module, Style, dict[str, Layout]]] = {}
    for key, matrix in (wrapper.lora_B if style.splits_outputs else wrapper.lora_A).items():
        layouts = {name: layout._replace(dim=style.weight_dim(matrix)) for name, _ in matrix.named_parameters()}
        found[key] = (matrix, gathering(style, layout), {}) if gathers else (matrix, style, layouts)
    return found


def traffic(wrapper: Any, style: Style, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
    """Returns what a rank sends for the active adapters of a layer with this style and these layouts."""
    if not (isinstance(style, LayerStyle) and hasattr(wrapper, "lora_A")):
        return []
    matrices = _split_matrices(wrapper, style, split_width(style, layouts))
    active = [matrices[key] for key in wrapper.active_adapters if key in matrices]
    return [sent for matrix, its_style, its in active for sent in its_style._traffic(matrix, its, tokens, model)]


def pending(model: nn.Module) -> Iterator[tuple[str, Any, Site]]:
    """Yields the wrappers of split layers that have an adapter which does not follow yet."""
    for name, wrapper in model.named_modules():
        site = site_of(wrapper.get_submodule(BASE)) if is_wrapper(wrapper) else None
        if site and isinstance(site.style, LayerStyle):
            adapters = getattr(wrapper, "lora_A", {}).values()
            if not adapters or not all(map(site_of, adapters)):
                yield name, wrapper, site


def follow_at_first_use(model: nn.Module) -> None:
    """Has adapters that are added to a sharded model follow at their first call, which all ranks are sure to make."""
    for name, wrapper, _ in pending(model):
        handle = wrapper.register_forward_pre_hook(functools.partial(follow_now, name))
        update_state(wrapper, adapter_hooks=(*state_of(wrapper).adapter_hooks, handle))


def follow_waiting(model: nn.Module) -> None:
    """Does now what `follow_at_first_use` left to the next forward pass. Every rank calls it."""
    for name, module in model.named_modules():
        if state_of(module).adapter_hooks:
            follow_now(name, module, ())


def follow_now(name: str, wrapper: Any, inputs: Any) -> None:
    if torch.compiler.is_compiling():
        if not _looks_whole(state_of(wrapper.base_layer).site.style):
            raise RuntimeError(f"{name} has a new adapter; call tpquant.parallelize(model, mesh) before compiling")
        return
    for _, _, base in pending(wrapper):
        if hasattr(wrapper, "lora_A") or not _looks_whole(base.style):
            check(name, wrapper, base.style, split_width(base.style, base.layouts))
            follow(name, wrapper, base)
    _stop_waiting(wrapper)


def _looks_whole(style: Any) -> bool:
    """Whether a layer's input and output are both replicated, so that any kind of adapter works beside it."""
    return style.input_dim is None and style.output_dim is None


def _stop_waiting(wrapper: nn.Module) -> None:
    for handle in state_of(wrapper).adapter_hooks:
        handle.remove()
    update_state(wrapper, adapter_hooks=())


def follow(name: str, wrapper: Any, base: Site) -> None:
    _stop_waiting(wrapper)
    style: Any = base.style
    layout = split_width(style, base.layouts)
    matrices = _split_matrices(wrapper, style, layout)
    # The unsplit matrix sees different data on each rank if tokens are split or sums are left partial.
    differs = style.input_dim is not None if style.splits_outputs else style.output_dim is not None or style.local

    def apply(module: nn.Module, style: Style, layouts: dict[str, Layout]) -> None:
        install(Site(f"the adapter of {name}", module, style, base.mesh, layouts, base.context, whole=True))

    for key, down in wrapper.lora_A.items():
        if site_of(down):
            continue
        up, dropout = wrapper.lora_B[key], wrapper.lora_dropout[key]
        for parameter in (*down.parameters(), *up.parameters()):
            _take_from_first_rank(parameter, base)
        apply(*matrices[key])
        apply(down if style.splits_outputs else up, SummedGradients() if differs else Style(), {})
        if not style.splits_outputs and isinstance(dropout, nn.Dropout):
            apply(dropout, SplitDropout(layout), {})


def _take_from_first_rank(parameter: Tensor, site: Site) -> None:
    """Broadcasts rank 0's values, since peft draws a new adapter from each rank's random state."""
    if not parameter.is_meta and not isinstance(parameter, DTensor):
        value = parameter.detach().to(site.mesh.device_type)
        dist.broadcast(value, group=torch_private.process_group(site.group.name), group_src=0)
        parameter.detach().copy_(value)


@dataclass(frozen=True)
class SplitDropout(Style):
    """Draws the whole width's mask, so that ranks with unequal shares keep equal random states."""

    layout: Layout

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        (x,) = args
        if not site.module.training or x.shape[-1] == self.layout.size:
            return site.run_module(args, kwargs)
        mask = site.run_module((torch.ones(*x.shape[:-1], self.layout.size, dtype=x.dtype, device=x.device),), kwargs)
        local_mask = activations.local_features(site, mask, self.layout)
        return x * local_mask if local_mask.shape[-1] else x  # a rank with no share only repeats another's head
