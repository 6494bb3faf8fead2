#include "kgen/Schedule/Scan.h"

#include <cmath>

using namespace mlir;
using llvm::divideCeilSigned;

namespace kgen {
namespace {

/// All the axes but the scanned one, in the order of the data.
Axes rowsOf(Problem &problem) {
  kg::ScanOp scan = problem.structure.scan;
  SmallVector<Access> loads = loadsBehind(scan.getValue());
  return sortLike(largestOf(loads.empty() ? accessesOf(problem.nest) : loads),
                  subtract(problem.structure.kept, scan.getAxis()));
}

/// The widest vector along `axes` that any access can move.
int64_t widthAlong(Problem &problem, ArrayRef<Value> axes) {
  int64_t width = 1;
  for (const Access &access : accessesOf(problem.nest))
    width = std::max(width, vectorWidth(access, axes));
  return std::min<int64_t>(width, 8);
}

int64_t roundUp(int64_t count) {
  return static_cast<int64_t>(llvm::PowerOf2Ceil(std::max<int64_t>(count, 1)));
}

/// The schedule that is used unless a config or the tuner finds another.
Schedule usualSchedule(Problem &problem, const Settings &settings, Kind kind) {
  kg::ScanOp scan = problem.structure.scan;
  int64_t length =
      divideCeilSigned(countOf(scan.getAxis()), std::max<int64_t>(segmentCountOf(scan), 1));
  int64_t width = 4, unroll = 4, across = 128;
  if (kind == Kind::Columns) {
    // Narrower vectors give more threads, and so more loads in flight.
    int64_t rows = countOf(rowsOf(problem)) * segmentCountOf(scan);
    width = widthAlong(problem, rowsOf(problem));
    while (width > 2 && rows / width < 512 * int64_t{settings.target.multiprocessors})
      width /= 2;
    unroll = width > 2 ? 8 : 16;
  } else if (!settings.batchInvariant) {
    // V and TX decide the order of a sum, so under `batch_invariant` they follow no size.
    width = widthAlong(problem, scan.getAxis());
    int64_t vectors = roundUp(divideCeilSigned(length, width));
    // A row's steps wait for each other, so few rows take the widest blocks.
    bool isFew = countOf(rowsOf(problem)) * segmentCountOf(scan) <= 8;
    across =
        std::clamp<int64_t>(vectors / unroll, std::min<int64_t>(vectors, 32), isFew ? 1024 : 256);
    unroll = std::min(unroll, vectors / across);
  }
  Schedule usual;
  usual.set(Field::V, width);
  usual.set(Field::U, unroll);
  usual.set(Field::TX, across);
  return usual;
}

Refusal check(const Schedule &s, const Target &target) {
  int64_t threads = s[Field::TX] * s[Field::TY];
  if (s[Field::SP] > 1 || s[Field::CL] > 1 || (s.kind == Kind::Columns && s[Field::TY] > 1))
    return "a scan needs SP1 and CL1, and with columns TY1";
  if (!llvm::isPowerOf2_64(s[Field::V]) || !llvm::isPowerOf2_64(s[Field::TX]))
    return "a scan needs powers of two for V and TX";
  if (threads > 1024 || threads % target.lanes != 0)
    return llvm::formatv("a scan needs whole warps and at most 1024 threads, not {0}", threads);
  return {};
}

} // namespace

bool scansColumns(Value value, Value axis, const Settings &settings) {
  constexpr int64_t FewestColumns = 16;
  SmallVector<Access> loads = loadsBehind(value);
  if (loads.empty() || settings.batchInvariant)
    return false;
  Axes order = largestOf(loads).walkingOrder();
  const auto *found = llvm::find(order, axis);
  return found != order.end() && countOf(ArrayRef(found + 1, order.end())) >= FewestColumns;
}

int64_t segmentCountOf(kg::ScanOp scan) {
  auto segment = static_cast<int64_t>(scan.getSegment());
  return segment ? divideCeilSigned(countOf(scan.getAxis()), segment) : 1;
}

void offerScan(Problem &problem, const Settings &settings, const Schedule &given,
               Contest &contest) {
  kg::ScanOp scan = problem.structure.scan;
  Kind kind = given.kind.value_or(
      scansColumns(scan.getValue(), scan.getAxis(), settings) ? Kind::Columns : Kind::Rows);
  Schedule usual = usualSchedule(problem, settings, kind);
  auto distance = [&](Field field, int64_t value) {
    return std::abs(std::log2(static_cast<double>(value) / static_cast<double>(usual[field])));
  };
  for (int64_t across : given.choices(Field::TX, {usual[Field::TX], 64, 128, 256, 512}))
    for (int64_t unroll : given.choices(Field::U, {usual[Field::U], 1, 2, 4, 8})) {
      Schedule schedule = given, rest = usual;
      schedule.kind = kind;
      rest.set(Field::TX, across);
      rest.set(Field::U, unroll);
      rest.set(Field::TY, kind == Kind::Rows ? std::max<int64_t>(128 / across, 1) : 1);
      rest.set(Field::SP, 1);
      rest.set(Field::CL, 1);
      schedule.inherit(rest);
      if (Refusal refusal = check(schedule, settings.target); !refusal.empty())
        contest.refuse(refusal);
      else
        contest.offer(schedule, 1 + distance(Field::TX, across) + distance(Field::U, unroll));
    }
}

Layout scanLayout(Problem &problem, const Schedule &schedule) {
  Dim rows{.axes = rowsOf(problem), .threads = schedule[Field::TY]};
  Dim swept{kg::Role::Swept, {problem.structure.scan.getAxis()}, 1, schedule[Field::U]};
  Dim &contiguous = schedule.kind == Kind::Columns ? rows : swept;
  contiguous.threads = schedule[Field::TX];
  contiguous.vector = schedule[Field::V];
  return {rows, swept};
}

} // namespace kgen
