"""Loads new weights into the served model, from inside one folder."""

import math
from pathlib import Path
from typing import Any

import torch

from tpquant._support import torch_private
from tpquant.checkpoint import adapter_base
from tpquant.checkpoint.hf import file_choice, matching
from tpquant.checkpoint.hf.checkpoint import open_checkpoint
from tpquant.checkpoint.io.hub import HubOptions, Repository
from tpquant.checkpoint.io.json_files import read_json
from tpquant.checkpoint.io.safetensors_reader import read_headers
from tpquant.checkpoint.load import WeightLoader
from tpquant.checkpoint.update import update_weights_
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group
from tpquant.kernels.cpu.native import GroupFailure
from tpquant.nn import modules
from tpquant.nn.rollback import restoring_on_error
from tpquant.nn.weights import is_quantized
from tpquant.server.fingerprint import fingerprint
from tpquant.tensor import QuantizedTensor

_NOT_OF_THE_ADAPTER = {"base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"}


class Weights:
    """The served model's weights, and their fingerprint.

    Args:
        source: What the model was loaded from.
        root: The folder that new weights may come from.
        settings: All else that the fingerprint stands for.
    """

    def __init__(self, model: Any, group: Group, source: Repository, root: Path | None, settings: Any) -> None:
        self._model, self._group, self._root, self._settings = model, group, root, settings
        with failing_together(group):
            self._adapter = _kind_of_adapter(file_choice.adapter_files(source))
            rounds_floats = not self._adapter and any(map(is_quantized, model.parameters()))
            # Whoever serves a merged model quantized has asked for that, with --quant.
            self._refuses_merged = rounds_floats and not adapter_base.has_merged_floats(source)
        self.fingerprint = fingerprint(model, group, settings)

    def load(self, path: str) -> Exception | None:
        """Replaces all weights, or all of the adapter's. If it returns an error, it has changed none on any rank."""
        try:
            with failing_together(self._group):
                repository = Repository(self._folder(path), HubOptions())
                adapter_files = file_choice.adapter_files(repository)
                if _kind_of_adapter(adapter_files) != self._adapter:
                    raise ValueError(
                        f"{path} must hold the same kind of weights that the server started with: "
                        + ("an adapter with the same config, tensors and base" if self._adapter else "a whole model")
                    )
                if self._refuses_merged and adapter_base.has_merged_floats(repository):
                    raise ValueError(
                        f"{path} has an adapter merged into a quantized base, and quantizing it again would round part "
                        "of that away. Serve an adapter's folder and send it adapters, or serve with --quant none"
                    )
            self._load_adapter(adapter_files[1]) if adapter_files else self._load_model(repository)
        except GroupFailure:
            raise
        except Exception as error:  # files can be wrong in any way, and the server must outlive that
            return error
        self.fingerprint = fingerprint(self._model, self._group, self._settings)
        return None

    def _folder(self, path: str) -> Path:
        assert self._root is not None
        root = self._root.resolve()
        folder = (root / path).resolve()
        if not (folder.is_relative_to(root) and folder.is_dir()):
            raise ValueError(f"{path!r} is not a folder inside --weights-dir")
        if not all(file.resolve().is_relative_to(root) for file in folder.rglob("*")):
            raise ValueError(f"{path!r} has a link that leads out of --weights-dir")
        return folder

    def _load_model(self, repository: Repository) -> None:
        """The folder's config builds nothing, so it can name no code to run and no other place to read."""
        model, before = self._model, _outline(self._model)
        with restoring_on_error(model):
            with failing_together(self._group):
                checkpoint = open_checkpoint(repository, repository, needs_config=False)
                match = matching.match_model(checkpoint._replace(tokenizer_repository=None), model, None)
                _check_same(_outline(model), before)
            WeightLoader(match).fill(model.device)
            with failing_together(self._group):
                _check_same(_outline(model), before)
                for name, tensor in model.named_parameters():
                    _check_finite(name, torch_private.local_tensor(tensor))

    def _load_adapter(self, file: Path) -> None:
        with failing_together(self._group):
            tensors = {name: entry.read() for name, entry in read_headers(file)[0].items()}
            for name, tensor in tensors.items():
                _check_finite(name, tensor.to(self._model.dtype))
        update_weights_(self._model, tensors)


def _kind_of_adapter(files: list[Path]) -> Any:
    """Returns all of an adapter but its values, or None for no adapter."""
    if not files:
        return None
    config = {name: value for name, value in read_json(files[0]).items() if name not in _NOT_OF_THE_ADAPTER}
    if isinstance(config.get("target_modules"), list):  # peft writes a set, in any order
        config["target_modules"].sort()
    shapes = {name: entry.shape for name, entry in read_headers(files[1])[0].items()}
    return config, shapes, adapter_base.read(files)


def _outline(model: Any) -> dict[str, Any]:
    """Returns what each weight is tied to, and its format."""
    outline: dict[str, Any] = {}
    for slots in modules.stored_slots(model):
        local = torch_private.stored_local(slots[0].get())
        kind = (local.format.as_configured(), local.grid) if isinstance(local, QuantizedTensor) else None
        outline |= {slot.fqn: (slots[0].fqn, kind) for slot in slots}
    return outline


def _check_same(new: dict[str, Any], old: dict[str, Any]) -> None:
    if name := next((name for name in old if new[name] != old[name]), None):
        raise ValueError(f"{name} is not quantized or tied as in the served model")


def _check_finite(name: str, tensor: torch.Tensor) -> None:
    parts = tensor.parts()[1:] if isinstance(tensor, QuantizedTensor) else [tensor]
    floats = [part for part in parts if part.is_floating_point() and part.numel()]
    if not all(math.isfinite(part.float().abs().max()) for part in floats):
        raise ValueError(f"{name} holds NaN or infinity")
