"""The table from which `convert` takes its advice about loaders."""

import json
from pathlib import Path

TABLE = json.loads(
    (Path(__file__).parents[3] / "crates/mxcast-checkpoint/loaders.json").read_text()
)
