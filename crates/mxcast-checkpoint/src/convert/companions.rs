//! The files that go with the weights: the tokenizer, generation settings, code, the licence.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::Attempt;
use crate::read::{CONFIG, INDEX, Model, file};

/// Weights in any format, what describes them, and unfinished downloads would contradict the new
/// weights.
#[rustfmt::skip]
const STALE_ENDINGS: &[&str] = &[
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5",
    ".msgpack", ".ot", ".tflite", ".nemo", ".index.json", "quant_config.json",
    "quantize_config.json", "quantization_config.json", "adapter_config.json", "recipe.yaml",
    ".part", ".partial", ".incomplete", ".crdownload", ".download", ".aria2", ".tmp", ".lock",
];
/// What loaders read. A model is of no use without these, so one that is damaged is an error.
const NEEDED_ENDINGS: &[&str] =
    &[".json", ".model", ".txt", ".tiktoken", ".jinja", ".py", ".spm", ".safetensors", ".bin"];
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

pub struct Companions {
    folder: PathBuf,
    /// Paths within the folder.
    pub copied: Vec<String>,
    pub not_copied: Vec<String>,
    /// Why files that no loader needs, such as pictures, could not be copied.
    pub warnings: Vec<String>,
}

impl Companions {
    pub fn find(model: &Model) -> Result<Self> {
        let (mut copied, mut not_copied) = (Vec::new(), Vec::new());
        let shards: HashSet<_> = model.shards.iter().map(|shard| shard.path()).collect();
        let is_stale = |name: &str| {
            STALE_ENDINGS.iter().any(|end| name.ends_with(end))
                || (name.contains(".safetensors.") && !name.ends_with(".json"))
        };
        for name in file::list(&model.folder)? {
            let path = model.folder.join(&name);
            // The numbered folders are the pooling and dense stages of sentence-transformers.
            let is_stage = name.split_once('_').is_some_and(|(n, _)| n.parse::<u8>().is_ok());
            if name == CONFIG || name == INDEX || shards.contains(&*path) {
                continue;
            } else if path.is_dir() && (is_stage || name == "additional_chat_templates") {
                let files = file::list(&path)?.into_iter().filter(|f| !path.join(f).is_dir());
                copied.extend(files.map(|file| format!("{name}/{file}")));
            } else if path.is_dir() || is_stale(&name) {
                not_copied.push(name);
            } else {
                copied.push(name);
            }
        }
        let (folder, warnings) = (model.folder.clone(), Vec::new());
        let mut companions = Self { folder, copied: Vec::new(), not_copied, warnings };
        for name in copied {
            let is_needed =
                name.contains("tokenizer") || NEEDED_ENDINGS.iter().any(|e| name.ends_with(e));
            match file::open(&model.folder.join(&name)) {
                Ok(_) => companions.copied.push(name),
                Err(error) if is_needed => return Err(error),
                Err(error) => {
                    companions.warnings.push(format!("{name} was left out, since {error}"));
                    companions.not_copied.push(name);
                }
            }
        }
        companions.not_copied.sort_unstable();
        Ok(companions)
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.copied.iter().map(|name| self.folder.join(name))
    }

    /// Copies contents, so links become files and a read-only cache gives writable ones.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        for (name, from) in self.copied.iter().zip(self.paths()) {
            let (mut original, _) = file::open(&from)?;
            // Python's JSON parser rejects the mark.
            if name.ends_with(".json") && file::starts_with(&original, BYTE_ORDER_MARK) {
                let start = SeekFrom::Start(BYTE_ORDER_MARK.len() as u64);
                original.seek(start).or_cannot("read", &from)?;
            }
            let to = folder.join(name);
            fs::create_dir_all(to.parent().unwrap_or(folder))
                .and_then(|()| io::copy(&mut original, &mut File::create_new(&to)?))
                .or_cannot("write", &to)?;
        }
        Ok(())
    }
}
