//! Carries out a plan: reads, casts, measures and writes each window in turn.

use std::iter::zip;
use std::ops::Range;

use mxcast::Recipe;
use mxcast_core::Float;

use super::Options;
use super::output::Output;
use super::plan::{Linear, Plan, Step};
use super::rounding::Rounding;
use crate::codec::Codes;
use crate::error::refuse;
use crate::read::{self, Stored, Weight, Window};
use crate::scheme::Scheme;
use crate::workers::{self, Meter};
use crate::{Distortion, Progress, Result};

/// Runs the steps, and gives the error of each of [`Plan::linears`].
pub fn run(
    plan: &Plan,
    options: &Options,
    output: &Output,
    progress: Progress,
) -> Result<Vec<Distortion>> {
    let total = plan.steps.iter().map(|step| step.source_bytes() as u64).sum();
    let job = Job { output, meter: Meter::new(total, progress) };
    let errors = workers::map(&plan.steps, |step, scratch| match step {
        Step::Copy(tensor) => job.copy(tensor, scratch).map(|()| Vec::new()),
        Step::Rewrite { name, float, weight, .. } => {
            job.rewrite(name, *float, weight, scratch).map(|()| Vec::new())
        }
        Step::Stack { name, across, weights, .. } => {
            job.stack(name, *across, weights, scratch).map(|()| Vec::new())
        }
        Step::Cast(scheme, linears) => {
            let recipe = options.recipe(scheme.format)?;
            let rounding = Rounding::of(linears, &recipe, || job.shared_amax(linears, scratch))?;
            linears
                .iter()
                .map(|linear| job.cast(linear, (scheme, &recipe), rounding, scratch))
                .collect()
        }
    })?;
    Ok(errors.concat())
}

/// How many elements of each matrix are read at once to make a stack.
const STACK_WINDOW: usize = 1 << 19;

/// A weighted search needs whole rows, and the CPU casts this many side by side.
const ROWS_AT_ONCE: usize = 16;

struct Job<'a> {
    output: &'a Output<'a>,
    meter: Meter<'a>,
}

#[derive(Default)]
struct Scratch {
    window: Window,
    codes: Codes,
    importance: Vec<f32>,
    bytes: Vec<u8>,
    pending: [Vec<u8>; 2],
}

impl Job<'_> {
    fn copy(&self, tensor: &Stored, scratch: &mut Scratch) -> Result<()> {
        let Scratch { bytes, pending: [pending, _], .. } = scratch;
        let float = tensor.float().filter(|_| tensor.is_parameter());
        let mut writer = self.output.writer(&tensor.name, pending);
        for range in tensor.byte_windows() {
            bytes.resize(range.len(), 0);
            tensor.read(range.start, bytes)?;
            if float.is_some_and(|float| !all_finite(bytes, float)) {
                return not_finite(tensor);
            }
            writer.write(bytes)?;
            self.meter.advance(range.len())?;
        }
        writer.flush()
    }

    fn rewrite(&self, name: &str, to: Float, weight: &Weight, scratch: &mut Scratch) -> Result<()> {
        let Scratch { window, bytes, pending: [pending, _], .. } = scratch;
        let mut writer = self.output.writer(name, pending);
        for range in weight.windows() {
            bytes.clear();
            self.narrow(weight, range, to, window, bytes)?;
            writer.write(bytes)?;
        }
        writer.flush()
    }

    fn stack(
        &self,
        name: &str,
        across: usize,
        weights: &[Weight],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Scratch { window, bytes, pending: [pending, _], .. } = scratch;
        let mut writer = self.output.writer(name, pending);
        let [_, cols] = weights[0].shape;
        for side_by_side in weights.chunks(across) {
            for range in workers::windows(weights[0].len(), STACK_WINDOW.next_multiple_of(cols)) {
                bytes.clear();
                for weight in side_by_side {
                    self.narrow(weight, range.clone(), Float::BF16, window, bytes)?;
                }
                let (each, row) = (bytes.len() / across, cols * Float::BF16.bytes());
                for start in (0..each).step_by(row) {
                    bytes.chunks(each).try_for_each(|rows| writer.write(&rows[start..][..row]))?;
                }
            }
        }
        writer.flush()
    }

    /// Appends a range of a weight's values to `bytes`, as floats of the type `to`.
    fn narrow(
        &self,
        weight: &Weight,
        range: Range<usize>,
        to: Float,
        window: &mut Window,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let (start, values) = (bytes.len(), weight.read(range, window)?);
        bytes.extend(
            values.iter().flat_map(|&v| to.narrow(v).to_le_bytes().into_iter().take(to.bytes())),
        );
        if !all_finite(&bytes[start..], to) {
            return not_finite(weight.tensor);
        }
        self.meter.advance(weight.stored_bytes(values.len()))
    }

    /// NVFP4's first pass. The cast follows at once, and finds the weights in the page cache.
    fn shared_amax(&self, linears: &[Linear], scratch: &mut Scratch) -> Result<f32> {
        let mut amax = 0.0;
        for Linear { weight, .. } in linears {
            for range in weight.windows() {
                amax = weight.amax(range, &mut scratch.window)?.max(amax);
                self.meter.advance(0)?;
            }
        }
        Ok(amax)
    }

    fn cast(
        &self,
        Linear { module, weight, calibrated, input_scale, .. }: &Linear,
        (scheme, recipe): (&Scheme, &Recipe),
        rounding: Rounding,
        scratch: &mut Scratch,
    ) -> Result<Distortion> {
        let Scratch { window, codes, importance, pending: [first, second], .. } = scratch;
        let writer = |ending, buffer| self.output.writer(&format!("{module}{ending}"), buffer);
        let (mut data, mut scales) = (writer(scheme.data(), first), writer(scheme.scale(), second));
        let global_scale = rounding.global_scale(recipe).map(|scale| scale.stored_by(scheme));
        let mut error = Distortion::default();
        let step = if calibrated.is_some() { ROWS_AT_ONCE * weight.shape[1] } else { 1 };
        for range in weight.windows_in_steps_of(step) {
            if let Some(calibrated) = calibrated
                && range.start.is_multiple_of(weight.matrix_len())
            {
                calibrated.read_importance(range.start / weight.matrix_len(), importance)?;
            }
            let values = weight.read(range.clone(), window)?;
            let importance = calibrated.map(|_| &importance[..]);
            rounding.encode((weight, range), values, recipe, importance, codes)?;
            error += codes.distortion(values, scheme.format, global_scale)?;
            if !error.original_is_finite() {
                return not_finite(weight.tensor);
            }
            data.write(&codes.data)?;
            scales.write(&codes.scales)?;
            self.meter.advance(weight.stored_bytes(values.len()))?;
        }
        data.flush()?;
        scales.flush()?;
        for (ending, scale) in zip(scheme.global_scales(), [global_scale, *input_scale]) {
            let Some(scale) = scale else { continue };
            let mut writer = self.output.writer(&format!("{module}{ending}"), first);
            writer.write(&scale.stored_by(scheme).value.to_le_bytes())?;
            writer.flush()?;
        }
        Ok(error)
    }
}

fn all_finite(bytes: &[u8], float: Float) -> bool {
    read::amax(bytes, float).is_finite()
}

fn not_finite<T>(tensor: &Stored) -> Result<T> {
    refuse!(
        "{} in {} holds NaN or Inf: download the model again, or use an earlier checkpoint",
        tensor.name,
        tensor.shard.path().display()
    )
}
