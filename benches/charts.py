"""Draws the charts of docs/performance.md from the results in docs/data.

    python benches/charts.py
    python benches/charts.py --gpu target/bench/gpu.json --linear target/bench/linear.json

Each option first replaces a data file with a new run. Where several files of a run have the same
cell, the last one counts.
"""

import argparse
import json
from pathlib import Path

from gpu_suite import chart, results
from linear_suite import cells
from matplotlib.figure import Figure
from quality import OURS, ROWS, THEIRS

OUR_COLOUR, PEER_COLOUR = chart.COLOURS["mxcast"], chart.COLOURS["compiled"]

#: The fields of a row that were measured. The others say which cell it is.
MEASURED = {"seconds", "bytes", "result", "error"}


def read(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8"))


def merged(paths: list[Path]) -> dict:
    """Several files of one benchmark as one."""
    documents = [read(path) for path in paths]
    whole = dict(documents[0])
    for key in [key for key, value in whole.items() if isinstance(value, list)]:
        rows = (row for document in documents for row in document[key])
        latest = {str([row[field] for field in row if field not in MEASURED]): row for row in rows}
        whole[key] = list(latest.values())
    return whole


def gathered(folder: Path) -> dict:
    """What quality.py left in its folder. A calibrated method also pays for the calibration."""
    rows = []
    for model in sorted(path for path in folder.iterdir() if path.is_dir()):
        for method in ROWS:
            if not (quality := model / f"{method}.quality").exists():
                continue
            is_calibrated = method in OURS and "--calibration" in OURS[method][1]
            steps = [method, "calibrate"] if is_calibrated else [method]
            runs = [read(model / f"{step}.run") for step in steps]
            cost = {
                "cpu_seconds": sum(run["cpu_seconds"] for run in runs),
                "peak_mb": max(run["peak_mb"] for run in runs),
            }
            rows.append({"model": model.name, "method": method, **read(quality), **cost})
    return {"tokens": int((folder / "tokens.txt").read_text()), "rows": rows}


def store(document: dict, path: Path) -> None:
    """Writes one row to a line, with five significant digits."""
    rounded = json.loads(json.dumps(document), parse_float=lambda text: float(f"{float(text):.5g}"))
    text = json.dumps(rounded, separators=(",", ":")).replace("},{", "},\n{")
    path.write_text(text + "\n", encoding="utf-8")


def draw_cast(data: Path, path: Path) -> None:
    chart.draw(results.Results.load(data), path, ["mxcast", "compiled"])


def draw_compute(data: Path, path: Path) -> None:
    """A panel for each shape, with the speed over that of bf16 weights."""
    run = cells.Results()
    run.add_saved(data)
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    *panels, spare = figure.subplots(2, 3, sharey=True).flat
    lines = [("mxcast", "mxcast", OUR_COLOUR), ("humming", "Humming", PEER_COLOUR)]
    for axes, shape in zip(panels, [*cells.DENSE, cells.EXPERTS], strict=True):
        for contender, label, colour in lines:
            speeds = {}
            for cell in cells.cells(contender, ["nvfp4"], [shape], None):
                baseline = run.seconds(cell._replace(contender="cublas", format="bf16"))
                if baseline and (seconds := run.seconds(cell)):
                    speeds[cell.tokens] = baseline / seconds
            axes.plot(speeds.keys(), speeds.values(), ".-", color=colour, label=label)
        axes.axhline(1, color="#444", linestyle=":", linewidth=1, label="bf16 weights")
        size = " x ".join(map(str, shape[-2:]))
        axes.set_title(size if len(shape) == 2 else f"{shape[0]} experts of {size}", fontsize=10)
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks := [1, 16, 256, 4096], map(str, ticks))
        axes.spines[["top", "right"]].set_visible(False)
    spare.set_ylim(bottom=0)
    spare.set_axis_off()
    spare.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.suptitle(f"NVFP4 weights, {run.machine}", fontsize=10)
    figure.supxlabel("tokens", fontsize=10)
    figure.supylabel("times as fast as with bf16 weights", fontsize=10)
    chart.save(figure, path)


def draw_convert(data: Path, path: Path) -> None:
    """A panel for each model, with each method's loss, and its cost beside that."""
    models: dict[str, list[dict]] = {}
    for row in read(data)["rows"]:
        models.setdefault(row["model"], []).append(row)
    heights = [len(rows) for rows in models.values()]
    figure = Figure(figsize=(9, 0.6 + 0.5 * len(models) + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(models), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (model, rows) in zip(panels, models.items(), strict=True):
        for row in rows:
            method, loss = row["method"], row["kl_divergence"]
            label = THEIRS.get(method) or OURS[method][0]
            colour = OUR_COLOUR if method in OURS else PEER_COLOUR
            bar = axes.barh(label, loss, xerr=row["kl_standard_error"], color=colour)
            note = f"{loss:.3f}  ({row['cpu_seconds']:.1f} s, {row['peak_mb']:.0f} MB)"
            axes.bar_label(bar, [note], padding=4, fontsize=8)
        axes.invert_yaxis()
        axes.margins(x=0.4)
        axes.set_title(f"{model} in NVFP4", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("KL divergence from bf16, lower is better (CPU time, peak memory)")
    chart.save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--gpu", type=Path, nargs="+", metavar="JSON", help="what gpu.py wrote")
    add("--linear", type=Path, nargs="+", metavar="JSON", help="what linear.py wrote")
    add("--quality", type=Path, metavar="DIR", help="the --dir of quality.py")
    add("--docs", type=Path, default=Path(__file__).parents[1] / "docs", help="the manual's folder")
    args = parser.parse_args()
    for name, take_in, image, draw in [
        ("gpu", merged, "cast", draw_cast),
        ("linear", merged, "compute", draw_compute),
        ("quality", gathered, "convert", draw_convert),
    ]:
        data = args.docs / "data" / f"{name}.json"
        if new_run := getattr(args, name):
            store(take_in(new_run), data)
        draw(data, args.docs / "images" / f"{image}.svg")


if __name__ == "__main__":
    main()
