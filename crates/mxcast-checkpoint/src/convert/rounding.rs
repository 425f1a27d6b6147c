//! How the values of layers that share a global scale become codes.

use std::iter::zip;
use std::ops::Range;

use mxcast::{Format, Recipe};
use mxcast_core::minifloat::{E2M1, E4M3, decode_e8m0, power_of_two};

use super::plan::Linear;
use crate::Result;
use crate::codec::{self, Codes};
use crate::read::Weight;
use crate::scheme::GlobalScale;

#[derive(Clone, Copy)]
pub enum Rounding {
    /// The recipe's cast, with or without a search. NVFP4 takes the amax of all the layers.
    Cast { amax: Option<f32> },
    /// MXFP4 to NVFP4. The global scale is a power of two, so the elements can stay as they are.
    FromMxfp4 { gain: f32 },
    /// NVFP4 to NVFP4: the codes are copied.
    Unchanged(GlobalScale),
}

impl Rounding {
    /// Chooses the rounding. `amax` makes a pass over the layers, and is called only if needed.
    pub fn of(
        linears: &[Linear],
        recipe: &Recipe,
        amax: impl FnOnce() -> Result<f32>,
    ) -> Result<Self> {
        if !recipe.format.has_tensor_scale() {
            return Ok(Self::Cast { amax: None });
        }
        let scales = linears.iter().map(|linear| stored_global_scale(&linear.weight));
        if let [Some(first), ref others @ ..] = scales.collect::<Result<Vec<_>>>()?[..]
            && others.iter().all(|&other| other == Some(first))
        {
            return Ok(Self::Unchanged(first));
        }
        let amax = amax()?;
        if !linears.iter().all(|linear| linear.weight.fp4_format() == Some(Format::Mxfp4)) {
            return Ok(Self::Cast { amax: Some(amax) });
        }
        // The largest block gets the largest power of two that a scale can be.
        let largest = (f64::from(amax) / f64::from(E2M1.largest())).log2().ceil() as i32;
        let exponent =
            if amax == 0.0 { 0 } else { E4M3.largest_exponent().saturating_sub(largest) };
        Ok(Self::FromMxfp4 { gain: power_of_two(exponent.clamp(-126, 126)) })
    }

    pub fn global_scale(self, recipe: &Recipe) -> Option<GlobalScale> {
        let value = match self {
            Self::Cast { amax } => codec::gain(recipe, amax?),
            Self::FromMxfp4 { gain } => gain,
            Self::Unchanged(scale) => return Some(scale),
        };
        Some(GlobalScale { value, divides: true })
    }

    /// Fills `codes` for `values`, which are the elements `range` of `weight`. A search weights
    /// the columns by `importance`.
    pub fn encode(
        self,
        (weight, range): (&Weight, Range<usize>),
        values: &[f32],
        recipe: &Recipe,
        importance: Option<&[f32]>,
        codes: &mut Codes,
    ) -> Result<()> {
        match (self, weight.encoding.zip(weight.contiguous_start())) {
            (Self::Cast { amax }, _) => codes.encode_weighted(values, recipe, amax, importance),
            (Self::FromMxfp4 { gain }, _) => {
                // These values are MXFP4's already, so the cast only finds their codes again.
                codes.encode(values, &Recipe::new(Format::Mxfp4), None)?;
                rescale(codes, values, gain);
                Ok(())
            }
            (Self::Unchanged(_), stored) => {
                let (encoding, first) = stored.expect("the weight has a stored global scale");
                let start = first + range.start;
                codes.read(
                    recipe.format,
                    [weight.tensor, encoding.scales],
                    start..start + range.len(),
                )
            }
        }
    }
}

/// The global scale of a weight whose NVFP4 codes can be copied.
fn stored_global_scale(weight: &Weight) -> Result<Option<GlobalScale>> {
    let stored = weight.encoding.zip(weight.contiguous_start());
    let scale = stored.map(|(encoding, start)| encoding.global_scale(start)).transpose()?.flatten();
    Ok(scale.filter(|scale| scale.value.is_normal() && scale.value > 0.0))
}

/// Turns MXFP4's scales into NVFP4's. A block too small for any scale is rounded to the smallest.
fn rescale(codes: &mut Codes, values: &[f32], gain: f32) {
    let (block, smallest) = (Format::Mxfp4.block_size(), E4M3.decode(1));
    let powers = std::mem::take(&mut codes.scales);
    let blocks = zip(codes.data.chunks_mut(block / 2), values.chunks(block));
    for (power, (data, values)) in zip(powers, blocks) {
        let scale = decode_e8m0(power) * gain;
        if scale < smallest {
            let code = |value: f32| E2M1.encode(value * gain / smallest);
            zip(data, values.as_chunks().0)
                .for_each(|(byte, &[a, b])| *byte = code(a) | code(b) << 4);
        }
        codes.scales.extend([E4M3.encode(scale.max(smallest)); 2]);
    }
}
