// The fake driver's kernels. One from the fake NVRTC is run; a real one is only checked and logged.

#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "driver.h"
#include "simt.h"

namespace {

constexpr size_t kMostStaticSharedBytes = 48 << 10, kMostArgumentBytes = 4096;

// A library, which is also its one kernel.
struct Module {
  int sm = 0;  // Negative for PTX.
  void* object = nullptr;
  const simt::Kernel* emulated = nullptr;
  size_t shared_bytes = 0, most_dynamic_shared_bytes = 0;

  bool runs_on(int device) const {
    return sm < 0 ? -sm <= device_sm(device) : sm == device_sm(device);
  }

  void run(unsigned blocks, unsigned threads, const void* argument, unsigned flag) const {
    void* shared_memory = nullptr;
    emulated->touch_shared_memory();
    dlinfo(object, RTLD_DI_TLS_DATA, &shared_memory);
    bool released =
        simt::run_grid(*emulated, blocks, threads, argument, flag, shared_memory, shared_bytes);
    record("ran released=%d", released);
  }
};

struct LaunchConfig {
  dim3 grid, block;
  unsigned dynamic_shared_bytes;
  CUstream stream;
  const int* attributes;
  unsigned attribute_count;
};

bool load_shared_object(Module& module, const char* image, const Elf64_Ehdr& header) {
  // The loader knows an object by its path, so each gets a new one.
  static int count;
  std::string path = P_tmpdir "/fake-cuda-" + std::to_string(count++) + "-XXXXXX";
  int file = mkstemp(path.data());
  ssize_t bytes = header.e_shoff + header.e_shnum * header.e_shentsize;
  if (file < 0 || write(file, image, bytes) != bytes) return false;
  module.object = dlopen(path.c_str(), RTLD_NOW);
  close(file), unlink(path.c_str());
  if (!module.object) return fprintf(stderr, "fake CUDA: %s\n", dlerror()), false;
  module.emulated = static_cast<simt::Kernel*>(dlsym(module.object, "simt_kernel"));
  module.sm = module.emulated->sm;
  auto* segments = reinterpret_cast<const Elf64_Phdr*>(image + header.e_phoff);
  for (int i = 0; i < header.e_phnum; ++i)
    if (segments[i].p_type == PT_TLS) module.shared_bytes = segments[i].p_memsz;
  return module.shared_bytes <= kMostStaticSharedBytes + 256 &&  // The anchor and its padding.
         module.emulated->argument_bytes <= kMostArgumentBytes;
}

bool load(Module& module, const char* image) {
  if (strncmp(image, ELFMAG, SELFMAG) != 0) {
    const char* target = strstr(image, ".target sm_");
    return target && (module.sm = -atoi(strchr(target, '_') + 1));
  }
  auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  if (header.e_machine != EM_CUDA) return load_shared_object(module, image, header);
  // Version 8 of the cubin format moved the architecture to the second byte of the flags.
  module.sm = header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF;
  return true;
}

}  // namespace

extern "C" {

CUresult cuLibraryLoadData(Module** out, const char* image, void*, void*, unsigned, void*, void*,
                           unsigned) {
  ENTER();
  if (CUresult status = check_unsafe_call()) return status;
  Module module;
  if (!load(module, image)) return CUDA_ERROR_INVALID_IMAGE;
  record("load code=%s_%d", module.sm < 0 ? "compute" : "sm", abs(module.sm));
  return *out = new Module(module), CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(Module** kernel, Module* module, const char* name) {
  ENTER();
  if (module->emulated && strcmp(name, module->emulated->name) != 0) return CUDA_ERROR_NOT_FOUND;
  return *kernel = module, CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(int attribute, int bytes, Module* kernel, int device) {
  ENTER();
  constexpr int kMostDynamicSharedBytes = 8;
  int sm = device_sm(device), kib = sm == 80 || sm == 87 ? 163 : sm >= 90 && sm < 120 ? 227 : 99;
  if (attribute != kMostDynamicSharedBytes || bytes > kib << 10) return CUDA_ERROR_INVALID_VALUE;
  return kernel->most_dynamic_shared_bytes = bytes, CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled() { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuKernelGetFunction(Module** function, Module* kernel) {
  ENTER_CONTEXT();
  return *function = kernel,
         kernel->runs_on(current_device()) ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult cuLaunchKernelEx(const LaunchConfig* config, Module* kernel, char** parameters, void**) {
  ENTER_CONTEXT();
  constexpr int kDependentLaunch = 6;
  int device = current_device();
  unsigned blocks = config->grid.x, threads = config->block.x;
  bool dependent = config->attribute_count > 0 && config->attributes[0] == kDependentLaunch;
  if (!kernel->runs_on(device)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > 1024)
    return CUDA_ERROR_INVALID_VALUE;
  if (config->dynamic_shared_bytes > kernel->most_dynamic_shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  if (dependent && device_sm(device) < 90) return CUDA_ERROR_NOT_SUPPORTED;
  record("launch device=%d code=%s_%d stream=%zu dependent=%d blocks=%u threads=%u", device,
         kernel->sm < 0 ? "compute" : "sm", abs(kernel->sm), size_t(config->stream), dependent,
         blocks, threads);
  if (!kernel->emulated) return CUDA_SUCCESS;

  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> argument(kernel->emulated->argument_bytes / sizeof(Line) + 1);
  memcpy(argument.data(), parameters[0], kernel->emulated->argument_bytes);
  unsigned flag = kernel->emulated->has_flag ? *reinterpret_cast<unsigned*>(parameters[1]) : 0;
  return enqueue(config->stream, [=] { kernel->run(blocks, threads, argument.data(), flag); });
}

}  // extern "C"
