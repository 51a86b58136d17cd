"""The tensor subclass. Its aten ops are in the `ops_*` modules, which fill the tables here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant import kernels
from tpquant._support import oplib, patches, torch_private
from tpquant.formats import casts, torchao_names
from tpquant.formats.configs import Config, block_of, format_of, resolve
from tpquant.formats.elements import FLOAT_DTYPES, dtype_name
from tpquant.formats.format import Format
from tpquant.formats.grid import Axis, Grid, Hold, weight_grid
from tpquant.kernels.interface import LinearSpec, Prepared, Weight, linear_spec
from tpquant.tensor import rounding
from tpquant.tensor.codes import Codes
from tpquant.tensor.hollow import HollowTensor
from tpquant.tensor.scales import Scales, as_bytes

Handler = Callable[..., Any]
_ATEN_OPS: dict[Any, Handler] = {}
_FOLDED_OPS: set[Any] = set()
TORCH_FUNCTIONS: dict[Any, Handler] = {}

PICKLE_VERSION = 1


def implements(*ops: Any, folded: bool = False) -> Callable[[Handler], Handler]:
    """Registers a handler, which gets the op's own arguments. `folded` ones also take a folded view.

    An op that may not exist, because it is private or another library's, is given by name.
    """

    def register(handler: Handler) -> Handler:
        _ATEN_OPS.update(dict.fromkeys(ops, handler))
        _FOLDED_OPS.update(ops if folded else ())
        return handler

    return register


class QuantizedTensor(HollowTensor):
    """8-bit codes and block scales that stand for a float tensor. Make one with `from_float`.

    Attributes:
        qdata: The codes, int8 or FP8, in the tensor's own shape.
        scale: One scale for each block that the tensor touches: float32, or E8M0 for MX formats.
    """

    qdata: Tensor
    scale: Tensor
    grid: Grid
    format: Format
    spec: LinearSpec | None  # for the kernels, if this is a matrix or a stack of them
    _prepared: tuple[tuple[int, int], Prepared | None] | None  # with the addresses that it is for

    remedy = (
        "a QuantizedTensor has its data in .qdata and .scale. Call .dequantize() for its values, and save a quantized "
        "model with tpquant.save"
    )

    def __new__(cls, qdata: Tensor, *description: Any, requires_grad: bool = False, **named: Any) -> Any:
        if isinstance(qdata, QuantizedTensor):
            # Libraries such as accelerate make a parameter anew as `type(old)(value, requires_grad=...)`.
            return torch.nn.Parameter(qdata, *description or [requires_grad])
        dtype = named["dtype"] if named else description[-1]
        return torch_private.make_wrapper(cls, Codes(qdata), dtype)

    def __init__(
        self, qdata: Tensor, scale: Any = None, grid: Any = None, format: Any = None, dtype: Any = None, **unused: Any
    ) -> None:
        if not isinstance(qdata, QuantizedTensor):
            spec = linear_spec(grid, format) if len(grid.axes) >= 2 and not grid.folded_from else None
            self.__dict__.update(qdata=qdata, scale=scale, grid=grid, format=format, spec=spec, _prepared=None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("qdata", "scale"):
            old = getattr(self, name)
            if not isinstance(value, Tensor) or (value.dtype, value.shape) != (old.dtype, old.shape):
                given = f"{value.dtype} of {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(f"this tensor's .{name} must stay {old.dtype} of {list(old.shape)}; got {given}")
            self._prepared = None
        super().__setattr__(name, value)

    def parts(self) -> list[Tensor]:
        return [self.qdata, self.scale]

    @property
    def codes(self) -> Codes:
        return Codes(self.qdata)

    @property
    def scales(self) -> Scales:
        return Scales(self.scale, self.grid)

    @property
    def prepared(self) -> Prepared | None:
        """It is prepared anew whenever the codes or scales have moved, as under FSDP or after a swap of `.data`."""
        addresses, kept = (torch_private.address(self.qdata), torch_private.address(self.scale)), self._prepared
        if kept is None or kept[0] != addresses:
            has_kernels = self.spec is not None and all(addresses)
            kept = self._prepared = addresses, kernels.prepare(as_weight(self), self.dtype) if has_kernels else None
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
        return Scales(self.scale, self.grid).decode(Codes(self.qdata)).to(self.dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # Torch's own setter would change the wrapper and leave the old codes in it.
        if not isinstance(value, QuantizedTensor):
            raise TypeError("cannot assign floats to a QuantizedTensor's .data; .copy_() requantizes them")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        QuantizedTensor.__init__(self, value.qdata, value.scale, value.grid, value.format, value.dtype)

    def rebuilt(self, codes: Codes, scales: Scales) -> "QuantizedTensor":
        return from_parts(codes, scales, self.format, self.dtype)

    def adopt(self, scales: Scales) -> None:
        """Puts other scales beside the same codes."""
        QuantizedTensor.__init__(self, self.qdata, scales.stored, scales.grid, self.format, self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        fields = {
            "shape": list(self.shape),
            "codes": dtype_name(self.format.element),
            "block_size": self.block_size,
            "activations": dtype_name(self.format.activations),
            "dtype": dtype_name(self.dtype),
            "device": None if self.is_cpu else self.device,
        }
        return f"QuantizedTensor({', '.join(f'{k}={v}' for k, v in fields.items() if v is not None)})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["qdata", "scale"], (self.grid, self.format, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Tensor:
        return QuantizedTensor(inner["qdata"], inner["scale"], *context)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Only tensors and plain values, so that stored files outlive changes to the classes here.
        description = {
            "version": PICKLE_VERSION,
            "axes": [tuple(axis) for axis in self.grid.axes],
            "hold": int(self.grid.hold is not Hold.WHOLE),
            "folded_from": self.grid.folded_from,
            "format": tuple(self.format),
            "dtype": self.dtype,
            "scale_dtype": self.scale.dtype,
            "is_parameter": isinstance(self, torch.nn.Parameter),
        }
        return restore, (self.codes.unpacked(), as_bytes(self.scale), description)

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


def from_parts(codes: Codes, scales: Scales, format: Format, dtype: torch.dtype) -> QuantizedTensor:
    return QuantizedTensor(codes.stored, scales.stored, scales.grid, format, dtype)


def as_weight(tensor: QuantizedTensor, ends: Tensor | None = None) -> Weight:
    """A matrix or a stack, as the kernels take it."""
    assert tensor.spec is not None
    return Weight(tensor.qdata, tensor.scale, tensor.spec, ends)


def quantize(tensor: Tensor, grid: Grid, format: Format) -> QuantizedTensor:
    absmax = casts.block_absmax(tensor, grid.blocking)
    can_look = not torch.compiler.is_compiling() and torch_private.has_values(absmax)
    if can_look and not absmax.isfinite().all():
        raise ValueError(f"cannot quantize a tensor of shape {list(tensor.shape)} that holds NaN or infinity")
    codes, scales = rounding.rounded(tensor, absmax, grid, format)
    if can_look and rounding.may_lose_rows(grid):
        rounding.warn_of_lost_rows(rounding.nonzero_rows(tensor, codes), f"a tensor of shape {list(tensor.shape)}")
    return from_parts(codes, scales, format, tensor.dtype)


def is_exact(tensor: Tensor) -> bool:
    """Whether a layer with this weight gives the same bits at every world size."""
    local = torch_private.stored_local(tensor)
    if not isinstance(local, QuantizedTensor) or local.spec is None:
        return False
    *stack, rows, cols = local.grid.axes
    return linear_spec(Grid((*stack, cols, rows)) if rows.is_input else local.grid, local.format).exact


def stored_bytes(tensor: Tensor) -> int:
    """The memory that this rank's part of a tensor takes."""
    local = torch_private.stored_local(tensor)
    return sum(part.nbytes for part in local.parts()) if isinstance(local, QuantizedTensor) else local.nbytes


def restore(codes: Tensor, scale: Tensor, description: dict[str, Any]) -> Tensor:
    """Unpickles a QuantizedTensor. Stored files name this function, so it stays here under this name."""
    if description["version"] > PICKLE_VERSION:
        raise ValueError(f"this QuantizedTensor has format version {description['version']}; upgrade tpquant")
    axes = tuple(Axis(*axis) for axis in description["axes"])
    grid = Grid(axes, Hold.CUT if description["hold"] else Hold.WHOLE, description["folded_from"])
    format = Format(*description["format"])
    tensor = assemble(
        codes.view(format.element), scale.view(description["scale_dtype"]), grid, format, description["dtype"]
    )
    return torch.nn.Parameter(tensor, requires_grad=False) if description["is_parameter"] else tensor


def assemble(codes: Tensor, scale: Tensor, grid: Grid, format: Format, dtype: torch.dtype) -> QuantizedTensor:
    """The constructor for parts that come from a file: the kernels trust a tensor's grid."""
    shape = grid.folded_from or codes.shape
    if (
        len(grid.axes) != len(shape)
        or any(min(axis) < 0 or (axis.home and not axis.block) for axis in grid.axes)
        or (list(scale.shape), scale.dtype) != (grid.counts(shape), format.scale_dtype)
        or codes.dtype != format.element
    ):
        raise ValueError(f"{scale.dtype} scales of {list(scale.shape)} do not fit codes of {list(shape)} in {grid}")
    return from_parts(Codes.of(codes), Scales(scale, grid), format, dtype)


def _is_folded(arg: Any) -> bool:
    if isinstance(arg, list):
        return any(map(_is_folded, arg))
    return isinstance(arg, QuantizedTensor) and arg.grid.folded_from is not None


def _compile_key(tensor: QuantizedTensor) -> str:
    inner = [(part.shape, part.stride(), part.dtype, part.device) for part in tensor.parts()]
    return repr((inner, tensor.__tensor_flatten__()[1], tensor.requires_grad, oplib.SCHEMAS))


patches.allow_in_safe_pickles(restore)
patches.extend_compile_cache_key(QuantizedTensor, _compile_key)
