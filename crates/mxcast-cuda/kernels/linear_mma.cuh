// y = x Wᵀ + bias with mma.sync, for any GPU, shape and alignment. It is built for few tokens,
// where reading the weights is all that counts: they go from memory straight into registers.
//
// The order of a sum's terms is free, as long as both operands agree on it. So each lane of a quad
// takes a whole chunk of a row, and the same 32 columns of x.
#pragma once

#include "linear.cuh"

// The row of x for one of a tile's tokens. Those past the end repeat the last, as rows of the
// weight do, and their sums are dropped.
INLINE const u8* token_at(const LinearArguments& arguments, const LinearTile& tile, u32 token) {
  return arguments.x + (tile.token + min(token, tile.tokens - 1)) * arguments.x_stride * 2;
}

// One warp's sums for C::WARP_ROWS rows and all of a tile's tokens, over the chunks that it is
// given.
template <class C> struct WarpProduct {
  using Operand = typename C::Operand;
  using Widen = ::Widen<C, Operand>;
  static constexpr int DOWN = C::WARP_ROWS / FRAGMENT_ROWS, ACROSS = C::TOKENS / FRAGMENT_TOKENS;
  static constexpr int CHUNK = Widen::CHUNK, OCTET_WORDS = 4;

  // A chunk of each of this lane's rows.
  struct Chunks {
    u32 codes[2 * DOWN][Widen::WORDS], scales[2 * DOWN];
  };

  PartialSums fragments[DOWN][ACROSS] = {};
  u32 largest_scale = 0;

  INLINE WarpProduct(const LinearArguments& arguments, const LinearTile& tile, u32 first_row)
      : cols(arguments.extent.cols), aligned(arguments.aligned) {
    const Weight<C> weight(arguments.weight, arguments.extent, tile.expert);
    UNROLL for (int r = 0; r < 2 * DOWN; ++r) {
      u32 row = tile.row + first_row + r / 2 * FRAGMENT_ROWS + 2 * quad() + r % 2;
      codes[r] = weight.data(min(row, tile.expert.rows - 1), 0);
      scales[r] = RowScales<C>::of(weight, row);
    }
  }

  // The chunk that is `step` quads' worth after `first`. A WHOLE one is aligned and lies within the
  // row. Others read as zeros past its end.
  template <bool WHOLE> INLINE Chunks load(u32 first, int step) const {
    Chunks chunks;
    u32 chunk = first + 4 * step, col = chunk * CHUNK;
    UNROLL for (int r = 0; r < 2 * DOWN; ++r) {
      const u8* from = codes[r] + (u64(first) + 4 * step) * sizeof chunks.codes[r];
      if constexpr (WHOLE) {
        UNROLL for (int i = 0; i < Widen::WORDS; i += 4) {
          ptx::load_streaming(chunks.codes[r] + i, from + 4 * i);
        }
        chunks.scales[r] = scales[r].from(first).of_chunk(4 * step);
      } else {
        load_within_row<CHUNK>(chunks.codes[r], from, col);
        chunks.scales[r] = 0;
        UNROLL for (int i = 0; i < Widen::SCALES; ++i) {
          if (col + i * C::BLOCK >= cols) break;
          chunks.scales[r] |= *scales[r].of_block(chunk * Widen::SCALES + i) << 8 * i;
        }
      }
    }
    return chunks;
  }

  // `read_x(words, n, octet)` gives an octet of this lane's token of fragment n.
  template <class ReadX> INLINE void multiply(const Chunks& chunks, bool large, ReadX read_x) {
    u32 multipliers[2 * DOWN];
    UNROLL for (int r = 0; r < 2 * DOWN; ++r) {
      multipliers[r] = Widen::multipliers(chunks.scales[r], large);
      largest_scale = max(largest_scale, chunks.scales[r]);
    }
    UNROLL for (int octet = 0; octet < CHUNK / 8; ++octet) {
      u32 tokens[ACROSS][OCTET_WORDS];
      UNROLL for (int n = 0; n < ACROSS; ++n) read_x(tokens[n], n, octet);
      UNROLL for (int pair = 0; pair < OCTET_WORDS; pair += 2) {
        UNROLL for (int m = 0; m < DOWN; ++m) {
          u32 weights[4];
          UNROLL for (int i = 0; i < 4; ++i) {
            int r = 2 * m + i % 2;
            weights[i] = Widen::pair(chunks.codes[r], octet, Widen::selector(pair + i / 2),
                                     multipliers[r], large);
          }
          UNROLL for (int n = 0; n < ACROSS; ++n)
              mma(fragments[m][n].sums, weights, tokens[n] + pair);
        }
      }
    }
  }

  template <int LENGTH, int WORDS>
  INLINE void load_within_row(u32 (&words)[WORDS], const u8* from, u32 col) const {
    u32 left = max(cols, col) - col;
    if (aligned) ::load<true, LENGTH>(words, from, col, left);
    else ::load<false, LENGTH>(words, from, col, left);
  }

 private:
  const u8* codes[2 * DOWN];
  RowScales<C> scales[2 * DOWN];
  u32 cols;
  bool aligned;

  static INLINE void mma(float (&sums)[4], const u32 (&weights)[4], const u32* tokens) {
    if constexpr (same<Operand, F16>) {
      ptx::mma_f16(sums, weights, tokens);
    } else if constexpr (same<typename C::Input, BF16>) {
      ptx::mma_bf16(sums, weights, tokens);
    } else {
      // These weights need bf16's range, and an f16 is exactly the sum of two bf16.
      u32 high[2], low[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        float values[2] = {F16::get(tokens[i], 0), F16::get(tokens[i], 1)};
        high[i] = BF16::pack(values);
        UNROLL for (int half = 0; half < 2; ++half) {
          float rounded = BF16::get(high[i], half);
          values[half] = values[half] == rounded ? 0 : values[half] - rounded;
        }
        low[i] = BF16::pack(values);
      }
      ptx::mma_bf16(sums, weights, high);
      ptx::mma_bf16(sums, weights, low);
    }
  }
};

// The columns of x that a thread block multiplies in one round, in shared memory.
template <class C, u32 CHUNKS> struct StagedTokens {
  // The octets that a quad reads together are neighbours, and each token starts half the banks on.
  Vector<4> octets[C::TOKENS][4 * CHUNKS + 4];

  // Starts to copy the chunks from `first` on that are below `end`.
  INLINE void fill(const LinearArguments& arguments, const LinearTile& tile, u32 first, u32 end) {
    constexpr u32 WIDTH = 4 * CHUNKS, PASS = C::THREADS / WIDTH;
    static_assert(C::THREADS % WIDTH == 0 && C::TOKENS % PASS == 0);
    u32 octet = threadIdx.x % WIDTH, chunk = first + octet / 4;
    u32 place = octet / 16 * 16 + octet % 4 * 4 + octet / 4 % 4;
    u32 token = threadIdx.x / WIDTH, tokens = chunk < end ? tile.tokens : 0;
    const u8* from = token_at(arguments, tile, token) + u64(chunk) * 64 + octet % 4 * 16;
    UNROLL for (u32 pass = 0; pass < C::TOKENS; pass += PASS) {
      // The sums of tokens that do not exist are dropped, whatever they are made from.
      if (token + pass >= tokens) break;
      ptx::copy_async(&octets[token + pass][place], from);
      from += PASS * arguments.x_stride * 2;
    }
  }

  // This lane's octet of the four chunks from `first` on.
  INLINE const u8* at(u32 token, u32 first, int octet) const {
    return reinterpret_cast<const u8*>(&octets[token][4 * (first + octet) + lane_in_quad()]);
  }
};

// A thread block takes one tile. C::SPLITS warps share each stretch of its rows, and divide K: in
// each round, a lane takes C::STEPS chunks. If C::STAGED, the warps share x through shared memory.
template <class C> struct MmaTile {
  using Product = WarpProduct<C>;
  static constexpr u32 TURN = 4 * C::STEPS, ROUND = C::SPLITS * TURN, CHUNK = Product::CHUNK;
  static constexpr u32 WARPS = C::THREADS / WARP, FRAGMENTS = Product::DOWN * Product::ACROSS;
  static_assert(C::ROWS / C::WARP_ROWS * C::SPLITS == WARPS);

  const LinearArguments& arguments;
  const LinearTile& tile;
  u32 split = warp() % C::SPLITS, first_row = warp() / C::SPLITS * C::WARP_ROWS;
  Product product{arguments, tile, first_row};

  // Takes the first `whole` chunks, as if no scale were large. A round's weights load while the one
  // before is multiplied.
  INLINE void multiply_whole(u32 whole) {
    typename Product::Chunks loaded[C::STEPS];
    u32 turn = split * TURN, buffer = 0;
    if constexpr (C::STAGED) memory().x[0].fill(arguments, tile, 0, whole);
    if (turn < whole) {
      UNROLL for (int step = 0; step < C::STEPS; ++step) {
        loaded[step] = product.template load<true>(turn + lane_in_quad(), step);
      }
    }
    const u8* x[Product::ACROSS];
    UNROLL for (int n = 0; n < Product::ACROSS; ++n) x[n] = token_at(arguments, tile, token(n));

    ROLLED for (u32 round = 0; round < whole; round += ROUND, buffer ^= 1) {
      if constexpr (C::STAGED) {
        ptx::wait_for_copies();
        __syncthreads();
        memory().x[buffer ^ 1].fill(arguments, tile, round + ROUND, whole);
      }
      if (round + turn >= whole) break;
      u32 first = round + turn + lane_in_quad();
      UNROLL for (int step = 0; step < C::STEPS; ++step) {
        product.multiply(loaded[step], false, [&](u32(&words)[4], int n, int octet) {
          if constexpr (C::STAGED)
            load_aligned(words, memory().x[buffer].at(token(n), turn + 4 * step, octet));
          else load_aligned(words, x[n] + (u64(first) + 4 * step) * (2 * CHUNK) + 16 * octet);
        });
        if (round + turn + ROUND < whole) {
          loaded[step] = product.template load<true>(first, step + C::SPLITS * C::STEPS);
        }
      }
    }
  }

  // Takes the chunks from `start` on, with any alignment and scales.
  INLINE void multiply_rest(u32 start) {
    ROLLED for (u32 first = start + 4 * split; first * CHUNK < arguments.extent.cols;
                first += 4 * C::SPLITS) {
      u32 chunk = first + lane_in_quad();
      product.multiply(product.template load<false>(chunk, 0), true,
                       [&](u32(&words)[4], int n, int octet) {
                         u32 col = chunk * CHUNK + 8 * octet;
                         product.template load_within_row<8>(
                             words, token_at(arguments, tile, token(n)) + 2 * u64(col), col);
                       });
    }
  }

  INLINE void store() const {
    if constexpr (C::SPLITS == 1) {
      UNROLL for (int m = 0; m < Product::DOWN; ++m) {
        const LinearEpilogue<C> epilogue(arguments, tile, first_row + m * FRAGMENT_ROWS);
        UNROLL for (int n = 0; n < Product::ACROSS; ++n) {
          epilogue.store(n * FRAGMENT_TOKENS, product.fragments[m][n].sums);
        }
      }
    } else {
      // The warps that share rows deal out the fragments, and add each one's parts in their order.
      // A warp's fragments all have the same rows, so their factors can load before the barrier.
      static_assert(C::SPLITS % Product::DOWN == 0);
      const LinearEpilogue<C> epilogue(arguments, tile,
                                       first_row + split % Product::DOWN * FRAGMENT_ROWS);
      auto& parts = memory().parts;
      if constexpr (C::STAGED) __syncthreads();
      UNROLL for (int i = 0; i < FRAGMENTS; ++i) {
        parts[warp()][i][lane()] = product.fragments[i % Product::DOWN][i / Product::DOWN];
      }
      __syncthreads();
      ROLLED for (u32 i = split; i < FRAGMENTS; i += C::SPLITS) {
        PartialSums total = parts[warp() - split][i][lane()];
        UNROLL for (int k = 1; k < C::SPLITS; ++k) total += parts[warp() - split + k][i][lane()];
        epilogue.store(i / Product::DOWN * FRAGMENT_TOKENS, total.sums);
      }
    }
  }

  static INLINE u32 token(int n) { return n * FRAGMENT_TOKENS + quad(); }

  // The sums take the place of x. What a configuration does not use is shrunk to one element.
  static INLINE auto& memory() {
    __shared__ union {
      StagedTokens<C, C::STAGED ? ROUND : 0> x[2];
      PartialSums parts[C::SPLITS > 1 ? WARPS : 1][FRAGMENTS][WARP];
    } memory;
    return memory;
  }
};

template <class C> INLINE void linear_mma(const LinearArguments& arguments) {
  ptx::wait_for_predecessor();
  LinearTile tile;
  if (!Schedule<C>(arguments).find(blockIdx.x, tile) || tile.tokens == 0) return;
  MmaTile<C> block{arguments, tile};
  constexpr u32 TURN = MmaTile<C>::TURN;
  u32 whole = arguments.aligned ? arguments.extent.cols / MmaTile<C>::CHUNK / TURN * TURN : 0;
  block.multiply_whole(whole);
  using Widen = typename WarpProduct<C>::Widen;
  if (Widen::POWERS && __syncthreads_or(Widen::is_large(block.product.largest_scale))) {
    UNROLL for (auto& fragments : block.product.fragments) {
      UNROLL for (PartialSums& fragment : fragments) fragment = {};
    }
    whole = 0;
  }
  block.multiply_rest(whole);
  block.store();
}
