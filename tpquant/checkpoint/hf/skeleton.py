"""Runs `from_pretrained` on lazy tensors, which gives a model on the meta device and a source for each weight."""

import contextlib
import copy
import inspect
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpquant.checkpoint.hf.model_config import import_transformers
from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Stored
from tpquant.checkpoint.lazy.tensor import LazyTensor
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.nn import modules

_LARGEST_COMPUTED_BUFFER = 8 << 30  # bytes
# transformers patches torch and itself while it loads. Two threads would restore each other's patches, for good.
_LOADING = threading.RLock()


class Skeleton(NamedTuple):
    model: Any  # what a checkpoint holds is on the meta device, and buffers that are computed are real
    sources: dict[str, Stored]  # by the model's names
    unexpected: set[str]  # names, as transformers has changed them, that it has no use for and would report
    misshapen: dict[str, tuple[int, ...]]  # the stored shapes that do not fit


@torch.inference_mode(False)  # in which a tensor subclass cannot be detached
def build(model_class: Any, config: Any, weights: Mapping[str, Stored], dtype: torch.dtype | None) -> Skeleton:
    """Builds a model with no weights. Its names, fusions, ties, dtypes and buffers are all `from_pretrained`'s."""
    dtype = dtype or config.dtype or _first_float_dtype(weights)
    model, report = _from_pretrained(model_class, config, weights, dtype, computes_parameters=False)
    is_complete = not report["missing_keys"] and not report["mismatched_keys"]
    if is_complete and any(parameter.is_meta for parameter in model.parameters()):
        # The model expects to compute these itself, such as a table of sines.
        model, report = _from_pretrained(model_class, config, weights, dtype, computes_parameters=True)
    model.name_or_path = model.config.name_or_path = config.name_or_path
    return _emptied(model, report)


@torch.inference_mode(False)
def add_adapter(model: Any, sources: Mapping[str, Stored], config: Any, weights: Mapping[str, Entry]) -> Skeleton:
    """Has transformers add a peft adapter with this config and these weights to a skeleton's model."""
    for slots in modules.stored_slots(model):
        old = slots[0].get()
        lazy = LazyTensor(next(sources[slot.fqn] for slot in slots if slot.fqn in sources), old.dtype)
        modules.replace(slots, nn.Parameter(lazy, old.requires_grad) if isinstance(old, nn.Parameter) else lazy)
    with _LOADING, _quietly("transformers.integrations.peft"), torch.device("cpu"):
        report = model.load_adapter(
            peft_config=config,
            adapter_state_dict={name: LazyTensor(entry, entry.dtype) for name, entry in weights.items()},
            ignore_mismatched_sizes=True,
        )
    return _emptied(model, report.to_dict())


def _emptied(model: Any, report: Mapping[str, Any]) -> Skeleton:
    """Notes the source of each tensor that was loaded, and leaves one on the meta device in its place."""
    misshapen = {name: tuple(shape) for name, shape, _ in report["mismatched_keys"]}
    sources: dict[str, Stored] = {}
    for slots in modules.stored_slots(model):
        value = slots[0].get()
        if isinstance(value, LazyTensor):
            sources |= {slot.fqn: value.stored for slot in slots}
        elif not value.is_meta and slots[0].fqn not in {*report["missing_keys"], *misshapen}:
            sources |= {slot.fqn: views.InMemory(value.detach(), slot.fqn) for slot in slots}
        empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
        modules.replace(slots, nn.Parameter(empty, value.requires_grad) if isinstance(value, nn.Parameter) else empty)
    return Skeleton(model, sources, set(report["unexpected_keys"]), misshapen)


def build_like(model: Any, weights: Mapping[str, Stored]) -> Skeleton | None:
    """Builds a skeleton from an existing model's class and config. Returns None unless it is one of transformers'."""
    if not hasattr(model, "base_model_prefix"):
        return None
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    # FSDP gives a model a class of its own making.
    user_class = next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))
    for model_class in (user_class, class_of(model)):
        if hasattr(model_class, "config_class") and _takes_only_a_config(model_class):
            return build(model_class, config, weights, model.dtype)
    return None


def _takes_only_a_config(model_class: type) -> bool:
    try:
        inspect.signature(model_class).bind("config")
    except TypeError:
        return False
    return True


def class_of(model: Any) -> Any:
    """Returns the model's nearest class that is defined by transformers or by a checkpoint's code, if any."""
    if not hasattr(model, "base_model_prefix"):
        return None
    classes = [
        cls for cls in type(model).__mro__ if cls.__module__.startswith(("transformers.models", "transformers_mod"))
    ]
    return classes[0] if classes and not classes[0].__name__.endswith("PreTrainedModel") else None


def initialize_again(model: Any) -> None:
    """Runs the model's own initialization, as transformers does after loading. On the meta device it does no work."""
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()


def _first_float_dtype(weights: Mapping[str, Stored]) -> torch.dtype:
    floats = (entry.dtype for entry in weights.values() if isinstance(entry, Entry) and entry.dtype in FLOAT_DTYPES)
    return next(floats, torch.float32)


def _from_pretrained(
    model_class: Any, config: Any, weights: Mapping[str, Stored], dtype: torch.dtype, *, computes_parameters: bool
) -> tuple[Any, dict[str, Any]]:
    lazy = {name: LazyTensor(stored, getattr(stored, "dtype", dtype)) for name, stored in weights.items()}
    # Given another default device, transformers would reserve the whole model's memory there.
    with (
        _LOADING,
        _quietly("transformers.modeling_utils") as log,
        torch.device("cpu"),
        _AllocatingNoWeight(computes_parameters),
    ):
        try:
            return model_class.from_pretrained(
                None,
                config=config,
                state_dict=lazy,
                dtype=dtype,
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError) as error:
            file = Path(config.name_or_path, "config.json")
            raise ValueError(f"transformers cannot build a {model_class.__name__} from {file}: {error!r}") from error
        except NotImplementedError:
            raise
        except RuntimeError as error:
            # What went wrong with a conversion is only in the log.
            causes = [line for text in log for line in text.splitlines() if "Error: " in line]
            raise ValueError(
                f"{config.name_or_path} does not fit its config: {causes[0] if causes else error}"
            ) from error


class _AllocatingNoWeight(TorchFunctionMode):
    """Keeps transformers from allocating each weight that a checkpoint lacks, which it would fill at random."""

    def __init__(self, computes_parameters: bool) -> None:
        super().__init__()
        self._computes_parameters = computes_parameters

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        like: Tensor | None = args[0] if func is torch.empty_like else None
        if isinstance(like, nn.Parameter) and like.is_meta and not self._computes_parameters:
            return torch.empty_like(like)
        if like is not None and like.is_meta and like.nbytes > _LARGEST_COMPUTED_BUFFER:
            limit = f"{_LARGEST_COMPUTED_BUFFER >> 30} GiB"
            raise ValueError(f"the config asks for a buffer of shape {list(like.shape)}, which is more than {limit}")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _quietly(logger_name: str) -> Iterator[list[str]]:
    """Silences transformers' progress bar and its report on loading. We name what is wrong ourselves."""
    transformers, log = import_transformers(), []
    logger, had_bars = logging.getLogger(logger_name), transformers.logging.is_progress_bar_enabled()

    def keep_back(record: logging.LogRecord) -> bool:
        log.append(record.getMessage())
        return False

    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(keep_back)
    transformers.logging.disable_progress_bar()
    try:
        yield log
    finally:
        logger.setLevel(level)
        logger.removeFilter(keep_back)
        if had_bars:
            transformers.logging.enable_progress_bar()
