"""Describes the public surface, so that a release's can be recorded and later ones held to it."""

import inspect

import typer

import tpquant
from tpquant import cli


def parameters_of(function):
    """Returns the name, kind and default of each parameter."""
    parameters = inspect.signature(function).parameters.values()
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]


def public_surface():
    surface = {}
    for module in (tpquant, tpquant.comm, tpquant.styles):
        for name in [*module.__all__, *["TransformersConfig"] * (module is tpquant)]:
            value = getattr(module, name)
            # A tensor is made with `from_float`.
            has_signature = callable(value) and value is not tpquant.QuantizedTensor
            surface[f"{module.__name__}.{name}"] = parameters_of(value) if has_signature else []
    methods = {
        tpquant.QuantizedTensor: ["from_float", "dequantize"],
        tpquant.styles.Style: ["layouts", "forward"],
        tpquant.styles.Splitter: ["layout"],
        tpquant.styles.Site: ["local", "run_module"],
    }
    for owner, names in methods.items():
        surface |= {f"{owner.__name__}.{name}": parameters_of(getattr(owner, name)) for name in names}
    for name, command in typer.main.get_command(cli.app).commands.items():
        surface |= {f"tpquant {name} {flag}": [] for option in command.params for flag in option.opts}
    return surface
