// The 16-point Hadamard transform of a run.
#pragma once

#include "run.cuh"

struct HadamardSigns {
  const u8* matrix;  // bf16 [16, 16], whose first column has the signs; if null, `mask` has them
  u64 mask;
};

struct Hadamard {
  float weight[RUN];

  // Every lane must call this.
  INLINE explicit Hadamard(const HadamardSigns& signs) {
    u32 mask = u32(signs.mask);
    if (signs.matrix)
      mask = __ballot_sync(ALL_LANES, signs.matrix[lane() % RUN * RUN * 2 + 1] & 0x80);
    UNROLL for (int i = 0; i < RUN; ++i) {
      weight[i] = from_bits(bits(0.25f) | (mask << (31 - i) & SIGN));
    }
  }

  INLINE Run<BF16> operator()(const Run<BF16>& x) const {
    float y[RUN];
    butterflies<RUN>(x, y);
    return Run<BF16>::of(y);
  }

  // The amax of the transform, before it is rounded to bf16. Of a + b and a - b, the larger is
  // |a| + |b|, which saves half of the last butterflies.
  INLINE float amax(const Run<BF16>& x) const {
    float y[RUN], largest = 0;
    butterflies<RUN / 2>(x, y);
    UNROLL for (int i = 0; i < RUN / 2; ++i) largest =
        fmaxf(largest, fabsf(y[i]) + fabsf(y[i + RUN / 2]));
    return largest;
  }

  // The inverse, for the elements of one FP4 block. Their sums are exact, and no result is -0.
  INLINE void undo(float (&y)[RUN]) const {
    plain_butterflies<1, RUN>(y);
    UNROLL for (int i = 0; i < RUN; ++i) y[i] = fmaf(y[i], weight[i], 0);
  }

 private:
  // Those of width 1, 2, 4 and 8, as far as they are below END. The products are exact, so fusing
  // them changes nothing.
  template <int END> INLINE void butterflies(const Run<BF16>& x, float (&y)[RUN]) const {
    UNROLL for (int i = 0; i < RUN; i += 2) {
      float first = fmaf(x[i], weight[i], 0);
      y[i] = fmaf(x[i + 1], weight[i + 1], first);
      y[i + 1] = fmaf(x[i + 1], -weight[i + 1], first);
    }
    plain_butterflies<2, END>(y);
  }

  // Those whose width is from FIRST on and below END, with no weights.
  template <int FIRST, int END> static INLINE void plain_butterflies(float (&y)[RUN]) {
    UNROLL for (int width = FIRST; width < END; width *= 2) {
      UNROLL for (int i = 0; i < RUN; ++i) {
        if (i & width) continue;
        float a = y[i], b = y[i | width];
        y[i] = a + b;
        y[i | width] = a - b;
      }
    }
  }
};
