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
  std::function<void(const std::string &)> handler = [](const std::string &message) {
    std::fprintf(stderr, "kgen: warning: %s\n", message.c_str());
  };
};

State &state() {
  static auto *instance = new State;
  return *instance;
}

} // namespace

void setWarningHandler(std::function<void(const std::string &)> handler) {
  Lock lock(state().mutex);
  state().handler = std::move(handler);
}

void warnOnce(const std::string &topic, const std::string &message) {
  std::function<void(const std::string &)> handler;
  {
    Lock lock(state().mutex);
    if (!state().topics.insert(topic).second)
      return;
    handler = state().handler;
  }
  handler(message);
}

void forgetWarnings() {
  Lock lock(state().mutex);
  state().topics.clear();
}

} // namespace kgen
