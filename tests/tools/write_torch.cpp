// Writes a fixed state with TorchWriter, for test_writers.py to give to torch.load.

#include <numeric>

#include <shardwright/shardwright.h>

namespace sw = shardwright;

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const sw::Tensor base = sw::Tensor::empty({100, 60});
  std::iota(base.values<float>().begin(), base.values<float>().end(), 0.0F);
  const auto model = std::make_shared<sw::Module>();
  model->register_parameter("weight", sw::Tensor::zeros({2, 3}, sw::DType::bfloat16));
  model->register_buffer("codes", sw::Tensor::zeros({4}, sw::DType::uint16));

  sw::TorchWriter writer(argv[1]);
  writer.add("corner", base.slice({{98, 57}, {2, 3}}));
  writer.add("turned", base.transpose(0, 1));
  writer.add("base", base);
  writer.add("empty", sw::Tensor());
  writer.add("model", model);
  writer.open_dict("history");
  for (int step = 0; step < 300; ++step) {
    writer.add(step, sw::Dict{{"a label that repeats", step % 2 == 0 ? "even" : "odd"}});
  }
  writer.close_dict();
  writer.add("betas", sw::Tuple{0.9, 0.95});
  writer.finish();
}
