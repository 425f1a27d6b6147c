"""The weights that transformers computes with."""

import torch
import transformers as tf

from .families import model_class


def weights(folder, dequantize=False):
    """Every parameter after a first forward pass, which is when transformers decodes them."""
    config, options = tf.AutoConfig.from_pretrained(folder), {}
    if dequantize and hasattr(config, "quantization_config"):
        options["quantization_config"] = tf.CompressedTensorsConfig(dequantize=True)
    model, report = model_class(config.model_type).from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True, **options
    )
    assert not any(report.values()), {fault: sorted(keys)[:4] for fault, keys in report.items()}
    with torch.no_grad():
        # Of an Omni model's stages, the thinker is the one that takes text.
        getattr(model, "thinker", model)(input_ids=torch.arange(1, 5)[None], use_cache=False)
    scales = ("weight_scale", "weight_global_scale")
    parameters = model.named_parameters()
    return _stack_experts(
        {name: x.data.float() for name, x in parameters if not name.endswith(scales)}
    )


def _stack_experts(values):
    """Llama 4 has a module for each expert when it is quantized, and stacks otherwise."""
    first = ".0.down_proj.weight"
    for bank in [name.removesuffix(first) for name in values if name.endswith(f"experts{first}")]:
        count = sum(name.startswith(f"{bank}.") for name in values) // 3
        gate, up, down = (
            torch.stack([values.pop(f"{bank}.{i}.{part}_proj.weight").T for i in range(count)])
            for part in ["gate", "up", "down"]
        )
        values |= {f"{bank}.gate_up_proj": torch.cat([gate, up], -1), f"{bank}.down_proj": down}
    return values
