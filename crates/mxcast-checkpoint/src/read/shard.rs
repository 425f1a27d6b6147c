//! One safetensors file, and the tensors in it.

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mxcast_core::Float;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::file;
use crate::error::{Attempt, refuse};
use crate::handle::Handle;
use crate::{Result, workers};

/// The limit of the safetensors format itself.
const HEADER_LIMIT_MB: u64 = 100;

pub struct Shard {
    /// Its place among the model's shards.
    pub number: usize,
    pub size: u64,
    file: Handle,
}

/// A tensor in a shard. Its shape agrees with its size, and its bytes lie within the file.
pub struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
    pub shard: Arc<Shard>,
    start: u64,
}

pub struct Opened {
    pub shard: Arc<Shard>,
    pub tensors: Vec<Stored>,
    /// The header's metadata.
    pub notes: HashMap<String, String>,
}

impl Shard {
    /// Reads the header. `cure` tells the user what to do about a damaged file.
    pub fn open(number: usize, path: PathBuf, cure: &str) -> Result<Opened> {
        let (file, size) = file::open(&path)?;
        let file = Handle::new(path.clone(), &file, false).or_cannot("read", &path)?;
        let shard = Arc::new(Self { number, size, file });
        let (header, data_start) = shard.header(cure)?;
        let tensors = header.tensors().into_iter().map(|(name, info)| Stored {
            name,
            dtype: info.dtype,
            shape: info.shape.clone(),
            bytes: info.data_offsets.1 - info.data_offsets.0,
            shard: shard.clone(),
            start: data_start + info.data_offsets.0 as u64,
        });
        let tensors = tensors.collect();
        Ok(Opened { shard, tensors, notes: header.metadata().clone().unwrap_or_default() })
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// The header, and where the data starts.
    fn header(&self, cure: &str) -> Result<(Metadata, u64)> {
        let (name, size) = (self.path().display(), self.size);
        let at_least = |needed: u64| match size < needed {
            true => refuse!("{name} is truncated: it has {size} bytes of {needed}; {cure}"),
            false => Ok(needed),
        };
        let mut length = [0; 8];
        at_least(8)?;
        self.read(0, &mut length)?;
        let length = u64::from_le_bytes(length);
        if length > HEADER_LIMIT_MB * 1_000_000 {
            refuse!(
                "{name} claims a header of {length} bytes, and the limit is {HEADER_LIMIT_MB} \
                 MB: it is damaged or not a safetensors file; {cure}"
            );
        }
        let data_start = at_least(8 + length)?;
        let mut text = vec![0; length as usize];
        self.read(8, &mut text)?;
        let header: Metadata = match serde_json::from_slice(&text) {
            Ok(header) => header,
            Err(error) => refuse!("{name} has a damaged header: {error}; {cure}"),
        };
        let end = at_least(data_start.saturating_add(header.data_len() as u64))?;
        if size > end {
            refuse!("{name} is damaged: {} bytes follow its last tensor; {cure}", size - end);
        }
        Ok((header, data_start))
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.file.with(|file| file.read_exact_at(into, offset)).or_cannot("read", self.path())
    }
}

impl Stored {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes * 8 / self.dtype.bitsize()
    }

    /// The name's two halves: the module, and the tensor's part in it.
    pub fn module_and_part(&self) -> (&str, &str) {
        self.name.rsplit_once('.').unwrap_or(("", &self.name))
    }

    /// The type, if it is one that is cast as it is.
    pub fn float(&self) -> Option<Float> {
        match self.dtype {
            Dtype::F32 => Some(Float::F32),
            Dtype::F16 => Some(Float::F16),
            Dtype::BF16 => Some(Float::BF16),
            _ => None,
        }
    }

    /// Whether it is a weight or a bias. These must be finite, unlike masks and clipping bounds.
    pub fn is_parameter(&self) -> bool {
        let (module, part) = self.module_and_part();
        let is_stack =
            module.ends_with(".experts") && part.trim_end_matches("_bias").ends_with("_proj");
        is_stack || matches!(part, "weight" | "bias")
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
    }

    /// Ranges of bytes that are small enough to hold, and never cut an element.
    pub fn byte_windows(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        workers::windows(self.bytes, 1 << 18)
    }

    /// Fills `into` from the tensor's byte `offset` on.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        assert!(offset + into.len() <= self.bytes, "a read past the end of {}", self.name);
        self.shard.read(self.start + offset as u64, into)
    }
}
