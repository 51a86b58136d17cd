"""Time and peak memory of `quantize_` and `load`, on generated checkpoints ten times apart in size. Linux only."""

import functools
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import harness
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.comm.group import exchange, group_of
from tpquant.launch import launcher
from tpquant.tensor.queries import stored_bytes

transformers = common.quiet_transformers()
SIZES = {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 12, "num_key_value_heads": 4}


def status_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def watch(work: Callable[[], nn.Module]) -> tuple[nn.Module, float, int]:
    """The result, the seconds, and the peak resident memory above that at the start."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status_bytes("VmRSS"), time.perf_counter()
    return work(), time.perf_counter() - start, status_bytes("VmHWM") - before


def generate(folder: Path, layers: int, sizes: dict, mesh: DeviceMesh) -> int:
    """Writes a bfloat16 Llama, one file a layer. Returns the bytes of one layer."""
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=4096, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    values = functools.cache(lambda shape: torch.randn(shape).bfloat16())
    files = {name: f"{(re.findall(r'[0-9]+', name) or ['rest'])[0]}.safetensors" for name in model.state_dict()}
    for file in set(files.values()):
        save_file({n: values(p.shape).clone() for n, p in model.named_parameters() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    os.sync()  # or writing back would compete with the measurement
    return (folder / "0.safetensors").stat().st_size


def measure_load(idle: Path, folder: Path, preset: str, mesh: DeviceMesh) -> list[tuple[float, int, int]]:
    tpquant.load(idle, mesh, preset)  # a tiny model, so that imports and code pages count as the idle process
    model, seconds, peak = watch(lambda: tpquant.load(folder, mesh, preset))
    return exchange((seconds, peak, sum(map(stored_bytes, model.parameters()))), group_of(mesh))


def measure_quantize(idle: Path, folder: Path, mesh: DeviceMesh) -> tuple[float, int]:
    tpquant.quantize_(tpquant.load(idle))
    model = tpquant.load(folder)
    return watch(lambda: tpquant.quantize_(model))[1:]


def convert(folder: Path, destination: Path, mesh: DeviceMesh) -> None:
    tpquant.save(tpquant.load(folder, config="int4"), destination)
    os.sync()


def gigabytes(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.glob('*.safetensors')) / 1e9:.2f} GB"


def main() -> None:
    loads, quantizes = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        idle = Path(scratch, "idle")
        launcher.launch(functools.partial(generate, idle, 1, SIZES | {"hidden_size": 96, "intermediate_size": 64}), 1)
        for layers in (8, 84):
            folder = Path(scratch, str(layers))
            layer = launcher.launch(functools.partial(generate, folder, layers, SIZES), 1)
            packed = Path(scratch, f"{layers} in int4")
            launcher.launch(functools.partial(convert, folder, packed), 1, 2)
            for source, kind, preset in [
                (folder, "bfloat16", "int8"),
                (folder, "bfloat16", "int4"),
                (packed, "int4", "int4"),
            ]:
                measure = functools.partial(measure_load, idle, source, preset)
                runs = [rank for _ in range(2) for rank in launcher.launch(measure, 2)]
                seconds, (_, peak, share) = min(run[0] for run in runs), max(runs, key=lambda run: run[1])
                loads[f"{gigabytes(source)} of {kind}, as {preset}"] = {
                    "seconds": round(seconds, 1),
                    "peak_mb": round(peak / 1e6),
                    "share_mb": round(share / 1e6),
                    "layer_mb": round(layer / 1e6),
                }
            seconds, peak = launcher.launch(functools.partial(measure_quantize, idle, folder), 1)
            quantizes[gigabytes(folder)] = {
                "seconds": round(seconds, 1),
                "extra_mb": round(peak / 1e6),
                "layer_mb": round(layer / 1e6),
            }
    harness.publish("memory", load=loads, quantize=quantizes)


if __name__ == "__main__":
    main()
