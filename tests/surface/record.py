"""Records the public surface of a release in a folder here, which the tests then hold us to."""

import argparse
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

from guards import GUARDS  # noqa: E402


class Release(NamedTuple):
    package: Path
    """The Python package of its wheel, which holds the headers too."""
    command: Path
    source: Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="the wheel of the release")
    parser.add_argument("source", type=Path, help="a checkout of it, or its unpacked sdist")
    arguments = parser.parse_args()
    version = arguments.wheel.name.split("-")[1]

    with tempfile.TemporaryDirectory() as scratch:
        site, draft = Path(scratch, "site"), Path(scratch, "draft")
        zipfile.ZipFile(arguments.wheel).extractall(site)
        (program,) = site.glob("*.data/scripts/mxcast")
        program.chmod(0o755)
        release = Release(site / "mxcast", program, arguments.source)
        for name, guard in GUARDS.items():
            (draft / name).mkdir(parents=True)
            guard.record(release, draft / name)
        shutil.rmtree(HERE / version, ignore_errors=True)
        shutil.move(draft, HERE / version)


if __name__ == "__main__":
    main()
