// Transaction barriers (mbarriers), and the TMA copies that signal them.
#include "Machine.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kgen::emulator {
namespace {

/// The most arrivals, or bytes, that a phase can wait for.
constexpr int CountLimit = (1 << 20) - 1;

/// What an mbarrier's eight bytes hold here, so that overwriting them shows.
struct Handle {
  static constexpr uint32_t Initialized = 0x7FC0BA22;
  uint32_t mark, index;
};

/// The position in the tensor of a row of a box.
std::array<int64_t, 5> placeOfRow(const TensorCopy &copy, int64_t row) {
  const TensorMapArgument &layout = *copy.map->layout;
  size_t axes = layout.shape.size();
  std::array<int64_t, 5> place{};
  for (size_t axis = 1; axis < axes; ++axis) {
    if (axis > layout.windows.size()) {
      int64_t length = layout.windows.empty() ? layout.box[axis] : row + 1;
      place[axis] = copy.at[axis] + row % length;
      row /= length;
      continue;
    }
    auto [lower, upper, step] = layout.windows[axis - 1];
    int64_t count = (layout.shape[axis] + upper - lower - 1) / step + 1;
    row += (copy.at[axis] - lower) / step;
    place[axis] = lower + row % count * step + copy.at[axes + axis - 1];
    row /= count;
  }
  return place;
}

/// Calls `visit(shared, global, bytes)` on each 16 bytes of a box. Only the first `bytes` of them
/// lie within the tensor.
template <class Visit> void forEachChunk(const TensorCopy &copy, char *shared, Visit visit) {
  const TensorMapArgument &layout = *copy.map->layout;
  int rowBytes = static_cast<int>(layout.box[0]) * layout.elementBytes;
  int64_t tensorRowBytes = layout.shape[0] * layout.elementBytes;
  char *base = static_cast<char *>(copy.map->buffer->base) + layout.base.offset;
  for (int row = 0; row < copy.map->boxBytes / rowBytes; ++row) {
    int64_t rowStart = 0;
    std::array<int64_t, 5> place = placeOfRow(copy, row);
    bool inside = true;
    for (size_t axis = 1; axis < layout.shape.size() && inside; ++axis) {
      int64_t index = place[axis];
      inside = index >= 0 && index < layout.shape[axis];
      rowStart += inside ? index * layout.strides[axis - 1] : 0;
    }
    for (int byte = 0; byte < rowBytes; byte += 16) {
      int64_t column = int64_t{copy.at[0]} * layout.elementBytes + byte;
      int64_t bytes =
          inside && column >= 0 ? std::clamp<int64_t>(tensorRowBytes - column, 0, 16) : 0;
      visit(shared + swizzled(copy.offset + row * rowBytes + byte, layout.swizzleBytes),
            bytes > 0 ? base + rowStart + column : base, bytes);
    }
  }
}

} // namespace

void Machine::checkEnd(const TensorCopy &copy, const char *end) const {
  if (end - static_cast<const char *>(copy.map->buffer->base) > copy.map->buffer->end)
    fail("a tensor copy reaches outside ", nameOf(*copy.map->buffer));
}

void Machine::mbarrierInit(void *barrier, int count) {
  require(target.clusterLimit > 1, "mbarriers");
  int offset = checkShared(barrier, 8, 8, "an mbarrier");
  if (count < 1 || count > CountLimit)
    fail("an mbarrier counts 1 to ", CountLimit, " arrivals, not ", count);
  std::deque<Mbarrier> &mbarriers = current->block->mbarriers;
  Handle handle = {Handle::Initialized, static_cast<uint32_t>(mbarriers.size())};
  std::memcpy(barrier, &handle, sizeof handle);
  mbarriers.push_back({.offset = offset, .count = count, .arrivals = count});
}

Mbarrier &Machine::mbarrierAt(Block &block, const void *barrier) {
  int offset = checkShared(barrier, 8, 8, "an mbarrier");
  Handle handle{};
  std::memcpy(&handle, block.shared + offset, sizeof handle);
  if (handle.mark != Handle::Initialized || handle.index >= block.mbarriers.size())
    fail("the mbarrier at shared byte ", offset, " of block ", block.id,
         " is not initialized, or has been overwritten");
  return block.mbarriers[handle.index];
}

void Machine::advanceIfComplete(Block &block, Mbarrier &barrier) {
  if (barrier.arrivals != 0 || barrier.bytes != 0)
    return;
  barrier.arrivals = barrier.count;
  barrier.parity ^= 1;
  barrier.awaited = false;
  wake(block.threads, &barrier);
}

void Machine::arrive(Block &block, Mbarrier &barrier, int bytes) {
  if (barrier.arrivals == 0)
    fail("the mbarrier at shared byte ", barrier.offset, " gets more than its ", barrier.count,
         " arrivals in one phase");
  if (bytes < 0 || bytes > CountLimit - barrier.bytes)
    fail("an mbarrier expects 0 to ", CountLimit, " bytes in a phase, and cannot add ", bytes);
  --barrier.arrivals;
  barrier.bytes += bytes;
  advanceIfComplete(block, barrier);
}

void Machine::mbarrierArrive(void *barrier, int bytes) {
  arrive(*current->block, mbarrierAt(*current->block, barrier), bytes);
}

void Machine::mbarrierArrivePeer(void *barrier, int rank) {
  Block &peer = peerAt(rank, "an arrival");
  arrive(peer, mbarrierAt(peer, barrier), 0);
}

void Machine::mbarrierArriveLate(void *barrier) {
  Mbarrier &state = mbarrierAt(*current->block, barrier);
  std::ranges::copy(std::exchange(current->copies, {}).operations,
                    std::back_inserter(state.copies));
  ++state.late;
}

bool Machine::completeAwaitedCopies() {
  for (Block &block : blocks)
    for (Mbarrier &barrier : block.mbarriers) {
      if (!barrier.awaited || barrier.late == 0)
        continue;
      for (const AsyncCopy &copy : std::exchange(barrier.copies, {}))
        copy.land();
      for (; barrier.late > 0; --barrier.late)
        arrive(block, barrier, 0);
      return true;
    }
  return false;
}

void Machine::mbarrierWait(void *barrier, int parity) {
  if (parity != 0 && parity != 1)
    fail("the parity of a phase is 0 or 1, not ", parity);
  Mbarrier &state = mbarrierAt(*current->block, barrier);
  while (state.parity == parity) {
    state.awaited = true;
    sleep(&state, "the mbarrier");
  }
}

TensorCopy Machine::describeCopy(void *shared, const void *map, const int *at, int axes,
                                 const char *what) {
  TensorCopy copy = {.map = static_cast<const TensorMap *>(map)};
  const TensorMapArgument &layout = *copy.map->layout;
  int64_t rank = std::ssize(layout.shape), offsets = std::ssize(layout.windows);
  if (axes != rank + offsets)
    fail(what, " has ", axes - offsets, " coordinates, but its map has ", rank, " axes");
  for (int64_t axis = 1; axis <= offsets; ++axis) {
    auto [lower, upper, step] = layout.windows[axis - 1];
    if (at[axis] < lower || at[axis] >= layout.shape[axis] + upper || (at[axis] - lower) % step)
      fail(what, " starts at ", at[axis], " on axis ", axis, ", which is no pixel of its map");
    if (int offset = at[rank + axis - 1]; offset < 0 || offset >> im2colBits(offsets) != 0)
      fail(what, " has the offset ", offset, ", which does not fit ", im2colBits(offsets), " bits");
  }
  if (int64_t{at[0]} * layout.elementBytes % 16 != 0)
    fail(what, " starts at inner coordinate ", at[0], ", which does not fall on 16 bytes");
  std::copy_n(at, axes, copy.at.begin());
  copy.offset = checkShared(shared, copy.map->boxBytes, 128, what);
  return copy;
}

void Machine::tmaLoad(void *to, const void *map, void *barrier, bool multicast, int ranks,
                      const int *at, int axes) {
  TensorCopy copy = describeCopy(to, map, at, axes, "a tensor load");
  auto start = [&](Block &block) {
    loads.push_back({copy, &block, &mbarrierAt(block, barrier)});
    std::memset(block.shared + copy.offset, PoisonByte, copy.map->boxBytes);
  };
  if (!multicast)
    return start(*current->block);
  if (ranks <= 0 || ranks >= 1 << launch.cluster)
    fail("a multicast has the mask ", ranks, " in a cluster of ", launch.cluster);
  for (int rank = 0; rank < launch.cluster; ++rank)
    if ((ranks >> rank & 1) != 0)
      start(peerAt(rank, "a multicast"));
}

bool Machine::completeAwaitedLoad() {
  auto found =
      std::ranges::find_if(loads, [](const TensorLoad &load) { return load.barrier->awaited; });
  if (found == loads.end())
    return false;
  TensorLoad load = *found;
  loads.erase(found);
  forEachChunk(load.copy, load.block->shared, [&](char *shared, const char *global, int64_t bytes) {
    checkEnd(load.copy, global + bytes);
    std::memset(shared, 0, 16);
    std::memcpy(shared, global, bytes);
  });
  load.barrier->bytes -= load.copy.map->boxBytes;
  advanceIfComplete(*load.block, *load.barrier);
  return true;
}

void Machine::tmaStore(void *from, const void *map, const int *at, int axes) {
  TensorCopy copy = describeCopy(from, map, at, axes, "a tensor store");
  if (std::ranges::min(copy.at) < 0)
    fail("a tensor store starts at a negative coordinate");
  if (!copy.map->buffer->writable)
    fail("a tensor store changes ", nameOf(*copy.map->buffer), ", which is read-only");
  checkGlobalWrite("a tensor store");
  current->stores.operations.push_back(copy);
}

void Machine::tmaWait(int pending) {
  Queue<TensorCopy> &stores = current->stores;
  size_t due = stores.due(pending);
  if (due > 0)
    linger();
  for (const TensorCopy &copy : std::span(stores.operations).first(due))
    forEachChunk(copy, current->block->shared,
                 [&](const char *shared, char *global, int64_t bytes) {
                   checkEnd(copy, global + bytes);
                   std::memcpy(global, shared, bytes);
                 });
  stores.retire(pending);
}

} // namespace kgen::emulator
