// Loading, saving and comparing. Each converts its arguments, and then works without the GIL.
#include "formats/store/paths.h"
#include "python/binding/call.h"
#include "python/binding/hosting.h"
#include "python/binding/reports.h"
#include "runtime/checkpointer/run.h"
#include "runtime/jobs/diff/compare.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/save/flight.h"

namespace shardwright::python {
namespace {

template <class T>
T option(const nb::dict& options, const char* name) {
  return nb::cast<T>(options[name]);
}

LoadOptions loading(const Caller& caller, const nb::dict& options) {
  return {caller.group,
          option<Policy>(options, "policy"),
          option<bool>(options, "verify"),
          option<std::int64_t>(options, "memory"),
          option<int>(options, "threads"),
          static_cast<ReadMode>(option<int>(options, "read"))};
}

SaveOptions saving(const Caller& caller, const nb::dict& options) {
  return {caller.group,
          from_text(options["format"]),
          option<bool>(options, "overwrite"),
          option<bool>(options, "sync"),
          option<std::int64_t>(options, "memory"),
          option<int>(options, "threads"),
          option<std::int64_t>(options, "max_shard_size"),
          from_text(options["assets"]),
          option<bool>(options, "whole_snapshot")};
}

// For None, the whole checkpoint is read.
Target target_in(Value& state, Allocator& allocator) {
  const auto* object = state.get_if<std::shared_ptr<Stateful>>();
  return {state.get_if<Dict>(), object != nullptr ? object->get() : nullptr,
          state.is<None>() ? &state : nullptr, &allocator};
}

nb::tuple load_into(const Caller& caller, nb::handle wire, nb::handle path, nb::handle maker,
                    const nb::dict& options) {
  Value state = from_wire(wire);
  PythonAllocator allocator(maker);
  const Target target = target_in(state, allocator);
  const std::string source = from_text(path);
  const LoadOptions how = loading(caller, options);
  LoadReport report;
  without_python(caller, [&] { report = load_target({}, target, source, how); });
  return nb::make_tuple(to_wire(state), fields_of(report));
}

// `start` is save_now(), save_behind() or a run's like of them.
template <class Start>
nb::object start_save(const Caller& caller, nb::handle wire, const Start& start) {
  const Value state = from_wire(wire);
  std::optional<decltype(start(state.as<Dict>()))> result;
  without_python(caller, [&] { result = start(state.as<Dict>()); });
  if constexpr (std::is_same_v<decltype(result), std::optional<SaveReport>>) {
    return fields_of(*result);
  } else {
    return nb::cast(*result);
  }
}

template <auto Save>
nb::object save_to(const Caller& caller, nb::handle wire, nb::handle path,
                   const nb::dict& options) {
  const std::string destination = from_text(path);
  const SaveOptions how = saving(caller, options);
  return start_save(caller, wire, [&](const Dict& state) {
    return Save({{}, [&] { return state; }, destination, how});
  });
}

template <auto Save>
nb::object save_step(Run& run, const Caller& caller, std::int64_t step, nb::handle wire) {
  return start_save(caller, wire, [&](const Dict& state) { return (run.*Save)(step, state); });
}

nb::tuple resume_run(Run& run, const Caller& caller, nb::handle wire, nb::handle maker,
                     const nb::dict& options) {
  Value state = from_wire(wire);
  PythonAllocator allocator(maker);
  const ResumeOptions how{option<std::optional<std::int64_t>>(options, "step"),
                          option<Policy>(options, "policy"), from_text(options["init_from"]),
                          from_text(options["init_into"]), option<Policy>(options, "init_policy")};
  Resumption resumed;
  without_python(caller, [&] { resumed = run.resume(target_in(state, allocator), how); });
  return nb::make_tuple(to_wire(state), resumed.step,
                        resumed.path.empty() ? nb::none() : nb::object(fields_of(resumed.report)));
}

nb::list diff_paths(const Caller& caller, nb::handle first, nb::handle second, const Policy& policy,
                    double atol, double rtol) {
  const std::array paths{from_text(first), from_text(second)};
  DiffReport report;
  without_python(caller, [&] {
    report = diff(paths[0], paths[1], {caller.group, policy, atol, rtol});
  });
  nb::list differences;
  for (const Difference& difference : report.differences) differences.append(fields_of(difference));
  return differences;
}

// `other` is a state too, or a path.
nb::list diff_state(const Caller& caller, nb::handle wire, nb::handle other, const Policy& policy) {
  const std::array both{from_wire(wire), from_wire(other)};
  std::vector<StateDifference> found;
  without_python(caller, [&] {
    found = both[1].is<Dict>()
                ? compare_states(both[0].as<Dict>(), both[1].as<Dict>(), caller.group)
                : compare_with_checkpoint(both[0].as<Dict>(), both[1].as<std::string>(),
                                          {caller.group, policy});
  });
  nb::list differences;
  for (const auto& [name, sentence] : found)
    differences.append(nb::make_tuple(to_text(name), to_text(sentence)));
  return differences;
}

}  // namespace

void bind_jobs(nb::module_& module) {
  using nb::arg;
  module.attr("DEFAULT_MEMORY") = kDefaultMemory;
  nb::class_<Policy>(module, "Policy")
      .def(nb::init<>())
      .def_static("open", [](nb::handle name) { return Policy::open(from_text(name)); })
      .def_static("parse", [](nb::handle yaml) { return Policy::parse(from_text(yaml)); });
  module.def("load", load_into, arg("caller"), arg("target").none(), arg("path"), arg("maker"),
             arg("options"));
  module.def("save", save_to<save_now>);
  module.def("async_save", save_to<save_behind>);
  module.def("finish_saves", [] { without_python({}, [] { Flight::finish_all(true); }); });
  module.def("absolute_path",
             [](nb::handle path) { return to_text(absolute_path(from_text(path))); });
  module.def("diff_paths", diff_paths);
  module.def("diff_state", diff_state);
  nb::class_<PendingSave>(module, "PendingSave")
      .def("done",
           [](const PendingSave& self, const Caller& caller) {
             bool is_done = false;
             without_python(caller, [&] { is_done = self.done(); });
             return is_done;
           })
      .def("wait", [](const PendingSave& self, const Caller& caller) {
        SaveReport report;
        without_python(caller, [&] { report = self.wait(); });
        return fields_of(report);
      });
  nb::class_<Run>(module, "Run")
      .def("__init__",
           [](Run* self, nb::handle folder, const Group& group, int keep, std::int64_t keep_every) {
             new (self) Run(posix_store(), from_text(folder), {group, keep, keep_every});
           })
      .def("resume", resume_run)
      .def("save", save_step<&Run::save>)
      .def("async_save", save_step<&Run::async_save>)
      .def("wait", [](const Run& self,
                      const Caller& caller) { without_python(caller, [&] { self.wait(); }); })
      .def("steps", [](const Run& self, const Caller& caller) {
        std::vector<std::int64_t> steps;
        without_python(caller, [&] { steps = self.steps(); });
        return steps;
      });
}

}  // namespace shardwright::python
