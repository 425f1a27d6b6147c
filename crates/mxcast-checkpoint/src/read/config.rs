//! A model's `config.json`.

use std::path::Path;

use serde_json::{Map, Value};

use super::json;
use crate::Result;
use crate::error::refuse;

pub const CONFIG: &str = "config.json";
const LIMIT_MIB: u64 = 16;

const QUANTIZATION: &str = "quantization_config";
/// Where a multimodal model describes its language model.
const TEXT_SECTIONS: [&str; 3] = ["text_config", "llm_config", "language_config"];

pub struct ModelConfig(Map<String, Value>);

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
        json::read(&path, LIMIT_MIB).map(Self)
    }

    /// The values of `key`: the language model's first, then the whole model's.
    fn all(&self, key: &str) -> impl Iterator<Item = &Value> {
        let nested = TEXT_SECTIONS.iter().filter_map(move |&name| self.0.get(name)?.get(key));
        nested.chain(self.0.get(key)).filter(|value| !value.is_null())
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

    pub fn quantization(&self) -> Option<&Value> {
        self.all(QUANTIZATION).last().or_else(|| self.all("compression_config").last())
    }

    /// The file's text, with `quantization` in place of any earlier one.
    pub fn text_with(&self, quantization: Value) -> String {
        let mut config = self.0.clone();
        for name in TEXT_SECTIONS {
            if let Some(Value::Object(section)) = config.get_mut(name) {
                section.shift_remove(QUANTIZATION);
            }
        }
        config.insert(QUANTIZATION.into(), quantization);
        json::to_text(&config.into())
    }
}

pub fn as_size(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok().filter(|&size| size > 0)
}
