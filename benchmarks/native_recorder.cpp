// The least that a native recorder would do. floors.py times it; the plugin does not use it.
#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <cstdint>
#include <cstring>
#include <unordered_map>
#include <vector>

namespace {

enum Kind : int64_t { kStart, kEnd, kMemory, kSize, kRead };
std::vector<int64_t> events;  // Three numbers each.
std::unordered_map<const char*, int64_t> numbers;
at::CallbackHandle handle;
thread_local int depth = 0;

void add(Kind kind, int64_t first, int64_t second) {
  events.insert(events.end(), {kind, first, second});
}

struct Memory : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* address, int64_t size, size_t, size_t, c10::Device) override {
    add(kMemory, reinterpret_cast<int64_t>(address), size);
  }
  bool memoryProfilingEnabled() const override { return true; }
};

bool has_flop_rule(const char* name) {
  return std::strstr(name, "mm") || std::strstr(name, "conv") || std::strstr(name, "attention");
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  const char* name = call.name();
  add(kStart, numbers.emplace(name, numbers.size()).first->second, call.seqNr());
  const bool shapes = has_flop_rule(name);
  if (shapes || depth == 0) {
    for (const c10::IValue& input : call.inputs()) {
      if (input.isTensor() && input.toTensor().defined() && input.toTensor().has_storage()) {
        const at::Tensor& tensor = input.toTensor();
        add(kRead, reinterpret_cast<int64_t>(tensor.storage().data()), tensor.nbytes());
        for (int64_t axis = 0; shapes && axis < tensor.dim(); axis++) {
          add(kSize, axis, tensor.size(axis));
        }
      }
    }
  }
  depth++;
  return nullptr;
}

void on_end(const at::RecordFunction&, at::ObserverContext*) {
  depth--;
  // Most operators are views or work in place, and so tell nothing.
  const size_t size = events.size();
  if (size >= 3 && events[size - 3] == kStart && events[size - 1] < 0) {
    events.resize(size - 3);
  } else {
    add(kEnd, 0, 0);
  }
}

}  // namespace

extern "C" void start() {
  events.clear();
  c10::ThreadLocalDebugInfo::_push(c10::DebugInfoKind::PROFILER_STATE, std::make_shared<Memory>());
  handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback(on_start, on_end)
          .needsInputs(true)
          .scopes({at::RecordScope::FUNCTION}));
}

extern "C" int64_t stop() {
  at::removeCallback(handle);
  c10::ThreadLocalDebugInfo::_pop(c10::DebugInfoKind::PROFILER_STATE);
  return events.size();
}

extern "C" const int64_t* data() { return events.data(); }
