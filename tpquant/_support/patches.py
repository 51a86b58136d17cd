"""The changes that tpquant makes to torch's own classes and functions, for the whole process."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.distributed.tensor import DTensor


def extend_compile_cache_key(cls: type[Tensor], describe: Callable[[Any], str]) -> None:
    """Key torch's on-disk graph cache on `describe(tensor)`, also for a tensor inside a DTensor.

    A DTensor's own key ignores its local tensor, so a graph compiled for one format would be run on another.
    """

    def key(tensor: Tensor) -> str:
        return hashlib.sha256(describe(tensor).encode()).hexdigest()

    cls._stable_hash_for_caching = key  # type: ignore[attr-defined]
    if outer_key := getattr(DTensor, "_stable_hash_for_caching", None):

        def nested_key(self: DTensor) -> str:
            local = self._local_tensor
            return outer_key(self) + (key(local) if isinstance(local, cls) else "")

        DTensor._stable_hash_for_caching = nested_key  # type: ignore[method-assign]


def let_dtensors_share_memory() -> None:
    """`Module.share_memory` otherwise copies a DTensor's wrapper, which has no memory, and crashes."""

    def share_memory_(self: DTensor) -> DTensor:
        self._local_tensor.share_memory_()
        return self

    if DTensor.share_memory_ is Tensor.share_memory_:
        DTensor.share_memory_ = share_memory_  # type: ignore[method-assign, assignment]


def wrap_gradient_unscaling(wrapper: Callable[..., Any]) -> None:
    """It gets the optimizer first, and returns whether each device has seen an overflow."""
    wrapt.wrap_function_wrapper(torch.amp.GradScaler, "_unscale_grads_", wrapper)


def wrap_total_norm(wrapper: Callable[..., Any]) -> None:
    """The first half of `clip_grad_norm_`. A compiled graph is left as it is."""
    total_norm = torch.nn.utils.clip_grad._get_total_norm

    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        return total_norm(*args, **kwargs) if torch.compiler.is_compiling() else wrapper(total_norm, *args, **kwargs)

    torch.nn.utils.clip_grad._get_total_norm = wrapped


def rewrite_in_inductor(op: Any, rewrite: Callable[[torch.fx.Node], None]) -> None:
    """From now on, Inductor hands each call of `op` in a functional graph to `rewrite`."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    register = register_graph_pattern(CallFunctionVarArgs(op), pass_dict=pass_patterns[2])
    register(lambda match, *args, **kwargs: rewrite(match.output_node()))
