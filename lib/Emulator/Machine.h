// The state of an emulated launch.
//
// One cluster runs at a time, each of its threads on a fiber. A thread runs until it has to wait,
// and the threads woken last run first, so one warp gets as far ahead of the others as the kernel
// lets it. Asynchronous work is done only when no thread can run: first a load whose mbarrier some
// thread waits at, and failing that a wait for wgmma or for tensor stores. Meanwhile the
// destination of a copy holds NaN. A kernel that reads too early or overwrites too early thus
// computes with NaN, where a GPU would mostly get away with it.
#pragma once

#include "BankConflicts.h"
#include "Fiber.h"
#include "Interface.h"

#include "kgen/Emulator/Emulator.h"

#include <deque>
#include <exception>
#include <span>

namespace kgen::emulator {

constexpr int PoisonByte = 0xFF;
constexpr int WarpgroupThreads = 128;

inline void appendTo(std::string &text, std::string_view part) { text += part; }
inline void appendTo(std::string &text, int64_t part) { text += std::to_string(part); }
/// Joins strings and integers.
template <class... Parts> std::string concat(const Parts &...parts) {
  std::string text;
  (appendTo(text, parts), ...);
  return text;
}

/// Where a swizzle of `width` bytes puts the byte of shared memory at `offset`.
constexpr int swizzled(int offset, int width) {
  return width == 0 ? offset : offset ^ (offset >> 7 & (width / 16 - 1)) << 4;
}

/// A thread's asynchronous operations of one kind, which it commits and awaits in groups.
template <class Operation> struct Queue {
  void commit() { groupEnds.push_back(operations.size()); }
  /// How many operations lie before the latest `pending` groups.
  size_t due(size_t pending) const {
    return groupEnds.size() > pending ? groupEnds[groupEnds.size() - pending - 1] : 0;
  }
  void retire(size_t pending) {
    if (groupEnds.size() <= pending)
      return;
    size_t count = due(pending);
    operations.erase(operations.begin(), operations.begin() + count);
    groupEnds.erase(groupEnds.begin(), groupEnds.end() - static_cast<ptrdiff_t>(pending));
    for (size_t &end : groupEnds)
      end -= count;
  }

  std::vector<Operation> operations;
  std::vector<size_t> groupEnds;
};

struct AsyncCopy {
  void land() const;

  void *to;
  /// Null for zeros.
  const void *from;
};

struct TensorMap {
  const TensorMapArgument *layout;
  const Buffer *buffer;
  int boxBytes;
};

/// A box of a tensor, and its place in shared memory.
struct TensorCopy {
  const TensorMap *map;
  /// The coordinates, and then any offsets of an im2col copy.
  std::array<int, 8> at;
  int offset;
};

struct PendingWgmma {
  const kg_product *product;
  void *d;
  long long a, b;
  bool keep;
  /// The thread's part of A, if that comes from registers.
  std::optional<std::array<uint32_t, 4>> fragment;
};

struct Block;

struct Thread {
  Block *block = nullptr;
  int id = 0;
  /// Null until the thread starts, and after it exits.
  Fiber *fiber = nullptr;
  /// The object that it sleeps on, if any, and what to call that in a report.
  const void *awaited = nullptr;
  const char *reason = nullptr;
  /// Its part in an instruction of the whole warp.
  void *result = nullptr;
  const void *a = nullptr, *b = nullptr;
  int sourceLane = 0;
  /// The phase of the cluster barrier that it has arrived at and not yet waited for, or -1.
  int64_t clusterPhase = -1;
  bool wgmmaFenced = false;
  Queue<AsyncCopy> copies;
  Queue<TensorCopy> stores;
  Queue<PendingWgmma> products;
};

/// A warp or warpgroup, whose threads meet to execute one instruction.
struct Group {
  int arrived = 0;
  /// Threads that have exited, or that the block is too small to have.
  int missing = 0;
  const void *site = nullptr;
  const char *instruction = nullptr;
  /// Of each thread of a warpgroup.
  int registers = 0;
};

struct Mbarrier {
  int offset = 0, count = 0;
  /// What the current phase still waits for.
  int arrivals = 0, bytes = 0;
  int parity = 0;
  bool awaited = false;
  /// The arrivals that wait for cp.async, and their copies.
  int late = 0;
  std::vector<AsyncCopy> copies;
};

struct Block {
  int64_t id = 0;
  char *shared = nullptr;
  std::span<Thread> threads;
  std::vector<Group> warps, warpgroups;
  int running = 0, atBarrier = 0;
  std::deque<Mbarrier> mbarriers;
  /// Registers per thread that warpgroups have released.
  int spareRegisters = 0;
  bool passedGridWait = false, passedClusterBarrier = false;
  BankCounter banks;
};

struct TensorLoad {
  TensorCopy copy;
  Block *block;
  Mbarrier *barrier;
};

/// Runs one launch. The methods that kernels call act for the current thread, and throw Fault.
class Machine {
public:
  // Arguments.cpp
  Machine(const kg_exports &kernel, size_t frameBytes, const Target &target, const Launch &launch,
          int sharedBytes, const Memory &memory, const RunOptions &options);

  // Scheduler.cpp
  Statistics run();
  /// The machine that runs on this host thread.
  static thread_local constinit Machine *active;
  /// Ends the launch with `failure`, leaving all fibers where they are.
  [[noreturn]] void abandon();
  std::exception_ptr failure;

  int threadId() { return current->id; }
  int blockId() { return static_cast<int>(current->block->id); }
  int blockCount() { return static_cast<int>(launch.blocks); }
  void iterate();
  void trap(const char *cause) { fail(cause); }

  // Memory.cpp
  void *shared(int bytes) { return current->block->shared + bytes; }
  unsigned address(const void *shared, int rank, bool peer);
  void load(void *value, const void *from, int bytes, bool live, const void *site);
  void store(void *to, const void *value, int bytes, bool live, const void *site);
  void copyAsync(void *to, const void *from, bool live, const void *site);
  void copyCommit() { current->copies.commit(); }
  void copyWait(int pending);
  void peerStore(void *shared, const void *value, int bytes, void *barrier, int rank);

  // Synchronization.cpp
  void shuffle(void *value, int bytes, int lane, bool exclusiveOr, const void *site);
  void barrier();
  void clusterArrive();
  void clusterWait();
  void gridDependency(bool wait);
  void setRegisters(int count, bool acquire, const void *site);

  // TensorCopies.cpp
  void mbarrierInit(void *barrier, int count);
  void mbarrierArrive(void *barrier, int bytes);
  void mbarrierArrivePeer(void *barrier, int rank);
  void mbarrierArriveLate(void *barrier);
  void mbarrierWait(void *barrier, int parity);
  void tmaLoad(void *to, const void *map, void *barrier, bool multicast, int ranks, const int *at,
               int axes);
  void tmaStore(void *from, const void *map, const int *at, int axes);
  void tmaCommit() { current->stores.commit(); }
  void tmaWait(int pending);

  // MatrixUnits.cpp
  void ldmatrix(void *words, const void *row, int count, bool transpose, const void *site);
  void mma(const kg_product *product, void *d, const void *a, const void *b, const void *site);
  void wgmma(const kg_product *product, void *d, long long a, const void *fragment, long long b,
             bool keep);
  void wgmmaFence() { current->wgmmaFenced = true; }
  void wgmmaCommit() { current->products.commit(); }
  void wgmmaWait(int pending, const void *site);

private:
  void checkEnd(const TensorCopy &copy, const char *end) const;
  template <class... Parts> [[noreturn, gnu::noinline]] void fail(const Parts &...parts) const {
    throw Fault(concat(parts...), current->block->id, current->id);
  }
  void require(bool present, const char *feature) const {
    if (!present)
      fail(target.name, " has no ", feature);
  }

  // Arguments.cpp
  void checkLimits() const;
  void bindArguments();
  const Buffer &bufferOf(int slot) const;
  TensorMap encode(const TensorMapArgument &layout, int position) const;

  // Scheduler.cpp
  void runCluster(int64_t firstBlock);
  void resetBlock(Block &block, int64_t id);
  static void threadMain();
  void exitThread();
  Context &takeNext();
  [[noreturn]] void reportDeadlock() const;
  uint32_t random();
  /// Runs the next ready thread, which may be this one.
  void yield();
  /// Runs other threads until `wake` names the object.
  void sleep(const void *object, const char *reason);
  void wake(std::span<Thread> sleepers, const void *object);
  void wakeCluster();
  /// Runs other threads until none can.
  void linger();

  // Synchronization.cpp
  /// Meets the rest of the warp, or warpgroup. The last to arrive gets all the threads, does the
  /// instruction for them and calls `part`; the others then return with none.
  std::span<Thread> meet(int size, const char *instruction, const void *site);
  void part(std::span<Thread> group);
  Group &groupOf(int size);
  void releaseBarrierIfFull(Block &block);
  void releaseClusterIfFull();

  // Memory.cpp
  void checkAccess(const void *pointer, int bytes, bool write, bool live, const void *site);
  void checkGlobal(const void *pointer, int bytes, bool write, const char *what);
  void checkGlobalWrite(const char *what);
  int checkShared(const void *pointer, int bytes, int alignment, const char *what);
  Block &peerAt(int rank, const char *what);
  std::string nameOf(const Buffer &buffer) const;

  // TensorCopies.cpp
  Mbarrier &mbarrierAt(Block &block, const void *barrier);
  void arrive(Block &block, Mbarrier &barrier, int bytes);
  void advanceIfComplete(Block &block, Mbarrier &barrier);
  TensorCopy describeCopy(void *shared, const void *map, const int *at, int axes, const char *what);
  bool completeAwaitedLoad();
  bool completeAwaitedCopies();

  // MatrixUnits.cpp
  void readOperand(long long descriptor, kg_element type, int rows, bool transposed, float *to,
                   int rowStride, int depthStride);
  void execute(std::span<Thread> warpgroup, size_t index);

  const kg_exports &kernel;
  const size_t frameBytes;
  const Target &target;
  const Launch &launch;
  const int sharedBytes;
  const Memory &memory;
  const RunOptions options;

  std::vector<const Buffer *> buffers;
  std::vector<TensorMap> maps;
  std::vector<int64_t> argumentValues;
  std::vector<void *> arguments;

  std::vector<char> sharedMemory;
  std::vector<Thread> threads;
  std::vector<Block> blocks;
  std::vector<TensorLoad> loads;
  int clusterRunning = 0, clusterArrived = 0;
  int64_t clusterPhase = 0, iterations = 0;

  Thread *current = nullptr;
  std::vector<Thread *> ready, lingering;
  std::deque<Fiber> fibers;
  std::vector<Fiber *> idleFibers;
  Context scheduler;
  uint64_t randomState;
  Statistics statistics;
};

/// The table through which kernels reach the active machine.
/// Adds the `count` x `count` products of two vectors to `d`, a row at a time.
void outerProduct(void *d, const void *a, const void *b, int count, bool integers);

const kg_services &services();

} // namespace kgen::emulator
