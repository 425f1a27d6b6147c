// The last stage of a pass: what becomes of its values.
//
// An epilogue is made once per thread, and may have any of these methods:
//   rows(runs, tile)           a thread tile of rows
//   row(run, amax, tile)       the same in a walk of whole rows, for one run whose amax is known
//   across(runs, tile, place)  rows, to be reduced down the tile's columns; `place(row, col)`
//                              says where in the matrix a place in the tile is
//   columns(runs, tile)        a thread tile of columns
// Every thread of a block calls them together. The quantizing epilogue is in quantize.cuh.
#pragma once

#include "activation.cuh"
#include "hadamard.cuh"
#include "warp_tile.cuh"
#include "random.cuh"
#include "scale.cuh"
#include "side.cuh"

// Each epilogue uses some of these.
struct EpilogueArguments {
  Side rowwise, columnwise;  // an unquantized epilogue has its outputs in their `data`
  HadamardSigns signs;
  RngState rng;
  Range range;
  u32 in_quads;             // whether each 64 columns that a pass reads stay together in its rows
  const float* importance;  // of each column, to the search
};

// Raises `*amax` to `value`, which is not negative. Such floats order as their bits do.
INLINE void raise(float* amax, float value) {
  atomicMax(reinterpret_cast<int*>(amax), int(bits(value)));
}

// The maximum over a thread block, in its first thread. `partial` is shared memory.
template <int WARPS> INLINE float max_of_block(float value, float (&partial)[WARPS]) {
  value = max_across<1, WARP>(value);
  if (lane() == 0) partial[warp()] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    UNROLL for (int i = 1; i < WARPS; ++i) value = fmaxf(value, partial[i]);
  }
  return value;
}

// The epilogue that does nothing, and the base of the others.
template <class C> struct Discard {
  static constexpr bool ROWS = false, ACROSS = false, COLUMNS = false;
  static constexpr int BLOCK = 32;  // of the scales, if there are any

  const EpilogueArguments& arguments;
  const Extent& extent;
  const Member& member;

  INLINE Discard(const EpilogueArguments& arguments, const Extent& extent, const Member& member)
      : arguments(arguments), extent(extent), member(member) {}

  // Runs once per kernel, in every thread of one block, even if there are no values.
  static INLINE void begin(const EpilogueArguments&, const Extent&) {}

  // Runs in every thread of each block that had values.
  INLINE void end() {}

  // These are for scales; see quantize.cuh.
  INLINE void hold_amax(u32) {}
  INLINE bool has_room() const { return true; }
  INLINE void pad_line(u32, u32) const {}
  INLINE void pad_rows(u32, u32) const {}
  INLINE void pad_below(u32, u32, u32) const {}

 protected:
  // Stores each run as `finish` leaves it, into lines of `length` values.
  template <class T, class ThreadTile, class Finish>
  INLINE void store_values(u8* data, u32 length, const Run<T> (&runs)[ThreadTile::DEPTH],
                           const ThreadTile& tile, Finish finish) const {
    u32 words[ThreadTile::DEPTH][Run<T>::WORDS];
    UNROLL for (int k = 0; k < ThreadTile::DEPTH; ++k) {
      reinterpret_cast<Run<T>&>(words[k]) = finish(runs[k]);
    }
    u64 first = member.first_element + u64(tile.line) * length + tile.position;
    tile.store(data + first * T::BYTES, u64(length) * T::BYTES, words);
  }
};

template <class C> struct Values : Discard<C> {
  using Discard<C>::Discard;
  using T = typename C::Value;
  static constexpr bool ROWS = true;

  template <class ThreadTile>
  INLINE void rows(const Run<T> (&runs)[ThreadTile::DEPTH], const ThreadTile& tile) {
    this->store_values(this->arguments.rowwise.data, this->member.cols, runs, tile, [](Run<T> run) {
      // Arithmetic gives each NaN the one form that backends write.
      if constexpr (!C::COPIES) return run;
      float values[RUN];
      UNROLL for (int i = 0; i < RUN; ++i) {
        values[i] = run[i] == run[i] ? run[i] : from_bits(~SIGN);
      }
      return Run<T>::of(values);
    });
  }

  template <class ThreadTile>
  INLINE void row(const Run<T> (&run)[1], float, const ThreadTile& tile) {
    rows(run, tile);
  }
};

template <class C> struct RotatedValues : Discard<C> {
  using Discard<C>::Discard;
  using P = ColumnWarpTile<C>;
  static constexpr bool COLUMNS = true;

  INLINE void columns(const Run<BF16> (&runs)[P::DEPTH], const typename P::ThreadTile& tile) {
    this->store_values(this->arguments.columnwise.data, this->member.rows, runs, tile,
                       Hadamard(this->arguments.signs));
  }
};

template <class C> struct RotatedAmax : Discard<C> {
  using Discard<C>::Discard;
  using P = ColumnWarpTile<C>;
  static constexpr bool COLUMNS = true;
  float amax = 0;

  INLINE void columns(const Run<BF16> (&runs)[P::DEPTH], const typename P::ThreadTile&) {
    Hadamard rotate(this->arguments.signs);
    UNROLL for (int k = 0; k < P::DEPTH; ++k) amax = fmaxf(amax, rotate.amax(runs[k]));
  }

  INLINE void end() {
    __shared__ float partial[C::THREADS / WARP];
    float largest = max_of_block(BF16::get(ptx::to_bf16x2(amax, 0), 0), partial);
    if (threadIdx.x == 0)
      raise(reinterpret_cast<float*>(this->arguments.columnwise.data) + this->member.index,
            largest);
  }
};

template <class C, bool OF_ROWS, bool OF_COLUMNS> struct LineAmax : Discard<C> {
  using Discard<C>::Discard;
  using T = typename C::Value;
  using P = RowWarpTile<C>;
  static constexpr bool ROWS = OF_ROWS, ACROSS = OF_COLUMNS;

  // The first lanes along a thread tile take one of its lines each, so one atomic serves the warp.
  INLINE void rows(const Run<T> (&runs)[P::DEPTH], const typename P::ThreadTile& tile) {
    u32 mine = lane() % P::RUN_LANES;
    float amax = 0;
    UNROLL for (int k = 0; k < P::DEPTH; ++k) {
      float of_line = max_across<1, P::RUN_LANES>(runs[k].amax());
      if (k == mine) amax = of_line;
    }
    if (mine < P::DEPTH)
      raise_line(this->arguments.rowwise, Direction::Rowwise, tile.line + mine, amax);
  }

  template <class Where>
  INLINE void across(const Run<T> (&runs)[P::DEPTH], const typename P::ThreadTile&, Where place) {
    __shared__ ColumnReducer<C, T, C::TILE_ROWS> reducer;
    reducer.amax(runs, [&](u32 row, u32 col, const float* amaxes) {
      UNROLL for (int i = 0; i < T::PER_WORD; ++i) {
        raise_line(this->arguments.columnwise, Direction::Columnwise, place(row, col + i).col,
                   amaxes[i]);
      }
    });
    __syncthreads();
  }

 private:
  INLINE void raise_line(const Side& side, Direction direction, u32 line, float amax) const {
    if (line < this->member.lines(direction))
      raise(reinterpret_cast<float*>(side.data) + this->member.line_index(direction, line), amax);
  }
};
