"""CMake and pkg-config find mxcast, in the Python package and in an installation without Python."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tvm_ffi.libinfo

import mxcast
from support import doc_examples, native
from support.quick_build import QUICK_BUILD

PROGRAM = native.ROOT / "tests/c/status.c"
TVM_FFI_LIBDIR = Path(tvm_ffi.libinfo.find_libtvm_ffi()).parent


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    """The prefix that ffi/install fills, after a move."""
    folder = tmp_path_factory.mktemp("standalone")
    native.run(native.ROOT / "ffi/install", folder / "first", **QUICK_BUILD)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """A folder as `pip install --no-deps --target` leaves it: apache-tvm-ffi is somewhere else."""
    site, package = tmp_path_factory.mktemp("apart"), native.folder("--libdir").parent
    for folder in package, *package.parent.glob("mxcast-*.dist-info"):
        shutil.copytree(folder, site / folder.name)
    (site / "bin").mkdir()
    shutil.copy(native.run("sh", "-c", "command -v mxcast").strip(), site / "bin")
    return site


@pytest.fixture(params=["python", "apart", "standalone"])
def installation(request):
    """A prefix, and what the program prints when it is linked to the library there."""
    if request.param == "python":
        return native.folder("--libdir").parent, [mxcast.__version__, "1"]
    if request.param == "apart":
        return request.getfixturevalue("apart") / "mxcast", [mxcast.__version__, "1"]
    return request.getfixturevalue("standalone"), [mxcast.__version__, "0"]


def configure(folder, prefix, lists, **variables):
    (folder / "CMakeLists.txt").write_text(lists)
    shutil.copy(PROGRAM, folder / "app.c")
    shutil.copy(PROGRAM.with_name("check.h"), folder)
    options = ["-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}"]
    native.run("cmake", *options, **variables)


def test_the_command_finds_tvm_ffi_in_another_folder(apart):
    flags = shlex.split(native.run(apart / "bin/mxcast", "config", "--cflags", "--libs"))
    assert f"-L{apart}/mxcast/lib" in flags
    assert native.run(native.build(PROGRAM, *flags)).split() == [mxcast.__version__, "1"]


def test_a_missing_tvm_ffi_comes_with_advice(apart, tmp_path):
    (tmp_path / "tvm_ffi").mkdir()
    (tmp_path / "tvm_ffi/__init__.py").touch()  # Hides the real one, and has no library.
    with pytest.raises(AssertionError, match=r"needs libtvm_ffi\.so.*install apache-tvm-ffi"):
        native.run(apart / "bin/mxcast", "config", "--libs", PYTHONPATH=tmp_path)
    (lists,) = doc_examples.blocks("docs/c.md", "cmake")
    with pytest.raises(AssertionError, match=r"install\s+apache-tvm-ffi"):
        configure(tmp_path, apart / "mxcast", lists, PYTHONPATH=tmp_path)


def test_the_manuals_cmake_project(installation, tmp_path):
    prefix, expected = installation
    (lists,) = doc_examples.blocks("docs/c.md", "cmake")
    configure(tmp_path, prefix, lists)
    native.run("cmake", "--build", tmp_path / "build")
    assert native.run(tmp_path / "build/app").split() == expected


def test_cmake_knows_the_version(tmp_path):
    prefix = native.folder("--libdir").parent
    lists = "cmake_minimum_required(VERSION 3.16)\nproject(app NONE)\nfind_package(mxcast {})"
    configure(tmp_path, prefix, lists.format(f"{mxcast.__version__} EXACT REQUIRED"))
    configure(tmp_path, prefix, lists.format("0.1 REQUIRED"))
    with pytest.raises(AssertionError, match=r"compatible\s+with\s+requested\s+version"):
        configure(tmp_path, prefix, lists.format("99 REQUIRED"))


def test_pkg_config(installation, tmp_path):
    prefix, expected = installation

    def ask(*options):
        path = prefix / "lib/pkgconfig"
        return shlex.split(native.run("pkg-config", *options, "mxcast", PKG_CONFIG_PATH=path))

    assert ask("--modversion") == [mxcast.__version__]
    # The manual asks for this when apache-tvm-ffi is in another folder, and only then.
    is_apart = expected[1] == "1" and not (prefix.parent / "tvm_ffi").exists()
    variables = {"LD_LIBRARY_PATH": TVM_FFI_LIBDIR} if is_apart else {}
    build = [*native.compiler(PROGRAM), PROGRAM, "-o", tmp_path / "app", *ask("--cflags", "--libs")]
    native.run(*build, "-pthread", **variables)
    assert native.run(tmp_path / "app", **variables).split() == expected


def test_the_standalone_library_has_the_whole_c_abi_and_no_trace_of_python(standalone):
    library = standalone / "lib/libmxcast.so"
    assert native.exported_functions(library) == native.declared_functions()
    assert not re.search(r"lib(tvm|python|cuda)", native.run("ldd", library))
