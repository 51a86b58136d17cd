"""Says what a module should run to be invariant, and whether anything is known of it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from tpquant._support.origin import package_of
from tpquant.invariant import forwards
from tpquant.kernels.functions import Function
from tpquant.nn import dispatch, experts, modules
from tpquant.nn.state import state_of
from tpquant.tensor.queries import is_exact

# transformers' packages whose code has been read. Apart from what is replaced here, they only add and multiply
# elements, and only their attention mixes tokens.
FAMILIES = (
    *("gemma", "gemma2", "gemma3", "gpt2", "gpt_oss", "llama"),
    *("mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
)
_PARTS = ("Attention", "DecoderLayer", "Block", "MLP", "WordEmbedding", "ForCausalLM", "LMHeadModel", "Generation")
_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), Function.SILU),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), Function.GELU_TANH),
    **dict.fromkeys(("GELU", "GELUActivation"), Function.GELU),
}
# They hold other modules, or move values without rounding them.
_HARMLESS = {
    *("Module", "Sequential", "Identity", "Dropout", "ReLU", "Embedding", "Flatten", "Unflatten"),
    *("OptimizedModule", "CheckpointWrapper", "DistributedDataParallel"),
}


def _author(module: nn.Module) -> type:
    """Returns the class whose `forward` runs. FSDP and parametrizations make subclasses that have none."""
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def _has_patched_class(module: nn.Module) -> bool:
    """Whether another package has put its own `forward` on the module's class."""
    author = _author(module)
    # transformers has the `kernels` package wrap some of its classes, if that is installed.
    return package_of(vars(author)["forward"]) not in (package_of(author), "kernels", "tpquant")


def family_of(module: nn.Module) -> str | None:
    package, _, family = _author(module).__module__.rpartition(".")[0].rpartition(".")
    return family if package == "transformers.models" and family in FAMILIES else None


def replacement_for(module: Any) -> Callable[..., Any] | None:
    if dispatch.patched_forward(module) or _has_patched_class(module):
        return None
    author = _author(module)
    if author in (nn.LayerNorm, nn.RMSNorm):
        return forwards.torch_norm
    if (function := _function_of(module)) is not None:
        return functools.partial(forwards.activation, function)
    if not (family := family_of(module)):
        return None
    name = author.__name__
    if name.endswith("RMSNorm"):
        return forwards.gemma_norm if family.startswith("gemma") else forwards.rms_norm
    if name.endswith("RotaryEmbedding"):
        return forwards.rotary
    if name.endswith("TopKRouter") and family != "gpt_oss":
        return forwards.router
    if modules.is_gated_experts(module):
        return experts.experts_forward
    if name.endswith("MLP"):
        return _gated(module)
    if name.endswith("Model") and not name.endswith("LMHeadModel"):
        return forwards.positioned
    if name.endswith("ForCausalLM") and getattr(module.config, "final_logit_softcapping", None):
        return forwards.soft_capped
    return None


def is_matmul(module: nn.Module) -> bool:
    return modules.is_plain_linear(module) or modules.is_gated_experts(module)


def is_exact_matmul(module: nn.Module) -> bool:
    weights = [getattr(module, name) for name in modules.weight_names(module)]
    return getattr(dispatch.linear_fn_of(module), "is_exact", False) or all(map(is_exact, weights))


def is_supported(module: nn.Module) -> bool:
    """Whether its own code is invariant, or has been replaced. Its children and its weights' format are not judged."""
    author = _author(module)
    if dispatch.patched_forward(module) and modules.unwrapped(module) is module:
        return False
    if state_of(module).forward or is_matmul(module):
        return True
    if _has_patched_class(module):
        return False
    if author.__module__.startswith("torch."):
        return author.__name__ in _HARMLESS
    return bool(family_of(module)) and author.__name__.endswith(_PARTS)


def is_invariant(model: nn.Module) -> bool:
    return all(
        is_supported(module) and (not is_matmul(module) or is_exact_matmul(module)) for module in model.modules()
    )


def _function_of(module: nn.Module | None) -> Function | None:
    if module is None or not _author(module).__module__.startswith(("torch.nn.", "transformers.activations")):
        return None
    if getattr(module, "approximate", None) == "tanh":
        return Function.GELU_TANH
    return _ACTIVATIONS.get(_author(module).__name__)


def _gated(mlp: nn.Module) -> Callable[..., Any] | None:
    """Returns the `forward` of a gated MLP that does the activation and the multiplication in one kernel, or None."""
    children = dict(mlp.named_children())
    for name, forward in [("act_fn", forwards.gated_mlp), ("activation_fn", forwards.fused_gated_mlp)]:
        if (function := _function_of(children.get(name))) is not None:
            return functools.partial(forward, function)
    return None
