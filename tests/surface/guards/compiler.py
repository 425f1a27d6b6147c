"""Lets a compiler judge a record."""

import subprocess


def complaints(*command):
    """What the command says if it fails, and otherwise an empty string."""
    done = subprocess.run(command, capture_output=True, text=True)
    return "" if done.returncode == 0 else done.stderr or f"{command[0]} failed"
