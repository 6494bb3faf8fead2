// Loads, stores, asynchronous copies and bank conflicts.
#include "Harness.h"

#include <cmath>

namespace kgen::emulator {
namespace {

TEST(Memory, MovesVectorsAndSkipsWhatIsNotLive) {
  Harness h("float *x, float *y", R"(
    auto v = kg_load<kg_vec<float, 4>>(x + 4 * t, t < 2);
    kg_store(y + 4 * t, v, t < 3);)");
  std::vector<float> x = counting<float>(8), y(13, -1);
  h.pass(x, y).run();
  EXPECT_EQ(y, (std::vector<float>{0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 0, -1}));
}

TEST(Memory, ChecksEveryAccess) {
  Harness h("float *x, int k", R"(
    float *s = kg_shared<float>(0);
    if (b != 1 || t != 5) return;
    if (k == 0) kg_load<kg_vec<float, 4>>(x + 8, true);
    if (k == 1) kg_store(x - 1, 0.f, true);
    if (k == 2) kg_load<kg_vec<float, 4>>(x + 2, true);
    if (k == 3) kg_store(s + 1024, 0.f, true);
    if (k == 4) kg_load<float>(s - 1, true);
    if (k == 5) kg_load<long long>(s + 1, true);
    if (k == 6) kg_copy_async(s, s + 4, true);
    if (k == 7) kg_copy_async(s, x + 8, true);
    if (k == 8) kg_store(x, 0.f, true);)");
  std::vector<float> x(10);
  h.pass(x).launch.blocks = 2;
  int k = 0;
  for (std::string cause :
       {"a load of 16 bytes at byte 32 is outside tensor 0, which spans bytes 0 to 40",
        "a store of 4 bytes at byte -4 is outside tensor 0, which spans bytes 0 to 40",
        "a load at byte 8 of tensor 0 is not aligned to 16 bytes",
        "a store of 4 bytes at byte 4096 is outside the 4096 bytes of shared memory",
        "a load of 4 bytes at byte -4 is outside the 4096 bytes of shared memory",
        "a load at byte 4 of shared memory is not aligned to 8 bytes",

        "an asynchronous copy needs global memory, but is given shared memory"})
    EXPECT_EQ(h.select(k++).report(), "block 1, thread 5: " + cause);
  EXPECT_CONTAINS(h.select(7).cause(), "an asynchronous copy of 16 bytes at byte 32 is outside");
  h.memory.slots[0].buffer.writable = false;
  EXPECT_EQ(h.select(8).cause(), "a store changes tensor 0, which is read-only");
  h.memory.slots[0].buffer = {&x[4], -16, 24};
  EXPECT_EQ(h.select(1).cause(), "no fault");
}

TEST(Memory, EachBlockStartsWithPoison) {
  Harness h("float *y", R"(
    kg_store(y + b, kg_load<float>(kg_shared<float>(8), true), true);
    kg_store(kg_shared<float>(8), 1.f, true);)",
            1);
  std::vector<float> y(2);
  h.pass(y).launch.blocks = 2;
  h.run();
  EXPECT_TRUE(std::isnan(y[0]) && std::isnan(y[1]));
}

TEST(Memory, AsynchronousCopiesLandAtTheirWait) {
  Harness h("float *x, float *y", R"(
    float *s = kg_shared<float>(0);
    kg_store(s + 4, 9.f, true);
    kg_copy_async(s, x + 4, true); kg_copy_commit();
    kg_copy_async(s + 4, x + 400, false); kg_copy_commit();
    kg_copy_wait<1>();
    kg_store(y, kg_load<float>(s, true), true);
    kg_store(y + 1, kg_load<float>(s + 4, true), true);
    kg_copy_wait<0>();
    kg_store(y + 2, kg_load<float>(s + 4, true), true);)",
            1, "sm_80");
  std::vector<float> x = counting<float>(8), y(3, -1);
  h.pass(x, y).run();
  EXPECT_EQ(y[0], 4);
  EXPECT_TRUE(std::isnan(y[1]));
  EXPECT_EQ(y[2], 0);
}

TEST(Memory, AnOverlappingLaunchWaitsBeforeItStores) {
  Harness h("int *y, int k", "if (k) kg_grid_wait(); kg_grid_release(); kg_store(y + t, t, true);");
  std::vector<int> y(32);
  h.pass(y).launch.overlap = true;
  EXPECT_EQ(
      h.select(0).cause(),
      "a store to global memory comes before kg_grid_wait, in a programmatic dependent launch");
  h.select(1).run();
  EXPECT_EQ(y, counting<int>(32));
}

TEST(BankConflicts, FollowNvidiaPhases) {
  Harness h("int k", R"(
    char *s = kg_shared<char>(0);
    using V = kg_vec<float, 4>;
    if (k == 0) kg_load<float>(s + 4 * t, true);
    if (k == 1) kg_load<short>(s + 2 * (t % 2), true);
    if (k == 2) kg_store(s + 8 * t, 0.f, true);
    if (k == 3) kg_load<float>(s + 128 * t, t < 5);
    if (k == 4) kg_load<V>(s + 16 * t, true);
    if (k == 5) kg_load<V>(s + 128 * t, true);
    if (k == 6) kg_load<kg_vec<int, 4>>(kg_shared<int>(128 * t + t % 8 * 16), true);
    if (k == 7) for (int i = 0; i < 3; ++i) kg_load<long long>(s + 16 * t, true);)");
  EXPECT_EQ(h.select(5).run().sharedAccesses, 0);
  h.options.countBankConflicts = true;
  int k = 0;
  for (int conflicts : {0, 0, 1, 4, 0, 28, 0, 6}) {
    Statistics statistics = h.select(k).run();
    EXPECT_EQ(statistics.bankConflicts, conflicts) << k;
    EXPECT_EQ(statistics.sharedAccesses, k++ == 7 ? 3 : 1);
  }
}

TEST(BankConflicts, FollowCdnaLaneGroups) {
  // Lane 0 reads together with lane 20, and writes together with lane 4.
  Harness h("int k", R"(
    char *at = kg_shared<char>(128 * t);
    bool live = t == 0 || t == k % 100;
    if (k < 100) kg_load<kg_vec<float, 4>>(at, live); else kg_store(at, kg_vec<float, 4>{}, live);)",
            64, "gfx942");
  h.options.countBankConflicts = true;
  for (auto [k, conflicts] : {std::pair{20, 1}, {4, 0}, {16, 0}, {120, 0}, {104, 1}})
    EXPECT_EQ(h.select(k).run().bankConflicts, conflicts) << k;

  ScopedVariable print("KGEN_BANK_CONFLICTS", "1");
  h.options.countBankConflicts = false;
  testing::internal::CaptureStderr();
  h.run();
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "kgen: 1 bank conflicts in 1 shared-memory accesses\n");
  ScopedVariable wrong("KGEN_BANK_CONFLICTS", "yes");
  EXPECT_EQ(messageOf<ValueError>([&] { h.run(); }),
            "KGEN_BANK_CONFLICTS must be a whole number, not 'yes'");
}

} // namespace
} // namespace kgen::emulator
