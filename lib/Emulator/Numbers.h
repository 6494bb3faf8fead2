// Number formats and mathematical functions, as a GPU has them.
#pragma once

#include "Interface.h"

namespace kgen::emulator {

const char *nameOf(kg_element type);
int bytesOf(kg_element type);
/// Reads `count` elements as a tensor core does, and writes them `stride` floats apart.
void decode(kg_element type, const void *from, int count, float *to, int stride);

float widenHalf(unsigned short bits);
/// Rounds to nearest even.
unsigned narrowPair(kg_element type, float low, float high);
/// Rounds to nearest even and saturates. NaN gives 0.
long long toInteger(float value, int bits);
float apply(kg_function function, float x);
float power(float x, float y);

} // namespace kgen::emulator
