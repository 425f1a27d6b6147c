//! The block-scaled formats, and the choices within them.

use crate::DType;
use crate::minifloat::{self, Minifloat};

named_enum! {
    /// A block-scaled format: small elements that share one scale per block.
    #[non_exhaustive]
    Format as "format" {
        /// 32 E4M3 elements per E8M0 scale.
        Mxfp8 = "mxfp8",
        /// 32 E5M2 elements per E8M0 scale.
        Mxfp8E5m2 = "mxfp8_e5m2",
        /// 16 E2M1 elements per FP8 scale, under one scale for the tensor.
        Nvfp4 = "nvfp4",
        /// 32 E2M1 elements per E8M0 scale.
        Mxfp4 = "mxfp4",
    }
}

/// One row of the table of formats. Code elsewhere asks for a property, never for a format's name.
struct Properties {
    element: (DType, Minifloat),
    /// A power of two.
    block_size: usize,
    scaling: Scaling,
}

/// How a format scales its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// By a power of two, which is rounded this way by default.
    PowerOfTwo(ScaleRounding),
    /// By an FP8 number, times one float32 scale for the tensor that follows from its amax.
    TwoLevel,
}

impl Format {
    #[inline(always)]
    const fn properties(self) -> Properties {
        use {ScaleRounding::*, Scaling::*};
        let (element, block_size, scaling) = match self {
            Self::Mxfp8 => ((DType::E4M3, minifloat::E4M3), 32, PowerOfTwo(Up)),
            Self::Mxfp8E5m2 => ((DType::E5M2, minifloat::E5M2), 32, PowerOfTwo(Up)),
            Self::Nvfp4 => ((DType::E2M1, minifloat::E2M1), 16, TwoLevel),
            Self::Mxfp4 => ((DType::E2M1, minifloat::E2M1), 32, PowerOfTwo(Even)),
        };
        Properties { element, block_size, scaling }
    }

    /// The number of elements that share a scale.
    #[inline]
    pub const fn block_size(self) -> usize {
        self.properties().block_size
    }

    /// The type of the elements.
    #[inline]
    pub const fn element_dtype(self) -> DType {
        self.properties().element.0
    }
}

#[doc(hidden)]
impl Format {
    /// The encoding of the elements.
    #[inline]
    pub const fn element(self) -> Minifloat {
        self.properties().element.1
    }

    /// The width of an element.
    #[inline]
    pub const fn element_bits(self) -> usize {
        self.element_dtype().bits()
    }

    /// How blocks are scaled. Match on it wherever each kind needs code of its own.
    #[inline]
    pub const fn scaling(self) -> Scaling {
        self.properties().scaling
    }

    /// Whether block scales are relative to one scale for the tensor, which needs an amax.
    #[inline]
    pub const fn has_tensor_scale(self) -> bool {
        matches!(self.scaling(), Scaling::TwoLevel)
    }

    /// Whether two elements share a byte.
    #[inline]
    pub const fn packs_pairs(self) -> bool {
        self.element_bits() == 4
    }

    /// The type of a byte of data, as frameworks label it.
    #[inline]
    pub const fn data_dtype(self) -> DType {
        match self.element_dtype() {
            DType::E2M1 => DType::E2M1x2,
            whole_byte => whole_byte,
        }
    }

    /// The blocks that cover `length` elements.
    #[inline]
    pub const fn blocks(self, length: usize) -> usize {
        // Spelled as a shift, which the compiler does not find by itself.
        let size = self.block_size();
        (length >> size.trailing_zeros()) + (length & (size - 1) != 0) as usize
    }

    /// The size of `elements` packed elements.
    #[inline]
    pub const fn data_bytes(self, elements: usize) -> usize {
        elements * self.element_bits() / 8
    }
}

impl Scaling {
    /// The types that block scales can have. The first is the default.
    #[inline]
    pub const fn scale_types(self) -> &'static [ScaleType] {
        match self {
            Self::PowerOfTwo(_) => &[ScaleType::E8M0],
            Self::TwoLevel => &[ScaleType::E4M3, ScaleType::UE5M3],
        }
    }
}

named_enum! {
    /// The way in which blocks run through a matrix.
    Direction as "direction" {
        /// Along each row.
        Rowwise = "rowwise",
        /// Down each column.
        Columnwise = "columnwise",
    }
}

impl Direction {
    /// Reorders a (row, column) pair as (line, position in the line), or back.
    #[doc(hidden)]
    pub fn orient<T>(self, row: T, column: T) -> (T, T) {
        match self {
            Self::Rowwise => (row, column),
            Self::Columnwise => (column, row),
        }
    }
}

named_enum! {
    /// How an MX format turns a block's largest magnitude into a power of two.
    #[non_exhaustive]
    ScaleRounding as "scale_rounding" {
        /// The least scale under which nothing saturates. TransformerEngine's rule.
        Up = "up",
        /// From the magnitude's exponent alone. The rule of the OCP specification.
        Floor = "floor",
        /// As `Floor`, after rounding the magnitude to the element's precision.
        Even = "even",
    }
}

named_enum! {
    /// The type of the block scales.
    #[non_exhaustive]
    ScaleType as "scale_type" {
        /// A power of two: the only type of the MX formats.
        E8M0 = "e8m0",
        /// NVFP4's usual type.
        E4M3 = "e4m3",
        /// NVFP4's type with a wider range.
        UE5M3 = "ue5m3",
    }
}

impl ScaleType {
    /// This type among all element types.
    pub const fn dtype(self) -> DType {
        match self {
            Self::E8M0 => DType::E8M0,
            Self::E4M3 => DType::E4M3,
            Self::UE5M3 => DType::UE5M3,
        }
    }

    /// The encoding of an NVFP4 scale; `None` for E8M0.
    #[doc(hidden)]
    pub const fn minifloat(self) -> Option<Minifloat> {
        match self {
            Self::E8M0 => None,
            Self::E4M3 => Some(minifloat::E4M3),
            Self::UE5M3 => Some(minifloat::UE5M3),
        }
    }
}

named_enum! {
    /// The error by which 4over6 chooses between a block's two candidate scales.
    #[non_exhaustive]
    ErrorMetric as "four_over_six" {
        /// The sum of absolute errors.
        Mae = "mae",
        /// The sum of squared errors.
        Mse = "mse",
    }
}
