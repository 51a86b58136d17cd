"""Every patch that tpquant puts on another library, for the whole process or on one object, each with its reason."""

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import wrapt
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tpquant._support import torch_private

F = TypeVar("F", bound=Callable[..., Any])

# On importing tpquant.


def when_imported(library: str, register: Callable[[types.ModuleType], None]) -> None:
    """Calls `register` once the program has imported `library`, which tpquant never does itself."""
    wrapt.register_post_import_hook(register, library)


def allow_in_safe_pickles(function: Callable[..., Any], old_name: str | None = None) -> None:
    """Lets `torch.load(weights_only=True)` call this function. It refuses any that it has not been told of."""
    torch.serialization.add_safe_globals([function if old_name is None else (function, old_name)])


def answer_for_old_module(name: str, look_up: Callable[[str], Any]) -> None:
    """Has `look_up` give the names that a module of ours lacks, or all if it is gone. pickle has no other hook."""
    vars(sys.modules.setdefault(name, types.ModuleType(name)))["__getattr__"] = look_up


def extend_compile_cache_key(cls: type[Tensor], describe: Callable[[Any], str]) -> None:
    """Keys torch's on-disk graph cache on `describe(tensor)`, also for a tensor inside a DTensor.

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


def wrap_ddp_broadcast(wrapper: Callable[..., Any]) -> None:
    """Wraps the broadcast with which DDP starts, which flattens all weights of a dtype into one."""
    wrapt.wrap_function_wrapper("torch.distributed.utils", "_sync_params_and_buffers", wrapper)


def let_dtensors_share_memory() -> None:
    """Gives DTensor a `share_memory_`. torch's copies the wrapper, which has no memory, and crashes."""

    def share_memory_(self: DTensor) -> DTensor:
        self._local_tensor.share_memory_()
        return self

    if DTensor.share_memory_ is Tensor.share_memory_:
        DTensor.share_memory_ = share_memory_  # type: ignore[method-assign, assignment]


def keep_the_ends_of_compiled_loops() -> None:
    """Keeps inductor from splitting a CPU loop that ends inside a block, where it would leave the rest unwritten.

    It splits a loop that reads `scale[i // block]` into whole blocks only (pytorch/pytorch#195582).
    """

    def split_if_whole(split: Any, scheduling: Any, args: Any, kwargs: Any) -> Any:
        (loops,) = args
        return loops if any(map(torch_private.ends_inside_a_block, loops)) else split(loops)

    def wrap(module: types.ModuleType) -> None:
        if hasattr(module.CppScheduling, "try_loop_split"):
            wrapt.wrap_function_wrapper(module, "CppScheduling.try_loop_split", split_if_whole)

    when_imported("torch._inductor.codegen.cpp", wrap)


def let_compiled_loops_read_e8m0() -> None:
    """Tells inductor the C++ type of an MX scale, without which it cannot compile an MX embedding for the CPU."""
    when_imported(
        "torch._inductor.codegen.cpp",
        lambda module: module.DTYPE_TO_CPP.setdefault(torch.float8_e8m0fnu, "at::Float8_e8m0fnu"),
    )


# On first opening a pickle from an older version.


def after_unpickling_a_module(upgrade: Callable[[nn.Module], None]) -> None:
    """Wraps `Module.__setstate__`, since nothing else of ours runs when a module's attributes are read back."""

    def set_state(wrapped: Any, module: nn.Module, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        upgrade(module)

    wrapt.wrap_function_wrapper(nn.Module, "__setstate__", set_state)


# On first sharding or quantizing a model, training in low precision, or compiling.


def before_every_optimizer_step(hook: Callable[..., None]) -> None:
    """Hooks all optimizers. One takes a plain shard for a whole tensor, and nothing else tells us that it exists."""
    register_optimizer_step_pre_hook(hook)


def before_using_an_optimizer(hook: Callable[[Optimizer], None]) -> None:
    """Wraps `zero_grad` and copying, which would act on parameters that the model no longer has."""

    def wrapper(wrapped: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        hook(optimizer)
        return wrapped(*args, **kwargs)

    for method in ("zero_grad", "__getstate__"):
        wrapt.wrap_function_wrapper(Optimizer, method, wrapper)


def wrap_gradient_unscaling(wrapper: Callable[..., Any]) -> None:
    """Wraps `GradScaler`'s unscaling, which would skip a step only on the ranks that overflowed."""
    wrapt.wrap_function_wrapper(torch.amp.GradScaler, "_unscale_grads_", wrapper)


def wrap_clipping(
    *, total_norm: Callable[..., Any], scale_gradients: Callable[..., Any], clip_values: Callable[..., Any]
) -> None:
    """Wraps torch's gradient clipping, which takes plain shards for whole weights and cannot mix them with DTensors.

    Each wrapper gets torch's function first. It goes inside that function's `no_grad` decorator, so that it also runs
    for a program that has imported the function by name.
    """
    utils = torch.nn.utils
    functions = utils.get_total_norm, utils.clip_grads_with_norm_, utils.clip_grad_value_
    for function, wrapper in zip(functions, (total_norm, scale_gradients, clip_values)):
        (cell,) = function.__closure__ or ()
        cell.cell_contents = functools.partial(wrapper, cell.cell_contents)


def rewrite_in_inductor(op: Any, rewrite: Callable[[torch.fx.Node], None]) -> None:
    """Layers that read one input can be merged only where the whole graph is known."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    register = register_graph_pattern(CallFunctionVarArgs(op), pass_dict=pass_patterns[2])
    register(lambda match, *args, **kwargs: rewrite(match.output_node()))


def keep_dynamo_out_of(*functions: Callable[..., Any]) -> None:
    """Puts calls of these functions in the graph untraced, which loads the compiler.

    Dynamo would take the gradient of a gathered QuantizedTensor for another one.
    """
    torch.compiler.allow_in_graph(list(functions))


def outside_the_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies `torch.compiler.disable`, which loads the compiler, only while that is at work."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def constant_in_graph(function: F) -> F:
    """Applies `torch.compiler.assume_constant_result` without loading the compiler. The function sees real tensors."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled_alone(function: F) -> F:
    """Has the compiler trace a function only inside a caller. Alone, a hook would compile anew for each model."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Once the program has imported transformers, torchao, peft or TRL.


def register_with_transformers(name: str, config: type, quantizer: type) -> None:
    """Registers a quantizer, which `from_pretrained` finds by the name in a model's config."""
    from transformers.quantizers.auto import register_quantization_config, register_quantizer

    register_quantization_config(name)(config)
    register_quantizer(name)(quantizer)


def wrap_weight_loading(wrapper: Callable[..., Any]) -> None:
    """Wraps the loading in `from_pretrained`, which keeps no record of the folder that it reads."""
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "PreTrainedModel._load_pretrained_model", wrapper)


def wrap_save_pretrained(wrapper: Callable[..., Any]) -> None:
    """Wraps `save_pretrained`, which deletes a folder's old weights before it finds that it cannot write ours."""
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "PreTrainedModel.save_pretrained", wrapper)


def wrap_saving_a_file(module: str, wrapper: Callable[..., Any]) -> None:
    """Wraps safetensors' `save_file` as this module calls it. Its `save_pretrained` takes no metadata to add."""
    wrapt.wrap_function_wrapper(module, "safe_save_file", wrapper)


def wrap_dequantize(wrapper: Callable[..., Any]) -> None:
    """Wraps a model's `dequantize`, which knows only of what `from_pretrained` has quantized."""
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "PreTrainedModel.dequantize", wrapper)


def wrap_trainer(*, train: Any, resume: Any, load_best: Any) -> None:
    """Puts these `wrapt` wrappers on transformers' `Trainer`."""
    # Its own check of a quantized model sees only what `from_pretrained` has quantized.
    wrapt.wrap_function_wrapper("transformers.trainer", "Trainer.train", train)
    # It saves stacked experts one by one, and passes over those names when it loads.
    wrapt.wrap_function_wrapper("transformers.trainer", "Trainer._load_from_checkpoint", resume)
    wrapt.wrap_function_wrapper("transformers.trainer", "Trainer._load_best_model", load_best)


def wrap_trl(*, reading_the_head: Any, distillation_loss: Any) -> None:
    """Wraps the two places where TRL takes a head's weight and not its output.

    The fused head of SFT, DPO and GRPO reads it in accelerate's `align_module_device`, which gets the head.
    """
    wrapt.wrap_function_wrapper("trl.trainer.utils", "align_module_device", reading_the_head)

    def wrap_distillation(module: types.ModuleType) -> None:
        if hasattr(module.DistillationTrainer, "_compute_loss"):
            wrapt.wrap_function_wrapper(module, "DistillationTrainer._compute_loss", distillation_loss)

    when_imported("trl.trainer.distillation_trainer", wrap_distillation)


def wrap_kernelize(wrapper: Callable[..., Any]) -> None:
    """Wraps the choice of the Hub's kernels, which overwrites any `forward` that was set on a module."""
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "kernelize", wrapper)


def before_adding_a_submodule(hook: Callable[[nn.Module, str, nn.Module | None], None]) -> None:
    """Hooks the building of all modules. After a failed registration, nothing else shows what a library builds."""
    nn.modules.module.register_module_module_registration_hook(hook)


def register_attention(name: str, attention: Callable[..., Any], mask: Callable[..., Any]) -> None:
    """Registers an attention function and its kind of mask, which a model finds by the name in its config."""
    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)


def wrap_attention_lookup(wrapper: Callable[..., Any]) -> None:
    """Wraps each attention function that transformers looks up.

    A `forward` that a user set on a module may call the model's own layers, and not a `Generator`'s copies.
    """
    from transformers.modeling_utils import AttentionInterface

    look_up = AttentionInterface.get_interface
    AttentionInterface.get_interface = lambda *args, **kwargs: wrapper(look_up(*args, **kwargs))


def register_with_torchao(config: type, quantize: Callable[..., nn.Module]) -> None:
    """Registers a config class with torchao's `quantize_`, which takes only those that it has a handler for."""
    from torchao.core.config import AOBaseConfig
    from torchao.quantization.transform_module import register_quantize_module_handler

    AOBaseConfig.register(config)
    register_quantize_module_handler(config)(quantize)


def wrap_load_adapter(wrapper: Any) -> None:
    """Wraps transformers' own way to load an adapter, which replaces parameters and does not write into them."""
    wrapt.wrap_function_wrapper("transformers.integrations.peft", "PeftAdapterMixin.load_adapter", wrapper)


def wrap_peft(
    *,
    inject_adapter: Any,
    copy_module: Any,
    adapter_state: Any,
    set_adapter_state: Any,
    start_dora: Any,
    adapted_parameter: Any,
    save_pretrained: Any,
) -> None:
    """Puts these `wrapt` wrappers on peft, which has no hooks, and takes every weight for a whole tensor of floats."""
    # An adapter that is added to a sharded model has to follow the layer that it wraps.
    wrapt.wrap_function_wrapper("peft.tuners.tuners_utils", "BaseTuner.inject_adapter", inject_adapter)
    # A copy that is made to be trained, a weight that is saved, and a stack that is added to must all be floats.
    wrapt.wrap_function_wrapper("peft.utils.other", "ModulesToSaveWrapper.update", copy_module)
    wrapt.wrap_function_wrapper("peft.peft_model", "get_peft_model_state_dict", adapter_state)
    wrapt.wrap_function_wrapper("peft.tuners.lora.layer", "ParamWrapper.forward", adapted_parameter)
    wrapt.wrap_function_wrapper("peft.tuners.lora.dora", "DoraLinearLayer.update_layer", start_dora)
    # A base weight that was saved as floats must not be rounded again.
    for module in ("peft", "peft.peft_model"):
        wrapt.wrap_function_wrapper(module, "set_peft_model_state_dict", set_adapter_state)
    # An adapter's files name its base, but not how that was quantized.
    wrapt.wrap_function_wrapper("peft.peft_model", "PeftModel.save_pretrained", save_pretrained)


def wrap_peft_merging(*, merge_and_unload: Any, unload: Any, merge_in_place: Any, around_a_layer: Any) -> None:
    """Wraps peft's merges, which add a whole matrix of floats to whatever weight a layer has."""
    tuners = "peft.tuners.tuners_utils"
    wrapt.wrap_function_wrapper(tuners, "BaseTuner.merge_and_unload", merge_and_unload)
    wrapt.wrap_function_wrapper(tuners, "BaseTuner.unload", unload)
    wrapt.wrap_function_wrapper(tuners, "BaseTuner.merge_adapter", merge_in_place)
    for layer in ("Linear", "Embedding", "ParamWrapper"):
        wrapt.wrap_function_wrapper("peft.tuners.lora.layer", f"{layer}.merge", merge_in_place)
    # peft merges and unmerges each layer, of any method, within this context. It is meant for offloaded weights.
    wrapt.wrap_function_wrapper(tuners, "onload_layer", around_a_layer)


# On one model, or on an object that serves it.


def size_static_caches_by_their_keys(model: nn.Module) -> None:
    """Has a static cache take its shape from the first keys, since the config's head count is not a rank's."""
    model.__dict__["_get_static_cache_init_shape"] = no_shape


def no_shape() -> None:
    return None


def reopen_static_cache(cache: Any) -> None:
    """Has an empty `StaticCache` that was allocated for all heads take its shape from this rank's first keys."""
    if getattr(cache, "is_compileable", False) and "_tpquant_sized" not in vars(cache):
        cache._tpquant_sized = True
        for layer in getattr(cache, "layers", ()):
            if isinstance(getattr(layer, "keys", None), Tensor) and layer.get_seq_length() == 0:
                layer.is_initialized = False


def override_generation(model: nn.Module, *, generate: Any, stopping_criteria: Any, batch: Any, batching: Any) -> None:
    """Replaces transformers' generation methods on a sharded model, whose ranks must sample and stop alike."""
    overrides = {
        "generate": generate,
        "_get_stopping_criteria": stopping_criteria,
        "generate_batch": batch,
        "init_continuous_batching": batching,
    }
    model.__dict__.update({name: method for name, method in overrides.items() if hasattr(type(model), name)})


def schedule_on_first_rank(manager: Any, ranks: dist.ProcessGroup) -> None:
    """Tells transformers' continuous batching of a group, so that one rank schedules for all, and seeds them alike."""
    helper = manager.distributed_helper
    if helper.tp_size != 1:
        return
    helper.tp_size, helper.tp_local_rank, helper.tp_group = ranks.size(), ranks.rank(), ranks
    helper.tp_root_global_rank = helper.dp_rank = dist.get_global_rank(ranks, 0)
    manager.is_tp_driver = helper.is_tp_driver = ranks.rank() == 0
    if torch_private.has_cpu_backend(ranks):
        helper.cpu_comm_group, helper.destroy_cpu_comm_group = ranks, lambda: None
    else:
        members = dist.get_process_group_ranks(ranks)
        helper.cpu_comm_group = dist.new_group(members, backend="gloo", use_local_synchronization=True)


def set_head_counts(attention: nn.Module, counts: dict[str, Any]) -> None:
    """Overwrites the attributes by which an attention module reshapes its projections, now that those are split."""
    attention.__dict__.update(counts)


def with_attributes(module: nn.Module, values: dict[str, Any], forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `forward` while a split module has these attributes, which hide any buffers of the same names."""
    if not values:
        return forward(*args, **kwargs)
    originals = {name: module.__dict__[name] for name in values if name in module.__dict__}
    module.__dict__.update(values)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in values:
            del module.__dict__[name]
        module.__dict__.update(originals)


def replace_config(module: nn.Module, config: Any) -> None:
    """Gives a module another config, so that a change to it reaches no other model."""
    module.__dict__["config"] = config


def select_attention(config: Any, name: str) -> None:
    """Has the modules that read this config call a registered attention function."""
    config._attn_implementation = name


def wrap_gradient_checkpointing(model: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Has transformers' layers checkpoint through `wrapper`, since some pass no keywords to the modules inside them."""
    for module in model.modules():
        checkpoint = vars(module).get("_gradient_checkpointing_func")
        if checkpoint is not None and getattr(checkpoint, "func", None) is not wrapper:
            module.__dict__["_gradient_checkpointing_func"] = functools.partial(wrapper, checkpoint)


def leave_fast_path(encoder: nn.Module) -> None:
    """Keeps torch's encoder off its fast path, which reads its layers' weights and would take shards for the whole."""
    encoder.__dict__["use_nested_tensor"] = False
    encoder.register_forward_pre_hook(do_nothing)  # a layer has no such switch, and looks for hooks


def do_nothing(*unused: Any) -> None:
    return None


def ask_for_whole_adapters(layer: nn.Module) -> None:
    """Names a style on a split layer, without which peft would make shard-sized adapters for its DTensor weight."""
    layer.__dict__["_hf_tp_plan"] = "colwise_gather_output"


def expect_stored_keys(model: Any, patterns: set[str]) -> None:
    """Keeps `from_pretrained` from reporting the stored scales, which are no parameters, as unexpected."""
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}


def save_under_current_names(model: Any) -> None:
    """Keeps `save_pretrained` from renaming weights back, since our metadata refers to them by the model's names."""
    model._weight_conversions = []


def remove_trainer_forwards(module: Any) -> None:
    """Takes off the `forward`s that trainers set on a model: accelerate's autocast, and TRL's fused head."""
    forward = vars(module).pop("_original_forward", None) or vars(module).get("forward")
    while getattr(getattr(forward, "__code__", None), "co_name", "") == "_fused_forward":
        forward = inspect.getclosurevars(forward).nonlocals["original_forward"]
    if getattr(forward, "__func__", None) is type(module).forward:
        del module.forward
    elif forward is not None:
        module.forward = forward
