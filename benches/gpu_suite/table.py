"""The results as a table, for the terminal or for Markdown."""

from collections.abc import Callable

from .results import CONTENDERS, Cell, Results
from .variants import LIMIT_BYTES, VARIANTS, Shape, Variant

Rows = list[list[str]]

LEGEND = (
    "Each call follows a PyTorch kernel, whose own time is subtracted."
    " Percentages are shares of the limit; below the large shapes and for swizzles, of a streaming"
    " kernel that moves the same bytes. (2.0x) is the speed against compiled torchao."
    " ! marks a missed target."
)


def _share(results: Results, cell: Cell) -> str:
    if cell in results.failures:
        return "failed"
    share = results.share(cell)
    return "" if share is None else f"{share:.0f}%"


def _verdict(results: Results, variant: Variant, shape: Shape) -> str:
    """mxcast's share, its lead over compiled torchao, and a mark if either falls short."""
    cell = Cell(variant.name, shape, "mxcast")
    text, share = _share(results, cell), results.share(cell)
    if share is None:
        return text
    short = share < (variant.target_at(shape) or 0)
    if peer := results.share(cell._replace(contender="compiled")):
        text += f" ({share / peer:.1f}x)"
        short |= share < peer
    return "!" * short + text


def _kernel_rows(results: Results) -> Rows:
    """Every contender at the first shape, then mxcast at the others."""
    if not results.shapes():
        return []
    first, *others = results.shapes()
    peers = list(CONTENDERS)[1:]
    names = [f"{rows}x{cols}" for rows, cols in results.shapes()]
    rows = [
        ["variant", "target", "limit us", "mxcast us", names[0]]
        + [CONTENDERS[peer] for peer in peers]
        + names[1:]
    ]
    for name, variant in VARIANTS.items():
        limit, ours = (results.timings.get(Cell(name, first, c)) for c in ("limit", "mxcast"))
        shares = [
            _verdict(results, variant, first),
            *(_share(results, Cell(name, first, peer)) for peer in peers),
            *(_verdict(results, variant, shape) for shape in others),
        ]
        if any(shares):
            target = variant.target_at(first)
            times = [
                f"{variant.bytes(first) / limit.rate * 1e6:.1f}" if limit else "",
                f"{ours.seconds * 1e6:.1f}" if ours else "",
            ]
            rows.append([name, f"{target}%" if target else "", *times, *shares])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def _host_rows(results: Results, contender: str, heading: str) -> Rows:
    rows = [
        [cell.variant, f"{t * 1e3:.1f} ms" if t > 1e-3 else f"{t * 1e6:.2f} us"]
        for cell, timing in results.timings.items()
        if cell.contender == contender and (t := timing.seconds)
    ]
    return [[heading, "host time"], *rows] if rows else []


def _failures(results: Results) -> str:
    """One line for each distinct error."""
    cells: dict[str, list[Cell]] = {}
    for cell, error in results.failures.items():
        cells.setdefault(" ".join(error.split())[:400], []).append(cell)
    return "\n".join(
        f"- FAILED {contender}, {variant}, {rows} x {cols}"
        + (f" and {len(others)} more" if others else "")
        + f": {error}"
        for error, ((variant, (rows, cols), contender), *others) in cells.items()
    )


def _heading(results: Results) -> str:
    for cell, timing in results.timings.items():
        if cell.contender == "limit" and timing.bytes == LIMIT_BYTES:
            return f"{results.machine}. The limit is {timing.rate / 1e9:,.0f} GB/s."
    return f"{results.machine}."


def _aligned(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for name, *rest in rows
    )


def _piped(rows: Rows) -> str:
    header, *body = rows
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])


def _report(results: Results, style: Callable[[Rows], str]) -> str:
    python, cpp = _host_rows(results, "host", "from Python"), _host_rows(results, "cpp", "from C++")
    tables = [style(rows) for rows in (_kernel_rows(results), python, cpp) if rows]
    parts = [_heading(results), *tables[:1], LEGEND, *tables[1:], _failures(results)]
    return "\n\n".join(part for part in parts if part) + "\n"


def changes(before: Results, after: Results) -> str:
    """The shares of the cells that both runs measured, side by side."""
    rows = [["variant", "shape", "contender", "before", "after", "points"]]
    for cell in after.timings:
        old, new = before.share(cell), after.share(cell)
        if cell.contender in CONTENDERS and old and new:
            shape = "x".join(map(str, cell.shape))
            figures = [f"{old:.1f}%", f"{new:.1f}%", f"{new - old:+.1f}"]
            rows.append([cell.variant, shape, cell.contender, *figures])
    return _aligned(rows)


def text(results: Results) -> str:
    return _report(results, _aligned)


def markdown(results: Results) -> str:
    return _report(results, _piped)
