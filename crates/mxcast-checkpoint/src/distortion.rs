//! How far decoded weights are from the original ones.

use std::iter::{Sum, zip};
use std::ops::AddAssign;

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

const LANES: usize = 16;

/// A quantized linear layer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Layer {
    /// The module's name.
    pub name: String,
    /// The shape of its weight, unpacked.
    pub shape: Vec<usize>,
    /// Its error, if it was compared with the original.
    pub error: Option<Distortion>,
}

/// The energy of some weights, and that of their error.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Distortion {
    signal: f64,
    noise: f64,
}

impl Distortion {
    /// Compares `original` with `decoded * factor`.
    pub(crate) fn between(original: &[f32], decoded: &[f32], factor: f32) -> Self {
        let (original_rows, original_rest) = original.as_chunks::<LANES>();
        let (decoded_rows, decoded_rest) = decoded.as_chunks::<LANES>();
        let lanes = sum_squares(original_rows, decoded_rows, factor);
        let [signal, noise] = lanes.map(|lanes| lanes.into_iter().map(f64::from).sum());
        let mut sum = Self { signal, noise };
        // Squares that leave the range of f32 need the slow way.
        if !(signal + noise).is_finite() || (signal < 1e-20 && !all_zero(original)) {
            return Self::in_f64(original, decoded, factor);
        }
        sum += Self::in_f64(original_rest, decoded_rest, factor);
        sum
    }

    fn in_f64(original: &[f32], decoded: &[f32], factor: f32) -> Self {
        let one = |(&original, &decoded): (&f32, &f32)| {
            let difference = f64::from(original) - f64::from(decoded) * f64::from(factor);
            Self { signal: f64::from(original).powi(2), noise: difference.powi(2) }
        };
        zip(original, decoded).map(one).sum()
    }

    /// Whether no original weight was NaN or infinite.
    pub(crate) fn original_is_finite(&self) -> bool {
        self.signal.is_finite()
    }

    /// Whether every original weight was zero.
    pub(crate) fn original_is_zero(&self) -> bool {
        self.signal == 0.0
    }

    /// Whether the relative error is above `limit`, or not a number.
    pub(crate) fn exceeds(&self, limit: f64) -> bool {
        self.relative().is_nan() || self.relative() > limit
    }

    /// The norm of the error over the norm of the weights.
    pub fn relative(&self) -> f64 {
        if self.noise == 0.0 { 0.0 } else { (self.noise / self.signal).sqrt() }
    }

    /// The signal-to-quantization-noise ratio in decibels; infinite for an exact copy.
    pub fn sqnr_db(&self) -> f64 {
        -20.0 * self.relative().log10()
    }
}

/// Each lane's signal and noise. Inlined, it is vectorised across the two and not along the lanes,
/// which is five times as slow.
#[inline(never)]
fn sum_squares(
    original: &[[f32; LANES]],
    decoded: &[[f32; LANES]],
    factor: f32,
) -> [[f32; LANES]; 2] {
    let (mut signal, mut noise) = ([0.0; LANES], [0.0; LANES]);
    for (original, decoded) in zip(original, decoded) {
        for lane in 0..LANES {
            let difference = original[lane] - decoded[lane] * factor;
            signal[lane] += original[lane] * original[lane];
            noise[lane] += difference * difference;
        }
    }
    [signal, noise]
}

fn all_zero(values: &[f32]) -> bool {
    values.iter().fold(0, |bits, value| bits | value.to_bits()) << 1 == 0
}

impl AddAssign for Distortion {
    fn add_assign(&mut self, other: Self) {
        self.signal += other.signal;
        self.noise += other.noise;
    }
}

impl Sum for Distortion {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.for_each(|part| sum += part);
        sum
    }
}

impl Serialize for Distortion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Distortion", 2)?;
        fields.serialize_field("relative", &self.relative())?;
        fields.serialize_field("sqnr_db", &self.sqnr_db())?;
        fields.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenth_off_is_20_db_at_any_magnitude_and_length() {
        for (magnitude, len) in [(1.0, 32), (1.0, 37), (1.0, 3), (1e30, 32), (1e-30, 32)] {
            let values = vec![magnitude; len];
            let distortion = Distortion::between(&values, &values, 0.9);
            assert!((distortion.sqnr_db() - 20.0).abs() < 1e-4, "{magnitude} x {len}");
        }
    }

    #[test]
    fn zeros_are_exact_and_nan_exceeds_every_limit() {
        assert_eq!(Distortion::between(&[0.0; 16], &[0.0; 16], 1.0).relative(), 0.0);
        assert!(Distortion::between(&[0.0; 16], &[1.0; 16], 1.0).exceeds(1e9));
        assert!(Distortion::between(&[1.0; 16], &[f32::NAN; 16], 1.0).exceeds(1e9));
    }
}
