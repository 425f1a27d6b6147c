// The epilogue that quantizes: reduce each block, choose its scale, encode, and store both.
#pragma once

#include "epilogue.cuh"

// S is the scheme. Rows, and the columns of the FP4 formats, go through `cast`. Columnwise FP8 is
// stored untransposed, so it is cast from the thread tiles of rows, which stay in their registers.
template <class C, class S> struct Quantize : Discard<C> {
  using Element = typename S::Element;
  using ScaleType = typename S::ScaleType;
  using T = typename C::Value;
  static constexpr int DEPTH = C::DEPTH;
  template <Direction DIRECTION> using Output = MemberSide<S, DIRECTION, C::GROUPED>;

  // Both copies of 2D MXFP8 have the same elements, so `across` makes both.
  static constexpr bool FP8 = Element::BITS == 8, SQUARES = FP8 && S::BLOCK_2D;
  static constexpr bool ROWS = S::ROWWISE && !SQUARES;
  static constexpr bool ACROSS = S::COLUMNWISE && FP8 || SQUARES;
  static constexpr bool COLUMNS = S::COLUMNWISE && !FP8;

  INLINE Quantize(const EpilogueArguments& arguments, const Extent& extent, const Member& member)
      : Discard<C>(arguments, extent, member), philox(arguments.rng) {}

  static INLINE void begin(const EpilogueArguments& arguments, const Extent& extent) {
    auto record = [&](const Side& side) {
      if (!side.record) return;
      for (u32 i = threadIdx.x; i < (C::GROUPED ? extent.count : 1); i += C::THREADS)
        side.record[i] = side.amax_at(i);
    };
    if constexpr (!MX) record(arguments.rowwise), record(arguments.columnwise);
  }

  template <class ThreadTile>
  INLINE void rows(const Run<T> (&runs)[ThreadTile::DEPTH], const ThreadTile& tile) {
    cast<Direction::Rowwise>(this->arguments.rowwise, runs, tile);
  }

  template <class ThreadTile> INLINE void columns(Run<T> (&runs)[DEPTH], const ThreadTile& tile) {
    if constexpr (S::HADAMARD) {
      Hadamard rotate(this->arguments.signs);
      UNROLL for (int k = 0; k < DEPTH; ++k) runs[k] = rotate(runs[k]);
    }
    cast<Direction::Columnwise>(this->arguments.columnwise, runs, tile);
  }

  template <class ThreadTile, class Where>
  INLINE void across(const Run<T> (&runs)[DEPTH], const ThreadTile& tile, Where place) {
    using Multiplier = typename T::Wide;  // which holds any power of two
    __shared__ ColumnReducer<C, T, S::BLOCK> reducer;
    __shared__ Vector<4> shared[C::TILE_ROWS / S::BLOCK][C::TILE_COLS * T::BYTES / 16];
    Output<Direction::Columnwise> output(this->arguments.columnwise, this->extent, this->member);

    reducer.amax(runs, [&](u32 row, u32 col, float (&amaxes)[T::PER_WORD]) {
      if constexpr (S::BLOCK_2D) {
        float largest =
            max_across<1, S::BLOCK / T::PER_WORD>(fmaxf(amaxes[0], amaxes[T::PER_WORD - 1]));
        UNROLL for (float& amax : amaxes) amax = largest;
      }
      float multipliers[T::PER_WORD];
      UNROLL for (int i = 0; i < T::PER_WORD; ++i) {
        Scale scale = mx_scale<Element, S::ROUNDING>(amaxes[i]);
        Place at = place(row, col + i);
        if constexpr (S::COLUMNWISE) output.set_scale(at.col, at.row, scale.code);
        multipliers[i] = scale.multiplier;
      }
      u32 word = col / T::PER_WORD;
      shared[row / S::BLOCK][word / 4].word[word % 4] = Multiplier::pack(multipliers);
    });
    __syncthreads();

    Run<Multiplier> multipliers;
    auto* band = reinterpret_cast<const u8*>(shared[RowWarpTile<C>::line() / S::BLOCK]);
    load_aligned(multipliers.word, band + RowWarpTile<C>::position() * T::BYTES);
    u32 words[DEPTH][WORDS];
    encode(runs, [&](int, int i) { return multipliers[SQUARES ? 0 : i]; }, words);
    if constexpr (S::COLUMNWISE) output.set_data(tile, words);
    if constexpr (S::ROWWISE && SQUARES) {
      Output<Direction::Rowwise> rowwise(this->arguments.rowwise, this->extent, this->member);
      u32 codes[DEPTH];
      UNROLL for (u32& code : codes) code = 254 - (bits(multipliers[0]) >> 23);
      set_scales(rowwise, tile, codes);
      rowwise.set_data(tile, words);
    }
  }

 private:
  static constexpr bool MX = same<ScaleType, E8M0>;
  // The lanes that one line of a block spans, and the words of an encoded run.
  static constexpr int BLOCK_LANES = S::BLOCK / RUN, WORDS = RUN / Element::PER_WORD;

  Philox philox;

  // The lanes that lie along a line, which only 2D blocks need to know.
  template <Direction DIRECTION> static constexpr INLINE int lanes_along() {
    if constexpr (!S::BLOCK_2D) return WARP;
    else if constexpr (DIRECTION == Direction::Rowwise) return RowWarpTile<C>::RUN_LANES;
    else return ColumnWarpTile<C>::RUN_LANES;
  }

  template <Direction DIRECTION, class ThreadTile>
  INLINE void cast(const Side& side, const Run<T> (&runs)[ThreadTile::DEPTH],
                   const ThreadTile& tile) const {
    Output<DIRECTION> output(side, this->extent, this->member);
    // The runs that share a scale: one, or all of this thread's part of a 2D block.
    constexpr int N = ThreadTile::DEPTH, SHARING = S::BLOCK_2D ? N : 1;
    u32 codes[N];
    float multipliers[N];
    auto tensor = tensor_scale(output, tile.line);
    UNROLL for (int first = 0; first < N; first += SHARING) {
      if (S::ROW_SCALED && first > 0) tensor = tensor_scale(output, tile.line_of(first));
      Scale scale = choose<lanes_along<DIRECTION>()>(
          reinterpret_cast<const Run<T>(&)[SHARING]>(runs[first]), tensor);
      UNROLL for (int k = first; k < first + SHARING; ++k) {
        codes[k] = scale.code, multipliers[k] = scale.multiplier;
      }
    }
    set_scales(output, tile, codes);
    u32 words[N][WORDS];
    if constexpr (S::STOCHASTIC) encode_stochastically<DIRECTION>(runs, tile, multipliers, words);
    else encode(runs, [&](int k, int) { return multipliers[k]; }, words);
    output.set_data(tile, words);
  }

  template <Direction DIRECTION, class ThreadTile>
  INLINE void set_scales(const MemberSide<S, DIRECTION, C::GROUPED>& output, const ThreadTile& tile,
                         const u32 (&codes)[ThreadTile::DEPTH]) const {
    // The second half of a gated backward pass starts wherever the first ends.
    bool halves = C::Function::GATED && C::Function::BACKWARD && DIRECTION == Direction::Rowwise;
    output.set_scales(tile, codes, !halves || this->member.cols / 2 % (4 * RUN) == 0);
  }

  template <int LANES, int N>
  INLINE Scale choose(const Run<T> (&runs)[N], const TensorScale<ScaleType>& tensor) const {
    float amax = runs[0].amax();
    UNROLL for (int k = 1; k < N; ++k) amax = fmaxf(amax, runs[k].amax());
    amax = max_across<1, BLOCK_LANES>(amax);
    if constexpr (S::BLOCK_2D) {
      static_assert(S::BLOCK / N * LANES <= WARP, "a warp must hold whole 2D blocks");
      amax = max_across<LANES, S::BLOCK / N * LANES>(amax);
    }
    if constexpr (MX) {
      return mx_scale<Element, S::ROUNDING>(amax);
    } else if constexpr (S::METRIC == ErrorMetric::None) {
      return tensor.block(amax);
    } else {
      Scale six = tensor.candidate(amax, 1), four = tensor.candidate(amax, 1.5f);
      return error<LANES>(runs, four, tensor) < error<LANES>(runs, six, tensor) ? four : six;
    }
  }

  // The MX formats have none, and never look at this one.
  template <class To> INLINE TensorScale<ScaleType> tensor_scale(const To& output, u32 line) const {
    return {MX ? 1 : output.amax(line), this->arguments.range};
  }

  // The 16 lines of a 2D block add up as a tree: those 8 apart, then 4, 2 and 1.
  template <int LANES, int N>
  INLINE float error(const Run<T> (&runs)[N], Scale scale, const TensorScale<E4M3>& tensor) const {
    static_assert(!S::BLOCK_2D || N == 4);
    float errors[N];
    UNROLL for (int k = 0; k < N; ++k) {
      errors[k] = BlockError<S::METRIC, S::FAST_ERROR, T>::of(runs[k], scale, tensor,
                                                              this->arguments.range);
      if constexpr (S::BLOCK_2D) {
        errors[k] += exchange(errors[k], 2 * LANES);
        errors[k] += exchange(errors[k], LANES);
      }
    }
    if constexpr (S::BLOCK_2D) return (errors[0] + errors[2]) + (errors[1] + errors[3]);
    else return errors[0];
  }

  // `multiplier(k, i)` scales value i of run k.
  template <int N, class Multiplier>
  static INLINE void encode(const Run<T> (&runs)[N], Multiplier multiplier,
                            u32 (&words)[N][WORDS]) {
    UNROLL for (int k = 0; k < N; ++k) {
      float scaled[RUN];
      UNROLL for (int i = 0; i < RUN; ++i) scaled[i] = ptx::multiply(runs[k][i], multiplier(k, i));
      UNROLL for (int i = 0; i < WORDS; ++i) words[k][i] =
          Element::encode_word(scaled + i * Element::PER_WORD);
    }
  }

  template <Direction DIRECTION, class ThreadTile>
  INLINE void encode_stochastically(const Run<T> (&runs)[ThreadTile::DEPTH], const ThreadTile& tile,
                                    const float (&multipliers)[ThreadTile::DEPTH],
                                    u32 (&words)[ThreadTile::DEPTH][WORDS]) const {
    u32 blocks = (this->member.length(DIRECTION) + RUN - 1) / RUN, random[ThreadTile::DEPTH][4];
    u64 first = this->member.first_element + u64(tile.line) * blocks + tile.position / RUN;
    philox.draw(2 * first + (DIRECTION == Direction::Columnwise),
                2 * ThreadTile::STEP * u64(blocks), random);
    UNROLL for (int k = 0; k < ThreadTile::DEPTH; ++k) {
      // The multiplier takes the factor for free, unless it is so small that it would lose bits.
      Run<T> run = runs[k];
      float multiplier = multipliers[k], scaled[RUN];
      if (multiplier < 0x1p-126f / Element::F16_FACTOR) run = times(run, Element::F16_FACTOR);
      else multiplier *= Element::F16_FACTOR;
      UNROLL for (int i = 0; i < RUN; ++i) scaled[i] = ptx::multiply(run[i], multiplier);
      UNROLL for (int i = 0; i < WORDS; ++i) words[k][i] =
          Element::encode_word(scaled + 8 * i, random[k] + 2 * i);
    }
  }

  static INLINE Run<T> times(const Run<T>& run, float factor) {
    float products[RUN];
    UNROLL for (int i = 0; i < RUN; ++i) products[i] = run[i] * factor;
    return Run<T>::of(products);
  }
};
