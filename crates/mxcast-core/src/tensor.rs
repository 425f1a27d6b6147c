//! Borrowed views of memory on the CPU or a GPU.

use std::ffi::c_void;
use std::fmt;

use crate::{Checked, DType, Error, Refusal, Result, Scalar};

/// Where a tensor lives, and so where a cast of it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The CUDA device with this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// The CUDA stream that work is queued on. The CPU ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(*mut c_void);

impl Stream {
    /// CUDA's default stream.
    pub const DEFAULT: Self = Self(std::ptr::null_mut());

    /// Wraps a `cudaStream_t` or `CUstream`.
    ///
    /// # Safety
    /// The stream must be alive whenever the result is used.
    pub const unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream)
    }

    /// The `cudaStream_t`.
    pub const fn as_raw(self) -> *mut c_void {
        self.0
    }
}

/// A borrowed view of a tensor.
///
/// Like a slice of `Cell`s, it can be copied even when it is writable, and stays on its thread.
/// A call whose outputs overlap its other arguments is refused.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    data: *mut u8,
    shape: &'a [usize],
    strides: Option<&'a [isize]>,
    /// The shape as a [matrix](Self::matrix), which most checks ask for.
    matrix: (usize, usize),
    device: Device,
    dtype: DType,
    writable: bool,
}

impl<'a> Tensor<'a> {
    /// A read-only view of `values`, in row-major order.
    pub fn new<T: Scalar>(values: &'a [T], shape: &'a [usize]) -> Result<Self> {
        Self::of_slice(values.as_ptr().cast_mut(), values.len(), shape).map(Self::read_only)
    }

    /// A writable view of `values`, in row-major order.
    pub fn new_mut<T: Scalar>(values: &'a mut [T], shape: &'a [usize]) -> Result<Self> {
        Self::of_slice(values.as_mut_ptr(), values.len(), shape)
    }

    fn of_slice<T: Scalar>(data: *mut T, len: usize, shape: &'a [usize]) -> Result<Self> {
        // SAFETY: the callers borrow `len` elements for 'a, and the view escapes only if it has as many.
        let view =
            unsafe { Self::from_raw_parts(data.cast(), T::DTYPE, shape, None, Device::Cpu)? };
        if view.len() != len {
            let rule = format_args!("its slice has {len} elements");
            return Err(Error::shape("the tensor", shape, rule));
        }
        Ok(view)
    }

    /// A writable view of any memory. `strides` count elements; `None` means row-major order.
    ///
    /// # Safety
    /// Unless `data` is null, every element must be valid memory of `device` for `'a`, and on a GPU
    /// until the work queued on it is done. Nothing else may write it meanwhile, or read it if it
    /// is passed as an output.
    #[inline(always)]
    pub unsafe fn from_raw_parts(
        data: *mut c_void,
        dtype: DType,
        shape: &'a [usize],
        strides: Option<&'a [isize]>,
        device: Device,
    ) -> Result<Self> {
        let matrix = checked_matrix(shape)?;
        if let Some(strides) = strides.filter(|strides| strides.len() != shape.len()) {
            let rule = format_args!("it needs one stride per dimension, not {strides:?}");
            return Err(Error::shape("a tensor", shape, rule));
        }
        Ok(Self { data: data.cast(), shape, strides, matrix, device, dtype, writable: true })
    }

    /// The same view, refused as an output.
    pub fn read_only(self) -> Self {
        Self { writable: false, ..self }
    }

    /// The same bytes as another type of the same width, such as `u8` as FP8.
    pub fn with_dtype(self, dtype: DType) -> Result<Self> {
        if dtype.bits() != self.dtype.bits() {
            let rule = format_args!("it cannot be viewed as {dtype}, which has another width");
            return Err(Error::dtype("the tensor", self.dtype, rule));
        }
        Ok(Self { dtype, ..self })
    }

    /// The address of the first element.
    pub fn data(&self) -> *mut c_void {
        self.data.cast()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The step of each dimension in elements, or `None` for row-major order.
    pub fn strides(&self) -> Option<&'a [isize]> {
        self.strides
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.matrix.0 * self.matrix.1
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

#[doc(hidden)]
impl Tensor<'_> {
    /// Whether the view may be an output.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The size of the elements together.
    #[inline]
    pub fn bytes(&self) -> usize {
        (self.len() * self.dtype.bits()).div_ceil(8)
    }

    /// The shape as a matrix: the last dimension, and all others merged. A scalar is `(1, 1)`.
    #[inline]
    pub fn matrix(&self) -> (usize, usize) {
        self.matrix
    }

    /// The elements from one row of [`matrix`](Self::matrix) to the next, if each row is contiguous
    /// and they follow each other at one distance that is not negative.
    #[inline]
    pub fn row_stride(&self) -> Option<usize> {
        let (_, cols) = self.matrix();
        let Some(strides) = self.strides.filter(|_| self.len() > 1) else { return Some(cols) };
        let mut dimensions = self.shape.iter().zip(strides).rev();
        if dimensions.next().is_some_and(|(&size, &stride)| size > 1 && stride != 1) {
            return None;
        }
        let mut outer = dimensions.filter(|&(&size, _)| size > 1);
        let Some((&size, &row_stride)) = outer.next() else { return Some(cols) };
        outer.try_fold(row_stride.checked_mul(size as isize)?, |next, (&size, &stride)| {
            stride.checked_mul(size as isize).filter(|_| stride == next)
        })?;
        row_stride.try_into().ok()
    }

    /// Whether the elements are in row-major order without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.strides.is_none() || self.row_stride() == Some(self.matrix().1)
    }
}

/// `shape` as a matrix. The limit leaves room, so that no product of padded sizes overflows.
#[inline(always)]
pub(crate) fn checked_matrix(shape: &[usize]) -> Checked<(usize, usize)> {
    let grow = |bound: usize, size: usize| {
        bound.checked_mul(size.max(1)).filter(|&bound| bound <= 1 << 44)
    };
    let matrix = match *shape {
        [] => Some((1, 1)),
        [rows, cols] => grow(rows.max(1), cols).map(|_| (rows, cols)),
        [ref outer @ .., cols] => outer
            .iter()
            .try_fold((1, 1), |(rows, bound), &size| {
                grow(bound, size).map(|bound| (rows * size, bound))
            })
            .and_then(|(rows, bound)| grow(bound, cols).map(|_| (rows, cols))),
    };
    matrix.ok_or_else(|| Refusal::shape("a tensor", shape, "it must have at most 2^44 elements"))
}

#[cfg(test)]
mod tests {
    use super::checked_matrix;

    #[test]
    fn every_rank_has_the_same_limit() {
        const SIZES: [usize; 7] = [0, 1, 3, 1 << 22, (1 << 22) + 1, 1 << 44, usize::MAX];
        for rank in 0..=4 {
            for number in 0..SIZES.len().pow(rank) {
                let size = |place| SIZES[number / SIZES.len().pow(place) % SIZES.len()];
                let shape: Vec<_> = (0..rank).map(size).collect();
                let fits =
                    shape.iter().map(|&size| size.max(1) as f64).product::<f64>() <= 2f64.powi(44);
                let (&cols, outer) = shape.split_last().unwrap_or((&1, &[]));
                let expected = fits.then(|| (outer.iter().product(), cols));
                assert_eq!(checked_matrix(&shape).ok(), expected, "{shape:?}");
            }
        }
    }
}
