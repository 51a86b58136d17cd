"""Our equivalents of torch's own styles, so that a plan written for `parallelize_module` runs as it is."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, parallel

from tpquant.parallel.styles import activations
from tpquant.parallel.styles.base import Site, Style
from tpquant.parallel.styles.blocks import SequenceParallel
from tpquant.parallel.styles.layers import Colwise, Rowwise


class Move(NamedTuple):
    """Redistributes a tensor from one split dim to another. None is replicated."""

    given: int | None
    desired: int | None
    as_dtensor: bool

    def __call__(self, site: Site, x: Tensor) -> Tensor:
        if self.given is not None and self.given == self.desired and not isinstance(x, DTensor):
            if not self.as_dtensor:
                return x
            return activations.wrapped(site, x, self.given, activations.chunked_size(site, x, self.given))
        return activations.placed(site, activations.replicated(site, x, self.given), self.desired, self.as_dtensor)


@dataclass(frozen=True)
class PrepareAny(Style):
    """Moves any of a module's inputs and outputs to other placements. None leaves one as it is."""

    inputs: tuple[Move | None, ...] = ()
    named_inputs: tuple[tuple[str, Move | None], ...] = ()
    outputs: tuple[Move | None, ...] = ()

    @property
    def input_dims(self) -> list[int | None]:
        return [move.given for move in (*self.inputs, *dict(self.named_inputs).values()) if move]

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        named = {name: move(site, kwargs[name]) for name, move in self.named_inputs if move and name in kwargs}
        out = site.run_module(_moved(site, self.inputs, args, "positional inputs"), kwargs | named)
        if not self.outputs:
            return out
        outputs = _moved(site, self.outputs, out if isinstance(out, tuple) else (out,), "outputs")
        return outputs[0] if len(outputs) == 1 else outputs


def _moved(site: Site, moves: tuple[Move | None, ...], values: tuple[Any, ...], what: str) -> tuple[Any, ...]:
    if not moves:
        return values
    if len(moves) != len(values):
        raise ValueError(f"{site.name} has {len(values)} {what}, but its style gives layouts for {len(moves)}")
    return tuple(move(site, value) if move else value for move, value in zip(moves, values))


def equivalent(style: Any) -> Style:
    # torchao's subclasses only move its casts. Any other may do what we know nothing of.
    is_known = type(style).__module__.startswith(("torch.", "torchao."))
    if is_known and isinstance(style, parallel.ColwiseParallel | parallel.RowwiseParallel):
        return (Colwise if isinstance(style, parallel.ColwiseParallel) else Rowwise)(
            input_layouts=style.input_layouts,
            output_layouts=style.output_layouts,
            use_local_output=style.use_local_output,
        )
    if is_known and isinstance(style, parallel.SequenceParallel):
        (placement,) = style.sequence_sharding
        return SequenceParallel(sequence_dim=placement.dim, use_local_output=style.use_local_output)
    if is_known and isinstance(style, parallel.PrepareModuleInput):
        return _preparing(style, None)
    if is_known and isinstance(style, parallel.PrepareModuleOutput):
        return _preparing(None, style)
    if is_known and isinstance(style, parallel.PrepareModuleInputOutput):
        return _preparing(style.prepare_module_input, style.prepare_module_output)
    raise TypeError(f"tpquant has no equivalent of {type(style).__name__}; write it as a tpquant.styles.Style")


def _preparing(before: Any, after: Any) -> PrepareAny:
    inputs, named, outputs = [], [], []
    if before is not None:
        pairs = zip(before.input_layouts or (), before.desired_input_layouts or ())
        inputs = [_move(*pair, before) for pair in pairs]
        desired = before.desired_input_kwarg_layouts
        named = [(name, _move(given, desired.get(name), before)) for name, given in before.input_kwarg_layouts.items()]
    if after is not None:
        outputs = [_move(*pair, after) for pair in zip(after.output_layouts, after.desired_output_layouts)]
    return PrepareAny(tuple(inputs), tuple(named), tuple(outputs))


def _move(given: Any, desired: Any, style: Any) -> Move | None:
    if given is None:
        return None
    given_dim = activations.split_dim(given, None)
    return Move(given_dim, activations.split_dim(desired, given_dim), not style.use_local_output)
