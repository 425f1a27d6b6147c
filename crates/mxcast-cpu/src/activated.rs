//! The values of a pass with an activation, and the gradient of its row factors.

use mxcast_core::activation::{Curve, Gate};
use mxcast_core::job::{Floats, Source};
use mxcast_core::{Activation, ActivationParameters};

use crate::activation::{curve, gate};
use crate::region::{Region, SIDE};
use crate::simd::{LANES, Register, Vector};
use crate::source::{Rows, row_factor};
use crate::tile::Tile;
use crate::values::{narrow, read_row, size};

/// What a stretch of values is.
#[derive(Clone, Copy)]
enum Formula {
    /// `f(x)`, times `u(g)` under a gate.
    Output,
    /// The gradient of `x`.
    InputGradient,
    /// The gradient of `g`.
    GateGradient,
}

/// The columns of the activation's output, in a member whose values have `cols`.
fn output_width(source: &Source, activation: Activation, cols: usize) -> usize {
    if activation.is_gated() && source.grad.is_some() { cols / 2 } else { cols }
}

/// The columns for which `x` runs on before `g` takes its turn, in an output of this `width`.
fn turn(source: &Source, width: usize) -> usize {
    if source.gate_interleave == 0 { width } else { source.gate_interleave }
}

/// Computes the values of `region`, unrounded. The source must be that of a running job.
pub(crate) unsafe fn fill<R: Register>(
    tile: &mut Tile,
    source: &Source,
    activation: Activation,
    region: Region,
) {
    let turn = turn(source, output_width(source, activation, region.member.cols));
    let mut at = 0;
    while at < region.cols {
        let col = region.first_col + at;
        let (turns, within) = (col / turn, col % turn);
        // The gradients of `x` and `g` take turns as they do, and each pair shares its outputs.
        let (formula, first_col) = match source.grad {
            None => (Formula::Output, col),
            Some(_) if !activation.is_gated() => (Formula::InputGradient, col),
            Some(_) if turns % 2 == 0 => (Formula::InputGradient, turns / 2 * turn + within),
            Some(_) => (Formula::GateGradient, turns / 2 * turn + within),
        };
        let outputs = Region { first_col, cols: (turn - within).min(region.cols - at), ..region };
        // SAFETY: the outputs are inside their member, and within one turn.
        unsafe { activate::<R>(tile, at, source, activation, formula, outputs) };
        at += outputs.cols;
    }
}

/// Puts `formula` for the activation's `outputs` at the tile's column `at`.
unsafe fn activate<R: Register>(
    tile: &mut Tile,
    at: usize,
    source: &Source,
    activation: Activation,
    formula: Formula,
    outputs: Region,
) {
    let inputs = Inputs::new(source, activation, outputs);
    let (functions, parameters) = ((activation.curve(), activation.gate()), source.parameters);
    let cols = outputs.cols;
    stage!(R, {
        let mut arguments = Arguments::ZERO;
        for row in 0..outputs.rows {
            // SAFETY: the caller vouches for the outputs.
            let factor = unsafe {
                arguments.read::<R>(source, &inputs, row, cols);
                row_factor(source, outputs, row)
            };
            let values = &mut tile.row_mut(row)[at..];
            for col in (0..cols.min(SIDE)).step_by(LANES) {
                arguments
                    .evaluate::<R>(col, functions, formula, factor, &parameters)
                    .store(&mut values[col..]);
            }
        }
    });
}

/// Writes each row's sum of `grad` times the activation's output. `band` has whole rows of a
/// running backward pass.
pub(crate) unsafe fn factor_gradients<R: Register>(source: &Source, to: Floats, band: Region) {
    let activation = source.activation.expect("a backward pass has an activation");
    let (functions, parameters) = ((activation.curve(), activation.gate()), source.parameters);
    let width = output_width(source, activation, band.cols);
    let turn = turn(source, width);
    stage!(R, {
        let mut arguments = Arguments::ZERO;
        for first_row in band.first_row..band.first_row + band.rows {
            let (mut first_col, mut total) = (0, 0.0_f64);
            while first_col < width {
                let cols = SIDE.min(turn - first_col % turn);
                let outputs = Region { first_row, first_col, rows: 1, cols, ..band };
                let inputs = Inputs::new(source, activation, outputs);
                // SAFETY: the outputs are inside their member, and within one turn.
                unsafe { arguments.read::<R>(source, &inputs, 0, cols) };
                let mut sums = Vector::<R>::zero();
                for col in (0..cols).step_by(LANES) {
                    let output =
                        arguments.evaluate::<R>(col, functions, Formula::Output, 1.0, &parameters);
                    sums = sums + (output * Vector::load(&arguments.grad[col..])).first(cols - col);
                }
                total += f64::from(sums.sum());
                first_col += cols;
            }
            let at = (band.member.first_row + first_row) * size(to.dtype);
            // SAFETY: there is a gradient for each row of the whole.
            unsafe { narrow(to.data.add(at), to.dtype, 1, Vector::<R>::splat(total as f32)) };
        }
    });
}

/// Where the arguments of some outputs are: `x`, and `g` and `grad` if they exist.
struct Inputs([Option<Rows>; 3]);

impl Inputs {
    /// Those of `outputs`, which lie within one [`turn`].
    #[inline(always)]
    fn new(source: &Source, activation: Activation, outputs: Region) -> Self {
        let width = output_width(source, activation, outputs.member.cols);
        let [x, g] = source.gate_columns(outputs.first_col, width);
        let rows = |matrix, col| Rows::new(source, matrix, outputs, col);
        Self([
            Some(rows(&source.input, x)),
            activation.gate().map(|_| rows(&source.input, g)),
            source.grad.as_ref().map(|grad| rows(grad, outputs.first_col)),
        ])
    }
}

/// One row of an activation's arguments.
#[repr(C, align(64))]
struct Arguments {
    x: [f32; SIDE],
    g: [f32; SIDE],
    grad: [f32; SIDE],
}

impl Arguments {
    const ZERO: Self = Self { x: [0.0; SIDE], g: [0.0; SIDE], grad: [0.0; SIDE] };

    /// Reads `cols` columns of one row of `inputs`, which must have them.
    #[inline(always)]
    unsafe fn read<R: Register>(
        &mut self,
        source: &Source,
        inputs: &Inputs,
        row: usize,
        cols: usize,
    ) {
        let [x, g, grad] = inputs.0;
        for (from, to) in [(x, &mut self.x), (g, &mut self.g), (grad, &mut self.grad)] {
            if let Some(from) = from {
                // SAFETY: passed on from the caller.
                unsafe { read_row::<R>(from.row(row), source.dtype, cols, to) };
            }
        }
    }

    /// `factor` is the row's. It multiplies the output, and so the gradient that comes back.
    #[inline(always)]
    fn evaluate<R: Register>(
        &self,
        col: usize,
        (f, u): (Curve, Option<Gate>),
        formula: Formula,
        factor: f32,
        parameters: &ActivationParameters,
    ) -> Vector<R> {
        let x = Vector::<R>::load(&self.x[col..]);
        let g = Vector::<R>::load(&self.g[col..]);
        let grad = Vector::<R>::load(&self.grad[col..]) * factor;
        let one = Vector::splat(1.0);
        let (gate_value, gate_slope) = match u {
            Some(u) => gate(u, g, parameters),
            None => (one, one),
        };
        match formula {
            Formula::Output => curve(f, x, parameters).0 * gate_value * factor,
            Formula::InputGradient => curve(f, x, parameters).1 * grad * gate_value,
            Formula::GateGradient => gate_slope * curve(f, x, parameters).0 * grad,
        }
    }
}
