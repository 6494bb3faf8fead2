// Thread order, shuffles, barriers, clusters and the register pool.
#include "Harness.h"

namespace kgen::emulator {
namespace {

TEST(Order, IsSeededAndRepeatable) {
  Harness h("int *y",
            "int n = kg_load<int>(y, true) + 1; kg_store(y, n, true); kg_store(y + n, b * 128 + t, "
            "true);",
            128);
  std::vector<int> y(513);
  h.pass(y).launch.blocks = 4;
  auto order = [&](uint64_t seed) {
    y[0] = 0;
    h.options.seed = seed;
    h.run();
    return y;
  };
  std::vector<int> first = order(1), second = order(2);
  EXPECT_NE(first, second);
  EXPECT_EQ(first, order(1));
  ScopedVariable seed("KGEN_EMULATOR_SEED", "1");
  EXPECT_EQ(second, order(1));
}

TEST(Barrier, IsMissedWhenLeftOutAndIgnoresExitedThreads) {
  Harness h("int *y, int k", R"(
    int *s = kg_shared<int>(0);
    if (t >= 96) return;
    kg_store(s + 95 - t, 95 - t, true);
    if (k) kg_barrier();
    kg_store(y + t, kg_load<int>(s + t, true), true);)",
            128);
  std::vector<int> y(96);
  h.pass(y).select(0).run();
  EXPECT_NE(y, counting<int>(96));
  h.select(1).run();
  EXPECT_EQ(y, counting<int>(96));
}

TEST(Shuffle, ExchangesWithinAWarpOfEitherWidth) {
  for (const char *target : {"sm_80", "gfx90a"}) {
    Harness h("long long *y", R"(
      kg_store(y + t, kg_shuffle((long long)t << 32, t + 1) + (int)kg_shuffle_xor<17>((float)t), true);)",
              128, target);
    std::vector<int64_t> y(128);
    h.pass(y).run();
    int64_t lanes = h.target.lanes;
    for (int64_t t = 0; t < 128; ++t)
      ASSERT_EQ(y[t], ((t / lanes * lanes + (t + 1) % lanes) << 32) + (t ^ 17));
  }
}

TEST(Shuffle, NeedsEveryLane) {
  Harness h("int k", R"(
    if (k == 1) kg_barrier();
    if (k == 1 && t == 7) return;
    if (k == 2 && t == 7) kg_shuffle(t, 1); else kg_shuffle(t, 0);)");
  for (h.options.seed = 0; h.options.seed < 4; ++h.options.seed)
    EXPECT_CONTAINS(h.select(1).cause(), "a shuffle needs all 32 threads of its group, but ");
  EXPECT_EQ(h.select(2).cause(), "threads that must act together have diverged: this one is at a "
                                 "shuffle, and others are at a shuffle in another statement");
  h.launch.threads = 30;
  EXPECT_EQ(h.select(0).cause(),
            "a shuffle needs all 32 threads of its group, but 2 have exited or do not exist");
}

TEST(Deadlock, SaysWhoWaitsForWhat) {
  Harness h("", R"(
    if (t < 64) { kg_cluster_arrive(); kg_cluster_wait(); } else kg_barrier();)",
            96);
  EXPECT_EQ(h.report(), "block 0, thread 0: deadlock\n"
                        "  block 0, threads 0 to 63 wait at the cluster's barrier\n"
                        "  block 0, threads 64 to 95 wait at the block's barrier");
}

TEST(Cluster, BlocksWriteToEachOther) {
  Harness h("int *y, int k", R"(
    int *s = kg_shared<int>(0), next = (b + 1) % 4;
    long long *arrived = kg_shared<long long>(2048);
    if (t == 0) { kg_mbarrier_init(arrived, 1); kg_mbarrier_expect(arrived, 4); }
    if (k == 1) kg_peer_store(s, b, arrived, next);
    if (k == 2) kg_cluster_wait();
    if (k == 3) kg_cluster_arrive();
    kg_cluster_arrive(); kg_cluster_wait();
    if (k == 4) kg_peer_store(s, b, arrived, 4);
    if (k == 5) kg_peer_store(s + 1024, b, arrived, next);
    if (t == 9) kg_peer_store(s + t, b, arrived, next);
    if (k == 6) return;
    kg_mbarrier_wait(arrived, 0);
    kg_store(y + b, kg_load<int>(s + t, true), t == 9);)");
  std::vector<int> y(8);
  h.pass(y).launch.blocks = 8;
  h.launch.cluster = 4;
  h.select(0).run();
  EXPECT_EQ(y, (std::vector<int>{3, 0, 1, 2, 7, 4, 5, 6}));
  EXPECT_CONTAINS(h.select(1).cause(),
                  " before the cluster's first barrier, when it may not have started");
  EXPECT_EQ(h.select(2).cause(),
            "the thread waits at the cluster's barrier without having arrived");
  EXPECT_EQ(h.select(3).cause(),
            "the thread arrives at the cluster's barrier twice without waiting");
  EXPECT_EQ(h.select(4).cause(), "a store goes to rank 4 of a cluster of 4");
  EXPECT_EQ(h.select(5).cause(),
            "a store to a peer of 4 bytes at byte 4096 is outside the 4096 bytes of shared memory");
  EXPECT_CONTAINS(h.select(6).cause(), ", which has exited");
}

TEST(Registers, ComeFromAPoolOf504) {
  Harness h("int k", R"(
    if (k == 2) kg_registers_release<20>();
    if (k == 3) kg_registers_release<176>();
    if (t < 128) { if (k == 0) kg_registers_release<40>(); else kg_registers_release<48>(); }
    else kg_registers_acquire<232>();)",
            384);
  EXPECT_EQ(h.select(0).cause(), "no fault");
  EXPECT_CONTAINS(h.select(1).cause(),
                  "wait at setmaxnreg, for more registers than the block has released");
  EXPECT_EQ(h.select(2).cause(), "setmaxnreg takes a multiple of 8 from 24 to 256, not 20");
  EXPECT_EQ(h.select(3).cause(), "the warpgroup releases registers down to 176, but has only 168");
}

} // namespace
} // namespace kgen::emulator
