"""Every patch and hook that tpquant puts on another library for the whole process, each with its reason."""

import functools
import hashlib
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import wrapt
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

F = TypeVar("F", bound=Callable[..., Any])

# On importing tpquant.


def when_imported(library: str, register: Callable[[types.ModuleType], None]) -> None:
    """tpquant imports neither transformers, torchao nor peft, so it registers with each once the program has."""
    wrapt.register_post_import_hook(register, library)


def allow_in_safe_pickles(function: Callable[..., Any]) -> None:
    """`torch.load` refuses any function that it has not been told of."""
    torch.serialization.add_safe_globals([function])


def keep_old_names(module: str, **members: Any) -> None:
    """Pickles name a class by the module that it was in when they were written."""
    vars(sys.modules.setdefault(module, types.ModuleType(module))).update(members)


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


# On first sharding or quantizing a model, training in low precision, or compiling.


def before_every_optimizer_step(hook: Callable[..., None]) -> None:
    """An optimizer takes a plain shard for a whole tensor, and nothing else tells us that one exists."""
    register_optimizer_step_pre_hook(hook)


def before_every_zero_grad(hook: Callable[[Optimizer], None]) -> None:
    """An optimizer would clear the gradients of parameters that the model no longer has."""

    def zero_grad(wrapped: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        hook(optimizer)
        wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(Optimizer, "zero_grad", zero_grad)


def wrap_gradient_unscaling(wrapper: Callable[..., Any]) -> None:
    """`GradScaler` would skip a step only on the ranks that overflowed."""
    wrapt.wrap_function_wrapper(torch.amp.GradScaler, "_unscale_grads_", wrapper)


def wrap_clipping(*, total_norm: Callable[..., Any], scale_gradients: Callable[..., Any]) -> None:
    """torch's `clip_grad_norm_` would take plain shards for whole weights, and cannot mix them with DTensors.

    Each wrapper gets torch's function first. It goes inside that function's `no_grad` decorator, so that it also runs
    for a program that has imported the function by name.
    """
    utils = torch.nn.utils
    for function, wrapper in ((utils.get_total_norm, total_norm), (utils.clip_grads_with_norm_, scale_gradients)):
        (cell,) = function.__closure__ or ()
        cell.cell_contents = functools.partial(wrapper, cell.cell_contents)


def rewrite_in_inductor(op: Any, rewrite: Callable[[torch.fx.Node], None]) -> None:
    """Layers that read one input can be merged only where the whole graph is known."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    register = register_graph_pattern(CallFunctionVarArgs(op), pass_dict=pass_patterns[2])
    register(lambda match, *args, **kwargs: rewrite(match.output_node()))


def keep_dynamo_out_of(*functions: Callable[..., Any]) -> None:
    """It would take the gradient of a gathered QuantizedTensor for another one. Saying this loads the compiler."""
    torch.compiler.allow_in_graph(list(functions))


def outside_the_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, which loads the compiler, only where that is at work."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def constant_in_graph(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without loading the compiler. The function sees real tensors."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled_alone(function: F) -> F:
    """The compiler still traces it as part of a caller. As a graph of its own, a hook would compile for each model."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Once the program has imported transformers, torchao or peft.


def register_with_transformers(name: str, config: type, quantizer: type) -> None:
    """`from_pretrained` finds a quantizer by the name in a model's config."""
    from transformers.quantizers.auto import register_quantization_config, register_quantizer

    register_quantization_config(name)(config)
    register_quantizer(name)(quantizer)


def wrap_weight_loading(wrapper: Callable[..., Any]) -> None:
    """transformers keeps no record of the folder that a model was read from."""
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "PreTrainedModel._load_pretrained_model", wrapper)


def wrap_save_pretrained(wrapper: Callable[..., Any]) -> None:
    """transformers deletes a folder's old weights before it finds that it cannot write ours."""
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "PreTrainedModel.save_pretrained", wrapper)


def before_adding_a_submodule(hook: Callable[[nn.Module, str, nn.Module | None], None]) -> None:
    """Only if registering with a library has failed: nothing else then tells us what that library is building."""
    nn.modules.module.register_module_module_registration_hook(hook)


def register_attention(name: str, attention: Callable[..., Any]) -> None:
    """A transformers model finds its attention, and the kind of mask that it takes, by the name in its config."""
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
    from transformers.modeling_utils import AttentionInterface

    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, sdpa_mask)


def wrap_attention_lookup(wrapper: Callable[..., Any]) -> None:
    """A `forward` that a user set on a module may call the model's own layers, and not a `Generator`'s copies."""
    from transformers.modeling_utils import AttentionInterface

    look_up = AttentionInterface.get_interface
    AttentionInterface.get_interface = lambda *args, **kwargs: wrapper(look_up(*args, **kwargs))


def register_with_torchao(config: type, quantize: Callable[..., nn.Module]) -> None:
    """torchao's `quantize_` takes only the config classes that it has a handler for."""
    from torchao.core.config import AOBaseConfig
    from torchao.quantization.transform_module import register_quantize_module_handler

    AOBaseConfig.register(config)
    register_quantize_module_handler(config)(quantize)


def wrap_peft(*, inject_adapter: Any, copy_module: Any, adapter_state: Any, adapted_parameter: Any) -> None:
    """peft has no hooks, and takes every weight for a whole tensor of floats. Each argument is a `wrapt` wrapper."""
    # An adapter that is added to a sharded model has to follow the layer that it wraps.
    wrapt.wrap_function_wrapper("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", inject_adapter)
    # A copy that is made to be trained, a weight that is saved, and a stack that is added to must all be floats.
    wrapt.wrap_function_wrapper("peft.utils.other", "ModulesToSaveWrapper.update", copy_module)
    wrapt.wrap_function_wrapper("peft.peft_model", "get_peft_model_state_dict", adapter_state)
    wrapt.wrap_function_wrapper("peft.tuners.lora.layer", "ParamWrapper.forward", adapted_parameter)


# On one model.


def size_static_caches_by_their_keys(model: nn.Module) -> None:
    """The config's head count is not a rank's. Told no shape, transformers takes it from the first keys."""
    model.__dict__["_get_static_cache_init_shape"] = _no_shape


def _no_shape() -> None:
    return None
