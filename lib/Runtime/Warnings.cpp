#include "Warnings.h"

#include "kgen/Runtime/Environment.h"
#include "kgen/Support/Process.h"

#include <cstdio>
#include <mutex>
#include <set>

namespace kgen {
namespace {

struct State {
  std::mutex mutex;
  std::set<std::string> topics;
  std::function<void(const Warning &)> handler = [](const Warning &warning) {
    std::fprintf(stderr, "kgen: warning: %s\n", warning.message.c_str());
  };
};

State &state() {
  static auto *instance = new State;
  return *instance;
}

} // namespace

void setWarningHandler(std::function<void(const Warning &)> handler) {
  Lock lock(state().mutex);
  state().handler = std::move(handler);
}

void warnOnce(const std::string &topic, const std::string &message, bool isPerformance) {
  std::function<void(const Warning &)> handler;
  {
    Lock lock(state().mutex);
    if (!state().topics.insert(topic).second)
      return;
    handler = state().handler;
  }
  handler({message, isPerformance});
}

void forgetWarnings() {
  Lock lock(state().mutex);
  state().topics.clear();
}

} // namespace kgen
