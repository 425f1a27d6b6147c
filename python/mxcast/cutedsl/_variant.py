"""Which configurations have a kernel. Nothing here imports the compiler."""

import dataclasses

from mxcast._config import Config, OperationConfig

DTYPES = ("bfloat16", "float16", "float32")
MX_FORMATS = ("mxfp8", "mxfp8_e5m2")
ACTIVATIONS = ("relu", "srelu", "silu", "qgelu", "gelu")
# A gated activation is a curve of one half of the input, times the other half.
GATED_CURVES = {
    "glu": "sigmoid",
    "reglu": "relu",
    "sreglu": "srelu",
    "swiglu": "silu",
    "qgeglu": "qgelu",
    "geglu": "gelu",
}
OLDEST_ARCH = 89  # The first that converts to FP8 in hardware.

_ROWWISE = ("data", "scale")
_COLUMNWISE = ("columnwise_data", "columnwise_scale")
_TEN_ARGUMENTS = (
    "x",
    *_ROWWISE,
    *_COLUMNWISE,
    "amax",
    "noop",
    "activation_input",
    "workspace",
    "stream",
)


@dataclasses.dataclass(frozen=True)
class CastVariant:
    """The part of a configuration that a cast kernel is compiled for."""

    format: str
    dtype: str
    arch: int
    rowwise: bool = True
    columnwise: bool = False
    swizzle: bool = False
    amax: bool = False
    dbias: bool = False
    activation: str | None = None
    backward: bool = False
    arguments: tuple[str, ...] = _TEN_ARGUMENTS

    @property
    def gated(self) -> bool:
        return self.activation in GATED_CURVES

    @property
    def fused(self) -> bool:
        return self.activation is not None or self.dbias

    @property
    def tracks_amax(self) -> bool:
        """Whether the amax is an output. NVFP4's is an input."""
        return self.amax and self.format in MX_FORMATS

    def __str__(self) -> str:
        """A name fit for a file, such as `mxfp8-bfloat16-rowwise-gelu-sm_90`."""
        return _name(self, self.activation)


@dataclasses.dataclass(frozen=True)
class DequantizeVariant:
    """The same for a dequantize kernel, whose `dtype` is that of its output."""

    format: str
    dtype: str
    arch: int
    columnwise: bool = False
    swizzle: bool = False

    def __str__(self) -> str:
        return _name(self, "dequantize")


Variant = CastVariant | DequantizeVariant


def variant_of(config: Config | OperationConfig) -> Variant | None:
    """The variant that serves `config`, if there is one."""
    if not config.device.startswith("cuda") or config.arch < OLDEST_ARCH:
        return None
    if config.dtype not in DTYPES:
        return None
    if not isinstance(config, OperationConfig):
        return _ten_argument_cast(config)
    if config.format not in MX_FORMATS:
        return None
    if config.operation == "quantize":
        return _gated_cast(config)
    return _dequantize(config) if config.operation == "dequantize" else None


def _ten_argument_cast(config: Config) -> CastVariant | None:
    names = [field.name for field in dataclasses.fields(CastVariant) if field.name != "arguments"]
    variant = CastVariant(**{name: getattr(config, name) for name in names})
    if variant.format == "nvfp4":
        served = not variant.columnwise and not variant.fused
    else:
        served = variant.format in MX_FORMATS and variant.activation in (None, *ACTIVATIONS)
    return variant if served else None


def _gated_cast(config: OperationConfig) -> CastVariant | None:
    # Each option is taken out as it is understood. One that is left over means another cast.
    options = dict(config.options)
    variant = CastVariant(
        str(config.format),
        str(config.dtype),
        config.arch,
        rowwise=bool(options.pop("rowwise", True)),
        columnwise=bool(options.pop("columnwise", False)),
        swizzle=bool(options.pop("swizzle", False)),
        amax=bool(options.pop("track_amax", False)),
        activation=str(options.pop("activation", None)),
        arguments=config.arguments,
    )
    outputs = _ROWWISE * variant.rowwise + _COLUMNWISE * variant.columnwise
    expected = ("x", *outputs, *["amax"] * variant.amax, "stream")
    return variant if variant.gated and not options and config.arguments == expected else None


def _dequantize(config: OperationConfig) -> DequantizeVariant | None:
    options = dict(config.options)
    swizzle = bool(options.pop("swizzle", False))
    columnwise = options == {"rowwise": False, "columnwise": True}
    expected = (*(_COLUMNWISE if columnwise else _ROWWISE), "out", "stream")
    if (options and not columnwise) or config.arguments != expected:
        return None
    return DequantizeVariant(
        str(config.format), str(config.dtype), config.arch, columnwise, swizzle
    )


def _name(variant: Variant, function: str | None) -> str:
    flags = [name for name, value in vars(variant).items() if value is True]
    parts = [variant.format, variant.dtype, *flags, function, f"sm_{variant.arch}"]
    return "-".join(filter(None, parts))
