// Calls that are set down once and run many times.
#pragma once

#include "Arguments.h"

#include <map>
#include <mutex>

#include <unistd.h>

namespace kgen::python {

/// While it is open, its thread's calls are checked and listed instead of run. Closing it captures
/// them as one graph, so no driver is capturing while Python runs. The emulator has no graphs, and
/// goes through the list.
class Recording {
public:
  Recording() = default;
  Recording(const Recording &) = delete;

  /// This thread's open recording, or null.
  static Recording *current();
  /// Throws TypeError if a recording is open, since the call is one that a framework would run.
  static void refuseFramework(const Op &op);

  /// `tensors` is indexed by slot, and `results` holds the arrays that the call returns.
  void add(std::shared_ptr<const Plan> plan, const Arguments &arguments,
           std::span<void *const> tensors, std::span<const py::object> results);

  static void define(py::module_ &module);

private:
  struct Call {
    std::shared_ptr<const Plan> plan;
    std::vector<void *> tensors;
    std::vector<Scalar> scalars;
    std::shared_ptr<void> workspace;
  };
  enum class State : uint8_t { New, Open, Ready, Failed };

  void close(bool succeeded);
  void runCalls(void *stream) const;
  /// Returns the seconds that a GPU took, or else 0.
  double replay();

  State state = State::New;
  std::vector<py::object> arrays;
  std::vector<Call> calls;
  std::unique_ptr<Graph> graph;
  /// Replays share their workspaces. One may take too long for a fork to wait, so each process has
  /// a lock of its own. The GIL guards the map.
  std::map<pid_t, std::mutex> replaying;
};

} // namespace kgen::python
