#include <warplog_hopper.cuh>

constexpr int WIDTH = 512, COLUMNS = 768;

// ---- A few rows

constexpr int WORKER_WARPS = 8, WORKERS = 32 * WORKER_WARPS;
constexpr int NARROW = 12;  // the narrowest patch's columns. Wider ones need the scout's registers.
constexpr int few_threads(int columns) { return columns == NARROW ? WORKERS + 32 : WORKERS; }
constexpr int WARP_K = WIDTH / WORKER_WARPS;  // a warp's share of k
constexpr int STEPS = WARP_K / 16;            // in a step, four lanes take four adjacent values of k each

// Loads four floats if `active`. A predicate in place of a branch keeps the scout on the workers' instructions.
__device__ __forceinline__ void load4(float (&v)[4], const float* from, unsigned active) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; "
                 "@p ld.global.nc.L1::no_allocate.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(from), "r"(active));
}

// Rounding costs an addition, but its result lands where mma wants it. A value that is only cut is copied there anew
// for each product, which costs more in a wide patch.
template <bool ROUND>
__device__ __forceinline__ void split_tf32(float v, uint32_t& high, uint32_t& low) {
    high = (__float_as_uint(v) + (ROUND ? 0x1000u : 0u)) & 0xffffe000u;  // cut to TF32's ten bits
    low = __float_as_uint(v - __uint_as_float(high));
}

// c += a b, where a is 16 rows of W and b is 8 rows of X, over 8 values of k.
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// A block's patch has OCTETS groups of eight rows for the tensor cores, and one odd row that is summed in float32.
// With the odd row, two patches cover 17 or 33 tokens. Its columns come in groups of eight, and an mma takes a pair.
template <int OCTETS, int PATCH_COLUMNS>
__global__ void __launch_bounds__(few_threads(PATCH_COLUMNS), 1)
few_rows(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ out, int rows) {
    constexpr bool SCOUT = PATCH_COLUMNS == NARROW;
    constexpr int GROUPS = (PATCH_COLUMNS + 7) / 8, PAIRS = (GROUPS + 1) / 2;
    constexpr int PITCH = PATCH_COLUMNS | 4;  // an odd multiple of 4, against bank conflicts
    constexpr int PATCH_ROWS = 8 * OCTETS + 1, PATCH = PATCH_ROWS * PITCH;
    // A patch of sums for each worker warp, then as many again for the scout to write and read.
    __shared__ __align__(16) float partial[(1 + SCOUT) * WORKER_WARPS * PATCH];

    // The scout is the block's first warp, but `tid` numbers it after the workers.
    const unsigned worker = !SCOUT || threadIdx.x >= 32 ? 1u : 0u;
    const unsigned worker_tid = threadIdx.x - 32 * SCOUT, tid = worker ? worker_tid : threadIdx.x + WORKERS;
    const unsigned warp = tid >> 5;
    const unsigned quad = (threadIdx.x >> 2) & 7, member = threadIdx.x & 3;  // a warp is eight quads of lanes
    const unsigned column0 = blockIdx.x * PATCH_COLUMNS, row0 = blockIdx.y * PATCH_ROWS, last = rows - 1;
    const unsigned k0 = warp * WARP_K + 4 * member;

    if (SCOUT && threadIdx.x == 0) {
        // Prefetch a row of X, half of the block's rows of W (its neighbour in y takes the rest), and its first output.
        if (blockIdx.y == 0 && blockIdx.x <= last)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                         ::"l"(x + blockIdx.x * WIDTH), "r"(4 * WIDTH) : "memory");
        constexpr int HALF = PATCH_COLUMNS / 2;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                     ::"l"(w + (column0 + (blockIdx.y & 1) * HALF) * WIDTH), "r"(HALF * 4 * WIDTH) : "memory");
        asm volatile("prefetch.global.L2 [%0];" ::"l"(out + (row0 * COLUMNS + column0)) : "memory");
    }
    if (!SCOUT && threadIdx.x % 32 == 0) {
        // Deal the rows of W and X out to all the grid's warps, so that DRAM is asked for everything at once.
        const int blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll 1
        for (int row = warp * blocks + block; row < COLUMNS + rows; row += WORKER_WARPS * blocks)
            bulk_prefetch_l2(row < COLUMNS ? w + row * WIDTH : x + (row - COLUMNS) * WIDTH, 4 * WIDTH);
    }
    __syncwarp();

    // Every load comes before any product. A lane holds column `quad` of each group, and row `quad` of each octet.
    // Indices past an edge are clamped to a valid row, whose duplicate results are dropped.
    // The compiler delays plain loads to save registers, but not loads under a predicate that it cannot work out.
    const unsigned active = SCOUT ? worker : tid < WORKERS * rows;  // true for every worker
    float ws[STEPS][2 * PAIRS][4] = {}, xs[STEPS][OCTETS][4], x_odd[STEPS][4];
    unsigned w_at[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) w_at[g] = (column0 + min(quad + 8u * g, PATCH_COLUMNS - 1u)) * WIDTH + k0;
    const float* x_from[OCTETS];
#pragma unroll
    for (int n = 0; n < OCTETS; n++) x_from[n] = x + (min(row0 + 8u * n + quad, last) * WIDTH + k0);
    const float* odd_from = x + (min(row0 + 8u * OCTETS, last) * WIDTH + k0);
#pragma unroll
    for (int j = 0; j < STEPS; j++) {
#pragma unroll
        for (int g = 0; g < GROUPS; g++) load4(ws[j][g], w + w_at[g] + 16 * j, active);
#pragma unroll
        for (int n = 0; n < OCTETS; n++) load4(xs[j][n], x_from[n] + 16 * j, active);
        load4(x_odd[j], odd_from + 16 * j, active);
    }

    // Tensor cores truncate as they add, so the two small products are summed apart from the large one.
    float large[PAIRS][OCTETS][4] = {}, small[PAIRS][OCTETS][4] = {}, odds[2 * PAIRS] = {};
#pragma unroll
    for (int j = 0; j < STEPS; j++) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
#pragma unroll
            for (int p = 0; p < PAIRS; p++) {
                uint32_t wh[4], wl[4], xh[OCTETS][2], xl[OCTETS][2];
#pragma unroll
                for (int a = 0; a < 4; a++) split_tf32<!SCOUT>(ws[j][2 * p + a % 2][i + a / 2], wh[a], wl[a]);
#pragma unroll
                for (int n = 0; n < OCTETS; n++) {  // the compiler does this once for all the pairs
                    split_tf32<!SCOUT>(xs[j][n][i], xh[n][0], xl[n][0]);
                    split_tf32<!SCOUT>(xs[j][n][i + 1], xh[n][1], xl[n][1]);
                }
#pragma unroll
                for (int n = 0; n < OCTETS; n++) mma(small[p][n], wl, xh[n]);
#pragma unroll
                for (int n = 0; n < OCTETS; n++) mma(large[p][n], wh, xh[n]);
#pragma unroll
                for (int n = 0; n < OCTETS; n++) mma(small[p][n], wh, xl[n]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
#pragma unroll
            for (int g = 0; g < GROUPS; g++) odds[g] = fmaf(ws[j][g][i], x_odd[j][i], odds[g]);
        }
    }

#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
        // Sum the odd row over a quad: member 0 ends with the pair's column quad, and member 1 with column quad + 8.
        float odd = (member & 1) ? odds[2 * p + 1] : odds[2 * p];
        const float other = (member & 1) ? odds[2 * p] : odds[2 * p + 1];
        odd += __shfl_xor_sync(0xffffffffu, other, 1);
        odd += __shfl_xor_sync(0xffffffffu, odd, 2);

        float* mine = partial + warp * PATCH + 16 * p;
        const int columns = min(PATCH_COLUMNS - 16 * p, 16);  // of this pair
#pragma unroll
        for (int n = 0; n < OCTETS; n++) {
            float* to = mine + (8 * n + 2 * member) * PITCH + quad;
            to[0] = large[p][n][0] + small[p][n][0];
            to[PITCH] = large[p][n][1] + small[p][n][1];
            if (quad < columns - 8) {
                to[8] = large[p][n][2] + small[p][n][2];
                to[PITCH + 8] = large[p][n][3] + small[p][n][3];
            }
        }
        if (quad + 8 * member < columns) mine[8 * OCTETS * PITCH + quad + 8 * member] = odd;
    }

    // In a round, a thread adds the eight warps' sums for one output. The scout skips the barrier, and stores nothing.
#pragma unroll
    for (int first = 0; first < PATCH; first += WORKERS) {
        const unsigned place = first + tid, row = place / PITCH, column = place % PITCH;
        float* to = out + ((row0 + row) * COLUMNS + column0 + column);
        unsigned live = (place < PATCH && column < PATCH_COLUMNS && row0 + row <= last) ? 1u : 0u;
        asm volatile("" : "+l"(to), "+r"(live));  // asks the compiler to work these out before the barrier
        const float* from = partial + first + (worker ? worker_tid : WORKER_WARPS * PATCH + threadIdx.x);
        if (first == 0) {
            __syncwarp();
            if (worker) bar_sync(1, WORKERS);
        }
        if (place < PATCH || !worker) {
            float sums[4];
#pragma unroll
            for (int i = 0; i < 4; i++) sums[i] = from[i * PATCH];
#pragma unroll
            for (int i = 4; i < WORKER_WARPS; i++) sums[i & 3] += from[i * PATCH];
            const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }"
                         ::"l"(to), "f"(sum), "r"(live) : "memory");
        }
    }
}

// ---- Many rows: the split

// A warp splits one row. A row of `parts` is 512 high halves, then 512 low ones. W's rows come first, then X's.
// A row's unit is the power of two that undoes its scaling.
__global__ void __launch_bounds__(256)
split_rows(const float* __restrict__ x, const float* __restrict__ w, __half* __restrict__ parts,
           float* __restrict__ units, int total) {
    asm volatile("griddepcontrol.launch_dependents;");  // many_rows may start, and set itself up meanwhile
    const int row = blockIdx.x * 8 + (threadIdx.x >> 5), lane = threadIdx.x & 31;
    if (row >= total) return;
    const float4* from =
        reinterpret_cast<const float4*>(row < COLUMNS ? w + (long)row * WIDTH : x + (long)(row - COLUMNS) * WIDTH);
    float4 v[4];
#pragma unroll
    for (int j = 0; j < 4; j++) v[j] = __ldcs(from + lane + 32 * j);
    float largest = 1e-30f;  // gives a row of zeros a finite scale
#pragma unroll
    for (int j = 0; j < 4; j++)
        largest = fmaxf(largest, fmaxf(fmaxf(fabsf(v[j].x), fabsf(v[j].y)), fmaxf(fabsf(v[j].z), fabsf(v[j].w))));
    // Positive floats order as their bits do. The scale brings the row's largest value to between 2^14 and 2^15.
    const unsigned exponent = (__reduce_max_sync(0xffffffffu, __float_as_uint(largest)) >> 23) - 14;
    const float scale = __uint_as_float((254u - exponent) << 23);
    if (lane == 0) units[row] = __uint_as_float(exponent << 23);
    uint2* to = reinterpret_cast<uint2*>(parts + (long)row * (2 * WIDTH));
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const float a = v[j].x * scale, b = v[j].y * scale, c = v[j].z * scale, d = v[j].w * scale;
        __half2 h0 = __floats2half2_rn(a, b), h1 = __floats2half2_rn(c, d);
        const float2 f0 = __half22float2(h0), f1 = __half22float2(h1);
        __half2 l0 = __floats2half2_rn(a - f0.x, b - f0.y), l1 = __floats2half2_rn(c - f1.x, d - f1.y);
        to[lane + 32 * j] = make_uint2(*reinterpret_cast<uint32_t*>(&h0), *reinterpret_cast<uint32_t*>(&h1));
        to[128 + lane + 32 * j] = make_uint2(*reinterpret_cast<uint32_t*>(&l0), *reinterpret_cast<uint32_t*>(&l1));
    }
}

// ---- Many rows: the products

constexpr int SLICES = WIDTH / 64;  // a slice of k is 64 halves, or 128 bytes, of each part of a row

// Shared memory: a ring of stages, the ring's barriers, and the columns' units. A stage is a slice of xh, xl, wh and
// wl, in that order. The smallest tile has room for every slice.
constexpr int stage_bytes(int rows, int columns) { return 2 * 128 * (rows + columns); }
constexpr int stages(int rows, int columns) { return SLICES * stage_bytes(rows, columns) <= 224 * 1024 ? SLICES : 4; }

template <int TILE_ROWS, int TILE_COLUMNS>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(2 * TILE_ROWS + 32, 1)
many_rows(const __grid_constant__ CUtensorMap map_x, const __grid_constant__ CUtensorMap map_w,
          float* units, float* out, int rows) {
    constexpr int WARPS = TILE_ROWS / 16;           // that multiply; one more loads
    constexpr int ACROSS = COLUMNS / TILE_COLUMNS;  // even, so a cluster's blocks have the same rows
    constexpr int SUMS = TILE_COLUMNS / 2;          // a thread's share of an accumulator
    constexpr int PITCH = TILE_COLUMNS + 8;         // a row of outputs in shared memory, padded against bank conflicts
    constexpr int X_BYTES = TILE_ROWS * 128, W_BYTES = TILE_COLUMNS * 128;
    constexpr int STAGES = stages(TILE_ROWS, TILE_COLUMNS), STAGE_BYTES = stage_bytes(TILE_ROWS, TILE_COLUMNS);
    extern __shared__ __align__(16) unsigned char raw[];
    const uint32_t start = smem_address(raw);
    const uint32_t base = (start + 1023u) & ~1023u;
    const uint32_t full = base + STAGES * STAGE_BYTES, empty = full + 8 * STAGES;
    float* column_units = reinterpret_cast<float*>(raw + (base - start) + STAGES * STAGE_BYTES + 16 * STAGES);
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);  // shows the compiler that all lanes agree on it
    const int column0 = blockIdx.x % ACROSS * TILE_COLUMNS, row0 = blockIdx.x / ACROSS * TILE_ROWS;
    const int rank = blockIdx.x & 1;

    if (tid == 32 * WARPS) {
        prefetch_tensor_map(map_x);
        prefetch_tensor_map(map_w);
    }
    if (tid == 0) {
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) {
            mbarrier_init(full + 8 * stage, 1);
            mbarrier_init(empty + 8 * stage, 2 * WARPS);  // the multiplying warps of both blocks
        }
        fence_mbarrier_init();
        fence_proxy_async_shared();
    }
    __syncthreads();
    cluster_arrive_relaxed();
    cluster_wait();
    asm volatile("griddepcontrol.wait;" ::: "memory");  // until split_rows has finished

    if (warp == WARPS) {
        // The loader. One block of the cluster fetches the high part of X for both, and the other the low part.
        if (lane == 0) {
#pragma unroll 1
            for (int slice = 0; slice < SLICES; slice++) {
                const int stage = slice & (STAGES - 1);
                if (slice >= STAGES) mbarrier_wait(empty + 8 * stage, 0);
                const uint32_t to = base + stage * STAGE_BYTES, bar = full + 8 * stage;
                mbarrier_arrive_expect(bar, STAGE_BYTES);
                tma_load_multicast(to + rank * X_BYTES, map_x, bar, 0b11, WIDTH * rank + 64 * slice, COLUMNS + row0);
                tma_load(to + 2 * X_BYTES, map_w, bar, 64 * slice, column0);
                tma_load(to + 2 * X_BYTES + W_BYTES, map_w, bar, WIDTH + 64 * slice, column0);
            }
        }
        __syncwarp();
        cluster_arrive_relaxed();
    } else {
        // Each warpgroup multiplies 64 rows of the tile. A thread's sums lie in two rows, eight apart.
        const int row = row0 + 16 * warp + (lane >> 2);
        const float unit0 = __ldcg(units + COLUMNS + min(row, rows - 1));
        const float unit8 = __ldcg(units + COLUMNS + min(row + 8, rows - 1));
        if (tid < TILE_COLUMNS) column_units[tid] = __ldcg(units + column0 + tid);
        bar_sync(1, 32 * WARPS);
        const uint32_t remote_empty = cluster_address(empty, lane & 1);

        float large[SUMS], small[SUMS];  // summed apart, as in few_rows
#pragma unroll
        for (int i = 0; i < SUMS; i++) { large[i] = 0.0f; small[i] = 0.0f; }
        fence_registers(large);
        fence_registers(small);
        const uint64_t x_first = wgmma_descriptor(base + (warp >> 2) * (64 * 128));
        const uint64_t w_first = wgmma_descriptor(base + 2 * X_BYTES);
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            const int stage = slice & (STAGES - 1);
            mbarrier_wait(full + 8 * stage, slice / STAGES);
            wgmma_fence();
#pragma unroll
            for (int j = 0; j < 4; j++) {  // 16 values of k at a time; a descriptor counts in 16 bytes
                const uint64_t xh = x_first + ((stage * STAGE_BYTES + 32 * j) >> 4), xl = xh + (X_BYTES >> 4);
                const uint64_t wh = w_first + ((stage * STAGE_BYTES + 32 * j) >> 4), wl = wh + (W_BYTES >> 4);
                wgmma<TILE_COLUMNS>(small, xh, wl, true);
                wgmma<TILE_COLUMNS>(large, xh, wh, true);
                wgmma<TILE_COLUMNS>(small, xl, wh, true);
            }
            wgmma_commit();
            // Hand the previous stage back if it will be filled again: lane 0 tells one block, and lane 1 the other.
            if (slice >= 1 && slice <= SLICES - STAGES) {
                wgmma_wait<1>();
                if (lane < 2) mbarrier_arrive_cluster(remote_empty + 8 * (slice - 1));
            }
        }
        // After this barrier all the warps are done with stage 0, which then holds the outputs.
        wgmma_wait<1>();
        bar_sync(1, 32 * WARPS);
        wgmma_wait<0>();
        fence_registers(large);
        fence_registers(small);
        cluster_arrive_relaxed();

        // Undo the scaling. A warp's 16 rows pass through shared memory, in strips of 32 columns, so that eight lanes
        // store a whole 128-byte line.
        float* tile = reinterpret_cast<float*>(raw + (base - start)) + warp * (16 * PITCH);
        const int column = 2 * (lane & 3);
        float* put = tile + (lane >> 2) * PITCH + column;
        const float* get = tile + (lane >> 3) * PITCH + 4 * (lane & 7);
        const int out_row = row0 + 16 * warp + (lane >> 3);
        float* to = out + (long)out_row * COLUMNS + column0 + 4 * (lane & 7);
#pragma unroll
        for (int strip = 0; strip < TILE_COLUMNS / 32; strip++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int j = 4 * strip + i;
                const float2 unit = *reinterpret_cast<const float2*>(column_units + 8 * j + column);
                *reinterpret_cast<float2*>(put + 8 * j) = make_float2(
                    (large[4 * j] + small[4 * j]) * unit0 * unit.x,
                    (large[4 * j + 1] + small[4 * j + 1]) * unit0 * unit.y);
                *reinterpret_cast<float2*>(put + 8 * PITCH + 8 * j) = make_float2(
                    (large[4 * j + 2] + small[4 * j + 2]) * unit8 * unit.x,
                    (large[4 * j + 3] + small[4 * j + 3]) * unit8 * unit.y);
            }
            __syncwarp();
            float4 v[4];
#pragma unroll
            for (int i = 0; i < 4; i++) v[i] = *reinterpret_cast<const float4*>(get + 4 * i * PITCH + 32 * strip);
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (out_row + 4 * i < rows) *reinterpret_cast<float4*>(to + 4 * i * COLUMNS + 32 * strip) = v[i];
        }
    }
    // A block must not leave while the other may still reach into its shared memory.
    cluster_wait();
}

// ---- Host

// Each path takes the smallest patch or tile with which the grid is one wave: at most 128 blocks, for 132 SMs.

template <int OCTETS, int PATCH_COLUMNS>
void launch_few(const float* x, const float* w, float* out, int rows, cudaStream_t stream) {
    const dim3 grid(COLUMNS / PATCH_COLUMNS, (rows + 8 * OCTETS) / (8 * OCTETS + 1));
    few_rows<OCTETS, PATCH_COLUMNS><<<grid, few_threads(PATCH_COLUMNS), 0, stream>>>(x, w, out, rows);
}

extern "C" void qkv_few(const float* x, const float* w, float* out, int rows, cudaStream_t stream) {
    const auto launch = rows <= 2 * 9  ? launch_few<1, NARROW>
                      : rows <= 2 * 17 ? launch_few<2, NARROW>
                      : rows <= 4 * 17 ? launch_few<2, 24>
                      : rows <= 4 * 25 ? launch_few<3, 24>
                      : rows <= 8 * 17 ? launch_few<2, 48>
                                       : launch_few<3, 48>;
    launch(x, w, out, rows, stream);
}

template <int TILE_ROWS, int TILE_COLUMNS>
void launch_many(const float* x, const float* w, float* out, half* parts, float* units, int rows, cudaStream_t stream) {
    constexpr int RING_BYTES = stages(TILE_ROWS, TILE_COLUMNS) * (stage_bytes(TILE_ROWS, TILE_COLUMNS) + 16);
    constexpr int SHARED_BYTES = RING_BYTES + 4 * TILE_COLUMNS + 1024;  // with room to align the ring
    const auto kernel = many_rows<TILE_ROWS, TILE_COLUMNS>;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
    const int total = rows + COLUMNS, blocks = COLUMNS / TILE_COLUMNS * ((rows + TILE_ROWS - 1) / TILE_ROWS);
    // A box is one slice of a tile's rows. TMA fills rows past the end with zeros.
    const CUtensorMap map_x = tensor_map(parts, {2 * WIDTH, total}, {64, TILE_ROWS});
    const CUtensorMap map_w = tensor_map(parts, {2 * WIDTH, total}, {64, TILE_COLUMNS});
    if (tensor_map_error) return;  // the call from Python raises it

    split_rows<<<(total + 7) / 8, 256, 0, stream>>>(x, w, parts, units, total);
    launch_dependent(kernel, blocks, 2 * TILE_ROWS + 32, SHARED_BYTES, stream, map_x, map_w, units, out, rows);
}

extern "C" void qkv_many(const float* x, const float* w, float* out, float* parts, float* units, int rows,
                         cudaStream_t stream) {
    const auto launch = rows <= 5 * 64  ? launch_many<64, 32>
                      : rows <= 10 * 64 ? launch_many<64, 64>
                      : rows <= 16 * 64 ? launch_many<64, 96>
                                        : launch_many<128, 96>;
    launch(x, w, out, reinterpret_cast<half*>(parts), units, rows, stream);
}
