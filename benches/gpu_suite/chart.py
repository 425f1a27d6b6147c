"""The results as a bar chart."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from .results import CONTENDERS, Cell, Results
from .variants import VARIANTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = {"mxcast": "#1b6ec2", "cutedsl": "#8fbfe8", "compiled": "#e08a1e", "eager": "#a0a0a0"}


def save(figure: "Figure", path: Path) -> None:
    """Writes an SVG whose text stays text, with the same bytes each time."""
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "mxcast", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def draw(results: Results, path: Path, contenders: Collection[str] = tuple(CONTENDERS)) -> None:
    """Draws the first shape: the variants that torchao can do too, or failing those, all."""
    from matplotlib.figure import Figure

    if not results.shapes():
        return
    shape = results.shapes()[0]
    names = [name for name in VARIANTS if results.share(Cell(name, shape, "mxcast"))]
    names = [name for name in names if VARIANTS[name].torchao] or names

    figure = Figure(figsize=(8, 1.4 + 0.15 * len(contenders) * len(names)), layout="constrained")
    axes = figure.subplots()
    legend, height = {}, 0.8 / len(contenders)
    for row, name in enumerate(names):
        shares = {c: share for c in contenders if (share := results.share(Cell(name, shape, c)))}
        for place, (contender, share) in enumerate(shares.items()):
            y = row + (place - (len(shares) - 1) / 2) * height
            bar = legend[CONTENDERS[contender]] = axes.barh(
                y, share, height, color=COLOURS[contender]
            )
            axes.bar_label(bar, fmt="%.0f%%", padding=2, fontsize=7)
    legend["streaming limit"] = axes.axvline(100, color="#444", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    axes.set_xlabel("share of the streaming limit (%)")
    axes.set_title(f"{shape[0]} x {shape[1]} bf16, {results.machine}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=5, frameon=False, fontsize=9
    )
    save(figure, path)
