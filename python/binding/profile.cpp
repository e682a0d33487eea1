#include <nanobind/stl/pair.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "python/binding/wire.h"
#include "python/frames/frames.h"
#include "runtime/plugin/profiler.h"
#include "shard/fail.h"
#include "shard/reversed.h"

// Opens memory profiles for Python, and shows them Python's stacks. The profiler asks for those
// inside malloc, on a thread that may not hold the GIL.
namespace shardwright::python {
namespace {

using profile::ScriptFrame;

const ShardwrightFrameReader* frame_reader = nullptr;

void find_frame_reader() try {
  const nb::object capsule = nb::module_::import_("shardwright._frames").attr("reader");
  frame_reader = static_cast<const ShardwrightFrameReader*>(
      PyCapsule_GetPointer(capsule.ptr(), SHARDWRIGHT_FRAMES_CAPSULE));
  if (frame_reader == nullptr) throw nb::python_error();
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_ImportError)) throw;
  fail<UsageError>(
      "this build of Shardwright is older than this Python, and cannot profile its memory; install "
      "a newer one, or build it from source");
}

// Python's own encoder needs the GIL.
std::string utf8_without_gil(const ShardwrightText& text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.length; ++i) {
    const Py_UCS4 letter = text.width == 1   ? static_cast<const Py_UCS1*>(text.letters)[i]
                           : text.width == 2 ? static_cast<const Py_UCS2*>(text.letters)[i]
                                             : static_cast<const Py_UCS4*>(text.letters)[i];
    // Such a surrogate stands for a byte of a path.
    if (letter < 0x80 || (letter >= 0xdc80 && letter <= 0xdcff)) {
      bytes += static_cast<char>(letter);
      continue;
    }
    const int more = letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
    bytes += static_cast<char>((0xff80 >> more) | (letter >> (6 * more)));
    for (int left = more; left-- > 0;)
      bytes += static_cast<char>(0x80 | ((letter >> (6 * left)) & 0x3f));
  }
  return bytes;
}

// These frames are most of the stack during an import, and say nothing.
bool is_import_machinery(const ShardwrightText& file) {
  return file.width == 1 && std::string_view(static_cast<const char*>(file.letters), file.length)
                                .starts_with("<frozen importlib");
}

std::size_t walk_python_frames(std::span<ScriptFrame> frames) {
  std::span<ScriptFrame> room = frames;
  frame_reader->walk(
      [](void* object, int offset, void* context) -> int {
        const ShardwrightCode code = frame_reader->describe(object);
        if (is_import_machinery(code.file)) return 1;
        auto& rest = *static_cast<std::span<ScriptFrame>*>(context);
        const std::uint64_t identity = reinterpret_cast<std::uintptr_t>(code.file.letters) * 31 +
                                       reinterpret_cast<std::uintptr_t>(code.name.letters) +
                                       (static_cast<std::uint64_t>(code.first_line) << 48);
        rest[0] = {object, offset, identity};
        rest = rest.subspan(1);
        return !rest.empty();
      },
      &room);
  return frames.size() - room.size();
}

profile::StackFrame describe_python_frame(const ScriptFrame& frame) {
  const ShardwrightCode code = frame_reader->describe(frame.code);
  return {profile::StackFrame::Kind::script, utf8_without_gil(code.name),
          utf8_without_gil(code.file),
          std::max(frame_reader->line_at(frame.code, frame.offset), 0)};
}

// Keeps a scope's hook in front of one of Python's allocators, while it lives. It needs the GIL.
// tracemalloc sets allocators too: on top of the hook as it starts, and in its place as it stops.
class WatchedAllocator {
 public:
  WatchedAllocator(profile::Scope& scope, bool of_buffers)
      : scope_(scope), of_buffers_(of_buffers) {
    renew();
  }
  WatchedAllocator(const WatchedAllocator&) = delete;
  WatchedAllocator& operator=(const WatchedAllocator&) = delete;

  // A hook that lies under another's allocator must stay, and then only passes calls on.
  ~WatchedAllocator() {
    for (const Layer& layer : reversed(layers_)) {
      if (is_on_top(layer)) frame_reader->set_allocator(of_buffers_, layer.inner);
    }
  }

  void renew() {
    if (std::ranges::any_of(layers_, [&](const Layer& layer) { return is_on_top(layer); })) return;
    const ShardwrightAllocator inner = frame_reader->allocator(of_buffers_);
    const profile::ObjectAllocator hook =
        scope_.watch(std::bit_cast<profile::ObjectAllocator>(inner));
    layers_.push_back({inner, hook.context});
    frame_reader->set_allocator(of_buffers_, std::bit_cast<ShardwrightAllocator>(hook));
  }

 private:
  struct Layer {
    ShardwrightAllocator inner;
    void* hook_context;
  };

  bool is_on_top(const Layer& layer) const {
    return frame_reader->allocator(of_buffers_).context == layer.hook_context;
  }

  profile::Scope& scope_;
  bool of_buffers_;
  std::vector<Layer> layers_;
};

class MemoryScope {
 public:
  MemoryScope(nb::handle folder, std::int64_t limit, std::optional<std::pair<int, int>> place,
              nb::handle library_folders) {
    profile::ScopeOptions options{
        .limit = limit, .library_folders = nb::cast<std::vector<std::string>>(library_folders)};
    if (place) options.place = {place->first, place->second};
    find_frame_reader();
    options.interpreter = {reinterpret_cast<const void*>(&PyEval_EvalCode), walk_python_frames,
                           describe_python_frame};
    scope_ = profile::open_scope(from_text(folder), options);
    objects_.emplace(*scope_, /*of_buffers=*/false);
    buffers_.emplace(*scope_, /*of_buffers=*/true);
  }

  void step(std::optional<std::pair<std::int64_t, std::int64_t>> cuda) {
    std::optional<profile::TorchCuda> totals;
    if (cuda) totals = {cuda->first, cuda->second};
    if (!scope_) return;
    objects_->renew();
    buffers_->renew();
    scope_->step(totals);
  }

  void set_paused(bool is_paused) {
    if (scope_) scope_->set_paused(is_paused);
  }

  std::optional<std::vector<std::int64_t>> finish(bool has_failed) {
    // Taken away under the GIL, so that no other thread can step into the scope as it ends.
    const auto scope = std::exchange(scope_, nullptr);
    objects_.reset();
    buffers_.reset();
    const nb::gil_scoped_release released;
    const auto ending = has_failed ? profile::Ending::exception : profile::Ending::finished;
    const auto use = scope ? scope->finish(ending) : std::nullopt;
    if (!use) return {};
    return std::vector{
        use->peak,          use->peak_allocated, use->peak_resident,   use->peak_file_mapped,
        use->peak_children, use->peak_device,    use->growth_per_step, use->steps};
  }

 private:
  std::shared_ptr<profile::Scope> scope_;
  std::optional<WatchedAllocator> objects_;
  std::optional<WatchedAllocator> buffers_;
};

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<MemoryScope>(module, "MemoryScope")
      .def(nb::init<nb::handle, std::int64_t, std::optional<std::pair<int, int>>, nb::handle>(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("step", &MemoryScope::step, nb::arg().none())
      .def("set_paused", &MemoryScope::set_paused)
      .def("finish", &MemoryScope::finish);
}

}  // namespace shardwright::python
