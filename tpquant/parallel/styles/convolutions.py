"""What a block with a depthwise convolution needs to run on one rank's heads, beyond what attention does.

Those are the gated delta rule, Mamba-2 and short convolutions. Heads may share keys, or B and C, in groups.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tpquant._support import patches, torch_private
from tpquant.nn.state import state_of
from tpquant.sharding.layout import Layout, Range

Counts = Mapping[str, Sequence[int]]  # each rank's value of a module's attributes

# What such blocks call the numbers that grow with their heads, their groups, and the convolution's channels.
_BY_HEADS = ("num_heads", "num_v_heads", "value_dim", "qkv_dim", "intermediate_size", "d_inner")
_BY_GROUPS = ("num_k_heads", "key_dim", "n_groups", "groups_time_state_size")
_BY_CHANNELS = ("conv_dim", "in_channels", "out_channels", "groups")
# In training, transformers hands it the weights of the norm and of `out_proj`, and calls neither module.
_FUSED_KERNEL = "mamba2_split_conv1d_scan_combined"


def head_counts(module: nn.Module, shares: Sequence[Range], width: int, group: int) -> Counts:
    """Returns the attributes that change if each rank computes a share of `width` features, in groups of `group`."""
    features = [stop - start for start, stop in shares]
    groups = [(stop - 1) // group - start // group + 1 for start, stop in shares]
    counts = {}
    for names, parts, whole in ((_BY_HEADS, features, width), (_BY_GROUPS, groups, width // group)):
        for name in names:
            value = getattr(module, name, None)
            if type(value) is int and not any(value * part % whole for part in parts):
                counts[name] = tuple(value * part // whole for part in parts)
    return counts


def channel_counts(module: nn.Module, channels: Layout) -> Counts:
    """Returns the attributes that change if a depthwise convolution's channels are split."""
    values = {name: getattr(module, name, None) for name in _BY_CHANNELS}
    return {
        name: tuple(channels.sizes) for name, value in values.items() if type(value) is int and value == channels.size
    }


def set_counts(module: nn.Module, counts: Counts, rank: int) -> None:
    patches.set_head_counts(module, {name: values[rank] for name, values in counts.items()})


def has_fused_kernel(block: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(block).forward), "__code__", None)
    return code is not None and _FUSED_KERNEL in code.co_names


class Borrowed(NamedTuple):
    """What a block's code reads directly, and must see this rank's part of while it runs."""

    children: tuple[str, ...]  # those that it never calls, as transformers does not call its convolutions
    buffers: dict[str, Layout]  # its own, which have a part for each head and are stored whole
    has_fused_kernel: bool

    def run(self, block: nn.Module, rank: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward` while the block sees those parts."""
        originals = []
        attributes: dict[str, Any] = {"training": False} if self.has_fused_kernel and block.training else {}
        for name, layout in self.buffers.items():
            whole = torch_private.own_buffers(block)[name]
            parts = [whole.narrow(layout.dim, start, stop - start) for start, stop in layout.ranges[rank]]
            attributes[name] = torch.cat(parts, layout.dim)
        try:
            for site in self._sites(block):
                table = torch_private.own_parameters(site.module)
                for name in (*site.layouts, *site.summed):
                    originals.append((table, name, table[name]))
                    table[name] = site.local(name)
            return patches.with_attributes(block, attributes, forward, args, kwargs)
        finally:
            for table, name, original in originals:
                table[name] = original

    def _sites(self, block: nn.Module) -> list[Any]:
        """Returns the children's sites, which may since have been put inside wrappers, as peft does."""
        sites = [state_of(module).site for name in self.children for module in block.get_submodule(name).modules()]
        return [site for site in sites if site is not None]
