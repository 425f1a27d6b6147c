//! What a conversion knows of the layers' inputs: which columns matter, and how large they get.

use std::collections::HashMap;

use mxcast::{Format, Recipe};
use mxcast_layers::{bank_of, leaf};

use super::plan::{Linear, Plan, Step};
use crate::error::refuse;
use crate::read::{Calibration, Inputs, Source, Weight, Window};
use crate::scheme::{GlobalScale, Layout, Scheme};
use crate::{Result, codec};

/// A layer's share of a calibration.
#[derive(Clone, Copy)]
pub struct Calibrated<'a> {
    inputs: &'a Inputs,
    /// The row of its first matrix.
    row: usize,
}

impl<'a> Calibrated<'a> {
    fn find(calibration: &'a Calibration, linear: &Linear) -> Result<Option<Self>> {
        let Linear { module, weight, tensor, .. } = linear;
        let Some(inputs) = calibration.get(&tensor.name) else { return Ok(None) };
        let experts = if let [experts, _, _] = tensor.shape[..] { experts } else { 1 };
        if inputs.shape() != [experts, weight.shape[1]] {
            refuse!(
                "{} was made from another model: its statistics for {} have the shape {:?}, and \
                 not [{experts}, {}]",
                calibration.path.display(),
                tensor.name,
                inputs.shape(),
                weight.shape[1]
            );
        }
        let row = expert_of(module).filter(|_| experts > 1).unwrap_or(0);
        Ok(Some(Self { inputs, row }))
    }

    /// The importance of each column of one of the layer's matrices.
    pub fn read_importance(self, matrix: usize, into: &mut Vec<f32>) -> Result<()> {
        self.inputs.read_mean_squares(self.row + matrix, into)
    }

    fn input_scale(self) -> GlobalScale {
        let value = codec::gain(&Recipe::new(Format::Nvfp4), self.inputs.amaxes[self.row]);
        GlobalScale { value, divides: true }
    }
}

fn expert_of(module: &str) -> Option<usize> {
    module[bank_of(module)?.len()..].split('.').nth(1)?.parse().ok()
}

/// Gives each layer its statistics, and warns of those that have none.
pub fn calibrate<'a>(plan: &mut Plan<'a>, calibration: &'a Calibration) -> Result<()> {
    for linear in groups(plan).flatten() {
        linear.calibrated = Calibrated::find(calibration, linear)?;
    }
    let lacking = || plan.linears().filter(|linear| linear.calibrated.is_none());
    if let Some(first) = lacking().map(|linear| &linear.module).min() {
        let warning = format!(
            "{} has no statistics for {} of the layers, such as {first}: their search treats all \
             columns alike",
            calibration.path.display(),
            lacking().count()
        );
        plan.warnings.push(warning);
    }
    Ok(())
}

/// Gives each layer the NVFP4 global scale of its input.
///
/// An engine casts one input for the layers that it fuses, and for one projection of all the
/// experts of a layer. So these share the scale that suits the largest amax among them. That also
/// keeps an expert that saw few tokens from clipping, and costs no precision to speak of.
pub fn scale(plan: &mut Plan, source: &Source, is_calibrated: bool) -> Result<()> {
    let mut widest = HashMap::<String, GlobalScale>::new();
    for group in groups(plan) {
        for linear in &*group {
            let own = match linear.calibrated {
                Some(calibrated) => Some(calibrated.input_scale()),
                None => stored_scale(source, linear)?,
            };
            let Some(own) = own else { return no_scale(&linear.module, is_calibrated) };
            let shared = widest.entry(sharing_key(group)).or_insert(own);
            if own.factor() > shared.factor() {
                *shared = own;
            }
        }
    }
    for group in groups(plan) {
        let shared = widest[&sharing_key(group)];
        group.iter_mut().for_each(|linear| linear.input_scale = Some(shared));
    }
    Ok(())
}

/// The groups of layers that share a global scale for their weights.
fn groups<'p, 'a>(plan: &'p mut Plan<'a>) -> impl Iterator<Item = &'p mut Vec<Linear<'a>>> {
    plan.steps.iter_mut().filter_map(|step| match step {
        Step::Cast(_, linears) => Some(linears),
        _ => None,
    })
}

/// The name of a group's first layer, without the number of its expert.
fn sharing_key(group: &[Linear]) -> String {
    let first = &group[0].module;
    bank_of(first).map_or_else(|| first.clone(), |bank| format!("{bank}.{}", leaf(first)))
}

/// The scale that an NVFP4 source has for a layer's input, in either layout.
fn stored_scale(source: &Source, linear: &Linear) -> Result<Option<GlobalScale>> {
    // An FP8 source has an `input_scale` too, which means something else.
    let Some(format @ Format::Nvfp4) = linear.weight.fp4_format() else { return Ok(None) };
    for layout in [Layout::CompressedTensors, Layout::ModelOpt] {
        let scheme = Scheme { layout, format };
        let tensor = source.model.get(&format!("{}{}", linear.module, scheme.global_scales()[1]));
        if let Some(stored) = tensor.and_then(Weight::of_floats).filter(|stored| stored.len() == 1)
        {
            let value = stored.read(0..1, &mut Window::default())?[0];
            let scale = GlobalScale { value, divides: scheme.global_scale_divides() };
            return Ok((value.is_normal() && value > 0.0).then_some(scale));
        }
    }
    Ok(None)
}

fn no_scale<T>(module: &str, is_calibrated: bool) -> Result<T> {
    if is_calibrated {
        refuse!(
            "--activations needs the amax of each layer's input, and the calibration has none for \
             {module}: pass --ignore for such layers, or leave out --activations"
        );
    }
    refuse!(
        "--activations in nvfp4 needs the amax of each layer's input: run `mxcast calibrate SRC -o \
         FILE` and add --calibration FILE, or choose an MX --format, which needs none"
    )
}
