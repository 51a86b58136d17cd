"""The private torch names that tpquant calls, so that a new torch release is dealt with in one place.

modes.py has those for what watches or changes ops. Callers reach them through this package too.
"""

import datetime
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._library.effects import EffectType
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map_only as map_tensors

from tpquant._support.torch_private.modes import *  # noqa: F403

__all__ = ["StridedShard", "TorchDispatchMode", "map_tensors", "return_and_correct_aliasing"]

WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")

functional_collectives = torch.ops._c10d_functional
scaled_mm = torch._scaled_mm
assume = torch._check
assert_on_device = torch._assert_async
DropoutBase = torch.nn.modules.dropout._DropoutNd

# torch 2.13 renamed these two, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def make_wrapper(cls: type, like: Any, dtype: torch.dtype, shape: Any = None, stride: Any = None) -> Any:
    """Returns a tensor of a subclass with no data of its own, laid out as `like` unless told otherwise."""
    wrapper: Any = Tensor._make_wrapper_subclass(
        cls,
        like.shape if shape is None else shape,
        strides=like.stride() if stride is None else stride,
        storage_offset=like.storage_offset(),
        dtype=dtype,
        device=like.device,
        storage_size=0,  # or torch would read that many bytes from a null pointer
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # or all wrappers would seem to share the address 0
    return wrapper


def make_wrapper_subclass(cls: type, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Returns a contiguous CPU tensor of a subclass, with no data."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"), storage_size=0)


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """Returns the function with which torch defines an op in terms of others, if it does."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return functools.partial(op._op_dk, key) if op.has_kernel_for_dispatch_key(key) else None


def op_name(op: Any) -> str:
    """Returns an op's name without its namespace or overload."""
    return op._opname


def out_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def namespace_of(function: Any) -> str | None:
    """Returns the namespace of one of `torch.ops`, or None for any other function."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0]
    return function.namespace if isinstance(function, torch._ops.OpOverload | torch._ops.HigherOrderOperator) else None


def returns_tensors(name: str) -> bool:
    """Returns whether aten has an op of this name that returns a tensor."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return any("Tensor" in str(result.type) for schema in schemas for result in schema.returns)


def uncompiled(function: Any) -> Any:
    """Returns what `torch.compile` was given, if it returned this function."""
    is_compiled = "_torchdynamo_orig_callable" in getattr(function, "__dict__", ())
    return torch._dynamo.eval_frame.innermost_fn(function) if is_compiled else function


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def address(tensor: Tensor) -> int:
    """Returns a tensor's data pointer, or 0 if it has no memory."""
    try:
        return tensor.data_ptr() if type(tensor) is Tensor else 0
    except RuntimeError:  # it stands for a batch of gradients
        return 0


def has_values(tensor: Tensor) -> bool:
    """Returns False while torch.compile traces the tensor, and on the meta device."""
    return not (tensor.is_meta or torch._subclasses.fake_tensor.is_fake(tensor))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def viewed(tensor: Tensor) -> Tensor:
    """Returns the tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Counts in-place writes, except to a tensor made under inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def current_stream(tensor: Tensor) -> int:
    """Returns the handle of the current CUDA stream on the tensor's device, or 0 for any other device."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def current_gpu() -> int:
    """Returns `torch.cuda.current_device()` faster, once CUDA is in use."""
    return torch._C._cuda_getDevice()


def gpu_stream_getter() -> Callable[[int], int]:
    """Returns the function from a GPU's index to the handle of its current stream."""
    return torch._C._cuda_getCurrentRawStream


# Takes a shape, strides and a dtype. It skips the dispatcher, as Inductor's code does.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def is_known(condition: Any) -> bool:
    """Returns whether a condition on sizes is known to hold while tracing. Another rank may decide it at run time."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns a DTensor's shard, or any other tensor itself. `to_local` is slow, so only gradients go through it."""
    if not isinstance(tensor, DTensor):
        return tensor
    if torch.is_grad_enabled() and tensor.requires_grad:
        return tensor.to_local()
    return tensor._local_tensor


def stored_local(tensor: Tensor) -> Tensor:
    """Returns the local tensor, for a look at its type or shape. No gradient goes through it."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's live table of parameters. Unlike `setattr` it takes any tensor, and it is fast."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def descendants(module: nn.Module) -> list[nn.Module]:
    """Returns all the modules below this one, faster than `modules()` does."""
    found = [child for child in module._modules.values() if child is not None]
    for child in found:  # the list grows meanwhile
        if child._modules:
            found += [inner for inner in child._modules.values() if inner is not None and inner not in found]
    return found


def set_children(module: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    """Gives the module a new table of children, with `replace(child)` for each."""
    module.__dict__["_modules"] = {
        name: child if child is None else replace(child) for name, child in module._modules.items()
    }


def copy_parameter_table(module: nn.Module) -> None:
    module.__dict__["_parameters"] = dict(module._parameters)


def set_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Has `module(...)` run `call`, in place of its hooks and `forward`. None also undoes `Module.compile`."""
    module.__dict__["_compiled_call_impl"] = call


class Hook(NamedTuple):
    function: Callable[..., Any]
    takes_kwargs: bool
    is_always_called: bool = False


def forward_pre_hooks(module: nn.Module) -> list[Hook]:
    """Returns the global pre-hooks and then the module's, in the order that torch calls them."""
    hooks = (*nn.modules.module._global_forward_pre_hooks.items(), *module._forward_pre_hooks.items())
    return [Hook(hook, key in module._forward_pre_hooks_with_kwargs) for key, hook in hooks]


def forward_hooks(module: nn.Module) -> list[Hook]:
    """Returns the global forward hooks and then the module's, in the order that torch calls them."""
    shared = nn.modules.module
    return [
        Hook(
            hook,
            key in module._forward_hooks_with_kwargs or key in shared._global_forward_hooks_with_kwargs,
            key in module._forward_hooks_always_called or key in shared._global_forward_hooks_always_called,
        )
        for key, hook in (*shared._global_forward_hooks.items(), *module._forward_hooks.items())
    ]


def module_called_in(frame: Any) -> nn.Module | None:
    """Returns a module, if this is the frame in which its hooks and its `forward` are called."""
    return frame.f_locals["self"] if frame.f_code is nn.Module._wrapped_call_impl.__code__ else None


def has_hooks(module: nn.Module) -> bool:
    """Returns whether calling it runs any hook: forward or backward, its own or a global one."""
    shared = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all of an op's arguments, with their defaults, in the schema's order."""
    declared = op._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args)} | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}


def written_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]


def has_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_hooks.values()


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def gradient_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    """Returns the hooks that run before and after a parameter's gradient is accumulated."""
    tables = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the live tables of the hooks that run before and after the module's `forward`."""
    return [module._forward_pre_hooks, module._forward_hooks]


def is_view_op(op: Any) -> bool:
    return any(out.alias_info is not None and not out.alias_info.is_write for out in op._schema.returns)


def may_write(op: Any) -> bool:
    """Returns whether an op may write to an argument. Only aten's schemas can be trusted to say so."""
    return op._schema.is_mutable or op.namespace != "aten"


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace


def has_shape_from_values(op: Any, operands: list[Tensor]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in operands[1:])
    return torch.Tag.dynamic_output_shape in op.tags


def writes_to_first_argument(op: Any) -> bool:
    alias = op._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def process_group(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [device.type for device in group._device_types]


def has_cpu_backend(group: dist.ProcessGroup) -> bool:
    return "cpu" in device_types(group) and not is_fake(group)


def is_fake(group: dist.ProcessGroup) -> bool:
    """Returns whether this is torch's fake process group, which moves no data."""
    return dist.get_backend(group) == "fake"


def unbox_process_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def finished_work() -> Any:
    """Returns what a c10d op returns to say that it has already completed."""
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def group_timeout(group: dist.ProcessGroup) -> datetime.timedelta:
    try:
        return group._get_backend(torch.device("cpu")).options._timeout
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout


def keep_in_order(op: Any, library: torch.library.Library) -> None:
    """Stops the compiler from moving or dropping calls to `op`, since ranks may compile different graphs."""
    torch.library._register_effectful_op(op, EffectType.ORDERED, lib=library)


def has_fsdp(model: nn.Module) -> bool:
    return any(hasattr(type(module), "_get_fsdp_state") for module in model.modules())


def refresh_fsdp(model: nn.Module) -> None:
    """Have `fully_shard` adopt parameters that were replaced, and drop the buffers of the old ones."""
    for module in model.modules():
        if not hasattr(module, "_get_fsdp_state"):
            continue
        state = module._get_fsdp_state()  # type: ignore[operator]
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            for param in group.fsdp_params:
                if getattr(param._module_info.module, param._module_info.param_name) is param.sharded_param:
                    continue
                param._sharded_param_data = None
                param.reset_sharded_param()
                param._init_extensions()
                param.all_gather_outputs = []
                param.__dict__.pop("_unsharded_param", None)


def load_state_dict_pre_hooks(module: nn.Module) -> list[Any]:
    return [wrapped.hook for wrapped in module._load_state_dict_pre_hooks.values()]  # type: ignore[attr-defined]


def reshard_fsdp(model: nn.Module) -> None:
    """Put back the sharded parameters, which a root module swaps out after its forward pass."""
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            module.reshard()  # type: ignore[operator]


def ends_inside_a_block(loop: Any) -> bool:
    """Whether a node of inductor's scheduler divides an index by a number that may not divide the index's range."""
    from torch.utils._sympy.functions import FloorDiv

    (sizes, _), body, _ = loop.node.get_default_sizes_body()
    ranges = dict(zip(body.iter_vars, sizes))
    indices = (index for index in body.indexing_exprs.values() if not isinstance(index, int))
    divisions = (division.args for index in indices for division in index.find(FloorDiv))
    return any(index in ranges and ranges[index] % block != 0 for index, block in divisions)
