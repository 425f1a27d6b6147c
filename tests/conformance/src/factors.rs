//! The factors of a case's rows, and the bound on their gradient.

use mxcast_core::Float;
use mxcast_core::reference::activation;

use crate::compare::{CURVE_SLACK, sum_tolerance};
use crate::fill::{self, Fill};
use crate::{Buffer, Placement, Source, Tolerance};

/// The types of a call's row factors, and of their gradient if it is asked for.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Factors {
    pub dtype: Float,
    pub gradient: Option<Float>,
}

/// Like a router's probabilities, but a few are zero or negative.
const PROBABILITIES: Fill = Fill("probabilities", |spot| {
    let size = (spot.noise(1) >> 40) as f32 / (1 << 24) as f32;
    spot.of(match spot.row % 19 {
        3 => 0.0,
        7 | 12 => -size,
        _ => 0.05 + size,
    })
});

impl Factors {
    /// The factors of `source` and their gradient. `inputs` begins with its `x`, and then its `grad`.
    pub(crate) fn buffers(&self, source: &Source, inputs: &[Buffer]) -> Vec<Buffer> {
        let (Self { dtype, gradient }, rows) = (*self, source.rows);
        let fill = if source.fill.0 == fill::SPECIAL.0 { source.fill } else { PROBABILITIES };
        let factors = fill.matrix(rows, 1, dtype, 3 << 40);
        let mut buffers = vec![Buffer::new("row_factors", dtype.dtype(), &[rows], factors)];
        buffers.extend(gradient.map(|dtype| {
            Buffer::poisoned("row_factors_grad", dtype.dtype(), &[rows])
                .within(Tolerance::Close(dtype, slack(source, &inputs[0], &inputs[1])))
        }));
        let shift = usize::from(source.placement != Placement::Aligned);
        let place = |buffer: Buffer| {
            let bytes = shift * buffer.dtype.bits() / 8;
            buffer.placed(Placement::Shifted(bytes))
        };
        buffers.into_iter().map(place).collect()
    }
}

/// How far each row's sum of `grad` times the activation's output may be off.
fn slack(source: &Source, x: &Buffer, grad: &Buffer) -> Vec<f32> {
    let kind = source.activation.expect("a gradient needs an activation");
    let (width, x, grad) = (grad.shape[1], x.values(), grad.values());
    let turn = if source.gate_interleave == 0 { width } else { source.gate_interleave };
    let of_row = |row: usize| {
        let magnitude = |col: usize| {
            let x = &x[row * source.cols + col + col / turn * turn..];
            let gate = if kind.is_gated() { x[turn] } else { 0.0 };
            let output = activation::forward(kind, x[0], gate, &source.parameters);
            (grad[row * width + col] * output).abs()
        };
        let curve = if source.is_exact() { 0.0 } else { CURVE_SLACK * (width as f32).sqrt() };
        curve + (0..width).map(magnitude).sum::<f32>() * sum_tolerance(width)
    };
    (0..source.rows).map(of_row).collect()
}
