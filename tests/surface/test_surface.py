"""The checkout offers all that each release did. record.py writes a folder here for each."""

import re
import shutil
from pathlib import Path

import pytest
from guards import GUARDS

HERE = Path(__file__).parent


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("release", sorted(path.name for path in HERE.glob("[0-9]*")))
def test_nothing_of_a_release_is_lost(release, guard):
    breaks = GUARDS[guard].breaks(HERE / release / guard)
    assert not breaks, f"programs written for {release} would break:\n{breaks}"


# A file of the record, an edit that makes it promise what the checkout lacks, and the complaint.
LOSSES = {
    "python/mxcast.pyi": [
        ("__all__ = [", "def lost(): ...\n__all__ = ['lost', ", "lost: Public object was removed"),
        ("    nbytes: ...", "    lost: ...", "Quantized.lost: Public object was removed"),
        ("track_amax=...", "lost=...", r"quantize\(lost\): Parameter was removed"),
        ("def swizzle(q)", "def swizzle(lost)", r"swizzle\(lost\): Parameter was removed"),
        ("(name, factory,", "(factory, name,", "Positional parameter was moved"),
        ("(x, activation, *, dtype", "(x, activation, dtype", "Parameter kind was changed"),
        ("verify=True", "verify=False", "default was changed"),
        ("def unswizzle(q)", "def unswizzle()", "was added as required"),
    ],
    "python/mxcast.torch.pyi": [("(torch.nn.Linear)", "(torch.nn.Linear, a.B)", "Base class")],
    "c/backend.c": [
        ("mxcast_jit_enabled,", "mxcast_lost,", "mxcast_lost. undeclared"),
        ("void (int enabled)", "void (long enabled)", "mxcast_set_jit_enabled.* another type"),
        ("int rowwise; int columnwise;", "int columnwise; int rowwise;", "rowwise.* another value"),
        ("uint8_t type_code", "int8_t type_code", "type_code.* another type"),
        ("uint32_t key; };", "uint32_t key; size_t more; };", "sizeof.* another value"),
        ("\n\n", "\nint lost(void);\nSAME_FUNCTION(lost, int(void));\n", "undefined reference"),
    ],
    "c/types.c": [("kNVTEInt16, 1", "kNVTEInt16, 2", "kNVTEInt16.* another value")],
    "command/arguments.json": [
        ('"mxcast doctor"', '"mxcast lost"', "mxcast lost: it was removed"),
        ('"--force"', '"--lost"', "convert: --lost was removed"),
        ('"-V"', '"-v"', "--version is no longer -v"),
        ('"takes_value": true', '"takes_value": false', "another number of values"),
        ('"default": "nvfp4"', '"default": "mxfp8"', "no longer defaults to mxfp8"),
        ('"mxfp4"', '"lost"', "--format no longer takes lost"),
        ('"required": 2', '"required": 1', "convert: it requires more arguments"),
    ],
    "rust/api.rs": [
        ("use mxcast::Key as", "use mxcast::Lost as", "unresolved import"),
        ("(enabled: bool)", "(enabled: u8)", "mismatched types"),
        ("limit: _limit", "lost: _limit", "does not have a field named `lost`"),
        ("beta2: _beta2, ..", "beta2: _beta2", "`..` required"),
        ("impl mxcast::Request<'a> +", "impl std::fmt::Octal +", "Octal` is not satisfied"),
        ("fn jit_enabled", "const fn jit_enabled", "non-const function"),
        ("const unsafe fn from_raw", "const fn from_raw", "call to unsafe function"),
        ("Srelu as isize == 1", "Srelu as isize == 2", "assertion failed"),
        ("for Mine { fn launch", "for Mine {} impl Mine { fn launch", "missing: `launch`"),
    ],
}


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"), [(file, *row) for file in LOSSES for row in LOSSES[file]]
)
def test_a_guard_finds_a_loss(file, old, new, complaint, tmp_path):
    guard, name = file.split("/")
    copy = Path(shutil.copy(HERE / "0.1.0" / file, tmp_path / name))
    assert old in copy.read_text()
    copy.write_text(copy.read_text().replace(old, new, 1))
    assert re.search(complaint, GUARDS[guard].breaks(tmp_path))
