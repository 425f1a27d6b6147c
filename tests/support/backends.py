"""What the tests of registered kernels share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import mxcast

TESTS = Path(__file__).parents[1]
PARTS = ("data", "scale", "columnwise_data", "columnwise_scale", "amax", "columnwise_amax")
SWITCHES = ("NVTE_ENABLE_CUTEDSL_QUANT_BACKEND", "NVTE_ENABLE_CUTEDSL_BACKEND")
WARN = "NVTE_WARN_IF_CUTEDSL_BACKEND_NOT_CHOSEN"


@pytest.fixture
def register():
    """Turns the switch on, and gives a `register(factory)` that returns the configs asked for."""
    names = set()

    def register(factory, name="mine", **options):
        asked = []
        mxcast.register_backend(name, lambda c: asked.append(c) or factory(c), **options)
        names.add(name)
        return asked

    before = mxcast.jit_enabled()
    mxcast.set_jit_enabled(True)
    yield register
    mxcast.set_jit_enabled(before)
    for name in names:
        mxcast.unregister_backend(name)


def values(rows=64, cols=96, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, cols)).astype(dtype)


def parts(q):
    """The bytes of each part of a result that NumPy can read."""
    arrays = {name: getattr(q, name) for name in PARTS}
    return {name: np.asarray(each).tobytes() for name, each in arrays.items() if each is not None}


def built_in(cast, *arguments, **options):
    """The result of `cast` with registered kernels switched off."""
    before = mxcast.jit_enabled()
    mxcast.set_jit_enabled(False)
    try:
        return cast(*arguments, **options)
    finally:
        mxcast.set_jit_enabled(before)


def assert_ran(backend, *reasons):
    dispatch = mxcast.last_dispatch()
    assert dispatch.backend == backend, dispatch.reason
    for reason in reasons:
        assert reason in dispatch.reason, dispatch.reason


def assert_cast(backend, *reasons, x=None, format="mxfp8", **options):
    """Casts, and checks which backend ran, why, and that the bytes are the built-in kernel's."""
    x = values() if x is None else x
    q = mxcast.quantize(x, format, **options)
    assert_ran(backend, *reasons)
    options = {name: value for name, value in options.items() if name not in ("out", "noop")}
    assert parts(q) == parts(built_in(mxcast.quantize, x, format, **options))


def python(code, *, prefix=(), **variables):
    """Runs `code` in a new interpreter that can import `support`. It must not hang or fail."""
    environment = {k: v for k, v in os.environ.items() if k not in (*SWITCHES, WARN)}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), *filter(None, sys.path)])
    done = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(code)],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
