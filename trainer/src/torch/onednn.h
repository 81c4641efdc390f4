// Matrix products through oneDNN; see onednn.rs.
#pragma once

#include <ATen/core/Tensor.h>

namespace onednn {

// Whether `linear` is faster than libtorch's own product for these rows and this weight, or its transpose.
bool is_faster(const at::Tensor &rows, const at::Tensor &weight);

// `rows weightᵀ + bias`, without autograd.
at::Tensor linear(const at::Tensor &rows, const at::Tensor &weight, const at::Tensor *bias = nullptr);

}  // namespace onednn
