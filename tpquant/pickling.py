"""The names under which a pickle refers to tpquant's classes and functions.

pickle stores the `__module__` and `__qualname__` of each. They are set here to a public name, or to one in this module,
so code can be moved and renamed and stored files still open. Never change a name below: add to migrations.py instead.
"""

from typing import Any

from tpquant._support import patches
from tpquant.comm.group import Group
from tpquant.formats import configs
from tpquant.invariant import context, positions, recurrent, rotary
from tpquant.invariant.mode import Invariant
from tpquant.nn import dispatch, fused_heads, shared_inputs, state
from tpquant.nn.experts import experts_forward
from tpquant.parallel.hooks import calls, generation, whole_outputs
from tpquant.parallel.state import adapters, held_shard, replicas, state_dict
from tpquant.parallel.styles import attention, base, blocks, experts, float8_input, heads, layers, padded, stock
from tpquant.parallel.styles.convolutions import Borrowed
from tpquant.parallel.styles.gathering import GatheredInputs, GatheringRowwise
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import Layout
from tpquant.training import linear, straight_through

NAMES: dict[str, Any] = {}


def register(module: str = __name__, /, **named: Any) -> None:
    """Has these be pickled as `module.name`. Any other module than this one must export them itself."""
    for name, value in named.items():
        value.__module__, value.__qualname__ = module, name
    NAMES.update(named)


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}. If a pickle names it, upgrade tpquant")
    return NAMES[name]


register(
    "tpquant",
    Int8Config=configs.Int8Config,
    Int4Config=configs.Int4Config,
    Float8Config=configs.Float8Config,
    MXConfig=configs.MXConfig,
)
register(
    "tpquant.styles",
    Style=base.Style,
    Colwise=layers.Colwise,
    Rowwise=layers.Rowwise,
    SequenceParallel=blocks.SequenceParallel,
    PrepareInput=blocks.PrepareInput,
    PrepareFloat8Input=float8_input.PrepareFloat8Input,
    Splitter=Splitter,
    Layout=Layout,
)
register(
    # A module's state, and what it holds.
    restore_state=state.restore_state,
    Dispatcher=dispatch.Dispatcher,
    dispatch_forward=dispatch.dispatch,
    restore_site=base.restore_site,
    Context=base.Context,
    Borrowed=Borrowed,
    Group=Group,
    Watch=calls.Watch,
    GradientCheck=replicas.GradientCheck,
    LocalConfig=heads.LocalConfig,
    Float4Config=configs.Float4Config,
    restore_shard=held_shard.restore,
    # The styles that are not public.
    ColwiseSharded=layers.ColwiseSharded,
    PaddedColwise=padded.PaddedColwise,
    PaddedRowwise=padded.PaddedRowwise,
    GatheringRowwise=GatheringRowwise,
    GatheredInputs=GatheredInputs,
    Local=blocks.Local,
    Gather=blocks.Gather,
    SummedGradients=blocks.SummedGradients,
    LatentKeys=blocks.LatentKeys,
    Experts=experts.Experts,
    SplitExperts=experts.SplitExperts,
    WholeExperts=experts.WholeExperts,
    DispatchedExperts=experts.DispatchedExperts,
    MultiheadAttention=attention.MultiheadAttention,
    PrepareAny=stock.PrepareAny,
    Move=stock.Move,
    SplitDropout=adapters.SplitDropout,
    # Hooks, and methods that are set on a model.
    begin_call=calls.begin_call,
    end_call=calls.end_call,
    mark_shards=state_dict.mark_shards,
    localize=state_dict.localize,
    reshard=state_dict.reshard,
    follow_now=adapters.follow_now,
    check_logits=fused_heads.check_logits,
    before_block=shared_inputs.before_block,
    after_block=shared_inputs.after_block,
    LocalHeads=heads.LocalHeads,
    GatherAttentions=whole_outputs.GatherAttentions,
    HeadSplitter=heads.HeadSplitter,
    resize_static_cache=whole_outputs.resize_static_cache,
    zero_padding=whole_outputs.zero_padding,
    do_nothing=patches.do_nothing,
    no_shape=patches.no_shape,
    generate=generation.generate,
    generate_batch=generation.generate_batch,
    start_batching=generation.start_batching,
    stopping_criteria=generation.stopping_criteria,
    # What training and `invariant_` have a module run.
    Float8Linear=linear.Float8Linear,
    StraightThrough=straight_through.StraightThrough,
    embedding_forward=straight_through.embedding_forward,
    experts_forward=experts_forward,
    Invariant=Invariant,
    InOpMode=dispatch.InOpMode,
    RecurrentForward=recurrent.RecurrentForward,
    fixed_rotary=rotary.forward,
    with_positions=positions.positioned,
    with_boundaries=positions.with_boundaries,
    checkpoint_with_context=context.checkpoint_with_context,
    with_actions=positions.with_actions,
    scaled_by_position=positions.scaled_by_position,
)
