// dQ in the transposed backward pass, which then does all five GEMMs.
//
// Every job that takes a step has a term dS K of that step's tile of dQ. The jobs add their terms in the order of their
// keys, each waiting for its turn, so the sum has the same bits in every run. The first stores its term to a FLOAT
// buffer, the next ones add to that by TMA, and the last loads the sum, adds its own term and stores the result.
//
// A job waits only for jobs with lower numbers. Blocks claim jobs in that order, so the lowest unfinished one always
// runs, however few blocks are resident.
//
// A tile is two pieces of 64 queries by DQ_COLUMNS, each computed by one consumer warpgroup. It keeps the
// accumulators' layout until it is complete. Two producer warps move the tiles of alternate steps, as passing on a turn
// takes about as long as a step. They share one buffer, with a pair of DQ_TILES' mbarriers for each.
//
// Expects from fused.py: Dq, p.sums, p.query_heads, p.query_tiles, and the instruction behind `second_wgmma`. Each
// tile's turn follows the job counter, and starts at 0.
#pragma once

static_assert(IS_TRANSPOSED && IS_DYNAMIC && STEP_ALIGNMENT == TILE_COLUMNS);

constexpr int DQ_PARTS = TILE_ROWS / TILE_COLUMNS;
constexpr u32 DQ_BYTES = OPERAND_BYTES[DQ_TILES];

// What a producer warp tells the consumers as it hands them the buffer.
struct DqOrder { int is_last, has_sum, row, head; };

// A consumer's part in one step: it computes the previous step's term, and shares this one's dS.
struct DqTerm {
  Mainloop& mainloop;
  float term[DQ_COLUMNS / 2];
  int is_last;  // whether that is its tile's last

  DEVICE DqTerm(Mainloop& mainloop) : mainloop(mainloop) {}

  DEVICE u32 step() const { return mainloop.uses[STREAMED0]; }
  DEVICE int piece() const { return u32(mainloop.warp) / 4; }
  DEVICE int part() const { return DQ_PARTS > 1 ? piece() : 0; }
  DEVICE int first_query() const { return DQ_PARTS > 1 ? 0 : 64 * piece(); }

  // dQ sums over the keys of all warps, so dS' goes through shared memory. Its stage is free, as every warp has shared
  // the step before, and so is done with the one before that.
  DEVICE void store_ds(const OperandA& ds) const {
    const u32 lane = opaque(thread_index()) % 32, tile = Pipeline<DS_TILES>{step()}.stage();
#pragma unroll
    for (int i = 0; i < TILE_COLUMNS / 16; ++i)
      store_matrices(tile + tile_offset<TILE_ROWS>(mainloop.warp * 16 + lane % 16, lane / 16 * 8, 16 * i), ds[i]);
  }

  DEVICE void share_ds() const { fence_proxy_async(), Pipeline<DS_TILES>{step()}.commit(); }

  // Starts the GEMM for the previous step's term. Unless that `is_due` its result is unused, but ptxas would serialize
  // all wgmmas if one were conditional.
  DEVICE void start(u32 resident, bool is_due) {
    using L = SharedOperand<COLUMN>;
    const Pipeline<DS_TILES> pipeline{step() - 1};
    const u32 ds = pipeline.stage() + tile_offset<TILE_ROWS>(0, 0, first_query());
    const u32 keys = resident - piece() * 64 * 128 + part() * tile_offset<TILE_ROWS>(0, 0, DQ_COLUMNS);
    if (is_due) mbarrier_wait(pipeline.full(), pipeline.phase());
    if (MUST_INITIALIZE_ACCUMULATORS) clear(term);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < TILE_ROWS; k += 16)
      second_wgmma<L, L>(term, L::descriptor<TILE_ROWS>(ds, k, 0), L::descriptor<TILE_ROWS>(keys, k, 0), k);
    wgmma_commit();
  }

  template <int PENDING> DEVICE void await() { mainloop.await<PENDING>(term); }

  // Waits for the buffer.
  DEVICE void take() {
    const Pipeline<DQ_TILES> pipeline{step() - 1};
    mbarrier_wait(pipeline.full(), pipeline.phase());
    is_last = read<int>(shared(DQ_ORDER));
  }

  DEVICE void put(const Params& p, const Job& job) {
    char* const own = shared(START<DQ_TILES> + (opaque(thread_index()) - 128) * 16);
    constexpr int STRIDE = 128 * CONSUMERS * 16;
    if (ballot(is_last)) {
      const auto order = read<DqOrder>(shared(DQ_ORDER));
      if (order.has_sum)
#pragma unroll
        for (int i = 0; i < DQ_COLUMNS / 2; ++i) term[i] += read<Vec<float, 4>>(own + i / 4 * STRIDE)[i % 4];
      put_rows<Dq, DQ_COLUMNS>(p, {job.batch, order.head, order.row + first_query(), 0, part()}, mainloop.warp % 4u, term,
                               gradient_factors(p), mainloop.staging());
    } else {
#pragma unroll
      for (int i = 0; i < DQ_COLUMNS / 2; i += 4)
        write(own + i / 4 * STRIDE, Vec<float, 4>{term[i], term[i + 1], term[i + 2], term[i + 3]});
    }
  }

  DEVICE void release() const {
    fence_proxy_async(), sync_warp();
    if (thread_index() % 32 == 0) mbarrier_arrive(Pipeline<DQ_TILES>{step() - 1}.empty());
  }
};

// A producer warp's part, for the steps of one parity. A tile's turn holds the end of the keys whose terms it has. All
// lanes wait, as a warp that stays converged keeps its state in uniform registers.
DEVICE void sum_dq(const Params& p, u32 parity) {
  const bool is_leader = thread_index() % 32 == 0;
  Pipeline<DQ_TILES> pipeline;
  for (Job job; job.next(p);) do {
    if (pipeline.uses % 2 != parity) continue;
    const int before = job.distance_to_sharer(p, -1), head = job.head + job.serial_head;
    const bool is_last = !job.distance_to_sharer(p, 1), loads = is_last && before;
    const u32 tile = (job.batch * p.query_heads + head) * p.query_tiles + u32(job.column) / TILE_COLUMNS;
    int* const turn = job_counter(p) + 1 + tile;
    float* const sum = p.sums + u64(tile) * (DQ_BYTES / 4);
    const auto await_turn = [&] { await_value(turn, job.row - (before - 1) * TILE_ROWS); };

    if (loads) await_turn();
    if (pipeline.uses) named_barrier_wait(BUFFER_BARRIERS + parity, 64);
    if (is_leader) write(shared(DQ_ORDER), DqOrder{is_last, loads, job.column, head});
    if (is_leader) mbarrier_arrive_expect_tx(pipeline.full(), loads ? DQ_BYTES : 0);
    if (is_leader && loads) bulk_load(START<DQ_TILES>, sum, DQ_BYTES, pipeline.full());
    sync_warp();
    if (before && !is_last) await_turn();
    mbarrier_wait(pipeline.empty(), pipeline.phase());
    if (is_leader && !is_last && before) bulk_add(sum, START<DQ_TILES>, DQ_BYTES);
    if (is_leader && !is_last && !before) bulk_store(sum, START<DQ_TILES>, DQ_BYTES);
    await_bulk_reads(), sync_warp();
    named_barrier_arrive(BUFFER_BARRIERS + 1 - parity, 64);
    await_bulk_stores();
    if (is_leader && !is_last) store_release(turn, job.row + TILE_ROWS);
    sync_warp();
  } while (++pipeline.uses, job.next_step(p));
  if (pipeline.uses && pipeline.uses % 2 == parity) named_barrier_wait(BUFFER_BARRIERS + parity, 64);
}
