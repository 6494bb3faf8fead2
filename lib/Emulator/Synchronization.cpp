// The places where threads meet: warp-wide instructions, barriers and the register pool.
#include "Machine.h"

#include <cstring>

namespace kgen::emulator {

Group &Machine::groupOf(int size) {
  Block &block = *current->block;
  return (size == WarpgroupThreads ? block.warpgroups : block.warps)[current->id / size];
}

std::span<Thread> Machine::meet(int size, const char *instruction, const void *site) {
  Group &group = groupOf(size);
  if (group.missing > 0)
    fail(instruction, " needs all ", size, " threads of its group, but ", group.missing,
         " have exited or do not exist");
  if (group.arrived > 0 && group.site != site)
    fail("threads that must act together have diverged: this one is at ", instruction,
         ", and others are at ", group.instruction, " in another statement");
  group.site = site;
  group.instruction = instruction;
  if (++group.arrived < size) {
    sleep(&group, instruction);
    return {};
  }
  group.arrived = 0;
  return current->block->threads.subspan(current->id - current->id % size, size);
}

void Machine::part(std::span<Thread> group) {
  current->awaited = &groupOf(static_cast<int>(group.size()));
  wake(group, current->awaited);
  yield();
}

void Machine::shuffle(void *value, int bytes, int lane, bool exclusiveOr, const void *site) {
  current->result = value;
  current->sourceLane = (exclusiveOr ? current->id ^ lane : lane) & (target.lanes - 1);
  std::span<Thread> warp = meet(target.lanes, "a shuffle", site);
  if (warp.empty())
    return;
  std::array<uint64_t, 64> values;
  for (size_t i = 0; i < warp.size(); ++i)
    std::memcpy(&values[i], warp[i].result, bytes);
  for (Thread &thread : warp)
    std::memcpy(thread.result, &values[thread.sourceLane], bytes);
  part(warp);
}

void Machine::barrier() {
  Block &block = *current->block;
  current->awaited = &block.atBarrier;
  current->reason = "the block's barrier";
  ++block.atBarrier;
  releaseBarrierIfFull(block);
  yield();
}

void Machine::releaseBarrierIfFull(Block &block) {
  if (block.atBarrier == 0 || block.atBarrier < block.running)
    return;
  block.atBarrier = 0;
  wake(block.threads, &block.atBarrier);
}

void Machine::clusterArrive() {
  require(target.clusterLimit > 1, "clusters");
  if (current->clusterPhase >= 0)
    fail("the thread arrives at the cluster's barrier twice without waiting");
  current->clusterPhase = clusterPhase;
  ++clusterArrived;
  releaseClusterIfFull();
}

void Machine::releaseClusterIfFull() {
  if (clusterArrived == 0 || clusterArrived < clusterRunning)
    return;
  clusterArrived = 0;
  ++clusterPhase;
  wakeCluster();
}

void Machine::clusterWait() {
  if (current->clusterPhase < 0)
    fail("the thread waits at the cluster's barrier without having arrived");
  if (current->clusterPhase == clusterPhase)
    sleep(&clusterPhase, "the cluster's barrier");
  current->clusterPhase = -1;
  current->block->passedClusterBarrier = true;
}

void Machine::gridDependency(bool wait) {
  require(target.hasDependentLaunch, "programmatic dependent launch");
  current->block->passedGridWait |= wait;
}

void Machine::setRegisters(int count, bool acquire, const void *site) {
  require((target.matrixUnits & Wgmma) != 0, "setmaxnreg");
  if (count < 24 || count > 256 || count % 8 != 0)
    fail("setmaxnreg takes a multiple of 8 from 24 to 256, not ", count);
  std::span<Thread> warpgroup = meet(WarpgroupThreads, "setmaxnreg", site);
  if (warpgroup.empty())
    return;
  Block &block = *current->block;
  int &held = groupOf(WarpgroupThreads).registers;
  // The count at entry is only known to be at most `held`, so acquiring less is no error.
  if (!acquire && count > held)
    fail("the warpgroup releases registers down to ", count, ", but has only ", held);
  while (count - held > block.spareRegisters)
    sleep(&block.spareRegisters, "setmaxnreg, for more registers than the block has released");
  block.spareRegisters -= count - held;
  held = count;
  wake(block.threads, &block.spareRegisters);
  part(warpgroup);
}

} // namespace kgen::emulator
