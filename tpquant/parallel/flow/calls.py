"""The calls that a model is traced with: the user's example, or else guesses from its signature and its config."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import modules, torch_private
from tpquant.parallel.flow.dry_run import on_the_cpu

Inputs = tuple[Any, ...] | list[Any] | Mapping[str, Any] | Tensor
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Call = Callable[[Any], Any]  # of a module

_BATCH, _TOKENS = 2, 5
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def arguments_of(inputs: Inputs) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if not isinstance(inputs, tuple | list | Tensor):
        raise TypeError(f"example_inputs is a tuple of arguments or a dict of named ones; got {type(inputs).__name__}")
    return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}


def copied(arguments: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    """A call may write to its arguments, or to a cache among them."""
    tensors = torch_private.tensors_in(arguments)
    return copy.deepcopy(arguments, {id(x): change(x) for x in tensors})


def example_call(arguments: Arguments) -> Call:
    def call(module: Any) -> Any:
        args, kwargs = copied(arguments, on_the_cpu)
        return module(*args, **kwargs)

    return call


def guesses(module: nn.Module) -> Iterator[list[Call]]:
    """Lists of calls, the most telling first. All that work in a list should be traced."""
    if type(module).forward is nn.Module.forward:
        return
    signature = inspect.signature(type(module).forward.__get__(module)).parameters
    if modules.is_transformers_model(module):
        for named in _by_names(module, signature):
            if "input_ids" in named and "use_cache" in signature:
                yield [functools.partial(_prefill_and_step, named, signature)]
            yield [example_call(((), named))]
        return
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    count = max(1, sum(own.kind in positional and own.default is own.empty for own in signature.values()))
    if any(isinstance(inner, nn.Embedding) for inner in module.modules()):
        yield [example_call(((_token_ids(None),) * count, {}))]
    # A block that names dim 1 may mean its tokens or its features, so it is shown both.
    for width in list(dict.fromkeys(filter(None, map(_input_width, module.modules()))))[:2]:
        shapes = (_BATCH, _TOKENS, width), (_TOKENS, width)
        yield [example_call(((torch.zeros(shape, device="cpu"),) * count, {})) for shape in shapes]


def _input_width(module: Any) -> int | None:
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim
    return module.weight.shape[0 if modules.is_conv1d(module) else 1] if modules.is_linear(module) else None


def _by_names(model: Any, signature: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    config, named = model.config, {}
    vision = getattr(config, "vision_config", None) or config
    size, audio = getattr(vision, "image_size", None), getattr(config, "audio_config", None) or config
    named["input_ids"] = named["decoder_input_ids"] = _token_ids(config)
    if isinstance(size, int | list | tuple):
        sides = [size, size] if isinstance(size, int) else size
        named["pixel_values"] = _blank(getattr(vision, "num_channels", 3), *sides)
    if hasattr(audio, "num_mel_bins") and hasattr(audio, "max_source_positions"):
        named["input_features"] = _blank(audio.num_mel_bins, 2 * audio.max_source_positions)
    named["input_values"] = _blank(4000)
    named = {name: x for name, x in named.items() if name in signature}
    if "input_ids" not in named:  # images and sounds are large
        named = {name: x[:1] for name, x in named.items()}
    text = {name: x for name, x in named.items() if name.endswith("input_ids")}
    # Where an image goes among the tokens is up to each model. Its tower is then traced alone.
    return [own for own in ([text] if hasattr(model, "generate") and "input_ids" in text else []) + [named] if own]


def _blank(*shape: int) -> Tensor:
    return torch.zeros((), device="cpu").expand(_BATCH, *shape)


def _token_ids(config: Any) -> Tensor:
    """None of them marks an image or padding."""
    configs = [] if config is None else [config, config.get_text_config()]
    special = [value for own in configs for key, value in vars(own).items() if key.endswith(("_id", "_index"))]
    plain = next(number for number in range(100) if number not in special)
    return torch.full((_BATCH, _TOKENS), plain, device="cpu")


def _prefill_and_step(named: dict[str, Tensor], signature: Mapping[str, Any], model: Any) -> Any:
    """A cached step can take another way through a block."""
    first = model(**named, use_cache=True)
    name = next(name for name in _CACHES if name in signature and getattr(first, name, None) is not None)
    last = "decoder_input_ids" if "decoder_input_ids" in named else "input_ids"
    second = model(**named | {last: named[last][:, -1:], name: first[name]}, use_cache=True)
    return [{key: value for key, value in out.items() if key != name} for out in (first, second)]
