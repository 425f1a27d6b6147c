//! How each layout of checkpoints stores and declares each format.

use std::fmt;

use mxcast::Format;
use safetensors::Dtype;
use serde_json::{Value, json};

/// A convention for the names of quantized tensors, and for the config that describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// That of vLLM's own tools, which transformers and SGLang read too.
    CompressedTensors,
    /// That of TensorRT-LLM and of NVIDIA's releases.
    ModelOpt,
    /// gpt-oss's own, in which stacked experts are MXFP4 and nothing else is quantized.
    GptOss,
}

impl Layout {
    /// The name that users write and read.
    pub const fn name(self) -> &'static str {
        match self {
            Self::CompressedTensors => "compressed-tensors",
            Self::ModelOpt => "modelopt",
            Self::GptOss => "gpt-oss",
        }
    }

    /// The config's `quant_method`.
    pub(crate) fn method(self) -> &'static str {
        if self == Self::GptOss { "mxfp4" } else { self.name() }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// NVFP4's scale of a whole matrix. Layouts differ in whether they store it or its reciprocal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GlobalScale {
    pub value: f32,
    pub divides: bool,
}

impl GlobalScale {
    pub fn apply(self, value: f32) -> f32 {
        if self.divides { value / self.value } else { value * self.value }
    }

    /// What decoded blocks are multiplied by.
    pub fn factor(self) -> f32 {
        self.apply(1.0)
    }

    /// The same scale, as `scheme` stores it.
    pub fn stored_by(self, scheme: &Scheme) -> Self {
        let divides = scheme.global_scale_divides();
        Self {
            value: if divides == self.divides { self.value } else { self.value.recip() },
            divides,
        }
    }
}

/// One format in one layout. The names of a module's tensors are its own plus these endings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scheme {
    pub layout: Layout,
    pub format: Format,
}

pub const FORMATS: [Format; 3] = [Format::Nvfp4, Format::Mxfp8, Format::Mxfp4];

impl Scheme {
    pub fn data(&self) -> &'static str {
        match self.layout {
            Layout::CompressedTensors if self.format.packs_pairs() => ".weight_packed",
            Layout::GptOss => "_blocks",
            _ => ".weight",
        }
    }

    pub fn scale(&self) -> &'static str {
        if self.layout == Layout::GptOss { "_scales" } else { ".weight_scale" }
    }

    /// The global scale of the weights, then that of quantized activations. Only NVFP4 has them.
    pub fn global_scales(&self) -> [&'static str; 2] {
        match self.layout {
            Layout::ModelOpt => [".weight_scale_2", ".input_scale"],
            _ => [".weight_global_scale", ".input_global_scale"],
        }
    }

    pub fn has_global_scale(&self) -> bool {
        self.format.has_tensor_scale()
    }

    pub fn global_scale_divides(&self) -> bool {
        self.layout != Layout::ModelOpt
    }

    pub fn global_scale_shape(&self) -> &'static [usize] {
        if self.layout == Layout::ModelOpt { &[] } else { &[1] }
    }

    pub fn data_dtype(&self) -> Dtype {
        if self.format.packs_pairs() { Dtype::U8 } else { Dtype::F8_E4M3 }
    }

    pub fn scale_dtype(&self) -> Dtype {
        if self.has_global_scale() { Dtype::F8_E4M3 } else { Dtype::U8 }
    }

    /// The shape of the elements whose scales have this shape.
    pub fn data_shape(&self, scales: &[usize]) -> Vec<usize> {
        let block_bytes = self.format.data_bytes(self.format.block_size());
        match scales.split_last() {
            Some((blocks, outer)) if self.layout != Layout::GptOss => {
                [outer, &[blocks * block_bytes]].concat()
            }
            _ => [scales, &[block_bytes]].concat(),
        }
    }

    /// A relative error that rounding does not explain: about three times the usual one.
    pub fn error_limit(&self) -> f64 {
        match self.format {
            Format::Nvfp4 => 0.3,
            Format::Mxfp4 => 0.35,
            _ => 0.1,
        }
    }

    /// The format's name in a config: compressed-tensors' `format`, or ModelOpt's `quant_algo`.
    pub fn label(&self) -> &'static str {
        let [compressed_tensors, modelopt] = match self.format {
            Format::Nvfp4 => ["nvfp4-pack-quantized", "W4A16_NVFP4"],
            Format::Mxfp4 => ["mxfp4-pack-quantized", "MXFP4"],
            _ => ["mxfp8-quantized", "MXFP8"],
        };
        if self.layout == Layout::ModelOpt { modelopt } else { compressed_tensors }
    }

    /// The same, where activations are quantized too.
    pub fn label_with_activations(&self) -> &'static str {
        self.label().trim_start_matches("W4A16_")
    }

    /// A config's description of the weights.
    pub fn weights(&self) -> Value {
        let mut weights = json!({
            "type": "float",
            "num_bits": self.format.element_bits(),
            "group_size": self.format.block_size(),
        });
        if self.layout == Layout::CompressedTensors {
            let two_level = self.has_global_scale();
            weights["strategy"] = json!(if two_level { "tensor_group" } else { "group" });
            weights["symmetric"] = json!(true);
            weights["scale_dtype"] =
                json!(if two_level { "torch.float8_e4m3fn" } else { "torch.uint8" });
        }
        weights["dynamic"] = json!(false);
        weights
    }

    /// A config's description of activations in the same format.
    pub fn activations(&self) -> Value {
        let mut activations = self.weights();
        // Block scales are always found at run time. NVFP4's global scale is stored.
        activations["dynamic"] = match self.layout {
            _ if !self.has_global_scale() => json!(true),
            Layout::ModelOpt => json!(false),
            _ => json!("local"),
        };
        activations
    }

    /// The scheme that a config's description of weights stands for.
    pub fn described_by(layout: Layout, weights: &Value) -> Option<Self> {
        FORMATS.into_iter().map(|format| Self { layout, format }).find(|scheme| {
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
}
