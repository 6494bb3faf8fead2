// Warnings to the user, each given once.
#pragma once

#include <string>

namespace kgen {

/// Passes `message` to the warning handler, unless one on the same `topic` went before.
void warnOnce(const std::string &topic, const std::string &message, bool isPerformance = false);
void forgetWarnings();

} // namespace kgen
