"""Plants one plausible fault at a time in a copy of the package, and fails unless CI would notice each.

    python -m tools.faults [WORD ...]

Each fault names a test. Its cases that `make test` selects must pass as the package is, and fail with the fault.
Given words, it tries only the faults whose names have one of them.
"""

import gc
import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
# Imported once. Each run is forked from this process, and imports only its own copy of tpquant.
LIBRARIES = [
    "support.environment",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
    "peft",
]


class Fault(NamedTuple):
    name: str
    file: str  # within tpquant/
    right: str  # stands exactly once in that file
    wrong: str
    test: str  # within test/, as pytest names a function or one of its cases


FAULTS = [
    Fault(
        "compiled code leaves a row's last group unwritten",
        "tensor/quantized.py",
        "patches.keep_the_ends_of_compiled_loops()",
        "",
        "tensor/test_compiled_groups.py::test_inductor_writes_the_last_group",
    ),
    Fault(
        "GRPO resumes with the first reference model",
        "trl/trainer.py",
        "            reference.load_(self.ref_model, checkpoint)",
        "            pass",
        "trl/test_grpo.py::test_resuming_in_a_later_epoch_gives_the_unbroken_run",
    ),
    Fault(
        "GRPO trains on in spite of a gap",
        "trl/gap.py",
        "    if sums.sum() != 0:",
        "    if sums.sum() < 0:",
        "trl/test_grpo.py::test_a_later_gap_raises_and_keeps_the_steps_before_it",
    ),
    Fault(
        "GRPO samples from stale weights",
        "trl/trainer.py",
        "                self._sampler.refresh()",
        "                pass",
        "trl/test_grpo.py::test_checkpoints_resume_the_run_and_hold_the_model_that_sampled",
    ),
    Fault(
        "GRPO's processes draw the same samples",
        "trl/trainer.py",
        "(self.args.seed, self.accelerator.process_index, now)",
        "(self.args.seed, now)",
        "trl/test_processes.py::test_two_processes_have_no_gap_and_resume",
    ),
    Fault(
        "an adapter is merged into weights that it never saw",
        "integrations/peft_merging.py",
        "    round_weights_(model)",
        "    pass",
        "integrations/test_merging.py::test_the_adapters_whole_effect_is_kept",
    ),
    Fault(
        "TRL's fused head skips the rounding",
        "nn/fused_heads.py",
        'recipe.quantized(table["weight"])',
        'table["weight"]',
        "integrations/test_trainers.py::test_the_fused_head_gets_the_rounded_weight",
    ),
    Fault(
        "an adapter is loaded on a float base",
        "checkpoint/load.py",
        "loader.quantize_as_trained(record, exact)",
        "pass",
        "checkpoint/test_adapter_base.py::test_the_base_is_quantized_as_it_was",
    ),
    Fault(
        "a slice takes the next scale",
        "formats/grid.py",
        "first = axis.block_of(start)",
        "first = axis.block_of(start + 1)",
        "tensor/test_algebra.py::test_a_slice_holds_only_the_scales_it_touches",
    ),
    Fault(
        "a masked key's NaN reaches the output",
        "kernels/dense_attention.py",
        "value = value.masked_fill(hidden.all(2).all(1)[:, None, :, None], 0)",
        "pass",
        "kernels/test_invariant.py::test_dense_attention_has_the_same_bits_under_any_form_of_mask[native]",
    ),
    Fault(
        "a replay keeps a scalar that torch rounds",
        "kernels/cpu/arithmetic.py",
        "return torch.equal(*results)",
        "return False",
        "kernels/test_replay.py::test_arithmetic_with_any_kind_of_operand",
    ),
    Fault(
        "codes are truncated",
        "formats/casts.py",
        "scaled.round_()",
        "scaled.trunc_()",
        "kernels/test_cpu.py::test_rounding_matches_plain_torch",
    ),
    Fault(
        "a nested shard takes its own row scales",
        "tensor/shard_rounding.py",
        "None if row_maxima is None else rounding.row_scales_for(row_maxima[index])",
        "None",
        "parallel/test_four_bits.py::test_the_same_bits_when_a_shard_cuts_a_group",
    ),
    Fault(
        "a rank with no inputs has no row scales",
        "linear/stages.py",
        "and 0 in inputs.sizes",
        "and False",
        "checkpoint/test_nested_models.py::test_a_rank_with_no_inputs_finishes_the_same_sums",
    ),
    Fault(
        "a row of e5m2 is off by one",
        "formats/elements.py",
        "min_exponent=-14",
        "min_exponent=-13",
        "tensor/test_new_element.py::test_the_table_agrees_with_torch",
    ),
    Fault(
        "an embedding ignores its offset",
        "tensor/ops_copy.py",
        "(flat + rows.offset) // rows.block",
        "flat // rows.block",
        "tensor/test_matmul.py::test_embedding_rows",
    ),
    Fault(
        "a copy keeps the old scales",
        "tensor/ops_copy.py",
        "        target.scales.write(scales)",
        "        pass",
        "tensor/test_copy.py::test_whole_blocks_can_be_overwritten",
    ),
    Fault(
        "the backward matmul keeps the row offset",
        "kernels/interface.py",
        "row_offset=old.col_offset",
        "row_offset=old.row_offset",
        "parallel/test_layers.py::test_a_layer_quantized_in_shards_matches_the_oracle",
    ),
    Fault(
        "every expert has the first one's scales",
        "kernels/interface.py",
        "self.codes[index], self.scale[block]",
        "self.codes[index], self.scale[0]",
        "tensor/test_matmul.py::test_stacked_experts",
    ),
    Fault(
        "C++ takes the next row's scale",
        "kernels/cpu/csrc/weights.h",
        "w.scale)[row + i]",
        "w.scale)[row + (i | 1) % count]",
        "kernels/test_other_builds.py::test_matches_the_reference[asan]",
    ),
    Fault(
        "C++ reads past the last row, and ignores what it read",
        "kernels/cpu/csrc/weights.h",
        "std::min(begin + r * quarter + top + i, end - 1)",
        "begin + r * quarter + top + i",
        "kernels/test_other_builds.py::test_matches_the_reference[asan]",
    ),
    Fault(
        "Triton drops the row offset",
        "kernels/cuda/triton_elements.py",
        "(rows + layout.row_offset) //",
        "rows //",
        "kernels/test_cuda_interpreted.py::test_any_layer_matches_the_reference",
    ),
    Fault(
        "ranks keep their own activation scales",
        "sharding/maxima.py",
        "        return all_max(local, group)",
        "        return local",
        "parallel/test_layers.py::test_exact_presets_give_the_same_bits_in_half_precision",
    ),
    Fault(
        "cut groups are not agreed on",
        "sharding/maxima.py",
        '"amax"), group)',
        '"amax"), group._replace(size=1))',
        "parallel/test_layers.py::test_a_layer_quantized_in_shards_matches_the_oracle",
    ),
    Fault(
        "a shard keeps its own maxima",
        "sharding/maxima.py",
        "            box_maxima.copy_(edge[in_edge])",
        "            pass",
        "parallel/test_either_order.py::test_same_codes_and_scales",
    ),
    Fault(
        "the sum over ranks is missing",
        "linear/stages.py",
        "return collectives.all_sum(sums, tp.group)",
        "return sums",
        "parallel/test_layers.py::test_gradients_match",
    ),
    Fault(
        "each rank adds the bias",
        "linear/stages.py",
        "add_bias(_reduced(sums, tp), bias)",
        "_reduced(add_bias(sums, bias), tp)",
        "parallel/test_layers.py::test_gradients_match",
    ),
    Fault(
        "a local layer adds the bias on each rank",
        "parallel/styles/layers.py",
        " * (site.group.rank == 0)",
        "",
        "parallel/test_styles.py::test_eager[local-3ranks]",
    ),
    Fault(
        "scattered sums take the first biases",
        "linear/stages.py",
        "bias.narrow(0, start, count)",
        "bias.narrow(0, 0, count)",
        "parallel/test_exact_sums.py::test_any_shape_on_gloo",
    ),
    Fault(
        "a scattered bias lacks other ranks' gradients",
        "linear/stages.py",
        "bias = collectives.fan_out(bias, tp.group)",
        "pass",
        "parallel/test_styles.py::test_sequence_parallel",
    ),
    Fault(
        "a colwise input's gradient is not summed",
        "parallel/styles/layers.py",
        "whole = fan_out(activations.replicated(site, x, self.input_dim), site.group)",
        "whole = activations.replicated(site, x, self.input_dim)",
        "parallel/test_layers.py::test_gradients_match",
    ),
    Fault(
        "a convolution's repeated channels keep a part of their gradient",
        "parallel/styles/convolutions.py",
        "table[name] = site.local(name)",
        "table[name] = torch_private.local_tensor(table[name])",
        "parallel/test_convolutions.py::test_each_rank_runs_and_keeps_only_its_heads",
    ),
    Fault(
        "float experts are added up rank by rank",
        "parallel/plan/floats.py",
        "keeps_order=True",
        "",
        "parallel/test_float_layers.py::test_a_model_with_them_has_the_unsharded_bits",
    ),
    Fault(
        "two ranks embed the token at a cut",
        "parallel/styles/layers.py",
        "(whole >= stop)",
        "(whole > stop)",
        "parallel/test_styles.py::test_embeddings",
    ),
    Fault(
        "a repeated head's gradient counts on each rank",
        "training/fp8.py",
        "torch.where(stands_in, whole.index_select(1, held), 0)",
        "whole.index_select(1, held)",
        "training/test_parity.py::test_repeated_heads_fused_layers_and_conv1d",
    ),
    Fault(
        "a repeated head counts twice in the norm",
        "parallel/state/clip.py",
        " / holder_counts",
        "",
        "training/test_optimizers.py::test_adamw_and_clipping_follow_the_unsharded_run[mistral-3ranks]",
    ),
    Fault(
        "a loaded shard takes the first scales",
        "checkpoint/lazy/stored.py",
        "span.indices(count)[:2]",
        "(0, len(range(count)[span]))",
        "checkpoint/test_save.py::test_saved_at_one_size_and_loaded_at_another",
    ),
    Fault(
        "a window is one token too wide",
        "engine/kv_cache.py",
        "self.firsts[pool][start:stop]",
        "(self.firsts[pool][start:stop] - 1).clip(0)",
        "engine/test_architectures.py::test_is_paged_and_exact_in_every_way[Gemma4ForCausalLM]",
    ),
    Fault(
        "a sum is left to torch",
        "invariant/ops.py",
        '"sum": _sum,',
        '"sum": aten.sum,',
        "invariant/test_ops.py::test_zeros_and_masked_keys_change_no_bit_wherever_they_are[torch.float32]",
    ),
    Fault(
        "a reused page keeps its old name",
        "engine/block_manager.py",
        "del self._by_content[self._contents.pop(page)]",
        "pass",
        "engine/test_scheduler.py::test_every_token_sees_its_own_prefix_and_all_finish",
    ),
    Fault(
        "a cut group is searched without its other part",
        "sharding/halos.py",
        "shared = all_max(shared, group)",
        "shared = shared.clamp(min=0)",
        "parallel/test_four_bits.py::test_the_same_bits_when_a_shard_cuts_a_group",
    ),
    Fault(
        "an exact load lets tiny scales round to nothing",
        "checkpoint/exact.py",
        "if is_tiny or not units.are_close(largest.double() + error, largest.double()):",
        "if is_tiny:",
        "checkpoint/test_exact.py::test_scales_that_exact_sums_cannot_hold_are_refused_on_every_rank",
    ),
    Fault(
        "GPTQ v1's zero points are taken as stored",
        "checkpoint/readers/gptq_and_awq.py",
        "return words + _ONE_IN_EACH_NIBBLE",
        "return words",
        "checkpoint/test_readers.py::test_gptq_v1_zero_points_of_0",
    ),
    Fault(
        "saving deletes another writer's weights",
        "checkpoint/writers/overwriting.py",
        "set_aside = removed - self._owned",
        "set_aside = set()",
        "checkpoint/test_users_files.py::test_pickled_weights_keep_their_config",
    ),
    Fault(
        "saving loses a file that appears meanwhile",
        "checkpoint/io/staging.py",
        "if not os.path.lexists(target / name):",
        "if False:",
        "checkpoint/test_users_files.py::test_a_file_that_is_made_during_the_swap_stays",
    ),
    Fault(
        "saving destroys the floats that it replaces",
        "checkpoint/io/staging.py",
        "    for name in stage.set_aside:",
        "    for name in ():",
        "checkpoint/test_users_files.py::test_floats_outlive_their_quantized_model",
    ),
    Fault(
        "a user's hook is replayed",
        "engine/purity.py",
        "<= _PURE_HOOKS",
        "is not None",
        "engine/test_changed_models.py::test_a_users_code_runs_on_every_step[a hook]",
    ),
    Fault(
        "an uncounted write meets old pages",
        "engine/core.py",
        "if reads_weights and self.is_pure and self.watches:",
        "if False:",
        "engine/test_requests.py::test_no_page_outlives_its_weights",
    ),
    Fault(
        "a wrong guess stays in the cache",
        "engine/requests.py",
        "[], min(self.cached, len(self.tokens))",
        "[], self.cached",
        "engine/test_scheduler.py::test_every_token_sees_its_own_prefix_and_all_finish",
    ),
    Fault(
        "a web page can use the server",
        "server/guard.py",
        'if "origin" in headers:',
        "if False:",
        "server/test_operation.py::test_a_web_page_cannot_use_it",
    ),
    Fault(
        "a user can write control tokens",
        "server/prompts.py",
        "sanitize_control_tokens=True",
        "sanitize_control_tokens=False",
        "server/test_api.py::test_text_that_spells_a_control_token_stays_text",
    ),
    Fault(
        "no decode step is replayed",
        "engine/graphs.py",
        "step() if kept is None else kept.replay()",
        "step()",
        "engine/test_generator.py::test_new_weights_show_with_no_new_recording",
    ),
    Fault(
        "torch's clipping takes one rank's norm",
        "parallel/state/clip.py",
        "_norm(tensors, splits, float(norm_type))",
        "_norm(tensors, [((), 0, ())] * len(splits), float(norm_type))",
        "training/test_replicas.py::test_torchs_clipping_finds_the_true_norm",
    ),
]


class Outcomes:
    """A pytest plugin that records which cases ran to their end, and which of them failed."""

    def __init__(self):
        self.passed, self.failed = [], []

    def pytest_runtest_logreport(self, report):
        # An error in a fixture notices nothing, and a NameError means that the fault itself is out of date.
        if report.when == "call" and not report.skipped and "NameError" not in report.longreprtext:
            (self.passed if report.passed else self.failed).append(report.nodeid)


def has_case_of(test, cases):
    return any(case == f"test/{test}" or case.startswith(f"test/{test}[") for case in cases)


def is_stale(fault):
    """Returns whether the fault's line or its test is gone."""
    source, (test_file, _, case) = ROOT / "tpquant" / fault.file, fault.test.partition("::")
    if not (source.exists() and (ROOT / "test" / test_file).exists()):
        return True
    has_test = f"def {case.partition('[')[0]}(" in (ROOT / "test" / test_file).read_text()
    return source.read_text().count(fault.right) != 1 or not has_test


def run_tests(tests, fault=None):
    """Returns the outcomes of CI's cases of these tests, and pytest's output, on a fresh copy of the package."""
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(ROOT / "tpquant", Path(folder, "tpquant"))
        if fault:
            source = package / fault.file
            source.write_text(source.read_text().replace(fault.right, fault.wrong))
            shutil.rmtree(source.with_name("__pycache__"), ignore_errors=True)
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_pytest, args=(folder, tests, bool(fault), sender))
        process.start()
        process.join()
        return receiver.recv() if receiver.poll() else Outcomes(), Path(folder, "log").read_text()


def _run_pytest(folder, tests, stops_at_a_failure, pipe):
    log = os.open(Path(folder, "log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, os.environ["PYTHONPATH"]])

    import torch
    from support import ranks

    import tpquant

    assert Path(tpquant.__file__).is_relative_to(folder), tpquant.__file__
    # Forking the ranks from here saves their imports. It is safe as long as OpenMP has started no thread.
    torch.set_num_threads(1)
    ranks.PROCESSES = multiprocessing.get_context("fork")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--hypothesis-profile=hasty", *["-x"] * stops_at_a_failure]
    pytest.main([*options, *(f"{ROOT}/test/{test}" for test in tests)], [outcomes := Outcomes()])
    pipe.send(outcomes)


def main():
    faults = [fault for fault in FAULTS if any(word in fault.name for word in sys.argv[1:] or [""])]
    if not faults:
        sys.exit("no fault has such a name")
    if stale := [fault.name for fault in faults if is_stale(fault)]:
        sys.exit(f"the line or the test is gone for: {'; '.join(stale)}")
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()

    tests = sorted({fault.test for fault in faults})
    baseline, log = run_tests(tests)
    if unfit := [
        test for test in tests if has_case_of(test, baseline.failed) or not has_case_of(test, baseline.passed)
    ]:
        sys.exit(f"{log}\nwith no fault, these fail or have no case in `make test`: {', '.join(unfit)}")

    missed = 0
    for fault in faults:
        outcomes, log = run_tests([fault.test], fault)
        print(f"noticed: {fault.name}" if outcomes.failed else f"MISSED: {fault.name}\n{log}", flush=True)
        missed += not outcomes.failed
    sys.exit(f"{missed} of {len(faults)} faults went unnoticed" if missed else 0)


if __name__ == "__main__":
    main()
