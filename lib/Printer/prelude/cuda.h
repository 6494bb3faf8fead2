// CUDA's spelling of each operation that a kernel may use.
#define KG_KERNEL(threads, resident) extern "C" __global__ __launch_bounds__(threads, resident)

KG_DEVICE int kg_thread_id() { return threadIdx.x; }
KG_DEVICE int kg_block_id() { return blockIdx.x; }
KG_DEVICE int kg_block_count() { return gridDim.x; }

// Memory. A pointer is to global or shared memory; a load that is not live gives zero.
extern __shared__ __align__(1024) unsigned char kg_shared_memory[];
template <class T> KG_DEVICE T *kg_shared(int bytes) {
  return reinterpret_cast<T *>(kg_shared_memory + bytes);
}
KG_DEVICE unsigned kg_address(const void *shared) { return __cvta_generic_to_shared(shared); }
template <class V> KG_DEVICE V kg_load(const void *from, bool live) {
  V value = {};
  if (live)
    value = *static_cast<const V *>(from);
  return value;
}
template <class V> KG_DEVICE void kg_store(void *to, V value, bool live) {
  if (live)
    *static_cast<V *>(to) = value;
}
// ptxas would see through an empty `asm`, but it cannot know that a grid has one dimension.
template <class T, int N> KG_DEVICE kg_vec<T, N> kg_opaque(kg_vec<T, N> vector) {
  for (unsigned &word : vector.word)
    word *= gridDim.z;
  return vector;
}
// Copies 16 bytes from global to shared memory, or zeros if not live.
KG_DEVICE void kg_copy_async(void *to, const void *from, bool live) {
  asm volatile("{.reg .pred skip; setp.eq.b32 skip, %2, 0;"
               "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;}" ::"r"(kg_address(to)),
               "l"(from), "r"(int{live})
               : "memory");
}
KG_DEVICE void kg_copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> KG_DEVICE void kg_copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Conversions round to nearest even. To an integer they saturate, and NaN gives 0.
KG_DEVICE float kg_widen(kg_f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
// Two 16-bit floats in one word.
template <class T> KG_DEVICE unsigned kg_narrow_pair(float low, float high);
#if __CUDA_ARCH__ < 800
template <> KG_DEVICE unsigned kg_narrow_pair<kg_f16>(float low, float high) {
  unsigned word;
  asm("{.reg .b16 x, y; cvt.rn.f16.f32 x, %1; cvt.rn.f16.f32 y, %2; mov.b32 %0, {x, y};}"
      : "=r"(word)
      : "f"(low), "f"(high));
  return word;
}
template <> KG_DEVICE unsigned kg_narrow_pair<kg_bf16>(float low, float high) {
  return kg_bf16_bits(low) | kg_bf16_bits(high) << 16;
}
#else
template <> KG_DEVICE unsigned kg_narrow_pair<kg_f16>(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
template <> KG_DEVICE unsigned kg_narrow_pair<kg_bf16>(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#endif
KG_DEVICE int kg_to_i32(float value) { return __float2int_rn(value); }
KG_DEVICE long long kg_to_i64(float value) { return value == value ? __float2ll_rn(value) : 0; }

// Mathematics. The fast forms are good to about two ulps and flush subnormals.
KG_DEVICE float kg_abs(float x) { return fabsf(x); }
KG_DEVICE float kg_sqrt(float x) { return sqrtf(x); }
KG_DEVICE float kg_rsqrt(float x) { return rsqrtf(x); }
KG_DEVICE float kg_exp(float x) { return expf(x); }
KG_DEVICE float kg_log(float x) { return logf(x); }
KG_DEVICE float kg_exp2(float x) { return exp2f(x); }
KG_DEVICE float kg_log1p(float x) { return log1pf(x); }
KG_DEVICE float kg_floor(float x) { return floorf(x); }
KG_DEVICE float kg_roundeven(float x) { return rintf(x); }
KG_DEVICE float kg_pow(float x, float y) { return powf(x, y); }
KG_DEVICE float kg_sin(float x) { return sinf(x); }
KG_DEVICE float kg_cos(float x) { return cosf(x); }
KG_DEVICE float kg_tanh(float x) { return tanhf(x); }
KG_DEVICE float kg_erf(float x) { return erff(x); }
KG_DEVICE float kg_fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
KG_DEVICE float kg_fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Good to 2^-21 absolutely, from -pi to pi.
KG_DEVICE float kg_near_sin(float x) { return __sinf(x); }
KG_DEVICE float kg_near_cos(float x) { return __cosf(x); }
KG_DEVICE float kg_fma(float x, float y, float z) { return __fmaf_rn(x, y, z); }
// NaN if either operand is.
#if __CUDA_ARCH__ < 800
KG_DEVICE float kg_maximum(float x, float y) { return x != x || y != y ? x + y : fmaxf(x, y); }
KG_DEVICE float kg_minimum(float x, float y) { return x != x || y != y ? x + y : fminf(x, y); }
#else
KG_DEVICE float kg_maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
KG_DEVICE float kg_minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif

// Exchange within a warp, all of whose lanes take part. T is float, int or long long.
template <class T> KG_DEVICE T kg_shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
template <int Mask, class T> KG_DEVICE T kg_shuffle_xor(T value) {
  return __shfl_xor_sync(~0u, value, Mask);
}
template <int Mask, class T> KG_DEVICE kg_vec<T, 2> kg_shuffle_xor(kg_vec<T, 2> pair) {
  return {{__shfl_xor_sync(~0u, pair.word[0], Mask)}};
}
KG_DEVICE void kg_warp_barrier() { __syncwarp(); }
KG_DEVICE void kg_barrier() { __syncthreads(); }
// It need not order accesses to global memory.
KG_DEVICE void kg_shared_barrier() { __syncthreads(); }

// The warp reads an 8 x 8 matrix for each word of V. Lane 8j + i points to row i of matrix j.
#define KG_LDMATRIX(form, ...)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.shared.b16" form                                        \
               : __VA_ARGS__                                                                       \
               : "r"(kg_address(row))                                                              \
               : "memory")
template <class V, bool Transpose> KG_DEVICE V kg_ldmatrix(const void *row) {
  V v;
  if constexpr (sizeof(V) == 8 && Transpose)
    KG_LDMATRIX(".x2.trans {%0, %1}, [%2];", "=r"(v.word[0]), "=r"(v.word[1]));
  else if constexpr (sizeof(V) == 8)
    KG_LDMATRIX(".x2 {%0, %1}, [%2];", "=r"(v.word[0]), "=r"(v.word[1]));
  else if constexpr (Transpose)
    KG_LDMATRIX(".x4.trans {%0, %1, %2, %3}, [%4];", "=r"(v.word[0]), "=r"(v.word[1]),
                "=r"(v.word[2]), "=r"(v.word[3]));
  else
    KG_LDMATRIX(".x4 {%0, %1, %2, %3}, [%4];", "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]),
                "=r"(v.word[3]));
  return v;
}

// One warp's d += a * b, for an M x K matrix a and a K x N matrix b with elements A and B. Lanes
// hold their fragments as the instruction defines. The printer adds the specialization it needs.
template <int M, int N, int K, class A, class B, class D, class VA, class VB>
KG_DEVICE void kg_mma(D *d, VA a, VB b);
