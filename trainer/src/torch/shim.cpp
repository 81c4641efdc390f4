// The parts of libtorch that tch does not reach. No vendor's header is included, so one object
// file serves CUDA and ROCm. Every function returns null, or an error that the caller frees.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <cstring>

namespace {

template <typename Body>
char *guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception &error) {
    return strdup(error.what());
  } catch (...) {
    return strdup("libtorch threw something that is no exception");
  }
}

// Sends large host allocations to the pool on the Rust side.
struct PooledAllocator final : c10::Allocator {
  static inline size_t threshold;
  static inline void *(*take)(size_t);
  static inline bool (*give_back)(void *);

  static void release(void *data) {
    if (!give_back(data)) c10::free_cpu(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void *data = bytes < threshold ? c10::alloc_cpu(bytes) : take(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data || bytes == 0, "out of memory: ", bytes, " more bytes were needed");
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// Attention over a few queries at a time, in fp32. The backward pass works the scores out again,
// so the whole matrix of them never exists.
struct ChunkedAttention : torch::autograd::Function<ChunkedAttention> {
  static double scale(const at::Tensor &query) { return 1 / std::sqrt(static_cast<double>(query.size(-1))); }

  static at::Tensor weights(const at::Tensor &query, const at::Tensor &key) {
    return query.mul(scale(query)).matmul(key.mT()).softmax(-1);
  }

  static at::Tensor forward(torch::autograd::AutogradContext *context, const at::Tensor &query,
                            const at::Tensor &key, const at::Tensor &value, int64_t chunk) {
    context->save_for_backward({query, key, value});
    context->saved_data["chunk"] = chunk;
    const auto k = key.to(at::kFloat), v = value.to(at::kFloat);
    auto output = at::empty_like(query);
    for (int64_t first = 0; first < query.size(-2); first += chunk) {
      const auto q = query.slice(-2, first, first + chunk).to(at::kFloat);
      output.slice(-2, first, first + chunk).copy_(weights(q, k).matmul(v));
    }
    return output;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext *context,
                                                 torch::autograd::variable_list gradients) {
    const auto saved = context->get_saved_variables();
    const auto chunk = context->saved_data["chunk"].toInt();
    const auto &query = saved[0];
    const auto k = saved[1].to(at::kFloat), v = saved[2].to(at::kFloat);
    auto d_query = at::empty_like(query), d_key = at::zeros_like(k), d_value = at::zeros_like(v);
    for (int64_t first = 0; first < query.size(-2); first += chunk) {
      const auto q = query.slice(-2, first, first + chunk).to(at::kFloat);
      const auto d_output = gradients[0].slice(-2, first, first + chunk).to(at::kFloat);
      const auto p = weights(q, k);
      d_value.add_(p.mT().matmul(d_output));
      auto d_scores = d_output.matmul(v.mT()).mul_(p);
      d_scores.addcmul_(p, d_scores.sum(-1, true), -1).mul_(scale(q));
      d_query.slice(-2, first, first + chunk).copy_(d_scores.matmul(k));
      d_key.add_(d_scores.mT().matmul(q));
    }
    return {d_query, d_key.to(query.scalar_type()), d_value.to(query.scalar_type()), at::Tensor()};
  }
};

}  // namespace

extern "C" {

struct GpuMemory {
  uint64_t free, total, allocated, peak_allocated, peak_reserved;
};

char *coord_use_host_pool(size_t threshold, void *(*take)(size_t), bool (*give_back)(void *)) {
  return guarded([&] {
    PooledAllocator::threshold = threshold;
    PooledAllocator::take = take;
    PooledAllocator::give_back = give_back;
    c10::SetCPUAllocator(new PooledAllocator(), 1);
  });
}

char *coord_forbid_tf32() {
  return guarded([] {
    at::globalContext().setAllowTF32CuDNN(false);
    at::globalContext().setAllowTF32CuBLAS(false);
  });
}

char *coord_set_gradient(const at::Tensor *leaf, const at::Tensor *gradient) {
  return guarded([&] { leaf->mutable_grad() = *gradient; });
}

char *coord_chunked_attention(const at::Tensor *query, const at::Tensor *key, const at::Tensor *value,
                              int64_t chunk, at::Tensor **output) {
  return guarded([&] { *output = new at::Tensor(ChunkedAttention::apply(*query, *key, *value, chunk)); });
}

char *coord_gpu_memory(GpuMemory *memory) {
  return guarded([&] {
    const auto [free, total] = at::accelerator::getMemoryInfo(0);
    const auto stats = at::accelerator::getDeviceStats(0);
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    *memory = {free, total, static_cast<uint64_t>(stats.allocated_bytes[all].current),
               static_cast<uint64_t>(stats.allocated_bytes[all].peak),
               static_cast<uint64_t>(stats.reserved_bytes[all].peak)};
  });
}

char *coord_gpu_is_idle(bool *is_idle) {
  return guarded([&] { *is_idle = at::accelerator::getCurrentStream(0).query(); });
}

char *coord_gpu_empty_cache(bool reset_peak) {
  return guarded([&] {
    at::accelerator::emptyCache();
    if (reset_peak) at::accelerator::resetPeakStats(0);
  });
}
}
