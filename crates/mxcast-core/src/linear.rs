//! The job that multiplies by a quantized weight: `x @ weight.T + bias`.
//!
//! `x` is `[M, K]`, and each of its rows is a *token*. The weight is `[N, K]`, or one such matrix
//! for each *expert*. It is read where a cast or a checkpoint has left it.
//!
//! 1. The products of `x` and (element times block scale) are added up in float32.
//! 2. The sum is multiplied by the weight's [tensor scale](Storage::tensor_scale), and then by that
//!    of a quantized `x`.
//! 3. The bias is added, and the result is rounded once.
//!
//! Each kernel adds in an order of its own, which depends on nothing but the arguments.

use std::ops::Range;

use crate::groups::{Extent, Integers, Member};
use crate::job::{Matrix, Side};
use crate::{Float, Format, Recipe, ScaleType};

/// How the rowwise copy of a quantized tensor is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Storage {
    /// The format.
    pub format: Format,
    /// The type of its scales.
    pub scale_type: ScaleType,
    /// Whether they are swizzled.
    pub swizzle: bool,
    /// Whether each row has its own amax.
    pub row_scaled: bool,
}

impl Storage {
    /// That of a tensor which was cast with `recipe`.
    #[inline]
    pub fn of(recipe: &Recipe) -> Self {
        let Recipe { format, swizzle, row_scaled, .. } = *recipe;
        Self { format, scale_type: recipe.resolved_scale_type(), swizzle, row_scaled }
    }

    /// The factor that all blocks of one row share. It is 1 for the MX formats.
    ///
    /// # Safety
    /// The amaxes of `side` must be in host memory, and `row` must be a row of `member`.
    #[inline]
    pub unsafe fn tensor_scale(&self, side: &Side, range: f32, member: &Member, row: usize) -> f32 {
        if !self.format.has_tensor_scale() {
            return 1.0;
        }
        let index = if self.row_scaled { member.first_row + row } else { member.index };
        // SAFETY: there is an amax for each row or for each member, or no array at all.
        unsafe { side.amax.get(index) * (1.0 / range) }
    }
}

/// What selects the kernels of a [`Linear`]. Each processor then picks a tile by the shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinearConfig {
    /// How the weight is stored.
    pub weight: Storage,
    /// How `x` is stored, if it is quantized.
    pub quantized_x: Option<Storage>,
    /// Whether the weight is a group of experts.
    pub experts: bool,
    /// The type of the output, of the bias, and of `x` unless that is quantized.
    pub dtype: Float,
}

impl LinearConfig {
    /// How `x` is stored, in a job whose tokens are [`Tokens::Quantized`].
    pub fn x_storage(&self) -> Storage {
        self.quantized_x.expect("a quantized x has a storage")
    }
}

/// The left operand of a [`Linear`]: `[M, K]`.
#[derive(Clone, Copy, Debug)]
pub enum Tokens {
    /// Rows at any stride, aligned to their element type.
    Values(Matrix),
    /// The rowwise copy of one matrix.
    Quantized {
        /// Its data, scales and amax.
        side: Side,
        /// NVFP4: what its amax was mapped to.
        range: f32,
    },
}

/// Multiplies tokens by a quantized weight. `M` and `N` are at least 1, but `K` may be 0.
///
/// The padding of scale tensors may hold anything, or be absent if they are compact.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    /// The formats and the type.
    pub config: LinearConfig,
    /// The tokens.
    pub x: Tokens,
    /// Their number, `M`.
    pub tokens: usize,
    /// The rowwise copy of the weight.
    pub weight: Side,
    /// The shape of the weight: `[N, K]`, or a group of members that all have that shape.
    pub extent: Extent,
    /// NVFP4: what the weight's amax was mapped to.
    pub range: f32,
    /// The number of tokens of each expert. The tokens of one follow those of the one before, and
    /// the output's rows past their sum are left alone.
    ///
    /// On a GPU nobody has checked them. A negative count stands for 0, and the experts end at `M`.
    pub counts: Option<Integers>,
    /// Null, or `[N]` for each expert; aligned.
    pub bias: *const u8,
    /// Contiguous `[M, N]`; aligned.
    pub output: *mut u8,
}

impl Linear {
    /// The rows of one expert's weight and the columns of the output, `N`.
    pub fn outputs(&self) -> usize {
        self.extent.rows / self.extent.count()
    }

    /// Each expert with its tokens, which may be none. A lone weight has them all.
    ///
    /// # Safety
    /// The job must be for the CPU.
    pub unsafe fn experts(&self) -> impl Iterator<Item = (Member, Range<usize>)> + use<> {
        let (Self { tokens, counts, .. }, mut end) = (*self, 0);
        // SAFETY: the members have one shape, so no sizes are read.
        unsafe { self.extent.members() }.map(move |member| {
            // SAFETY: there is a count for each member, in host memory.
            let count = counts.map(|counts| unsafe { counts.get(member.index) });
            let count = count.map_or(tokens, |count| count.try_into().unwrap_or(0));
            let start = end;
            end += count.min(tokens - start);
            (member, start..end)
        })
    }

    /// The shape of `x`.
    pub fn x_extent(&self) -> Extent {
        Extent { rows: self.tokens, cols: self.extent.cols, split: None }
    }

    /// `x` as the only member of that extent.
    pub fn x_member(&self) -> Member {
        Member { rows: self.tokens, cols: self.extent.cols, ..Member::default() }
    }

    /// The tensor scale of one token. It is 1 unless `x` is NVFP4.
    ///
    /// # Safety
    /// The job must be for the CPU, and have that token.
    #[inline]
    pub unsafe fn token_scale(&self, token: usize) -> f32 {
        match (&self.x, self.config.quantized_x) {
            // SAFETY: passed on from the caller.
            (Tokens::Quantized { side, range }, Some(storage)) => unsafe {
                storage.tensor_scale(side, *range, &self.x_member(), token)
            },
            _ => 1.0,
        }
    }
}
