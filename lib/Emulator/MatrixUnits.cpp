// Matrix instructions. Their layouts are spelled out here from the vendors' descriptions, and share
// nothing with the compiler's table, so that each checks the other.
#include "Machine.h"
#include "Numbers.h"

#include <cmath>
#include <cstring>

namespace kgen::emulator {
namespace {

using Four = float __attribute__((vector_size(16), aligned(4), may_alias));

/// Row-major matrices, large enough for any instruction. Sums of 64 i8 products are exact in f32.
struct Tiles {
  std::array<float, size_t{64} * 32> a;
  std::array<float, size_t{32} * 256> b;
  std::array<float, size_t{64} * 256> product;
};

Tiles &tiles() {
  thread_local auto scratch = std::make_unique<Tiles>();
  return *scratch;
}

void multiply(Tiles &tile, const kg_product &shape) {
  ptrdiff_t depth = shape.k, columns = shape.n;
  for (ptrdiff_t row = 0; row < shape.m; row += 2) {
    for (ptrdiff_t column = 0; column < columns; column += 8) {
      Four upperLeft = {}, upperRight = {}, lowerLeft = {}, lowerRight = {};
      const float *a = &tile.a[row * depth];
      for (ptrdiff_t k = 0; k < depth; ++k) {
        const auto *b = reinterpret_cast<const Four *>(&tile.b[k * columns + column]);
        upperLeft += a[k] * b[0];
        upperRight += a[k] * b[1];
        lowerLeft += a[depth + k] * b[0];
        lowerRight += a[depth + k] * b[1];
      }
      auto *upper = reinterpret_cast<Four *>(&tile.product[row * columns + column]);
      auto *lower = upper + columns / 4;
      upper[0] = upperLeft;
      upper[1] = upperRight;
      lower[0] = lowerLeft;
      lower[1] = lowerRight;
    }
  }
}

/// Adds to a thread's `count` accumulators. `place` says where each lies in the result.
template <class Place>
void accumulate(const Tiles &tile, const kg_product &shape, void *d, int count, bool keep,
                Place place) {
  if (shape.a == kg_element::I8) {
    auto *sums = static_cast<uint32_t *>(d);
    for (int i = 0; i < count; ++i)
      sums[i] = (keep ? sums[i] : 0) + static_cast<int32_t>(tile.product[place(i)]);
  } else {
    auto *sums = static_cast<float *>(d);
    for (int i = 0; i < count; ++i)
      sums[i] = (keep ? sums[i] : 0) + tile.product[place(i)];
  }
}

/// Each NVIDIA warp holds up to 16 rows. In each 8 x 8 of them, a lane has two neighbours.
void accumulateNvidia(const Tiles &tile, const kg_product &shape, int thread, void *d, bool keep) {
  int n = shape.n, first = (thread / 32 * 16 + thread % 32 / 4) * n + thread % 4 * 2;
  accumulate(tile, shape, d, shape.m == 8 ? 2 : n / 2, keep,
             [=](int i) { return first + (i >> 1 & 1) * 8 * n + (i >> 2) * 8 + (i & 1); });
}

bool isFp8(kg_element type) { return type == kg_element::E4m3 || type == kg_element::E5m2; }
bool isFnuz(kg_element type) {
  return type == kg_element::E4m3Fnuz || type == kg_element::E5m2Fnuz;
}

void mmaSync(std::span<Thread> warp, const kg_product &shape, const Target &target) {
  Tiles &tile = tiles();
  // Four lanes hold 16 bytes of K, a word each. A's words go down 8 rows before they go along K.
  int perWord = 4 / bytesOf(shape.a);
  for (int lane = 0; lane < 32; ++lane) {
    const auto *a = static_cast<const uint32_t *>(warp[lane].a);
    const auto *b = static_cast<const uint32_t *>(warp[lane].b);
    for (int k = lane % 4 * perWord; k < shape.k; k += 4 * perWord) {
      for (int row = lane / 4; row < shape.m; row += 8)
        decode(shape.a, a++, perWord, &tile.a[row * shape.k + k], 1);
      decode(shape.b, b++, perWord, &tile.b[k * 8 + lane / 4], 8);
    }
  }
  multiply(tile, shape);
  for (int lane = 0; lane < 32; ++lane)
    accumulateNvidia(tile, shape, lane, warp[lane].result, true);
  // Ada keeps 13 bits of each sum's mantissa, and truncates.
  if (target.hasShortFp8Sums && isFp8(shape.a))
    for (Thread &thread : warp)
      for (uint32_t &sum : std::span(static_cast<uint32_t *>(thread.result), 4))
        sum &= ~0x3FFU;
}

void mfma(std::span<Thread> wave, const kg_product &shape, const Target &target) {
  Tiles &tile = tiles();
  // Each `side` lanes hold one run of K, and then one run of four rows in every `period`.
  int side = shape.m, perLane = shape.k * side / 64, period = 4 * 64 / side;
  for (int lane = 0; lane < 64; ++lane) {
    int k = lane / side * perLane;
    decode(shape.a, wave[lane].a, perLane, &tile.a[lane % side * shape.k + k], 1);
    decode(shape.b, wave[lane].b, perLane, &tile.b[k * side + lane % side], side);
  }
  if (target.flushesSubnormalOperands && bytesOf(shape.a) == 2) {
    float least = shape.a == kg_element::F16 ? 0x1p-14F : 0x1p-126F;
    for (float *operand : {tile.a.data(), tile.b.data()})
      for (float &value : std::span(operand, static_cast<size_t>(side) * shape.k))
        value = std::fabs(value) < least ? 0 : value;
  }
  multiply(tile, shape);
  for (int lane = 0; lane < 64; ++lane) {
    int first = lane / side * 4 * side + lane % side;
    accumulate(tile, shape, wave[lane].result, side * side / 64, true,
               [=](int i) { return first + (i / 4 * period + i % 4) * side; });
  }
}

/// Lane l has row l % 16 of A, and column l % 16 of B and of the result.
void wmma(std::span<Thread> wave, const kg_product &shape) {
  Tiles &tile = tiles();
  bool repeats = shape.copies == 2;
  // On RDNA4 the halves of the wave alternate along K, two words at a time.
  int run = repeats ? 16 : 8 / bytesOf(shape.a);
  for (int lane = 0; lane < 32 / shape.copies; ++lane)
    for (int element = 0; element < 8; element += run) {
      int k = 2 * element + lane / 16 * run, byte = element * bytesOf(shape.a);
      decode(shape.a, static_cast<const char *>(wave[lane].a) + byte, run,
             &tile.a[lane % 16 * 16 + k], 1);
      decode(shape.b, static_cast<const char *>(wave[lane].b) + byte, run,
             &tile.b[k * 16 + lane % 16], 16);
    }
  multiply(tile, shape);
  for (int lane = 0; lane < 32; ++lane)
    accumulate(tile, shape, wave[lane].result, 8, true, [=](int i) {
      return (repeats ? 2 * i + lane / 16 : lane / 16 * 8 + i) * 16 + lane % 16;
    });
}

bool nvidiaMultiplies(const kg_product &shape, bool hasFp8) {
  if (isFp8(shape.a))
    return hasFp8 && isFp8(shape.b);
  return shape.a == shape.b && shape.a != kg_element::F32 && !isFnuz(shape.a);
}

bool hasMfma(unsigned units, const kg_product &shape) {
  bool cdna3 = (units & Cdna3) != 0, cdna4 = (units & Cdna4) != 0;
  int perLane = shape.k * shape.m / 64;
  if (shape.m != shape.n || (shape.m != 16 && shape.m != 32))
    return false;
  if (isFnuz(shape.a) || isFp8(shape.a))
    return perLane == 8 &&
           (cdna3 ? isFnuz(shape.a) && isFnuz(shape.b) : cdna4 && isFp8(shape.a) && isFp8(shape.b));
  if (shape.a != shape.b)
    return false;
  if (shape.a == kg_element::Tf32)
    return cdna3 && perLane == 2;
  if (shape.a == kg_element::I8)
    return perLane == (cdna4 ? 16 : cdna3 ? 8 : 4);
  return perLane == (shape.a == kg_element::F32 ? 1 : cdna4 ? 8 : 4);
}

bool hasMma(unsigned units, const kg_product &shape) {
  auto is = [&](int m, int n, int k) { return shape.m == m && shape.n == n && shape.k == k; };
  auto both = [&](kg_element type) { return shape.a == type && shape.b == type; };
  if (shape.copies != ((units & Rdna3) != 0 ? 2 : 1))
    return false;
  if ((units & Turing) != 0)
    return both(kg_element::F16) ? is(16, 8, 8) : both(kg_element::I8) && is(8, 8, 16);
  if ((units & Mma) != 0)
    return is(16, 8, 32 / bytesOf(shape.a)) && nvidiaMultiplies(shape, (units & MmaFp8) != 0);
  if ((units & (Rdna3 | Rdna4)) != 0)
    return is(16, 16, 16) &&
           (both(kg_element::F16) || both(kg_element::Bf16) || both(kg_element::I8) ||
            ((units & Rdna4) != 0 && isFp8(shape.a) && isFp8(shape.b)));
  return hasMfma(units, shape);
}

bool hasWgmma(unsigned units, const kg_product &shape) {
  int step = shape.a == kg_element::I8 && shape.n > 32 ? 16 : 8;
  return (units & Wgmma) != 0 && nvidiaMultiplies(shape, true) && shape.n >= 8 && shape.n <= 256 &&
         shape.n % step == 0;
}

std::string describe(const kg_product &shape) {
  return concat(shape.m, "x", shape.n, "x", shape.k, " product of ", nameOf(shape.a), " and ",
                nameOf(shape.b));
}

/// The byte count in the 14 bits of a descriptor from `bit` on.
int field(long long descriptor, int bit) {
  return static_cast<int>(descriptor >> bit & 0x3FFF) << 4;
}

} // namespace

void outerProduct(void *d, const void *a, const void *b, int count, bool integers) {
  for (int i = 0; i < count * count; ++i)
    if (integers)
      static_cast<uint32_t *>(d)[i] +=
          static_cast<const uint32_t *>(a)[i / count] * static_cast<const uint32_t *>(b)[i % count];
    else
      static_cast<float *>(d)[i] =
          std::fma(static_cast<const float *>(a)[i / count],
                   static_cast<const float *>(b)[i % count], static_cast<float *>(d)[i]);
}

void Machine::ldmatrix(void *words, const void *row, int count, bool transpose, const void *site) {
  require(target.backend == Backend::Cuda, "ldmatrix");
  current->result = words;
  current->a = row;
  std::span<Thread> warp = meet(target.lanes, "ldmatrix", site);
  if (warp.empty())
    return;
  // Four lanes hold a row of each matrix, or transposed a column.
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 2 * count; ++i) {
      int down = lane / 4, across = lane % 4 * 2 + i % 2;
      if (transpose)
        std::swap(down, across);
      std::memcpy(static_cast<uint16_t *>(warp[lane].result) + i,
                  static_cast<const uint16_t *>(warp[i / 2 * 8 + down].a) + across, 2);
    }
  part(warp);
}

void Machine::mma(const kg_product *product, void *d, const void *a, const void *b,
                  const void *site) {
  current->result = d;
  current->a = a;
  current->b = b;
  std::span<Thread> warp = meet(target.lanes, "a matrix instruction", site);
  if (warp.empty())
    return;
  if (!hasMma(target.matrixUnits, *product))
    fail(target.name, " has no instruction for a ", describe(*product));
  for (int lane = 0; product->copies == 2 && lane < 16; ++lane)
    for (auto operand : {&Thread::a, &Thread::b})
      if (std::memcmp(warp[lane].*operand, warp[lane + 16].*operand,
                      size_t{16} * bytesOf(product->a)) != 0)
        fail("lanes ", lane, " and ", lane + 16, " of a WMMA hold different operands");
  if (target.backend == Backend::Cuda)
    mmaSync(warp, *product, target);
  else if (target.lanes == 32)
    wmma(warp, *product);
  else
    mfma(warp, *product, target);
  part(warp);
}

void Machine::wgmma(const kg_product *product, void *d, long long a, const void *fragment,
                    long long b, bool keep) {
  if (!hasWgmma(target.matrixUnits, *product))
    fail(target.name, " has no wgmma for a ", describe(*product));
  if ((product->transposeA || product->transposeB) && bytesOf(product->a) != 2)
    fail("wgmma transposes only 16-bit operands");
  if (!current->wgmmaFenced)
    fail("a wgmma comes before the first kg_wgmma_fence");
  // Operands are read at the wait, when a load that is late now may have landed.
  for (const TensorLoad &load : loads)
    for (int start : {field(fragment ? b : a, 0), field(b, 0)})
      if (load.block == current->block && start >= load.copy.offset &&
          start < load.copy.offset + load.copy.map->boxBytes)
        fail("a wgmma reads shared byte ", start, " while a tensor load to it is in flight");
  PendingWgmma pending{product, d, a, b, keep, std::nullopt};
  if (fragment)
    std::memcpy(pending.fragment.emplace().data(), fragment, 16);
  current->products.operations.push_back(pending);
}

void Machine::readOperand(long long descriptor, kg_element type, int rows, bool transposed,
                          float *to, int rowStride, int depthStride) {
  if ((descriptor & 0x3FFFC000C000C000) != 0)
    fail("a wgmma descriptor has a base offset or reserved bits set");
  int start = field(descriptor, 0), leading = field(descriptor, 16), stride = field(descriptor, 32);
  int mode = static_cast<int>(descriptor >> 62 & 3), width = mode == 0 ? 0 : 256 >> mode;
  // The unit of storage is eight lines, each as wide as the swizzle, or 16 bytes without one.
  int line = mode == 0 ? 16 : width, perChunk = 16 / bytesOf(type);
  auto read = [&](int offset, int row, int k, int step) {
    const char *chunk = current->block->shared + swizzled(start + offset, width);
    checkShared(chunk, 16, 16, "a wgmma operand");
    decode(type, chunk, perChunk, &to[row * rowStride + k * depthStride], step);
  };
  if (!transposed) {
    for (int row = 0; row < rows; ++row)
      for (int half = 0; half < 2; ++half)
        read(row / 8 * stride + row % 8 * line + half * (mode == 0 ? leading : 16), row,
             half * perChunk, depthStride);
    return;
  }
  int alongRows = mode == 0 ? stride : leading, alongDepth = mode == 0 ? leading : stride;
  for (int k = 0; k < 16; ++k)
    for (int row = 0; row < rows; row += 8)
      read(row * 2 / line * alongRows + row * 2 % line + k / 8 * alongDepth + k % 8 * line, row, k,
           rowStride);
}

void Machine::execute(std::span<Thread> warpgroup, size_t index) {
  const PendingWgmma &common = current->products.operations[index];
  const kg_product &shape = *common.product;
  Tiles &tile = tiles();
  if (!common.fragment)
    readOperand(common.a, shape.a, shape.m, shape.transposeA, tile.a.data(), shape.k, 1);
  // Each warp has 16 rows, as for mma.sync.
  for (int thread = 0; thread < WarpgroupThreads; ++thread)
    if (const auto &words = warpgroup[thread].products.operations[index].fragment)
      for (int word = 0; word < 4; ++word) {
        int row = thread / 32 * 16 + thread % 32 / 4 + word % 2 * 8,
            k = thread % 4 * 2 + word / 2 * 8;
        decode(shape.a, &(*words)[word], 2, &tile.a[row * shape.k + k], 1);
      }
  readOperand(common.b, shape.b, shape.n, shape.transposeB, tile.b.data(), 1, shape.n);
  multiply(tile, shape);
  for (int thread = 0; thread < WarpgroupThreads; ++thread) {
    const PendingWgmma &own = warpgroup[thread].products.operations[index];
    if (own.product != common.product || own.a != common.a || own.b != common.b ||
        own.keep != common.keep)
      fail("the operands of a wgmma differ from those of thread ", warpgroup[thread].id);
    accumulateNvidia(tile, shape, thread, own.d, own.keep);
  }
}

void Machine::wgmmaWait(int pending, const void *site) {
  std::span<Thread> warpgroup = meet(WarpgroupThreads, "a wait for wgmma", site);
  if (warpgroup.empty())
    return;
  size_t due = current->products.due(pending);
  for (const Thread &thread : warpgroup)
    if (thread.products.due(pending) != due)
      fail("thread ", thread.id, " has committed a different number of wgmma");
  if (due > 0)
    linger();
  for (size_t index = 0; index < due; ++index)
    execute(warpgroup, index);
  for (Thread &thread : warpgroup)
    thread.products.retire(pending);
  part(warpgroup);
}

} // namespace kgen::emulator
