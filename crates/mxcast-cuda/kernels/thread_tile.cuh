// The thread tile: a thread's share of a matrix, one run from each of several lines.
#pragma once

#include "memory.cuh"
#include "run.cuh"

// A line or position that no matrix has, even with its padding.
constexpr u32 NOWHERE = 0xC0000000;

// DEPTH runs at one position, in lines that are STEP apart.
template <int N, int LINE_STEP = 1> struct ThreadTile {
  static constexpr int DEPTH = N, STEP = LINE_STEP;

  u32 line, position;  // of the first run
  u32 lines_left;      // from `line` to the matrix's end
  u32 values_left;     // from `position` to the line's end

  // In a matrix whose lines stop at `lines`, and whose positions stop at `end`.
  static INLINE ThreadTile within(u32 lines, u32 end, u32 line, u32 position) {
    return {line, position, max(lines, line) - line, max(end, position) - position};
  }

  INLINE u32 line_of(int k) const { return line + k * STEP; }
  INLINE bool has(int k) const { return k * STEP < lines_left && values_left > 0; }

  // Stores what exists of each run, at `first` and then `stride` bytes a line.
  template <int WORDS>
  INLINE void store(u8* first, u64 stride, const u32 (&words)[N][WORDS]) const {
    if (has(N - 1) && values_left >= RUN && (u64(first) | stride) % Vector<WORDS>::BYTES == 0) {
      UNROLL for (int k = 0; k < N; ++k) store_aligned(first + k * STEP * stride, words[k]);
    } else if (has(0)) {
      int bytes = min(values_left, u32(RUN)) * 4 * WORDS / RUN;
      UNROLL for (int k = 0; k < N; ++k) {
        store_unaligned(first + k * STEP * stride, words[k], has(k) ? bytes : 0);
      }
    }
  }
};

// A thread tile of one run that is known to be whole, and aligned wherever it is loaded or stored.
struct WholeRun {
  static constexpr int DEPTH = 1, STEP = 1;
  static constexpr u32 values_left = RUN;

  u32 line, position;

  static INLINE WholeRun within(u32, u32, u32 line, u32 position) { return {line, position}; }

  INLINE u32 line_of(int) const { return line; }
  INLINE bool has(int) const { return true; }

  template <int WORDS> INLINE void store(u8* to, u64, const u32 (&words)[1][WORDS]) const {
    store_aligned(to, words[0]);
  }
};
