#include <warplog_hopper.cuh>
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using Map = const CUtensorMap;
constexpr int TILE = 64 * CONSUMERS * CLUSTER;  // a cluster's queries
constexpr int STAGE_BYTES = 4 * KEYS * DIM;     // some keys, and the values of the keys before them
constexpr int TRAY_BYTES = 2 * 64 * DIM;        // a warpgroup's queries, or its results
constexpr int SHARED_BYTES = STAGES * (STAGE_BYTES + 16) + CONSUMERS * (TRAY_BYTES + 8);

DEVICE uint32_t pack(float low, float high) {
    half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<uint32_t&>(pair);
}
DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float row_sum(float x) {  // a row of an accumulator lies in four adjacent lanes
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}
DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// Stages in shared memory, which one thread fills by TMA and the consumer warpgroups read. The blocks of a cluster
// want the same tiles, so each fetches a share and multicasts it, and a stage is free when all have released it.
struct Ring {
    uint32_t base, barriers, stage = 0, parity = 0;

    DEVICE uint32_t full(int i) { return barriers + 16 * i; }
    DEVICE uint32_t empty(int i) { return full(i) + 8; }
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }

    // The producer's side.
    DEVICE void reserve() {
        mbarrier_wait(empty(stage), parity ^ 1);
        mbarrier_arrive_expect(full(stage), STAGE_BYTES);
    }
    DEVICE void load(int offset, Map& map, int column, int row, int head) {
        int share = blockIdx.x % CLUSTER * (KEYS / CLUSTER);
        uint32_t to = base + stage * STAGE_BYTES + offset + share * 128;
        if (CLUSTER == 1) tma_load(to, map, full(stage), column, row, head);
        else tma_load_multicast(to, map, full(stage), (1 << CLUSTER) - 1, column, row + share, head);
    }
    DEVICE void drain() {  // a block must outlive the last signal that its neighbour sends it
        for (int i = 0; i < STAGES; i++, advance()) mbarrier_wait(empty(stage), parity ^ 1);
    }

    // The consumers' side.
    DEVICE uint32_t acquire() {
        mbarrier_wait(full(stage), parity);
        return base + stage * STAGE_BYTES;
    }
    DEVICE void release() {
        if (threadIdx.x % 32 < CLUSTER) mbarrier_arrive_cluster(cluster_address(empty(stage), threadIdx.x % 32));
        advance();
    }
};

// 64 rows of shared memory, on which a porter warp brings a consumer its next queries, and takes its last results
// away. So a consumer never waits for global memory. TMA reads zeros outside a tensor, and writes nothing there.
struct Tray {
    uint32_t base, full, barrier, parity = 0;  // an mbarrier for the queries, and a named barrier for the results

    // The porter's side.
    DEVICE void bring(Map& q, int row, int head) {
        mbarrier_arrive_expect(full, TRAY_BYTES);
        UNROLL for (int i = 0; i < DIM / 64; i++) tma_load(base + i * 64 * 128, q, full, 64 * i, row, head);
    }
    DEVICE void await_results() { __syncwarp(), bar_sync(barrier, 128 + 32); }
    DEVICE void clear(Map& out, int row, int head) {
        UNROLL for (int i = 0; i < DIM / 64; i++) tma_store(base + i * 64 * 128, out, 64 * i, row, head);
        tma_store_commit();
        tma_store_wait<0>();
    }

    // The consumer's side. A warp touches only its own 16 rows.
    DEVICE uint32_t place(int i) {  // this lane's 16 bytes of columns 16 i to 16 i + 15, swizzled
        uint32_t lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
        return base + (i / 4 * 64 + row) * 128 + ((i % 4 * 2 + lane / 16) ^ lane % 8) * 16;
    }
    DEVICE void take(uint32_t* q) {
        mbarrier_wait(full, parity);
        parity ^= 1;
        UNROLL for (int i = 0; i < DIM / 16; i++) ldmatrix_x4(q + 4 * i, place(i));
    }
    DEVICE void put(const float* result, const float* factor) {
        UNROLL for (int i = 0; i < DIM / 16; i++, result += 8) {
            uint32_t pairs[4];
            UNROLL for (int j = 0; j < 4; j++)
                pairs[j] = pack(result[2 * j] * factor[j % 2], result[2 * j + 1] * factor[j % 2]);
            stmatrix_x4(place(i), pairs);
        }
    }
    DEVICE void hand_back() { fence_proxy_async_shared(), bar_arrive(barrier, 128 + 32); }
};

// The consumers use the tensor cores in turn, so that one's softmax runs beside another's products.
DEVICE void await_turn(int group) { bar_sync(1 + group, 256); }
DEVICE void pass_turn(int group) {
    bar_arrive(group == CONSUMERS - 1 ? 1 : 2 + group, 256);
}

// A warpgroup's 64 queries. A thread has two rows: element i of an accumulator is in row i / 2 % 2.
struct Attention {
    uint32_t q[DIM / 4], weights[KEYS / 4];
    float scores[KEYS / 2], result[DIM / 2], top[2], total[2];

    // One turn: the scores of the next keys, and the present weights times their values.
    DEVICE void start_products(Ring& ring, int group, bool accumulate, bool scores_apart) {
        uint32_t stage = ring.acquire();
        uint64_t k = wgmma_descriptor(stage), v = wgmma_descriptor(stage + KEYS * DIM * 2, KEYS * 128);
        await_turn(group);
        wgmma_fence();
        UNROLL for (int i = 0; i < DIM / 16; i++)
            wgmma<KEYS>(scores, q + 4 * i, k + i / 4 * KEYS * 8 + i % 4 * 2, i > 0);
        if (scores_apart) wgmma_commit();
        UNROLL for (int i = 0; i < KEYS / 16; i++)
            wgmma<DIM, half, true>(result, weights + 4 * i, v + i * 128, accumulate || i);
        wgmma_commit();
        pass_turn(group);
    }
    DEVICE void finish_products(Ring& ring) {
        wgmma_wait<0>();
        fence_registers(scores), fence_registers(result);
        ring.release();
    }
    DEVICE void exponentiate(float (&sums)[2]) {
        UNROLL for (int i = 0; i < KEYS / 4; i++) {
            float low = power_of_two(fmaf(scores[2 * i], SCALE, -top[i % 2]));
            float high = power_of_two(fmaf(scores[2 * i + 1], SCALE, -top[i % 2]));
            weights[i] = pack(low, high);
            sums[i % 2] = i < 2 ? low + high : sums[i % 2] + (low + high);
        }
    }
    DEVICE float largest(int row) {
        float most = fmaxf(scores[2 * row], scores[2 * row + 1]);
        UNROLL for (int i = 4 + 2 * row; i < KEYS / 2; i += 4) most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
        return row_max(most) * SCALE;
    }

    // The turn between two tiles: the old one's last values, and the new one's first keys. Those are the ragged block,
    // so that no other needs a mask.
    DEVICE void change_tile(Ring& ring, Tray& tray, int group, bool accumulate, int keys) {
        tray.take(q);
        start_products(ring, group, accumulate, true);
        float inverse[] = {__fdividef(1, row_sum(total[0])), __fdividef(1, row_sum(total[1]))};
        wgmma_wait<1>(), fence_registers(scores);  // the maximum is found while the last tile's last product runs
        top[0] = largest(0), top[1] = largest(1);  // ahead of the branch, or ptxas moves it after the next wait
        if (keys < KEYS) {
            keys -= threadIdx.x % 4 * 2;
            UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = i / 4 * 8 + i % 2 < keys ? scores[i] : -INFINITY;
            top[0] = largest(0), top[1] = largest(1);
        }
        finish_products(ring);
        tray.put(result, inverse);  // with no branch between them, this fills the gaps between the exponentials
        exponentiate(total);
        tray.hand_back();
    }
    DEVICE void next_block(Ring& ring, int group, bool accumulate) {
        start_products(ring, group, accumulate, false);
        finish_products(ring);
        float sums[2];
        exponentiate(sums);
        if (__builtin_expect(__any_sync(~0u, sums[0] + sums[1] > 32768.f), 0)) {  // a weight may not fit in float16
            UNROLL for (int row = 0; row < 2; row++) {
                float raised = fmaxf(top[row], largest(row)), shrink = power_of_two(top[row] - raised);
                top[row] = raised, total[row] *= shrink;
                UNROLL for (int i = 2 * row; i < DIM / 2; i += 4) result[i] *= shrink, result[i + 1] *= shrink;
            }
            exponentiate(sums);
        }
        total[0] += sums[0], total[1] += sums[1];
    }
};

__global__ __cluster_dims__(CLUSTER) __launch_bounds__(128 * (CONSUMERS + 1), 1) void
attend(__grid_constant__ Map q, __grid_constant__ Map k, __grid_constant__ Map v, __grid_constant__ Map out,
       int seq, int tiles) {
    extern __shared__ __align__(1024) char shared[];  // the stages, the trays, and then the mbarriers of each
    const uint32_t trays = smem_address(shared) + STAGES * STAGE_BYTES, barriers = trays + CONSUMERS * TRAY_BYTES;
    Ring ring = {smem_address(shared), barriers};
    auto tray_of = [&](uint32_t i) { return Tray{trays + i * TRAY_BYTES, ring.full(STAGES) + 8 * i, 8 + i}; };
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; i++)
            mbarrier_init(ring.full(i), 1), mbarrier_init(ring.empty(i), 4 * CONSUMERS * CLUSTER);
        for (int i = 0; i < CONSUMERS; i++) mbarrier_init(tray_of(i).full, 1);
        fence_mbarrier_init();
    }
    cluster_sync();

    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
    const int blocks = (seq + KEYS - 1) / KEYS, tiles_per_head = (seq + TILE - 1) / TILE;
    // There is one more change than there are tiles: the first has no results worth keeping, and the last no queries.
    const int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER, end = tiles + stride;
    if (group == CONSUMERS) {
        setmaxnreg_dec<40>();
        const bool leader = threadIdx.x % 32 == 0;
        if (warp % 4 < CONSUMERS) {  // a porter
            Tray tray = tray_of(warp % 4);
            const int offset = (blockIdx.x % CLUSTER * CONSUMERS + warp % 4) * 64;
            for (int tile = first, last = -1; tile < end; last = tile, tile += stride) {
                if (leader) tray.bring(q, tile % tiles_per_head * TILE + offset, tile / tiles_per_head);
                tray.await_results();
                if (leader && last >= 0) tray.clear(out, last % tiles_per_head * TILE + offset, last / tiles_per_head);
            }
        } else if (warp % 4 == CONSUMERS && leader) {  // the producer
            int last_head = 0, last_key = 0;
            auto fill = [&](int head, int key) {
                ring.reserve();
                UNROLL for (int i = 0; i < DIM / 64; i++) {
                    ring.load(i * KEYS * 128, k, 64 * i, key, head);
                    ring.load((DIM / 64 + i) * KEYS * 128, v, 64 * i, last_key, last_head);
                }
                ring.advance();
                last_head = head, last_key = key;
            };
            for (int tile = first; tile < tiles; tile += stride)
                for (int block = blocks - 1; block >= 0; block--) fill(tile / tiles_per_head, block * KEYS);
            fill(0, 0);  // for the last values
            ring.drain();
        }
    } else {
        setmaxnreg_inc<232>();
        Attention state = {};
        Tray tray = tray_of(group);
        if (group == CONSUMERS - 1) pass_turn(group);
        for (int tile = first; tile < end; tile += stride) {
            state.change_tile(ring, tray, group, blocks > 1, seq - (blocks - 1) * KEYS);
            if (tile < tiles)
                for (int block = 1; block < blocks; block++) state.next_block(ring, group, block > 1);
        }
    }
}

extern "C" void attention(half* q, half* k, half* v, half* out, int heads, int seq, cudaStream_t stream) {
    int device, processors, tiles = heads * ((seq + TILE - 1) / TILE);
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(attend, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
    auto map = [&](half* base, int rows) { return tensor_map(base, {DIM, seq, heads}, {64, rows, 1}); };
    // One block on each multiprocessor, or one cluster for each tile if that is fewer.
    attend<<<min(tiles, processors / CLUSTER) * CLUSTER, 128 * (CONSUMERS + 1), SHARED_BYTES, stream>>>(
        map(q, 64), map(k, KEYS / CLUSTER), map(v, KEYS / CLUSTER), map(out, 64), seq, tiles);
}
