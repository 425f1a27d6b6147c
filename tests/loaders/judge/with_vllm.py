"""The weights that vLLM would compute with, from its own model classes and `load_weights`.

Only the choice of kernels is replaced, since it needs a GPU. So the weights are read as
`load_weights` leaves them, before a kernel would repack them.
"""

import contextlib
import functools
import tempfile
from unittest import mock

import torch
from vllm import distributed
from vllm.config import (
    CacheConfig,
    LoadConfig,
    ModelConfig,
    ParallelConfig,
    SpeculativeConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.online import requantization
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# Scales of activations and of the KV cache, which a weight-only checkpoint does not hold.
INPUT_SCALES = ("input_scale", "input_global_scale")
RUN_TIME_SCALES = (
    *INPUT_SCALES,
    *(f".{of}_{kind}" for of in ["q", "k", "v", "prob"] for kind in ["scale", "zero_point"]),
)

# These families have a class for each kind of device, and users run the one for NVIDIA's GPUs.
for family, name in [
    ("deepseek_v32", "DeepseekV32ForCausalLM"),
    ("deepseek_v4", "DeepseekV4ForCausalLM"),
    ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    ("qwen3_5", "Qwen3_5MoeForConditionalGeneration"),
]:
    registry.ModelRegistry.register_model(name, f"vllm.models.{family}.nvidia.model:{name}")


def weights(folder, draft=False):
    """Every parameter by vLLM's name, decoded to float32. What was not loaded is NaN.

    With `draft`, the model is the multi-token predictor that the checkpoint holds.
    """
    with _without_kernels(), _inspecting_in_process():
        config = _config(folder, draft)
        model_config = (
            config.speculative_config.draft_model_config if draft else config.model_config
        )
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            _process_group()
            distributed.destroy_model_parallel()  # Which groups there are depends on the model.
            distributed.initialize_model_parallel()
            loader = get_model_loader(config.load_config)
            model = loader.create_model(config, model_config)
            for parameter in model.parameters():
                # 0xFF is NaN as an MX scale. As a pair of FP4 elements, it is far from any weights.
                parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0xFF)
            loader.load_weights(model, model_config)
    return decode({name: parameter.data for name, parameter in model.named_parameters()})


def _config(folder, draft):
    model = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    target = {"target_model_config": model, "target_parallel_config": ParallelConfig()}
    return VllmConfig(
        model,
        cache_config=CacheConfig(enable_prefix_caching=False),
        load_config=LoadConfig(use_tqdm_on_load=False),
        speculative_config=SpeculativeConfig(method="mtp", num_speculative_tokens=1, **target)
        if draft
        else None,
    )


@contextlib.contextmanager
def _without_kernels():
    check_experts = FusedMoEConfig.__post_init__

    def any_experts(config):
        # The last check refuses experts that have no gate, for want of a CPU kernel.
        with contextlib.suppress(NotImplementedError):
            check_experts(config)

    def any_attention(_, attn_selector_config, **options):
        backends = AttentionBackendEnum
        return (backends.CPU_MLA if attn_selector_config.use_mla else backends.CPU_ATTN).get_path()

    with (
        # vLLM has placeholders for kernels, for the layers that it only means to decode.
        mock.patch.object(requantization, "is_requantization_source", lambda: True),
        mock.patch.object(FusedMoEConfig, "__post_init__", any_experts),
        mock.patch.object(CpuPlatform, "get_attn_backend_cls", staticmethod(any_attention)),
        mock.patch.object(CPUMLAImpl, "is_sparse", True),
        mock.patch(
            "vllm.models.deepseek_v4.nvidia.flashmla.compute_fp8_einsum_recipe",
            return_value=(None, None),
        ),
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock),
    ):
        yield


@contextlib.contextmanager
def _inspecting_in_process():
    """vLLM would spend seconds on a new process for each class, and cache what it found at home."""
    with (
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        mock.patch.object(registry._LazyRegisteredModel, "_get_module_hash", lambda _: None),
    ):
        yield


@functools.cache
def _process_group():
    """A group of one, which meets in a file. The cache keeps the file's folder alive."""
    folder = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, "gloo")
    return folder


def decode(parameters):
    values = {
        name.removesuffix("_packed"): value
        for name, value in parameters.items()
        if not name.endswith(RUN_TIME_SCALES)
    }
    for name in [name for name in values if f"{name}_scale" in values]:
        elements, scales = values[name], values.pop(f"{name}_scale")
        if elements.dtype == torch.uint8:
            elements = E2M1[torch.stack([elements & 15, elements >> 4], -1).flatten(-2).long()]
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        blocks = elements.float().unflatten(-1, (scales.shape[-1], -1))
        values[name] = weight = (blocks * scales.float()[..., None]).flatten(-2)
        if f"{name}_global_scale" in values:  # compressed-tensors
            weight /= _one_global_scale(values.pop(f"{name}_global_scale"), weight)
        if f"{name}_scale_2" in values:  # ModelOpt
            weight *= _one_global_scale(values.pop(f"{name}_scale_2"), weight)
    return {name: value.float() for name, value in values.items()}


def _one_global_scale(scales, weight):
    """What vLLM's `process_weights_after_loading` keeps of the scales of a fused layer's parts.

    That is the largest for a linear layer, and the gate's for each expert.
    """
    if scales.isnan().any():
        return torch.nan
    return scales.max() if weight.ndim == 2 else scales.reshape(len(weight), -1)[:, :1, None]
