// The walk that gives each row to a team of threads, so that it can be reduced and cast from one
// read: for norms, an amax per row and the gradient of row factors. It also suits ragged groups.
#pragma once

#include "pass.cuh"
#include "team.cuh"

// A thread's share of a row. If it is HELD, its runs are whole and aligned, and stay in registers.
// Otherwise each stage reads them again, mostly from a cache.
template <class C, class Epilogue, bool HELD> struct WholeRow {
  using Input = typename C::Input;
  using Transform = typename C::Transform;
  using ThreadTile = typename Either<HELD, WholeRun, ::ThreadTile<1>>::Type;
  static constexpr int PARTS = Source<C>::PARTS, PIECES = HELD ? C::DEPTH : 1;
  // Whether a norm's weights load one run before their turn. A bias leaves no registers for that.
  static constexpr bool AHEAD = HELD && !Transform::BIAS;

  const PassArguments& arguments;
  const Source<C>& source;  // of the whole, even in a group
  Team<C> team;
  u32 row;

  // All that a run goes through.
  struct Piece {
    typename Source<C>::Inputs inputs;
    typename Source<C>::Affine affine;
    Run<typename C::Value> runs[PARTS][1];
    float amaxes[PARTS];
  } pieces[PIECES];

  RowTerms terms = {};
  float amax = 0;

  // An aggregate would have its pieces zeroed.
  INLINE WholeRow(const PassArguments& arguments, const Source<C>& source, Team<C> team, u32 row)
      : arguments(arguments), source(source), team(team), row(row) {}

  INLINE void run() {
    if constexpr (HELD) each([&](u32 k) INLINED { fetch(k); });
    Member member = source.member;
    u32 line = row;
    if (!locate(member, line)) {
      if (C::FINDS_AMAX && leads()) row_amaxes()[row] = 0;
      return;
    }
    Epilogue epilogue(arguments.epilogue, arguments.extent, member);
    if (!epilogue.has_room()) return;
    if constexpr (!C::FINDS_AMAX) epilogue.hold_amax(line);
    if (HELD && team.span > source.width()) epilogue.pad_line(line, team.rank);
    // The rows of the last band share the work of its padding.
    u32 last = member.rows % GRANULE;
    if (line < member.rows && line >= member.rows - last)
      epilogue.pad_rows(line % GRANULE * team.size + team.rank, last * team.size);

    if constexpr (Transform::MEASURES) measure();
    else if constexpr (AHEAD) fetch_affine(0);
    if constexpr (C::FINDS_AMAX) {
      each([&](u32 k) INLINED { evaluate(k); });
      float found = team.max(amax);
      epilogue.hold_found_amax(found);
      if (leads()) row_amaxes()[row] = found;
    }
    const Source<C> placed{source.arguments, source.extent, member};
    each([&](u32 k) INLINED {
      if constexpr (!C::FINDS_AMAX) evaluate(k);
      else if constexpr (!HELD) evaluate<false>(k);
      if constexpr (Epilogue::ROWS) {
        UNROLL for (int part = 0; part < PARTS; ++part) {
          epilogue.row(piece(k).runs[part], piece(k).amaxes[part],
                       placed.template rows_at<ThreadTile>(part, line, position(k)));
        }
      }
    });
    if constexpr (Transform::GRADIENT) {
      float total = team.sum();
      if (leads()) transform().gradient.set(row, total);
    }
    if constexpr (C::AMAX) {
      float found = team.max(amax);
      UNROLL for (float* output : arguments.amax) {
        // Most rows raise nothing, and would only queue up at one address.
        if (output && leads() && int(bits(output[member.index])) < int(bits(found)))
          raise(output + member.index, found);
      }
    }
  }

 private:
  INLINE const TransformArguments& transform() const { return source.arguments.transform; }
  INLINE float* row_amaxes() const { return const_cast<float*>(arguments.epilogue.rowwise.amax); }
  INLINE bool leads() const { return team.rank == 0 && row < source.member.rows; }
  INLINE Piece& piece(u32 k) { return pieces[HELD ? k : 0]; }

  INLINE bool exists(u32 k) const { return team.position(k) < source.width(); }

  // Held runs past the row's end repeat its last two, in the same warp, so that none needs a test.
  INLINE u32 position(u32 k) const {
    return HELD ? min(team.position(k), source.width() - (2 - team.rank % 2) * RUN)
                : team.position(k);
  }

  INLINE ThreadTile tile(u32 k) const {
    return ThreadTile::within(source.member.rows, source.width(), row, position(k));
  }

  // Visits the number of each run that this warp reaches. Held ones are unrolled by recursion:
  // NVRTC 13.0 leaves so long a loop rolled, and the runs in local memory.
  template <u32 K = 0, class Visit> INLINE void each(Visit visit) {
    if constexpr (!HELD) {
      ROLLED for (u32 k = 0; team.reaches(k); ++k) visit(k);
    } else if constexpr (K < PIECES) {
      if (K == 0 || team.reaches(K)) visit(K), each<K + 1>(visit);
    }
  }

  // Turns the whole into the member that has this row, and the row into its `line` there. In a
  // group, a team is at least a warp.
  INLINE bool locate(Member& member, u32& line) const {
    const Extent& extent = arguments.extent;
    if constexpr (!C::GROUPED) return true;
    if (row >= member.rows) return false;
    if (C::RAGGED || extent.row_sizes.data) {
      auto rows = [](const Member& of) { return of.rows; };
      return find_member<false>(extent, Epilogue::BLOCK, rows, line, member);
    }
    member = Member::lone(extent);
    member.take_uniform(extent, row / extent.rows);
    line = row % extent.rows;
    return true;
  }

  INLINE void fetch_affine(u32 k) { piece(k).affine = source.template fetch_affine<HELD>(tile(k)); }

  // A residual takes the place of a gate.
  INLINE void fetch(u32 k) {
    auto& inputs = piece(k).inputs = source.template fetch<HELD>(tile(k), 0);
    if (Transform::RESIDUAL)
      source.template fetch<HELD>(inputs.g.word, transform().second, 0, tile(k), 0);
  }

  // For a row that is not held. A residual has been added by now.
  INLINE void fetch_again(u32 k) {
    if (!Transform::RESIDUAL) return fetch(k);
    Matrix sum = {transform().sum, source.width()};
    source.template fetch<HELD>(piece(k).inputs.x.word, sum, 0, tile(k), 0);
  }

  INLINE void add_residual(u32 k) {
    auto &x = piece(k).inputs.x, &residual = piece(k).inputs.g;
    UNROLL for (int i = 0; i < x.WORDS; ++i) x.word[i] = Input::add(x.word[i], residual.word[i]);
    // The sum may replace a residual that a repeated run reads too.
    __syncwarp();
    if (!exists(k) || !tile(k).has(0)) return;
    u8* to = transform().sum + (u64(row) * source.width() + position(k)) * Input::BYTES;
    if constexpr (HELD) store_aligned(to, x.word);
    else store(to, x.word, min(tile(k).values_left, u32(RUN)) * Input::BYTES);
  }

  // Contributes run k to one of the team's sums, through `term(sum so far, value)`.
  template <class Term> INLINE void add(u32 k, int which, Term term) {
    float sums[2] = {};
    UNROLL for (int i = 0; i < RUN; ++i) {
      if (i < tile(k).values_left) sums[i % 2] = term(sums[i % 2], piece(k).inputs.x[i]);
    }
    team.add(k, exists(k) ? sums[0] + sums[1] : 0, which);
  }

  // Adds the residual, and finds the row's statistics.
  INLINE void measure() {
    if constexpr (AHEAD) fetch_affine(0);
    each([&](u32 k) INLINED {
      if constexpr (!HELD) fetch(k);
      if constexpr (Transform::RESIDUAL) add_residual(k);
      add(k, 0, [](float sum, float x) { return fmaf(x, x, sum); });
      if constexpr (Transform::LAYER) add(k, 1, [](float sum, float x) { return sum + x; });
    });
    float sums[1 + Transform::LAYER];
    team.sum(sums);
    float variance = sums[0] / float(source.width());
    if constexpr (Transform::LAYER) {
      terms.mean = sums[1] / float(source.width());
      if (leads()) transform().mean[row] = terms.mean;
      // This difference is accurate only while the mean is small beside the deviations.
      variance = fmaf(-terms.mean, terms.mean, variance);
      bool is_accurate = 4 * terms.mean * terms.mean <= variance && variance <= FLOAT_MAX;
      if (!__all_sync(ALL_LANES, is_accurate)) {
        float about_mean = variance_about_mean();
        if (!is_accurate) variance = about_mean;
      }
    }
    terms.factor = rsqrtf(variance + transform().eps);
    if (leads()) transform().rstd[row] = terms.factor;
  }

  INLINE float variance_about_mean() {
    auto add_square = [&](float sum, float x) { return fmaf(x - terms.mean, x - terms.mean, sum); };
    team.sync();
    each([&](u32 k) INLINED {
      if constexpr (!HELD) fetch_again(k);
      add(k, 0, add_square);
    });
    return team.sum() / float(source.width());
  }

  // Makes the values of run k. The FIRST time, they count towards the gradient of the row's factor.
  template <bool FIRST = true> INLINE void evaluate(u32 k) {
    if constexpr (!HELD) fetch_again(k);
    if constexpr (!AHEAD) fetch_affine(k);
    else if (k + 1 < PIECES) fetch_affine(k + 1);
    auto& [inputs, affine, runs, amaxes] = piece(k);
    if constexpr (Transform::MEASURES) inputs.terms = terms;
    float values[PARTS][RUN];
    float gradient =
        source.evaluate(inputs, affine, tile(k).has(0) ? tile(k).values_left : 0, values);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      runs[part][0] = source.rounded(inputs, values[part]);
      amaxes[part] = runs[part][0].amax();
      amax = fmaxf(amax, amaxes[part]);
    }
    if constexpr (Transform::GRADIENT && FIRST) team.add(k, exists(k) ? gradient : 0);
  }
};

template <class C, class Epilogue> INLINE void walk_whole_rows(const PassArguments& arguments) {
  using Transform = typename C::Transform;
  const Extent& extent = arguments.extent;
  assume(bool(extent.ragged) == C::RAGGED), assume(!extent.col_sizes.data);
  const bool stacked = C::GROUPED && !C::RAGGED && !extent.row_sizes.data;
  const Member whole = {0, stacked ? extent.count * extent.rows : extent.rows, extent.cols};
  const Source<C> source{arguments.source, extent, whole};
  const u32 size = u32(arguments.raster.width), span = arguments.span;
  auto place = [&] { return arguments.raster.place(u64(blockIdx.x) * blockDim.x + threadIdx.x); };

  // Only the first blocks can start while the kernel before this one drains.
  constexpr u32 EARLY_BLOCKS = 256;
  if (blockIdx.x < EARLY_BLOCKS && threadIdx.x == 0 && arguments.source.aligned &&
      place().row < whole.rows) {
    auto prefetch = [&](const Matrix& matrix) {
      constexpr u32 BYTES = Source<C>::INPUT_BYTES;
      ptx::prefetch(matrix.data + place().row * matrix.stride * BYTES, extent.cols * BYTES);
    };
    const TransformArguments& transform = arguments.source.transform;
    prefetch(arguments.source.input);
    if (Transform::RESIDUAL) prefetch(transform.second);
    const u32 affine_bytes = extent.cols * Transform::Weight::BYTES;
    if (Transform::NORM && blockIdx.x == 0) ptx::prefetch(transform.weight, affine_bytes);
    if (Transform::BIAS && blockIdx.x == 0) ptx::prefetch(transform.bias, affine_bytes);
  }
  if (!begin_pass<Epilogue>(arguments)) return;

  // Here `aligned` also says that the team can hold a row. Each case gets code of its own.
  using Held = WholeRow<C, Epilogue, true>;
  using Streamed = WholeRow<C, Epilogue, false>;
  const bool aligned = arguments.source.aligned, is_narrow = span <= Team<C>::NARROW;
  if (aligned && !is_narrow && blockIdx.x < whole.rows)
    return Held{arguments, source, {size, threadIdx.x, span, false}, blockIdx.x}.run();
  const auto [row, rank] = place();
  if (aligned && is_narrow && __all_sync(ALL_LANES, row < whole.rows))
    Held{arguments, source, {size, rank, span, true}, row}.run();
  else Streamed{arguments, source, {size, rank, span, is_narrow}, row}.run();
}
