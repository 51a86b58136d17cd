"""The copy of a model that a `Generator` runs. It is invariant and has no dropout, and the model stays as it is."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import patches, torch_private
from tpquant._support.origin import package_of
from tpquant.engine import limits
from tpquant.engine.adapters import check_adapters
from tpquant.engine.purity import is_pure
from tpquant.engine.snapshot import Snapshot
from tpquant.invariant import apply, attention
from tpquant.invariant.fusion import fuse_
from tpquant.invariant.kv_dtype import check_kv_dtype, kv_dtype_for, set_kv_dtype
from tpquant.nn.shallow_copy import shallow_copy, unlink_
from tpquant.nn.shards import groups_of
from tpquant.parallel.hooks.generation import gather_logits_

# A config may ask for these. They would cost memory, and a router's loss would read the mask.
_ONLY_LOGITS = {"output_attentions": False, "output_hidden_states": False, "output_router_logits": False}


class Use(enum.Enum):
    GENERATE = enum.auto()
    CHECK = enum.auto()  # a user's hooks do not run, and nothing is replayed
    PLAIN = enum.auto()  # nor is it made invariant


class ModelCopy:
    """A shallow copy of a model, with any wrappers such as peft's.

    Attributes:
        module: What to call.
        language_model: The transformers model inside it.
        is_pure: Whether it runs none of a user's code, so that its steps may be replayed.
        is_exact: Whether its preset promises equal bits.
        kv_dtype: To which it rounds keys and values. A copy for a check has none, since no route depends on it.
    """

    def __init__(self, original: nn.Module, use: Use = Use.GENERATE, kv_dtype: torch.dtype | None = None) -> None:
        check_supported(original, kv_dtype)
        self._wanted_kv_dtype = kv_dtype
        self.kv_dtype = kv_dtype_for(original, kv_dtype) if use is Use.GENERATE else None
        self._original, self._snapshot = original, Snapshot(original) if use is Use.GENERATE else None
        self.module = shallow_copy(original, with_users_hooks=use is Use.GENERATE)
        self.language_model = limits.language_model(self.module)
        self.device = next(self.language_model.parameters()).device
        self.is_exact, self._is_sharded = apply.has_exact_preset(original), bool(groups_of(original))
        if is_plain := is_pure(self.module):
            unlink_(self.module)
        else:
            _allow_calls_of_the_original(original, self.module)
        self.is_pure = is_plain and use is Use.GENERATE
        for module in self.module.modules():
            module.training = False
        gather_logits_(self.language_model)
        set_kv_dtype(self.module, self.kv_dtype)
        if use is not Use.PLAIN:
            apply.install(self.module, apply.mode_for(original))
            fuse_(self.module)

    def run(self, **arguments: Any) -> Any:
        """Returns the model's output, which has `logits` over the whole vocabulary."""
        out = self.module(return_dict=True, **arguments, **_ONLY_LOGITS)
        if not isinstance(logits := getattr(out, "logits", None), Tensor):
            raise ValueError("a Generator needs the model's output to have .logits")
        if self._is_sharded and logits.shape[-1] < (vocabulary := limits.vocabulary(self.language_model)):
            raise ValueError(
                f"this rank has {logits.shape[-1]} of the {vocabulary} logits. Shard the model with "
                'tpquant.parallelize, or have the plan gather them, as "colwise_gather_output" does'
            )
        return out

    def sample_tokens(self, count: int) -> Tensor:
        """Returns `[1, count]` ids from the middle of the vocabulary, away from special tokens."""
        third = limits.vocabulary(self.language_model) // 3
        return (third + torch.arange(count, device=self.device) * 7 % (third + 1))[None]

    @functools.cached_property
    def context(self) -> int | None:
        """The most tokens in a sequence."""
        return limits.invariant_length(self.language_model)

    @property
    def tensors(self) -> list[Tensor]:
        """The plain tensors that the model holds, those inside its quantized ones too."""
        return self._snapshot.tensors if self._snapshot else []

    def versions(self) -> list[int]:
        """Returns counts that change when torch writes to one of the model's tensors."""
        return self._snapshot.versions() if self._snapshot else []

    def is_current(self) -> bool:
        return self._snapshot is None or self._snapshot.is_current()

    def refreshed(self) -> "ModelCopy":
        """Returns the copy for the next step. A user's code may have changed the model during the last one."""
        return self if self.is_pure or self.is_current() else ModelCopy(self._original, kv_dtype=self._wanted_kv_dtype)


def check_supported(model: nn.Module, kv_dtype: torch.dtype | None = None) -> None:
    if (inner := limits.language_model(model)) is None:
        raise ValueError(
            f"a Generator takes a causal language model of transformers, and this {type(model).__name__} has none. "
            "For an encoder-decoder, call the model's own generate"
        )
    for wrapper in model.modules():
        if wrapper is not inner and inner in wrapper.modules() and not _takes_any_argument(wrapper):
            raise ValueError(
                f"a Generator cannot call this {type(wrapper).__name__}, whose forward takes no **kwargs. "
                f"Pass the {type(inner).__name__} inside it"
            )
    check_adapters(model)
    check_kv_dtype(model, kv_dtype)
    kv_dtype_for(model, kv_dtype)


def _takes_any_argument(module: nn.Module) -> bool:
    return any(p.kind == p.VAR_KEYWORD for p in inspect.signature(module.forward).parameters.values())


def _allow_calls_of_the_original(model: nn.Module, copy: nn.Module) -> None:
    """A `forward` that was set on a module may reach the model's own layers, through a global variable for one."""
    for (name, module), copied in zip(model.named_modules(), copy.modules()):
        forward = vars(copied).get("forward")
        if forward is None or isinstance(forward, nn.Module) or package_of(forward) == "tpquant":
            continue
        _page_any_attention()
        if forward is torch_private.uncompiled(module.forward) and any(map(_drops_out, module.modules())):
            raise ValueError(
                f"{name or 'the model'} has a forward of its own, so a Generator cannot turn off the dropout inside "
                "it. Call model.eval() first"
            )


def _drops_out(module: nn.Module) -> bool:
    rate = module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout")
    return module.training and bool(rate)


@functools.cache
def _page_any_attention() -> None:
    patches.wrap_attention_lookup(lambda function: functools.partial(_paged_or, function))


def _paged_or(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (attention.attention if "tpquant_cache" in kwargs else function)(*args, **kwargs)
