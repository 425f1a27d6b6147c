// Choosing a block's scale from its largest magnitude.
#pragma once

#include "minifloat.cuh"

enum class ScaleRounding { Up, Floor, Even };
enum class ErrorMetric { None, Mae, Mse };

struct Scale {
  u32 code;          // the byte that is stored
  float multiplier;  // what elements are multiplied by before they are encoded
};

INLINE Scale mx_scale_of_code(u32 code) { return {code, E8M0::decode_finite(254 - code)}; }

template <class Element, ScaleRounding ROUNDING> INLINE Scale mx_scale(float amax) {
  u32 code;
  if constexpr (ROUNDING == ScaleRounding::Up) {
    code = E8M0::encode_rounding_up(amax * (1 / Element::LARGEST));
  } else {
    u32 half_step = ROUNDING == ScaleRounding::Even ? 1 << (22 - Element::FRACTION_BITS) : 0;
    code = max(int((bits(amax) + half_step) >> 23) - Element::LARGEST_EXPONENT, 0);
  }
  return mx_scale_of_code(code);
}

// What NVFP4 maps the amax to, and its reciprocal as a sum of two floats.
struct Range {
  float value, reciprocal, reciprocal_rest;
};

// NVFP4's scale for the whole tensor, and the block scales under it.
template <class ScaleType> struct TensorScale {
  float amax, gain, inverse_gain;

  // From either the amax or the gain.
  INLINE TensorScale(float given, bool is_gain, const Range& range) {
    float other = range.value / given;
    amax = is_gain ? other : given, gain = fminf(is_gain ? given : other, FLOAT_MAX);
    if (amax == 0 || gain == 0) gain = 1;
    inverse_gain = 1 / gain;
  }

  INLINE Scale nearest(float ideal) const { return of_code(ScaleType::encode(ideal)); }

  INLINE Scale of_code(u32 code) const {
    return {code, fminf(1 / (ScaleType::get(code, 0) * inverse_gain), FLOAT_MAX)};
  }

  INLINE Scale block(float block_amax) const {
    return nearest(fminf(block_amax * (gain * (1.0f / 6)), FLOAT_MAX));
  }

  // 4over6 tries the scales that map a block's amax to 6 and, with a `stretch` of 1.5, to 4.
  INLINE Scale candidate(float block_amax, float stretch) const {
    return nearest(fminf(block_amax / 6 * gain * stretch, 448));
  }
};

// The error by which 4over6 judges a scale. It is symmetric, so it is taken on magnitudes.
template <ErrorMetric METRIC, bool FAST, class T> struct BlockError {
  using Tensor = TensorScale<E4M3>;

  static INLINE float of(const Run<T>& run, Scale scale, const Tensor& tensor, const Range& range) {
    if constexpr (FAST) {
      return sum(run, scale, [&](float scaled, float x) { return scaled - x * tensor.gain; });
    } else {
      if (!(tensor.amax > 1e-18f && tensor.amax < 1e30f))
        return by_division(run, scale, tensor.amax, range.value);
      // The range is 3 or 21 times a power of two, so no quotient comes within 1/42 ulp of a tie,
      // and two terms of the reciprocal round it correctly unless they underflow.
      return sum(run, scale, [&](float scaled, float x) {
        float product = scaled * tensor.amax;
        return fmaf(product, range.reciprocal, product * range.reciprocal_rest) - x;
      });
    }
  }

 private:
  static OUTLINE float by_division(Run<T> run, Scale scale, float amax, float range) {
    return sum(run, scale, [&](float scaled, float x) { return scaled * amax / range - x; });
  }

  template <class Difference>
  static INLINE float sum(const Run<T>& run, Scale scale, Difference difference) {
    float step = fabsf(E4M3::get(scale.code, 0)), total = 0;
    UNROLL for (int i = 0; i < RUN; ++i) {
      float d = difference(E2M1::round_magnitude(run[i] * scale.multiplier) * step, fabsf(run[i]));
      total += METRIC == ErrorMetric::Mae ? fabsf(d) : d * d;
    }
    return total;
  }
};
