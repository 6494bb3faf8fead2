// Lets the interpreter exit while a daemon thread is in this module.
#include <unistd.h>
#include <unwind.h>

// Before 3.14, Python ends a daemon thread that wants the GIL at exit by unwinding its stack. That
// can start in any call to Python, and would run this module's destructors without the GIL, or
// abort in a noexcept function. The linker sends each of the module's frames here first, so the
// thread sleeps until the process ends, as it does from 3.14.
// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses the names.
extern "C" {

_Unwind_Reason_Code __real___gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                                _Unwind_Exception *, _Unwind_Context *);

_Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind,
                                                _Unwind_Exception *exception,
                                                _Unwind_Context *context) {
  if ((actions & _UA_FORCE_UNWIND) != 0)
    for (;;)
      pause();
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
// NOLINTEND(bugprone-reserved-identifier)
