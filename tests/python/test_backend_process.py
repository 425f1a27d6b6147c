"""What shows only in a process of its own: variables, warnings, imports, fork and exit."""

import pytest

from support.backends import SWITCHES, WARN, python

PRELUDE = """
        import mxcast
        from support.backends import assert_cast, values
        from support.numpy_kernel import factory
"""


@pytest.mark.parametrize(
    ("variable", "value", "backend"),
    [
        (SWITCHES[0], "1", "mine"),
        (SWITCHES[1], "Yes", "mine"),
        (SWITCHES[0], "", "cpu"),
        (SWITCHES[1], "OFF", "cpu"),
        (SWITCHES[0], "2", "cpu"),
    ],
)
def test_the_variables(variable, value, backend):
    code = f"""
        mxcast.register_backend("mine", factory)
        assert_cast({backend!r})
        assert_cast({backend!r})
    """
    stderr = python(PRELUDE + code, **{variable: value}).stderr
    assert stderr.count(f'{variable} is "2"') == stderr.count("mxcast: warning") == (value == "2")


def test_the_bundled_backend_is_imported_on_the_first_miss_after_c_turns_the_switch_on():
    code = """
        import ctypes, sys
        mxcast.register_backend("mine", lambda config: factory(config) if config.swizzle else None)
        assert_cast("cpu", "switched off")
        ctypes.CDLL(mxcast._library.PATH).nvte_set_cutedsl_quant_backend(1)
        assert_cast("mine", swizzle=True)
        assert "mxcast.cutedsl" not in sys.modules
        assert_cast("cpu", "on cpu; cutedsl: declined")
        assert "mxcast.cutedsl" in sys.modules and "cutlass" not in sys.modules
    """
    python(PRELUDE + code)


def test_one_warning_per_key_and_reason():
    code = """
        mxcast.register_backend("mine", lambda config: factory(config) if config.swizzle else None)
        for _ in range(3):
            mxcast.dequantize(mxcast.quantize(values(), "mxfp8", swizzle=True))
            mxcast.quantize(values(), "mxfp8")
            mxcast.quantize(values(), "nvfp4")
            mxcast.quantize(values(2, 40), "mxfp8")
    """
    lines = python(PRELUDE + code, **{SWITCHES[0]: "1", WARN: "1"}).stderr.splitlines()
    reasons = [
        "mine: declined float32 to mxfp8",
        "mine: declined float32 to nvfp4",
        "multiple of 16",
    ]
    warnings = [line for line in lines if line.startswith("mxcast: warning")]
    assert all(reason in line for reason, line in zip(reasons, warnings, strict=True))


def test_a_cast_after_shutdown_has_begun_uses_the_built_in_kernel():
    code = """
        import atexit

        @atexit.register  # Before mxcast's own handler, so it runs after that.
        def late():
            assert_cast("cpu", "mine: the Python interpreter is shutting down")
            assert_cast("cpu", "shutting down", swizzle=True)
            print("cast at exit")
    """
    rest = """
        mxcast.register_backend("mine", factory)
        assert_cast("mine")
    """
    assert python(code + PRELUDE + rest, **{SWITCHES[0]: "1"}).stdout == "cast at exit\n"


@pytest.mark.parametrize("place", ["factory", "kernel"])
def test_exit_waits_for_a_thread_that_is_in_a_backend(place):
    code = f"""
        import os, threading, time
        inside = threading.Event()

        def slow(*_):
            inside.set()
            time.sleep(0.3)
            os.write(1, b"left")

        mxcast.register_backend("mine", slow if {place == "factory"} else lambda _: slow, False)
        threading.Thread(target=mxcast.quantize, args=(values(), "mxfp8"), daemon=True).start()
        inside.wait()
    """
    assert python(PRELUDE + code, **{SWITCHES[0]: "1"}).stdout == "left"


def test_a_child_forked_during_a_compile_casts_and_exits():
    code = """
        import os, sys, threading
        inside, released = threading.Event(), threading.Event()
        mxcast.register_backend("mine", lambda _: inside.set() or released.wait() and None)
        threading.Thread(target=mxcast.quantize, args=(values(), "mxfp8")).start()
        inside.wait()
        if os.fork() == 0:
            assert_cast("cpu", "another thread", "when this process was forked")
            mxcast.register_backend("mine", factory)
            assert_cast("mine")
        else:
            released.set()
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    python(PRELUDE + code, **{SWITCHES[0]: "1"})
