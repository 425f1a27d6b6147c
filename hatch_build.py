"""Builds libmxcast.so and the `mxcast` command with cargo, and puts them in the wheel.

`MXCAST_BUILD_PROFILE` names the cargo profile; the default is `release`.
"""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

#: Where each folder goes in the wheel, once `@VERSION@` has been replaced in its files.
TEMPLATES = {"ffi/cmake": "mxcast/lib/cmake/mxcast", "ffi/pkgconfig": "mxcast/lib/pkgconfig"}


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library, command = self._cargo_build()
        self._staging = tempfile.TemporaryDirectory()
        build_data["force_include"] |= {
            library: "mxcast/lib/libmxcast.so",
            str(Path(self.root, "ffi/include")): "mxcast/include",
            **{self._fill_in(source): target for source, target in TEMPLATES.items()},
        }
        build_data["shared_scripts"][command] = "mxcast"
        # The library speaks TVM-FFI, not CPython's ABI, so one wheel serves every Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()

    def _fill_in(self, folder: str) -> str:
        """The path of a copy of `folder` whose files name this version."""
        copy = shutil.copytree(Path(self.root, folder), Path(self._staging.name, folder))
        for file in copy.iterdir():
            file.write_text(file.read_text().replace("@VERSION@", self.metadata.version))
        return str(copy)

    def _cargo_build(self) -> tuple[str, str]:
        """The paths of the library and of the command."""
        if shutil.which("cargo") is None:
            raise RuntimeError("building mxcast needs Rust: install it from https://rustup.rs")
        profile = os.environ.get("MXCAST_BUILD_PROFILE", "release")
        command = ["cargo", "build", "--locked", "--profile", profile]
        command += ["--package", "mxcast-ffi", "--package", "mxcast-cli"]
        command += ["--message-format", "json-render-diagnostics"]
        output = subprocess.check_output(command, cwd=self.root, text=True)
        messages = (json.loads(line) for line in output.splitlines())
        built = {
            message["target"]["kind"][0]: message["filenames"][0]
            for message in messages
            if message["reason"] == "compiler-artifact" and message["target"]["name"] == "mxcast"
        }
        return built["cdylib"], built["bin"]
