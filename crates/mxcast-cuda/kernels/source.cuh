// The first stage of a pass: load runs, apply the activation and the transform, and round.
#pragma once

#include "activation.cuh"
#include "member.cuh"
#include "thread_tile.cuh"
#include "transform.cuh"

struct SourceArguments {
  Matrix input, grad;
  ActivationParameters parameters;
  u32 aligned;  // whether every run is whole and starts on 16 bytes
  TransformArguments transform;
};

// A gated backward pass turns each place it reads into two runs, one in each half of the columns.
// Those are its parts; any other pass has one. Places outside the matrix give zeros.
template <class C> struct Source {
  using Input = typename C::Input;
  using Value = typename C::Value;
  using Function = typename C::Function;
  using Transform = typename C::Transform;
  static constexpr int PARTS = Function::GATED && Function::BACKWARD ? 2 : 1;
  static constexpr int INPUT_BYTES = Transform::DECODES ? 1 : Input::BYTES;

  // What one run of values is made from.
  struct Inputs {
    Run<Input> x, g, grad;
    RowTerms terms;
  };

  // A norm's numbers for the columns of a run.
  struct Affine {
    Run<typename Transform::Weight> weight, bias;
  };

  const SourceArguments& arguments;
  const Extent& extent;
  const Member& member;

  // The columns of one part.
  INLINE u32 width() const { return member.cols / PARTS; }

  // The column of the values that a part's column is. Padding belongs to the last part.
  INLINE u32 column(int part, u32 col) const {
    if (PARTS == 1) return col;
    if (col < width()) return col + gate_offset(part, col);
    return part == PARTS - 1 ? width() + col : NOWHERE;
  }

  // Where a part's values belong, for the thread tile of rows at `row` and `col`.
  template <class ThreadTile> INLINE ThreadTile rows_at(int part, u32 row, u32 col) const {
    return ThreadTile::within(member.rows, end_of(part), row, column(part, col));
  }

  // The same for a thread tile of columns.
  template <class ThreadTile> INLINE ThreadTile columns_at(int part, u32 row, u32 col) const {
    return ThreadTile::within(end_of(part), member.rows, column(part, col), row);
  }

  // Starts to bring in what `read` will want of the first input.
  template <class ThreadTile> INLINE void prefetch(u32 row, u32 col) const {
    if (ARCH < 90 || !C::PREFETCH || !arguments.aligned) return;
    ThreadTile tile = ThreadTile::within(member.rows, width(), row, col);
    UNROLL for (int k = 0; k < ThreadTile::DEPTH; ++k) {
      if (tile.has(k)) ptx::prefetch(address(arguments.input, gate_offset(0, col), tile, k));
    }
  }

  // Reads a thread tile of rows, with the loads of C::BATCH of them in flight together. Adds the
  // values, before they are rounded, to `sums`, and each row's share of its factor's gradient to
  // `gradients`.
  template <class ThreadTile>
  INLINE void read(u32 row, u32 col, Run<Value> (&runs)[PARTS][ThreadTile::DEPTH],
                   float (&sums)[PARTS][RUN], float* gradients = nullptr) const {
    constexpr int BATCH = C::BATCH < ThreadTile::DEPTH ? C::BATCH : ThreadTile::DEPTH;
    ThreadTile tile = ThreadTile::within(member.rows, width(), row, col);
    Affine affine = arguments.aligned ? fetch_affine<true>(tile) : fetch_affine<false>(tile);
    UNROLL for (int first = 0; first < ThreadTile::DEPTH; first += BATCH) {
      Inputs inputs[BATCH];
      if (arguments.aligned) {
        UNROLL for (int i = 0; i < BATCH; ++i) inputs[i] = fetch<true>(tile, first + i);
      } else {
        UNROLL for (int i = 0; i < BATCH; ++i) inputs[i] = fetch<false>(tile, first + i);
      }
      UNROLL for (int i = 0; i < BATCH; ++i) {
        float values[PARTS][RUN];
        float gradient =
            evaluate(inputs[i], affine, tile.has(first + i) ? tile.values_left : 0, values);
        if constexpr (Transform::GRADIENT) gradients[first + i] += gradient;
        UNROLL for (int part = 0; part < PARTS; ++part) {
          UNROLL for (int j = 0; j < RUN; ++j) sums[part][j] += values[part][j];
          runs[part][first + i] = rounded(inputs[i], values[part]);
        }
      }
    }
  }

  // Run k of a thread tile, from a matrix whose columns count from `first_col`.
  template <bool ALIGNED, int WORDS, class ThreadTile>
  INLINE void fetch(u32 (&words)[WORDS], const Matrix& matrix, u32 first_col,
                    const ThreadTile& tile, int k) const {
    load<ALIGNED, RUN>(words, address(matrix, first_col, tile, k), tile.position,
                       tile.has(k) ? tile.values_left : 0);
  }

  template <bool ALIGNED, class ThreadTile>
  INLINE Inputs fetch(const ThreadTile& tile, int k) const {
    Inputs inputs = {};
    auto& x = reinterpret_cast<u32(&)[RUN * INPUT_BYTES / 4]>(inputs.x.word);
    fetch<ALIGNED>(x, arguments.input, gate_offset(0, tile.position), tile, k);
    if constexpr (Function::GATED)
      fetch<ALIGNED>(inputs.g.word, arguments.input, gate_offset(1, tile.position), tile, k);
    if constexpr (Function::BACKWARD) fetch<ALIGNED>(inputs.grad.word, arguments.grad, 0, tile, k);
    if (tile.has(k)) {
      inputs.terms =
          Transform::terms(arguments.transform, member.first_row + tile.line_of(k), tile.position);
    }
    return inputs;
  }

  template <bool ALIGNED, class ThreadTile>
  INLINE Affine fetch_affine(const ThreadTile& tile) const {
    using Weight = typename Transform::Weight;
    Affine affine = {};
    auto from = [&](Run<Weight>& run, const u8* data) {
      load<ALIGNED, RUN>(run.word, data + u64(tile.position) * Weight::BYTES, tile.position,
                         tile.values_left);
    };
    if constexpr (Transform::NORM) from(affine.weight, arguments.transform.weight);
    if constexpr (Transform::BIAS) from(affine.bias, arguments.transform.bias);
    return affine;
  }

  // The values of a run that has `count` of them, before they are rounded. Returns its share of the
  // gradient of the row's factor.
  INLINE float evaluate(const Inputs& inputs, const Affine& affine, u32 count,
                        float (&values)[PARTS][RUN]) const {
    float gradient = 0, factor = inputs.terms.factor;
    UNROLL for (int i = 0; i < RUN; ++i) {
      float x = inputs.x[i], g = inputs.g[i], grad = inputs.grad[i], results[2];
      if constexpr (Transform::NORM) {
        float value = Transform::apply(x, inputs.terms, affine.weight[i], affine.bias[i]);
        results[0] = i < count ? value : 0;
      } else if constexpr (Transform::DECODES) {
        results[0] = ptx::multiply(Transform::Element::get(inputs.x.word[i / 4], i % 4), factor);
      } else {
        Function::apply(x, g, Transform::FACTORS ? grad * factor : grad, arguments.parameters,
                        results);
        if (Transform::FACTORS && !Function::BACKWARD)
          results[0] = ptx::multiply(results[0], factor);
      }
      if constexpr (Transform::GRADIENT)
        gradient = fmaf(grad, Function::output(x, g, arguments.parameters), gradient);
      UNROLL for (int part = 0; part < PARTS; ++part) values[part][i] = results[part];
    }
    return gradient;
  }

  static INLINE Run<Value> rounded(const Inputs& inputs, const float (&values)[RUN]) {
    if constexpr (C::COPIES && same<Input, Value>) return inputs.x;
    else return Run<Value>::of(values);
  }

 private:
  // From a column of a gated activation's output to that of its first or its second input.
  INLINE u32 gate_offset(int second, u32 col) const {
    if constexpr (!C::INTERLEAVED) return second * width();
    return (col / arguments.transform.gate_interleave + second) *
           arguments.transform.gate_interleave;
  }

  INLINE u32 end_of(int part) const { return C::INTERLEAVED ? member.cols : (part + 1) * width(); }

  // Where run k of a thread tile is in `matrix`, whose columns count from `first_col`.
  template <class ThreadTile>
  INLINE const u8* address(const Matrix& matrix, u32 first_col, const ThreadTile& tile,
                           int k) const {
    bool flat = C::GROUPED && extent.col_sizes.data;
    u64 stride = flat ? member.cols : matrix.stride,
        origin = flat ? member.first_element : member.first_row * stride;
    const u8* top =
        matrix.data + (origin + tile.line * stride + first_col + tile.position) * INPUT_BYTES;
    return top + k * ThreadTile::STEP * INPUT_BYTES * stride;
  }
};
