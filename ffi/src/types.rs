//! The plain types of `nvte.h`. Enums arrive as integers, and are checked here.

use std::ffi::{c_int, c_void};
use std::fmt::{self, Display};
use std::ptr;

use mxcast::{DType, Error, Format, Result, Stream};

const MOST_DIMENSIONS: usize = 15;

/// `NVTEShape`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    data: [usize; MOST_DIMENSIONS],
    ndim: usize,
}

impl Shape {
    /// `[0]`, the shape of what is not set.
    pub const UNSET: Self = Self { data: [0; MOST_DIMENSIONS], ndim: 1 };

    /// `ndim` zeros.
    pub fn zeros(name: impl Display, ndim: usize) -> Result<Self> {
        if ndim > MOST_DIMENSIONS {
            let rule = format_args!("a shape has at most {MOST_DIMENSIONS} dimensions");
            return Err(Error::value(name, ndim, rule));
        }
        Ok(Self { ndim, ..Self::UNSET })
    }

    /// A shape of our own, which has few dimensions.
    pub fn of(sizes: &[usize]) -> Self {
        let mut shape = Self { ndim: sizes.len(), ..Self::UNSET };
        shape.sizes_mut().copy_from_slice(sizes);
        shape
    }

    /// A shape that came from C, without the garbage past its last dimension.
    pub fn checked(&self, name: impl Display) -> Result<Self> {
        let mut shape = Self::zeros(format_args!("the ndim of {name}"), self.ndim)?;
        shape.sizes_mut().copy_from_slice(self.sizes());
        Ok(shape)
    }

    #[inline]
    pub fn sizes(&self) -> &[usize] {
        &self.data[..self.ndim]
    }

    pub fn sizes_mut(&mut self) -> &mut [usize] {
        &mut self.data[..self.ndim]
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        product(self.sizes())
    }
}

/// The product of `sizes`. It saturates; the core refuses a tensor that large.
#[inline]
pub fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

/// `NVTEDType`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct TypeCode(c_int);

impl TypeCode {
    pub const U8: Self = Self(0);
    pub const I64: Self = Self(3);
    pub const F32: Self = Self(4);

    /// The type that this code stands for, if any.
    #[inline]
    pub fn known(self) -> Option<DType> {
        use DType::*;
        const BY_CODE: [DType; 12] =
            [U8, I16, I32, I64, F32, F16, BF16, E4M3, E5M2, E8M0, E2M1, UE5M3];
        BY_CODE.get(usize::try_from(self.0).ok()?).copied()
    }

    /// The type of the tensor called `name`.
    #[inline]
    pub fn get(self, name: impl Display) -> Result<DType> {
        self.known().ok_or_else(|| Error::dtype(name, self, "that is no NVTEDType"))
    }
}

impl Display for TypeCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.known() {
            Some(dtype) => dtype.fmt(f),
            None => self.0.fmt(f),
        }
    }
}

/// `NVTEScalingMode`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Mode(c_int);

impl Mode {
    pub const UNQUANTIZED: Self = Self(0);
    pub const MXFP8: Self = Self(1);
    pub const NVFP4: Self = Self(4);
    pub const MXFP4: Self = Self(120);
    pub const MXFP8_TRANSPOSED: Self = Self(121);

    /// The format of this mode. MXFP8's element type is that of the data, which this cannot see.
    #[inline]
    pub fn format(self) -> Option<Format> {
        match self {
            Self::MXFP8 | Self::MXFP8_TRANSPOSED => Some(Format::Mxfp8),
            Self::NVFP4 => Some(Format::Nvfp4),
            Self::MXFP4 => Some(Format::Mxfp4),
            _ => None,
        }
    }

    /// The error for the tensor called `name`, whose mode breaks `rule`.
    #[cold]
    pub fn refuse(self, name: impl Display, rule: &str) -> Error {
        let found = match self.0 {
            0 => "NVTE_DELAYED_TENSOR_SCALING",
            1 => "NVTE_MXFP8_1D_SCALING",
            2 => "NVTE_BLOCK_SCALING_1D",
            3 => "NVTE_BLOCK_SCALING_2D",
            4 => "NVTE_NVFP4_1D_SCALING",
            120 => "MXCAST_MXFP4_1D_SCALING",
            121 => "MXCAST_MXFP8_TRANSPOSED_1D_SCALING",
            other => &other.to_string(),
        };
        Error::value(format_args!("{name}'s scaling mode"), found, rule)
    }
}

/// `NVTEBasicTensor`: one buffer of a tensor.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Buffer {
    pub data: *mut c_void,
    pub dtype: TypeCode,
    pub shape: Shape,
}

const _: () = assert!(size_of::<Shape>() == 128 && size_of::<Buffer>() == 144);

impl Buffer {
    pub const UNSET: Self =
        Self { data: ptr::null_mut(), dtype: TypeCode::F32, shape: Shape::UNSET };

    /// A buffer that came from C.
    pub fn checked(&self, name: impl Display) -> Result<Self> {
        Ok(Self { shape: self.shape.checked(name)?, ..*self })
    }

    /// Whether it was set. An empty buffer may have a null pointer, if its shape is not `[0]`.
    #[inline]
    pub fn is_present(&self) -> bool {
        !self.data.is_null() || self.shape.ndim != 1 || self.shape.data[0] != 0
    }
}

/// `cudaStream_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RawStream(*mut c_void);

impl From<RawStream> for Stream {
    fn from(stream: RawStream) -> Self {
        // SAFETY: only C makes a `RawStream`, from a stream that outlives the call.
        unsafe { Self::from_raw(stream.0) }
    }
}
