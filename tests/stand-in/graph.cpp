// Graphs, under the names of libtorch's at::cuda::CUDAGraph. A graph holds only addresses, as a real one does, so a
// replay sees whatever is there by then.

#include <c10/util/ScopeExit.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "card.h"

enum cudaStreamCaptureMode : int {};
enum hipStreamCaptureMode : int {};

namespace stand_in {
namespace {

struct Graph {
  uint64_t pool = 0;
  c10::StreamId stream = 0;
  std::vector<std::function<void()>> operations;
  // The blocks outside the pool that it uses.
  std::set<const void *> blocks;
  // During the capture, what those that it writes held before.
  std::map<const void *, std::string> saved;
  std::string refusal;
  bool is_complete = false, is_stale = false;
};

std::mutex mutex;
// Never destroyed, since tensors may outlive static objects.
auto &graphs = *new std::set<Graph *>();
thread_local Graph *capturing;
thread_local bool replaying;

void begin(Graph &graph, c10::MempoolId_t pool) {
  TORCH_CHECK(!lacks("graphs"), "CUDA error: operation not supported");
  TORCH_CHECK(current_stream() != 0, "CUDA graphs must be captured on a non-default stream");
  TORCH_CHECK(!capturing && !graph.pool && pool.first == 0 && pool.second != 0, "the stand-in card cannot capture that");
  graph.pool = pool.second, graph.stream = current_stream();
  hold_pool(graph.pool);
  allocate_from(graph.pool);
  capturing = &graph;
}

}  // namespace

bool is_capturing() { return capturing; }
bool is_replaying() { return replaying; }

void refuse_in_capture(std::string_view what) {
  if (!capturing) return;
  capturing->refusal = c10::str("CUDA error: operation not permitted when stream is capturing: ", what);
  C10_THROW_ERROR(Error, capturing->refusal);
}

void record(std::function<void()> operation) {
  if (current_stream() != capturing->stream) refuse_in_capture("a kernel in another stream");
  if (!skips_arithmetic()) capturing->operations.push_back(std::move(operation));
}

void note_captured_use(const void *block, size_t bytes, bool is_write) {
  if (is_in_pool(block)) return;
  const std::lock_guard lock(mutex);
  capturing->blocks.insert(block);
  if (is_write && !skips_arithmetic()) capturing->saved.try_emplace(block, static_cast<char *>(host_address(block)), bytes);
}

void note_freed(const void *block) {
  const std::lock_guard lock(mutex);
  for (auto *graph : graphs) graph->is_stale |= graph->blocks.count(block), graph->saved.erase(block);
}

}  // namespace stand_in

namespace at::cuda {

using namespace stand_in;

struct CUDAGraph {
  Graph *graph = new Graph();

  CUDAGraph(bool keep_graph);
  ~CUDAGraph();
  void capture_begin(c10::MempoolId_t pool, cudaStreamCaptureMode);
  void capture_begin(c10::MempoolId_t pool, hipStreamCaptureMode);
  void capture_end();
  void replay();
};

CUDAGraph::CUDAGraph(bool) {
  const std::lock_guard lock(mutex);
  graphs.insert(graph);
}

CUDAGraph::~CUDAGraph() {
  if (graph->pool) release_pool(graph->pool);
  std::unique_lock lock(mutex);
  graphs.erase(graph);
  lock.unlock();
  delete graph;
}

void CUDAGraph::capture_begin(c10::MempoolId_t pool, cudaStreamCaptureMode) {
  TORCH_CHECK(!is_amd(), "ROCm's libtorch has no such function");
  begin(*graph, pool);
}

void CUDAGraph::capture_begin(c10::MempoolId_t pool, hipStreamCaptureMode) {
  TORCH_CHECK(is_amd(), "CUDA's libtorch has no such function");
  begin(*graph, pool);
}

void CUDAGraph::capture_end() {
  TORCH_CHECK(capturing == graph && current_stream() == graph->stream, "Capture must end on the same stream it began on.");
  capturing = nullptr;
  allocate_from(0);
  poison_pool(graph->pool);
  const std::lock_guard lock(mutex);
  for (const auto &[block, bytes] : std::exchange(graph->saved, {})) memcpy(host_address(block), bytes.data(), bytes.size());
  TORCH_CHECK(graph->refusal.empty(), graph->refusal);
  auto &operations = graph->operations;
  if (lacks("correct-graphs")) operations.erase(operations.begin() + operations.size() * 3 / 4, operations.end() - 1);
  graph->is_complete = true;
}

void CUDAGraph::replay() {
  TORCH_CHECK(graph->is_complete, "Called CUDAGraph::replay without a preceding successful capture.");
  refuse_in_capture("a replay");
  if (graph->is_stale) fail_for_good("a graph uses memory that has been freed");
  launch("graph");
  replaying = true;
  const auto ended = c10::make_scope_exit([] { replaying = false; });
  for (const auto &operation : graph->operations) operation();
}

}  // namespace at::cuda
