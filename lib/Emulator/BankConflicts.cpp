// Counts the bank conflicts of one block.
#include "BankConflicts.h"

#include <algorithm>

namespace kgen::emulator {
namespace {

/// CDNA4 has twice the usual 32, for reads of 8 and 16 bytes.
int banksFor(const Target &target, int bytes, bool read) {
  return (target.matrixUnits & Cdna4) != 0 && read && bytes >= 8 ? 64 : 32;
}

/// Lanes are served a word from each bank at a time, and only those served together can conflict.
int phaseOf(int lane, int lanes, int banks, int bytes, bool read) {
  if (lanes != 64 || bytes != 16 || !read)
    return lane / (4 * banks / std::max(bytes, 4));
  int quad = lane % 32 / 4;
  // CDNA4 serves lanes 0-3, 12-15 and 20-27 together, and then the rest of those 32.
  if (banks == 64)
    return lane / 32 * 2 + (quad == 0 || quad == 3 || quad == 5 || quad == 6 ? 0 : 1);
  // Earlier ones pair lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31 and 12-15 with 24-27.
  return lane / 32 * 4 + (quad < 4 ? quad : (quad - 4) ^ 1);
}

int extraPasses(std::vector<int> &words, int banks) {
  // Lanes that want the same word share it.
  std::ranges::sort(words);
  words.erase(std::unique(words.begin(), words.end()), words.end());
  std::array<int, 64> depth{};
  for (int word : words)
    ++depth[word % banks];
  return std::max(std::ranges::max(depth) - 1, 0);
}

} // namespace

void BankCounter::record(const void *site, int thread, int lanes, int offset, int bytes,
                         bool read) {
  Statement &statement = statements[{site, thread / lanes}];
  statement.bytes = bytes;
  statement.read = read;
  size_t execution = statement.executions[thread % lanes]++;
  if (execution == statement.offsets.size())
    statement.offsets.emplace_back().fill(Idle);
  statement.offsets[execution][thread % lanes] = offset;
}

void BankCounter::drainInto(Statistics &statistics, const Target &target) {
  int lanes = target.lanes;
  std::array<std::vector<int>, 8> phases;
  for (const auto &[key, statement] : statements) {
    // A wider vector takes several instructions, which all conflict alike.
    int bytes = std::min(statement.bytes, 16), instructions = statement.bytes / bytes;
    int banks = banksFor(target, bytes, statement.read);
    for (const auto &offsets : statement.offsets) {
      if (std::ranges::max(offsets) == Idle)
        continue;
      for (int lane = 0; lane < lanes; ++lane)
        for (int byte = 0; offsets[lane] != Idle && byte < bytes; byte += 4)
          phases[phaseOf(lane, lanes, banks, bytes, statement.read)].push_back(
              (offsets[lane] + byte) / 4);
      statistics.sharedAccesses += instructions;
      for (auto &words : phases) {
        statistics.bankConflicts += int64_t{instructions} * extraPasses(words, banks);
        words.clear();
      }
    }
  }
  statements.clear();
}

} // namespace kgen::emulator
