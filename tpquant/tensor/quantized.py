"""The tensor subclass. Its aten ops are in the `ops_*` modules, which fill the tables here."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant import kernels
from tpquant._support import oplib, patches, torch_private
from tpquant.formats import nested, torchao_names, units
from tpquant.formats.configs import Config, block_of, format_of, resolve
from tpquant.formats.elements import FLOAT_DTYPES, INT4, dtype_name
from tpquant.formats.format import Format
from tpquant.formats.grid import Grid, Hold, weight_grid
from tpquant.formats.nibbles import Packing
from tpquant.kernels.interface import LinearSpec, Prepared, Weight, linear_spec, packed_parts_fit
from tpquant.kernels.memory import is_readable
from tpquant.tensor import pickling, rounding
from tpquant.tensor import places as placing
from tpquant.tensor.codes import Codes, TensorOp
from tpquant.tensor.scales import Scales
from tpquant.tensor.wrapper_subclass import WrapperSubclass

Handler = Callable[..., Any]
_ATEN_OPS: dict[Any, Handler] = {}
_FOLDED_OPS: set[Any] = set()
_REORDERED_OPS: set[Any] = set()
TORCH_FUNCTIONS: dict[Any, Handler] = {}


def implements(*ops: Any, folded: bool = False, reordered: bool = False) -> Callable[[Handler], Handler]:
    """Registers a handler, which gets the op's own arguments. `folded` ones also take a folded view.

    `reordered` ones take a tensor with `places`, which the others get `in_order`.
    An op that may not exist, because it is private or another library's, is given by name.
    """

    def register(handler: Handler) -> Handler:
        _ATEN_OPS.update(dict.fromkeys(ops, handler))
        _FOLDED_OPS.update(ops if folded else ())
        _REORDERED_OPS.update(ops if reordered else ())
        return handler

    return register


class QuantizedTensor(WrapperSubclass):
    """8-bit or 4-bit codes and block scales that stand for a float tensor. Make one with `from_float`.

    Attributes:
        qdata: The codes: int8 or FP8 in the tensor's own shape, or for a 4-bit format the packed bytes.
        scale: One scale for each block that the tensor touches. For nested weights it is the block's step and base.
        extra: A 4-bit format's zero points, offsets, outer scales or row scales, or None.
        places: None, unless groups are reordered (GPTQ's `desc_act`). The other parts, the grid and the packing are
            then those of a weight with its inputs sorted by group, and this says where in it each input is.
    """

    qdata: Tensor
    scale: Tensor
    extra: Tensor | None
    places: Tensor | None
    grid: Grid
    format: Format
    packing: Packing | None
    spec: LinearSpec | None  # for the kernels, if this is a matrix or a stack of them
    _prepared: tuple[tuple[int, ...], Prepared | None] | None  # with the state that it is for

    remedy = (
        "a QuantizedTensor has its data in .qdata and .scale. Call .dequantize() for its values, and save a quantized "
        "model with tpquant.save"
    )

    def __new__(
        cls,
        qdata: Tensor,
        scale: Any = False,
        grid: Any = None,
        format: Any = None,
        dtype: Any = None,
        extra: Tensor | None = None,
        packing: Packing | None = None,
        places: Tensor | None = None,
        **others: Any,
    ) -> Any:
        if isinstance(qdata, QuantizedTensor):
            # Libraries such as accelerate make a parameter anew as `type(old)(value, requires_grad)`.
            return torch.nn.Parameter(qdata, others.get("requires_grad", scale is True))
        codes = Codes(qdata, packing)
        return torch_private.make_wrapper(cls, codes if places is None else placing.outline(codes, grid, places), dtype)

    def __init__(
        self,
        qdata: Tensor,
        scale: Any = False,
        grid: Any = None,
        format: Any = None,
        dtype: Any = None,
        extra: Tensor | None = None,
        packing: Packing | None = None,
        places: Tensor | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(qdata, QuantizedTensor):
            spec = linear_spec(grid, format) if len(grid.axes) >= 2 and not grid.folded_from else None
            if spec and spec.is_nested and extra is not None and extra.shape[-1] > 1:
                spec = spec.with_float_input()  # rows that were joined from several have no one scale for exact sums
            self.__dict__.update(qdata=qdata, scale=scale, extra=extra, grid=grid, format=format, packing=packing)
            self.__dict__.update(places=places, spec=spec, _prepared=None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("qdata", "scale", "extra"):
            old = getattr(self, name)
            if _described(value) != _described(old):
                raise ValueError(f"this tensor's .{name} must stay {_described(old)}; got {_described(value)}")
            if name == "scale":
                self.check_scales(value)
            self._prepared = None
        super().__setattr__(name, value)

    def parts(self) -> list[Tensor]:
        return [part for part in (self.qdata, self.scale, self.extra, self.places) if part is not None]

    def check_scales(self, scale: Tensor) -> None:
        """Raises if, with these scales, a layer's exact sums would not agree with `dequantize()`."""
        bits = units.unit_bits(self.format, rounding.group_size(self.grid))
        if bits and is_readable(scale):
            inputs = rounding.input_count(self.grid.folded_from or self.shape, self.grid)
            units.check_scales(scale, bits, self.format.element, inputs)
        if self.format.is_nested and is_readable(scale):
            nested.check_pairs(scale)

    @property
    def codes(self) -> Codes:
        return Codes(self.qdata, self.packing)

    @property
    def scales(self) -> Scales:
        return Scales(self.scale, self.grid, self.extra, self.format.extra)

    @property
    def prepared(self) -> Prepared | None:
        """The backend's prepared call, made anew when the codes or scales move, as under FSDP or a swap of `.data`."""
        addresses: tuple[int, ...] = torch_private.address(self.qdata), torch_private.address(self.scale)
        if self.extra is not None:
            addresses += (torch_private.address(self.extra),)
        kept, state = self._prepared, (*addresses, torch_private.version_of(self.scale))
        if kept is None or kept[0] != state:
            if kept is not None and self.is_cpu:  # a swap of `.data` counts as no write
                self.check_scales(self.scale)
            has_kernels = self.spec is not None and self.places is None and all(addresses)
            kept = self._prepared = state, kernels.prepare(as_weight(self), self.dtype) if has_kernels else None
        return kept[1]

    @classmethod
    def from_float(cls, tensor: Tensor, config: str | Config = "int8") -> "QuantizedTensor":
        """Quantizes a weight laid out as `[..., outputs, inputs]`."""
        config = resolve(config)
        check_quantizable(tensor, "the tensor")
        if hasattr(tensor, "device_mesh"):
            raise TypeError("from_float takes a whole tensor, not a DTensor; use quantize_ on its module")
        return quantize(tensor.detach(), weight_grid(tensor.ndim, block_of(config)), format_of(config))

    @property
    def block_size(self) -> tuple[int, ...]:
        """The elements that share a scale, for each dim. A slice can start partway into its first block."""
        shape = self.grid.folded_from or self.shape
        return tuple(axis.block or size for axis, size in zip(self.grid.axes, shape))

    def dequantize(self) -> Tensor:
        """The plain tensor that this one stands for."""
        scales = Scales(self.scale, self.grid, self.extra, self.format.extra)
        values = scales.decode(Codes(self.qdata, self.packing)).to(self.dtype)
        return values if self.places is None else placing.picked(values, self.grid, self.places)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # Torch's own setter would change the wrapper and leave the old codes in it.
        if not isinstance(value, QuantizedTensor):
            raise TypeError("cannot assign floats to a QuantizedTensor's .data; .copy_() requantizes them")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        QuantizedTensor.__init__(self, *_arguments(value.codes, value.scales, value.format, value.dtype, value.places))

    def rebuilt(self, codes: Codes, scales: Scales, on_places: TensorOp = Tensor.detach) -> "QuantizedTensor":
        places = None if self.places is None else on_places(self.places)
        return from_parts(codes, scales, self.format, self.dtype, places)

    def in_order(self) -> "QuantizedTensor":
        """Returns itself, or for reordered groups a copy with each code in its input's place and a scale for each."""
        if self.places is None:
            return self
        return from_parts(*placing.in_order(self.codes, self.scales, self.places), self.format, self.dtype)

    def adopt(self, scales: Scales) -> None:
        """Puts other scales beside the same codes."""
        QuantizedTensor.__init__(self, *_arguments(self.codes, scales, self.format, self.dtype, self.places))

    def __repr__(self) -> str:  # type: ignore[override]
        fields = {
            "shape": list(self.shape),
            "codes": dtype_name(self.format.element),
            "block_size": self.block_size,
            "extra": self.format.extra,
            "reordered": None if self.places is None else True,
            "activations": dtype_name(self.format.activations),
            "dtype": dtype_name(self.dtype),
            "device": None if self.is_cpu else self.device,
        }
        return f"QuantizedTensor({', '.join(f'{k}={v}' for k, v in fields.items() if v is not None)})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in ("qdata", "scale", "extra", "places") if getattr(self, name) is not None]
        return names, (self.grid, self.format, self.dtype, self.packing)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Tensor:
        grid, format, dtype, packing = context
        extra, places = inner.get("extra"), inner.get("places")
        return QuantizedTensor(inner["qdata"], inner["scale"], grid, format, dtype, extra, packing, places)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, pickling.to_plain_values(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = self.detach().clone()
        return torch.nn.Parameter(clone, self.requires_grad) if isinstance(self, torch.nn.Parameter) else clone

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        # A distributed checkpoint fills a tensor piece by piece, and its pieces can share a scale.
        return self.rebuilt(self.codes, self.scales.on(self.grid._replace(hold=Hold.REFILLING)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in TORCH_FUNCTIONS:
            return TORCH_FUNCTIONS[func](*args, **(kwargs or {}))
        with torch_private.without_subclass_functions():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor unwraps itself first
        key = func if func in _ATEN_OPS else str(func)
        handler = _ATEN_OPS.get(key)
        if handler is None:
            # Under inference_mode, ops that torch defines in terms of others arrive whole.
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise unsupported(str(func))
            return result
        if key not in _FOLDED_OPS and any(_is_folded(arg) for arg in args):
            raise unsupported(f"{func} on a view that runs across its scale blocks")
        if key not in _REORDERED_OPS:
            args = [_in_order(arg) for arg in args]
        if not torch_private.is_view_op(func):
            return handler(*args, **kwargs)
        # A view is an inference tensor exactly when its base is, whatever mode is on now.
        with torch.inference_mode(args[0].is_inference()), torch.no_grad():
            return torch_private.return_and_correct_aliasing(func, args, kwargs, handler(*args, **kwargs))


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"QuantizedTensor does not support {what}. Call .dequantize() first to get a plain tensor."
    )


def check_quantizable(tensor: Tensor, name: str) -> None:
    if isinstance(tensor, QuantizedTensor) or torchao_names.is_torchao(tensor):
        raise ValueError(f"{name} is already quantized; a second rounding would lose accuracy")
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a float32, bfloat16, float16 or float64 tensor; got {kind}")
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have at least one dim")


def from_parts(
    codes: Codes, scales: Scales, format: Format, dtype: torch.dtype, places: Tensor | None = None
) -> QuantizedTensor:
    return QuantizedTensor(*_arguments(codes, scales, format, dtype, places))


def _arguments(codes: Codes, scales: Scales, format: Format, dtype: torch.dtype, places: Tensor | None) -> tuple:
    return codes.stored, scales.stored, scales.grid, format, dtype, scales.extra, codes.packing, places


def as_weight(tensor: QuantizedTensor, ends: Tensor | None = None) -> Weight:
    """A matrix or a stack, as the kernels take it. Reordered groups are sorted."""
    assert tensor.spec is not None
    packing = None if tensor.packing is None else Codes(tensor.qdata, tensor.packing).local_packing
    return Weight(tensor.qdata, tensor.scale, tensor.spec, ends, tensor.extra, packing)


def quantize(tensor: Tensor, grid: Grid, format: Format) -> QuantizedTensor:
    can_look = not torch.compiler.is_compiling() and torch_private.has_values(tensor)
    name = f"a tensor of shape {list(tensor.shape)}" if can_look else ""
    if can_look:
        if not math.isfinite(peak := rounding.largest_magnitude(tensor)):
            raise ValueError(f"cannot quantize {name} that holds NaN or infinity")
        format = rounding.fitted_format(peak, tensor.shape, grid, format, name)
    codes, scales = rounding.rounded_whole(tensor, grid, format)
    if can_look and rounding.may_lose_rows(grid, format):
        rounding.check_rows(rounding.nonzero_rows(tensor, scales, format.element), name)
    return from_parts(codes, scales, format, tensor.dtype)


def restore(codes: Tensor, scale: Tensor, description: dict[str, Any]) -> Tensor:
    """Unpickles a QuantizedTensor. Stored files name this function, so it stays here under this name."""
    parts = pickling.from_plain_values(codes, scale, description)
    tensor = assemble(*parts, description["dtype"], description.get("places"))
    return torch.nn.Parameter(tensor, requires_grad=False) if description["is_parameter"] else tensor


def assemble(
    codes: Codes, scales: Scales, format: Format, dtype: torch.dtype, places: Tensor | None = None
) -> QuantizedTensor:
    """Builds a tensor from parts that come from a file, after checking them: the kernels trust its grid."""
    scale, grid, extra, _ = scales
    shape = grid.folded_from or codes.shape
    if (
        len(grid.axes) != len(shape)
        or any(min(axis) < 0 or (axis.home and not axis.block) for axis in grid.axes)
        or (list(scale.shape), scale.dtype) != (grid.counts(shape), format.scale_dtype)
        or codes.element != format.element
        or not packed_parts_fit(codes.stored, codes.packing and codes.local_packing, scale, extra, format.extra)
    ):
        raise ValueError(f"{scale.dtype} scales of {list(scale.shape)} do not fit codes of {list(shape)} in {grid}")
    tensor = from_parts(codes, scales, format, dtype, places)
    if format.element == INT4:  # grouped int8 sums floats instead
        tensor.check_scales(scale)
    return tensor


def _described(part: Any) -> str:
    return f"{part.dtype} of {list(part.shape)}" if isinstance(part, Tensor) else type(part).__name__


def _in_order(arg: Any) -> Any:
    return arg.in_order() if isinstance(arg, QuantizedTensor) else arg


def _is_folded(arg: Any) -> bool:
    if isinstance(arg, list):
        return any(map(_is_folded, arg))
    return isinstance(arg, QuantizedTensor) and arg.grid.folded_from is not None


def _compile_key(tensor: QuantizedTensor) -> str:
    inner = [(part.shape, part.stride(), part.dtype, part.device) for part in tensor.parts()]
    return repr((inner, tensor.__tensor_flatten__()[1], tensor.requires_grad, oplib.SCHEMAS))


patches.allow_in_safe_pickles(restore)
patches.extend_compile_cache_key(QuantizedTensor, _compile_key)
patches.keep_the_ends_of_compiled_loops()
patches.let_compiled_loops_read_e8m0()
