"""The commands that run a model: `mxcast calibrate` and `mxcast evaluate`."""
