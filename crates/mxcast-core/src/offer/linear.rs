//! The operation `linear`: its arguments, its trials, and the bound that a kernel must keep.

use super::Access::{Read, Write};
use super::cast::{self, Names};
use super::trial::{Pair, Trial, Verdict, member_count, sizes_at_ends, step};
use super::values::{finite, mix, value};
use super::{Description, Operation, View};
use crate::groups::{Extent, Split};
use crate::job::{Job, Side};
use crate::linear::{Linear, Storage, Tokens};
use crate::minifloat::power_of_two;
use crate::{DType, Direction, reference};

/// `[M, N, K]`: whole tiles, ragged ones, the least, and thousands of each.
const SHAPES: [[usize; 3]; 7] = [
    [1, 128, 128],
    [64, 256, 512],
    [7, 161, 208],
    [1, 1, 16],
    [5000, 16, 32],
    [3, 4224, 128],
    [20, 24, 4224],
];

/// What the parts and the options of one quantized operand are called.
struct Operand {
    parts: Names,
    swizzle: &'static str,
    pad_scales: &'static str,
    scale_options: [&'static str; 2],
    row_scaled: &'static str,
}

const W: Operand = Operand {
    parts: Names { data: "data", scale: "scale", amax: "amax", amax_value: "amax_value" },
    swizzle: "swizzle",
    pad_scales: "pad_scales",
    scale_options: ["scale_type", "scale_bound"],
    row_scaled: "row_scaled",
};

const X: Operand = Operand {
    parts: Names { data: "x_data", scale: "x_scale", amax: "x_amax", amax_value: "x_amax_value" },
    swizzle: "x_swizzle",
    pad_scales: "x_pad_scales",
    scale_options: ["x_scale_type", "x_scale_bound"],
    row_scaled: "x_row_scaled",
};

fn rowwise(storage: Storage, extent: Extent, side: &Side) -> cast::Storage {
    let (packing, scale_dtype) = (storage.format.into(), storage.scale_type.dtype());
    let pad_scales = cast::is_padded(&side.scales);
    cast::Storage { packing, scale_dtype, direction: Direction::Rowwise, extent, pad_scales }
}

impl Operand {
    fn describe(
        &self,
        d: &mut Description,
        storage: Storage,
        extent: Extent,
        side: &mut Side,
        range: f32,
    ) {
        let Storage { format, scale_type, swizzle, row_scaled } = storage;
        d.flag(self.swizzle, swizzle);
        d.named_scale_options(self.scale_options, format, scale_type, range);
        d.flag(self.row_scaled, row_scaled);
        let stored = rowwise(storage, extent, side);
        d.pad_scales(self.pad_scales, stored.pad_scales);
        d.side(self.parts, side, &stored, Read);
        if format.has_tensor_scale() {
            d.global_amax(
                self.parts,
                &mut side.amax,
                extent.amax_len(Direction::Rowwise, row_scaled),
            );
        }
    }

    /// Fills in finite values of up to about 4, so that no product overflows float16.
    fn fill(&self, trial: &mut Trial, storage: Storage, seed: u32) {
        let (Storage { format, scale_type, .. }, names) = (storage, self.parts);
        let (element, random) =
            (format.element(), |index: usize| mix(index as u32 * 4 + seed) >> 8);
        let top = match scale_type.minifloat() {
            Some(scale_type) => scale_type.largest_code,
            None => 127 - element.largest_exponent() as u8,
        };
        let spread = if format.has_tensor_scale() { 24 } else { 3 };
        trial.fill_floats(names.amax, |_, index| amax(random(index)));
        trial.fill_bytes(names.scale, |index| top - (random(index) >> 8) as u8 % spread);
        trial.fill_bytes(names.data, |index| finite(format, random(index) as u8));
    }
}

fn amax(random: u32) -> f32 {
    0.3 + (random % 1000) as f32 * 0.0037
}

impl Linear {
    /// The same kind of job with another shape.
    fn resized(mut self, [tokens, rows, cols]: [usize; 3]) -> Self {
        let split = self.extent.split.map(|split| Split { count: member_count(rows), ..split });
        self.tokens = tokens;
        self.extent = Extent { rows: rows * split.map_or(1, |split| split.count), cols, split };
        let x_extent = self.x_extent();
        let resize = |side: &mut Side, storage, extent| {
            rowwise(storage, extent, side).fit(&mut side.scales, &[]);
            side.amax.value = amax(mix(rows as u32));
        };
        resize(&mut self.weight, self.config.weight, self.extent);
        match &mut self.x {
            Tokens::Values(x) => x.stride = cols,
            Tokens::Quantized { side, .. } => resize(side, self.config.x_storage(), x_extent),
        }
        self
    }
}

impl Operation for Linear {
    fn describe(&mut self, d: &mut Description) {
        let (x_extent, outputs) = (self.x_extent(), self.outputs());
        let Self { config, x, tokens, weight, extent, range, counts, bias, output } = self;
        let dtype = config.dtype.dtype();
        d.name("linear", Some(config.weight.format), Some(config.dtype));
        d.require_width(extent.cols);
        match x {
            Tokens::Values(x) => d.input("x", x, View::matrix(dtype, [*tokens, extent.cols])),
            Tokens::Quantized { side, range } => {
                d.choice("x_format", Some(config.x_storage().format.name()));
                X.describe(d, config.x_storage(), x_extent, side, *range);
            }
        }
        W.describe(d, config.weight, *extent, weight, *range);
        d.varies(!bias.is_null());
        let view = View::table(dtype, [extent.count(), outputs]);
        d.tensor("bias", bias, if config.experts { view } else { view.flat() }, Read);
        d.tensor("out", output, View::matrix(dtype, [*tokens, outputs]), Write);
        if let Some(counts) = counts {
            let dtype = if d.varies(counts.wide) { DType::I64 } else { DType::I32 };
            d.flag("grouped", true);
            d.choice("group_sizes", Some(dtype.name()));
            d.tensor("group_sizes", &mut counts.data, View::vector(dtype, extent.count()), Read);
        }
    }

    fn trials(&self, _: bool) -> Vec<Trial> {
        let trial = |shape @ [m, n, k]: [usize; 3]| {
            let count = member_count(n);
            let experts =
                if self.config.experts { format!(" for {count} experts") } else { String::new() };
            let label = format!("[{m}, {k}] times [{n}, {k}]{experts}");
            let mut trial = Trial::new(Job::Linear(self.resized(shape)), label);
            trial.fill_floats("x", |shape, index| value(shape, index, 0, -3..1));
            trial.fill_floats("bias", |_, index| (mix(index as u32) % 64) as f32 / 16.0 - 2.0);
            W.fill(&mut trial, self.config.weight, 1);
            if let Some(storage) = self.config.quantized_x {
                X.fill(&mut trial, storage, 2);
            }
            // Some experts have no tokens, and some tokens have no expert.
            trial.fill_integers("group_sizes", &sizes_at_ends(m / 3, m - m / 3 - m / 7, count));
            trial
        };
        SHAPES.map(trial).into()
    }

    /// Each of the two kernels may be off by the manual's bound.
    unsafe fn compare(&self, pair: &Pair, name: &str) -> Verdict {
        // SAFETY: the caller says that the job is over the expected memory, which is the host's.
        let magnitudes = unsafe { reference::magnitudes(self) };
        let dtype = self.config.dtype;
        let (epsilon, least) = (step(dtype, 1.0), step(dtype, 0.0));
        pair.within(name, |index, y| {
            let bound = |magnitude| epsilon * y.abs() + power_of_two(-15) * magnitude + least;
            Some(magnitudes[index].map_or(0.0, |magnitude| 2.0 * bound(magnitude)))
        })
    }
}
