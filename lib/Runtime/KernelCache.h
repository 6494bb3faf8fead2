// Gets a kernel from memory, from disk or from the compiler, in that order.
#pragma once

#include "KernelCompiler.h"

#include "kgen/Compiler/Compiler.h"

namespace kgen {

/// One kernel per draft. Those that must be compiled are, side by side.
std::vector<std::shared_ptr<const Kernel>> obtainKernels(const Op &op,
                                                         const std::vector<KernelDraft> &drafts,
                                                         const Target &target,
                                                         const KernelCompiler &compiler);

/// Counts the kernels of a plan that was found ready.
void countMemoryHits(size_t kernels);

/// How many times `resetRuntime` has run. What was remembered before the last is not to be used.
uint64_t resetCount();

} // namespace kgen
