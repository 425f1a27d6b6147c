//! The tensors of a case, and where they are put in memory.

use mxcast::DType;
use mxcast_core::Float;

/// Fills outputs, gaps and guard bands. In every type it is a large finite number, so reading it
/// by mistake changes an amax.
pub const POISON: u8 = 0x7A;

/// The address and strides of a buffer. All but the first two are for matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Contiguous, at a multiple of 256 bytes.
    Aligned,
    /// Contiguous, this many bytes past such a multiple.
    Shifted(usize),
    /// `x[:, start:start + cols]` of a matrix that is `extra` columns wider.
    #[allow(missing_docs)]
    Window { start: usize, extra: usize },
    /// `x.T`
    Transposed,
    /// `x[::-1, ::-2]`
    Reversed,
    /// One row, with a row stride of zero.
    Repeated,
}

impl Placement {
    /// The nearest placement in which every row of whole blocks begins at an aligned address.
    pub(crate) fn aligned(self) -> Self {
        match self {
            Self::Window { .. } => Self::Window { start: 64, extra: 64 },
            _ => Self::Aligned,
        }
    }

    /// The position of the first element and the strides, unless the buffer is contiguous.
    pub(crate) fn strides(self, shape: &[usize]) -> Option<(usize, [isize; 2])> {
        let &[rows @ (1..), cols @ (1..)] = shape else { return None };
        match self {
            Self::Aligned | Self::Shifted(_) => None,
            Self::Window { start, extra } => Some((start, [(cols + extra) as isize, 1])),
            Self::Transposed => Some((0, [1, rows as isize])),
            Self::Reversed => Some((2 * rows * cols - 2, [-2 * cols as isize, -2])),
            Self::Repeated => Some((0, [0, 1])),
        }
    }
}

/// How far a buffer may be from the reference's.
#[derive(Clone, Debug)]
pub enum Tolerance {
    /// Not at all.
    Exact,
    /// By one unit in the last place of a type, plus a slack. The slacks repeat along the buffer.
    Close(Float, Vec<f32>),
    /// By anything: it is scratch, or the case's audit judges it.
    Any,
}

/// A tensor of a case, in row-major order.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Buffer {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
    pub placement: Placement,
    pub tolerance: Tolerance,
}

impl Buffer {
    /// A buffer that holds `bytes`.
    pub fn new(name: &'static str, dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Self {
        assert_eq!(bytes.len() * 8, shape.iter().product::<usize>() * dtype.bits(), "{name}");
        let (placement, tolerance) = (Placement::Aligned, Tolerance::Exact);
        Self { name, dtype, shape: shape.to_vec(), bytes, placement, tolerance }
    }

    /// An output.
    pub fn poisoned(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        let len = shape.iter().product::<usize>() * dtype.bits() / 8;
        Self::new(name, dtype, shape, vec![POISON; len])
    }

    /// An array of float32.
    pub fn floats(name: &'static str, values: impl IntoIterator<Item = f32>) -> Self {
        let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self::new(name, DType::F32, &[bytes.len() / 4], bytes)
    }

    /// An array of int32 or int64.
    pub fn integers(name: &'static str, dtype: DType, values: &[i64]) -> Self {
        let bytes = values.iter().flat_map(|v| v.to_le_bytes().into_iter().take(dtype.bits() / 8));
        Self::new(name, dtype, &[values.len()], bytes.collect())
    }

    /// The same buffer in another place.
    pub fn placed(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    /// The same buffer with another tolerance.
    pub fn within(self, tolerance: Tolerance) -> Self {
        Self { tolerance, ..self }
    }

    /// The elements of a float32, float16 or bfloat16 buffer.
    pub fn values(&self) -> Vec<f32> {
        let dtype = Float::of(self.dtype).expect("a buffer of values");
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte));
        self.bytes.chunks(dtype.bytes()).map(|bytes| dtype.widen(bits(bytes))).collect()
    }
}
