//! A model's folder: its config, and the tensors of all its shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::shard::Shard;
use super::{ModelConfig, Stored, file, json};
use crate::Result;
use crate::error::refuse;

pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_SHARD: &str = "model.safetensors";
pub const INDEX_LIMIT_MIB: u64 = 128;

pub struct Model {
    pub folder: PathBuf,
    pub config: ModelConfig,
    pub shards: Vec<Arc<Shard>>,
    /// Sorted by name.
    pub tensors: Vec<Stored>,
    /// What the index lists in a shard that does not hold it: the tensor, then the shard.
    pub absent: Vec<(String, String)>,
    /// The tensors that the index leaves out.
    pub unlisted: Vec<String>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Model {
    pub fn open(folder: &Path) -> Result<Self> {
        let name = folder.display();
        if folder.is_file() {
            refuse!("{name} is a file: pass the folder that holds the model's config.json");
        } else if matches!(folder.try_exists(), Ok(false)) {
            refuse!(
                "{name} does not exist: pass a model's folder (for a model on the Hugging Face \
                 Hub, `hf download NAME` fetches it and prints the folder)"
            );
        }
        let files = file::list(folder)?;
        let config = ModelConfig::read(folder)?;
        let index = Index::read(folder, &files)?;
        let names = index.as_ref().map_or([SINGLE_SHARD].into(), Index::shards);

        let (mut shards, mut tensors) = (Vec::new(), Vec::new());
        for (number, name) in names.into_iter().enumerate() {
            let opened = Shard::open(number, folder.join(name), "download it again")?;
            shards.push(opened.shard);
            tensors.extend(opened.tensors);
        }
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name) {
            let [first, second] = [0, 1].map(|index| pair[index].shard.path().display());
            refuse!("{} is in both {first} and {second}: download the model again", pair[0].name);
        }
        let (folder, absent, unlisted) = (folder.to_owned(), Vec::new(), Vec::new());
        let mut model = Self { folder, config, shards, tensors, absent, unlisted };
        if let Some(index) = index {
            model.compare_with(index);
        }
        Ok(model)
    }

    fn compare_with(&mut self, Index { weight_map }: Index) {
        let names = self.tensors.iter().map(|tensor| &tensor.name);
        self.unlisted = names.filter(|&name| !weight_map.contains_key(name)).cloned().collect();
        let is_absent = |(name, shard): &(String, String)| {
            self.get(name).is_none_or(|tensor| tensor.shard.path() != self.folder.join(shard))
        };
        self.absent = weight_map.into_iter().filter(is_absent).collect();
    }

    pub fn get(&self, name: &str) -> Option<&Stored> {
        let index = self.tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name));
        index.ok().map(|index| &self.tensors[index])
    }

    /// The tensor called `part` in `module`.
    pub fn part(&self, module: &str, part: &str) -> Option<&Stored> {
        self.get(&format!("{module}.{part}"))
    }

    /// The size of the shards together.
    pub fn size(&self) -> u64 {
        self.shards.iter().map(|shard| shard.size).sum()
    }
}

impl Index {
    /// The index, or `None` for a model in a single file.
    fn read(folder: &Path, files: &[String]) -> Result<Option<Self>> {
        let has = |name| files.iter().any(|file| file == name);
        if !has(INDEX) {
            return if has(SINGLE_SHARD) { Ok(None) } else { no_weights(folder, files) };
        }
        let path = folder.join(INDEX);
        let index: Self = json::read(&path, INDEX_LIMIT_MIB)?;
        let shards = index.shards();
        let stays_inside = |name: &str| {
            let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            Path::new(name).components().all(is_plain)
        };
        if let Some(name) = shards.iter().find(|name| !stays_inside(name)) {
            refuse!("{} names the shard {name:?}, which is outside its folder", path.display());
        }
        // As in transformers, a single file wins over an index left by an earlier save.
        let is_stale = has(SINGLE_SHARD) && !shards.contains(SINGLE_SHARD);
        Ok((!is_stale).then_some(index))
    }

    fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

fn no_weights<T>(folder: &Path, files: &[String]) -> Result<T> {
    let folder = folder.display();
    let with = |endings: &[&str]| files.iter().find(|f| endings.iter().any(|e| f.ends_with(e)));
    if let Some(file) = with(&[".safetensors"]) {
        refuse!(
            "{folder} has {file}, but neither {SINGLE_SHARD} nor {INDEX}: download the index \
             too, or give a lone file that name"
        );
    } else if let Some(file) = with(&[".bin", ".pt", ".pth"]) {
        refuse!(
            "{folder} has only pickled weights ({file}), and safetensors are needed: load the \
             model in transformers and call save_pretrained"
        );
    }
    refuse!("{folder} has no weights: download {SINGLE_SHARD}, or its shards and {INDEX}")
}
