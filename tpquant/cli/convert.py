"""`tpquant convert`"""

from pathlib import Path
from typing import Annotated

import torch
import typer

from tpquant.checkpoint.files import INDEX
from tpquant.checkpoint.ownership import weight_files
from tpquant.checkpoint.save import write_checkpoint
from tpquant.checkpoint.source import Source
from tpquant.cli import common


def convert(
    source: common.Model,
    destination: Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)],
    quant: Annotated[str, typer.Option(metavar="PRESET", help=common.PRESET_NAMES)] = "int8",
    dtype: Annotated[
        common.Dtype | None, typer.Option(help="Of the unquantized weights.", show_default="the source's")
    ] = None,
    revision: common.Revision = None,
) -> None:
    """Quantize a float checkpoint and save it, one tensor at a time."""
    common.check_preset(quant)
    checkpoint = Source(common.fetch(source, revision), dtype.torch if dtype else None, None, trust_remote_code=False)
    if checkpoint.is_quantized:
        raise ValueError(f"{source} is already quantized; tpquant loads it as it is")
    checkpoint.quantize(common.preset_for(checkpoint.path, quant), None)
    write_checkpoint(checkpoint.model, destination, lambda slots: checkpoint.read(slots, torch.device("cpu")))
    folder = destination.expanduser()
    size = sum(file.stat().st_size for file in map(folder.joinpath, weight_files(folder) - {INDEX}))
    print(f"wrote {common.megabytes(size)} of weights to {destination}")
