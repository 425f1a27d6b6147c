"""The `mxcast` crate. The record is a program that uses every item, so the compiler is the judge.

Only recording reads rustdoc's JSON, whose format is not stable. This code follows version 57.
"""

import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from support.native import ROOT

from .compiler import complaints
from .rust_program import program

CRATES = ["mxcast", "mxcast-core"]


def record(release, folder):
    target = ROOT / "target/surface"
    unstable = {"RUSTC_BOOTSTRAP": "1", "RUSTDOCFLAGS": "-Z unstable-options --output-format json"}
    command = ["cargo", "doc", "--quiet", "--locked", "--no-deps", "--target-dir", target]
    command += [f"--package={crate}" for crate in CRATES]
    subprocess.run(command, cwd=release.source, env=os.environ | unstable, check=True)
    paths = [target / f"doc/{crate.replace('-', '_')}.json" for crate in CRATES]
    (folder / "api.rs").write_text(program([json.loads(path.read_text()) for path in paths]))


def breaks(folder):
    with tempfile.TemporaryDirectory() as scratch:
        return complaints(
            *(
                "rustc",
                "--edition=2024",
                "--crate-type=lib",
                "--emit=metadata",
                "--out-dir",
                scratch,
            ),
            *("--extern", f"mxcast={library()}", "-L", f"dependency={library().parent}"),
            folder / "api.rs",
        )


@functools.cache
def library():
    """The compiled crate. With the packages that `make dev` builds, cargo has nothing to do."""
    command = ["cargo", "build", "--locked", "--package=mxcast-ffi", "--package=mxcast-cli"]
    command += ["--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    files = (Path(name) for message in messages for name in message.get("filenames", []))
    return next(file for file in files if file.match("libmxcast-*.rlib"))
