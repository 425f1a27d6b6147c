// What the kernels of y = x Wᵀ + bias share: which tile is whose, and what becomes of its sums.
//
// The weights are the left operand of the tensor cores, since only that one can come from
// registers, where they are decoded. So the sums are those of yᵀ: a fragment is 16 rows of the
// weight by 8 tokens. Lane 4g + t takes rows 2g and 2g + 1, which are neighbours in y, for the
// tensor cores' rows g and g + 8.
#pragma once

#include "side.cuh"
#include "widen.cuh"

constexpr u32 FRAGMENT_ROWS = 16, FRAGMENT_TOKENS = 8;

INLINE u32 quad() { return lane() / 4; }
INLINE u32 lane_in_quad() { return lane() % 4; }

struct LinearArguments {
  Extent extent;  // of the weight, whose members are the experts
  Side weight;
  Integers counts;  // the tokens of each expert
  const u8* x;
  u64 x_stride;  // in elements
  const u8* bias;
  u8* output;
  // What is left of a quantized x, whose blocks were decoded beforehand. Without an array, the
  // reciprocal of the range is the whole factor.
  const float* x_amax;
  float x_inverse_range;
  u32 x_amax_step;  // 1 if each token has its own
  float inverse_range;
  u32 tokens;
  u32 aligned;  // whether chunks of x and of the weight are whole, and start on 16 bytes
  u32 splits;   // the thread blocks of a cluster, which divide K among them
};

// C::ROWS rows of one expert's weight by up to C::TOKENS of its tokens.
struct LinearTile {
  Member expert;
  u32 row, token, tokens;
};

// Numbers the tiles. The tokens are cut into slots, which never span two experts. Tiles go through
// a band of slots for one stretch of rows, then for the next, so that both operands stay in the L2.
// Every lane of a warp must make the same calls.
template <class C> struct Schedule {
  INLINE explicit Schedule(const LinearArguments& arguments)
      : arguments(arguments), row_tiles((arguments.extent.rows + C::ROWS - 1) / C::ROWS) {
    if constexpr (!C::EXPERTS) {
      slots = slots_of(arguments.tokens);
    } else {
      // Each lane adds up a stretch of experts, and a scan gives it the end of that stretch.
      u32 first = lane() * stretch(), last = min(first + stretch(), arguments.extent.count);
      UNROLL_4 for (u32 i = first; i < last; ++i) end = add(end, sizes_of(i));
      UNROLL for (int step = 1; step < WARP; step *= 2) {
        Sizes below = {__shfl_up_sync(ALL_LANES, end.tokens, step),
                       __shfl_up_sync(ALL_LANES, end.slots, step)};
        if (lane() >= step) end = add(end, below);
      }
      slots = __shfl_sync(ALL_LANES, end.slots, WARP - 1);
    }
  }

  // False past the last tile.
  INLINE bool find(u32 number, LinearTile& tile) const {
    u32 band = number / (BAND * row_tiles), within = number % (BAND * row_tiles);
    if (band * BAND >= slots) return false;
    u32 height = min(slots - band * BAND, BAND), slot = band * BAND + within % height;
    if (within / height >= row_tiles) return false;

    u32 expert = 0;
    Sizes before = {}, own = {arguments.tokens, slots};
    if constexpr (C::EXPERTS) {
      int owner = __ffs(__ballot_sync(ALL_LANES, slot < end.slots)) - 1;
      before = {__shfl_sync(ALL_LANES, end.tokens, max(owner - 1, 0)),
                __shfl_sync(ALL_LANES, end.slots, max(owner - 1, 0))};
      if (owner == 0) before = {};
      expert = owner * stretch();
      ROLLED for (; add(before, own = sizes_of(expert)).slots <= slot; before = add(before, own)) {
        ++expert;
      }
    }
    const Extent& extent = arguments.extent;
    u64 first_row = u64(expert) * extent.rows;
    tile.expert = {expert, extent.rows, extent.cols, first_row, 0, first_row * extent.cols};
    tile.row = within / height * C::ROWS;
    // Wrong counts leave a tile with no tokens, and never one beyond x.
    u32 last = add(before, own).tokens, token = before.tokens + (slot - before.slots) * C::TOKENS;
    tile.token = min(token, arguments.tokens - 1);
    tile.tokens = min(max(last, token) - token, u32(C::TOKENS));
    return true;
  }

 private:
  static constexpr u32 BAND = 8;

  struct Sizes {
    u32 tokens, slots;
  };

  const LinearArguments& arguments;
  u32 row_tiles, slots;
  Sizes end = {};

  static INLINE u32 slots_of(u32 tokens) { return (tokens + C::TOKENS - 1) / C::TOKENS; }

  INLINE u32 stretch() const { return (arguments.extent.count + WARP - 1) / WARP; }

  INLINE Sizes sizes_of(u32 expert) const {
    u32 tokens = u32(min(max(arguments.counts[expert], 0ll), i64(arguments.tokens)));
    return {tokens, slots_of(tokens)};
  }

  // Sums stop at what right counts can reach, so they cannot wrap.
  INLINE Sizes add(Sizes a, Sizes b) const {
    u32 most_slots = min(arguments.tokens / C::TOKENS + arguments.extent.count, arguments.tokens);
    return {min(a.tokens + b.tokens, arguments.tokens), min(a.slots + b.slots, most_slots)};
  }
};

template <class C> using Weight = MemberSide<C, Direction::Rowwise, C::EXPERTS>;

// The scales of one row of the weight.
template <class C> struct RowScales {
  const u8* first;

  // A row past the end stands for the last.
  static INLINE RowScales of(const Weight<C>& weight, u32 row) {
    return {&weight.scale(min(row, weight.member.rows - 1), 0)};
  }

  INLINE const u8* of_block(u32 block) const {
    return first + Scales::block_offset(Weight<C>::ORDER, block);
  }

  // The scales from `chunk` on. In the swizzled order, only every fourth of those can be read.
  INLINE RowScales from(u32 chunk) const { return {of_block(chunk * (32 / C::BLOCK))}; }

  // The bytes of a whole chunk's scales. Two of them must be aligned as a pair.
  INLINE u32 of_chunk(u32 chunk) const {
    if constexpr (C::BLOCK == 32) return *from(chunk).first;
    else return *reinterpret_cast<const u16*>(from(chunk).first);
  }
};

// Finishes this lane's part of the fragments that start at one row of a tile.
template <class C> struct LinearEpilogue {
  using Output = typename C::Output;

  INLINE LinearEpilogue(const LinearArguments& arguments, const LinearTile& tile, u32 first_row)
      : arguments(arguments), tile(tile), row(tile.row + first_row + 2 * quad()) {
    const Weight<C> weight(arguments.weight, arguments.extent, tile.expert);
    auto* bias = reinterpret_cast<const u16*>(arguments.bias);
    UNROLL for (int i = 0; i < 2; ++i) {
      amax[i] = same<typename C::ScaleType, E8M0> ? 1 : weight.amax(row + i);
      bool has_bias = bias && row + i < tile.expert.rows;
      addend[i] = has_bias ? Output::get(bias[tile.expert.first_row + row + i], 0) : 0;
    }
  }

  INLINE void store(u32 first_token, const float (&sums)[4]) const {
    constexpr float DEFICIT = 1 << Widen<C, typename C::Operand>::DEFICIT;
    u32 rows = tile.expert.rows;
    UNROLL for (int j = 0; j < 2; ++j) {
      u32 token = first_token + 2 * lane_in_quad() + j;
      if (token >= tile.tokens || row >= rows) return;
      token += tile.token;
      float values[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        values[i] = sums[2 * i + j] * (DEFICIT * arguments.inverse_range) * amax[i];
        if constexpr (C::X_HAS_AMAX) values[i] *= x_scale(token);
        values[i] += addend[i];
      }
      u32 pair = Output::pack(values);
      u16* to = reinterpret_cast<u16*>(arguments.output) + u64(token) * rows + row;
      if ((u64(arguments.output) / 2 | rows) % 2 == 0) {
        *reinterpret_cast<u32*>(to) = pair;
      } else {
        to[0] = u16(pair);
        if (row + 1 < rows) to[1] = u16(pair >> 16);
      }
    }
  }

 private:
  const LinearArguments& arguments;
  const LinearTile& tile;
  u32 row;
  float amax[2], addend[2];

  INLINE float x_scale(u32 token) const {
    float x_amax = arguments.x_amax ? arguments.x_amax[token * arguments.x_amax_step] : 1;
    return x_amax * arguments.x_inverse_range;
  }
};

// A lane's part of a fragment, on its way through shared memory.
struct alignas(16) PartialSums {
  float sums[4];

  INLINE void operator+=(const PartialSums& other) {
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += other.sums[i];
  }
};
