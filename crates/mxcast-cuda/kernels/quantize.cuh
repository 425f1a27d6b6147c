// The epilogue that quantizes: reduce each block, choose its scale, encode, and store both.
#pragma once

#include "epilogue.cuh"
#include "search.cuh"

// S is the scheme. Rows, and columns that are stored transposed, go through `cast`. Other columns,
// which are FP8, are cast from the thread tiles of rows, which stay in their registers.
template <class C, class S> struct Quantize : Discard<C> {
  using Element = typename S::Element;
  using ScaleType = typename S::ScaleType;
  using T = typename C::Value;
  static constexpr int DEPTH = C::DEPTH, BLOCK = S::BLOCK;
  template <Direction DIRECTION> using Output = MemberSide<S, DIRECTION, C::GROUPED>;

  // Both copies of 2D MXFP8 have the same elements, so `across` makes both.
  static constexpr bool SQUARES = !S::TRANSPOSES && S::BLOCK_2D;
  static constexpr bool ROWS = S::ROWWISE && !SQUARES;
  static constexpr bool ACROSS = S::COLUMNWISE && !S::TRANSPOSES || SQUARES;
  static constexpr bool COLUMNS = S::COLUMNWISE && S::TRANSPOSES;

  INLINE Quantize(const EpilogueArguments& arguments, const Extent& extent, const Member& member)
      : Discard<C>(arguments, extent, member), philox(arguments.rng) {}

  static INLINE void begin(const EpilogueArguments& arguments, const Extent& extent) {
    // One warp does this. A step of blockDim.x would hide from the compiler that warps converge
    // afterwards, and the whole kernel would lose its uniform registers.
    auto record = [&](const Side& side) {
      if (!side.record || threadIdx.x >= WARP) return;
      ROLLED for (u32 i = threadIdx.x; i < (C::GROUPED ? extent.count : 1); i += WARP) {
        side.record[i] =
            TensorScale<ScaleType>(side.amax_at(i), side.is_gain, arguments.range).amax;
      }
    };
    if constexpr (!MX) record(arguments.rowwise), record(arguments.columnwise);
  }

  // With C::HOLDS_AMAX a thread has one amax, which it gets from one of these two before any cast.
  INLINE void hold_amax(u32 line) {
    if constexpr (!MX) held = tensor_scale(rowwise().amax(line), this->arguments.rowwise);
  }

  INLINE void hold_found_amax(float amax) { held = {amax, false, this->arguments.range}; }

  // Whether the member's rowwise scales lie within their tensor.
  INLINE bool has_room() const { return !C::RAGGED || rowwise().scales.padded_lines > 0; }

  // Zeroes one of the scales that follow a row's last, if there are so many.
  INLINE void pad_line(u32 line, u32 index) const {
    rowwise().set_scale(line, this->member.cols + index * BLOCK, 0);
  }

  // Zeroes the scales of the rows that pad the member, as one of `threads`.
  INLINE void pad_rows(u32 thread, u32 threads) const {
    rowwise().scales.zero_from(Output<Direction::Rowwise>::ORDER, this->member.rows, thread,
                               threads);
  }

  // Zeroes the padding from `row` down, in `cols` columns from `col` on, as a whole thread block.
  INLINE void pad_below(u32 row, u32 col, u32 cols) const {
    u32 rows = round_up(this->member.rows, GRANULE) - row;
    Output<Direction::Columnwise> columnwise(this->arguments.columnwise, this->extent,
                                             this->member);
    ROLLED for (u32 i = threadIdx.x; i < rows * cols / BLOCK; i += C::THREADS) {
      if (S::ROWWISE) rowwise().set_scale(row + i * BLOCK / cols, col + i * BLOCK % cols, 0);
      if (S::COLUMNWISE) columnwise.set_scale(col + i % cols, row + i / cols * BLOCK, 0);
    }
  }

  template <class ThreadTile>
  INLINE void rows(const Run<T> (&runs)[ThreadTile::DEPTH], const ThreadTile& tile) {
    cast<Direction::Rowwise>(this->arguments.rowwise, runs, tile);
  }

  template <class ThreadTile>
  INLINE void row(const Run<T> (&run)[1], float amax, const ThreadTile& tile) {
    cast<Direction::Rowwise>(this->arguments.rowwise, run, tile, &amax);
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
      u32 codes[DEPTH];
      UNROLL for (u32& code : codes) code = 254 - (bits(multipliers[0]) >> 23);
      set_scales(rowwise(), tile, codes);
      rowwise().set_data(tile, words);
    }
  }

 private:
  static constexpr bool MX = same<ScaleType, E8M0>;
  // The lanes that one line of a block spans, and the words of an encoded run.
  static constexpr int BLOCK_LANES = S::BLOCK / RUN, WORDS = RUN / Element::PER_WORD;

  Philox philox;
  TensorScale<ScaleType> held = {1, false, {1}};

  INLINE Output<Direction::Rowwise> rowwise() const {
    return {this->arguments.rowwise, this->extent, this->member};
  }

  // The lanes that lie along a line, which only 2D blocks need to know.
  template <Direction DIRECTION> static constexpr INLINE int lanes_along() {
    if constexpr (!S::BLOCK_2D) return WARP;
    else if constexpr (DIRECTION == Direction::Rowwise) return RowWarpTile<C>::RUN_LANES;
    else return ColumnWarpTile<C>::RUN_LANES;
  }

  template <Direction DIRECTION, class ThreadTile>
  INLINE void cast(const Side& side, const Run<T> (&runs)[ThreadTile::DEPTH],
                   const ThreadTile& tile, const float* known_amax = nullptr) const {
    Output<DIRECTION> output(side, this->extent, this->member);
    // The runs that share a scale: one, or all of this thread's part of a 2D block.
    constexpr int N = ThreadTile::DEPTH, SHARING = S::BLOCK_2D ? N : 1;
    u32 codes[N];
    float amaxes[N], multipliers[N];
    auto tensor = tensor_scale(output, tile.line);
    constexpr bool WEIGHTED = S::IMPORTANCE && DIRECTION == Direction::Rowwise;
    Run<F32> weights;
    if constexpr (WEIGHTED) {
      auto* from = reinterpret_cast<const u8*>(this->arguments.importance + tile.position);
      load<false, RUN>(weights.word, from, tile.position, tile.values_left);
    }
    UNROLL for (int first = 0; first < N; first += SHARING) {
      if (S::ROW_SCALED && first > 0) tensor = tensor_scale(output, tile.line_of(first));
      auto& block = reinterpret_cast<const Run<T>(&)[SHARING]>(runs[first]);
      float amax = block_amax<lanes_along<DIRECTION>()>(block, known_amax);
      Scale scale = choose<lanes_along<DIRECTION>(), WEIGHTED>(block, amax, tensor, weights);
      UNROLL for (int k = first; k < first + SHARING; ++k) {
        codes[k] = scale.code, amaxes[k] = amax, multipliers[k] = scale.multiplier;
      }
    }
    set_scales(output, tile, codes);
    u32 words[N][WORDS];
    if constexpr (S::STOCHASTIC) {
      encode_stochastically<DIRECTION>(runs, tile, multipliers, words);
    } else if constexpr (same<Element, E2M1> && !HAS_FP4) {
      UNROLL for (int k = 0; k < N; ++k) {
        E2M1::encode_run<MX>(runs[k], amaxes[k], multipliers[k], words[k]);
      }
    } else {
      encode(runs, [&](int k, int) { return multipliers[k]; }, words);
    }
    output.set_data(tile, words);
  }

  template <Direction DIRECTION, class ThreadTile>
  INLINE void set_scales(const MemberSide<S, DIRECTION, C::GROUPED>& output, const ThreadTile& tile,
                         const u32 (&codes)[ThreadTile::DEPTH]) const {
    bool halves = C::Function::GATED && C::Function::BACKWARD && DIRECTION == Direction::Rowwise;
    output.set_scales(tile, codes, !halves || this->arguments.in_quads);
  }

  template <int LANES, int N>
  static INLINE float block_amax(const Run<T> (&runs)[N], const float* known_amax) {
    float amax = known_amax ? *known_amax : runs[0].amax();
    UNROLL for (int k = 1; k < N; ++k) amax = fmaxf(amax, runs[k].amax());
    amax = max_across<1, BLOCK_LANES>(amax);
    if constexpr (S::BLOCK_2D) {
      static_assert(S::BLOCK / N * LANES <= WARP, "a warp must hold whole 2D blocks");
      amax = max_across<LANES, S::BLOCK / N * LANES>(amax);
    }
    return amax;
  }

  template <int LANES, bool WEIGHTED, int N>
  INLINE Scale choose(const Run<T> (&runs)[N], float amax, const TensorScale<ScaleType>& tensor,
                      const Run<F32>& weights) const {
    if constexpr (S::METRIC == ErrorMetric::None) {
      Scale usual;
      if constexpr (MX) usual = mx_scale<Element, S::ROUNDING>(amax);
      else usual = tensor.block(amax);
      if constexpr (!S::SEARCH) return usual;
      else
        return Search<S, WEIGHTED>{tensor, this->arguments.range, weights}.best(runs[0], amax,
                                                                                usual);
    } else {
      Scale six = tensor.candidate(amax, 1), four = tensor.candidate(amax, 1.5f);
      return error<LANES>(runs, four, tensor) < error<LANES>(runs, six, tensor) ? four : six;
    }
  }

  // The MX formats have none, and never look at this one.
  template <class To> INLINE TensorScale<ScaleType> tensor_scale(const To& output, u32 line) const {
    if constexpr (MX || C::HOLDS_AMAX) return held;
    else return tensor_scale(output.amax(line), output.side);
  }

  INLINE TensorScale<ScaleType> tensor_scale(float given, const Side& side) const {
    return {given, !S::ROW_SCALED && side.is_gain, this->arguments.range};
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
      Run<T> run = runs[k];
      float multiplier = multipliers[k], scaled[RUN];
      if (Element::absorbs_factor(multiplier)) multiplier *= Element::F16_FACTOR;
      else run = times(run, Element::F16_FACTOR);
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
