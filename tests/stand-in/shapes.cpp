// STAND_IN_SKIP_ARITHMETIC: operators that only allocate, so that the memory of a full-size job can be measured in seconds.

#include "shapes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "card.h"

namespace stand_in {
namespace {

using at::Tensor;
using Values = std::vector<c10::IValue>;

Tensor like_if(bool is_wanted, const c10::IValue &value) { return is_wanted ? at::empty_like(value.toTensor()) : Tensor(); }

// The operators whose shapes libtorch knows only in Python. Empty for any other.
Values results_by_rule(std::string_view name, const Values &given) {
  if (given.empty() || !given[0].isTensor()) return {};
  const auto &first = given[0].toTensor();
  const auto floats = [&](at::IntArrayRef size) { return at::empty(size, first.options().dtype(at::kFloat)); };
  const auto gradients = [&](int input, int weight, const Tensor &bias) -> Values {
    const auto wanted = given.back().toBoolList();
    return {like_if(wanted[0], given[input]), like_if(wanted[1], given[weight]), wanted[2] ? at::empty_like(bias) : Tensor()};
  };
  const auto optional = [&](int at) { return given[at].isTensor() ? given[at].toTensor() : Tensor(); };
  // The trainer reads a truth value only to ask whether values are finite.
  if (name == "_local_scalar_dense") return {first.scalar_type() == at::kBool ? at::Scalar(true) : at::Scalar(0)};
  if (name == "convolution")
    return {at::empty(at::native::conv_output_size(first.sizes(), given[1].toTensor().sizes(), given[4].toIntVector(), given[3].toIntVector()),
                      first.options())};
  if (name == "convolution_backward") return gradients(1, 2, first.select(0, 0).select(1, 0).select(1, 0));
  if (name == "_scaled_dot_product_flash_attention_for_cpu")
    return {at::empty(first.transpose(1, 2).sizes(), first.options()).transpose(1, 2), floats(first.sizes().slice(0, 3))};
  if (name == "_scaled_dot_product_flash_attention_for_cpu_backward")
    return {at::empty_like(given[1].toTensor()), at::empty_like(given[2].toTensor()), at::empty_like(given[3].toTensor())};
  if (name == "native_layer_norm") {
    auto size = first.sizes().vec();
    size.back() = 1;
    return {at::empty(first.sizes(), first.options()), floats(size), floats(size)};
  }
  if (name == "native_layer_norm_backward") return gradients(1, 5, optional(6));
  if (name == "native_group_norm") {
    const std::vector size{given[3].toInt(), given[6].toInt()};
    return {at::empty_like(first), at::empty(size, first.options()), at::empty(size, first.options())};
  }
  if (name == "native_group_norm_backward") return gradients(1, 4, optional(4));
  if (name == "index_select") {
    auto size = first.sizes().vec();
    size[given[1].toInt()] = given[2].toTensor().numel();
    return {at::empty(size, first.options())};
  }
  if (name == "min" || name == "max" || name == "dot") return {at::empty({}, first.options())};
  if (name == "mse_loss_backward" || name == "flip") return {at::empty_like(first)};
  if (name == "where") return {at::empty(at::infer_size(at::infer_size(first.sizes(), optional(1).sizes()), optional(2).sizes()), optional(1).options())};
  return {};
}

c10::IValue without_values(const c10::IValue &value) {
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t at = 0; at < list.size(); at++) list.set(at, without_values(list.get(at)));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cuda()) return value;
  const auto &tensor = value.toTensor();
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
}

// The shapes that libtorch's own Meta kernel gives.
Values results_by_meta_kernel(const c10::OperatorHandle &op, const Values &given) {
  Values stack;
  for (const auto &value : given) stack.push_back(without_values(value));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  return stack;
}

}  // namespace

void allocate_results(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const auto &arguments = op.schema().arguments();
  const auto given = torch::jit::pop(*stack, arguments.size());
  if (op.schema().returns().empty()) return;
  const std::string_view name = std::string_view(op.schema().name()).substr(strlen("aten::"));
  for (size_t at = 0; at < arguments.size(); at++) {
    if (!arguments[at].alias_info() || !arguments[at].alias_info()->isWrite()) continue;
    const auto &written = given[at].toTensor();
    if (written.numel() == 0 && name == "abs") written.resize_(given[0].toTensor().sizes());
    if (written.numel() == 0) written.resize_(results_by_meta_kernel(op, given)[0].toTensor().sizes());
    return stack->push_back(written);
  }
  auto results = results_by_rule(name, given);
  if (results.empty())
    for (const auto &result : results_by_meta_kernel(op, given)) {
      const auto &shape = result.toTensor();
      results.push_back(at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(device)));
    }
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace stand_in
