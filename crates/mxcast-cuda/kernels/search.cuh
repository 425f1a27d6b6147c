// The search for the FP4 block scale that leaves the least squared error.
#pragma once

#include "scale.cuh"

// S is the scheme, which has the distances of the candidates from the usual code, and the codes
// that they must be among. A block of 32 is the runs of two lanes, and both must call `best`.
template <class S, bool WEIGHTED> struct Search {
  using ScaleType = typename S::ScaleType;
  static constexpr bool MX = same<ScaleType, E8M0>;

  const TensorScale<ScaleType>& tensor;
  const Range& range;
  const Run<F32>& weights;

  // Only a smaller error wins, so ties go to the usual scale and then to the lowest code.
  template <class T> INLINE Scale best(const Run<T>& run, float amax, Scale usual) const {
    float magnitudes[RUN];
    UNROLL for (int i = 0; i < RUN; ++i) magnitudes[i] = fabsf(run[i]);
    // Errors are taken in a unit near the amax, so that their squares neither overflow nor vanish.
    float unit = power_of_two(127 - min(max(int(bits(amax) >> 23), 1), 253));
    Scale best = usual;
    float least = error(magnitudes, usual, unit);
    ROLLED for (int distance = S::FIRST_DISTANCE; distance <= S::LAST_DISTANCE; ++distance) {
      if (distance == 0) continue;
      int code = int(usual.code) + distance;
      Scale scale = of_code(code & 0xFF);
      float found = error(magnitudes, scale, unit);
      if (code >= S::FIRST_CODE && code <= S::LAST_CODE && found < least)
        best = scale, least = found;
    }
    return best;
  }

 private:
  INLINE Scale of_code(u32 code) const {
    if constexpr (MX) return mx_scale_of_code(code);
    else return tensor.of_code(code);
  }

  // Of the values that dequantizing gives.
  INLINE float error(const float (&magnitudes)[RUN], Scale scale, float unit) const {
    float factor, total = 0;
    if constexpr (MX) factor = E8M0::decode(scale.code);
    else factor = fabsf(ScaleType::get(scale.code, 0) * tensor.amax * range.reciprocal);
    UNROLL for (int i = 0; i < RUN; ++i) {
      float x = magnitudes[i],
            d = (E2M1::round_magnitude(x * scale.multiplier) * factor - x) * unit;
      total += WEIGHTED ? d * d * weights[i] : d * d;
    }
    return S::BLOCK > RUN ? total + exchange(total, 1) : total;
  }
};
