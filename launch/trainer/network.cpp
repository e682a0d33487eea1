#include "network.h"

#include <cmath>
#include <random>

namespace {

constexpr std::int64_t kInputs = 2;
constexpr std::int64_t kHidden = 50;
constexpr int kBatch = 120;

std::shared_ptr<sw::Module> make_layer(std::int64_t inputs, std::int64_t outputs,
                                       const sw::Group& group, sw::Device device,
                                       std::mt19937& random) {
  const sw::Tensor weight = sw::Tensor::empty({outputs, inputs});
  std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(inputs)));
  for (float& value : weight.values<float>()) value = normal(random);

  const sw::Sharding by_rows(sw::Mesh::line(group.size()), {sw::Shard{0}});
  auto layer = std::make_shared<sw::Module>();
  layer->register_sharded("weight", sw::scatter(weight.to(device), by_rows, group));
  layer->register_sharded("bias", sw::ShardedTensor::zeros({outputs}, sw::DType::float32, by_rows,
                                                           group.rank(), device));
  return layer;
}

}  // namespace

std::shared_ptr<sw::Module> make_network(const sw::Group& group, sw::Device device) {
  std::mt19937 random(1);
  auto network = std::make_shared<sw::Module>();
  network->register_module("hidden", make_layer(kInputs, kHidden, group, device, random));
  network->register_module("output", make_layer(kHidden, 1, group, device, random));
  return network;
}

double backward(const sw::Module& network, std::int64_t step, const sw::Group& group,
                sw::Dict& gradients, std::int64_t& samples) {
  std::vector<sw::Tensor> gathered;
  std::vector<std::span<float>> value;
  std::vector<std::span<float>> gradient;
  for (const auto& [name, parameter] : network.named_parameters()) {
    const sw::Tensor& whole = gathered.emplace_back(
        sw::gather(parameter.as<sw::ShardedTensor>(), group).to(sw::Device()));
    value.push_back(whole.values<float>());
    gradients[name] = sw::Tensor::zeros(whole.shape());
    gradient.push_back(gradients[name].as<sw::Tensor>().values<float>());
  }
  enum { kHiddenWeight, kHiddenBias, kOutputWeight, kOutputBias };

  std::mt19937 random(step);
  std::uniform_real_distribution<float> uniform(-2, 2);
  std::vector<float> hidden(kHidden);
  const sw::Tensor loss = sw::Tensor::zeros({}, sw::DType::float64);
  for (int sample = 0; sample < kBatch; ++sample) {
    const float x = uniform(random);
    const float y = uniform(random);
    if (sample % group.size() != group.rank()) continue;
    ++samples;
    float error = value[kOutputBias][0] - std::sin(1.5F * x) * std::cos(y);
    for (std::int64_t h = 0; h < kHidden; ++h) {
      hidden[h] = std::tanh(value[kHiddenWeight][2 * h] * x + value[kHiddenWeight][2 * h + 1] * y +
                            value[kHiddenBias][h]);
      error += value[kOutputWeight][h] * hidden[h];
    }
    loss.values<double>()[0] += error * error / kBatch;
    const float slope = 2 * error * static_cast<float>(group.size()) / kBatch;
    gradient[kOutputBias][0] += slope;
    for (std::int64_t h = 0; h < kHidden; ++h) {
      const float inner = slope * value[kOutputWeight][h] * (1 - hidden[h] * hidden[h]);
      gradient[kOutputWeight][h] += slope * hidden[h];
      gradient[kHiddenWeight][2 * h] += inner * x;
      gradient[kHiddenWeight][2 * h + 1] += inner * y;
      gradient[kHiddenBias][h] += inner;
    }
  }
  for (const auto& [name, parameter] : network.named_parameters()) {
    gradients[name] =
        gradients[name].as<sw::Tensor>().to(parameter.as<sw::ShardedTensor>().device());
  }
  group.all_reduce(loss);
  return loss.values<double>()[0];
}
