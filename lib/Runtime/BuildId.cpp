// In a file of its own, because it is recompiled after every edit of any other.
namespace kgen {

const char *buildId() {
  return
#include "BuildId.inc"
      ;
}

} // namespace kgen
