// Every function that Rust calls returns null, or an error that the caller frees.
#pragma once

#include <cstring>
#include <exception>

template <typename Body>
char *guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception &error) {
    return strdup(error.what());
  } catch (...) {
    return strdup("libtorch threw something other than a std::exception");
  }
}
