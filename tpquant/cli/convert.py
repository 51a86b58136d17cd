"""`tpquant convert`"""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tpquant.checkpoint import adapter_base
from tpquant.checkpoint import exact as exactness
from tpquant.checkpoint.hf import matching
from tpquant.checkpoint.hf.adapter import name_in_base
from tpquant.checkpoint.hf.checkpoint import open_checkpoint
from tpquant.checkpoint.io.file_names import INDEX
from tpquant.checkpoint.io.paths import holds_weights_of
from tpquant.checkpoint.io.weight_files import weight_files
from tpquant.checkpoint.load import NO_CONFIG, WeightLoader, load
from tpquant.checkpoint.save import write_checkpoint
from tpquant.cli import common, prompts
from tpquant.formats.configs import PRESETS, Int4Config
from tpquant.nn.weights import chosen_weights, quantize_weights_, warn_of_floats
from tpquant.quantize import quantize_
from tpquant.training.calibration import input_importance

_CALIBRATION_TOKENS, _SEQUENCE_TOKENS = 8192, 512
_MOST_CHARACTERS_IN_A_TOKEN = 32


def convert(
    source: common.Model,
    destination: Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)],
    quant: Annotated[str | None, typer.Option(metavar="PRESET", help=common.PRESET_NAMES, show_default="int8")] = None,
    dtype: Annotated[
        common.Dtype | None, typer.Option(help="Of the unquantized weights.", show_default="the source's")
    ] = None,
    revision: common.Revision = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help=f"For int4: UTF-8 text, of which the first {_CALIBRATION_TOKENS} tokens guide the rounding. "
            "The whole float model is then held in memory.",
            show_default=False,
        ),
    ] = None,
    exact: common.Exact = False,
    subfolder: common.Subfolder = "",
) -> None:
    """Quantize a float checkpoint and save it, one tensor at a time. With --exact, also make an integer one exact."""
    common.check_preset(quant, exact)
    config = PRESETS.get(quant or "int8")
    if calibration is not None and not isinstance(config, Int4Config):
        raise ValueError(f"--calibration needs --quant int4 or int4-exact; got {quant or 'int8'}")
    text = None if calibration is None else prompts.read_text(calibration).strip()
    if text == "":
        raise ValueError(f"{calibration} has no text to calibrate on")
    repository = common.fetch(source, revision, subfolder)
    checkpoint = open_checkpoint(repository)
    torch_dtype = dtype.torch if dtype else adapter_base.trained_dtype(checkpoint.adapter_files)
    match = matching.build_model(exactness.without_activations(checkpoint) if exact else checkpoint, torch_dtype)
    if match.quantized and (text is not None or not exact):
        raise ValueError(f"{source} is already quantized; tpquant loads it as it is")
    if exact and quant == "none" and not match.quantized:
        raise exactness.floats_error(repository)
    match = exactness.with_exact_weights(match) if exact else match
    folder = destination.expanduser().resolve()
    if any(holds_weights_of(folder, each) for each in (repository.folder, checkpoint.folder)):
        raise ValueError(f"converting {source} into {destination} would replace its own source; choose another folder")
    # Merging an adapter would lose it to rounding, so it stays beside the weights.
    adapter = {file.name: adapter_base.without_record(file) for file in checkpoint.adapter_files}
    model, loader, cpu = match.model, WeightLoader(match), torch.device("cpu")
    if match.quantized:  # how its weights can be written shows only once they are read
        loader.quantize_as_read(common.preset_for(repository, quant))
        exactness.check_layers(loader.fill(cpu))
        write_checkpoint(model, folder, extra_files=adapter)
    elif text is None:
        loader.quantize_as_trained(common.adapter_record(repository) if quant is None else {}, exact)
        loader.quantize_as_read(common.preset_for(repository, quant, exact))
        write_checkpoint(model, folder, lambda slots: loader.read(slots, cpu), extra_files=adapter)
    else:
        assert config is not None
        batches = _batches(text, common.load_tokenizer(repository), model.config)
        if adapter:  # it changes what the layers see, so it runs too; but the weights to round are the base's
            importance = _importance_by_base_name(load(repository, None, NO_CONFIG, torch_dtype), batches)
            quantize_weights_(loader.fill(cpu), chosen_weights(model, None), config, importance)
            warn_of_floats(model)
        else:
            quantize_(loader.fill(cpu), config, calibration=batches)
        write_checkpoint(model, folder, extra_files=adapter)
    size = sum(file.stat().st_size for file in map(folder.joinpath, weight_files(folder) - {INDEX}))
    print(f"wrote {common.megabytes(size)} of weights to {destination}")


def _importance_by_base_name(adapted: Any, batches: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    importance = input_importance(adapted, chosen_weights(adapted, None), batches)
    return {name_in_base(name): values for name, values in importance.items()}


def _batches(text: str, tokenizer: Any, config: Any) -> list[dict[str, torch.Tensor]]:
    ids = tokenizer(text[: _CALIBRATION_TOKENS * _MOST_CHARACTERS_IN_A_TOKEN], return_tensors="pt")["input_ids"]
    length = min(_SEQUENCE_TOKENS, getattr(config.get_text_config(), "max_position_embeddings", 0) or _SEQUENCE_TOKENS)
    names = ["input_ids", "decoder_input_ids"] if config.is_encoder_decoder else ["input_ids"]
    return [dict.fromkeys(names, part) for part in ids[:, :_CALIBRATION_TOKENS].split(length, 1)]
