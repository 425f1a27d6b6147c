"""CuTeDSL has no kernel for a call with an option that its kernels would ignore."""

import dataclasses

import pytest

import mxcast
from mxcast.cutedsl._variant import variant_of
from support.arrays import values
from support.backends import register as register
from support.serving import FACTORS, IMPORTANCE, WEIGHT

X = values(128, 128)
SWIGLU, BOTH = {"activation": "swiglu"}, {"columnwise": True}
NVFP4 = {"format": "nvfp4", "amax": 9.0}


@pytest.fixture(params=[1, 2])
def variants(register, request):
    """Runs a call, and gives the variants that would serve what it offers, were it on a GPU."""

    def run(call):
        asked = register(lambda config: None, protocol=request.param)
        call()
        mxcast.unregister_backend("mine")
        on_gpu = (dataclasses.replace(config, device="cuda:0", arch=90) for config in asked)
        return list(filter(None, map(variant_of, on_gpu)))

    run.protocol = request.param
    return run


def cast(format="mxfp8", **options):
    return lambda: mxcast.quantize(X, format, **options)


def test_only_the_call_without_such_options_is_served(variants):
    assert variants(cast(**SWIGLU) if variants.protocol == 2 else cast())
    transposed = mxcast.quantize(X, "mxfp8", **BOTH, transpose=True)
    ragged = {"group_sizes": [3, 125], "group_align": 1}
    grouped = mxcast.quantize(X, "mxfp8", **ragged)
    for call in [
        cast(**BOTH, transpose=True),
        cast(**BOTH, **SWIGLU, transpose=True),
        cast(**SWIGLU, gate_interleave=32),
        cast(row_factors=FACTORS[:128]),
        cast(**SWIGLU, row_factors=FACTORS[:128]),
        cast(**ragged),
        cast(**SWIGLU, **ragged),
        cast(**NVFP4, search=True),
        cast(**NVFP4, search=True, importance=IMPORTANCE),
        cast("nvfp4", global_scale=IMPORTANCE[:1]),
        cast("nvfp4", global_scale=3.0),
        lambda: mxcast.quantize_norm(X, WEIGHT, "mxfp8"),
        lambda: mxcast.quantize_norm(X, WEIGHT, "mxfp8", **BOTH),
        lambda: mxcast.quantize_norm(X, WEIGHT, "nvfp4"),
        lambda: mxcast.dequantize(transposed, columnwise=True),
        lambda: mxcast.dequantize(grouped),
        lambda: mxcast.quantize(X[:5], "mxfp8", pad_scales=False),
        lambda: mxcast.quantize(X[:5], "mxfp8", pad_scales=False, **SWIGLU),
    ]:
        assert not variants(call)
