//! Cases that normalise their rows first.
//!
//! Backends add up a row in any order, so their statistics are held to a bound. The values are then
//! worked out here from the backend's own statistics, and the rest of the call must give exactly
//! what the reference gives for those values with no norm.

use std::fmt;

use mxcast::DType;
use mxcast_core::request::Norm;
use mxcast_core::{Float, NormKind};

use crate::compare::{at_most, same_bytes, sum_tolerance};
use crate::fill::{self, Fill};
use crate::{Buffer, Case, Chooser, Outcome, Placement, Source, Target, Tolerance, Verdict, Views};

/// What is added to the input of a norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    /// Nothing.
    Absent,
    /// A tensor in the first place, and the sum goes to one in the second.
    Apart(Placement, Placement),
    /// A tensor that the sum replaces.
    InPlace(Placement),
}

/// The options of a [`Norm`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Normalizer {
    pub kind: NormKind,
    pub weight_dtype: Float,
    pub bias: bool,
    pub zero_centered: bool,
    pub eps: f32,
    pub residual: Residual,
    /// How many elements the weight, the bias and the statistics are from an aligned address.
    pub shift: usize,
}

/// Mostly near 1, with either sign, and now and then zero or -1.
const WEIGHTS: Fill = Fill("weights", |spot| match spot.noise(1) % 29 {
    0 => 0,
    1 => spot.of(-1.0),
    _ => spot.of(0.75 + 0.5 * spot.normal()),
});

impl Normalizer {
    /// A norm with no bias and no residual.
    pub fn new(kind: NormKind, weight_dtype: Float) -> Self {
        let (bias, zero_centered, residual) = (false, false, Residual::Absent);
        Self { kind, weight_dtype, bias, zero_centered, eps: 1e-6, residual, shift: 0 }
    }

    /// The same kernel with other run-time arguments, for an input of type `dtype`.
    pub(crate) fn varied(self, chooser: &mut Chooser, dtype: Float) -> Self {
        use Placement::{Aligned, Shifted, Transposed, Window};
        let contiguous = chooser.one(&[Aligned, Aligned, Shifted(dtype.bytes()), Shifted(1)]);
        let windows = [Window { start: 64, extra: 64 }, Window { start: 1, extra: 3 }];
        let any =
            chooser.one(&[Aligned, Shifted(dtype.bytes()), windows[0], windows[1], Transposed]);
        let apart = Residual::Apart(any, contiguous);
        Self {
            eps: chooser.one(&[1e-6, 1e-5, 0.25, 0.0]),
            residual: chooser.one(&[Residual::Absent, apart, apart, Residual::InPlace(contiguous)]),
            shift: chooser.one(&[0, 0, 1]),
            ..self
        }
    }

    /// The same with every tensor at an aligned address. A residual's rows may still be apart.
    pub(crate) fn aligned(self) -> Self {
        let residual = match self.residual {
            Residual::Absent => Residual::Absent,
            Residual::Apart(addend, _) => Residual::Apart(addend.aligned(), Placement::Aligned),
            Residual::InPlace(_) => Residual::InPlace(Placement::Aligned),
        };
        Self { residual, shift: 0, ..self }
    }

    /// The tensors of the norm of `source`, but for its `x`.
    pub(crate) fn buffers(&self, source: &Source) -> Vec<Buffer> {
        let (&Source { rows, cols, .. }, dtype) = (source, self.weight_dtype);
        let vector = |name, fill: Fill| {
            Buffer::new(name, dtype.dtype(), &[cols], fill.matrix(1, cols, dtype, cols as u64))
                .placed(Placement::Shifted(self.shift * dtype.bytes()))
        };
        let statistic = |name| {
            let buffer = Buffer::poisoned(name, DType::F32, &[rows]).within(Tolerance::Any);
            buffer.placed(Placement::Shifted(self.shift * size_of::<f32>()))
        };
        let mut buffers = vec![vector("weight", WEIGHTS), statistic("rstd")];
        buffers.extend(self.bias.then(|| vector("bias", fill::TIES)));
        buffers.extend((self.kind == NormKind::Layer).then(|| statistic("mean")));
        let residual = |placement| source.matrix("residual", cols, 2 << 40).placed(placement);
        match self.residual {
            Residual::Absent => {}
            Residual::InPlace(placement) => buffers.push(residual(placement)),
            Residual::Apart(addend, sum) => {
                let out = Buffer::poisoned("residual_out", source.dtype.dtype(), &[rows, cols]);
                buffers.extend([residual(addend), out.placed(sum)]);
            }
        }
        buffers
    }

    /// The norm of a call.
    pub fn request<'a>(&self, views: &'a Views) -> Norm<'a> {
        let mut norm = Norm::new(self.kind, views.tensor("weight"), views.tensor("rstd"));
        (norm.bias, norm.mean) = (views.get("bias"), views.get("mean"));
        (norm.zero_centered, norm.eps) = (self.zero_centered, self.eps);
        norm.residual = views.get("residual");
        norm.residual_out = views.get("residual_out").or(norm.residual);
        norm
    }

    /// Holds the statistics that were `found` for `rows` to their values in float64.
    fn judge_statistics(&self, rows: &[&[f32]], found: &Outcome) -> Verdict {
        let (rstd, means) = (found["rstd"].values(), found.get("mean").map(Buffer::values));
        let fault = |index: usize| {
            let (row, rstd) = (rows[index], f64::from(rstd[index]));
            let (count, tolerance) = (row.len() as f64, f64::from(sum_tolerance(row.len())));
            let average = |term: &dyn Fn(f64) -> f64| {
                row.iter().map(|&x| term(f64::from(x))).sum::<f64>() / count
            };
            let (mean, found_mean) = match &means {
                Some(means) => (average(&|x| x), f64::from(means[index])),
                None => (0.0, 0.0),
            };
            let error = (found_mean - mean).abs();
            let is_mean_right = match mean.is_finite() {
                true => error == 0.0 || error <= tolerance * average(&f64::abs) + 1e-44,
                false => !found_mean.is_finite(),
            };
            // Squares overflow and vanish as they do in float32.
            let variance = average(&|x| f64::from(((x - mean) * (x - mean)) as f32));
            let want = variance + f64::from(self.eps);
            // A variance taken about the backend's own mean is larger by the square of its error.
            let is_rstd_right = match want {
                _ if want.is_nan() => rstd.is_nan(),
                f64::INFINITY => rstd == 0.0,
                _ => {
                    rstd > 0.0
                        && (rstd.powi(-2) - want).abs() <= tolerance * want + 1.01 * error * error
                }
            };
            let describe = || {
                let want = want.powf(-0.5);
                format!("[row {index}] mean {mean:e}/{found_mean:e} rstd {want:e}/{rstd:e}")
            };
            (!is_mean_right || !is_rstd_right).then(describe)
        };
        let wrong = (0..rows.len()).filter(|&index| fault(index).is_some());
        at_most(0, "statistics", rows.len(), wrong, |index| fault(index).unwrap_or_default())
    }

    /// `rows` under the statistics that were `found`, as elements of `dtype`.
    fn apply(&self, rows: &[&[f32]], found: &Outcome, dtype: Float) -> Vec<u8> {
        let [rstd, mean, weight, bias] =
            ["rstd", "mean", "weight", "bias"].map(|name| found.get(name).map(Buffer::values));
        let (rstd, weight) = (rstd.unwrap(), weight.unwrap());
        let mut bytes = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            for (col, &x) in row.iter().enumerate() {
                let centred = mean.as_ref().map_or(x, |mean| x - mean[index]);
                let weight = if self.zero_centered { 1.0 + weight[col] } else { weight[col] };
                let scaled = centred * rstd[index] * weight;
                let value = bias.as_ref().map_or(scaled, |bias| scaled + bias[col]);
                bytes.extend(&dtype.narrow(value).to_le_bytes()[..dtype.bytes()]);
            }
        }
        bytes
    }

    /// Makes `case`, which has this norm, answer to `plain`: the same call with no norm.
    pub fn judged_by(self, mut case: Case, plain: Case) -> Case {
        let outputs: Vec<_> = plain.buffers[1..].iter().map(|buffer| buffer.name).collect();
        for buffer in case.buffers.iter_mut().filter(|buffer| outputs.contains(&buffer.name)) {
            buffer.tolerance = Tolerance::Any;
        }
        let audit = move |expected: &Outcome, found: &Outcome| {
            let sums = ["residual_out", "residual", "x"].iter().find_map(|name| expected.get(name));
            let sums = sums.unwrap().values();
            let rows: Vec<_> = sums.chunks(found["weight"].shape[0]).collect();
            let mut buffers = plain.buffers.clone();
            buffers[0].bytes = self.apply(&rows, found, Float::of(buffers[0].dtype).unwrap());
            let expected = plain.observe_on(&buffers, Target::Reference)?;
            self.judge_statistics(&rows, found)?;
            outputs.iter().try_for_each(|&name| {
                let what = format!("{name} {:?}, given its own statistics", found[name].shape);
                same_bytes(&what, &expected[name].bytes, &found[name].bytes)
            })
        };
        case.audited(audit)
    }
}

impl fmt::Display for Normalizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, weight_dtype, eps, residual, shift, .. } = self;
        let bias = if self.bias { " bias" } else { "" };
        let centred = if self.zero_centered { " zero_centered" } else { "" };
        write!(f, "norm={kind}{bias}{centred} eps={eps:e} weight={weight_dtype} (+{shift})")?;
        write!(f, " residual={residual:?}")
    }
}
