// The threads that share a whole row, and their reductions along it.
#pragma once

#include "memory.cuh"
#include "run.cuh"

// A team is a part of a warp for a NARROW row, and otherwise a whole thread block of any size. A
// thread's runs are the team's size apart. Every thread of the block must call each reduction.
template <class C> struct Team {
  static constexpr u32 NARROW = WARP * RUN;

  u32 size, rank;
  u32 span;  // the columns of a row with its padding: a multiple of four runs
  float own = 0;

  // Where this thread's run k begins.
  INLINE u32 position(u32 k) const { return (k * size + rank) * RUN; }

  // Whether run k of anyone in this warp is within the row.
  INLINE bool reaches(u32 k) const { return (k * size + rank / WARP * WARP) * RUN < span; }

  // Contributes the share of run k to the next `sum`. Every run that the warp reaches must.
  INLINE void add(u32 k, float share) {
    if (span <= NARROW) own += share;
    else if (k < C::DEPTH) shares()[k * size + rank] = share;
    else shares()[k % C::DEPTH * size + rank] += share;
  }

  // The order of the additions does not depend on how many rows there are. Only the team of a wider
  // row than NARROW changes with their number, and its shares are added in the order of the row.
  INLINE float sum() {
    float total = own;
    own = 0;
    if (span <= NARROW) {
      ROLLED for (u32 mask = 1; mask < size; mask *= 2) total += exchange(total, mask);
      return total;
    }
    __syncthreads();
    ROLLED for (u32 i = 4 * lane(); i < min(span / RUN, C::DEPTH * size); i += 4 * WARP) {
      Run<F32, 4> four;
      load_aligned(four.word, reinterpret_cast<const u8*>(shares() + i));
      total += (four[0] + four[1]) + (four[2] + four[3]);
    }
    UNROLL for (u32 mask = 1; mask < WARP; mask *= 2) total += exchange(total, mask);
    return total;
  }

  // Between one `sum` and the next `add`.
  INLINE void sync() const {
    if (span > NARROW) __syncthreads();
  }

  // Of values that are not negative. A kernel takes it once.
  INLINE float max(float value) const {
    if (span <= NARROW) {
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
  static INLINE float* shares() {
    __shared__ Vector<4> memory[C::THREADS * C::DEPTH / 4];
    return reinterpret_cast<float*>(memory);
  }
};
