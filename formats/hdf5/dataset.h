#pragma once

#include <vector>

#include "formats/hdf5/values.h"

namespace shardwright::hdf5 {

/// Turns the datasets of one file into stored tensors, or into plain values where they are text.
class DatasetReader {
 public:
  DatasetReader(const OpenFile& opened, const File& file, ValueReader& values);

  /// `name` is the dataset's path in the file. What cannot be read becomes a defective entry.
  Value read(hid_t dataset, const std::string& name, const Dict& attributes) const;
  /// An entry that refuses to be read, because the object `name` `cause`.
  Value defective(const std::string& name, std::string_view cause, DType dtype = DType::uint8,
                  Shape shape = {}) const;

 private:
  struct Element {
    DType dtype;
    bool byte_swap;
  };

  std::optional<Element> match(hid_t type, const Dict& attributes) const;
  Value read_tensor(hid_t dataset, const std::string& name, hid_t creation, hid_t type,
                    Element element, const Shape& shape) const;

  /// The constant that unwritten elements have, if it is defined.
  std::optional<StoredView> fill_of(hid_t creation, hid_t type, Element element,
                                    const Shape& shape) const;

  const OpenFile& opened_;
  const Session& session_;
  const File& file_;
  ValueReader& values_;
  std::shared_ptr<const SourceFile> source_;
  std::vector<std::pair<Id, Element>> known_types_;
};

}  // namespace shardwright::hdf5
