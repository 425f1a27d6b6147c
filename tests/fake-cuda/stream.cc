// The fake driver's streams and graphs. Work is done as it is queued, unless it is captured.

#include <map>
#include <vector>

#include "driver.h"

namespace {

using Graph = std::vector<std::function<void()>>;

struct Capture {
  Graph graph;
  bool spoiled = false;
};

constexpr int kRelaxedMode = 2;

std::map<CUstream, Capture> captures;
thread_local int capture_mode;

}  // namespace

CUresult enqueue(CUstream stream, std::function<void()> work) {
  auto capture = captures.find(stream);
  if (capture == captures.end()) return work(), CUDA_SUCCESS;
  if (capture->second.spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return capture->second.graph.push_back(std::move(work)), CUDA_SUCCESS;
}

CUresult check_unsafe_call() {
  if (captures.empty() || capture_mode == kRelaxedMode) return CUDA_SUCCESS;
  for (auto& [stream, capture] : captures) capture.spoiled = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

extern "C" {

// Any other value will do as a stream too.
CUresult cuStreamCreate(CUstream* stream, unsigned) {
  ENTER_CONTEXT();
  return *stream = new char, CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return delete static_cast<char*>(stream), CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_CONTEXT();
  record("synchronize device=%d", current_device());
  if (!captures.count(stream)) return check_unsafe_call();
  return captures[stream].spoiled = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuCtxSynchronize() {
  ENTER_CONTEXT();
  return check_unsafe_call();
}

CUresult cuThreadExchangeStreamCaptureMode(int* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

// Every capture is in the global mode, the strictest.
CUresult cuStreamBeginCapture_v2(CUstream stream, int) {
  ENTER_CONTEXT();
  return stream && captures.try_emplace(stream).second ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamIsCapturing(CUstream stream, int* state) {
  ENTER_CONTEXT();
  return *state = captures.count(stream) ? 1 + captures[stream].spoiled : 0, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, Graph** graph) {
  ENTER_CONTEXT();
  auto capture = captures.extract(stream);
  if (!capture) return CUDA_ERROR_INVALID_VALUE;
  if (capture.mapped().spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return *graph = new Graph(std::move(capture.mapped().graph)), CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  return *executable = new Graph(*graph), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(Graph* graph, CUstream) {
  ENTER_CONTEXT();
  for (auto& work : *graph) work();
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(Graph* graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(Graph* graph) { return delete graph, CUDA_SUCCESS; }

}  // extern "C"
