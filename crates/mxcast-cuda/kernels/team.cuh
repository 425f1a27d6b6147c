// The threads that share a whole row, and their reductions along it.
#pragma once

#include "memory.cuh"
#include "run.cuh"

// A team is a part of a warp for a NARROW row, and otherwise a whole thread block of any size. A
// thread's runs are the team's size apart. Every thread of the block must call each reduction.
template <class C> struct Team {
  static constexpr u32 NARROW = WARP * RUN;
  static constexpr int SUMS = 1 + C::Transform::LAYER;  // that can be under way at once

  u32 size, rank;
  u32 span;  // the columns of a row with its padding: a multiple of four runs
  bool is_narrow;
  float own[SUMS] = {};

  // Where this thread's run k begins.
  INLINE u32 position(u32 k) const { return (k * size + rank) * RUN; }

  // Whether run k of anyone in this warp is within the row.
  INLINE bool reaches(u32 k) const { return int(rank / WARP * WARP) < int(span / RUN - k * size); }

  // Contributes the share of run k to the next `sum`. Every run that the warp reaches must.
  INLINE void add(u32 k, float share, int which = 0) {
    float& slot = shares(which)[k % C::DEPTH * size + rank];
    if (is_narrow) own[which] += share;
    else slot = k < C::DEPTH ? share : slot + share;
  }

  // The order of the additions does not depend on how many rows there are. Only the team of a wider
  // row than NARROW changes with their number, and its shares are added in the order of the row.
  template <int N> INLINE void sum(float (&totals)[N]) {
    auto trade = [&](u32 mask) {
      UNROLL for (float& total : totals) total += exchange(total, mask);
    };
    UNROLL for (int which = 0; which < N; ++which) totals[which] = own[which], own[which] = 0;
    if (is_narrow) {
      ROLLED for (u32 mask = 1; mask < size; mask *= 2) trade(mask);
      return;
    }
    __syncthreads();
    ROLLED for (u32 i = 4 * lane(); i < min(span / RUN, C::DEPTH * size); i += 4 * WARP) {
      UNROLL for (int which = 0; which < N; ++which) {
        Run<F32, 4> four;
        load_aligned(four.word, reinterpret_cast<const u8*>(shares(which) + i));
        totals[which] += (four[0] + four[1]) + (four[2] + four[3]);
      }
    }
    UNROLL for (u32 mask = 1; mask < WARP; mask *= 2) trade(mask);
  }

  INLINE float sum() {
    float total[1];
    sum(total);
    return total[0];
  }

  // Between one `sum` and the next `add`.
  INLINE void sync() const {
    if (!is_narrow) __syncthreads();
  }

  // Of values that are not negative. A kernel takes it once.
  INLINE float max(float value) const {
    if (is_narrow) {
      ROLLED for (u32 mask = 1; mask < size; mask *= 2) value = fmaxf(value, exchange(value, mask));
      return value;
    }
    __shared__ float of_warp[C::THREADS / WARP];
    value = max_of_warp(value);
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();
    return max_of_warp(lane() < size / WARP ? of_warp[lane()] : 0);
  }

 private:
  static INLINE float* shares(int which) {
    __shared__ Vector<4> memory[SUMS][C::THREADS * C::DEPTH / 4];
    return reinterpret_cast<float*>(memory[which]);
  }
};
