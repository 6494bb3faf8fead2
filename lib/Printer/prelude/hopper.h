// CUDA's spelling of the operations that need sm_90 or later.

// Programmatic dependent launch. The wait returns once the kernel before this one has finished and
// its writes are visible. The launch says in a last argument whether it asked for that.
#define KG_LAUNCH_ARGUMENT , int kg_early
#define kg_started_early() __builtin_expect(kg_early != 0, 0)
KG_DEVICE void kg_grid_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
KG_DEVICE void kg_grid_release() { asm volatile("griddepcontrol.launch_dependents;"); }
// All multiprocessors see one L2, so this cannot make a load after the wait stale. Of the lanes
// that share a line, only the one at its start asks.
KG_DEVICE void kg_prefetch(const void *address, bool live) {
  if (live && reinterpret_cast<unsigned long long>(address) % 128 == 0)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Clusters. A block's rank is its id modulo the cluster's size. The barrier orders no data, only
// the set-up of transaction barriers: releasing data would cost a fence across the whole GPU.
KG_DEVICE void kg_cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KG_DEVICE void kg_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
KG_DEVICE unsigned kg_peer_address(const void *shared, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(kg_address(shared)), "r"(rank));
  return address;
}
// Writes to the same place in the shared memory of another block, which must be running, and counts
// the bytes on that block's barrier.
template <class T> KG_DEVICE void kg_peer_store(T *shared, T value, long long *barrier, int rank) {
  const unsigned to = kg_peer_address(shared, rank), counter = kg_peer_address(barrier, rank);
  if constexpr (sizeof(T) == 4)
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
        "r"(kg_bitcast<unsigned>(value)), "r"(counter)
        : "memory");
  else
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(to),
        "l"(value), "r"(counter)
        : "memory");
}

// Transaction barriers (mbarriers).
KG_DEVICE void kg_mbarrier_init(long long *barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(kg_address(barrier)), "r"(count)
               : "memory");
}
KG_DEVICE void kg_mbarrier_init_fence() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
KG_DEVICE void kg_mbarrier_arrive(long long *barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(kg_address(barrier)) : "memory");
}
KG_DEVICE void kg_mbarrier_arrive_peer(long long *barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(kg_peer_address(barrier, rank))
               : "memory");
}
// Arrives once the thread's cp.async copies have landed. The barrier's count must include this.
KG_DEVICE void kg_mbarrier_arrive_late(long long *barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(kg_address(barrier))
               : "memory");
}
// Arrives, and makes the phase wait for that many more bytes.
KG_DEVICE void kg_mbarrier_expect(long long *barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(kg_address(barrier)),
               "r"(bytes)
               : "memory");
}
KG_DEVICE void kg_mbarrier_wait(long long *barrier, int parity) {
  asm volatile("{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
               "@!done bra retry;}" ::"r"(kg_address(barrier)),
               "r"(parity)
               : "memory");
}

// TMA copies. There are one to five coordinates, innermost first, and the printer adds the
// specializations it needs. A multicast reaches the same addresses in each rank that `ranks` has a
// bit for.
struct alignas(128) kg_tensor_map {
  unsigned char opaque[128];
};
#define KG_TENSOR_MAP const __grid_constant__ kg_tensor_map
template <class... At>
KG_DEVICE void kg_tma_load(void *to, const kg_tensor_map &map, long long *barrier, At... at);
template <class... At>
KG_DEVICE void kg_tma_multicast(void *to, const kg_tensor_map &map, long long *barrier, int ranks,
                                At... at);
// An im2col copy also takes an offset for each axis but the first and the last.
template <class... At>
KG_DEVICE void kg_tma_im2col(void *to, const kg_tensor_map &map, long long *barrier, At... at);
template <class... At>
KG_DEVICE void kg_tma_im2col_multicast(void *to, const kg_tensor_map &map, long long *barrier,
                                       int ranks, At... at);
template <class... At> KG_DEVICE void kg_tma_store(void *from, const kg_tensor_map &map, At... at);
KG_DEVICE void kg_tma_prefetch(const kg_tensor_map &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
KG_DEVICE void kg_tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until all but the latest `Pending` groups of stores have read their source.
template <int Pending> KG_DEVICE void kg_tma_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
KG_DEVICE void kg_async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Warpgroup matrix instructions (wgmma). `fields` is a matrix descriptor without its start address.
KG_DEVICE long long kg_descriptor(const void *shared, long long fields) {
  return fields | (kg_address(shared) & 0x3FFFF) >> 4;
}
// d = a * b, plus d if `keep`, for 64 rows, N columns and 32 bytes of K. A transposed operand is
// contiguous along M or N. The printer adds the specialization it needs.
template <int N, class A, class B, bool TransposeA, bool TransposeB, class D>
KG_DEVICE void kg_wgmma(D *d, long long a, long long b, bool keep);
template <int N, class A, class B, bool TransposeA, bool TransposeB, class D, class E>
KG_DEVICE void kg_wgmma(D *d, kg_vec<E, 8> a, long long b, bool keep);
KG_DEVICE void kg_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KG_DEVICE void kg_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> KG_DEVICE void kg_wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving a use of the registers across this point.
template <int N> KG_DEVICE void kg_pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    asm volatile("" : "+f"(registers[i])::"memory");
}
template <int N> KG_DEVICE void kg_pin(int (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    asm volatile("" : "+r"(registers[i])::"memory");
}
template <class T> KG_DEVICE kg_vec<T, 2> kg_settle(kg_vec<T, 2> pair) {
  asm volatile("" : "+r"(pair.word[0]));
  return pair;
}
// For decoding packed operands.
// One dot product picks the byte, scales it and adds the table's address.
template <class V> KG_DEVICE V kg_look_up(const void *table, int word, int byte) {
  unsigned row = __dp4a(static_cast<unsigned>(word), 128U << 8 * byte, kg_address(table));
  return *static_cast<const V *>(__cvta_shared_to_generic(row));
}
KG_DEVICE int kg_permute(int low, int high, int selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}
KG_DEVICE kg_vec<kg_f16, 2> kg_pair_fma(kg_vec<kg_f16, 2> a, kg_vec<kg_f16, 2> b,
                                        kg_vec<kg_f16, 2> c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a.word[0]) : "r"(b.word[0]), "r"(c.word[0]));
  return a;
}
KG_DEVICE kg_vec<kg_bf16, 2> kg_pair_fma(kg_vec<kg_bf16, 2> a, kg_vec<kg_bf16, 2> b,
                                         kg_vec<kg_bf16, 2> c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a.word[0]) : "r"(b.word[0]), "r"(c.word[0]));
  return a;
}
// Sets the registers per thread of a whole warpgroup.
template <int Count> KG_DEVICE void kg_registers_release() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count> KG_DEVICE void kg_registers_acquire() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
