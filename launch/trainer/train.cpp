// Trains, saves, and on the next start resumes: on any number of ranks, wrapped or not.
#include <CLI/CLI.hpp>

#include <cstdio>
#include <filesystem>

#include "adam.h"
#include "network.h"

namespace {

void train(const std::string& checkpoint, std::int64_t steps, bool wrap, const sw::Group& group,
           sw::Device device) {
  const std::shared_ptr<sw::Module> network = make_network(group, device);
  const auto wrapper = std::make_shared<sw::DataParallel>(network, group);
  // Wrapped, every name in the checkpoint gains "module.", as in PyTorch.
  const std::shared_ptr<sw::Module> model = wrap ? wrapper : network;
  const auto optimizer = std::make_shared<Adam>(model->named_parameters());
  sw::Dict state{{"model", model}, {"optimizer", optimizer}, {"step", 0}};

  if (std::filesystem::exists(checkpoint + "/index.h5")) {
    const sw::LoadReport report = sw::load(state, checkpoint, {.group = group});
    if (group.rank() == 0) {
      std::printf("resumed at step %ld on %d ranks: %ld tensors, %zu matched through wrappers\n",
                  state["step"].as<std::int64_t>(), group.size(), report.tensors,
                  report.through_wrappers.size());
    }
  }

  for (auto& step = state["step"].as<std::int64_t>(); step < steps;) {
    sw::Dict gradients;
    const double loss = backward(*model, step, group, gradients);
    wrapper->average_gradients(gradients);
    optimizer->step(gradients);
    if ((++step % 25 == 0 || step == 1) && group.rank() == 0)
      std::printf("step %4ld  loss %.6f\n", step, loss);
  }

  sw::save(state, checkpoint, {.group = group, .overwrite = true});
  if (group.rank() == 0) std::printf("saved %s from %d ranks\n", checkpoint.c_str(), group.size());
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Trains a small sharded network, resuming from the checkpoint if there is one.");
  std::string checkpoint;
  std::int64_t steps = 200;
  bool wrap = false;
  std::string device = "cpu";
  app.add_option("--checkpoint", checkpoint, "The directory to resume from and save to")
      ->required();
  app.add_option("--steps", steps, "The step to stop at");
  app.add_flag("--wrap", wrap, "Save and load the model wrapped in DataParallel");
  app.add_option("--device", device, "Where the tensors live")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  CLI11_PARSE(app, argc, argv);
  const sw::Group group = sw::Group::world();
  train(checkpoint, steps, wrap, group, device == "cuda" ? sw::cuda_device(group) : sw::Device());
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
