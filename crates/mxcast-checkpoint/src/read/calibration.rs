//! The file that `mxcast calibrate` writes: what each weight of a model is multiplied by.
//!
//! It is a safetensors file. Its metadata has the key `mxcast_calibration`, with a JSON object of
//! the `version` and the `crc32` of all tensors' bytes, in the order of their names. Each weight
//! `W`, named as in a plain checkpoint, has three tensors. `rows` is 1, or a stack's experts.
//!
//! | Tensor | Type | Holds |
//! |---|---|---|
//! | `W.mean_square` | F32 `[rows, inputs]` | the mean square of each input |
//! | `W.amax` | F32 `[rows]` | the largest magnitude of any input |
//! | `W.first_bytes` | U8 `[bytes]` | the start of `W` as the model stores it |

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;
use safetensors::Dtype;
use serde_json::Value;

use super::shard::{Opened, Shard};
use super::{Source, Stored};
use crate::Result;
use crate::error::refuse;

const KEY: &str = "mxcast_calibration";
const VERSION: u64 = 1;
const AGAIN: &str = "run `mxcast calibrate` again";

pub struct Calibration {
    pub path: PathBuf,
    /// By the name of the weight.
    inputs: HashMap<String, Inputs>,
}

/// The statistics of one weight's inputs.
pub struct Inputs {
    mean_squares: Stored,
    /// One for each row.
    pub amaxes: Vec<f32>,
}

impl Calibration {
    /// Opens the file, if it is whole and was made from `source`.
    pub fn open(path: &Path, source: &Source) -> Result<Self> {
        let name = path.display();
        if matches!(path.try_exists(), Ok(false)) {
            refuse!("{name} does not exist: `mxcast calibrate SRC -o {name}` writes a calibration");
        }
        let Opened { mut tensors, notes, .. } = Shard::open(0, path.to_owned(), AGAIN)?;
        let Some(note) = notes.get(KEY) else {
            refuse!("{name} is not a calibration: pass a file that `mxcast calibrate` wrote");
        };
        let note: Value = serde_json::from_str(note).unwrap_or_default();
        match note["version"].as_u64() {
            Some(VERSION) => {}
            Some(version @ VERSION..) => refuse!(
                "{name} has version {version} of the format, and this mxcast reads version \
                 {VERSION}: upgrade it, or {AGAIN}"
            ),
            _ => refuse!("{name} is damaged: it has no version; {AGAIN}"),
        }
        tensors.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        if note["crc32"] != checksum(&tensors)? {
            refuse!("{name} is damaged: its contents do not match its checksum; {AGAIN}");
        }

        let weights = tensors.iter().map(|tensor| tensor.module_and_part().0.to_owned());
        let weights: BTreeSet<_> = weights.collect();
        let mut tensors: HashMap<_, _> = tensors.into_iter().map(|t| (t.name.clone(), t)).collect();
        let mut inputs = HashMap::new();
        for weight in weights {
            let parts = ["mean_square", "amax", "first_bytes"];
            let parts = parts.map(|part| tensors.remove(&format!("{weight}.{part}")));
            let Some((own, first_bytes)) = Inputs::read(parts)? else {
                refuse!("{name} is damaged: its statistics for {weight} are not valid; {AGAIN}");
            };
            if let Some(difference) = difference(source, &weight, &first_bytes)? {
                let model = source.model.folder.display();
                refuse!(
                    "{name} was made from another model: {model} {difference}. Run `mxcast \
                     calibrate` on the model that you convert"
                );
            }
            inputs.insert(weight, own);
        }
        Ok(Self { path: path.to_owned(), inputs })
    }

    pub fn get(&self, weight: &str) -> Option<&Inputs> {
        self.inputs.get(weight)
    }
}

impl Inputs {
    /// The statistics and the weight's first bytes, if the three tensors are there and valid.
    fn read(parts: [Option<Stored>; 3]) -> Result<Option<(Self, Vec<u8>)>> {
        let [Some(mean_squares), Some(amaxes), Some(first_bytes)] = parts else { return Ok(None) };
        let dtypes = [&mean_squares, &amaxes, &first_bytes].map(|tensor| tensor.dtype);
        let fits = dtypes == [Dtype::F32, Dtype::F32, Dtype::U8]
            && matches!(mean_squares.shape[..], [rows, inputs] if inputs > 0 && amaxes.shape == [rows]);
        if !fits {
            return Ok(None);
        }
        let (mut own, mut row) =
            (Self { amaxes: vec![0.0; amaxes.len()], mean_squares }, Vec::new());
        amaxes.read(0, cast_slice_mut(&mut own.amaxes))?;
        for (index, amax) in own.amaxes.iter().enumerate() {
            own.read_mean_squares(index, &mut row)?;
            if !row.iter().chain([amax]).all(|value| value.is_finite() && *value > 0.0) {
                return Ok(None);
            }
        }
        let mut bytes = vec![0; first_bytes.bytes];
        first_bytes.read(0, &mut bytes)?;
        Ok(Some((own, bytes)))
    }

    /// The rows and the inputs.
    pub fn shape(&self) -> [usize; 2] {
        [self.amaxes.len(), self.mean_squares.shape[1]]
    }

    pub fn read_mean_squares(&self, row: usize, into: &mut Vec<f32>) -> Result<()> {
        into.resize(self.mean_squares.shape[1], 0.0);
        self.mean_squares.read(row * size_of_val(&into[..]), cast_slice_mut(into))
    }
}

fn checksum(tensors: &[Stored]) -> Result<u32> {
    let (mut hasher, mut bytes) = (crc32fast::Hasher::new(), Vec::new());
    for tensor in tensors {
        for range in tensor.byte_windows() {
            bytes.resize(range.len(), 0);
            tensor.read(range.start, &mut bytes)?;
            hasher.update(&bytes);
        }
    }
    Ok(hasher.finalize())
}

/// How `source` differs from the model whose `weight` began with these bytes.
fn difference(source: &Source, weight: &str, first_bytes: &[u8]) -> Result<Option<String>> {
    let Some(tensor) = source.get(weight) else { return Ok(Some(format!("has no {weight}"))) };
    let mut own = vec![0; first_bytes.len().min(tensor.stored.bytes)];
    tensor.stored.read(0, &mut own)?;
    Ok((own != first_bytes).then(|| format!("has other values in {weight}")))
}
