// How a thread block holds a tile, and the two ways to look down its columns.
#pragma once

#include "thread_tile.cuh"

// A warp's part of a tile whose lines are TILE_LENGTH long. A thread has a thread tile of DEPTH
// neighbouring lines. The first RUN_LANES lanes lie along the first DEPTH lines, the next RUN_LANES
// along the next DEPTH, and so on. Warps follow each other in the same way. A warp tile is as long
// as it can be with C::WARP_LINES lines.
template <class C, int TILE_LENGTH> struct WarpTile {
  static constexpr int DEPTH = C::DEPTH;
  static constexpr int MOST_LANES = C::WARP_LINES > DEPTH ? WARP * DEPTH / C::WARP_LINES : WARP;
  static constexpr int RUN_LANES = TILE_LENGTH / RUN < MOST_LANES ? TILE_LENGTH / RUN : MOST_LANES;
  static constexpr int LINES = WARP / RUN_LANES * DEPTH, LENGTH = RUN_LANES * RUN;
  static constexpr int WARPS_ALONG = TILE_LENGTH / LENGTH;
  static_assert(TILE_LENGTH % LENGTH == 0 && RUN_LANES >= 4, "lanes store scales in fours");
  using ThreadTile = ::ThreadTile<DEPTH>;

  // This thread's first line and position within the tile.
  static INLINE u32 line() { return warp() / WARPS_ALONG * LINES + lane() / RUN_LANES * DEPTH; }
  static INLINE u32 position() { return warp() % WARPS_ALONG * LENGTH + lane() % RUN_LANES * RUN; }
};

template <class C> using RowWarpTile = WarpTile<C, C::TILE_COLS>;
template <class C> using ColumnWarpTile = WarpTile<C, C::TILE_ROWS>;

// Reduces a tile's columns, BAND rows at a time, through shared memory. Every thread of the block
// must call each method.
template <class C, class T, u32 BAND> struct ColumnReducer {
  using P = RowWarpTile<C>;
  static constexpr u32 WORDS = Run<T>::WORDS, RUNS = C::TILE_COLS / RUN;
  static constexpr u32 BANDS = C::TILE_ROWS / BAND, LAYERS = BAND / P::DEPTH;
  static_assert(C::TILE_ROWS % BAND == 0);

  // Plane i has vector i of each thread's run. Each plane starts a few banks on from the last.
  Vector<4> planes[WORDS / 4][C::THREADS + 32 / WORDS];

  // `run` is this thread's thread tile, already reduced. Each word of the result goes to
  // `finish(row, col, word)`, with its place in the tile, in whichever thread has it.
  template <class Combine, class Finish>
  INLINE void reduce(const Run<T>& run, Combine combine, Finish finish) {
    u32 slot = P::line() / P::DEPTH * RUNS + P::position() / RUN;
    UNROLL for (u32 i = 0; i < WORDS / 4; ++i) planes[i][slot] = vector_at(run.word + 4 * i);
    __syncthreads();
    UNROLL for (u32 first = 0; first < BANDS * RUNS * WORDS; first += C::THREADS) {
      u32 index = first + threadIdx.x, band = index / (RUNS * WORDS), word = index % (RUNS * WORDS);
      if (band >= BANDS) break;
      const Vector<4>* top = &planes[word % WORDS / 4][band * LAYERS * RUNS + word / WORDS];
      u32 total = top->word[word % 4];
      UNROLL for (u32 i = 1; i < LAYERS; ++i) total = combine(total, top[i * RUNS].word[word % 4]);
      finish(band * BAND, word * T::PER_WORD, total);
    }
  }

  // The same for the largest magnitudes, which `finish` gets as an array of T::PER_WORD floats.
  template <class Finish> INLINE void amax(const Run<T> (&runs)[P::DEPTH], Finish finish) {
    Run<T> largest = runs[0];
    UNROLL for (int k = 1; k < P::DEPTH; ++k) {
      UNROLL for (u32 i = 0; i < WORDS; ++i) {
        largest.word[i] = T::max_magnitude(largest.word[i], runs[k].word[i]);
      }
    }
    auto combine = [](u32 a, u32 b) { return T::max_magnitude(a, b); };
    reduce(largest, combine, [&](u32 row, u32 col, u32 word) {
      float amaxes[T::PER_WORD];
      UNROLL for (int i = 0; i < T::PER_WORD; ++i) amaxes[i] = fmaxf(fabsf(T::get(word, i)), 0);
      finish(row, col, amaxes);
    });
  }
};

// Turns a tile's thread tiles of rows into thread tiles of columns, through shared memory.
template <class C, class T> struct Transposer {
  using Rows = RowWarpTile<C>;
  using Columns = ColumnWarpTile<C>;
  static constexpr int DEPTH = Rows::DEPTH, ROW_BYTES = C::TILE_COLS * T::BYTES;
  static_assert(ROW_BYTES >= 128 && Columns::RUN_LANES <= 8);

  alignas(16) u8 bytes[C::TILE_ROWS][ROW_BYTES];

  INLINE void put(const Run<T> (&rows)[DEPTH]) {
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      UNROLL for (int i = 0; i < Run<T>::WORDS; i += 4) {
        u8* to = at(Rows::line(), Rows::position() + i * T::PER_WORD) + k * ROW_BYTES;
        *reinterpret_cast<Vector<4>*>(to) = vector_at(rows[k].word + i);
      }
    }
  }

  INLINE void take(Run<T> (&columns)[DEPTH]) {
    u32 across[RUN][DEPTH / T::PER_WORD];
    UNROLL for (int i = 0; i < RUN; ++i) {
      const u8* from = at(Columns::position() + (i & DEPTH), Columns::line());
      load_aligned(across[i], from + (i & ~DEPTH) * ROW_BYTES);
    }
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      UNROLL for (int i = 0; i < Run<T>::WORDS; ++i) {
        if constexpr (T::PER_WORD == 1) columns[k].word[i] = across[i][k];
        else
          columns[k].word[i] =
              __byte_perm(across[2 * i][k / 2], across[2 * i + 1][k / 2], k % 2 ? 0x7632 : 0x5410);
      }
    }
  }

 private:
  // Rows trade 16-byte chunks, so that lanes that go together use different banks.
  INLINE u8* at(u32 row, u32 col) {
    u32 byte = col * T::BYTES;
    u32 for_take = row / RUN * (8 / Columns::RUN_LANES);
    u32 for_put = (Rows::RUN_LANES == 4 ? row / DEPTH : byte / 128) % 2;
    return &bytes[row][byte ^ (for_take ^ for_put) * 16];
  }
};
