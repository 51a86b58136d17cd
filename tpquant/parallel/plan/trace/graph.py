"""Traces a model, and says which layers feed which."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from tpquant.nn import modules
from tpquant.nn.arguments import Arguments
from tpquant.nn.keep_in_float import routers
from tpquant.parallel.plan.trace import calls
from tpquant.parallel.plan.trace.calls import Call
from tpquant.parallel.plan.trace.pairs import Pair, Shape
from tpquant.parallel.plan.trace.repeats import LayersDiffer, Repeats
from tpquant.parallel.plan.trace.tape import Tape, Trial, Untraceable
from tpquant.parallel.state import adapters
from tpquant.parallel.styles.base import site_of


def has_computed_weights(layer: nn.Module) -> bool:
    """Whether a parametrization, `weight_norm`, `spectral_norm` or pruning makes a weight or a bias from others."""
    held = (name for name, value in vars(layer).items() if isinstance(value, Tensor))
    return parametrize.is_parametrized(layer) or any(name.endswith(("weight", "bias")) for name in held)


def _is_sharded(module: nn.Module) -> bool:
    return site_of(module) is not None or any(isinstance(x, DTensor) for x in module.parameters(recurse=False))


class Graph:
    """The flow of data between a model's layers. It knows nothing of layers that no call reached."""

    def __init__(self, model: nn.Module, example: Arguments | None, repeats: Repeats, covers_all: bool = False) -> None:
        """Raises `Untraceable` if the model cannot be copied, or the example cannot be run without weights.

        With `covers_all`, inputs are guessed for the modules that the example does not reach.
        """
        traced = dict(model.named_modules({model.get_submodule(name) for name in repeats.templates}))
        if any(map(_is_sharded, traced.values())):
            raise Untraceable("a part of it is sharded already")
        self.model, self.repeats = model, repeats
        try:
            self.tape = Tape(model, repeats)
            if example is not None:
                self.tape.record("", calls.example_call(example))
        except Exception as error:
            if repeats.templates:
                raise LayersDiffer(f"the model fails with stand-ins for its repeated layers ({error})") from error
            raise Untraceable(f"{type(error).__name__}: {error}") from error
        self._routers = routers(self.tape.model)
        self._layers = [
            name for name, x in traced.items() if modules.is_linear(x) and not modules.is_adapter_part(name)
        ]
        self._trials: dict[bool, Trial] = {}  # by whether it has stand-ins
        if example is None or modules.is_transformers_model(model):
            self._guess("", model, always=True)
        elif covers_all:
            self._guess("", model)
        self._trials.clear()
        self._shapes: dict[Any, Shape] = {}
        # The sources of each layer's input, in the order in which the layers ran.
        self.feeds = {
            name: functools.reduce(int.__or__, (self.tape.sources[call.input.storage] for call in made))
            for name, made in self.tape.layer_calls.items()
        }
        self._outputs = 0  # the sources that mark the outputs of templates and repeats
        self._crossing = self.tape.given_to_repeats  # the sources of what goes into a repeat, or out of a template
        self._check_repeats()

    def is_router(self, name: str) -> bool:
        return self.repeats.traced_name(name) in self._routers

    def check_alone(self, pair: Pair) -> None:
        """Raises `LayersDiffer` unless the pair is all within one template, or has nothing to do with any."""
        names = (pair.block, *pair.producers, *pair.consumers, *pair.others)
        is_crossing = (
            self.tape.mask_of(pair.producers) & self._crossing or self.tape.mask_of(pair.others) & self._outputs
        )
        if is_crossing or len(set(map(self.repeats.template_around, names))) > 1:
            raise LayersDiffer(f"the split features of {pair.producers[0]} have to do with more than one layer")

    def pair(self, producers: Sequence[str], consumers: Sequence[str], world_size: int = 1) -> Pair:
        """Returns the pair. With a convolution, it ends before a last norm that spans too many heads for the ranks."""
        pair = Pair(self.tape, producers, consumers, self._shapes)
        if pair.convolves and pair.shape.width // pair.shape.head < world_size and (norm := pair.last_module):
            shorter = Pair(self.tape, producers, consumers, self._shapes, norm)
            return shorter if shorter.convolves and shorter.shape.head < pair.shape.head else pair
        return pair

    def has_seen(self, name: str) -> bool:
        return self.repeats.traced_name(name) in self.tape.arguments

    def used_beyond(self, consumers: Collection[str]) -> int:
        """Returns the sources of all but these layers' inputs."""
        others = (sources for name, sources in self.feeds.items() if name not in consumers)
        return functools.reduce(int.__or__, others, self.tape.escaped)

    def private_producers(self, consumer: str) -> list[str]:
        """Returns the layers that feed this one and nothing else."""
        private = self.feeds[consumer] & ~self.used_beyond([consumer])
        return [name for name in self.tape.names_in(private) if name in self.feeds and name != consumer]

    def can_split(self, name: str) -> bool:
        """Whether a layer ran, and its weights were used only in the way that a style takes over."""
        name = self.repeats.traced_name(name)
        layer = self.model.get_submodule(name)
        reads = {read for fqn, _ in layer.named_parameters(name, False) for read in self.tape.readers.get(fqn, ())}
        if has_computed_weights(layer) or self.tape.measurers.get(modules.join(name, "weight")):
            return False
        if isinstance(layer, nn.Embedding):
            is_plain = layer.max_norm is None and not layer.scale_grad_by_freq and not layer.sparse
            return is_plain and reads == {(name, "embedding")}
        return modules.is_linear(layer) and name in self.feeds and not reads

    def _check_repeats(self) -> None:
        """Raises `LayersDiffer` unless the rest of the model uses each repeat as it does the template."""
        tape, used = self.tape, self.used_beyond(())
        for (template, place), sources in tape.outputs.items():
            layers = [template, *(name for name in self.repeats.by_template[template] if tape.calls[name])]
            bits = sum(tape.output_bit(name, place) for name in layers)
            if used & bits not in (0, bits):
                raise LayersDiffer(f"output {place} is used for only some of the layers like {template}")
            self._outputs |= bits
            self._crossing |= sources if used & bits else 0
        readers = [(name, module) for name, reads in tape.readers.items() for module, _ in reads]
        for name, module in readers + [(name, module) for name, found in tape.measurers.items() for module in found]:
            if (layer := self.repeats.template_around(name)) and not modules.is_within(module, layer):
                raise LayersDiffer(f"code outside {layer} reads {name}")

    def _guess(self, name: str, module: nn.Module, always: bool = False) -> None:
        """Traces the largest modules whose inputs can be guessed, until every layer has run."""
        if name in self.repeats.templates:
            return
        layers = (layer for layer in self._layers if modules.is_within(layer, name))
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
        """Whether the call runs. It is tried on another copy, since a failure would leave half a call on the tape."""
        trial = self._trial(has_stand_ins=True)
        if trial.works(name, call):
            return True
        if trial.replayer.calls and self._trial(has_stand_ins=False).works(name, call):
            raise LayersDiffer("the model fails with stand-ins for its repeated layers")
        return False

    def _trial(self, has_stand_ins: bool) -> Trial:
        if has_stand_ins not in self._trials:
            self._trials[has_stand_ins] = Trial(self.model, self.repeats if has_stand_ins else Repeats())
        return self._trials[has_stand_ins]
