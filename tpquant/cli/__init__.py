"""The `tpquant` command."""

import os
import sys
from typing import Annotated

import torch
import typer

from tpquant._support import log
from tpquant._version import __version__
from tpquant.cli import convert, generate, plan, serve, verify
from tpquant.kernels.cpu import native
from tpquant.launch import rank, torchrun

app = typer.Typer(
    help="Run a quantized model across several ranks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate.generate, serve.serve, verify.verify, plan.plan, convert.convert):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tpquant {__version__}, {native.instruction_set()} kernels, torch {torch.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and the CPU kernels in use.")
    ] = False,
) -> None:
    pass


def main() -> None:
    torchrun.restart_on_own_places()
    rank.tolerate_any_locale()
    try:
        try:
            log.show_if_asked()
            app(prog_name="tpquant")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has all that it wants, as `head` has
        os._exit(1)
    except Exception as error:
        if os.environ.get("TPQUANT_TRACEBACK"):
            raise
        sys.exit(f"error: {rank.describe(error)}")
