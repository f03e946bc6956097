"""The tables and the chart."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders import FLOOR, OURS

ENGINES = {"zero3": "ZeRO-3 bf16", "fsdp2": "FSDP2 fp32"}
_CHARTED = {"export": "Export", "save_state": "save_state", "load_state": "load_state", "stall": "Stall, background"}


def tables(results: dict) -> Iterator[str]:
    for title, rows in results["timings"].items():
        yield f"\n{title}\n"
        yield "| | median s | range s | time / ours | MB | extra MiB by rank |\n|---|--:|--:|--:|--:|--:|"
        for name, row in rows.items():
            memory = ", ".join(f"{nbytes / 2**20:.0f}" for nbytes in row["extra_memory"])
            yield (
                f"| {name} | {row['median']:.2f} | {row['fastest']:.2f}-{row['slowest']:.2f} "
                f"| {row['median'] / rows[OURS]['median']:.2f} | {row['bytes'] / 1e6:,.0f} | {memory} |"
            )
    if "due" in results:
        yield "\n| | median ms |\n|---|--:|"
        yield from (f"| {name} | {seconds * 1000:.2f} |" for name, seconds in results["due"].items())
    if "resume" in results:
        yield from _resume_table(results["resume"])
    if "scale" in results:
        counts = results["scale"]
        yield f"\n| ranks | {' | '.join(map(str, counts))} |\n|---|{'--:|' * len(counts)}"
        for name in next(iter(counts.values())):
            yield f"| {name} | {' | '.join(f'{row[name]:,.4g}' for row in counts.values())} |"
    if "planner" in results:
        yield "\n| | tensors | files | GB | plan s | plan MiB |\n|---|--:|--:|--:|--:|--:|"
        for name, row in results["planner"].items():
            yield (
                f"| {name} | {row['tensors']:,} | {row['files']:,} | {row['bytes'] / 1e9:,.0f} "
                f"| {row['plan_seconds']:.2f} | {row['plan_memory'] / 2**20:.1f} |"
            )


def _resume_table(sources: dict) -> Iterator[str]:
    yield "\n| | samples in | median s | range s | time / first | extra MiB | first reading s |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for name, rows in sources.items():
        for place, row in rows.items():
            memory = "" if row["extra_memory"] is None else f"{row['extra_memory'] / 2**20:.1f}"
            yield (
                f"| {name} | {place:,} | {row['median']:.3f} | {row['fastest']:.3f}-{row['slowest']:.3f} "
                f"| {row['median'] / rows[min(rows)]['median']:.2f} | {memory} | {row['reading']:.2f} |"
            )


def chart(results: dict, path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(len(_CHARTED), 2, figsize=(9, 6), sharey="row", height_ratios=[5, 4, 4, 3])
    for column, (engine, engine_title) in enumerate(ENGINES.items()):
        for axes, (task, title) in zip(grid[:, column], _CHARTED.items(), strict=True):
            rows = {
                name: row
                for name, row in results["timings"][f"{engine} {task}"].items()
                if not name.endswith(("=1", "untuned", "share"))
            }
            names = sorted(rows, key=lambda name: (name != OURS, name == FLOOR))[::-1]
            colors = ["#1f6feb" if name == OURS else "#d0d7de" if name == FLOOR else "#8c959f" for name in names]
            bars = axes.barh(names, [rows[name]["median"] for name in names], color=colors)
            axes.bar_label(bars, fmt="%.2f s", padding=3, fontsize=8)
            axes.set_title(f"{title}, {engine_title}", loc="left", fontsize=10)
            axes.set_xticks([])
            axes.margins(x=0.15)
            axes.tick_params(left=False, labelsize=9)
            axes.spines[:].set_visible(False)
    setting = f"{results['parameters'] / 1e6:.0f}M parameters, {results['ranks']} {results['device']} ranks"
    figure.suptitle(f"{setting}; shorter is better", fontsize=10)
    figure.tight_layout()
    figure.savefig(path, dpi=110)
