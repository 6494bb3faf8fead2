#include "Recording.h"

#include "kgen/Support/Error.h"

#include "llvm/ADT/STLExtras.h"

namespace kgen::python {
namespace {

/// An open recording holds a reference to itself, so this never dangles.
thread_local Recording *openRecording = nullptr;

} // namespace

Recording *Recording::current() { return openRecording; }

void Recording::refuseFramework(const Op &op) {
  if (openRecording)
    throw TypeError(op.name() + ": kgen.record() takes only arrays from kgen.to_device or NumPy; " +
                    "capture a framework's arrays with its own graphs");
}

void Recording::add(std::shared_ptr<const Plan> plan, const Arguments &arguments,
                    std::span<void *const> tensors, std::span<const py::object> results) {
  using Family = Framework::Family;
  for (auto [index, slot] : llvm::enumerate(arguments.slots)) {
    if (!slot.framework || slot.framework->family == Family::Own)
      continue;
    if (slot.framework->family != Family::NumPy)
      refuseFramework(arguments.definition());
    // A replay would read the copy that was made of it.
    if (slot.array.owner.ptr() != slot.object)
      throw ValueError(arguments.subject(index) + "cannot be recorded, since it is misaligned or " +
                       "not in this machine's byte order");
  }
  Device &device = *plan->device();
  if (!calls.empty())
    if (Place first = calls.front().plan->device()->place(); first != device.place())
      throw ValueError(arguments.definition().name() + ": this call is on " +
                       device.place().name() + ", but the recording is on " + first.name());
  plan->check(tensors, arguments.scalars);

  for (const Arguments::Slot &slot : arguments.slots)
    if (slot.framework)
      arrays.push_back(py::reinterpret_borrow<py::object>(slot.object));
  llvm::append_range(arrays, results);
  std::shared_ptr<void> workspace = device.allocate(plan->workspaceBytes());
  calls.push_back({std::move(plan),
                   {tensors.begin(), tensors.end()},
                   {arguments.scalars.begin(), arguments.scalars.end()},
                   std::move(workspace)});
}

void Recording::runCalls(void *stream) const {
  for (const Call &call : calls)
    call.plan->run(call.tensors, call.scalars, call.workspace.get(), stream);
}

void Recording::close(bool succeeded) {
  state = State::Failed;
  if (!succeeded) {
    calls.clear();
    arrays.clear();
    return;
  }
  Device *device = calls.empty() ? nullptr : calls.front().plan->device();
  if (device && device->place().kind != Place::Kind::Host) {
    std::unique_ptr<Graph> captured = device->beginCapture();
    runCalls(captured->stream());
    captured->endCapture();
    graph = std::move(captured);
  }
  state = State::Ready;
}

double Recording::replay() {
  if (openRecording)
    throw ValueError("a recording cannot be replayed inside kgen.record()");
  if (state != State::Ready)
    throw ValueError("this recording cannot be replayed, since its 'with' block did not finish");
  std::mutex &mutex = replaying[getpid()];
  py::gil_scoped_release release;
  std::scoped_lock lock(mutex);
  if (!graph) {
    runCalls(nullptr);
    return 0;
  }
  // The graph has a stream of its own, which does not wait for earlier calls.
  calls.front().plan->device()->synchronize(nullptr);
  return graph->replay();
}

void Recording::define(py::module_ &module) {
  py::class_<Recording>(module, "Recording", "The calls of a `with kgen.record()` block.")
      .def(py::init<>())
      .def("__enter__",
           [](py::object object) {
             auto &self = object.cast<Recording &>();
             if (openRecording)
               throw ValueError("kgen.record() blocks cannot be nested");
             if (self.state != State::New)
               throw ValueError("a recording is made once; call kgen.record() for another");
             self.state = State::Open;
             openRecording = &self;
             object.inc_ref();
             return object;
           })
      .def("__exit__",
           [](const py::object &object, const py::object &error, const py::args &) {
             auto &self = object.cast<Recording &>();
             if (openRecording != &self)
               throw ValueError("a recording must end on the thread that began it");
             openRecording = nullptr;
             object.dec_ref();
             self.close(error.is_none());
           })
      .def(
          "__call__", [](Recording &self) { self.replay(); }, "Runs the calls, and waits for them.")
      .def("_timed_replay", &Recording::replay);
}

} // namespace kgen::python
