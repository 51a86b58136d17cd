"""Lists the tpquant names in a pickle, and those that one may hold."""

import io
import pickletools
import zipfile

import torch

_BY_MODULE = {
    "tpquant": "Int8Config Int4Config Float8Config MXConfig TransformersConfig",
    "tpquant.styles": "Style Colwise Rowwise SequenceParallel PrepareInput PrepareFloat8Input Splitter Layout",
    "tpquant.tensor.quantized": "restore",  # as in 0.1, which can therefore read our state dicts
    "tpquant.pickling": """
        restore_state Dispatcher dispatch_forward restore_site Context Group Watch GradientCheck LocalConfig
        Float4Config restore_shard Quantizer
        ColwiseSharded PaddedColwise PaddedRowwise Local Gather SummedGradients LatentKeys Experts SplitExperts
        WholeExperts DispatchedExperts MultiheadAttention PrepareAny Move SplitDropout
        Borrowed GatheringRowwise GatheredInputs reshard
        begin_call end_call mark_shards localize follow_now check_logits before_block after_block LocalHeads
        GatherAttentions resize_static_cache zero_padding do_nothing no_shape generate generate_batch start_batching
        stopping_criteria HeadSplitter
        Float8Linear StraightThrough embedding_forward experts_forward RecurrentForward
        Invariant InOpMode fixed_rotary with_positions with_actions with_boundaries scaled_by_position
        checkpoint_with_context
    """,
}
# Users' files hold these. Add to them, and never remove one.
STABLE_NAMES = {f"{module} {name}" for module, names in _BY_MODULE.items() for name in names.split()}


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def names_in(saved):
    """Returns "module name" for each of tpquant's classes and functions in what `torch.save` wrote."""
    archive = zipfile.ZipFile(io.BytesIO(saved))
    (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    return {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL" and name.startswith("tpquant")}
