"""Backends among threads: nothing deadlocks, and an interruption stays one."""

import ctypes
import faulthandler
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mxcast
from support.backends import assert_cast, assert_ran, built_in, parts, values
from support.backends import register as register
from support.host_abi import E4M3, E8M0, FLOAT32, call
from support.numpy_kernel import factory


@pytest.fixture(autouse=True)
def watchdog():
    """Ends a deadlocked run with every thread's stack. It needs no GIL."""
    faulthandler.dump_traceback_later(120, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


def cast():
    return parts(mxcast.quantize(values(), "mxfp8")), mxcast.last_dispatch()


class Held:
    """A factory that stays in its compile until it is released."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __call__(self, config):
        self.entered.set()
        self.released.wait()
        return factory(config)


def test_sixteen_threads_miss_at_once(register):
    expected, _ = built_in(cast)
    # The compile ends only when the other fifteen have finished their casts.
    start, end = threading.Barrier(16), threading.Barrier(16)
    asked = register(lambda config: (end.wait(), factory(config))[1])

    def work(_):
        start.wait()
        result, dispatch = cast()
        if dispatch.backend == "cpu":
            assert "another thread" in dispatch.reason
            end.wait()
        assert result == expected
        return dispatch.backend

    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(work, range(16))) == 15 * ["cpu"] + ["mine"]
        assert {each.backend for _, each in pool.map(lambda _: cast(), range(64))} == {"mine"}
    assert len(asked) == 1


def nvte_quantize_with_the_gil():
    """The data from `nvte_quantize`, called as by an extension module that keeps the GIL."""
    data, scale = np.zeros((64, 96), np.uint8), np.zeros((128, 4), np.uint8)
    q = {"data": (data, E4M3), "scale": (scale, E8M0)}
    call("nvte_quantize", {"data": (values(), FLOAT32)}, q, loader=ctypes.PyDLL)
    return data.tobytes()


def test_a_caller_that_holds_the_gil(register):
    expected, held = built_in(cast)[0]["data"], Held()
    register(held)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(nvte_quantize_with_the_gil)
        held.entered.wait()
        assert nvte_quantize_with_the_gil() == expected
        assert_ran("cpu", "another thread")
        held.released.set()
        assert compiling.result() == expected
    assert nvte_quantize_with_the_gil() == expected
    assert_ran("mine")


def test_a_factory_and_a_kernel_that_cast(register):
    inner = []

    def casting(config):
        inner.append(cast()[1])
        mxcast.quantize(values(), "nvfp4")
        return factory(config, after=lambda *_: inner.append(cast()[1]))

    asked = register(casting)
    assert_cast("mine")
    assert len(asked) == 1
    assert {(each.backend, each.reason) for each in inner} == {
        ("cpu", "the cast was made inside a backend")
    }


def test_a_factory_that_waits_for_a_thread_that_casts(register):
    def waiting(config):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(cast).result()[1].backend == "cpu"
        return factory(config)

    register(waiting)
    assert_cast("mine")


def test_a_factory_that_removes_itself(register):
    register(lambda config: mxcast.unregister_backend("mine") and factory(config))
    assert_cast("cpu", "removed")


def test_a_kernel_that_is_replaced_while_it_compiles_is_never_used(register):
    held = Held()
    register(held)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cast)
        held.entered.wait()
        register(lambda config: None)
        held.released.set()
        assert first.result()[1].backend == "cpu"
        assert "mine: declined" in pool.submit(cast).result()[1].reason


def test_backends_come_and_go_while_threads_cast(register):
    expected, _ = built_in(cast)
    done, served = threading.Event(), threading.Semaphore(0)

    def work():
        while not done.is_set():
            result, dispatch = cast()
            assert result == expected
            assert dispatch.backend in ("cpu", "mine")

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work) for _ in range(4)]
        try:
            for round in range(40):
                register(lambda c: factory(c, after=lambda *_: served.release()), verify=False)
                assert served.acquire(timeout=60)
                if round % 2:
                    mxcast.unregister_backend("mine")
        finally:
            done.set()
        for worker in workers:
            worker.result()


def test_each_thread_has_its_own_record(register):
    register(factory)
    cast()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(mxcast.last_dispatch).result() is None
        pool.submit(mxcast.quantize, values(), "mxfp4").result()
    assert_ran("mine")


@pytest.mark.parametrize("place", ["factory", "verification", "launch"])
def test_ctrl_c_stays_ctrl_c_and_is_not_remembered(register, place):
    presses = [signal.SIGINT]

    def press(here):
        if here == place and presses:
            signal.raise_signal(presses.pop())

    def interrupted(config):
        press("factory")
        return factory(config, lambda x, *_: press("launch" if len(x) == 64 else "verification"))

    register(interrupted)
    # A shell starts its background jobs with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cast()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_cast("mine")


def test_an_exit_in_a_factory_keeps_its_code_and_writes_nothing(register):
    def leave(config):
        raise SystemExit(3)

    out = built_in(mxcast.quantize, values(seed=1), "nvfp4")
    before = parts(out)
    register(leave)
    with pytest.raises(SystemExit) as caught:
        mxcast.quantize(values(), "nvfp4", out=out)
    assert caught.value.code == 3
    assert parts(out) == before
