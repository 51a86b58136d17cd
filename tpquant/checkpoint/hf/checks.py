"""Checks that a checkpoint has all that a model needs, and no weight that the model would silently leave out."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Stored
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.nn import modules
from tpquant.nn.modules import Slot
from tpquant.nn.shards import slot_region
from tpquant.tensor.scales import as_bytes

_QUANTIZATION_PARAMETER = re.compile(r"[._](scales?|scale_inv|scale_2|zero_point|qzeros|g_idx|amax)$")


def source_of(slots: list[Slot], sources: Mapping[str, Stored], folder: Path) -> Stored:
    """Returns what is stored under any of a tensor's names, and raises if nothing is."""
    for slot in slots:
        if slot.fqn in sources:
            return sources[slot.fqn]
    raise ValueError(f"{folder} has no tensor {slots[0].fqn}, which the model needs")


def check_complete(
    model: nn.Module, sources: Mapping[str, Stored], misshapen: Mapping[str, tuple[int, ...]], folder: Path
) -> None:
    """Raises unless each of the model's tensors has a source of its shape and of a usable dtype."""
    for slots in modules.stored_slots(model):
        name, shape = slots[0].fqn, slot_region(slots[0]).shape
        if name in misshapen and name not in sources:
            raise ValueError(f"{folder} gives {name} the shape {list(misshapen[name])}, not {list(shape)}")
        stored = source_of(slots, sources, folder)
        if stored.shape != shape:
            raise ValueError(f"{stored} has shape {list(stored.shape)}, but the model needs {list(shape)}")
        for leaf in views.leaves(stored) if slots[0].get().is_floating_point() else ():
            if isinstance(leaf, Entry) and leaf.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{leaf} is {leaf.dtype}, but the checkpoint gives no scale or scheme for it")
    for fqn, buffer in model.named_buffers():
        if buffer.is_meta and modules.plain_name(fqn) not in sources:
            raise ValueError(f"the checkpoint does not hold the buffer {fqn}, so create it off the meta device")


def check_all_used(
    model: nn.Module,
    sources: Mapping[str, Stored],
    on_disk: Mapping[str, Stored],
    unexpected: set[str] | None,
    folder: Path,
) -> None:
    """Raises if a tensor on disk that the model does not use could change the result.

    Args:
        unexpected: The names that transformers reports, if it was asked. It leaves out what a model is known to ignore.
    """
    names = [slot.fqn for slots in modules.stored_slots(model) for slot in slots]
    used = {id(leaf) for name in names if name in sources for leaf in views.leaves(sources[name])}
    unused = {name for name, stored in on_disk.items() if id(next(views.leaves(stored))) not in used}
    _check_quantized_layers(on_disk, unused)
    if unexpected is not None:
        renamed = unexpected - on_disk.keys()
        biases = [on_disk[name] for name in unused if name.endswith(".bias")]
        # A new name does not say which tensor it was, so GPTQ's biases of zeros are let go only if all are such.
        if renamed and biases and all(isinstance(bias, Entry) and _is_a_zero_bias(bias) for bias in biases):
            renamed = {name for name in renamed if not name.endswith(".bias")}
        unused = ((unexpected & unused) | renamed) - {*names}
    if dropped := sorted(name for name in unused if _shows_another_model(model, name, on_disk.get(name))):
        listed = ", ".join(dropped[:3]) + (f" and {len(dropped) - 3} more" if len(dropped) > 3 else "")
        raise ValueError(
            f"{folder} holds weights that this {type(model).__name__} does not use: {listed}. Use the "
            "config or the module that these files were saved from, or save them again without those weights"
        )


def _check_quantized_layers(weights: Mapping[str, Stored], unused: Collection[str]) -> None:
    """Refuses a tensor that neither a reader nor the model has a use for, if it may bear on a weight that is used."""
    used = [name for name in weights if name not in unused]
    quantized_layers = {modules.parent_of(name) for name in used if views.quantization_of(weights[name])}
    used_modules = {module for name in used for module in _ancestors(name)}
    for name in sorted(unused) if quantized_layers else ():
        stored, owners = weights[name], _ancestors(name)
        is_in_a_layer = owners[0] in quantized_layers or not quantized_layers.isdisjoint(owners[:-1])
        is_a_parameter = _QUANTIZATION_PARAMETER.search(name) and not used_modules.isdisjoint(owners[:2])
        if isinstance(stored, Entry) and (is_in_a_layer or is_a_parameter) and not _is_a_zero_bias(stored):
            raise NotImplementedError(
                f"tpquant does not understand {stored}, which may change what a quantized layer computes. Load the "
                "float model, and quantize it with tpquant"
            )


def _ancestors(name: str) -> list[str]:
    """Returns the modules that hold a tensor, from its own to the root."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _is_a_zero_bias(entry: Entry) -> bool:
    """Whether this is a bias of zeros, which GPTQ's packers give to each layer that had none."""
    return entry.name.endswith("bias") and not as_bytes(entry.read()).any()


def _shows_another_model(model: Any, name: str, stored: Stored | None) -> bool:
    """Whether an unused tensor shows that the files are another model's.

    A transformers model may leave out a whole part, such as another task's head, but nothing within a part.
    """
    if not _is_a_weight(name, stored):
        return False
    if not modules.is_transformers_model(model):
        return True
    within_base = name.removeprefix(f"{model.base_model_prefix}.")
    return not _is_for_drafting(model, name) and (
        _is_within_a_part(model.base_model, within_base) or _belongs_to_a_layer(model, name)
    )


def _is_a_weight(name: str, stored: Stored | None) -> bool:
    """Whether a tensor is learned. Old files also hold masks and tables that a model now computes."""
    if "rotary_emb." in name:
        return False
    if not isinstance(stored, Entry):
        return True
    if stored.dtype not in FLOAT_DTYPES:
        return False
    if name.endswith("bias"):
        # GPTQ's packers give every layer one, of zeros if it had none.
        return len(stored.shape) in (1, 2) and bool(stored.read().any())
    return len(stored.shape) > 1 or name.endswith("weight")


def _is_within_a_part(base: nn.Module, name: str) -> bool:
    path, owner = name.split("."), base
    found = 0
    while found < len(path) - 1 and isinstance(child := getattr(owner, path[found], None), nn.Module):
        owner, found = child, found + 1
    # Outside the repeated blocks, a loose tensor can be another task's too, as a mask token is.
    is_in_a_block = any(part.isdigit() for part in path[: found + 1])
    return found > 0 and (is_in_a_block or path[-1] in ("weight", "bias"))


def _belongs_to_a_layer(model: nn.Module, name: str) -> bool:
    return modules.is_layer(dict(model.named_modules()).get(modules.parent_of(name)))


def _is_for_drafting(model: Any, name: str) -> bool:
    """Whether a tensor is in a layer for multi-token prediction. Those are stored after the model's last layer."""
    config, index = model.config.get_text_config(), re.search(r"\blayers\.(\d+)\.", name)
    count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None)
    return bool(index and count and 0 <= int(index[1]) - config.num_hidden_layers < count)
