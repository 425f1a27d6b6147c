// y = x Wᵀ + bias with mma.sync, for any GPU, shape and alignment. It is built for few tokens,
// where reading the weights is all that counts: they go from memory straight into registers.
//
// The order of a sum's terms is free, as long as both operands agree on it. So each lane of a quad
// takes a whole chunk of a row, and the same 32 columns of x.
#pragma once

#include "linear.cuh"

// One warp's sums for a whole tile, over the chunks that it is given.
template <class C> struct WarpProduct {
  using Operand = typename C::Operand;
  using Widen = ::Widen<C, Operand>;
  static constexpr int DOWN = C::ROWS / FRAGMENT_ROWS, ACROSS = C::TOKENS / FRAGMENT_TOKENS;
  static constexpr int CHUNK = Widen::CHUNK, OCTET_WORDS = 4;

  // A chunk of each of this lane's rows.
  struct Chunks {
    u32 codes[2 * DOWN][Widen::WORDS], scales[2 * DOWN];
  };

  PartialSums fragments[DOWN][ACROSS] = {};
  u32 largest_scale = 0;

  INLINE WarpProduct(const LinearArguments& arguments, const LinearTile& tile)
      : cols(arguments.extent.cols), aligned(arguments.aligned) {
    const Weight<C> weight(arguments.weight, arguments.extent, tile.expert);
    UNROLL for (int r = 0; r < 2 * DOWN; ++r) {
      u32 row = tile.row + r / 2 * FRAGMENT_ROWS + 2 * quad() + r % 2;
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

// A thread block takes one tile, and its warps divide K: in its turn, a warp takes C::STEPS chunks
// a lane.
template <class C> struct MmaTile {
  using Product = WarpProduct<C>;
  static constexpr u32 WARPS = C::THREADS / WARP, TURN = 4 * C::STEPS, ROUND = WARPS * TURN;
  static constexpr u32 CHUNK = Product::CHUNK, FRAGMENTS = Product::DOWN * Product::ACROSS;

  const LinearArguments& arguments;
  const LinearTile& tile;
  Product product{arguments, tile};

  // Takes the first `whole` chunks, as if no scale were large. A turn's weights load while the one
  // before is multiplied. The loop has no branch, so the compiler sends the loads of a row's cache
  // line together, as soon as their registers are free. That is worth a fifth of the time.
  INLINE void multiply_whole(u32 whole) {
    u32 turn = warp() * TURN;
    if (turn >= whole) return;
    typename Product::Chunks loaded[C::STEPS];
    UNROLL for (int step = 0; step < C::STEPS; ++step) {
      loaded[step] = product.template load<true>(turn + lane_in_quad(), step);
    }
    const u8* x[Product::ACROSS];
    UNROLL for (int n = 0; n < Product::ACROSS; ++n) x[n] = token_of_lane(n);

    auto take_turn = [&](bool loads_next) INLINED {
      u32 first = turn + lane_in_quad();
      UNROLL for (int step = 0; step < C::STEPS; ++step) {
        product.multiply(loaded[step], false, [&](u32(&words)[4], int n, int octet) {
          load_aligned(words, x[n] + (u64(first) + 4 * step) * (2 * CHUNK) + 16 * octet);
        });
        if (loads_next) loaded[step] = product.template load<true>(first, step + WARPS * C::STEPS);
      }
    };
    ROLLED for (; turn + ROUND < whole; turn += ROUND) take_turn(true);
    take_turn(false);
  }

  // Takes the chunks from `start` on, with any alignment and scales.
  INLINE void multiply_rest(u32 start) {
    u32 cols = arguments.extent.cols;
    ROLLED for (u32 first = start + 4 * warp(); first * CHUNK < cols; first += 4 * WARPS) {
      u32 chunk = first + lane_in_quad();
      auto read_x = [&](u32(&words)[4], int n, int octet) {
        u32 col = chunk * CHUNK + 8 * octet;
        product.template load_within_row<8>(words, token_of_lane(n) + 2 * u64(col), col);
      };
      product.multiply(product.template load<false>(chunk, 0), true, read_x);
    }
  }

  // The warps deal out the fragments, and add each one's parts in their order.
  INLINE void store() const {
    // A warp's fragments all have the same rows, so their factors can load before the barrier.
    static_assert(WARPS % Product::DOWN == 0);
    const LinearEpilogue<C> epilogue(arguments, tile, warp() % Product::DOWN * FRAGMENT_ROWS);
    __shared__ PartialSums parts[WARPS][FRAGMENTS][WARP];
    UNROLL for (int i = 0; i < FRAGMENTS; ++i) {
      parts[warp()][i][lane()] = product.fragments[i % Product::DOWN][i / Product::DOWN];
    }
    __syncthreads();
    ROLLED for (u32 i = warp(); i < FRAGMENTS; i += WARPS) {
      PartialSums total = parts[0][i][lane()];
      UNROLL for (int k = 1; k < WARPS; ++k) total += parts[k][i][lane()];
      epilogue.store(i / Product::DOWN * FRAGMENT_TOKENS, total.sums);
    }
  }

 private:
  // This lane's row of x in fragment n. Tokens past the end repeat the last, as rows of the weight
  // do, and their sums are dropped.
  INLINE const u8* token_of_lane(int n) const {
    u32 token = tile.token + min(n * FRAGMENT_TOKENS + quad(), tile.tokens - 1);
    return arguments.x + token * arguments.x_stride * 2;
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
