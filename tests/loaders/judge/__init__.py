"""Generates small models, and has vLLM and transformers judge their conversions on the CPU."""

import os

# Set before either loader is imported. Nothing is downloaded, reported, or heard off this machine.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # More threads only slow such small models.
