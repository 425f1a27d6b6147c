//! The operations that read a quantized tensor: `dequantize`, `swizzle` and `unswizzle`.

use super::Access::{Read, Write};
use super::cast::{Names, Storage, is_padded};
use super::trial::{Division, Pair, SHAPES, Trial, Verdict};
use super::values::{finite, mix};
use super::{Description, Operation, View};
use crate::config::DecodeConfig;
use crate::groups::GRANULE;
use crate::job::{Decode, Job, Relayout};
use crate::layout::{Order, Packing};
use crate::{DType, Direction, Float};

impl Decode {
    fn storage(&self) -> Storage {
        let Self { config, extent, side, .. } = *self;
        let (packing, scale_dtype) = (config.packing(), config.scale_type.dtype());
        let pad_scales = is_padded(&side.scales);
        Storage { packing, scale_dtype, direction: config.direction, extent, pad_scales }
    }

    /// A random scale under which every element is finite in the output's type.
    fn random_scale(&self, random: u32) -> u8 {
        let DecodeConfig { format, scale_type, dtype, .. } = self.config;
        let (exponents, span) = if dtype == Float::F16 { (15, 32) } else { (127, u32::MAX) };
        let (top, span) = match scale_type.minifloat() {
            Some(scale_type) => (scale_type.largest_code.into(), u32::MAX),
            None => ((126 + exponents - format.element().largest_exponent()) as u32, span),
        };
        (top - random % span.min(top + 1)) as u8
    }
}

impl Operation for Decode {
    fn describe(&mut self, d: &mut Description) {
        let storage = self.storage();
        let Self { config, extent, side, range, hadamard_mask, output } = self;
        let DecodeConfig {
            format,
            scale_type,
            direction,
            swizzle,
            row_scaled,
            rotated,
            transpose,
            grouped: _,
            ragged: _,
            dtype,
        } = *config;
        d.name("dequantize", Some(format), Some(dtype));
        d.directions(direction == Direction::Rowwise, direction == Direction::Columnwise);
        d.flag("transpose", transpose);
        d.flag("swizzle", swizzle);
        d.pad_scales("pad_scales", storage.pad_scales);
        d.scale_options(format, scale_type, *range);
        d.flag("row_scaled", row_scaled);
        d.flag("hadamard", rotated);
        d.require_width(extent.cols);
        let names = Names::of(direction);
        d.side(names, side, &storage, Read);
        if format.has_tensor_scale() {
            d.global_amax(names, &mut side.amax, extent.amax_len(direction, row_scaled));
        }
        d.tensor("out", output, View::matrix(dtype.dtype(), [extent.rows, extent.cols]), Write);
        if rotated {
            d.integer("hadamard", (*hadamard_mask).into());
        }
        d.groups(extent);
    }

    fn trials(&self, _: bool) -> Vec<Trial> {
        let DecodeConfig { format, direction, rotated, .. } = self.config;
        let packs_rows = format.packs_pairs() && direction == Direction::Columnwise;
        let multiple = if rotated { 16 } else { 1 + usize::from(packs_rows) };
        let names = Names::of(direction);
        let amax = |random: u32| 0.3 + (random % 1000) as f32 * 0.037;
        let trial = |[rows, cols]: [usize; 2]| {
            let division = Division::new(&self.extent, [rows, cols], [multiple, GRANULE]);
            let random = |salt: u32, index: usize| mix((index + rows) as u32 * 4 + salt) >> 8;
            let mut job = Self { extent: division.extent, ..*self };
            job.storage().fit(&mut job.side.scales, &division.members);
            job.side.amax.value = amax(random(0, 0));
            job.hadamard_mask = random(3, 0) as u16;
            let mut trial = Trial::divided(Job::Decode(job), division);
            trial.fill_floats(names.amax, |_, index| amax(random(0, index)));
            trial.fill_bytes(names.scale, |index| self.random_scale(random(1, index)));
            trial.fill_bytes(names.data, |index| finite(format, random(2, index) as u8));
            trial
        };
        SHAPES.map(trial).into()
    }

    /// The sign of a zero is free.
    unsafe fn compare(&self, pair: &Pair, name: &str) -> Verdict {
        pair.within(name, |_, _| Some(0.0))
    }
}

impl Relayout {
    fn storage(&self) -> Storage {
        let Self { format, direction, extent, from, to } = *self;
        let compact = if from.layout.order == Order::Swizzled { to } else { from };
        let transpose = direction == Direction::Columnwise
            && !format.packs_pairs()
            && matches!(compact.layout.order, Order::LineMajor { .. });
        let (packing, pad_scales) = (Packing { format, transpose }, is_padded(&compact));
        Storage { packing, scale_dtype: DType::U8, direction, extent, pad_scales }
    }
}

impl Operation for Relayout {
    fn describe(&mut self, d: &mut Description) {
        let storage = self.storage();
        let Self { format, direction, extent, from, to } = self;
        // One built-in kernel serves all of these.
        let is_undone = d.varies(from.layout.order == Order::Swizzled);
        let (format, direction) = (d.varies(*format), d.varies(*direction));
        d.varies(extent.split.is_some());
        d.name(if is_undone { "unswizzle" } else { "swizzle" }, Some(format), None);
        d.directions(direction == Direction::Rowwise, direction == Direction::Columnwise);
        let transpose = d.varies(storage.packing.transpose);
        d.flag("transpose", transpose);
        d.pad_scales("pad_scales", storage.pad_scales);
        d.scales("scale", from, &storage, Read);
        d.scales("out", to, &storage, Write);
        d.integer("rows", extent.rows as i64);
        d.integer("columns", extent.cols as i64);
        d.groups(extent);
    }

    /// The padding of the input is random too, and must not be copied.
    fn trials(&self, _: bool) -> Vec<Trial> {
        let trial = |shape| {
            let division = Division::new(&self.extent, shape, [1, 1]);
            let mut job = Self { extent: division.extent, ..*self };
            let storage = job.storage();
            storage.fit(&mut job.from, &division.members);
            storage.fit(&mut job.to, &division.members);
            let mut trial = Trial::divided(Job::Relayout(job), division);
            trial.fill_bytes("scale", |index| (mix(index as u32) >> 8) as u8);
            trial
        };
        // This operation has no rule about the width.
        SHAPES.into_iter().chain([[5, 70]]).map(trial).collect()
    }
}
