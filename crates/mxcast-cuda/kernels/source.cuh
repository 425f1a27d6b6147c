// The first stage of a pass: load runs, apply the activation, and round.
#pragma once

#include "activation.cuh"
#include "member.cuh"
#include "thread_tile.cuh"

struct Matrix {
  const u8* data;
  u64 stride;  // in elements
};

struct SourceArguments {
  Matrix input, grad;
  ActivationParameters parameters;
  u32 aligned;  // whether every run is whole and starts on 16 bytes
};

// A gated backward pass turns each place it reads into two runs, one in each half of the columns.
// Those are its parts; any other pass has one. Places outside the matrix give zeros.
template <class C> struct Source {
  using Input = typename C::Input;
  using Value = typename C::Value;
  using Function = typename C::Function;
  static constexpr int PARTS = Function::GATED && Function::BACKWARD ? 2 : 1;

  const SourceArguments& arguments;
  const Extent& extent;
  const Member& member;

  // The columns of one part.
  INLINE u32 width() const { return member.cols / PARTS; }

  // The column of the values that a part's column is. Padding belongs to the last part.
  INLINE u32 column(int part, u32 col) const {
    return part == PARTS - 1 || col < width() ? part * width() + col : NOWHERE;
  }

  // Where a part's values belong, for the thread tile of rows at `row` and `col`.
  template <class ThreadTile> INLINE ThreadTile rows_at(int part, u32 row, u32 col) const {
    return ThreadTile::within(member.rows, (part + 1) * width(), row, column(part, col));
  }

  // The same for a thread tile of columns.
  template <class ThreadTile> INLINE ThreadTile columns_at(int part, u32 row, u32 col) const {
    return ThreadTile::within((part + 1) * width(), member.rows, column(part, col), row);
  }

  // Starts to bring in what `read` will want of the first input.
  template <class ThreadTile> INLINE void prefetch(u32 row, u32 col) const {
    if (ARCH < 90 || !C::PREFETCH || !arguments.aligned) return;
    ThreadTile tile = ThreadTile::within(member.rows, width(), row, col);
    UNROLL for (int k = 0; k < ThreadTile::DEPTH; ++k) {
      if (tile.has(k)) ptx::prefetch(address(arguments.input, 0, tile, k));
    }
  }

  // Reads a thread tile of rows, with the loads of C::BATCH of them in flight together. Adds the
  // values, before they are rounded, to `sums`.
  template <class ThreadTile>
  INLINE void read(u32 row, u32 col, Run<Value> (&runs)[PARTS][ThreadTile::DEPTH],
                   float (&sums)[PARTS][RUN]) const {
    ThreadTile tile = ThreadTile::within(member.rows, width(), row, col);
    UNROLL for (int first = 0; first < ThreadTile::DEPTH; first += C::BATCH) {
      Inputs inputs[C::BATCH];
      if (arguments.aligned) {
        UNROLL for (int i = 0; i < C::BATCH; ++i) inputs[i] = fetch<true>(tile, first + i);
      } else {
        UNROLL for (int i = 0; i < C::BATCH; ++i) inputs[i] = fetch<false>(tile, first + i);
      }
      UNROLL for (int i = 0; i < C::BATCH; ++i) {
        float values[PARTS][RUN];
        evaluate(inputs[i], values);
        UNROLL for (int part = 0; part < PARTS; ++part) {
          UNROLL for (int j = 0; j < RUN; ++j) sums[part][j] += values[part][j];
          if constexpr (same<Function, Identity> && same<Input, Value>)
            runs[part][first + i] = inputs[i].x;
          else runs[part][first + i] = Run<Value>::of(values[part]);
        }
      }
    }
  }

 private:
  struct Inputs {
    Run<Input> x, g, grad;
  };

  // Where run k of a thread tile is in `matrix`, whose columns count from `first_col`.
  template <class ThreadTile>
  INLINE const u8* address(const Matrix& matrix, u32 first_col, const ThreadTile& tile,
                           int k) const {
    bool flat = C::GROUPED && extent.col_sizes.data;
    u64 stride = flat ? member.cols : matrix.stride,
        origin = flat ? member.first_element : member.first_row * stride;
    const u8* top =
        matrix.data + (origin + tile.line * stride + first_col + tile.position) * Input::BYTES;
    return top + k * ThreadTile::STEP * Input::BYTES * stride;
  }

  template <bool ALIGNED, class ThreadTile>
  INLINE Inputs fetch(const ThreadTile& tile, int k) const {
    auto from = [&](Run<Input>& run, const Matrix& matrix, u32 first_col) {
      load<ALIGNED, RUN>(run.word, address(matrix, first_col, tile, k), tile.position,
                         tile.has(k) ? tile.values_left : 0);
    };
    Inputs inputs = {};
    from(inputs.x, arguments.input, 0);
    if constexpr (Function::GATED) from(inputs.g, arguments.input, width());
    if constexpr (Function::BACKWARD) from(inputs.grad, arguments.grad, 0);
    return inputs;
  }

  INLINE void evaluate(const Inputs& inputs, float (&values)[PARTS][RUN]) const {
    UNROLL for (int i = 0; i < RUN; ++i) {
      float results[2];
      Function::apply(inputs.x[i], inputs.g[i], inputs.grad[i], arguments.parameters, results);
      UNROLL for (int part = 0; part < PARTS; ++part) values[part][i] = results[part];
    }
  }
};
