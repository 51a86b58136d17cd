"""Shards a tiny model of every language and image-text architecture in transformers, and writes docs/models.md.

    python -m tools.sweep [MODEL_TYPE ...]

Each goes through `parallelize` and `load` on two ranks, in float and under int8-exact, against the unsharded model.
Then each that generates from a decoder is checked for equal bits, on 1 to 3 ranks.
"""

import collections
import copy
import json
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from support import invariance
from support.architectures import EVERY, tiny_model
from support.ranks import Pool, on_ranks

import tpquant
from tpquant._support import torch_private
from tpquant.cli import generate
from tpquant.engine import limits
from tpquant.engine.agreement import Call
from tpquant.nn.coverage import coverage
from tpquant.nn.modules import CACHE_NAMES, slot_named
from tpquant.nn.shards import slot_groups

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
TOKENS = torch.tensor([[5, 17, 9, 44, 23, 61, 12], [31, 8, 52, 27, 19, 40, 6]])


def text(model):
    last = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    return model(**{"input_ids": TOKENS, last: TOKENS}).logits


def cached_step(model):
    last = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    first = model(**{"input_ids": TOKENS, last: TOKENS[:, :-1]}, use_cache=True)
    name = next(name for name in CACHE_NAMES if first.get(name) is not None)
    return model(**{"input_ids": TOKENS, last: TOKENS[:, -1:], name: first[name]}, use_cache=True).logits


def whole_image(model):
    size = model.config.vision_config.image_size
    return _first(model.get_image_features(pixel_values=_random(2, 3, size, size)))


def patches(model):
    config = model.config.vision_config
    width = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    return _first(model.get_image_features(pixel_values=_random(16, width), image_grid_thw=torch.tensor([[1, 4, 4]])))


def captioned(model):
    size = model.config.vision_config.image_size
    last = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    return model(pixel_values=_random(2, 3, size, size), **{last: TOKENS}).logits


CALLS = {"prefill": [text], "cached step": [cached_step], "image": [whole_image, patches, captioned]}


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _first(output):
    pooled = getattr(output, "pooler_output", None)
    return torch_private.tensors_in(output if pooled is None else pooled)[0]


def calls_that_work(model):
    working = {}
    for name, calls in CALLS.items():
        for call in calls:
            try:
                first, second = call(model), call(model)
            except Exception:
                continue
            if first.isfinite().all() and torch.equal(first, second):
                working.setdefault(name, call)
    return working


def assert_same(model, reference, calls, route, tolerance):
    for name, call in calls.items():
        actual, expected = call(model), call(reference)
        assert actual.shape == expected.shape, f"{route}, {name}: the shape is {actual.shape}"
        error = (actual - expected).norm() / expected.norm()
        assert error <= tolerance, f"{route}, {name}: off by {error:.2g}"


def opened_by_transformers(model, folder, mesh):
    if mesh.get_local_rank() == 0:
        try:
            model.save_pretrained(folder)
        except Exception as error:
            print(f"transformers cannot save it: {error!r:.150}")
    dist.barrier(mesh.get_group())
    try:
        return type(model).from_pretrained(folder).eval()
    except Exception:
        return None


@on_ranks(2)
def check_architecture(mesh, class_name, model_type, folder):
    """Writes what it has found to row.json in `folder`."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    row = _row(mesh, class_name, model_type, folder / "model")
    if mesh.get_local_rank() == 0:
        (folder / "row.json").write_text(json.dumps(row))


@torch.no_grad()
def _row(mesh, class_name, model_type, folder):
    try:
        whole = tiny_model(class_name, model_type)
    except Exception:  # the page says of it that it was not run
        return _planned_only(mesh, class_name)
    if not (calls := calls_that_work(whole)):
        return _planned_only(mesh, class_name)
    assert_same(tpquant.parallelize(copy.deepcopy(whole), mesh), whole, calls, "parallelize", 1e-4)
    reopened = opened_by_transformers(whole, folder, mesh)
    if reopened is None:
        sharded = tpquant.parallelize(tpquant.quantize_(copy.deepcopy(whole), "int8-exact"), mesh)
    else:
        whole, sharded = reopened, tpquant.load(folder, mesh, "int8-exact")
    # Attention's float sums depend on the number of heads, and the next layer's rounding can magnify that.
    assert_same(sharded, tpquant.quantize_(whole, "int8-exact"), calls, "load", 2e-3)
    generates = _generates(sharded, whole)
    tested = [*calls, *["`load`"] * (reopened is not None), *["`generate`"] * generates]
    row = _shares(sharded, whole) | {"tested": tested}
    if "prefill" in calls and limits.language_model(whole):
        row["is_equal_on_two"] = torch.equal(text(tpquant.invariant_(sharded)), text(tpquant.invariant_(whole)))
    return row


def _planned_only(mesh, class_name):
    """Shards the default config on the meta device, for an architecture with no tiny config that runs."""
    try:
        model_class = getattr(transformers, class_name)
        with torch.device("meta"):
            whole = model_class._from_config(model_class.config_class())
    except Exception as error:
        return {"untested": repr(error)}
    sharded = tpquant.parallelize(copy.deepcopy(tpquant.quantize_(whole)), mesh)
    return _shares(sharded, whole) | {"tested": []}


def _shares(sharded, whole):
    floats = coverage(whole, lambda slot: isinstance(slot.get(), tpquant.QuantizedTensor))
    unsplit = coverage(whole, lambda slot: _is_split(sharded, slot.fqn))
    return {"quantized": 1 - floats.share, "split": 1 - unsplit.share, "whole": unsplit.largest}


def _generates(sharded, whole):
    """Checks the route of `tpquant generate` against transformers. Returns False if transformers cannot generate."""
    prompt, options = TOKENS[:1], {"do_sample": False, "num_beams": 1, "output_logits": True}
    try:
        with invariance.FirstOfEqualsLeads():
            expected = whole.generate(prompt, max_new_tokens=2, return_dict_in_generate=True, **options).logits[0]
    except Exception:
        return False
    call = Call(prompt.tolist(), 3, 0.0, 0, 1.0, None, ())
    with generate._completer(sharded, call, 1, None) as complete:
        (request,) = complete(call, lambda requests: None)
    assert len(request.new_tokens) == 3
    assert abs(request.logprobs[0] - expected.log_softmax(-1).max()) < 0.02
    return True


def _is_split(model, name):
    slot = slot_named(model, name)
    return bool(slot_groups(slot))


@on_ranks(3)
def check_bits(mesh, class_name, model_type, folder):
    """Adds to row.json in which ways the bits are equal."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    floats, quantized = invariance.models(class_name, model_type)
    # Every rank gets the same logits, so the first can speak for all.
    is_equal = invariance.is_equal_on(mesh, quantized)
    if mesh.get_local_rank() == 0:
        row = json.loads((folder / "row.json").read_text())
        row["bits"] = invariance.findings(floats, quantized) | {"ranks": is_equal and row["is_equal_on_two"]}
        (folder / "row.json").write_text(json.dumps(row))


def sweep(architectures):
    pool, rows = Pool(), {}
    for class_name, model_type in architectures:
        with tempfile.TemporaryDirectory() as name:
            arguments, row = (
                {"class_name": class_name, "model_type": model_type, "folder": Path(name)},
                Path(name, "row.json"),
            )
            try:
                pool.run(__file__, check_architecture.__name__, 2, arguments)
                if "is_equal_on_two" in json.loads(row.read_text()):
                    pool.run(__file__, check_bits.__name__, 3, arguments)
                rows[class_name] = json.loads(row.read_text())
            except pytest.fail.Exception as error:
                rows[class_name] = {"failed": str(error)}
        if (error := rows[class_name].get("bits", {}).get("error", 0)) > invariance.ROUNDING:
            rows[class_name] = {"failed": f"under invariant_ it is {error:.2g} from transformers' own result"}
        print(class_name, model_type, json.dumps(rows[class_name]), flush=True)
    pool.stop()
    return rows


def write_page(rows):
    tested = {name: row for name, row in rows.items() if "tested" in row}
    untested = [name for name, row in rows.items() if "untested" in row]
    right = sum(bool(row["tested"]) for row in tested.values())
    lines = [
        f"With transformers {transformers.__version__}, {right} architectures are right, "
        f"{len(tested) - right} were only sharded, {len(untested)} were not built, "
        f"and {len(rows) - len(tested) - len(untested)} fail.",
        "",
        _summary_of_bits([row["bits"] for row in tested.values() if "bits" in row]),
        "",
        "| Architecture | Quantized | Split | Tested | Generator | Equal bits |",
        "|---|---|---|---|---|---|",
        *(
            f"| {name} | {row['quantized']:.0%} | {row['split']:.0%} | {', '.join(row['tested']) or 'not run'} | "
            f"{_cells_of_bits(row.get('bits'))} |"
            for name, row in tested.items()
        ),
        "",
        f"Not built, since transformers needs more than the default config, or timm: {', '.join(untested)}.",
    ]
    introduction, mark, _ = PAGE.read_text().partition("<!-- sweep -->")
    PAGE.write_text(introduction + mark + "\n" + "\n".join(lines) + "\n")


def _summary_of_bits(found):
    routes = collections.Counter(bits["route"] for bits in found)
    exact = sum(bits["generator"] and bits["trainer"] and bits["ranks"] for bits in found)
    return (
        f"Of the {len(found)} that generate from a decoder, {exact} have equal bits in a `Generator`, in their trainer "
        f"and on 1 to 3 ranks. A `Generator` pages {routes['paged']}, runs {routes['own cache']} with their own cache "
        f"and {routes['no cache']} with none, and refuses {routes['refused']}. The largest distance from transformers' "
        f"float result is {max(bits['error'] for bits in found):.1g}."
    )


def _cells_of_bits(bits):
    if bits is None:
        return " | "
    unequal = [way.replace("_", " ") for way in (*invariance.WAYS, "ranks") if not bits[way]]
    return f"{bits['route']} | {'not: ' + ', '.join(unequal) if unequal else 'all'}"


if __name__ == "__main__":
    found = sweep([pair for pair in sorted(EVERY.items()) if pair[1] in sys.argv[1:] or not sys.argv[1:]])
    if not sys.argv[1:]:
        write_page(found)
    sys.exit(", ".join(name for name, row in found.items() if "failed" in row) or 0)
