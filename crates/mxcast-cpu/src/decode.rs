//! Dequantizing: each element times its block's factor, rounded once.

use mxcast_core::config::DecodeConfig;
use mxcast_core::groups::Member;
use mxcast_core::job::Decode;
use mxcast_core::{Direction, ScaleType};

use crate::codec::{E2M1, E4M3, UE5M3, biased_power_of_two, for_format};
use crate::fast_path;
use crate::panel::{Panel, rotate_back};
use crate::region::{Lines, Region, SIDE, for_each_task};
use crate::scale::global_amax;
use crate::simd::{LANES, Register, Vector};
use crate::storage::{Elements, Packed, ScaleBytes};
use crate::tile::with_tiles;

/// Runs a job whose tensors are borrowed.
pub(crate) unsafe fn run<R: Register>(job: &Decode) {
    // SAFETY: the job's buffers hold every member, and each task writes its own values.
    unsafe {
        let general = |region: Region| walk::<R>(job, region);
        for_each_task(&job.extent, &|task| fast_path::decode::<R>(job, task, &general));
    }
}

unsafe fn walk<R: Register>(job: &Decode, task: Region) {
    let (DecodeConfig { format, direction, dtype, .. }, member) = (job.config, task.member);
    let elements = Elements::new(&job.side, member, job.config.packing(), direction);
    let scales = ScaleBytes::new(&job.side.scales, &job.extent, member, format, direction);
    let (panel, packed) = (&mut Panel::<R>::new(), &mut Packed::new());
    let rows = if direction == Direction::Rowwise { LANES } else { SIDE };
    with_tiles(|tile, codes| {
        for region in task.split(rows, SIDE) {
            // SAFETY: the region is inside its member.
            unsafe {
                elements.fetch(region, codes);
                for lines in region.panels(direction) {
                    elements.load(packed, lines, codes);
                    scales.load(&mut packed.scales, lines);
                    if job.config.rotated {
                        expand_rotated(job, member, lines, packed, panel);
                    } else {
                        expand(job, member, lines, packed, panel);
                    }
                    panel.paste(tile, direction, lines);
                }
                tile.store::<R>(region, job.output, dtype);
            }
        }
    });
}

/// Turns `packed` into values.
unsafe fn expand<R: Register>(
    job: &Decode,
    member: &Member,
    lines: Lines,
    packed: &Packed<R>,
    panel: &mut Panel<R>,
) {
    let DecodeConfig { format, direction, row_scaled, .. } = job.config;
    stage!(R, {
        // SAFETY: passed on from the caller.
        let amax =
            unsafe { global_amax::<R>(&job.side.amax, member, direction, lines, row_scaled) };
        for_format!(format, ELEMENT, BLOCK, {
            const PER_WORD: usize = 32 / ELEMENT.bits as usize;
            for block in 0..lines.len.div_ceil(BLOCK) {
                let factor = factor(job, packed.scales[block], amax);
                for word in block * BLOCK / PER_WORD..(block + 1) * BLOCK / PER_WORD {
                    let values = &mut panel.0.as_chunks_mut::<PER_WORD>().0[word];
                    for i in 0..PER_WORD {
                        values[i] = ELEMENT.decode(packed.words[word] >> (i as u32 * ELEMENT.bits))
                            * factor;
                    }
                }
            }
        })
    });
}

/// Turns `packed`, which is a rotated copy in NVFP4, into the values before the rotation.
unsafe fn expand_rotated<R: Register>(
    job: &Decode,
    member: &Member,
    lines: Lines,
    packed: &Packed<R>,
    panel: &mut Panel<R>,
) {
    let DecodeConfig { direction, row_scaled, .. } = job.config;
    stage!(R, {
        // SAFETY: passed on from the caller.
        let amax =
            unsafe { global_amax::<R>(&job.side.amax, member, direction, lines, row_scaled) };
        for block in 0..lines.len / 16 {
            let mut elements = [Vector::zero(); 16];
            for i in 0..16 {
                elements[i] = E2M1.decode(packed.words[2 * block + i / 8] >> (i as u32 % 8 * 4));
            }
            rotate_back(&mut elements, job.hadamard_mask);
            let factor = factor(job, packed.scales[block], amax);
            for i in 0..16 {
                panel.0[16 * block + i] = elements[i] * factor;
            }
        }
    });
}

/// What the elements of blocks with these scale bytes are multiplied by.
#[inline(always)]
pub(crate) fn factor<R: Register>(job: &Decode, code: Vector<R>, amax: Vector<R>) -> Vector<R> {
    match job.config.scale_type {
        ScaleType::E4M3 => E4M3.decode(code) * amax * (1.0 / job.range),
        ScaleType::UE5M3 => UE5M3.decode(code) * amax * (1.0 / job.range),
        _ => (code << 23).if_less(f32::INFINITY, biased_power_of_two(code), f32::NAN),
    }
}
