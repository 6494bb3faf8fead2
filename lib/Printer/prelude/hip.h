// HIP's spelling of each operation that a kernel may use; cuda.h says what they do. HIPRTC runs
// without its built-in header, which would take half a second, so this uses the compiler's own
// names.
// kgen-form-fma has decided where a multiply and an add fuse.
#pragma clang fp contract(off)
#define KG_KERNEL(threads, resident)                                                               \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads)))
#define KG_WAVES(count) __attribute__((amdgpu_waves_per_eu(count, count)))

KG_DEVICE int kg_thread_id() { return __builtin_amdgcn_workitem_id_x(); }
KG_DEVICE int kg_block_id() { return __builtin_amdgcn_workgroup_id_x(); }
KG_DEVICE int kg_block_count() {
  return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
}

extern __attribute__((shared, aligned(16))) unsigned char kg_shared_memory[];
template <class T> KG_DEVICE T *kg_shared(int bytes) {
  return reinterpret_cast<T *>(kg_shared_memory + bytes);
}
// A structure would be copied word by word, so vectors cross memory as the compiler's own type.
template <class T, int N> using kg_native = T __attribute__((ext_vector_type(N)));
template <class V> struct kg_moved {
  using type = V;
  static constexpr bool isSixteenBytes = false;
};
template <class T, int N> struct kg_moved<kg_vec<T, N>> {
  using type = kg_native<unsigned, sizeof(T) * N / 4>;
  static constexpr bool isSixteenBytes = sizeof(T) == 1 && N == 16;
};
__attribute__((device, const)) bool kg_is_shared(const void *) asm("llvm.amdgcn.is.shared");
template <class T, int N> KG_DEVICE kg_vec<T, N> kg_opaque(kg_vec<T, N> vector) {
  for (unsigned &word : vector.word)
    asm volatile("" : "+v"(word));
  return vector;
}
template <class V> KG_DEVICE V kg_load(const void *from, bool live) {
  typename kg_moved<V>::type value = {};
  if (live)
    value = *static_cast<const decltype(value) *>(from);
  // The compiler would read each 8-byte operand of an mfma by itself, with bank conflicts.
  if constexpr (kg_moved<V>::isSixteenBytes)
    if (kg_is_shared(from))
      asm("" : "+v"(value));
  return __builtin_bit_cast(V, value);
}
template <class V> KG_DEVICE void kg_store(void *to, V value, bool live) {
  using Moved = typename kg_moved<V>::type;
  if (live)
    *static_cast<Moved *>(to) = __builtin_bit_cast(Moved, value);
}

// As vectors these take one v_perm_b32, where shifts and masks take two instructions.
KG_DEVICE unsigned kg_word(kg_f16 a, kg_f16 b) {
  return __builtin_bit_cast(unsigned, kg_native<unsigned short, 2>{a.bits, b.bits});
}
KG_DEVICE unsigned kg_word(kg_bf16 a, kg_bf16 b) { return kg_word(kg_f16{a.bits}, kg_f16{b.bits}); }

KG_DEVICE float kg_widen(kg_f16 value) { return __builtin_bit_cast(_Float16, value.bits); }
template <class T> KG_DEVICE unsigned kg_narrow_pair(float low, float high);
template <> KG_DEVICE unsigned kg_narrow_pair<kg_f16>(float low, float high) {
  return __builtin_bit_cast(unsigned, kg_native<_Float16, 2>{_Float16(low), _Float16(high)});
}
template <> KG_DEVICE unsigned kg_narrow_pair<kg_bf16>(float low, float high) {
#ifdef __gfx950__
  return __builtin_bit_cast(unsigned, kg_native<__bf16, 2>{__bf16(low), __bf16(high)});
#else
  return kg_bf16_bits(low) | kg_bf16_bits(high) << 16;
#endif
}
KG_DEVICE int kg_to_i32(float value) {
  int result;
  asm("v_cvt_i32_f32 %0, %1" : "=v"(result) : "v"(__builtin_rintf(value)));
  return result;
}
KG_DEVICE long long kg_to_i64(float value) {
  if (__builtin_fabsf(value) < 0x1p63f)
    return static_cast<long long>(__builtin_rintf(value));
  return value != value ? 0 : value > 0 ? __LONG_LONG_MAX__ : -__LONG_LONG_MAX__ - 1;
}

#define KG_LIBRARY(name)                                                                           \
  extern "C" __attribute__((device, const)) float __ocml_##name##_f32(float);                      \
  KG_DEVICE float kg_##name(float x) { return __ocml_##name##_f32(x); }
KG_LIBRARY(sqrt)
KG_LIBRARY(rsqrt)
KG_LIBRARY(exp)
KG_LIBRARY(exp2)
KG_LIBRARY(log)
KG_LIBRARY(log1p)
KG_LIBRARY(sin)
KG_LIBRARY(cos)
KG_LIBRARY(tanh)
KG_LIBRARY(erf)
#undef KG_LIBRARY
extern "C" __attribute__((device, const)) float __ocml_pow_f32(float, float);
KG_DEVICE float kg_pow(float x, float y) { return __ocml_pow_f32(x, y); }
KG_DEVICE float kg_abs(float x) { return __builtin_fabsf(x); }
KG_DEVICE float kg_floor(float x) { return __builtin_floorf(x); }
KG_DEVICE float kg_roundeven(float x) { return __builtin_rintf(x); }
KG_DEVICE float kg_fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
KG_DEVICE float kg_fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
// The instructions take turns, not radians.
KG_DEVICE float kg_near_sin(float x) { return __builtin_amdgcn_sinf(x * 0.15915494f); }
KG_DEVICE float kg_near_cos(float x) { return __builtin_amdgcn_cosf(x * 0.15915494f); }
KG_DEVICE float kg_fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
KG_DEVICE float kg_maximum(float x, float y) {
  return __builtin_isunordered(x, y) ? __builtin_nanf("") : __builtin_fmaxf(x, y);
}
KG_DEVICE float kg_minimum(float x, float y) {
  return __builtin_isunordered(x, y) ? __builtin_nanf("") : __builtin_fminf(x, y);
}

template <class T> KG_DEVICE T kg_shuffle(T value, int lane) {
  auto words = __builtin_bit_cast(kg_native<int, sizeof(T) / 4>, value);
  for (unsigned i = 0; i < sizeof(T) / 4; ++i)
    words[i] = __builtin_amdgcn_ds_bpermute(lane * 4, words[i]);
  return __builtin_bit_cast(T, words);
}
template <int Mask, class T> KG_DEVICE T kg_shuffle_xor(T value) {
  return kg_shuffle(value, (kg_thread_id() & (KG_LANES - 1)) ^ Mask);
}
KG_DEVICE void kg_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// On RDNA those fences, and the built-in too, would wait for prefetches from global memory.
KG_DEVICE void kg_shared_barrier() {
#if KG_LANES == 64
  kg_barrier();
#if __clang_major__ >= 20
  // Only mfma and scalar instructions may cross. Else the transposition of a prefetched tile would
  // move up to its loads, and wait for them.
  __builtin_amdgcn_sched_barrier(0xC);
#endif
#elif defined(__GFX12__)
  asm volatile("s_wait_dscnt 0\ns_barrier_signal -1\ns_barrier_wait -1" ::: "memory");
#else
  asm volatile("s_waitcnt lgkmcnt(0)\ns_barrier" ::: "memory");
#endif
}

// A fragment, as whichever type a built-in takes. That differs between versions of the compiler.
template <class V> struct kg_operand {
  template <class T> KG_DEVICE operator T() const { return __builtin_bit_cast(T, fragment); }
  V fragment;
};
template <int M, int N, int K, class A, class B, class D, class VA, class VB>
KG_DEVICE void kg_mma(D *d, VA a, VB b);
