//! Finds the faults in a quantized checkpoint that would otherwise show when it is served.

mod against;
mod declared;
mod engines;
mod module;
mod structure;
mod values;

use std::fmt;
use std::path::Path;

use serde::Serialize;

use self::against::Pairing;
use self::declared::Declared;
use crate::read::{Model, Source};
use crate::workers::{self, Meter};
use crate::{Distortion, Layer, Progress, Result, anatomy};

/// What a check found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The formats that the config declares.
    pub formats: Vec<&'static str>,
    /// The layout's name.
    pub layout: &'static str,
    /// Whether the config declares quantized activations.
    pub activations: bool,
    /// Everything that is wrong. A sound checkpoint has none.
    pub faults: Vec<Fault>,
    /// The error of all compared layers together.
    pub error: Option<Distortion>,
    /// The quantized layers whose tensors could be read.
    pub quantized: Vec<Layer>,
    /// What could not be checked, and what is doubtful.
    pub warnings: Vec<String>,
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// Its class.
    pub kind: FaultKind,
    /// The tensor, module or file.
    pub name: String,
    /// What is wrong with it.
    pub message: String,
}

/// The classes of faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FaultKind {
    /// The config contradicts itself.
    Config,
    /// The index and the shards disagree.
    Index,
    /// A tensor is missing.
    Missing,
    /// A tensor has the wrong type or shape.
    Misshapen,
    /// A tensor has no place in the format, or no origin in the source.
    Unexpected,
    /// A value is NaN, a scale is out of range, or weights are zeros that should not be.
    BadValue,
    /// Layers that engines fuse differ in their global scale or format.
    Siblings,
    /// The config asks for an activation scale that is not there.
    ActivationScale,
    /// `ignore` and `targets` do not tell which layers are quantized.
    IgnoreList,
    /// Engines cannot load a module in the form that it has.
    Unloadable,
    /// Values are further from the source than rounding explains.
    Mismatch,
}

impl Fault {
    fn new(kind: FaultKind, name: impl Into<String>, message: impl Into<String>) -> Self {
        Self { kind, name: name.into(), message: message.into() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.message)
    }
}

/// Checks the checkpoint in `folder`, and compares it with the model in `against`.
///
/// An error means that the check could not be made; faults are in the verdict.
pub fn check(folder: &Path, against: Option<&Path>, progress: Progress) -> Result<Verdict> {
    let model = Model::open(folder)?;
    let original = against.map(Model::open).transpose()?;
    let source = original.as_ref().map(Source::new).transpose()?;
    let (mut verdict, hints) = (Verdict::default(), anatomy::hints(&model));
    let declared = Declared::read(&model, &mut verdict)?;
    let modules = structure::check(&model, &hints, &declared, &mut verdict)?;
    engines::check(&model, &hints, &declared, &modules, &mut verdict)?;
    let pairing = match &source {
        Some(source) => Pairing::new(source, &model, &modules, &mut verdict)?,
        None => Pairing::default(),
    };

    let quantized: Vec<_> = modules.iter().filter_map(|module| module.tensors.as_ref()).collect();
    let floats: Vec<_> = model.tensors.iter().filter(|t| values::has_rule_for_floats(t)).collect();
    let data = quantized.iter().map(|tensors| tensors.data);
    let read = data.chain(floats.iter().copied()).chain(pairing.kept.iter().map(|kept| kept.copy));
    let meter = Meter::new(read.map(|tensor| tensor.bytes as u64).sum(), progress);
    let original = |tensors: &&module::Tensors| pairing.originals.get(tensors.module);
    let scans = workers::map(&quantized, |own, scratch| own.scan(original(own), &meter, scratch))?;
    let originals: Vec<_> = quantized.iter().map(original).collect();
    values::compare_with_peers(&quantized, &scans, &originals, &mut verdict)?;
    for scan in scans {
        verdict.quantized.push(scan.layer);
        verdict.faults.extend(scan.faults);
        verdict.warnings.extend(scan.warning);
    }
    values::check_floats(&floats, &hints, &declared, &meter, &mut verdict)?;
    let changed = workers::map(&pairing.kept, |kept, scratch| kept.compare(&meter, scratch))?;
    verdict.faults.extend(changed.into_iter().flatten());

    verdict.faults.sort_unstable();
    let errors = verdict.quantized.iter().filter_map(|layer| layer.error);
    verdict.error = source.is_some().then(|| errors.sum());
    Ok(verdict)
}
