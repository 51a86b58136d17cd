"""The quantized copy of a policy, from which a `Generator` samples."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.checkpoint.update import update_weights_
from tpquant.engine import limits
from tpquant.engine.generator import Completion, Generator
from tpquant.formats.configs import Config
from tpquant.nn import dispatch
from tpquant.nn.state import state_of
from tpquant.nn.weights import is_quantized
from tpquant.quantize import quantize_
from tpquant.tensor import QuantizedTensor
from tpquant.training.straight_through import AlreadyRounded, StraightThrough


class Sampler:
    """Samples from a copy of a policy's modules, made before accelerate wraps them or shards their weights.

    The copy shares every weight that it can: an adapter, its quantized base, and all that stays in float.

    Args:
        dtype: The one that FSDP casts the policy's weights to, if it does.
    """

    def __init__(
        self, policy: nn.Module, config: Config, device: torch.device, dtype: torch.dtype | None, max_batch: int
    ) -> None:
        self.model = copy.deepcopy(policy, {id(weight): _frozen(weight, dtype) for weight in policy.parameters()})
        self._policy, self._device = policy, device
        self._modules = [(name, module, self.model.get_submodule(name)) for name, module in policy.named_modules()]
        self._rounded = {
            layer: copied
            for _, layer, copied in self._modules
            if isinstance(state_of(layer).linear_fn, StraightThrough)
        }
        if self._rounded:
            copies = set(self._rounded.values())
            quantize_(self.model, config, lambda module, _: module in copies)
        self.generator = Generator(self.model.to(device), max_batch=max_batch)

    @torch.no_grad()
    def refresh(self) -> None:
        """Takes the policy's present weights. Under FSDP every process calls it."""
        torch_private.reshard_fsdp(self._policy)
        update_weights_(self.model, self._unshared_weights())
        for _, module, copied in self._modules:
            for name, buffer in module.named_buffers(recurse=False):
                getattr(copied, name).copy_(buffer)

    def _unshared_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields those to write. Any other it shares anew, since moving the policy may have copied it."""
        seen = set()
        for prefix, module, copied in self._modules:
            for name, target in copied.named_parameters(recurse=False):
                if id(target) in seen:
                    continue
                seen.add(id(target))
                source: Any = getattr(module, name).detach()
                if is_quantized(source) == is_quantized(target) and _kind(source) == _kind(target.detach()):
                    if _address(source) != _address(target):
                        target.data = source
                elif not is_quantized(source):
                    source = source.to(self._device) if isinstance(source, DTensor) else source
                    yield f"{prefix}.{name}", source.full_tensor() if isinstance(source, DTensor) else source

    @contextlib.contextmanager
    def lending_codes(self) -> Iterator[None]:
        """Has the policy compute with the sampler's codes, so that a weight is rounded once for each optimizer step."""
        recipes = {layer: state_of(layer).linear_fn for layer in self._rounded}
        for layer, copied in self._rounded.items():
            dispatch.set_linear_fn(layer, AlreadyRounded(layer, copied))
        try:
            yield
        finally:
            for layer, recipe in recipes.items():
                dispatch.set_linear_fn(layer, recipe)

    def sample(
        self, prompts: list[list[int]], seeds: list[int], max_new_tokens: int, min_tokens: int = 0, **options: Any
    ) -> list[Completion]:
        """Returns a completion for each prompt. One that reaches the end of the model's context is cut there."""
        context = limits.invariant_length(limits.language_model(self.model))
        by_room, completions = defaultdict(list), dict[int, Completion]()
        for index, prompt in enumerate(prompts):
            by_room[min(max_new_tokens, max(context - len(prompt), 1)) if context else max_new_tokens].append(index)
        for room, indices in by_room.items():
            options |= {"seeds": [seeds[index] for index in indices], "min_tokens": min(min_tokens, room)}
            some = self.generator.generate([prompts[index] for index in indices], room, **options)
            completions.update(zip(indices, some))
        return [completions[index] for index in range(len(prompts))]


def _frozen(weight: Tensor, dtype: torch.dtype | None) -> nn.Parameter:
    """Returns another parameter for the same memory, unless it has to be cast."""
    weight = weight.detach()
    return nn.Parameter(weight.to(dtype) if dtype and weight.is_floating_point() else weight, requires_grad=False)


def _kind(weight: Tensor) -> tuple[Any, ...]:
    return type(weight), weight.dtype, weight.device


def _address(weight: Tensor) -> int:
    return (weight.qdata if isinstance(weight, QuantizedTensor) else weight).data_ptr()
