// The epilogue of the tensor-core kernels, for one warp's accumulators: MMA_M tiles of 16 rows, MMA_M_STRIDE rows apart,
// by WARP_COLUMNS. Of each 16x8 MMA fragment, a lane holds a pair of columns in row lane / 4, and the pair 8 rows below.
//
//   fetch()   starts the loads of the epilogue's inputs, which can then overlap the mainloop.
//   finish()  applies the fused operations and stores the outputs, in subtiles of 16 rows by 64 columns. Fused
//             reductions run along M: each warp stores a partial result for each column, which a later kernel merges.
//
// An operand's KIND says how it is accessed:
//   PER_COLUMN  is the same in every row. It is held in registers, spread over the lanes, from word WORD on.
//   PER_ROW     is the same in every column. Each lane holds it for its own rows, in word WORD.
//   STAGED      is 16 bits wide, and passes through shared memory, so that global accesses coalesce. An input has
//               buffers of its SLOT. An output waits in the registers of its SLOT, and they take turns in those of slot 0.
//   DIRECT      is accessed in global memory, in the accumulators' layout.
//   HOISTED     is a DIRECT input that comes from DRAM. It is prefetched into L2, and a batch of its loads goes before the
//               stores, into registers from word WORD on. The compiler cannot do that, as the outputs may alias it.
//   POOLED      is the only output. It is staged, STAGED_LINES MMA tiles at a time, and then pooled; see pooling.cuh.
//
// Expects staging.cuh, Accumulator, Params::rows and Params::columns, LAYERS (see schedule.cuh), and from epilogue.py:
//   MMA_M, MMA_M_STRIDE, WARP_COLUMNS, IS_ODD (N is odd), COLUMN_WORDS, ROW_WORDS, HOISTED_WORDS, STAGED_INPUTS,
//   STAGED_OUTPUTS, STAGED_LINES
//   PARTS, PART_RUN                   each element has so many sums, such as a gate's two. The accumulators hold runs of
//                                     so many columns of each part in turn.
//   INPUT_BUFFERS                     the subtiles of each staged input that are loaded ahead. If those are not all, the
//                                     buffers are a ring, which leaves more shared memory to the mainloop.
//   Result                            the bounds of the output
//   epilogue(), each_input(), each_output()    the fused operations and their operands
//   HAS_TOTALS, Totals, put_totals()  the state of the fused reductions, and its store
// It has no include guard, as a kernel may have several epilogues, each in a namespace.

constexpr int SUBTILES = ceil_div(WARP_COLUMNS, 64);
constexpr int TURNS = SUBTILES * MMA_M;  // turn t is for subtile t / MMA_M of MMA tile t % MMA_M
constexpr bool HAS_RING = STAGED_INPUTS && INPUT_BUFFERS < TURNS;
// The staged outputs overwrite the first staged input. Without any, the buffers are reused.
constexpr int INPUT_BYTES = INPUT_BUFFERS * SUBTILE_BYTES;
constexpr int WARP_STAGING_BYTES = STAGED_INPUTS ? STAGED_INPUTS * INPUT_BYTES : STAGED_LINES * SUBTILE_BYTES;

static_assert(WARP_COLUMNS % 16 == 0 && MMA_M_STRIDE % 16 == 0, "ldmatrix and stmatrix move 16x16 tiles");
static_assert(PARTS <= 3 && PART_RUN % 8 == 0 && WARP_COLUMNS % PART_RUN == 0);
static_assert(!(HAS_TOTALS && IS_ODD), "partial reductions are stored in pairs");
static_assert(MMA_M % LAYERS == 0 && MMA_M % STAGED_LINES == 0 && (STAGED_LINES == 1 || !STAGED_INPUTS));

using ColumnWords = Vec<u32, COLUMN_WORDS ? COLUMN_WORDS : 1>;
using RowWords = Vec<u32, ROW_WORDS ? ROW_WORDS : 1>;
using HoistedWords = Vec<u32, HOISTED_WORDS ? HOISTED_WORDS : 1>;
constexpr int HOISTED_FRAGMENTS = smaller(8, ceil_div(8, sizeof(HoistedWords) / 4));  // in a batch
// A lane's part of a 16x16 tile of each staged input, and then of each staged output.
constexpr int SLOTS = STAGED_INPUTS > STAGED_OUTPUTS ? STAGED_INPUTS : STAGED_OUTPUTS;
using StagedFragment = Vec<Vec<u32, 4>, SLOTS ? SLOTS : 1>;

// The site (see Memory) of a lane's pair of columns. Where N IS_ODD, the output's edge can lie between the two.
struct Fragment : Memory<2> {
  Memory<1> second;
  const ColumnWords& columns;
  const RowWords& row;
  HoistedWords& hoisted;
  StagedFragment& staged;
  int pair;
  Vec<Totals, 2>& totals;

  DEVICE void fold(const Vec<Totals, 2>& terms) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (is_wanted) totals[i] = totals[i].with(terms[i]);
  }

  template <class T> DEVICE auto get() const {
    using Values = Vec<typename T::Type, 2>;
    if constexpr (T::KIND == PER_COLUMN) {
      Values values;
      memcpy(&values, &columns[T::WORD], sizeof(values));
      return values;
    } else if constexpr (T::KIND == PER_ROW) {
      typename T::Type value;
      memcpy(&value, &row[T::WORD], sizeof(value));
      return Values{value, value};
    } else if constexpr (T::KIND == STAGED) {
      return reinterpret<Values>(staged[T::SLOT][pair]);
    } else if constexpr (T::KIND == HOISTED) {
      Values values;
      memcpy(&values, &hoisted[T::WORD], sizeof(values));
      return values;
    } else {
      return loaded<T>();
    }
  }

  template <class T> DEVICE Vec<typename T::Type, 2> loaded() const {
    if constexpr (IS_ODD) return {load<T, 1>(p, at, is_wanted)[0], second.get<T>()[0]};
    else return Memory::get<T>();
  }

  DEVICE void hoist() const {
    each_input([&]<class T>(T) {
      if constexpr (T::KIND == HOISTED) {
        const auto values = loaded<T>();
        memcpy(&hoisted[T::WORD], &values, sizeof(values));
      }
    });
  }

  // Unlike `is_wanted`, this has no branch, so the compiler computes it once for each row.
  DEVICE bool is_in_result() const { return Result::contains(p, locate<Result>(p, at)); }

  template <class T> DEVICE void put(const Vec<typename T::Type, 2>& values) const {
    if constexpr (T::KIND == STAGED) staged[T::SLOT][pair] = reinterpret<u32>(values);
    else if constexpr (T::KIND == POOLED) staged[T::SLOT][pair] = T::masked(reinterpret<u32>(values), is_in_result());
    else if constexpr (IS_ODD) store<T, 1>(p, at, {values[0]}, is_wanted), second.put<T>({values[1]});
    else Memory::put<T>(values);
  }
};

struct WarpEpilogue {
  const Params& p;
  Index batch, first_row, first_column;
  u32 staging;
  Index row_end = p.rows, column_end = p.columns;
  int lane = opaque(thread_index()) % 32;
  ColumnWords columns[SUBTILES];
  RowWords rows[MMA_M][2];

  // An element of an MMA tile. Successive tiles have the same rows of each layer.
  DEVICE Point point(u32 m, Index row, Index column) const {
    return {batch * LAYERS + Index(m % LAYERS), first_row + Index(m / LAYERS * MMA_M_STRIDE) + row, first_column + column, 0};
  }

  DEVICE u32 staged_at(int m, int subtile, int row, int n8) const {
    return staging + staged_offset(STAGED_INPUTS ? (subtile * MMA_M + m) % INPUT_BUFFERS : m % STAGED_LINES, row, n8);
  }

  DEVICE bool contains(const Point& at) const {
    return at[ROW] < row_end && at[COLUMN] < column_end && Result::contains(p, locate<Result>(p, at));
  }

  // Visits this lane's vectors of a subtile. Neighbouring lanes follow a row, however narrow the vectors are.
  template <class T, class Visit> DEVICE void each_vector(int m, int subtile, Visit visit) const {
    constexpr int ACROSS = smaller(32, 64 / T::VECTOR);
    const int lane = T::VECTOR < 8 ? opaque(this->lane) : this->lane;  // or all the addresses stay in registers
#pragma unroll
    for (int down = 0; down < 16; down += 32 / ACROSS)
#pragma unroll
      for (int across = 0; across < smaller(64, WARP_COLUMNS - subtile * 64); across += ACROSS * T::VECTOR) {
        const int row = down + lane / ACROSS, inner = across + lane % ACROSS * T::VECTOR, column = subtile * 64 + inner;
        const Point at = point(m, row, column);
        const u32 offset = staged_at(m, subtile, row, inner / 8) + inner % 8 * 2;
        const auto place = locate<T>(p, at);
        visit(offset, T::address(p, place), column < WARP_COLUMNS && contains(at) && T::contains(p, place));
      }
  }

  // Visits each 16x16 tile of a subtile, with the address that this lane gives to ldmatrix and stmatrix.
  template <class Visit> DEVICE void each_matrix_tile(int m, int subtile, Visit visit) const {
#pragma unroll
    for (int n = 0; n < smaller(4, WARP_COLUMNS / 16 - 4 * subtile); ++n)
      visit(n, staged_at(m, subtile, lane % 16, 2 * n + lane / 16));
  }

  // Loads two columns of a PER_COLUMN operand. Columns past N are clamped, as their outputs are not stored.
  template <class T> DEVICE Vec<typename T::Type, 2> column_pair(Index column) const {
    const auto at = [&](Index wanted, int width) { return Point{batch * LAYERS, 0, smaller<Index>(wanted, column_end - width), 0}; };
    if constexpr (IS_ODD) return {load<T, 1>(p, at(column, 1))[0], load<T, 1>(p, at(column + 1, 1))[0]};
    else return load<T, 2>(p, at(column, 2));
  }

  // Touches every 64 bytes of an input, which is contiguous either along the columns or along the rows.
  template <class T> DEVICE void prefetch() const {
    constexpr int RUN = 64 / sizeof(typename T::Type), DOWN = T::FOLLOWS_ROWS ? ceil_div(16, RUN) : 16;
    constexpr int ROW_STEP = T::FOLLOWS_ROWS ? RUN : 1, COLUMN_STEP = T::FOLLOWS_ROWS ? 1 : RUN;
    constexpr int ACROSS = ceil_div(WARP_COLUMNS, COLUMN_STEP);
#pragma unroll 1
    for (u32 i = lane; i < MMA_M * DOWN * ACROSS; i += 32) {
      const Point at = point(i / ACROSS / DOWN, i / ACROSS % DOWN * ROW_STEP, i % ACROSS * COLUMN_STEP);
      if (contains(at)) prefetch_to_l2(T::address(p, locate<T>(p, at)));
    }
  }

  DEVICE void fetch() {
    each_input([&]<class T>(T) {
#pragma unroll
      for (int subtile = 0; subtile < SUBTILES; ++subtile) {
        if constexpr (T::KIND == PER_COLUMN) {
          const auto pair = column_pair<T>(first_column + subtile * 64 + 2 * lane);
          memcpy(&columns[subtile][T::WORD], &pair, sizeof(pair));
        }
      }
      if constexpr (T::KIND == HOISTED) prefetch<T>();
      if constexpr (T::KIND == PER_ROW) {
#pragma unroll
        for (int i = 0; i < 2 * MMA_M; ++i) {
          const Point at = point(i / 2, i % 2 * 8 + lane / 4, 0);
          const auto value = load<T, 1>(p, at, at[ROW] < row_end);
          memcpy(&rows[i / 2][i % 2][T::WORD], &value, sizeof(value));
        }
      }
    });
#pragma unroll
    for (int turn = 0; STAGED_INPUTS && turn < TURNS; ++turn) {
      if (turn < INPUT_BUFFERS) stage(turn);
      else each_input_vector(turn, [](auto, u32, const void* from, bool is_inside) { if (is_inside) prefetch_to_l2(from); });
    }
  }

  template <class Visit> DEVICE void each_input_vector(int turn, Visit visit) const {
    each_input([&]<class T>(T input) {
      if constexpr (T::KIND == STAGED)
        each_vector<T>(turn % MMA_M, turn / MMA_M, [&](u32 offset, const void* from, bool is_inside) {
          visit(input, offset + T::SLOT * INPUT_BYTES, from, is_inside);
        });
    });
  }

  // Starts the copies of one turn's inputs, as one group. A turn past the last is an empty group.
  DEVICE void stage(int turn) const {
    if (turn < TURNS)
      each_input_vector(turn, []<class T>(T, u32 to, const void* from, bool is_inside) {
        if constexpr (T::VECTOR > 1) copy_async<2 * T::VECTOR>(to, from, is_inside);
        else write(shared(to), read_if<u16, 1>(from, is_inside));  // too narrow for cp.async
      });
    commit_copies();
  }

  DEVICE void finish(const Accumulator (&acc)[MMA_M][PARTS * WARP_COLUMNS / 2]) const {
    if (STAGED_INPUTS && !HAS_RING) await_copies<0>(), sync_warp();
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES; ++subtile) {
      Vec<Totals, 2> totals[8];
#pragma unroll
      for (int m = 0; m < MMA_M; ++m) {
        if (HAS_RING) await_copies<INPUT_BUFFERS - 1>(), sync_warp();
        // This branch also keeps ptxas from interleaving the MMA tiles until it runs out of registers.
        if (point(m, 0, 0)[ROW] < row_end) finish_subtile(m, subtile, acc[m], totals);
        if (HAS_RING) sync_warp(), stage(subtile * MMA_M + m + INPUT_BUFFERS);
      }
      if (HAS_TOTALS) store_partials(subtile, totals);
    }
    sync_warp();
  }

  DEVICE void finish_subtile(int m, int subtile, const Accumulator* acc, Vec<Totals, 2> (&totals)[8]) const {
    StagedFragment staged[4];
    load_staged(m, subtile, staged);
    HoistedWords hoisted[8][2];
    ColumnWords own;
    const int fragments = smaller(8, WARP_COLUMNS / 8 - 8 * subtile);
    const auto site = [&](int n8, int half) {
      const int row = lane / 4 + half * 8, column = subtile * 64 + n8 * 8 + lane % 4 * 2;
      const Point at = point(m, row, column), next = point(m, row, column + 1);
      return Fragment{{p, at, contains(at)}, {p, next, contains(next)}, own, rows[m][half], hoisted[n8][half],
                      staged[n8 / 2], n8 % 2 * 2 + half, totals[n8]};
    };
#pragma unroll
    for (int n8 = 0; n8 < fragments; ++n8) {
#pragma unroll
      for (int ahead = 0; HOISTED_WORDS && ahead < HOISTED_FRAGMENTS; ++ahead)
        if (n8 % HOISTED_FRAGMENTS == 0 && n8 + ahead < fragments) site(n8 + ahead, 0).hoist(), site(n8 + ahead, 1).hoist();
#pragma unroll
      for (int word = 0; word < COLUMN_WORDS; ++word) own[word] = shuffle(columns[subtile][word], n8 * 4 + lane % 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto sums = [&](int part) { return pair_of(acc, part, subtile * 64 + n8 * 8, half); };
        epilogue(site(n8, half), sums(0), sums(1), sums(2));
      }
    }
    each_output([&]<class T>(T) {
      if constexpr (T::KIND == STAGED || T::KIND == POOLED)
        each_matrix_tile(m, subtile, [&](int n, u32 address) { store_matrices(address, staged[n][T::SLOT]); });
      if constexpr (T::KIND == STAGED) store_staged<T>(m, subtile);
      if constexpr (T::KIND == POOLED) pool_staged<T>(m, subtile);
    });
  }

  // A lane's two sums of one part, in a half of the fragment that starts at this column.
  DEVICE static Vec<Accumulator, 2> pair_of(const Accumulator* acc, int part, int column, int half) {
    const int run = column / PART_RUN * PARTS + part % PARTS;
    const Accumulator* pair = acc + (run * PART_RUN + column % PART_RUN) / 2 + 2 * half;
    return {pair[0], pair[1]};
  }

  // A butterfly reduction: each step halves a lane's columns, until it has two, reduced over all the warp's rows.
  DEVICE void store_partials(int subtile, Vec<Totals, 2> (&totals)[8]) const {
#pragma unroll
    for (int step = 0; step < 3; ++step)
#pragma unroll
      for (int i = 0; i < 8; ++i) {  // constant bounds let both loops unroll, which keeps the totals in registers
        const int half = 4 >> step;
        if (i >= 2 * half) continue;
        Totals kept = totals[i / 2][i % 2], sent = totals[i / 2 + half][i % 2];
        if (lane & 4 * half) kept = sent, sent = totals[i / 2][i % 2];
        totals[i / 2][i % 2] = kept.with(shuffle_state(sent, lane ^ 4 * half));
      }
    const Index part = first_row / (MMA_M * MMA_M_STRIDE) * (MMA_M_STRIDE / 16) + first_row % MMA_M_STRIDE / 16;
    const int column = subtile * 64 + 2 * lane;
    const Point at{batch, part, first_column + column, 0};
    put_totals(Memory<2>{p, at, column < WARP_COLUMNS && at[COLUMN] < column_end}, totals[0]);
  }

  DEVICE void load_staged(int m, int subtile, StagedFragment (&staged)[4]) const {
    each_matrix_tile(m, subtile, [&](int n, u32 address) {
#pragma unroll
      for (int slot = 0; slot < STAGED_INPUTS; ++slot)
        staged[n][slot] = load_matrices<false>(address + slot * INPUT_BYTES);
    });
  }

  template <class T> DEVICE void pool_staged(int m, int subtile) const {
    if (!T::BY_WARP || (m + 1) % LAYERS) return;
    const Point first{batch, quotient(point(m, 0, 0)[ROW], T::STEP), first_column + subtile * 64, 0};
    sync_warp();
    T::template pool<32>(p, lane, staging, first, quotient(row_end, T::STEP), smaller(64, WARP_COLUMNS - subtile * 64));
    sync_warp();
  }

  template <class T> DEVICE void store_staged(int m, int subtile) const {
    sync_warp();
    each_vector<T>(m, subtile, [](u32 from, void* to, bool is_inside) {
      const auto vector = read<Bits<2 * T::VECTOR>>(shared(from));
      if constexpr (T::VECTOR == 8) write_if(to, vector, is_inside);
      else if (is_inside) write(to, vector);
    });
    if (!STAGED_INPUTS || T::SLOT + 1 < STAGED_OUTPUTS) sync_warp();  // the buffer is used again
  }
};
