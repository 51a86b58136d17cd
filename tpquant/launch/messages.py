"""Turns what a launcher and its ranks send each other into bytes, the functions of a script or a notebook included."""

import contextlib
import functools
import io
import itertools
import marshal
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def encode(value: Any) -> bytes:
    # Unlike plain pickling, torch.save keeps tensors that share memory sharing it.
    torch.save(value, buffer := io.BytesIO(), pickle_module=sys.modules[__name__])  # for its Pickler
    return buffer.getvalue()


def decode(message: bytes) -> Any:
    return torch.load(io.BytesIO(message), weights_only=False)  # it comes from our own process, over a private pipe


@contextlib.contextmanager
def sending_code_of(function: Callable[..., Any]) -> Iterator[None]:
    """Has a function pickled by value meanwhile, if no import would find its module, as with pytest's."""
    while isinstance(function, functools.partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", ""))
    with contextlib.ExitStack() as stack:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value() and not _is_importable(module):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_importable(module: ModuleType) -> bool:
    """Returns whether a new interpreter with our `sys.path` would get this very module under its name."""
    top = module.__name__.partition(".")[0]
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    for name in itertools.islice(itertools.accumulate(module.__name__.split("."), "{}.{}".format), 1, None):
        spec = spec and PathFinder.find_spec(name, spec.submodule_search_locations or [])
    return spec is not None and (not spec.has_location or spec.origin == getattr(module, "__file__", None))
