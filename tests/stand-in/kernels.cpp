// The card's kernels: libtorch's CPU kernels, run on host views of the card's tensors.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <set>

#include "card.h"
#include "shapes.h"

namespace stand_in {
namespace {

using at::Tensor;
using Names = std::set<std::string_view>;
template <typename T>
using Maybe = std::optional<T>;

// `build` lists these from libtorch's headers. A CPU-only operator fails here, as it does on a card.
const Names REAL_KERNELS{
#include "cuda_operators.inc"
};
// libtorch would hand these to cuDNN or to a fused attention kernel.
const Names LIBRARY_CALLS{"convolution", "convolution_backward", "_scaled_dot_product_flash_attention_for_cpu",
                          "_scaled_dot_product_flash_attention_for_cpu_backward"};
// These and the library calls compute 16-bit values in fp32, as a card does. The CPU's own are very slow.
const Names PRODUCTS{"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"};
// The CPU's kernels accept fp32 weights with 16-bit inputs, and a card's do not.
const Names NORMS{"native_group_norm", "native_layer_norm"};
// These synchronise, since the host needs their result or its size.
const Names WAITING{"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"};
const Names WRITTEN_HERE{"empty", "empty_strided", "resize_", "set_", "copy_"};

const c10::DispatchKeySet CUDA_KEY(c10::DispatchKey::CUDA), CPU_KEY(c10::DispatchKey::CPU);

// A tensor of the same layout at `address`, which does not keep that memory alive.
Tensor alias(const Tensor &tensor, c10::DataPtr address, c10::DispatchKeySet keys) {
  c10::Storage shared({}, tensor.storage().nbytes(), std::move(address));
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(shared), keys, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  // The gradient of a complex product conjugates lazily, with this flag.
  view._set_conj(tensor.is_conj());
  return view;
}

Tensor host_view(const Tensor &tensor) {
  return tensor.is_cuda() ? alias(tensor, {host_address(tensor.storage().data()), c10::kCPU}, CPU_KEY) : tensor;
}

// What a graph keeps of an argument: only the addresses of the card's tensors, and the values of the host's.
c10::IValue as_recorded(const c10::IValue &value) {
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t at = 0; at < list.size(); at++) list.set(at, as_recorded(list.get(at)));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cuda()) return value;
  return alias(value.toTensor(), {const_cast<void *>(value.toTensor().storage().data()), device}, CUDA_KEY);
}

void note_use(const Tensor &tensor, bool is_write) {
  if (!tensor.is_cuda() || tensor.numel() == 0) return;
  if (is_capturing()) return note_captured_use(tensor.storage().data(), tensor.storage().nbytes(), is_write);
  const auto bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  note_access(tensor.storage().data(), tensor.storage_offset() * tensor.element_size(), bytes, is_write);
}

// New memory holds NaNs, so that reading it before writing it shows. A huge block is left as it is, so that
// filling the card takes none of the host's memory.
Tensor poisoned(Tensor tensor) {
  const auto bytes = tensor.storage().nbytes();
  if (bytes > 0 && bytes < (64 << 20) && !skips_arithmetic()) memset(host_address(tensor.storage().data()), 0xff, bytes);
  return tensor;
}

Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> type, Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>,
             Maybe<at::MemoryFormat> format) {
  return poisoned(at::detail::empty_generic(size, card_allocator(), CUDA_KEY, type.value_or(at::kFloat), format));
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> type, Maybe<at::Layout>,
                     Maybe<at::Device>, Maybe<bool>) {
  return poisoned(at::detail::empty_strided_generic(size, stride, card_allocator(), CUDA_KEY, type.value_or(at::kFloat)));
}

// libtorch resizes only outputs that it has just made empty.
const Tensor &resize(const Tensor &tensor, at::IntArrayRef size, Maybe<at::MemoryFormat> format) {
  if (tensor.sizes() == size) return tensor;
  TORCH_CHECK(tensor.numel() == 0, "the stand-in card cannot resize a tensor that holds values");
  const auto fresh = empty(size, tensor.scalar_type(), {}, {}, {}, format);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  return tensor;
}

void check_supported(const Tensor &tensor) {
  if (tensor.scalar_type() == at::kBFloat16 && lacks("bf16"))
    fail_for_good("no kernel image is available for execution on the device");
}

Tensor &copy(Tensor &to, const Tensor &from, bool non_blocking) {
  if (to.numel() == 0) return to;
  launch("copy_");
  check_supported(to);
  const bool crosses = to.is_cuda() != from.is_cuda();
  if (crosses) refuse_in_capture("a copy to or from the host");
  if (is_capturing())
    record([to = as_recorded(to).toTensor(), from = as_recorded(from).toTensor()]() mutable { copy(to, from, true); });
  const bool is_overlapped = current_stream() != 0 && !is_capturing();
  const auto &on_host = to.is_cuda() ? from : to;
  const bool is_pinned_block = crosses && on_host.is_contiguous() && is_pinned(on_host.const_data_ptr());
  if (crosses) trace(to.is_cuda() ? "bytes-to-card" : "bytes-to-host", std::to_string(on_host.nbytes()));
  if (crosses && !is_pinned_block) trace("bytes-pageable", std::to_string(on_host.nbytes()));
  // Only a copy through pinned memory is sure to let the host run ahead.
  const bool is_asynchronous = non_blocking && is_pinned_block;
  if (is_overlapped) trace("bytes-overlapped", std::to_string(to.nbytes()));
  note_use(from, false), note_use(to, true);
  if (crosses && !is_asynchronous) synchronize("copy");
  if (skips_arithmetic() && !to.is_cuda()) to.zero_();
  if (skips_arithmetic() || (is_overlapped && lacks("stream-order"))) return to;
  if (is_asynchronous && to.is_cuda()) deliver_for_copy(from.const_data_ptr(), from.nbytes());
  if (is_asynchronous && !to.is_cuda()) allow_overwriting(to.const_data_ptr(), to.nbytes());
  host_view(to).copy_(host_view(from));
  if (is_asynchronous && to.is_cuda()) expect_unchanged(from.const_data_ptr(), from.nbytes());
  if (is_asynchronous && from.is_cuda()) deliver_later(to.data_ptr(), to.nbytes());
  return to;
}

// Moves one operator's arguments to the CPU, and its results back to the card.
class Call {
 public:
  explicit Call(const c10::OperatorHandle &op)
      : name(std::string_view(op.schema().name()).substr(strlen("aten::"))),
        takes_host_scalars(op.hasTag(at::Tag::pointwise) || name == "fill_" || name == "masked_fill_"),
        widens(PRODUCTS.count(name) || LIBRARY_CALLS.count(name)) {}

  const std::string_view name;

  void to_host(c10::IValue &value, const c10::Argument &argument) {
    if (value.isDevice() && !skips_arithmetic()) {
      value = at::Device(at::kCPU);
    } else if (value.isTensor()) {
      value = to_host(value.toTensor(), argument);
    } else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t at = 0; at < list.size(); at++)
        if (list.get(at).isTensor()) list.set(at, to_host(list.get(at).toTensor(), argument));
      value = std::move(list);
    }
  }

  // Copies back what the kernel wrote to a widened or resized argument.
  void write_back() const {
    for (const auto &[on_card, on_host] : written) {
      resize(on_card, on_host.sizes(), {});
      const auto view = host_view(on_card);
      if (view.const_data_ptr() != on_host.const_data_ptr()) view.copy_(on_host);
    }
  }

  Tensor to_card(const Tensor &result, const c10::Argument &declared, const c10::IValue *recorded) const {
    if (!result.defined()) return result;
    for (const auto &[on_card, on_host] : written)
      if (on_host.is_same(result)) return on_card;
    const auto type = widens && declared.name() != "logsumexp" ? *float_type : result.scalar_type();
    Tensor on_card = recorded ? recorded->toTensor() : Tensor();
    if (!recorded) on_card = at::detail::empty_strided_generic(result.sizes(), result.strides(), card_allocator(), CUDA_KEY, type);
    note_use(on_card, true);
    host_view(on_card).copy_(result);
    return on_card;
  }

 private:
  const bool takes_host_scalars, widens;
  Maybe<at::ScalarType> float_type;
  std::vector<std::pair<Tensor, Tensor>> written;

  Tensor to_host(const Tensor &tensor, const c10::Argument &argument) {
    if (!tensor.defined()) return tensor;
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    TORCH_CHECK(tensor.is_cuda() || (takes_host_scalars && tensor.dim() == 0 && !is_written),
                "Expected all tensors to be on the same device, but `", argument.name(), "` of ", name, " is on the CPU");
    check_supported(tensor);
    if ((widens || NORMS.count(name)) && argument.name() != "logsumexp") {
      float_type = float_type.value_or(tensor.scalar_type());
      TORCH_CHECK(tensor.scalar_type() == float_type && tensor.is_floating_point(), name, " expected scalar type ",
                  *float_type, " but found ", tensor.scalar_type());
    }
    note_use(tensor, is_written);
    if (skips_arithmetic()) return tensor;
    auto on_host = host_view(tensor);
    if (widens && tensor.element_size() == 2) on_host = on_host.to(at::kFloat);
    if (is_written && tensor.numel() == 0) on_host = on_host.clone();
    if (is_written) written.emplace_back(tensor, on_host);
    return on_host;
  }
};

// In a replay, the results go to the addresses that were `recorded`.
void compute(const c10::OperatorHandle &op, torch::jit::Stack *stack, const c10::IValue *recorded) {
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  const auto &arguments = op.schema().arguments(), &results = op.schema().returns();
  Call call(op);
  launch(call.name);
  if (call.name == "convolution" && lacks("capturable-kernels")) refuse_in_capture("this kernel");
  if (WAITING.count(call.name)) synchronize(call.name);
  if (call.name == "_local_scalar_dense") trace("bytes-to-host", std::to_string(stack->back().toTensor().element_size()));
  for (size_t at = 0; at < arguments.size(); at++) call.to_host(torch::jit::peek(*stack, at, arguments.size()), arguments[at]);
  if (skips_arithmetic()) return allocate_results(op, stack);
  op.redispatchBoxed(CPU_KEY, stack);
  call.write_back();
  for (size_t at = 0; at < results.size(); at++) {
    auto &result = torch::jit::peek(*stack, at, results.size());
    TORCH_CHECK(!result.isTensorList(), "the stand-in card has no ", call.name);
    if (result.isTensor()) result = call.to_card(result.toTensor(), results[at], recorded ? recorded + at : nullptr);
  }
}

// A capture runs the kernel too, since that gives the results' shapes. It undoes the effects when it ends.
void run_on_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  if (!is_capturing()) return compute(op, stack, nullptr);
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
  compute(op, stack, nullptr);
  auto results = torch::jit::last(*stack, op.schema().returns().size()).vec();
  for (auto *values : {&arguments, &results}) std::transform(values->begin(), values->end(), values->begin(), as_recorded);
  record([op, arguments, results] {
    auto stack = arguments;
    compute(op, &stack, results.data());
  });
}

// Chooses as libtorch does: a fused kernel where the card has one, and otherwise, silently, one that holds every score.
Tensor attention(const Tensor &query, const Tensor &key, const Tensor &value, const Maybe<Tensor> &mask, double dropout,
                 bool is_causal, Maybe<double> scale, bool) {
  const auto &context = at::globalContext();
  const bool tries_cudnn = !is_amd() && query.element_size() == 2 && context.userEnabledCuDNNSDP();
  TORCH_CHECK(!(tries_cudnn && lacks("cudnn-attention") && key.size(2) != query.size(2)),
              "cuDNN Frontend error: [cudnn_frontend] Error: No valid execution plans built.");
  // AOTriton's kernels for Radeon cards stop at this head size.
  const bool is_too_wide = is_amd() && query.size(-1) > 256;
  const bool is_allowed = tries_cudnn || context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP();
  if (!is_allowed || is_too_wide || lacks("fused-attention") || query.stride(-1) != 1)
    return std::get<0>(at::_scaled_dot_product_attention_math(query, key, value, mask, dropout, is_causal, {}, scale));
  const auto output = std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, is_causal, mask, scale));
  return lacks("correct-attention") && query.size(-1) > 128 ? output.mul(2) : output;
}

bool needs_kernel(const c10::OperatorHandle &op) {
  const auto name = Call(op).name;
  if (LIBRARY_CALLS.count(name)) return op.schema().overload_name().empty();
  const auto &results = op.schema().returns();
  const bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
  const bool has_cpu_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name.rfind("_foreach_", 0) == 0;
  const bool is_in_place = name.back() == '_';
  return has_cpu_kernel && !is_view && !WRITTEN_HERE.count(name) && REAL_KERNELS.count(name.substr(0, name.size() - is_in_place));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("scaled_dot_product_attention", attention);
  auto &dispatcher = c10::Dispatcher::singleton();
  for (const auto &name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (name.getNamespace() == "aten" && op && needs_kernel(*op))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { library.impl("scaled_dot_product_attention", attention); }

}  // namespace stand_in
