#include <gmock/gmock.h>

#include "tests/formats/naive_write.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string safetensors_bytes(std::string_view json, std::string_view data) {
  BinaryWriter out;
  out.fixed<std::uint64_t>(json.size());
  return out.take().append(json).append(data);
}

std::string one_tensor(const std::string& name, std::string_view data) {
  return safetensors_bytes("{\"" + name + R"(":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})",
                           data);
}

std::string open_error(const std::string& path) {
  return error_of<FormatError>([&] { open_path(path); });
}

const Entry& entry_at(const Value& dict, const Value& key) {
  return *dict.as<Dict>().at(key).as<StoredTensor>().entry();
}

TEST(Open, SaysWhatAnUnknownFileIs) {
  const Scratch scratch;
  for (const auto& [bytes, said] : std::map<std::string, std::string>{
           {"", "empty"},
           {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"},
           {"\n<!DOCTYPE html><html>", "HTML page"},
           {R"({"hidden_size": 8})", "no \"weight_map\""},
           {"\x1b[31m what?", "starts with \"\\x1b[31m"}}) {
    const std::string path = scratch.write("model.safetensors", bytes);
    EXPECT_THAT(open_error(path), AllOf(HasSubstr(path), HasSubstr(said)));
    EXPECT_THAT(open_error(scratch.path()), HasSubstr(said));
  }
}

TEST(Open, HeaderLengthMayLookLikeAnotherFormat) {
  const Scratch scratch;
  const std::string json = R"({"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})";
  for (const std::size_t length : {0x0280, 0x4b50, 0x7b}) {  // A pickle, "PK", "{".
    const std::string padded = json + std::string(length - json.size(), ' ');
    EXPECT_EQ(open_path(scratch.write("w.pt", safetensors_bytes(padded, "ab"))).format,
              "safetensors");
  }
}

TEST(Open, FindsTheOneCheckpointInADirectory) {
  const Scratch scratch;
  EXPECT_THAT(open_error(scratch.path()), HasSubstr("directory is empty"));
  scratch.write("model-00001-of-00002.safetensors", one_tensor("part", "ab"));
  EXPECT_THAT(open_error(scratch.path()), HasSubstr("It holds \"model-00001-of-00002"));
  scratch.write("adapter.safetensors", one_tensor("adapter", "ab"));
  EXPECT_TRUE(open_path(scratch.path()).root.as<Dict>().contains("adapter"));
  scratch.write("pytorch_model.bin", "");
  scratch.write("model.safetensors", one_tensor("model", "ab"));
  EXPECT_TRUE(open_path(scratch.path()).root.as<Dict>().contains("model"));
  scratch.write("model.safetensors.index.json", "{}");
  EXPECT_THAT(open_error(scratch.path()), HasSubstr("several checkpoints"));
}

TEST(Safetensors, RefusesBadHeaders) {
  const Scratch scratch;
  const auto u8 = [](const std::string& shape, const std::string& offsets) {
    return R"({"dtype":"U8","shape":[)" + shape + R"(],"data_offsets":[)" + offsets + "]}";
  };
  for (const auto& [json, said] : std::map<std::string, std::string>{
           {"{\"a\":" + u8("2", "0,2") + ",\"a\":" + u8("2", "2,4") + "}", "\"a\" twice"},
           {"{\"a\":" + u8("4", "0,4") + ",\"b\":" + u8("4", "0,4") + "}", "starts at 0"},
           {"{\"a\":" + u8("2", "2,4") + "}", "starts at 2"},
           {"{\"a\":" + u8("2", "0,2") + "}", "2 bytes follow"},
           {"{\"a\":" + u8("5", "0,5") + "}", "truncated"},
           {"{\"a\":" + u8("3", "0,4") + "}", "needs 3 bytes"},
           {"{\"a\":" + u8("-4", "0,4") + "}", "other than a size"},
           {"{\"a\":" + u8("4294967296,4294967296", "0,0") + "}", "too large"},
           {"{\"a\":" + u8("4", "0") + "}", "two data_offsets"},
           {R"({"a":{"dtype":"F4","shape":[],"data_offsets":[0,0]}})", "whole byte"},
           {R"({"a":{"dtype":"Q4"}})", "unknown dtype \"Q4\""},
           {R"({"a":7})", "no dtype"},
           {R"({"__metadata__":{"step":7}})", "not a string"},
           {R"({"__metadata__":{"shardwright.tree":"1:AAAAAAA="},"a":)" + u8("4", "0,4") + "}",
            "checksum"},
           {R"({"__metadata__":{"DCP_SHARDING_INFO":""},"a":)" + u8("4", "0,4") + "}",
            "DCP_SHARDING_INFO"},
           {"{\"a\":", "corrupt"}}) {
    const std::string path = scratch.write("bad", safetensors_bytes(json, "abcd"));
    EXPECT_THAT(open_error(path), AllOf(HasSubstr(path), HasSubstr(said))) << json;
  }
}

TEST(Safetensors, SixBitTensorIsRefusedButTheRestReads) {
  const Scratch scratch;
  const Catalog catalog = open_path(scratch.write(
      "f6", safetensors_bytes(R"({"a":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]},
                                  "b":{"dtype":"F4","shape":[1,4],"data_offsets":[3,5]}})",
                              "...xy")));
  EXPECT_THAT(entry_at(catalog.root, "a").defect(), HasSubstr("F6_E2M3"));
  EXPECT_THAT(entry_at(catalog.root, "b").shape, ElementsAre(1, 2));
  EXPECT_EQ(naive_read(entry_at(catalog.root, "b")), "xy");
  EXPECT_THAT(error_of([&] { naive_write(request_for(scratch.path("out"), catalog.root)); }),
              HasSubstr("tensor \"a\" cannot be read"));
}

TEST(Safetensors, IndexMustAgreeWithItsFiles) {
  const Scratch scratch;
  scratch.write("1", one_tensor("a", "aa"));
  scratch.write("2", one_tensor("b", "bb"));
  const auto index = [&](const std::string& map) {
    return scratch.write("m.safetensors.index.json",
                         "\xef\xbb\xbf{\r\n\"weight_map\": {" + map + "}\r\n}\r\n");
  };
  const Catalog catalog = open_path(index(R"("b": "2", "a": "1")"));
  EXPECT_EQ(catalog.format, "hf");
  EXPECT_EQ(naive_read(entry_at(catalog.root, "a")), "aa");
  EXPECT_EQ(naive_read(entry_at(catalog.root, "b")), "bb");
  EXPECT_THAT(open_error(index(R"("a": "2", "b": "1")")), HasSubstr("does not list it there"));
  EXPECT_THAT(open_error(index(R"("a": "1", "c": "1")")), HasSubstr("does not hold it"));
  EXPECT_THAT(open_error(index(R"("a": "3")")), HasSubstr("\"3\", which is missing"));
  EXPECT_THAT(open_error(index(R"("a": "../1")")), HasSubstr("not inside the checkpoint"));
}

TEST(Safetensors, KeepsTheTreeAndReadsTiedNamesFromTheirOwnBytes) {
  const Scratch scratch;
  for (const Value& root :
       {training_state(), random_tensor({3}), Value(Dict{}),
        Value(Dict{{"z\"\n", random_tensor({3}, DType::int8)}, {"a", random_tensor({3})}})}) {
    WriteRequest request = request_for(scratch.path("new/s.safetensors"), root);
    request.overwrite = true;
    request.catalog.metadata["by"] = "\"me\"";
    naive_write(request);
    const Catalog catalog = open_path(request.path);
    EXPECT_EQ(spelled_out(catalog.root), spelled_out(root));
    EXPECT_THAT(catalog.metadata,
                ElementsAre(testing::Pair("by", "\"me\""), testing::Pair("format", "pt")));
  }
  const Value tied = random_tensor({4}, DType::uint8);
  naive_write(request_for(scratch.path("t.safetensors"), Dict{{"a", tied}, {"b", tied}}));
  std::string bytes = read_file(scratch.path("t.safetensors"));
  const Value edited =
      open_path(scratch.write("t", bytes.replace(bytes.size() - 4, 4, "edit"))).root;
  EXPECT_EQ(naive_read(entry_at(edited, "a")), naive_read(*tied.as<StoredTensor>().entry()));
  EXPECT_EQ(naive_read(entry_at(edited, "b")), "edit");
}

TEST(Safetensors, WriterRefusesWhatItWouldLose) {
  const Scratch scratch;
  const Value tensor = random_tensor({2});
  const auto error = [&](const Value& root) {
    return error_of([&] { naive_write(request_for(scratch.path("out.safetensors"), root)); });
  };
  EXPECT_THAT(error(Dict{{"a.b", tensor}, {"a", Dict{{"b", tensor}}}}), HasSubstr("name \"a.b\""));
  EXPECT_THAT(error(Dict{{"c", random_tensor({2}, DType::complex128)}}),
              AllOf(HasSubstr("\"c\""), HasSubstr("complex128")));
  EXPECT_THAT(error(Dict{{"__metadata__", tensor}}), HasSubstr("reserved"));
  EXPECT_THAT(error(Dict{{"\xff", tensor}}), HasSubstr("not UTF-8"));
  EXPECT_THAT(posix_store().list(scratch.path()), ElementsAre());
  scratch.write("out.safetensors", "mine");
  EXPECT_THAT(error(tensor), HasSubstr("already exists"));
  EXPECT_EQ(read_file(scratch.path("out.safetensors")), "mine");
}

}  // namespace
}  // namespace shardwright::test
