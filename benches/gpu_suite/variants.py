"""What is measured: the shapes, the variants, their targets and the bytes that they must move."""

from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, int]

SHAPES: dict[str, list[Shape]] = {
    "large": [(16384, 16384), (18432, 14336)],
    "model": [(4096, 4096), (8192, 7168), (32768, 2048)],
    "small": [(1024, 4096), (128, 4096), (16, 4096), (1, 4096)],
}

#: The streaming limit is the speed of a kernel that reads a 16384 x 16384 bf16 matrix.
LIMIT_BYTES = 3 * 16384 * 16384

PLAIN = ("relu", "srelu", "silu", "qgelu", "gelu")
GATED = ("glu", "reglu", "sreglu", "swiglu", "qgeglu", "geglu", "clamped_swiglu", "situglu")
SWIZZLES = ("swizzle", "unswizzle")

#: The bytes per value of each output. "bf16" stands for one that is not quantized.
SCALE_BYTES = {"mxfp8": 1 / 32, "mxfp8_e5m2": 1 / 32, "mxfp4": 1 / 32, "nvfp4": 1 / 16, "bf16": 0}
DATA_BYTES = {"mxfp8": 1, "mxfp8_e5m2": 1, "mxfp4": 1 / 2, "nvfp4": 1 / 2, "bf16": 2}


def is_large(shape: Shape) -> bool:
    """Whether the cost of starting and draining a kernel is negligible at this shape."""
    return shape[0] * shape[1] >= 200_000_000


@dataclass(frozen=True)
class Variant:
    """One row of the table."""

    name: str
    #: The share of the limit to reach at the large shapes, in percent.
    target: int | None
    format: str
    #: Keywords of the call. Those that take tensors are True, and stand for them.
    options: dict[str, Any] = field(default_factory=dict)
    #: The function of `mxcast` that is timed.
    call: str = "quantize"
    dtype: str = "bfloat16"
    #: The rows and columns that are taken off the shape.
    trim: Shape = (0, 0)
    #: Whether torchao is timed doing the same work.
    torchao: bool = False

    def has(self, option: str) -> bool:
        return bool(self.options.get(option, option == "rowwise"))

    @property
    def backward(self) -> bool:
        return self.call.endswith("backward")

    @property
    def members(self) -> int:
        """The experts of a group. Those of any size are as many as DeepSeek-V3 has."""
        return 256 if self.has("group_align") else 32 if self.has("group_sizes") else 1

    @property
    def reads_a_cast(self) -> bool:
        """Whether the call takes a `Quantized`. The options are then those that made it."""
        return self.call in ("dequantize", *SWIZZLES)

    @property
    def cutedsl(self) -> bool:
        """Whether the CuTeDSL backend has a kernel for it."""
        calls, options = {"quantize"}, {"amax", "swizzle"}
        if self.format.startswith("mxfp8"):
            calls = {"quantize", "quantize_backward", "dequantize"}
            options = {"rowwise", "columnwise", "swizzle", "track_amax", "activation", "dbias"}
        unserved = GATED if self.backward else ("clamped_swiglu", "situglu")
        return (
            self.call in calls
            and self.format != "mxfp4"
            and self.options.keys() <= options
            and self.options.get("activation") not in unserved
            and self.trim[1] % 16 == 0
        )

    @property
    def reads(self) -> int:
        """How often the input must be read: twice if NVFP4 has to find its amax first.

        The amax of a single line can be found while the line is on the chip. That does not work for
        rows and columns at once.
        """
        own_amax = self.format == "nvfp4" and self.call != "dequantize" and not self.has("amax")
        by_line = self.has("row_scaled") and self.has("rowwise") != self.has("columnwise")
        return 2 if own_amax and not by_line else 1

    def target_at(self, shape: Shape) -> int | None:
        if self.target is not None and shape in SHAPES["model"]:
            return self.target - 5
        return self.target if is_large(shape) else None

    def x_shape(self, shape: Shape) -> Shape:
        return max(shape[0] - self.trim[0], 1), shape[1] - self.trim[1]

    def activated_shape(self, shape: Shape) -> Shape:
        """The shape of the activation's result, and of its gradient."""
        rows, cols = self.x_shape(shape)
        return rows, cols // 2 if self.options.get("activation") in GATED else cols

    def fits(self, shape: Shape) -> bool:
        """Whether the call is legal at this shape."""
        rows, _ = self.x_shape(shape)
        multiples = [
            (self.options.get("group_align", 128), self.has("group_sizes")),
            (32, self.has("columnwise") and self.torchao),
            (16, self.has("hadamard") or self.call == "hadamard_transform"),
            (2, self.has("columnwise") and "fp4" in self.format),
        ]
        return all(rows % multiple == 0 for multiple, applies in multiples if applies)

    def bytes(self, shape: Shape) -> int:
        """The fewest bytes that the call can move: its reads of the input, data and scales."""
        (rows, cols), (_, activated) = self.x_shape(shape), self.activated_shape(shape)
        read, written = cols, activated
        if self.backward:
            read, written = activated + cols * self.has("activation"), cols
        wide = rows * read * (4 if self.dtype == "float32" else 2)
        outputs = rows * written * (self.has("rowwise") + self.has("columnwise"))
        data, scales = (round(outputs * size[self.format]) for size in (DATA_BYTES, SCALE_BYTES))
        if self.call == "amax":
            return wide
        if self.call in SWIZZLES:
            return 2 * scales
        # A residual is read, and its sum written.
        return wide * (self.reads + 2 * self.has("residual")) + data + scales

    def limit_bytes(self, shape: Shape) -> int:
        """What the streaming kernel moves. Scales alone are small at any shape."""
        return LIMIT_BYTES if is_large(shape) and self.call not in SWIZZLES else self.bytes(shape)


def _variant(name: str, target: int | None, **keywords: Any) -> Variant:
    """A variant whose format is the first word of its name."""
    fields = {k: keywords.pop(k) for k in ("call", "dtype", "trim", "torchao") if k in keywords}
    return Variant(name, target, name.split()[0], keywords, **fields)


def _variants() -> list[Variant]:
    v = _variant
    both: dict[str, Any] = {"columnwise": True}
    columns: dict[str, Any] = {"rowwise": False, "columnwise": True}
    backward: dict[str, Any] = {"call": "quantize_backward", **both}
    epilogue: dict[str, Any] = {"activation": "swiglu", "dbias": True, "swizzle": True, **backward}
    norm: dict[str, Any] = {"call": "quantize_norm", "torchao": True}
    routed: dict[str, Any] = {"activation": "swiglu", "row_factors": True}
    routed_back: dict[str, Any] = {"dbias": False, "row_factors_grad": True, **routed}
    any_size: dict[str, Any] = {"group_sizes": True, "group_align": 1}
    odd, unaligned = (6, 16), (0, 2)
    # NVFP4 is given its amax, unless the name says "own amax".
    return [
        v("mxfp8 rowwise", 97, torchao=True),
        v("mxfp8 rowwise swizzled", 97, swizzle=True, torchao=True),
        v("mxfp8 rowwise f16", 97, dtype="float16"),
        v("mxfp8 rowwise f32", 97, dtype="float32"),
        v("mxfp8 rowwise tracking amax", 97, track_amax=True),
        v("mxfp8_e5m2 rowwise", 97),
        v("nvfp4 rowwise", 97, amax=True, torchao=True),
        v("nvfp4 rowwise swizzled", 97, amax=True, swizzle=True),
        v("nvfp4 rowwise f16", 97, amax=True, dtype="float16"),
        v("nvfp4 rowwise f32", 97, amax=True, dtype="float32"),
        v("nvfp4 rowwise ue5m3", 97, amax=True, scale_type="ue5m3"),
        v("nvfp4 rowwise own amax", 97, torchao=True),
        v("nvfp4 row-scaled own amax", 97, row_scaled=True, torchao=True),
        v("mxfp4 rowwise", 97, torchao=True),
        v("mxfp4 rowwise swizzled", 97, swizzle=True),
        v("mxfp4 rowwise f16", 97, dtype="float16"),
        v("mxfp4 rowwise f32", 97, dtype="float32"),
        v("mxfp8 rowwise floor", 97, scale_rounding="floor"),
        v("mxfp8 rowwise even", 97, scale_rounding="even"),
        v("mxfp4 rowwise up", 97, scale_rounding="up"),
        # Columns
        v("mxfp8 columnwise", 92, **columns, torchao=True),
        v("mxfp8 columnwise swizzled", 92, **columns, swizzle=True),
        v("mxfp8 both", 92, **both, torchao=True),
        v("mxfp8 both swizzled", 92, **both, swizzle=True),
        v("mxfp8 both 2D", 92, **both, block_2d=True),
        v("mxfp8 both transposed", None, **both, transpose=True),
        v("nvfp4 both", 85, **both, amax=True, torchao=True),
        v("nvfp4 both swizzled", 85, **both, amax=True, swizzle=True),
        v("nvfp4 both 2D", 85, **both, amax=True, block_2d=True),
        v("nvfp4 both row-scaled own amax", None, **both, row_scaled=True),
        v("nvfp4 columnwise", None, **columns, amax=True),
        v("mxfp4 both", None, **both),
        # The NVFP4 training recipe
        v("nvfp4 recipe own amax", 70, **both, swizzle=True, hadamard=True, rng=True),
        v("nvfp4 both hadamard own amax", 70, **both, hadamard=True),
        v("nvfp4 rowwise stochastic", None, amax=True, rng=True),
        v("nvfp4 4over6 mae", 50, amax=True, four_over_six="mae"),
        v("nvfp4 4over6 mse", 50, amax=True, four_over_six="mse"),
        v("nvfp4 4over6 mse fast", 50, amax=True, four_over_six="mse", four_over_six_fast=True),
        v("nvfp4 search", None, amax=True, search=True),
        v("nvfp4 search with importance", None, amax=True, search=True, importance=True),
        v("mxfp4 search", None, search=True),
        # Norms
        v("mxfp8 rmsnorm", 95, **norm),
        v("mxfp8 rmsnorm residual", 95, **norm, residual=True),
        v("nvfp4 rmsnorm", 95, **norm, amax=True),
        v("nvfp4 rmsnorm residual", 95, **norm, amax=True, residual=True),
        v("nvfp4 rmsnorm row-scaled", 95, **norm, row_scaled=True),
        v("nvfp4 rmsnorm row-scaled residual", 95, **norm, row_scaled=True, residual=True),
        v("nvfp4 rmsnorm swizzled", None, call="quantize_norm", amax=True, swizzle=True),
        v("mxfp8 layernorm", 95, call="quantize_norm", norm="layer", bias=True),
        v("nvfp4 layernorm", 95, call="quantize_norm", norm="layer", bias=True, amax=True),
        v("mxfp8 rmsnorm both", None, call="quantize_norm", **both),
        # Dequantize
        v("mxfp8 dequantize", 88, call="dequantize", torchao=True),
        v("mxfp8 dequantize swizzled", 88, call="dequantize", swizzle=True),
        v("mxfp8 dequantize columnwise", 88, call="dequantize", **columns),
        v("nvfp4 dequantize", 88, call="dequantize", torchao=True),
        v("nvfp4 dequantize swizzled", 88, call="dequantize", swizzle=True),
        v("nvfp4 dequantize rotated", None, call="dequantize", hadamard=True, **columns),
        v("mxfp4 dequantize", 88, call="dequantize"),
        # Groups of uneven members
        v("mxfp8 grouped rowwise", 88, group_sizes=True),
        v("mxfp8 grouped both swizzled", 88, group_sizes=True, **both, swizzle=True),
        v("nvfp4 grouped rowwise", 88, group_sizes=True, amax=True),
        v("nvfp4 grouped own amax", 88, group_sizes=True),
        v("mxfp8 grouped dequantize", 88, group_sizes=True, call="dequantize"),
        v("nvfp4 grouped dequantize", 88, group_sizes=True, call="dequantize"),
        v("mxfp8 grouped swiglu both", 85, group_sizes=True, activation="swiglu", **both),
        v("mxfp8 grouped dbias both", 85, group_sizes=True, dbias=True, **backward),
        v("mxfp8 any sizes rowwise", 90, **any_size),
        v("mxfp8 any sizes swizzled", 90, **any_size, swizzle=True),
        v("mxfp8 any sizes both", 90, **any_size, **both),
        v("nvfp4 any sizes rowwise", 90, **any_size, amax=True),
        v("nvfp4 any sizes swizzled", 90, **any_size, amax=True, swizzle=True),
        v("mxfp8 any sizes dequantize", None, **any_size, call="dequantize"),
        # Activations with a factor for each row
        v("bf16 scaled swiglu", 90, call="activate", **routed),
        v("bf16 scaled dswiglu", 90, call="activate_backward", **routed_back),
        v("mxfp8 scaled swiglu rowwise", 90, **routed),
        v("mxfp8 scaled swiglu grouped both", 90, **routed, **both, group_sizes=True),
        v("mxfp8 scaled dswiglu rowwise", 90, call="quantize_backward", **routed_back),
        v("mxfp8 scaled dswiglu both", 90, **backward, **routed_back),
        v("nvfp4 scaled swiglu rowwise", 90, **routed, amax=True),
        # Fusions
        v("mxfp8 swiglu rowwise", 92, activation="swiglu", torchao=True),
        *(v(f"mxfp8 {name} both", 85, activation=name, **both) for name in PLAIN + GATED),
        *(
            v(f"mxfp8 d{name} both", 85, activation=name, dbias=False, **backward)
            for name in PLAIN + GATED
        ),
        v("mxfp8 dbias both", 85, dbias=True, **backward),
        v("mxfp8 dgelu dbias both", 85, activation="gelu", dbias=True, **backward),
        v("mxfp8 MoE epilogue", 85, track_amax=True, **epilogue),
        v("mxfp8 MoE epilogue grouped", 85, track_amax=True, group_sizes=True, **epilogue),
        v("nvfp4 gelu rowwise", 85, amax=True, activation="gelu"),
        v("nvfp4 gelu both", 85, amax=True, activation="gelu", **both),
        v("nvfp4 swiglu both", 85, amax=True, activation="swiglu", **both),
        v("nvfp4 swiglu rowwise", 85, amax=True, activation="swiglu"),
        v("nvfp4 swiglu both own amax", 85, activation="swiglu", **both),
        v("nvfp4 dgelu dbias both", 85, amax=True, activation="gelu", dbias=True, **backward),
        v("nvfp4 MoE epilogue own amax", 85, **epilogue),
        v("nvfp4 MoE epilogue grouped own amax", 85, group_sizes=True, **epilogue),
        # Stages on their own
        v("bf16 gelu", 85, call="activate", activation="gelu"),
        v("bf16 swiglu", 85, call="activate", activation="swiglu"),
        v("bf16 dgelu dbias", 85, call="activate_backward", activation="gelu"),
        v("bf16 dswiglu", 85, call="activate_backward", activation="swiglu", dbias=False),
        v("bf16 hadamard", None, call="hadamard_transform"),
        v("bf16 amax", None, call="amax"),
        v("bf16 amax grouped", None, call="amax", group_sizes=True),
        v("bf16 amax hadamard", None, call="amax", hadamard=True, **both),
        v("mxfp8 swizzle", None, call="swizzle"),
        v("mxfp8 swizzle columnwise", None, call="swizzle", **columns),
        v("mxfp8 swizzle grouped", None, call="swizzle", group_sizes=True),
        v("nvfp4 swizzle", None, call="swizzle"),
        v("nvfp4 unswizzle", None, call="unswizzle", swizzle=True),
        # Awkward shapes
        v("mxfp8 odd shape rowwise", 85, trim=odd),
        v("mxfp8 odd shape both swizzled", 85, trim=odd, **both, swizzle=True),
        v("nvfp4 odd shape rowwise", 85, trim=odd, amax=True),
        v("nvfp4 odd shape both swizzled", 85, trim=odd, amax=True, **both, swizzle=True),
        v("mxfp8 unaligned rowwise", 50, trim=unaligned),
        v("mxfp8 unaligned both", 50, trim=unaligned, **both),
        v("nvfp4 unaligned rowwise", 50, trim=unaligned, amax=True),
    ]


VARIANTS = {variant.name: variant for variant in _variants()}
