"""Hooks that give a split model the outputs of the whole one, where a library's own code would give others."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant._support import patches, torch_private
from tpquant.comm.collectives import all_gather
from tpquant.comm.group import Group
from tpquant.nn import modules
from tpquant.parallel.plan.values import Plan
from tpquant.parallel.styles.heads import HeadSplitter


def keep_outputs_whole(model: nn.Module, group: Group, planned: Plan) -> None:
    """Puts these hooks on a model.

    Call it before installing the plan, which takes torch's encoder off its fast path.
    """
    for name, module in model.named_modules():
        is_nested = isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor
        if is_nested and any(modules.is_within(styled, name) for styled in planned.resolved.styles):
            module.register_forward_hook(zero_padding, with_kwargs=True)
    padded_too = {cut.block: cut.heads for cut in planned.cuts if cut.heads}
    by_owner: dict[str, dict[Any, HeadSplitter]] = defaultdict(dict)
    for name, heads in {**planned.resolved.attention, **padded_too}.items() if group.size > 1 else ():
        while name and not modules.is_transformers_model(model.get_submodule(name)):
            name = modules.parent_of(name)
        by_owner[name][tuple(heads.summed)] = heads
    for name, splitters in by_owner.items():
        if modules.is_transformers_model(owner := model.get_submodule(name)):
            hook: Any = GatherAttentions(list(splitters.values()), group)
            owner.register_forward_hook(hook, with_kwargs=True)
            owner.register_forward_pre_hook(resize_static_cache, with_kwargs=True)


def resize_static_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if torch_private.is_plain_eager():
        patches.reopen_static_cache(kwargs.get("cache", kwargs.get("past_key_values")))


class GatherAttentions(NamedTuple):
    """A hook that gathers transformers' `output_attentions`, since a rank computes only its heads."""

    splitters: list[HeadSplitter]
    group: Group

    def __call__(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if not (kwargs.get("output_attentions") or model.config.output_attentions):
            return
        if not isinstance(output, Mapping):
            raise ValueError("on a sharded model, output_attentions needs return_dict=True")
        for key in [key for key in output if key.endswith("attentions")]:
            output[key] = torch_private.map_tensors(Tensor, self._gathered, output[key])  # type: ignore[index]

    def _gathered(self, weights: Tensor) -> Tensor:
        heads, rank = self.splitters[0], self.group.rank
        start, stop = heads.queries[rank]
        if len(self.splitters) > 1 or weights.ndim != 4 or weights.shape[1] not in (heads.heads, stop - start):
            raise ValueError(
                "output_attentions cannot be put together from this model's shards. "
                "Give its attention layers colwise_rep and rowwise_rep"
            )
        local = weights[:, start:stop] if weights.shape[1] == heads.heads else weights
        counts = [last - first for first, last in heads.summed]
        return all_gather(local[:, : counts[rank]], 1, counts, self.group)


def zero_padding(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """Gives padded positions zeros before the last norm, as torch does where it runs on nested tensors."""
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args)) | kwargs
    src, padding, first = given["src"], given.get("src_key_padding_mask"), encoder.layers[0]
    if padding is None or given.get("mask") is not None or first.training or src.ndim != 3:
        return output
    tensors = [src, *first.parameters()]
    if (
        not torch.backends.mha.get_fastpath_enabled()
        or (encoder.mask_check and torch.compiler.is_compiling())
        or torch.is_autocast_enabled()
        or torch.overrides.has_torch_function([torch_private.stored_local(x) for x in tensors])
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    ):
        return output
    is_padding = padding.bool()
    if encoder.mask_check and (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
        return output  # the tokens do not all come before the padding
    zeros = output.new_zeros(1, 1, output.shape[-1])
    return torch.where(is_padding.unsqueeze(-1), zeros if encoder.norm is None else encoder.norm(zeros), output)
