// The stored form of an emulated kernel: a shared object, then a seal.
#pragma once

#include <string_view>

namespace kgen::emulator {

/// Whether `compile` of this build made these bytes. dlopen crashes on a file that is cut short,
/// and a kernel with another prelude would call the wrong functions.
bool isSealed(std::string_view binary);

} // namespace kgen::emulator
