"""On a GPU, layers that read one input quantize it once, and never use a form that is out of date."""

import contextlib
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support.selection import Needs

if sys.platform != "linux":
    Needs.TRITON.skip()

from support.fake_gpu import fake_gpu
from support.models import tiny
from torch import nn

from tpquant import quantize_
from tpquant._support import torch_private

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


class Block(nn.Module):
    """A user's own MLP, which calls `between` after its first layer."""

    def __init__(self, between=lambda block, x: None):
        super().__init__()
        self.gate_proj, self.up_proj, self.between = nn.Linear(96, 16), nn.Linear(96, 16), between

    def forward(self, x):
        gate = self.gate_proj(x)
        self.between(self, x)
        return gate, self.up_proj(x)


def on_a_gpu_host(model, preset="int8-exact"):
    with mock.patch("torch.cuda.device_count", return_value=1):
        return quantize_(quantize_(model, preset), preset)  # the second call must add nothing


def llama_layer(preset="int8-exact"):
    return on_a_gpu_host(tiny("llama", num_hidden_layers=1), preset).model.layers[0]


def quantizations(function, **options):
    """Counts the launches that quantize, in a call of `function` on a new input."""
    with fake_gpu((9, 0)) as launches:
        function(torch.zeros(1, 3, 96), **options)
    return [launch.name for launch in launches].count("quantize_tokens")


def write_unseen(module, args, *output):
    args[0].data.add_(1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("preset", ["int8-exact", "fp8-block"])
def test_a_blocks_layers_quantize_its_input_once(preset, mode):
    layer, rotation = llama_layer(preset), (torch.zeros(1, 3, 16),) * 2
    with mode():
        assert quantizations(layer.mlp) == 2  # the other is for the block's last layer
        assert quantizations(lambda x: layer.self_attn(hidden_states=x, position_embeddings=rotation)) == 2
        assert quantizations(lambda x: (layer.mlp.gate_proj(x), layer.mlp.up_proj(x))) == 2  # outside the block


@MODES
def test_a_write_in_place_ends_the_sharing(mode):
    with torch.no_grad():
        assert quantizations(on_a_gpu_host(Block())) == 1
    block = on_a_gpu_host(Block(lambda block, x: x.add_(1)))
    with mode():
        assert quantizations(block) == 2


@MODES
@pytest.mark.parametrize("where", ["after a layer", "before a layer", "before the block", "on every module"])
def test_nothing_is_shared_while_a_users_hook_is_there(mode, where):
    mlp = llama_layer().mlp
    register = {
        "after a layer": mlp.gate_proj.register_forward_hook,
        "before a layer": mlp.up_proj.register_forward_pre_hook,
        "before the block": mlp.register_forward_pre_hook,
        "on every module": nn.modules.module.register_module_forward_hook,
    }[where]
    with mode():
        with register(write_unseen):
            assert quantizations(mlp) == 3
        assert quantizations(mlp) == 2


def test_under_inference_mode_a_users_forward_on_a_layer_turns_sharing_off():
    mlp = llama_layer().mlp
    forward = mlp.up_proj.forward
    mlp.up_proj.forward = lambda x: forward(x.add_(1))
    with torch.inference_mode():
        assert quantizations(mlp) == 3


@torch.no_grad()
def test_another_thread_or_stream_quantizes_for_itself():
    with ThreadPoolExecutor(1) as pool:
        assert quantizations(on_a_gpu_host(Block(lambda block, x: pool.submit(block.up_proj, x).result()))) == 2
    with mock.patch.object(torch_private, "current_stream", side_effect=[1, 2]):
        assert quantizations(on_a_gpu_host(Block())) == 2


@torch.no_grad()
def test_an_error_ends_the_sharing():
    block = on_a_gpu_host(Block(lambda block, x: 1 / 0))

    def fail_then_call_a_layer(x):
        with contextlib.suppress(ZeroDivisionError):
            block(x)
        block.up_proj(x)

    assert quantizations(fail_then_call_a_layer) == 2


def test_a_deleted_block_is_freed_at_once():
    block = on_a_gpu_host(Block())
    gc.collect()
    reference = weakref.ref(block)
    del block
    assert reference() is None
