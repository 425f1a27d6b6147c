"""The report: microseconds, and mxcast's lead over the best peer."""

import statistics
from collections.abc import Iterator, Sequence

from .cells import Cell, Results, Shape

#: Every other contender is a peer.
NOT_PEERS = ("mxcast", "read", "cublas")
FEW_TOKENS = 16


def microseconds(results: Results, cell: Cell) -> str:
    if (seconds := results.seconds(cell)) is None:
        return "FAILED" if cell in results.cells else "-"
    return f"{seconds * 1e6:.{int(seconds < 1e-3)}f}"


def line(label: str, entries: Sequence[object], width: int = 24) -> str:
    return f"{label:<{width}}" + "".join(f"{entry:>8}" for entry in entries)


def _speedup(results: Results, ours: Cell, others: Sequence[str]) -> float | None:
    """The fastest time of `others`, divided by ours."""
    times = [time for name in others if (time := results.seconds(ours._replace(contender=name)))]
    seconds = results.seconds(ours)
    return min(times) / seconds if times and seconds else None


def _block(results: Results, ours: list[Cell], names: list[str]) -> Iterator[str]:
    """The rows of one format and shape."""
    yield line(ours[0].row.removeprefix("mxcast "), [cell.tokens for cell in ours])
    for name in names:
        format = "bf16" if name == "cublas" else ours[0].format
        row = [cell._replace(contender=name, format=format) for cell in ours]
        if any(cell in results.cells for cell in row):
            yield line(f"  {name}", [microseconds(results, cell) for cell in row])
    peers = [name for name in names if name not in NOT_PEERS]
    for label, others, style in (("best peer", peers, ".2f"), ("read", ["read"], ".0%")):
        ratios = [_speedup(results, cell, others) for cell in ours]
        if any(ratios):
            yield line(f"  {label} / mxcast", [f"{r:{style}}" if r else "-" for r in ratios])


def _summary(results: Results, ours: list[Cell], peers: list[str]) -> Iterator[str]:
    dense = [cell for cell in ours if len(cell.shape) == 2]
    families = {
        f"up to {FEW_TOKENS} tokens": [cell for cell in dense if cell.tokens <= FEW_TOKENS],
        "more tokens": [cell for cell in dense if cell.tokens > FEW_TOKENS],
        "experts": [cell for cell in ours if len(cell.shape) == 3],
    }
    for name, family in families.items():
        if leads := [lead for cell in family if (lead := _speedup(results, cell, peers))]:
            yield (
                f"{ours[0].format}, {name}: {statistics.geometric_mean(leads):.2f} times the best "
                f"peer as a geometric mean of {len(leads)} cells, {min(leads):.2f} at least"
            )


def text(results: Results, ours: list[Cell]) -> str:
    """The report for mxcast's cells `ours`, whether or not mxcast itself was measured."""
    names = list(dict.fromkeys(["mxcast", *(cell.contender for cell in results.cells)]))
    blocks: dict[tuple[str, Shape], list[Cell]] = {}
    for cell in ours:
        blocks.setdefault((cell.format, cell.shape), []).append(cell)
    lines = [f"{results.machine}. Microseconds by tokens; cuBLAS has bf16 weights."]
    for block in blocks.values():
        lines += _block(results, block, names)
    peers = [name for name in names if name not in NOT_PEERS]
    for format in dict.fromkeys(cell.format for cell in ours):
        lines += _summary(results, [cell for cell in ours if cell.format == format], peers)
    failures: dict[str, list[Cell]] = {}
    for cell, why in results.failures().items():
        failures.setdefault(why, []).append(cell)
    for why, (first, *rest) in failures.items():
        more = f" and {len(rest)} more" * bool(rest)
        lines.append(f"FAILED {first.row}, {first.tokens} tokens{more}: {why}")
    return "\n".join(lines)
