//! Decodes the rows of a quantized matrix in *steps* of 128 columns, which make eight vectors.
//!
//! FP8 decodes in the order of its columns. FP4 is cheapest when each lane decodes its own four
//! bytes, so that vector `i` holds nibble `i` of every lane. A sum does not mind the order, as long
//! as the tokens are put in the same one; see [`place`].

use std::marker::PhantomData;

use mxcast_core::groups::{Extent, Member};
use mxcast_core::job::{Scales, Side};
use mxcast_core::layout::TILE_BLOCKS;
use mxcast_core::linear::Storage;
use mxcast_core::minifloat::{E2M1, decode_e8m0};
use mxcast_core::{DType, Direction, Format, ScaleType};

use crate::simd::{LANES, Register, Vector, prefetch};

/// The columns of a step.
pub(super) const STEP: usize = 128;
/// The vectors of a step.
pub(super) const VECTORS: usize = STEP / LANES;

/// The value of each FP4 code, as bfloat16.
const E2M1_VALUES: [u16; 16] = {
    let (mut values, mut code) = ([0; 16], 0);
    while code < 16 {
        values[code] = (E2M1.decode(code as u8).to_bits() >> 16) as u16;
        code += 1;
    }
    values
};

/// The value of each code of a type of scale.
pub(super) const fn scale_values(scale_type: ScaleType) -> [f32; 256] {
    let (mut values, mut code) = ([0.0; 256], 0);
    while code < 256 {
        values[code] = match scale_type.minifloat() {
            Some(kind) => kind.decode(code as u8),
            None => decode_e8m0(code as u8),
        };
        code += 1;
    }
    values
}

/// Where a step of `format` puts its column `col`.
pub(super) fn place(format: Format, col: usize) -> usize {
    if format.packs_pairs() { col % VECTORS * LANES + col / VECTORS } else { col }
}

/// How a row is stored. Kernels take it as a constant.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    pub element: DType,
    pub block: usize,
    pub scale_values: &'static [f32; 256],
}

/// Evaluates `$body` with the [`Encoding`] of `$storage` as the constant `$name`.
macro_rules! for_encoding {
    ($storage:expr, $name:ident, $body:expr) => {
        for_encoding!(@match $storage, $name, $body,
            Mxfp8: E8M0, Mxfp8E5m2: E8M0, Nvfp4: E4M3, Nvfp4: UE5M3, Mxfp4: E8M0)
    };
    (@match $storage:expr, $name:ident, $body:expr, $($format:ident: $scale:ident),+) => {
        match ($storage.format, $storage.scale_type) {
            $((mxcast_core::Format::$format, mxcast_core::ScaleType::$scale) => {
                const $name: $crate::linear::step::Encoding = $crate::linear::step::Encoding {
                    element: mxcast_core::Format::$format.element_dtype(),
                    scale_values: &$crate::linear::step::scale_values(mxcast_core::ScaleType::$scale),
                    block: mxcast_core::Format::$format.block_size(),
                };
                $body
            })+
            (format, scale) => unreachable!("the CPU backend has no {format} with {scale} scales"),
        }
    };
}
pub(super) use for_encoding;

/// E4M3 decodes fastest to this fraction of its value.
const E4M3_FRACTION: f32 = 1.0 / 256.0;

impl Encoding {
    #[inline(always)]
    pub fn is_fp4(self) -> bool {
        matches!(self.element, DType::E2M1)
    }

    /// What [`Step::elements`] must be multiplied by: a power of two.
    #[inline(always)]
    pub fn correction(self) -> f32 {
        if matches!(self.element, DType::E4M3) { 1.0 / E4M3_FRACTION } else { 1.0 }
    }

    /// The bytes of a step's data.
    #[inline(always)]
    fn bytes(self) -> usize {
        if self.is_fp4() { STEP / 2 } else { STEP }
    }

    /// The runs of [`TILE_BLOCKS`] scales in a step.
    #[inline(always)]
    fn tiles(self) -> usize {
        STEP / self.block / TILE_BLOCKS
    }
}

/// The rowwise copy of one member. Its methods need that of a running job.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    data: *const u8,
    /// The bytes of a row.
    pitch: usize,
    scales: Scales,
}

impl Rows {
    pub fn new(storage: Storage, side: &Side, extent: &Extent, member: &Member) -> Self {
        let format = storage.format;
        Self {
            data: side.data.wrapping_add(format.data_bytes(member.first_element)),
            pitch: format.data_bytes(member.cols),
            scales: side.scales.of_member(extent, member, format, Direction::Rowwise),
        }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> Row {
        let Scales { data: scales, layout, .. } = &self.scales;
        Row {
            data: self.data.wrapping_add(row * self.pitch),
            bytes: self.pitch,
            scales: scales.wrapping_add(layout.offset(row, 0)),
            blocks: layout.blocks,
            tile_pitch: layout.offset(0, TILE_BLOCKS),
        }
    }
}

/// One of the [`Rows`].
#[derive(Clone, Copy)]
pub(super) struct Row {
    data: *const u8,
    bytes: usize,
    scales: *const u8,
    blocks: usize,
    /// The bytes from one run of [`TILE_BLOCKS`] scales to the next, in either order.
    tile_pitch: usize,
}

impl Row {
    /// Asks for the data of a step. One past the row's end is in the rows that follow.
    #[inline(always)]
    pub fn prefetch(&self, encoding: Encoding, index: usize) {
        for line in 0..encoding.bytes() / 64 {
            prefetch(self.data.wrapping_add(index * encoding.bytes() + 64 * line));
        }
    }

    /// A step that lies wholly inside the row.
    #[inline(always)]
    pub unsafe fn whole_step(&self, encoding: Encoding, index: usize) -> Step<'_> {
        let data = self.data.wrapping_add(index * encoding.bytes());
        let scales = self.scales.wrapping_add(index * encoding.tiles() * self.tile_pitch);
        Step { encoding, data, scales, tile_pitch: self.tile_pitch, memory: PhantomData }
    }

    /// Any step that begins inside the row. One that passes its end is copied to `spare`, and
    /// filled up with zeros under finite scales.
    #[inline(always)]
    pub unsafe fn step<'a>(
        &'a self,
        encoding: Encoding,
        index: usize,
        spare: &'a mut Spare,
    ) -> Step<'a> {
        // SAFETY: the caller vouches for the step's beginning, and the row ends at its own limits.
        unsafe {
            let (step, bytes) =
                (self.whole_step(encoding, index), self.bytes - index * encoding.bytes());
            if bytes >= encoding.bytes() {
                return step;
            }
            *spare = Spare::new();
            step.data.copy_to_nonoverlapping(spare.data.as_mut_ptr(), bytes);
            for block in 0..self.blocks - index * STEP / encoding.block {
                spare.scales[block] = step.scale_code(block);
            }
            Step {
                data: spare.data.as_ptr(),
                scales: spare.scales.as_ptr(),
                tile_pitch: TILE_BLOCKS,
                ..step
            }
        }
    }
}

/// Room for the bytes of any step.
pub(super) struct Spare {
    data: [u8; STEP],
    scales: [u8; 2 * TILE_BLOCKS],
}

impl Spare {
    #[inline(always)]
    pub fn new() -> Self {
        Self { data: [0; _], scales: [0; _] }
    }
}

/// The bytes of one step, all of which can be read. Vectors are numbered below [`VECTORS`].
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    encoding: Encoding,
    data: *const u8,
    scales: *const u8,
    tile_pitch: usize,
    memory: PhantomData<&'a [u8]>,
}

impl Step<'_> {
    /// The elements of vector `index`, divided by [`Encoding::correction`].
    #[inline(always)]
    pub fn elements<R: Register>(&self, index: usize) -> Vector<R> {
        assert!(index < VECTORS);
        // SAFETY: a step has a vector of words of FP4, or eight times a byte of FP8 for each lane.
        Vector(unsafe {
            match self.encoding.element {
                DType::E2M1 => R::from_u32s(self.data.cast::<[u32; LANES]>().read_unaligned())
                    .look_up(index, &E2M1_VALUES),
                DType::E4M3 => R::from_f16s(e4m3_fraction(*self.data.add(index * LANES).cast())),
                _ => R::from_f16s(e5m2(*self.data.add(index * LANES).cast())),
            }
        })
    }

    /// The scale of each lane of vector `index`. Those of FP4 are the same for all vectors, and
    /// those of FP8 for each pair.
    #[inline(always)]
    pub fn scales<R: Register>(&self, index: usize) -> Vector<R> {
        assert!(index < VECTORS);
        let mut scales = [0.0; LANES];
        for lane in 0..LANES {
            let col = if self.encoding.is_fp4() { lane * VECTORS } else { index * LANES };
            // SAFETY: that is a column of the step.
            let code = unsafe { self.scale_code(col / self.encoding.block) };
            scales[lane] = self.encoding.scale_values[usize::from(code)];
        }
        Vector::from_array(scales)
    }

    /// Writes each element times its block's scale, at its [`place`].
    #[inline(always)]
    pub fn decode<R: Register>(&self, to: &mut [f32; STEP]) {
        // Spelled out, since the vectors share their work only if their numbers are constants.
        macro_rules! vectors {
            ($($i:literal)+) => {
                [$((self.elements::<R>($i) * self.encoding.correction() * self.scales($i)).to_array()),+]
            };
        }
        *to = bytemuck::cast(vectors!(0 1 2 3 4 5 6 7));
    }

    /// The block must be one of the step, and have a scale.
    #[inline(always)]
    unsafe fn scale_code(&self, block: usize) -> u8 {
        // SAFETY: passed on from the caller.
        unsafe { *self.scales.add(block / TILE_BLOCKS * self.tile_pitch + block % TILE_BLOCKS) }
    }
}

/// E4M3 as float16 with the same exponent field, which is [`E4M3_FRACTION`] of its value.
#[inline(always)]
fn e4m3_fraction(codes: [u8; LANES]) -> [u16; LANES] {
    let mut halves = [0; LANES];
    for lane in 0..LANES {
        // This leaves a copy of the sign in the exponent's top bit, which must be set for NaN alone.
        // Only NaN carries into that bit when one is added to the code.
        let shifted = (i16::from(codes[lane].cast_signed()) << 7).cast_unsigned();
        halves[lane] = shifted ^ (shifted.wrapping_add(0x80) & 0x4000);
    }
    halves
}

/// E5M2 is the upper byte of a float16.
#[inline(always)]
fn e5m2(codes: [u8; LANES]) -> [u16; LANES] {
    let mut halves = [0; LANES];
    for lane in 0..LANES {
        halves[lane] = u16::from(codes[lane]) << 8;
    }
    halves
}
