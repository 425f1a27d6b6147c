// Handles that own their buffers, and the usual ways to set them up.

#pragma once

#include <mxcast/mxcast.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "harness.h"
#include "memory.h"

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;
using Sizes = std::vector<size_t>;

// Throws if a function that returns a status has failed.
inline void ok(mxcast_status status) {
  if (status != MXCAST_OK) throw std::runtime_error(mxcast_last_error());
}

// The backend of this thread's last operation.
inline std::string last_backend() {
  mxcast_dispatch dispatch;
  ok(mxcast_last_dispatch(&dispatch));
  return dispatch.backend;
}

// What a new buffer is filled with.
constexpr uint8_t kPoison = 0xEE;

inline size_t up(size_t size, size_t step) { return (size + step - 1) / step * step; }
inline size_t sum(const Sizes &sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), size_t{0});
}
inline size_t product(const Sizes &sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), size_t{1}, std::multiplies<>());
}
inline NVTEShape shape_of(const Sizes &sizes) {
  return nvte_make_shape(sizes.data(), sizes.size());
}
inline Sizes sizes_of(const NVTEShape &shape) { return {shape.data, shape.data + shape.ndim}; }

inline size_t bits(NVTEDType dtype) {
  const size_t by_code[] = {8, 16, 32, 64, 32, 16, 16, 8, 8, 8, 4, 8};
  return by_code[dtype];
}

template <class T>
std::vector<T> slice(const std::vector<T> &all, size_t first, size_t count) {
  CHECK(first + count <= all.size());
  return {all.begin() + first, all.begin() + first + count};
}

struct Buffer {
  NVTEDType dtype = kNVTEFloat32;
  Sizes shape{0};
  size_t size = 0;
  const Space *home = space;
  std::shared_ptr<void> memory;

  Buffer() = default;
  Buffer(NVTEDType dtype, Sizes shape)
      : dtype(dtype), shape(shape), size(product(shape) * bits(dtype) / 8) {
    if (size == 0) return;
    void *start = nullptr;
    home->allocate(&start, size);
    memory.reset(start, home->release);
    write(Bytes(size, kPoison));
  }
  template <class T>
  Buffer(NVTEDType dtype, Sizes shape, const std::vector<T> &values) : Buffer(dtype, shape) {
    write(values);
  }

  template <class T>
  T *start() const {
    return static_cast<T *>(memory.get());
  }
  template <class T>
  void write(const std::vector<T> &values) const {
    CHECK(values.size() * sizeof(T) == size);
    if (size > 0) home->copy(memory.get(), values.data(), size);
  }
  template <class T = uint8_t>
  std::vector<T> read() const {
    std::vector<T> values(size / sizeof(T));
    if (size > 0) home->copy(values.data(), memory.get(), size);
    return values;
  }
  // The values of a float32 or bfloat16 buffer.
  Floats floats() const {
    if (dtype == kNVTEFloat32) return read<float>();
    Floats values;
    for (uint32_t word : read<uint16_t>()) memcpy(&values.emplace_back(), &(word <<= 16), 4);
    return values;
  }
  // The same memory under other labels.
  Buffer as(NVTEDType other_dtype, Sizes other_shape) const {
    Buffer other = *this;
    other.dtype = other_dtype, other.shape = other_shape;
    return other;
  }
};

inline Buffer floats(const Floats &values) { return {kNVTEFloat32, {values.size()}, values}; }
inline Buffer integers(const Integers &values) { return {kNVTEInt64, {values.size()}, values}; }

// bfloat16 of values that it can hold exactly.
inline Buffer bfloats(Sizes shape, const Floats &values) {
  std::vector<uint16_t> words;
  for (const float &value : values)
    memcpy(&words.emplace_back(), reinterpret_cast<const char *>(&value) + 2, 2);
  return {kNVTEBFloat16, shape, words};
}

// Multiples of 1/32 within +-4, times a power of two that changes every 24 values.
inline Floats noise(size_t count, uint32_t seed = 1) {
  Floats values(count);
  for (size_t i = 0; i < count; ++i) {
    seed = seed * 1664525 + 1013904223;
    values[i] = std::ldexp((int(seed >> 24) - 128) / 32.0f, -int(i / 24 % 3));
  }
  return values;
}

inline float amax_of(const Floats &values) {
  float amax = 0;
  for (float value : values) amax = std::max(amax, std::abs(value));
  return amax;
}

// A tensor or, if it is given a count and a shape, a group. Copies share the handle.
class Tensor {
 public:
  explicit Tensor(NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING)
      : handle_(nvte_create_tensor(mode), nvte_destroy_tensor) {}
  Tensor(NVTEScalingMode mode, size_t count, Sizes shape)
      : handle_(nvte_create_grouped_tensor(mode, count, shape_of(shape)),
                nvte_destroy_grouped_tensor),
        grouped_(true) {}
  explicit Tensor(Buffer data) : Tensor() { set(kNVTERowwiseData, data); }

  operator void *() const { return handle_.get(); }
  const Buffer &at(int param) const { return buffers_.at(param); }
  const Buffer &data() const { return at(kNVTERowwiseData); }

  Tensor &set(int param, Buffer buffer) {
    buffers_[param] = buffer;
    return set_value(param,
                     NVTEBasicTensor{buffer.memory.get(), buffer.dtype, shape_of(buffer.shape)});
  }
  template <class T>
  Tensor &set_value(int param, T value) {
    if (grouped_) {
      nvte_set_grouped_tensor_param(*this, NVTEGroupedTensorParam(param), &value, sizeof value);
    } else {
      nvte_set_tensor_param_v2(*this, NVTETensorParam(param), &value, sizeof value);
    }
    return *this;
  }
  Tensor &swizzled(bool on = true) {
    return set_value(grouped_ ? +kNVTEGroupedWithGEMMSwizzledScales : +kNVTEWithGEMMSwizzledScales,
                     uint8_t(on));
  }

  // The bytes of every buffer.
  std::map<int, Bytes> contents() const {
    std::map<int, Bytes> all;
    for (const auto &[param, buffer] : buffers_) all[param] = buffer.read();
    return all;
  }
  // Whether no call has written its data or scales.
  bool untouched() const {
    for (const auto &[param, bytes] : contents()) {
      const bool amax = param == kNVTEAmax || param == kNVTEColumnwiseAmax;
      if (param < kNVTEColumnwiseAmax && !amax && bytes != Bytes(bytes.size(), kPoison))
        return false;
    }
    return true;
  }

 private:
  std::shared_ptr<void> handle_;
  bool grouped_ = false;
  std::map<int, Buffer> buffers_;
};

class Config {
 public:
  operator void *() const { return handle_.get(); }
  template <class T = uint8_t>
  Config &set(NVTEQuantizationConfigAttribute attribute, T value = 1) {
    nvte_set_quantization_config_attribute(*this, attribute, &value, sizeof value);
    return *this;
  }

 private:
  std::shared_ptr<void> handle_{nvte_create_quantization_config(),
                                nvte_destroy_quantization_config};
};

struct Format {
  const char *name;
  NVTEScalingMode mode;
  NVTEDType element, scale;
  size_t block;

  bool fp4() const { return element == kNVTEFloat4E2M1; }
  bool transposes() const { return mode != NVTE_MXFP8_1D_SCALING; }
  Sizes rowwise_scales(size_t m, size_t n) const { return {up(m, 128), up(n, 4 * block) / block}; }
  Sizes columnwise_scales(size_t m, size_t n) const {
    const Sizes transposed = rowwise_scales(n, m);
    return transposes() ? transposed : Sizes{transposed[1], transposed[0]};
  }
};
inline const Format kMxfp8{"mxfp8", NVTE_MXFP8_1D_SCALING, kNVTEFloat8E4M3, kNVTEFloat8E8M0, 32};
inline const Format kMxfp8E5m2{"mxfp8_e5m2", NVTE_MXFP8_1D_SCALING, kNVTEFloat8E5M2,
                               kNVTEFloat8E8M0, 32};
inline const Format kMxfp8Transposed{"transposed mxfp8", MXCAST_MXFP8_TRANSPOSED_1D_SCALING,
                                     kNVTEFloat8E4M3, kNVTEFloat8E8M0, 32};
inline const Format kNvfp4{"nvfp4", NVTE_NVFP4_1D_SCALING, kNVTEFloat4E2M1, kNVTEFloat8E4M3, 16};
inline const Format kMxfp4{"mxfp4", MXCAST_MXFP4_1D_SCALING, kNVTEFloat4E2M1, kNVTEFloat8E8M0, 32};
inline const std::vector<Format> kFormats{kMxfp8, kMxfp8E5m2, kNvfp4, kMxfp4};

enum Directions { kRowwise = 1, kColumnwise = 2, kBoth = 3 };

inline Tensor values(size_t m, size_t n, uint32_t seed = 1) {
  return Tensor(bfloats({m, n}, noise(m * n, seed)));
}
inline Tensor unquantized(size_t m, size_t n, NVTEDType dtype = kNVTEBFloat16) {
  return Tensor(Buffer(dtype, {m, n}));
}

// Rows of a bfloat16 matrix, as a tensor of their own.
inline Tensor rows_of(const Tensor &x, size_t first, size_t m, size_t n) {
  return Tensor(bfloats({m, n}, slice(x.data().floats(), first * n, m * n)));
}

inline Tensor quantized(const Format &format, size_t m, size_t n, Directions directions = kBoth) {
  Tensor q(format.mode);
  if (directions & kRowwise) {
    q.set(kNVTERowwiseData, {format.element, {m, n}});
    q.set(kNVTERowwiseScaleInv, {format.scale, format.rowwise_scales(m, n)});
  }
  if (directions & kColumnwise) {
    q.set(kNVTEColumnwiseData, {format.element, format.transposes() ? Sizes{n, m} : Sizes{m, n}});
    q.set(kNVTEColumnwiseScaleInv, {format.scale, format.columnwise_scales(m, n)});
  }
  return q;
}

// The plain cast of `x` into a new tensor.
inline Tensor cast(const Tensor &x, const Format &format, Directions directions = kBoth,
                   bool swizzled = false) {
  Tensor q = quantized(format, x.data().shape[0], x.data().shape[1], directions).swizzled(swizzled);
  nvte_quantize(x, q, nullptr);
  return q;
}

// Members with these numbers of rows, in a group that has room for `spare` more.
struct Members {
  Sizes rows;
  size_t spare = 0;

  size_t count() const { return rows.size(); }
  size_t capacity() const { return sum(rows) + spare; }
  size_t first(size_t member) const { return sum(slice(rows, 0, member)); }

  Tensor group(NVTEScalingMode mode, size_t n) const {
    Tensor group(mode, count(), {capacity(), n});
    if (rows == Sizes(count(), rows[0]) && spare == 0) return group;
    Integers offsets;
    for (size_t i = 0; i <= count(); ++i) offsets.push_back(first(i) * n);
    group.set(kNVTEGroupedFirstDims, integers({rows.begin(), rows.end()}));
    return group.set(kNVTEGroupedTensorOffsets, integers(offsets));
  }
  Tensor values(size_t n, uint32_t seed = 1) const {
    const size_t size = capacity() * n;
    return group(NVTE_DELAYED_TENSOR_SCALING, n)
        .set(kNVTERowwiseData, bfloats({size}, noise(size, seed)));
  }
  Tensor unquantized(size_t n) const {
    return group(NVTE_DELAYED_TENSOR_SCALING, n)
        .set(kNVTERowwiseData, {kNVTEBFloat16, {capacity() * n}});
  }
  Tensor quantized(const Format &format, size_t n) const {
    Tensor q = group(format.mode, n);
    for (int param : {kNVTERowwiseData, kNVTEColumnwiseData})
      q.set(param, {format.element, {capacity() * n}});
    q.set(kNVTERowwiseScaleInv, {format.scale, {product(format.rowwise_scales(capacity(), n))}});
    return q.set(kNVTEColumnwiseScaleInv,
                 {format.scale, {product(format.columnwise_scales(capacity(), n))}});
  }
  Tensor dbias(size_t n) const {
    return Tensor(NVTE_DELAYED_TENSOR_SCALING, count(), {count(), n})
        .set(kNVTERowwiseData, {kNVTEBFloat16, {count(), n}});
  }
};

// The buffers of `members`, one after another.
inline std::map<int, Bytes> joined(const std::vector<Tensor> &members) {
  std::map<int, Bytes> all;
  for (const Tensor &member : members) {
    for (const auto &[param, bytes] : member.contents())
      all[param].insert(all[param].end(), bytes.begin(), bytes.end());
  }
  return all;
}

// Those must be the start of the group's, and the rest unwritten.
inline void check_joined(const Tensor &group, const std::vector<Tensor> &members) {
  for (auto &[param, bytes] : joined(members)) {
    CHECK(bytes.size() <= group.at(param).size);
    bytes.resize(group.at(param).size, kPoison);
    CHECK(group.at(param).read() == bytes);
  }
}

// Asks `call` for its workspace, then runs it with one. The result must outlive work on a GPU.
template <class Call>
Tensor with_workspace(Call call) {
  Tensor workspace;
  call(workspace);
  call(workspace.set(kNVTERowwiseData,
                     {nvte_tensor_type(workspace), sizes_of(nvte_tensor_shape(workspace))}));
  return workspace;
}

constexpr int kHadamardMask = 0xD7E8;

inline Floats hadamard_entries(int mask) {
  Floats entries;
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 16; ++j)
      entries.push_back(((mask >> i) + __builtin_popcount(i & j)) % 2 ? -0.25f : 0.25f);
  }
  return entries;
}
