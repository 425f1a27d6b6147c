//! Many tokens: outer products, with a token in each lane.
//!
//! A *slab* of a band, 256 columns wide, is decoded to float32 once and serves the whole batch.
//! The innermost loop multiplies a vector of tokens by one weight from each of a few rows.

use std::ops::Range;

use mxcast_core::linear::Linear;

use super::epilogue::Epilogue;
use super::step::{Rows, STEP, Spare, for_encoding};
use super::tokens::TokenReader;
use super::{BAND, Batch, cut};
use crate::simd::{LANES, MOST_ACCUMULATORS, Register, Vector};

/// The columns of a slab. A vector of tokens for each fills half of the first cache.
const SLAB: usize = 2 * STEP;

const _: () = assert!(BAND.is_multiple_of(LANES) && BAND.is_multiple_of(MOST_ACCUMULATORS));

#[derive(Clone, Copy)]
#[repr(align(64))]
struct SlabRow([f32; SLAB]);

/// One thread's scratch. Sixteen tokens side by side are a *group*.
pub(super) struct Gemm<R> {
    /// For each group, a vector for each column.
    tokens: Vec<Vector<R>>,
    /// The weights of the slab in hand.
    slab: Vec<SlabRow>,
    /// For each group, a vector for each row of the band.
    sums: Vec<[Vector<R>; BAND]>,
}

impl<R: Register> Gemm<R> {
    pub fn new() -> Self {
        Self { tokens: Vec::new(), slab: Vec::new(), sums: Vec::new() }
    }

    /// Takes the tokens of a batch of a running job.
    pub unsafe fn load(&mut self, job: &Linear, batch: &Batch) {
        let (reader, steps) = (&TokenReader::new(job), job.extent.cols.div_ceil(STEP));
        let groups = batch.tokens.len().div_ceil(LANES);
        self.slab.resize(BAND, SlabRow([0.0; SLAB]));
        self.sums.resize(groups, [Vector::load(&[0.0; LANES]); BAND]);
        self.tokens.resize(groups * steps * STEP, Vector::load(&[0.0; LANES]));
        let mut columns = self.tokens.as_chunks_mut::<STEP>().0.iter_mut();
        for group in cut(batch.tokens.clone(), LANES) {
            let values = &mut [[0.0; STEP]; LANES];
            for (index, columns) in columns.by_ref().take(steps).enumerate() {
                for (token, values) in group.clone().zip(&mut *values) {
                    // SAFETY: the caller vouches for the token.
                    unsafe { reader.read::<R>(token, index, values) };
                }
                transpose(values, &reader.places, columns);
            }
        }
    }

    /// Computes the outputs of `rows` for the batch that was loaded.
    pub unsafe fn multiply(&mut self, job: &Linear, batch: &Batch, rows: Range<usize>) {
        let width = job.extent.cols.next_multiple_of(STEP);
        self.sums.as_flattened_mut().fill(Vector::load(&[0.0; LANES]));
        // The sums of rows past the band's end come from stale weights, and are never written out.
        let height = rows.len().next_multiple_of(R::ACCUMULATORS);
        for cols in cut(0..width, SLAB) {
            // SAFETY: the caller vouches for the rows, and every step of a slab begins in them.
            unsafe { self.decode(job, batch, rows.clone(), cols.start / STEP..cols.end / STEP) };
            for (tokens, sums) in self.tokens.chunks(width).zip(&mut self.sums) {
                accumulate(&tokens[cols.clone()], &self.slab[..height], sums);
            }
        }
        // SAFETY: passed on from the caller.
        unsafe { self.finish(job, batch, rows) };
    }

    /// Fills the slab with these steps of these rows.
    unsafe fn decode(
        &mut self,
        job: &Linear,
        batch: &Batch,
        rows: Range<usize>,
        steps: Range<usize>,
    ) {
        let (storage, slab, spare) = (job.config.weight, &mut self.slab, &mut Spare::new());
        let weight = Rows::new(storage, &job.weight, &job.extent, &batch.expert);
        for_encoding!(
            storage,
            ENCODING,
            stage!(R, {
                for (row, SlabRow(values)) in rows.zip(slab) {
                    let row = weight.row(row);
                    for (index, values) in steps.clone().zip(values.as_chunks_mut::<STEP>().0) {
                        row.prefetch(ENCODING, index + SLAB / STEP);
                        // SAFETY: passed on from the caller.
                        unsafe { row.step(ENCODING, index, spare) }.decode::<R>(values);
                    }
                }
            })
        );
    }

    /// Writes the outputs of these rows.
    unsafe fn finish(&self, job: &Linear, batch: &Batch, band: Range<usize>) {
        // SAFETY: the caller vouches for the rows and the batch.
        stage!(R, unsafe {
            for (index, rows) in cut(band, LANES).enumerate() {
                let epilogue = Epilogue::new(job, &batch.expert, rows);
                for (group, sums) in cut(batch.tokens.clone(), LANES).zip(&self.sums) {
                    let by_token = Vector::transpose(sums.as_chunks().0[index]);
                    for lane in 0..group.len() {
                        epilogue.write(group.start + lane, by_token[lane]);
                    }
                }
            }
        });
    }
}

/// Turns one step of each token of a group into a vector for each column, at its place.
fn transpose<R: Register>(
    values: &[[f32; STEP]; LANES],
    places: &[u8; STEP],
    columns: &mut [Vector<R>; STEP],
) {
    stage!(R, {
        for first in (0..STEP).step_by(LANES) {
            let mut square = [Vector::zero(); LANES];
            for lane in 0..LANES {
                square[lane] = Vector::load(&values[lane][first..]);
            }
            square = Vector::transpose(square);
            for i in 0..LANES {
                columns[usize::from(places[first + i])] = square[i];
            }
        }
    });
}

/// Adds the products of one group and one slab to the sum of each row.
fn accumulate<R: Register>(tokens: &[Vector<R>], slab: &[SlabRow], sums: &mut [Vector<R>; BAND]) {
    stage!(R, {
        let tokens = &tokens[..tokens.len().min(SLAB)];
        let tiles = slab.chunks_exact(R::ACCUMULATORS).zip(sums.chunks_exact_mut(R::ACCUMULATORS));
        for (rows, sums) in tiles {
            let mut tile = [Vector::zero(); MOST_ACCUMULATORS];
            for col in 0..tokens.len() {
                for i in 0..R::ACCUMULATORS {
                    tile[i] = tokens[col].mul_add(rows[i].0[col], tile[i]);
                }
            }
            for i in 0..R::ACCUMULATORS {
                sums[i] = sums[i] + tile[i];
            }
        }
    });
}
