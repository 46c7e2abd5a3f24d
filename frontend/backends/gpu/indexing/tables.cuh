// Reads a position from index tensors. Expects each_table(), which visits each one with the size of the axis it indexes.

struct Target {
  Index position = 0;  // row-major over the indexed axes; 0 if it is outside
  bool is_inside = true;
  DEVICE bool is(const Target& other) const { return is_inside == other.is_inside && position == other.position; }
};

// A negative index counts from the end.
DEVICE Target read_tables(const Params& p, const Point& at) {
  Target target;
  each_table(p, [&]<class Table>(Table, Index size) {
    const i64 given = load<Table, 1>(p, at)[0];
    target.is_inside &= given >= -size && given < size;
    target.position = target.is_inside ? target.position * size + Index(given < 0 ? given + size : given) : 0;
  });
  return target;
}
