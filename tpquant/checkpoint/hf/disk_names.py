"""Takes tensors under the names that a model's checkpoint has on disk, where transformers renames or fuses them."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tpquant.checkpoint.hf import skeleton
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Box, Stored
from tpquant.sharding.layout import Range, length
from tpquant.sharding.region import Region


@dataclass(eq=False)
class Piece:
    """A tensor on disk from which weights are made. Until it is given, it reads as NaN."""

    name: str
    shape: tuple[int, ...]
    tensor: Tensor | None = None
    was_read: bool = False
    # What it goes into: a weight's name, and the expert's index if that weight is a stack.
    uses: list[tuple[str, Range | None]] = field(default_factory=list)

    def __str__(self) -> str:
        return self.name

    def read(self, ranges: Box) -> Tensor:
        self.was_read = True
        if self.tensor is None:
            return torch.full(list(map(length, ranges)), torch.nan, device="cpu")
        return Region(self.shape, ranges, ()).take(self.tensor).cpu()


class DiskNames:
    """How the names on disk of one of transformers' models relate to its own."""

    def __init__(self, model: Any, meta_model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(meta_model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._prefix, self._state = meta_model.base_model_prefix, meta_model.state_dict()
        on_disk = _in_original_format(meta_model, self._state)
        pieces = {name: Piece(name, tuple(x.shape)) for name, x in on_disk.items() if self._converted(name)[1]}
        self._pieces = {self._key(name): piece for name, piece in pieces.items()}
        matched = skeleton.build_like(model, pieces) if pieces else None
        sources = matched.sources.items() if matched else ()
        self.weights = {name: stored for name, stored in sources if isinstance(next(views.leaves(stored)), Piece)}
        self.pieces_of: dict[tuple[str, Range | None], list[Piece]] = {}
        for name, stored in self.weights.items():
            for expert in [(i, i + 1) for i in range(stored.shape[0])] if len(stored.shape) == 3 else [None]:
                self.pieces_of[name, expert] = _pieces_in(stored, expert)
                for piece in self.pieces_of[name, expert]:
                    piece.uses.append((name, expert))

    def renamed(self, name: str) -> str | None:
        """Returns the model's name for a tensor that is only renamed, and not fused or split."""
        target, pattern = self._converted(name)
        return None if pattern else target

    def piece(self, name: str) -> Piece | None:
        return self._pieces.get(self._key(name))

    def _converted(self, name: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(name, self._renamings, self._converters, self._prefix, self._state)

    def _key(self, name: str) -> tuple[str, str | None, tuple[str, ...]]:
        """Returns a key that all the spellings of one tensor's name share."""
        return *self._converted(name), tuple(part for part in name.split(".") if part.isdigit())


_known: "weakref.WeakKeyDictionary[nn.Module, DiskNames | None]" = weakref.WeakKeyDictionary()


def disk_names(model: nn.Module) -> DiskNames | None:
    """Returns a model's names on disk, or None unless it is one of transformers' models."""
    if model not in _known:
        built = skeleton.build_like(model, {})
        _known[model] = built and DiskNames(model, built.model)
    return _known[model]


def is_in_original_format(model: nn.Module) -> bool:
    """Whether the model is known to hold its tensors under the names, and in the layouts, of its published files."""
    if not (built := skeleton.build_like(model, {})):
        return False
    state = built.model.state_dict()
    on_disk = _in_original_format(built.model, state)
    return on_disk.keys() == state.keys() and all(on_disk[name] is state[name] for name in state)


def _in_original_format(meta_model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    meta_model._weight_conversions = None  # or only the rules that its own loading used would be undone
    return revert_weight_conversion(meta_model, dict(state))


def _pieces_in(stored: Stored, expert: Range | None) -> list[Piece]:
    pieces: list[Any] = list(dict.fromkeys(views.leaves(stored)))
    if expert is None or len(pieces) == 1:
        return pieces
    for piece in pieces:
        piece.was_read = False
    # Pieces are joined along the experts and along one more dim, so the first row and column touch them all.
    _, rows, columns = views.everything(stored)
    stored.read(((expert,), rows, ((0, 1),)))
    stored.read(((expert,), ((0, 1),), columns))
    return [piece for piece in pieces if piece.was_read]
