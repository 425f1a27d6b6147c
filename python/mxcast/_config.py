"""What the factory of a backend is asked for, in each of the two protocols."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Config:
    """Protocol 1: a cast with TransformerEngine's ten arguments, for tensors of every shape."""

    format: str
    """`"mxfp8"`, `"mxfp8_e5m2"` or `"nvfp4"`."""
    dtype: str
    """The type of the input: `"float32"`, `"float16"` or `"bfloat16"`."""
    rowwise: bool
    columnwise: bool
    swizzle: bool
    amax: bool
    """Whether the amax argument is passed. For NVFP4 it always is."""
    dbias: bool
    """Whether partial column sums are written to the workspace."""
    activation: str | None
    """`"relu"`, `"srelu"`, `"silu"`, `"qgelu"`, `"gelu"` or None."""
    backward: bool
    """Whether the input is a gradient, to be multiplied by the activation's derivative."""
    device: str
    """`"cpu"`, `"cuda:0"`, ..."""
    arch: int
    """The SM architecture, such as 90; 0 for the CPU."""
    key: int
    """The identity of all this but the device."""


@dataclass(frozen=True)
class OperationConfig:
    """Protocol 2: any operation. Decline if there is an option or argument that you do not know."""

    operation: str
    """The name of the function: `"quantize"`, `"dequantize"`, ..."""
    format: str | None
    """The block-scaled format, if the operation has one."""
    dtype: str | None
    """The type of the unquantized values, if the operation has any."""
    options: Mapping[str, bool | int | str] = field(hash=False)
    """The options that differ from their defaults."""
    arguments: tuple[str, ...]
    """The names of the kernel's arguments, in order. The last is `"stream"`."""
    device: str
    """`"cpu"`, `"cuda:0"`, ..."""
    arch: int
    """The SM architecture, such as 90; 0 for the CPU."""
    key: int
    """The identity of all this but the device."""
