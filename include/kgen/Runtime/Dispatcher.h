// From the raw arguments of a call to the plan that serves it.
#pragma once

#include "kgen/Runtime/Options.h"
#include "kgen/Runtime/Plan.h"

namespace kgen {

/// A TensorSpec that owns nothing.
struct TensorView {
  DType type = DType::F32;
  std::span<const int64_t> shape, strides;
  int alignment = 16;
};

/// The `alignment` of a tensor whose first element is at `data`.
inline int alignmentOf(const void *data) {
  uintptr_t bits = reinterpret_cast<uintptr_t>(data) | 16;
  return static_cast<int>(bits & -bits);
}

/// Omitted, a tensor, a scalar, or the name of a function.
using ArgumentView = std::variant<std::monostate, TensorView, ScalarSpec, Symbol>;

/// A size or type that the call gives by name.
struct Keyword {
  Symbol name;
  std::variant<int64_t, DType> value;
};

/// All that decides which plan serves a call.
struct Signature {
  /// One per parameter, then one per result, which is omitted unless the caller has a place for it.
  std::span<const ArgumentView> slots;
  std::span<const Keyword> keywords;
  Place place;
  /// Interned.
  const Options *options = nullptr;
};

/// One op with its recent plans. Safe to share between threads.
class Dispatcher {
public:
  explicit Dispatcher(Op op);
  ~Dispatcher();

  const Op &op() const { return definition; }

  /// The plan that an earlier `prepare` made for this signature, or null. One hash lookup.
  std::shared_ptr<const Plan> find(const Signature &signature) const;
  /// Makes a plan that runs where the arguments are, and remembers it.
  std::shared_ptr<const Plan> prepare(const Signature &signature);
  /// Makes a plan only to be inspected. It needs no GPU, unless the arguments are on one and the
  /// options name no target.
  std::shared_ptr<const Plan> compile(const Signature &signature) const;
  /// Checks the arguments against the op.
  Binding bind(const Signature &signature) const;

private:
  struct Memory;
  Op definition;
  std::unique_ptr<Memory> memory;
};

} // namespace kgen
