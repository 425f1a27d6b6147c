"""What `make release` has built works outside the checkout, and so does pip with a git URL."""

import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from support.quick_build import QUICK_BUILD

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
LICENSE = (ROOT / "LICENSE").read_text()
INTERNAL_CRATES = ["mxcast-core", "mxcast-cpu", "mxcast-cuda"]

MAIN_JOB = """
import numpy as np, mxcast
q = mxcast.quantize(np.array([1, -0.5, 0.3, -0.0], np.float32), "mxfp8")
print(q.data.tobytes().hex(), mxcast.__version__, mxcast.__file__)
"""


def run(*command, cwd=ROOT, **variables):
    environment = {**os.environ, "PYTHONPATH": "", "LD_LIBRARY_PATH": "", **variables}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def only(pattern):
    paths = list(ROOT.glob(pattern))
    assert len(paths) == 1, f"`make release` leaves one {pattern}, but there are {len(paths)}"
    return paths[0]


@pytest.fixture
def wheel():
    return only("dist/*.whl")


@pytest.fixture
def sdist():
    """What pip made of the sdist, which is what it would install."""
    return only("build/*.whl")


@pytest.fixture
def git_url(tmp_path):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    repository = tmp_path / "mxcast.git"
    run("git", "init", "--quiet", "--bare", repository)
    git = ["git", "--git-dir", repository, "--work-tree", ROOT]
    run(*git, "add", ".")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, *author, "commit", "--quiet", "--no-gpg-sign", "--message", "All")
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_an_install_casts_and_has_the_command(source, request, tmp_path):
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python, command = prefix / "bin/python", prefix / "bin/mxcast"
    package = request.getfixturevalue(source)
    run(*PIP, "--python", python, "install", "--no-compile", package, cwd=tmp_path, **QUICK_BUILD)

    data, version, module = run(python, "-c", MAIN_JOB, cwd=tmp_path).split()
    assert data == "78f06a80"
    assert Path(module).is_relative_to(prefix)
    assert run(command, "--version", cwd=tmp_path).split() == ["mxcast", version]
    library_folder = Path(module).parent / "lib"
    assert str(library_folder) in run(command, "config", "--libs", cwd=tmp_path)

    # A C program has no Python to load TVM-FFI for it.
    found = re.search(r"libtvm_ffi\.so => (\S+)", run("ldd", library_folder / "libmxcast.so"))
    assert Path(found[1]).resolve().is_relative_to(Path(module).parents[1] / "tvm_ffi")


def test_the_wheel_is_small_typed_and_complete(wheel):
    assert wheel.stat().st_size < 10_000_000
    assert "-py3-none-manylinux_" in wheel.name
    assert set(zipfile.ZipFile(wheel).namelist()) >= {
        "mxcast/py.typed",
        "mxcast/lib/libmxcast.so",
        "mxcast/lib/cmake/mxcast/mxcastConfig.cmake",
        "mxcast/lib/pkgconfig/mxcast.pc",
        "mxcast/include/mxcast/mxcast.h",
        "mxcast/include/mxcast/nvte.h",
    }


def test_the_wheel_brings_no_library_but_its_own(wheel):
    libraries = [name for name in zipfile.ZipFile(wheel).namelist() if ".so" in Path(name).suffixes]
    assert libraries == ["mxcast/lib/libmxcast.so"]


def test_the_changelog_starts_with_this_version(wheel):
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == wheel.name.split("-")[1]


def test_the_crates_build_and_run_an_example(wheel, tmp_path):
    version = wheel.name.split("-")[1]
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    for name in "mxcast", *INTERNAL_CRATES:
        run("tar", "--touch", "-xf", target / f"package/{name}-{version}.crate", cwd=tmp_path)
        assert (tmp_path / f"{name}-{version}/LICENSE").read_text() == LICENSE

    command = ["cargo", "run", "--release", "--example", "round_trip"]
    for name in INTERNAL_CRATES:
        command += ["--config", f'patch.crates-io.{name}.path="{tmp_path}/{name}-{version}"']
    assert "nvfp4" in run(*command, cwd=tmp_path / f"mxcast-{version}", **QUICK_BUILD)
