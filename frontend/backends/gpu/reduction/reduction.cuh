// Row reductions with the pointwise work around them: reductions, softmax and the norms.
//
// A row group is the threads that reduce one row: ROW_THREADS in each of ROW_BLOCKS blocks. Those blocks are a cluster,
// or part of a COOPERATIVE grid. A block holds GROUPS row groups, whose rows make a tile. Adjacent threads access
// adjacent memory: if the data are K_CONTIGUOUS a thread has one row, and otherwise its vectors span THREAD_ROWS rows.
//
// Phases, for each tile (a PERSISTENT block takes several):
//   1. Sweep along the row in chunks of ITEMS vectors per thread, folding the elements into per-thread partial results.
//      The row is read once if it is RESIDENT in registers or staged in shared memory, and else once per sweep. If only
//      a RING of so many chunks is staged, later sweeps read the others again.
//   2. All-reduce the partial results: by shuffles, through shared memory, then across the blocks.
//   3. Compute the per-row values, and repeat from 1 for reductions that depend on them. The last sweep stores.
// Column reductions, across the rows, accumulate over all tiles and are stored at the end for another kernel to finish.
//
// Shared memory: two merge buffers of BUFFER_BYTES, then either the space for merging column reductions (up to
// FIXED_BYTES), or CHUNK_BYTES for each staged chunk.
//
// Expects from kernel.py, besides the constants above:
//   THREADS, BLOCKS_PER_SM, WIDTH    the launch bounds, and the elements in a vector
//   UNALIGNED, START_ALIGNMENT       whether and where a sweep starts before its row; see unaligned.py
//   misalignment(), is_near_end()    likewise
//   STAGED_BYTES, SCRATCH_WORDS      bytes staged per element; words of global scratch per row group and block
//   BACKWARDS, MAY_UPDATE_ROWS       whether the chunks go last to first; whether a per-row output may alias an input
//   STREAMED, WAVE                   the full-size operands, and the blocks that the GPU holds at once
//   p.rows, p.k, p.tiles, p.chunks, p.splits
//   compute(group), put_totals()     the sweeps, and the store of column reductions
//   a struct for each operand (see access.cuh), with PER_ROW, IS_REALIGNED and STAGED_AFTER
#pragma once

constexpr int GROUPS = THREADS / ROW_THREADS, GROUP_SIZE = ROW_THREADS * ROW_BLOCKS;
constexpr int CLUSTER = COOPERATIVE ? 1 : ROW_BLOCKS;
constexpr int THREAD_ROWS = K_CONTIGUOUS ? 1 : WIDTH, STEP = WIDTH / THREAD_ROWS, CHUNK = GROUP_SIZE * ITEMS * STEP;
// The cp.async groups that may be pending in the first sweep.
constexpr int CHUNKS_IN_FLIGHT = smaller(ceil_div(COOPERATIVE ? 12 : 16, ITEMS), RING ? RING - 1 : 16);
constexpr int MBARRIER = BUFFER_BYTES - 8;  // its offset in each merge buffer

static_assert(THREADS % 32 == 0 && THREADS % ROW_THREADS == 0 && (ROW_THREADS & (ROW_THREADS - 1)) == 0);
static_assert(CLUSTER == 1 || (K_CONTIGUOUS && GROUPS == 1), "a cluster reduces one row at a time");
static_assert(K_CONTIGUOUS || !UNALIGNED);
static_assert((BUFFER_BYTES & (BUFFER_BYTES - 1)) == 0, "XOR switches between the merge buffers");
static_assert(2 * BUFFER_BYTES <= FIXED_BYTES);
static_assert(!COOPERATIVE || 4 * THREAD_ROWS * THREADS <= BUFFER_BYTES, "`transposed` overruns its buffer");

// All-reduces the states of COUNT threads that lie SPACING apart, in each of RANKS blocks of a cluster. Every thread
// gets the same bits. `buffer` is the offset of CAPACITY bytes of shared memory.
template <int SPACING, int COUNT, int RANKS, int CAPACITY = BUFFER_BYTES, class State, int N>
DEVICE void merge(Vec<State, N>& states, u32 buffer, u32 earlier_uses = 0) {
  constexpr int LANES = SPACING < 32 ? smaller(COUNT, 32 / SPACING) : 1, WARPS = COUNT / LANES;
  const int thread = thread_index(), rank = u32(thread) / SPACING % COUNT, lane = thread % 32;
  const auto within_warp = [&](int lanes) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int bit = 1; bit < lanes; bit *= 2)
        states[i] = states[i].with(shuffle_state(states[i], lane ^ bit * SPACING));
      if (LANES > 1) states[i] = shuffle_state(states[i], lane - rank % LANES * SPACING);
    }
  };
  within_warp(LANES);
  if constexpr (WARPS * RANKS > 1) {
    // Each block has a cell for each warp of each merge. The words are interleaved to avoid bank conflicts.
    constexpr int MERGES = THREADS / COUNT, WORDS = sizeof(states) / 4, WORD_BYTES = 4 * MERGES * WARPS * RANKS;
    static_assert(WORDS * WORD_BYTES <= (RANKS > 1 ? MBARRIER : CAPACITY), "the partial results overrun their buffer");
    const u32 first = buffer + 4 * (u32(thread) / (SPACING * COUNT) * SPACING + u32(thread) % SPACING);
    auto words = reinterpret<Vec<u32, WORDS>>(states);
    const u32 mine = first + 4 * MERGES * (u32(block_index()) % RANKS * WARPS + rank / LANES);
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      if (const u32 to = mine + word * WORD_BYTES; rank % LANES < RANKS)
        RANKS > 1 ? store_dsmem(rank % LANES, buffer + MBARRIER, to, words[word]) : write(shared(to), words[word]);
    RANKS > 1 ? await_dsmem_barrier(buffer + MBARRIER, earlier_uses, WORDS * WORD_BYTES) : sync_block();

    constexpr int READERS = smaller(LANES, WARPS * RANKS);
#pragma unroll
    for (int step = 0; step < WARPS * RANKS; step += READERS) {
      const u32 from = first + 4 * MERGES * (step + rank % READERS);
#pragma unroll
      for (int word = 0; word < WORDS; ++word) words[word] = read<u32>(shared(from + word * WORD_BYTES));
      const auto others = reinterpret<Vec<State, N>>(words);
#pragma unroll
      for (int i = 0; i < N; ++i) states[i] = step ? states[i].with(others[i]) : others[i];
    }
    within_warp(READERS);
  }
}

// Nonzero for each word of a state that holds a count. The compiler folds it.
template <class State> DEVICE auto counting_words() {
  Vec<u32, sizeof(State) / 4> none{}, all;
#pragma unroll
  for (u32& word : all.items) word = 0x3F800000;
  auto marked = reinterpret<State>(none);
  marked.count_like(reinterpret<State>(all));
  return reinterpret<decltype(none)>(marked);
}

// A thread's registers for one chunk of an operand, or for its rows' values of a PER_ROW operand.
template <class T> struct Fragment {
  using Tensor = T;
  Vec<Vec<typename T::Type, T::PER_ROW ? THREAD_ROWS : WIDTH>, T::PER_ROW ? 1 : ITEMS> items, next;
};

template <class State> using ColumnPartials = Vec<Vec<State, WIDTH>, ITEMS>;

// The position of one vector of a sweep, with its loads, stores and folds.
struct Site : Memory<WIDTH> {
  int item;
  Index misalignment;  // of the row, modulo WIDTH

  DEVICE bool hangs_over() const { return UNALIGNED && (at[K] < 0 || at[K] + WIDTH > p.k); }

  template <class T> DEVICE auto get() const {
    if constexpr (!UNALIGNED) return Memory::get<T>();
    else if constexpr (T::IS_REALIGNED) return load<T, WIDTH>(p, {0, misalignment, 0, at[K] + misalignment}, is_wanted);
    else return read_if<typename T::Type, WIDTH>(T::address(p, locate<T>(p, at)), is_wanted);
  }

  // Loads element by element, for a row whose last vector would reach past the end of the tensor's memory.
  template <class T> DEVICE auto get_one_by_one() const {
    Vec<typename T::Type, WIDTH> values{};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      if (is_wanted && at[K] + i < p.k) values[i] = T::address(p, locate<T>(p, at))[i];
    auto bits = reinterpret<Bits<sizeof(values)>>(values);
    return kept_packed<typename T::Type>(bits);
  }

  template <class T> DEVICE void copy_to(u32 offset) const {
    copy_async<sizeof(typename T::Type) * WIDTH>(offset, T::address(p, locate<T>(p, at)), is_wanted);
  }

  template <class T> DEVICE void put(const Vec<typename T::Type, WIDTH>& values) const {
    if constexpr (!UNALIGNED && COOPERATIVE && (PERSISTENT || RING) && sizeof(values) == 16 && T::VECTOR >= WIDTH) {
      // The result exceeds L2 anyway. If it stayed there, it would be written back while the next tile loads.
      if (is_wanted) write_once(T::address(p, locate<T>(p, at)), reinterpret<Bits<16>>(values));
    } else if constexpr (!UNALIGNED) {
      Memory::put<T>(values);
    } else if (auto* address = T::address(p, locate<T>(p, at)); is_wanted) {
      auto bits = reinterpret<Bits<sizeof(values)>>(values);
      const auto packed = kept_packed<typename T::Type>(bits);
      if (!hangs_over()) return write(address, packed);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (within(at[K] + i, p.k)) write(address + i, packed[i]);
    }
  }

  template <class State> DEVICE void fold(Vec<State, THREAD_ROWS>& partials, Vec<State, WIDTH> terms) const {
    if (UNALIGNED && !is_wanted) return;
    if (hangs_over()) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (within(at[K] + i, p.k)) partials[0] = partials[0].with(terms[i]);
      return;
    }
#pragma unroll
    for (int half = WIDTH / 2; half >= THREAD_ROWS; half /= 2)
#pragma unroll
      for (int i = 0; i < half; ++i) terms[i] = terms[i].with(terms[i + half]);
    if (is_wanted)
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i) partials[i] = partials[i].with(terms[i]);
    // The counts of a thread's rows are equal. Copying them shows the compiler that, so the rows share their divisions.
#pragma unroll
    for (int i = 1; i < THREAD_ROWS; ++i) partials[i].count_like(partials[0]);
  }

  template <class State>
  DEVICE void fold_columns(ColumnPartials<State>& partials, const Vec<State, WIDTH>& terms) const {
    if (is_wanted)
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) partials[item][i] = partials[item][i].with(terms[i]);
  }
};

struct RowGroup {
  const Params& p;
  int group_index, group_rank;
  Index tile, split;             // a tile is GROUPS * THREAD_ROWS rows; the splits share out a row's chunks
  u32 buffer = 0, scratch_half = 0;  // both are double-buffered, so that one barrier per merge is enough
  u32 merges = 0;

  DEVICE RowGroup(const Params& p) : p(p) {
    const u32 thread = thread_index(), block = block_index();
    group_index = K_CONTIGUOUS ? thread / ROW_THREADS : thread % GROUPS;
    group_rank = block % ROW_BLOCKS * ROW_THREADS + (K_CONTIGUOUS ? thread % ROW_THREADS : thread / GROUPS);
    split = block / ROW_BLOCKS, tile = take(split, p.tiles);
  }

  DEVICE Index block_groups() const { return u32(block_count()) / ROW_BLOCKS; }
  DEVICE Index row(Index tile) const { return (tile * GROUPS + group_index) * THREAD_ROWS; }

  // A BACKWARDS sweep starts at the row's end, which the previous kernel left in L2, and leaves the start for the next.
  // A split of a short row may have no chunk, and then gets one beyond the end.
  DEVICE Index chunk_at(Index step) const { return BACKWARDS && step < p.chunks ? p.chunks - 1 - step : step; }

  DEVICE Site site(Index tile, Index chunk, int item) const {
    const Index before = misalignment(p, row(tile));
    const Point at{0, row(tile), 0, chunk * CHUNK + (item * GROUP_SIZE + group_rank) * STEP - before};
    const bool has_begun = START_ALIGNMENT == WIDTH || at[K] > -WIDTH;
    return {{p, at, is_before_end(at) && has_begun}, item, Index(u32(before) % WIDTH)};
  }

  DEVICE bool is_before_end(const Point& at) const { return at[ROW] < p.rows && at[K] < p.k; }

  // The offset of a staged vector. A thread reads only what it staged itself, so staging needs no barrier.
  template <class T> DEVICE u32 staged(Index chunk, int item) const {
    static_assert(T::STAGED_AFTER + int(sizeof(typename T::Type)) <= STAGED_BYTES);
    static_assert(T::STAGED_AFTER < 0 || ITEMS * STAGED_BYTES * THREADS * WIDTH <= CHUNK_BYTES,
                  "a chunk overruns its stage");
    if constexpr (RING > 0) chunk = u32(chunk) % (RING ? RING : 1);  // NVRTC would warn of a zero even here
    const u32 before = (u32(chunk) * ITEMS + item) * STAGED_BYTES + T::STAGED_AFTER;
    return 2 * BUFFER_BYTES + (before * THREADS + thread_index() * sizeof(typename T::Type)) * WIDTH;
  }

  template <class... T> DEVICE void stage(Index chunk) const {
    if (is_before_end(site(tile, chunk, 0).at)) {
      if (is_near_end(p, row(tile)))
#pragma unroll 1
        for (int item = 0; item < ITEMS; ++item)
          (write(shared(staged<T>(chunk, item)), site(tile, chunk, item).template get_one_by_one<T>()), ...);
      else
#pragma unroll
        for (int item = 0; item < ITEMS; ++item)
          (site(tile, chunk, item).template copy_to<T>(staged<T>(chunk, item)), ...);
    }
    commit_copies();
  }

  // Prefetches a chunk of a later tile into L2.
  template <class T> DEVICE void prefetch(Index tiles_ahead, Index chunk) const {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      if (const Site later = site(tile + tiles_ahead, chunk, item); later.is_wanted && !T::PER_ROW)
        prefetch_to_l2(T::address(p, locate<T>(p, later.at)));
  }

  // Memory would idle while the previous kernel ends. L2 is coherent, so a prefetch is safe even if that kernel writes.
  template <class... T> DEVICE void prefetch_start() const {
    if (block_index() < WAVE) (prefetch<T>(0, chunk_at(RESIDENT ? 0 : split)), ...);
    // A RESIDENT row's block loads nothing while it computes, so it also asks for the rows of one half a wave later.
    constexpr int AHEAD = ceil_div(WAVE, 2 * ROW_BLOCKS);
    if (RESIDENT && !PERSISTENT && tile + AHEAD < p.tiles) (prefetch<T>(AHEAD, 0), ...);
  }

  template <class T> DEVICE void fetch(auto& items, Index tile, Index chunk) const {
    if constexpr (T::PER_ROW) {
      items[0] = load<T, THREAD_ROWS>(p, {0, row(tile), 0, 0}, row(tile) < p.rows);
    } else if (T::STAGED_AFTER < 0 && !T::IS_REALIGNED && is_near_end(p, row(tile))) {
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) items[item] = site(tile, chunk, item).template get_one_by_one<T>();
    } else {
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        if constexpr (T::STAGED_AFTER < 0) items[item] = site(tile, chunk, item).template get<T>();
        else items[item] = read_if<typename T::Type, WIDTH>(shared(staged<T>(chunk, item)), true);
      }
    }
  }

  // Runs `work` for each tile. A PERSISTENT block loads the next tile while it works on the current one.
  template <class Work, class... Resident> DEVICE void each_tile(Work work, Resident&... resident) {
    (fetch<typename Resident::Tensor>(resident.next, tile, 0), ...);
#pragma unroll 1
    do {
      ((resident.items = resident.next), ...);
      if (PERSISTENT) (fetch<typename Resident::Tensor>(resident.next, tile + block_groups(), 0), ...);
      if (PERSISTENT) (prefetch<typename Resident::Tensor>(2 * block_groups(), 0), ...);
      work();
    } while (PERSISTENT && (tile += block_groups()) < p.tiles);
  }

  // A later sweep through a RING turns round, to start with the chunks that are still staged. As each is used, the chunk
  // that it once replaced takes its place again; the first of those are still in L2.
  template <bool IS_BACKWARDS, class... Staging, class Visit, class... Fresh>
  DEVICE void sweep_again(Visit visit, Fresh&... fresh) const {
#pragma unroll 1
    for (Index step = 0; step < p.chunks; ++step) {
      const Index chunk = IS_BACKWARDS ? p.chunks - 1 - step : step;
      await_copies<RING - 1>();
      (fetch<typename Fresh::Tensor>(fresh.items, tile, chunk), ...);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) visit(site(tile, chunk, item));
      stage<Staging...>(step + RING >= p.chunks ? p.chunks : IS_BACKWARDS ? chunk - RING : chunk + RING);
    }
  }

  // Visits each of the thread's vectors in a row. The first sweep stages the operands `Staging` ahead of their use.
  template <int SWEEP, class... Staging, class Visit, class... Fresh> DEVICE void sweep(Visit visit, Fresh&... fresh) const {
    if constexpr (RING && SWEEP > 0) return sweep_again<SWEEP % 2, Staging...>(visit, fresh...);
    constexpr bool STAGES = sizeof...(Staging) && SWEEP == 0;
#pragma unroll 1
    for (int chunk = 0; STAGES && chunk < CHUNKS_IN_FLIGHT; ++chunk) stage<Staging...>(chunk);
    Index step = RESIDENT ? 0 : split;
#pragma unroll 1
    do {
      const Index chunk = chunk_at(step);
      if (!RESIDENT && !BACKWARDS && !is_before_end(site(tile, chunk, 0).at)) break;
      if (STAGES) stage<Staging...>(chunk + CHUNKS_IN_FLIGHT), await_copies<CHUNKS_IN_FLIGHT>();
      (fetch<typename Fresh::Tensor>(fresh.items, tile, chunk), ...);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) visit(site(tile, chunk, item));
    } while (!RESIDENT && (step += p.splits) < p.chunks);
    // Prefetching the next tile's first chunks keeps DRAM busy during the merge. Prefetching more was slower.
#pragma unroll 1
    for (int chunk = 0; STAGES && PERSISTENT && chunk < CHUNKS_IN_FLIGHT; ++chunk)
      (prefetch<Staging>(block_groups(), chunk), ...);
  }

  template <class State> DEVICE void all_reduce(Vec<State, THREAD_ROWS>& partials) {
    // A row's result may overwrite its operand, and the mbarrier does not ensure that every block has read that.
    if (CLUSTER > 1 && MAY_UPDATE_ROWS && merges == 0) sync_cluster();
    merge<K_CONTIGUOUS ? 1 : GROUPS, ROW_THREADS, CLUSTER>(partials, buffer, merges++ / 2);
    buffer ^= BUFFER_BYTES;
  }

  // Transposes the states of THREAD_ROWS adjacent threads of a row group: the i-th thread gets everyone's i-th state.
  template <class State> DEVICE Vec<State, THREAD_ROWS> transposed(const Vec<State, THREAD_ROWS>& partials) {
    constexpr int WORDS = sizeof(State) / 4;
    auto words = reinterpret<Vec<Vec<u32, WORDS>, THREAD_ROWS>>(partials);
    const u32 thread = thread_index(), own_row = thread / GROUPS % THREAD_ROWS;
    // Each line is rotated to avoid bank conflicts.
    const auto cell = [&](u32 line, u32 from) {
      return shared(buffer + 4 * (line * THREADS + (from + line * GROUPS) % THREADS));
    };
#pragma unroll
    for (int word = 0; word < WORDS && THREAD_ROWS > 1; ++word, buffer ^= BUFFER_BYTES) {
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i) write(cell(i, thread), words[i][word]);
      sync_block();
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i) words[i][word] = read<u32>(cell(own_row, thread + (i - own_row) * GROUPS));
    }
    return reinterpret<Vec<State, THREAD_ROWS>>(words);
  }

  // As `all_reduce`, for a COOPERATIVE grid: the blocks exchange partial results through global scratch. DRAM idles
  // meanwhile, so to keep it short each thread merges only one of its rows, with its PEERS.
  template <class State> DEVICE void all_reduce_grid(Vec<State, THREAD_ROWS>& partials, u32* scratch) {
    constexpr int WORDS = sizeof(State) / 4, ROWS = GROUPS * THREAD_ROWS;
    constexpr int PEERS = ROW_THREADS / THREAD_ROWS, CELLS = ROW_BLOCKS * ROWS;
    static_assert(WORDS * THREAD_ROWS <= SCRATCH_WORDS, "the partial results overrun the scratch");
    const u32 block_group = u32(block_index()) / ROW_BLOCKS;
    const u32 rank = u32(group_rank) % ROW_THREADS, peer = rank / THREAD_ROWS;
    u32* const first_cells = scratch + (2 * block_group + scratch_half) * SCRATCH_WORDS * ROW_BLOCKS * GROUPS;
    u32* const cells = first_cells + rank % THREAD_ROWS * GROUPS + group_index;
    // Every block reads all the cells, so L2 bounds the exchange. Adjacent rows have equal counts, and read the first's.
    const auto is_count = K_CONTIGUOUS ? Vec<u32, WORDS>{} : counting_words<State>();
    const auto with_peers = [&](Vec<State, 1> partial) {
      merge<K_CONTIGUOUS ? 1 : ROWS, PEERS, 1>(partial, buffer);
      buffer ^= BUFFER_BYTES;
      return partial[0];
    };

    partials = transposed(partials);
#pragma unroll
    for (int i = 1; i < THREAD_ROWS; ++i) partials[0] = partials[0].with(partials[i]);
    auto words = reinterpret<Vec<u32, WORDS>>(with_peers({partials[0]}));
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      if (peer == 0) cells[word * CELLS + group_rank / ROW_THREADS * ROWS] = words[word];
    sync_grid();
    scratch_half ^= 1;

    State partial;
#pragma unroll
    for (int first = 0; first < ROW_BLOCKS; first += PEERS)
      if (first + peer < ROW_BLOCKS) {
#pragma unroll
        for (int word = 0; word < WORDS; ++word) words[word] = (is_count[word] ? first_cells : cells)[word * CELLS + (first + peer) * ROWS];
        partial = partial.with(reinterpret<State>(words));
      }
    partial = with_peers({partial});
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) partials[i] = partial;
    partials = transposed(partials);
  }

  // Stores a per-row result.
  template <class T> DEVICE void put(const Vec<typename T::Type, THREAD_ROWS>& values) const {
    store<T>(p, {split, row(tile), 0, 0}, values, group_rank == 0 && row(tile) < p.rows);
  }

  // Merges the column reductions of the block's row groups, and stores them as one partial result.
  template <class State> DEVICE void put_columns(ColumnPartials<State>& partials) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      sync_block();
      merge<ROW_THREADS, GROUPS, 1, FIXED_BYTES - 2 * BUFFER_BYTES>(partials[item], 2 * BUFFER_BYTES);
      const Point at{Index(u32(block_index()) / ROW_BLOCKS), 0, 0, (item * GROUP_SIZE + group_rank) * STEP};
      put_totals(Memory<WIDTH>{p, at, group_index == 0 && at[K] < p.k}, partials[item]);
    }
  }
};

KERNEL(THREADS, BLOCKS_PER_SM) {
  RowGroup group(p);
  if (!PERSISTENT && group.split >= p.splits) return;  // a spare block of a shared launch
  if (CLUSTER > 1 && thread_index() == 0) init_dsmem_barrier(MBARRIER), init_dsmem_barrier(BUFFER_BYTES + MBARRIER);
  if (CLUSTER > 1) join_cluster();
  if (!COOPERATIVE) group.prefetch_start<STREAMED>();
  await_previous_kernel();
  compute<Fragment, ColumnPartials, THREAD_ROWS>(group);
}
