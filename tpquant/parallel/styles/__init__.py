"""Styles say how one module is split. A plan gives each module one, as an object or by name."""

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from tpquant.parallel.styles import attention, blocks, experts, stock
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.blocks import PrepareInput, SequenceParallel
from tpquant.parallel.styles.layers import Colwise, ColwiseSharded, Rowwise

__all__ = ["Colwise", "PrepareInput", "Rowwise", "SequenceParallel", "Style", "register"]

_BUILT_IN: dict[tuple[str, ...], Style] = {
    ("colwise", "Colwise", "unit_colwise"): Colwise(),
    ("rowwise", "Rowwise", "unit_rowwise", "embedding_rowwise"): Rowwise(),
    ("colwise_rep", "colwise_gather_output", "embedding_colwise"): Colwise(output_layouts=Replicate()),
    ("rowwise_rep", "rowwise_split_input"): Rowwise(input_layouts=Replicate()),
    ("Colwise_Sharded",): ColwiseSharded(),
    ("packed_colwise",): Colwise(parts=2),
    ("packed_rowwise",): Rowwise(parts=2),
    ("local_colwise",): Colwise(local=True),
    ("local_rowwise",): Rowwise(local=True),
    ("local_packed_rowwise",): Rowwise(parts=2, local=True),
    ("local",): blocks.Local(),
    ("gather", "all_reduce"): blocks.Gather(),
    ("moe_tp_experts",): experts.Experts(),
    ("split_experts",): experts.SplitExperts(),
    ("whole_experts", "grouped_gemm"): experts.WholeExperts(),
    ("dispatched_experts", "ep_dispatch_experts"): experts.DispatchedExperts(),
    ("multihead_attention",): attention.MultiheadAttention(),
    ("sequence_parallel",): SequenceParallel(),
    ("sequence_gather",): PrepareInput(input_layouts=Shard(1)),
    ("rowwise_scatter",): Rowwise(output_layouts=Shard(1)),
    ("replicated_with_grad_allreduce",): blocks.SummedGradients(),
    ("mla_kv_a_proj",): blocks.LatentKeys(),
    ("replicate", "local_params", "ep_router"): Style(),
}
_NAMED = {name: style for names, style in _BUILT_IN.items() for name in names}


def register(name: str, style: Style) -> None:
    """Lets plans refer to `style` by `name`."""
    if not isinstance(style, Style):
        raise TypeError(f"expected an instance of tpquant.styles.Style; got {style!r}")
    if any(name in names for names in _BUILT_IN):
        raise ValueError(f"{name!r} is a built-in style; choose another name")
    _NAMED[name] = style


def lookup(style: str | Style | ParallelStyle) -> Style:
    if isinstance(style, ParallelStyle):
        return stock.equivalent(style)
    if isinstance(style, Style):
        return style
    if not isinstance(style, str):
        raise TypeError(f"expected a style name, a tpquant.styles.Style or one of torch's styles; got {style!r}")
    if style in _NAMED:
        return _NAMED[style]
    raise ValueError(f"unknown style {style!r}; choose from {', '.join(sorted(_NAMED))}")


def name_of(style: Style) -> str:
    """Returns what a plan can call this style, or else its repr."""
    is_equal = (name for name, named in _NAMED.items() if type(named) is type(style) and vars(named) == vars(style))
    return next(is_equal, repr(style))
