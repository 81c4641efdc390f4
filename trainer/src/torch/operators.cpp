// Operations that tch cannot express or does not expose. They are built from libtorch's own kernels.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cmath>

#include "guarded.h"
#include "onednn.h"

namespace {

// Attention over one chunk of queries at a time, in fp32. The backward pass recomputes the scores, so the full
// attention matrix is never materialized.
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

// `to = keep * to + scale * a b`, for matrices or batches of them.
void multiply_into(const at::Tensor &to, double keep, double scale, const at::Tensor &a, const at::Tensor &b) {
  if (to.dim() == 2) {
    to.addmm_(a, b, keep, scale);
  } else {
    to.baddbmm_(a, b, keep, scale);
  }
}

// A Rust closure that turns the gradient of a frozen layer's output into that of its input.
struct Callback {
  void *closure;
  // Returns false if it failed. The Rust side keeps the error.
  bool (*call)(void *closure, const at::Tensor *gradient, at::Tensor *result);
  void (*release)(void *closure);
};

using InputGradient = std::function<at::Tensor(const at::Tensor &)>;

// Takes ownership of the closure.
InputGradient adopt(const Callback *callback) {
  if (!callback) return nullptr;
  return [closure = std::shared_ptr<void>(callback->closure, callback->release), call = callback->call](const at::Tensor &gradient) {
    at::Tensor result;
    TORCH_CHECK(call(closure.get(), &gradient, &result), "a frozen layer's backward pass failed");
    return result;
  };
}

// A layer whose weight autograd must not keep.
struct FrozenLayer final : torch::autograd::Node {
  InputGradient input_gradient;

  torch::autograd::variable_list apply(torch::autograd::variable_list &&gradients) override {
    return {gradients[0].defined() ? input_gradient(gradients[0]) : at::Tensor()};
  }

  void release_variables() override { input_gradient = nullptr; }
};

// A frozen linear layer with its LoRA adapters. The factors are not inputs of the autograd graph: the backward pass
// accumulates their gradients directly in the flat gradient buffer.
struct LoraLinear final : torch::autograd::Node {
  torch::autograd::SavedVariable saved_rows;
  InputGradient frozen_gradient;
  at::Tensor down, up, down_grad, up_grad, mask, hidden;
  double scale;

  // Views concatenated columns as a batch with one matrix per adapter.
  at::Tensor by_adapter(const at::Tensor &columns) const {
    if (up.dim() == 2) return columns;
    const auto width = columns.size(1) / up.size(0), step = columns.stride(1);
    return columns.as_strided({up.size(0), columns.size(0), width}, {width * step, columns.stride(0), step});
  }

  at::Tensor forward(const at::Tensor &rows, const at::Tensor &weight, const at::Tensor *bias) {
    at::AutoDispatchBelowADInplaceOrView no_graph;
    up = up.to(rows.scalar_type());
    down = down.to(rows.scalar_type()).flatten(0, -2);
    hidden = rows.mm(down.t());
    if (mask.defined()) hidden.mul_(mask);
    auto output = onednn::is_faster(rows, weight) ? onednn::linear(rows, weight, bias)
                  : bias                          ? bias->addmm(rows, weight.t())
                                                  : rows.mm(weight.t());
    multiply_into(by_adapter(output), 1, scale, by_adapter(hidden), up.transpose(-1, -2));
    return output;
  }

  static void accumulate(const at::Tensor &grad, double scale, const at::Tensor &a, const at::Tensor &b) {
    if (grad.scalar_type() == a.scalar_type() && grad.dim() == a.dim()) return multiply_into(grad, 1, scale, a, b);
    grad.add_((a.dim() == 2 ? a.mm(b) : a.bmm(b)).view(grad.sizes()), scale);
  }

  torch::autograd::variable_list apply(torch::autograd::variable_list &&gradients) override {
    if (!gradients[0].defined()) return {at::Tensor()};
    const auto rows = saved_rows.unpack();
    at::AutoDispatchBelowADInplaceOrView no_graph;
    const auto d_outputs = by_adapter(gradients[0]), d_hidden = at::empty_like(hidden);
    multiply_into(by_adapter(d_hidden), 0, scale, d_outputs, up);
    if (mask.defined()) d_hidden.mul_(mask);
    accumulate(up_grad, scale, d_outputs.transpose(-1, -2), by_adapter(hidden));
    accumulate(down_grad, 1, d_hidden.t(), rows);
    if (!task_should_compute_output(0)) return {at::Tensor()};
    return {frozen_gradient(gradients[0]).addmm_(d_hidden, down)};
  }

  void release_variables() override {
    saved_rows.reset_data();
    frozen_gradient = nullptr;
    for (auto *held : {&down, &up, &mask, &hidden}) held->reset();
  }
};

}  // namespace

extern "C" {

char *coord_chunked_attention(const at::Tensor *const inputs[3], int64_t chunk, at::Tensor **output) {
  return guarded(
      [&] { *output = new at::Tensor(ChunkedAttention::apply(*inputs[0], *inputs[1], *inputs[2], chunk)); });
}

struct LoraLinearArgs {
  const at::Tensor *rows, *weight, *bias, *down, *up, *down_grad, *up_grad, *mask;
};

char *coord_lora_linear(const LoraLinearArgs *args, const Callback *frozen_gradient, double scale, at::Tensor **output) {
  return guarded([&] {
    const std::shared_ptr<LoraLinear> node(new LoraLinear(), torch::autograd::deleteNode);
    node->frozen_gradient = adopt(frozen_gradient);
    if (!frozen_gradient) {
      node->frozen_gradient = [weight = *args->weight](const at::Tensor &gradient) {
        return onednn::is_faster(gradient, weight) ? onednn::linear(gradient, weight.t()) : gradient.mm(weight);
      };
    }
    node->down = *args->down;
    node->up = *args->up;
    // Adjacent `down` factors are one matrix, so their gradients take one matmul.
    node->down_grad = args->down_grad->is_contiguous() ? args->down_grad->flatten(0, -2) : *args->down_grad;
    node->up_grad = *args->up_grad;
    node->scale = scale;
    if (args->mask) node->mask = *args->mask;
    auto projected = node->forward(*args->rows, *args->weight, args->bias);
    if (at::GradMode::is_enabled()) {
      node->saved_rows = torch::autograd::SavedVariable(*args->rows, false);
      node->set_next_edges(torch::autograd::collect_next_edges(*args->rows));
      torch::autograd::set_history(projected, node);
    }
    *output = new at::Tensor(std::move(projected));
  });
}

char *coord_set_input_gradient(const at::Tensor *output, const at::Tensor *input, const Callback *callback) {
  return guarded([&] {
    auto input_gradient = adopt(callback);
    if (!at::GradMode::is_enabled()) return;
    const std::shared_ptr<FrozenLayer> node(new FrozenLayer(), torch::autograd::deleteNode);
    node->input_gradient = std::move(input_gradient);
    node->set_next_edges(torch::autograd::collect_next_edges(*input));
    torch::autograd::set_history(*output, node);
  });
}

void coord_assign(at::Tensor *to, const at::Tensor *from) { *to = *from; }

char *coord_convolution_gradient(bool of_weight, const at::Tensor *const args[3], int64_t stride, int64_t padding, at::Tensor **output) {
  return guarded([&] {
    const auto gradients = at::convolution_backward(*args[0], *args[1], *args[2], std::nullopt, {stride, stride}, {padding, padding},
                                                    {1, 1}, /*transposed=*/false, {0, 0}, /*groups=*/1, {!of_weight, of_weight, false});
    *output = new at::Tensor(of_weight ? std::get<1>(gradients) : std::get<0>(gradients));
  });
}

char *coord_upload(const at::Tensor *tensor, at::Tensor **output) {
  return guarded([&] {
    const auto options = tensor->options().device(at::Device(at::kCUDA, 0));
    *output = new at::Tensor(tensor->contiguous().pin_memory().to(options, /*non_blocking=*/true));
  });
}

char *coord_pinned_empty(const at::Tensor *like, int64_t length, at::Tensor **output) {
  return guarded([&] { *output = new at::Tensor(at::empty({length}, like->options().pinned_memory(true))); });
}

char *coord_decay_and_subtract(const at::Tensor *const *args, double keep, const at::Tensor *changes, double scale) {
  return guarded([&] {
    const auto rows = changes->unbind();
    std::vector<at::Tensor> tensors;
    for (size_t at = 0; at < rows.size(); at++) tensors.push_back(*args[at]);
    if (keep != 1) at::_foreach_mul_(tensors, keep);
    at::_foreach_add_(tensors, rows, -scale);
  });
}

struct AdamWSettings {
  double rate, betas[2], weight_decay, eps;
};

char *coord_adamw(const at::Tensor *const tensors[5], const AdamWSettings *settings) {
  return guarded([&] {
    at::_fused_adamw_({*tensors[0]}, {*tensors[1]}, {*tensors[2]}, {*tensors[3]}, {}, {*tensors[4]},
                      settings->rate, settings->betas[0], settings->betas[1], settings->weight_decay,
                      settings->eps, /*amsgrad=*/false, /*maximize=*/false);
  });
}
}
