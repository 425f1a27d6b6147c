//! The commonest jobs, at the speed of memory: the rowwise cast of bfloat16, plain or normalised,
//! its amax, and the way back.
//!
//! Magnitudes are ordered like their bits, so these kernels work on 16-bit integers, and stream
//! along each row with no tile. They leave ragged ends, NaN, infinity and vanishing blocks to the
//! general kernels. They are written for AVX2, which every unsafe function needs but the two that
//! the crate sees.
//!
//! Each kernel takes a job by a pattern that names every field of its configuration. A new option
//! therefore does not compile until someone decides whether the kernel can honour it.

mod amax;
mod cast;
mod decode;
mod fp4;
mod fp8;
mod norm;

use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::ptr;

use mxcast_core::Float;
use mxcast_core::config::{PassConfig, TransformConfig};
use mxcast_core::job::{Blocks, Epilogue, Pass, Source, Transform};
use mxcast_core::norm::NormConfig;

use crate::pass::raise;
use crate::region::{Region, SIDE};
use crate::simd::{LANES, Register, prefetch};
use crate::source::Rows;
use cast::Caster;
pub(crate) use decode::decode;

/// Does what it can of `task`, and gives the rest to `general`. The pass must be running.
pub(crate) unsafe fn pass<R: Register>(pass: &Pass, task: Region, general: &dyn Fn(&Pass, Region)) {
    let Pass { source, epilogue, .. } = pass;
    if !R::HAS_AVX2 || task.cols < SIDE || !is_known(pass) {
        return general(pass, task);
    }
    // A kernel takes multiples of `unit` columns. It returns their amax, or declines them.
    let attempt = |pass: &Pass, unit: usize, kernel: &dyn Fn(Region) -> Option<f32>| {
        let [whole, ragged] = task.cut_at(task.cols / unit * unit);
        for band in whole.into_iter().flat_map(|whole| whole.split(LANES, whole.cols)) {
            let Some(amax) = kernel(band) else {
                general(pass, band);
                continue;
            };
            for amaxes in pass.amax {
                // SAFETY: each array has an element for each member.
                unsafe { raise(amaxes, band.member.index, amax) };
            }
        }
        ragged.into_iter().for_each(|ragged| general(pass, ragged));
    };
    // SAFETY: the processor has AVX2, and each band is inside its member.
    unsafe {
        if let Epilogue::Nothing = epilogue {
            attempt(pass, SIDE, &|band| amax::of_band::<R>(source, band));
        } else if let Epilogue::Blocks(blocks) = *epilogue
            && let Some(caster) = &Caster::<R>::new(source, &blocks, task.member)
        {
            let rows =
                Pass { epilogue: Epilogue::Blocks(Blocks { columnwise: None, ..blocks }), ..*pass };
            attempt(&rows, caster.unit(), &|band| caster.cast(band));
            if blocks.columnwise.is_some() {
                // The task is still in the cache, and its amax is known.
                let epilogue = Epilogue::Blocks(Blocks { rowwise: None, ..blocks });
                general(&Pass { epilogue, amax: [ptr::null_mut(); 2], ..*pass }, task);
            }
        } else {
            general(pass, task);
        }
    }
}

/// Whether these kernels know all that `pass` asks for, apart from its epilogue.
fn is_known(pass: &Pass) -> bool {
    matches!(
        pass.config(),
        PassConfig {
            dtype: Float::BF16,
            activation: None,
            backward: false,
            interleaved: false,
            transform: None | Some(TransformConfig::Norm(NormConfig { measures: false, .. })),
            dbias: false,
            finds_amax: false,
            grouped: _,
            ragged: _,
            amax: _,
            epilogue: _,
        }
    )
}

/// Sixteen bfloat16, which need not be aligned.
type Sixteen = [u8; 32];

/// The columns of a [`Stretch`], at most. It stays in the first cache while it is read twice.
const STRETCH: usize = 4096;

/// Room for a [`Stretch`] whose values are computed.
type Spare = [MaybeUninit<Sixteen>; STRETCH / 16];

const SPARE: Spare = [MaybeUninit::uninit(); _];

/// Part of one row. Working on it asks for the next at an even pace, so that memory is never idle.
struct Stretch<'a> {
    values: &'a [Sixteen],
    next: *const u8,
}

impl<'a> Stretch<'a> {
    /// The one that starts at `row` and `col` of `band`, which the source of a running pass holds.
    #[inline(always)]
    unsafe fn new<R: Register>(
        source: &'a Source,
        band: Region,
        row: usize,
        col: usize,
        spare: &'a mut Spare,
    ) -> Self {
        let rows = Rows::new(source, &source.input, band, band.first_col);
        let (first, cols) = (rows.row(row).wrapping_add(2 * col), STRETCH.min(band.cols - col));
        // SAFETY: the caller vouches for the row, which nothing writes once it has been measured.
        let mut values = unsafe { std::slice::from_raw_parts(first.cast(), cols / 16) };
        if let Some(Transform::Norm(norm)) = &source.transform {
            let (row, col) = (band.first_row + row, band.first_col + col);
            // SAFETY: the norm has this row and these columns.
            values = unsafe { norm::normalise::<R>(norm, row, col, values, spare) };
        }
        Self {
            values,
            next: if col + cols < band.cols {
                first.wrapping_add(2 * cols)
            } else {
                rows.row(row + 1)
            },
        }
    }

    /// Asks for some more cache lines of the next stretch.
    #[inline(always)]
    fn look_ahead(&mut self, lines: usize) {
        for _ in 0..lines {
            prefetch(self.next);
            self.next = self.next.wrapping_add(64);
        }
    }
}

/// Asks for the place of the codes that come a while after `codes`.
#[inline(always)]
fn prefetch_after(codes: &[u8; 32]) {
    prefetch(codes.as_ptr().wrapping_add(STRETCH / 2));
}

#[inline(always)]
unsafe fn magnitudes(values: Sixteen) -> __m256i {
    // SAFETY: passed on from the caller.
    unsafe { _mm256_and_si256(bytemuck::cast(values), _mm256_set1_epi16(i16::MAX)) }
}

/// The sign bits of two vectors, as the top bits of bytes that are packed as codes are.
#[inline(always)]
unsafe fn signs(first: Sixteen, second: Sixteen) -> __m256i {
    // SAFETY: passed on from the caller.
    unsafe {
        let bytes = _mm256_packs_epi16(bytemuck::cast(first), bytemuck::cast(second));
        _mm256_and_si256(bytes, _mm256_set1_epi8(i8::MIN))
    }
}
