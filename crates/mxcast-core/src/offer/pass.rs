//! A pass as an operation: `quantize`, `activate`, `hadamard_transform` or `amax`, by its epilogue.

use std::{mem, ptr};

use super::Access::{Read, Write};
use super::cast::{Names, Storage};
use super::trial::{Pair, Trial, Verdict};
use super::{Description, Operation, View, pass_trials};
use crate::activation::Curve;
use crate::config::Scheme;
use crate::groups::{Extent, Split};
use crate::job::{Blocks, Epilogue, Job, Matrix, Pass, Plan, Side, Source, Stage};
use crate::shapes::InputShape;
use crate::{DType, Direction, Float, Scaling};

impl Operation for Pass {
    fn describe(&mut self, d: &mut Description) {
        let Source { extent, dtype, activation, parameters, .. } = self.source;
        let is_amax = self.is_amax();
        // Every field is named, so that a new one cannot be forgotten.
        let Self { source, epilogue, amax, partial_sums, noop, finds_amax: _ } = self;
        d.name(if is_amax { "amax" } else { "activate" }, None, Some(dtype));
        describe_inputs(source, d);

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
                d.name("hadamard_transform", None, Some(dtype));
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

        let constants: &[_] = match activation.map(|activation| activation.curve()) {
            Some(Curve::ClampedSilu) => &[
                ("limit", parameters.limit),
                ("alpha", parameters.alpha),
                ("offset", parameters.offset),
            ],
            Some(Curve::Situ) => &[("beta1", parameters.beta1), ("beta2", parameters.beta2)],
            _ => &[],
        };
        constants.iter().for_each(|&(name, value)| d.number(name, value));
        d.groups(&mut source.extent);
        d.noop(noop);
    }

    /// Copies a given amax to the output beforehand, so that the kernel finds it in a tensor.
    fn simplify(&mut self, plan: &Plan) -> Result<Option<Job<'static>>, &'static str> {
        // TEMPORARY
        if self.source.transform.is_some()
            || self.source.gate_interleave != 0
            || self.source.extent.is_ragged()
            || matches!(&self.epilogue, Epilogue::Blocks(b) if b.scheme.transpose || b.scheme.search || b.sides().any(|(_, s)| s.amax.is_gain))
        {
            return Err("this call is not offered to backends");
        }
        if self.is_amax() && plan.job(Stage::Clear).is_none() {
            return Err("a call that only raises an amax is not offered to backends");
        }
        let record = self.record_amax();
        let Epilogue::Blocks(blocks) = &mut self.epilogue else { return Ok(None) };
        let is_shared = shares_amax(blocks)
            || matches!(plan.job(Stage::Prepare), Some(Job::Pass(pass)) if !pass.amax[1].is_null());
        for side in [&mut blocks.rowwise, &mut blocks.columnwise].into_iter().flatten() {
            let copy = mem::replace(&mut side.record, ptr::null_mut());
            if side.amax.data.is_null() {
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
            Epilogue::Nothing => self.partial_sums.is_null(),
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
        pass.resize(Extent { rows: 0, cols: 0, split });
        Some(Job::Pass(pass))
    }

    /// Gives the values another shape, with contiguous inputs and padded scales.
    pub(super) fn resize(&mut self, extent: Extent) {
        self.source.extent = extent;
        let [input, grad] = widths(&self.source);
        self.source.input.stride = input;
        self.source.grad = self.source.grad.map(|matrix| Matrix { stride: grad, ..matrix });
        if let Epilogue::Blocks(blocks) = &mut self.epilogue {
            for (storage, side) in sides(blocks, &extent) {
                side.scales.layout = storage.padded(&side.scales);
            }
        }
    }
}

/// The columns of the input and of the gradient; see [`Source`].
fn widths(source: &Source) -> [usize; 2] {
    let cols = source.extent.cols;
    match (source.activation.is_some_and(|activation| activation.is_gated()), source.grad) {
        (false, _) => [cols, cols],
        (true, None) => [2 * cols, cols],
        (true, Some(_)) => [cols, cols / 2],
    }
}

/// The shape of the partial column sums.
fn workspace(source: &Source) -> [usize; 2] {
    let Source { extent, activation, grad, .. } = *source;
    let split = extent.split.map(Split::outline);
    let matrix = (extent.rows, widths(source)[0]);
    InputShape { matrix, activation, backward: grad.is_some(), split }.dbias_workspace()
}

fn describe_inputs(source: &mut Source, d: &mut Description) {
    let [input_cols, grad_cols] = widths(source);
    let Source { extent, dtype, input, grad, activation, parameters: _, .. } = source;
    d.choice("activation", activation.map(|activation| activation.name()));
    d.flag("backward", grad.is_some());
    d.require_width(grad_cols);
    for (name, matrix, cols) in [("grad", grad.as_mut(), grad_cols), ("x", Some(input), input_cols)]
    {
        let Some(Matrix { data, stride }) = matrix else { continue };
        d.require(*stride == cols, "backends need contiguous input");
        d.tensor(name, data, View::matrix(dtype.dtype(), [extent.rows, cols]), Read);
    }
}

/// The copies that are written, and how each is stored.
pub(super) fn sides<'b>(
    blocks: &'b mut Blocks,
    extent: &Extent,
) -> impl Iterator<Item = (Storage, &'b mut Side)> + use<'b> {
    let (format, scale_dtype, extent) =
        (blocks.scheme.format, blocks.scheme.scale_type.dtype(), *extent);
    let sides = Direction::ALL.iter().zip([&mut blocks.rowwise, &mut blocks.columnwise]);
    sides.filter_map(move |(&direction, side)| {
        Some((Storage { format, scale_dtype, direction, extent }, side.as_mut()?))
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
        ..
    } = blocks.scheme;
    d.name("quantize", Some(format), d.dtype);
    d.directions(rowwise, columnwise);
    d.flag("swizzle", swizzle);
    d.flag("block_2d", block_2d);
    for (storage, side) in sides(blocks, extent) {
        d.side(Names::of(storage.direction), side, &storage, Write);
    }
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
