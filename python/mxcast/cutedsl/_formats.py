"""The quantized formats: how a scale is chosen, and how elements are encoded and decoded."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Uint16, Uint32

from . import _ptx as ptx
from ._floats import FLOAT_TYPES

_FLOAT_MAX = float.fromhex("0x1.fffffep127")
_NAN_BITS = 0x7FFFFFFF
_SMALLEST_SCALE_BITS = 0x400000  # E8M0's code 0 is 2^-127, which is subnormal in float32.


class Scale(NamedTuple):
    code: Uint32  # The byte that is stored.
    multiplier: Float32  # What each element is multiplied by.


ScaleRule = Callable[[Float32], Scale]


@dataclasses.dataclass(frozen=True)
class Mxfp8:
    element: Any
    name: str  # The element's, in PTX.
    largest: float

    block = 32
    scale_type = cutlass.Float8E8M0FNU

    def scale_rule(self, tensor_amax: Float32 | None) -> ScaleRule:
        def rule(amax: Float32) -> Scale:
            bits = ptx.f32("mul.rn", amax, 1 / self.largest).bitcast(Uint32)
            rounded_up = ptx.u32("min", (bits + 0x7FFFFF) >> 23, 254)
            code = Uint32(cutlass.select_(bits > _SMALLEST_SCALE_BITS, rounded_up, Uint32(0)))
            return Scale(code, _decode_finite_e8m0(254 - code))

        return rule

    def encode(self, values: Sequence[Float32], arch: int) -> list[Uint32]:
        convert = f"cvt.rn.satfinite.{self.name}x2.f32"
        code = f".reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}};"
        return [ptx.snippet(code, Uint32, *values[i : i + 4]) for i in range(0, len(values), 4)]

    def decode(self, words: Sequence[Uint32]) -> list[Float32]:
        """The elements in some words. Each is exact as a float16, NaN and infinities included."""
        convert = f"cvt.rn.f16x2.{self.name}x2"
        pairs = [Uint16(word >> shift) for word in words for shift in (0, 16)]
        return FLOAT_TYPES["float16"].widen([ptx.instruction(convert, Uint32, p) for p in pairs])

    def decode_scale(self, code: Uint32) -> Float32:
        nan = Uint32(_NAN_BITS).bitcast(Float32)
        return Float32(cutlass.select_(code == 255, nan, _decode_finite_e8m0(code)))


class Nvfp4:
    element = cutlass.Float4E2M1FN
    block = 16
    scale_type = cutlass.Float8E4M3FN

    def scale_rule(self, tensor_amax: Float32 | None) -> ScaleRule:
        gain = Float32(1.0)
        if tensor_amax is not None:
            quotient = ptx.f32("min", ptx.f32("div.rn", 6.0 * 448.0, tensor_amax), _FLOAT_MAX)
            gain = Float32(cutlass.select_((tensor_amax == 0) | (quotient == 0), gain, quotient))
        per_amax, inverse = ptx.f32("mul.rn", gain, 1 / 6), ptx.f32("rcp.rn", gain)

        def rule(amax: Float32) -> Scale:
            code = _encode_e4m3(ptx.f32("min", ptx.f32("mul.rn", amax, per_amax), _FLOAT_MAX))
            step = ptx.f32("mul.rn", _decode_e4m3(code), inverse)
            return Scale(code, ptx.f32("min", ptx.f32("rcp.rn", step), _FLOAT_MAX))

        return rule

    def encode(self, values: Sequence[Float32], arch: int) -> list[Uint32]:
        encode = _encode_e2m1_in_hardware if arch >= 100 else _encode_e2m1
        return [encode(values[i : i + 8]) for i in range(0, len(values), 8)]


def _decode_finite_e8m0(code: Uint32) -> Float32:
    return ptx.u32("max", code << 23, _SMALLEST_SCALE_BITS).bitcast(Float32)


def _encode_e4m3(value: Float32) -> Uint32:
    code = ".reg .b16 a; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.u32.u16 $0, a;"
    return ptx.snippet(code, Uint32, value, Float32(0.0))


def _decode_e4m3(byte: Uint32) -> Float32:
    code = (
        ".reg .b16 a, b; .reg .b32 pair; cvt.u16.u32 a, $1; cvt.rn.f16x2.e4m3x2 pair, a; "
        "mov.b32 {a, b}, pair; cvt.f32.f16 $0, a;"
    )
    return ptx.snippet(code, Float32, byte)


def _encode_e2m1(values: Sequence[Float32]) -> Uint32:
    """Eight products as a word of E2M1 codes, the first in the lowest nibble.

    As a function of the magnitude, the code is the lowest of four lines. Adding 2^23 rounds each
    to an integer, ties to even, in the low bits of a float. Compared as integers, NaN is above the
    last line and so becomes 7; a product that is NaN never has its sign set.
    """
    base, base_bits = 2.0**23, 0x4B000000
    magnitudes = signs = Uint32(0)
    for value in reversed(values):
        magnitude, lowest = ptx.f32("abs", value), Uint32(base_bits + 7)
        for slope, intercept in (2.0, 0), (1.0, 2), (0.5, 4):
            line = ptx.f32("fma.rn", magnitude, slope, base + intercept)
            lowest = ptx.u32("min", lowest, line.bitcast(Uint32))
        magnitudes = magnitudes * 16 + (lowest - base_bits)
        signs = ptx.instruction("shf.l.wrap.b32", Uint32, value.bitcast(Uint32), signs, Uint32(4))
    return magnitudes | (signs & Uint32(0x88888888))


def _encode_e2m1_in_hardware(values: Sequence[Float32]) -> Uint32:
    converts = "".join(
        f"cvt.rn.satfinite.e2m1x2.f32 {byte}, ${2 * i + 2}, ${2 * i + 1}; "
        for i, byte in enumerate("abcd")
    )
    code = f".reg .b8 a, b, c, d; {converts}mov.b32 $0, {{a, b, c, d}};"
    return ptx.snippet(code, Uint32, *values)


MXFP8_FORMATS = {
    "mxfp8": Mxfp8(cutlass.Float8E4M3FN, "e4m3", 448.0),
    "mxfp8_e5m2": Mxfp8(cutlass.Float8E5M2, "e5m2", 57344.0),
}
FORMATS: dict[str, Mxfp8 | Nvfp4] = {**MXFP8_FORMATS, "nvfp4": Nvfp4()}
