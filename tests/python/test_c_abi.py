"""The C ABI, through C and C++ programs on host memory and on fake GPUs."""

import re

import pytest

import mxcast
from support import native

FAKE_CUDA = native.ROOT / "tests/fake-cuda/run"
NEVER_FAIL = {
    "nvte_enable_zero_centered_gamma_in_weight_dtype",
    "nvte_set_cutedsl_backend",
    "nvte_set_cutedsl_quant_backend",
    "nvte_is_cutedsl_backend_built",
}


@pytest.mark.parametrize(("source", "case"), native.cases(*native.PORTABLE))
def test_cpp(source, case):
    native.run(native.build(source), case, MXCAST_TEST_DEVICE="cpu")


@pytest.mark.parametrize(("source", "case"), native.cases("device"))
def test_cpp_on_an_emulated_gpu(source, case):
    native.run(FAKE_CUDA, native.build(source), case, MXCAST_TEST_DEVICE="cuda")


@pytest.mark.parametrize(("source", "case"), native.cases("fake_gpus"))
def test_cpp_on_gpus_that_only_take_launches(source, case):
    machine = {"MXCAST_TEST_DEVICE": "cuda", "FAKE_CUDA_DEVICES": "90,120"}
    native.run(FAKE_CUDA, "--real-nvrtc", native.build(source), case, **machine)


@pytest.mark.parametrize(("source", "case"), native.cases("process"))
def test_cpp_with_threads_and_signals(source, case):
    native.run(native.build(source), case, MXCAST_TEST_DEVICE="cpu", MXCAST_NUM_THREADS=3)


def test_the_c_example():
    lines = native.run(native.build("examples/round_trip.c")).splitlines()
    assert lines[0].endswith("32768 bytes became 4612, with amax 2")
    assert lines[1:3] == ["-2.00 -> -2.00", "-1.26 -> -1.33"]


def test_c_gets_statuses():
    assert native.run(native.build("tests/c/status.c")).split() == [mxcast.__version__, "1"]


def test_c_registers_backends():
    off = {"NVTE_ENABLE_CUTEDSL_QUANT_BACKEND": 0, "NVTE_ENABLE_CUTEDSL_BACKEND": 0}
    native.run(native.build("tests/c/backends.c"), **off)


def test_headers_match_exports():
    exported = native.exported_functions()
    for_python = {name for name in exported if name.startswith("__tvm_ffi_")}
    assert for_python
    assert exported - for_python == native.declared_functions()


def test_a_search_finds_each_export_in_the_source():
    source = "".join(file.read_text() for file in native.ROOT.glob("ffi/src/**/*.rs"))
    assert native.declared_functions() - set(re.findall(r"\w+", source)) == set()


def test_every_twin_has_the_arguments_of_its_function(tmp_path):
    fallible = {name for name in native.declared_functions() if name.startswith("nvte_")}
    checks = [
        f"static_assert(std::is_same_v<decltype(twin({name})), decltype(&mxcast_{name[5:]})>);"
        for name in fallible - NEVER_FAIL
    ]
    source = tmp_path / "twins.cc"
    source.write_text(
        """
        #include <mxcast/mxcast.h>
        #include <type_traits>
        template <class... A> mxcast_status (*twin(void (*)(A...)))(A...);
        template <class R, class... A, class = std::enable_if_t<!std::is_void_v<R>>>
        mxcast_status (*twin(R (*)(A...)))(A..., R *);
        """
        + "\n".join(checks)
    )
    native.run(*native.compiler(source), "-fsyntax-only", *native.config("--cflags"), source)


def test_the_programs_use_every_function_or_its_twin():
    files = [*native.ROOT.glob("tests/c/*"), *native.ROOT.glob("tests/cpp/*.*")]
    used = set(re.findall(r"\b(?:nvte|mxcast)_(\w+)", "".join(f.read_text() for f in files)))
    assert {name.split("_", 1)[1] for name in native.declared_functions()} <= used


@pytest.mark.parametrize("language", [("c", "c99"), ("c", "c17"), ("c++", "c++11")], ids=str)
def test_each_header_stands_alone(language):
    headers = sorted(native.folder("--includedir").glob("mxcast/*.h"))
    options = ["-x", language[0], f"-std={language[1]}", "-pedantic", "-fsyntax-only"]
    native.run(*native.compiler("any.c")[:1], *native.WARNINGS, *options, *headers)
