//! Input values, as functions of their position.

use mxcast_core::Float;

use crate::choice::scramble;

/// One element of an input.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Spot {
    pub row: usize,
    pub col: usize,
    pub dtype: Float,
    /// Tells the tensors of a case apart.
    pub salt: u64,
}

impl Spot {
    /// Random bits that squares of `side` x `side` elements share.
    pub fn noise(self, side: usize) -> u64 {
        let square = ((self.row / side) as u64) << 32 | (self.col / side) as u64;
        scramble(square ^ scramble(self.salt << 8 | side as u64))
    }

    /// Random bits that a row or a column shares.
    fn line_noise(self) -> [u64; 2] {
        [Self { col: usize::MAX, ..self }.noise(1), Self { row: usize::MAX, ..self }.noise(1)]
    }

    /// A bell-shaped value with a variance of 1.
    pub fn normal(self) -> f32 {
        let sum: u32 = self.noise(1).to_le_bytes().into_iter().map(u32::from).sum();
        let dither = (scramble(self.noise(1)) >> 40) as f32 / (1 << 24) as f32;
        (sum as f32 + dither - 1020.5) / 209.0
    }

    /// The bits of the nearest value.
    pub fn of(self, value: f32) -> u32 {
        self.dtype.narrow(value)
    }

    /// The sign bit.
    pub fn sign(self) -> u32 {
        1 << (self.dtype.dtype().bits() - 1)
    }
}

/// A name, and the bits of each element.
#[derive(Clone, Copy)]
pub struct Fill(pub &'static str, pub fn(Spot) -> u32);

impl Fill {
    /// A row-major matrix.
    pub fn matrix(self, rows: usize, cols: usize, dtype: Float, salt: u64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(rows * cols * dtype.bytes());
        for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
            bytes.extend(&self.1(Spot { row, col, dtype, salt }).to_le_bytes()[..dtype.bytes()]);
        }
        bytes
    }
}

/// Values like a layer's.
pub const NORMAL: Fill = Fill("normal", |spot| spot.of(spot.normal()));

/// Every row, column and square has a magnitude of its own, so a misplaced scale shows. Some
/// squares are zero, and some so small that an NVFP4 scale is subnormal or zero.
pub const SPREAD: Fill = Fill("spread", |spot| {
    let [row, col] = spot.line_noise();
    let exponent = 5 - (row % 5 + col % 5 + spot.noise(16) % 14) as i32;
    spot.of(if spot.noise(32) % 11 == 3 { 0.0 } else { spot.normal() * 2_f32.powi(exponent) })
});

/// Values of five significant bits under a maximum of 6: ties in every format.
pub const TIES: Fill = Fill("ties", |spot| {
    let noise = spot.noise(1);
    let magnitude = (noise % 32) as f32 / [4.0, 8.0, 32.0, 64.0][(noise >> 8) as usize % 4];
    spot.of(magnitude.min(6.0)) | if noise >> 10 & 1 == 1 { spot.sign() } else { 0 }
});

/// Finite values of every magnitude, subnormals included, similar within a square.
pub const EXTREME: Fill = Fill("extreme", |spot| {
    let (noise, infinity) = (spot.noise(1), spot.of(f32::INFINITY));
    let binade = u64::from(spot.of(2.0) - spot.of(1.0));
    let floor = match spot.noise(32) {
        square if square % 4 == 0 => square >> 8 & (8 * binade - 1),
        square => (square >> 8) % u64::from(infinity),
    };
    let magnitude = floor.saturating_sub((noise >> 8) % (6 * binade));
    magnitude as u32 | if noise & 1 == 1 { spot.sign() } else { 0 }
});

/// [`SPREAD`], strewn with NaN, zeros and subnormals of both signs, and with squares of NaN.
pub const NANS: Fill = Fill("nans", |spot| {
    let (noise, infinity) = (spot.noise(1) >> 16, spot.of(f32::INFINITY));
    let sign = if noise & 1 == 1 { spot.sign() } else { 0 };
    match (noise >> 1) % 64 {
        _ if spot.noise(32) % 13 == 5 => sign | spot.of(f32::NAN),
        0 => sign | (infinity + 1),
        1 => sign | spot.of(f32::NAN),
        2..6 => sign,
        6..8 => sign | ((noise >> 8) as u32 % 128),
        _ => SPREAD.1(spot),
    }
});

/// [`NANS`], with infinities and the largest finite values too.
pub const SPECIAL: Fill = Fill("special", |spot| match spot.noise(1) % 397 {
    0 => spot.of(f32::INFINITY),
    1 => spot.of(f32::NEG_INFINITY),
    2 => spot.of(f32::INFINITY) - 1,
    3 => spot.of(f32::NEG_INFINITY) - 1,
    _ => NANS.1(spot),
});

/// Rows for a norm, each with a magnitude of its own. Some have a mean far from zero, and in some
/// the first or the last element of a block outweighs the rest.
pub const TOKENS: Fill = Fill("tokens", |spot| {
    let [row, _] = spot.line_noise();
    let value = match (row >> 8) % 4 {
        0 => spot.normal() + 50.0,
        1 if spot.col % 32 == [0, 31][(row >> 16) as usize % 2] => 20.0 * spot.normal(),
        _ => spot.normal(),
    };
    spot.of(value * 2_f32.powi((row % 14) as i32 - 10))
});

/// [`TOKENS`], between rows whose statistics are zero, infinite or NaN.
pub const ODD_TOKENS: Fill = Fill("odd tokens", |spot| {
    let is_marked = spot.col % 1000 == spot.row / 20 * 7 % 32;
    match spot.row % 20 {
        1 => spot.noise(1) as u32 & spot.sign(),
        2 if is_marked => spot.of(f32::NAN) | spot.sign(),
        4 if is_marked => spot.of(f32::INFINITY),
        6 => spot.of(1.5),
        9 => spot.of(spot.normal() * 1e-30),
        11 => spot.of(spot.normal() * 1e28),
        13 if is_marked => spot.of(f32::NEG_INFINITY),
        17 => spot.noise(1) as u32 % 128,
        _ => TOKENS.1(spot),
    }
});

/// Zeros.
pub const ZERO: Fill = Fill("zero", |_| 0);

/// The fills that exact arithmetic must get right.
pub const ALL: &[Fill] = &[SPREAD, NORMAL, TIES, NANS, EXTREME, SPECIAL];
