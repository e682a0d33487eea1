// Loading, saving and comparing. Each converts its arguments, and then works without the GIL.
#include "formats/store/paths.h"
#include "formats/store/stores.h"
#include "python/binding/call.h"
#include "python/binding/reports.h"
#include "runtime/checkpointer/list_steps.h"
#include "runtime/checkpointer/run.h"
#include "runtime/jobs/diff/diff.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/jobs/save/background_save.h"
#include "runtime/state/target/allocator.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::python {
namespace {

// Sets `field` from the dict of options, unless the option is absent or None.
template <class T>
void take(const nb::dict& options, const char* name, T& field) {
  const nb::object value = options.get(name, nb::none());
  if (!value.is_none()) field = nb::cast<T>(value);
}

// A catalog's tensors as _transformers/listing.py describes them.
nb::list listing_of(const Catalog& catalog) {
  nb::list listing;
  for (const auto& [name, entry] : stored_tensors(catalog.root)) {
    const Origin* origin = catalog.origin_of(name);
    listing.append(nb::make_tuple(
        name, to_tuple(entry->shape), to_string(entry->dtype),
        reinterpret_cast<std::uintptr_t>(entry.get()),
        origin != nullptr && (origin->is_rearranged || origin->stored_name != name)));
  }
  return listing;
}

// Has Python make a load's new tensors, translate for its models, and check what the load is about
// to hand it. The handles are those of _state/loading.py, and must outlive this.
class PythonAllocator final : public Allocator {
 public:
  // A load into anything but `state` is one into the item of that dict under `part`.
  PythonAllocator(nb::handle tensors, nb::handle check, nb::handle translate, const Value& state,
                  std::string part = {})
      : tensors_(tensors),
        check_(check),
        translate_(translate),
        state_(state),
        part_(std::move(part)) {}

  std::optional<ImpliedPolicy> implied_policy(const Target& target, const Catalog& catalog,
                                              const Policy& users) override {
    std::optional<ImpliedPolicy> implied;
    if (translate_.is_none()) return implied;
    with_python([&] {
      const bool is_whole = target.state == state_.get_if<Dict>();
      const nb::object result =
          translate_(listing_of(catalog), is_whole ? std::string() : part_, catalog.format,
                     catalog.surroundings.folder, Policy(users));
      if (!result.is_none()) implied = {nb::cast<Policy>(result[0]), nb::cast<bool>(result[1])};
    });
    return implied;
  }

  Value allocate(const Shape& shape, DType dtype, const Value* like) override {
    Value made;
    with_python([&] {
      made = from_wire(tensors_.attr("allocate")(to_tuple(shape), to_string(dtype),
                                                 to_wire(like != nullptr ? *like : Value())));
    });
    return made;
  }

  void install(const Value& target, const Value& resized) override {
    with_python([&] { tensors_.attr("install")(to_wire(target), to_wire(resized)); });
    Allocator::install(target, resized);
  }

  void check(const std::vector<std::pair<std::string, Value>>& records,
             const std::vector<std::string>& kept) override {
    with_python([&] {
      nb::list pairs;
      for (const auto& [name, record] : records)
        pairs.append(nb::make_tuple(name, to_wire(record)));
      check_(pairs, kept);
    });
  }

 private:
  nb::handle tensors_;
  nb::handle check_;
  nb::handle translate_;
  const Value& state_;
  std::string part_;
};

// The state is a dict or a model. If it is None, the whole checkpoint is read into it.
Target target_in(Value& state, Allocator& allocator) {
  const auto* object = state.get_if<std::shared_ptr<Stateful>>();
  return {state.get_if<Dict>(), object != nullptr ? object->get() : nullptr,
          state.is<None>() ? &state : nullptr, &allocator};
}

// A load and a resume both return the loaded wire, the report and the step, or None for either.

nb::tuple load_into(const Caller& caller, const nb::dict& options, nb::handle wire,
                    nb::handle tensors, nb::handle check, nb::handle translate) {
  const std::string path = from_text(options["path"]);
  LoadOptions how{caller.group, nb::cast<Policy>(options["policy"])};
  take(options, "verify", how.verify);
  take(options, "memory", how.memory);
  take(options, "threads", how.threads);
  how.read = static_cast<ReadMode>(nb::cast<int>(options["read"]));
  if (options.contains("adapter")) how.adapter = from_text(options["adapter"]);
  Value state = from_wire(wire);
  PythonAllocator allocator(tensors, check, translate, state);
  const LoadReport report = without_python(caller, [&] {
    LoadReport loaded = load_target({}, target_in(state, allocator), path, how);
    if (caller.group.rank() != 0 || names_url(path)) return loaded;
    if (std::string newer = describe_undrained_steps(Stores().files(), path); !newer.empty())
      loaded.warnings.push_back(std::move(newer));
    return loaded;
  });
  return nb::make_tuple(to_wire(state), to_python(report), nb::none());
}

nb::tuple resume_run(Run& run, const Caller& caller, const nb::dict& options, nb::handle wire,
                     nb::handle tensors, nb::handle check, nb::handle translate) {
  const ResumeOptions how{nb::cast<std::optional<std::int64_t>>(options["step"]),
                          nb::cast<Policy>(options["policy"]), from_text(options["init_from"]),
                          from_text(options["init_into"]),
                          nb::cast<Policy>(options["init_policy"])};
  Value state = from_wire(wire);
  PythonAllocator allocator(tensors, check, translate, state, how.init_into);
  const Resumption resumed =
      without_python(caller, [&] { return run.resume(target_in(state, allocator), how); });
  const nb::object report = resumed.path.empty() ? nb::none() : to_python(resumed.report);
  return nb::make_tuple(to_wire(state), report, resumed.step);
}

SaveOptions save_options_in(const Caller& caller, const nb::dict& options) {
  SaveOptions how{caller.group, from_text(options["format"])};
  how.assets = from_text(options["assets"]);
  take(options, "overwrite", how.overwrite);
  take(options, "sync", how.sync);
  take(options, "memory", how.memory);
  take(options, "threads", how.threads);
  take(options, "max_shard_size", how.max_shard_size);
  take(options, "whole_snapshot", how.whole_snapshot);
  return how;
}

nb::object average_into(const Caller& caller, const nb::dict& options, const nb::list& paths) {
  std::vector<std::string> sources;
  for (const nb::handle path : paths) sources.push_back(from_text(path));
  const std::string path = from_text(options["path"]);
  AverageOptions how;
  how.conversion.output = save_options_in(caller, options);
  take(options, "policy", how.conversion.policy);
  take(options, "weights", how.weights);
  take(options, "last", how.last);
  std::string dtype;
  take(options, "dtype", dtype);
  how.conversion.dtype = parse_dtype(dtype);
  if (!dtype.empty() && !how.conversion.dtype) fail<UsageError>("{} is no dtype", quote(dtype));
  return to_python(without_python(caller, [&] { return average(sources, path, how); }));
}

template <auto Save>
nb::object save_to(const Caller& caller, const nb::dict& options, nb::handle wire) {
  const std::string path = from_text(options["path"]);
  SaveOptions how = save_options_in(caller, options);
  take(options, "policy", how.policy);
  Value state = from_wire(wire);
  SaveTask task{{}, [&] { return std::move(state.as<Dict>()); }, path, how};
  const nb::object translate = options.get("translate", nb::none());
  if (!translate.is_none()) {
    task.implied_policy = [&](const Catalog& catalog) {
      Policy policy;
      with_python([&] { policy = nb::cast<Policy>(translate(listing_of(catalog))); });
      return policy;
    };
  }
  return to_python(without_python(caller, [&] { return Save(task); }));
}

template <auto Save>
nb::object save_step(Run& run, const Caller& caller, std::int64_t step, nb::handle wire) {
  const Value state = from_wire(wire);
  return to_python(without_python(caller, [&] { return (run.*Save)(step, state.as<Dict>()); }));
}

// A path, or a state's wires with and without its wrappers.
DiffSide side_of(nb::handle side) {
  if (!nb::isinstance<nb::tuple>(side)) return {from_text(side)};
  DiffSide live{.state = from_wire(side[0]).as<Dict>()};
  if (nb::len(side) > 1) live.without_wrappers = from_wire(side[1]).as<Dict>();
  return live;
}

nb::list diff_two(const Caller& caller, nb::handle first, nb::handle second, const Policy& policy,
                  double atol, double rtol) {
  const std::array sides{side_of(first), side_of(second)};
  return to_python(without_python(caller, [&] {
    return describe_differences(sides[0], sides[1], {caller.group, policy, atol, rtol});
  }));
}

// What a load's `translate` is told of a checkpoint: its tensors, its format and its folder. None
// unless some rank `wants` that.
nb::object list_tensors(const Caller& caller, nb::handle given, const Policy& policy, bool wants,
                        bool wants_a_model) {
  const std::string path = from_text(given);
  std::optional<Catalog> catalog;
  run_without_python(caller, [&] {
    Communicator& group = caller.group.communicator();
    if (!group.any("reading the state", wants)) return;
    BackgroundSave::finish_saves_to(caller.group, path);
    Job job(group, {}, {.paths = {path}});
    Catalog opened = open_together(job, path, scope_for(policy.rules(), wants_a_model));
    group.together("applying the policy",
                   [&] { catalog = policy.rules().apply(std::move(opened)); });
  });
  if (!catalog) return nb::none();
  return nb::make_tuple(listing_of(*catalog), catalog->format, catalog->surroundings.folder);
}

// The start of a file of settings, which is all of any real one.
nb::bytes read_settings(nb::handle given) {
  constexpr std::int64_t kLongest = 16 << 20;
  const auto file = Stores().files().open(expand_path(from_text(given)));
  const std::string text = file->read_string(0, std::min(file->size(), kLongest));
  return nb::bytes(text.data(), text.size());
}

bool is_present(nb::handle given) {
  const std::string path = expand_path(from_text(given));
  return Stores().files().kind(path) != PathKind::missing;
}

}  // namespace

void bind_jobs(nb::module_& module) {
  using nb::arg;
  nb::class_<Policy>(module, "Policy")
      .def(nb::init<>())
      .def("allows_missing",
           [](const Policy& policy, const std::string& name) {
             return policy.rules().if_missing(name) != Severity::error;
           })
      .def_static("open", [](nb::handle name) { return Policy::open(from_text(name)); })
      .def_static(
          "parse",
          [](nb::handle yaml, const std::string& origin) {
            return Policy::parse(from_text(yaml), origin);
          },
          arg(), arg() = "policy")
      .def("followed_by", &Policy::followed_by);
  module.def("list_tensors", list_tensors);
  module.def("absolute_path", [](nb::handle path) { return absolute_path(from_text(path)); });
  module.def("printable", [](nb::handle path) { return printable(from_text(path)); });
  module.def("read_settings", read_settings);
  module.def("is_present", is_present);
  const nb::object python = nb::module_::import_("sys").attr("executable");
  if (nb::bool_(python)) python_for_botocore() = from_text(python);
  module.def("load", load_into, arg(), arg(), arg().none(), arg(), arg().none(), arg().none());
  module.def("save", save_to<save_now>);
  module.def("async_save", save_to<save_behind>);
  module.def("average", average_into);
  module.def("diff", diff_two);

  // Waiting takes no other rank. It runs on a group of its own, and so leaves the save's group free
  // for the calls of another thread.
  module.def("await_saves", [] { run_without_python({}, BackgroundSave::await_all); });
  module.def("finish_saves",
             [] { run_without_python({}, [] { BackgroundSave::finish_all(true); }); });
  nb::class_<PendingSave>(module, "PendingSave")
      .def("wait",
           [](const PendingSave& self) {
             return to_python(without_python({}, [&] { return self.wait(); }));
           })
      .def("done", [](const PendingSave& self, const Caller& caller) {
        return without_python(caller, [&] { return self.done(); });
      });
  nb::class_<Run>(module, "Run")
      .def("__init__",
           [](Run* self, nb::handle folder, const Group& group, const nb::dict& options) {
             CheckpointerOptions how{.group = group, .local = from_text(options["local"])};
             take(options, "keep", how.keep);
             take(options, "keep_every", how.keep_every);
             take(options, "copies", how.copies);
             take(options, "durable_every", how.durable_every);
             take(options, "keep_local", how.keep_local);
             new (self) Run({}, from_text(folder), how);
           })
      .def("resume", resume_run, arg(), arg(), arg(), arg(), arg(), arg().none())
      .def("save", save_step<&Run::save>)
      .def("async_save", save_step<&Run::async_save>)
      .def("wait", [](const Run& self) { run_without_python({}, [&] { self.wait(); }); })
      .def("drain", [](Run& self,
                       const Caller& caller) { run_without_python(caller, [&] { self.drain(); }); })
      .def("steps", [](const Run& self, const Caller& caller) {
        return without_python(caller, [&] { return self.steps(); });
      });
}

}  // namespace shardwright::python
