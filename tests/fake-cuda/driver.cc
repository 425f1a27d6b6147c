// The fake driver's devices and contexts.

#include "driver.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

std::recursive_mutex driver_lock;

namespace {

// A device, which is also its own primary context.
struct Device {
  int sm;
};

std::vector<Device> devices;
bool initialised, forked;
thread_local unsigned long calls;
thread_local std::vector<Device*> contexts;

int number(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

bool exists(int device) { return device >= 0 && size_t(device) < devices.size(); }

}  // namespace

bool begin_call() { return ++calls, initialised; }
int current_device() { return contexts.empty() ? -1 : contexts.back() - devices.data(); }
int device_sm(int device) { return devices[device].sm; }

void record(const char* format, ...) {
  static FILE* log = getenv("FAKE_CUDA_LOG") ? fopen(getenv("FAKE_CUDA_LOG"), "ae") : nullptr;
  if (!log) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log, format, arguments);
  va_end(arguments);
  fputc('\n', log), fflush(log);
}

extern "C" {

// For tests: the number of driver calls that this thread has made.
unsigned long fake_cuda_calls() { return calls; }

CUresult cuDriverGetVersion(int* version) {
  return *version = number("FAKE_CUDA_VERSION", 13000), CUDA_SUCCESS;
}

// The real NVRTC asks for this, and crashes if it is missing.
CUresult cuGetExportTable(const void**, const void*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorName(CUresult status, const char** out) {
#define NAME(name, number, description) \
  if (status == name) return *out = #name, CUDA_SUCCESS;
  STATUSES(NAME)
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char** out) {
#define DESCRIBE(name, number, description) \
  if (status == name) return *out = description, CUDA_SUCCESS;
  STATUSES(DESCRIBE)
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned) {
  std::lock_guard guard(driver_lock);
  if (forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (initialised) return CUDA_SUCCESS;
  record("init");
  const char* list = getenv("FAKE_CUDA_DEVICES") ? getenv("FAKE_CUDA_DEVICES") : "90";
  for (int sm, length; sscanf(list, "%d%n", &sm, &length) == 1;
       list += length + (list[length] == ','))
    devices.push_back({sm});
  if (devices.empty()) return CUDA_ERROR_NO_DEVICE;
  pthread_atfork(nullptr, nullptr, [] {
    new (&driver_lock) std::recursive_mutex;
    initialised = false, forked = true;
  });
  return initialised = true, CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER();
  return *count = devices.size(), CUDA_SUCCESS;
}

CUresult cuDeviceGet(int* device, int ordinal) {
  ENTER();
  return *device = ordinal, exists(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, int device) {
  ENTER();
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  return snprintf(name, length, "Fake GPU %d", device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, int attribute, int device) {
  ENTER();
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  enum { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kMemoryPools = 115, kClusters = 120 };
  switch (attribute) {
    case kMultiprocessors: return *value = 4, CUDA_SUCCESS;
    case kMajor: return *value = device_sm(device) / 10, CUDA_SUCCESS;
    case kMinor: return *value = device_sm(device) % 10, CUDA_SUCCESS;
    case kMemoryPools: return *value = number("FAKE_CUDA_MEMORY_POOLS", 1), CUDA_SUCCESS;
    case kClusters: return *value = 0, CUDA_SUCCESS;  // So the kernels that need them are not used.
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(Device** context, int device) {
  ENTER();
  if (!exists(device)) return CUDA_ERROR_INVALID_DEVICE;
  record("context device=%d", device);
  return *context = &devices[device], CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(Device** context) {
  ENTER();
  return *context = contexts.empty() ? nullptr : contexts.back(), CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(int* device) {
  ENTER_CONTEXT();
  return *device = current_device(), CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(Device* context) {
  ENTER();
  if (!contexts.empty()) contexts.pop_back();
  if (context) contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(Device* context) {
  ENTER();
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  return contexts.push_back(context), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(Device** context) {
  ENTER_CONTEXT();
  if (context) *context = contexts.back();
  return contexts.pop_back(), CUDA_SUCCESS;
}

}  // extern "C"
