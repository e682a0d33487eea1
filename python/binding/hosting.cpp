// Lets a load call a model's own loader in Python, and lets that loader call back into the load.
#include "python/binding/call.h"
#include "runtime/names/match/target_attributes.h"
#include "runtime/state/target/hosted.h"

namespace shardwright::python {
namespace {

using Names = std::vector<std::string>;

// Python keeps `loader` alive for the load.
class PythonModule final : public HostedModule {
 public:
  PythonModule(Names keys, Names paths, nb::handle loader)
      : keys_(std::move(keys)), paths_(std::move(paths)), loader_(loader) {}
  Names keys() const override { return keys_; }
  Names keys_taken_as_stored() const override {
    Names keys;
    with_python([&] { keys = nb::cast<Names>(loader_.attr("keys_taken_as_stored")()); });
    return keys;
  }
  Names paths() const override { return paths_; }
  void load(HostedLoad& load) override {
    with_python([&] { loader_(nb::cast(load, nb::rv_policy::copy)); });
  }

 private:
  Names keys_;
  Names paths_;
  nb::handle loader_;
};

// A tensor that the load has been asked to fill. `load_now` does that ahead of the rest.
struct Request {
  std::function<void()> load_now;
};

Request request_tensor(const HostedLoad& load, const std::string& key, const Handle& target,
                       const std::string& given_key, nb::handle source) {
  return {load.request(key, target.value, given_key, from_wire(source))};
}

void report_keys(const HostedLoad& load, Names missing, Names unexpected, Names errors) {
  load.keys = {std::move(missing), std::move(unexpected)};
  load.errors = std::move(errors);
}

}  // namespace

void bind_hosting(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  module.def("hosted_module", [](Names keys, Names paths, nb::handle loader) {
    return Handle{std::make_shared<PythonModule>(std::move(keys), std::move(paths), loader)};
  });
  // The attributes with which a target says how its dicts are to be loaded.
  module.attr("GAINS_VALUES") = attribute::kGainsValues;
  module.attr("MAY_GROW") = attribute::kMayGrow;
  module.attr("PARAMETERS") = attribute::kParameters;
  module.attr("MODEL") = attribute::kModel;
  module.attr("REQUIRED_STATE") = attribute::kRequiredState;
  module.attr("PARAMETER_NAMES") = attribute::kParameterNames;
  module.attr("SCHEDULED_OPTIMIZERS") = attribute::kScheduledOptimizers;
  nb::class_<Request>(module, "Request")
      .def(
          "load_now", [](const Request& self) { self.load_now(); }, released);
  nb::class_<HostedLoad>(module, "HostedLoad")
      .def("state", [](const HostedLoad& self) { return to_wire(self.state); })
      .def("metadata", [](const HostedLoad& self,
                          const std::string& path) { return to_wire(self.metadata(path)); })
      .def(
          "catch_up", [](const HostedLoad& self) { self.catch_up(); }, released)
      .def("keeps",
           [](const HostedLoad& self, const std::string& name) { return self.keeps(name); })
      .def("request", request_tensor, nb::arg("key"), nb::arg("target"), nb::arg("given_key"),
           nb::arg("source").none())
      .def(
          "read",
          [](const HostedLoad& self, const Handle& source, const Handle& target) {
            self.read(source.value, target.value);
          },
          released)
      .def("report", report_keys);
}

}  // namespace shardwright::python
