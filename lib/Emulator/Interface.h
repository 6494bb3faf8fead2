// The library's view of the interface that kernels are compiled against.
#pragma once

#include "prelude/interface.h"
