"""The unquantized types. Elements stay packed in 32-bit words until they are needed as float32."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cutlass import BFloat16, Float16, Float32, Uint16, Uint32

from . import _ptx as ptx


@dataclasses.dataclass(frozen=True)
class FloatType:
    dtype: Any
    word: str  # PTX's name for a word of these.

    @property
    def size(self) -> int:
        return int(self.dtype.width) // 8

    def widen(self, words: Sequence[Uint32]) -> list[Float32]:
        if self.dtype is Float16:
            halves = [Uint16(word >> shift) for word in words for shift in (0, 16)]
            return [ptx.instruction("cvt.f32.f16", Float32, half) for half in halves]
        if self.dtype is BFloat16:
            words = [bits for word in words for bits in (word << 16, word & Uint32(0xFFFF0000))]
        return [word.bitcast(Float32) for word in words]

    def narrow(self, values: Sequence[Float32]) -> list[Uint32]:
        if self.dtype is Float32:
            return [value.bitcast(Uint32) for value in values]
        pairs = zip(values[1::2], values[::2], strict=True)
        return [ptx.instruction(f"cvt.rn.{self.word}.f32", Uint32, *pair) for pair in pairs]

    def larger(self, a: Uint32, b: Uint32) -> Uint32:
        """The larger magnitudes, element by element and with any sign. A number beats NaN."""
        return ptx.instruction(f"max.xorsign.abs.{self.word}", Uint32, a, b)

    def magnitudes(self, word: Uint32) -> list[Float32]:
        """The magnitudes in a word, with zero for NaN."""
        return [ptx.f32("max", ptx.f32("abs", value), 0.0) for value in self.widen([word])]


FLOAT_TYPES = {
    "bfloat16": FloatType(BFloat16, "bf16x2"),
    "float16": FloatType(Float16, "f16x2"),
    "float32": FloatType(Float32, "f32"),
}
