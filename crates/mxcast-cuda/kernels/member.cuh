// Finding a thread block's tile: which matrix of a group it is in, and where.
#pragma once

#include "common.cuh"

// Scale tensors are padded to this many lines. Sizes that vary are multiples of it, unless the
// group is ragged.
constexpr u32 GRANULE = 128;

// An array of 32-bit or 64-bit integers, or null.
struct Integers {
  void* data;
  u64 wide;

  INLINE i64 operator[](u64 i) const {
    return wide ? static_cast<i64*>(data)[i] : static_cast<int*>(data)[i];
  }

  INLINE u32 low_word(u32 i) const { return static_cast<u32*>(data)[i << wide]; }

  INLINE void set(u64 i, i64 value) const {
    if (wide) static_cast<i64*>(data)[i] = value;
    else static_cast<int*>(data)[i] = int(value);
  }
};

// The shape of a job. A lone matrix is a group of one.
struct Extent {
  Integers row_sizes, col_sizes;
  u64 capacity;  // in elements
  u32 count;
  u32 rows;  // of each member, or of all together if only rows vary
  u32 cols;
  u32 tiles_across;  // a member's, unless columns vary
  u32 ragged;
  u32 row_mask, col_mask;  // the bits that are zero in sizes that vary
  u32 padded_rows;         // if only rows vary, the most that they add up to with their padding

  // One member's size. Nobody has checked it, so one that breaks the rules reads as zero.
  static INLINE u32 size(const Integers& sizes, u32 index, u32 mask, u32 uniform) {
    if (!sizes.data) return uniform;
    u64 size = sizes[index];
    return (size & mask) == 0 && size < SIGN ? u32(size) : 0;
  }

  INLINE u32 rows_of(u32 index) const { return size(row_sizes, index, row_mask, rows); }
  INLINE u32 cols_of(u32 index) const { return size(col_sizes, index, col_mask, cols); }
};

// One matrix of a group, and what the members before it add up to.
struct Member {
  u32 index, rows, cols;
  u64 first_row, first_padded_row, first_element;
  u32 first_scale_tile[2];  // of each direction; only `MemberSearch` counts them

  // The only member.
  static INLINE Member lone(const Extent& extent) { return {0, extent.rows, extent.cols, 0, 0, 0}; }

  INLINE u32 lines(Direction direction) const {
    return direction == Direction::Rowwise ? rows : cols;
  }
  INLINE u32 length(Direction direction) const {
    return direction == Direction::Rowwise ? cols : rows;
  }

  // Where a line's amax is, among one per line of the whole group.
  INLINE u64 line_index(Direction direction, u32 line) const {
    return (direction == Direction::Rowwise ? first_row : u64(index) * cols) + line;
  }

  // The tiles of 128 lines by 4 blocks that hold its scales.
  INLINE u32 scale_tiles(Direction direction, u32 block) const {
    return div_up(lines(direction), GRANULE) * div_up(length(direction), 4 * block);
  }

  // Becomes member `number` of a group whose members all have one shape.
  INLINE void take_uniform(const Extent& extent, u32 number) {
    index = number;
    first_row = u64(number) * extent.rows;
    first_padded_row = u64(number) * round_up(extent.rows, GRANULE);
    first_element = first_row * extent.cols;
  }
};

// A warp's search for the member that holds unit `target`, where each has `units_of(member)` and
// its sizes can be any. Wrong sizes give sums that mean nothing, so it is the result that is
// checked.
template <bool COLS_CAN_VARY, class Units> struct MemberSearch {
  const Extent& extent;
  u32 block;  // of the scales
  Units units_of;
  u32 target;  // counted from the start of member `first`
  u32 first = 0;

  // What the members before that add up to. Each lane has a part.
  struct {
    u32 rows, bands, scale_tiles[2];
    u64 elements;
  } before = {};

  // False if no member that fits holds it.
  INLINE bool find(Member& member) {
    ROLLED while (extent.count > WARP && !skip_warpfuls()) {
      if (first >= extent.count) return false;
    }
    const Member mine = of_lane(first);
    const u32 units = units_of(mine);
    const u32 owner = __ffs(__ballot_sync(ALL_LANES, target < running_sum(units))) - 1;
    if (owner >= WARP || first + owner >= extent.count) return false;
    if (lane() < owner) pass(mine);
    target -= sum_of_warp(lane() < owner ? units : 0), first += owner;

    member = {first, extent.rows_of(first), COLS_CAN_VARY ? extent.cols_of(first) : extent.cols};
    member.first_row = sum_of_warp(before.rows);
    member.first_padded_row = u64(sum_of_warp(before.bands)) * GRANULE;
    UNROLL for (int i = 0; i < 2; ++i) member.first_scale_tile[i] =
        sum_of_warp(before.scale_tiles[i]);
    if (target >= units_of(member)) return false;
    if (COLS_CAN_VARY && extent.col_sizes.data) {
      u64 start = sum_across<WARP>(before.elements);
      member.first_element = start;
      return start <= extent.capacity && u64(member.rows) * member.cols <= extent.capacity - start;
    }
    member.first_element = member.first_row * member.cols;
    return member.first_row + member.rows <= extent.rows &&
           member.first_padded_row + member.rows <= extent.padded_rows;
  }

 private:
  // The sizes of this lane's member, counted from `start`. Past the end, the last one repeats.
  INLINE Member of_lane(u32 start) const {
    Member one = {min(start + lane(), extent.count - 1), extent.rows, extent.cols};
    if (!COLS_CAN_VARY || extent.row_sizes.data)
      one.rows = extent.row_sizes.low_word(one.index) & ~extent.row_mask;
    if (COLS_CAN_VARY && extent.col_sizes.data)
      one.cols = extent.col_sizes.low_word(one.index) & ~extent.col_mask;
    return one;
  }

  INLINE void pass(const Member& one) {
    before.rows += one.rows, before.bands += div_up(one.rows, GRANULE);
    before.elements += u64(one.rows) * one.cols;
    UNROLL for (int i = 0; i < 2; ++i) before.scale_tiles[i] +=
        one.scale_tiles(Direction(i), block);
  }

  // Moves on by up to eight times 32 members, whose sizes load together. True if it stopped at the
  // 32 that hold the target.
  INLINE bool skip_warpfuls() {
    Member ahead[8];
    UNROLL for (int k = 0; k < 8; ++k) ahead[k] = of_lane(first + k * WARP);
    UNROLL for (const Member& one : ahead) {
      u32 units = sum_of_warp(units_of(one));
      if (target < units) return true;
      pass(one), target -= units, first += WARP;
    }
    return false;
  }
};

// Finds that member, and leaves in `target` the unit's number within it. Every lane must call this.
template <bool COLS_CAN_VARY, class Units>
INLINE bool find_member(const Extent& extent, u32 block, Units units_of, u32& target,
                        Member& member) {
  MemberSearch<COLS_CAN_VARY, Units> search{extent, block, units_of, target};
  bool found = search.find(member);
  target = search.target;
  return found;
}

// Tiles cover each member's padding too. They are numbered member by member, and then column by
// column within bands that are BAND tiles tall.
template <u32 ROWS, u32 COLS, u32 BAND = 1> struct Tile {
  Member member;
  u32 row, col;

  // Finds the member and the place in it. False, for the whole thread block, if the tile is spare
  // capacity. Every lane must call this.
  template <bool GROUPED> INLINE bool locate(const Extent& extent, u32 number) {
    return enter<GROUPED>(extent, number) && narrow<GROUPED>(extent);
  }

  // The same in a ragged group whose scales have blocks of `block`. There, only the tiles that have
  // some of a member's rows are numbered.
  template <bool COLS_CAN_VARY>
  INLINE bool locate_ragged(const Extent& extent, u32 number, u32 block) {
    auto across = [&](const Member& of) {
      return COLS_CAN_VARY ? div_up(of.cols, COLS) : extent.tiles_across;
    };
    auto tiles = [&](const Member& of) { return div_up(of.rows, ROWS) * across(of); };
    if (!find_member<COLS_CAN_VARY>(extent, block, tiles, number, member)) return false;
    row = number / across(member) * ROWS, col = number % across(member) * COLS;
    return true;
  }

  // The first half of `locate`, which is enough to read the input. Members that differ only in
  // their rows still count as one matrix here, so loads need not wait for the sizes.
  template <bool GROUPED> INLINE bool enter(const Extent& extent, u32 number) {
    static_assert(!GROUPED || (GRANULE % ROWS == 0 && GRANULE % COLS == 0),
                  "a tile must not straddle members");
    static_assert(!GROUPED || BAND == 1);
    member = Member::lone(extent);
    u32 across = extent.tiles_across;
    if (GROUPED && extent.col_sizes.data) {
      constexpr u32 PER_SQUARE = GRANULE * GRANULE / (ROWS * COLS);
      u32 first;
      auto squares = [&](u32 i) {
        return u64(extent.rows_of(i) / GRANULE) * (extent.cols_of(i) / GRANULE);
      };
      if (!search(extent, number / max(PER_SQUARE, 1u), u32(extent.capacity / (GRANULE * GRANULE)),
                  squares, first))
        return false;
      member.first_element = u64(first) * (GRANULE * GRANULE);
      number -= first * PER_SQUARE;
      across = member.cols / COLS;
    } else if (GROUPED && !extent.row_sizes.data) {
      u32 tiles = max(round_up(extent.rows, GRANULE) / ROWS * across, 1u);
      member.take_uniform(extent, number / tiles);
      number %= tiles;
    }
    row = (number / BAND / across * BAND + number % BAND) * ROWS;
    col = number / BAND % across * COLS;
    return BAND == 1 || row < round_up(member.rows, GRANULE);
  }

  // The second half.
  template <bool GROUPED> INLINE bool narrow(const Extent& extent) {
    if (!GROUPED || extent.col_sizes.data || !extent.row_sizes.data) return true;
    u32 first;
    auto bands = [&](u32 i) { return u64(extent.rows_of(i) / GRANULE); };
    if (!search(extent, row / GRANULE, extent.rows / GRANULE, bands, first)) return false;
    row -= first * GRANULE;
    member.first_row = member.first_padded_row = first * GRANULE;
    member.first_element = member.first_row * extent.cols;
    return true;
  }

 private:
  // Finds the member that holds unit `target`, and its `first` unit, if it ends within `capacity`.
  // Each lane takes a stretch of members, and a scan gives it the end of that stretch.
  template <class Units>
  INLINE bool search(const Extent& extent, u32 target, u32 capacity, Units units_of, u32& first) {
    // Counts stop just past the capacity, so they cannot wrap.
    auto add = [&](u32 sum, u64 units) {
      return units > capacity ? capacity + 1 : min(sum + u32(units), capacity + 1);
    };
    u32 stretch = (extent.count + WARP - 1) / WARP, end = 0;
    ROLLED for (u32 i = lane() * stretch; i < min((lane() + 1) * stretch, extent.count); ++i) {
      end = add(end, units_of(i));
    }
    UNROLL for (int step = 1; step < WARP; step *= 2) {
      u32 below = __shfl_up_sync(ALL_LANES, end, step);
      if (lane() >= step) end = add(end, below);
    }
    int owner = __ffs(__ballot_sync(ALL_LANES, target < end)) - 1;
    if (owner < 0) return false;

    first = __shfl_sync(ALL_LANES, end, max(owner - 1, 0));
    if (owner == 0) first = 0;
    u32 index = owner * stretch;
    ROLLED for (; (end = add(first, units_of(index))) <= target; first = end) {
      if (++index == extent.count) return false;
    }
    member = {index, extent.rows_of(index), extent.cols_of(index), 0, 0, 0};
    return end <= capacity;
  }
};
