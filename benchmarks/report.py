"""Turns docs/benchmarks.json into the charts and the tables of docs/performance.md."""

import json
import re
from pathlib import Path

import harness
import matplotlib.pyplot as plt

DOCS = harness.RESULTS.parent


def table(header: list[str], rows: list[list[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def with_spread(values: dict, digits: int) -> str:
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(values["median"], values["q1"], values["q3"], d=digits)


def machine_table(results: dict) -> str:
    benchmarks: dict[str, list[str]] = {}
    for name, part in results.items():
        benchmarks.setdefault(part["machine"], []).append(f"`{name}`")
    return table(["Measured on", "Benchmarks"], [[machine, ", ".join(names)] for machine, names in benchmarks.items()])


def ratio_table(ratios: list[dict]) -> str:
    rows = [[r["work"], f"`{r['ours']}`", r["peer"], with_spread(r, 2)] for r in ratios]
    return table(["Work", "Ours", "Against", "Speed ratio"], rows)


def speed_table(results: dict) -> str:
    rows = []
    for suite, model in {"decode": "360M", "long": "360M", "large": "1.7B"}.items():
        if suite not in results:
            continue
        decode, prefill = (results[suite][f"{work}_tokens_per_s"] for work in ("decode", "prefill"))
        for name in (name for name in decode if suite != "long" or "prompt" in name):
            rows.append(
                [model, name, with_spread(decode[name], 1), with_spread(prefill[name], 0) if name in prefill else ""]
            )
    return table(["Model", "Contender", "Decode, tokens/s", "Prefill, tokens/s"], rows)


def chart(ratios: list[dict], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(10, 0.26 * len(ratios) + 1), layout="constrained")
    places = range(len(ratios))
    errors = [[r["median"] - r["q1"] for r in ratios], [r["q3"] - r["median"] for r in ratios]]
    axes.errorbar([r["median"] for r in ratios], places, xerr=errors, fmt="o", label="median and quartiles")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, [f"{r['work']}: {r['ours']} / {r['peer']}" for r in ratios], fontsize=8)
    axes.set(xscale="log", xlabel="speed, relative to the peer", ylim=(len(ratios), -1))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def chart_of_presets(results: dict, path: Path) -> None:
    quality, milliseconds = results["quality"]["presets"], results["layer"]["milliseconds"]
    names = [name for name in quality if name != "fp32"]

    def speeds(rows: int) -> list[float]:
        times = [milliseconds[f"{name.partition(',')[0]}, {rows} rows"]["median"] for name in names]
        return [milliseconds[f"fp32 F.linear, {rows} rows"]["median"] / time for time in times]

    panels = {
        "Bits a weight": [quality[name]["bits"] for name in names],
        "Speed over fp32, 1 token": speeds(1),
        "Speed over fp32, 512 tokens": speeds(512),
        "KL from fp32 (lower is better)": [quality[name]["kl"] for name in names],
    }
    figure, all_axes = plt.subplots(1, len(panels), figsize=(11, 4), sharey=True, layout="constrained")
    colors = ["tab:orange" if quality[name]["bits"] < 8 else "tab:blue" for name in names]
    for axes, (title, values) in zip(all_axes, panels.items()):
        axes.bar_label(axes.barh(names, values, color=colors), fmt="%.3g", fontsize=8, padding=2)
        axes.set(xlim=(0, 1.25 * max(values)), ylim=(len(names) - 0.4, -0.6))
        axes.set_title(title, fontsize=10)
    figure.savefig(path, dpi=100)


def chart_of_drift(changes: dict[str, dict[str, float]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7.5, 2.6), layout="constrained")
    for offset, color, (name, by_way) in zip((-0.2, 0.2), ("tab:gray", "tab:blue"), changes.items()):
        bars = axes.barh([row + offset for row in range(len(by_way))], by_way.values(), 0.38, color=color, label=name)
        labels = [f"{change:.2f}" if change else "0: the same bits" for change in by_way.values()]
        axes.bar_label(bars, labels, padding=3, color=color)
    axes.set_yticks(range(len(by_way)), by_way)
    axes.set_xlabel("Largest change in a token's log-probability, from one pass on one rank")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def fill(page: Path, blocks: dict[str, str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`."""
    marked = re.compile(r"(?s)<!-- (\w+) -->.*?<!-- end -->")
    page.write_text(marked.sub(lambda m: f"<!-- {m[1]} -->\n{blocks[m[1]]}\n<!-- end -->", page.read_text()))


def main() -> None:
    results = json.loads(harness.RESULTS.read_text())
    ratios = {name: [r for r in part.get("ratios", []) if "median" in r] for name, part in results.items()}
    memory, training, link, soak = map(results.get, ("memory", "training", "slow_link", "soak"))
    planning = results["plans"]["planning_seconds"]
    blocks = {
        "machine": machine_table(results),
        **{name: ratio_table(rows) for name, rows in ratios.items()},
        "planning": (
            f'With `"auto"` and 16 example tokens, `parallelize` takes {planning["32"]} s to find a plan for '
            f"SmolLM2-360M,\ncheck it and split the weights. With 4 of its 32 layers it takes {planning['4']} s."
        ),
        "planning_growth": table(
            ["Model", "Plan", "Seconds, 4 layers", "32 layers", "Times as long"],
            [
                [row["model"], row["plan"], *(f"{time:.2f}" for time in row["seconds"].values()), with_spread(row, 2)]
                for row in results["plans"]["planning_growth"]
            ],
        ),
        "losses": table(
            ["Recipe", "Final loss, 1 rank", "2 ranks", "Gather, bytes"],
            [
                [name, *losses, f"{size:,}"]
                for (name, losses), size in zip(training["final_loss"].items(), training["gathered_bytes"].values())
            ],
        ),
        "wire": table(
            ["Ranks", "bfloat16", "Compressed", "Share"],
            [
                [ranks, *(f"{size:,}" for size in sent.values()), f"{sent['compressed'] / sent['bfloat16']:.1%}"]
                for ranks, sent in link["all_reduce_bytes"].items()
            ],
        ),
        "link": table(
            ["Preset", "Prefill, seconds", "Sent, MB", "KL from fp32, 2 ranks", "3 ranks"],
            [
                [
                    name,
                    with_spread(row["seconds"], 2),
                    row["megabytes"],
                    *(kl.get(name, "") for kl in link["kl"].values()),
                ]
                for name, row in link["prefill"].items()
            ],
        ),
        "soak": (
            "`benchmarks/soak.py` ran {calls:,} mixed collectives on {ranks} ranks and two cores in {seconds} s, "
            "with no\nwrong value and no hang. Over {tokens:,} decoded tokens of SmolLM2-135M on 2 ranks, a rank's "
            "resident memory\nof {resident_mb} MB grew by {growth_mb} MB after the first 500, or by up to "
            "{growth_with_free_mb} MB with the freed memory that glibc keeps."
        ).format(**soak["collectives"], **soak["decoding"]),
        "server_soak": (
            "`benchmarks/server_soak.py` sent SmolLM2-135M on 2 ranks {requests[good]} good requests among "
            "{requests[bad]} bad ones and {requests[hang-up]} hang-ups,\nfrom 12 callers. Each good one got the reply "
            "that it gets alone. After a warm-up of {warm_up} requests, a rank's\nresident memory of {resident_mb} MB "
            "grew by {growth_mb} MB."
        ).format(**results["server_soak"]),
        "speeds": speed_table(results),
        "quality": table(
            ["Preset", "Bits a weight", "KL from fp32", "Perplexity"],
            [[f"`{name}`", *row.values()] for name, row in results["quality"]["presets"].items()],
        ),
        "four_bits": table(
            ["With the head in float", "Bits a weight", "KL from fp32", "Perplexity", "KL over Q4_0's"],
            [[name, *row.values()] for name, row in results["quality"]["four_bits"].items()],
        ),
        "kv_cache": table(
            ["KL from fp32", *next(iter(results["kv_cache"]["kl"].values()))],
            [[name, *row.values()] for name, row in results["kv_cache"]["kl"].items()],
        ),
        "load": table(
            ["Checkpoint", "Seconds", "Peak, MB", "Quantized share, MB", "One float layer, MB"],
            [[size, *row.values()] for size, row in memory["load"].items()],
        ),
        "quantize": table(
            ["Model", "Seconds", "Extra memory, MB", "One layer, MB"],
            [[size, *row.values()] for size, row in memory["quantize"].items()],
        ),
    }
    fill(DOCS / "performance.md", blocks)
    chart(
        [*ratios["layer"], *ratios["collectives"], *ratios["decode"], *ratios.get("long", ())],
        DOCS / "benchmarks.png",
    )
    chart_of_presets(results, DOCS / "presets.png")
    chart_of_drift(results["drift"]["largest_change"], DOCS / "drift.png")


if __name__ == "__main__":
    main()
