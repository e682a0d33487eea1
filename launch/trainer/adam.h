#pragma once

#include <array>
#include <cmath>

#include <shardwright/shardwright.h>

namespace sw = shardwright;

/// Adam, with moments sharded as their parameters are. Being Stateful makes it part of a
/// checkpoint.
class Adam : public sw::Stateful {
 public:
  explicit Adam(sw::Dict parameters) : parameters_(std::move(parameters)) {
    for (const auto& [name, value] : parameters_) {
      const auto& like = value.as<sw::ShardedTensor>();
      for (const char* moment : {"exp_avg", "exp_avg_sq"}) {
        if (!moments_.contains(name)) moments_[name] = sw::Dict();
        moments_[name].as<sw::Dict>()[moment] = sw::ShardedTensor::zeros(
            like.shape(), like.dtype(), like.sharding(), like.rank(), like.device());
      }
    }
  }

  // The moments go by their parameter's name, so they follow it through wrappers. A load fills
  // them in place, which leaves only the plain values to take back.
  sw::Dict state_dict() override { return {{"state", moments_}, {"lr", rate_}, {"steps", steps_}}; }
  void load_state_dict(const sw::Dict& state) override {
    rate_ = state.at("lr").as<double>();
    steps_ = state.at("steps").as<std::int64_t>();
  }

  /// Updates this rank's rows of each parameter from the whole gradients.
  void step(const sw::Dict& gradients) {
    ++steps_;
    const auto rate = static_cast<float>(rate_ * std::sqrt(1 - std::pow(0.999, steps_)) /
                                         (1 - std::pow(0.9, steps_)));
    for (const auto& [name, value] : parameters_) {
      const sw::LocalShard& own = value.as<sw::ShardedTensor>().local_shards()[0];
      const auto& moments = moments_.at(name).as<sw::Dict>();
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
  sw::Dict parameters_;
  sw::Dict moments_;
  double rate_ = 0.01;
  std::int64_t steps_ = 0;
};
