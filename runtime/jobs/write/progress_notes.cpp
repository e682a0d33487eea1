#include "runtime/jobs/write/progress_notes.h"

namespace shardwright {
namespace {

enum class Note : std::uint8_t { plan, stretch, upload, part, sums, unverified };

void read_upload(BinaryReader& in, BegunUpload& known) {
  Upload upload{std::string(in.text()), std::string(in.text()), std::string(in.text())};
  upload.has_checksums = in.index(2) == 1;
  if (upload.id != known.upload.id) known = {std::move(upload)};
}

SentPart read_part(BinaryReader& in) {
  SentPart part{std::string(in.text())};
  for (std::uint64_t left = in.number(); left > 0; --left)
    part.sums.push_back(in.fixed<std::uint32_t>());
  return part;
}

SourceSums read_sums(BinaryReader& in) {
  SourceSums sums{std::string(in.text())};
  if (in.index(2) == 1) {
    sums.encoding = {in.integer(), in.integer(), in.integer(),
                     in.fixed<decltype(Encoding::steps)>(), in.fixed<std::uint8_t>()};
  }
  sums.range.name = in.text();
  sums.range.checksum = {.kind = Checksum::Kind::whole,
                         .expected = in.fixed<std::uint32_t>(),
                         .begin = in.integer(),
                         .end = in.integer(),
                         .salt = in.number()};
  for (std::uint64_t left = in.number(); left > 0; --left)
    sums.range.segments.push_back({in.integer(), in.integer(), in.fixed<std::uint32_t>()});
  return sums;
}

}  // namespace

NotedProgress NotedProgress::read(std::string_view notes) {
  NotedProgress noted;
  for (BinaryReader in(notes, "the progress of a conversion"); !in.done();) {
    switch (in.fixed<Note>()) {
      case Note::plan:
        noted.plan = in.text();
        break;
      case Note::stretch: {
        Stretches& stretches = noted.stretches[in.number()];
        stretches.add({in.integer(), in.integer(), in.fixed<std::uint32_t>()});
        break;
      }
      case Note::upload:
        read_upload(in, noted.uploads[in.number()]);
        break;
      case Note::part: {
        BegunUpload& upload = noted.uploads[in.number()];
        const std::int64_t number = in.integer();
        upload.parts[number] = read_part(in);
        break;
      }
      case Note::sums:
        noted.sums.push_back(read_sums(in));
        break;
      case Note::unverified:
        noted.bytes_unverified += in.integer();
        break;
      default:
        in.corrupt("a note is of an unknown kind");
    }
  }
  return noted;
}

void ProgressNotes::plan(std::string_view digest) {
  out_.fixed(Note::plan);
  out_.text(digest);
}

void ProgressNotes::stretch(std::size_t file, const SummedRange& range) {
  out_.fixed(Note::stretch);
  out_.number(file);
  out_.integer(range.begin);
  out_.integer(range.end);
  out_.fixed(range.crc);
}

void ProgressNotes::upload(std::size_t file, const Upload& upload) {
  out_.fixed(Note::upload);
  out_.number(file);
  for (const std::string* text : {&upload.path, &upload.id, &upload.mark}) out_.text(*text);
  out_.number(upload.has_checksums ? 1 : 0);
}

void ProgressNotes::part(std::size_t file, std::int64_t number, const SentPart& part) {
  out_.fixed(Note::part);
  out_.number(file);
  out_.integer(number);
  out_.text(part.receipt);
  out_.number(part.sums.size());
  for (const std::uint32_t sum : part.sums) out_.fixed(sum);
}

void ProgressNotes::sums(const SourceSums& sums) {
  out_.fixed(Note::sums);
  out_.text(sums.file);
  out_.number(sums.encoding ? 1 : 0);
  if (const std::optional<Encoding>& encoding = sums.encoding) {
    for (const std::int64_t number : {encoding->offset, encoding->stored_size, encoding->size})
      out_.integer(number);
    out_.fixed(encoding->steps);
    out_.fixed(encoding->element_size);
  }
  const auto& [checksum, name, segments] = sums.range;
  out_.text(name);
  out_.fixed(checksum.expected);
  out_.integer(checksum.begin);
  out_.integer(checksum.end);
  out_.number(checksum.salt);
  out_.number(segments.size());
  for (const Segment& segment : segments) {
    out_.integer(segment.begin);
    out_.integer(segment.end);
    out_.fixed(segment.crc);
  }
}

void ProgressNotes::unverified(std::int64_t bytes) {
  out_.fixed(Note::unverified);
  out_.integer(bytes);
}

}  // namespace shardwright
