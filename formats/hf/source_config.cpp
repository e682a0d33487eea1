#include "formats/hf/source_config.h"

#include "formats/hf/config_changes.h"
#include "formats/hf/refusals.h"
#include "formats/megatron/config_check.h"
#include "formats/megatron/model_config.h"
#include "shard/fail.h"

namespace shardwright::hf {

SourceConfig config_of_source(const WriteRequest& request, const std::vector<NamedEntry>& tensors) {
  const Surroundings& source = request.catalog.surroundings;
  if (!source.config.empty()) return {source.config};
  const megatron::MadeConfig made = source.arguments.empty()
                                        ? megatron::MadeConfig()
                                        : megatron::make_model_config(source.arguments, tensors);
  if (!made.text.empty()) {
    return {made.text,
            "config.json is made from Megatron's arguments, which have no tokenizer, and no ids of "
            "special tokens"};
  }
  if (made.is_beyond_transformers) {
    return {"",
            "no config.json is written, so from_pretrained() will fail. It would compute another "
            "model than Megatron's arguments describe: " +
                made.obstacle};
  }
  // from_pretrained() fails without one, so nobody who misses this gets a wrong model.
  return {"",
          fmt::format(
              "there is no config.json to carry along, and from_pretrained() needs one; {} names a "
              "folder that has it{}{}",
              assets_option(),
              made.obstacle.empty() ? "" : ". None can be made from Megatron's arguments: ",
              made.obstacle)};
}

// One that agrees with the source's arguments stays, since it may have what they lack, such as the
// ids of special tokens.
bool supersedes(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                const std::string& own, const std::string& old) {
  return !request.catalog.surroundings.config.empty() || !megatron::says_all_of(old, own, tensors);
}

void refuse_contradiction(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                          const std::string& config, std::string_view origin) {
  const Surroundings& source = request.catalog.surroundings;
  if (request.model.whole_snapshot || (source.arguments.empty() && source.config.empty())) return;
  const std::string fault = megatron::contradiction(
      config, source.arguments,
      source.config.empty() ? "" : config_with_changes(request, tensors, source.config, true),
      tensors);
  if (fault.empty()) return;
  fail<UsageError>(
      "{}: the config.json {} describes another model: {}. Give this model's own with {}, or "
      "write the two together all the same with {}",
      printable(request.path), origin, fault, assets_option(), whole_snapshot_option());
}

// The user's choice of assets settles what the arguments leave open. An earlier export does not.
void refuse_doubtful_old_config(const WriteRequest& request,
                                const std::vector<NamedEntry>& tensors) {
  const std::string doubt =
      megatron::open_question(request.catalog.surroundings.arguments, tensors);
  if (doubt.empty() || request.model.whole_snapshot) return;
  fail<UsageError>(
      "{}: holds a config.json that may be another model's: in Megatron's arguments, {}. Name "
      "the folder with the right one, which may be this, with {}",
      printable(request.path), doubt, assets_option());
}

std::vector<std::string> warnings_about_source(const WriteRequest& request) {
  return megatron::warnings_about_run(request.catalog.surroundings.arguments);
}

}  // namespace shardwright::hf
