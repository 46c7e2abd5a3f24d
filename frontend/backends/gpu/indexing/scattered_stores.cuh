// Sends a kernel's stores straight to where a scatter would put them, so that its updates never reach memory.
//
// An element's offset among the packed updates is its COLUMN in Destination, Counter and the tables. Counter's offset is
// the element's slot. K runs over the slots in the tables, and over the indexed axes in Destination.
// Expects those names, count_slots() and count_updates() from scattered_stores.py, and the names in tables.cuh.
#include "tables.cuh"

// Updates is a tensor with no memory (see access.cuh), which lies from start() on among the updates.
template <class Updates> struct Scattered : Updates {
  static DEVICE Point source(const Params& p, const Place<0>& place) {
    // Clamped, as a tile's overhang looks up the tables too.
    Point at{0, 0, Index(smaller<Unsigned>(Updates::start(p) + place.offset, count_updates(p) - 1)), 0};
    at[K] = locate<Counter>(p, at).offset;
    return at;
  }

  // Of the slots that have one target, only the last writes.
  static DEVICE bool contains(const Params& p, const Place<0>& place) {
    Point at = source(p, place);
    const Target target = read_tables(p, at);
    bool is_written = target.is_inside;
    while (++at[K] < count_slots(p)) is_written &= !read_tables(p, at).is(target);
    return is_written;
  }

  static DEVICE auto address(const Params& p, const Place<0>& place) {
    Point at = source(p, place);
    at[K] = read_tables(p, at).position;
    return Destination::address(p, locate<Destination>(p, at));
  }
};
