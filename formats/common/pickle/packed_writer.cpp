// Pickler::packed(): a packed value goes straight from its encoding into a pickle, a little at a
// time, and is never a tree.
#include <array>

#include "formats/common/pickle/literals.h"
#include "formats/common/pickle/pickle_writer.h"
#include "shard/packed_value.h"

namespace shardwright::pickle {

class Pickler::PackedWriter {
 public:
  /// What a stretch of a pickle depends on, of all that came before it.
  struct Position {
    std::int64_t size = 0;
    std::int64_t recalled = 0;
    std::uint32_t remembered = 0;
    bool is_exact = true;
  };

  /// Without a sink it only counts.
  PackedWriter(const PackedValue& value, const Position& start, const ByteSink* sink)
      : in_(value.encoding), sink_(sink) {
    out_.bytes_ = {};
    out_.bytes_elsewhere_ = start.size;
    out_.recalled_ = start.recalled;
    out_.remembered_ = start.remembered;
    out_.is_exact_ = start.is_exact;
  }

  Position run(bool is_whole) {
    is_whole ? write_value() : write_items(in_.fixed<TreeTag>());
    flush();
    return {out_.bytes_elsewhere_, out_.recalled_, out_.remembered_, out_.is_exact_};
  }

 private:
  static constexpr std::size_t kBufferSize = 256 << 10;
  // Enough for the keys and prompts that repeat, while memory stays bounded.
  static constexpr std::size_t kMostRemembered = 4096;

  void flush() {
    std::string& buffer = out_.bytes_.tail();
    if (sink_ != nullptr && !buffer.empty()) (*sink_)(buffer);
    out_.bytes_elsewhere_ += std::ssize(buffer);
    buffer.clear();
  }

  void write_value() {
    if (out_.bytes_.tail().size() >= kBufferSize) flush();
    switch (const auto tag = in_.fixed<TreeTag>()) {
      case TreeTag::none:
        return out_.op(Opcode::none);
      case TreeTag::false_value:
      case TreeTag::true_value:
        return out_.boolean(tag == TreeTag::true_value);
      case TreeTag::integer:
        return out_.integer(in_.integer());
      case TreeTag::big_integer:
        return out_.long_integer(in_.text());
      case TreeTag::real:
        out_.op(Opcode::binfloat);
        return out_.fixed(__builtin_bswap64(in_.fixed<std::uint64_t>()));
      case TreeTag::text:
      case TreeTag::bytes:
        return write_string(tag, in_.text());
      case TreeTag::tuple:
        out_.op(Opcode::mark);
        write_items(tag);
        return out_.op(Opcode::tuple);
      case TreeTag::list:
      case TreeTag::dict:
        out_.op(tag == TreeTag::list ? Opcode::empty_list : Opcode::empty_dict);
        return out_.batch([&] { write_items(tag); },
                          tag == TreeTag::list ? Opcode::appends : Opcode::setitems);
      default:
        in_.corrupt("a packed value is not plain");
    }
  }

  void write_items(TreeTag container) {
    const bool is_dict = container == TreeTag::dict;
    if (is_dict) in_.fixed<Dict::Kind>();
    for (std::uint64_t left = in_.number() * (is_dict ? 2 : 1); left > 0; --left) write_value();
    if (is_dict) in_.number();  // It has no attributes.
  }

  void write_string(TreeTag tag, std::string_view content) {
    if (tag == TreeTag::text && is_utf8(content)) return write_text(content, false);
    out_.is_exact_ = out_.is_exact_ && tag == TreeTag::bytes;
    out_.encode_latin1([&] { write_text(content, true); });
  }

  void write_text(std::string_view content, bool is_latin1) {
    const std::size_t size = is_latin1 ? latin1_size(content) : content.size();
    auto& memo = memos_.at(is_latin1 ? 1 : 0);
    const auto known = memo.find(content);
    if (known != memo.end() && out_.may_recall(size)) return out_.recall(known->second);
    out_.open_text(size);
    if (size < kBufferSize) {
      is_latin1 ? append_latin1(content, out_.bytes_.tail()) : out_.bytes_.append(content);
    } else {
      flush();
      out_.bytes_elsewhere_ += static_cast<std::int64_t>(size);
      if (sink_ != nullptr) is_latin1 ? stream_latin1(content, *sink_) : (*sink_)(content);
    }
    if (known == memo.end() && memo.size() < kMostRemembered) memo[content] = out_.remember();
  }

  BinaryReader in_;
  const ByteSink* sink_;
  Pickler out_;
  // For text and for bytes, by content.
  std::array<std::unordered_map<std::string_view, std::uint32_t>, 2> memos_;
};

void Pickler::packed(const PackedPtr& value, bool is_whole) {
  const PackedWriter::Position start{size(), recalled_, remembered_, is_exact_};
  const PackedWriter::Position end = PackedWriter(*value, start, nullptr).run(is_whole);
  bytes_.append(end.size - start.size, [value, start, is_whole](const ByteSink& sink) {
    PackedWriter(*value, start, &sink).run(is_whole);
  });
  recalled_ = end.recalled;
  remembered_ = end.remembered;
  is_exact_ = end.is_exact;
}

}  // namespace shardwright::pickle
