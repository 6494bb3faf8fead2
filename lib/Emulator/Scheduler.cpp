// Decides which thread runs next, from a launch's start to its end or its deadlock.
#include "Machine.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace kgen::emulator {

thread_local constinit Machine *Machine::active = nullptr;

uint32_t Machine::random() {
  randomState += 0x9E3779B97F4A7C15;
  uint64_t mixed = (randomState ^ randomState >> 32) * 0xD6E8FEB86659FD93;
  return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 32;
}

Statistics Machine::run() {
  // Swizzles act on whole addresses, so each block's memory starts on 1024 bytes.
  size_t pitch = (static_cast<size_t>(sharedBytes) / 1024 + 2) * 1024;
  sharedMemory.resize(pitch * (launch.cluster + 1));
  char *base = sharedMemory.data() + -reinterpret_cast<uintptr_t>(sharedMemory.data()) % 1024;
  threads.resize(static_cast<size_t>(launch.cluster) * launch.threads);
  blocks.resize(launch.cluster);
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    blocks[rank].shared = base + rank * pitch;
    blocks[rank].threads = std::span(threads).subspan(rank * launch.threads, launch.threads);
  }

  active = this;
  int64_t clusters = launch.blocks / launch.cluster;
  int64_t first = random() % clusters, step = random() % 2 == 0 ? 1 : clusters - 1;
  for (int64_t i = 0; i < clusters; ++i)
    runCluster((first + i * step) % clusters * launch.cluster);
  return statistics;
}

void Machine::resetBlock(Block &block, int64_t id) {
  block = {.id = id, .shared = block.shared, .threads = block.threads, .running = launch.threads};
  std::memset(block.shared, PoisonByte, sharedBytes);
  int share = target.registersPerMultiprocessor / (kernel.threads * std::max(kernel.resident, 1));
  auto divide = [&](std::vector<Group> &groups, int size) {
    groups.assign((launch.threads + size - 1) / size, {.registers = std::min(share / 8 * 8, 256)});
    groups.back().missing = static_cast<int>(groups.size()) * size - launch.threads;
  };
  divide(block.warps, target.lanes);
  divide(block.warpgroups, WarpgroupThreads);
  for (int i = 0; i < launch.threads; ++i)
    block.threads[i] = {.block = &block, .id = i, .awaited = &clusterPhase};
}

void Machine::runCluster(int64_t firstBlock) {
  for (int rank = 0; rank < launch.cluster; ++rank)
    resetBlock(blocks[rank], firstBlock + rank);
  clusterRunning = static_cast<int>(threads.size());
  clusterArrived = 0;
  clusterPhase = iterations = 0;
  wakeCluster();

  while (clusterRunning > 0) {
    if (!ready.empty()) {
      switchContext(scheduler, takeNext());
      if (failure)
        std::rethrow_exception(failure);
    } else if (!completeAwaitedLoad() && !completeAwaitedCopies()) {
      if (lingering.empty())
        reportDeadlock();
      std::swap(lingering[random() % lingering.size()], lingering.back());
      ready.push_back(lingering.back());
      lingering.pop_back();
    }
  }
  for (Block &block : blocks)
    block.banks.drainInto(statistics, target);
}

Context &Machine::takeNext() {
  if (ready.empty())
    return scheduler;
  current = ready.back();
  ready.pop_back();
  if (current->fiber == nullptr) {
    // Taking a stack only now lets threads that never wait share two, which stay in the cache.
    if (idleFibers.empty())
      idleFibers.push_back(&fibers.emplace_back(frameBytes));
    current->fiber = idleFibers.back();
    idleFibers.pop_back();
    current->fiber->restart(threadMain);
  }
  return current->fiber->context;
}

void Machine::threadMain() {
  enterFiber();
  Machine &machine = *active;
  Fiber *fiber = machine.current->fiber;
  machine.kernel.invoke(machine.arguments.data());
  Context *next = &machine.scheduler;
  try {
    machine.exitThread();
    next = &machine.takeNext();
    machine.idleFibers.push_back(fiber);
  } catch (...) {
    machine.failure = std::current_exception();
    next = &machine.scheduler;
  }
  leaveFor(*next);
}

void Machine::abandon() { leaveFor(scheduler); }

void Machine::exitThread() {
  Block &block = *current->block;
  if (!current->products.operations.empty())
    fail("the thread exits without waiting for its wgmma");
  if (!current->stores.operations.empty())
    fail("the thread exits before its tensor stores have read shared memory");
  for (int size : {target.lanes, WarpgroupThreads}) {
    Group &group = groupOf(size);
    if (group.arrived > 0)
      fail(group.instruction, " needs all ", size, " threads of its group, but this one exits");
    ++group.missing;
  }
  // Barriers stop counting a thread once it has exited.
  current->fiber = nullptr;
  --block.running;
  --clusterRunning;
  if (current->clusterPhase == clusterPhase)
    --clusterArrived;
  if (block.running == 0)
    for (const TensorLoad &load : loads)
      if (load.block == &block)
        fail("the block exits while a tensor load to its shared memory is in flight");
  if (block.running == 0 && std::ranges::any_of(block.mbarriers, &Mbarrier::late))
    fail("the block exits while an mbarrier waits for its asynchronous copies");
  releaseBarrierIfFull(block);
  releaseClusterIfFull();
}

void Machine::sleep(const void *object, const char *reason) {
  current->awaited = object;
  current->reason = reason;
  yield();
}

void Machine::yield() {
  Thread &self = *current;
  Context &next = takeNext();
  if (&next != &self.fiber->context)
    switchContext(self.fiber->context, next);
}

void Machine::wake(std::span<Thread> sleepers, const void *object) {
  int lanes = target.lanes, count = static_cast<int>(sleepers.size());
  int warps = (count + lanes - 1) / lanes;
  std::array<int, 32> order;
  for (int i = 0; i < warps; ++i) {
    order[i] = i;
    std::swap(order[i], order[random() % (i + 1)]);
  }
  for (int warp : std::span(order).first(warps)) {
    int flip = static_cast<int>(random() % lanes);
    for (int lane = 0; lane < lanes; ++lane) {
      int id = warp * lanes + (lane ^ flip);
      if (id < count && sleepers[id].awaited == object) {
        sleepers[id].awaited = nullptr;
        ready.push_back(&sleepers[id]);
      }
    }
  }
}

void Machine::wakeCluster() {
  size_t first = random();
  for (size_t i = 0; i < blocks.size(); ++i)
    wake(blocks[(first + i) % blocks.size()].threads, &clusterPhase);
}

void Machine::linger() {
  lingering.push_back(current);
  yield();
}

void Machine::iterate() {
  if (++iterations > options.iterationLimit)
    fail("the kernel seems to hang: its loops have run ", options.iterationLimit, " times");
}

void Machine::reportDeadlock() const {
  std::string report = "deadlock";
  const Thread *blamed = nullptr;
  for (const Block &block : blocks) {
    for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
      const Thread &thread = block.threads[first];
      while (end < block.threads.size() && block.threads[end].awaited == thread.awaited)
        ++end;
      if (thread.awaited == nullptr)
        continue;
      blamed = blamed != nullptr ? blamed : &thread;
      report += concat("\n  block ", block.id, ", threads ", thread.id, " to ",
                       block.threads[end - 1].id, " wait at ", thread.reason);
      for (const Mbarrier &barrier : block.mbarriers)
        if (&barrier == thread.awaited)
          report += concat(" at shared byte ", barrier.offset, ", which lacks ", barrier.arrivals,
                           " arrivals and ", barrier.bytes, " bytes");
    }
  }
  if (blamed == nullptr)
    throw Fault(report);
  throw Fault(report, blamed->block->id, blamed->id);
}

} // namespace kgen::emulator
