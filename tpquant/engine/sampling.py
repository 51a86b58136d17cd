"""A request's settings, checked before any work."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from tpquant.invariant.functions import check_temperature

MOST_TOP_LOGPROBS = 100
_LARGEST_ADJUSTMENT = 1e30  # sums of these stay finite in float32


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen, and what is reported of them. `Generator.add` describes each."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop_token_ids: tuple[int, ...]
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    raw_logprobs: bool = False
    cache_salt: str = ""
    # Only the first rank's is called, so the ranks do not compare it.
    allowed_tokens: Callable[[list[int]], Tensor | list[int]] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_temperature(self.temperature)
        check_count("max_new_tokens", self.max_new_tokens, minimum=1)
        check_count("top_k", self.top_k, minimum=0)
        check_count("min_tokens", self.min_tokens, 0, self.max_new_tokens)
        check_count("top_logprobs", self.top_logprobs, 0, MOST_TOP_LOGPROBS)
        _check_number("top_p", self.top_p, lambda p: 0 < p <= 1, "above 0 and at most 1")
        _check_number("min_p", self.min_p, lambda p: 0 <= p <= 1, "from 0 to 1")
        _check_number("repetition_penalty", self.repetition_penalty, lambda x: 1e-6 <= x <= 1e6, "from 1e-6 to 1e6")
        for name in ("presence_penalty", "frequency_penalty"):
            _check_number(name, getattr(self, name), lambda x: abs(x) <= _LARGEST_ADJUSTMENT, "finite")
        for bias in (self.logit_bias or {}).values():
            _check_number("a logit_bias", bias, lambda x: -math.inf <= x <= _LARGEST_ADJUSTMENT, "finite, or -inf")
        for name, kind in {"prompt_logprobs": bool, "raw_logprobs": bool, "cache_salt": str}.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}; got {getattr(self, name)!r:.80}")
        if self.allowed_tokens is not None and not callable(self.allowed_tokens):
            raise TypeError(f"allowed_tokens must be a function of the new tokens; got {self.allowed_tokens!r:.80}")

    @property
    def reported_temperature(self) -> float:
        """What the logits are divided by, for their log-probabilities."""
        return 1.0 if self.raw_logprobs else float(self.temperature or 1)


_NAMES = [field.name for field in dataclasses.fields(Sampling)]


def checked_sampling(settings: dict[str, Any], vocabulary: int) -> Sampling:
    """Returns the settings, sharing nothing that their caller could change later."""
    if unknown := [name for name in settings if name not in _NAMES]:
        raise TypeError(f"there is no setting named {unknown[0]}. They are: {', '.join(_NAMES)}")
    stops, biases = token_ids("stop_token_ids", settings["stop_token_ids"], vocabulary), settings.get("logit_bias")
    if biases is not None:
        if not isinstance(biases, Mapping):
            raise TypeError(f"logit_bias must be a dict from token ids to numbers; got {biases!r:.80}")
        biases = dict(zip(token_ids("logit_bias", list(biases), vocabulary), biases.values()))
    checked: dict[str, Any] = {"stop_token_ids": tuple(sorted(stops)), "logit_bias": biases}
    return Sampling(**settings | checked)


def check_count(name: str, value: Any, minimum: int, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}; got {value}")


def _check_number(name: str, value: Any, is_valid: Callable[[Any], bool], valid: str) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not is_valid(value):
        raise ValueError(f"{name} must be {valid}; got {value}")


def integers(name: str, values: Any) -> list[int]:
    """Returns the integers in a list, or in a tensor or array of one dim."""
    try:
        return [operator.index(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]
    except TypeError:
        raise TypeError(f"{name} must be a list of integers; got {values!r:.80}") from None


def token_ids(name: str, values: Any, vocabulary: int) -> list[int]:
    ids = integers(name, values)
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise ValueError(f"{name} has the token id {outside[0]}, but the vocabulary goes from 0 to {vocabulary - 1}")
    return ids


def checked_prompts(prompts: Any, vocabulary: int) -> list[list[int]]:
    if isinstance(prompts, (str, bytes)) or not hasattr(prompts, "__iter__") or hasattr(prompts, "keys"):
        raise TypeError(f"prompts must be a list of prompts, each a list of token ids; got {prompts!r:.80}")
    given, checked = list(prompts), []
    for index, prompt in enumerate(given):
        checked.append(token_ids(name := prompt_name(index, len(given)), prompt, vocabulary))
        if not checked[-1]:
            raise ValueError(f"{name} is empty")
    return checked


def prompt_name(index: int, count: int) -> str:
    return f"prompt {index}" if count > 1 else "the prompt"
