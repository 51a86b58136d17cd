"""Traces a model, and says which layers feed which."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from tpquant.nn import modules
from tpquant.nn.arguments import Arguments
from tpquant.parallel.plan.trace import calls
from tpquant.parallel.plan.trace.calls import Call
from tpquant.parallel.plan.trace.pairs import Pair, Shape
from tpquant.parallel.plan.trace.tape import Tape, Untraceable
from tpquant.parallel.state import adapters
from tpquant.parallel.styles.base import site_of


def has_computed_weights(layer: nn.Module) -> bool:
    """Whether a parametrization, `weight_norm`, `spectral_norm` or pruning makes a weight or a bias from others."""
    held = (name for name, value in vars(layer).items() if isinstance(value, Tensor))
    return parametrize.is_parametrized(layer) or any(name.endswith(("weight", "bias")) for name in held)


class Graph:
    """It knows nothing of layers that no call reached."""

    def __init__(self, model: nn.Module, example: Arguments | None, covers_all: bool = False) -> None:
        """Raises `Untraceable` if the model cannot be copied, or the example cannot be run without weights.

        With `covers_all`, inputs are guessed for the modules that the example does not reach.
        """
        if any(map(site_of, model.modules())) or any(isinstance(own, DTensor) for own in model.parameters()):
            raise Untraceable("a part of it is sharded already")
        self.model = model
        try:
            self.tape = Tape(model)
            if example is not None:
                self.tape.record("", calls.example_call(example))
        except Exception as error:
            raise Untraceable(f"{type(error).__name__}: {error}") from error
        self._trial: Tape | None = None
        if example is None or modules.is_transformers_model(model):
            self._guess("", model, always=True)
        elif covers_all:
            self._guess("", model)
        self._shapes: dict[Any, Shape] = {}
        # The sources of each layer's input, in the order in which the layers ran.
        self.feeds = {
            name: functools.reduce(int.__or__, (self.tape.sources[call.input.storage] for call in own))
            for name, own in self.tape.layer_calls.items()
        }

    def pair(self, producers: Sequence[str], consumers: Sequence[str]) -> Pair:
        return Pair(self.tape, producers, consumers, self._shapes)

    def has_seen(self, name: str) -> bool:
        return name in self.tape.arguments

    def used_beyond(self, consumers: Collection[str]) -> int:
        """The sources of all but these layers' inputs."""
        others = (sources for name, sources in self.feeds.items() if name not in consumers)
        return functools.reduce(int.__or__, others, self.tape.escaped)

    def private_producers(self, consumer: str) -> list[str]:
        """The layers that feed this one and nothing else."""
        private = self.feeds[consumer] & ~self.used_beyond([consumer])
        return [name for name in self.tape.names_in(private) if name in self.feeds and name != consumer]

    def can_split(self, name: str) -> bool:
        """Whether a layer ran, and its weights were used only in the way that a style takes over."""
        layer = self.model.get_submodule(name)
        reads = {read for own, _ in layer.named_parameters(name, False) for read in self.tape.readers.get(own, ())}
        if has_computed_weights(layer) or self.tape.measurers.get(modules.join(name, "weight")):
            return False
        if isinstance(layer, nn.Embedding):
            is_plain = layer.max_norm is None and not layer.scale_grad_by_freq and not layer.sparse
            return is_plain and reads == {(name, "embedding")}
        return modules.is_linear(layer) and name in self.feeds and not reads

    def _guess(self, name: str, module: nn.Module, always: bool = False) -> None:
        """Traces the largest modules whose inputs can be guessed, until every layer has run."""
        inner = module.named_modules(prefix=name)
        layers = [own for own, layer in inner if modules.is_linear(layer) and not modules.is_adapter_part(own)]
        if not always and all(map(self.has_seen, layers)):
            return
        if modules.is_linear(module) or adapters.is_wrapper(module) or isinstance(module, nn.MultiheadAttention):
            return  # alone, a layer shows nothing of how it is used
        for guessed in calls.guesses(module) if always or not self.has_seen(name) else ():
            if working := [call for call in guessed if self._works(name, call)]:
                for call in working:
                    self.tape.record(name, call)
                break
        for child_name, child in module.named_children():
            self._guess(modules.join(name, child_name), child)

    def _works(self, name: str, call: Call) -> bool:
        """It is tried on another copy, since a failure would leave half a call on the tape."""
        self._trial = self._trial or Tape(self.model)
        try:
            self._trial.record(name, call)
        except Exception:
            return False
        finally:
            self._trial.forget_calls()  # they would double the memory that planning takes
        return True
