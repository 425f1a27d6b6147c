//! A few tokens: dot products that run along the weight's rows, at the pace of decoding them.
//!
//! The products of a block are added up first and scaled afterwards, which saves a multiplication
//! for most weights. That is exact only for tokens of moderate size, and others are declined.

use std::ops::{Range, RangeInclusive};

use mxcast_core::linear::Linear;
use mxcast_core::minifloat::power_of_two;

use super::epilogue::Epilogue;
use super::step::{Encoding, Row, Rows, STEP, Spare, Step, VECTORS, for_encoding};
use super::tokens::TokenReader;
use super::{Batch, cut};
use crate::simd::{LANES, Register, Vector};

/// Each token decodes the weight again. Past this many bits for each weight, `gemm` is faster.
const MOST_DECODED_BITS: usize = 32;

/// The magnitudes whose products with a block of any elements neither overflow nor lose bits.
const MODERATE: RangeInclusive<f32> = power_of_two(-100)..=power_of_two(100);

/// The steps that are added up one after the other, which bounds the error of a long row.
const STEPS_PER_SUM: usize = 128;

/// How long before its use a step is asked for.
const STEPS_AHEAD: usize = 32;

/// One step of a token.
type TokenStep<R> = [Vector<R>; VECTORS];

/// One thread's scratch.
pub(super) struct Gemv<R> {
    /// The steps of each token in turn, times the weight's [correction](Encoding::correction).
    tokens: Vec<TokenStep<R>>,
}

impl<R: Register> Gemv<R> {
    pub fn new() -> Self {
        Self { tokens: Vec::new() }
    }

    /// Takes the tokens of a batch of a running job, unless they are too many or too extreme.
    pub unsafe fn load(&mut self, job: &Linear, batch: &Batch) -> bool {
        if batch.tokens.len() * job.config.weight.format.element_bits() > MOST_DECODED_BITS {
            return false;
        }
        let (reader, steps) = (TokenReader::new(job), job.extent.cols.div_ceil(STEP));
        let correction = for_encoding!(job.config.weight, ENCODING, ENCODING.correction());
        let (mut values, mut placed, mut moderate) = ([0.0; STEP], [0.0; STEP], true);
        self.tokens.clear();
        self.tokens.reserve(batch.tokens.len() * steps);
        for token in batch.tokens.clone() {
            for index in 0..steps {
                // SAFETY: the caller vouches for the token.
                unsafe { reader.read::<R>(token, index, &mut values) };
                moderate &= values
                    .iter()
                    .fold(true, |all, x| all & (MODERATE.contains(&x.abs()) | (*x == 0.0)));
                for (value, place) in values.iter().zip(reader.places) {
                    placed[usize::from(place) % STEP] = value * correction;
                }
                self.tokens.push(std::array::from_fn(|i| Vector::load(&placed[i * LANES..])));
            }
        }
        moderate
    }

    /// Computes the outputs of `rows` for the batch that was loaded.
    pub unsafe fn multiply(&self, job: &Linear, batch: &Batch, rows: Range<usize>) {
        let (storage, cols) = (job.config.weight, job.extent.cols);
        let weight = &Rows::new(storage, &job.weight, &job.extent, &batch.expert);
        let steps = cols.div_ceil(STEP);
        // A vector of rows stays in the cache while one token after another passes over it.
        for rows in cut(rows, LANES) {
            for (index, token) in batch.tokens.clone().enumerate() {
                let (x, rows) = (&self.tokens[index * steps..][..steps], rows.clone());
                for_encoding!(
                    storage,
                    ENCODING,
                    // SAFETY: the caller vouches for the rows and the batch.
                    stage!(R, unsafe {
                        let mut sums = [Vector::zero(); LANES];
                        for i in 0..rows.len() {
                            sums[i] = dot(ENCODING, weight.row(rows.start + i), x, cols);
                        }
                        Epilogue::new(job, &batch.expert, rows).write(token, add_lanes(sums));
                    })
                );
            }
        }
    }
}

/// The products of `x` and a row of `cols` columns, added up within each lane.
#[inline(always)]
unsafe fn dot<R: Register>(
    encoding: Encoding,
    row: Row,
    x: &[TokenStep<R>],
    cols: usize,
) -> Vector<R> {
    let (whole, mut total) = (&x[..cols / STEP], Vector::zero());
    for steps in cut(0..whole.len(), STEPS_PER_SUM) {
        let mut sum = Vector::zero();
        for index in steps {
            row.prefetch(encoding, index + STEPS_AHEAD);
            // SAFETY: the caller vouches for the row, which has these steps in full.
            sum = add_step(encoding, &unsafe { row.whole_step(encoding, index) }, &x[index], sum);
        }
        total = total + sum;
    }
    let (Some(last), spare) = (x.get(whole.len()), &mut Spare::new()) else { return total };
    // SAFETY: the row has the beginning of this step.
    add_step(encoding, &unsafe { row.step(encoding, whole.len(), spare) }, last, total)
}

#[inline(always)]
fn add_step<R: Register>(
    encoding: Encoding,
    step: &Step,
    x: &TokenStep<R>,
    sum: Vector<R>,
) -> Vector<R> {
    if encoding.is_fp4() {
        // Two short chains of additions keep the processor busier than a long one.
        let (mut even, mut odd) = (step.elements(0) * x[0], step.elements(1) * x[1]);
        for i in 1..VECTORS / 2 {
            even = step.elements(2 * i).mul_add(x[2 * i], even);
            odd = step.elements(2 * i + 1).mul_add(x[2 * i + 1], odd);
        }
        return (even + odd).mul_add(step.scales(0), sum);
    }
    let mut blocks = Vector::zero();
    for i in 0..VECTORS / 2 {
        let block = step.elements(2 * i + 1).mul_add(x[2 * i + 1], step.elements(2 * i) * x[2 * i]);
        blocks = block.mul_add(step.scales(2 * i), blocks);
    }
    sum + blocks
}

/// Lane `i` is the sum of the lanes of vector `i`.
#[inline(always)]
fn add_lanes<R: Register>(vectors: [Vector<R>; LANES]) -> Vector<R> {
    let (lanes, mut sums) = (Vector::transpose(vectors), Vector::zero());
    for i in 0..LANES {
        sums = sums + lanes[i];
    }
    sums
}
