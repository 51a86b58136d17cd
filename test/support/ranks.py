"""One pool of real gloo ranks for the whole suite. `on_ranks` runs a test's body on several of them."""

import datetime
import functools
import gc
import importlib.util
import inspect
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tpquant import cli
from tpquant.comm import transport

POOL_SIZE = 4
TIMEOUT = datetime.timedelta(seconds=240)
_modules_frozen = 0
_GRACE_SECONDS = 3  # once one rank has failed, the others may never finish
# New processes are forked from one that has done the slow imports and nothing else.
PROCESSES = multiprocessing.get_context("forkserver")
_MODELS = ["llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "gpt2", "gpt_oss", "bert", "auto"]
PROCESSES.set_forkserver_preload(
    [
        *("pytest", "hypothesis.strategies", "ml_dtypes", "tpquant.cli", "torch._inductor.compile_fx"),
        *("torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp", "peft"),
        *(f"transformers.models.{name}.modeling_{name}" for name in _MODELS),
        *("transformers.models.auto.tokenization_auto", "transformers.generation.streamers"),
    ]
)


def on_ranks(*shapes, slow=()):
    """Runs `test(mesh, ...)` on every rank, for each world size, or `(2, 2)` for a mesh of dp and tp.

    The sizes in `slow` run only under `make test-all`.
    """
    assert {*shapes, *slow} <= {*range(1, POOL_SIZE + 1), (2, 2)}, "no rank of the pool would run this test"
    shapes = [*shapes, *(pytest.param(shape, marks=pytest.mark.slow) for shape in slow)]

    def decorate(test):
        @functools.wraps(test)
        def dispatch(pool, world, **arguments):
            pool.run(inspect.getfile(inspect.unwrap(test)), test.__name__, world, arguments)

        signature = inspect.signature(test)
        extra = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("pool", "world")]
        dispatch.__signature__ = signature.replace(parameters=extra + list(signature.parameters.values())[1:])
        return pytest.mark.parametrize("world", shapes, ids=lambda shape: f"{shape}ranks".replace(", ", "x"))(dispatch)

    return decorate


class Pool:
    def __init__(self):
        self.workers = []

    def run(self, *job):
        try:
            failures, hung = self._run(*job)
        except BaseException:  # such as pytest's timeout, which would leave the next test busy ranks
            self.stop()
            raise
        if failures or hung:
            pytest.fail(failures[0] if failures else f"ranks {hung} hung", pytrace=False)

    def _run(self, path, name, world, arguments):
        if not self.workers:
            self._start()
        pending = {pipe: rank for rank, (_, pipe) in enumerate(self.workers)}
        for pipe in pending:
            pipe.send((path, name, world, arguments))
        failures, deadline = [], time.monotonic() + 2 * TIMEOUT.total_seconds()
        while pending and (ready := multiprocessing.connection.wait(pending, deadline - time.monotonic())):
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if pending or len(failures) not in (0, world if isinstance(world, int) else POOL_SIZE):
            self.stop()  # the ranks may be out of step
        return failures, list(pending.values())

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def _start(self):
        self.directory = tempfile.TemporaryDirectory()
        for rank in range(POOL_SIZE):
            ours, theirs = PROCESSES.Pipe()
            process = PROCESSES.Process(target=_serve, args=(rank, self.directory.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))


@functools.cache
def _load(path):
    name = os.path.splitext(os.path.basename(path))[0]
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def freeze_imports():
    """Hides what has been imported from the garbage collector, which would otherwise keep walking it."""
    global _modules_frozen
    if len(sys.modules) > _modules_frozen + 20:
        gc.collect()
        gc.freeze()
        _modules_frozen = len(sys.modules)


def _serve(rank, directory, pipe):
    torch.set_num_threads(1)
    gc.freeze()
    dist.init_process_group("gloo", f"file://{directory}/store", TIMEOUT, POOL_SIZE, rank)
    meshes = {(2, 2): init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))}
    for size in range(1, POOL_SIZE + 1):
        group = dist.new_group(list(range(size)), TIMEOUT)
        if rank < size:
            meshes[size] = DeviceMesh.from_group(group, "cpu", mesh_dim_names=("tp",))
    while True:
        path, name, world, arguments = pipe.recv()
        try:
            if world in meshes:
                torch.manual_seed(0)
                torch.compiler.reset()
                transport._steps.clear()  # which remember the threads of earlier tests
                getattr(_load(path), name).__wrapped__(meshes[world], **arguments)
            pipe.send(None)
            freeze_imports()
        except BaseException:
            pipe.send(traceback.format_exc())


def run_command(*arguments):
    """Runs `tpquant ARGUMENTS` in a new process, as `subprocess.run` would, but without the imports."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("stdout", "stderr")]
        process = start_command(arguments, paths)
        process.join(TIMEOUT.total_seconds())
        process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in paths))


def start_command(arguments, paths, environment=None):
    """Returns the process, which writes its output and its errors to these two files."""
    process = PROCESSES.Process(target=_command, args=([*map(str, arguments)], paths, environment or {}))
    process.start()
    return process


def _command(arguments, paths, environment):
    gc.freeze()
    os.environ.update(environment)
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # a fork of pytest still has its capture
    sys.argv = ["tpquant", *arguments]
    cli.main()
