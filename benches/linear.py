"""The GPU benchmark of `mxcast.linear`, beside cuBLAS in bf16, Humming and the read limit.

    python benches/linear.py                                everything
    python benches/linear.py -f nvfp4 -s 4096x4096 experts -m 1 16 -c mxcast read
    python benches/linear.py -c --load linear.json          the table again, with no GPU

Each time is the median over replays of a CUDA graph. Its calls run back to back, and read 256 MiB
of distinct weights and one bf16 x, which stays in the L2. Every result is first checked against the
dequantized weights, and the GPU then rests. With experts, a token makes 8 rows, already sorted, and
the baseline is `torch._grouped_mm`. Humming is `pip install humming-kernels==0.1.21.post1`.
"""

import argparse
import sys
from pathlib import Path

from linear_suite import table, workers
from linear_suite.cells import CONTENDERS, DENSE, EXPERTS, FORMATS, Results, Shape, cells


def shapes(text: str) -> list[Shape]:
    """Parses "dense", "experts", NxK or ExNxK."""
    if named := {"dense": list(DENSE), "experts": [EXPERTS]}.get(text):
        return named
    shape = tuple(map(int, text.split("x")))
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise ValueError(text)
    return [shape]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-f", "--formats", nargs="+", choices=FORMATS, default=FORMATS)
    add("-s", "--shapes", type=shapes, nargs="+", help="NxK, ExNxK, dense or experts")
    add("-m", "--tokens", type=int, nargs="+", help="the default is from 1 to 4096")
    add("-c", "--contenders", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    add("-o", "--out", type=Path, default=Path("target/bench"), help="the folder for linear.json")
    add("--load", type=Path, nargs="+", default=[], help="saved results, for cells not measured")
    add("--rehearse", action="store_true", help="try the benchmark itself on the CPU")
    args = parser.parse_args()
    families = args.shapes or [DENSE, [EXPERTS]]
    args.shapes = list(dict.fromkeys(shape for family in families for shape in family))
    return args


def main() -> int:
    args = arguments()
    selection = (args.formats, args.shapes, args.tokens)
    results = Results()
    for path in args.load:
        results.add_saved(path)
    if args.contenders:
        args.out.mkdir(parents=True, exist_ok=True)
        wanted = [cells(contender, *selection) for contender in args.contenders]
        workers.run(wanted, "cpu" if args.rehearse else "cuda", results, args.out / "linear.json")
    print(table.text(results, cells("mxcast", *selection)))
    return 1 if results.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
