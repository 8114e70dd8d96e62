// wgmma's first side is always 64, and its second any multiple of 8. The operand on the second side can be cut that
// finely, and keep TMA's fast 128-byte rows, only if its k is contiguous. That is A, and not B. So this kernel
// exchanges their roles: a warpgroup computes C' = B' A' for 64 columns of C, and transposes it on the way out.
#include <algorithm>
#include <warplog_hopper.cuh>

constexpr int CLUSTER = 2;  // blocks that share a slice of A or B
constexpr int SLICE = 64;   // of k, in one stage of the ring
constexpr int STRIP = 64;   // columns of C for one warpgroup

__host__ __device__ constexpr int pieces(int size, int piece) { return (size + piece - 1) / piece; }

// A block's tile of C. It has a warpgroup for each strip, and one more that loads.
template <int height, int width> struct Tile {
    static_assert(height % 8 == 0 && width % STRIP == 0 && width <= 3 * STRIP);
    static constexpr int M = height, N = width, GROUPS = N / STRIP, THREADS = 128 * (GROUPS + 1);
    static constexpr int REGISTERS = GROUPS < 3 ? 232 : 160;  // of a thread that multiplies
    static constexpr int HALF = pieces(M, 16) * 8;            // of the rows, rounded up to a period of the swizzle

    // A finished strip leaves in PARTS of PART rows, of which the last may overlap the one before. The LATE ones wait
    // in spare registers, and leave during the next tile. The EARLY ones find no room there.
    static constexpr int PART = GROUPS < 3 ? pieces(M, 32) * 8 : 32, PARTS = pieces(M, PART);
    static constexpr int SPARE = REGISTERS - M / 2 - 32;  // after the sums and the addresses
    static constexpr int LATE = std::min({PARTS, SPARE / (PART / 4), 4}), EARLY = PARTS - LATE;

    struct Stage { half a[M][SLICE], b[GROUPS][SLICE][STRIP]; };
    using Leaving = half[GROUPS][2][PART][STRIP];
    static constexpr int STAGES = (226 * 1024 - sizeof(Leaving)) / sizeof(Stage);  // as many as fit
    static_assert(STAGES >= 4 && LATE >= 1);
};

template <class T> struct Shared {
    typename T::Stage stage[T::STAGES];
    typename T::Leaving leaving;
    uint64_t full[T::STAGES], empty[T::STAGES];
};

// The clusters take turns at pairs of tiles: down each column of a band, and along the bands there and back.
struct Schedule {
    bool side_by_side;       // a pair shares A, or else lies one above the other and shares B
    int down, across, band;  // in pairs
    int slices;

    __device__ int first() const { return blockIdx.x / CLUSTER; }
    __device__ int stride() const { return gridDim.x / CLUSTER; }
    __host__ __device__ int end() const { return down * across; }
    template <class T> __device__ int2 corner(unsigned turn) const {  // x is the column and y the row
        const unsigned index = turn / (band * across), within = turn % (band * across), rank = blockIdx.x % CLUSTER;
        const unsigned height = min(band, down - index * band), column = within / height;
        const int y = index * band + within % height, x = index % 2 ? across - 1 - column : column;
        if (side_by_side) return make_int2((x * CLUSTER + rank) * T::N, y * T::M);
        return make_int2(x * T::N, (y * CLUSTER + rank) * T::M);
    }
};

__device__ void arrive_in_every_block(uint64_t& barrier) {  // once for the warp: lane i tells block i
    const int lane = threadIdx.x % 32;
    if (lane < CLUSTER) mbarrier_arrive_cluster(cluster_address(&barrier, lane));
}
__device__ void sync_cluster() { cluster_arrive_relaxed(), cluster_wait(); }

// ---- The job of one thread: loading

// Of the operand that a pair shares, each block fetches half of every box, for both.
template <class T> __device__ __forceinline__ void
load_tiles(Shared<T>& shared, const CUtensorMap& a, const CUtensorMap& b, Schedule plan) {
    constexpr int STAGES = T::STAGES, BOTH = 0b11;
    const int rank = blockIdx.x % CLUSTER, row = rank * T::HALF, depth = rank * (SLICE / 2);
    unsigned count = 0;
    for (int turn = plan.first(); turn < plan.end(); turn += plan.stride()) {
        const int2 corner = plan.corner<T>(turn);
#pragma unroll 1
        for (int k = 0; k < plan.slices * SLICE; k += SLICE, ++count) {
            auto& stage = shared.stage[count % STAGES];
            uint64_t* full = &shared.full[count % STAGES];
            mbarrier_wait(&shared.empty[count % STAGES], (count / STAGES + 1) % 2);  // passes at once on the first lap
            mbarrier_arrive_expect(full, sizeof(stage));
            if (plan.side_by_side) {
                tma_load_multicast(stage.a[row], a, full, BOTH, k, corner.y + row);
                for (int i = 0; i < T::GROUPS; ++i) tma_load(stage.b[i], b, full, corner.x + i * STRIP, k);
            } else {
                tma_load(stage.a, a, full, k, corner.y);
                for (int i = 0; i < T::GROUPS; ++i)
                    tma_load_multicast(stage.b[i][depth], b, full, BOTH, corner.x + i * STRIP, k + depth);
            }
        }
    }
}

// ---- The job of the other warpgroups: multiplying and storing

// Start sums = b' a', or sums += b' a', for one strip and one slice of k.
template <class T>
__device__ __forceinline__ void multiply(float (&sums)[T::M / 2], const half* a, const half* b, bool accumulate) {
    const uint64_t left = wgmma_descriptor(b, SLICE * STRIP * sizeof(half)), right = wgmma_descriptor(a);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < SLICE; depth += 16)  // a descriptor counts in eights of halves
        wgmma<T::M, half, false, true>(sums, left + depth * STRIP / 8, right + depth / 8, accumulate || depth);
    wgmma_commit();
}

// Store two 8 x 8 matrices, each transposed. Lane i < 16 gives the address of row i % 8 of matrix i / 8, as stored.
__device__ __forceinline__ void stmatrix_x2_trans(SmemAddress row, const uint32_t* from) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 :: "r"(row.at), "r"(from[0]), "r"(from[1]) : "memory");
}

// Send one part of a warpgroup's finished strip to C. A warp holds 16 of its columns, in two registers for 8 rows.
template <class T> __device__ __forceinline__ void
store_part(half (*buffer)[STRIP], const CUtensorMap& c, const uint32_t* pairs, int part, int2 corner, int group) {
    const int thread = threadIdx.x % 128, top = part + 1 < T::PARTS ? part * T::PART : T::M - T::PART;
    const int row = thread % 8, eighth = thread / 32 * 2 + thread / 8 % 2;
    if (thread == 0) tma_store_wait<1>();  // the store before the last has left this buffer
    bar_sync(1 + group, 128);
#pragma unroll
    for (int i = 0; i < T::PART; i += 8) stmatrix_x2_trans(&buffer[i + row][(eighth ^ row) * 8], pairs + (top + i) / 4);
    fence_proxy_async_shared();
    bar_sync(1 + group, 128);
    if (thread == 0) tma_store(buffer, c, corner.x + group * STRIP, corner.y + top), tma_store_commit();
}

template <class T>
__device__ __forceinline__ void multiply_tiles(Shared<T>& shared, const CUtensorMap& c, Schedule plan) {
    constexpr int STAGES = T::STAGES;
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // the shuffle shows ptxas that a warp agrees on it
    float sums[T::M / 2];
    uint32_t finished[T::M / 4];  // the tile before, as pairs of float16
    int2 corner;                  // of that tile
    unsigned count = 0, stored = 0;

    auto next_slice = [&](bool accumulate) {
        auto& stage = shared.stage[count % STAGES];
        mbarrier_wait(&shared.full[count % STAGES], count / STAGES % 2);
        multiply<T>(sums, stage.a[0], stage.b[group][0], accumulate);
        if (accumulate) {
            wgmma_wait<1>();
            arrive_in_every_block(shared.empty[(count - 1) % STAGES]);
        }
        ++count;
    };
    auto store = [&](int part) {
        store_part<T>(shared.leaving[group][stored++ % 2], c, finished, part, corner, group);
    };

    for (int turn = plan.first(); turn < plan.end(); turn += plan.stride()) {
#pragma unroll
        for (int slice = 0; slice < T::LATE; ++slice) {
            next_slice(slice > 0);
            if (turn != plan.first()) store(T::EARLY + slice);
        }
        corner = plan.corner<T>(turn);
#pragma unroll 1
        for (int slice = T::LATE; slice < plan.slices; ++slice) next_slice(true);
        wgmma_wait<0>();
        arrive_in_every_block(shared.empty[(count - 1) % STAGES]);
#pragma unroll
        for (int i = 0; i < T::M / 4; ++i)  // volatile, so that it stays below the wait
            asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(finished[i]) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
#pragma unroll
        for (int part = 0; part < T::EARLY; ++part) store(part);
    }
#pragma unroll
    for (int part = T::EARLY; part < T::PARTS; ++part) store(part);
    tma_store_wait<0>();
}

// The halves of a shared A may differ in height, so each block of the pair has its own map of A.
template <class T> __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(T::THREADS, 1)
wgmma_product(const __grid_constant__ CUtensorMap a0, const __grid_constant__ CUtensorMap a1,
              const __grid_constant__ CUtensorMap b, const __grid_constant__ CUtensorMap c, Schedule plan) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared<T>*>(memory);
    constexpr int LOADER = 128 * T::GROUPS;
    const CUtensorMap& a = blockIdx.x % CLUSTER ? a1 : a0;
    if (threadIdx.x < T::STAGES) {
        mbarrier_init(&shared.full[threadIdx.x], 1);
        mbarrier_init(&shared.empty[threadIdx.x], 4 * T::GROUPS * CLUSTER);
        fence_mbarrier_init();
    }
    if (threadIdx.x == LOADER) prefetch_tensor_map(a), prefetch_tensor_map(b), prefetch_tensor_map(c);
    sync_cluster();
    if (threadIdx.x >= LOADER) {
        if constexpr (T::GROUPS > 1) setmaxnreg_dec<T::GROUPS == 2 ? 40 : 32>();
        if (threadIdx.x == LOADER) load_tiles(shared, a, b, plan);
        sync_cluster();  // a block must stay while another may still signal its barriers
    } else {
        if constexpr (T::GROUPS > 1) setmaxnreg_inc<T::REGISTERS>();
        multiply_tiles(shared, c, plan);
        sync_cluster();
    }
}

// ---- The host

static CUtensorMap describe(half* matrix, int rows, int columns, int box_rows) {
    return tensor_map(matrix, {columns, rows}, {64, box_rows}, CU_TENSOR_MAP_SWIZZLE_128B,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

struct Product {
    half *a, *b, *c;
    int m, n, k, clusters;
    cudaStream_t stream;

    template <class T> Schedule schedule(bool side_by_side) const {
        const int down = pieces(m, side_by_side ? T::M : 2 * T::M), across = pieces(n, side_by_side ? 2 * T::N : T::N);
        const int bands = std::max((m + BAND / 2) / BAND, 1);
        const int slices = std::max(pieces(k, SLICE), T::LATE);  // one for each late part: those past k are zeros
        return {side_by_side, down, across, pieces(down, bands), slices};
    }

    // Roughly the nanoseconds of the busiest block, fitted on an H100. Small tiles fill the last wave better, but load
    // more for each product: a slice of 256 x 128 takes 660 ns and loads 32 KiB, and no tile is faster for its area.
    // Stores cost time only when no products hide them: the early parts, and all of the last tile.
    template <class T> double cost(bool side_by_side) const {
        const Schedule plan = schedule<T>(side_by_side);
        const double waves = pieces(plan.end(), clusters), area = T::M * T::N / (256.0 * 128);
        const double kib_loaded = (side_by_side ? T::HALF + T::N : T::M + T::N / 2) * SLICE * sizeof(half) / 1024.0;
        const double slice = area * 660 + LOAD_COST * std::max(kib_loaded - area * 32, 0.0);
        const double exposed = 1 + (waves - 1) * T::EARLY / T::PARTS;
        return waves * (plan.slices * slice + 300) + exposed * area * 2000;
    }

    template <class T> CUresult launch(bool side_by_side) const {
        const CUtensorMap a0 = describe(a, m, k, side_by_side ? T::HALF : T::M);
        const CUtensorMap a1 = describe(a, m, k, side_by_side ? T::M - T::HALF : T::M);
        const CUtensorMap map_b = describe(b, k, n, side_by_side ? SLICE : SLICE / 2);
        const CUtensorMap map_c = describe(c, m, n, T::PART);
        if (tensor_map_error) return CUDA_ERROR_INVALID_VALUE;
        const Schedule plan = schedule<T>(side_by_side);
        const int blocks = std::min(clusters, plan.end()) * CLUSTER;
        cudaFuncSetAttribute(wgmma_product<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<T>));
        wgmma_product<T><<<blocks, T::THREADS, sizeof(Shared<T>), stream>>>(a0, a1, map_b, map_c, plan);
        return CUDA_SUCCESS;
    }

    struct Choice {
        double cost = 1e300;
        CUresult (Product::*launch)(bool) const = nullptr;
        bool side_by_side = false;
    };

    // Try the tiles of one width, from the tallest down. Each one is a kernel to compile.
    template <int width, int tallest, int shortest, int step> void consider(Choice& best) const {
        using T = Tile<tallest, width>;
        for (const bool side_by_side : {true, false})
            if (const double time = cost<T>(side_by_side); time < best.cost)
                best = {time, &Product::launch<T>, side_by_side};
        if constexpr (tallest > shortest) consider<width, tallest - step, shortest, step>(best);
    }
};

extern "C" CUresult gemm(half* a, half* b, half* c, int m, int n, int k, int processors, cudaStream_t stream) {
    const Product product{a, b, c, m, n, k, processors / CLUSTER, stream};
    Product::Choice best;
    product.consider<128, 256, 64, 8>(best);
    product.consider<192, 200, 72, 8>(best);  // a taller one's wgmma needs more than the 128 registers of the launch
    product.consider<64, 144, 32, 16>(best);
    return (product.*best.launch)(best.side_by_side);
}
