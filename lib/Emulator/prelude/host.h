// The emulator's spelling of each operation that a kernel may use. Hundreds of kernels are compiled
// after this file, so it includes nothing and leaves the work to the library.
#define KG_KERNEL(threads, resident)                                                               \
  enum { kg_bound_threads = (threads), kg_bound_resident = (resident) ? (resident) : 1 };          \
  static
#define KG_WAVES(n)
// Nothing is inlined, so this is an address in the statement that called.
#define KG_SITE __builtin_return_address(0)

static const kg_services *kg_host;

KG_DEVICE int kg_thread_id() { return kg_host->threadId(); }
KG_DEVICE int kg_block_id() { return kg_host->blockId(); }
KG_DEVICE int kg_block_count() { return kg_host->blockCount(); }

// The compiler's own checks call these.
extern "C" void __ubsan_handle_divrem_overflow(void *, void *, void *) {
  kg_host->trap("an integer is divided by zero");
}
extern "C" void __ubsan_handle_out_of_bounds(void *, void *) {
  kg_host->trap("an array of registers is indexed out of range");
}

// Memory.
template <class T> KG_DEVICE T *kg_shared(int bytes) {
  return static_cast<T *>(kg_host->shared(bytes));
}
KG_DEVICE unsigned kg_address(const void *shared) { return kg_host->address(shared, 0, false); }
template <class V> KG_DEVICE V kg_load(const void *from, bool live) {
  V value = {};
  kg_host->load(&value, from, sizeof(V), live, KG_SITE);
  return value;
}
template <class V> KG_DEVICE void kg_store(void *to, V value, bool live) {
  kg_host->store(to, &value, sizeof(V), live, KG_SITE);
}
KG_DEVICE void kg_prefetch(const void *address, bool live) {
  char unused = 0;
  kg_host->load(&unused, address, 1, live, KG_SITE);
}
KG_DEVICE void kg_copy_async(void *to, const void *from, bool live) {
  kg_host->copyAsync(to, from, live, KG_SITE);
}
KG_DEVICE void kg_copy_commit() { kg_host->copyCommit(); }
template <int Pending> KG_DEVICE void kg_copy_wait() { kg_host->copyWait(Pending); }

// Conversions.
constexpr kg_element kg_element_of(float *) { return kg_element::F32; }
constexpr kg_element kg_element_of(kg_tf32 *) { return kg_element::Tf32; }
constexpr kg_element kg_element_of(kg_f16 *) { return kg_element::F16; }
constexpr kg_element kg_element_of(kg_bf16 *) { return kg_element::Bf16; }
constexpr kg_element kg_element_of(kg_f8e4m3 *) { return kg_element::E4m3; }
constexpr kg_element kg_element_of(kg_f8e5m2 *) { return kg_element::E5m2; }
constexpr kg_element kg_element_of(kg_f8e4m3fnuz *) { return kg_element::E4m3Fnuz; }
constexpr kg_element kg_element_of(kg_f8e5m2fnuz *) { return kg_element::E5m2Fnuz; }
constexpr kg_element kg_element_of(kg_i8 *) { return kg_element::I8; }
template <class T> constexpr kg_element kg_code = kg_element_of(static_cast<T *>(nullptr));
template <class T> constexpr int kg_bytes = sizeof(T);
template <> constexpr int kg_bytes<kg_tf32> = 4;

KG_DEVICE float kg_widen(kg_f16 value) { return kg_host->widenHalf(value.bits); }
template <class T> KG_DEVICE unsigned kg_narrow_pair(float low, float high) {
  static_assert(sizeof(T) == 2, "a pair is of f16 or bf16");
  return kg_host->narrowPair(kg_code<T>, low, high);
}
KG_DEVICE int kg_to_i32(float value) { return static_cast<int>(kg_host->toInteger(value, 32)); }
KG_DEVICE long long kg_to_i64(float value) { return kg_host->toInteger(value, 64); }

// Mathematics.
KG_DEVICE float kg_abs(float x) { return __builtin_fabsf(x); }
KG_DEVICE float kg_sqrt(float x) { return kg_host->apply(kg_function::Sqrt, x); }
KG_DEVICE float kg_rsqrt(float x) { return kg_host->apply(kg_function::Rsqrt, x); }
KG_DEVICE float kg_exp(float x) { return kg_host->apply(kg_function::Exp, x); }
KG_DEVICE float kg_log(float x) { return kg_host->apply(kg_function::Log, x); }
KG_DEVICE float kg_exp2(float x) { return kg_host->apply(kg_function::Exp2, x); }
KG_DEVICE float kg_log1p(float x) { return kg_host->apply(kg_function::Log1p, x); }
KG_DEVICE float kg_floor(float x) { return kg_host->apply(kg_function::Floor, x); }
KG_DEVICE float kg_roundeven(float x) { return kg_host->apply(kg_function::Round, x); }
KG_DEVICE float kg_pow(float x, float y) { return kg_host->power(x, y); }
KG_DEVICE float kg_sin(float x) { return kg_host->apply(kg_function::Sin, x); }
KG_DEVICE float kg_cos(float x) { return kg_host->apply(kg_function::Cos, x); }
KG_DEVICE float kg_tanh(float x) { return kg_host->apply(kg_function::Tanh, x); }
KG_DEVICE float kg_erf(float x) { return kg_host->apply(kg_function::Erf, x); }
KG_DEVICE float kg_fast_exp2(float x) { return kg_host->apply(kg_function::FastExp2, x); }
KG_DEVICE float kg_fast_reciprocal(float x) { return kg_host->apply(kg_function::Recip, x); }
KG_DEVICE float kg_near_sin(float x) { return kg_sin(x); }
KG_DEVICE float kg_near_cos(float x) { return kg_cos(x); }
KG_DEVICE float kg_fma(float x, float y, float z) { return kg_host->fma(x, y, z); }
template <class T>
KG_DEVICE kg_vec<T, 2> kg_pair_fma(kg_vec<T, 2> a, kg_vec<T, 2> b, kg_vec<T, 2> c) {
  return {{kg_narrow_pair<T>(
      kg_fma(kg_widen(kg_extract<0>(a)), kg_widen(kg_extract<0>(b)), kg_widen(kg_extract<0>(c))),
      kg_fma(kg_widen(kg_extract<1>(a)), kg_widen(kg_extract<1>(b)), kg_widen(kg_extract<1>(c))))}};
}
template <class T> KG_DEVICE T kg_settle(T pair) { return pair; }
template <class V> KG_DEVICE V kg_look_up(const void *table, int word, int byte) {
  V value = {};
  kg_host->load(&value, static_cast<const char *>(table) + 128 * (word >> 8 * byte & 0xFF),
                sizeof(V), true, KG_SITE);
  return value;
}
KG_DEVICE int kg_permute(int low, int high, int selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4)
    word |= static_cast<unsigned>((selector & 4 ? high : low) >> (selector & 3) * 8 & 0xFF)
            << i * 8;
  return static_cast<int>(word);
}
KG_DEVICE float kg_maximum(float x, float y) {
  return x != x || x > y || (x == y && __builtin_signbit(y)) ? x : y;
}
KG_DEVICE float kg_minimum(float x, float y) {
  return x != x || x < y || (x == y && __builtin_signbit(x)) ? x : y;
}

// Exchange and synchronization.
template <class T> KG_DEVICE T kg_shuffle(T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves 4 or 8 bytes");
  kg_host->shuffle(&value, sizeof(T), lane, false, KG_SITE);
  return value;
}
template <int Mask, class T> KG_DEVICE T kg_shuffle_xor(T value) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves 4 or 8 bytes");
  static_assert(Mask >= 0 && Mask < KG_LANES, "the mask leads out of the warp");
  kg_host->shuffle(&value, sizeof(T), Mask, true, KG_SITE);
  return value;
}
KG_DEVICE void kg_warp_barrier() {
  int nothing = 0;
  kg_host->shuffle(&nothing, sizeof(nothing), 0, false, KG_SITE);
}
KG_DEVICE void kg_barrier() { kg_host->barrier(); }
KG_DEVICE void kg_shared_barrier() { kg_host->barrier(); }
#define KG_LAUNCH_ARGUMENT
KG_DEVICE bool kg_started_early() { return true; }
KG_DEVICE void kg_grid_wait() { kg_host->gridDependency(true); }
KG_DEVICE void kg_grid_release() { kg_host->gridDependency(false); }
template <int Count> KG_DEVICE void kg_registers_release() {
  kg_host->setRegisters(Count, false, KG_SITE);
}
template <int Count> KG_DEVICE void kg_registers_acquire() {
  kg_host->setRegisters(Count, true, KG_SITE);
}

// Clusters.
KG_DEVICE void kg_cluster_arrive() { kg_host->clusterArrive(); }
KG_DEVICE void kg_cluster_wait() { kg_host->clusterWait(); }
KG_DEVICE unsigned kg_peer_address(const void *shared, int rank) {
  return kg_host->address(shared, rank, true);
}
template <class T> KG_DEVICE void kg_peer_store(T *shared, T value, long long *barrier, int rank) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a store to a peer moves 4 or 8 bytes");
  kg_host->peerStore(shared, &value, sizeof(T), barrier, rank);
}

// Transaction barriers and tensor copies.
KG_DEVICE void kg_mbarrier_init(long long *barrier, int count) {
  kg_host->mbarrierInit(barrier, count);
}
KG_DEVICE void kg_mbarrier_init_fence() {}
KG_DEVICE void kg_mbarrier_arrive(long long *barrier) { kg_host->mbarrierArrive(barrier, 0); }
KG_DEVICE void kg_mbarrier_arrive_peer(long long *barrier, int rank) {
  kg_host->mbarrierArrivePeer(barrier, rank);
}
KG_DEVICE void kg_mbarrier_arrive_late(long long *barrier) { kg_host->mbarrierArriveLate(barrier); }
KG_DEVICE void kg_mbarrier_expect(long long *barrier, int bytes) {
  kg_host->mbarrierArrive(barrier, bytes);
}
KG_DEVICE void kg_mbarrier_wait(long long *barrier, int parity) {
  kg_host->mbarrierWait(barrier, parity);
}

// A GPU cannot use a copy of a map either, so the type stays incomplete.
struct kg_tensor_map;
#define KG_TENSOR_MAP const kg_tensor_map &
template <class... At>
KG_DEVICE void kg_tma_load(void *to, const kg_tensor_map &map, long long *barrier, At... at) {
  const int start[] = {static_cast<int>(at)...};
  kg_host->tmaLoad(to, &map, barrier, false, 0, start, sizeof...(At));
}
template <class... At>
KG_DEVICE void kg_tma_multicast(void *to, const kg_tensor_map &map, long long *barrier, int ranks,
                                At... at) {
  const int start[] = {static_cast<int>(at)...};
  kg_host->tmaLoad(to, &map, barrier, true, ranks, start, sizeof...(At));
}
// The map says whether a copy is im2col, and so how many numbers it needs.
template <class... All> KG_DEVICE void kg_tma_im2col(const All &...all) { kg_tma_load(all...); }
template <class... All> KG_DEVICE void kg_tma_im2col_multicast(const All &...all) {
  kg_tma_multicast(all...);
}
template <class... At> KG_DEVICE void kg_tma_store(void *from, const kg_tensor_map &map, At... at) {
  const int start[] = {static_cast<int>(at)...};
  kg_host->tmaStore(from, &map, start, sizeof...(At));
}
KG_DEVICE void kg_tma_prefetch(const kg_tensor_map &map) {}
KG_DEVICE void kg_tma_commit() { kg_host->tmaCommit(); }
template <int Pending> KG_DEVICE void kg_tma_wait() { kg_host->tmaWait(Pending); }
KG_DEVICE void kg_async_fence() {}

// Tensor cores and matrix cores.
template <class A, class D>
constexpr bool kg_sums_into =
    kg_code<A> == kg_element::I8 ? __is_same(D, int) : __is_same(D, float);

template <class V, bool Transpose> KG_DEVICE V kg_ldmatrix(const void *row) {
  constexpr int Count = sizeof(V) / 4;
  static_assert(KG_LANES == 32 && (Count == 2 || Count == 4),
                "ldmatrix gives 32 lanes 2 or 4 words");
  unsigned bytes[4] = {};
  V value = {};
  kg_host->load(bytes, row, 16, kg_thread_id() % 32 < 8 * Count, KG_SITE);
  kg_host->ldmatrix(&value, bytes, Count, Transpose, KG_SITE);
  return value;
}

template <int M, int N, int K, class A, class B, class D, class VA, class VB>
KG_DEVICE void kg_mma(D *d, VA a, VB b) {
  // Plain FMAs, which need no other lane.
  if constexpr (K == 1) {
    kg_host->outerProduct(d, &a, &b, sizeof(VA) / 4, __is_same(D, int));
  } else {
    constexpr int Copies = sizeof(VA) * KG_LANES / (M * K * kg_bytes<A>);
    static_assert(sizeof(VA) * KG_LANES == Copies * M * K * kg_bytes<A> &&
                      sizeof(VB) * KG_LANES == Copies * N * K * kg_bytes<B>,
                  "a fragment has the wrong size for its instruction");
    static_assert(kg_sums_into<A, D>, "i8 sums into int, and other types into float");
    static constexpr kg_product Product = {M, N, K, kg_code<A>, kg_code<B>, false, false, Copies};
    kg_host->mma(&Product, d, &a, &b, KG_SITE);
  }
}

KG_DEVICE long long kg_descriptor(const void *shared, long long fields) {
  return fields | (kg_address(shared) & 0x3FFFF) >> 4;
}
template <int N, class A, class B, bool TransposeA, bool TransposeB, class D>
KG_DEVICE void kg_wgmma(D *d, long long a, long long b, bool keep) {
  static_assert(kg_sums_into<A, D>, "i8 sums into int, and other types into float");
  constexpr int K = 32 / kg_bytes<A>;
  static constexpr kg_product Product = {64,         N,          K,          kg_code<A>,
                                         kg_code<B>, TransposeA, TransposeB, 1};
  kg_host->wgmma(&Product, d, a, nullptr, b, keep);
}
template <int N, class A, class B, bool TransposeA, bool TransposeB, class D, class E>
KG_DEVICE void kg_wgmma(D *d, kg_vec<E, 8> a, long long b, bool keep) {
  static_assert(kg_bytes<A> == 2 && !TransposeA && __is_same(D, float),
                "a fragment has 16 bytes of K");
  static constexpr kg_product Product = {64, N, 16, kg_code<A>, kg_code<B>, false, TransposeB, 1};
  kg_host->wgmma(&Product, d, 0, &a, b, keep);
}
// The instruction is `.sync.aligned`, so no lane is still at an mbarrier that came before it.
KG_DEVICE void kg_wgmma_fence() {
  kg_warp_barrier();
  kg_host->wgmmaFence();
}
KG_DEVICE void kg_wgmma_commit() { kg_host->wgmmaCommit(); }
template <int Pending> KG_DEVICE void kg_wgmma_wait() { kg_host->wgmmaWait(Pending, KG_SITE); }
template <int N> KG_DEVICE void kg_pin(float (&registers)[N]) {}
template <int N> KG_DEVICE void kg_pin(int (&registers)[N]) {}

// Counting iterations turns an endless loop into a fault.
#define for(...)                                                                                   \
  for (__VA_ARGS__)                                                                                \
    if (kg_host->iterate(), false) {                                                               \
    } else
#define while(...) while (kg_host->iterate(), (__VA_ARGS__))
