#pragma once

#include "shard/catalog.h"

// A pickled nn.Module is read as its state dict, which leaves out its class and its other
// attributes. A tensor is read without its attributes too, even those that are tensors, such as a
// scale. That suits a load, but a conversion has to know of it.
namespace shardwright {

/// Marks a state dict as made from a module. The mark goes wherever a reader puts the dict.
void mark_as_pickled_module(Dict& state);
/// The same entry, marked as having had other tensors as attributes.
EntryPtr mark_as_attributed(EntryPtr entry);
/// Takes the dicts' marks out of the tree, and lists the places of all marks in `pickled_modules`.
void list_pickled_modules(Catalog& catalog);

}  // namespace shardwright
