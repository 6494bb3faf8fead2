// Compiling, loading and launching, and the arithmetic that kernels get from the library.
#include "Harness.h"

#include <bit>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>
#include <thread>

namespace kgen::emulator {
namespace {

TEST(HostCompiler, SaysWhereItLooked) {
  ScopedVariable chosen("KGEN_HOST_CXX", nullptr), path("PATH", "/no/such/folder");
  EXPECT_EQ(messageOf<ToolchainError>(findHostCompiler),
            "the emulator needs a host C++ compiler, but there is no c++, g++ or clang++ on PATH "
            "(/no/such/folder); install one, or set KGEN_HOST_CXX");
  ScopedVariable wrong("KGEN_HOST_CXX", "c++ -O2");
  EXPECT_CONTAINS(messageOf<ToolchainError>(findHostCompiler),
                  "KGEN_HOST_CXX names 'c++ -O2', which is not a program");
}

TEST(HostCompiler, IdentityFollowsTheProgram) {
  std::string identity = findHostCompiler().identity;
  EXPECT_EQ(findHostCompiler().identity, identity);
  ScopedVariable other("KGEN_HOST_CXX", "false");
  EXPECT_NE(findHostCompiler().identity, identity);
  EXPECT_CONTAINS(messageOf<ToolchainError>([] { Harness("", ""); }),
                  "false failed to compile a kernel for the emulator");
}

TEST(HostCompiler, ReportsWhatDoesNotCompile) {
  EXPECT_CONTAINS(messageOf<ToolchainError>([] { Harness("", "kg_unknown();"); }), "body:2:");
  EXPECT_CONTAINS(messageOf<ToolchainError>([] { Harness("", "float d[1 << 20]; kg_pin(d);"); }),
                  "frame size");
  ScopedVariable folder("TMPDIR", "/no/such/folder");
  EXPECT_CONTAINS(messageOf<ToolchainError>([] { Harness("", ""); }),
                  "the emulator cannot make a temporary folder (see TMPDIR)");
}

TEST(HostPrelude, HasEveryOperationOfTheGpuPreludes) {
  auto read = [](const std::filesystem::path &path) {
    return (std::stringstream() << std::ifstream(path).rdbuf()).str();
  };
  std::string host = read(KGEN_SOURCE_DIR "/lib/Emulator/prelude/host.h") +
                     read(KGEN_SOURCE_DIR "/lib/Printer/prelude/common.h");
  std::regex declaration(R"(KG_DEVICE [^(;]*?\b(kg_\w+\())");
  int checked = 0;
  for (const char *name : {"cuda.h", "hopper.h", "hip.h"}) {
    std::string text = read(std::filesystem::path(KGEN_SOURCE_DIR "/lib/Printer/prelude") / name);
    for (std::sregex_iterator match(text.begin(), text.end(), declaration), end; match != end;
         ++match, ++checked)
      EXPECT_TRUE(host.find(" " + match->str(1)) != std::string::npos ||
                  host.find("*" + match->str(1)) != std::string::npos)
          << match->str(1) << " of " << name;
  }
  EXPECT_GT(checked, 50);
}

TEST(Kernel, RefusesDamagedBytes) {
  Target target = lookupTarget("gfx942");
  std::string binary =
      compile(findHostCompiler(), "KG_KERNEL(64, 1) KG_WAVES(2) void kgen_kernel() {}", target);
  EXPECT_NO_THROW(Kernel(binary, target).run({.blocks = 1, .threads = 64}, 0, {}));
  for (const std::string &bytes : {std::string(), binary.substr(0, 5000), "x" + binary.substr(1)})
    EXPECT_EQ(
        messageOf<ToolchainError>([&] { Kernel(bytes, target); }),
        "the emulator cannot load a kernel: it is damaged, or another version of kgen made it");
  EXPECT_CONTAINS(messageOf<ToolchainError>([&] { Kernel(binary, lookupTarget("sm_80")); }),
                  "it was not compiled for sm_80");
}

TEST(Kernel, SeveralStayLoadedAndRunAtOnce) {
  std::vector<int> first(6400), second(6400);
  Harness one("int *y", "kg_barrier(); kg_store(y + b * 32 + t, 1, true);");
  Harness two("int *y", "kg_barrier(); kg_store(y + b * 32 + t, 2, true);");
  one.pass(first).launch.blocks = two.pass(second).launch.blocks = 200;
  std::thread other([&] { one.run(); });
  two.run();
  other.join();
  EXPECT_EQ(first, std::vector<int>(6400, 1));
  EXPECT_EQ(second, std::vector<int>(6400, 2));
}

TEST(Launch, PassesEachKindOfArgument) {
  Harness h("long long *y, float f, int i, long long l, int size, long long *scratch", R"(
    kg_store(y + b, (long long)(f * 4) + i + l + size + kg_block_count(), t == 0);
    kg_store(scratch + b, (long long)b, t == 0);)");
  std::vector<int64_t> y(4), scratch(3);
  h.addSlot(y);
  h.memory.slots.insert(h.memory.slots.end(),
                        {{.real = 0.25}, {.integer = -20}, {.integer = 1LL << 40}});
  h.memory.workspace = {scratch.data(), 0, 24};
  h.launch.blocks = 3;
  h.launch.arguments = {Address{0, 8},
                        ScalarArgument{1, DType::F32},
                        ScalarArgument{2, DType::I32},
                        ScalarArgument{3, DType::I64},
                        SizeArgument{300},
                        Address{}};
  poison(h.memory.workspace);
  EXPECT_TRUE(std::isnan(std::bit_cast<double>(scratch[2])));
  h.run();
  int64_t sum = (1LL << 40) + 284;
  EXPECT_EQ(y, (std::vector<int64_t>{0, sum, sum, sum}));
  EXPECT_EQ(scratch, counting<int64_t>(3));
}

TEST(Launch, IsCheckedAsADriverWould) {
  Harness h("int n", "", 64);
  auto with = [&](Launch launch) {
    h.launch = std::move(launch);
    return h.report();
  };
  EXPECT_EQ(with({0, 64}), "the launch has 0 blocks, but sm_90 allows 1 to 2147483647");
  EXPECT_EQ(with({1, 2048}), "the launch has 2048 threads per block, but sm_90 allows 1 to 1024");
  EXPECT_EQ(with({1, 96}), "the launch has 96 threads per block, but the kernel is bounded to 64");
  EXPECT_EQ(with({16, 64, 16}), "the launch has 16 blocks per cluster, but sm_90 allows 1 to 8");
  EXPECT_EQ(with({3, 64, 2}), "clusters of 2 do not divide a grid of 3");
  EXPECT_EQ(with({1, 64}), "the kernel takes 1 arguments, but the launch has 0");
  auto passing = [&](KernelArgument argument) {
    return with({1, 64, 1, false, {std::move(argument)}});
  };
  EXPECT_EQ(passing(Address{}), "argument 0 is a pointer, but the kernel takes i32");
  EXPECT_EQ(passing(Address{2}), "the launch names slot 2, but the call has 0 slots");
  EXPECT_EQ(passing(ScalarArgument{-1}), "argument 0 takes the workspace for a scalar");
  EXPECT_EQ(passing(SizeArgument{1LL << 31}), "argument 0 is 2147483648, which does not fit i32");
  h.sharedBytes = 232449;
  EXPECT_EQ(h.report(),
            "the launch has 232449 bytes of shared memory, but sm_90 allows 0 to 232448");
}

TEST(Launch, RefusesWhatTheTargetLacks) {
  Harness h("int k", R"(
    if (k == 0) kg_copy_async(kg_shared<int>(0), nullptr, false);
    if (k == 1) kg_grid_wait();
    if (k == 2) kg_cluster_arrive();
    if (k == 3) kg_mbarrier_init(kg_shared<long long>(0), 1);
    if (k == 4) kg_registers_release<40>();)",
            64, "gfx90a");
  int k = 0;
  for (std::string feature : {"asynchronous copies", "programmatic dependent launch", "clusters",
                              "mbarriers", "setmaxnreg"})
    EXPECT_EQ(h.select(k++).cause(), "gfx90a has no " + feature);
  h.launch.overlap = true;
  EXPECT_EQ(h.report(), "gfx90a has no programmatic dependent launch");
}

TEST(Launch, NeitherCrashesNorHangs) {
  Harness h("int k", R"(
    int d[4] = {};
    if (k == 0 && t == 3) d[0] = t / k;
    if (k == 4) d[k] = 1;
    if (k == 1) for (;;) {}
    if (k == 2) while (true) kg_barrier();)");
  h.options.iterationLimit = 1000;
  EXPECT_EQ(h.select(0).report(), "block 0, thread 3: an integer is divided by zero");
  EXPECT_EQ(h.select(4).cause(), "an array of registers is indexed out of range");
  for (int k : {1, 2})
    EXPECT_EQ(h.select(k).cause(), "the kernel seems to hang: its loops have run 1000 times");
  EXPECT_EQ(h.select(3).report(), "no fault");
}

TEST(Numbers, HalvesRoundToNearestEven) {
  // Each finite f16 comes back as itself, and the point midway to the next as the even one.
  Harness h("unsigned *y", R"(
    unsigned short code = b * 32 + t, next = code + 1;
    float low = kg_widen(kg_f16{code}), high = code == 0x7BFF ? 65536 : kg_widen(kg_f16{next});
    kg_store(y + code, kg_narrow_pair<kg_f16>(-low, (low + high) / 2), true);)");
  std::vector<uint32_t> y(0x7C00);
  h.pass(y).launch.blocks = 0x7C00 / 32;
  h.run();
  for (uint32_t code = 0; code < y.size(); ++code)
    ASSERT_EQ(y[code], (code | 0x8000) | (code + code % 2) << 16) << code;
}

TEST(Numbers, FunctionsAndConversionsMatchDoubles) {
  Harness h("float *y", R"(
    float x = 0.75f, nan = __builtin_nanf(""), values[] = {
        kg_abs(-x), kg_sqrt(x), kg_rsqrt(x), kg_exp(x), kg_log(x), kg_pow(x, 3), kg_sin(x),
        kg_cos(x), kg_tanh(x), kg_erf(x), kg_fast_exp2(x), kg_fast_reciprocal(x),
        kg_maximum(x, 2), kg_minimum(x, 2), kg_fast_exp2(-130), kg_widen(kg_f16{0x3555}),
        kg_widen(kg_f16{1}), kg_widen(kg_narrow<kg_bf16>(259.f)),
        kg_widen(kg_narrow<kg_f8e4m3>(1e6f)), float(kg_to_i32(2.5f)), float(kg_to_i32(nan)),
        float(kg_to_i32(1e20f)), float(kg_to_i64(-1e30f)), kg_maximum(nan, x), kg_maximum(x, nan),
        kg_minimum(nan, x), kg_minimum(x, nan), kg_widen(kg_narrow<kg_bf16>(nan))};
    kg_store(y + t, values[t], true);)",
            28);
  std::vector<float> y(28);
  h.pass(y).run();
  double x = 0.75;
  std::vector<double> expected = {x,
                                  std::sqrt(x),
                                  1 / std::sqrt(x),
                                  std::exp(x),
                                  std::log(x),
                                  x * x * x,
                                  std::sin(x),
                                  std::cos(x),
                                  std::tanh(x),
                                  std::erf(x),
                                  std::exp2(x),
                                  1 / x,
                                  2,
                                  x,
                                  0,
                                  1365.0 / 4096,
                                  0x1p-24,
                                  260,
                                  448,
                                  2,
                                  0,
                                  0x1p31,
                                  -0x1p63};
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_NEAR(y[i], expected[i], std::abs(expected[i]) * 2e-7) << i;
  for (size_t i = expected.size(); i < y.size(); ++i)
    EXPECT_TRUE(std::isnan(y[i])) << i;
}

} // namespace
} // namespace kgen::emulator
