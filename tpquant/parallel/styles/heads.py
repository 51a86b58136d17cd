"""Splits attention by whole heads, at any world size, with grouped-query attention (GQA) too."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tpquant._support import patches
from tpquant.nn import modules
from tpquant.parallel.styles.splitter import Splitter, balanced
from tpquant.sharding.layout import Layout, Range, Ranges, end_to_end, take

# What attention modules call these numbers. Each is read before the split and rewritten after it.
_HEAD_DIM = ("head_dim", "head_size", "attention_head_size", "d_head")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads", "nhead")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "n_local_heads")
_GROUP = ("num_key_value_groups", "n_rep")
_WIDTH = ("split_size", "all_head_size", "inner_dim", "embed_dim", "dim", "attn_dim")


class HeadSplitter(Splitter):
    """Gives each rank a run of query heads, with the KV heads that they use.

    With enough KV heads, each goes to one rank with all its query heads. With fewer, each goes to several
    ranks, which share out its query heads. Either way a rank's KV heads all serve equally many query heads,
    which is what attention code assumes. A rank left with no head repeats one, and adds nothing to the sum.
    """

    def __init__(self, world_size: int, heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__(world_size)
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads equally")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        group = heads // kv_heads
        if kv_heads >= world_size:
            counts = [count * group for count in balanced(kv_heads, world_size)]
        else:
            counts = [count for ranks in balanced(world_size, kv_heads) for count in balanced(group, ranks)]
        self.summed: list[Range] = [run for (run,) in end_to_end(counts)]
        self.queries = [(min(start, stop - 1), stop) for start, stop in self.summed]
        self.keys = [(start // group, (stop - 1) // group + 1) for start, stop in self.queries]
        self.is_fused = False

    def layout(self, dim: int, size: int, parts: int | Sequence[int] = 1, summed: bool = False) -> Layout:
        if parts != 1 and size == (self.heads + 2 * self.kv_heads) * self.head_dim:
            parts, self.is_fused = (self.heads, self.kv_heads, self.kv_heads), True
        return super().layout(dim, size, parts, summed)

    def _ranges(self, width: int, summed: bool) -> tuple[Ranges, ...]:
        if width == self.kv_heads * self.head_dim and not summed and self.kv_heads != self.heads:
            runs, unit = self.keys, self.head_dim
        elif width % self.heads == 0:
            runs, unit = self.summed if summed else self.queries, width // self.heads
        else:
            raise ValueError(
                f"a width of {width} is not made of {self.heads} heads or {self.kv_heads} KV heads of "
                f"{self.head_dim}. For a fused QKV weight use packed_colwise"
            )
        return tuple(((start * unit, stop * unit),) for start, stop in runs)

    def localize(self, attention: nn.Module, rank: int) -> set[str]:
        """Tells the module how many heads it now has. Returns the names of the attributes that changed."""
        counts: dict[str, Any] = {}
        heads, kv_heads = (stop - start for start, stop in (self.queries[rank], self.keys[rank]))
        for names, old, new in (
            (_HEADS, self.heads, heads),
            (_KV_HEADS, self.kv_heads, kv_heads),
            (_GROUP, self.heads // self.kv_heads, heads // kv_heads),
            (_WIDTH, self.heads * self.head_dim, heads * self.head_dim),
        ):
            counts |= {name: new for name in names if _number(attention, [name]) == old != new}
        if self.is_fused and hasattr(attention, "config"):  # it finds Q, K and V by the config's counts
            counts["config"] = LocalConfig(attention.config, heads, kv_heads, self.head_dim)
        patches.set_head_counts(attention, counts)
        return set(counts)


def head_splitter(
    attention: nn.Module, world_size: int, output_widths: list[int], input_width: int
) -> HeadSplitter | None:
    """Returns a splitter if the module has heads, given the widths of its colwise layers and of its rowwise one."""
    head_dim, heads = _number(attention, _HEAD_DIM), _number(attention, _HEADS)
    if not heads and head_dim and input_width % head_dim == 0:
        heads = input_width // head_dim
    if not heads:
        return None
    head_dim = head_dim or input_width // heads
    kv_heads, group = _number(attention, _KV_HEADS), _number(attention, _GROUP)
    if not kv_heads:
        kv_heads = heads // group if group else max(1, min(heads, min(output_widths) // head_dim))
    return HeadSplitter(world_size, heads, kv_heads, head_dim)


def stated_heads(attention: nn.Module) -> int:
    """Returns the number of heads that the module or its config states, or 0."""
    return _number(attention, _HEADS) or _number(getattr(attention, "config", None), _HEADS)


def argument_names(module: nn.Module) -> list[str]:
    """Returns the names of the arguments that can be given by position."""
    parameters = modules.forward_signature(module).parameters.values()
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


def take_local_heads(block: nn.Module, arguments: Mapping[str, Layout], rank: int) -> None:
    """Has the block get only this rank's heads of arguments that have a part for each, such as ALiBi's slopes."""
    if arguments:
        hook: Any = LocalHeads(dict(arguments), argument_names(block), rank)
        block.register_forward_pre_hook(hook, with_kwargs=True)


class LocalHeads(NamedTuple):
    layouts: dict[str, Layout]
    positions: list[str]
    rank: int

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = tuple(self._local(name, value) for name, value in zip(self.positions, args))
        return named + args[len(named) :], {name: self._local(name, value) for name, value in kwargs.items()}

    def _local(self, name: str, value: Any) -> Any:
        layout = self.layouts.get(name)
        if layout is None or not isinstance(value, Tensor) or value.ndim <= layout.dim:
            return value
        if value.shape[layout.dim] % layout.size:
            return value  # it is the same for all heads, or an earlier block made it for this rank's
        by_head = value.unflatten(layout.dim, (-1, layout.size))
        return take(by_head, layout.dim + 1, layout.ranges[self.rank]).flatten(layout.dim, layout.dim + 1)


def _number(module: Any, names: Sequence[str]) -> int:
    return next((value for name in names if type(value := getattr(module, name, None)) is int), 0)


class LocalConfig:
    """A model's config with this rank's head counts. Later changes to the rest of it show through."""

    def __init__(self, config: Any, heads: int, kv_heads: int, head_dim: int) -> None:
        self.whole, self.head_dim = config, head_dim
        self.num_attention_heads, self.num_key_value_heads = heads, kv_heads

    def __getattr__(self, name: str) -> Any:
        if name == "whole" or name.startswith("__"):  # asked for while being copied
            raise AttributeError(name)
        return getattr(self.whole, name)
