"""A Generator follows any change to its model, and runs a user's code on every step.

The oracle is one pass of the model's own forward, in plain transformers, over each finished sequence.
"""

import copy
import functools
import types

import peft
import pytest
import torch
from support.helpers import assert_equal
from support.models import tiny
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune

from tpquant import Generator, invariant_, logprobs, quantize_

PROMPTS = [[7], [9, 2, 77, 34, 68]]
STEPS = 6
KEPT = {}


def check(generator, model, tolerance=1e-4):
    completions = generator.generate(PROMPTS, STEPS, 1.0, seeds=[1, 2])
    for prompt, (tokens, actual, _) in zip(PROMPTS, completions, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(actual, logprobs(logits, tokens), atol=tolerance, rtol=0)
    return completions


def replays(generator):
    return any(generator._engine.runner.graphs.kept.values())


def with_lora(**options):
    model = peft.get_peft_model(
        tiny("mistral"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    )
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    return model.eval()


def layer(model):
    return model.get_decoder().layers[0]


CHANGES = {
    "a weight": lambda model: setattr(layer(model).mlp.down_proj, "weight", nn.Parameter(torch.randn(96, 384) / 9)),
    "its data": lambda model: setattr(layer(model).mlp.down_proj.weight, "data", torch.randn(96, 384) / 9),
    "its strides": lambda model: setattr(weight := layer(model).self_attn.o_proj.weight, "data", weight.data.t()),
    "a module": lambda model: setattr(layer(model).mlp, "act_fn", nn.ReLU()),
    "an attribute": lambda model: setattr(layer(model).self_attn, "scaling", 2.0),
    "the window": lambda model: setattr(model.config, "sliding_window", 3),
    "the depth": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a repeated layer": lambda model: model.get_decoder().layers.__setitem__(1, layer(model)),
    "the frequencies": lambda model: model.get_decoder().rotary_emb.inv_freq.mul_(3),
    "the dtype": lambda model: model.double(),
    "the adapter": lambda model: model.set_adapter("other"),
    "a merge": lambda model: model.merge_adapter(),
    "the scale": lambda model: layer(model).self_attn.q_proj.set_scale("default", 3),
    "a capture of outputs": lambda model: model(torch.tensor([[1]]), output_hidden_states=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_replays_what_the_model_has_become(change):
    model = with_lora()
    check(generator := Generator(model), model)
    CHANGES[change](model)
    check(generator, model)
    assert replays(generator)


@pytest.mark.parametrize(
    "config",
    [
        peft.C3AConfig(target_modules=["o_proj"], block_size=8, init_weights="gaussian"),  # it conjugates
        peft.ShiraConfig(target_modules=["o_proj"], init_weights=False),  # it has sparse tensors
    ],
    ids=lambda config: config.peft_type.value,
)
def test_adapters_with_unusual_tensors(config):
    model = peft.get_peft_model(tiny("llama"), config).eval()
    check(Generator(model), model)


def test_lora_on_stacked_experts_keeps_its_recordings():
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("mixtral"), config).eval()
    generator = Generator(model)
    generator.generate(PROMPTS, STEPS)
    runner = generator._engine.runner
    check(generator, model)
    assert generator._engine.runner is runner


def test_one_autocast_after_another():
    generator = Generator(model := tiny("llama"))
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            check(generator, model, 0.1)
    check(generator, model)


def steered(forward, *args, **kwargs):
    KEPT["calls"] += 1
    return forward(*args, **kwargs) * KEPT["factor"]


def counted(x):
    return steered(lambda: x)


class Steering(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return steered(self.inner, *args, **kwargs)


def as_closure(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: steered(forward, *args, **kwargs)


def as_global(module):
    KEPT["forward"] = module.forward
    module.forward = lambda *args, **kwargs: steered(KEPT["forward"], *args, **kwargs)


def as_method(module):
    module.forward = types.MethodType(functools.partial(steered, type(module).forward), module)


def on_the_output(module, args, out):
    out.logits = counted(out.logits)


USERS_CODE = {
    "a hook": lambda model: model.lm_head.register_forward_hook(lambda *call: counted(call[2])),
    "a pre-hook": lambda model: layer(model).register_forward_pre_hook(lambda module, args: counted(args[0])),
    "a hook on an activation": lambda model: layer(model).mlp.act_fn.register_forward_hook(lambda *c: counted(c[2])),
    "a hook on the wrapper": lambda model: model.register_forward_hook(on_the_output),
    "a global hook": lambda model: register_module_forward_hook(
        lambda module, args, out: counted(out) if module is layer(model) else None
    ),
    "a closure": lambda model: as_closure(layer(model)),
    "a global": lambda model: as_global(layer(model)),
    "a method": lambda model: as_method(layer(model)),
    "a module": lambda model: model.get_decoder().layers.__setitem__(0, Steering(layer(model))),
}


@pytest.mark.parametrize("code", USERS_CODE)
def test_a_users_code_runs_on_every_step(code):
    model = with_lora()
    check(generator := Generator(model), model)
    handle = USERS_CODE[code](model)
    try:
        KEPT.update(calls=0, factor=1)
        generator._check()  # a new kind of module is checked first, and runs then too
        for factor in (0.5, 2.0):
            KEPT.update(calls=0, factor=factor)
            check(generator, model)
            assert KEPT["calls"] == STEPS + len(PROMPTS)
    finally:
        if handle:
            handle.remove()
    check(generator, model)
    assert replays(generator) == bool(handle)


def test_a_hook_may_ban_other_tokens_on_each_step_and_remove_itself():
    model, steps = tiny("llama"), iter(range(10, 14))

    def force(module, args, out):
        if (token := next(steps)) == 13:
            handle.remove()
        return out.where(torch.arange(101) == token, -torch.inf)

    handle = model.lm_head.register_forward_hook(force)
    (completion,) = Generator(model).generate([[1]], STEPS, 1.0, top_p=0.9, seeds=[0])
    assert completion.token_ids[:4] == [10, 11, 12, 13] and completion.logprobs[4] < 0


def test_attributes_pass_between_a_users_code_and_the_model():
    model = tiny("llama")
    mlp, attention = layer(model).mlp, layer(model).self_attn
    prune.l1_unstructured(mlp.up_proj, "weight", 0.5)
    mlp.up_proj.weight_orig.data *= 2
    model.model.embed_tokens.register_forward_hook(lambda *_: setattr(attention, "scaling", 2.0))

    def forward(self, x):
        self.calls += 1
        return type(self).forward(self, x)

    mlp.calls, mlp.forward = 0, types.MethodType(forward, mlp)
    (generator := Generator(model))._check()
    mlp.calls = 0
    check(generator, model)
    assert mlp.calls == STEPS + len(PROMPTS)


@pytest.mark.filterwarnings("ignore:invariant_ does not support")
def test_a_wrapped_forward_keeps_the_bits_and_has_no_dropout():
    model = quantize_(tiny("llama", attention_dropout=0.5), "int8-exact").bfloat16()
    reference = invariant_(copy.deepcopy(model))
    KEPT.update(calls=0, factor=1)
    as_closure(layer(model.train()))
    check(Generator(model), reference, 0)
    as_global(layer(model))
    with pytest.raises(ValueError, match=r"layers.0 has a forward of its own.*model.eval"):
        Generator(model).generate(PROMPTS)


def test_compiled_parts_run_eagerly_and_are_replayed():
    model = quantize_(tiny("llama"), "int8-exact")
    expected = Generator(model).generate(PROMPTS, STEPS)
    compile = functools.partial(torch.compile, backend=lambda *_: pytest.fail("it compiled"))
    model.model.layers[0] = compile(layer(model))
    model.model.layers[1].compile(**compile.keywords)
    model.forward = compile(model.forward)
    generator = Generator(compile(model))
    assert_equal([out.logprobs for out in generator.generate(PROMPTS, STEPS)], [out.logprobs for out in expected])
    assert replays(generator)


def test_a_wrapper_that_cannot_be_called_is_refused():
    with pytest.raises(ValueError, match="Pass the LlamaForCausalLM inside"):
        Generator(nn.Sequential(tiny("llama")))
