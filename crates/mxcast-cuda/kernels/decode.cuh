// Dequantizing: each element times its block's factor, rounded once.
#pragma once

#include "hadamard.cuh"
#include "memory.cuh"
#include "side.cuh"

struct DecodeArguments {
  Extent extent;
  Side side;
  u8* output;
  Raster raster;  // of decode_rows
  float inverse_range;
  u32 aligned;  // whether every thread's elements are whole, and one aligned load
};

struct RotatedDecodeArguments {
  DecodeArguments decode;
  u64 mask;  // the signs of the Hadamard transform
};

// Most of the bytes are output, so a thread takes the 8 columns that make one 16-byte store, from
// C::DEPTH neighbouring rows.
template <class C> struct Decoder {
  using Element = typename C::Element;
  using Output = typename C::Output;
  using Input = MemberSide<C, C::DIRECTION, C::GROUPED>;
  static constexpr int WIDTH = 8, DEPTH = C::DEPTH;
  // The elements that this thread takes from one stored line.
  static constexpr int LENGTH = Input::TRANSPOSED ? DEPTH : WIDTH,
                       WORDS = LENGTH / Element::PER_WORD;
  static_assert(LENGTH % Element::PER_WORD == 0 && DEPTH % 2 == 0);

  const DecodeArguments& arguments;
  const Member& member;
  const Input& input;
  u32 row, col;

  // The codes and the scale of each stored line that this thread crosses, and what they decode to.
  static constexpr int CODE_LINES = Input::TRANSPOSED ? WIDTH : DEPTH,
                       SCALE_LINES = Input::COLUMNS ? WIDTH : DEPTH;

  template <bool ALIGNED> INLINE void load_codes(u32 (&codes)[CODE_LINES][WORDS]) const {
    u32 outer = Input::TRANSPOSED ? col : row, inner = Input::TRANSPOSED ? row : col;
    u32 lines = Input::TRANSPOSED ? member.cols : member.rows,
        length = Input::TRANSPOSED ? member.rows : member.cols;
    UNROLL for (int k = 0; k < CODE_LINES; ++k) {
      load<ALIGNED, LENGTH>(codes[k], input.data(outer + k, inner), inner,
                            outer + k < lines ? length - inner : 0);
    }
  }

  INLINE void load_factors(float (&factors)[SCALE_LINES]) const {
    UNROLL for (int k = 0; k < SCALE_LINES; ++k) {
      u32 line = min((Input::COLUMNS ? col : row) + k, member.lines(C::DIRECTION) - 1);
      u32 code = input.scale(line, Input::COLUMNS ? row : col);
      if constexpr (same<typename C::ScaleType, E8M0>) factors[k] = E8M0::decode(code);
      else factors[k] = C::ScaleType::get(code, 0) * input.amax(line) * arguments.inverse_range;
    }
  }

  INLINE void prefetch() const {
    if (ARCH < 90) return;
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      if (row + k >= member.rows) break;
      ptx::prefetch(input.data(row + k, col));
      ptx::prefetch(&input.scale(row + k, col));
    }
  }

  INLINE void run() const {
    u32 codes[CODE_LINES][WORDS];
    float factors[SCALE_LINES];
    if (arguments.aligned) load_codes<true>(codes);
    else load_codes<false>(codes);
    load_factors(factors);
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      float values[WIDTH];
      UNROLL for (int i = 0; i < WIDTH; ++i) {
        int line = Input::TRANSPOSED ? i : k, position = Input::TRANSPOSED ? k : i;
        float element =
            Element::get(codes[line][position / Element::PER_WORD], position % Element::PER_WORD);
        values[i] = ptx::multiply(element, factors[Input::COLUMNS ? i : k]);
      }
      u64 first = member.first_element + u64(row + k) * member.cols + col;
      int count = row + k < member.rows ? min(member.cols - col, u32(WIDTH)) : 0;
      store(arguments.output + first * Output::BYTES, Run<Output, WIDTH>::of(values).word,
            count * Output::BYTES);
    }
  }

  // The same for a rotated copy, where the thread has one whole block of each column. A block's
  // elements share their factor, so they are rotated back before they meet it.
  INLINE void run(const Hadamard& hadamard) const {
    static_assert(Input::TRANSPOSED && DEPTH == RUN && C::BLOCK == RUN);
    u32 codes[WIDTH][WORDS];
    float factors[WIDTH];
    if (arguments.aligned) load_codes<true>(codes);
    else load_codes<false>(codes);
    load_factors(factors);
    // Columns are packed as soon as they fill a word, which halves the registers of 16-bit output.
    Run<Output, WIDTH> rows[DEPTH];
    UNROLL for (int word = 0; word < WIDTH / Output::PER_WORD; ++word) {
      float values[DEPTH][Output::PER_WORD];
      UNROLL for (int part = 0; part < Output::PER_WORD; ++part) {
        int i = word * Output::PER_WORD + part;
        float elements[RUN];
        UNROLL for (int k = 0; k < RUN; ++k) {
          elements[k] = Element::get(codes[i][k / Element::PER_WORD], k % Element::PER_WORD);
        }
        hadamard.undo(elements);
        UNROLL for (int k = 0; k < RUN; ++k) {
          values[k][part] = ptx::multiply(elements[k], factors[i]);
        }
      }
      UNROLL for (int k = 0; k < DEPTH; ++k) rows[k].word[word] = Output::pack(values[k]);
    }
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      u64 first = member.first_element + u64(row + k) * member.cols + col;
      int count = row + k < member.rows ? min(member.cols - col, u32(WIDTH)) : 0;
      store(arguments.output + first * Output::BYTES, rows[k].word, count * Output::BYTES);
    }
  }
};

// For the rows of a lone matrix.
template <class C> INLINE void decode_rows(const DecodeArguments& arguments) {
  const Member member = Member::lone(arguments.extent);
  const typename Decoder<C>::Input input(arguments.side, arguments.extent, member);
  Place place = arguments.raster.place(u64(blockIdx.x) * C::THREADS + threadIdx.x);
  u32 row = place.row * C::DEPTH, col = place.col * Decoder<C>::WIDTH;
  const Decoder<C> decoder{arguments, member, input, row, col};
  bool inside = row < member.rows && col < member.cols;
  if (inside) decoder.prefetch();
  ptx::wait_for_predecessor();
  if (inside) decoder.run();
}

// For columns and groups. `hadamard` is the transform of a rotated copy, or else nothing.
template <class C, class... Transform>
INLINE void decode_tiles(const DecodeArguments& arguments, const Transform&... hadamard) {
  constexpr u32 WIDTH = Decoder<C>::WIDTH, ACROSS = C::TILE_COLS / WIDTH;
  static_assert(C::TILE_ROWS * ACROSS == C::THREADS * C::DEPTH);
  ptx::wait_for_predecessor();
  Tile<C::TILE_ROWS, C::TILE_COLS> tile;
  const Extent& extent = arguments.extent;
  bool found;
  if constexpr (!C::RAGGED) found = tile.template locate<C::GROUPED>(extent, blockIdx.x);
  else if (extent.col_sizes.data)
    found = tile.template locate_ragged<true>(extent, blockIdx.x, C::BLOCK);
  else found = tile.template locate_ragged<false>(extent, blockIdx.x, C::BLOCK);
  if (!found) return;
  u32 row = tile.row + threadIdx.x / ACROSS * C::DEPTH;
  u32 col = tile.col + threadIdx.x % ACROSS * WIDTH;
  if (row >= tile.member.rows || col >= tile.member.cols) return;
  const typename Decoder<C>::Input input(arguments.side, extent, tile.member);
  if (C::RAGGED && input.scales.padded_lines == 0) return;
  Decoder<C>{arguments, tile.member, input, row, col}.run(hadamard...);
}

template <class C> INLINE void decode_rotated(const RotatedDecodeArguments& arguments) {
  decode_tiles<C>(arguments.decode, Hadamard(HadamardSigns{nullptr, arguments.mask}));
}
