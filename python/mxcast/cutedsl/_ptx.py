"""The instructions that the kernels spell out.

Either CuTeDSL has no operator for them, or its operator leaves the compiler free to fuse or to
approximate where the bytes must be exact.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Uint16, Uint32, Uint64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Boolean: "b", Uint16: "h", Uint32: "r", Uint64: "l", Float32: "f"}
_ACCESSES = {1: "b32", 2: "v2.b32", 4: "v4.b32"}


def _emit(code: str, outputs: Sequence[Any], inputs: Sequence[Any], *, pure: bool) -> list[Any]:
    """Emits `code`, in which `$0`, `$1`, ... are the outputs and then the inputs."""
    types = [output.mlir_type for output in outputs]
    constraints = ["=" + _CONSTRAINTS[output] for output in outputs]
    constraints += [_CONSTRAINTS[type(value)] for value in inputs]
    several = len(types) > 1
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if several else next(iter(types), None),
        [value.ir_value() for value in inputs],
        code,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    values: list[ir.Value] = [
        llvm.extractvalue(type_, result, [i]) if several else result
        for i, type_ in enumerate(types)
    ]
    return [output(value) for output, value in zip(outputs, values, strict=True)]


def _registers(first: int, count: int) -> str:
    return ", ".join(f"${i}" for i in range(first, first + count))


def snippet(code: str, result: Any, *inputs: Any) -> Any:
    """The `$0` of some PTX that touches no memory."""
    return _emit("{ " + code + " }", [result], inputs, pure=True)[0]


def instruction(name: str, result: Any, *inputs: Any) -> Any:
    """The result of one instruction that touches no memory."""
    return _emit(f"{name} {_registers(0, 1 + len(inputs))};", [result], inputs, pure=True)[0]


def f32(name: str, *inputs: Float32 | float) -> Float32:
    """A float32 instruction, such as `mul.rn`."""
    return instruction(f"{name}.f32", Float32, *map(Float32, inputs))


def u32(name: str, *inputs: Uint32 | int) -> Uint32:
    """An unsigned instruction, such as `min`."""
    return instruction(f"{name}.u32", Uint32, *map(Uint32, inputs))


def load(address: Uint64, count: int, when: Boolean) -> list[Uint32]:
    """`count` words of global memory in one access, or zeros."""
    clear = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    read = f"@${count + 1} ld.global.{_ACCESSES[count]} {{{_registers(0, count)}}}, [${count}];"
    return _emit(clear + read, [Uint32] * count, [address, Boolean(when)], pure=False)


def load_byte(address: Uint64, when: Boolean) -> Uint32:
    """One byte of global memory, or zero."""
    code = "mov.b32 $0, 0; @$2 ld.global.u8 $0, [$1];"
    return _emit(code, [Uint32], [address, when], pure=False)[0]


def store(address: Uint64, words: Sequence[Uint32], when: Boolean) -> None:
    """Writes words to global memory in one access."""
    code = f"@$0 st.global.{_ACCESSES[len(words)]} [$1], {{{_registers(2, len(words))}}};"
    _emit(code, [], [when, address, *words], pure=False)


def store_byte(address: Uint64, byte: Uint32, when: Boolean) -> None:
    _emit("@$0 st.global.u8 [$1], $2;", [], [when, address, byte], pure=False)


def atomic_max(address: Uint64, bits: Uint32, when: Boolean) -> None:
    _emit("@$0 red.global.max.s32 [$1], $2;", [], [when, address, bits], pure=False)


def warp_max(bits: Uint32) -> Uint32:
    return _emit("redux.sync.max.u32 $0, $1, 0xffffffff;", [Uint32], [bits], pure=False)[0]
