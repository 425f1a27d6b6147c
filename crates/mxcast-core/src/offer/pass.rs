//! A pass as an operation. Its epilogue makes it `quantize`, `activate`, `hadamard_transform` or
//! `amax`, and a norm turns the first two into `quantize_norm` and `norm`.

use std::{mem, ptr};

use super::Access::{Read, Write};
use super::cast::{Names, Storage, is_padded};
use super::trial::{Pair, Trial, Verdict};
use super::{Description, Operation, View, pass_trials};
use crate::config::Scheme;
use crate::groups::{Extent, Member, Split};
use crate::job::{Blocks, Epilogue, Job, Pass, Plan, Side, Source, Stage, Transform};
use crate::shapes::InputShape;
use crate::{DType, Direction, Float, Scaling};

impl Operation for Pass {
    fn describe(&mut self, d: &mut Description) {
        let Source { extent, dtype, .. } = self.source;
        let is_amax = self.is_amax();
        // Every field is named, so that a new one cannot be forgotten.
        let Self { source, epilogue, amax, partial_sums, noop, finds_amax: _ } = self;
        let has_norm = matches!(source.transform, Some(Transform::Norm(_)));
        let (name, format) = match epilogue {
            Epilogue::Blocks(blocks) => {
                (if has_norm { "quantize_norm" } else { "quantize" }, Some(blocks.scheme.format))
            }
            Epilogue::RotatedValues { .. } => ("hadamard_transform", None),
            _ if is_amax => ("amax", None),
            _ => (if has_norm { "norm" } else { "activate" }, None),
        };
        d.name(name, format, Some(dtype));
        source.describe(d);

        let values = |dtype: Float, shape| View::matrix(dtype.dtype(), shape);
        let amaxes =
            |direction, per_line| View::vector(DType::F32, extent.amax_len(direction, per_line));
        let per_member = amaxes(Direction::Rowwise, false);
        match epilogue {
            Epilogue::Nothing => {}
            Epilogue::Blocks(blocks) => describe_blocks(blocks, &extent, d),
            Epilogue::Values { data, dtype: out } => {
                d.choice("dtype", (*out != dtype).then_some(out.name()));
                d.tensor("out", data, values(*out, [extent.rows, extent.cols]), Write);
            }
            Epilogue::RotatedValues { data, mask } => {
                let view = values(Float::BF16, [extent.cols, extent.rows]);
                d.tensor(
                    "out",
                    data,
                    if extent.split.is_some() { view.flat() } else { view },
                    Write,
                );
                d.integer("hadamard", (*mask).into());
            }
            Epilogue::RotatedAmax { amax: rotated, mask } => {
                d.directions(!amax[0].is_null(), true);
                d.flag("hadamard", true);
                d.tensor("columnwise_amax", rotated, per_member, Write);
                d.integer("hadamard", (*mask).into());
            }
            Epilogue::LineAmax { rows, columns } => {
                d.directions(!rows.is_null(), !columns.is_null());
                d.flag("row_scaled", true);
                d.tensor("amax", rows, amaxes(Direction::Rowwise, true), Write);
                d.tensor("columnwise_amax", columns, amaxes(Direction::Columnwise, true), Write);
            }
        }
        d.flag("track_amax", !is_amax && !amax[0].is_null());
        d.tensor("amax", &mut amax[0], per_member, Write);
        if d.varies(!amax[1].is_null()) {
            d.flag("columnwise", true);
            d.tensor("columnwise_amax", &mut amax[1], per_member, Write);
        }
        if !partial_sums.is_null() {
            d.flag("dbias", true);
            let view = View::table(DType::F32, workspace(source));
            d.tensor("workspace", partial_sums, view, Write);
        }

        source.describe_constants(d);
        d.groups(&mut source.extent);
        d.noop(noop);
    }

    /// Copies a given amax to the output beforehand, so that the kernel finds it in a tensor.
    fn simplify(&mut self, plan: &Plan) -> Result<Option<Job<'static>>, &'static str> {
        if self.is_amax() && plan.job(Stage::Clear).is_none() {
            return Err("a call that only raises an amax is not offered to backends");
        }
        let record = self.record_amax();
        let Epilogue::Blocks(blocks) = &mut self.epilogue else { return Ok(None) };
        let is_shared = shares_amax(blocks)
            || matches!(plan.job(Stage::Prepare), Some(Job::Pass(pass)) if !pass.amax[1].is_null());
        for side in [&mut blocks.rowwise, &mut blocks.columnwise].into_iter().flatten() {
            let copy = mem::replace(&mut side.record, ptr::null_mut());
            if side.amax.data.is_null() && !side.amax.is_gain {
                side.amax.data = copy;
            }
        }
        if let (true, Some(a), Some(b)) = (is_shared, &mut blocks.rowwise, &mut blocks.columnwise) {
            a.amax = if a.amax.data.is_null() { b.amax } else { a.amax };
            b.amax = a.amax;
        }
        Ok(record)
    }

    fn trials(&self, optional_noop: bool) -> Vec<Trial> {
        pass_trials::trials(self, optional_noop)
    }

    unsafe fn compare(&self, pair: &Pair, name: &str) -> Verdict {
        // SAFETY: passed on from the caller.
        unsafe { pass_trials::compare(self, pair, name) }
    }
}

impl Pass {
    /// Whether amaxes are all that it writes.
    pub(super) fn is_amax(&self) -> bool {
        match self.epilogue {
            Epilogue::Nothing => self.partial_sums.is_null() && !self.source.reduces_rows(),
            Epilogue::RotatedAmax { .. } | Epilogue::LineAmax { .. } => true,
            Epilogue::Blocks(_) | Epilogue::Values { .. } | Epilogue::RotatedValues { .. } => false,
        }
    }

    /// The job that copies a given amax to the output, which is all that a cast of no values does.
    fn record_amax(&self) -> Option<Job<'static>> {
        let Epilogue::Blocks(blocks) = &self.epilogue else { return None };
        blocks.sides().find(|(_, side)| !side.record.is_null())?;
        let split = self.source.extent.split.map(|split| Split { rows: None, cols: None, ..split });
        let mut pass = *self;
        pass.source.transform = None;
        pass.resize(Extent { rows: 0, cols: 0, split }, &[]);
        Some(Job::Pass(pass))
    }

    /// Gives the values another shape, with contiguous inputs and scales to suit.
    pub(super) fn resize(&mut self, extent: Extent, members: &[Member]) {
        self.source.extent = extent;
        self.source.make_contiguous();
        if let Epilogue::Blocks(blocks) = &mut self.epilogue {
            sides(blocks, &extent)
                .for_each(|(storage, side)| storage.fit(&mut side.scales, members));
        }
    }
}

/// The shape of the partial column sums.
fn workspace(source: &Source) -> [usize; 2] {
    let Source { extent, activation, grad, .. } = *source;
    let split = extent.split.map(Split::outline);
    let matrix = (extent.rows, source.widths()[0]);
    InputShape { matrix, activation, backward: grad.is_some(), split }.dbias_workspace()
}

/// Whether the scales of every copy are whole tiles.
fn pads_scales(blocks: &Blocks) -> bool {
    blocks.sides().all(|(_, side)| is_padded(&side.scales))
}

/// The copies that are written, and how each is stored.
pub(super) fn sides<'b>(
    blocks: &'b mut Blocks,
    extent: &Extent,
) -> impl Iterator<Item = (Storage, &'b mut Side)> + use<'b> {
    let (packing, scale_dtype) = (blocks.scheme.packing(), blocks.scheme.scale_type.dtype());
    let (extent, pad_scales) = (*extent, pads_scales(blocks));
    let sides = Direction::ALL.iter().zip([&mut blocks.rowwise, &mut blocks.columnwise]);
    sides.filter_map(move |(&direction, side)| {
        Some((Storage { packing, scale_dtype, direction, extent, pad_scales }, side.as_mut()?))
    })
}

/// Whether one amax serves every copy.
pub(super) fn shares_amax(blocks: &Blocks) -> bool {
    let (Some(Side { amax: a, .. }), Some(Side { amax: b, .. })) =
        (&blocks.rowwise, &blocks.columnwise)
    else {
        return !blocks.scheme.row_scaled;
    };
    a.data == b.data && (!a.data.is_null() || a.value.to_bits() == b.value.to_bits())
}

fn describe_blocks(blocks: &mut Blocks, extent: &Extent, d: &mut Description) {
    let Scheme {
        format,
        rowwise,
        columnwise,
        swizzle,
        block_2d,
        scale_rounding,
        scale_type,
        four_over_six,
        four_over_six_fast,
        row_scaled,
        hadamard,
        stochastic,
        transpose,
        search,
        importance: _,
    } = blocks.scheme;
    d.directions(rowwise, columnwise);
    d.flag("transpose", transpose);
    d.flag("swizzle", swizzle);
    d.pad_scales("pad_scales", pads_scales(blocks));
    d.flag("block_2d", block_2d);
    d.flag("search", search);
    for (storage, side) in sides(blocks, extent) {
        d.side(Names::of(storage.direction), side, &storage, Write);
    }
    d.tensor("importance", &mut blocks.importance, View::vector(DType::F32, extent.cols), Read);
    if let Scaling::PowerOfTwo(usual) = format.scaling() {
        return d
            .choice("scale_rounding", (scale_rounding != usual).then_some(scale_rounding.name()));
    }

    d.choice("four_over_six", four_over_six.map(|metric| metric.name()));
    d.flag("four_over_six_fast", four_over_six_fast);
    d.scale_options(format, scale_type, blocks.range);
    d.flag("row_scaled", row_scaled);
    d.flag("hadamard", hadamard);
    d.flag("rng", stochastic);
    let is_shared = !d.varies(!shares_amax(blocks));
    let mut shared = None;
    for (Storage { direction, .. }, side) in sides(blocks, extent) {
        let len = extent.amax_len(direction, row_scaled);
        match shared {
            Some(amax) => side.amax = amax,
            None if is_shared => d.global_amax(Names::of(Direction::Rowwise), &mut side.amax, len),
            None => d.global_amax(Names::of(direction), &mut side.amax, len),
        }
        shared = is_shared.then_some(side.amax);
    }

    let Blocks { hadamard_mask, hadamard_matrix, rng, .. } = blocks;
    if !hadamard {
        *hadamard_matrix = ptr::null();
    } else if d.varies(!hadamard_matrix.is_null()) {
        d.tensor("hadamard_matrix", hadamard_matrix, View::table(DType::BF16, [16, 16]), Read);
    } else {
        d.integer("hadamard", (*hadamard_mask).into());
    }
    if d.varies(!rng.data.is_null()) {
        d.tensor("rng", &mut rng.data, View::vector(DType::I64, 2), Read);
    } else if stochastic {
        d.integer("rng_seed", rng.value[0].cast_signed());
        d.integer("rng_offset", rng.value[1].cast_signed());
    }
}
