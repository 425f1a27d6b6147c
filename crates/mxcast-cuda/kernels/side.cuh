// One direction's copy of a quantized tensor: where its elements, scales and amaxes are.
#pragma once

#include "member.cuh"
#include "minifloat.cuh"
#include "thread_tile.cuh"

enum class Order : u32 { LineMajor, BlockMajor, Swizzled };

struct Scales {
  u8* data;
  u32 stride;  // of the compact orders
  u32 padded_lines, padded_blocks;
  u32 tiles;  // the room in a ragged group's tensor

  // Each member of a group has the standard padding of its own shape. If they lie beyond the
  // tensor, it has no lines.
  INLINE Scales of_member(const Extent& extent, const Member& member, Direction direction,
                          u32 block, Order order) const {
    auto blocks_in = [&](u32 length) { return round_up(length, 4 * block) / block; };
    u32 lines = round_up(member.lines(direction), GRANULE),
        blocks = blocks_in(member.length(direction));
    u64 first = u64(member.index) * lines * blocks;
    if (extent.ragged) {
      // An index that is known only at run time would put the member in local memory.
      const auto& before = member.first_scale_tile;
      first = u64(direction == Direction::Rowwise ? +before[0] : +before[1]) * 512;
      if (first + u64(lines) * blocks > u64(tiles) * 512) lines = 0;
    } else if (extent.col_sizes.data) {
      first = member.first_element / block;
    } else if (extent.row_sizes.data) {
      first = direction == Direction::Rowwise ? member.first_row * blocks
                                              : member.first_row / block * lines;
    }
    return {data + first, order == Order::BlockMajor ? lines : blocks, lines, blocks};
  }

  INLINE bool holds(u32 line, u32 block) const {
    return line < padded_lines && block < padded_blocks;
  }

  INLINE u8& at(Order order, u32 line, u32 block) const {
    if (order == Order::LineMajor) return data[u64(line) * stride + block];
    if (order == Order::BlockMajor) return data[u64(block) * stride + line];
    // Tiles of 128 lines by 4 blocks. Within one, lines 32 apart are neighbours.
    u32 within = line % 32 * 16 + line % 128 / 32 * 4 + block % 4;
    return data[u64(line / 128 * 128) * padded_blocks + u64(block / 4) * 512 + within];
  }

  // Zeroes the lines from `line` on, which are fewer than 128, as one of `threads`. The order must
  // not be BlockMajor.
  INLINE void zero_from(Order order, u32 line, u32 thread, u32 threads) const {
    if (line >= padded_lines) return;
    const u32 zeros[4] = {};
    if (order == Order::Swizzled) {
      // Each 16 bytes hold four lines that are 32 apart.
      u8* band = &at(order, line / 128 * 128, 0);
      ROLLED for (u32 i = thread; i < padded_blocks / 4 * 32; i += threads) {
        u32 kept = (line % 128 + 31 - i % 32) / 32 * 4;
        store(band + 16 * u64(i) + kept, zeros, 16 - kept);
      }
    } else if (stride == padded_blocks) {
      u64 bytes = u64(padded_lines - line) * stride;
      ROLLED for (u64 i = 16 * thread; i < bytes; i += 16 * threads) {
        store(&at(order, line, 0) + i, zeros, bytes - i < 16 ? int(bytes - i) : 16);
      }
    } else {
      ROLLED for (; line < padded_lines; ++line) {
        ROLLED for (u32 block = thread; block < padded_blocks; block += threads)
            at(order, line, block) = 0;
      }
    }
  }

  // From a line's first scale to that of `block`, unless the order is BlockMajor.
  static INLINE u64 block_offset(Order order, u32 block) {
    return order == Order::Swizzled ? u64(block / 4) * 512 + block % 4 : block;
  }
};

struct Side {
  u8* data;
  Scales scales;
  const float* amax;  // null: `amax_value` serves everything
  float* record;      // if not null, receives each member's amax
  float amax_value;
  u32 is_gain;  // whether those are gains instead

  INLINE float amax_at(u64 index) const { return amax ? amax[index] : amax_value; }
};

// A Side, narrowed to one member. F describes the format: Element, BLOCK, SWIZZLE, ROW_SCALED
// and TRANSPOSES, which says whether columnwise data is stored transposed.
template <class F, Direction DIRECTION, bool GROUPED> struct MemberSide {
  using Element = typename F::Element;
  static constexpr bool COLUMNS = DIRECTION == Direction::Columnwise;
  static constexpr bool TRANSPOSED = COLUMNS && F::TRANSPOSES;
  static constexpr Order ORDER = F::SWIZZLE               ? Order::Swizzled
                                 : COLUMNS && !TRANSPOSED ? Order::BlockMajor
                                                          : Order::LineMajor;

  const Side& side;
  const Member& member;
  Scales scales;

  INLINE MemberSide(const Side& side, const Extent& extent, const Member& member)
      : side(side),
        member(member),
        scales(GROUPED ? side.scales.of_member(extent, member, DIRECTION, F::BLOCK, ORDER)
                       : side.scales) {}

  INLINE u32 stride() const {
    return packed_bytes<Element>(TRANSPOSED ? member.rows : member.cols);
  }

  // The address of an element, by its row and column in the data as stored.
  INLINE u8* data(u32 outer, u32 inner) const {
    return side.data + packed_bytes<Element>(member.first_element) + u64(outer) * stride() +
           packed_bytes<Element>(inner);
  }

  template <class ThreadTile, int WORDS>
  INLINE void set_data(const ThreadTile& tile, const u32 (&words)[ThreadTile::DEPTH][WORDS]) const {
    tile.store(data(tile.line, tile.position), stride(), words);
  }

  // The scale of the block that holds `position`.
  INLINE u8& scale(u32 line, u32 position) const {
    return scales.at(ORDER, line, position / F::BLOCK);
  }

  // Writes a scale, or a zero if it is padding, or nothing if it is beyond that.
  INLINE void set_scale(u32 line, u32 position, u32 code) const {
    bool real = line < member.lines(DIRECTION) && position < member.length(DIRECTION);
    if (scales.holds(line, position / F::BLOCK)) scale(line, position) = real ? code : 0;
  }

  // Writes the scales of a thread tile. Every lane must call this. With `in_quads`, each four lanes
  // hold the runs of 64 aligned positions.
  template <class ThreadTile>
  INLINE void set_scales(const ThreadTile& tile, const u32 (&codes)[ThreadTile::DEPTH],
                         bool in_quads) const {
    if constexpr (ThreadTile::DEPTH % 4 == 0) {
      if (in_quads && (u64(scales.data) | scales.stride | scales.padded_blocks) % 4 == 0) {
        UNROLL for (int first = 0; first < ThreadTile::DEPTH; first += 4) {
          u32 word = 0;
          UNROLL for (int k = 0; k < 4; ++k) {
            word |= (tile.has(first + k) ? codes[first + k] : 0) << 8 * k;
          }
          set_quad(tile.line_of(first + lane() % 4), tile.position - lane() % 4 * RUN, word);
        }
        return;
      }
    }
    if (lane() % (F::BLOCK / RUN) != 0) return;
    UNROLL for (int k = 0; k < ThreadTile::DEPTH; ++k) {
      set_scale(tile.line_of(k), tile.position, codes[k]);
    }
  }

  INLINE void set_scales(const WholeRun& run, const u32 (&codes)[1], bool) const {
    if (F::BLOCK == RUN || run.position % F::BLOCK == 0) scale(run.line, run.position) = codes[0];
  }

  // NVFP4's amax for a line.
  INLINE float amax(u32 line) const {
    if constexpr (!F::ROW_SCALED) return side.amax_at(member.index);
    return line < member.lines(DIRECTION) ? side.amax_at(member.line_index(DIRECTION, line)) : 1.0f;
  }

 private:
  // Small scattered stores are dear. So four lanes, each with a byte for each of four lines, trade
  // them until each has the bytes of one line.
  INLINE void set_quad(u32 line, u32 position, u32 word) const {
    u32 mine = lane() % 4;
    bool wanted = scales.holds(line, position / F::BLOCK);
    if constexpr (F::BLOCK == RUN) {
      word = __byte_perm(word, exchange(word, 1), mine & 1 ? 0x3715 : 0x6240);
      word = __byte_perm(word, exchange(word, 2), mine & 2 ? 0x3276 : 0x5410);
      if (wanted) reinterpret_cast<u32&>(scale(line, position)) = word;
    } else {
      // The first of a block's two lanes is the one that knows whether the block exists.
      u32 first = __shfl_sync(ALL_LANES, word, lane() - mine),
          second = __shfl_sync(ALL_LANES, word, lane() - mine + 2);
      if (wanted)
        reinterpret_cast<u16&>(scale(line, position)) =
            u16(__byte_perm(first, second, 0x40 + 0x11 * mine));
    }
  }
};
