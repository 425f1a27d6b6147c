//! A quantized operand of a product: random codes, stored as a cast would store them.

use mxcast::{Buffers, DType, Direction, Groups, QuantizedView, Recipe};
use mxcast_core::layout::ScaleLayout;
use mxcast_core::minifloat::{decode_e8m0, power_of_two};

use crate::choice::scramble;
use crate::{Buffer, ExactRow, Grouping, Placement, ScaleShape, Source, Views, scale_buffer};

/// NaN in every type of scale, so that padding shows if it is ever used.
const PADDING: u8 = 0xFF;

/// The numbers in a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbers {
    /// Like a layer's, with scales that differ from block to block.
    Ordinary,
    /// The smallest scales, which are subnormal, under tokens or an amax that make up for them.
    Subnormal,
    /// Each row and each token has a magnitude of its own, from anywhere in its type's range.
    Extreme,
    /// Ordinary, but one block in forty has any finite scale.
    Outliers,
    /// Ordinary, but some rows and some tokens hold a NaN or an infinity.
    Nans,
    /// Ordinary, but half of the E4M3 scales are negative, which no cast makes.
    Signed,
}

/// One member after another, each of `rows` x `cols` values.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Operand {
    /// Those of the data, the scales and the amax.
    pub names: [&'static str; 3],
    pub recipe: Recipe,
    /// The number of members, if it is a group.
    pub members: Option<usize>,
    pub rows: usize,
    pub cols: usize,
    pub numbers: Numbers,
    pub scale_shape: ScaleShape,
    /// The bytes by which data and scales are off their alignment.
    pub shift: usize,
    /// Whether NVFP4 has an amax even if it is not row-scaled.
    pub amax: bool,
}

impl Operand {
    /// The shape of all values.
    pub fn shape(&self) -> Vec<usize> {
        self.members.into_iter().chain([self.rows, self.cols]).collect()
    }

    /// The rows of all members.
    fn all_rows(&self) -> usize {
        self.members.unwrap_or(1) * self.rows
    }

    fn noise(&self, part: u64, row: usize, col: usize) -> u64 {
        let salt = u64::from(self.names[0].as_bytes()[0]) << 2 | part;
        scramble(salt << 54 ^ (row as u64) << 28 ^ col as u64)
    }

    /// Whether the one NaN or infinity of a row is at `index` of `len`, if the row has any.
    fn is_spoilt(&self, part: u64, row: usize, index: usize, len: usize) -> bool {
        let noise = || self.noise(part, row, !0 >> 36) as usize;
        self.numbers == Numbers::Nans && noise() % 9 == 0 && noise() / 9 % len == index
    }

    fn element_code(&self, row: usize, col: usize) -> u8 {
        let (kind, noise) = (self.recipe.format.element(), self.noise(0, row, col));
        let magnitude = match self.is_spoilt(0, row, col, self.cols) {
            true => kind.infinity_code.filter(|_| noise & 2 == 0).unwrap_or(kind.nan_code),
            false => ((noise >> 32) as u32 % (u32::from(kind.largest_code) + 1)) as u8,
        };
        magnitude | if noise & 1 == 1 { kind.sign } else { 0 }
    }

    fn scale_code(&self, row: usize, block: usize) -> u8 {
        let (format, noise) = (self.recipe.format, self.noise(1, row, block));
        let kind = self.recipe.resolved_scale_type().minifloat();
        // Ordinary weights are near 1, or near the top of NVFP4's range as a cast leaves them.
        let (largest, ordinary, spread) = match kind {
            Some(kind) => (kind.largest_code, kind.largest_code - 31, 32),
            None => (254, 124 - format.element().largest_exponent() as u8, 4),
        };
        let any = |noise: u64, limit: u8| ((noise >> 16) % (u64::from(limit) + 1)) as u8;
        let first = match self.numbers {
            _ if self.is_spoilt(1, row, block, format.blocks(self.cols)) => return largest + 1,
            Numbers::Outliers if noise % 40 == 0 => return any(noise, largest),
            Numbers::Subnormal => return any(noise, 8),
            Numbers::Extreme => any(self.noise(2, row, 0), largest + 1 - spread),
            _ => ordinary,
        };
        let signed = self.numbers == Numbers::Signed && noise & 1 == 1;
        (first + any(noise, spread - 1)) | kind.filter(|_| signed).map_or(0, |kind| kind.sign)
    }

    fn has_amax(&self) -> bool {
        self.recipe.format.has_tensor_scale() && (self.amax || self.recipe.row_scaled)
    }

    /// The amax of one row or one member.
    fn amax_at(&self, index: usize) -> f32 {
        let noise = self.noise(3, index, 0);
        let exponent = match self.numbers {
            Numbers::Subnormal => self.recipe.range().log2() as i32 + 4,
            Numbers::Extreme if self.recipe.row_scaled => (noise >> 32) as i32 % 40,
            _ => -1,
        };
        (1.0 + (noise % 1000) as f32 / 333.0) * power_of_two(exponent)
    }

    /// The factor that all blocks of a row share.
    fn tensor_scale(&self, row: usize) -> f64 {
        if !self.has_amax() {
            return 1.0;
        }
        let amax = self.amax_at(if self.recipe.row_scaled { row } else { row / self.rows });
        f64::from(amax) / f64::from(self.recipe.range())
    }

    /// The values of a row. Rows are counted through all members.
    pub fn exact_row(&self, row: usize) -> ExactRow {
        let (format, kind) = (self.recipe.format, self.recipe.resolved_scale_type().minifloat());
        let mut values = Vec::with_capacity(self.cols);
        for block in 0..format.blocks(self.cols) {
            let code = self.scale_code(row, block);
            let scale = f64::from(kind.map_or(decode_e8m0(code), |kind| kind.decode(code)));
            let cols = values.len()..self.cols.min(values.len() + format.block_size());
            let element = |col| format.element().decode(self.element_code(row, col));
            values.extend(cols.map(|col| f64::from(element(col)) * scale));
        }
        ExactRow::new(values, self.tensor_scale(row))
    }

    /// The data of one row.
    pub fn row_bytes(&self, row: usize) -> Vec<u8> {
        let code = |col| self.element_code(row, col);
        match self.recipe.format.packs_pairs() {
            true => (0..self.cols).step_by(2).map(|col| code(col) | code(col + 1) << 4).collect(),
            false => (0..self.cols).map(code).collect(),
        }
    }

    /// The scales of one row.
    pub fn row_scales(&self, row: usize) -> Vec<u8> {
        (0..self.recipe.format.blocks(self.cols)).map(|block| self.scale_code(row, block)).collect()
    }

    fn scales(&self) -> Buffer {
        let Self { recipe, rows, cols, .. } = *self;
        let source = Source::new(self.all_rows(), cols, mxcast_core::Float::BF16);
        let source = Source { groups: self.members.map(Grouping::uniform), ..source };
        let mut buffer = scale_buffer(&source, &recipe, Direction::Rowwise, self.scale_shape);
        let standard =
            ScaleLayout::new(recipe.format, Direction::Rowwise, rows, cols, recipe.swizzle);
        let within =
            <[usize; 2]>::try_from(&buffer.shape[..]).ok().and_then(|s| standard.within(s));
        let layout = within.unwrap_or(standard);
        buffer.bytes.fill(PADDING);
        for row in 0..self.all_rows() {
            for (block, code) in self.row_scales(row).into_iter().enumerate() {
                buffer.bytes[row / rows * standard.bytes() + layout.offset(row % rows, block)] =
                    code;
            }
        }
        Buffer { name: self.names[1], ..buffer }
    }

    /// The amaxes, if there are any.
    pub fn amaxes(&self) -> Option<Buffer> {
        let len = if self.recipe.row_scaled { self.all_rows() } else { self.members.unwrap_or(1) };
        self.has_amax().then(|| Buffer::floats(self.names[2], (0..len).map(|i| self.amax_at(i))))
    }

    /// Its data, scales and amaxes.
    pub fn buffers(&self) -> Vec<Buffer> {
        let shape = [self.all_rows(), self.recipe.format.data_bytes(self.cols)];
        let bytes: Vec<_> = (0..shape[0]).map(|row| self.row_bytes(row)).collect();
        let data = Buffer::new(self.names[0], DType::U8, &shape, bytes.concat());
        let shifted = [data, self.scales()].map(|part| part.placed(Placement::Shifted(self.shift)));
        shifted.into_iter().chain(self.amaxes()).collect()
    }

    /// It as an argument, given its own [`shape`](Self::shape).
    pub fn view<'a>(&self, views: &'a Views, shape: &'a [usize]) -> QuantizedView<'a> {
        let mut buffers = Buffers::default();
        [buffers.data, buffers.scale, buffers.amax] = self.names.map(|name| views.get(name));
        let mut view = QuantizedView::new(buffers, self.recipe, shape);
        view.groups = self.members.map(Groups::uniform);
        view
    }
}
