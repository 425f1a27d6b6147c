// The instructions of sm_90a that feed and drive its asynchronous tensor cores. Addresses of shared
// memory are its own 32-bit ones.
#pragma once

#include "run.cuh"

// How the copy engine reads boxes of a matrix. The driver fills it in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

namespace hopper {

constexpr int WARPGROUP = 128;

// The first byte of the dynamic shared memory.
INLINE u32 shared_memory() {
  extern __shared__ u8 memory[];
  return u32(__cvta_generic_to_shared(memory));
}

INLINE void load_shared(u32* words, u32 from) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from));
}

INLINE void store_shared(u32 to, const float* values) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
}

// Starts to copy a word to shared memory, or a zero if it does not exist.
INLINE void copy_word(u32 to, const u8* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 4 : 0)
               : "memory");
}

// Lets wgmma see the words that this thread has waited for.
INLINE void fence_words() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Loads from the shared memory of the cluster's thread block `rank`.
INLINE void load_from_cluster(float (&values)[4], u32 rank, u32 from) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(from) : "r"(rank));
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(from));
}

// Waits for every thread of the cluster that has not exited.
INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Waits for THREADS threads of this block.
template <int THREADS> INLINE void sync_some() {
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// These trade registers between the warpgroups of a block.
template <int REGISTERS> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Eight bytes of shared memory. A phase ends when all have arrived and every expected byte has
// come.
struct Barrier {
  u32 address;

  // Arrives once this thread's words have been copied.
  INLINE void arrive_after_words() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  INLINE void initialise(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  INLINE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier counts as past an odd one.
  INLINE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts to copy the box at `row` and `col`, with zeros for what lies outside the matrix.
INLINE void copy_box(u32 to, const TensorMap& map, u32 row, u32 col, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(done.address)
      : "memory");
}

// Describes rows of 128 bytes, in the copy engine's swizzle of that width, to the tensor cores.
// Each eight rows are 1024 bytes after the last.
INLINE u64 swizzled_rows(u32 address) { return 1ull << 62 | 64ull << 32 | 1 << 16 | address >> 4; }

// A batch of wgmma lies between these two.
INLINE void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING batches still run.
template <int PENDING> INLINE void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of a register, or its definition, across a batch's edge.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// A warpgroup starts to add a 64 x 16 matrix in registers, times a 16 x N one in shared memory, to
// `sums`. Each warp has 16 rows, laid out as for ptx::mma_bf16. PTX wants every register spelled
// out, so the stub defines this for its N and its type.
template <int N> INLINE void wgmma(float (&sums)[N / 2], const u32 (&a)[4], u64 b);

}  // namespace hopper
