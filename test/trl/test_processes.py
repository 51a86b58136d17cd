"""`tpquant.trl.GRPOTrainer` on two processes, under accelerate's DDP and FSDP2."""

import itertools

import pytest
from support import grpo
from support.grpo_ranks import run_rank
from support.ranks import PROCESSES, TIMEOUT
from support.selection import quick_and_slow


@pytest.mark.parametrize(
    ("backend", "kind", "method"),
    quick_and_slow(
        [("fsdp", "dense", "full")], list(itertools.product(["ddp", "fsdp"], grpo.MODELS, ["full", "lora"]))
    ),
)
def test_two_processes_have_no_gap_and_resume(tmp_path, backend, kind, method):
    grpo.policy(kind).save_pretrained(tmp_path / "base")
    processes = [PROCESSES.Process(target=run_rank, args=(rank, tmp_path, backend, kind, method)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(TIMEOUT.total_seconds())
        process.kill()
    errors = "\n".join(path.read_text() for path in tmp_path.glob("error?"))
    assert [process.exitcode for process in processes] == [0, 0], errors
