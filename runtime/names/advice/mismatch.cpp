#include "runtime/names/advice/mismatch.h"

#include <algorithm>

#include "runtime/names/advice/nearest.h"
#include "runtime/names/advice/prefix_advice.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/show.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::size_t kReportLines = 40;
constexpr std::size_t kWidth = 120;
constexpr std::size_t kFormWidth = 40;
constexpr std::string_view kIndent = "      ";
// A sentence in Mismatch::other, such as a hook's error, may take this many lines.
constexpr std::size_t kSentenceLines = 3;

using Lines = std::vector<std::string>;

std::vector<DescribedName> describe_leaves(const Value& root) {
  std::vector<DescribedName> leaves;
  walk(root, [&](const std::string& name, const Value& node) {
    if (is_tensor(node) || (!name.empty() && !node.is<Dict>()))
      leaves.push_back({name, form_of(node)});
    return node.is<Dict>() || contains_tensor(node);
  });
  return leaves;
}

// A form without its dtype, which a load may cast.
std::string_view shape_part(std::string_view form) { return form.substr(form.find(' ') + 1); }

std::string show_form(std::string_view form) { return shorten(printable(form), kFormWidth); }

// How many lines of the screen it takes once it is wrapped.
std::size_t height(const std::string& line) {
  return std::max<std::size_t>(1, (line.size() + kWidth - 1) / kWidth);
}

std::size_t height(const Lines& lines) {
  std::size_t total = 0;
  for (const std::string& line : lines) total += height(line);
  return total;
}

// The one of `items` that `wanted` was probably meant to be, or null.
const DescribedName* nearest_among(const std::vector<DescribedName>& items,
                                   const DescribedName& wanted) {
  const auto found = nearest_names(wanted.name, names_of(items), 1, [&](std::size_t i) {
    return shape_part(items[i].form) == shape_part(wanted.form);
  });
  return found.empty() ? nullptr : &items[found[0]];
}

// A headline, a section for each kind of fault, and advice. The sections share the lines that the
// rest leaves of kReportLines.
class Report {
 public:
  Report(const Mismatch& mismatch, const Catalog& catalog)
      : mismatch_(mismatch), catalog_(catalog) {
    if (!mismatch.missing.empty()) saved_names_ = describe_leaves(catalog.root);
  }

  std::string write(const std::string& path) const {
    std::vector<Section> sections{
        {"Missing from the checkpoint", mismatch_.missing.size(), &Report::missing_lines},
        {"Unexpected in the checkpoint", mismatch_.unexpected.size(), &Report::unexpected_lines},
        {"Of another shape or type", mismatch_.misfits.size(), &Report::misfit_lines},
        {"Other errors", mismatch_.other.size(), &Report::other_lines}};
    std::erase_if(sections, [](const Section& section) { return section.count == 0; });
    Lines advice = advise_on_prefix(mismatch_, catalog_, saved_names_);
    // What is missing may be something that the file has in a form that is not read.
    if (!mismatch_.missing.empty() && !catalog_.losses.empty())
      advice.push_back("Note: " + catalog_.losses[0] + ".");
    std::string text = headline(path);
    const std::size_t frame = height(text) + 2 * sections.size() + 1 + height(advice);
    share_lines(sections, kReportLines - std::min(frame, kReportLines));

    for (const Section& section : sections) {
      text += fmt::format("\n\n{} ({}):", section.title, section.count);
      for (const std::string& line : section.lines) text += '\n' + line;
    }
    if (!advice.empty()) text += '\n';
    for (const std::string& line : advice) text += '\n' + line;
    return text;
  }

 private:
  struct Section {
    std::string title;
    std::size_t count;
    Lines (Report::*render)(std::size_t max_lines) const;
    Lines lines;
  };

  std::string headline(const std::string& path) const {
    std::string counts;
    const auto add = [&](std::size_t count, std::string_view word) {
      if (count > 0) counts += fmt::format("{} {} {}", counts.empty() ? ":" : ",", count, word);
    };
    add(mismatch_.missing.size(), "missing");
    add(mismatch_.unexpected.size(), "unexpected");
    add(mismatch_.misfits.size(), "misshapen");
    return fmt::format("{} does not fit the target{}", printable(path), counts);
  }

  // Short sections go first, and leave the lines that they do not need to the others.
  void share_lines(std::vector<Section>& sections, std::size_t lines) const {
    std::vector<Section*> order;
    for (Section& section : sections) order.push_back(&section);
    std::ranges::stable_sort(order, {}, &Section::count);
    for (std::size_t i = 0; i < order.size(); ++i) {
      order[i]->lines = (this->*order[i]->render)(lines / (order.size() - i));
      lines -= std::min(lines, height(order[i]->lines));
    }
  }

  // Folds `names` into as many rows as fit in `lines`. A row takes at most `row_lines` lines, and
  // one more if a rule may have made its name.
  std::vector<NameGroup> rows(const std::vector<std::string_view>& names, std::size_t lines,
                              std::size_t row_lines) const {
    if (!catalog_.origins.empty()) ++row_lines;
    return group_names(names, std::max<std::size_t>(1, lines / row_lines));
  }

  static void add_detail(const std::string& detail, Lines& lines) {
    lines.push_back(shorten(std::string(kIndent) + detail, kWidth));
  }

  void add_origin(const std::string& saved_name, Lines& lines) const {
    const Origin* origin = catalog_.origin_of(saved_name);
    if (origin == nullptr) return;
    const std::string start = fmt::format("made from {} by ", show_name(origin->stored_name));
    add_detail(start + show_text(origin->rule, kWidth - kIndent.size() - start.size()), lines);
  }

  static void add_heading(const NameGroup& group, const std::vector<DescribedName>& items,
                          Lines& lines) {
    const std::string& form = items[group.members[0]].form;
    const bool one_form =
        std::ranges::all_of(group.members, [&](std::size_t i) { return items[i].form == form; });
    std::string text = "  " + group.label;
    if (!group.hidden.empty()) text += ", such as * = " + show_name(group.hidden);
    if (one_form && !form.empty() && text.size() + 2 + show_form(form).size() <= kWidth) {
      text += ": " + show_form(form);
    }
    lines.push_back(shorten(text, kWidth));
  }

  static void add_nearest(const DescribedName& example, const DescribedName* nearest,
                          std::string_view side, Lines& lines) {
    if (nearest == nullptr) return;
    std::string text = fmt::format("nearest in the {}: {}", side, show_name(nearest->name));
    if (nearest->form != example.form) text += fmt::format(" ({})", show_form(nearest->form));
    add_detail(text, lines);
  }

  Lines missing_lines(std::size_t max_lines) const {
    Lines lines;
    for (const NameGroup& group : rows(names_of(mismatch_.missing), max_lines, 2)) {
      const DescribedName& example = mismatch_.missing[group.members[0]];
      const DescribedName* nearest = nearest_among(mismatch_.unexpected, example);
      if (nearest == nullptr) nearest = nearest_among(saved_names_, example);
      add_heading(group, mismatch_.missing, lines);
      add_nearest(example, nearest, "checkpoint", lines);
      if (nearest != nullptr) add_origin(nearest->name, lines);
    }
    return lines;
  }

  Lines unexpected_lines(std::size_t max_lines) const {
    Lines lines;
    for (const NameGroup& group : rows(names_of(mismatch_.unexpected), max_lines, 2)) {
      const DescribedName& example = mismatch_.unexpected[group.members[0]];
      add_heading(group, mismatch_.unexpected, lines);
      add_origin(example.name, lines);
      add_nearest(example, nearest_among(mismatch_.missing, example), "target", lines);
    }
    return lines;
  }

  Lines misfit_lines(std::size_t max_lines) const {
    Lines lines;
    for (const NameGroup& group : rows(names_of(mismatch_.misfits), max_lines, 3)) {
      const Misfit& example = mismatch_.misfits[group.members[0]];
      const bool alike = std::ranges::all_of(group.members, [&](std::size_t i) {
        const Misfit& other = mismatch_.misfits[i];
        return other.wanted == example.wanted && other.found == example.found;
      });
      std::string text = fmt::format("the target has {}, the checkpoint {}",
                                     show_form(example.wanted), show_form(example.found));
      if (!alike) {
        text = fmt::format("for {}, {}", shorten(show_name(example.name), kFormWidth), text);
      } else if (example.saved_name != example.name && group.members.size() == 1) {
        text += " as " + show_name(example.saved_name);
      }
      lines.push_back("  " + group.label);
      add_detail(text, lines);
      add_origin(example.saved_name, lines);
      if (!example.advice.empty()) add_detail(show_text(example.advice, kWidth), lines);
    }
    return lines;
  }

  Lines other_lines(std::size_t max_lines) const {
    Lines lines;
    std::size_t used = 0;
    for (const std::string& sentence : mismatch_.other) {
      std::string line = "  " + show_text(sentence, kSentenceLines * kWidth - 2);
      const std::size_t left = mismatch_.other.size() - lines.size();
      used += height(line);
      if (!lines.empty() && used + (left > 1 ? 1 : 0) > max_lines) {
        lines.push_back(fmt::format("  and {} more", left));
        break;
      }
      lines.push_back(std::move(line));
    }
    return lines;
  }

  const Mismatch& mismatch_;
  const Catalog& catalog_;
  std::vector<DescribedName> saved_names_;
};

}  // namespace

std::string describe_mismatch(const Mismatch& mismatch, const Catalog& catalog,
                              const std::string& path) {
  return Report(mismatch, catalog).write(path);
}

}  // namespace shardwright
