//! A rowwise cast. Each stretch is read for its amaxes, and again from the cache for its codes.

use mxcast_core::config::Scheme;
use mxcast_core::groups::Member;
use mxcast_core::job::{Blocks, Scales, Source};
use mxcast_core::layout::TILE_BLOCKS;
use mxcast_core::minifloat::power_of_two;
use mxcast_core::{DType, Direction, ScaleType};

use super::amax::{self, GROUP};
use super::fp4::Thresholds;
use super::{SPARE, STRETCH, Stretch, fp8};
use crate::codec::{Codec, E4M3, UE5M3, for_format};
use crate::region::Region;
use crate::scale::{Scale, TensorScale, mx_multiplier};
use crate::simd::{LANES, Register, Vector};

/// The blocks of a stretch, when they are shortest.
const MOST_BLOCKS: usize = STRETCH / 16;

/// From this amax on, the kernels meet only normal numbers: every subnormal input becomes zero.
const LEAST_AMAX: f32 = power_of_two(-80);

/// Casts bands of one member.
pub(super) struct Caster<'a, R> {
    source: &'a Source,
    scheme: Scheme,
    data: *mut u8,
    scales: Scales,
    /// The smallest amax of a block that is not all zeros.
    least: f32,
    tensor: TensorScale<R>,
    thresholds: Thresholds,
}

impl<'a, R: Register> Caster<'a, R> {
    /// A caster, if the rowwise copy is a plain one. The arguments must be those of a running pass.
    pub unsafe fn new(source: &'a Source, blocks: &Blocks, member: &Member) -> Option<Self> {
        let (side, Blocks { scheme, range, .. }) = (blocks.rowwise?, *blocks);
        let Scheme {
            format,
            block_2d: false,
            row_scaled: false,
            stochastic: false,
            four_over_six: None,
            four_over_six_fast: _,
            search: false,
            importance: false,
            rowwise: _,
            swizzle: _,
            scale_rounding: _,
            scale_type: _,
            // These concern the other copy.
            columnwise: _,
            hadamard: _,
            transpose: _,
        } = scheme
        else {
            return None;
        };
        // SAFETY: there is an amax for each member.
        let (given, amax) = unsafe {
            (side.amax.get(member.index), side.amax.tensor_scale(member.index, range).amax)
        };
        let least = match scheme.scale_type.minifloat() {
            None => LEAST_AMAX,
            // A block under half of this has a scale of zero.
            Some(scale) if amax >= LEAST_AMAX && amax.is_finite() => {
                amax / range * 6.0 * scale.decode(1)
            }
            Some(_) => return None,
        };
        let scales = side.scales.of_member(&source.extent, member, format, Direction::Rowwise);
        stage!(R, {
            let tensor = TensorScale::new(Vector::splat(given), side.amax.is_gain, range);
            let mut thresholds = Thresholds::new();
            for first in
                (0..if format.element_dtype() == DType::E2M1 { 256 } else { 0 }).step_by(LANES)
            {
                let codes = Vector(R::from_u32s(std::array::from_fn(|i| (first + i) as u32)));
                let multipliers = match scheme.scale_type {
                    ScaleType::E4M3 => tensor.multiplier(E4M3.decode(codes)),
                    ScaleType::UE5M3 => tensor.multiplier(UE5M3.decode(codes)),
                    _ => mx_multiplier(codes),
                };
                thresholds.set(first, multipliers);
            }
            Some(Self { source, scheme, data: side.data, scales, least, tensor, thresholds })
        })
    }

    /// What the columns of a band must be a multiple of.
    pub fn unit(&self) -> usize {
        GROUP * self.scheme.format.block_size()
    }

    /// Casts a band of the member and returns its amax, or leaves it unfinished.
    pub unsafe fn cast(&self, band: Region) -> Option<f32> {
        let (format, layout) = (self.scheme.format, self.scales.layout);
        stage!(R, {
            let (mut amaxes, mut scales, mut largest) =
                ([0.0; MOST_BLOCKS], [0; MOST_BLOCKS], 0.0_f32);
            let mut spare = SPARE;
            // SAFETY: the band is inside the member, and no other thread writes its data or scales.
            for_format!(format, ELEMENT, BLOCK, unsafe {
                for row in 0..band.rows {
                    for col in (0..band.cols).step_by(STRETCH) {
                        let stretch =
                            &mut Stretch::new::<R>(self.source, band, row, col, &mut spare);
                        let (cols, line) = (16 * stretch.values.len(), band.first_row + row);
                        largest =
                            largest.max(amax::of_blocks(stretch, BLOCK, self.least, &mut amaxes)?);
                        for i in 0..(cols / BLOCK).div_ceil(LANES) {
                            let amax = Vector::load(&amaxes[i * LANES..]);
                            scales.as_chunks_mut().0[i] = self.scale(amax, ELEMENT).code.0.to_u8s();
                        }
                        let codes =
                            self.codes(band.first_element() + row * band.member.cols + col, cols);
                        match ELEMENT.bits {
                            8 => fp8::encode::<R>(ELEMENT, stretch, &scales, &mut *codes),
                            _ => self.thresholds.encode(BLOCK, stretch, &scales, &mut *codes),
                        }
                        let first_block = (band.first_col + col) / BLOCK;
                        self.store(line, first_block, &scales[..cols / BLOCK]);
                        if line + 1 == layout.lines {
                            for padding in layout.lines..layout.padded_lines {
                                self.store(padding, first_block, &[0; MOST_BLOCKS][..cols / BLOCK]);
                            }
                        }
                    }
                }
            });
            Some(largest)
        })
    }

    /// The place of `count` elements' codes.
    #[inline(always)]
    fn codes(&self, first: usize, count: usize) -> *mut [[u8; 32]] {
        let format = self.scheme.format;
        let first = self.data.wrapping_add(format.data_bytes(first));
        std::ptr::slice_from_raw_parts_mut(first.cast(), format.data_bytes(count) / 32)
    }

    #[inline(always)]
    fn scale(&self, amax: Vector<R>, element: Codec) -> Scale<R> {
        match self.scheme.scale_type {
            ScaleType::E4M3 => self.tensor.block(amax, E4M3),
            ScaleType::UE5M3 => self.tensor.block(amax, UE5M3),
            _ => Scale::mx(amax, element, self.scheme.scale_rounding),
        }
    }

    /// Writes whole tiles' worth of one line's scales, which must be in the padded layout.
    #[inline(always)]
    unsafe fn store(&self, line: usize, first_block: usize, scales: &[u8]) {
        let Scales { data, layout, .. } = self.scales;
        let (first, step) = (layout.offset(line, first_block), layout.offset(0, TILE_BLOCKS));
        for (tile, &scales) in scales.as_chunks::<TILE_BLOCKS>().0.iter().enumerate() {
            // SAFETY: passed on from the caller. Both rowwise orders keep a tile's blocks together.
            unsafe { data.add(first + tile * step).cast::<[u8; TILE_BLOCKS]>().write(scales) };
        }
    }
}
