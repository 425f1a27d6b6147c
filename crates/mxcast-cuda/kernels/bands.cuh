// The walk that finds the gradient of row factors beside a columnwise copy, which needs tiles.
//
// A cluster takes a band of rows. Its thread blocks take the band's tiles in turn, and at the end
// the first adds up their sums. The extent's `tiles_across` is the size of a cluster.
#pragma once

#include "pass.cuh"

template <class C, class Epilogue> INLINE void walk_bands(const PassArguments& arguments) {
  using Walk = TileWalk<C>;
  using Rows = typename Walk::Rows;
  constexpr int PARTS = Source<C>::PARTS;
  static_assert(Rows::WARPS_ALONG == 1 && Rows::DEPTH <= Rows::RUN_LANES && C::BAND == 1);
  static_assert(!C::DBIAS);
  const Extent& extent = arguments.extent;
  assume(bool(extent.ragged) == C::RAGGED), assume(!extent.col_sizes.data);

  typename Walk::Tile tile;
  const Member& member = tile.member;
  // The blocks of a cluster look for the same tile, so that they agree even on wrong sizes.
  const u32 blocks = extent.tiles_across, rank = blockIdx.x % blocks, first = blockIdx.x - rank;
  auto locate = [&] {
    if constexpr (C::RAGGED)
      return tile.template locate_ragged<false>(extent, first, Epilogue::BLOCK);
    else return tile.template locate<C::GROUPED>(extent, first);
  };
  if (!begin_pass<Epilogue>(arguments) || !locate()) return;
  tile.col = rank * C::TILE_COLS;
  __shared__ ptx::Mailbox<(MOST_BLOCKS - 1) * C::TILE_ROWS> others;
  if (blocks > 1) others.open();

  const Source<C> source{arguments.source, extent, member};
  const Walk walk{tile, source};
  Epilogue epilogue(arguments.epilogue, extent, member);
  float gradients[C::DEPTH] = {}, amax = 0;
  ROLLED for (; tile.col < arguments.span; tile.col += blocks * C::TILE_COLS) {
    Run<typename C::Value> runs[PARTS][C::DEPTH];
    float unused_sums[PARTS][RUN] = {};
    walk.read(runs, unused_sums, gradients);
    amax = fmaxf(amax, amax_of(runs));
    // The previous tile's shared memory may still be in use.
    __syncthreads();
    walk.feed(epilogue, runs);
  }
  if constexpr (C::AMAX) raise_amax<C>(arguments, member, amax);

  // The first lanes along each thread tile of rows take a row each.
  const u32 k = lane() % Rows::RUN_LANES, row = Rows::line() + k;
  float total = 0;
  UNROLL for (int i = 0; i < C::DEPTH; ++i) {
    float sum = sum_across<Rows::RUN_LANES>(gradients[i]);
    if (i == k) total = sum;
  }
  if (blocks > 1) {
    others.send(rank > 0 && k < C::DEPTH, 0, (rank - 1) * C::TILE_ROWS + row, total);
    if (rank > 0) return;
    others.wait((blocks - 1) * C::TILE_ROWS);
  }
  if (k >= C::DEPTH || tile.row + row >= member.rows) return;
  ROLLED for (u32 i = 0; i + 1 < blocks; ++i) total += others.slots[i * C::TILE_ROWS + row];
  arguments.source.transform.gradient.set(member.first_row + tile.row + row, total);
}
