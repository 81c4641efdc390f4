#include "onednn.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cpu/Utils.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "guarded.h"

namespace {

bool suits(const at::Tensor &tensor) {
  static const bool is_amd_with_avx512 = [] {
    auto cpu = at::cpu::get_cpu_capabilities();
    return cpu["avx512_f"].isBool() && cpu["avx512_f"].toBool() && cpu["cpu_name"].toStringRef().find("AMD") != std::string::npos;
  }();
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && is_amd_with_avx512;
}

// Attention for one head and one chunk of queries at a time. The backward pass recomputes the scores.
struct Attention : torch::autograd::Function<Attention> {
  // A chunk's scores stay within 8 MiB.
  static int64_t chunk(const at::Tensor &key) { return std::clamp<int64_t>((2 << 20) / key.size(-2), 1, 512); }

  static double scale(const at::Tensor &query) { return 1 / std::sqrt(static_cast<double>(query.size(-1))); }

  static at::Tensor forward(torch::autograd::AutogradContext *context, const at::Tensor &query, const at::Tensor &key,
                            const at::Tensor &value) {
    context->save_for_backward({query, key, value});
    auto output = at::empty_like(query);
    for (int64_t at = 0; at < query.size(0) * query.size(1); at++) {
      const auto head = [&](const at::Tensor &all) { return all[at / query.size(1)][at % query.size(1)]; };
      const auto k = head(key).contiguous(), v = head(value).contiguous();
      for (int64_t first = 0; first < query.size(2); first += chunk(key)) {
        const auto rows = [&](const at::Tensor &all) { return head(all).slice(0, first, first + chunk(key)); };
        rows(output).copy_(onednn::linear(onednn::linear(rows(query).mul(scale(query)), k).softmax(-1), v.t()));
      }
    }
    return output;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext *context,
                                                 torch::autograd::variable_list gradients) {
    const auto saved = context->get_saved_variables();
    const auto &query = saved[0], &key = saved[1], &value = saved[2];
    auto d_query = at::empty_like(query), d_key = at::empty_like(key), d_value = at::empty_like(value);
    for (int64_t at = 0; at < query.size(0) * query.size(1); at++) {
      const auto head = [&](const at::Tensor &all) { return all[at / query.size(1)][at % query.size(1)]; };
      const auto k = head(key).contiguous(), v = head(value).contiguous();
      // These two are transposed, since only a product's weight can be a transposed view.
      auto d_k = at::zeros({k.size(1), k.size(0)}, k.options()), d_v = at::zeros({v.size(1), v.size(0)}, v.options());
      for (int64_t first = 0; first < query.size(2); first += chunk(key)) {
        const auto rows = [&](const at::Tensor &all) { return head(all).slice(0, first, first + chunk(key)); };
        const auto q = rows(query).mul(scale(query)), d_output = rows(gradients[0]);
        const auto p = onednn::linear(q, k).softmax(-1);
        const auto d_scores = at::_softmax_backward_data(onednn::linear(d_output, v), p, -1, at::kFloat);
        d_v.add_(onednn::linear(d_output.t(), p.t()));
        d_k.add_(onednn::linear(q.t(), d_scores.t()));
        rows(d_query).copy_(onednn::linear(d_scores, k.t()).mul_(scale(query)));
      }
      head(d_key).copy_(d_k.t());
      head(d_value).copy_(d_v.t());
    }
    return {d_query, d_key, d_value};
  }
};

}  // namespace

// For smaller matrices, oneDNN's time to choose a kernel outweighs the gain.
bool onednn::is_faster(const at::Tensor &rows, const at::Tensor &weight) {
  return rows.dim() == 2 && rows.size(0) >= 16 && std::min(weight.size(0), weight.size(1)) >= 256 && weight.is_contiguous() && suits(rows);
}

// This operator, which torch.compile uses, is libtorch's only fp32 product of ordinary tensors through oneDNN.
at::Tensor onednn::linear(const at::Tensor &rows, const at::Tensor &weight, const at::Tensor *bias) {
  static const auto product = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  at::AutoDispatchBelowADInplaceOrView no_graph;
  const c10::List<std::optional<at::Scalar>> no_scalars;
  torch::jit::Stack stack{rows, weight, bias ? c10::IValue(*bias) : c10::IValue(), "none", no_scalars, ""};
  product.callBoxed(stack);
  return std::move(stack.back()).toTensor();
}

extern "C" {

char *coord_onednn_is_faster(const at::Tensor *rows, const at::Tensor *weight, bool *answer) {
  return guarded([&] { *answer = weight ? onednn::is_faster(*rows, *weight) : suits(*rows); });
}

char *coord_onednn_linear(const at::Tensor *const args[3], at::Tensor **output) {
  return guarded([&] { *output = new at::Tensor(onednn::linear(*args[0], *args[1], args[2])); });
}

char *coord_onednn_attention(const at::Tensor *const inputs[3], at::Tensor **output) {
  return guarded([&] { *output = new at::Tensor(Attention::apply(*inputs[0], *inputs[1], *inputs[2])); });
}
}
