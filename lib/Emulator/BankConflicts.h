// Counts the bank conflicts of one block.
#pragma once

#include "kgen/Emulator/Emulator.h"

#include <array>
#include <map>

namespace kgen::emulator {

/// Lanes run one after another here, so a warp's access is put together afterwards: it is the n-th
/// time that each of its lanes executed the same statement.
class BankCounter {
public:
  /// The offset of a lane that takes no part.
  static constexpr int Idle = -1;

  void record(const void *site, int thread, int lanes, int offset, int bytes, bool read);
  /// Adds what was recorded to `statistics`, and forgets it.
  void drainInto(Statistics &statistics, const Target &target);

private:
  struct Statement {
    int bytes = 0;
    bool read = false;
    std::array<size_t, 64> executions{};
    std::vector<std::array<int, 64>> offsets;
  };
  /// By site and warp.
  std::map<std::pair<const void *, int>, Statement> statements;
};

} // namespace kgen::emulator
