"""How users ask for a format: the config classes, and the presets that name the common ones."""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tpquant.formats import torchao_names
from tpquant.formats.elements import FP4, INT4, fp8_dtypes, integer_dtypes
from tpquant.formats.format import DIVISOR, ROW_SCALE, ZERO_POINT, Format

Granularity = Literal["tensor", "row"] | int | tuple[int, int]

MX_BLOCK = 32
NVFP4_BLOCK = 16


@dataclass(frozen=True)
class Int8Config:
    """Symmetric int8 weights.

    Args:
        granularity: What shares a scale: "tensor", "row", a group size along the input dim, or a
            `(rows, cols)` block.
        activations: None for float, or `torch.int8` or `torch.int16` to quantize each token on the fly.
    """

    granularity: Granularity = "row"
    activations: torch.dtype | None = None

    def __post_init__(self) -> None:
        _check_granularity(self)
        _check_choice(self, "activations", [None, *integer_dtypes()])


@dataclass(frozen=True)
class Int4Config:
    """4-bit integer weights. Each group's range is searched for the least error.

    Args:
        granularity: What shares a scale: a group size along the input dim, or "row".
        symmetric: Whether groups do without zero points.
        activations: None for float, or `torch.int8` or `torch.int16` to quantize each token on the fly.
        nested: Whether each group's values are int8 codes of its row's one scale. That is smaller and faster, but
            other libraries cannot open it. A model's output head is then kept at int8.
    """

    granularity: Literal["row"] | int = 32
    symmetric: bool = False
    activations: torch.dtype | None = None
    nested: bool = False

    def __post_init__(self) -> None:
        _check_granularity(self)
        if not (self.granularity == "row" or isinstance(self.granularity, int)):
            raise ValueError(f"Int4Config: granularity must be a group size or 'row'; got {self.granularity!r}")
        _check_choice(self, "symmetric", [False, True])
        _check_choice(self, "activations", [None, *integer_dtypes()])
        _check_choice(self, "nested", [False, True])
        if self.nested and (self.symmetric or self.granularity == "row"):
            raise ValueError("Int4Config: nested weights have a base for each group, so not symmetric=True or 'row'")


@dataclass(frozen=True)
class Float8Config:
    """FP8 weights with float32 scales.

    Args:
        granularity: As for `Int8Config`.
        activations: None for float, or an FP8 dtype to quantize each token on the fly.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
    """

    granularity: Granularity = "row"
    activations: torch.dtype | None = None
    dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        _check_granularity(self)
        _check_choice(self, "activations", [None, *fp8_dtypes()])
        _check_choice(self, "dtype", fp8_dtypes())


@dataclass(frozen=True)
class MXConfig:
    """MXFP8: every 32 inputs share a power-of-two (E8M0) scale.

    Args:
        activations: An FP8 dtype to quantize the input in the same way, or None for float.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale_rounding: "rceil" rounds scales up, so that nothing saturates. "floor" is the OCP rule.
    """

    activations: torch.dtype | None = torch.float8_e4m3fn
    dtype: torch.dtype = torch.float8_e4m3fn
    scale_rounding: Literal["rceil", "floor"] = "rceil"

    def __post_init__(self) -> None:
        _check_choice(self, "activations", [None, *fp8_dtypes()])
        _check_choice(self, "dtype", fp8_dtypes())
        _check_choice(self, "scale_rounding", ["rceil", "floor"])


@dataclass(frozen=True)
class Float4Config:
    """What the presets mxfp4 and nvfp4 stand for."""

    has_outer_scale: bool
    activations: None = None


Config = Int8Config | Int4Config | Float8Config | MXConfig | Float4Config


def _check_choice(config: Config, field: str, choices: list) -> None:
    value = getattr(config, field)
    if value not in choices:
        options = ", ".join(map(repr, choices))
        raise ValueError(f"{type(config).__name__}: {field} must be one of {options}; got {value!r}")


def _check_granularity(config: Int8Config | Int4Config | Float8Config) -> None:
    if torchao_names.is_torchao(config.granularity):
        object.__setattr__(config, "granularity", torchao_names.granularity(config.granularity))
    value = config.granularity
    if value in ("tensor", "row"):
        return
    sizes = tuple(value) if isinstance(value, tuple | list) and len(value) == 2 else (value,)
    if not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(
            f"{type(config).__name__}: granularity must be 'tensor', 'row', a positive group size or a "
            f"(rows, cols) block; got {value!r}"
        )
    if len(sizes) == 2:
        object.__setattr__(config, "granularity", sizes)  # a list, as JSON gives, is not hashable


PRESETS: dict[str, Config] = {
    "int8": Int8Config(),
    "int8-exact": Int8Config(activations=torch.int16),
    "int8-dynamic": Int8Config(activations=torch.int8),
    "fp8": Float8Config(),
    "fp8-dynamic": Float8Config(activations=torch.float8_e4m3fn),
    "fp8-block": Float8Config((128, 128), activations=torch.float8_e4m3fn),
    "mxfp8": MXConfig(),
    "int4": Int4Config(),
    "int4-exact": Int4Config(activations=torch.int16, nested=True),
    "mxfp4": Float4Config(has_outer_scale=False),
    "nvfp4": Float4Config(has_outer_scale=True),
}
# What int4-exact meant before 0.2. Stored weights keep it.
EARLIER_INT4_EXACT = Int4Config(activations=torch.int16)


def resolve(config: str | Config) -> Config:
    if isinstance(config, Config):
        return config
    if torchao_names.is_torchao(config):
        element, granularity, activations = torchao_names.config(config)
        if element == torch.int8:
            return Int8Config(granularity, activations)
        return Float8Config(granularity, activations, element)
    if not isinstance(config, str):
        raise TypeError(
            f"config must be a preset name, Int8Config, Int4Config, Float8Config or MXConfig; got {config!r}"
        )
    if config not in PRESETS:
        raise ValueError(f"unknown preset {config!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[config]


def config_for_head(config: Config) -> Config:
    """Returns how a model's output head is quantized. At 4 bits it would add half again to the model's error."""
    return Int8Config(activations=config.activations) if isinstance(config, Int4Config) and config.nested else config


def format_of(config: Config) -> Format:
    if isinstance(config, Int4Config) and config.nested:
        return Format(INT4, "nested", config.activations, extra=ROW_SCALE)
    if isinstance(config, Int4Config):
        return Format(INT4, "bfloat16", config.activations, extra=None if config.symmetric else ZERO_POINT)
    if isinstance(config, Float4Config):
        return Format(FP4, "e4m3", None, extra=DIVISOR) if config.has_outer_scale else Format(FP4, "floor", None)
    if isinstance(config, MXConfig):
        return Format(config.dtype, config.scale_rounding, config.activations)
    return Format(torch.int8 if isinstance(config, Int8Config) else config.dtype, "float", config.activations)


def block_of(config: Config) -> tuple[int, int]:
    """The `(outputs, inputs)` that share a scale; 0 spans the dim."""
    if isinstance(config, Float4Config):
        return 1, NVFP4_BLOCK if config.has_outer_scale else MX_BLOCK
    granularity = MX_BLOCK if isinstance(config, MXConfig) else config.granularity
    if isinstance(granularity, str):
        return (0, 0) if granularity == "tensor" else (1, 0)
    return (1, granularity) if isinstance(granularity, int) else granularity


def config_of(format: Format, block: tuple[int, int]) -> Config | None:
    """Returns the config that gives this format and block. A checkpoint from another library may have none."""
    names: dict[tuple[int, int], Any] = {(0, 0): "tensor", (1, 0): "row"}
    granularity = names.get(block, block[1] if block[0] == 1 else block)
    candidates: list[tuple[Any, ...]] = [
        (Int8Config, granularity, format.activations),
        (Int4Config, granularity, format.extra is None, format.activations, format.is_nested),
        (Float8Config, granularity, format.activations, format.element),
        (MXConfig, format.activations, format.element, format.scale_rule),
        (Float4Config, format.extra is not None),
    ]
    for kind, *arguments in candidates:
        with contextlib.suppress(ValueError):
            if (format_of(config := kind(*arguments)), block_of(config)) == (format, block):
                return config
    return None
