// Reads the input as a cache entry, as it is and with a checksum that holds.
#include "Fuzzer.h"

#include "Runtime/Record.h"
#include "kgen/Runtime/CacheEntries.h"

void kgen::tryInput(llvm::StringRef bytes) {
  std::string sealed = RecordWriter(bytes.drop_back(std::min(bytes.size(), NumberBytes))).finish();
  for (llvm::StringRef entry : {bytes, llvm::StringRef(sealed)}) {
    if (std::optional<Kernel> kernel = decodeKernel(entry))
      require(kernel->binary.size() < entry.size(), "a binary lies within its entry");
    if (std::optional<StoredPlan> plan = decodePlan(entry))
      require(encodePlan(*plan) == entry, "no field of a plan is lost in reading it");
  }
}
