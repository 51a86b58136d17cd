"""The calls that a model is traced with: the user's example, or else guesses from its signature and its config."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpquant.nn import modules
from tpquant.nn.arguments import Arguments, copied
from tpquant.parallel.plan.trace.dry_run import on_the_cpu

Call = Callable[[Any], Any]  # of a module

_BATCH, _TOKENS = 2, 5
_MOST_TOKENS = 256


def example_call(arguments: Arguments) -> Call:
    def call(module: Any) -> Any:
        args, kwargs = copied(arguments, on_the_cpu)
        return module(*args, **kwargs)

    return call


def guesses(module: nn.Module) -> Iterator[list[Call]]:
    """Yields lists of calls, the most telling first. All that work in a list should be traced."""
    if type(module).forward is nn.Module.forward:
        return
    signature = modules.forward_signature(module).parameters
    if modules.is_transformers_model(module):
        if "grid_thw" in signature:
            yield [_on_patches]
        for named in _by_names(module, signature):
            if named.keys() & {"input_ids", "decoder_input_ids"} and "use_cache" in signature:
                yield [functools.partial(_prefill_and_step, named, signature)]
            yield [example_call(((), named))]
        return
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [name for name, arg in signature.items() if arg.kind in positional and arg.default is arg.empty]

    def call_on(x: Tensor) -> Call:
        return example_call((tuple(None if "mask" in name else x for name in required or ["x"]), {}))

    if any(isinstance(inner, nn.Embedding) for inner in module.modules()):
        yield [call_on(_token_ids(None))]
    # A block that names dim 1 may mean its tokens or its features, so it is shown both.
    for width in list(dict.fromkeys(filter(None, map(_input_width, module.modules()))))[:2]:
        # On the meta device they stand for random numbers. Zeros would hide a wrong factor.
        yield [call_on(torch.empty(shape, device="meta")) for shape in ((_BATCH, _TOKENS, width), (_TOKENS, width))]


def _input_width(module: Any) -> int | None:
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim
    # Not from the weight: reading a parametrized one can change its state.
    if not modules.is_linear(module):
        return None
    return getattr(module, "nx" if modules.is_conv1d(module) else "in_features")


def _by_names(model: Any, signature: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns guesses at a transformers model's keyword arguments.

    An image or a sound of many tokens would take long. A tower that gets none is traced a block at a time.
    """
    config, named = model.config, dict[str, Any]()
    vision, audio = (getattr(config, name, None) or config for name in ("vision_config", "audio_config"))
    size, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", 32)
    named["input_ids"] = named["decoder_input_ids"] = _token_ids(config)
    if isinstance(size, int) and isinstance(patch, int) and (size // patch) ** 2 <= _MOST_TOKENS:
        named["pixel_values"] = _blank(getattr(vision, "num_channels", 3), size, size)
    if hasattr(audio, "num_mel_bins") and getattr(audio, "max_source_positions", math.inf) <= _MOST_TOKENS:
        named["input_features"] = _blank(audio.num_mel_bins, 2 * audio.max_source_positions)
    named["input_values"] = _blank(4000)
    named = {name: x for name, x in named.items() if name in signature}
    text = {name: x for name, x in named.items() if name.endswith("input_ids")}
    # Where an image goes among the tokens is up to each model, so one that generates first gets none.
    found = [text, named] if hasattr(model, "generate") and "input_ids" in text else [named]
    if "encoder_outputs" in signature and hasattr(config, "hidden_size"):
        found.append({"decoder_input_ids": _token_ids(config), "encoder_outputs": (_blank(7, config.hidden_size),)})
    return [guess for guess in found if guess]


def _on_patches(tower: Any) -> Any:
    """Calls a vision tower that takes an image of any size as a list of patches."""
    config = tower.config
    width = getattr(config, "in_channels", 3) * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    return tower(torch.zeros(16, width), grid_thw=torch.tensor([[1, 4, 4]]))


def _blank(*shape: int) -> Tensor:
    return torch.zeros((), device="cpu").expand(_BATCH, *shape)


def _token_ids(config: Any) -> Tensor:
    """Returns token ids, none of which marks an image or padding."""
    configs = [] if config is None else [config, getattr(config, "text_config", None) or config]
    special = [value for part in configs for key, value in vars(part).items() if key.endswith(("_id", "_index"))]
    plain = next(number for number in range(100) if number not in special)
    return torch.full((_BATCH, _TOKENS), plain, device="cpu")


def _prefill_and_step(named: dict[str, Tensor], signature: Mapping[str, Any], model: Any) -> Any:
    """Runs a prefill and then a decode step, which can take another way through a block."""
    first = model(**named, use_cache=True)
    name = next(name for name in modules.CACHE_NAMES if name in signature and getattr(first, name, None) is not None)
    last = "decoder_input_ids" if "decoder_input_ids" in named else "input_ids"
    second = model(**named | {last: named[last][:, -1:], name: first[name]}, use_cache=True)
    return [{key: value for key, value in out.items() if key != name} for out in (first, second)]
