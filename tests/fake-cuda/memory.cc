// The fake driver's memory: host memory between guard pages.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>

#include "driver.h"

namespace {

enum class Kind { kDevice, kPinned, kManaged };

// Less than a real driver's 256, so that an allocation ends close to its guard page.
constexpr size_t kAlignment = 16;
constexpr char kPoison = '\xCD';
// Beyond this, filling an allocation with poison takes too long.
constexpr size_t kMostPoisoned = 256 << 20;

size_t round_up(size_t bytes, size_t multiple) {
  return (bytes + multiple - 1) / multiple * multiple;
}

struct Allocation {
  Kind kind;
  int device;
  char *mapping, *begin, *end, *guard;

  // The bytes between the guard pages that are not part of the allocation must still be poison.
  ~Allocation() {
    auto intact = [](char* from, char* to) { return std::count(from, to, kPoison) == to - from; };
    if (!intact(mapping + getpagesize(), begin) || !intact(end, guard)) {
      fprintf(stderr, "fake CUDA: a write just outside the %td bytes at %p\n", end - begin, begin);
      abort();
    }
    munmap(mapping, guard + getpagesize() - mapping);
  }
};

// By first byte, in descending order.
std::map<char*, std::shared_ptr<Allocation>, std::greater<>> allocations;

CUresult allocate(char** out, size_t bytes, Kind kind) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  size_t page = getpagesize(), usable = round_up(bytes, page);
  void* mapping = mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  char *first = static_cast<char*>(mapping) + page, *guard = first + usable;
  if (mprotect(first, usable, PROT_READ | PROT_WRITE)) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(first, kPoison, std::min(usable, kMostPoisoned));
  memset(guard - page, kPoison, page);
  char* begin = *out = guard - round_up(bytes, kAlignment);
  allocations[begin].reset(
      new Allocation{kind, current_device(), first - page, begin, begin + bytes, guard});
  record("allocate device=%d bytes=%zu", current_device(), bytes);
  return CUDA_SUCCESS;
}

CUresult allocate_now(char** out, size_t bytes, Kind kind) {
  ENTER_CONTEXT();
  if (CUresult status = check_unsafe_call()) return status;
  return allocate(out, bytes, kind);
}

const Allocation* find(char* address) {
  auto found = allocations.lower_bound(address);
  return found != allocations.end() && address < found->second->end ? found->second.get() : nullptr;
}

}  // namespace

extern "C" {

CUresult cuMemAlloc_v2(char** out, size_t bytes) { return allocate_now(out, bytes, Kind::kDevice); }
CUresult cuMemAllocHost_v2(char** out, size_t bytes) {
  return allocate_now(out, bytes, Kind::kPinned);
}

CUresult cuMemAllocManaged(char** out, size_t bytes, unsigned) {
  return allocate_now(out, bytes, Kind::kManaged);
}

CUresult cuMemAllocAsync(char** out, size_t bytes, CUstream) {
  ENTER_CONTEXT();
  return allocate(out, bytes, Kind::kDevice);
}

CUresult cuMemFreeAsync(char* address, CUstream stream) {
  ENTER();
  auto allocation = allocations.extract(address);
  if (!allocation) return CUDA_ERROR_INVALID_VALUE;
  record("free device=%d", allocation.mapped()->device);
  // A graph that captures this keeps the memory.
  return enqueue(stream, [kept = allocation.mapped()] {});
}

CUresult cuMemFree_v2(char* address) {
  ENTER();
  if (CUresult status = check_unsafe_call()) return status;
  return cuMemFreeAsync(address, nullptr);
}

CUresult cuMemFreeHost(char* address) { return cuMemFree_v2(address); }

CUresult cuMemcpyAsync(void* to, const void* from, size_t bytes, CUstream stream) {
  ENTER_CONTEXT();
  return enqueue(stream, [=] { memmove(to, from, bytes); });
}

#define COPY(direction)                                                                           \
  CUresult cuMemcpy##direction##Async_v2(void* to, const void* from, size_t bytes, CUstream on) { \
    return cuMemcpyAsync(to, from, bytes, on);                                                    \
  }                                                                                               \
  CUresult cuMemcpy##direction##_v2(void* to, const void* from, size_t bytes) {                   \
    return cuMemcpyAsync(to, from, bytes, nullptr);                                               \
  }
COPY(HtoD)
COPY(DtoH)
COPY(DtoD)

CUresult cuMemsetD8_v2(void* to, unsigned char value, size_t bytes) {
  ENTER_CONTEXT();
  return memset(to, value, bytes), CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, const int* attributes, int** values,
                                char* address) {
  ENTER();
  enum { kMemoryType = 2, kIsManaged = 8, kOrdinal = 9 };
  enum { kNoType, kHostType, kDeviceType };
  const Allocation* found = find(address);
  for (unsigned i = 0; i < count; ++i) {
    switch (attributes[i]) {
      case kMemoryType:
        *values[i] = !found ? kNoType : found->kind == Kind::kPinned ? kHostType : kDeviceType;
        break;
      case kIsManaged: *values[i] = found && found->kind == Kind::kManaged; break;
      case kOrdinal: *values[i] = found ? found->device : -2; break;
      default: return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

}  // extern "C"
