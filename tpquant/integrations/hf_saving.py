"""Makes transformers' `save_pretrained` safe for a quantized or sharded model, and notes where models come from."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.utils.hub import convert_file_size_to_int

from tpquant._support import patches, torch_private
from tpquant.checkpoint import save
from tpquant.checkpoint.hf import origin
from tpquant.checkpoint.hf.disk_names import is_in_original_format
from tpquant.checkpoint.io.file_names import CONFIG
from tpquant.checkpoint.io.paths import is_in_hub_cache
from tpquant.checkpoint.writers import ownership
from tpquant.integrations import adapter_files
from tpquant.nn import modules
from tpquant.parallel.styles.base import site_of
from tpquant.tensor.wrapper_subclass import WrapperSubclass


def _record_origin(load_weights: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Records the folder of the weight files that `from_pretrained` has chosen."""
    given = inspect.signature(load_weights).bind(*args, **kwargs).arguments
    model, files = given["model"], given["checkpoint_files"]
    # An adapter's weights come this way too, later.
    if files and not origin.is_known(model) and Path(files[0]).with_name(CONFIG).exists():
        origin.remember(model, Path(files[0]).parent, fetched=False)
    return load_weights(*args, **kwargs)


def _save_pretrained(original: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """Saves a model of ours as `tpquant.save` does. transformers would delete the old weights first, and then fail."""
    call = inspect.signature(original).bind(*args, **kwargs)
    wants_original_format = call.arguments.get("save_original_format")  # if it is left out, our default holds
    call.apply_defaults()
    given, state = call.arguments, call.arguments["state_dict"]
    has_quantizer = getattr(model, "quantization_method", None) == "tpquant"
    if not (has_quantizer or _needs_tpquant(model, state)):
        return original(*args, **kwargs)
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        _check_adapter(model)
        if not model.should_save_on_this_rank(given["is_main_process"]):
            given["state_dict"] = {}  # there transformers would go through all the weights, and write none
        return original(*call.args, **call.kwargs)
    if state is not None and not _is_own_state(model, state):
        raise ValueError(
            "save_pretrained cannot write this state_dict of a quantized or sharded model; leave it out, and call "
            "save_pretrained or tpquant.save on every rank"
        )
    if wants_original_format and not is_in_original_format(model):
        raise ValueError(
            f"save_pretrained writes a quantized or sharded {type(model).__name__} under the model's own weight names, "
            "and not those of its published files; leave out save_original_format. Or, if it is not quantized, "
            "pass state_dict=tpquant.full_state_dict(model) too"
        )
    folder = Path(given["save_directory"])
    options = [name for name in ("variant", "push_to_hub", "distributed_checkpoint") if given[name]]
    if options and not has_quantizer:
        raise ValueError(f"save_pretrained takes no {options[0]} for a model that tpquant has quantized or sharded")
    if options and (is_in_hub_cache(folder.resolve()) or ownership.holds_floats(folder)):
        raise ValueError(f"save_pretrained with {options[0]} would overwrite the model in {folder}; save elsewhere")
    save.prepare(model, "save_pretrained", save.TIMEOUT_SECONDS)
    if options:
        return original(*args, **kwargs)  # which gets its tensors from our quantizer
    return save.write_checkpoint(
        model,
        folder,
        as_compressed_tensors=False,  # so that `from_pretrained` gives the very same model
        max_file_bytes=convert_file_size_to_int(given["max_shard_size"]),
        writes=model.should_save_on_this_rank(given["is_main_process"]),
    )


def _save_an_adapter(original: Any, model: Any, args: Any, kwargs: Any) -> Any:
    if not getattr(model, "_hf_peft_config_loaded", False):
        return original(*args, **kwargs)
    with adapter_files.recording(model):
        return original(*args, **kwargs)


def _needs_tpquant(model: nn.Module, state: dict[str, Any] | None) -> bool:
    """Whether what is to be saved has quantized tensors, or shards that tpquant cut."""
    values = model.parameters() if state is None else state.values()
    tensors = [value for value in values if isinstance(value, Tensor)]
    if any(isinstance(torch_private.stored_local(tensor), WrapperSubclass) for tensor in tensors):
        return True
    has_shards = state is None or any(isinstance(tensor, DTensor) for tensor in tensors)
    return has_shards and any(map(site_of, model.modules()))


def _check_adapter(model: Any) -> None:
    """Raises if an adapter would be saved with a quantized or sharded weight.

    peft stores the base weight of a head or an embedding beside its adapter. Shapes alone tell which it takes.
    """
    state = model.state_dict()
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    ours = {id(stand_ins[name]) for name, tensor in state.items() if isinstance(tensor, WrapperSubclass | DTensor)}
    for name, tensor in model.get_adapter_state_dict(state_dict=stand_ins).items():
        if id(tensor) in ours:
            raise ValueError(
                f"this adapter is saved with {name}, which is quantized or sharded; add the adapter with "
                "peft.get_peft_model, whose save_pretrained can write that"
            )


def _is_own_state(model: nn.Module, state: dict[str, Any]) -> bool:
    """Whether this is just `model.state_dict()`, which trainers pass as a matter of course."""

    def addresses(tensors: dict[str, Any]) -> dict[str, list[int]]:
        return {modules.plain_name(name): _addresses(tensor) for name, tensor in tensors.items()}

    return addresses(state) == addresses(model.state_dict())


def _addresses(tensor: Tensor) -> list[int]:
    local = torch_private.stored_local(tensor)
    if not isinstance(local, WrapperSubclass):
        return [local.data_ptr()]
    return [address for part in local.parts() for address in _addresses(part)]


patches.wrap_weight_loading(_record_origin)
patches.wrap_save_pretrained(_save_pretrained)
patches.wrap_save_pretrained(_save_an_adapter)
patches.wrap_saving_a_file("transformers.modeling_utils", adapter_files.save_file)
patches.wrap_load_adapter(adapter_files.load_adapter)
