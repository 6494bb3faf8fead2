// A driver takes a binary with no length and trusts it, so nothing unchecked may leave this file.
#include "CacheFile.h"
#include "Record.h"

#include "kgen/Runtime/CacheEntries.h"

namespace kgen {
namespace {

constexpr llvm::StringLiteral KernelMagic = "kgen kernel 1\n", PlanMagic = "kgen plan 1\n";

// Each of these serves a writer, with a constant value, and a reader.

void kernelFields(auto &record, auto &kernel) {
  for (auto field :
       {&Kernel::registers, &Kernel::sharedBytes, &Kernel::spillBytes, &Kernel::scratchBytes})
    record.number(kernel.*field);
  for (auto field : {&Kernel::key, &Kernel::config, &Kernel::source, &Kernel::log, &Kernel::binary})
    record.text(kernel.*field);
}

void typeField(RecordWriter &record, DType type) { record.text(nameOf(type)); }

void typeField(RecordReader &record, DType &type) {
  std::string name;
  record.text(name);
  if (std::optional<DType> parsed = parseDType(name))
    type = *parsed;
  else
    record.fail();
}

void kindField(RecordWriter &record, const KernelArgument &argument) {
  // An im2col map has further fields, and so counts as a kind of its own.
  const auto *map = std::get_if<TensorMapArgument>(&argument);
  record.number(argument.index() + (map && !map->windows.empty()));
}

void kindField(RecordReader &record, KernelArgument &argument) {
  const std::vector<KernelArgument> kinds = {Address{}, ScalarArgument{}, SizeArgument{},
                                             TensorMapArgument{},
                                             TensorMapArgument{.windows = {{}}}};
  size_t index = 0;
  record.number(index);
  if (index < kinds.size())
    argument = kinds[index];
  else
    record.fail();
}

/// Their number follows from that of the axes.
template <class Map> void windowFields(auto &record, Map &map) {
  if constexpr (!std::is_const_v<Map>)
    map.windows.resize(std::max<size_t>(map.shape.size(), 3) - 2);
  for (auto &window : map.windows)
    for (auto *number : {&window.lower, &window.upper, &window.step})
      record.number(*number);
}

void argumentFields(auto &record, auto &argument) {
  kindField(record, argument);
  if (auto *address = std::get_if<Address>(&argument)) {
    record.number(address->slot);
    record.number(address->offset);
  } else if (auto *scalar = std::get_if<ScalarArgument>(&argument)) {
    record.number(scalar->slot);
    typeField(record, scalar->type);
  } else if (auto *size = std::get_if<SizeArgument>(&argument)) {
    record.number(size->value);
    typeField(record, size->type);
  } else if (auto *map = std::get_if<TensorMapArgument>(&argument)) {
    record.number(map->base.slot);
    record.number(map->base.offset);
    record.number(map->elementBytes);
    record.number(map->swizzleBytes);
    for (auto *numbers : {&map->shape, &map->strides, &map->box})
      record.list(*numbers, [&](auto &number) { record.number(number); });
    if (!map->windows.empty())
      windowFields(record, *map);
  }
}

void planFields(auto &record, auto &plan) {
  for (auto *text : {&plan.key, &plan.portableKey, &plan.op, &plan.text, &plan.call, &plan.target,
                     &plan.compiler, &plan.config})
    record.text(*text);
  record.number(plan.workspaceBytes);
  record.list(plan.inPlace, [&](auto &pair) {
    record.number(pair.first);
    record.number(pair.second);
  });
  record.list(plan.steps, [&](auto &step) {
    record.text(step.key);
    record.number(step.launch.blocks);
    record.number(step.launch.threads);
    record.number(step.launch.cluster);
    record.number(step.launch.overlap);
    record.list(step.launch.arguments, [&](auto &argument) { argumentFields(record, argument); });
  });
}

} // namespace

std::optional<Kernel> decodeKernel(std::string_view bytes) {
  RecordReader record(bytes, KernelMagic);
  Kernel kernel;
  kernelFields(record, kernel);
  return record.finish() ? std::optional(std::move(kernel)) : std::nullopt;
}

std::optional<StoredPlan> decodePlan(std::string_view bytes) {
  RecordReader record(bytes, PlanMagic);
  StoredPlan plan;
  planFields(record, plan);
  return record.finish() ? std::optional(std::move(plan)) : std::nullopt;
}

std::string encodePlan(const StoredPlan &plan) {
  RecordWriter record(PlanMagic);
  planFields(record, plan);
  return record.finish();
}

std::optional<Kernel> readEntry(const std::string &key) {
  std::optional<Kernel> kernel;
  for (const char *shelf : {LocalShelf, BundledShelf})
    if (readCacheFile(shelf, key + ".kernel", [&](llvm::StringRef bytes) {
          kernel = decodeKernel(bytes);
          return kernel && kernel->key == key;
        }))
      return kernel;
  return std::nullopt;
}

void writeEntry(const Kernel &kernel) {
  RecordWriter record(KernelMagic);
  kernelFields(record, kernel);
  writeCacheFile(kernel.key + ".kernel", record.finish());
}

} // namespace kgen
