// Runs the conversions that some GPUs have in hardware, for the host to check against its own.
#pragma once

#include "scale.cuh"

constexpr u32 PROBES = 256;

struct ProbeAnswer {
  u32 elements, scale;
};

struct ProbeArguments {
  float values[PROBES], amaxes[PROBES];
  ProbeAnswer* answers;
};

// Thread i encodes the eight values from i on, so each value is tried in every place of a word.
INLINE void probe(const ProbeArguments& arguments) {
  ptx::wait_for_predecessor();
  float values[E2M1::PER_WORD];
  UNROLL for (int i = 0; i < E2M1::PER_WORD; ++i) {
    values[i] = arguments.values[(threadIdx.x + i) % PROBES];
  }
  Scale scale = mx_scale<E4M3, ScaleRounding::Up>(arguments.amaxes[threadIdx.x]);
  arguments.answers[threadIdx.x] = {E2M1::encode_word(values), scale.code};
}
