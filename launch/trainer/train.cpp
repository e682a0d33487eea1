// Trains and saves as it goes. Started again, it resumes: on any number of ranks, wrapped or not.
#include <CLI/CLI.hpp>

#include <cstdio>
#include <optional>

#include "adam.h"
#include "network.h"

namespace {

struct Settings {
  std::string folder;
  std::string profile_folder;
  std::int64_t steps = 200;
  std::int64_t save_every = 50;
  sw::CheckpointerOptions checkpoints{.keep = 3};
  bool wrap = false;
  sw::ResumeOptions resume;
};

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings)
    std::fprintf(stderr, "warning: %s\n", warning.c_str());
}

void tell(const sw::Resumption& resumed, const sw::Group& group, bool has_local_steps) {
  if (group.rank() != 0) return;
  warn(resumed.report.warnings);
  if (!resumed.step) return;
  std::printf("resumed at step %ld on %d ranks: %ld tensors, %zu matched through wrappers\n",
              *resumed.step, group.size(), resumed.report.tensors,
              resumed.report.through_wrappers.size());
  if (const sw::ByteOrigins& from = resumed.report.origins; has_local_steps) {
    std::printf(
        "read %ld bytes from the ranks' own hosts, %ld from other hosts, %ld from the run folder\n",
        from.own_host, from.other_hosts, from.run_folder);
  }
}

void train(const Settings& settings, const sw::Preemption& preemption, const sw::Group& group,
           sw::Device device) {
  const std::shared_ptr<sw::Module> network = make_network(group, device);
  const auto wrapper = std::make_shared<sw::DataParallel>(network, group);
  // Wrapped, every name in the checkpoint gains "module.", as in PyTorch.
  const std::shared_ptr<sw::Module> model = settings.wrap ? wrapper : network;
  const auto optimizer = std::make_shared<Adam>(model->named_parameters());
  sw::Dict state{
      {"model", model}, {"optimizer", optimizer}, {"step", 0}, {"samples", sw::PerRank(0)}};

  std::optional<sw::MemoryProfile> profile;
  if (!settings.profile_folder.empty()) profile.emplace(settings.profile_folder);

  sw::CheckpointerOptions options = settings.checkpoints;
  options.group = group;
  sw::Checkpointer checkpoints(settings.folder, options);
  tell(checkpoints.resume(state, settings.resume), group, !options.local.empty());
  auto& step = state["step"].as<std::int64_t>();
  auto& samples = state["samples"].as<sw::PerRank>().value().as<std::int64_t>();

  for (const std::int64_t first = step; step < settings.steps && !preemption.requested(group);) {
    if (step > first && step % settings.save_every == 0) checkpoints.async_save(step, state);
    sw::Dict gradients;
    const double loss = backward(*model, step, group, gradients, samples);
    wrapper->average_gradients(gradients);
    optimizer->step(gradients);
    if ((++step % 25 == 0 || step == 1) && group.rank() == 0)
      std::printf("step %4ld  loss %.6f\n", step, loss);
    if (profile) profile->step();
  }

  const sw::SaveReport saved = checkpoints.save(step, state);
  checkpoints.drain();
  if (group.rank() == 0) {
    warn(saved.warnings);
    std::printf("%s at step %ld, saved from %d rank%s\n",
                step < settings.steps ? "pre-empted" : "finished", step, group.size(),
                group.size() == 1 ? "" : "s");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const sw::Preemption preemption;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  CLI::App app("Trains a small sharded network, resuming from the run folder's newest whole step.");
  app.option_defaults()->always_capture_default();
  Settings settings;
  settings.resume = {.policy = sw::Policy::parse("per_rank: keep", "the trainer's policy"),
                     .init_into = "model",
                     .init_policy = sw::Policy().with_select("model")};
  std::string device = "cpu";
  int timeout = 600;
  app.add_option("--checkpoint", settings.folder, "The run folder")->required();
  app.add_option("--steps", settings.steps, "The step to stop at");
  app.add_option("--save-every", settings.save_every, "Steps between saves")
      ->check(CLI::PositiveNumber);
  app.add_option("--keep", settings.checkpoints.keep,
                 "How many of the newest saves stay in the run folder; 0 keeps all");
  app.add_option("--local", settings.checkpoints.local,
                 "Save to this directory on each host's own disk")
      ->check([](const std::string& given) { return given.empty() ? "it is empty" : ""; });
  app.add_option("--copies", settings.checkpoints.copies,
                 "With --local: on how many hosts each shard is kept (default 2)");
  app.add_option(
      "--durable-every", settings.checkpoints.durable_every,
      "With --local: drain multiples of this step to the run folder (default: as often as it can)");
  app.add_option("--keep-local", settings.checkpoints.keep_local,
                 "With --local: how many of the newest saves stay on the hosts (default 2)");
  app.add_option("--from-step", settings.resume.step, "Go back to this step");
  app.add_option("--init-from", settings.resume.init_from,
                 "A snapshot whose `model` starts a new run");
  app.add_flag("--wrap", settings.wrap, "Save and load the model wrapped in DataParallel");
  app.add_option("--device", device, "Where the tensors live")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--timeout", timeout, "Seconds for which a rank may show no progress");
  app.add_option("--profile-memory", settings.profile_folder,
                 "Write a report of the resume's and the steps' memory there");
  CLI11_PARSE(app, argc, argv);
  const sw::Group group = sw::Group::world();
  group.set_timeout(std::chrono::seconds(timeout));
  train(settings, preemption, group, device == "cuda" ? sw::cuda_device(group) : sw::Device());
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
