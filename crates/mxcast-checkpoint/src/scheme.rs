//! How compressed-tensors stores and declares each format.

use mxcast::Format;
use safetensors::Dtype;
use serde_json::{Value, json};

/// The `quant_method` of these checkpoints.
pub const METHOD: &str = "compressed-tensors";

// The last part of a tensor's name, after that of its module.
pub const WEIGHT: &str = "weight";
pub const PACKED: &str = "weight_packed";
pub const SCALE: &str = "weight_scale";
pub const GLOBAL_SCALE: &str = "weight_global_scale";
pub const INPUT_SCALE: &str = "input_global_scale";

/// One format in a checkpoint.
#[derive(Debug, PartialEq)]
pub struct Scheme {
    pub format: Format,
    /// The config's `format`.
    pub label: &'static str,
    /// The tensor that holds the elements.
    pub data: &'static str,
    pub data_dtype: Dtype,
    pub scale_dtype: Dtype,
    /// A relative error that rounding does not explain: about three times the usual one.
    pub error_limit: f64,
}

pub const SCHEMES: &[Scheme] = &[
    Scheme {
        format: Format::Nvfp4,
        label: "nvfp4-pack-quantized",
        data: PACKED,
        data_dtype: Dtype::U8,
        scale_dtype: Dtype::F8_E4M3,
        error_limit: 0.3,
    },
    Scheme {
        format: Format::Mxfp8,
        label: "mxfp8-quantized",
        data: WEIGHT,
        data_dtype: Dtype::F8_E4M3,
        scale_dtype: Dtype::U8,
        error_limit: 0.1,
    },
    Scheme {
        format: Format::Mxfp4,
        label: "mxfp4-pack-quantized",
        data: PACKED,
        data_dtype: Dtype::U8,
        scale_dtype: Dtype::U8,
        error_limit: 0.35,
    },
];

impl Scheme {
    pub fn has_global_scale(&self) -> bool {
        self.format.has_tensor_scale()
    }

    /// The config's description of the weights.
    fn weights(&self) -> Value {
        let (strategy, scale_dtype) = match self.has_global_scale() {
            true => ("tensor_group", "torch.float8_e4m3fn"),
            false => ("group", "torch.uint8"),
        };
        json!({
            "type": "float",
            "num_bits": self.format.element_bits(),
            "group_size": self.format.block_size(),
            "strategy": strategy,
            "symmetric": true,
            "dynamic": false,
            "scale_dtype": scale_dtype,
        })
    }

    /// The scheme that a config's description of weights stands for.
    pub fn described_by(weights: &Value) -> Option<&'static Self> {
        SCHEMES.iter().find(|scheme| {
            let own = scheme.weights();
            ["type", "num_bits", "group_size"].iter().all(|key| own[key] == weights[key])
        })
    }

    /// The keys on which `weights` contradicts this scheme, each with its right value.
    pub fn contradictions(&self, weights: &Value) -> Vec<(&'static str, Value)> {
        let own = self.weights();
        let keys = ["strategy", "symmetric", "scale_dtype"].into_iter();
        keys.filter(|key| !weights[key].is_null() && weights[key] != own[key])
            .map(|key| (key, own[key].clone()))
            .collect()
    }

    /// The `quantization_config` of a checkpoint whose activations are not quantized.
    pub fn quantization_config(&self, ignore: &[String]) -> Value {
        json!({
            "quant_method": METHOD,
            "format": self.label,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {
                "targets": ["Linear"],
                "format": self.label,
                "weights": self.weights(),
                "input_activations": null,
                "output_activations": null,
            }},
            "kv_cache_scheme": null,
            "ignore": ignore,
        })
    }
}
