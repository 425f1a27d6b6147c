"""The variables of a build that only has to show that an installation works."""

from pathlib import Path

#: Nothing is optimised. A folder of its own keeps it from replacing the checkout's library.
QUICK_BUILD = {
    "MXCAST_BUILD_PROFILE": "release",
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "false",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
    "CARGO_TARGET_DIR": str(Path(__file__).parents[2] / "target/packaging"),
}
