//! Validated work: what backends run.
//!
//! Jobs come from [`request`](crate::request)s. Their pointers are on the plan's device and cover
//! what the extents imply, and nothing that a job writes overlaps anything else that it touches,
//! except that a norm's sum may replace its residual.
//! Pointers to amaxes, flags, sums and integers are aligned; pointers to values, data and scales
//! need not be. A null pointer means "absent".

use std::ptr;

use crate::config::{DecodeConfig, EpilogueConfig, KernelConfig, PassConfig, Scheme};
use crate::groups::{Extent, Integers, Member};
use crate::layout::{Order, Packing, ScaleLayout};
use crate::linear::Linear;
pub use crate::plan::{Plan, Stage};
use crate::reference::block::TensorScale;
pub use crate::source::{Floats, Matrix, Source, Transform, chunk_rows};
use crate::{Direction, Float, Format, Tensor};

/// One kernel's worth of work.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant is documented at its type")]
#[allow(clippy::large_enum_variant, reason = "a warm call must not allocate")]
pub enum Job<'a> {
    Pass(Pass),
    Decode(Decode),
    Linear(Linear),
    Relayout(Relayout),
    SumBias(SumBias),
    Clear(Clear),
    Upload(Upload<'a>),
    Gather(Gather<'a>),
    Offsets(Offsets),
}

impl Job<'_> {
    /// The shape of the values that it works on, if it is a matrix or a group.
    #[inline(always)]
    pub fn extent(&self) -> Option<&Extent> {
        match self {
            Self::Pass(Pass { source: Source { extent, .. }, .. })
            | Self::Decode(Decode { extent, .. })
            | Self::Linear(Linear { extent, .. })
            | Self::Relayout(Relayout { extent, .. })
            | Self::SumBias(SumBias { extent, .. }) => Some(extent),
            Self::Clear(_) | Self::Upload(_) | Self::Gather(_) | Self::Offsets(_) => None,
        }
    }

    /// Whether it casts values to a block-scaled format.
    #[inline]
    pub fn is_cast(&self) -> bool {
        matches!(self, Self::Pass(Pass { epilogue: Epilogue::Blocks(_), .. }))
    }

    /// The identity of the kernel that runs this job.
    #[inline(always)]
    pub fn config(&self) -> KernelConfig {
        match self {
            Self::Pass(pass) => KernelConfig::Pass(pass.config()),
            Self::Decode(decode) => KernelConfig::Decode(decode.config),
            Self::Linear(linear) => KernelConfig::Linear(linear.config),
            Self::Relayout(job) => KernelConfig::Relayout { ragged: job.extent.is_ragged() },
            Self::SumBias(_) => KernelConfig::SumBias,
            Self::Clear(_) => KernelConfig::Clear,
            Self::Upload(_) => KernelConfig::Upload,
            Self::Gather(_) => KernelConfig::Gather,
            Self::Offsets(_) => KernelConfig::Offsets,
        }
    }
}

/// The value of a noop flag under which a job writes nothing.
pub const SKIP: f32 = 1.0;

/// Reads a source once, and feeds its values to an epilogue, an amax and column sums.
///
/// An empty pass is planned only if it has an amax to [`record`](Side::record).
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// What is read.
    pub source: Source,
    /// Where the values go, once rounded to [`Pass::value_dtype`].
    pub epilogue: Epilogue,
    /// Up to two arrays with an amax per member, each raised to that of the rounded values.
    /// The second is null if the first is.
    pub amax: [*mut f32; 2],
    /// Receives the column sums of the unrounded values: one row per [`Source::chunk_rows`] rows.
    /// A member's first is row `first_padded_row / chunk_rows`.
    pub partial_sums: *mut f32,
    /// The noop flag; see [`SKIP`].
    pub noop: *const f32,
    /// Whether the cast finds the amax of its rowwise NVFP4 copy and stores it, where others read
    /// it. Only [`Plan::fused`] sets this, and only a GPU runs it.
    pub finds_amax: bool,
}

impl Pass {
    /// A pass that does nothing with its values yet.
    pub(crate) fn of(source: Source, noop: *const f32) -> Self {
        Self {
            source,
            epilogue: Epilogue::Nothing,
            amax: [ptr::null_mut(); 2],
            partial_sums: ptr::null_mut(),
            noop,
            finds_amax: false,
        }
    }

    /// The type that values are rounded to: that of an unquantized output, else the input's.
    pub fn value_dtype(&self) -> Float {
        match self.epilogue {
            Epilogue::Values { dtype, .. } => dtype,
            _ => self.source.dtype,
        }
    }

    /// The identity of the kernel.
    #[inline(always)]
    pub fn config(&self) -> PassConfig {
        PassConfig {
            dtype: self.source.dtype,
            activation: self.source.activation,
            backward: self.source.grad.is_some(),
            interleaved: self.source.gate_interleave != 0,
            transform: self.source.transform.as_ref().map(Transform::config),
            grouped: self.source.extent.split.is_some(),
            ragged: self.source.extent.is_ragged(),
            finds_amax: self.finds_amax,
            dbias: !self.partial_sums.is_null(),
            amax: !self.amax[0].is_null(),
            epilogue: match self.epilogue {
                Epilogue::Nothing => EpilogueConfig::Nothing,
                Epilogue::Blocks(Blocks { scheme, .. }) => EpilogueConfig::Blocks(scheme),
                Epilogue::Values { dtype, .. } => EpilogueConfig::Values(dtype),
                Epilogue::RotatedValues { .. } => EpilogueConfig::RotatedValues,
                Epilogue::RotatedAmax { .. } => EpilogueConfig::RotatedAmax,
                Epilogue::LineAmax { rows, columns } => {
                    EpilogueConfig::LineAmax { rows: !rows.is_null(), columns: !columns.is_null() }
                }
            },
        }
    }
}

/// Where a pass puts its values. The rotated epilogues take bf16 columns whose length is a multiple
/// of 16, and apply the Hadamard transform with `mask` to them.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the variants describe their fields")]
#[allow(clippy::large_enum_variant, reason = "a warm call must not allocate")]
pub enum Epilogue {
    /// Nowhere: the pass is for its amax or sums.
    Nothing,
    /// Into a block-scaled format.
    Blocks(Blocks),
    /// Unquantized and contiguous.
    Values { data: *mut u8, dtype: Float },
    /// Rotated, into a contiguous bf16 `[cols, rows]` per member.
    RotatedValues { data: *mut u8, mask: u16 },
    /// Rotated, to raise one amax per member.
    RotatedAmax { amax: *mut f32, mask: u16 },
    /// To raise an amax per row, per column or both; see [`Member::first_amax`].
    LineAmax { rows: *mut f32, columns: *mut f32 },
}

/// A block-scaled output. In a gated backward pass, no rowwise or 2D block spans the two halves.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// The format and its options.
    pub scheme: Scheme,
    /// The rowwise copy.
    pub rowwise: Option<Side>,
    /// The columnwise copy.
    pub columnwise: Option<Side>,
    /// NVFP4: what the amax is mapped to.
    pub range: f32,
    /// The signs of the Hadamard transform.
    pub hadamard_mask: u16,
    /// If not null, a bf16 `[16, 16]` whose first column has those signs instead.
    pub hadamard_matrix: *const u8,
    /// The state of stochastic rounding.
    pub rng: RngState,
    /// If not null, what the search weights each column's error by, in the rowwise copy.
    pub importance: *const f32,
}

impl Blocks {
    /// The signs of the Hadamard transform, if there is one.
    ///
    /// # Safety
    /// The job must be for the CPU.
    pub unsafe fn host_hadamard_mask(&self) -> Option<u16> {
        // SAFETY: the matrix has 16 rows of 32 bytes, and the second byte of each holds a sign.
        let sign =
            |row: usize| u16::from(unsafe { *self.hadamard_matrix.add(row * 32 + 1) } >> 7) << row;
        let mask = || {
            if self.hadamard_matrix.is_null() {
                self.hadamard_mask
            } else {
                (0..16).map(sign).sum()
            }
        };
        self.scheme.hadamard.then(mask)
    }

    /// The copies that are written.
    pub fn sides(&self) -> impl Iterator<Item = (Direction, &Side)> {
        let sides =
            [(Direction::Rowwise, &self.rowwise), (Direction::Columnwise, &self.columnwise)];
        sides.into_iter().filter_map(|(direction, side)| Some((direction, side.as_ref()?)))
    }
}

/// One direction's copy of a quantized tensor.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    /// The packed elements. A member's begin at its `first_element`.
    pub data: *mut u8,
    /// The block scales.
    pub scales: Scales,
    /// NVFP4: the amax that the scales are relative to.
    pub amax: GlobalAmax,
    /// NVFP4: receives a copy of each member's `amax`.
    pub record: *mut f32,
}

/// A scale tensor.
#[derive(Clone, Copy, Debug)]
pub struct Scales {
    /// The first byte.
    pub data: *mut u8,
    /// The layout of a lone matrix. Of a group's, only the kind of order has a meaning.
    pub layout: ScaleLayout,
    /// The bytes of the tensor. The sizes of a ragged group on a GPU are not checked beforehand, so
    /// kernels skip scales that would lie beyond it.
    pub len: usize,
}

impl Scales {
    /// The scales of one member.
    pub fn of_member(
        &self,
        extent: &Extent,
        member: &Member,
        format: Format,
        direction: Direction,
    ) -> Self {
        if extent.split.is_none() {
            return *self;
        }
        let swizzled = self.layout.order == Order::Swizzled;
        let transpose = !matches!(self.layout.order, Order::BlockMajor { .. });
        let packing = Packing { format, transpose };
        let layout = ScaleLayout::new(packing, direction, member.rows, member.cols, swizzled);
        let data = self.data.wrapping_add(member.first_scale(format, direction));
        Self { data, layout, len: layout.bytes() }
    }
}

/// NVFP4's amax: an array on the device or, if that is null, one value for everything.
#[derive(Clone, Copy, Debug)]
pub struct GlobalAmax {
    /// One amax per member, or per line if row-scaled; see [`Member::first_amax`].
    pub data: *const f32,
    /// The amax if there is no array.
    pub value: f32,
    /// Whether these are not amaxes but gains, which only a cast can be given.
    pub is_gain: bool,
}

impl GlobalAmax {
    /// The tensor scale that one of them gives.
    ///
    /// # Safety
    /// As for [`get`](Self::get).
    pub unsafe fn tensor_scale(&self, index: usize, range: f32) -> TensorScale {
        let scale = if self.is_gain { TensorScale::of_gain } else { TensorScale::new };
        // SAFETY: passed on from the caller.
        scale(unsafe { self.get(index) }, range)
    }

    /// Reads one amax.
    ///
    /// # Safety
    /// The array must be in host memory and hold `index`.
    pub unsafe fn get(&self, index: usize) -> f32 {
        // SAFETY: passed on from the caller.
        if self.data.is_null() { self.value } else { unsafe { *self.data.add(index) } }
    }
}

/// A seed and an offset: on the device or, if that pointer is null, here.
#[derive(Clone, Copy, Debug)]
pub struct RngState {
    /// The pair on the device.
    pub data: *const [u64; 2],
    /// The pair if there is none on the device.
    pub value: [u64; 2],
}

/// Turns one copy of a quantized tensor back into contiguous values.
#[derive(Clone, Copy, Debug)]
pub struct Decode {
    /// The format and the types.
    pub config: DecodeConfig,
    /// The shape of the values.
    pub extent: Extent,
    /// What is read.
    pub side: Side,
    /// NVFP4: what the amax was mapped to.
    pub range: f32,
    /// The signs of the Hadamard transform, if the copy is rotated.
    pub hadamard_mask: u16,
    /// The values.
    pub output: *mut u8,
}

/// Moves scales from one order to another, and zeroes the padding without reading it.
#[derive(Clone, Copy, Debug)]
pub struct Relayout {
    /// The format of the data.
    pub format: Format,
    /// The copy that the scales belong to.
    pub direction: Direction,
    /// The shape of the data.
    pub extent: Extent,
    /// What is read.
    pub from: Scales,
    /// What is written.
    pub to: Scales,
}

/// Adds up a pass's partial column sums into one row per member. An empty member's is zero.
#[derive(Clone, Copy, Debug)]
pub struct SumBias {
    /// The shape of the pass's values.
    pub extent: Extent,
    /// See [`Pass::partial_sums`].
    pub partial_sums: *const f32,
    /// The rows that one partial sum covers.
    pub chunk_rows: usize,
    /// `[members, cols]`; aligned.
    pub output: *mut u8,
    /// The type of the output.
    pub dtype: Float,
}

/// Zeroes two ranges of bytes, either of which may be empty.
#[derive(Clone, Copy, Debug)]
pub struct Clear {
    /// The start and length of each.
    pub ranges: [(*mut u8, usize); 2],
    /// The noop flag; see [`SKIP`].
    pub noop: *const f32,
}

/// Writes integers from the host, as kernel arguments, so that a CUDA graph can capture it.
#[derive(Clone, Copy, Debug)]
pub struct Upload<'a> {
    /// The integers.
    pub values: &'a [i64],
    /// Where they go.
    pub output: Integers,
}

/// Copies a strided tensor of 16-bit or 32-bit elements into row-major order.
#[derive(Clone, Copy, Debug)]
pub struct Gather<'a> {
    /// What is read. It has strides, and is not empty.
    pub input: Tensor<'a>,
    /// What is written; aligned.
    pub output: *mut u8,
}

/// Writes the running sums of `sizes[i] * factors[i] * stride`.
#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    /// The number of sizes.
    pub count: usize,
    /// The sizes.
    pub sizes: Integers,
    /// A factor for each; ones if absent.
    pub factors: Option<Integers>,
    /// A factor for all.
    pub stride: i64,
    /// Whether a zero comes first, which makes `count + 1` sums.
    pub leading_zero: bool,
    /// Goes the other way: `sizes` holds `count + 1` sums, whose differences are divided by
    /// `stride`, which is above zero. There are no factors, and no leading zero.
    pub inverse: bool,
    /// The sums.
    pub output: Integers,
}
