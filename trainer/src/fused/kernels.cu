// Kernels that NVRTC or hipRTC compiles when a job starts. They include no header, and assume no warp size.
//
// Threads do their work only within `each_thread`, and share nothing else but what `block_sums` returns. So the tests
// can run this file on a CPU, with a loop for `each_thread`.

constexpr int THREADS = 256;
// The pixels of one channel that a thread of a group norm handles.
constexpr int SLICE = 16;

// Every kernel takes this, and uses what it needs. It must match `Arguments` in mod.rs.
struct Arguments {
  const void *input;
  // The gradient of the forward kernel's output, without gaps.
  const void *gradient;
  const void *gain, *bias;
  // What the forward pass has found of the input's mean and variance.
  float *moments;
  const float *sums;
  void *output;
  long long images, rows, width, groups;
  // The values from one row of the input to the next, and from one image's gain or bias to the next.
  long long input_stride, gain_stride, bias_stride;
  float eps;
  int activation;
};

enum Activation { IDENTITY, SILU, GELU };

#ifndef ON_HOST
template <class Work>
__device__ __forceinline__ void each_thread(Work work) {
  work(static_cast<int>(threadIdx.x));
}
#endif

struct Fp32 {
  float value;
  __device__ float get() const { return value; }
  __device__ void set(float wide) { value = wide; }
};

struct Bf16 {
  unsigned short bits;
  __device__ float get() const { return __uint_as_float(static_cast<unsigned>(bits) << 16); }
  // Rounds to the nearest even value, and keeps a NaN.
  __device__ void set(float wide) {
    const unsigned all = __float_as_uint(wide);
    bits = wide != wide ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
};

struct Fp16 {
#if defined(__CUDA_ARCH__) && !defined(__HIP__)
  unsigned short bits;
  __device__ float get() const {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
  }
  __device__ void set(float wide) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide)); }
#else
  _Float16 value;
  __device__ float get() const { return value; }
  __device__ void set(float wide) { value = static_cast<_Float16>(wide); }
#endif
};

template <class T>
__device__ float read(const void *values, long long at) {
  return static_cast<const T *>(values)[at].get();
}

template <class T>
__device__ void write(void *values, long long at, float value) {
  static_cast<T *>(values)[at].set(value);
}

struct Activated {
  float value, slope;
};

__device__ __forceinline__ Activated activate(int activation, float x) {
  if (activation == SILU) {
    const float sigmoid = 1 / (1 + expf(-x));
    return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
  }
  if (activation == GELU) {
    const float distribution = 0.5f + 0.5f * erff(x * 0.70710678f);
    return {x * distribution, distribution + x * 0.39894228f * expf(-0.5f * x * x)};
  }
  return {x, 1};
}

struct Pair {
  float first, second;
  __device__ void add(Pair other) { first += other.first, second += other.second; }
};

// Adds up `term` for each index below `count`, in a fixed order. Every thread of the block gets the result.
template <class Term>
__device__ Pair block_sums(int count, Term term) {
  __shared__ Pair threads[THREADS], parts[16];
  each_thread([&](int thread) {
    Pair sum{0, 0};
    for (int at = thread; at < count; at += THREADS) sum.add(term(at));
    threads[thread] = sum;
  });
  __syncthreads();
  each_thread([&](int thread) {
    if (thread >= 16) return;
    Pair sum{0, 0};
    for (int at = thread; at < THREADS; at += 16) sum.add(threads[at]);
    parts[thread] = sum;
  });
  // A later call writes `parts` only after its own first barrier, by which time every thread has read them.
  __syncthreads();
  Pair sum{0, 0};
  for (int at = 0; at < 16; at++) sum.add(parts[at]);
  return sum;
}

template <class Work>
__device__ void each_column(int width, Work work) {
  each_thread([&](int thread) {
    for (int column = thread; column < width; column += THREADS) work(column);
  });
}

// A gated activation, with a block for each row. SwiGLU activates the first half of a row, and GEGLU the second.

template <class T, bool IS_BACKWARD>
__device__ void gate(const Arguments &a) {
  const long long row = blockIdx.x, activated = a.activation == SILU ? 0 : a.width, linear = a.width - activated;
  each_column(a.width, [&](int column) {
    const long long at = row * a.input_stride + column;
    const Activated gate = activate(a.activation, read<T>(a.input, at + activated));
    const float value = read<T>(a.input, at + linear);
    if (!IS_BACKWARD) return write<T>(a.output, row * a.width + column, gate.value * value);
    const float gradient = read<T>(a.gradient, row * a.width + column);
    write<T>(a.output, 2 * row * a.width + column + activated, gradient * value * gate.slope);
    write<T>(a.output, 2 * row * a.width + column + linear, gradient * gate.value);
  });
}

// A layer norm times one plus an image's `gain`, plus its `bias` if there is one, with a block for each row.
// `moments` has each row's mean and inverse deviation.

template <class T>
__device__ void modulate(const Arguments &a) {
  const long long row = blockIdx.x, image = row / a.rows;
  const auto input = [&](int column) { return read<T>(a.input, row * a.input_stride + column); };
  const float mean = block_sums(a.width, [&](int column) { return Pair{input(column), 0}; }).first / a.width;
  const auto square = [&](int column) { return Pair{(input(column) - mean) * (input(column) - mean), 0}; };
  const float inverse = 1 / sqrtf(block_sums(a.width, square).first / a.width + a.eps);
  each_column(a.width, [&](int column) {
    if (column == 0) a.moments[2 * row] = mean, a.moments[2 * row + 1] = inverse;
    const float gain = 1 + read<T>(a.gain, image * a.gain_stride + column);
    const float bias = a.bias ? read<T>(a.bias, image * a.bias_stride + column) : 0;
    write<T>(a.output, row * a.width + column, (input(column) - mean) * inverse * gain + bias);
  });
}

template <class T>
__device__ void modulate_backward(const Arguments &a) {
  const long long row = blockIdx.x, image = row / a.rows;
  const float mean = a.moments[2 * row], inverse = a.moments[2 * row + 1];
  const auto normed = [&](int column) { return (read<T>(a.input, row * a.input_stride + column) - mean) * inverse; };
  const auto gradient = [&](int column) {
    return read<T>(a.gradient, row * a.width + column) * (1 + read<T>(a.gain, image * a.gain_stride + column));
  };
  const Pair sums = block_sums(a.width, [&](int column) { return Pair{gradient(column), gradient(column) * normed(column)}; });
  each_column(a.width, [&](int column) {
    write<T>(a.output, row * a.width + column, inverse * (gradient(column) - (sums.first + normed(column) * sums.second) / a.width));
  });
}

// A group norm and an activation of channels-last images, which have `rows` pixels and `width` channels. Each thread takes
// one channel of a slice of pixels. Both directions first write two sums for each thread, which the caller adds up by group.

template <class T>
struct Slice {
  const Arguments &a;
  // The position of this thread's sums, of its group's, and of its first and last values.
  long long index, group, begin, end;
  int channel;
  // The group's first value. Summing the differences from it keeps the variance from cancelling (Chan, Golub and LeVeque,
  // "Algorithms for Computing the Sample Variance", 1983).
  float pivot;
  float count, mean, inverse, gain, bias;

  __device__ void read_moments() {
    const float offset = a.moments[2 * group] / count, variance = a.moments[2 * group + 1] / count - offset * offset;
    mean = pivot + offset, inverse = 1 / sqrtf((variance < 0 ? 0 : variance) + a.eps);
    gain = read<T>(a.gain, channel), bias = read<T>(a.bias, channel);
  }

  __device__ float normed(long long at) const { return (read<T>(a.input, at) - mean) * inverse; }
  __device__ Activated activated(long long at) const { return activate(a.activation, normed(at) * gain + bias); }
  // The gradient of `normed`.
  __device__ float gradient(long long at) const { return read<T>(a.gradient, at) * activated(at).slope * gain; }

  template <class Term>
  __device__ void write_sums(Term term) const {
    Pair sum{0, 0};
    for (long long at = begin; at < end; at += a.width) sum.add(term(at));
    static_cast<Pair *>(a.output)[index] = sum;
  }

  template <class Value>
  __device__ void write_values(Value value) const {
    for (long long at = begin; at < end; at += a.width) write<T>(a.output, at, value(at));
  }
};

template <class T, class Work>
__device__ void each_slice(const Arguments &a, Work work) {
  each_thread([&](int thread) {
    const long long index = static_cast<long long>(blockIdx.x) * THREADS + thread, slices = (a.rows + SLICE - 1) / SLICE;
    const long long image = index / a.width / slices, pixel = index / a.width % slices * SLICE, start = image * a.rows * a.width;
    if (image >= a.images) return;
    const int channel = index % a.width, group_width = a.width / a.groups, group = channel / group_width;
    const long long last = pixel + SLICE < a.rows ? pixel + SLICE : a.rows;
    Slice<T> slice{a, index, image * a.groups + group, start + pixel * a.width + channel, start + last * a.width, channel,
                   read<T>(a.input, start + group * group_width), static_cast<float>(a.rows * group_width), 0, 0, 0, 0};
    work(slice);
  });
}

template <class T>
__device__ void group_moments(const Arguments &a) {
  each_slice<T>(a, [&](Slice<T> &slice) {
    slice.write_sums([&](long long at) {
      const float difference = read<T>(a.input, at) - slice.pivot;
      return Pair{difference, difference * difference};
    });
  });
}

template <class T>
__device__ void group_norm(const Arguments &a) {
  each_slice<T>(a, [&](Slice<T> &slice) {
    slice.read_moments();
    slice.write_values([&](long long at) { return slice.activated(at).value; });
  });
}

template <class T>
__device__ void group_gradient_sums(const Arguments &a) {
  each_slice<T>(a, [&](Slice<T> &slice) {
    slice.read_moments();
    slice.write_sums([&](long long at) {
      const float gradient = slice.gradient(at);
      return Pair{gradient, gradient * slice.normed(at)};
    });
  });
}

template <class T>
__device__ void group_norm_backward(const Arguments &a) {
  each_slice<T>(a, [&](Slice<T> &slice) {
    slice.read_moments();
    const Pair means{a.sums[2 * slice.group] / slice.count, a.sums[2 * slice.group + 1] / slice.count};
    slice.write_values([&](long long at) { return slice.inverse * (slice.gradient(at) - means.first - slice.normed(at) * means.second); });
  });
}

#ifndef KERNEL
#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(THREADS) name(const Arguments a) { __VA_ARGS__(a); }
#endif

// A job appends this for its precision.
#define KERNELS(T)                                         \
  KERNEL(gate_##T, gate<T, false>)                         \
  KERNEL(gate_backward_##T, gate<T, true>)                 \
  KERNEL(modulate_##T, modulate<T>)                        \
  KERNEL(modulate_backward_##T, modulate_backward<T>)      \
  KERNEL(group_moments_##T, group_moments<T>)              \
  KERNEL(group_norm_##T, group_norm<T>)                    \
  KERNEL(group_gradient_sums_##T, group_gradient_sums<T>)  \
  KERNEL(group_norm_backward_##T, group_norm_backward<T>)
