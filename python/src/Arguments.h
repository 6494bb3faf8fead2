// Sorts the Python arguments of one call into an op's slots.
#pragma once

#include "Views.h"

namespace kgen::python {

/// What the copies of an op that `with_options` makes have in common.
struct SharedOp {
  explicit SharedOp(Op op);

  Dispatcher dispatcher;
  /// From a parameter's name to its position.
  py::dict positions;
  /// Pairs of parameters that are declared with one type variable.
  std::vector<std::pair<size_t, size_t>> sameType;
  /// Its gradient ops, by `wrt` and `saved`. The GIL guards this.
  std::map<std::array<std::vector<std::string>, 2>, std::shared_ptr<SharedOp>> gradients;
};

/// Borrows the objects that it was given.
class Arguments {
public:
  /// `keywords` may be null. Throws TypeError or ValueError. With `mayIntercept`, reading stops at
  /// an array whose framework wants the call, and only `interceptor` may then be used.
  Arguments(const SharedOp &shared, PyObject *positional, PyObject *keywords,
            std::span<const View> lenses = {}, bool mayIntercept = false);

  Signature signature(const Options *options) const { return {views, named, place, options}; }
  const Op &definition() const { return op; }
  size_t parameterCount() const { return op.parameters().size(); }
  bool isWritten(size_t slot) const {
    return slot >= parameterCount() || op.parameters()[slot].inout;
  }
  bool lacksBatch(size_t slot) const { return slot < lenses.size() && lenses[slot].addsBatch; }
  /// Such as "rope: 'x' ", to begin a message with.
  std::string subject(size_t slot) const;

  struct Slot {
    /// Null if omitted.
    PyObject *object = nullptr;
    /// Null unless it is an array.
    const Framework *framework = nullptr;
    Array array;
  };

  static constexpr unsigned UsualSlots = 12;
  /// These three run over the parameters, then the results.
  llvm::SmallVector<Slot, UsualSlots> slots;
  llvm::SmallVector<ArgumentView, UsualSlots> views;
  llvm::SmallVector<Scalar, UsualSlots> scalars;
  /// The first array, or null.
  const Slot *first = nullptr;
  Place place;
  const Framework *interceptor = nullptr;

private:
  void takeKeyword(const SharedOp &shared, PyObject *name, PyObject *value);
  void takeOutputs(PyObject *outputs);
  void convert(size_t slot);
  void convertArray(size_t slot);
  int64_t toInteger(PyObject *value, const std::string &name) const;
  const std::string &nameAt(size_t slot) const;

  const Op &op;
  std::span<const View> lenses;
  bool mayIntercept;
  llvm::SmallVector<Keyword, 4> named;
  py::object outputTuple;
};

} // namespace kgen::python
