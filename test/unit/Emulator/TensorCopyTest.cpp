// Tensor maps, tensor copies and mbarriers.
#include "Harness.h"

#include <cmath>

namespace kgen::emulator {
namespace {

TEST(TensorCopy, SwizzlesAndFillsWithZeros) {
  Harness h("KG_TENSOR_MAP x, int *y, int width", R"(
    int *s = kg_shared<int>(0);
    long long *full = kg_shared<long long>(2048);
    kg_tma_prefetch(x);
    kg_mbarrier_init(full, 1); kg_mbarrier_init_fence();
    kg_mbarrier_expect(full, 16 * width);
    kg_tma_load(s, x, full, 36, -2);
    kg_store(y + 512, kg_load<int>(s, true), true);
    kg_mbarrier_wait(full, 0);
    for (int i = 0; i < 4 * width; ++i) kg_store(y + i, kg_load<int>(s + i, true), true);)",
            1);
  std::vector<int> x = counting<int>(440), y(513);
  for (int swizzle : {0, 32, 64, 128}) {
    int width = swizzle == 0 ? 48 : swizzle;
    h.launch.arguments.clear();
    h.passMap(x, 44, {width / 4, 16}, swizzle).pass(y).select(width);
    std::get<TensorMapArgument>(h.launch.arguments[0]).shape[0] = 42;
    h.run();
    EXPECT_EQ(y[512], -1) << "the load landed before its wait";
    for (int row = 0; row < 16; ++row)
      for (int column = 0; column < width / 4; ++column) {
        int flip = swizzle == 0 ? 0 : row * width / 128 % (width / 16);
        ASSERT_EQ(y[row * width / 4 + (column ^ flip * 4)],
                  row >= 2 && row < 12 && column < 6 ? (row - 2) * 44 + 36 + column : 0);
      }
  }
}

TEST(TensorCopy, AStoreIsClippedAndReadsAtItsWait) {
  Harness h("KG_TENSOR_MAP y", R"(
    int *s = kg_shared<int>(0);
    for (int i = 0; i < 16; ++i) kg_store(s + i, i + 1, true);
    kg_async_fence();
    kg_tma_store(s, y, 4, 1, 0); kg_tma_commit();
    kg_tma_wait<1>();
    kg_store(s, 99, true);
    kg_tma_wait<0>();)",
            1);
  std::vector<int> y(32);
  h.launch.arguments = {TensorMapArgument{h.addSlot(y), 4, {6, 2, 2}, {32, 64}, {4, 2, 2}, 0}};
  h.run();
  std::vector<int> expected(32);
  expected[12] = 99;
  expected[13] = 2;
  expected[28] = 9;
  expected[29] = 10;
  EXPECT_EQ(y, expected);
}

TEST(TensorCopy, ALateArrivalLandsItsCopiesAtTheWait) {
  Harness h("float *x, float *y, int k", R"(
    float *s = kg_shared<float>(0);
    long long *full = kg_shared<long long>(2048);
    kg_mbarrier_init(full, 1);
    kg_copy_async(s, x + 4, true);
    kg_mbarrier_arrive_late(full);
    kg_store(y, kg_load<float>(s, true), true);
    if (k == 0) kg_mbarrier_wait(full, 0);
    kg_store(y + 1, kg_load<float>(s, true), true);)",
            1);
  std::vector<float> x = counting<float>(8), y(2);
  h.pass(x, y).select(0).run();
  EXPECT_TRUE(std::isnan(y[0]));
  EXPECT_EQ(y[1], 4);
  EXPECT_THROW(h.select(1).run(), Fault);
}

TEST(TensorCopy, MistakesAreFaults) {
  Harness h("KG_TENSOR_MAP x, int k", R"(
    int *s = kg_shared<int>(0);
    long long *full = kg_shared<long long>(2048);
    if (k != 0) kg_mbarrier_init(full, k == 1 ? 0 : 1);
    kg_mbarrier_expect(full, k == 2 ? 80 : k == 3 ? -1 : 64);
    if (k == 4) kg_mbarrier_arrive(full);
    if (k == 5) kg_tma_load(s, x, full, 0);
    if (k == 6) kg_tma_load(s, x, full, 2, 0);
    if (k == 7) kg_tma_load(s + 4, x, full, 0, 0);
    if (k == 8) kg_tma_multicast(s, x, full, 3, 0, 0);
    kg_tma_load(s, x, full, 0, 0);
    if (k != 9) kg_mbarrier_wait(full, k == 10 ? 2 : 0);
    kg_tma_store(s, x, 0, k == 11 ? -1 : 0);)",
            1);
  std::vector<int> x(64);
  h.passMap(x, 8, {4, 4}, 0);
  int k = 0;
  for (const char *cause :
       {"the mbarrier at shared byte 2048 of block 0 is not initialized, or has been overwritten",
        "an mbarrier counts 1 to 1048575 arrivals, not 0",
        "wait at the mbarrier at shared byte 2048, which lacks 0 arrivals and 16 bytes",
        "an mbarrier expects 0 to 1048575 bytes in a phase, and cannot add -1",
        "the mbarrier at shared byte 2048 gets more than its 1 arrivals in one phase",
        "a tensor load has 1 coordinates, but its map has 2 axes",
        "a tensor load starts at inner coordinate 2, which does not fall on 16 bytes",
        "a tensor load at byte 16 of shared memory is not aligned to 128 bytes",
        "a multicast has the mask 3 in a cluster of 1",
        "the thread exits before its tensor stores have read shared memory",
        "the parity of a phase is 0 or 1, not 2", "a tensor store starts at a negative coordinate"})
    EXPECT_CONTAINS(h.select(k++).cause(), cause);
  h.launch.overlap = true;
  EXPECT_CONTAINS(h.select(k).cause(), "a tensor store to global memory comes before kg_grid_wait");
  h.memory.slots[0].buffer.writable = false;
  EXPECT_EQ(h.cause(), "a tensor store changes tensor 0, which is read-only");
}

TEST(TensorCopy, AMulticastSignalsEachBlock) {
  Harness h("KG_TENSOR_MAP x, int *y, int k", R"(
    int *s = kg_shared<int>(0);
    long long *full = kg_shared<long long>(2048), *done = full + 1;
    if (t == 0) { kg_mbarrier_init(full, 1); kg_mbarrier_init(done, 64); }
    kg_cluster_arrive(); kg_cluster_wait();
    if (t == 0) { kg_mbarrier_expect(full, 256); kg_tma_multicast(s + 32 * b, x, full, 3, 0, b); }
    if (k == 1) return;
    kg_mbarrier_wait(full, 0);
    kg_store(y + 32 * b + t, kg_load<int>(s + 32 * (1 - b) + t, true) ^ 32, true);
    kg_mbarrier_arrive_peer(done, 0); kg_mbarrier_arrive_peer(done, 1);
    if (k != 2) kg_mbarrier_wait(done, 0);)");
  std::vector<int> x = counting<int>(64), y(64);
  h.passMap(x, 32, {32, 1}, 0).pass(y).launch.blocks = h.launch.cluster = 2;
  h.select(0).run();
  EXPECT_EQ(y, x);
  EXPECT_EQ(h.select(1).cause(),
            "the block exits while a tensor load to its shared memory is in flight");
  EXPECT_CONTAINS(h.select(2).cause(), ", which has exited");
}

TEST(TensorMap, FollowsTheDriversRules) {
  Harness h("KG_TENSOR_MAP x", "");
  std::vector<int> x(4096);
  Address base = h.addSlot(x);
  auto cause = [&](TensorMapArgument map) {
    h.launch.arguments = {std::move(map)};
    std::string text = h.report(), lead = "the tensor map in argument 0 is invalid: ";
    return text.starts_with(lead) ? text.substr(lead.size()) : "?" + text;
  };
  EXPECT_EQ(cause({base, 4, {}, {}, {}}), "it has 0 axes, not 1 to 5");
  EXPECT_EQ(cause({base, 4, {8, 8}, {}, {4, 4}}),
            "it needs a box size for each axis and a stride for all but the first");
  EXPECT_EQ(cause({base, 3, {8}, {}, {16}}), "an element has 3 bytes");
  EXPECT_EQ(cause({{0, 8}, 4, {8}, {}, {4}}), "its base is not aligned to 16 bytes");
  EXPECT_EQ(cause({base, 4, {0}, {}, {4}}), "size 0 is not from 1 to 2^32");
  EXPECT_EQ(cause({base, 4, {8}, {}, {260}}), "box size 260 is not from 1 to 256");
  EXPECT_EQ(cause({base, 4, {6, 8}, {24}, {4, 4}}),
            "stride 24 is not a multiple of 16 from 0 to 2^40");
  EXPECT_EQ(cause({base, 4, {8}, {}, {6}}), "a row of the box has 24 bytes, not a multiple of 16");
  EXPECT_EQ(cause({base, 4, {8}, {}, {4}, 16}), "the swizzle is 16 bytes, not 0, 32, 64 or 128");
  EXPECT_EQ(cause({base, 4, {8}, {}, {32}, 64}),
            "a row of the box has 128 bytes, but the swizzle has 64");
  EXPECT_EQ(cause({base, 4, {8, 8}, {32}, {256, 256}}),
            "a box of 262144 bytes does not fit shared memory");
  EXPECT_EQ(cause({base, 4, {4097}, {}, {4}}), "it reaches outside tensor 0");
}

} // namespace
} // namespace kgen::emulator
