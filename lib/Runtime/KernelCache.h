// Gets a kernel from memory, from disk or from the compiler, in that order.
#pragma once

#include "KernelCompiler.h"

#include "kgen/Compiler/Compiler.h"

#include "llvm/ADT/StringRef.h"

namespace kgen {

/// 32 hexadecimal digits.
std::string digestOf(std::initializer_list<llvm::StringRef> parts);

/// One kernel per draft. Those that must be compiled are, side by side.
std::vector<std::shared_ptr<const Kernel>> obtainKernels(const Op &op,
                                                         const std::vector<KernelDraft> &drafts,
                                                         const Target &target,
                                                         const KernelCompiler &compiler);

/// Counts the kernels of a plan that was found ready.
void countMemoryHits(size_t kernels);

/// Counts calls of `resetRuntime` and `forgetPlans`. No plan from before the last is to be used.
uint64_t resetCount();

} // namespace kgen
