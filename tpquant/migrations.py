"""Opens what versions before 0.2 pickled: state dicts, configs, styles and whole models, sharded ones too.

Such a pickle names classes and functions by the modules that they were in, and has a module's state in several
attributes. The names are looked up in a table here. The first such lookup also has modules upgraded as they are read.
"""

import functools
from typing import Any

from torch import nn

from tpquant._support import patches
from tpquant.invariant.apply import install
from tpquant.nn.dispatch import Dispatcher, dispatch
from tpquant.nn.state import state_of, update_state
from tpquant.parallel.hooks.calls import Watch
from tpquant.parallel.state import optimizers
from tpquant.parallel.styles.base import STORED_FIELDS, Site, restore_site
from tpquant.pickling import NAMES


class _Unused:
    """Takes the place of something that was stored and is no longer needed."""

    def __new__(cls, *fields: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return type(None), ()


class _PlainTuple:
    """Unpickles a named tuple as a plain one."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


class _Share:
    """A layout, with what one rank had worked out from it."""

    layout: Any


class _SplitDropout:
    """Becomes today's style. The first release gave it a `_Share`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__["layout"] = state["share"].layout if "share" in state else state["layout"]
        self.__class__ = NAMES["SplitDropout"]


def _styled_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(module, True, *args, **kwargs)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(module, False, *args, **kwargs)


def _was_invariant(*unused: Any) -> None:
    """Marks a module that had a `forward` from `invariant_`, which now replaces ops instead."""


_INVARIANT_FORWARDS = (
    "torch_norm rms_norm gemma_norm activation gated_mlp fused_gated_mlp router rotary positioned soft_capped"
)


def _same(names: str) -> dict[str, Any]:
    return {name: NAMES[name] for name in names.split()}


def _private(names: str) -> dict[str, Any]:
    return {f"_{name}": NAMES[name] for name in names.split()}


def _unused(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _Unused)


# By module, every name that such a pickle can hold. Those that are still in their place are here in case they move.
OLD_NAMES: dict[str, dict[str, Any]] = {
    "config": _same("Int8Config Float8Config MXConfig"),
    "formats.configs": _same("Int8Config Int4Config Float8Config MXConfig Float4Config"),
    "layout": _same("Layout") | {"Held": _PlainTuple},
    "sharding.layout": _same("Layout"),
    "comm.group": _same("Group"),
    "kernels.functions": {"Function": int},
    "_support.patches": _private("no_shape"),
    "tensor.summed_linear": _unused("Split"),
    "tensor.linear.meeting": _unused("Meeting"),
    "tensor.linear.sibling_hooks": _same("before_block after_block"),
    "invariant.forwards": dict.fromkeys(_INVARIANT_FORWARDS.split(), _was_invariant),
    "training.linear": {"LowPrecisionProduct": NAMES["Float8Linear"]},
    "training.straight_through": _same("StraightThrough embedding_forward"),
    "training.gather": _same("PrepareFloat8Input"),
    "parallel.adapters": _private("follow_now") | {"_SplitDropout": _SplitDropout},
    "parallel.calls": _same("Watch") | {"_begin": NAMES["begin_call"], "_end": NAMES["end_call"]},
    "parallel.fused_heads": _private("check_logits"),
    "parallel.generation": _private("generate generate_batch start_batching stopping_criteria"),
    "parallel.heads": _same("HeadSplitter") | _private("LocalConfig") | {"_OwnHeads": NAMES["LocalHeads"]},
    "parallel.held_shard": {"restore": NAMES["restore_shard"]},
    "parallel.replicas": _same("GradientCheck"),
    "parallel.splitter": _same("Splitter"),
    "parallel.state": _private("mark_shards localize"),
    "parallel.whole_outputs": _private("GatherAttentions zero_padding")
    | {"_reopen_static_cache": NAMES["resize_static_cache"]},
    "parallel.styles.attention": _same("MultiheadAttention") | _private("do_nothing"),
    "parallel.styles.base": _same("Style Context")
    | {"Site": Site, "Share": _Share, "_styled_forward": _styled_forward},
    "parallel.styles.blocks": _same("Local Gather Experts SummedGradients SequenceParallel PrepareInput LatentKeys"),
    "parallel.styles.experts": _same("Experts SplitExperts WholeExperts DispatchedExperts"),
    "parallel.styles.layers": _same("Colwise ColwiseSharded Rowwise"),
    "parallel.styles.padded": _same("PaddedColwise PaddedRowwise"),
    "parallel.styles.products": {"_OwnForward": functools.partial, "class_forward": _class_forward},
    "parallel.styles.routing": _same("experts_forward"),
    "parallel.styles.stock": _same("Move PrepareAny"),
    # transformers keeps our quantizer on a model, and that kept its description of the files that it had read.
    "checkpoint.files": _unused("Entry"),
    "checkpoint.stored": _unused("Stored Quantized Nibbles"),
    "checkpoint.views": _unused("View Permuted Sliced Joined Reshaped InMemory"),
    "checkpoint.formats.reordered": _unused("_ForEachInput"),
    "formats.format": _unused("Format"),
}
# The fields of a `ModuleState`, by the attributes that held them. Any other `_tpquant_*` was a cache or a counter.
_FIELDS = {
    "_tpquant_forward": "forward",
    "_tpquant_product": "linear_fn",
    "_tpquant_held": "shards",
    "_tpquant_watch": "watch",
    "_tpquant_origin": "origin",
}


def keep_old_pickles_working() -> None:
    for module in OLD_NAMES:
        patches.answer_for_old_module(f"tpquant.{module}", functools.partial(_look_up, module))
    patches.allow_in_safe_pickles(NAMES["restore_shard"], "tpquant.parallel.held_shard.restore")


def _look_up(module: str, name: str) -> Any:
    """Returns what an old name stands for."""
    if name not in OLD_NAMES[module]:
        raise AttributeError(f"module 'tpquant.{module}' has no attribute {name!r}")
    _upgrade_modules_from_now_on()
    return OLD_NAMES[module][name]


@functools.cache
def _upgrade_modules_from_now_on() -> None:
    # In time for this pickle: each old module that has a state holds an old name, which is read before its state is.
    patches.after_unpickling_a_module(_upgrade)


def _upgrade(module: nn.Module) -> None:
    """Gathers the old attributes in a `ModuleState`. The module's children have been upgraded already."""
    attributes = vars(module)
    old = {name: attributes.pop(name) for name in list(attributes) if name.startswith("_tpquant_")}
    if not old:
        return
    update_state(module, **{field: old[name] for name, field in _FIELDS.items() if name in old})
    attributes.update({name: _upgraded_forward(value) for name, value in attributes.items()})
    if site := old.get("_tpquant_site"):
        update_state(module, site=_upgraded_site(vars(site)), patched_forward=_upgraded_forward(site.patched_forward))
        optimizers.watch()
    if handles := old.get("_tpquant_waiting"):
        update_state(module, adapter_hooks=tuple(handles))
    if "_tpquant_group" in old and "_tpquant_watch" not in old:
        update_state(module, watch=Watch(module, module, old["_tpquant_group"]))
    if getattr(forward := state_of(module).forward, "func", forward) is _was_invariant:
        update_state(module, forward=None)
        install(module)


def _upgraded_forward(value: Any) -> Any:
    """Returns a `Dispatcher` for an old `forward`, which another library may have kept under any name."""
    if isinstance(value, functools.partial) and value.func in (_styled_forward, _class_forward):
        return Dispatcher(dispatch, value.args[0], value.func is _styled_forward)
    return value


def _upgraded_site(fields: dict[str, Any]) -> Site:
    layouts = {attribute: share.layout for attribute, share in fields.get("shares", {}).items()}
    fields = {"layouts": layouts, "summed": frozenset(), "borrowed": None, **fields}
    return restore_site({name: fields[name] for name in STORED_FIELDS})
