#include "kgen/Runtime/Options.h"

#include "kgen/Support/Error.h"
#include "kgen/Support/Process.h"

#include <mutex>
#include <set>

namespace kgen {
namespace {

template <typename T> const T *lastingCopy(T value) {
  static std::mutex mutex;
  Lock lock(mutex);
  static auto *copies = new std::set<T>;
  return &*copies->insert(std::move(value)).first;
}

} // namespace

Symbol intern(std::string_view text) { return lastingCopy(std::string(text)); }

Options Options::over(const Options &outer) const {
  auto first = [](const auto &inner, const auto &fallback) { return inner ? inner : fallback; };
  return {.target = first(target, outer.target),
          .config = first(config, outer.config),
          .tf32 = first(tf32, outer.tf32),
          .batchInvariant = first(batchInvariant, outer.batchInvariant),
          .fp8FastAccumulate = first(fp8FastAccumulate, outer.fp8FastAccumulate),
          .smMargin = first(smMargin, outer.smMargin)};
}

const Options *intern(const Options &options) {
  if (options.target)
    parseTargetChoice(*options.target);
  if (int margin = options.smMargin.value_or(0); margin < 0)
    throw ValueError("sm_margin must be at least 0, but is " + std::to_string(margin));
  return lastingCopy(options);
}

TargetChoice parseTargetChoice(std::string_view name) {
  constexpr std::string_view Prefix = "emu:";
  bool emulated = name.starts_with(Prefix);
  return {lookupTarget(name.substr(emulated ? Prefix.size() : 0)), emulated};
}

} // namespace kgen
