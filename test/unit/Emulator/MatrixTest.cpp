// Matrix instructions, against GEMMs in double and against AMD's tables of their layouts.
#include "Harness.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <random>

namespace kgen::emulator {
namespace {

/// An element type, and its code for 1. Adding `twice` to that doubles the value.
struct Element {
  const char *name;
  int bytes;
  uint32_t one, twice;
};
constexpr Element F32 = {"float", 4, 0x3F800000, 0x800000}, F16 = {"kg_f16", 2, 0x3C00, 0x400},
                  Bf16 = {"kg_bf16", 2, 0x3F80, 0x80}, E4m3 = {"kg_f8e4m3", 1, 0x38, 8},
                  E5m2 = {"kg_f8e5m2", 1, 0x3C, 4}, E4m3Fnuz = {"kg_f8e4m3fnuz", 1, 0x40, 8},
                  E5m2Fnuz = {"kg_f8e5m2fnuz", 1, 0x40, 4}, I8 = {"kg_i8", 1, 1, 0};
/// With low bits that the instruction must ignore.
constexpr Element Tf32 = {"kg_tf32", 4, 0x3F801FFF, 0x800000};

/// Random values from 1, 2, 4, 8 and their negatives, so that every sum is exact. K is the columns.
struct Operand {
  Operand(Element type, int rows, int depth, unsigned seed) : type(type), depth(depth) {
    std::minstd_rand random(seed);
    for (int i = 0; i < rows * depth; ++i) {
      int exponent = static_cast<int>(random() % 4), sign = static_cast<int>(random() / 8 % 2);
      int value = (1 - 2 * sign) * (1 << exponent);
      values.push_back(value);
      codes.push_back(type.twice == 0 ? value
                                      : (type.one + exponent * type.twice) |
                                            uint32_t(sign) << (8 * type.bytes - 1));
    }
  }
  void write(std::vector<char> &to, int byte, int row, int k) const {
    std::memcpy(&to.at(byte), &codes[row * depth + k], type.bytes);
  }
  double dot(int row, const Operand &other, int otherRow) const {
    const double *own = &values[size_t(row) * depth];
    return std::inner_product(own, own + depth, &other.values[size_t(otherRow) * depth], 0.0);
  }

  Element type;
  int depth;
  std::vector<double> values;
  std::vector<uint32_t> codes;
};

/// Where element (row, column) of A, B or D lies.
struct Place {
  char matrix;
  int row, column, lane, element;
};

std::string text(int number) { return std::to_string(number); }
std::string sumType(Element type) { return type.twice == 0 ? "int" : "float"; }

/// `copies` lanes hold each element of an operand.
Harness mmaKernel(const char *target, int m, int n, int k, Element a, Element b, int copies = 1) {
  int lanes = lookupTarget(target).lanes, count = m * n / lanes;
  auto fragment = [&](const std::string &name, int bytes) {
    return "kg_load<kg_vec<int, " + text(bytes / 4) + ">>(" + name + " + t * " + text(bytes) +
           ", true)";
  };
  return {"char *x, char *w, float *y",
          sumType(a) + " d[16]; for (int i = 0; i < 16; ++i) d[i] = 100;" + "kg_mma<" + text(m) +
              "," + text(n) + "," + text(k) + "," + a.name + "," + b.name + ">(d, " +
              fragment("x", copies * m * k * a.bytes / lanes) + ", " +
              fragment("w", copies * n * k * b.bytes / lanes) + "); for (int i = 0; i < " +
              text(count) + "; ++i) kg_store(y + t * 16 + i, float(d[i]), true);",
          lanes, target};
}

void checkMma(const char *target, int m, int n, int k, Element typeA, Element typeB,
              const std::vector<Place> &places, int copies = 1) {
  SCOPED_TRACE(std::string(target) + " " + text(m) + "x" + text(k) + " " + typeA.name);
  ASSERT_EQ(std::ssize(places), copies * (m * k + k * n) + m * n);
  Harness h = mmaKernel(target, m, n, k, typeA, typeB, copies);
  int lanes = h.target.lanes / copies;
  Operand a(typeA, m, k, 1), b(typeB, n, k, 2);
  std::vector<char> x(a.codes.size() * copies * typeA.bytes),
      w(b.codes.size() * copies * typeB.bytes);
  std::vector<float> y(1024);
  for (const Place &p : places) {
    if (p.matrix == 'A')
      a.write(x, (p.lane * m * k / lanes + p.element) * typeA.bytes, p.row, p.column);
    if (p.matrix == 'B')
      b.write(w, (p.lane * n * k / lanes + p.element) * typeB.bytes, p.column, p.row);
  }
  h.pass(x, w, y).run();
  for (const Place &p : places)
    if (p.matrix == 'D')
      ASSERT_EQ(y[p.lane * 16 + p.element], 100 + a.dot(p.row, b, p.column));
}

/// As PTX describes m8n8 and m16n8, with `bytes` of K.
void checkMmaSync(const char *target, int rows, int bytes, Element a, Element b) {
  int depth = bytes / a.bytes, run = 4 / a.bytes;
  std::vector<Place> places;
  for (int row = 0; row < rows; ++row) {
    for (int k = 0; k < depth; ++k) {
      int lane = row % 8 * 4 + k / run % 4, half = k / run / 4;
      places.push_back({'A', row, k, lane, (half * 2 + row / 8) * run + k % run});
      if (row < 8)
        places.push_back({'B', k, row, lane, half * run + k % run});
    }
    for (int column = 0; column < 8; ++column)
      places.push_back({'D', row, column, row % 8 * 4 + column / 2, row / 8 * 2 + column % 2});
  }
  checkMma(target, rows, 8, depth, a, b, places);
}

TEST(Mma, MatchesTheProduct) {
  for (auto [a, b] : {std::pair{F16, F16}, {Bf16, Bf16}, {Tf32, Tf32}, {I8, I8}, {E4m3, E5m2}})
    checkMmaSync("sm_89", 16, 32, a, b);
  checkMmaSync("sm_75", 16, 16, F16, F16);
  checkMmaSync("sm_75", 8, 16, I8, I8);
}

struct Mfma {
  const char *target;
  int side, perLane;
  Element a, b;
};

std::vector<Mfma> everyMfma() {
  std::vector<Mfma> all;
  for (int side : {16, 32})
    all.insert(all.end(), {{"gfx90a", side, 4, F16, F16},
                           {"gfx942", side, 4, Bf16, Bf16},
                           {"gfx90a", side, 1, F32, F32},
                           {"gfx90a", side, 4, I8, I8},
                           {"gfx942", side, 8, I8, I8},
                           {"gfx942", side, 8, E4m3Fnuz, E5m2Fnuz},
                           {"gfx950", side, 8, F16, F16},
                           {"gfx950", side, 8, E5m2, E4m3},
                           {"gfx950", side, 16, I8, I8},
                           {"gfx942", side, 2, Tf32, Tf32}});
  return all;
}

TEST(Mfma, MatchesTheProduct) {
  for (auto [target, side, perLane, a, b] : everyMfma()) {
    int depth = perLane * 64 / side;
    std::vector<Place> places;
    for (int row = 0; row < side; ++row) {
      for (int k = 0; k < depth; ++k) {
        places.push_back({'A', row, k, row + k / perLane * side, k % perLane});
        places.push_back({'B', k, row, row + k / perLane * side, k % perLane});
      }
      for (int column = 0; column < side; ++column)
        places.push_back({'D', row, column, (column + row / 4 * side) % 64,
                          row % 4 + (side == 32 ? row / 8 * 4 : 0)});
    }
    checkMma(target, side, side, depth, a, b, places);
  }
}

std::vector<Place> placesIn(std::ifstream &table) {
  table.ignore(100, '\n');
  std::vector<Place> places;
  Place p{};
  for (char comma = 0; table >> p.matrix >> comma >> p.row >> comma >> p.column >> comma >>
                       p.lane >> comma >> p.element;)
    places.push_back(p);
  return places;
}

TEST(Mfma, MatchesEveryRowOfAmdsTables) {
  for (auto [target, side, perLane, a, b] : everyMfma()) {
    // There is no table for xf32 or CDNA4's i8, and the others share theirs by shape.
    if (perLane == 2 || perLane == 16)
      continue;
    int depth = perLane * 64 / side;
    std::string path = KGEN_SOURCE_DIR "/../shared/data/mfma/cdna3_v_mfma_f32_" + text(side) + "x" +
                       text(side) + "x" + text(depth);
    path += std::array{"_f32.csv", "_f16.csv", "_fp8_fp8.csv"}[perLane / 4];
    std::ifstream table(path);
    if (!table)
      GTEST_SKIP() << "the tables from AMD's matrix instruction calculator are absent: " << path;
    checkMma(target, side, side, depth, a, b, placesIn(table));
  }
}

TEST(Wmma, MatchesEveryRowOfAmdsTables) {
  for (auto [target, file, copies] : {std::tuple{"gfx1100", "rdna3", 2}, {"gfx1201", "rdna4", 1}})
    for (Element type : {F16, Bf16}) {
      std::string path = KGEN_SOURCE_DIR "/../shared/data/mfma/";
      std::ifstream table(path.append(file).append("_v_wmma_f32_16x16x16_f16.csv"));
      if (!table)
        GTEST_SKIP() << "the tables from AMD's matrix instruction calculator are absent: " << path;
      checkMma(target, 16, 16, 16, type, type, placesIn(table), copies);
    }
}

TEST(Wmma, TheHalvesOfAnRdna3WaveMustAgree) {
  std::vector<char> x(4096), y(4096);
  x[size_t{19} * 32] = 1;
  EXPECT_EQ(mmaKernel("gfx1100", 16, 16, 16, F16, F16, 2).pass(x, x, y).cause(),
            "lanes 3 and 19 of a WMMA hold different operands");
}

TEST(Mma, RefusesAnInstructionThatTheTargetLacks) {
  auto cause = [](const char *target, int m, int n, int k, Element type) {
    std::vector<char> x(4096);
    return mmaKernel(target, m, n, k, type, type).pass(x, x, x).cause();
  };
  EXPECT_EQ(cause("sm_80", 16, 8, 32, E4m3),
            "sm_80 has no instruction for a 16x8x32 product of f8e4m3 and f8e4m3");
  EXPECT_CONTAINS(cause("sm_90", 16, 8, 8, F32), "sm_90 has no instruction");
  EXPECT_CONTAINS(cause("gfx942", 16, 16, 16, I8), "gfx942 has no instruction");
  EXPECT_CONTAINS(cause("gfx942", 16, 16, 32, E4m3), "gfx942 has no instruction");
  EXPECT_CONTAINS(cause("sm_75", 16, 8, 16, F16), "sm_75 has no instruction");
  EXPECT_CONTAINS(cause("gfx950", 16, 16, 32, E4m3Fnuz), "gfx950 has no instruction");
  EXPECT_CONTAINS(cause("gfx1100", 16, 16, 16, F16), "gfx1100 has no instruction");
  EXPECT_CONTAINS(cause("gfx90a", 32, 32, 4, Tf32), "gfx90a has no instruction");
}

constexpr const char *StoreAccumulators = R"(
  for (int i = 0; i < N / 2; ++i) {
    int row = t % 128 / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + t % 4 * 2 + i % 2;
    kg_store(y + row * pitch + column, float(d[i]), true);
  })";

/// Checks one instruction on operands that the test lays out in shared memory itself.
void checkWgmma(Element typeA, Element typeB, int n, bool transposed) {
  std::string flag = transposed ? "true" : "false";
  Harness h("char *image, float *y, long long fields",
            "constexpr int N = " + text(n) + ", pitch = N;" + sumType(typeA) + R"( d[N / 2];
    char *s = kg_shared<char>(0);
    for (int i = t * 16; i < 65536; i += 2048) kg_store(s + i, kg_load<kg_vec<int, 4>>(image + i, true), true);
    kg_async_fence(); kg_barrier(); kg_pin(d); kg_wgmma_fence();
    for (int i = 0; i < 2; ++i) kg_wgmma<N, )" +
                typeA.name + "," + typeB.name + "," + flag + "," + flag +
                R"(>(d, kg_descriptor(s, fields), kg_descriptor(s + 16384, fields), i > 0);
    kg_wgmma_commit(); kg_wgmma_wait<0>();)" +
                StoreAccumulators,
            128);
  h.sharedBytes = 65536;
  int depth = 32 / typeA.bytes;
  Operand a(typeA, 64, depth, 3), b(typeB, n, depth, 4);
  std::vector<char> image(65536);
  std::vector<float> y(size_t{64} * n);
  h.pass(image, y).select(0);
  for (auto [mode, width] : {std::pair{0, 16}, {1, 128}, {2, 64}, {3, 32}}) {
    SCOPED_TRACE(std::string(typeA.name) + " width " + text(width) + " transposed " + flag);
    int leading = mode == 0 ? 128 : 16 * width, stride = mode == 0 ? 256 : 8 * width;
    auto byteOf = [&](int row, int k) {
      int along = (transposed ? row : k) * typeA.bytes, line = transposed ? k : row;
      int byte = along / width * leading + along % width + line * width;
      if (mode == 0)
        byte = row / 8 * stride + k / (depth / 2) * leading + line % 8 * 16 + along % 16;
      return byte ^ byte / 128 % (width / 16) * 16;
    };
    for (int k = 0; k < depth; ++k) {
      for (int row = 0; row < 64; ++row)
        a.write(image, byteOf(row, k), row, k);
      for (int row = 0; row < n; ++row)
        b.write(image, 16384 + byteOf(row, k), row, k);
    }
    h.launch.arguments[2] = SizeArgument{
        int64_t{mode} << 62 | int64_t{stride / 16} << 32 | leading / 16 << 16, DType::I64};
    h.run();
    for (int i = 0; i < 64 * n; ++i)
      ASSERT_EQ(y[i], 2 * a.dot(i / n, b, i % n)) << i;
  }
}

TEST(Wgmma, DecodesEveryLayoutAndType) {
  checkWgmma(F16, F16, 8, false);
  checkWgmma(F16, F16, 136, true);
  checkWgmma(Bf16, Bf16, 256, false);
  checkWgmma(Tf32, Tf32, 24, false);
  checkWgmma(E5m2, E4m3, 40, false);
  checkWgmma(I8, I8, 48, false);
}

TEST(Wgmma, MistakesAreFaults) {
  Harness h("int k", R"(
    float d[4]; int e[20];
    if (k != 0) kg_wgmma_fence();
    if (k == 1) kg_wgmma<40, kg_i8, kg_i8, false, false>(e, 0, 0, false);
    if (k == 2) kg_wgmma<8, kg_tf32, kg_tf32, false, true>(d, 0, 0, false);
    long long a = k == 3 ? 1ll << 49 : k == 4 ? 256 : k == 5 ? t == 9 : 0;
    kg_wgmma<8, kg_f16, kg_f16, false, false>(d, a, 0, false);
    if (k != 6 && (k != 7 || t != 9)) kg_wgmma_commit();
    kg_wgmma_wait<0>();)",
            128);
  int k = 0;
  for (const char *cause :
       {"a wgmma comes before the first kg_wgmma_fence",
        "sm_90 has no wgmma for a 64x40x32 product of i8 and i8",
        "wgmma transposes only 16-bit operands",
        "a wgmma descriptor has a base offset or reserved bits set",
        "a wgmma operand of 16 bytes at byte 4096 is outside the 4096 bytes of shared memory",
        "the operands of a wgmma differ from those of thread ",
        "the thread exits without waiting for its wgmma",
        " has committed a different number of wgmma"})
    EXPECT_CONTAINS(h.select(k++).cause(), cause);
}

TEST(Wgmma, APipelinedProductIsRightOnlyWithEveryWait) {
  // A is K-major and B is N-major, both with the usual constants for a swizzle of 128 bytes.
  Harness h("KG_TENSOR_MAP x, KG_TENSOR_MAP w, float *y, int mistake", std::string(R"(
    constexpr int N = 128, pitch = 512, Stage = 32768;
    char *s = kg_shared<char>(0);
    long long *full = kg_shared<long long>(2 * Stage), *empty = full + 2;
    if (t < 2) { kg_mbarrier_init(full + t, 1); kg_mbarrier_init(empty + t, 8); }
    kg_barrier();
    if (t >= 256) {
      kg_registers_release<40>();
      for (int k = 0; k < 8 && t == 256; ++k) {
        char *stage = s + k % 2 * Stage;
        kg_mbarrier_wait(empty + k % 2, k / 2 % 2 ^ 1);
        kg_mbarrier_expect(full + k % 2, Stage);
        kg_tma_load(stage, x, full + k % 2, k * 64, b / 4 * 128);
        for (int j = 0; j < 2; ++j)
          kg_tma_load(stage + 16384 + j * 8192, w, full + k % 2, b % 4 * 128 + j * 64, k * 64);
      }
      return;
    }
    kg_registers_acquire<232>();
    float d[64];
    for (int k = 0; k < 8; ++k) {
      char *stage = s + k % 2 * Stage;
      if (mistake != 1 || k != 1) kg_mbarrier_wait(full + k % 2, k / 2 % 2);
      kg_wgmma_fence();
      for (int j = 0; j < 4; ++j)
        kg_wgmma<N, kg_f16, kg_f16, false, true>(d,
            kg_descriptor(stage + t / 128 * 8192 + j * 32, 0x4000004000010000),
            kg_descriptor(stage + 16384 + j * 2048, 0x4000004002000000), k + j > 0);
      kg_wgmma_commit();
      bool release = k > 0 && t % 32 == 0;
      if (release && mistake == 2) kg_mbarrier_arrive(empty + (k - 1) % 2);
      kg_wgmma_wait<1>();
      if (release && mistake != 2) kg_mbarrier_arrive(empty + (k - 1) % 2);
    }
    kg_wgmma_wait<0>();
    y += (b / 4 * 128 + t / 128 * 64) * pitch + b % 4 * 128;)") + StoreAccumulators,
            384);
  constexpr int Size = 512;
  Operand a(F16, Size, Size, 5), b(F16, Size, Size, 6);
  std::vector<uint16_t> x(a.codes.begin(), a.codes.end()), w(x.size());
  for (int i = 0; i < Size * Size; ++i)
    w[i] = b.codes[i % Size * Size + i / Size];
  std::vector<float> y(x.size());
  h.passMap(x, Size, {64, 128}, 128).passMap(w, Size, {64, 64}, 128).pass(y).launch.blocks = 16;
  h.sharedBytes = 65536 + 32;
  h.select(0).run();
  for (int i = 0; i < Size * Size; i += 37)
    ASSERT_EQ(y[i], a.dot(i / Size, b, i % Size)) << i;
  EXPECT_CONTAINS(h.select(1).cause(), " while a tensor load to it is in flight");
  h.select(2).run();
  EXPECT_TRUE(std::isnan(y[0]));
}

} // namespace
} // namespace kgen::emulator
