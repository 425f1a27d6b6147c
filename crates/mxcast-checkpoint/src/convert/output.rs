//! The output's shards. Every tensor's place is fixed first, so threads can write in any order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use mxcast_core::Float;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;
use serde_json::json;

use super::plan::{Plan, Step};
use crate::error::{Attempt, refuse};
use crate::handle::Handle;
use crate::read::{INDEX, INDEX_LIMIT_MIB, SINGLE_SHARD, Stored};
use crate::{Error, Result};

/// Writes are gathered to this size.
const WRITE_SIZE: usize = 1 << 19;

/// A shard is cut before its header outgrows this, since readers hold a header in memory.
const HEADER_SIZE: usize = 16 << 20;

/// Where everything goes. Each shard of the source gives one of the output, or several if it has
/// very many tensors.
pub struct Shards {
    shards: Vec<Shard>,
    /// Each tensor's shard, and its offset after the header.
    places: BTreeMap<String, (usize, u64)>,
}

struct Shard {
    name: String,
    header: Vec<u8>,
    data_size: u64,
}

type Entry = (String, Dtype, Vec<usize>);

impl Shards {
    pub fn new(plan: &Plan) -> Result<Self> {
        let shards: Vec<_> = entries(plan).into_values().flat_map(cut).collect();
        let count = shards.len();
        let mut layout = Self { shards: Vec::new(), places: BTreeMap::new() };
        for (number, entries) in (1..).zip(shards) {
            let name = match count {
                1 => SINGLE_SHARD.to_owned(),
                _ => format!("model-{number:05}-of-{count:05}.safetensors"),
            };
            layout.add_shard(name, entries)?;
        }
        let index_size = layout.places.iter().map(|(name, &(shard, _))| {
            json_size(name) + layout.shards[shard].name.len() + "    : \"\",\n".len()
        });
        if index_size.sum::<usize>() as u64 + 128 > INDEX_LIMIT_MIB << 20 {
            refuse!(
                "the output would have {} tensors, too many for an index: the limit is \
                 {INDEX_LIMIT_MIB} MiB",
                layout.places.len()
            );
        }
        Ok(layout)
    }

    fn add_shard(&mut self, name: String, mut entries: Vec<Entry>) -> Result<()> {
        // With the widest types first, every tensor is aligned.
        entries.sort_by_key(|(_, dtype, _)| Reverse(dtype.bitsize()));
        let (mut tensors, mut end) = (Vec::new(), 0);
        for (name, dtype, shape) in entries {
            if self.places.insert(name.clone(), (self.shards.len(), end as u64)).is_some() {
                refuse!("two of the source's tensors would both become {name}");
            }
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            tensors.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
        }
        let invalid = |error: &dyn ToString| Error::Invalid(error.to_string());
        let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let metadata = Metadata::new(Some(notes), tensors).map_err(|error| invalid(&error))?;
        let mut text = serde_json::to_vec(&metadata).map_err(|error| invalid(&error))?;
        text.resize(text.len().next_multiple_of(8), b' ');
        let header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
        self.shards.push(Shard { name, header, data_size: end as u64 });
        Ok(())
    }

    /// The size of the shards together.
    pub fn size(&self) -> u64 {
        self.shards.iter().map(Shard::size).sum()
    }

    /// Creates the shards at their full size, so that a disk without room says so at once.
    pub fn create(&self, folder: &Path) -> Result<Output<'_>> {
        let create = |shard: &Shard| {
            let path = folder.join(&shard.name);
            let file = File::create_new(&path).or_cannot("create", &path)?;
            match fallocate(&file, FallocateFlags::empty(), 0, shard.size()) {
                Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => {
                    Err(error).or_cannot("write", &path)
                }
                _ => Handle::new(path.clone(), &file, true).or_cannot("create", &path),
            }
        };
        let files = self.shards.iter().map(create).collect::<Result<_>>()?;
        Ok(Output { layout: self, files, index: folder.join(INDEX) })
    }

    fn write_index(&self, path: &Path) -> io::Result<()> {
        #[derive(Serialize)]
        struct Index<'a> {
            metadata: serde_json::Value,
            weight_map: BTreeMap<&'a str, &'a str>,
        }
        let total_size: u64 = self.shards.iter().map(|shard| shard.data_size).sum();
        let places = self.places.iter();
        let weight_map = places.map(|(name, &(shard, _))| (&**name, &*self.shards[shard].name));
        let index =
            Index { metadata: json!({"total_size": total_size}), weight_map: weight_map.collect() };
        fs::write(path, serde_json::to_string_pretty(&index)? + "\n")
    }
}

impl Shard {
    fn size(&self) -> u64 {
        self.header.len() as u64 + self.data_size
    }
}

fn json_size(name: &str) -> usize {
    json!(name).to_string().len()
}

/// Divides a shard's tensors so that no header is too large.
fn cut(entries: Vec<Entry>) -> Vec<Vec<Entry>> {
    let (mut shards, mut size) = (Vec::<Vec<_>>::new(), 0);
    for entry in entries {
        // An upper bound: the keys, the type, two offsets and the shape.
        let own = json_size(&entry.0) + 96 + 21 * entry.2.len();
        match shards.last_mut() {
            Some(shard) if size + own <= HEADER_SIZE => shard.push(entry),
            _ => {
                shards.push(vec![entry]);
                size = 0;
            }
        }
        size += own;
    }
    shards
}

/// The tensors that a plan writes, by the shard that they come from.
fn entries(plan: &Plan) -> BTreeMap<usize, Vec<Entry>> {
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    let mut add = |origin: &Stored, name, dtype, shape: &[usize]| {
        shards.entry(origin.shard.number).or_default().push((name, dtype, shape.to_vec()));
    };
    for step in &plan.steps {
        match step {
            Step::Copy(tensor) => add(tensor, tensor.name.clone(), tensor.dtype, &tensor.shape),
            Step::Rewrite { name, shape, float, weight } => {
                let dtype = match float {
                    Float::F32 => Dtype::F32,
                    Float::F16 => Dtype::F16,
                    Float::BF16 => Dtype::BF16,
                };
                add(weight.tensor, name.clone(), dtype, shape);
            }
            Step::Stack { name, shape, weights, .. } => {
                add(weights[0].tensor, name.clone(), Dtype::BF16, shape)
            }
            Step::Cast(scheme, linears) => {
                for linear in linears {
                    let mut add = |ending, dtype, shape: &[usize]| {
                        add(
                            linear.weight.tensor,
                            format!("{}{ending}", linear.module),
                            dtype,
                            shape,
                        );
                    };
                    let mut scales = linear.shape();
                    *scales.last_mut().expect("it is a matrix") /= scheme.format.block_size();
                    add(scheme.data(), scheme.data_dtype(), &scheme.data_shape(&scales));
                    add(scheme.scale(), scheme.scale_dtype(), &scales);
                    let [of_weights, of_inputs] = scheme.global_scales();
                    if scheme.has_global_scale() {
                        add(of_weights, Dtype::F32, scheme.global_scale_shape());
                    }
                    if linear.input_scale.is_some() {
                        add(of_inputs, Dtype::F32, scheme.global_scale_shape());
                    }
                }
            }
        }
    }
    shards
}

/// The shards while they are being filled.
pub struct Output<'a> {
    layout: &'a Shards,
    files: Vec<Handle>,
    index: PathBuf,
}

impl Output<'_> {
    /// A writer for one of the plan's tensors, which gathers bytes in `buffer`.
    pub fn writer<'a>(&'a self, name: &str, buffer: &'a mut Vec<u8>) -> Writer<'a> {
        let (shard, offset) = self.layout.places[name];
        buffer.clear();
        Writer {
            file: &self.files[shard],
            offset: self.layout.shards[shard].header.len() as u64 + offset,
            buffer,
        }
    }

    /// Writes the headers and the index. Until then, no shard is a valid file.
    pub fn finish(self) -> Result<()> {
        for (file, shard) in self.files.iter().zip(&self.layout.shards) {
            file.with(|file| file.write_all_at(&shard.header, 0)).or_cannot("write", &file.path)?;
        }
        self.layout.write_index(&self.index).or_cannot("write", &self.index)
    }
}

/// Writes one tensor from start to end. It must be [flushed](Self::flush).
pub struct Writer<'a> {
    file: &'a Handle,
    offset: u64,
    buffer: &'a mut Vec<u8>,
}

impl Writer<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= WRITE_SIZE { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let (start, len) = (self.offset, self.buffer.len());
        let write = |file: &File| {
            file.write_all_at(self.buffer, start)?;
            // The disk starts on these bytes now, which leaves the final sync little to wait for.
            if len >= WRITE_SIZE / 4 {
                let flags = libc::SYNC_FILE_RANGE_WRITE;
                // SAFETY: the call takes no pointers, and `file` keeps the descriptor open.
                unsafe { libc::sync_file_range(file.as_raw_fd(), start as _, len as _, flags) };
            }
            Ok(())
        };
        self.file.with(write).or_cannot("write", &self.file.path)?;
        self.offset += len as u64;
        self.buffer.clear();
        Ok(())
    }
}
