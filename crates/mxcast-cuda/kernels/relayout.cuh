// Moving scales from one order to another.
#pragma once

#include "side.cuh"
#include "utility.cuh"

struct RelayoutArguments {
  Extent extent;
  Scales from, to;
  Order from_order, to_order;
  u32 block, columnwise, grouped, tiles;
};

// Four blocks of four lines that are 32 apart: 16 neighbouring bytes of the swizzled order. In
// registers, a word holds a line.
struct Square {
  u8* first;
  u64 line_step, block_step;
  u32 lines_left, blocks_left;

  // Only the lines below `lines` and the blocks below `blocks` are touched.
  INLINE Square(const Scales& scales, Order order, u32 line, u32 block, u32 lines, u32 blocks)
      : first(&scales.at(order, line, block)),
        line_step(&scales.at(order, line + WARP, block) - first),
        block_step(&scales.at(order, line, block + 1) - first),
        lines_left(max(lines, line) - line),
        blocks_left(max(blocks, block) - block) {}

  // What is not touched reads as zero.
  INLINE void load(u32 (&words)[4]) const {
    if (is_vector()) return load_aligned(words, first);
    if (is_words()) {
      UNROLL for (int k = 0; k < 4; ++k) words[k] = reinterpret_cast<u32&>(at(k, 0));
      return;
    }
    UNROLL for (int k = 0; k < 4; ++k) {
      words[k] = 0;
      UNROLL for (int i = 0; i < 4; ++i) words[k] |= u32(has(k, i) ? at(k, i) : 0) << 8 * i;
    }
  }

  INLINE void store(const u32 (&words)[4]) const {
    if (is_vector()) return store_aligned(first, words);
    if (is_words()) {
      UNROLL for (int k = 0; k < 4; ++k) reinterpret_cast<u32&>(at(k, 0)) = words[k];
      return;
    }
    UNROLL for (int i = 0; i < 16; ++i) {
      if (has(i / 4, i % 4)) at(i / 4, i % 4) = u8(words[i / 4] >> i % 4 * 8);
    }
  }

 private:
  INLINE u8& at(int k, int i) const { return first[k * line_step + i * block_step]; }
  INLINE bool has(int k, int i) const { return k * WARP < lines_left && i < blocks_left; }

  INLINE bool is_words() const {
    return has(3, 3) && block_step == 1 && (u64(first) | line_step) % 4 == 0;
  }

  INLINE bool is_vector() const { return is_words() && line_step == 4 && u64(first) % 16 == 0; }
};

// 32 threads move the scales of 128 x 128 elements.
template <bool RAGGED> INLINE void relayout(const RelayoutArguments& arguments) {
  assume(bool(arguments.extent.ragged) == RAGGED);
  if constexpr (RAGGED) assume(arguments.grouped);
  ptx::wait_for_predecessor();
  // Finding a member takes a whole warp. Otherwise lanes lie along the rows, to fill sectors.
  constexpr u32 TILES = THREADS / WARP;
  bool by_warp = arguments.grouped || arguments.columnwise;
  u32 number = blockIdx.x * TILES + (by_warp ? warp() : threadIdx.x % TILES);
  if (number >= arguments.tiles) return;
  const Extent& extent = arguments.extent;
  Tile<GRANULE, GRANULE> tile;
  bool found = RAGGED              ? tile.locate_ragged<true>(extent, number, arguments.block)
               : arguments.grouped ? tile.locate<true>(extent, number)
                                   : tile.locate<false>(extent, number);
  if (!found) return;
  Direction direction = arguments.columnwise ? Direction::Columnwise : Direction::Rowwise;
  auto of_member = [&](const Scales& scales, Order order) {
    if (!arguments.grouped) return scales;
    return scales.of_member(extent, tile.member, direction, arguments.block, order);
  };
  Scales from = of_member(arguments.from, arguments.from_order);
  Scales to = of_member(arguments.to, arguments.to_order);
  if (RAGGED && from.padded_lines == 0) return;

  u32 line =
      (arguments.columnwise ? tile.col : tile.row) + (by_warp ? lane() : threadIdx.x / TILES);
  u32 start = (arguments.columnwise ? tile.row : tile.col) / arguments.block;
  u32 lines = tile.member.lines(direction);
  u32 blocks = (tile.member.length(direction) + arguments.block - 1) / arguments.block;
  for (u32 block = start; block < start + GRANULE / arguments.block; block += 4) {
    u32 words[4];
    Square(from, arguments.from_order, line, block, lines, blocks).load(words);
    Square(to, arguments.to_order, line, block, to.padded_lines, to.padded_blocks).store(words);
  }
}
