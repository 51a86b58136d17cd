"""Has transformers' `Trainer`, and so TRL's, refuse a model with nothing to train, and resume one with a recipe."""

from pathlib import Path
from typing import Any

from torch import nn

from tpquant._support import patches
from tpquant.checkpoint.io.file_names import INDEX, WEIGHTS
from tpquant.checkpoint.io.safetensors_reader import read_headers
from tpquant.checkpoint.update import update_weights_
from tpquant.nn import modules
from tpquant.nn.weights import default_filter, is_quantized
from tpquant.quantize import is_low_precision


def _train(train: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    model = modules.unwrapped(trainer.model)
    if any(map(is_quantized, model.parameters())) and (problem := _nothing_to_train(model)):
        raise ValueError(
            f"this {type(model).__name__} has nothing to train: its quantized weights are frozen, and {problem}. Add a "
            "LoRA adapter with peft, or train the float model with tpquant.quantize_for_training_, or call "
            "tpquant.dequantize_"
        )
    return train(*args, **kwargs)


def _nothing_to_train(model: nn.Module) -> str | None:
    """Returns what is left to train, if that is nothing, or only what quantizing happens to pass over."""
    floats = [parameter for parameter in model.parameters() if not is_quantized(parameter)]
    if not any(parameter.requires_grad for parameter in floats):
        return "no other parameter requires a gradient"
    if modules.has_peft_layers(model) or not all(parameter.requires_grad for parameter in floats):
        return None  # the user has chosen what trains
    is_layer = default_filter(model)
    for name, module in model.named_modules():
        if is_layer(module, name) and not all(is_quantized(getattr(module, w)) for w in modules.weight_names(module)):
            return None  # such as a new head
    return "only the likes of norms and embeddings would change (to train just some of those, freeze the others)"


def _resume(load: Any, trainer: Any, args: Any, kwargs: Any) -> None:
    if not _load_floats(trainer, args[0] if args else kwargs["resume_from_checkpoint"]):
        load(*args, **kwargs)


def _load_best(load: Any, trainer: Any, args: Any, kwargs: Any) -> None:
    if not _load_floats(trainer, trainer.state.best_model_checkpoint):
        load(*args, **kwargs)


def _load_floats(trainer: Any, folder: str) -> bool:
    """Loads a model that has a recipe, or returns False. `Trainer` would skip what it has saved under other names."""
    model, files = trainer.model, [path for name in (WEIGHTS, INDEX) if (path := Path(folder, name)).exists()]
    has_recipe = is_low_precision(model) and not any(map(is_quantized, model.parameters()))
    if not (has_recipe and files) or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return False
    entries, _ = read_headers(files[0])
    update_weights_(model, ((name, entry.read()) for name, entry in entries.items()))
    return True


patches.wrap_trainer(train=_train, resume=_resume, load_best=_load_best)
