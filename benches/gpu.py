"""The GPU benchmark: mxcast, its CuTeDSL backend and torchao, as shares of the streaming limit.

    python benches/gpu.py                                   everything
    python benches/gpu.py -v 'nvfp4.*both' -s large -c mxcast
    python benches/gpu.py --load gpu.json                   the table and chart again, with no GPU
    python benches/gpu.py -c mxcast --against old/gpu.json  what has changed since that run

It writes gpu.json as it goes, then gpu.md and gpu.svg. gpu_suite/variants.py lists what is
measured, and gpu_suite/timing.py says how.
"""

import argparse
import re
import sys
from pathlib import Path

from gpu_suite import chart, table, workers
from gpu_suite.results import CONTENDERS, Results
from gpu_suite.variants import SHAPES, VARIANTS, Shape


def shapes(text: str) -> list[Shape]:
    """Parses the name of a family of shapes, or ROWSxCOLS."""
    if text in SHAPES:
        return SHAPES[text]
    rows, cols = text.split("x")
    return [(int(rows), int(cols))]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-v", "--variants", type=re.compile, default="", help="a regular expression for names")
    add(
        "-s",
        "--shapes",
        type=shapes,
        nargs="+",
        default=list(SHAPES.values()),
        help=f"ROWSxCOLS, or {', '.join(SHAPES)}",
    )
    add(
        "-c",
        "--contenders",
        nargs="+",
        choices=[*CONTENDERS, "host"],
        default=[*CONTENDERS, "host"],
        help="compiled and eager are torchao; host is the cost of a call from Python and C++",
    )
    add("-o", "--out", type=Path, default=Path("target/bench"), help="the folder for the files")
    add("--load", type=Path, metavar="JSON", help="report saved results instead of measuring")
    add("--against", type=Path, metavar="JSON", help="also compare with an earlier run")
    add("--no-chart", action="store_true", help="leave out gpu.svg, which needs matplotlib")
    add("--list", action="store_true", help="print the names of the variants")
    add("--rehearse", action="store_true", help="try the benchmark itself on the CPU")
    args = parser.parse_args()
    args.shapes = list(dict.fromkeys(shape for family in args.shapes for shape in family))
    args.variants = [variant for name, variant in VARIANTS.items() if args.variants.search(name)]
    if not args.variants:
        parser.error("--variants matches nothing; see --list")
    return args


def main() -> int:
    args = arguments()
    if args.list:
        print(*(variant.name for variant in args.variants), sep="\n")
        return 0
    args.out.mkdir(parents=True, exist_ok=True)
    before = args.against and Results.load(args.against)
    if args.load:
        results = Results.load(args.load)
    else:
        device = "cpu" if args.rehearse else "cuda"
        results = workers.run(
            args.variants, args.shapes, args.contenders, device, args.out / "gpu.json"
        )
    print(table.text(results), flush=True)
    (args.out / "gpu.md").write_text(table.markdown(results), encoding="utf-8")
    if before:
        print(table.changes(before, results))
    if not args.no_chart:
        chart.draw(results, args.out / "gpu.svg")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
