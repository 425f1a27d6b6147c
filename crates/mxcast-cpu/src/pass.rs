//! A pass: fill each tile, and feed it to the sums, the amax and the epilogue.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use mxcast_core::job::{Blocks, Epilogue, Pass, SKIP};
use mxcast_core::reference::block;
use mxcast_core::{Direction, Float};

use crate::panel::Panel;
use crate::quantize::Quantizer;
use crate::region::{Region, SIDE, for_each_task};
use crate::simd::{LANES, Register};
use crate::storage::{Elements, Packed, ScaleBytes};
use crate::tile::{CodeTile, Tile, with_tiles};
use crate::{fast_path, reduce, source};

/// Runs a job whose tensors are borrowed.
pub(crate) unsafe fn run<R: Register>(pass: &Pass) {
    assert!(!pass.finds_amax, "only a GPU finds the amax during the cast");
    let extent = &pass.source.extent;
    // SAFETY: the job's buffers hold every member. Tasks write apart, but for atomic amaxes.
    unsafe {
        if pass.noop.as_ref() == Some(&SKIP) {
            return;
        }
        if let Epilogue::Blocks(blocks) = &pass.epilogue {
            for (_, side) in blocks.sides().filter(|(_, side)| !side.record.is_null()) {
                for index in 0..extent.count() {
                    *side.record.add(index) = side.amax.tensor_scale(index, blocks.range).amax;
                }
            }
        }
        let general = |pass: &Pass, region: Region| {
            with_tiles(|tile, codes| {
                Worker { pass, tile, codes, panel: Panel::<R>::new() }.walk(region)
            })
        };
        let work = |pass: &Pass, task: Region| fast_path::pass::<R>(pass, task, &general);
        match pass.source.reduces_rows() {
            true => reduce::run::<R>(pass, &work),
            false => for_each_task(extent, &|task| work(pass, task)),
        }
    }
}

/// Raises `amaxes[index]` to `amax`, unless the array is null. It orders bits, as a GPU does.
pub(crate) unsafe fn raise(amaxes: *mut f32, index: usize, amax: f32) {
    if !amaxes.is_null() {
        // SAFETY: the caller vouches for the element, which a pass touches only here.
        let (shared, bits) =
            (unsafe { AtomicI32::from_ptr(amaxes.add(index).cast()) }, amax.to_bits() as i32);
        if shared.load(Relaxed) < bits {
            shared.fetch_max(bits, Relaxed);
        }
    }
}

/// One thread's work on a running pass. Its methods take regions of that pass.
struct Worker<'a, R> {
    pass: &'a Pass,
    tile: &'a mut Tile,
    codes: &'a mut CodeTile,
    panel: Panel<R>,
}

impl<R: Register> Worker<'_, R> {
    /// Memory streams best along few rows, so tiles are low unless something runs down them.
    fn tile_rows(&self) -> usize {
        let runs_down = match self.pass.epilogue {
            Epilogue::Nothing | Epilogue::Values { .. } => false,
            Epilogue::Blocks(Blocks { scheme, .. }) => scheme.columnwise || scheme.block_2d,
            Epilogue::LineAmax { columns, .. } => !columns.is_null(),
            Epilogue::RotatedValues { .. } | Epilogue::RotatedAmax { .. } => true,
        };
        if runs_down || !self.pass.partial_sums.is_null() { SIDE } else { LANES }
    }

    unsafe fn walk(&mut self, task: Region) {
        let (Pass { source, epilogue, .. }, rows) = (self.pass, self.tile_rows());
        // SAFETY: the task is inside its member.
        unsafe {
            let Epilogue::Blocks(blocks) = epilogue else {
                return task.split(rows, SIDE).for_each(|region| {
                    self.prepare(region);
                    self.drain(region);
                });
            };
            let (member, format) = (task.member, blocks.scheme.format);
            let mut sides = [None, None];
            for (slot, (direction, side)) in sides.iter_mut().zip(blocks.sides()) {
                let elements = Elements::new(side, member, blocks.scheme.packing(), direction);
                let scales =
                    ScaleBytes::new(&side.scales, &source.extent, member, format, direction);
                *slot = Some((
                    direction,
                    Quantizer::<R>::new(blocks, side, direction, member),
                    elements,
                    scales,
                ));
            }
            let packed = &mut Packed::new();
            for region in task.split(rows, SIDE) {
                self.prepare(region);
                for (direction, quantizer, elements, scales) in sides.iter_mut().flatten() {
                    for lines in region.panels(*direction) {
                        self.panel.cut(self.tile, *direction, lines);
                        quantizer.quantize(&mut self.panel, lines, self.tile, packed);
                        elements.store(packed, lines, self.codes);
                        scales.store(&mut packed.scales, lines);
                    }
                    elements.flush(region, self.codes);
                }
            }
        }
    }

    /// Fills the tile with rounded values, and takes their sums and amax on the way.
    unsafe fn prepare(&mut self, region: Region) {
        let (Pass { source, amax, partial_sums, .. }, member) = (self.pass, region.member);
        // SAFETY: the workspace has a row for every chunk, and each amax an element per member.
        unsafe {
            source::fill::<R>(self.tile, source, region);
            if !partial_sums.is_null() {
                let chunk_rows = source.chunk_rows();
                for first in (0..region.rows).step_by(chunk_rows) {
                    let chunk = (member.first_padded_row + region.first_row + first) / chunk_rows;
                    let sums = partial_sums.add(chunk * member.cols + region.first_col);
                    self.tile.sum_columns::<R>(
                        first..region.rows.min(first + chunk_rows),
                        region.cols,
                        sums,
                    );
                }
            }
            let dtype = self.pass.value_dtype();
            let is_computed = source.activation.is_some() || source.transform.is_some();
            if dtype != Float::F32 && (is_computed || dtype != source.dtype) {
                self.tile.round::<R>(region, dtype);
            }
            if !amax[0].is_null() {
                let largest = self.tile.amax::<R>(0..region.rows, 0..region.cols);
                amax.iter().for_each(|&amaxes| raise(amaxes, member.index, largest));
            }
        }
    }

    /// Feeds the tile to an epilogue that does not quantize.
    unsafe fn drain(&mut self, region: Region) {
        let (Self { pass, tile, panel, .. }, member) = (self, region.member);
        // SAFETY: each of the epilogue's buffers holds the member.
        unsafe {
            match pass.epilogue {
                Epilogue::Nothing | Epilogue::Blocks(_) => {}
                Epilogue::Values { data, dtype } => tile.store::<R>(region, data, dtype),
                Epilogue::RotatedValues { data, mask } => {
                    for lines in region.panels(Direction::Columnwise) {
                        panel.cut(tile, Direction::Columnwise, lines);
                        panel.rotate(lines.len, mask);
                        let first = member.first_element + lines.first * member.rows + lines.start;
                        panel.write_bf16(lines, data.add(2 * first), 2 * member.rows);
                    }
                }
                Epilogue::RotatedAmax { amax, mask } => {
                    for lines in region.panels(Direction::Columnwise) {
                        panel.cut(tile, Direction::Columnwise, lines);
                        panel.rotate(lines.len, mask);
                        raise(amax, member.index, block::amax(panel.amaxes(lines.len)));
                    }
                }
                Epilogue::LineAmax { rows, columns } => {
                    let outputs = [(Direction::Rowwise, rows), (Direction::Columnwise, columns)];
                    for (direction, amaxes) in outputs.into_iter().filter(|(_, to)| !to.is_null()) {
                        for lines in region.panels(direction) {
                            panel.cut(tile, direction, lines);
                            let first = member.first_amax(direction, true) + lines.first;
                            let found = panel.amaxes(lines.len);
                            (0..lines.count)
                                .for_each(|line| raise(amaxes, first + line, found[line]));
                        }
                    }
                }
            }
        }
    }
}
