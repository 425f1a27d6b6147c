// The library in a program that forks, waits for signals, or races on a handle.

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "tensors.h"

void make_each_kind_of_handle() {
  nvte_destroy_tensor(nvte_create_tensor(kMxfp8.mode));
  nvte_destroy_grouped_tensor(nvte_create_grouped_tensor(kMxfp8.mode, 1, shape_of({1, 1})));
  nvte_destroy_quantization_config(nvte_create_quantization_config());
}

TEST(a_child_makes_handles_whatever_other_threads_were_doing) {
  std::atomic<bool> done{false};
  std::thread other([&] {
    while (!done) make_each_kind_of_handle();
  });
  for (int turn = 0; turn < 500; ++turn) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);  // Ends a child that hangs.
      make_each_kind_of_handle();
      _exit(0);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
  done = true;
  other.join();
}

TEST(of_two_threads_that_destroy_a_handle_one_succeeds) {
  std::vector<NVTETensor> shared(50000);
  nvte_create_tensors(kMxfp8.mode, shared.data(), shared.size());
  std::atomic<size_t> destroyed{0};
  const auto race = [&] {
    // Each new tensor reuses an entry, which the other thread's late call must leave alone.
    std::vector<NVTETensor> mine;
    for (NVTETensor tensor : shared) {
      destroyed += mxcast_destroy_tensor(tensor) == MXCAST_OK;
      mine.push_back(nvte_create_tensor(kMxfp8.mode));
    }
    nvte_destroy_tensors(mine.data(), mine.size());
  };
  std::thread other(race);
  race();
  other.join();
  CHECK(destroyed == shared.size());
}

size_t threads_of_this_process() {
  std::ifstream status("/proc/self/status");
  std::string word;
  size_t count = 0;
  while (status >> word && word != "Threads:") continue;
  status >> count;
  return count;
}

TEST(a_blocked_signal_waits_for_the_program) {
  sigset_t term, mask;
  sigemptyset(&term);
  sigaddset(&term, SIGTERM);
  cast(values(2048, 1024), kMxfp8);
  CHECK(threads_of_this_process() == 3);

  CHECK(pthread_sigmask(SIG_BLOCK, &term, &mask) == 0 && !sigismember(&mask, SIGTERM));
  kill(getpid(), SIGTERM);
  int received = 0;
  CHECK(sigwait(&term, &received) == 0 && received == SIGTERM);
}
