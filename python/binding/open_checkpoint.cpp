// For StorageReader: a checkpoint that has been opened, and from which DCP's planner picks boxes.
#include "python/binding/call.h"
#include "runtime/engine/job.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/names/scales/scaled_weights.h"
#include "runtime/state/target/matching.h"
#include "shard/any_tensor.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"

namespace shardwright::python {
namespace {

// A name, the stored tensor, an offset in it, and a tensor to fill from there.
using WantedBox = std::tuple<std::string, Handle, Shape, Handle>;

// DCP copies between any two dtypes. Casts that a load makes only under a rule are therefore made
// here too, but only as long as they change no value.
EntryPtr cast_for_target(const std::string& name, const Value& source, DType dtype) {
  const DType stored = dtype_of(source);
  if (!can_cast(stored, dtype)) {
    fail<MismatchError>("{} is {}, which cannot be cast to the target's {}", quote(name),
                        form_of(source), to_string(dtype));
  }
  require_readable(*entry_of(source), name);
  return make_cast_entry(entry_of(source), dtype,
                         cast_is_implicit(stored, dtype) ? CastLoss::rounding : CastLoss::none);
}

class OpenCheckpoint {
 public:
  // The path is absolute, since the working directory may change before a read.
  OpenCheckpoint(nb::handle absolute_path, const Policy& policy) : path_(from_text(absolute_path)) {
    const Caller alone;
    run_without_python(alone, [&] {
      Job job(alone.group.communicator(), stores_, {.paths = {path_}});
      // DCP's callers name what they want as the folder's own checkpoint does.
      const bool selects = !policy.rules().select_label().empty();
      catalog_ = open_together(job, path_, selects ? scope_for(policy.rules()) : StepScope::top);
      apply_and_check(policy, catalog_, job);
    });
  }

  // Its tensors are handles to what is stored.
  nb::object tree() const { return to_wire(catalog_.root); }

  // `wanted` has every name of the target, also those that other calls read. A quantised weight may
  // be cast only if its scales are among them.
  void read(const std::vector<WantedBox>& boxes, nb::handle wanted) const {
    // A planner may ask box by box, so the names are converted only where they matter.
    std::vector<std::string> taken;
    if (!catalog_.scaled_weights.empty()) taken = nb::cast<std::vector<std::string>>(wanted);
    const Caller alone;
    run_without_python(alone, [&] {
      std::vector<NamedEntry> entries;
      entries.reserve(boxes.size());
      for (const auto& [name, source, offset, target] : boxes)
        entries.push_back({name, cast_for_target(name, source.value, dtype_of(target.value))});
      const std::string complaint = find_cast_without_scales(catalog_, entries, taken);
      if (!complaint.empty()) throw MismatchError(complaint);

      Communicator& group = alone.group.communicator();
      Job job(group, stores_, {.paths = {path_}});
      Engine& engine = job.engine();
      std::vector<Piece> pieces;
      for (std::size_t i = 0; i < boxes.size(); ++i) {
        const auto& [name, source, offset, target] = boxes[i];
        const auto& tensor = target.value.as<Tensor>();
        require_distinct_elements(tensor, name);
        engine.set_name(*entries[i].entry, name);
        engine.use(tensor.device());
        engine.collect(*entries[i].entry, {offset, tensor.shape()}, tensor, pieces);
      }
      group.together("reading", [&] { engine.run(engine.prepare(std::move(pieces))); });
      job.join_costs();
    });
  }

 private:
  std::string path_;
  // One cache for all reads, which pins them to the versions that were opened.
  Stores stores_ = Stores().with_cache();
  Catalog catalog_;
};

}  // namespace

void bind_open_checkpoint(nb::module_& module) {
  nb::class_<OpenCheckpoint>(module, "OpenCheckpoint")
      .def(nb::init<nb::handle, const Policy&>())
      .def("tree", &OpenCheckpoint::tree)
      .def("read", &OpenCheckpoint::read);
}

}  // namespace shardwright::python
