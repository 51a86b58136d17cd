"""Finds out in which ways a tiny model's bits are equal under int8-exact, for the tests and for the sweep."""

import copy
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tpquant
from support.architectures import tiny_model
from tpquant.cli import variations
from tpquant.engine.routes import Refused

# More than a page, a window, and a chunk of the gated delta rule.
TOKENS = torch.randint(8, 100, (1, 83), generator=torch.Generator().manual_seed(0))
WAYS = ("batch", "left_padding", "prefix", "generator", "trainer")
ROUNDING = 2e-3  # of int16 activations, over a few layers


def error(actual, expected):
    """The median token's. Rounding sends a few to another expert."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def on_dequantized_weights(quantized):
    """The oracle: transformers' own code, in floats."""
    plain = copy.deepcopy(quantized)
    for module in plain.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(weight, tpquant.QuantizedTensor):
                setattr(module, name, torch.nn.Parameter(weight.dequantize(), requires_grad=False))
    return plain


class FirstOfEqualsLeads(TorchFunctionMode):
    """torch's `topk` breaks ties as it pleases, and sparse attention has many."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (first_k if func in (torch.topk, torch.Tensor.topk) else func)(*args, **(kwargs or {}))


def first_k(x, k, dim=-1, largest=True, sorted=True):
    return torch.return_types.topk(
        [part.narrow(dim, 0, k) for part in x.sort(dim=dim, descending=largest, stable=True)]
    )


def models(class_name, model_type, dtype=torch.float32, **settings):
    """Returns the float model, and a quantized copy."""
    floats = tiny_model(class_name, model_type, for_long_sequences=True, **settings).to(dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in float")
        return floats, tpquant.quantize_(copy.deepcopy(floats), "int8-exact")


def route_of(generator):
    layout, uses_cache = generator._check()
    return "paged" if layout else "own cache" if uses_cache else "no cache"


@torch.no_grad()
def findings(floats, quantized):
    """Returns whether each of `WAYS` gives equal bits, the Generator's route, and the error against transformers."""
    with FirstOfEqualsLeads():
        expected = on_dequantized_weights(quantized)(TOKENS).logits[0]
    model = tpquant.invariant_(copy.deepcopy(quantized))
    logits = model(TOKENS).logits[0]
    found = {"error": error(logits, expected)}
    for name in ("batch", "left_padding", "prefix"):
        try:
            rows, varied = variations.VARIATIONS[name](model, TOKENS)
        except AttributeError:
            with pytest.raises(AttributeError):  # its config lacks what transformers' own code needs for a mask
                variations.VARIATIONS[name](quantized, TOKENS)
            found[name] = False
        else:
            found[name] = torch.equal(varied, logits[rows])
    try:
        trainer = tpquant.invariant_(tpquant.quantize_for_training_(floats, "int8-exact"))
    except ValueError:  # it has a layer that no recipe can run
        found["trainer"] = False
    else:
        with torch.enable_grad():
            found["trainer"] = torch.equal(trainer(TOKENS).logits[0], logits)
    generator, sequence = tpquant.Generator(quantized), TOKENS[0].tolist()
    try:
        found["route"] = route_of(generator)
    except Refused as reason:
        return found | {"route": "refused", "reason": str(reason), "generator": False}
    _, generated = generator._forced_logits([sequence[::-3], sequence], 20 if found["route"] != "no cache" else 4)
    return found | {"generator": torch.equal(generated, logits[-len(generated) :])}


@torch.no_grad()
def is_equal_on(mesh, quantized):
    """Returns whether sharding changes no bit."""
    whole, sharded = (tpquant.invariant_(copy.deepcopy(quantized)) for _ in range(2))
    return torch.equal(tpquant.parallelize(sharded, mesh)(TOKENS).logits, whole(TOKENS).logits)
