//! Pairs each tensor of a checkpoint with its origin in the source.

use std::collections::{HashMap, HashSet};

use super::structure::Module;
use super::{Fault, FaultKind, Verdict};
use crate::anatomy::experts::{Slice, Stack};
use crate::read::{Model, Source, Stored, Weight, Window};
use crate::scheme::Layout;
use crate::workers::Meter;
use crate::{Distortion, Result, anatomy};

/// The relative error that a change of float type explains.
const RETYPED_LIMIT: f64 = 0.01;

#[derive(Default)]
pub struct Pairing<'a> {
    /// The original weight of each quantized module.
    pub originals: HashMap<&'a str, Weight<'a>>,
    pub kept: Vec<Kept<'a>>,
}

/// A tensor that should still have the source's values.
pub struct Kept<'a> {
    pub copy: &'a Stored,
    original: Original<'a>,
}

/// A tensor of the source, or one expert's slice of it.
struct Original<'a> {
    name: String,
    shape: Vec<usize>,
    /// `None` for a slice, and for a tensor that the source holds quantized.
    stored: Option<&'a Stored>,
    /// `None` for integers.
    values: Option<Weight<'a>>,
}

impl<'a> Pairing<'a> {
    pub fn new(
        source: &'a Source<'a>,
        model: &'a Model,
        modules: &[Module<'a>],
        verdict: &mut Verdict,
    ) -> Result<Self> {
        let quantized = modules.iter().filter(|module| module.is_quantized);
        let quantized: HashMap<_, _> = quantized.map(|module| (module.name, module)).collect();
        let (mut pairing, mut paired) = (Self::default(), HashSet::new());
        for original in originals(source, model, &quantized)? {
            let name = original.name.clone();
            let module_name = name.strip_suffix(".weight").unwrap_or(&name);
            paired.insert(module_name.to_owned());
            let shape = if let Some(module) = quantized.get(module_name) {
                let Some(tensors) = &module.tensors else { continue };
                if tensors.shape.len() > 2 && tensors.scheme.layout != Layout::GptOss {
                    verdict
                        .warnings
                        .push(format!("{module_name} is stacked, and was not compared"));
                    continue;
                } else if tensors.shape == original.shape {
                    pairing.originals.extend(original.values.map(|values| (module.name, values)));
                    continue;
                }
                &tensors.shape
            } else if let Some(copy) = model.get(&name) {
                if copy.shape == original.shape {
                    pairing.kept.push(Kept { copy, original });
                    continue;
                }
                &copy.shape
            } else {
                // Writers drop a tied head, and buffers that loaders compute.
                let is_tied = module_name.ends_with("lm_head") && model.config.has_tied_head();
                if !is_tied && !name.ends_with(".inv_freq") && !name.ends_with(".position_ids") {
                    let message = "is in the source, but missing here";
                    verdict.faults.push(Fault::new(FaultKind::Missing, name, message));
                }
                continue;
            };
            let message =
                format!("has the shape {shape:?}, but {:?} in the source", original.shape);
            verdict.faults.push(Fault::new(FaultKind::Misshapen, name, message));
        }
        for name in quantized.into_keys().filter(|&name| !paired.contains(name)) {
            verdict.faults.push(Fault::new(FaultKind::Unexpected, name, "is not in the source"));
        }
        Ok(pairing)
    }
}

/// The source's tensors, with stacks of experts split wherever the checkpoint has split them.
fn originals<'a>(
    source: &'a Source<'a>,
    model: &Model,
    quantized: &HashMap<&str, &Module>,
) -> Result<Vec<Original<'a>>> {
    let mut originals = Vec::new();
    let hints = anatomy::hints(source.model);
    for tensor in &source.tensors {
        let (name, shape) = (tensor.name.clone(), tensor.shape.clone());
        let module = quantized.get(name.trim_end_matches(".weight"));
        let in_own_layout = |module: &&&Module| {
            module.tensors.as_ref().is_some_and(|t| t.scheme.layout == Layout::GptOss)
        };
        let stack = match Stack::of(tensor) {
            Some(stack) if module.filter(in_own_layout).is_some() => {
                let values = stack.as_linear(source, &hints)?;
                let shape = [values.count].into_iter().chain(values.shape).collect();
                originals.push(Original { name, shape, stored: None, values: Some(values) });
                continue;
            }
            Some(stack) if module.is_none() && model.get(&name).is_none() => stack,
            _ => {
                let stored = (!tensor.is_quantized()).then_some(tensor.stored);
                originals.push(Original { name, shape, stored, values: tensor.values });
                continue;
            }
        };
        let (part, rank) = if stack.is_bias { ("bias", 1) } else { ("weight", 2) };
        originals.extend(stack.split(source, &hints)?.into_iter().map(
            |Slice { module, weight }| {
                let (name, shape) = (format!("{module}.{part}"), weight.shape[..rank].to_vec());
                Original { name, shape, stored: None, values: Some(weight) }
            },
        ));
    }
    Ok(originals)
}

#[derive(Default)]
pub struct Scratch {
    bytes: [Vec<u8>; 2],
    windows: [Window; 2],
}

impl Kept<'_> {
    /// Bytes must be equal, or values close if the type has changed.
    pub fn compare(&self, meter: &Meter, scratch: &mut Scratch) -> Result<Option<Fault>> {
        let Self { copy, original: Original { stored, values, .. } } = *self;
        let same = match (stored, values.zip(Weight::of_floats(copy))) {
            (Some(stored), _) if stored.dtype == copy.dtype => {
                same_bytes([stored, copy], &mut scratch.bytes)?
            }
            (_, Some((original, copy))) => {
                let [first, second] = &mut scratch.windows;
                let errors = original.windows().map(|range| {
                    let original = original.read(range.clone(), first)?;
                    Ok(Distortion::between(original, copy.read(range, second)?, 1.0))
                });
                !errors.sum::<Result<Distortion>>()?.exceeds(RETYPED_LIMIT)
            }
            _ => false,
        };
        meter.advance(copy.bytes)?;
        let message = "is not quantized, yet differs from the source";
        Ok((!same).then(|| Fault::new(FaultKind::Mismatch, &copy.name, message)))
    }
}

fn same_bytes(tensors: [&Stored; 2], buffers: &mut [Vec<u8>; 2]) -> Result<bool> {
    for range in tensors[0].byte_windows() {
        for (tensor, buffer) in tensors.iter().zip(&mut *buffers) {
            buffer.resize(range.len(), 0);
            tensor.read(range.start, buffer)?;
        }
        if buffers[0] != buffers[1] {
            return Ok(false);
        }
    }
    Ok(true)
}
