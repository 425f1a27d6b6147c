"""A kernel of protocol 2 for every operation, on the CPU or a fake GPU.

It knows only its configuration and its arguments, and hands them back to mxcast, whose built-in
kernels run calls that are made inside a backend. So it is right only if they tell the whole call.
Norms are NumPy's, whose sums are in another order than mxcast's.
"""

import ctypes
import math

import numpy as np

import mxcast
from support.numpy_kernel import FLOATS

TYPES = {**FLOATS, "int32": np.int32, "int64": np.int64}
BUFFERS = ("data", "scale", "columnwise_data", "columnwise_scale")
# The arguments that stand for keywords of the same name in every operation that reads values.
KEYWORDS = ("limit", "alpha", "offset", "beta1", "beta2", "gate_interleave", "row_factors")
LAYOUT = ("transpose", "pad_scales", "group_align")
# Options that only say which arguments there are, and of what type.
MARKERS = {"backward", "dbias", "grouped", "group_sizes", "group_columns", "rng", "track_amax"}
MARKERS |= {"ragged", "row_factors_grad", "weight_dtype", "given_statistics", "in_place"}


def array(argument):
    """A tensor as a writable array, with bytes for quantized types. Other arguments stay."""
    if not hasattr(argument, "shape"):
        return argument
    dtype = np.dtype(TYPES.get(str(argument.dtype), np.uint8))
    size = math.prod(argument.shape) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(argument.data_ptr())
    return np.frombuffer(memory, dtype).reshape(tuple(argument.shape))


def pick(mapping, *names):
    return {name: mapping[name] for name in names if name in mapping}


def grouping(k, rows):
    uniform = {"group_sizes": rows // k["members"]} if "members" in k else {}
    return uniform | pick(k, "group_sizes", "group_columns")


def members(k, rows, cols):
    """The rows and columns of each member."""
    sizes = pick(k, "group_sizes", "group_columns")
    count = len(next(iter(sizes.values()))) if sizes else k.get("members", 1)
    heights = k.get("group_sizes", count * [rows // k.get("members", 1)])
    return list(zip(heights, k.get("group_columns", count * [cols]), strict=True))


def up(size, multiple):
    return -(-size // multiple) * multiple


def write_sums(config, k):
    activation, backward = config.options.get("activation"), "grad" in k
    inputs = (k["grad"], k["x"]) if backward else (k["x"], None)
    values, _ = mxcast.activate_backward(
        *inputs, activation, dbias=False, dtype="float32", **pick(k, *KEYWORDS)
    )
    is_gated = backward and k["grad"].shape != k["x"].shape
    chunk = 64 if backward and (is_gated or "grouped" not in config.options) else 128
    first_row = first_chunk = 0
    for rows, _ in members(k, *values.shape):
        for index, row in enumerate(range(0, rows, chunk), first_chunk):
            k["workspace"][index] = values[first_row:][:rows][row : row + chunk].sum(axis=0)
        first_row, first_chunk = first_row + rows, first_chunk + up(rows, 128) // chunk


def write_factors_grad(config, k):
    inputs = k["grad"], k["x"], config.options["activation"]
    *_, sums = mxcast.activate_backward(*inputs, row_factors_grad=True, **pick(k, *KEYWORDS))
    used = sum(rows for rows, _ in members(k, *k["x"].shape))
    k["row_factors_grad"][:used] = sums[:used]


def quantize(config, k, options):
    options |= grouping(k, len(k["x"])) | pick(k, "hadamard", "rng", "importance")
    if "rng_seed" in k:
        options["rng"] = k["rng_seed"], k["rng_offset"]
    if config.format != "nvfp4":
        options["track_amax"] = "amax" in k
    elif "row_scaled" not in options:
        options |= pick(k, "amax", "columnwise_amax", "global_scale")
    if "global_scale_value" in k:
        options["global_scale"] = k["global_scale_value"]

    def cast(out=None):
        if "grad" not in k:
            return mxcast.quantize(k["x"], config.format, out=out, **options)
        backward = mxcast.quantize_backward
        return backward(k["grad"], k["x"], config.format, dbias=False, out=out, **options)[0]

    # The second cast starts from the caller's bytes, so what follows the last member stays.
    q = cast()
    # Ragged scales may have less room than the worst case.
    buffers = [
        (getattr(q, name).view(np.uint8).ravel()[: ours.size], ours.ravel())
        for name, ours in pick(k, *BUFFERS).items()
    ]
    for theirs, ours in buffers:
        theirs[...] = ours
    cast(q)
    for theirs, ours in buffers:
        ours[...] = theirs
    if options.get("track_amax"):
        np.maximum(k["amax"], q.amax, out=k["amax"])


def quantize_norm(config, k, options):
    rows = k["x"]
    if "residual" in k:
        rows = (np.float32(rows) + np.float32(k["residual"])).astype(rows.dtype)
        k.get("residual_out", k["residual"])[...] = rows
    rows, is_layer = np.float32(rows), options.pop("norm") == "layer"
    measures = "given_statistics" not in config.options
    if is_layer:
        if measures:
            k["mean"][...] = rows.mean(axis=1)
        rows = rows - k["mean"][:, None]
    if measures:
        k["rstd"][...] = (np.square(rows).mean(axis=1) + k["eps"]) ** -0.5
    weight = np.float32(k["weight"]) + options.pop("zero_centered", 0)
    rows = rows * (k["rstd"][:, None] * weight)
    if "bias" in k:
        rows += np.float32(k["bias"])
    quantize(config, k | {"x": rows.astype(k["x"].dtype)}, options)


def amax(config, k, options):
    options |= grouping(k, len(k["x"])) | pick(k, "hadamard", "grad")
    outputs = tuple(pick(k, "amax", "columnwise_amax").values())
    mxcast.amax(k["x"], out=outputs if len(outputs) == 2 else outputs[0], **options)


def activate(config, k, options):
    activation = options.pop("activation", None)
    if activation and "grad" not in k:
        mxcast.activate(k["x"], activation, out=k["out"], **options)
    else:
        inputs = (k["grad"], k["x"]) if activation else (k["x"], None)
        options |= grouping(k, len(k["x"]))
        mxcast.activate_backward(*inputs, activation, dbias=False, out=k["out"], **options)


def hadamard_transform(config, k, options):
    mxcast.hadamard_transform(k["x"], k["hadamard"], out=k["out"])


def dequantize(config, k, options):
    options = pick(options, "swizzle", "scale_type", "scale_bound", "row_scaled", *LAYOUT)
    options |= pick(k, *BUFFERS, "amax", "columnwise_amax", "hadamard")
    options |= grouping(k, len(k["out"]))
    for name, value in pick(k, "amax_value", "columnwise_amax_value").items():
        options[name.removesuffix("_value")] = np.float32([value])
    mxcast.dequantize(mxcast.Quantized(config.format, k["out"].shape, **options), out=k["out"])


def reorder(config, k, options):
    shape, prefix = (k["rows"], k["columns"]), "columnwise_" * ("columnwise" in options)
    buffers = {f"{prefix}data": np.zeros(1, np.uint8), f"{prefix}scale": k["scale"]}
    swizzle, groups = config.operation == "unswizzle", grouping(k, k["rows"])
    groups |= pick(options, *LAYOUT)
    q = mxcast.Quantized(config.format, shape, swizzle=swizzle, **buffers, **groups)
    scale = getattr(getattr(mxcast, config.operation)(q), f"{prefix}scale").view(np.uint8)
    block = 16 if config.format == "nvfp4" else 32
    lines = [member[::-1] if prefix else member for member in members(k, *shape)]
    used = sum(up(count, 128) * up(length, 4 * block) // block for count, length in lines)
    k["out"].ravel()[:used] = scale.ravel()[:used]


OPERATIONS = {each.__name__: each for each in (quantize, quantize_norm, amax, activate, dequantize)}
OPERATIONS |= {"hadamard_transform": hadamard_transform, "swizzle": reorder, "unswizzle": reorder}


def factory(config, after=lambda arguments: None):
    """The kernel for `config`. It ends with `after`, on the arguments by name."""

    def kernel(*arguments):
        k = dict(zip(config.arguments, map(array, arguments), strict=True))
        if "noop" in k and k["noop"][0] == 1:
            return None
        options = {name: value for name, value in config.options.items() if name not in MARKERS}
        if "ragged" in config.options:
            # The greatest that the sizes allow, since some options need 2 or 16.
            options["group_align"] = math.gcd(16, *k["group_sizes"])
        OPERATIONS[config.operation](config, k, options | pick(k, *KEYWORDS))
        if "workspace" in k:
            write_sums(config, k)
        if "row_factors_grad" in k:
            write_factors_grad(config, k)
        return after(k)

    return kernel
