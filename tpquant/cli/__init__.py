"""The `tpquant` command."""

import os
import sys

import typer

from tpquant.cli import convert, generate, launcher, plan, verify

app = typer.Typer(
    help="Run a quantized model across several ranks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate.generate, verify.verify, plan.plan, convert.convert):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tpquant")
    except Exception as error:
        if os.environ.get("TPQUANT_TRACEBACK"):
            raise
        sys.exit(f"error: {launcher.describe(error)}")
