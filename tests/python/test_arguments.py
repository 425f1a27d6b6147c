"""Scalars of ml_dtypes count as numbers, and what mxcast says about a call is complete."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mxcast
from support.arrays import assert_same, raw, values
from support.backends import python

X = values(256, 64)


@pytest.mark.parametrize("kind", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16])
def test_a_narrow_scalar_is_a_number(kind):
    def calls(number):
        given = {"columnwise": True, "amax": number(24), "columnwise_amax": number(48)}
        return (
            mxcast.quantize(X, "nvfp4", **given),
            mxcast.quantize_backward(X, None, "nvfp4", **given)[0],
            mxcast.quantize(X, "mxfp8", activation="clamped_swiglu", limit=number(0.5)),
        ), mxcast.activate(X, "situglu", beta1=number(2))

    (casts, activated), (expected, expected_activated) = calls(kind), calls(float)
    assert (casts[0].amax, casts[0].columnwise_amax) == (24, 48)
    for q, twin in zip(casts, expected, strict=True):
        assert_same(q, twin)
    assert raw(activated) == raw(expected_activated)


def documented_keywords():
    """The first column of the manual's table of keywords."""
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    table = page.split("## Keywords")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


CAST = documented_keywords()
CONSTANTS = {"limit", "alpha", "offset", "beta1", "beta2", "gate_interleave", "row_factors"}
GROUPS = {"group_sizes", "group_columns", "group_align"}
AMAX = {"columnwise", "grad", "noop", "out"} | GROUPS
BACKWARD = {"dbias", "row_factors_grad"}


@pytest.mark.parametrize(
    ("function", "arguments", "keywords"),
    [
        (mxcast.quantize, (X, "mxfp8"), CAST),
        (mxcast.quantize_backward, (X, None, "mxfp8"), CAST - {"process_group"} | BACKWARD),
        (mxcast.amax, (X,), AMAX | CONSTANTS | {"activation", "row_scaled", "hadamard"}),
        (mxcast.activate, (X, "relu"), CONSTANTS | {"dtype", "out"}),
        (
            mxcast.activate_backward,
            (X, X, "relu"),
            CONSTANTS | BACKWARD | {"dtype", "out", "group_sizes", "group_align"},
        ),
    ],
)
@pytest.mark.parametrize("value", [1, []])
def test_an_unknown_keyword_is_told_all_that_there_are(function, arguments, keywords, value):
    with pytest.raises(TypeError, match="no keyword 'typo'") as raised:
        function(*arguments, typo=value)
    assert set(str(raised.value).partition(" takes ")[2].split(", ")) == keywords


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, "rowwise=True"),
        ({"rowwise": False, "columnwise": True}, "rowwise=False, columnwise=True"),
        ({"swizzle": True, "row_scaled": True}, "rowwise=True, swizzle=True, row_scaled=True"),
        ({"scale_type": "ue5m3"}, "rowwise=True, scale_type='ue5m3', scale_bound=114688"),
        ({"four_over_six": "mse", "scale_bound": 256}, "rowwise=True, scale_bound=256"),
        ({"columnwise": True, "hadamard": 0}, "rowwise=True, columnwise=True, hadamard=0"),
        ({"group_sizes": 64}, "rowwise=True, group_sizes=64"),
        ({"group_sizes": [128, 0, 128]}, "rowwise=True, group_sizes=<3 members>"),
        (
            {"group_sizes": [128, 128], "group_columns": [128, 0]},
            "rowwise=True, group_sizes=<2 members>, group_columns=<2 members>",
        ),
    ],
)
def test_printing_shows_every_option_that_affects_decoding(options, shown):
    q = mxcast.quantize(X, "nvfp4", **options)
    assert repr(q) == f"Quantized('nvfp4', shape=(256, 64), dtype='bfloat16', {shown})"


FIRST_REFUSAL = """
import numpy as np, mxcast

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

x = np.ones((2, 33), np.float32)
mxcast.quantize(x, "mxfp8")
before = resident()
try:
    mxcast.quantize(x, "nvfp4")
except ValueError:
    print(resident() - before)
"""


def test_the_first_refusal_reads_no_debug_information():
    """Recording a native backtrace takes tens of megabytes, and up to seconds."""
    assert int(python(FIRST_REFUSAL).stdout) < 4 << 20
