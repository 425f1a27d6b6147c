"""Asks the library which layers to quantize and which share a scale, as `mxcast convert` does."""

from collections.abc import Mapping

from torch import nn

from .._library import library
from ._packed import holds_experts
from ._shapes import block_size
from ._wrappers import plain_name


def default_layers(model: nn.Module, format: str | None = None) -> set[str]:
    """The names of the linear layers and stacks of experts that are quantized by default.

    With a `format`, those that no checkpoint in it can hold are left out.
    """
    modules = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding) or holds_experts(module)
    }
    config = _configs(model)[0]
    sizes = (getattr(config, key, None) for key in ("vocab_size", "num_hidden_layers"))
    hints = (size if isinstance(size, int) else 0 for size in sizes)
    names = list(modules)
    chosen = {names[index] for index in library.default_layers(*_described(model, modules), *hints)}
    return {name for name in chosen if format is None or _can_hold(model, modules[name], format)}


def scale_groups(model: nn.Module, layers: Mapping[str, nn.Linear]) -> list[list[str]]:
    """Divides the names of linear layers into the groups that share an NVFP4 global scale."""
    names = list(layers)
    return [[names[i] for i in group] for group in library.scale_groups(*_described(model, layers))]


def stores_stacks(model: nn.Module, format: str) -> bool:
    """Whether a checkpoint has gpt-oss's own layout, which quantizes experts and nothing else."""
    return _model_type(model) == "gpt_oss" and format == "mxfp4"


def _model_type(model: nn.Module) -> str:
    return str(getattr(_configs(model)[0], "model_type", ""))


def _can_hold(model: nn.Module, layer: nn.Module, format: str) -> bool:
    if _model_type(model) == "gpt_oss" and holds_experts(layer) != stores_stacks(model, format):
        return False
    # Granite stores its stacks under names that have no quantized counterpart.
    if _model_type(model).startswith("granitemoe") and holds_experts(layer):
        return False
    # Each of the two sizes of a stack's down projection is the input size of some projection.
    sizes = layer.down_proj.shape[1:] if holds_experts(layer) else [layer.in_features]
    return all(size % block_size(format) == 0 for size in sizes)


def _configs(model: nn.Module) -> tuple[object, object]:
    """The config of a transformers model's language model, then its own."""
    config = getattr(model, "config", None)
    try:
        return getattr(config, "get_text_config", lambda: config)(), config
    except ValueError:  # It has several language models.
        return config, config


def _described(
    model: nn.Module, modules: Mapping[str, nn.Module]
) -> tuple[list[str], list[int], list[str]]:
    """The modules' names and shapes as a checkpoint would have them, and the model's types."""
    names, sizes = [], []
    for name, module in zip(map(plain_name, modules), modules.values(), strict=True):
        if isinstance(module, nn.Linear):
            names.append(name or "linear")
            sizes += [module.out_features, module.in_features]
        elif isinstance(module, nn.Embedding):
            names.append(f"{name}.embedding" if "emb" not in name.rpartition(".")[2] else name)
            sizes += [module.num_embeddings, module.embedding_dim]
        else:
            names.append(f"{name}.0.down_proj")
            sizes += [sum(weight.numel() for weight in module.parameters()), 1]
    types = (getattr(config, "model_type", None) for config in _configs(model))
    return names, sizes, [name for name in types if isinstance(name, str)]
