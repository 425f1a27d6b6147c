//! The options of a cast, and which of them go together.

use crate::config::Scheme;
use crate::layout::Packing;
use crate::{Checked, Direction, ErrorMetric, Format, Refusal, ScaleRounding, ScaleType, Scaling};

/// How a tensor is quantized. Start from [`Recipe::new`] and set fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recipe {
    /// The format.
    pub format: Format,
    /// Make a copy whose blocks run along rows. On by default.
    pub rowwise: bool,
    /// Make a copy whose blocks run down columns.
    pub columnwise: bool,
    /// Store scales in the order that GEMMs read.
    pub swizzle: bool,
    /// Share each scale across a square of blocks, so that both directions hold the same values.
    pub block_2d: bool,
    /// MX formats: how scales are rounded. The default is `Up`, and `Even` for MXFP4.
    pub scale_rounding: Option<ScaleRounding>,
    /// NVFP4: the type of the scales. The default is E4M3.
    pub scale_type: Option<ScaleType>,
    /// NVFP4: the scale of a block that holds the amax. The default is the scale type's largest
    /// value; 4over6 also takes 256.
    pub scale_bound: Option<u32>,
    /// NVFP4: also try mapping each block's largest value to 4, and keep the better scale.
    pub four_over_six: Option<ErrorMetric>,
    /// 4over6: measure the error in the scaled domain, which needs no division.
    pub four_over_six_fast: bool,
    /// NVFP4: one amax per row, and per column for the columnwise copy.
    pub row_scaled: bool,
    /// NVFP4: rotate the columnwise copy by a 16-point Hadamard transform. Bit `i` of the mask
    /// negates input `i`; see [`Recipe::HADAMARD_MASK`].
    pub hadamard: Option<u16>,
    /// Store the columnwise copy as the rowwise cast of the transpose. The FP4 formats always do.
    pub transpose: bool,
    /// Allocate scales in whole tiles of 128 lines by 4 blocks. On by default. Without it they must
    /// be compact, and have no groups.
    pub pad_scales: bool,
    /// The FP4 formats: give each block the scale, among the neighbours of its usual one, that
    /// leaves the least squared error.
    pub search: bool,
}

impl Recipe {
    /// The sign mask of TransformerEngine's random Hadamard transform.
    pub const HADAMARD_MASK: u16 = 0xD7E8;

    /// A rowwise cast with compact scales.
    pub const fn new(format: Format) -> Self {
        Self {
            format,
            rowwise: true,
            columnwise: false,
            swizzle: false,
            block_2d: false,
            scale_rounding: None,
            scale_type: None,
            scale_bound: None,
            four_over_six: None,
            four_over_six_fast: false,
            row_scaled: false,
            hadamard: None,
            transpose: false,
            pad_scales: true,
            search: false,
        }
    }
}

impl From<Format> for Recipe {
    fn from(format: Format) -> Self {
        Self::new(format)
    }
}

#[doc(hidden)]
impl Recipe {
    /// Whether `direction` is asked for.
    #[inline]
    pub fn has(&self, direction: Direction) -> bool {
        direction.orient(self.rowwise, self.columnwise).0
    }

    /// What says where each element and compact scale is.
    #[inline]
    pub fn packing(&self) -> Packing {
        let transpose = self.transpose && self.columnwise && !self.format.packs_pairs();
        Packing { format: self.format, transpose }
    }

    /// The type of the scales, after defaults.
    #[inline]
    pub fn resolved_scale_type(&self) -> ScaleType {
        self.scale_type.unwrap_or(self.format.scaling().scale_types()[0])
    }

    /// The scale bound, after defaults. It is 0 for the MX formats.
    #[inline]
    pub fn resolved_scale_bound(&self) -> u32 {
        self.scale_bound.unwrap_or_else(|| self.largest_scale())
    }

    #[inline]
    fn largest_scale(&self) -> u32 {
        self.resolved_scale_type().minifloat().map_or(0, |scale| scale.largest() as u32)
    }

    /// NVFP4's range: what the amax is mapped to, the largest element times the scale bound.
    /// It is 0 for the MX formats.
    #[inline(always)]
    pub fn range(&self) -> f32 {
        match self.format.has_tensor_scale() {
            true => self.format.element().largest() * self.resolved_scale_bound() as f32,
            false => 0.0,
        }
    }

    /// Checks the options that say how stored bytes are read.
    #[inline(always)]
    pub fn check_storage(&self) -> Checked {
        let (format, scale_type) = (self.format, self.resolved_scale_type());
        if !self.rowwise && !self.columnwise {
            let reason = "at least one direction is needed";
            return Err(Refusal::conflict("rowwise=false", "columnwise=false", reason));
        }
        if self.swizzle && !self.pad_scales {
            let reason = "swizzled scales are whole tiles";
            return Err(Refusal::conflict("`pad_scales`=false", "swizzle", reason));
        }
        if self.scale_type.is_some() && !format.scaling().scale_types().contains(&scale_type) {
            let reason = "the MX formats have e8m0 scales, and nvfp4 has e4m3 or ue5m3";
            return Err(Refusal::conflict(format_args!("scale_type {scale_type}"), format, reason));
        }
        if !format.has_tensor_scale() {
            let option = match self {
                Self { scale_bound: Some(_), .. } => "scale_bound",
                Self { four_over_six: Some(_), .. } => "four_over_six",
                Self { row_scaled: true, .. } => "row_scaled",
                Self { hadamard: Some(_), .. } => "hadamard",
                _ => return Ok(()),
            };
            return Err(self.needs_tensor_scale(option));
        }
        match self.scale_bound {
            Some(256) if scale_type == ScaleType::E4M3 => Ok(()),
            Some(bound) if bound != self.largest_scale() => Err(Refusal::conflict(
                format_args!("`scale_bound` {bound}"),
                format_args!("scale_type {scale_type}"),
                "e4m3 scales take 448 or 256, and ue5m3 scales 114688",
            )),
            _ => Ok(()),
        }
    }

    #[cold]
    fn only_for(&self, formats: &str, option: &str) -> Refusal {
        let reason = format_args!("it is an option of {formats}");
        Refusal::conflict(option, format_args!("format {}", self.format), reason)
    }

    #[cold]
    pub(crate) fn needs_tensor_scale(&self, option: &str) -> Refusal {
        self.only_for("nvfp4", option)
    }

    /// Checks every option, and resolves those that select a kernel.
    #[inline(always)]
    pub fn scheme(&self, stochastic: bool) -> Checked<Scheme> {
        self.check_storage()?;
        if stochastic && !self.format.has_tensor_scale() {
            return Err(self.needs_tensor_scale("stochastic rounding (rng)"));
        }
        let scale_type = self.resolved_scale_type();
        if self.search && !self.format.packs_pairs() {
            return Err(self.only_for("nvfp4 and mxfp4", "search"));
        }
        let (searches, rotates) = (self.four_over_six.is_some(), self.hadamard.is_some());
        let scale_rounding = match (self.format.scaling(), self.scale_rounding) {
            (Scaling::PowerOfTwo(default), chosen) => chosen.unwrap_or(default),
            (Scaling::TwoLevel, None) => ScaleRounding::Up,
            (Scaling::TwoLevel, Some(_)) => {
                return Err(self.only_for("the MX formats", "scale_rounding"));
            }
        };
        macro_rules! conflicts {
            ($(if $clash:expr => $first:literal, $second:literal: $reason:literal;)+) => {$(
                if $clash {
                    return Err(Refusal::conflict($first, $second, $reason));
                }
            )+};
        }
        conflicts! {
            if searches && stochastic => "four_over_six", "stochastic rounding (rng)":
                "the search assumes rounding to nearest";
            if searches && scale_type == ScaleType::UE5M3 => "four_over_six", "scale_type ue5m3":
                "it is defined for e4m3 scales";
            if !searches && self.scale_bound == Some(256) => "`scale_bound` 256",
                "`four_over_six` off": "that bound makes room for 4over6's larger scale";
            if self.row_scaled && self.block_2d => "row_scaled", "block_2d":
                "rows with different amaxes cannot share a scale";
            if self.row_scaled && rotates => "row_scaled", "hadamard":
                "the transform has one amax for the tensor";
            if rotates && !self.columnwise => "hadamard", "columnwise=false":
                "the transform applies to the columnwise copy";
            if self.transpose && !self.columnwise => "transpose", "columnwise=false":
                "it is the columnwise copy that is transposed";
            if self.search && searches => "search", "four_over_six":
                "both choose a block's scale";
            if self.search && stochastic => "search", "stochastic rounding (rng)":
                "the search assumes rounding to nearest";
            if self.search && self.block_2d => "search", "block_2d":
                "the search judges each block by itself";
        }
        Ok(Scheme {
            format: self.format,
            rowwise: self.rowwise,
            columnwise: self.columnwise,
            swizzle: self.swizzle,
            block_2d: self.block_2d,
            scale_rounding,
            scale_type,
            four_over_six: self.four_over_six,
            four_over_six_fast: searches && self.four_over_six_fast,
            row_scaled: self.row_scaled,
            hadamard: rotates,
            stochastic,
            transpose: self.packing().transpose,
            search: self.search,
            importance: false,
        })
    }
}
