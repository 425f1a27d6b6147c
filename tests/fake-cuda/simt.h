// What an emulated kernel and the fake driver share. It includes nothing, so kernels compile fast.
#pragma once

struct dim3 {
  unsigned x, y, z;
};

// Those of the thread that is running. One launch runs at a time.
extern "C" dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

// What the fake NVRTC exports from a kernel, under the name `simt_kernel`.
struct Kernel {
  const char* name;
  int sm;  // Negative if it stands for PTX.
  unsigned long argument_bytes;
  bool has_flag;  // Whether an unsigned follows that first parameter.
  void (*run_thread)(const void* argument, unsigned flag);
  // Makes the loader allocate the module's thread-local block, which is its shared memory.
  void (*touch_shared_memory)();
};

// Waits for the whole warp, which must be at the same `line`, and returns each lane's `value`.
const unsigned long long* exchange(unsigned mask, unsigned long long value, int line);

// Waits for every thread of the block that has not exited, and counts those that voted yes.
int barrier(bool vote, int line);

// Notes that the running kernel has let the next one start.
void release_successor();

// Whether FAKE_CUDA_FAULT names this instruction.
bool is_faulty(const char* instruction);

// Aborts with a message that names the running thread.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Runs a grid, a block at a time. Shared memory is poisoned before each. Returns whether the kernel
// released its successor.
bool run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, const void* argument,
              unsigned flag, void* shared_memory, unsigned long shared_bytes);

}  // namespace simt
