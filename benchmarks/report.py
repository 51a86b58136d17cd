"""Turns docs/benchmarks.json into the chart and the tables of docs/performance.md."""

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


def fill(page: Path, blocks: dict[str, str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`."""
    marked = re.compile(r"(?s)<!-- (\w+) -->.*?<!-- end -->")
    page.write_text(marked.sub(lambda m: f"<!-- {m[1]} -->\n{blocks[m[1]]}\n<!-- end -->", page.read_text()))


def main() -> None:
    results = json.loads(harness.RESULTS.read_text())
    ratios = {name: [r for r in part.get("ratios", []) if "median" in r] for name, part in results.items()}
    decode, memory, training, link, soak = map(results.get, ("decode", "memory", "training", "slow_link", "soak"))
    prefill = decode["prefill_tokens_per_s"]
    blocks = {
        "machine": machine_table(results),
        **{name: ratio_table(ratios[name]) for name in ("layer", "collectives", "decode", "training")},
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
            "resident memory\nof {resident_mb} MB grew by {growth_mb} MB after the first 500."
        ).format(**soak["collectives"], **soak["decoding"]),
        "speeds": table(
            ["Contender", "Decode, tokens/s", "Prefill, tokens/s"],
            [
                [name, with_spread(speed, 1), with_spread(prefill[name], 0) if name in prefill else ""]
                for name, speed in decode["decode_tokens_per_s"].items()
            ],
        ),
        "quality": table(
            ["Preset", "KL from fp32", "Perplexity"],
            [[f"`{name}`", *row.values()] for name, row in results["quality"]["presets"].items()],
        ),
        "load": table(
            ["Checkpoint", "Seconds", "Peak, MB", "Quantized share, MB", "Bound, MB"],
            [[size, *row.values()] for size, row in memory["load"].items()],
        ),
        "quantize": table(
            ["Model", "Seconds", "Extra memory, MB", "One layer, MB"],
            [[size, *row.values()] for size, row in memory["quantize"].items()],
        ),
    }
    fill(DOCS / "performance.md", blocks)
    chart([*ratios["layer"], *ratios["collectives"], *ratios["decode"]], DOCS / "benchmarks.png")


if __name__ == "__main__":
    main()
