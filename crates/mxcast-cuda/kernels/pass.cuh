// A pass reads its input once, and feeds the values to an epilogue, an amax and column sums.
//
// Two ways to walk the matrix are here, and two more are in whole_rows.cuh and bands.cuh. C names
// the stages and the launch shape.
#pragma once

#include "quantize.cuh"
#include "source.cuh"

constexpr u32 MOST_BLOCKS = 8;  // of a cluster

struct PassArguments {
  Extent extent;
  SourceArguments source;
  EpilogueArguments epilogue;
  float* amax[2];
  float* partial_sums;
  const float* noop;
  Raster raster;  // of walk_rows, in runs, padding included; or the threads of each whole row
  u32 cluster;    // the thread blocks that find a matrix's amax together
  u32 span;       // the columns that a walk of whole rows or bands covers, padding included
};

// What every walk does before it touches memory. False if the noop flag says to stop.
template <class Epilogue> INLINE bool begin_pass(const PassArguments& arguments) {
  ptx::wait_for_predecessor();
  if (is_skipped(arguments.noop)) return false;
  if (blockIdx.x == 0) Epilogue::begin(arguments.epilogue, arguments.extent);
  return true;
}

// A pass that only finds an amax runs from the end, so that it leaves the start in the L2 cache for
// the cast that follows.
template <class C> INLINE u32 block_number() {
  return C::FROM_END ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

template <class T, int PARTS, int N> INLINE float amax_of(const Run<T> (&runs)[PARTS][N]) {
  float amax = 0;
  UNROLL for (int i = 0; i < PARTS * N; ++i) amax = fmaxf(amax, runs[i / N][i % N].amax());
  return amax;
}

template <class C>
INLINE void raise_amax(const PassArguments& arguments, const Member& member, float amax) {
  __shared__ float partial[C::THREADS / WARP];
  amax = max_of_block(amax, partial);
  UNROLL for (float* output : arguments.amax) {
    if (output && threadIdx.x == 0) raise(output + member.index, amax);
  }
}

// The amax of a whole small matrix, in every thread. Waiting for other thread blocks would take
// longer than this: each cluster reads it all, mostly from the L2.
template <class C>
INLINE float amax_of_matrix(const PassArguments& arguments, const Source<C>& source) {
  constexpr u32 WARPS = C::THREADS / WARP, DEPTH = C::BATCH;
  __shared__ ptx::Mailbox<MOST_BLOCKS * WARPS> partial;
  const u32 blocks = arguments.cluster, rank = blockIdx.x & (blocks - 1);
  if (blocks > 1) partial.open();
  float amax = 0;
  ROLLED for (u32 thread = rank * C::THREADS + threadIdx.x;; thread += blocks * C::THREADS) {
    Place place = arguments.raster.place(thread);
    if (place.row * DEPTH >= source.member.rows) break;
    Run<typename C::Value> runs[Source<C>::PARTS][DEPTH];
    float unused_sums[Source<C>::PARTS][RUN] = {};
    source.template read<ThreadTile<DEPTH>>(place.row * DEPTH, place.col * RUN, runs, unused_sums);
    amax = fmaxf(amax, amax_of(runs));
  }
  amax = max_of_warp(amax);
  if (blocks > 1) {
    partial.send(lane() < blocks, lane(), rank * WARPS + warp(), amax);
    partial.wait(blocks * WARPS);
  } else {
    if (lane() == 0) partial.slots[warp()] = amax;
    __syncthreads();
  }
  for (u32 i = lane(); i < blocks * WARPS; i += WARP) amax = fmaxf(amax, partial.slots[i]);
  return max_of_warp(amax);
}

// For stages that never look across rows. Threads take thread tiles in the order of memory.
template <class C, class Epilogue> INLINE void walk_rows(const PassArguments& arguments) {
  const Member member = Member::lone(arguments.extent);
  const Source<C> source{arguments.source, arguments.extent, member};
  constexpr int PARTS = Source<C>::PARTS;
  constexpr int DEPTH = C::DEPTH;
  using ThreadTile = ::ThreadTile<DEPTH, C::STEP>;

  // Thread tiles interleave: STEP of them start in neighbouring rows and fill STEP x DEPTH rows
  // together.
  Place place = arguments.raster.place(u64(block_number<C>()) * C::THREADS + threadIdx.x);
  u32 row = place.row / C::STEP * (C::STEP * DEPTH) + place.row % C::STEP, col = place.col * RUN;

  source.template prefetch<ThreadTile>(row, col);
  if (!begin_pass<Epilogue>(arguments)) return;

  Run<typename C::Value> runs[PARTS][DEPTH];
  float unused_sums[PARTS][RUN] = {};
  source.template read<ThreadTile>(row, col, runs, unused_sums);

  if constexpr (Epilogue::ROWS) {
    Epilogue epilogue(arguments.epilogue, arguments.extent, member);
    if constexpr (C::FINDS_AMAX) {
      // A cluster that has nothing but padding needs none.
      u32 first_thread = (blockIdx.x & -arguments.cluster) * C::THREADS;
      if (arguments.raster.place(first_thread).row * DEPTH < member.rows) {
        float amax = amax_of_matrix(arguments, source);
        epilogue.hold_found_amax(amax);
        if (blockIdx.x + threadIdx.x == 0)
          *const_cast<float*>(arguments.epilogue.rowwise.amax) = amax;
      }
    }
    UNROLL for (int part = 0; part < PARTS; ++part) {
      epilogue.rows(runs[part], source.template rows_at<ThreadTile>(part, row, col));
    }
  }
  if constexpr (C::AMAX) raise_amax<C>(arguments, member, amax_of(runs));
}

// The stages of a thread block that holds one tile.
template <class C> struct TileWalk {
  using Value = typename C::Value;
  using Rows = RowWarpTile<C>;
  using ThreadTile = typename Rows::ThreadTile;
  static constexpr int PARTS = Source<C>::PARTS, DEPTH = Rows::DEPTH;
  static_assert(C::TILE_ROWS * C::TILE_COLS == C::THREADS * DEPTH * RUN);

  using Tile = ::Tile<C::TILE_ROWS, C::TILE_COLS, C::BAND>;

  const Tile& tile;
  const Source<C>& source;

  INLINE void prefetch() const {
    source.template prefetch<ThreadTile>(tile.row + Rows::line(), tile.col + Rows::position());
  }

  INLINE void read(Run<Value> (&runs)[PARTS][DEPTH], float (&sums)[PARTS][RUN],
                   float* gradients = nullptr) const {
    source.template read<ThreadTile>(tile.row + Rows::line(), tile.col + Rows::position(), runs,
                                     sums, gradients);
  }

  // Adds the tile's rows in a fixed order, into its row of the workspace.
  INLINE void write_sums(int part, const float (&sums)[RUN], float* workspace) const {
    __shared__ ColumnReducer<C, F32, C::TILE_ROWS> reducer;
    const Member& member = tile.member;
    float* chunk = workspace + (member.first_padded_row + tile.row) / C::TILE_ROWS * member.cols;
    auto add = [](u32 a, u32 b) { return bits(from_bits(a) + from_bits(b)); };
    if (part > 0) __syncthreads();
    reducer.reduce(Run<F32>::of(sums), add, [&](u32, u32 col, u32 sum) {
      u32 column = source.column(part, tile.col + col);
      if (tile.row < member.rows && column < member.cols) chunk[column] = from_bits(sum);
    });
  }

  template <class Epilogue>
  INLINE void feed(Epilogue& epilogue, const Run<Value> (&runs)[PARTS][DEPTH]) const {
    UNROLL for (int part = 0; part < PARTS; ++part) feed(epilogue, part, runs[part]);
    if (C::RAGGED && tile.row + C::TILE_ROWS >= tile.member.rows)
      epilogue.pad_below(tile.row + C::TILE_ROWS, tile.col * PARTS, C::TILE_COLS * PARTS);
  }

 private:
  template <class Epilogue>
  INLINE void feed(Epilogue& epilogue, int part, const Run<Value> (&runs)[DEPTH]) const {
    auto thread_tile = source.template rows_at<ThreadTile>(part, tile.row + Rows::line(),
                                                           tile.col + Rows::position());
    if constexpr (Epilogue::COLUMNS) {
      if (part > 0) __syncthreads();
      transposer().put(runs);
    }
    if constexpr (Epilogue::ROWS) epilogue.rows(runs, thread_tile);
    if constexpr (Epilogue::ACROSS) {
      epilogue.across(runs, thread_tile, [&](u32 row, u32 col) {
        return Place{tile.row + row, source.column(part, tile.col + col)};
      });
    }
    if constexpr (Epilogue::COLUMNS) {
      using Columns = ColumnWarpTile<C>;
      Run<Value> columns[DEPTH];
      __syncthreads();
      transposer().take(columns);
      epilogue.columns(columns,
                       source.template columns_at<ThreadTile>(part, tile.row + Columns::position(),
                                                              tile.col + Columns::line()));
    }
  }

  static INLINE auto& transposer() {
    __shared__ Transposer<C, Value> memory;
    return memory;
  }
};

// For everything else: columns, 2D blocks, column sums and groups.
template <class C, class Epilogue> INLINE void walk_tiles(const PassArguments& arguments) {
  constexpr int PARTS = Source<C>::PARTS;
  assume(bool(arguments.extent.ragged) == C::RAGGED);
  typename TileWalk<C>::Tile tile;
  const Source<C> source{arguments.source, arguments.extent, tile.member};
  const TileWalk<C> walk{tile, source};
  auto enter = [&] {
    if constexpr (C::RAGGED)
      return tile.template locate_ragged<false>(arguments.extent, block_number<C>(),
                                                Epilogue::BLOCK);
    else return tile.template enter<C::GROUPED>(arguments.extent, block_number<C>());
  };

  // Where columns vary or the group is ragged, finding the tile reads the sizes, and has to wait.
  bool waits = C::RAGGED || C::GROUPED && arguments.extent.col_sizes.data,
       found = !waits && enter();
  if (found) walk.prefetch();
  if (!begin_pass<Epilogue>(arguments) || !(waits ? enter() : found)) return;

  Run<typename C::Value> runs[PARTS][C::DEPTH];
  float sums[PARTS][RUN] = {};
  walk.read(runs, sums);
  if (!tile.template narrow < C::GROUPED && !C::RAGGED > (arguments.extent)) return;
  if constexpr (C::DBIAS) {
    UNROLL for (int part = 0; part < PARTS; ++part) {
      walk.write_sums(part, sums[part], arguments.partial_sums);
    }
  }
  float amax = amax_of(runs);

  Epilogue epilogue(arguments.epilogue, arguments.extent, tile.member);
  walk.feed(epilogue, runs);
  epilogue.end();
  if constexpr (C::AMAX) raise_amax<C>(arguments, tile.member, amax);
}
