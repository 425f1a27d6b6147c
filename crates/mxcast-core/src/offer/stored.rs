//! The operations that read a quantized tensor: `dequantize`, `swizzle` and `unswizzle`.

use super::Access::{Read, Write};
use super::cast::{Names, Storage};
use super::trial::{Division, Pair, SHAPES, Trial, Verdict};
use super::values::mix;
use super::{Description, Operation, View};
use crate::config::DecodeConfig;
use crate::job::{Decode, Job, Relayout};
use crate::layout::Order;
use crate::{DType, Direction, Float};

impl Decode {
    fn storage(&self) -> Storage {
        let DecodeConfig { format, scale_type, direction, .. } = self.config;
        Storage { format, scale_dtype: scale_type.dtype(), direction, extent: self.extent }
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
            grouped: _,
            transpose: _, // TEMPORARY
            ragged: _,
            dtype,
        } = *config;
        d.name("dequantize", Some(format), Some(dtype));
        d.directions(direction == Direction::Rowwise, direction == Direction::Columnwise);
        d.flag("swizzle", swizzle);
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
        let multiple =
            if rotated { 16 } else { 1 + usize::from(self.config.packing().transposes(direction)) };
        let (names, element) = (Names::of(direction), format.element());
        let amax = |random: u32| 0.3 + (random % 1000) as f32 * 0.037;
        let finite =
            |code: u8| (code & element.sign) | (code & !element.sign).min(element.largest_code);
        let trial = |[rows, cols]: [usize; 2]| {
            let rows = rows.next_multiple_of(multiple);
            let division = Division::new(&self.extent, [rows, cols]);
            let random = |salt: u32, index: usize| mix((index + rows) as u32 * 4 + salt) >> 8;
            let mut job = Self { extent: division.extent, ..*self };
            job.side.scales.layout = job.storage().padded(&job.side.scales);
            job.side.amax.value = amax(random(0, 0));
            job.hadamard_mask = random(3, 0) as u16;
            let mut trial = Trial::divided(Job::Decode(job), division);
            trial.fill_floats(names.amax, |_, index| amax(random(0, index)));
            trial.fill_bytes(names.scale, |index| self.random_scale(random(1, index)));
            trial.fill_bytes(names.data, |index| match random(2, index) as u8 {
                pair if format.packs_pairs() => pair,
                code => finite(code),
            });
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
        let Self { format, direction, extent, .. } = *self;
        Storage { format, scale_dtype: DType::U8, direction, extent }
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
        d.scales("scale", from, &storage, Read);
        d.scales("out", to, &storage, Write);
        d.integer("rows", extent.rows as i64);
        d.integer("columns", extent.cols as i64);
        d.groups(extent);
    }

    /// The padding of the input is random too, and must not be copied.
    fn trials(&self, _: bool) -> Vec<Trial> {
        let trial = |shape| {
            let division = Division::new(&self.extent, shape);
            let mut job = Self { extent: division.extent, ..*self };
            let storage = job.storage();
            (job.from.layout, job.to.layout) = (storage.padded(&job.from), storage.padded(&job.to));
            let mut trial = Trial::divided(Job::Relayout(job), division);
            trial.fill_bytes("scale", |index| (mix(index as u32) >> 8) as u8);
            trial
        };
        // This operation has no rule about the width.
        SHAPES.into_iter().chain([[5, 70]]).map(trial).collect()
    }
}
