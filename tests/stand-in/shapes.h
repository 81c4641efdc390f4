#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace stand_in {

// Replaces an operator's arguments on the stack with results of the right shapes, without computing their values.
void allocate_results(const c10::OperatorHandle &op, torch::jit::Stack *stack);

}  // namespace stand_in
