// The base of kgen's Op class, and the functions that parse one.
#pragma once

#include "Arguments.h"

namespace kgen::python {

class PythonOp {
public:
  PythonOp(std::shared_ptr<SharedOp> shared, const Options *own, Views views = {})
      : shared(std::move(shared)), own(own), views(std::move(views)), merged(own) {}

  Arguments read(const py::tuple &positional, const py::dict &keywords) const {
    return {*shared, positional.ptr(), keywords.ptr(), views};
  }

  const Op &op() const { return shared->dispatcher.op(); }

  /// The op's own options over those of the enclosing blocks.
  const Options *options();

  std::shared_ptr<SharedOp> shared;
  const Options *own;
  Views views;

private:
  const Options *lastBlock = nullptr, *merged;
};

void defineOp(py::module_ &module);

} // namespace kgen::python
