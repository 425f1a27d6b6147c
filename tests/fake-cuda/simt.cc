// Runs the threads of a block as fibers.
//
// A lane runs until it needs its warp, and a warp until it needs its block. Odd blocks take lanes
// and warps in reverse order. So a missing __syncwarp or __syncthreads gives wrong results.

#include "simt.h"

#include <fenv.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
namespace {

constexpr unsigned kLanes = 32, kMaxThreads = 1024, kStackBytes = 256 << 10;

enum class State { kReady, kAtExchange, kAtBarrier, kExited };
const char* const kStateNames[] = {"is ready", "waits for its warp", "waits for its block",
                                   "has exited"};

// GCC's built-in jump buffer: cheap, because it leaves the signal mask alone.
using Continuation = void* [5];

struct Fiber {
  Continuation continuation;
  bool started;
  State state;
  int line;
  unsigned long long value;
};

Fiber fibers[kMaxThreads];
Continuation scheduler;
const Kernel* running_kernel;
const void* running_argument;
unsigned running_flag;
bool released;
unsigned long long exchanged[kLanes];
int votes;

[[gnu::noinline]] void jump(Continuation to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void suspend(State state, int line, unsigned long long value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state, fiber.line = line, fiber.value = value;
  if (!__builtin_setjmp(fiber.continuation)) jump(scheduler);
}

void serve_forever() {
  for (;;) {
    running_kernel->run_thread(running_argument, running_flag);
    suspend(State::kExited, 0, 0);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(kStackBytes), context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve_forever, 0);
  fiber.started = true;
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  fibers[thread].started ? jump(fibers[thread].continuation) : start(fibers[thread]);
}

unsigned in_order(unsigned step, unsigned count) {
  return blockIdx.x % 2 ? count - 1 - step : step;
}

// Faults unless `fiber` waits at the same place as `leader`.
void require_together(const Fiber& leader, const Fiber& fiber) {
  if (fiber.state == leader.state && fiber.line == leader.line) return;
  threadIdx.x = &leader - fibers;
  fault("divergence: it %s at line %d, but thread %td %s (line %d)", kStateNames[int(leader.state)],
        leader.line, &fiber - fibers, kStateNames[int(fiber.state)], fiber.line);
}

// Runs a warp until each lane has exited or waits for the block.
void run_warp(unsigned first) {
  Fiber* lanes = fibers + first;
  for (;;) {
    const Fiber* leader = nullptr;
    for (unsigned step = 0; step < kLanes; ++step) {
      unsigned lane = in_order(step, kLanes);
      if (lanes[lane].state != State::kExited) resume(first + lane);
      if (lanes[lane].state == State::kAtExchange) leader = &lanes[lane];
    }
    if (!leader) return;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      require_together(*leader, lanes[lane]);
      exchanged[lane] = lanes[lane].value;
    }
  }
}

void run_block() {
  unsigned warps = (blockDim.x + kLanes - 1) / kLanes;
  for (unsigned thread = 0; thread < warps * kLanes; ++thread)
    fibers[thread].state = thread < blockDim.x ? State::kReady : State::kExited;
  for (;;) {
    for (unsigned step = 0; step < warps; ++step) run_warp(in_order(step, warps) * kLanes);
    const Fiber* leader = nullptr;
    votes = 0;
    for (const Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber) {
      if (fiber->state == State::kExited) continue;
      require_together(leader ? *leader : *fiber, *fiber);
      leader = fiber, votes += fiber->value;
    }
    if (!leader) return;
  }
}

void on_bad_access(int, siginfo_t* info, void*) { fault("illegal access at %p", info->si_addr); }

}  // namespace

const unsigned long long* exchange(unsigned mask, unsigned long long value, int line) {
  if (mask != ~0u) fault("line %d: only full masks are emulated, not %08x", line, mask);
  suspend(State::kAtExchange, line, value);
  return exchanged;
}

int barrier(bool vote, int line) {
  suspend(State::kAtBarrier, line, vote);
  return votes;
}

void release_successor() { released = true; }

bool is_faulty(const char* instruction) {
  static const char* planted = getenv("FAKE_CUDA_FAULT");
  return planted && strcmp(planted, instruction) == 0;
}

void fault(const char* format, ...) {
  fprintf(stderr, "fake CUDA: block %u of %u, thread %u: ", blockIdx.x, gridDim.x, threadIdx.x);
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  abort();
}

bool run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, const void* argument,
              unsigned flag, void* shared_memory, unsigned long shared_bytes) {
  // A GPU does not inherit the caller's rounding or flush-to-zero.
  fenv_t callers;
  fegetenv(&callers), fesetenv(FE_DFL_ENV);
  struct sigaction report = {}, previous;
  report.sa_sigaction = on_bad_access, report.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &report, &previous);

  running_kernel = &kernel, running_argument = argument, running_flag = flag, released = false;
  gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared_memory, 0x7B, shared_bytes);  // Large and finite in every float type.
    run_block();
  }

  sigaction(SIGSEGV, &previous, nullptr);
  fesetenv(&callers);
  return released;
}

// Kernels are built with GCC's checks of alignment and array bounds, which report here.
struct SourceLocation {
  const char* file;
  unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* where, void* address) {
  auto* at = static_cast<SourceLocation*>(where);
  fault("%s:%u: misaligned access at %p", at->file, at->line, address);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* where, void* index) {
  auto* at = static_cast<SourceLocation*>(where);
  fault("%s:%u: index %ld is out of bounds", at->file, at->line, reinterpret_cast<long>(index));
}

}  // namespace simt
