// The kernels that move or add up small things. Each runs with THREADS threads a block.
#pragma once

#include "member.cuh"
#include "memory.cuh"
#include "run.cuh"

constexpr u32 THREADS = 256;

constexpr u32 SUMS_IN_FLIGHT = 16;

struct SumBiasArguments {
  Extent extent;  // its tiles are THREADS / slices columns of one member
  const float* partial_sums;
  Floats output;
  u32 chunk_rows;
  u32 slices;  // a power of two
};

// A column's partial sums are dealt out to `slices` threads, and the first of them adds theirs.
INLINE void sum_bias(const SumBiasArguments& arguments) {
  ptx::wait_for_predecessor();
  const u32 slices = arguments.slices, width = THREADS / slices, slice = threadIdx.x / width;
  const Extent& extent = arguments.extent;
  u32 index = blockIdx.x / extent.tiles_across,
      col = blockIdx.x % extent.tiles_across * width + threadIdx.x % width;
  u64 rows = extent.rows_of(index), first_row = u64(index) * round_up(extent.rows, GRANULE);
  if (extent.row_sizes.data) {
    first_row = 0;
    for (u32 i = lane(); i < index; i += WARP) first_row += round_up(extent.rows_of(i), GRANULE);
    first_row = sum_across<WARP>(first_row);
    if (first_row + rows > extent.padded_rows) rows = 0;
  }
  const float* first =
      arguments.partial_sums + first_row / arguments.chunk_rows * extent.cols + col;
  u32 chunks = col < extent.cols ? u32(rows + arguments.chunk_rows - 1) / arguments.chunk_rows : 0;
  double sum = 0;
  for (u32 chunk = slice; chunk < chunks; chunk += SUMS_IN_FLIGHT * slices) {
    float sums[SUMS_IN_FLIGHT];
    UNROLL for (u32 i = 0; i < SUMS_IN_FLIGHT; ++i) {
      sums[i] = chunk + i * slices < chunks ? first[u64(chunk + i * slices) * extent.cols] : 0;
    }
    UNROLL for (u32 i = 0; i < SUMS_IN_FLIGHT; ++i) {
      if (chunk + i * slices >= chunks) break;
      sum += sums[i];
    }
  }

  __shared__ double partial[THREADS];
  partial[threadIdx.x] = sum;
  __syncthreads();
  if (slice > 0 || col >= extent.cols) return;
  for (u32 i = 1; i < slices; ++i) sum += partial[i * width + threadIdx.x];
  arguments.output.set(u64(index) * extent.cols + col, float(sum));
}

struct ClearArguments {
  u8* data[2];
  u64 bytes[2];
  const float* noop;
};

// A thread clears 16 bytes of each range.
INLINE void clear(const ClearArguments& arguments) {
  ptx::wait_for_predecessor();
  if (is_skipped(arguments.noop)) return;
  u64 start = (u64(blockIdx.x) * THREADS + threadIdx.x) * 16;
  const u32 zeros[4] = {};
  UNROLL for (int i = 0; i < 2; ++i) {
    u64 bytes = arguments.bytes[i];
    if (start < bytes)
      store(arguments.data[i] + start, zeros, bytes - start < 16 ? int(bytes - start) : 16);
  }
}

struct UploadArguments {
  Integers output;
  u64 first, count;
  i64 values[THREADS];
};

INLINE void upload(const UploadArguments& arguments) {
  ptx::wait_for_predecessor();
  if (threadIdx.x < arguments.count)
    arguments.output.set(arguments.first + threadIdx.x, arguments.values[threadIdx.x]);
}

struct OffsetsArguments {
  Integers sizes, factors, output;
  u64 count, stride, leading_zero, inverse;
};

// One warp scans the sizes, or takes the differences of sums. Both wrap.
INLINE void offsets(const OffsetsArguments& arguments) {
  ptx::wait_for_predecessor();
  if (warp() > 0) return;
  if (arguments.inverse) {
    for (u64 i = lane(); i < arguments.count; i += WARP) {
      u64 difference = u64(arguments.sizes[i + 1]) - u64(arguments.sizes[i]);
      arguments.output.set(i, i64(difference) / i64(arguments.stride));
    }
    return;
  }
  if (arguments.leading_zero && lane() == 0) arguments.output.set(0, 0);
  u64 before = 0;
  for (u64 i = lane(); i - lane() < arguments.count; i += WARP) {
    u64 sum = 0;
    if (i < arguments.count)
      sum = arguments.stride * arguments.sizes[i] *
            (arguments.factors.data ? arguments.factors[i] : 1);
    UNROLL for (int step = 1; step < WARP; step *= 2) {
      u64 below = __shfl_up_sync(ALL_LANES, sum, step);
      if (lane() >= step) sum += below;
    }
    if (i < arguments.count) arguments.output.set(i + arguments.leading_zero, before + sum);
    before += __shfl_sync(ALL_LANES, sum, WARP - 1);
  }
}

constexpr u32 MOST_DIMENSIONS = 44, GATHER_TILE = 64;

struct GatherArguments {
  const u8* input;
  u8* output;
  u64 rows, cols;
  i64 col_stride;  // strides are in bytes
  u32 element_bytes, tiles_across;
  u32 down_columns;  // whether neighbouring rows are closer in memory than neighbouring columns
  u32 rank;          // of the dimensions that make up the rows, innermost first
  u64 sizes[MOST_DIMENSIONS];
  i64 strides[MOST_DIMENSIONS];
};

// A tile is read in the input's order and written in the output's, so a transpose coalesces.
template <class Word>
INLINE void gather_tile(const GatherArguments& arguments, const i64* row_starts,
                        u32 (*tile)[GATHER_TILE + 1]) {
  u64 first_row = u64(blockIdx.x / arguments.tiles_across) * GATHER_TILE,
      first_col = u64(blockIdx.x % arguments.tiles_across) * GATHER_TILE;
  auto exists = [&](u32 row, u32 col) {
    return first_row + row < arguments.rows && first_col + col < arguments.cols;
  };
  bool aligned = u64(arguments.input) % sizeof(Word) == 0;
  u32 fast = threadIdx.x % GATHER_TILE;
  UNROLL_4 for (u32 slow = threadIdx.x / GATHER_TILE; slow < GATHER_TILE;
                slow += THREADS / GATHER_TILE) {
    u32 row = arguments.down_columns ? fast : slow, col = arguments.down_columns ? slow : fast;
    if (!exists(row, col)) continue;
    const u8* from =
        arguments.input + row_starts[row] + i64(first_col + col) * arguments.col_stride;
    tile[row][col] =
        aligned ? *reinterpret_cast<const Word*>(from) : load_bytes(from, sizeof(Word)).word[0];
  }
  __syncthreads();
  for (u32 row = threadIdx.x / GATHER_TILE; row < GATHER_TILE; row += THREADS / GATHER_TILE) {
    if (exists(row, fast))
      reinterpret_cast<Word*>(
          arguments.output)[(first_row + row) * arguments.cols + first_col + fast] =
          Word(tile[row][fast]);
  }
}

INLINE void gather(const GatherArguments& arguments) {
  ptx::wait_for_predecessor();
  __shared__ i64 row_starts[GATHER_TILE];
  __shared__ u32 tile[GATHER_TILE][GATHER_TILE + 1];
  if (threadIdx.x < GATHER_TILE) {
    u64 rest = u64(blockIdx.x / arguments.tiles_across) * GATHER_TILE + threadIdx.x;
    i64 start = 0;
    for (u32 i = 0; i < arguments.rank; rest /= arguments.sizes[i++])
      start += i64(rest % arguments.sizes[i]) * arguments.strides[i];
    row_starts[threadIdx.x] = start;
  }
  __syncthreads();
  if (arguments.element_bytes == 2) gather_tile<u16>(arguments, row_starts, tile);
  else gather_tile<u32>(arguments, row_starts, tile);
}
