// The list of types. It grows, so it is not among the installed headers.
#pragma once

#include "kgen/Support/DType.h"

#include <array>

namespace kgen {

inline constexpr std::array AllDTypes = {
    DType::F32,        DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2, DType::F8E4M3Fnuz,
    DType::F8E5M2Fnuz, DType::I8,  DType::I32,  DType::I64,    DType::U8,     DType::Bool};

} // namespace kgen
