"""What is measured, and the JSON file that holds the measurements."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

FORMATS = ("nvfp4", "mxfp4", "mxfp8")
CONTENDERS = ("mxcast", "read", "cublas", "humming")

#: N x K of Llama-3-8B's output, gate-and-up and down projections, and of the 70B's gate-and-up.
DENSE = ((4096, 4096), (28672, 4096), (4096, 14336), (57344, 8192))
DENSE_TOKENS = (1, 16, 32, 64, 128, 256, 1024, 4096)

#: E x N x K of the gate-and-up projections of Qwen3-30B-A3B's experts.
EXPERTS = (128, 1536, 2048)
EXPERT_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
EXPERTS_PER_TOKEN = 8

Shape = tuple[int, ...]


class Cell(NamedTuple):
    """One thing to time. The format of cuBLAS's cells is "bf16"."""

    contender: str
    format: str
    shape: Shape
    tokens: int

    @property
    def row(self) -> str:
        return f"{self.contender} {self.format} {'x'.join(map(str, self.shape))}"


def cells(
    contender: str, formats: Iterable[str], shapes: Iterable[Shape], tokens: Iterable[int] | None
) -> list[Cell]:
    return [
        Cell(contender, format, shape, count)
        for format in (["bf16"] if contender == "cublas" else formats)
        for shape in shapes
        for count in tokens or (DENSE_TOKENS if len(shape) == 2 else EXPERT_TOKENS)
    ]


@dataclass
class Results:
    """For each cell, the median seconds of a call, or why it failed."""

    machine: str = ""
    cells: dict[Cell, float | str] = field(default_factory=dict)

    def seconds(self, cell: Cell) -> float | None:
        answer = self.cells.get(cell)
        return None if isinstance(answer, str) else answer

    def failures(self) -> dict[Cell, str]:
        return {cell: why for cell, why in self.cells.items() if isinstance(why, str)}

    def save(self, path: Path) -> None:
        rows = [cell._asdict() | {"result": answer} for cell, answer in self.cells.items()]
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"machine": self.machine, "cells": rows}), encoding="utf-8")
        partial.replace(path)

    def add_saved(self, path: Path) -> None:
        document = json.loads(path.read_text(encoding="utf-8"))
        self.machine = document["machine"]
        for row in document["cells"]:
            cell = Cell(row["contender"], row["format"], tuple(row["shape"]), row["tokens"])
            self.cells[cell] = row["result"]
