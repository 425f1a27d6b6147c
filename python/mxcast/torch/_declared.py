"""What the config of a quantized checkpoint declares, and how each format is stored."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ._shapes import block_size, is_fp4

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"


class Refusal(ValueError):
    """Why a checkpoint cannot be loaded."""


class Scheme(NamedTuple):
    """One format in one layout. All but the names follows from the format."""

    format: str
    is_modelopt: bool = False
    quantizes_inputs: bool = False
    """Whether each layer's input is cast to the same format."""

    @property
    def bits(self) -> int:
        return 4 if is_fp4(self.format) else 8

    @property
    def has_global_scale(self) -> bool:
        return self.format == "nvfp4"

    @property
    def label(self) -> str:
        """The `format` in compressed-tensors' config."""
        return f"{self.format}{'-pack' * is_fp4(self.format)}-quantized"

    @property
    def strategy(self) -> str:
        return "tensor_group" if self.has_global_scale else "group"

    @property
    def data(self) -> str:
        return "weight_packed" if is_fp4(self.format) and not self.is_modelopt else "weight"

    @property
    def global_scales(self) -> tuple[str, str]:
        """That of the weights, and that of the inputs. ModelOpt stores the reciprocals."""
        if self.is_modelopt:
            return "weight_scale_2", "input_scale"
        return "weight_global_scale", "input_global_scale"

    def is_described_by(self, values: Any) -> bool:
        """Whether a config's description of weights or activations has this format's blocks."""
        own = {"type": "float", "num_bits": self.bits, "group_size": block_size(self.format)}
        return isinstance(values, dict) and all(values.get(key) == own[key] for key in own)


class Declared(NamedTuple):
    schemes: list[Scheme]
    other_activations: bool = False
    """Whether any activations are quantized in a way that `schemes` does not express."""
    cache: bool = False
    """Whether the key-value cache is quantized."""


FORMATS = ("nvfp4", "mxfp4", "mxfp8")

#: ModelOpt's schemes, by `quant_algo`.
_MODELOPT = {format.upper(): Scheme(format, is_modelopt=True) for format in FORMATS}
_MODELOPT["W4A16_NVFP4"] = _MODELOPT["NVFP4"]

#: The keys of the config and of a group that are understood. Any other must be empty.
_CONFIG_KEYS = {"quant_method", "quantization_status", "format", "config_groups", "ignore"}
_CONFIG_KEYS |= {"kv_cache_scheme", "version", "global_compression_ratio"}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"{path.name} cannot be read: {error}") from error
    return mapping(path.name, document)


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Refusal(f"{name} is {json.dumps(value)[:80]}: it must be a JSON object")
    return value


def quantization_config(folder: Path) -> dict[str, Any] | None:
    """The folder's `quantization_config`, wherever it is kept, or None for a plain model."""
    config = read_json(folder / CONFIG)
    text_config = mapping("text_config", config.get("text_config") or {})
    if found := config.get("quantization_config") or text_config.get("quantization_config"):
        return mapping("quantization_config", found)
    if not (folder / MODELOPT_CONFIG).exists():
        return None
    found = mapping("quantization", read_json(folder / MODELOPT_CONFIG).get("quantization"))
    return found | {"quant_method": "modelopt"}


def read_declared(folder: Path) -> Declared:
    if (config := quantization_config(folder)) is None:
        raise Refusal(f"{CONFIG} has no quantization_config: `mxcast convert` makes a checkpoint")
    _require(
        "quantization_config", config, "quant_method", "compressed-tensors", "modelopt", "mxfp4"
    )
    if config["quant_method"] == "modelopt":
        return _modelopt(config)
    if config["quant_method"] == "mxfp4":
        return Declared([])
    return _compressed_tensors(config)


def _modelopt(config: dict[str, Any]) -> Declared:
    _require("quantization_config", config, "quant_algo", *_MODELOPT)
    scheme, groups = _MODELOPT[config["quant_algo"]], config.get("config_groups")
    # The name of the algorithm settles it for NVFP4. For the MX formats, only the groups can.
    if scheme.has_global_scale:
        inputs = config["quant_algo"] == "NVFP4"
    else:
        inputs = isinstance(groups, dict) and any(
            isinstance(group, dict) and scheme.is_described_by(group.get("input_activations"))
            for group in groups.values()
        )
    cache = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    return Declared([scheme._replace(quantizes_inputs=inputs)], cache=bool(cache))


def _compressed_tensors(config: dict[str, Any]) -> Declared:
    _require("quantization_config", config, "quantization_status", "compressed")
    _require_no_others("quantization_config", config, _CONFIG_KEYS)
    activations: dict[Scheme, list[Any]] = {}
    for name, group in mapping("config_groups", config.get("config_groups")).items():
        _require_no_others(name, mapping(name, group), _GROUP_KEYS)
        scheme = _scheme(f"{name}.weights", mapping(f"{name}.weights", group.get("weights")))
        _require(name, group, "format", scheme.label, None)
        _require("quantization_config", config, "format", scheme.label, "mixed-precision", None)
        activations.setdefault(scheme, []).append(group.get("input_activations"))
    if not activations:
        raise Refusal("config_groups is empty: it must declare a format")
    # A layer's tensors show its format, but not its group. So the groups of a format must agree.
    schemes, others = [], False
    for scheme, declared in activations.items():
        inputs = all(_are_like_the_weights(each, scheme) for each in declared)
        schemes.append(scheme._replace(quantizes_inputs=inputs))
        others |= any(declared) and not inputs
    return Declared(schemes, others, bool(config.get("kv_cache_scheme")))


def _are_like_the_weights(activations: Any, scheme: Scheme) -> bool:
    """Whether they have the weights' format, with block scales that are found at run time."""
    return (
        scheme.is_described_by(activations)
        and activations.get("dynamic") == ("local" if scheme.has_global_scale else True)
        and activations.get("strategy") in (scheme.strategy, None)
        and activations.get("symmetric") in (True, None)
    )


def _scheme(name: str, weights: dict[str, Any]) -> Scheme:
    for scheme in map(Scheme, FORMATS):
        if scheme.is_described_by(weights):
            _require(name, weights, "strategy", scheme.strategy, None)
            _require(name, weights, "symmetric", True, None)
            return scheme
    kind, bits, block = (weights.get(key) for key in ("type", "num_bits", "group_size"))
    raise Refusal(
        f"{name} has type {kind}, num_bits {bits} and group_size {block}: "
        "mxcast runs NVFP4, MXFP4 and MXFP8"
    )


def _require(name: str, section: dict[str, Any], key: str, right: Any, *also_right: Any) -> None:
    if (found := section.get(key)) not in (right, *also_right):
        choices = " or ".join(json.dumps(each) for each in (right, *also_right) if each is not None)
        raise Refusal(f"{name} has {key} {json.dumps(found)}: it must be {choices}")


def _require_no_others(name: str, section: dict[str, Any], known: set[str]) -> None:
    for key, value in section.items():
        if value and key not in known:
            raise Refusal(f"{name} has a {key}, which mxcast would not apply")
