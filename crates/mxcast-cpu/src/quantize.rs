//! From a panel's values to its scales and packed codes.

use mxcast_core::groups::Member;
use mxcast_core::job::{Blocks, Side};
use mxcast_core::reference::random::subsequence;
use mxcast_core::{Direction, ScaleType, Scaling};

use crate::codec::{E4M3, UE5M3, for_format, round_stochastically};
use crate::panel::{Panel, amax};
use crate::random;
use crate::region::{Lines, SIDE};
use crate::scale::{FourOverSix, Scale, TensorScale, global_amax};
use crate::search::Search;
use crate::simd::{LANES, Register, Vector};
use crate::storage::{MOST_BLOCKS, Packed};
use crate::tile::Tile;
use crate::values::read;

/// Quantizes panels of one direction of one member.
pub(crate) struct Quantizer<'a, R> {
    blocks: &'a Blocks,
    side: &'a Side,
    direction: Direction,
    member: &'a Member,
    multipliers: [Vector<R>; MOST_BLOCKS],
}

impl<'a, R: Register> Quantizer<'a, R> {
    pub fn new(
        blocks: &'a Blocks,
        side: &'a Side,
        direction: Direction,
        member: &'a Member,
    ) -> Self {
        Self { blocks, side, direction, member, multipliers: [Vector::zero(); MOST_BLOCKS] }
    }

    /// Quantizes `panel`, which is `lines` of `tile`. Only 2D blocks look at the tile.
    ///
    /// # Safety
    /// The blocks must be those of a running job.
    pub unsafe fn quantize(
        &mut self,
        panel: &mut Panel<R>,
        lines: Lines,
        tile: &Tile,
        packed: &mut Packed<R>,
    ) {
        let scheme = &self.blocks.scheme;
        // SAFETY: passed on from the caller.
        unsafe {
            if self.direction == Direction::Columnwise
                && let Some(mask) = self.blocks.host_hadamard_mask()
            {
                panel.rotate(lines.len, mask);
            }
            match scheme.format.scaling() {
                Scaling::PowerOfTwo(_) => self.choose_mx_scales(panel, lines, tile, packed),
                Scaling::TwoLevel => self.choose_nvfp4_scales(panel, lines, packed),
            }
            match scheme.scale_type {
                _ if !scheme.search => {}
                ScaleType::E8M0 => self.search::<32>(panel, lines, packed),
                _ => self.search::<16>(panel, lines, packed),
            }
            if scheme.stochastic {
                self.round_stochastically(panel, lines);
            }
        }
        self.encode(panel, lines, packed);
    }

    fn choose_mx_scales(
        &mut self,
        panel: &Panel<R>,
        lines: Lines,
        tile: &Tile,
        packed: &mut Packed<R>,
    ) {
        let scheme = self.blocks.scheme;
        stage!(R, {
            for_format!(scheme.format, ELEMENT, BLOCK, {
                for block in 0..lines.len.div_ceil(BLOCK) {
                    let positions = block * BLOCK..(block + 1) * BLOCK;
                    let amax = if scheme.block_2d {
                        let first = lines.in_tile / BLOCK * BLOCK;
                        let (rows, cols) = self.direction.orient(first..first + BLOCK, positions);
                        Vector::splat(tile.amax::<R>(rows, cols))
                    } else {
                        amax(&panel.0[positions])
                    };
                    let scale = Scale::mx(amax, ELEMENT, scheme.scale_rounding);
                    (packed.scales[block], self.multipliers[block]) =
                        (scale.code, scale.multiplier);
                }
            })
        });
    }

    /// NVFP4's second level of scale, for each of `lines`.
    #[inline(always)]
    unsafe fn tensor_scale(&self, lines: Lines) -> TensorScale<R> {
        let Self { blocks: &Blocks { scheme, range, .. }, side, direction, member, .. } = *self;
        // SAFETY: passed on from the caller.
        let given = unsafe { global_amax(&side.amax, member, direction, lines, scheme.row_scaled) };
        TensorScale::new(given, side.amax.is_gain, range)
    }

    unsafe fn choose_nvfp4_scales(
        &mut self,
        panel: &Panel<R>,
        lines: Lines,
        packed: &mut Packed<R>,
    ) {
        let scheme = self.blocks.scheme;
        let (fast, block_2d) = (scheme.four_over_six_fast, scheme.block_2d);
        let rule = scheme.four_over_six.map(|metric| FourOverSix { metric, fast, block_2d });
        stage!(R, {
            // SAFETY: passed on from the caller.
            let tensor = unsafe { self.tensor_scale(lines) };
            for block in 0..lines.len.div_ceil(LANES) {
                let values = &panel.0.as_chunks::<LANES>().0[block];
                let amax = amax(values);
                let amax = if block_2d { Vector::splat(amax.largest()) } else { amax };
                let scale = match rule {
                    Some(rule) => tensor.four_over_six(amax, values, rule),
                    None if scheme.scale_type == ScaleType::UE5M3 => tensor.block(amax, UE5M3),
                    None => tensor.block(amax, E4M3),
                };
                (packed.scales[block], self.multipliers[block]) = (scale.code, scale.multiplier);
            }
        });
    }

    /// Replaces the scale of each block of `BLOCK` values with the best of its neighbours.
    unsafe fn search<const BLOCK: usize>(
        &mut self,
        panel: &Panel<R>,
        lines: Lines,
        packed: &mut Packed<R>,
    ) {
        let Blocks { scheme, importance, .. } = *self.blocks;
        let weights: [f32; SIDE] = match scheme.importance && self.direction == Direction::Rowwise {
            // SAFETY: a running job with importance has one for each column.
            true => unsafe { read(importance.add(lines.start).cast(), 4 * lines.len) },
            false => [1.0; SIDE],
        };
        stage!(R, {
            // SAFETY: passed on from the caller.
            let tensor = unsafe { self.tensor_scale(lines) };
            for block in 0..lines.len.div_ceil(BLOCK) {
                let (values, weights) =
                    (&panel.0.as_chunks().0[block], &weights.as_chunks().0[block]);
                let search = Search::<R, BLOCK>::new(values, weights);
                let scale = search.best(packed.scales[block], scheme.scale_type, tensor);
                (packed.scales[block], self.multipliers[block]) = (scale.code, scale.multiplier);
            }
        });
    }

    /// Scales the values and moves them onto E2M1's grid, which leaves `encode` nothing to round.
    unsafe fn round_stochastically(&mut self, panel: &mut Panel<R>, lines: Lines) {
        let Self { blocks: Blocks { rng, .. }, direction, member, .. } = *self;
        // SAFETY: a state that is not null is that of a running job.
        let state = *unsafe { rng.data.as_ref() }.unwrap_or(&rng.value);
        stage!(R, {
            for block in 0..lines.len.div_ceil(LANES) {
                let mut subsequences = [0; LANES];
                for lane in 0..LANES {
                    let (line, block) = (lines.first + lane, lines.start / LANES + block);
                    subsequences[lane] = subsequence(member, direction, line, block);
                }
                let words = random::words::<R>(state, subsequences);
                for (i, x) in panel.0.as_chunks_mut::<LANES>().0[block].iter_mut().enumerate() {
                    let byte = (words[i / 4] >> (i as u32 % 4 * 8)) & 0xFF;
                    *x = round_stochastically(*x * self.multipliers[block], byte);
                }
                self.multipliers[block] = Vector::splat(1.0);
            }
        });
    }

    fn encode(&self, panel: &Panel<R>, lines: Lines, packed: &mut Packed<R>) {
        stage!(R, {
            for_format!(self.blocks.scheme.format, ELEMENT, BLOCK, {
                const PER_WORD: usize = 32 / ELEMENT.bits as usize;
                let values = &panel.0.as_chunks::<PER_WORD>().0[..lines.len.div_ceil(PER_WORD)];
                for (index, values) in values.iter().enumerate() {
                    let multiplier = self.multipliers[index * PER_WORD / BLOCK];
                    let mut word = Vector::zero();
                    for i in (0..PER_WORD).rev() {
                        let code = ELEMENT.encode(values[i] * multiplier);
                        word = code.merge((1 << ELEMENT.bits) - 1, word << ELEMENT.bits);
                    }
                    packed.words[index] = word;
                }
            })
        });
    }
}
