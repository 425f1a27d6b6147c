//! A model's `config.json`.

use std::path::Path;

use serde_json::{Map, Value};

use super::json;
use crate::Result;
use crate::error::refuse;

pub const CONFIG: &str = "config.json";
/// ModelOpt describes its checkpoints here, and older ones nowhere else.
pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";
pub const CONFIG_LIMIT_MIB: u64 = 16;

const QUANTIZATION: [&str; 2] = ["quantization_config", "compression_config"];
/// Where a multimodal model describes its language model.
const TEXT_SECTIONS: [&str; 4] =
    ["/text_config", "/llm_config", "/language_config", "/thinker_config/text_config"];

const EXPERT_COUNTS: [&str; 4] =
    ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"];

pub struct ModelConfig {
    /// A JSON object.
    root: Value,
    /// What [`MODELOPT_CONFIG`] says, if there is one, in the form of a `quantization_config`.
    pub modelopt: Option<Value>,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        if path.symlink_metadata().is_err() {
            let cure = if folder.join("snapshots").is_dir() {
                "in the Hugging Face cache, a model is one of the folders in snapshots/"
            } else if folder.join("adapter_config.json").exists() {
                "it holds an adapter, which must be merged into its base model first"
            } else {
                "pass the folder of a Hugging Face model"
            };
            refuse!("{} has no {CONFIG}: {cure}", folder.display());
        }
        let root = json::read::<Map<_, _>>(&path, CONFIG_LIMIT_MIB)?.into();
        // A copy that cannot be read is one that no loader reads either.
        let modelopt = json::read::<Value>(&folder.join(MODELOPT_CONFIG), CONFIG_LIMIT_MIB).ok();
        let modelopt = modelopt.and_then(|file| file["quantization"].as_object().cloned());
        let modelopt = modelopt.map(|mut section| {
            section.insert("quant_method".into(), "modelopt".into());
            section.into()
        });
        Ok(Self { root, modelopt })
    }

    /// The values of `key`: the language model's first, then the whole model's.
    fn all(&self, key: &str) -> impl Iterator<Item = &Value> {
        let nested =
            TEXT_SECTIONS.iter().filter_map(move |&name| self.root.pointer(name)?.get(key));
        nested.chain(self.root.get(key)).filter(|value| !value.is_null())
    }

    pub fn size(&self, key: &str) -> Option<usize> {
        self.all(key).find_map(as_size)
    }

    /// The `model_type` of the language model, then that of the whole model.
    pub fn model_types(&self) -> impl Iterator<Item = &str> {
        self.all("model_type").filter_map(Value::as_str)
    }

    /// Whether the model predicts tokens with its embedding, so that no head need be stored.
    pub fn has_tied_head(&self) -> bool {
        let classes = self.all("architectures").filter_map(Value::as_array).flatten();
        let generates = |class: &str| class.contains("LM") || class.ends_with("Generation");
        match self.all("tie_word_embeddings").next() {
            Some(tied) if tied == false => false,
            tied => {
                let mut classes = classes.filter_map(Value::as_str).peekable();
                if classes.peek().is_some() { classes.any(generates) } else { tied.is_some() }
            }
        }
    }

    /// The `model_type` of the whole model.
    pub fn model_type(&self) -> Option<&str> {
        self.root["model_type"].as_str()
    }

    /// The smallest number of experts that the config gives for any part of the model.
    pub fn fewest_experts(&self) -> Option<usize> {
        fn search(value: &Value) -> Option<usize> {
            let counts = value.as_object()?.iter().filter_map(|(key, value)| match value {
                _ if !EXPERT_COUNTS.contains(&key.as_str()) => search(value),
                Value::Array(counts) => counts.iter().filter_map(as_size).min(),
                count => as_size(count),
            });
            counts.min()
        }
        search(&self.root)
    }

    pub fn quantization(&self) -> Option<&Value> {
        let own = QUANTIZATION.iter().find_map(|key| self.all(key).last());
        own.or(self.modelopt.as_ref())
    }

    /// The file's text, with `quantization` in place of any earlier one.
    pub fn text_with(&self, quantization: Option<Value>) -> String {
        let mut config = self.root.clone();
        for name in TEXT_SECTIONS.into_iter().chain([""]) {
            if let Some(Value::Object(section)) = config.pointer_mut(name) {
                section.retain(|key, _| !QUANTIZATION.contains(&key.as_str()));
            }
        }
        if let Some(quantization) = quantization {
            config[QUANTIZATION[0]] = quantization;
        }
        json::to_text(&config)
    }
}

pub fn as_size(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok().filter(|&size| size > 0)
}
