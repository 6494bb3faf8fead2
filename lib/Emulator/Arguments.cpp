// Checks a launch as a driver would, and lays out its arguments.
#include "Machine.h"

#include <cstring>

#include <algorithm>

namespace kgen::emulator {
namespace {

constexpr int MaxThreads = 1024;
constexpr int64_t MaxBlocks = (int64_t{1} << 31) - 1;

const char *nameOfKind(kg_parameter kind) {
  constexpr std::array Names = {"nothing", "a pointer", "f32", "i32", "i64", "a tensor map"};
  return Names[static_cast<int>(kind)];
}

template <class T> void put(int64_t &cell, T value) {
  std::memcpy(&cell, static_cast<const void *>(&value), sizeof(T));
}

kg_parameter putNumber(int64_t &cell, DType type, double real, int64_t integer) {
  if (type == DType::F32) {
    put(cell, static_cast<float>(real));
    return kg_parameter::F32;
  }
  if (type == DType::I32) {
    put(cell, static_cast<int32_t>(integer));
    return kg_parameter::I32;
  }
  cell = integer;
  return kg_parameter::I64;
}

} // namespace

Machine::Machine(const kg_exports &kernel, size_t frameBytes, const Target &target,
                 const Launch &launch, int sharedBytes, const Memory &memory,
                 const RunOptions &options)
    : kernel(kernel), frameBytes(frameBytes), target(target), launch(launch),
      sharedBytes(sharedBytes), memory(memory), options(options), randomState(options.seed) {
  checkLimits();
  bindArguments();
  for (const Slot &slot : memory.slots)
    if (slot.buffer.begin < slot.buffer.end)
      buffers.push_back(&slot.buffer);
  if (memory.workspace.begin < memory.workspace.end)
    buffers.push_back(&memory.workspace);
}

void Machine::checkLimits() const {
  auto checkRange = [&](int64_t value, const char *unit, int64_t low, int64_t high) {
    if (value < low || value > high)
      throw Fault(concat("the launch has ", value, unit, ", but ", target.name, " allows ", low,
                         " to ", high));
  };
  checkRange(launch.blocks, " blocks", 1, MaxBlocks);
  checkRange(launch.threads, " threads per block", 1, MaxThreads);
  checkRange(sharedBytes, " bytes of shared memory", 0, target.sharedBytesPerBlock);
  checkRange(launch.cluster, " blocks per cluster", 1, target.clusterLimit);
  if (launch.threads > kernel.threads)
    throw Fault(concat("the launch has ", launch.threads,
                       " threads per block, but the kernel is bounded to ", kernel.threads));
  if (launch.blocks % launch.cluster != 0)
    throw Fault(concat("clusters of ", launch.cluster, " do not divide a grid of ", launch.blocks));
  if (launch.overlap && !target.hasDependentLaunch)
    throw Fault(concat(target.name, " has no programmatic dependent launch"));
}

const Buffer &Machine::bufferOf(int slot) const {
  if (slot == Address::Workspace)
    return memory.workspace;
  if (slot < 0 || static_cast<size_t>(slot) >= memory.slots.size())
    throw Fault(concat("the launch names slot ", slot, ", but the call has ",
                       std::ssize(memory.slots), " slots"));
  return memory.slots[slot].buffer;
}

void Machine::bindArguments() {
  int count = 0;
  while (kernel.parameters[count] != kg_parameter::End)
    ++count;
  if (count != std::ssize(launch.arguments))
    throw Fault(concat("the kernel takes ", count, " arguments, but the launch has ",
                       std::ssize(launch.arguments)));
  argumentValues.resize(count);
  maps.reserve(count);
  for (int i = 0; i < count; ++i) {
    const KernelArgument &argument = launch.arguments[i];
    int64_t &cell = argumentValues[i];
    arguments.push_back(&cell);
    kg_parameter kind = kg_parameter::Pointer;
    if (const auto *place = std::get_if<Address>(&argument)) {
      put(cell, reinterpret_cast<intptr_t>(bufferOf(place->slot).base) + place->offset);
    } else if (const auto *scalar = std::get_if<ScalarArgument>(&argument)) {
      if (&bufferOf(scalar->slot) == &memory.workspace)
        throw Fault(concat("argument ", i, " takes the workspace for a scalar"));
      const Slot &slot = memory.slots[scalar->slot];
      kind = putNumber(cell, scalar->type, slot.real, slot.integer);
    } else if (const auto *size = std::get_if<SizeArgument>(&argument)) {
      if (size->type == DType::I32 && size->value != static_cast<int32_t>(size->value))
        throw Fault(concat("argument ", i, " is ", size->value, ", which does not fit i32"));
      kind = putNumber(cell, size->type, static_cast<double>(size->value), size->value);
    } else {
      arguments.back() = &maps.emplace_back(encode(std::get<TensorMapArgument>(argument), i));
      kind = kg_parameter::TensorMap;
    }
    if (kind != kernel.parameters[i])
      throw Fault(concat("argument ", i, " is ", nameOfKind(kind), ", but the kernel takes ",
                         nameOfKind(kernel.parameters[i])));
  }
}

TensorMap Machine::encode(const TensorMapArgument &layout, int position) const {
  auto check = [&](bool holds, const auto &...cause) {
    if (!holds)
      throw Fault(concat("the tensor map in argument ", position, " is invalid: ", cause...));
  };
  check(target.hasTensorCopy, target.name, " has no tensor copies");
  int64_t axes = std::ssize(layout.shape);
  check(axes >= 1 && axes <= 5, "it has ", axes, " axes, not 1 to 5");
  check(std::ssize(layout.box) == axes && std::ssize(layout.strides) == axes - 1,
        "it needs a box size for each axis and a stride for all but the first");
  int element = layout.elementBytes, swizzle = layout.swizzleBytes;
  check(element == 1 || element == 2 || element == 4 || element == 8, "an element has ", element,
        " bytes");
  const Buffer &buffer = bufferOf(layout.base.slot);
  check((reinterpret_cast<intptr_t>(buffer.base) + layout.base.offset) % 16 == 0,
        "its base is not aligned to 16 bytes");

  int64_t boxBytes = element;
  __int128 end = layout.base.offset + element;
  for (int64_t axis = 0; axis < axes; ++axis) {
    int64_t size = layout.shape[axis], box = layout.box[axis];
    int64_t stride = axis == 0 ? element : layout.strides[axis - 1];
    check(size >= 1 && size <= int64_t{1} << 32, "size ", size, " is not from 1 to 2^32");
    check(box >= 1 && box <= 256, "box size ", box, " is not from 1 to 256");
    check(axis == 0 || (stride >= 0 && stride % 16 == 0 && stride < int64_t{1} << 40), "stride ",
          stride, " is not a multiple of 16 from 0 to 2^40");
    boxBytes *= box;
    // Axes that repeat a stride run over the same memory, and each copy is checked instead.
    if (axis == 0 || !std::count(layout.strides.begin(), layout.strides.begin() + axis - 1, stride))
      end += static_cast<__int128>(size - 1) * stride;
  }
  int64_t windows = std::ssize(layout.windows);
  check(windows == 0 || windows == axes - 2, "it needs a window for each of its middle axes");
  for (auto [lower, upper, step] : layout.windows) {
    int64_t limit = int64_t{1} << (im2colBits(windows) - 1);
    check(std::min(lower, upper) >= -limit && std::max(lower, upper) < limit, "corners ", lower,
          " and ", upper, " do not fit ", im2colBits(windows), " bits");
    check(step >= 1 && step <= LongestIm2colStep, "step ", step, " is not from 1 to 8");
  }
  int64_t rowBytes = layout.box[0] * element;
  check(rowBytes % 16 == 0, "a row of the box has ", rowBytes, " bytes, not a multiple of 16");
  check(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128, "the swizzle is ",
        swizzle, " bytes, not 0, 32, 64 or 128");
  // The driver also takes narrower rows, but does not document where they land.
  check(swizzle == 0 || rowBytes == swizzle, "a row of the box has ", rowBytes,
        " bytes, but the swizzle has ", swizzle);
  check(boxBytes <= target.sharedBytesPerBlock, "a box of ", boxBytes,
        " bytes does not fit shared memory");
  check(layout.base.offset >= buffer.begin && end <= buffer.end, "it reaches outside ",
        nameOf(buffer));
  return {&layout, &buffer, static_cast<int>(boxBytes)};
}

} // namespace kgen::emulator
