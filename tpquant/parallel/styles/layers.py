"""Styles that split a linear layer, an embedding or a bare parameter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from tpquant._support import torch_private
from tpquant.comm.collectives import all_sum, fan_out
from tpquant.comm.transport import Transfer
from tpquant.linear import TPContext, linear
from tpquant.linear.stages import transfers_of
from tpquant.nn import modules
from tpquant.nn.dispatch import linear_fn_of
from tpquant.nn.state import state_of
from tpquant.parallel.styles import activations, dropout, randomness
from tpquant.parallel.styles.activations import Placements, is_last, split_dim
from tpquant.parallel.styles.base import Site, Style
from tpquant.parallel.styles.splitter import ChunkSplitter, Splitter
from tpquant.sharding.layout import Layout


@dataclass(frozen=True, kw_only=True)
class LayerStyle(Style):
    """The base of `Colwise` and `Rowwise`, with the options that they share.

    Args:
        input_layouts: The placement that a plain input has. A DTensor input knows its own.
        output_layouts: The placement that the output should have.
        use_local_output: True for a plain output, False for a DTensor. By default, the input's kind.
        parts: For a fused weight, the number of equal parts or their proportions, such as `(2, 1, 1)`.
        local: Keep plain local parameters, and leave communication to a parent's `gather` style.
    """

    input_layouts: Placements = None
    output_layouts: Placements = None
    use_local_output: bool | None = None
    parts: int | Sequence[int] = 1
    local: bool = False

    splits_outputs: ClassVar[bool]
    input_dim: int | None = field(init=False, repr=False)
    output_dim: int | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_dim", split_dim(self.input_layouts, None if self.splits_outputs else -1))
        object.__setattr__(self, "output_dim", split_dim(self.output_layouts, -1 if self.splits_outputs else None))
        if self.local and (self.input_layouts or self.output_layouts or self.use_local_output is False):
            raise ValueError("a local style does not communicate, so it takes no layouts")

    @property
    def stays_split(self) -> bool:
        """Whether the split side of this layer stays split, and is not gathered at once."""
        return (self.output_dim if self.splits_outputs else self.input_dim) is not None

    def weight_dim(self, module: nn.Module) -> int:
        inputs_first = isinstance(module, nn.Embedding) or modules.stores_transposed(module)
        outputs_dim, inputs_dim = (1, 0) if inputs_first else (0, 1)
        return outputs_dim if self.splits_outputs else inputs_dim

    def layouts(self, module: nn.Module, splitter: Splitter) -> dict[str, Layout]:
        if not modules.is_layer(module):
            raise TypeError(f"it splits a linear layer or an embedding, not a {type(module).__name__}")
        if getattr(module, "max_norm", None) is not None:
            raise ValueError("an embedding with max_norm rewrites its rows as it runs, and cannot be split")
        if getattr(module, "scale_grad_by_freq", False) or getattr(module, "sparse", False):
            raise ValueError("an embedding with scale_grad_by_freq or sparse gradients cannot be split")
        if self.use_local_output is False and type(splitter) is Splitter:
            splitter = ChunkSplitter(splitter.world_size)
        dim = self.weight_dim(module)
        size = self._width(module.get_parameter("weight").shape[dim], splitter)
        return self.layouts_for(module, splitter.layout(dim, size, self.parts, summed=not self.splits_outputs))

    def layouts_for(self, module: nn.Module, cuts: Layout) -> dict[str, Layout]:
        layout = cuts._replace(dim=self.weight_dim(module))
        if self.splits_outputs and getattr(module, "bias", None) is not None:
            return {"weight": layout, "bias": layout._replace(dim=0)}
        return {"weight": layout}

    def parameter_layout(self, parameter: Tensor, splitter: Splitter) -> Layout:
        """Returns the layout for a plan entry that names a parameter of the shape `[..., outputs, inputs]`."""
        dim = max(0, parameter.ndim - (2 if self.splits_outputs else 1))
        summed = not self.splits_outputs and parameter.ndim > 1
        return splitter.layout(dim, self._width(parameter.shape[dim], splitter), self.parts, summed)

    def _width(self, held: int, splitter: Splitter) -> int:
        return held

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        module, class_forward = site.module, type(site.module).forward
        if state_of(module).patched_forward is None and len(args) + len(kwargs) == 1:
            x = args[0] if args else next(iter(kwargs.values()))
            if class_forward is nn.Linear.forward:
                return self.linear(site, x, site.local("weight"), site.local("bias"))
            if class_forward is nn.Embedding.forward:
                return self.embedding(site, x, self.table(site, site.local("weight")))
            if modules.is_plain_linear(module):
                weight = site.local("weight")
                return self.linear(site, x, weight.t() if modules.is_conv1d(module) else weight, site.local("bias"))
        # A subclass does more than the layer's own op, so let it run, and take over just that op.
        local = {name: site.local(name) for name in ("weight", "bias") if getattr(module, name, None) is not None}
        mode = _TakeOver(self, site, local["weight"])
        with mode:
            out = site.run_module(args, kwargs, local)
        if not mode.happened:
            raise RuntimeError(
                f"{site.name}: {type(module).__name__}.forward does not pass its weight to F.linear or "
                "F.embedding, so it cannot be split; leave it out of the plan or write a style for it"
            )
        return out

    def table(self, site: Site, weight: Tensor) -> Tensor:
        """Returns what an embedding looks its rows up in, which quantization-aware training rounds first."""
        if (linear_fn := linear_fn_of(site.module)) is linear:
            return weight
        return linear_fn.rounded(
            weight, TPContext(site.group, site.layouts["weight"], splits_inputs=self.splits_outputs)
        )

    def wants_dtensor(self, x: Tensor) -> bool:
        return isinstance(x, DTensor) if self.use_local_output is None else not self.use_local_output

    def linear(self, site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def embedding(self, site: Site, ids: Tensor, table: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Colwise(LayerStyle):
    """Column-parallel: each rank computes some outputs. By default the input is replicated and the output is split."""

    splits_outputs: ClassVar[bool] = True
    is_default: bool = field(init=False, repr=False)  # a plain input then needs nothing but the local matmul

    def __post_init__(self) -> None:
        super().__post_init__()
        default = self.input_dim is None and self.output_dim == -1 and self.use_local_output is not False
        object.__setattr__(self, "is_default", default)

    def linear(self, site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        linear_fn, tp = linear_fn_of(site.module), site.tp_contexts["weight"]
        if site.may_drop_out and self.output_dim == -1:
            randomness.enter_split_region(site.sizes["weight"], dropout.unmarked(x))
        if type(x) is Tensor and self.is_default and not (torch.is_grad_enabled() and x.requires_grad):
            out = linear_fn(x, weight, bias, tp)
            return site.as_shard(out) if site.may_drop_out else out
        whole = fan_out(activations.replicated(site, x, self.input_dim), site.group)
        return self._output(site, linear_fn(whole, weight, bias, tp), self.wants_dtensor(x))

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        if self.output_dim is not None:
            return []
        return [Transfer("all_gather", module.weight.dtype, tokens * max(layouts["weight"].sizes))]

    def embedding(self, site: Site, ids: Tensor, table: Tensor) -> Tensor:
        whole = activations.replicated(site, ids, self.input_dim)
        return self._output(site, _look_up(site, whole, table, 0), self.wants_dtensor(ids))

    def _output(self, site: Site, local: Tensor, as_dtensor: bool) -> Tensor:
        layout, dim = site.layouts["weight"], self.output_dim
        if is_last(dim, local):
            if not as_dtensor:
                return site.as_shard(local)
            if layout.is_chunked:
                return activations.wrapped(site, local, -1, layout.size)
            dim = None  # no placement describes this split
        return activations.placed(site, activations.all_features(site, local, layout), dim, as_dtensor)


@dataclass(frozen=True, kw_only=True)
class ColwiseSharded(Colwise):
    """`Colwise` for a module that already holds this rank's shard."""

    def _width(self, held: int, splitter: Splitter) -> int:
        return sum(splitter.sizes)  # type: ignore[attr-defined]


@dataclass(frozen=True, kw_only=True)
class Rowwise(LayerStyle):
    """Row-parallel: each rank takes some inputs, and the results are all-reduced. An embedding splits by vocabulary."""

    splits_outputs: ClassVar[bool] = False

    def linear(self, site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if site.may_drop_out:
            randomness.leave_split_region()
        local, dim, linear_fn = self._input(site, dropout.unmarked(x)), self.output_dim, linear_fn_of(site.module)
        tp = TPContext(site.group, site.layouts["weight"], splits_inputs=True, reduces=site.group.size > 1)
        if self.local:
            once = bias if bias is None else fan_out(bias, site.group) * (site.group.rank == 0)
            return linear_fn(local, weight, once, tp._replace(reduces=False))
        scatter_dim = None if dim is None or is_last(dim, local) else activations.wrap_dim(dim, local)
        if scatter_dim is not None and tp.reduces:
            tp = tp._replace(scatter_dim=scatter_dim)
        out = linear_fn(local, weight, bias, tp)
        if scatter_dim is None:
            return activations.placed(site, out, dim, self.wants_dtensor(x))
        if self.wants_dtensor(x):
            return activations.wrapped(site, out, scatter_dim, local.shape[scatter_dim])
        return site.as_shard(out)

    def _traffic(self, module: Any, layouts: dict[str, Layout], tokens: int, model: Any) -> list[Transfer]:
        weight = module.weight
        if self.local:
            return []
        if isinstance(module, nn.Embedding):
            return [Transfer("sum", weight.dtype, tokens * weight.shape[1])]
        return transfers_of(weight.t() if modules.stores_transposed(module) else weight, layouts["weight"], tokens)

    def _input(self, site: Site, x: Tensor) -> Tensor:
        layout = site.layouts["weight"]
        if x.shape[-1] == site.sizes["weight"][site.group.rank] and type(x) is Tensor and self.input_dim == -1:
            return x  # the commonest case
        if (local := self.local_input(site, x, layout)) is not None:
            return local
        return activations.local_features(site, self.replicated_input(site, x), layout)

    def local_input(self, site: Site, x: Tensor, layout: Layout) -> Tensor | None:
        """Returns this rank's features if that is what the input has, and None if it has all of them."""
        sizes, width = layout.sizes, x.shape[-1]
        local_width = sizes[site.group.rank]
        if isinstance(x, DTensor):
            if width == layout.size and layout.is_chunked and is_last(activations.dtensor_dim(site, x), x):
                return x.to_local()
        elif is_last(self.input_dim, x):
            if width == local_width:
                return x
            if local_width == 0 and width in sizes:
                return x[..., :0]  # this rank only repeated another's head
        if width != layout.size:
            raise RuntimeError(
                f"{site.name} got an input of shape {list(x.shape)}, but its last dim must be this rank's "
                f"{local_width} features or all {layout.size}. Is the layer before it sharded colwise in the same way?"
            )
        return None

    def replicated_input(self, site: Site, x: Tensor) -> Tensor:
        """Returns all of an input that has the whole width, which is unmistakable even where a share was expected."""
        return activations.replicated(site, x, None if is_last(self.input_dim, x) else self.input_dim)

    def embedding(self, site: Site, ids: Tensor, table: Tensor) -> Tensor:
        # Ids have no features to be split along, so they are replicated by default.
        whole = activations.replicated(site, ids, None if self.input_dim == -1 else self.input_dim)
        layout = site.layouts["weight"]
        torch_private.assert_on_device(
            ((whole >= 0) & (whole < layout.size)).all(), "a token id is outside the vocabulary"
        )
        ((start, stop),) = layout.ranges[site.group.rank]
        if start == stop:
            rows = torch.zeros(*whole.shape, table.shape[1], dtype=table.dtype, device=whole.device)
            rows = rows + table.sum() if table.requires_grad else rows
        else:
            rows = _look_up(site, (whole - start).clamp(0, stop - start - 1), table, start)
            rows = rows.masked_fill(((whole < start) | (whole >= stop)).unsqueeze(-1), 0)
        if self.local:
            return rows
        return activations.placed(site, all_sum(rows, site.group), self.output_dim, self.wants_dtensor(ids))


def _look_up(site: Site, ids: Tensor, table: Tensor, first_row: int) -> Tensor:
    padding: Any = site.module.padding_idx
    held = padding is not None and 0 <= padding - first_row < table.shape[0]
    return F.embedding(ids, table, padding - first_row if held else None)


class _TakeOver(TorchFunctionMode):
    def __init__(self, style: LayerStyle, site: Site, weight: Tensor) -> None:
        super().__init__()
        self.style, self.site, self.weight, self.happened = style, site, weight, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func is not F.linear and func is not F.embedding) or len(args) < 2 or args[1] is not self.weight:
            return func(*args, **kwargs)
        self.happened = True
        if func is F.embedding:
            return self.style.embedding(self.site, args[0], self.style.table(self.site, self.weight))
        return self.style.linear(self.site, args[0], self.weight, args[2] if len(args) > 2 else kwargs.get("bias"))
