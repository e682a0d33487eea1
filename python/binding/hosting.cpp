// What a load calls back into Python for: modules' own loaders, and new tensors.
#include "python/binding/hosting.h"

#include "python/binding/call.h"
#include "runtime/names/match/target_attributes.h"
#include "runtime/state/target/hosted.h"

namespace shardwright::python {
namespace {

// Python keeps `loader` alive for the load.
class PythonModule final : public HostedModule {
 public:
  PythonModule(nb::handle keys, nb::handle paths, nb::handle loader)
      : keys_(from_texts(keys)), paths_(from_texts(paths)), loader_(loader) {}
  std::vector<std::string> keys() const override { return keys_; }
  std::vector<std::string> paths() const override { return paths_; }
  void load(HostedLoad& load) override {
    with_python([&] { loader_(nb::cast(load, nb::rv_policy::copy)); });
  }

 private:
  std::vector<std::string> keys_;
  std::vector<std::string> paths_;
  nb::handle loader_;
};

struct Request {
  std::function<void()> load_now;
};

Request request_tensor(const HostedLoad& load, nb::handle key, const Handle& target,
                       nb::handle given_key, nb::handle source) {
  return {load.request(from_text(key), target.value, from_text(given_key), from_wire(source))};
}

void report_keys(const HostedLoad& load, nb::handle missing, nb::handle unexpected,
                 nb::handle errors) {
  load.keys = {from_texts(missing), from_texts(unexpected)};
  load.errors = from_texts(errors);
}

}  // namespace

Value PythonAllocator::allocate(const Shape& shape, DType dtype, const Value* like) {
  Value made;
  with_python([&] {
    made = from_wire(maker_.attr("allocate")(to_tuple(shape), to_string(dtype),
                                             to_wire(like != nullptr ? *like : Value())));
  });
  return made;
}

void PythonAllocator::install(const Value& target, const Value& resized) {
  with_python([&] { maker_.attr("install")(to_wire(target), to_wire(resized)); });
  Allocator::install(target, resized);
}

void PythonAllocator::check(const std::vector<std::pair<std::string, Value>>& records,
                            const std::vector<std::string>& kept) {
  with_python([&] {
    nb::list pairs;
    for (const auto& [name, record] : records)
      pairs.append(nb::make_tuple(to_text(name), to_wire(record)));
    maker_.attr("check")(pairs, to_texts(kept));
  });
}

void bind_hosting(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  module.def("hosted_module", [](nb::handle keys, nb::handle paths, nb::handle loader) {
    return Handle{std::make_shared<PythonModule>(keys, paths, loader)};
  });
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
                          nb::handle path) { return to_wire(self.metadata(from_text(path))); })
      .def(
          "catch_up", [](const HostedLoad& self) { self.catch_up(); }, released)
      .def("keeps",
           [](const HostedLoad& self, nb::handle name) { return self.keeps(from_text(name)); })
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
