"""Makes the files of one release. See README.md beside this file.

python tests/stored/make.py FOLDER
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.torch
import torch

import mxcast

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.arrays import to_torch, values
from support.stored import record

BOTH = {"columnwise": True}
CASTS = {
    "mxfp8": ((2, 3, 40), {"format": "mxfp8"}),
    "mxfp8_e5m2": ((8, 32), {"format": "mxfp8_e5m2", "swizzle": True, "track_amax": True, **BOTH}),
    "mxfp4": ((34, 6), {"format": "mxfp4", "rowwise": False, **BOTH}),
    "nvfp4": ((16, 32), {"format": "nvfp4", "hadamard": True, "rng": (7, 1), **BOTH}),
    "nvfp4-rows": ((6, 32), {"format": "nvfp4", "row_scaled": True, "scale_type": "ue5m3"}),
    "nvfp4-4over6": ((6, 32), {"format": "nvfp4", "four_over_six": "mse", "scale_bound": 256}),
    "nvfp4-groups": ((256, 2), {"format": "nvfp4", "group_sizes": [128, 0, 128]}),
    "mxfp8-groups": ((4, 32), {"format": "mxfp8", "group_sizes": 2}),
}
WIDTH = 32
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "vocab_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
CONVERSIONS = {
    "nvfp4": ["--format", "nvfp4"],
    "nvfp4-4over6": ["--format", "nvfp4", "--four-over-six", "--ignore", "down_proj"],
    "mxfp8": ["--format", "mxfp8"],
    "mxfp4": ["--format", "mxfp4"],
}


def results(convert):
    dtypes = [ml_dtypes.bfloat16, np.float16, np.float32]
    return {
        name: mxcast.quantize(convert(values(*shape, dtype=dtypes[index % 3])), **options)
        for index, (name, (shape, options)) in enumerate(CASTS.items())
    }


def write_model(folder):
    layer = "model.layers.0"
    shapes = {"model.embed_tokens": (CONFIG["vocab_size"], WIDTH), "model.norm": (WIDTH,)}
    shapes |= {f"{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    tensors = {
        f"{name}.weight": to_torch(values(*shape, seed=seed)) / 32
        for seed, (name, shape) in enumerate(shapes.items())
    }
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")


def main(folder):
    folder.mkdir()
    arrays, tensors = results(np.asarray), results(to_torch)
    (folder / "numpy.pickle").write_bytes(pickle.dumps(arrays))
    torch.save(tensors, folder / "torch.pt")
    recorded = {
        "numpy": {name: record(q) for name, q in arrays.items()},
        "torch": {name: record(q) for name, q in tensors.items()},
        "checkpoints": {},
    }
    write_model(folder / "model")
    for name, options in CONVERSIONS.items():
        subprocess.check_call(["mxcast", "convert", folder / "model", folder / name, *options])
        check = ["mxcast", "check", folder / name, "--against", folder / "model", "--json"]
        recorded["checkpoints"][name] = json.loads(subprocess.check_output(check))
    (folder / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
