"""What each of two processes runs to test GRPO under accelerate."""

import os
import traceback

import accelerate
import torch
import torch.distributed as dist

import tpquant
from support import grpo
from support.helpers import assert_same_state
from support.ranks import TIMEOUT


def let_fsdp_run_on_cpus():
    """accelerate ignores an FSDP plugin unless it has GPUs. This does what it would do with them, and nothing else."""
    start = accelerate.state.AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP

    accelerate.state.AcceleratorState.__init__ = start_with_fsdp


def train_and_resume(folder, backend, kind, method):
    def trainer(output=folder, **settings):
        if backend == "fsdp":
            settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
        torch.manual_seed(0)  # TRL draws an adapter's weights before it sets its own seed
        adapter = grpo.lora() if method == "lora" else None
        quant = "int4-exact" if adapter else "int8-exact"
        settings |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_generations": 8}
        settings |= {"sync_ref_model": (kind, method) == ("dense", "full"), "ref_model_sync_steps": 2}
        return grpo.trainer(output, str(folder / "base"), quant, adapter, beta=0.1, num_generations_eval=4, **settings)

    if backend == "fsdp":
        let_fsdp_run_on_cpus()
    straight = trainer(save_strategy="steps", save_steps=2, eval_strategy="steps")
    before = grpo.trained_weights(straight)
    grpo.assert_trains_with_no_gap(straight)
    wrapper = torch.distributed.fsdp.FSDPModule if backend == "fsdp" else torch.nn.parallel.DistributedDataParallel
    assert isinstance(straight.model_wrapped, wrapper) and straight.accelerator.num_processes == 2
    assert grpo.logged(straight, f"eval_{grpo.GAP}/max") == [0] * 3
    divergences = grpo.logged(straight, "kl")
    # Experts with an adapter multiply floats, and the reference model's multiply codes.
    assert divergences[0] <= (1e-4 if (kind, method) == ("experts", "lora") else 0), divergences
    assert divergences[0] < divergences[1]
    if method == "lora":
        base, sampled = (x.get_output_embeddings().weight for x in (straight.model, straight._sampler.model))
        assert type(base) is tpquant.QuantizedTensor and base.qdata.data_ptr() == sampled.qdata.data_ptr()

    both = [None, None]
    dist.all_gather_object(both, (straight.reward_funcs[0].seen[0], weights := grpo.trained_weights(straight)))
    (first, first_weights), (second, second_weights) = both
    assert first[0][0] == second[0][0] and first != second  # one prompt, and other completions
    assert_same_state(first_weights, second_weights)
    assert [name for name in before if torch.equal(before[name], weights[name])] == []

    grpo.assert_stops_at_a_gap(trainer(folder / "spoiled"), step=2)
    grpo.assert_same_checkpoints(folder / "spoiled/checkpoint-2", folder / "checkpoint-2")

    resumed = trainer()
    grpo.assert_trains_with_no_gap(resumed, resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert_same_state(grpo.trained_weights(resumed), weights)


def run_rank(rank, folder, *case):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in ranks.items()})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, 2, rank)
    try:
        train_and_resume(folder, *case)
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
        raise
