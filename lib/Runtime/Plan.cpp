#include "kgen/Runtime/Plan.h"

#include "KernelCache.h"
#include "Overlap.h"

#include "kgen/Support/Error.h"

#include <algorithm>
#include <utility>

namespace kgen {

Plan::Plan(const Op &op, Binding binding, PlanDraft draft, const Target &target,
           const KernelCompiler &compiler, Device *device)
    : op(op), bound(std::move(binding)), schedule(std::move(draft.config)),
      describe(device ? nullptr : std::move(draft.describe)), scratchBytes(draft.workspaceBytes),
      inPlace(std::move(draft.inPlace)), runner(device) {
  int parameters = static_cast<int>(bound.arguments.size());
  int slots = parameters + static_cast<int>(bound.results.size());
  for (int slot = 0; slot < slots; ++slot)
    accesses.push_back({specAt(slot) ? byteRangeOf(*specAt(slot)) : ByteRange{},
                        slot >= parameters || op.parameters()[slot].inout});

  auto hasElements = [&](int slot) { return accesses[slot].range.end != 0; };
  for (int written = 0; written < slots; ++written) {
    if (!hasElements(written) || !accesses[written].written)
      continue;
    if (overlapsItself(*specAt(written)))
      throw ValueError(op.name() + ": '" + nameAt(written) +
                       "' is written, but its strides put several elements at one address");
    for (int other = 0; other < slots; ++other)
      if (hasElements(other) && (other < written || !accesses[other].written))
        hazards.emplace_back(written, other);
  }

  for (const KernelDraft &kernel : draft.kernels) {
    if (device)
      device->checkLimits(kernel.launch);
    launches.push_back(kernel.launch);
    for (const KernelArgument &argument : kernel.launch.arguments)
      if (const auto *scalar = std::get_if<ScalarArgument>(&argument))
        if (isInteger(scalar->type))
          integerScalars.push_back(*scalar);
  }

  compiled = obtainKernels(op, draft.kernels, target, compiler);
  if (device)
    for (const auto &kernel : compiled)
      loaded.push_back(device->load(*kernel));
}

const TensorSpec *Plan::specAt(size_t slot) const {
  size_t parameters = bound.arguments.size();
  return slot < parameters ? std::get_if<TensorSpec>(&bound.arguments[slot])
                           : &bound.results[slot - parameters];
}

const std::string &Plan::nameAt(size_t slot) const {
  size_t parameters = bound.arguments.size();
  return slot < parameters ? op.parameters()[slot].name : op.resultNames()[slot - parameters];
}

void Plan::checkOverlaps(std::span<void *const> tensors) const {
  for (auto [written, other] : hazards) {
    auto distance = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensors[other]) -
                                         reinterpret_cast<uintptr_t>(tensors[written]));
    if (distance + accesses[other].range.begin >= accesses[written].range.end ||
        distance + accesses[other].range.end <= accesses[written].range.begin)
      continue;
    const TensorSpec &a = *specAt(written), &b = *specAt(other);
    bool same = distance == 0 && haveSameLayout(a, b);
    if (same ? std::ranges::count(inPlace, std::pair(written, other)) != 0
             : !overlap(a, b, distance))
      continue;
    throw ValueError(
        op.name() + ": '" + nameAt(written) + "' is written, but " +
        (same ? "is the same memory as '" + nameAt(other) + "', and this op cannot do that in place"
              : "overlaps '" + nameAt(other) + "' without being the same view"));
  }
}

void Plan::checkScalars(std::span<const Scalar> scalars) const {
  for (const ScalarArgument &argument : integerScalars) {
    auto subject = [&] {
      return op.name() + ": '" + nameAt(argument.slot) + "' is an " +
             std::string(nameOf(argument.type));
    };
    const auto *value = std::get_if<int64_t>(&scalars[argument.slot]);
    if (!value)
      throw TypeError(subject() + ", but was given a float");
    if (argument.type == DType::I32 && !std::in_range<int32_t>(*value))
      throw ValueError(subject() + ", which cannot hold " + std::to_string(*value));
  }
}

void Plan::check(std::span<void *const> tensors, std::span<const Scalar> scalars) const {
  if (!runner)
    throw ValueError(op.name() + ": this plan was compiled for no device, so it cannot run");
  checkScalars(scalars);
  checkOverlaps(tensors);
}

void Plan::run(std::span<void *const> tensors, std::span<const Scalar> scalars, void *workspace,
               void *stream) const {
  check(tensors, scalars);
  Frame frame{tensors, scalars, accesses, workspace, scratchBytes, stream};
  for (size_t index = 0; index < launches.size(); ++index)
    runner->launch(loaded[index], launches[index], frame);
}

} // namespace kgen
