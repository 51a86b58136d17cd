"""Runs the GPU benchmarks, and writes their JSON, their chart and the tables of docs/gpus.md."""

import importlib.metadata
import json

import gpu_layer
import gpu_model
import harness
import report
import torch

RESULTS = report.DOCS / "gpu-benchmarks.json"


def ratio_cell(ratio: dict | None) -> str:
    return "" if ratio is None else f"{ratio['median']:.2f}"


def layer_table(layers: list[dict], against: str) -> str:
    cells: dict[str, list[str]] = {}
    for layer in layers:
        cells.setdefault(f"`{layer['preset']}`", []).append(ratio_cell(layer[against]))
    header = ["Rows", *(f"{rows:,}" for rows in gpu_layer.ROWS)]
    return report.table(header, [[preset, *row] for preset, row in cells.items() if any(row)])


def model_table(models: list[dict]) -> str:
    rows = [
        [
            f"`{model['preset']}`",
            f"{1000 / model['milliseconds']['decode'][model['preset']]:.0f}",
            *(ratio_cell(model[work]) for work in gpu_model.WORKS),
        ]
        for model in models
    ]
    return report.table(["Preset", "Decode, tokens/s", "Decode", f"Batch of {gpu_model.BATCH}", "Prefill"], rows)


def write_report(results: dict) -> None:
    layers = results["layers"]
    tables = {against: layer_table(layers, against) for against in ("bf16", "torchao", "host")}
    blocks = {"machine": f"Measured on: {results['machine']}.", "model": model_table(results["models"]), **tables}
    report.fill(report.DOCS / "gpus.md", blocks)
    ratios = [layer["bf16"] for layer in layers] + [model["decode"] for model in results["models"]]
    report.chart(ratios, RESULTS.with_suffix(".png"))


def main() -> None:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "torchao"))
    machine = f"{torch.cuda.get_device_name()}, {versions}"
    results = {"machine": machine, "layers": gpu_layer.measure(), "models": gpu_model.measure()}
    RESULTS.write_text(json.dumps(harness.without_targets(results), indent=1) + "\n")
    write_report(results)
    for ratio in (layer[against] for layer in results["layers"] for against in ("bf16", "host")):
        if ratio["median"] < (ratio["target"] or 0):
            print(f"below its target: {ratio}")


if __name__ == "__main__":
    main() if torch.cuda.is_available() else print("skipped: there is no CUDA device")
