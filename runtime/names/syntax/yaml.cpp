#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "runtime/names/syntax/setting.h"
#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright {
namespace {

constexpr std::size_t kMaxNesting = 32;
// Limits on a policy with its aliases written out.
constexpr std::size_t kMaxValues = 200'000;
constexpr std::size_t kMaxText = 4 * kMaxPolicyBytes;

using Kind = Setting::Kind;

// Builds Settings from the parser's events. YAML::Node would hide repeated keys, leave merge keys
// unresolved, and let aliases make cycles.
class Builder final : public YAML::EventHandler {
 public:
  explicit Builder(std::string_view origin) : origin_(origin) {}

  Setting take_document() { return std::exchange(document_, {}); }

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add(make(Kind::nothing, mark, ""), anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    Setting setting = make(Kind::scalar, mark, tag);
    setting.scalar = value;
    // yaml-cpp lets a quote run to the end of the file, where it takes in the last line break.
    if (value.ends_with(' ') || value.ends_with('\n')) {
      setting.reject(
          fmt::format("\"{}\" ends in white space; is a quote left open?", show_name(value)));
    }
    add(std::move(setting), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    const Setting here = make(Kind::nothing, mark, "");
    if (found == anchors_.end()) here.reject("an alias stands inside the value that it refers to");
    add(copy(found->second, here), YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(make(Kind::list, mark, tag), anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(make(Kind::mapping, mark, tag), anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Setting setting;
    YAML::anchor_t anchor;
    std::optional<Setting> key;  // Of a mapping, until its value arrives.
  };

  Setting make(Kind kind, const YAML::Mark& mark, const std::string& tag) {
    Setting setting{kind, origin_, mark.line + 1};
    if (tag.size() > 1 && !tag.starts_with("tag:yaml.org,2002:")) {
      setting.reject(fmt::format("YAML takes \"{}\" for a tag; put it in quotes", show_name(tag)));
    }
    count_against_limits(setting, setting, 0);
    return setting;
  }

  // Counts a value and all below it against the limits. Each alias counts again, so that a short
  // file cannot expand without bound. An excess is blamed on `where`.
  void count_against_limits(const Setting& setting, const Setting& where, std::size_t depth) {
    text_ += setting.key.size() + setting.scalar.size();
    if (++values_ > kMaxValues || text_ > kMaxText) {
      where.reject(fmt::format(
          "with its aliases written out, the policy has more than {} values or {} MiB of text",
          kMaxValues, kMaxText >> 20));
    }
    if (open_.size() + depth > kMaxNesting) {
      where.reject(fmt::format("values are nested more than {} deep", kMaxNesting));
    }
    for (const Setting& child : setting.children) count_against_limits(child, where, depth + 1);
  }

  Setting copy(const Setting& setting, const Setting& where) {
    count_against_limits(setting, where, 0);
    return setting;
  }

  void open(Setting setting, YAML::anchor_t anchor) {
    open_.push_back({std::move(setting), anchor, std::nullopt});
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.setting.kind == Kind::mapping) resolve_keys(done.setting);
    add(std::move(done.setting), done.anchor);
  }

  void add(Setting setting, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = copy(setting, setting);
    if (open_.empty()) {
      document_ = std::move(setting);
      return;
    }
    Open& parent = open_.back();
    if (parent.setting.kind == Kind::list) {
      parent.setting.children.push_back(std::move(setting));
    } else if (!parent.key) {
      if (setting.kind != Kind::scalar) {
        setting.reject("a key must be text; put a pattern with { or * in quotes");
      }
      parent.key = std::move(setting);
    } else {
      setting.key = std::move(parent.key->scalar);
      setting.line = parent.key->line;
      if (setting.kind == Kind::list) {
        for (Setting& item : setting.children) item.key = shorten(setting.key, 32);
      }
      parent.setting.children.push_back(std::move(setting));
      parent.key.reset();
    }
  }

  // Refuses repeated keys, and replaces `<<` by the keys that the mapping does not set itself.
  static void resolve_keys(Setting& mapping) {
    std::unordered_set<std::string> keys;
    Setting merged;
    for (Setting& child : std::exchange(mapping.children, {})) {
      if (!keys.insert(child.key).second) {
        child.reject(fmt::format("the key \"{}\" is given twice", show_name(child.key)));
      }
      if (child.key == "<<") {
        merged = std::move(child);
      } else {
        mapping.children.push_back(std::move(child));
      }
    }
    for (const Setting& source : merged.one_or_more()) {
      if (source.kind != Kind::mapping) source.expected("a mapping or a list of them");
      for (const Setting& child : source.children) {
        if (keys.insert(child.key).second) mapping.children.push_back(child);
      }
    }
  }

  std::string_view origin_;
  std::vector<Open> open_;
  std::unordered_map<YAML::anchor_t, Setting> anchors_;
  Setting document_;
  std::size_t values_ = 0;
  std::size_t text_ = 0;
};

// Adds to a message of yaml-cpp's the mistake that usually causes it in a policy.
std::string explain(const std::string& message) {
  namespace msg = YAML::ErrorMsg;
  if (message.starts_with(msg::UNKNOWN_ANCHOR) || message == msg::ALIAS_NOT_FOUND ||
      message == msg::CHAR_IN_ALIAS) {
    return "YAML takes a leading * for an alias, and no anchor has this name; put a pattern in "
           "quotes, as in \"*.weight\"";
  }
  std::string text = "not valid YAML: " + printable(message);
  if (message.starts_with(msg::INVALID_ESCAPE)) {
    return text + "; put text with backslashes in single quotes";
  }
  if (message == msg::END_OF_MAP_FLOW || message == msg::END_OF_SEQ_FLOW) {
    return text + "; close each bracket, and put patterns in quotes";
  }
  if (message == msg::END_OF_MAP || message == msg::END_OF_SEQ || message == msg::BLOCK_ENTRY) {
    return text + "; check the indentation (spaces, not tabs), and put patterns in quotes";
  }
  if (message == msg::MAP_VALUE) {
    return text + "; check the indentation, and that the line above has its colon (`- unwrap:`)";
  }
  return text;
}

// YAML ends a line at a lone carriage return too, but yaml-cpp would let a comment run on past it.
std::string with_line_feeds(std::string yaml) {
  if (yaml.find('\0') != std::string::npos) return yaml;  // UTF-16, whose bytes are no characters.
  for (std::size_t i = 0; i < yaml.size(); ++i) {
    if (yaml[i] == '\r' && yaml[i + 1] != '\n') yaml[i] = '\n';
  }
  return yaml;
}

}  // namespace

Setting parse_yaml(std::string_view yaml, std::string_view origin) {
  if (yaml.size() > kMaxPolicyBytes) {
    fail<PolicyError>("{}: a policy may have at most {} bytes, but this has {}", origin,
                      kMaxPolicyBytes, yaml.size());
  }
  std::istringstream stream{with_line_feeds(std::string(yaml))};
  Builder builder(origin);
  try {
    YAML::Parser parser(stream);
    parser.HandleNextDocument(builder);
    Setting document = builder.take_document();
    // A `---` at the very end starts an empty document, which loses nothing.
    if (parser.HandleNextDocument(builder)) {
      const Setting next = builder.take_document();
      if (next.kind != Kind::nothing || parser.HandleNextDocument(builder)) {
        next.reject("a policy is one YAML document, but more follows here");
      }
    }
    return document;
  } catch (const YAML::Exception& error) {
    fail<PolicyError>("{}:{}: {}", origin, std::max(error.mark.line, 0) + 1, explain(error.msg));
  }
}

}  // namespace shardwright
