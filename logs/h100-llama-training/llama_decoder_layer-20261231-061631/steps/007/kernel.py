"""Llama decoder layer, forward and backward, for H100/H200.

Limit attacked: time in which the tensor cores idle, above all in the attention backward and in
the DRAM passes around it.

Products: one persistent wgmma kernel (128x256x64 tiles, clusters of two that multicast the
weight tile, 3 TMA stages). Warps 0-7 multiply and drop each finished tile as bf16 into shared
memory, warp 8 loads, and warps 9-11 run the epilogue (RoPE, residual, SwiGLU, SwiGLU backward,
attention statistics) under the next tile's products. Bare products go to cuBLAS.

Attention backward: a block owns 128 keys of one kv head and walks over 64 queries of one of its
four query heads at a time. Two warp groups, out of step, keep K, V, dK and dV in registers. A
third makes dQ from their dS and adds it to a float32 buffer. One warp loads by TMA.
The attention forward is cuDNN's.

The normed inputs and the SwiGLU product are not saved: the backward kernels that hold their
operands rebuild them. Elementwise work rounds as the reference does.
"""

import torch
from warplog_cuda import build

ATT_SPLIT = 0
ATT_PINGPONG = 1
ATT_BULK = 1
EPI_PREFETCH = 0
TUNE = {"ATT_SPLIT": [0, 1], "ATT_PINGPONG": [1, 0], "ATT_BULK": [1, 0], "EPI_PREFETCH": [1, 0]}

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

// ------------------------------------------------------------------ the fused product

constexpr int MODE_QKV = 0;   // three [n, k] weights along n; RoPE
constexpr int MODE_RES = 1;   // one [n, k] weight; residual
constexpr int MODE_GLU = 2;   // 128 gate and 128 up columns a tile; SwiGLU
constexpr int MODE_DGLU = 3;  // one [k, n] weight; SwiGLU backward
constexpr int MODE_DQKV = 4;  // three [k, n] weights along k; plain store
constexpr int MODE_DOUT = 5;  // one [k, n] weight; attention statistics, and zeros for dQ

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

// Asks L2 for the epilogue's operands of four rows, starting at `row`.
template <int MODE>
__device__ __forceinline__ void warm_rows(const ProductJob& p, int row, int tn, int lane) {
#if EPI_PREFETCH
    if constexpr (MODE == MODE_DGLU) {
        const size_t at = (size_t)(row + (lane >> 3)) * 1024 + tn * 32 + (lane & 7) * 4;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(p.in0 + at));
        asm volatile("prefetch.global.L2 [%0];" ::"l"(p.in1 + at));
    } else if constexpr (MODE == MODE_RES || MODE == MODE_DOUT) {
        const size_t at = (size_t)(row + (lane >> 3)) * 256 + tn * 32 + (lane & 7) * 4;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(p.in0 + at));
    }
#endif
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
        const int batch = row / p.tokens;
        const int t = row - batch * p.tokens;
        const int head = batch * 32 + tn * 4 + (lane >> 3);
        b[0] = __ldg(p.in1 + (((size_t)head * p.tokens + t) >> 2));  // four log-sum-exps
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
            uint4* zeros = p.out2 + (size_t)row * 512 + tn * 64 + lane;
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
                __stcs(zeros + i * 512, make_uint4(0u, 0u, 0u, 0u));
                __stcs(zeros + i * 512 + 32, make_uint4(0u, 0u, 0u, 0u));
            }
#pragma unroll
            for (int o = 1; o < 8; o <<= 1) {
#pragma unroll
                for (int i = 0; i < 4; ++i) dot[i] += __shfl_xor_sync(0xffffffffu, dot[i], o);
            }
            // 128 floats for each head and 64 queries: -lse * log2(e), then the sums of dO * O.
            // Query 16 j + 8 h + 2 c + e lies at 16 j + 4 c + 2 h + e.
            if ((lane & 7) == 0) {
                const int batch = row / p.tokens;
                const int t = row - batch * p.tokens;
                const int head = batch * 32 + tn * 4 + (lane >> 3);
                float2* st = (float2*)p.out1 + ((size_t)head * (p.tokens >> 6) + (t >> 6)) * 64 +
                             ((t & 63) >> 4) * 8 + (t & 4) + ((t >> 3) & 1);
                const float f = -1.4426950408889634f;
                st[0] = make_float2(__uint_as_float(b[0].x) * f, __uint_as_float(b[0].y) * f);
                st[2] = make_float2(__uint_as_float(b[0].z) * f, __uint_as_float(b[0].w) * f);
                st[32] = make_float2(dot[0], dot[1]);
                st[34] = make_float2(dot[2], dot[3]);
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
            if (4 * e + 12 < valid) warm_rows<MODE>(p, m0 + 4 * e + 12, tn, lane);
            if (4 * e + 24 < valid) warm_rows<MODE>(p, m0 + 4 * e + 24, tn, lane);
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
                if (r0 + 36 < valid) warm_rows<MODE>(p, m0 + r0 + 36, tn, lane);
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

extern "C" void output_backward(void* dmid, void* wo, void* attended, void* lse, void* dout, void* stats, void* dq, int rows, int tokens, cudaStream_t stream) {
    prepare_product<MODE_DOUT>();
    const CUtensorMap a = matrix_map(dmid, 2048, rows, 128);
    const CUtensorMap b = matrix_map(wo, 2048, 2048, 64);
    launch_product<MODE_DOUT>(a, b, b, b, attended, lse, dout, stats, dq, rows, tokens, 8, 2048, stream);
}

extern "C" void qkv_backward(void* dqkv, void* wq, void* wk, void* wv, void* out, int rows, cudaStream_t stream) {
    prepare_product<MODE_DQKV>();
    const CUtensorMap a = matrix_map(dqkv, 3072, rows, 128);
    const CUtensorMap b0 = matrix_map(wq, 2048, 2048, 64);
    const CUtensorMap b1 = matrix_map(wk, 2048, 512, 64);
    const CUtensorMap b2 = matrix_map(wv, 2048, 512, 64);
    launch_product<MODE_DQKV>(a, b0, b1, b2, nullptr, nullptr, out, nullptr, nullptr, rows, 1, 8, 3072, stream);
}

// ------------------------------------------------------------------ attention backward

constexpr uint32_t AT_VALUES = 16384u;   // the keys lie at 0
constexpr uint32_t AT_RING = 32768u;     // 4 x (Q, dO)
constexpr uint32_t AT_DS = 98304u;       // 4 x dS^T, [128 keys, 64 queries]
constexpr uint32_t AT_OUT = 163840u;     // 2 x dQ^T in float32
constexpr uint32_t AT_STATS = 196608u;   // 4 x 512 bytes
constexpr uint32_t AT_BARS = 198656u;
constexpr int ATTENTION_SMEM = 198656 + 256 + 1024;

#if ATT_SPLIT
constexpr int REGS_MAIN = 200, REGS_DQ = 88, REGS_LOAD = 24;
#else
constexpr int REGS_MAIN = 192, REGS_DQ = 96, REGS_LOAD = 32;
#endif

__device__ __forceinline__ float two_to_the(float x) {
    float r;
    asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}
__device__ __forceinline__ void read_four_floats(float (&to)[4], uint32_t at) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
                 : "r"(at)
                 : "memory");
}
template <int COUNT>
__device__ __forceinline__ void pin_words(uint32_t (&words)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

__global__ void __launch_bounds__(512, 1)
attention_backward_kernel(const __grid_constant__ CUtensorMap map_q, const __grid_constant__ CUtensorMap map_k,
                          const __grid_constant__ CUtensorMap map_v, const __grid_constant__ CUtensorMap map_do,
                          const float* __restrict__ stats, const uint32_t* __restrict__ cosines,
                          const uint32_t* __restrict__ sines, float* __restrict__ dq_sum,
                          uint32_t* __restrict__ dqkv, int tokens, int section, int leading) {
    extern __shared__ unsigned char attention_shared[];
    const uint32_t base = (smem_address(attention_shared) + 1023u) & ~1023u;
    const uint32_t kv_full = base + AT_BARS;
    const uint32_t full = kv_full + 32u;
    const uint32_t empty = kv_full + 64u;
    const uint32_t ds_full = kv_full + 96u;

    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int lane = (int)(threadIdx.x & 31);

    // A group is a (batch, kv head). Sections of groups run one after another, longest blocks first.
    const int key_tiles = tokens >> 7;
    const int query_tiles = tokens >> 6;
    int id = (int)blockIdx.x;
    int width = leading;
    int group = 0;
    if (id >= leading * key_tiles) {
        id -= leading * key_tiles;
        const int which = id / (section * key_tiles);
        id -= which * section * key_tiles;
        width = section;
        group = leading + which * section;
    }
    const int key_tile = id / width;
    group += id - key_tile * width;
    // Long blocks walk down and short ones up, so that a group's blocks meet the same queries together.
    const bool down = 2 * key_tile < key_tiles;
    const int start = down ? query_tiles - 1 : 2 * key_tile;
    const int direction = down ? -1 : 1;
    const int steps = 4 * (query_tiles - 2 * key_tile);  // step i: head i & 3, which is also its stage

    if (threadIdx.x == 0) {
        mbarrier_init(kv_full, 1);
#pragma unroll
        for (uint32_t s = 0; s < 4u; ++s) {
            mbarrier_init(full + 8u * s, 1);
            mbarrier_init(empty + 8u * s, 12);  // frees Q, dO, the statistics and dS
            mbarrier_init(ds_full + 8u * s, 8);
        }
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();

    if (warp >= 12) {
        // ---- loads
        setmaxnreg_dec<REGS_LOAD>();
        if (warp == 12 && lane == 0) {
            const int row0 = (group >> 3) * tokens;
            const int kv_head = group & 7;
            mbarrier_arrive_expect(kv_full, 32768);
            tma_load(base, map_k, kv_full, kv_head * 64, row0 + key_tile * 128);
            tma_load(base + AT_VALUES, map_v, kv_full, kv_head * 64, row0 + key_tile * 128);
#pragma unroll 1
            for (int i = 0; i < steps; ++i) {
                const uint32_t s = (uint32_t)(i & 3);
                const int qt = start + direction * (i >> 2);
                const uint32_t slot = base + AT_RING + s * 16384u;
                const uint32_t bar = full + 8u * s;
                const int column = (kv_head * 4 + (i & 3)) * 64;
                const int row = row0 + qt * 64;
                const int tile = (group * 4 + (i & 3)) * query_tiles + qt;
                mbarrier_wait(empty + 8u * s, ((i >> 2) & 1) ^ 1);
                mbarrier_arrive_expect(bar, 16384 + 512);
                tma_load(slot, map_q, bar, column, row);
                tma_load(slot + 8192u, map_do, bar, column, row);
                bulk_load(base + AT_STATS + s * 512u, (const void*)(stats + (size_t)tile * 128), bar, 512);
            }
        }
    } else if (warp >= 8) {
        // ---- dQ^T = K^T dS^T
        setmaxnreg_dec<REGS_DQ>();
        const int w = warp - 8;
        uint32_t kt[32];
        mbarrier_wait(kv_full, 0);
        __syncwarp();
        {
            const int r = (lane & 7) + 8 * (lane >> 4);
            const int chunk = (2 * w + ((lane >> 3) & 1)) ^ (lane & 7);
            const uint32_t at = base + (uint32_t)(r * 128 + chunk * 16);
#pragma unroll
            for (int step = 0; step < 8; ++step) {
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(kt[4 * step]), "=r"(kt[4 * step + 1]), "=r"(kt[4 * step + 2]),
                               "=r"(kt[4 * step + 3])
                             : "r"(at + (uint32_t)(step * 2048))
                             : "memory");
            }
        }
#pragma unroll 1
        for (int i = 0; i < steps; ++i) {
            const uint32_t s = (uint32_t)(i & 3);
            const uint64_t right = wgmma_descriptor(base + AT_DS + s * 16384u, 8192u);
            float acc[32];
            mbarrier_wait(ds_full + 8u * s, (i >> 2) & 1);
            __syncwarp();
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 8; ++step)
                wgmma<64, __nv_bfloat16, true>(acc, &kt[4 * step], right + (uint64_t)(128 * step), step > 0 ? 1 : 0);
            wgmma_commit();
            wgmma_wait<0>();
            fence_registers(acc);
            if (lane == 0) mbarrier_arrive(empty + 8u * s);

            // A tile of dQ is kept in fragment order: [warp][8][lane][4].
            const int tile = (group * 4 + (i & 3)) * query_tiles + start + direction * (i >> 2);
            float* to = dq_sum + (size_t)tile * 4096 + w * 1024;
#if ATT_BULK
            const uint32_t buffer = base + AT_OUT + (uint32_t)((i & 1) * 16384 + w * 4096);
            if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
            __syncwarp();
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                             :
                             : "r"(buffer + (uint32_t)(lane * 16 + j * 512)), "f"(acc[4 * j]), "f"(acc[4 * j + 1]),
                               "f"(acc[4 * j + 2]), "f"(acc[4 * j + 3])
                             : "memory");
            }
            fence_proxy_async_shared();
            __syncwarp();
            if (lane == 0) {
                asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                             :
                             : "l"(to), "r"(buffer), "r"(4096)
                             : "memory");
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
            }
#else
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                             :
                             : "l"(to + lane * 4 + j * 128), "f"(acc[4 * j]), "f"(acc[4 * j + 1]),
                               "f"(acc[4 * j + 2]), "f"(acc[4 * j + 3])
                             : "memory");
            }
#endif
            __syncwarp();
        }
#if ATT_BULK
        if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
#endif
    } else {
        // ---- scores, dV and dK: rows are keys, columns are queries
        setmaxnreg_inc<REGS_MAIN>();
        const int wg = warp >> 2;
        const float to_exponent = 0.125f * 1.4426950408889634f;
        // This lane's row of a 16 x 16 fragment in a swizzled [128, 64] tile. Fragment j is at mine ^ (32 j).
        const uint32_t mine = (uint32_t)((warp * 16 + (lane & 15)) * 128 + (((lane >> 4) ^ (lane & 7)) << 4));
        uint32_t kf[16], vf[16];
        float dk[32], dv[32];
#pragma unroll
        for (int e = 0; e < 32; ++e) {
            dk[e] = 0.0f;
            dv[e] = 0.0f;
        }
        fence_registers(dk);
        fence_registers(dv);
#if ATT_PINGPONG
        if (wg == 1) bar_arrive(1, 256);
#endif
        mbarrier_wait(kv_full, 0);
        __syncwarp();
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const uint32_t at = base + (mine ^ (uint32_t)(32 * j));
            ldmatrix_x4(&kf[4 * j], at);
            ldmatrix_x4(&vf[4 * j], at + AT_VALUES);
        }
        pin_words(kf);
        pin_words(vf);
        const int first_ahead = start - 2 * key_tile - wg;

#pragma unroll 1
        for (int i = 0; i < steps; ++i) {
            const uint32_t s = (uint32_t)(i & 3);
            const uint32_t slot = base + AT_RING + s * 16384u;
            const uint32_t stat = base + AT_STATS + s * 512u + (uint32_t)((lane & 3) * 16);
            const int ahead = first_ahead + direction * (i >> 2);  // query tiles past the diagonal
            float sc[32], dp[32];
            uint32_t pp[16], ds[16];

            mbarrier_wait(full + 8u * s, (i >> 2) & 1);
            __syncwarp();
            const uint64_t q_rows = wgmma_descriptor(slot);
            const uint64_t do_rows = wgmma_descriptor(slot + 8192u);
            wgmma_fence();
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, false>(sc, &kf[4 * j], q_rows + (uint64_t)(2 * j), j > 0 ? 1 : 0);
#if ATT_SPLIT
            wgmma_commit();
            wgmma_fence();
#endif
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, false>(dp, &vf[4 * j], do_rows + (uint64_t)(2 * j), j > 0 ? 1 : 0);
            wgmma_commit();
            const uint64_t q_columns = wgmma_descriptor(slot, 8192u);
            const uint64_t do_columns = wgmma_descriptor(slot + 8192u, 8192u);

#if ATT_SPLIT
            // The exponentials run under dP, and dS under dV.
            wgmma_wait<1>();
            fence_registers(sc);
#if ATT_PINGPONG
            bar_sync(1 + wg, 256);
#endif
            float prob[32];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                float shift[4];
                read_four_floats(shift, stat + (uint32_t)(64 * j));
#pragma unroll
                for (int e = 0; e < 8; ++e)
                    prob[8 * j + e] = two_to_the(fmaf(sc[8 * j + e], to_exponent, shift[(e >> 2) * 2 + (e & 1)]));
            }
            if (ahead <= 0) {
                const int limit = 16 * (warp & 3) + (lane >> 2) - 2 * (lane & 3) - 64 * ahead;
#pragma unroll
                for (int e = 0; e < 32; ++e)
                    if (8 * (e >> 2) + (e & 1) - 8 * ((e >> 1) & 1) < limit) prob[e] = 0.0f;
            }
#pragma unroll
            for (int m = 0; m < 16; ++m) pp[m] = bf_pack(prob[2 * m], prob[2 * m + 1]);
            pin_words(pp);
            wgmma_wait<0>();
            fence_registers(dp);
            wgmma_fence();
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, true>(dv, &pp[4 * j], do_columns + (uint64_t)(128 * j), 1);
            wgmma_commit();
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                float delta[4];
                read_four_floats(delta, stat + (uint32_t)(256 + 64 * j));
#pragma unroll
                for (int m = 0; m < 4; ++m) {
                    const int e = 8 * j + 2 * m;
                    const int c = (m >> 1) * 2;
                    ds[4 * j + m] = bf_pack(prob[e] * (dp[e] - delta[c]), prob[e + 1] * (dp[e + 1] - delta[c + 1]));
                }
            }
#else
            // All the arithmetic runs in the shadow of the exponentials.
            wgmma_wait<0>();
            fence_registers(sc);
            fence_registers(dp);
            if (ahead <= 0) {
                const int limit = 16 * (warp & 3) + (lane >> 2) - 2 * (lane & 3) - 64 * ahead;
#pragma unroll
                for (int e = 0; e < 32; ++e)
                    if (8 * (e >> 2) + (e & 1) - 8 * ((e >> 1) & 1) < limit) sc[e] = __uint_as_float(0xff800000u);
            }
#if ATT_PINGPONG
            bar_sync(1 + wg, 256);
#endif
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                float shift[4], delta[4];
                read_four_floats(shift, stat + (uint32_t)(64 * j));
                read_four_floats(delta, stat + (uint32_t)(256 + 64 * j));
#pragma unroll
                for (int m = 0; m < 4; ++m) {
                    const int e = 8 * j + 2 * m;
                    const int c = (m >> 1) * 2;
                    const float p0 = two_to_the(fmaf(sc[e], to_exponent, shift[c]));
                    const float p1 = two_to_the(fmaf(sc[e + 1], to_exponent, shift[c + 1]));
                    pp[4 * j + m] = bf_pack(p0, p1);
                    ds[4 * j + m] = bf_pack(p0 * (dp[e] - delta[c]), p1 * (dp[e + 1] - delta[c + 1]));
                }
            }
            pin_words(pp);
#endif
            pin_words(ds);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const uint32_t at = base + AT_DS + s * 16384u + (mine ^ (uint32_t)(32 * j));
                stmatrix_x4(at, &ds[4 * j]);
            }
#if ATT_PINGPONG
            bar_arrive(2 - wg, 256);
#endif
            wgmma_fence();
#if !ATT_SPLIT
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, true>(dv, &pp[4 * j], do_columns + (uint64_t)(128 * j), 1);
#endif
#pragma unroll
            for (int j = 0; j < 4; ++j)
                wgmma<64, __nv_bfloat16, true>(dk, &ds[4 * j], q_columns + (uint64_t)(128 * j), 1);
            wgmma_commit();

            fence_proxy_async_shared();
            __syncwarp();
            if (lane == 0) mbarrier_arrive(ds_full + 8u * s);
            __syncwarp();
            wgmma_wait<0>();
            fence_registers(dv);
            fence_registers(dk);
            if (lane == 0) mbarrier_arrive(empty + 8u * s);
        }
        __syncwarp();
#if ATT_PINGPONG
        if (wg == 0) bar_sync(1, 256);  // takes the other group's last arrival
#endif

        // dK goes back through RoPE. Both go into the packed [rows, 3072] matrix.
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int t = key_tile * 128 + warp * 16 + (lane >> 2) + 8 * h;
            uint32_t* to = dqkv + (size_t)((group >> 3) * tokens + t) * 1536 + 1024 + (group & 7) * 32 + (lane & 3);
            const int at = t * 32 + (lane & 3);
            uint32_t cs[8], sn[8];
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                cs[j] = __ldg(cosines + at + 4 * j);
                sn[j] = __ldg(sines + at + 4 * j);
            }
#pragma unroll
            for (int j = 0; j < 8; ++j) to[256 + 4 * j] = bf_pack(dv[4 * j + 2 * h], dv[4 * j + 2 * h + 1]);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const int e = 4 * j + 2 * h;
                const uint32_t a = bf_pack(dk[e] * 0.125f, dk[e + 1] * 0.125f);
                const uint32_t b = bf_pack(dk[e + 16] * 0.125f, dk[e + 17] * 0.125f);
                to[4 * j] = bf_add(bf_mul(a, cs[j]), bf_mul(b, sn[j + 4]));
                to[16 + 4 * j] = bf_add(bf_mul(b, cs[j + 4]), bf_mul(a ^ 0x80008000u, sn[j]));
            }
        }
    }
}

// A block a tile of 64 queries of one head: transposes, scales, and goes back through RoPE.
__global__ void __launch_bounds__(256)
finish_dq_kernel(const float4* __restrict__ dq_sum, const uint4* __restrict__ cosines,
                 const uint4* __restrict__ sines, uint4* __restrict__ dqkv, int tokens) {
    __shared__ __align__(16) unsigned short turned[64][72];
    const int id = (int)(gridDim.x - 1 - blockIdx.x);  // the latest tiles are still in L2
    const int query_tiles = tokens >> 6;
    const int head = id / query_tiles;
    const int qt = id - head * query_tiles;
    const int t = (int)threadIdx.x;
    float4 v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = __ldcs(dq_sum + (size_t)id * 1024 + i * 256 + t);
    const int r = t >> 2;
    const int c = t & 3;
    const int token = qt * 64 + r;
    const int at = token * 8 + c;
    const Oct c1 = oct_of(cosines[at]), c2 = oct_of(cosines[at + 4]);
    const Oct s1 = oct_of(sines[at]), s2 = oct_of(sines[at + 4]);
    const int q = 8 * (t >> 5) + 2 * c;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int d = 16 * i + ((t & 31) >> 2);
        const uint32_t lo = bf_pack(v[i].x * 0.125f, v[i].y * 0.125f);
        const uint32_t hi = bf_pack(v[i].z * 0.125f, v[i].w * 0.125f);
        turned[q][d] = (unsigned short)(lo & 0xffffu);
        turned[q + 1][d] = (unsigned short)(lo >> 16);
        turned[q][d + 8] = (unsigned short)(hi & 0xffffu);
        turned[q + 1][d + 8] = (unsigned short)(hi >> 16);
    }
    __syncthreads();
    Oct d1 = oct_of(*reinterpret_cast<const uint4*>(&turned[r][8 * c]));
    Oct d2 = oct_of(*reinterpret_cast<const uint4*>(&turned[r][32 + 8 * c]));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const uint32_t a = d1.w[j], b = d2.w[j];
        d1.w[j] = bf_add(bf_mul(a, c1.w[j]), bf_mul(b, s2.w[j]));
        d2.w[j] = bf_add(bf_mul(b, c2.w[j]), bf_mul(a ^ 0x80008000u, s1.w[j]));
    }
    uint4* to = dqkv + (size_t)((head >> 5) * tokens + token) * 384 + (head & 31) * 8 + c;
    to[0] = raw_of(d1);
    to[4] = raw_of(d2);
}

extern "C" void attention_backward(void* q, void* k, void* v, void* dout, void* stats, void* cosines, void* sines, void* dq, void* dqkv, int batch, int tokens, cudaStream_t stream) {
    cudaFuncSetAttribute(attention_backward_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, ATTENTION_SMEM);
    const int rows = batch * tokens;
    const CUtensorMap map_q = matrix_map(q, 2048, rows, 64);
    const CUtensorMap map_k = matrix_map(k, 512, rows, 128);
    const CUtensorMap map_v = matrix_map(v, 512, rows, 128);
    const CUtensorMap map_do = matrix_map(dout, 2048, rows, 64);
    const int key_tiles = tokens / 128;
    const int groups = batch * 8;
    const int section = key_tiles < 256 ? 256 / key_tiles : 1;
    const int leading = groups % section;
    attention_backward_kernel<<<groups * key_tiles, 512, ATTENTION_SMEM, stream>>>(
        map_q, map_k, map_v, map_do, (const float*)stats, (const uint32_t*)cosines, (const uint32_t*)sines,
        (float*)dq, (uint32_t*)dqkv, tokens, section, leading);
    finish_dq_kernel<<<batch * 32 * (tokens / 64), 256, 0, stream>>>(
        (const float4*)dq, (const uint4*)cosines, (const uint4*)sines, (uint4*)dqkv, tokens);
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
"""
lib = build(SOURCE, ATT_SPLIT=ATT_SPLIT, ATT_PINGPONG=ATT_PINGPONG, ATT_BULK=ATT_BULK, EPI_PREFETCH=EPI_PREFETCH)

HIDDEN = 2048
INNER = 8192
SCALE = 0.125


def _attention_forward(q, k, v):
    """Takes and gives [batch, tokens, heads, 64]. Also gives the log-sum-exps, [batch, heads, tokens]."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.device.type == "cuda":
        result = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, True, False, scale=SCALE
        )
        out, lse = result[0], result[1]
    else:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1), 0.0, True, scale=SCALE
        )
    return out.transpose(1, 2).contiguous(), lse.contiguous()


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
        assert tokens % 128 == 0

        normed, rstd1 = _norm_forward(x, w1, rows)
        q = x.new_empty((batch, tokens, 32, 64))
        k = x.new_empty((batch, tokens, 8, 64))
        v = x.new_empty((batch, tokens, 8, 64))
        lib.qkv_rope(normed, wq, wk, wv, cos, sin, q, k, v, rows, tokens)
        del normed

        attended, lse = _attention_forward(q, k, v)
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
            x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2, rstd1, rstd2, q, k, v, attended, mid, g, u, lse
        )
        return out

    @staticmethod
    def backward(ctx, dy):
        (
            x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2, rstd1, rstd2, q, k, v, attended, mid, g, u, lse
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
        dattended = x.new_empty((rows, HIDDEN))
        stats = torch.empty((rows, 64), dtype=torch.float32, device=x.device)
        dq = torch.empty((rows, HIDDEN), dtype=torch.float32, device=x.device)
        lib.output_backward(dmid, wo, attended, lse, dattended, stats, dq, rows, tokens)
        dqkv = x.new_empty((rows, 3072))
        lib.attention_backward(q, k, v, dattended, stats, cos, sin, dq, dqkv, batch, tokens)
        del dattended, stats, dq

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
