"""The installed `mxcast` command."""

import json
import subprocess


def mxcast(*arguments, status=0):
    command = ["mxcast", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr + result.stdout[:2000]
    return json.loads(result.stdout)
