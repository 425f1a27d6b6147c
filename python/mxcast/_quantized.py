"""The result of a cast."""

from __future__ import annotations

import copy
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

from ._frameworks import Array, check_tensor, dtype_name, float_name, framework_of
from ._groups import NO_GROUPS, Groups, Sizes, divide, matrix
from ._options import Storage, checked, resolve_storage
from ._plan import Layout, Plan, make_layout

BUFFERS = ("data", "scale", "columnwise_data", "columnwise_scale", "amax", "columnwise_amax")
OPTIONS = tuple(name for name in Storage._fields if name not in ("format", "rowwise", "columnwise"))
"""The options that `Quantized` takes as keywords. Its buffers tell the directions."""

PICKLE_VERSION = 2


class Quantized:
    """A quantized tensor: its buffers, and all that is needed to read them.

    `mxcast.quantize` returns one. The constructor wraps existing buffers without copying them, to
    dequantize them or to pass them as `out`. Data and scales may be uint8, and compact scales need
    no padding. A direction is present if its data is. NVFP4 with no amax has a tensor scale of 1.

    Args:
        format: "mxfp8", "mxfp8_e5m2", "nvfp4" or "mxfp4".
        shape: The shape of the values.
        dtype: What `mxcast.dequantize` returns by default.

    The other keywords are the buffers, and the options of `mxcast.quantize` that made them.
    """

    __slots__ = ("__weakref__", "_buffers", "_groups", "_layout", "_wrapped")

    _buffers: tuple[Array | None, ...]
    _groups: Groups
    _layout: Layout
    _wrapped: bool
    """Whether the buffers are the caller's, and so may be views that need `check_buffers`."""

    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        data: Array | None = None,
        scale: Array | None = None,
        columnwise_data: Array | None = None,
        columnwise_scale: Array | None = None,
        amax: Array | None = None,
        columnwise_amax: Array | None = None,
        swizzle: bool = False,
        scale_type: str | None = None,
        scale_bound: int | None = None,
        row_scaled: bool = False,
        hadamard: bool | int | None = None,
        transpose: bool = False,
        pad_scales: bool = True,
        group_sizes: Sizes = None,
        group_columns: Sizes = None,
        group_align: int | None = None,
    ) -> None:
        self._buffers = (data, scale, columnwise_data, columnwise_scale, amax, columnwise_amax)
        self._wrapped = True
        if data is None and columnwise_data is None:
            raise ValueError("data is None: a quantized tensor needs data or columnwise_data")
        like = self._like()
        framework = framework_of(like, "data")
        for name, buffer in zip(BUFFERS, self._buffers, strict=True):
            if buffer is not None and framework_of(buffer, name).name != framework.name:
                raise TypeError(f"{name} is a {type(buffer).__name__}: the data is {framework}'s")
        options = {
            "format": format,
            "rowwise": data is not None,
            "columnwise": columnwise_data is not None,
            "swizzle": swizzle,
            "scale_type": scale_type,
            "scale_bound": scale_bound,
            "row_scaled": row_scaled,
            "hadamard": hadamard,
            "transpose": transpose,
            "pad_scales": pad_scales,
            "group_align": group_align,
        }
        storage, _, _ = resolve_storage(**checked(options))
        shape = tuple(map(operator.index, shape))
        if any(size < 0 for size in shape):
            raise ValueError(f"shape is {shape}: no size can be negative")
        self._groups = divide(framework, like, shape, group_sizes, group_columns, group_align)
        grouping = self._groups.grouping
        self._layout = make_layout(framework, storage, shape, float_name(dtype), grouping)

    @property
    def data(self) -> Array:
        """The rowwise elements, or None. FP4 is packed two to a byte."""
        return self._buffers[0]

    @property
    def scale(self) -> Array:
        """The rowwise block scales, padded to 128 x 4 unless `pad_scales` is False, or None."""
        return self._buffers[1]

    @property
    def columnwise_data(self) -> Array:
        """The columnwise elements, or None. They are transposed in FP4, and with `transpose`."""
        return self._buffers[2]

    @property
    def columnwise_scale(self) -> Array:
        """The columnwise block scales, or None."""
        return self._buffers[3]

    @property
    def amax(self) -> Array:
        """Float32, one per member or per row: rowwise NVFP4's amax, or that of `track_amax`."""
        return self._buffers[4]

    @property
    def columnwise_amax(self) -> Array:
        """The amax of NVFP4's columnwise copy, or None."""
        return self._buffers[5]

    @property
    def format(self) -> str:
        """The name of the format."""
        return self._layout.storage.format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self._layout.shape

    @property
    def dtype(self) -> str:
        """The name of the type that the values had."""
        return self._layout.dtype

    @property
    def rowwise(self) -> bool:
        """Whether there is a copy whose blocks run along rows."""
        return self._layout.storage.rowwise

    @property
    def columnwise(self) -> bool:
        """Whether there is a copy whose blocks run down columns."""
        return self._layout.storage.columnwise

    @property
    def swizzle(self) -> bool:
        """Whether the scales are in the order that GEMMs read."""
        return self._layout.storage.swizzle

    @property
    def scale_type(self) -> str:
        """The type of the block scales: "e8m0", "e4m3" or "ue5m3"."""
        return self._layout.storage.scale_type

    @property
    def scale_bound(self) -> int | None:
        """NVFP4: the scale of a block that holds the amax."""
        return self._layout.storage.scale_bound

    @property
    def row_scaled(self) -> bool:
        """Whether each row has its own amax."""
        return self._layout.storage.row_scaled

    @property
    def hadamard(self) -> int | None:
        """The sign mask of the transform that rotated the columnwise copy, or None."""
        return self._layout.storage.hadamard

    @property
    def transpose(self) -> bool:
        """Whether a columnwise copy in MXFP8 is stored transposed, as those in FP4 always are."""
        return self._layout.storage.transpose

    @property
    def pad_scales(self) -> bool:
        """Whether scales are allocated in whole tiles, here and in slices."""
        return self._layout.storage.pad_scales

    @property
    def group_align(self) -> int:
        """What `group_sizes` are multiples of, if they vary."""
        return self._layout.storage.group_align

    @property
    def group_sizes(self) -> Array:
        """The rows of each member: a tensor if they vary, else an int. None without groups."""
        members, rows, columns = self._groups
        if members is None or rows is not None or columns is not None:
            return rows
        return matrix(self.shape)[0] // members

    @property
    def group_columns(self) -> Array:
        """The columns of each member if they vary, else None."""
        return self._groups.columns

    @property
    def nbytes(self) -> int:
        """The size of all buffers together."""
        return sum(buffer.nbytes for buffer in self._buffers if buffer is not None)

    @property
    def device(self) -> Any:
        """Where the buffers are, as their framework spells it. NumPy's are on "cpu"."""
        return self._layout.framework.device(self._like())

    def to(self, device: Any, *, non_blocking: bool = False) -> Quantized:
        """This tensor on `device`. Buffers that are there already are shared.

        Args:
            device: "cpu", "cuda", "cuda:1", or a device of the framework. NumPy's arrays become
                CuPy's on a GPU, and CuPy's become NumPy's on the CPU.
            non_blocking: For PyTorch, as in `torch.Tensor.to`.
        """
        framework = framework_of(self._like(), "q")

        def move(tensor: Array) -> Array:
            if (owner := framework_of(tensor, "q")).name != framework.name:
                # On the CPU, the sizes of groups may be any framework's.
                tensor = framework.from_numpy(owner.to_numpy(tensor))
            return framework.move(tensor, device, non_blocking)

        *buffers, rows, columns = (
            None if each is None else move(each)
            for each in (*self._buffers, self._groups.rows, self._groups.columns)
        )
        like = buffers[0 if self.rowwise else 2]
        layout = self._layout._replace(framework=framework_of(like, "q"))
        groups = Groups(self._groups.members, rows, columns)
        return assemble(layout, buffers, groups if groups.members else NO_GROUPS, self._wrapped)

    def __getitem__(self, key: Any) -> Quantized:
        """A copy of some rows, or of whole blocks of columns, that decodes to the same values."""
        from ._slicing import take  # It builds on this module.

        return take(self, key)

    # Python would otherwise iterate through `__getitem__`. With no `__len__` either, NumPy and
    # `bool` see one object.
    __iter__ = None

    def __repr__(self) -> str:
        """Names the directions, and each option that does not have the format's default."""
        defaults = resolve_storage(format=self.format)[0]
        fields = [f"shape={self.shape}", f"dtype={self.dtype!r}"]
        for name, value, default in zip(
            defaults._fields, self._layout.storage, defaults, strict=True
        ):
            if value != default or name == "rowwise":
                fields.append(f"{name}={value!r}")
        for name in ("group_sizes", "group_columns"):
            if (sizes := getattr(self, name)) is not None:
                # Printing a tensor would wait for its device.
                shown = sizes if isinstance(sizes, int) else f"<{self._groups.members} members>"
                fields.append(f"{name}={shown}")
        return f"Quantized({self.format!r}, {', '.join(fields)})"

    def __copy__(self) -> Quantized:
        return assemble(self._layout, self._buffers, self._groups, self._wrapped)

    def __deepcopy__(self, memo: dict[int, Any]) -> Quantized:
        # Of the buffers themselves, not of their bytes, so a buffer that is also a module's
        # parameter stays one.
        keywords = copy.deepcopy(self._keywords(), memo)
        return Quantized(self.format, self.shape, self.dtype, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        keywords, dtypes = self._keywords(), {}
        for name, buffer in zip(BUFFERS, self._buffers, strict=True):
            if buffer is not None:
                keywords[name] = self._layout.framework.picklable(buffer)
                if keywords[name] is not buffer:
                    dtypes[name] = dtype_name(buffer.dtype)
        return _restore, (self.format, self.shape, self.dtype, keywords, PICKLE_VERSION, dtypes)

    def _keywords(self) -> dict[str, Any]:
        names = (*BUFFERS, *OPTIONS, "group_sizes", "group_columns")
        return {name: getattr(self, name) for name in names}

    def _like(self) -> Array:
        """A buffer that tells the device."""
        return self._buffers[2] if self._buffers[0] is None else self._buffers[0]


def _restore(
    format: str,
    shape: Sequence[int],
    dtype: str,
    keywords: dict[str, Any],
    version: int = 1,
    dtypes: dict[str, str] | None = None,
    *_: object,
) -> Quantized:
    """Unpickles. Stored files name this function and its module, so neither can be renamed.

    Version 1 ends with `keywords`. Version 2 adds the true dtypes of buffers stored as bytes.
    An option needs no new version, since a `Quantized` refuses a keyword that it does not know.
    """
    if version > PICKLE_VERSION:
        raise ValueError(
            f"the pickled Quantized has version {version}: this mxcast reads up to "
            f"{PICKLE_VERSION}, so upgrade it"
        )
    for name, true_dtype in (dtypes or {}).items():
        keywords[name] = keywords[name].view(framework_of(keywords[name], name).dtype(true_dtype))
    return Quantized(format, shape, dtype, **keywords)


# `torch.load` calls only functions that it was told to trust. If PyTorch is installed, TVM-FFI has
# imported it by now.
if trust := getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None):
    trust([_restore])


def assemble(
    layout: Layout, buffers: Sequence[Array | None], groups: Groups, wrapped: bool = False
) -> Quantized:
    """A `Quantized` of parts that are known to agree."""
    q = object.__new__(Quantized)
    q._layout, q._buffers, q._groups, q._wrapped = layout, tuple(buffers), groups, wrapped
    return q


def layout_of(q: object, name: str) -> Layout:
    """The layout of the argument `name`, which must be a `Quantized`."""
    if not isinstance(q, Quantized):
        raise TypeError(f"{name} is a {type(q).__name__}: it must be an mxcast.Quantized")
    return q._layout


def check_buffers(q: Quantized, names: Sequence[str]) -> None:
    """Gives the checks of `x` to the buffers that a call uses.

    Every call on a `_wrapped` tensor must, because memory can be freed at any time. Buffers that
    mxcast allocated start where their memory does, so the core sees for itself when that is gone.
    """
    for name in names:
        if (tensor := getattr(q, name)) is not None:
            check_tensor(tensor, name)


def check_out(out: object, plan: Plan) -> None:
    """Refuses an `out` that would not describe the result of `plan`. The core checks its sizes."""
    if not isinstance(out, Quantized):
        raise TypeError(f"out is a {type(out).__name__}: it must be an mxcast.Quantized")
    found, needed = _description(out._layout), _description(plan.layout)
    for name, value in found.items():
        if value != needed[name]:
            raise ValueError(f"out has {name} {value}: this cast gives {needed[name]}")
    for name, buffer, spec in zip(BUFFERS, out._buffers, plan.buffers, strict=True):
        if buffer is None and spec is not None:
            raise ValueError(f"out.{name} is None: this cast writes it")
        if buffer is not None and spec is None:
            raise ValueError(f"out.{name} is a tensor: this cast would leave it stale")


def check_room(out: Quantized, plan: Plan) -> None:
    """Refuses scales that are too small for listed sizes, which the core sees only on a device."""
    for index in (1, 3):
        if (spec := plan.buffers[index]) and (scale := out._buffers[index]) is not None:
            found, needed = math.prod(scale.shape), math.prod(spec[0])
            if found < needed:
                raise ValueError(
                    f"out.{BUFFERS[index]} has {found} bytes: these group_sizes need {needed}. "
                    "A result whose sizes came as a tensor has room for any"
                )


def _description(layout: Layout) -> dict[str, object]:
    members, rows_vary, columns_vary = layout.grouping
    return {
        "framework": layout.framework.name,
        **layout.storage._asdict(),
        "shape": layout.shape,
        "members": members,
        "varying group_sizes": rows_vary,
        "varying group_columns": columns_vary,
    }
