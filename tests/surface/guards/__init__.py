"""A guard for each front end.

`record(release, folder)` writes down what a release offers, and `breaks(folder)` says what the
checkout no longer offers of that, or returns an empty string.
"""

from . import c, command, python, rust

GUARDS = {"c": c, "command": command, "python": python, "rust": rust}
