//! Dequantizing rows to bfloat16: FP8 by moving its exponent, and FP4 by a table for each scale.

use std::arch::x86_64::*;

use bytemuck::cast;
use mxcast_core::config::DecodeConfig;
use mxcast_core::job::{Decode, Scales};
use mxcast_core::layout::TILE_BLOCKS;
use mxcast_core::{Direction, Float};

use super::{STRETCH, Sixteen};
use crate::codec::{Codec, E2M1, for_format};
use crate::decode::factor;
use crate::region::{Region, SIDE};
use crate::simd::{LANES, Register, Vector, prefetch};
use crate::values::{narrow, read, write};

/// Does what it can of `task`, and gives the rest to `general`. The job must be running.
pub(crate) unsafe fn decode<R: Register>(job: &Decode, task: Region, general: &dyn Fn(Region)) {
    let is_known = matches!(
        job.config,
        DecodeConfig {
            direction: Direction::Rowwise,
            dtype: Float::BF16,
            row_scaled: false,
            rotated: false,
            transpose: false,
            format: _,
            scale_type: _,
            swizzle: _,
            grouped: _,
            ragged: _,
        }
    );
    if !R::HAS_AVX2 || !is_known {
        return general(task);
    }
    let [whole, ragged] = task.cut_at(task.cols / SIDE * SIDE);
    // SAFETY: the processor has AVX2, and the region is inside its member.
    whole.into_iter().for_each(|whole| unsafe { rows::<R>(job, whole) });
    ragged.into_iter().for_each(general);
}

unsafe fn rows<R: Register>(job: &Decode, region: Region) {
    let (format, member) = (job.config.format, region.member);
    let Scales { data: scales, layout, .. } =
        job.side.scales.of_member(&job.extent, member, format, Direction::Rowwise);
    // SAFETY: passed on from the caller. A row of the region has whole tiles of scales.
    stage!(R, unsafe {
        for_format!(format, ELEMENT, BLOCK, {
            const TILE: usize = TILE_BLOCKS * BLOCK;
            let mut tables = [Table::default(); if ELEMENT.bits == 4 { 256 } else { 0 }];
            let amax = Vector::splat(job.side.amax.get(member.index));
            for (scale, table) in (0_u32..).zip(&mut tables) {
                *table = Table::new::<R>(factor(job, Vector::splat(scale), amax));
            }
            for row in 0..region.rows {
                let scales =
                    scales.add(layout.offset(region.first_row + row, region.first_col / BLOCK));
                let first = region.first_element() + row * member.cols;
                for tile in 0..region.cols / TILE {
                    let scales: [u8; TILE_BLOCKS] =
                        read(scales.add(tile * layout.offset(0, TILE_BLOCKS)), TILE_BLOCKS);
                    for i in (0..TILE).step_by(32) {
                        let element = first + tile * TILE + i;
                        let from = job.side.data.add(element * ELEMENT.bits as usize / 8);
                        let to = job.output.add(2 * element);
                        prefetch(from.wrapping_add(STRETCH / 2));
                        prefetch(to.wrapping_add(STRETCH));
                        let [first, second] = [scales[i / BLOCK], scales[(i + 16) / BLOCK]];
                        let values = match ELEMENT.bits {
                            8 => fp8::<R>(job, ELEMENT, read(from, 32), first),
                            _ => fp4(
                                read(from, 16),
                                &tables[usize::from(first)],
                                &tables[usize::from(second)],
                            ),
                        };
                        write(to, 64, values);
                    }
                }
            }
        })
    });
}

/// The values of `codes` under `factor`, the general way.
#[inline(always)]
fn products<R: Register>(element: Codec, codes: [u8; LANES], factor: Vector<R>) -> Sixteen {
    let (x, mut values) = (element.decode(Vector(R::from_u8s(codes))) * factor, [0; 32]);
    // SAFETY: the array has room for a whole vector.
    unsafe { narrow(values.as_mut_ptr(), Float::BF16, LANES, x) };
    values
}

/// The values of a block of FP8.
#[inline(always)]
unsafe fn fp8<R: Register>(
    job: &Decode,
    element: Codec,
    codes: [[u8; LANES]; 2],
    scale: u8,
) -> [Sixteen; 2] {
    let (kind, mut values) = (element.kind, [[0; 32]; 2]);
    // SAFETY: passed on from the caller.
    unsafe {
        let magnitudes = _mm256_and_si256(cast(codes), _mm256_set1_epi8(i8::MAX));
        let low = _mm256_cmpgt_epi8(_mm256_set1_epi8(1 << kind.fraction_bits), magnitudes);
        let high = _mm256_cmpgt_epi8(magnitudes, _mm256_set1_epi8(kind.largest_code as i8));
        let normal_or_zero = _mm256_testz_si256(_mm256_or_si256(low, high), magnitudes) == 1;
        let stays_normal = (kind.bias..255 - kind.largest_exponent()).contains(&scale.into());
        if !(normal_or_zero && stays_normal) {
            let factor = factor::<R>(job, Vector::splat(u32::from(scale)), Vector::zero());
            return [products(element, codes[0], factor), products(element, codes[1], factor)];
        }
        let origin = _mm256_set1_epi16((i16::from(scale) - kind.bias as i16) << 7);
        for i in 0..2 {
            let codes = _mm256_cvtepi8_epi16(cast(codes[i]));
            let magnitudes = _mm256_and_si256(codes, _mm256_set1_epi16(0x7F));
            let moved =
                _mm256_sll_epi16(magnitudes, _mm_cvtsi32_si128(7 - kind.fraction_bits as i32));
            // This keeps zeros zero.
            let moved = _mm256_sign_epi16(_mm256_add_epi16(moved, origin), magnitudes);
            values[i] =
                cast(_mm256_or_si256(moved, _mm256_and_si256(codes, _mm256_set1_epi16(i16::MIN))));
        }
    }
    values
}

/// The bytes of the value of each FP4 code, under one scale.
#[derive(Clone, Copy, Default)]
struct Table {
    low: [u8; 16],
    high: [u8; 16],
}

impl Table {
    #[inline(always)]
    fn new<R: Register>(factor: Vector<R>) -> Self {
        let values = products(E2M1, std::array::from_fn(|code| code as u8), factor);
        let values = Vector(R::from_u16s(cast(values)));
        Self { low: (values & 0xFF).0.to_u8s(), high: (values >> 8).0.to_u8s() }
    }
}

/// The values of 16 FP4 under the `first` table, and of 16 more under the `second`.
#[inline(always)]
unsafe fn fp4(pairs: [u8; 16], first: &Table, second: &Table) -> [Sixteen; 2] {
    // SAFETY: passed on from the caller.
    unsafe {
        let pairs = _mm256_cvtepu8_epi16(cast(pairs));
        let spread = _mm256_or_si256(pairs, _mm256_slli_epi16::<4>(pairs));
        let codes = _mm256_and_si256(spread, _mm256_set1_epi8(0x0F));
        let low = _mm256_shuffle_epi8(cast([first.low, second.low]), codes);
        let high = _mm256_shuffle_epi8(cast([first.high, second.high]), codes);
        let (a, b) = (_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high));
        cast([_mm256_permute2x128_si256::<0x20>(a, b), _mm256_permute2x128_si256::<0x31>(a, b)])
    }
}
