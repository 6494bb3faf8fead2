// Checked loads, stores and asynchronous copies.
#include "Machine.h"

#include <algorithm>
#include <cstring>

namespace kgen::emulator {
namespace {

int64_t distance(const void *from, const void *to) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from));
}

/// How far outside the buffer an address lies.
uint64_t gap(const Buffer &buffer, const void *pointer) {
  int64_t offset = distance(buffer.base, pointer);
  if (offset < buffer.begin)
    return static_cast<uint64_t>(buffer.begin) - offset;
  return offset < buffer.end ? 0 : offset - buffer.end + 1;
}

int alignmentOf(int bytes) { return std::min(bytes, 16); }

} // namespace

void poison(const Buffer &buffer) {
  if (buffer.begin < buffer.end)
    std::memset(static_cast<char *>(buffer.base) + buffer.begin, PoisonByte,
                buffer.end - buffer.begin);
}

std::string Machine::nameOf(const Buffer &buffer) const {
  for (size_t slot = 0; slot < memory.slots.size(); ++slot)
    if (&buffer == &memory.slots[slot].buffer)
      return concat("tensor ", static_cast<int64_t>(slot));
  return "the workspace";
}

int Machine::checkShared(const void *pointer, int bytes, int alignment, const char *what) {
  int64_t offset = distance(current->block->shared, pointer);
  if (offset < 0 || offset > sharedBytes - bytes)
    fail(what, " of ", bytes, " bytes at byte ", offset, " is outside the ", sharedBytes,
         " bytes of shared memory");
  if ((offset & (alignment - 1)) != 0)
    fail(what, " at byte ", offset, " of shared memory is not aligned to ", alignment, " bytes");
  return static_cast<int>(offset);
}

void Machine::checkGlobalWrite(const char *what) {
  if (launch.overlap && !current->block->passedGridWait)
    fail(what, " to global memory comes before kg_grid_wait, in a programmatic dependent launch");
}

void Machine::checkGlobal(const void *pointer, int bytes, bool write, const char *what) {
  for (const Buffer *buffer : buffers) {
    int64_t offset = distance(buffer->base, pointer);
    if (offset < buffer->begin || offset > buffer->end - bytes || (write && !buffer->writable))
      continue;
    if ((reinterpret_cast<uintptr_t>(pointer) & (alignmentOf(bytes) - 1)) != 0)
      fail(what, " at byte ", offset, " of ", nameOf(*buffer), " is not aligned to ",
           alignmentOf(bytes), " bytes");
    if (write)
      checkGlobalWrite(what);
    return;
  }

  // A pointer does not say what it was derived from, so blame the nearest memory.
  Buffer sharedBuffer = {current->block->shared, 0, sharedBytes};
  const Buffer *nearest = sharedBytes > 0 || buffers.empty() ? &sharedBuffer : buffers.front();
  for (const Buffer *buffer : buffers)
    if (gap(*buffer, pointer) < gap(*nearest, pointer))
      nearest = buffer;
  if (nearest == &sharedBuffer) {
    checkShared(pointer, bytes, 1, what);
    fail(what, " needs global memory, but is given shared memory");
  }
  int64_t offset = distance(nearest->base, pointer);
  if (offset >= nearest->begin && offset <= nearest->end - bytes)
    fail(what, " changes ", nameOf(*nearest), ", which is read-only");
  fail(what, " of ", bytes, " bytes at byte ", offset, " is outside ", nameOf(*nearest),
       ", which spans bytes ", nearest->begin, " to ", nearest->end);
}

void Machine::checkAccess(const void *pointer, int bytes, bool write, bool live, const void *site) {
  Block &block = *current->block;
  const char *what = write ? "a store" : "a load";
  int offset = BankCounter::Idle;
  if (live) {
    if (static_cast<uint64_t>(distance(block.shared, pointer)) >= uint64_t(sharedBytes))
      return checkGlobal(pointer, bytes, write, what);
    offset = checkShared(pointer, bytes, alignmentOf(bytes), what);
  }
  if (options.countBankConflicts)
    block.banks.record(site, current->id, target.lanes, offset, bytes, !write);
}

void Machine::load(void *value, const void *from, int bytes, bool live, const void *site) {
  checkAccess(from, bytes, false, live, site);
  if (live)
    std::memcpy(value, from, bytes);
}

void Machine::store(void *to, const void *value, int bytes, bool live, const void *site) {
  checkAccess(to, bytes, true, live, site);
  if (live)
    std::memcpy(to, value, bytes);
}

void Machine::copyAsync(void *to, const void *from, bool live, const void *site) {
  require(target.hasAsyncCopy, "asynchronous copies");
  int offset = checkShared(to, 16, 16, "an asynchronous copy");
  if (live)
    checkGlobal(from, 16, false, "an asynchronous copy");
  if (options.countBankConflicts)
    current->block->banks.record(site, current->id, target.lanes, offset, 16, false);
  std::memset(to, PoisonByte, 16);
  current->copies.operations.push_back({to, live ? from : nullptr});
}

void AsyncCopy::land() const {
  if (from != nullptr)
    std::memcpy(to, from, 16);
  else
    std::memset(to, 0, 16);
}

void Machine::copyWait(int pending) {
  Queue<AsyncCopy> &copies = current->copies;
  for (const AsyncCopy &copy : std::span(copies.operations).first(copies.due(pending)))
    copy.land();
  copies.retire(pending);
}

unsigned Machine::address(const void *shared, int rank, bool peer) {
  auto offset = static_cast<unsigned>(checkShared(shared, 0, 1, "an address"));
  return peer ? offset | static_cast<unsigned>(rank) << 24 : offset;
}

Block &Machine::peerAt(int rank, const char *what) {
  require(target.clusterLimit > 1, "clusters");
  if (rank < 0 || rank >= launch.cluster)
    fail(what, " goes to rank ", rank, " of a cluster of ", launch.cluster);
  Block &peer = blocks[rank];
  if (&peer != current->block && !current->block->passedClusterBarrier)
    fail(what, " goes to block ", peer.id,
         " before the cluster's first barrier, when it may not have started");
  if (peer.running == 0)
    fail(what, " goes to block ", peer.id, ", which has exited");
  return peer;
}

void Machine::peerStore(void *shared, const void *value, int bytes, void *barrier, int rank) {
  int offset = checkShared(shared, bytes, bytes, "a store to a peer");
  Block &peer = peerAt(rank, "a store");
  std::memcpy(peer.shared + offset, value, bytes);
  Mbarrier &counter = mbarrierAt(peer, barrier);
  counter.bytes -= bytes;
  advanceIfComplete(peer, counter);
}

} // namespace kgen::emulator
