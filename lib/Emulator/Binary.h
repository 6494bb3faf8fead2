// The stored form of an emulated kernel: a shared object, a space and the bytes of its frames, then
// a seal.
#pragma once

#include <optional>
#include <string_view>

namespace kgen::emulator {

/// The stack that the kernel's own functions need, if `compile` of this build made these bytes.
/// dlopen crashes on a file that is cut short, and a kernel with another prelude would call the
/// wrong functions.
std::optional<size_t> frameBytesOf(std::string_view binary);

} // namespace kgen::emulator
