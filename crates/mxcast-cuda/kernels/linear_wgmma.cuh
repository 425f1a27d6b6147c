// y = x Wᵀ + bias with Hopper's copy engine and wgmma, for aligned operands and any number of
// tokens.
//
// One warpgroup has the copy engine fill a ring of stages with x and with the weights as they are
// stored. The others decode the weights into registers, and multiply them by x where it lies. A
// thread block goes through tile after tile, or else a cluster divides the K of one tile.
//
// The lanes of a quad give wgmma neighbouring pairs of a row. So either each lane picks its pairs
// from every chunk, or x is PERMUTED to let it decode one whole chunk of every four. That is less
// work for each weight and more for each token, since the copy engine cannot permute.
#pragma once

#include "hopper.cuh"
#include "linear.cuh"

struct TiledLinearArguments {
  TensorMap x_map, weight_map;
  LinearArguments linear;
};

// `value`, from a source that the compiler cannot see through. It would otherwise save a register
// by computing the value again in every round of the main loop.
template <class T> INLINE T kept(T value) { return __shfl_sync(ALL_LANES, value, lane()); }

// The shared memory, and one thread's place in the ring.
template <class C> struct Ring {
  // A stage has this many columns. Those of x come in boxes of 128 bytes a row.
  static constexpr u32 COLS = C::STAGE_COLS, BOX_COLS = 64, BOX_BYTES = C::TOKENS * 128;
  static constexpr u32 ROW_BYTES = COLS * C::Element::BITS / 8;
  static constexpr u32 X_BYTES = COLS / BOX_COLS * BOX_BYTES, BYTES = X_BYTES + C::ROWS * ROW_BYTES;
  static_assert(C::STAGES * (BYTES + 16) + 1024 <= C::SHARED_BYTES);

  u32 start = __shfl_sync(ALL_LANES, round_up(hopper::shared_memory(), 1024), 0), stage = 0,
      lap = 0;

  INLINE u32 x() const { return start + stage * BYTES; }
  INLINE u32 weights() const { return x() + X_BYTES; }
  INLINE hopper::Barrier filled() const { return {start + C::STAGES * BYTES + 16 * stage}; }
  INLINE hopper::Barrier emptied() const { return {filled().address + 8}; }

  INLINE void advance() {
    if (++stage == C::STAGES) stage = 0, lap ^= 1;
  }

  // Where 16 bytes of a row of the weights are. The copy engine swizzles them, so that rows which
  // are read together lie in different banks.
  static INLINE u32 weight_offset(u32 row, u32 piece) {
    return row * ROW_BYTES + (piece ^ row * ROW_BYTES / 128 % (ROW_BYTES / 16)) * 16;
  }
};

// The tiles and the stages of each that are this thread block's.
template <class C> struct Share {
  u32 split, first_tile, tile_step, first_stage, end_stage;

  INLINE explicit Share(const LinearArguments& arguments)
      : split(blockIdx.x % arguments.splits),
        first_tile(blockIdx.x / arguments.splits),
        tile_step(gridDim.x / arguments.splits) {
    u32 stages = (arguments.extent.cols + Ring<C>::COLS - 1) / Ring<C>::COLS;
    first_stage = stages * split / arguments.splits;
    end_stage = stages * (split + 1) / arguments.splits;
  }
};

// Has a warpgroup copy one stage of x. Of each four chunks, pair p of chunk t becomes pair 4p + t.
template <class C>
INLINE void copy_permuted(const LinearArguments& arguments, const LinearTile& tile, u32 stage,
                          u32 to) {
  using Ring = ::Ring<C>;
  const u32 col = stage * Ring::COLS + 32 * lane_in_quad() + 2 * quad();
  ROLLED for (u32 token = warp() % 4; token < tile.tokens; token += 4) {
    const u8* from = arguments.x + 2 * ((tile.token + token) * arguments.x_stride + col);
    u32 row = to + 128 * token + (4 * lane() ^ token % 8 * 16);
    UNROLL for (u32 box = 0; box < Ring::COLS / Ring::BOX_COLS; ++box) {
      u32 ahead = box / 2 * 128 + box % 2 * 16;
      hopper::copy_word(row + box * Ring::BOX_BYTES, from + 2 * ahead,
                        col + ahead < arguments.extent.cols);
    }
  }
}

template <class C> INLINE void fill_ring(const TiledLinearArguments& tiled) {
  using Ring = ::Ring<C>;
  const LinearArguments& arguments = tiled.linear;
  const Schedule<C> schedule(arguments);
  const Share<C> share(arguments);
  Ring ring;
  LinearTile tile;
  for (u32 number = share.first_tile; schedule.find(number, tile); number += share.tile_step) {
    const Weight<C> weight(arguments.weight, arguments.extent, tile.expert);
    ROLLED for (u32 stage = share.first_stage; stage < share.end_stage; ++stage, ring.advance()) {
      ring.emptied().wait(ring.lap ^ 1);
      if constexpr (C::PERMUTED) {
        copy_permuted<C>(arguments, tile, stage, ring.x());
        ring.filled().arrive_after_words();
        if (warp() % 4 > 0) continue;
      }
      if (lane() == 0) {
        ring.filled().arrive_expecting(Ring::BYTES - (C::PERMUTED ? Ring::X_BYTES : 0));
        hopper::copy_box(ring.weights(), tiled.weight_map, u32(tile.expert.first_row) + tile.row,
                         stage * Ring::ROW_BYTES, ring.filled());
        UNROLL for (u32 box = 0; !C::PERMUTED && box < Ring::COLS / Ring::BOX_COLS; ++box) {
          hopper::copy_box(ring.x() + box * Ring::BOX_BYTES, tiled.x_map, tile.token,
                           stage * Ring::COLS + box * Ring::BOX_COLS, ring.filled());
        }
      }
      // Scales have too many layouts for the copy engine, so their readers get them from the L2.
      // A sector of compact ones serves several stages, and one of swizzled ones several rows.
      constexpr u32 BLOCKS = Ring::COLS / C::BLOCK, PERIOD = C::SWIZZLE ? 1 : 32 / BLOCKS;
      if ((stage - share.first_stage) % PERIOD == 0) {
        u32 block = min((stage + PERIOD) * BLOCKS, (arguments.extent.cols - 1) / C::BLOCK);
        ROLLED for (u32 row = lane(); row < C::ROWS; row += WARP) {
          ptx::prefetch(RowScales<C>::of(weight, tile.row + row).of_block(block));
        }
      }
      __syncwarp();
    }
  }
}

// A warp's part of its warpgroup's sums: 16 rows by all of a tile's tokens.
template <class C> struct WarpgroupProduct {
  using Ring = ::Ring<C>;
  using Widen = ::Widen<C, typename C::Operand>;
  static constexpr int FRAGMENTS = C::TOKENS / FRAGMENT_TOKENS, CHUNKS = Ring::COLS / Widen::CHUNK;
  // The lanes of a quad decode the scales of every fourth chunk each, and pass them round.
  static constexpr int OWN_CHUNKS = CHUNKS / 4;
  // With one batch a stage, the loop would decode into registers that wgmma is still reading.
  static_assert(CHUNKS % (2 * C::BATCH) == 0);

  float sums[4 * FRAGMENTS];

  static INLINE u32 first_row() { return warp() * FRAGMENT_ROWS; }

  INLINE void multiply(const LinearArguments& arguments, const LinearTile& tile,
                       const Share<C>& share, Ring& ring) {
    const Weight<C> weight(arguments.weight, arguments.extent, tile.expert);
    u32 next_chunk = kept(share.first_stage * CHUNKS + lane_in_quad()), scales[2][OWN_CHUNKS];
    RowScales<C> rows[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      rows[r] = RowScales<C>::of(weight, tile.row + row(r)).from(next_chunk);
    }
    // The scales of each stage load during the one before.
    auto load_scales = [&] {
      UNROLL for (int r = 0; r < 2; ++r) {
        UNROLL for (int i = 0; i < OWN_CHUNKS; ++i) {
          bool exists = next_chunk + 4 * i < arguments.extent.cols / Widen::CHUNK;
          scales[r][i] = exists ? rows[r].of_chunk(4 * i) : 0;
        }
        rows[r] = rows[r].from(CHUNKS);
      }
      next_chunk += CHUNKS;
    };
    load_scales();
    UNROLL for (float& sum : sums) sum = 0, hopper::pin(sum);

    hopper::Barrier previous = {};
    ROLLED for (u32 stage = share.first_stage; stage < share.end_stage; ++stage, ring.advance()) {
      set_multipliers(scales);
      if constexpr (!C::PERMUTED) load_scales();
      ring.filled().wait(ring.lap);
      // The fence would wait for loads.
      if constexpr (C::PERMUTED) hopper::fence_words(), load_scales();
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += C::BATCH) {
        multiply_batch(ring, chunk);
        // The batch before this one is done, and with it the stage before.
        if (chunk == 0 && previous.address && lane() == 0) previous.arrive();
      }
      previous = ring.emptied();
    }
    hopper::wait_for_batches<0>();
    UNROLL for (float& sum : sums) hopper::pin(sum);
    if (previous.address && lane() == 0) previous.arrive();
  }

 private:
  using Batch = u32[2 * C::BATCH][4];
  static constexpr int PIECES = Widen::WORDS / 4;

  u32 selector = kept(Widen::selector(lane_in_quad()));
  u32 offsets[2] = {kept(first_offset(0)), kept(first_offset(1))};
  u32 own_chunks[2][Widen::WORDS];  // if x is permuted
  // Those of this stage.
  u32 multipliers[2][OWN_CHUNKS];
  bool has_large_scale;

  static INLINE u32 row(int r) { return first_row() + 2 * quad() + r; }

  static INLINE u32 first_offset(int r) {
    return Ring::weight_offset(row(r), C::PERMUTED ? lane_in_quad() * PIECES : 0);
  }

  INLINE void set_multipliers(const u32 (&scales)[2][OWN_CHUNKS]) {
    u32 largest = 0;
    UNROLL for (int i = 0; i < 2 * OWN_CHUNKS; ++i) largest = max(largest, scales[i % 2][i / 2]);
    has_large_scale = Widen::POWERS && __any_sync(ALL_LANES, Widen::is_large(largest));
    UNROLL for (int i = 0; i < 2 * OWN_CHUNKS; ++i) {
      multipliers[i % 2][i / 2] = Widen::multipliers(scales[i % 2][i / 2], has_large_scale);
    }
  }

  // A chunk of one of this lane's rows, counted from that of its first offset.
  INLINE void load(u32 (&codes)[Widen::WORDS], const Ring& ring, int r, int chunk) const {
    // Two short rows share their place in the swizzle, which saves an address.
    constexpr bool SHORT = Ring::ROW_BYTES == 64;
    UNROLL for (int i = 0; i < PIECES; ++i) {
      u32 piece = ring.x() + offsets[SHORT ? 0 : r] ^ (chunk * PIECES + i) * 16;
      hopper::load_shared(codes + 4 * i, piece + Ring::X_BYTES + (SHORT ? r * 64 : 0));
    }
  }

  // The operands for the columns of x's chunks from `first` on.
  INLINE void decode(Batch& weights, const Ring& ring, int first, bool large) const {
    UNROLL for (int chunk = first; chunk < first + C::BATCH; ++chunk) {
      UNROLL for (int r = 0; r < 2; ++r) {
        u32 codes[Widen::WORDS], factors = multipliers[r][chunk / 4];
        if constexpr (!C::PERMUTED) {
          factors = __shfl_sync(ALL_LANES, factors, chunk % 4, 4);
          load(codes, ring, r, chunk);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          weights[2 * (chunk - first) + i / 2][i % 2 * 2 + r] =
              C::PERMUTED
                  ? Widen::pair(own_chunks[r], chunk % 4, Widen::selector(i), factors, large)
                  : Widen::pair(codes, i, selector, factors, large);
        }
      }
    }
  }

  // The decoding of one batch overlaps the multiplying of the one before.
  INLINE void multiply_batch(const Ring& ring, int first) {
    Batch weights;
    if (C::PERMUTED && first % 4 == 0)
      load(own_chunks[0], ring, 0, first), load(own_chunks[1], ring, 1, first);
    if (has_large_scale) decode(weights, ring, first, true);
    else decode(weights, ring, first, false);
    UNROLL for (int i = 0; i < 8 * C::BATCH; ++i) hopper::pin(weights[i / 4][i % 4]);
    hopper::begin_batch();
    UNROLL for (int step = 0; step < 2 * C::BATCH; ++step) {
      u32 col = first * Widen::CHUNK + 16 * step;
      u32 offset = col / Ring::BOX_COLS * Ring::BOX_BYTES + col % Ring::BOX_COLS * 2;
      hopper::wgmma<C::TOKENS>(sums, weights[step], hopper::swizzled_rows(ring.x()) + offset / 16);
    }
    hopper::end_batch();
    hopper::wait_for_batches<1>();
  }
};

// The thread blocks of a cluster deal out a tile's fragments, and add each one's parts in their
// order.
template <class C>
INLINE void add_across_cluster(const LinearArguments& arguments, const LinearTile& tile,
                               const WarpgroupProduct<C>& product, u32 split) {
  using Product = WarpgroupProduct<C>;
  constexpr u32 THREADS = C::THREADS - hopper::WARPGROUP, STEP = THREADS * sizeof(PartialSums);
  const LinearEpilogue<C> epilogue(arguments, tile, Product::first_row());
  // The sums take the place of the ring.
  u32 mine = Ring<C>().start + threadIdx.x * sizeof(PartialSums);
  hopper::sync_some<THREADS>();
  UNROLL for (int n = 0; n < Product::FRAGMENTS; ++n) {
    hopper::store_shared(mine + n * STEP, product.sums + 4 * n);
  }
  hopper::sync_cluster();
  UNROLL_4 for (u32 n = split; n < Product::FRAGMENTS; n += arguments.splits) {
    PartialSums parts[C::MOST_SPLITS] = {};
    UNROLL for (u32 rank = 0; rank < C::MOST_SPLITS; ++rank) {
      if (rank < arguments.splits)
        hopper::load_from_cluster(parts[rank].sums, rank, mine + n * STEP);
    }
    UNROLL for (u32 rank = 1; rank < C::MOST_SPLITS; ++rank) parts[0] += parts[rank];
    epilogue.store(n * FRAGMENT_TOKENS, parts[0].sums);
  }
  // Shared memory must outlive its readers.
  hopper::sync_cluster();
}

template <class C> INLINE void drain_ring(const LinearArguments& arguments) {
  using Product = WarpgroupProduct<C>;
  const Schedule<C> schedule(arguments);
  const Share<C> share(arguments);
  Ring<C> ring;
  LinearTile tile;
  for (u32 number = share.first_tile; schedule.find(number, tile); number += share.tile_step) {
    Product product;
    product.multiply(arguments, tile, share, ring);
    if (arguments.splits > 1) return add_across_cluster(arguments, tile, product, share.split);
    const LinearEpilogue<C> epilogue(arguments, tile, Product::first_row());
    UNROLL for (int n = 0; n < Product::FRAGMENTS; ++n) {
      const float* sums = product.sums + 4 * n;
      epilogue.store(n * FRAGMENT_TOKENS, {sums[0], sums[1], sums[2], sums[3]});
    }
  }
}

template <class C> INLINE void linear_wgmma(const TiledLinearArguments& arguments) {
  constexpr u32 READERS = (C::THREADS - hopper::WARPGROUP) / WARP;
  static_assert(READERS * FRAGMENT_ROWS == C::ROWS);
  static_assert(C::STAGES >= 2, "a stage is released only once the next one is in use");
  static_assert(C::ROWS * C::TOKENS * sizeof(float) <= C::STAGES * Ring<C>::BYTES);
  Ring<C> ring;
  if (threadIdx.x < C::STAGES) {
    ring.stage = threadIdx.x;
    ring.filled().initialise(C::PERMUTED ? 1 + hopper::WARPGROUP : 1),
        ring.emptied().initialise(READERS);
  } else if (threadIdx.x == READERS * WARP) {
    hopper::prefetch_map(arguments.x_map), hopper::prefetch_map(arguments.weight_map);
  }
  __syncthreads();
  ptx::wait_for_predecessor();
  // The shuffle tells the compiler that a warp takes one branch.
  u32 role = __shfl_sync(ALL_LANES, warp(), 0);
  if (role >= READERS) {
    hopper::shrink_registers<C::FILLER_REGISTERS>();
    if (C::PERMUTED || role == READERS) fill_ring<C>(arguments);
  } else {
    hopper::grow_registers<C::READER_REGISTERS>();
    drain_ring<C>(arguments.linear);
  }
}
