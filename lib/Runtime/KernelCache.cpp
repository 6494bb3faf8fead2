#include "KernelCache.h"

#include "CacheFile.h"
#include "Warnings.h"

#include "kgen/Runtime/Environment.h"
#include "kgen/Runtime/Workload.h"
#include "kgen/Support/Process.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/Threading.h"

#include <atomic>
#include <future>
#include <map>
#include <mutex>

#include <unistd.h>

namespace kgen {
namespace {

using KernelPointer = std::shared_ptr<const Kernel>;

std::atomic<int64_t> compiles, diskHits, memoryHits;
std::atomic<uint64_t> resets;

/// A kernel is listed from the moment that a thread sets out to get it, so others wait for that.
struct Memory {
  struct Listing {
    std::shared_future<KernelPointer> kernel;
    /// The process of that thread.
    pid_t process = 0;
  };
  std::mutex mutex;
  std::map<std::string, Listing> kernels;
};

Memory &memory() {
  static auto *instance = new Memory;
  return *instance;
}

std::string keyOf(const KernelDraft &draft, const Op &op, const Target &target,
                  const std::string &compiler) {
  if (!draft.key.empty())
    return draft.key;
  return draft.label + "-" +
         digestOf(
             {draft.label, draft.identity, op.text(), target.architecture, buildId(), compiler});
}

/// A kernel that this call has undertaken to get.
struct Job {
  const KernelDraft *draft;
  std::string key;
  std::promise<KernelPointer> result;
};

/// The job's kernel to come, and whether it falls to this job to get it.
std::pair<std::shared_future<KernelPointer>, bool> enlist(Job &job) {
  Lock lock(memory().mutex);
  auto &[kernel, process] = memory().kernels[job.key];
  // A fork leaves behind the thread that was to get it.
  bool isNew =
      !kernel.valid() || (process != getpid() &&
                          kernel.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  if (isNew) {
    kernel = job.result.get_future();
    process = getpid();
  }
  return {kernel, isNew};
}

void compile(Job &job, const Target &target, const KernelCompiler &compiler) {
  Busy busy;
  try {
    KernelSource source = job.draft->generate();
    Kernel kernel{.key = job.key,
                  .config = job.draft->config,
                  .source = source.prelude + source.body,
                  .sharedBytes = source.sharedBytes};
    compiler.compile(source, target, kernel);
    ++compiles;
    writeEntry(kernel);
    job.result.set_value(std::make_shared<Kernel>(std::move(kernel)));
  } catch (...) {
    // Those who wait get the error. A later call tries again.
    Lock lock(memory().mutex);
    memory().kernels.erase(job.key);
    job.result.set_exception(std::current_exception());
  }
}

/// No thread outlives the call, so that the process can fork afterwards.
void compileAll(std::vector<Job> &jobs, const Target &target, const KernelCompiler &compiler) {
  std::atomic<size_t> next = 0;
  auto work = [&] {
    for (size_t index = next++; index < jobs.size(); index = next++)
      compile(jobs[index], target, compiler);
  };
  size_t threads =
      std::min<size_t>(jobs.size(), llvm::hardware_concurrency().compute_thread_count());
  Idle idle;
  // A helper for which the system has no thread is deferred, and then finds nothing to do.
  std::vector<std::future<void>> helpers;
  for (size_t helper = 1; helper < threads; ++helper)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  work();
}

} // namespace

std::string digestOf(std::initializer_list<llvm::StringRef> parts) {
  llvm::BLAKE3 digest;
  for (llvm::StringRef part : parts) {
    digest.update(std::to_string(part.size()) + ":");
    digest.update(part);
  }
  return llvm::toHex(digest.final<16>(), /*LowerCase=*/true);
}

std::vector<KernelPointer> obtainKernels(const Op &op, const std::vector<KernelDraft> &drafts,
                                         const Target &target, const KernelCompiler &compiler) {
  std::string compilerIdentity = compiler.identity();
  std::vector<std::shared_future<KernelPointer>> pending;
  std::vector<Job> jobs;
  for (const KernelDraft &draft : drafts) {
    Job job{&draft, keyOf(draft, op, target, compilerIdentity), {}};
    auto [kernel, isNew] = enlist(job);
    pending.push_back(kernel);
    if (!isNew) {
      ++memoryHits;
    } else if (std::optional<Kernel> stored = readEntry(job.key)) {
      ++diskHits;
      job.result.set_value(std::make_shared<Kernel>(std::move(*stored)));
    } else {
      jobs.push_back(std::move(job));
    }
  }
  if (!jobs.empty())
    compileAll(jobs, target, compiler);

  std::vector<KernelPointer> kernels;
  kernels.reserve(pending.size());
  for (const auto &kernel : pending) {
    {
      Idle idle;
      kernel.wait();
    }
    kernels.push_back(kernel.get());
  }
  return kernels;
}

void countMemoryHits(size_t kernels) {
  memoryHits.fetch_add(static_cast<int64_t>(kernels), std::memory_order_relaxed);
}

uint64_t resetCount() { return resets.load(std::memory_order_relaxed); }

void forgetPlans() { ++resets; }

CacheStats cacheStats() { return {compiles, diskHits, memoryHits}; }

void resetRuntime() {
  Lock lock(memory().mutex);
  memory().kernels.clear();
  compiles = diskHits = memoryHits = 0;
  ++resets;
  forgetWarnings();
}

} // namespace kgen
