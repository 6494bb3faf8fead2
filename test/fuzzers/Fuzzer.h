// What the fuzzers share. An exception that one of them does not catch is a finding.
#pragma once

#include "kgen/Compiler/Compiler.h"
#include "kgen/Support/Error.h"

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/ErrorHandling.h"

namespace kgen {

/// Each fuzzer defines this.
void tryInput(llvm::StringRef bytes);

inline void require(bool holds, const char *promise) {
  if (!holds)
    llvm::report_fatal_error(promise);
}

/// Runs every pass, up to the source of each kernel, and returns the plan's config.
inline std::string generateAll(const Op &op, const Call &call, const char *target,
                               const CompileOptions &options = {}) {
  PlanDraft plan = draftPlan(op, op.bind(call), lookupTarget(target), options);
  for (const KernelDraft &kernel : plan.kernels)
    kernel.generate();
  return plan.config;
}

} // namespace kgen

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  kgen::tryInput({data, size});
  return 0;
}
