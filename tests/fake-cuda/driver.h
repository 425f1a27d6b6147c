// What the parts of the fake driver share.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <functional>
#include <mutex>

// The driver's status codes: name, number and description.
#define STATUSES(X)                                                             \
  X(CUDA_SUCCESS, 0, "no error")                                                \
  X(CUDA_ERROR_INVALID_VALUE, 1, "invalid argument")                            \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2, "out of memory")                               \
  X(CUDA_ERROR_NOT_INITIALIZED, 3, "initialization error")                      \
  X(CUDA_ERROR_NO_DEVICE, 100, "no device")                                     \
  X(CUDA_ERROR_INVALID_DEVICE, 101, "invalid device ordinal")                   \
  X(CUDA_ERROR_INVALID_IMAGE, 200, "invalid image")                             \
  X(CUDA_ERROR_INVALID_CONTEXT, 201, "invalid context")                         \
  X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209, "the image is for another GPU")          \
  X(CUDA_ERROR_NOT_FOUND, 500, "no such symbol")                                \
  X(CUDA_ERROR_NOT_SUPPORTED, 801, "not supported")                             \
  X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900, "not allowed during a capture") \
  X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901, "the capture has failed")

#define DECLARE_STATUS(name, number, description) name = number,
enum CUresult { STATUSES(DECLARE_STATUS) };

using CUstream = void*;

// Opens an entry point: takes the driver's lock, counts the call, and fails before `cuInit`.
#define ENTER()                       \
  std::lock_guard guard(driver_lock); \
  if (!begin_call()) return CUDA_ERROR_NOT_INITIALIZED

// The same, for an entry point that needs a current context.
#define ENTER_CONTEXT() \
  ENTER();              \
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT

extern std::recursive_mutex driver_lock;

bool begin_call();

// The ordinal of this thread's device, or -1.
int current_device();

int device_sm(int device);

// Appends a line to the file that FAKE_CUDA_LOG names.
void record(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Does `work` now or, if `stream` is capturing, whenever its graph is launched.
CUresult enqueue(CUstream stream, std::function<void()> work);

// Fails, and spoils the captures, if a call that allocates or waits is not allowed now.
CUresult check_unsafe_call();
