"""Llama decoder layer, forward and backward, for Hopper.

Limit attacked: the time in which tensor cores idle, in the attention backward and in the DRAM
passes between the products.

Products: one persistent wgmma kernel (128x256x64 tiles, clusters of two that multicast the
weight tile, 3 TMA stages). Warps 0-7 multiply and drop each finished tile as bf16 into shared
memory, warp 8 loads, and warps 9-11 run the epilogue (RoPE, residual, SwiGLU, SwiGLU backward,
softmax statistics) under the next tile's products.

Attention backward: a block owns 128 keys of one KV head and walks the 64-query tiles of its four
query heads. Two warp groups hold K, V, dK and dV in registers and take turns on the softmax. A
third holds K^T, makes dQ^T from the shared dS^T, adds it to a float32 buffer and feeds the ring.

Norms are single passes. Bare products go to cuBLAS and the attention forward to cuDNN. The normed
inputs and the SwiGLU product are rebuilt, not saved. Elementwise work rounds as the reference does.
"""

import torch
from warplog_cuda import build

# Bit 0: products stay in flight across steps. Bit 1: the softmax runs in two parts. 4: cuDNN.
ATT_SCHEDULE = 2
# The two softmax warp groups take strict turns.
ATT_TURNS = 1
# dQ is added from registers, and not by a bulk reduction from shared memory.
ATT_DIRECT = 0
TUNE = {"ATT_SCHEDULE": [0, 1, 2, 3, 4], "ATT_TURNS": [1, 0], "ATT_DIRECT": [0, 1]}
assert ATT_SCHEDULE < 4 or (ATT_TURNS == 1 and ATT_DIRECT == 0)

SOURCE = r"""
#include <cuda_bf16.h>
#include <warplog_hopper.cuh>

// ------------------------------------------------------------------ small helpers

struct Oct { uint32_t w[4]; };  // eight bf16 values

__device__ __forceinline__ Oct oct_of(uint4 v) {
    Oct o;
    o.w[0] = v.x; o.w[1] = v.y; o.w[2] = v.z; o.w[3] = v.w;
    return o;
}
__device__ __forceinline__ uint4 raw_of(const Oct& o) {
    return make_uint4(o.w[0], o.w[1], o.w[2], o.w[3]);
}
__device__ __forceinline__ float bf_lo(uint32_t v) { return __uint_as_float(v << 16); }
__device__ __forceinline__ float bf_hi(uint32_t v) { return __uint_as_float(v & 0xffff0000u); }
__device__ __forceinline__ uint32_t bf_pack(float lo, float hi) {
    uint32_t r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
__device__ __forceinline__ uint32_t bf_mul(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
__device__ __forceinline__ uint32_t bf_add(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
__device__ __forceinline__ float logistic_of(float x) {
    float e, r;
    const float t = x * -1.4426950408889634f;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(t));
    const float d = 1.0f + e;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(d));
    return r;
}
__device__ __forceinline__ float lanes_total(float v) {
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) v += __shfl_xor_sync(0xffffffffu, v, o);
    return v;
}
// 16-byte chunk `chunk` of row `r` of the staged 128 x 256 tile.
__device__ __forceinline__ Oct staged_chunk(uint32_t staging, int r, int chunk) {
    const uint32_t at = staging + (uint32_t)(r * 512 + ((chunk ^ (r & 7)) << 4));
    Oct o;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(o.w[0]), "=r"(o.w[1]), "=r"(o.w[2]), "=r"(o.w[3])
                 : "r"(at)
                 : "memory");
    return o;
}
__device__ __forceinline__ void warm_line(const uint4* at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// ------------------------------------------------------------------ the fused product

constexpr int MODE_QKV = 0;   // three [n, k] weights along n; RoPE
constexpr int MODE_RES = 1;   // one [n, k] weight; residual
constexpr int MODE_GLU = 2;   // 128 gate and 128 up columns a tile; SwiGLU
constexpr int MODE_DGLU = 3;  // one [k, n] weight; SwiGLU backward
constexpr int MODE_DQKV = 4;  // three [k, n] weights along k; plain store
constexpr int MODE_DOUT = 5;  // one [k, n] weight; softmax statistics, and clears dQ

constexpr int RING_DEPTH = 3;
constexpr int RING_SLOT = 49152;
constexpr int STAGING_SIZE = 65536;
constexpr int PRODUCT_SMEM = RING_DEPTH * RING_SLOT + STAGING_SIZE + 128 + 1024;

struct ProductJob {
    const uint4* in0;
    const uint4* in1;
    uint4* out0;
    uint4* out1;
    uint4* out2;
    int rows;
    int tokens;
    int pairs_m;
    int tiles_n;
    int kblocks;
};

__device__ __forceinline__ void locate_tile(int tile, int pairs_m, int tiles_n, int cta, int& m0, int& tn) {
    const int span = 8 * tiles_n;
    const int group = tile / span;
    const int within = tile - group * span;
    const int first = group * 8;
    const int height = min(pairs_m - first, 8);
    tn = within / height;
    m0 = (first + within - tn * height) * 256 + cta * 128;
}

// Brings the epilogue's operands for four rows into L2.
template <int MODE>
__device__ __forceinline__ void warm_rows(const ProductJob& p, int row, int tn, int lane) {
    if constexpr (MODE == MODE_RES || MODE == MODE_DOUT) {
        warm_line(p.in0 + (size_t)(row + (lane >> 3)) * 256 + tn * 32 + (lane & 7) * 4);
    } else if constexpr (MODE == MODE_DGLU) {
        const size_t at = (size_t)(row + (lane >> 3)) * 1024 + tn * 32 + (lane & 7) * 4;
        warm_line(p.in0 + at);
        warm_line(p.in1 + at);
    }
}

// The epilogue's global operands for four rows, starting at `row`.
template <int MODE>
__device__ __forceinline__ void fetch_rows(const ProductJob& p, int row, int tn, int lane,
                                           uint4 (&a)[4], uint4 (&b)[4]) {
    if constexpr (MODE == MODE_QKV) {
        if (tn < 10) {
            const int at = (row % p.tokens) * 8 + (lane & 7);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                a[i] = __ldg(p.in0 + at + i * 8);
                b[i] = __ldg(p.in1 + at + i * 8);
            }
        }
    } else if constexpr (MODE == MODE_RES) {
        const size_t at = (size_t)row * 256 + tn * 32 + lane;
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = __ldcs(p.in0 + at + i * 256);
    } else if constexpr (MODE == MODE_DGLU) {
        const size_t at = (size_t)row * 1024 + tn * 32 + lane;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            a[i] = __ldcs(p.in0 + at + i * 1024);
            b[i] = __ldcs(p.in1 + at + i * 1024);
        }
    } else if constexpr (MODE == MODE_DOUT) {
        const size_t at = (size_t)row * 256 + tn * 32 + lane;
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = __ldcs(p.in0 + at + i * 256);
        const int sample = row / p.tokens;
        const int token = row - sample * p.tokens;
        const int head = sample * 32 + tn * 4 + (lane >> 3);
        b[0] = __ldg(p.in1 + (((size_t)head * p.tokens + token) >> 2));  // four log-sum-exps
    }
}

// Finishes four rows: `r0` within the tile, `row` within the matrix.
template <int MODE>
__device__ __forceinline__ void finish_rows(const ProductJob& p, uint32_t staging, int r0, int row, int tn,
                                            int lane, const uint4 (&a)[4], const uint4 (&b)[4]) {
    if constexpr (MODE == MODE_GLU) {
        const int c = lane & 15;
        const int sub = lane >> 4;
        Oct g[2], u[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            g[i] = staged_chunk(staging, r0 + 2 * i + sub, c);
            u[i] = staged_chunk(staging, r0 + 2 * i + sub, c + 16);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const size_t at = (size_t)(row + 2 * i + sub) * 1024 + tn * 16 + c;
            Oct h;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float g0 = bf_lo(g[i].w[j]), g1 = bf_hi(g[i].w[j]);
                const uint32_t act = bf_pack(g0 * logistic_of(g0), g1 * logistic_of(g1));
                h.w[j] = bf_mul(act, u[i].w[j]);
            }
            __stcs(p.out0 + at, raw_of(g[i]));
            __stcs(p.out1 + at, raw_of(u[i]));
            __stcs(p.out2 + at, raw_of(h));
        }
    } else {
        Oct x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = staged_chunk(staging, r0 + i, lane);

        if constexpr (MODE == MODE_QKV) {
            if (tn < 10) {
                const uint32_t flip = (lane & 4) ? 0u : 0x80008000u;
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const Oct y = staged_chunk(staging, r0 + i, lane ^ 4);
                    const Oct c = oct_of(a[i]);
                    const Oct s = oct_of(b[i]);
#pragma unroll
                    for (int j = 0; j < 4; ++j)
                        x[i].w[j] = bf_add(bf_mul(x[i].w[j], c.w[j]), bf_mul(y.w[j] ^ flip, s.w[j]));
                }
            }
            uint4* to = p.out0;
            int pitch = 256;
            int column = tn;
            if (tn >= 10) {
                to = p.out2; pitch = 64; column = tn - 10;
            } else if (tn >= 8) {
                to = p.out1; pitch = 64; column = tn - 8;
            }
            to += (size_t)row * pitch + column * 32 + lane;
#pragma unroll
            for (int i = 0; i < 4; ++i) to[i * pitch] = raw_of(x[i]);
        } else if constexpr (MODE == MODE_RES) {
            uint4* to = p.out0 + (size_t)row * 256 + tn * 32 + lane;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const Oct r = oct_of(a[i]);
#pragma unroll
                for (int j = 0; j < 4; ++j) x[i].w[j] = bf_add(x[i].w[j], r.w[j]);
                to[i * 256] = raw_of(x[i]);
            }
        } else if constexpr (MODE == MODE_DGLU) {
            const size_t at = (size_t)row * 1024 + tn * 32 + lane;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const Oct g = oct_of(a[i]);
                const Oct u = oct_of(b[i]);
                Oct dg, du, h;
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float g0 = bf_lo(g.w[j]), g1 = bf_hi(g.w[j]);
                    const float s0 = logistic_of(g0), s1 = logistic_of(g1);
                    const uint32_t act = bf_pack(g0 * s0, g1 * s1);
                    const uint32_t dact = bf_mul(x[i].w[j], u.w[j]);
                    h.w[j] = bf_mul(act, u.w[j]);
                    du.w[j] = bf_mul(x[i].w[j], act);
                    dg.w[j] = bf_pack(bf_lo(dact) * s0 * fmaf(g0, 1.0f - s0, 1.0f),
                                      bf_hi(dact) * s1 * fmaf(g1, 1.0f - s1, 1.0f));
                }
                __stcs(p.out0 + at + i * 1024, raw_of(dg));
                __stcs(p.out1 + at + i * 1024, raw_of(du));
                __stcs(p.out2 + at + i * 1024, raw_of(h));
            }
        } else if constexpr (MODE == MODE_DOUT) {
            uint4* to = p.out0 + (size_t)row * 256 + tn * 32 + lane;
            uint4* cleared = p.out2 + (size_t)row * 512 + tn * 64 + lane;
            float dot[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const Oct o = oct_of(a[i]);
                float sum = 0.0f;
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    sum = fmaf(bf_lo(x[i].w[j]), bf_lo(o.w[j]), sum);
                    sum = fmaf(bf_hi(x[i].w[j]), bf_hi(o.w[j]), sum);
                }
                dot[i] = sum;
                to[i * 256] = raw_of(x[i]);
                __stcs(cleared + i * 512, make_uint4(0u, 0u, 0u, 0u));
                __stcs(cleared + i * 512 + 32, make_uint4(0u, 0u, 0u, 0u));
            }
#pragma unroll
            for (int o = 1; o < 8; o <<= 1) {
#pragma unroll
                for (int i = 0; i < 4; ++i) dot[i] += __shfl_xor_sync(0xffffffffu, dot[i], o);
            }
            // 128 floats for each tile of 64 queries, in the order of the accumulator's columns.
            const int sample = row / p.tokens;
            const int token = row - sample * p.tokens;
            const int head = sample * 32 + tn * 4 + (lane >> 3);
            const int t = token & 63;
            const int place = (t >> 4) * 16 + ((t >> 1) & 3) * 4 + ((t >> 3) & 1) * 2;
            float* stat = (float*)p.out1 + ((size_t)head * (p.tokens >> 6) + (token >> 6)) * 128 + place;
            if ((lane & 7) == 0) {
                const float to_two = 1.4426950408889634f;
                *(float2*)(stat) = make_float2(__uint_as_float(b[0].x) * to_two, __uint_as_float(b[0].y) * to_two);
                *(float2*)(stat + 4) = make_float2(__uint_as_float(b[0].z) * to_two, __uint_as_float(b[0].w) * to_two);
                *(float2*)(stat + 64) = make_float2(dot[0], dot[1]);
                *(float2*)(stat + 68) = make_float2(dot[2], dot[3]);
            }
        } else {
            uint4* to = p.out0 + (size_t)row * 256 + tn * 32 + lane;
#pragma unroll
            for (int i = 0; i < 4; ++i) to[i * 256] = raw_of(x[i]);
        }
    }
}

template <int MODE>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
product_kernel(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b0,
               const __grid_constant__ CUtensorMap map_b1, const __grid_constant__ CUtensorMap map_b2,
               const ProductJob p) {
    constexpr bool B_IS_KN = (MODE == MODE_DGLU || MODE == MODE_DQKV || MODE == MODE_DOUT);
    extern __shared__ unsigned char product_shared[];
    const uint32_t ring = (smem_address(product_shared) + 1023u) & ~1023u;
    const uint32_t staging = ring + (uint32_t)(RING_DEPTH * RING_SLOT);
    const uint32_t full = staging + (uint32_t)STAGING_SIZE;
    const uint32_t empty = full + 32u;
    const uint32_t tile_full = full + 64u;
    const uint32_t tile_empty = full + 72u;

    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int lane = (int)(threadIdx.x & 31);
    const int cta = (int)(blockIdx.x & 1);
    const int first_tile = (int)(blockIdx.x >> 1);
    const int clusters = (int)(gridDim.x >> 1);
    const int tiles = p.pairs_m * p.tiles_n;

    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t s = 0; s < (uint32_t)RING_DEPTH; ++s) {
            mbarrier_init(full + 8u * s, 1);
            mbarrier_init(empty + 8u * s, 16);  // eight warps in each of two blocks
        }
        mbarrier_init(tile_full, 256);
        mbarrier_init(tile_empty, 96);
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();
    cluster_sync();

    if (warp < 8) {
        // ---- products
        float acc[128];
#pragma unroll
        for (int i = 0; i < 128; ++i) acc[i] = 0.0f;
        const uint32_t release = cluster_address(empty, (uint32_t)(lane & 1));
        const uint32_t a_offset = (uint32_t)(warp >> 2) * 8192u;
        uint32_t s = 0;
        int lap = 0;
        int turn = 0;
#pragma unroll 1
        for (int tile = first_tile; tile < tiles; tile += clusters) {
            uint32_t previous = 0;
            int kb = 0;
#pragma unroll 1
            do {
                mbarrier_wait(full + 8u * s, lap);
                const uint32_t slot = ring + s * (uint32_t)RING_SLOT;
                const uint64_t da = wgmma_descriptor(slot + a_offset);
                const uint64_t db = wgmma_descriptor(slot + 16384u, B_IS_KN ? 8192u : 16u);
                wgmma_fence();
#pragma unroll
                for (int step = 0; step < 4; ++step) {
                    const uint64_t left = da + (uint64_t)(2 * step);
                    const uint64_t right = db + (uint64_t)((B_IS_KN ? 128 : 2) * step);
                    wgmma<256, __nv_bfloat16, B_IS_KN>(acc, left, right, (step > 0 || kb > 0) ? 1 : 0);
                }
                wgmma_commit();
                wgmma_wait<1>();
                if (kb > 0 && lane < 2) mbarrier_arrive_cluster(release + 8u * previous);
                previous = s;
                if (++s == (uint32_t)RING_DEPTH) { s = 0; lap ^= 1; }
            } while (++kb < p.kblocks);
            wgmma_wait<0>();
            fence_registers(acc);
            if (lane < 2) mbarrier_arrive_cluster(release + 8u * previous);

            mbarrier_wait(tile_empty, turn ^ 1);
            __syncwarp();
            const uint32_t line = staging + (uint32_t)((warp * 16 + (lane & 15)) * 512);
#pragma unroll
            for (int j = 0; j < 16; ++j) {
                uint32_t packed[4];
#pragma unroll
                for (int i = 0; i < 4; ++i) packed[i] = bf_pack(acc[8 * j + 2 * i], acc[8 * j + 2 * i + 1]);
                const uint32_t low = (uint32_t)(((2 * (j & 3) + (lane >> 4)) ^ (lane & 7)) << 4);
                const uint32_t at = line + low + (uint32_t)((j >> 2) * 128);
                stmatrix_x4(at, packed);
            }
            __syncwarp();
            mbarrier_arrive(tile_full);
            turn ^= 1;
        }
    } else if (warp == 8) {
        // ---- loads
        if (lane == 0) {
            uint32_t s = 0;
            int lap = 0;
#pragma unroll 1
            for (int tile = first_tile; tile < tiles; tile += clusters) {
                int m0, tn;
                locate_tile(tile, p.pairs_m, p.tiles_n, cta, m0, tn);
                const CUtensorMap* weight = &map_b0;
                int n0 = tn * 256 + cta * 128;
                if constexpr (MODE == MODE_QKV) {
                    if (tn >= 10) {
                        weight = &map_b2; n0 -= 2560;
                    } else if (tn >= 8) {
                        weight = &map_b1; n0 -= 2048;
                    }
                }
                if constexpr (MODE == MODE_GLU) {
                    if (cta == 1) weight = &map_b1;
                    n0 = tn * 128;
                }
#pragma unroll 1
                for (int kb = 0; kb < p.kblocks; ++kb) {
                    const int k = kb * 64;
                    int kw = k;
                    if constexpr (MODE == MODE_DQKV) {
                        if (k >= 2560) {
                            weight = &map_b2; kw = k - 2560;
                        } else if (k >= 2048) {
                            weight = &map_b1; kw = k - 2048;
                        }
                    }
                    const uint32_t slot = ring + s * (uint32_t)RING_SLOT;
                    const uint32_t mine = slot + 16384u + (uint32_t)cta * 16384u;
                    const uint32_t bar = full + 8u * s;
                    mbarrier_wait(empty + 8u * s, lap ^ 1);
                    mbarrier_arrive_expect(bar, RING_SLOT);
                    if constexpr (B_IS_KN) {
                        tma_load_multicast(mine, *weight, bar, (uint16_t)3, n0, kw);
                        tma_load_multicast(mine + 8192u, *weight, bar, (uint16_t)3, n0 + 64, kw);
                    } else {
                        tma_load_multicast(mine, *weight, bar, (uint16_t)3, kw, n0);
                    }
                    tma_load(slot, map_a, bar, k, m0);
                    if (++s == (uint32_t)RING_DEPTH) { s = 0; lap ^= 1; }
                }
            }
        }
    } else {
        // ---- epilogue: groups of four rows, dealt out to three warps
        const int e = warp - 9;
        int turn = 0;
#pragma unroll 1
        for (int tile = first_tile; tile < tiles; tile += clusters) {
            int m0, tn;
            locate_tile(tile, p.pairs_m, p.tiles_n, cta, m0, tn);
            const int valid = min(128, p.rows - m0);  // not positive past the end
            uint4 a[4], b[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                a[i] = make_uint4(0u, 0u, 0u, 0u);
                b[i] = make_uint4(0u, 0u, 0u, 0u);
            }
            if (4 * e < valid) fetch_rows<MODE>(p, m0 + 4 * e, tn, lane, a, b);
#pragma unroll
            for (int i = 1; i < 4; ++i) {
                if (4 * e + 12 * i < valid) warm_rows<MODE>(p, m0 + 4 * e + 12 * i, tn, lane);
            }
            mbarrier_wait(tile_full, turn);
#pragma unroll 1
            for (int r0 = 4 * e; r0 < valid; r0 += 12) {
                uint4 next_a[4], next_b[4];
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    next_a[i] = make_uint4(0u, 0u, 0u, 0u);
                    next_b[i] = make_uint4(0u, 0u, 0u, 0u);
                }
                if (r0 + 12 < valid) fetch_rows<MODE>(p, m0 + r0 + 12, tn, lane, next_a, next_b);
                if (r0 + 48 < valid) warm_rows<MODE>(p, m0 + r0 + 48, tn, lane);
                finish_rows<MODE>(p, staging, r0, m0 + r0, tn, lane, a, b);
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    a[i] = next_a[i];
                    b[i] = next_b[i];
                }
            }
            mbarrier_arrive(tile_empty);
            turn ^= 1;
        }
    }
    __syncwarp();
    cluster_sync();
}

static CUtensorMap matrix_map(const void* pointer, int columns, int rows, int box_rows) {
    const int64_t sizes[2] = {(int64_t)columns, (int64_t)rows};
    const int64_t box[2] = {(int64_t)64, (int64_t)box_rows};
    return tensor_map((const __nv_bfloat16*)pointer, sizes, box);
}

// Runs before the maps are made, so that this thread has its context.
template <int MODE>
static void prepare_product() {
    cudaFuncSetAttribute(product_kernel<MODE>, cudaFuncAttributeMaxDynamicSharedMemorySize, PRODUCT_SMEM);
}

template <int MODE>
static void launch_product(const CUtensorMap& a, const CUtensorMap& b0, const CUtensorMap& b1,
                           const CUtensorMap& b2, const void* in0, const void* in1, void* out0, void* out1,
                           void* out2, int rows, int tokens, int tiles_n, int depth, cudaStream_t stream) {
    ProductJob p;
    p.in0 = (const uint4*)in0;
    p.in1 = (const uint4*)in1;
    p.out0 = (uint4*)out0;
    p.out1 = (uint4*)out1;
    p.out2 = (uint4*)out2;
    p.rows = rows;
    p.tokens = tokens;
    p.pairs_m = (rows + 255) / 256;
    p.tiles_n = tiles_n;
    p.kblocks = depth / 64;
    int device = 0;
    int sms = 132;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    const int most = sms >= 2 ? sms / 2 : 1;
    const int tiles = p.pairs_m * tiles_n;
    const int waves = (tiles + most - 1) / most;
    const int clusters = (tiles + waves - 1) / waves;
    product_kernel<MODE><<<2 * clusters, 384, PRODUCT_SMEM, stream>>>(a, b0, b1, b2, p);
}

extern "C" void qkv_rope(void* n, void* wq, void* wk, void* wv, void* cosines, void* sines, void* q, void* k, void* v, int rows, int tokens, cudaStream_t stream) {
    prepare_product<MODE_QKV>();
    const CUtensorMap a = matrix_map(n, 2048, rows, 128);
    const CUtensorMap b0 = matrix_map(wq, 2048, 2048, 128);
    const CUtensorMap b1 = matrix_map(wk, 2048, 512, 128);
    const CUtensorMap b2 = matrix_map(wv, 2048, 512, 128);
    launch_product<MODE_QKV>(a, b0, b1, b2, cosines, sines, q, k, v, rows, tokens, 12, 2048, stream);
}

extern "C" void linear_residual(void* x, void* w, void* residual, void* out, int rows, int depth, cudaStream_t stream) {
    prepare_product<MODE_RES>();
    const CUtensorMap a = matrix_map(x, depth, rows, 128);
    const CUtensorMap b = matrix_map(w, depth, 2048, 128);
    launch_product<MODE_RES>(a, b, b, b, residual, nullptr, out, nullptr, nullptr, rows, 1, 8, depth, stream);
}

extern "C" void swiglu_forward(void* n, void* wg, void* wu, void* g, void* u, void* h, int rows, cudaStream_t stream) {
    prepare_product<MODE_GLU>();
    const CUtensorMap a = matrix_map(n, 2048, rows, 128);
    const CUtensorMap b0 = matrix_map(wg, 2048, 8192, 128);
    const CUtensorMap b1 = matrix_map(wu, 2048, 8192, 128);
    launch_product<MODE_GLU>(a, b0, b1, b1, nullptr, nullptr, g, u, h, rows, 1, 64, 2048, stream);
}

extern "C" void swiglu_backward(void* dy, void* wd, void* g, void* u, void* dg, void* du, void* h, int rows, cudaStream_t stream) {
    prepare_product<MODE_DGLU>();
    const CUtensorMap a = matrix_map(dy, 2048, rows, 128);
    const CUtensorMap b = matrix_map(wd, 8192, 2048, 64);
    launch_product<MODE_DGLU>(a, b, b, b, g, u, dg, du, h, rows, 1, 32, 2048, stream);
}

extern "C" void qkv_backward(void* dqkv, void* wq, void* wk, void* wv, void* out, int rows, cudaStream_t stream) {
    prepare_product<MODE_DQKV>();
    const CUtensorMap a = matrix_map(dqkv, 3072, rows, 128);
    const CUtensorMap b0 = matrix_map(wq, 2048, 2048, 64);
    const CUtensorMap b1 = matrix_map(wk, 2048, 512, 64);
    const CUtensorMap b2 = matrix_map(wv, 2048, 512, 64);
    launch_product<MODE_DQKV>(a, b0, b1, b2, nullptr, nullptr, out, nullptr, nullptr, rows, 1, 8, 3072, stream);
}

extern "C" void output_backward(void* dmid, void* wo, void* attended, void* lse, void* dout, void* stats, void* dq, int rows, int tokens, cudaStream_t stream) {
    prepare_product<MODE_DOUT>();
    const CUtensorMap a = matrix_map(dmid, 2048, rows, 128);
    const CUtensorMap b = matrix_map(wo, 2048, 2048, 64);
    launch_product<MODE_DOUT>(a, b, b, b, attended, lse, dout, stats, dq, rows, tokens, 8, 2048, stream);
}

// ------------------------------------------------------------------ attention backward

#if ATT_SCHEDULE < 4

constexpr bool ATT_DRAINS = (ATT_SCHEDULE & 1) == 0;
constexpr bool ATT_SPLITS = (ATT_SCHEDULE & 2) != 0;
constexpr uint32_t ATT_DEPTH = 5;
constexpr uint32_t ATT_SLOT = 32768;                            // Q, dO, and dS^T
constexpr uint32_t ATT_RING = 32768;                            // before it: K and V, later dQ^T twice
constexpr uint32_t ATT_STATS = ATT_RING + ATT_DEPTH * ATT_SLOT;
constexpr uint32_t ATT_FULL = ATT_STATS + ATT_DEPTH * 512;
constexpr uint32_t ATT_READY = ATT_FULL + 40;
constexpr uint32_t ATT_KEYS = ATT_FULL + 80;
constexpr int ATT_SMEM = (int)ATT_FULL + 128 + 1024;

__device__ __forceinline__ float att_pow2(float x) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}
__device__ __forceinline__ float4 att_read4(uint32_t at) {
    float4 v;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(at)
                 : "memory");
    return v;
}
template <int WORDS>
__device__ __forceinline__ void att_hold(uint32_t (&words)[WORDS]) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) asm volatile("" : "+r"(words[i])::"memory");
}
__device__ __forceinline__ void att_take_turn(int id) {
    asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory");
}
__device__ __forceinline__ void att_give_turn(int id) {
    asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory");
}
__device__ __forceinline__ void att_third_sync() {
    asm volatile("bar.sync 1, 128;" ::: "memory");
}

// Loads query tile `qt` of `head` (which counts on through the batch) into a stage.
__device__ __forceinline__ void att_load(const CUtensorMap& map_q, const CUtensorMap& map_do, const float* stats,
                                         uint32_t base, uint32_t stage, int head, int qt, int tokens) {
    const uint32_t slot = base + ATT_RING + stage * ATT_SLOT;
    const uint32_t second = slot + 8192u;
    const uint32_t numbers = base + ATT_STATS + stage * 512u;
    const uint32_t bar = base + ATT_FULL + 8u * stage;
    const int column = (head & 31) * 64;
    const int row = (head >> 5) * tokens + qt * 64;
    mbarrier_arrive_expect(bar, 16384 + 512);
    tma_load(slot, map_q, bar, column, row);
    tma_load(second, map_do, bar, column, row);
    bulk_load(numbers, (const void*)(stats + (size_t)(head * (tokens >> 6) + qt) * 128), bar, 512);
}

__global__ void __launch_bounds__(384, 1)
attention_backward_kernel(const __grid_constant__ CUtensorMap map_q, const __grid_constant__ CUtensorMap map_do,
                          const __grid_constant__ CUtensorMap map_k, const __grid_constant__ CUtensorMap map_v,
                          const float* stats, float* dq, const uint32_t* cosines, const uint32_t* sines,
                          uint32_t* dqkv, int tokens, int chunk) {
    extern __shared__ unsigned char attention_shared[];
    const uint32_t base = (smem_address(attention_shared) + 1023u) & ~1023u;
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int lane = (int)(threadIdx.x & 31);

    // Chunks of (sample, KV head) groups; in each, the longest key blocks first. Waves walk the
    // queries in alternate directions, so that blocks which run together share tiles in L2.
    const int nq = tokens >> 6;
    const int per = chunk * (tokens >> 7);
    const int part = (int)blockIdx.x / per;
    const int within = (int)blockIdx.x - part * per;
    const int kblock = within / chunk;
    const int group = part * chunk + within - kblock * chunk;
    const bool rising = (((kblock * chunk) >> 7) & 1) != 0;
    const int first_qt = rising ? 2 * kblock : nq - 1;
    const int direction = rising ? 1 : -1;
    const int steps = 4 * (nq - 2 * kblock);  // at least 8

    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t s = 0; s < ATT_DEPTH; ++s) {
            mbarrier_init(base + ATT_FULL + 8u * s, 1);
            mbarrier_init(base + ATT_READY + 8u * s, 8);
        }
        mbarrier_init(base + ATT_KEYS, 1);
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();

    if (warp < 8) {
        // ---- 64 keys a warp group: S^T, dP^T, dV and dK
        setmaxnreg_inc<208>();
        const int wg = warp >> 2;
        const uint32_t spot = (uint32_t)((warp * 16 + (lane & 15)) * 128 + (((lane >> 4) ^ (lane & 7)) << 4));
        float dk[32], dv[32];
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            dk[i] = 0.0f;
            dv[i] = 0.0f;
        }
        fence_registers(dk);
        fence_registers(dv);

        uint32_t kf[16], vf[16];
        mbarrier_wait(base + ATT_KEYS, 0);
        __syncwarp();
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t k_at = base + (spot ^ (uint32_t)(j << 5));
            const uint32_t v_at = k_at + 16384u;
            ldmatrix_x4(kf + 4 * j, k_at);
            ldmatrix_x4(vf + 4 * j, v_at);
        }
        att_hold(kf);
        att_hold(vf);
#if ATT_TURNS
        if (wg == 1) att_give_turn(2);
#endif

        const int kt = 2 * kblock + wg;
        uint32_t s = 0;
        int lap = 0;
        int it = 0;
#pragma unroll 1
        do {
            const uint32_t slot = base + ATT_RING + s * ATT_SLOT;
            const uint32_t numbers = base + ATT_STATS + s * 512u + (uint32_t)((lane & 3) * 16);
            const uint64_t along = wgmma_descriptor(slot);          // as [n, k]
            const uint64_t across = wgmma_descriptor(slot, 8192u);  // as [k, n]
            float sc[32], dp[32];
            uint32_t pp[16], dd[16];

            mbarrier_wait(base + ATT_FULL + 8u * s, lap);
            wgmma_fence();
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, false>(sc, kf + 4 * j, along + (uint64_t)(2 * j), j > 0 ? 1 : 0);
            if constexpr (ATT_SPLITS) wgmma_commit();
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, false>(dp, vf + 4 * j, along + (uint64_t)(512 + 2 * j), j > 0 ? 1 : 0);
            wgmma_commit();
#if ATT_TURNS
            att_take_turn(2 + wg);
#endif
            if constexpr (ATT_SPLITS) {
                wgmma_wait<1>();
                fence_registers(sc);
            } else {
                wgmma_wait<0>();
                fence_registers(sc);
                fence_registers(dp);
            }

            const int qt = first_qt + direction * (it >> 2);
            if (qt <= kt) {
                const int limit = (kt - qt) * 64 + (warp & 3) * 16 + (lane >> 2) - 2 * (lane & 3);
#pragma unroll
                for (int i = 0; i < 32; ++i) {
                    if (8 * (i >> 2) + (i & 1) - 8 * ((i >> 1) & 1) < limit) sc[i] = __uint_as_float(0xff800000u);
                }
            }

            const float factor = 0.125f * 1.4426950408889634f;
            if constexpr (ATT_SPLITS) {
                float pr[32];
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float4 l = att_read4(numbers + (uint32_t)(64 * j));
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        const int at = 8 * j + 2 * i;
                        pr[at] = att_pow2(fmaf(sc[at], factor, -(i < 2 ? l.x : l.z)));
                        pr[at + 1] = att_pow2(fmaf(sc[at + 1], factor, -(i < 2 ? l.y : l.w)));
                        pp[4 * j + i] = bf_pack(pr[at], pr[at + 1]);
                    }
                }
                att_hold(pp);
#if ATT_TURNS
                if (wg == 0 || it + 1 < steps) att_give_turn(3 - wg);
#endif
                wgmma_fence();
#pragma unroll
                for (int j = 0; j < 4; ++j)
                    wgmma<64, __nv_bfloat16, true>(dv, pp + 4 * j, across + (uint64_t)(512 + 128 * j), 1);
                wgmma_commit();
                wgmma_wait<1>();
                fence_registers(dp);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float4 d = att_read4(numbers + (uint32_t)(256 + 64 * j));
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        const int at = 8 * j + 2 * i;
                        dd[4 * j + i] = bf_pack(pr[at] * (dp[at] - (i < 2 ? d.x : d.z)),
                                                pr[at + 1] * (dp[at + 1] - (i < 2 ? d.y : d.w)));
                    }
                }
                att_hold(dd);
            } else {
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float4 l = att_read4(numbers + (uint32_t)(64 * j));
                    const float4 d = att_read4(numbers + (uint32_t)(256 + 64 * j));
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        const int at = 8 * j + 2 * i;
                        const float p0 = att_pow2(fmaf(sc[at], factor, -(i < 2 ? l.x : l.z)));
                        const float p1 = att_pow2(fmaf(sc[at + 1], factor, -(i < 2 ? l.y : l.w)));
                        pp[4 * j + i] = bf_pack(p0, p1);
                        dd[4 * j + i] = bf_pack(p0 * (dp[at] - (i < 2 ? d.x : d.z)),
                                                p1 * (dp[at + 1] - (i < 2 ? d.y : d.w)));
                    }
                }
                att_hold(pp);
                att_hold(dd);
#if ATT_TURNS
                if (wg == 0 || it + 1 < steps) att_give_turn(3 - wg);
#endif
            }

            // This stage was refilled only after its last dS^T had been used.
            const uint32_t line = slot + 16384u + spot;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const uint32_t at = line ^ (uint32_t)(j << 5);
                stmatrix_x4(at, dd + 4 * j);
            }

            wgmma_fence();
            if constexpr (!ATT_SPLITS) {
#pragma unroll
                for (int j = 0; j < 4; ++j)
                    wgmma<64, __nv_bfloat16, true>(dv, pp + 4 * j, across + (uint64_t)(512 + 128 * j), 1);
            }
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, true>(dk, dd + 4 * j, across + (uint64_t)(128 * j), 1);
            wgmma_commit();

            // Says that dS^T is there, and that this warp is done with the step before.
            fence_proxy_async_shared();
            __syncwarp();
            if (lane == 0) mbarrier_arrive(base + ATT_READY + 8u * s);
            __syncwarp();
            if (++s == ATT_DEPTH) { s = 0; lap ^= 1; }
            if constexpr (ATT_DRAINS) wgmma_wait<0>();
        } while (++it < steps);
        wgmma_wait<0>();
        fence_registers(dk);
        fence_registers(dv);

        const int token = kblock * 128 + warp * 16 + (lane >> 2);
        uint32_t cs[16], sn[16];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
            for (int g = 0; g < 8; ++g) {
                const int at = (token + 8 * r) * 32 + 4 * g + (lane & 3);
                cs[8 * r + g] = cosines[at];
                sn[8 * r + g] = sines[at];
            }
        }
        uint32_t* to = dqkv + ((size_t)(group >> 3) * tokens + token) * 1536 + 1024 + (group & 7) * 32 + (lane & 3);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
            for (int g = 0; g < 8; ++g)
                to[r * 8 * 1536 + 256 + 4 * g] = bf_pack(dv[4 * g + 2 * r], dv[4 * g + 2 * r + 1]);
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
            for (int g = 0; g < 4; ++g) {
                const int at = 4 * g + 2 * r;
                const uint32_t a = bf_pack(dk[at] * 0.125f, dk[at + 1] * 0.125f);
                const uint32_t b = bf_pack(dk[at + 16] * 0.125f, dk[at + 17] * 0.125f);
                to[r * 8 * 1536 + 4 * g] = bf_add(bf_mul(a, cs[8 * r + g]), bf_mul(b, sn[8 * r + g + 4]));
                to[r * 8 * 1536 + 4 * g + 16] =
                    bf_add(bf_mul(b, cs[8 * r + g + 4]), bf_mul(a ^ 0x80008000u, sn[8 * r + g]));
            }
        }
    } else {
        // ---- dQ^T = K^T dS^T, and the loads
        setmaxnreg_dec<88>();
        const int t = (int)threadIdx.x - 256;
        if (warp == 9) {
            if (lane == 0) {
                const uint32_t bar = base + ATT_KEYS;
                const uint32_t values = base + 16384u;
                const int column = (group & 7) * 64;
                const int row = (group >> 3) * tokens + kblock * 128;
                mbarrier_arrive_expect(bar, 32768);
                tma_load(base, map_k, bar, column, row);
                tma_load(values, map_v, bar, column, row);
#pragma unroll 1
                for (int i = 0; i < 4; ++i)
                    att_load(map_q, map_do, stats, base, (uint32_t)i, group * 4 + i, first_qt, tokens);
            }
        }
        __syncwarp();

        uint32_t kf[32];
        mbarrier_wait(base + ATT_KEYS, 0);
        __syncwarp();
        const int piece = 2 * (warp - 8) + ((lane >> 3) & 1);
        const uint32_t from = base + (uint32_t)(((lane & 7) + 8 * (lane >> 4)) * 128 + ((piece ^ (lane & 7)) << 4));
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(kf[4 * j]), "=r"(kf[4 * j + 1]), "=r"(kf[4 * j + 2]), "=r"(kf[4 * j + 3])
                         : "r"(from + (uint32_t)(2048 * j))
                         : "memory");
        }
        att_hold(kf);
        att_third_sync();  // after the first dS^T, nobody needs K and V in shared memory

        uint32_t s = 0;
        int lap = 0;
        int it = 0;
#pragma unroll 1
        do {
            const uint32_t scores = base + ATT_RING + s * ATT_SLOT + 16384u;
            const uint64_t across = wgmma_descriptor(scores, 8192u);
            float acc[32];
            mbarrier_wait(base + ATT_READY + 8u * s, lap);
            wgmma_fence();
#pragma unroll
            for (int j = 0; j < 8; ++j)
                wgmma<64, __nv_bfloat16, true>(acc, kf + 4 * j, across + (uint64_t)(128 * j), j > 0 ? 1 : 0);
            wgmma_commit();
            wgmma_wait<0>();
            fence_registers(acc);

            const int head = group * 4 + (it & 3);
            const int qt = first_qt + direction * (it >> 2);
            float* sums = dq + (size_t)(head * nq + qt) * 4096;
#if ATT_DIRECT
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                             :
                             : "l"(sums + 4 * t + 512 * j), "f"(acc[4 * j]), "f"(acc[4 * j + 1]),
                               "f"(acc[4 * j + 2]), "f"(acc[4 * j + 3])
                             : "memory");
            }
            att_third_sync();
#else
            const uint32_t buffer = base + (uint32_t)(it & 1) * 16384u;
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                             :
                             : "r"(buffer + (uint32_t)(16 * t + 2048 * j)), "f"(acc[4 * j]), "f"(acc[4 * j + 1]),
                               "f"(acc[4 * j + 2]), "f"(acc[4 * j + 3])
                             : "memory");
            }
            fence_proxy_async_shared();
            // Frees the other buffer for the next step.
            if (t == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
            __syncwarp();
            att_third_sync();
            if (t == 0) {
                asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                             :
                             : "l"(sums), "r"(buffer), "r"(16384)
                             : "memory");
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
            }
#endif
            // Step it + 4 has the same head and the next tile, and takes the stage of step it - 1.
            if (t == 32 && it + 4 < steps) {
                const uint32_t stage = (s == 0u) ? ATT_DEPTH - 1u : s - 1u;
                att_load(map_q, map_do, stats, base, stage, head, qt + direction, tokens);
            }
            __syncwarp();
            if (++s == ATT_DEPTH) { s = 0; lap ^= 1; }
        } while (++it < steps);
#if !ATT_DIRECT
        if (t == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
#endif
    }
}

// A block a tile: turns dQ^T, in accumulator order, into scaled and rotated rows of dqkv.
__global__ void __launch_bounds__(128)
finish_dq_kernel(const float4* __restrict__ dq, const uint4* __restrict__ cosines, const uint4* __restrict__ sines,
                 uint4* __restrict__ out, int tokens) {
    __shared__ uint4 turned[64 * 9];
    const int t = (int)threadIdx.x;
    const int tile = (int)(gridDim.x - 1 - blockIdx.x);
    const int nq = tokens >> 6;
    const int head = tile / nq;
    const int qt = tile - head * nq;
    float4 v[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) v[j] = __ldcs(dq + (size_t)tile * 1024 + j * 128 + t);

    unsigned short* cells = (unsigned short*)turned;
    const int d = (t >> 5) * 16 + ((t & 31) >> 2);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        const int at = (8 * j + 2 * (t & 3)) * 72 + d;
        const uint32_t upper = bf_pack(v[j].x * 0.125f, v[j].y * 0.125f);
        const uint32_t lower = bf_pack(v[j].z * 0.125f, v[j].w * 0.125f);
        cells[at] = (unsigned short)(upper & 0xffffu);
        cells[at + 72] = (unsigned short)(upper >> 16);
        cells[at + 8] = (unsigned short)(lower & 0xffffu);
        cells[at + 80] = (unsigned short)(lower >> 16);
    }
    __syncthreads();

    const int c = t & 3;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int r = 32 * i + (t >> 2);
        const int token = qt * 64 + r;
        const int at = token * 8 + c;
        const Oct c1 = oct_of(cosines[at]), c2 = oct_of(cosines[at + 4]);
        const Oct s1 = oct_of(sines[at]), s2 = oct_of(sines[at + 4]);
        Oct d1 = oct_of(turned[r * 9 + c]);
        Oct d2 = oct_of(turned[r * 9 + c + 4]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t a = d1.w[j], b = d2.w[j];
            d1.w[j] = bf_add(bf_mul(a, c1.w[j]), bf_mul(b, s2.w[j]));
            d2.w[j] = bf_add(bf_mul(b, c2.w[j]), bf_mul(a ^ 0x80008000u, s1.w[j]));
        }
        uint4* to = out + ((size_t)(head >> 5) * tokens + token) * 384 + (head & 31) * 8 + c;
        to[0] = raw_of(d1);
        to[4] = raw_of(d2);
    }
}

#endif

extern "C" void attention_backward(void* q, void* k, void* v, void* dout, void* stats, void* dq, void* cosines, void* sines, void* dqkv, int batch, int tokens, cudaStream_t stream) {
#if ATT_SCHEDULE < 4
    cudaFuncSetAttribute(attention_backward_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, ATT_SMEM);
    const int rows = batch * tokens;
    const CUtensorMap map_q = matrix_map(q, 2048, rows, 64);
    const CUtensorMap map_do = matrix_map(dout, 2048, rows, 64);
    const CUtensorMap map_k = matrix_map(k, 512, rows, 128);
    const CUtensorMap map_v = matrix_map(v, 512, rows, 128);
    const int groups = batch * 8;
    const int chunk = (groups % 16 == 0 && tokens >= 2048) ? 16 : groups;
    attention_backward_kernel<<<groups * (tokens / 128), 384, ATT_SMEM, stream>>>(
        map_q, map_do, map_k, map_v, (const float*)stats, (float*)dq, (const uint32_t*)cosines,
        (const uint32_t*)sines, (uint32_t*)dqkv, tokens, chunk);
    finish_dq_kernel<<<batch * 32 * (tokens / 64), 128, 0, stream>>>(
        (const float4*)dq, (const uint4*)cosines, (const uint4*)sines, (uint4*)dqkv, tokens);
#endif
}

// ------------------------------------------------------------------ RMSNorm

// A warp a row.
__global__ void __launch_bounds__(128)
norm_forward_kernel(const uint4* __restrict__ x, const uint4* __restrict__ w, uint4* __restrict__ n,
                    float* __restrict__ rstd, int rows) {
    const int lane = threadIdx.x & 31;
    const int row = blockIdx.x * 4 + (threadIdx.x >> 5);
    if (row >= rows) return;
    const size_t at = (size_t)row * 256 + lane;
    Oct v[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = oct_of(x[at + i * 32]);
    float even = 0.0f, odd = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float lo = bf_lo(v[i].w[j]), hi = bf_hi(v[i].w[j]);
            even = fmaf(lo, lo, even);
            odd = fmaf(hi, hi, odd);
        }
    }
    const float r = rsqrtf(lanes_total(even + odd) * (1.0f / 2048.0f) + 1e-5f);
    if (lane == 0) rstd[row] = r;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const Oct scale = oct_of(w[lane + i * 32]);
        Oct o;
#pragma unroll
        for (int j = 0; j < 4; ++j)
            o.w[j] = bf_mul(scale.w[j], bf_pack(bf_lo(v[i].w[j]) * r, bf_hi(v[i].w[j]) * r));
        n[at + i * 32] = raw_of(o);
    }
}

// Two rows a turn, eight columns a thread. `grad` holds the gradient of the norm's output, and
// is replaced by that of its input plus the residual's. `n` gets the norm's output again.
__global__ void __launch_bounds__(256, 3)
norm_backward_kernel(uint4* grad, const uint4* __restrict__ x, const uint4* __restrict__ dres,
                     const uint4* __restrict__ w, const float* __restrict__ rstd, uint4* __restrict__ n,
                     float4* __restrict__ partial, int rows) {
    __shared__ float sums[2][2][8];
    const int t = threadIdx.x;
    const Oct scale = oct_of(w[t]);
    float dw[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) dw[j] = 0.0f;
    int side = 0;
#pragma unroll 1
    for (int row = blockIdx.x * 2; row < rows; row += gridDim.x * 2) {
        const size_t at = (size_t)row * 256 + t;
        Oct d[2], v[2], extra[2];
        float r[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            d[i] = oct_of(grad[at + i * 256]);
            v[i] = oct_of(x[at + i * 256]);
            extra[i] = oct_of(dres[at + i * 256]);
            r[i] = rstd[row + i];
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            float dot = 0.0f;
            Oct o;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float lo = bf_lo(v[i].w[j]) * r[i], hi = bf_hi(v[i].w[j]) * r[i];
                const uint32_t unit = bf_pack(lo, hi);
                o.w[j] = bf_mul(scale.w[j], unit);
                const uint32_t term = bf_mul(d[i].w[j], unit);
                dw[2 * j] += bf_lo(term);
                dw[2 * j + 1] += bf_hi(term);
                d[i].w[j] = bf_mul(d[i].w[j], scale.w[j]);
                dot = fmaf(bf_lo(d[i].w[j]), lo, dot);
                dot = fmaf(bf_hi(d[i].w[j]), hi, dot);
            }
            n[at + i * 256] = raw_of(o);
            dot = lanes_total(dot);
            if ((t & 31) == 0) sums[side][i][t >> 5] = dot;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            float mean = 0.0f;
#pragma unroll
            for (int j = 0; j < 8; ++j) mean += sums[side][i][j];
            mean *= 1.0f / 2048.0f;
            Oct o;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float lo = bf_lo(v[i].w[j]) * r[i], hi = bf_hi(v[i].w[j]) * r[i];
                const uint32_t dx = bf_pack(r[i] * (bf_lo(d[i].w[j]) - lo * mean),
                                            r[i] * (bf_hi(d[i].w[j]) - hi * mean));
                o.w[j] = bf_add(dx, extra[i].w[j]);
            }
            grad[at + i * 256] = raw_of(o);
        }
        side ^= 1;
    }
    float4* to = partial + (size_t)blockIdx.x * 512 + 2 * t;
    to[0] = make_float4(dw[0], dw[1], dw[2], dw[3]);
    to[1] = make_float4(dw[4], dw[5], dw[6], dw[7]);
}

__global__ void __launch_bounds__(1024)
add_partials_kernel(const float* __restrict__ partial, __nv_bfloat16* __restrict__ out, int count) {
    __shared__ float sums[32][33];
    const int lane = threadIdx.x & 31;
    const int warp = threadIdx.x >> 5;
    float total = 0.0f;
#pragma unroll 4
    for (int i = warp; i < count; i += 32) total += partial[(size_t)i * 2048 + blockIdx.x * 32 + lane];
    sums[warp][lane] = total;
    __syncthreads();
    total = lanes_total(sums[lane][warp]);
    if (lane == 0) out[blockIdx.x * 32 + warp] = __float2bfloat16(total);
}

extern "C" void norm_forward(void* x, void* w, void* n, void* rstd, int rows, cudaStream_t stream) {
    norm_forward_kernel<<<(rows + 3) / 4, 128, 0, stream>>>((const uint4*)x, (const uint4*)w, (uint4*)n,
                                                            (float*)rstd, rows);
}

extern "C" void norm_backward(void* grad, void* x, void* dres, void* w, void* rstd, void* n, void* partial, void* dw, int rows, int blocks, cudaStream_t stream) {
    norm_backward_kernel<<<blocks, 256, 0, stream>>>((uint4*)grad, (const uint4*)x, (const uint4*)dres,
                                                     (const uint4*)w, (const float*)rstd, (uint4*)n,
                                                     (float4*)partial, rows);
    add_partials_kernel<<<64, 1024, 0, stream>>>((const float*)partial, (__nv_bfloat16*)dw, blocks);
}

// ------------------------------------------------------------------ RoPE backward, after the library's attention

// A block a row, four threads a head. Packs dq, dk and dv into one [rows, 3072] matrix.
__global__ void __launch_bounds__(192)
rope_backward_kernel(const uint4* __restrict__ dq, const uint4* __restrict__ dk, const uint4* __restrict__ dv,
                     const uint4* __restrict__ cosines, const uint4* __restrict__ sines,
                     uint4* __restrict__ out, int tokens) {
    const int row = blockIdx.x;
    const int head = threadIdx.x >> 2;
    const int c = threadIdx.x & 3;
    const uint4* from;
    if (head < 32) from = dq + (size_t)row * 256 + head * 8;
    else if (head < 40) from = dk + (size_t)row * 64 + (head - 32) * 8;
    else from = dv + (size_t)row * 64 + (head - 40) * 8;
    Oct d1 = oct_of(from[c]);
    Oct d2 = oct_of(from[c + 4]);
    if (head < 40) {
        const int at = (row % tokens) * 8 + c;
        const Oct c1 = oct_of(cosines[at]), c2 = oct_of(cosines[at + 4]);
        const Oct s1 = oct_of(sines[at]), s2 = oct_of(sines[at + 4]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t a = d1.w[j], b = d2.w[j];
            d1.w[j] = bf_add(bf_mul(a, c1.w[j]), bf_mul(b, s2.w[j]));
            d2.w[j] = bf_add(bf_mul(b, c2.w[j]), bf_mul(a ^ 0x80008000u, s1.w[j]));
        }
    }
    uint4* to = out + (size_t)row * 384 + head * 8 + c;
    to[0] = raw_of(d1);
    to[4] = raw_of(d2);
}

extern "C" void rope_backward(void* dq, void* dk, void* dv, void* cosines, void* sines, void* out, int rows, int tokens, cudaStream_t stream) {
    rope_backward_kernel<<<rows, 192, 0, stream>>>((const uint4*)dq, (const uint4*)dk, (const uint4*)dv,
                                                   (const uint4*)cosines, (const uint4*)sines, (uint4*)out,
                                                   tokens);
}
"""
lib = build(SOURCE, ATT_SCHEDULE=ATT_SCHEDULE, ATT_TURNS=ATT_TURNS, ATT_DIRECT=ATT_DIRECT)

HIDDEN = 2048
INNER = 8192
SCALE = 0.125


def _attention_forward(q, k, v):
    """Takes and gives [batch, tokens, heads, 64]. Also gives what the backward pass needs."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.device.type == "cuda":
        result = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, True, False, scale=SCALE
        )
        out, state = result[0], (result[1], result[6], result[7])
    else:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1), 0.0, True, scale=SCALE
        )
        state = (lse,)
    return out.transpose(1, 2).contiguous(), state


def _library_attention_backward(dout, q, k, v, out, state):
    tokens = q.shape[1]
    dout, q, k, v, out = (t.transpose(1, 2) for t in (dout, q, k, v, out))
    if q.device.type == "cuda":
        lse, seed, offset = state
        dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            dout, q, k, v, out, lse, seed, offset, None, None, None, tokens, tokens, 0.0, True, scale=SCALE
        )
    else:
        dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dout, q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1), out, state[0], 0.0, True, scale=SCALE
        )
        dk = dk.unflatten(1, (8, 4)).sum(2)
        dv = dv.unflatten(1, (8, 4)).sum(2)
    return tuple(t.transpose(1, 2).contiguous() for t in (dq, dk, dv))


def _attention_backward(dmid, wo, q, k, v, attended, state, cos, sin):
    """From the gradient of the output projection's result to that of the packed QKV product."""
    batch, tokens = q.shape[0], q.shape[1]
    rows = batch * tokens
    dqkv = q.new_empty((rows, 3072))
    if ATT_SCHEDULE < 4 and tokens % 128 == 0:
        lse = state[0].contiguous()  # [batch, 32, tokens], float32
        dout = q.new_empty((rows, HIDDEN))
        stats = torch.empty((rows * 64,), dtype=torch.float32, device=q.device)
        dq = torch.empty((rows, HIDDEN), dtype=torch.float32, device=q.device)
        lib.output_backward(dmid, wo, attended, lse, dout, stats, dq, rows, tokens)
        lib.attention_backward(q, k, v, dout, stats, dq, cos, sin, dqkv, batch, tokens)
    else:
        dout = torch.mm(dmid, wo).view(batch, tokens, 32, 64)
        dq, dk, dv = _library_attention_backward(dout, q, k, v, attended, state)
        lib.rope_backward(dq, dk, dv, cos, sin, dqkv, rows, tokens)
    return dqkv


def _norm_forward(x, weight, rows):
    normed = x.new_empty((rows, HIDDEN))
    rstd = torch.empty((rows,), dtype=torch.float32, device=x.device)
    lib.norm_forward(x, weight, normed, rstd, rows)
    return normed, rstd


def _norm_backward(grad, x, dres, weight, rstd, rows):
    """Turns `grad`, a buffer of ours, into the input's gradient. Gives the normed input and dweight."""
    blocks = min(396, rows // 2)
    normed = x.new_empty((rows, HIDDEN))
    partial = torch.empty((blocks, HIDDEN), dtype=torch.float32, device=x.device)
    dweight = weight.new_empty((HIDDEN,))
    lib.norm_backward(grad, x, dres, weight, rstd, normed, partial, dweight, rows, blocks)
    return normed, dweight


class DecoderLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2):
        x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2 = (
            t.contiguous() for t in (x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2)
        )
        batch, tokens = x.shape[0], x.shape[1]
        rows = batch * tokens
        assert tokens % 4 == 0

        normed, rstd1 = _norm_forward(x, w1, rows)
        q = x.new_empty((batch, tokens, 32, 64))
        k = x.new_empty((batch, tokens, 8, 64))
        v = x.new_empty((batch, tokens, 8, 64))
        lib.qkv_rope(normed, wq, wk, wv, cos, sin, q, k, v, rows, tokens)
        del normed

        attended, state = _attention_forward(q, k, v)
        mid = x.new_empty((rows, HIDDEN))
        lib.linear_residual(attended, wo, x, mid, rows, HIDDEN)

        normed, rstd2 = _norm_forward(mid, w2, rows)
        g = x.new_empty((rows, INNER))
        u = x.new_empty((rows, INNER))
        h = x.new_empty((rows, INNER))
        lib.swiglu_forward(normed, wg, wu, g, u, h, rows)
        del normed

        out = x.new_empty((batch, tokens, HIDDEN))
        lib.linear_residual(h, wd, mid, out, rows, INNER)

        ctx.save_for_backward(
            x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2, rstd1, rstd2, q, k, v, attended, mid, g, u, *state
        )
        return out

    @staticmethod
    def backward(ctx, dy):
        (
            x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2, rstd1, rstd2, q, k, v, attended, mid, g, u, *state
        ) = ctx.saved_tensors
        need = ctx.needs_input_grad
        batch, tokens = x.shape[0], x.shape[1]
        rows = batch * tokens
        dy = dy.contiguous().view(rows, HIDDEN)

        # MLP
        dg = x.new_empty((rows, INNER))
        du = x.new_empty((rows, INNER))
        h = x.new_empty((rows, INNER))
        lib.swiglu_backward(dy, wd, g, u, dg, du, h, rows)
        dwd = torch.mm(dy.t(), h) if need[9] else None
        del h

        dmid = torch.mm(du, wu)
        dmid.addmm_(dg, wg)
        normed, dw2 = _norm_backward(dmid, mid, dy, w2, rstd2, rows)
        dwg = torch.mm(dg.t(), normed) if need[7] else None
        del dg
        dwu = torch.mm(du.t(), normed) if need[8] else None
        del du, normed

        # Attention
        dwo = torch.mm(dmid.t(), attended.view(rows, HIDDEN)) if need[6] else None
        dqkv = _attention_backward(dmid, wo, q, k, v, attended, state, cos, sin)

        dx = x.new_empty((batch, tokens, HIDDEN))
        lib.qkv_backward(dqkv, wq, wk, wv, dx, rows)
        normed, dw1 = _norm_backward(dx, x, dmid, w1, rstd1, rows)
        dwq = dwk = dwv = None
        if need[3] or need[4] or need[5]:
            dwqkv = torch.mm(dqkv.t(), normed)
            dwq, dwk, dwv = dwqkv[:2048], dwqkv[2048:2560], dwqkv[2560:]

        grads = (dx, None, None, dwq, dwk, dwv, dwo, dwg, dwu, dwd, dw1, dw2)
        return tuple(grad if wanted else None for grad, wanted in zip(grads, need))


def custom_kernel(data):
    return DecoderLayer.apply(*data)
