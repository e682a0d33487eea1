#pragma once

#include <array>
#include <cmath>

#include <shardwright/shardwright.h>

namespace sw = shardwright;

/// Adam, with moments sharded as their parameters are. Being Stateful makes it part of a
/// checkpoint.
class Adam : public sw::Stateful {
 public:
  explicit Adam(sw::Dict parameters) : parameters_(std::move(parameters)) {}

  // PyTorch's form, by name. So each parameter's state follows it through wrappers and rules, and
  // a load makes the moments that are not there yet, sharded as their parameter is in this job.
  sw::Dict state_dict() override {
    sw::List names;
    for (const auto& parameter : parameters_) names.push_back(parameter.key);
    return {{"state", state_},
            {"param_groups", sw::List{sw::Dict{{"lr", rate_}, {"params", names}}}}};
  }
  void load_state_dict(const sw::Dict& saved) override {
    state_ = saved.at("state").as<sw::Dict>();
    rate_ = saved.at("param_groups").as<sw::List>()[0].as<sw::Dict>().at("lr").as<double>();
  }

  /// Updates this rank's rows of each parameter from the whole gradients.
  void step(const sw::Dict& gradients) {
    for (const auto& [name, value] : parameters_) {
      const auto& parameter = value.as<sw::ShardedTensor>();
      if (!state_.contains(name)) {
        state_[name] = sw::Dict{
            {"step", 0}, {"exp_avg", zeros_like(parameter)}, {"exp_avg_sq", zeros_like(parameter)}};
      }
      auto& moments = state_.at(name).as<sw::Dict>();
      const std::int64_t steps = ++moments.at("step").as<std::int64_t>();
      const auto rate = static_cast<float>(rate_ * std::sqrt(1 - std::pow(0.999, steps)) /
                                           (1 - std::pow(0.9, steps)));
      const sw::LocalShard& own = parameter.local_shards()[0];
      const std::array kept{own.tensor, moments.at("exp_avg").as<sw::ShardedTensor>().local(),
                            moments.at("exp_avg_sq").as<sw::ShardedTensor>().local()};
      const std::array on_host{kept[0].to({}), kept[1].to({}), kept[2].to({}),
                               gradients.at(name).as<sw::Tensor>().slice(own.box).to({})};
      const auto weight = on_host[0].values<float>();
      const auto mean = on_host[1].values<float>();
      const auto square = on_host[2].values<float>();
      const auto gradient = on_host[3].values<float>();
      for (std::size_t i = 0; i < weight.size(); ++i) {
        mean[i] += 0.1F * (gradient[i] - mean[i]);
        square[i] += 0.001F * (gradient[i] * gradient[i] - square[i]);
        weight[i] -= rate * mean[i] / (std::sqrt(square[i]) + 1e-8F);
      }
      for (std::size_t i = 0; i < kept.size() && !own.tensor.device().is_host(); ++i)
        kept[i].copy_from(on_host[i]);
    }
  }

 private:
  static sw::ShardedTensor zeros_like(const sw::ShardedTensor& like) {
    return sw::ShardedTensor::zeros(like.shape(), like.dtype(), like.sharding(), like.rank(),
                                    like.device());
  }

  sw::Dict parameters_;
  sw::Dict state_;
  double rate_ = 0.01;
};
