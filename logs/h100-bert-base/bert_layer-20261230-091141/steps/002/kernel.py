"""BERT layer at float32 accuracy on fp16 tensor cores (x = hi + lo, three products).

Limit attacked: arithmetic. Split matrices are stored as [row][k / 32][hi 32 | lo 32] halves
(QKV as [row][head][hi 64 | lo 64]), scaled by powers of two taken from rigorous bounds.
GEMM: persistent, 128x192 tiles, 2-block multicast of the weights, TMA ring, two consumer warp
groups. Runs of 192 k are promoted into a second float32 accumulator, and the epilogue of a tile
runs from that accumulator in six pieces under the first six stages of the next tile.
Attention: wgmma flash attention on split operands. LayerNorms run in place, one warp a row.
"""

import math

import torch
from warplog_cuda import build

CLUSTER_M = 1
ORDER_MODE = 0
TUNE = {"CLUSTER_M": [2, 1], "ORDER_MODE": [0, 1, 2]}

SOURCE = r"""
#include <cuda_fp16.h>
#include <math.h>
#include <warplog_hopper.cuh>

constexpr int BL_STAGES = 5;
constexpr int BL_STAGE_BYTES = 40960;  // A: 128 rows, B: 192 rows, of 128 bytes

#if CLUSTER_M == 2
#define BL_CLUSTER __cluster_dims__(2, 1, 1)
#else
#define BL_CLUSTER
#endif

// ---------------------------------------------------------------- helpers

// bound * bl_scale(bound) < 2^15, and bl_unit is its inverse
__device__ __forceinline__ float bl_scale(float bound) {
    const int e = __float_as_int(fmaxf(bound, 1e-12f)) >> 23;
    return __int_as_float((268 - e) << 23);
}
__device__ __forceinline__ float bl_unit(float bound) {
    const int e = __float_as_int(fmaxf(bound, 1e-12f)) >> 23;
    return __int_as_float((e - 14) << 23);
}
__device__ __forceinline__ void bl_split(float a, float b, uint32_t& hi, uint32_t& lo) {
    __half2 h = __floats2half2_rn(a, b);
    const float2 f = __half22float2(h);
    __half2 l = __floats2half2_rn(a - f.x, b - f.y);
    hi = *reinterpret_cast<uint32_t*>(&h);
    lo = *reinterpret_cast<uint32_t*>(&l);
}
__device__ __forceinline__ float2 bl_join(uint32_t hi, uint32_t lo) {
    const float2 a = __half22float2(*reinterpret_cast<__half2*>(&hi));
    const float2 b = __half22float2(*reinterpret_cast<__half2*>(&lo));
    return make_float2(a.x + b.x, a.y + b.y);
}
__device__ __forceinline__ void bl_store8(char* to_hi, char* to_lo, const float (&v)[8]) {
    uint4 hi, lo;
    bl_split(v[0], v[1], hi.x, lo.x);
    bl_split(v[2], v[3], hi.y, lo.y);
    bl_split(v[4], v[5], hi.z, lo.z);
    bl_split(v[6], v[7], hi.w, lo.w);
    *reinterpret_cast<uint4*>(to_hi) = hi;
    *reinterpret_cast<uint4*>(to_lo) = lo;
}
__device__ __forceinline__ float bl_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
template <int COUNT>
__device__ __forceinline__ void bl_pin(float (&v)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(v[i]) : : "memory");
}
template <int COUNT>
__device__ __forceinline__ void bl_pin_words(uint32_t (&v)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(v[i]) : : "memory");
}

// ---------------------------------------------------------------- split of the input

__global__ void __launch_bounds__(256) bl_split_kernel(const float* __restrict__ x, char* __restrict__ xs,
                                                       float* __restrict__ rowunit, float* seqbound,
                                                       int tshift, float l1, float bmax) {
    __shared__ float tops[8];
    const int warp = threadIdx.x >> 5, lane = threadIdx.x & 31;
    const int row = blockIdx.x * 8 + warp;
    const float4* from = reinterpret_cast<const float4*>(x + (size_t)row * 768);
    float4 v[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) v[i] = from[lane + 32 * i];
    float top = 0.0f;
#pragma unroll
    for (int i = 0; i < 6; ++i)
        top = fmaxf(top, fmaxf(fmaxf(fabsf(v[i].x), fabsf(v[i].y)), fmaxf(fabsf(v[i].z), fabsf(v[i].w))));
    top = __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(top)));
    const float sc = bl_scale(top);
    char* to = xs + (size_t)row * 3072 + (lane >> 3) * 128 + (lane & 7) * 8;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        uint2 hi, lo;
        bl_split(v[i].x * sc, v[i].y * sc, hi.x, lo.x);
        bl_split(v[i].z * sc, v[i].w * sc, hi.y, lo.y);
        *reinterpret_cast<uint2*>(to + i * 512) = hi;
        *reinterpret_cast<uint2*>(to + i * 512 + 64) = lo;
    }
    if (lane == 0) {
        rowunit[row] = bl_unit(top);
        tops[warp] = top;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        float t = tops[0];
#pragma unroll
        for (int i = 1; i < 8; ++i) t = fmaxf(t, tops[i]);
        atomicMax(reinterpret_cast<int*>(seqbound) + (row >> tshift), __float_as_int(fmaf(t, l1, bmax)));
    }
}

// ---------------------------------------------------------------- LayerNorm, in place

// In each group of eight float4, the GEMM stored true chunk w at place (w >> 1) + 4 * (w & 1).
template <bool TO_SPLIT>
__global__ void __launch_bounds__(256) bl_norm_kernel(float* y, const float* __restrict__ gamma,
                                                      const float* __restrict__ beta, int rev) {
    const int warp = threadIdx.x >> 5, lane = threadIdx.x & 31;
    const int block = rev ? (int)(gridDim.x - 1 - blockIdx.x) : (int)blockIdx.x;
    float* line = y + (size_t)(block * 8 + warp) * 768;
    const int w = lane & 7;
    const int place = (lane & 24) + (w >> 1) + 4 * (w & 1);
    float4 v[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) v[i] = reinterpret_cast<const float4*>(line)[place + 32 * i];
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 6; ++i) sum += (v[i].x + v[i].y) + (v[i].z + v[i].w);
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) sum += __shfl_xor_sync(0xffffffffu, sum, d);
    const float mean = sum / 768.0f;
    float sq = 0.0f;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        v[i].x -= mean;
        v[i].y -= mean;
        v[i].z -= mean;
        v[i].w -= mean;
        sq += (v[i].x * v[i].x + v[i].y * v[i].y) + (v[i].z * v[i].z + v[i].w * v[i].w);
    }
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) sq += __shfl_xor_sync(0xffffffffu, sq, d);
    const float rstd = 1.0f / sqrtf(sq / 768.0f + 1e-12f);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        const float4 g = __ldg(reinterpret_cast<const float4*>(gamma) + lane + 32 * i);
        const float4 b = __ldg(reinterpret_cast<const float4*>(beta) + lane + 32 * i);
        float4 r;
        r.x = fmaf(v[i].x * rstd, g.x, b.x);
        r.y = fmaf(v[i].y * rstd, g.y, b.y);
        r.z = fmaf(v[i].z * rstd, g.z, b.z);
        r.w = fmaf(v[i].w * rstd, g.w, b.w);
        if constexpr (TO_SPLIT) {
            uint2 hi, lo;
            bl_split(r.x, r.y, hi.x, lo.x);
            bl_split(r.z, r.w, hi.y, lo.y);
            char* to = reinterpret_cast<char*>(line) + (lane >> 3) * 128 + w * 8 + i * 512;
            *reinterpret_cast<uint2*>(to) = hi;
            *reinterpret_cast<uint2*>(to + 64) = lo;
        } else {
            reinterpret_cast<float4*>(line)[lane + 32 * i] = r;
        }
    }
}

// ---------------------------------------------------------------- GEMM

struct BlArgs {
    const float* bias;
    char* out;
    const char* res;
    const float* rowunit;
    const float* seqbound;
    int rows, tshift, rev;
    float c0, c1;
};

// KIND 0: QKV. 1: attention output + float32 residual. 2: GELU. 3: FF2 + split residual.
// One piece is 32 columns; a thread holds 8 of them in each of two rows.
template <int KIND, int NCOLS>
__device__ __forceinline__ void bl_piece(const float (&tot)[96], const int p, const BlArgs& g, const float* sbias,
                                         const uint32_t off, const int bcol, const float os) {
    uint4 ra[2], rb[2];
    if constexpr (KIND == 1) {
        const char* from = g.res + (off + (threadIdx.x & 3) * 16);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            ra[h] = __ldg(reinterpret_cast<const uint4*>(from + h * (NCOLS * 32) + p * 128));
            rb[h] = __ldg(reinterpret_cast<const uint4*>(from + h * (NCOLS * 32) + p * 128 + 16));
        }
    }
    if constexpr (KIND == 3) {
        const char* from = g.res + off;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            ra[h] = __ldg(reinterpret_cast<const uint4*>(from + h * (NCOLS * 32) + p * 128));
            rb[h] = __ldg(reinterpret_cast<const uint4*>(from + h * (NCOLS * 32) + p * 128 + 64));
        }
    }
    const float4 b0 = *reinterpret_cast<const float4*>(sbias + bcol + p * 32);
    const float4 b1 = *reinterpret_cast<const float4*>(sbias + bcol + p * 32 + 4);
    const float b[8] = {b0.x, b0.y, b0.z, b0.w, b1.x, b1.y, b1.z, b1.w};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        float v[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float t = tot[16 * p + 4 * (i >> 1) + 2 * h + (i & 1)];
            v[i] = (KIND == 0) ? fmaf(b[i], os, t) : t + b[i];
        }
        char* line = g.out + off + h * (NCOLS * 32);
        if constexpr (KIND == 0) {
            char* to = line + (p >> 1) * 256 + (p & 1) * 64;
            bl_store8(to, to + 128, v);
        } else if constexpr (KIND == 2) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float u = v[i] * g.c1;
                v[i] = fmaf(u, erff(v[i] * 0.70710678118654752f), u);
            }
            bl_store8(line + p * 128, line + p * 128 + 64, v);
        } else {
            if constexpr (KIND == 1) {
                v[0] += __uint_as_float(ra[h].x);
                v[1] += __uint_as_float(ra[h].y);
                v[2] += __uint_as_float(ra[h].z);
                v[3] += __uint_as_float(ra[h].w);
                v[4] += __uint_as_float(rb[h].x);
                v[5] += __uint_as_float(rb[h].y);
                v[6] += __uint_as_float(rb[h].z);
                v[7] += __uint_as_float(rb[h].w);
            } else {
                float2 r = bl_join(ra[h].x, rb[h].x);
                v[0] = fmaf(r.x, g.c1, v[0]);
                v[1] = fmaf(r.y, g.c1, v[1]);
                r = bl_join(ra[h].y, rb[h].y);
                v[2] = fmaf(r.x, g.c1, v[2]);
                v[3] = fmaf(r.y, g.c1, v[3]);
                r = bl_join(ra[h].z, rb[h].z);
                v[4] = fmaf(r.x, g.c1, v[4]);
                v[5] = fmaf(r.y, g.c1, v[5]);
                r = bl_join(ra[h].w, rb[h].w);
                v[6] = fmaf(r.x, g.c1, v[6]);
                v[7] = fmaf(r.y, g.c1, v[7]);
            }
            *reinterpret_cast<float4*>(line + p * 128) = make_float4(v[0], v[1], v[2], v[3]);
            *reinterpret_cast<float4*>(line + p * 128 + 64) = make_float4(v[4], v[5], v[6], v[7]);
        }
    }
}

__device__ __forceinline__ void bl_issue(float (&part)[96], const uint32_t base, const uint32_t full, const int s,
                                         const int lap, const int wg, const int keep) {
    const uint32_t tile = base + (uint32_t)(s * BL_STAGE_BYTES);
    const uint64_t a = wgmma_descriptor(tile + (uint32_t)(wg * 8192));
    const uint64_t b = wgmma_descriptor(tile + 16384u);
    mbarrier_wait(full + (uint32_t)(8 * s), lap);
#if ORDER_MODE == 2
    bar_sync(1 + wg, 256);
#endif
    wgmma_fence();
    wgmma<192>(part, a + 4, b, keep);  // lo * hi
    wgmma<192>(part, a + 6, b + 2, 1);
    wgmma<192>(part, a, b + 4, 1);  // hi * lo
    wgmma<192>(part, a + 2, b + 6, 1);
    wgmma<192>(part, a, b, 1);  // hi * hi
    wgmma<192>(part, a + 2, b + 2, 1);
    wgmma_commit();
#if ORDER_MODE == 2
    bar_arrive(2 - wg, 256);
#endif
}

__device__ __forceinline__ void bl_release(const uint32_t target, const int s, const int lane) {
#if CLUSTER_M == 2
    if (lane < 2) mbarrier_arrive_cluster(target + (uint32_t)(8 * s));
#else
    if (lane == 0) mbarrier_arrive(target + (uint32_t)(8 * s));
#endif
}

template <int KIND, int NCOLS, int DEPTH>
__global__ void BL_CLUSTER __launch_bounds__(384, 1)
bl_gemm_kernel(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b, const BlArgs g) {
    extern __shared__ unsigned char bl_raw[];
    __shared__ __align__(16) float sbias[NCOLS];
    __shared__ __align__(8) uint64_t bars[2 * BL_STAGES];
    constexpr int NT = NCOLS / 192;
    const uint32_t base = (smem_address(bl_raw) + 1023u) & ~1023u;
    const uint32_t full = smem_address(bars);
    const uint32_t empty = full + 8u * BL_STAGES;

    if (threadIdx.x == 0) {
        prefetch_tensor_map(map_a);
        prefetch_tensor_map(map_b);
        for (int i = 0; i < BL_STAGES; ++i) {
            mbarrier_init(full + (uint32_t)(8 * i), 1);
            mbarrier_init(empty + (uint32_t)(8 * i), 8 * CLUSTER_M);
        }
#if CLUSTER_M == 2
        fence_mbarrier_init();
#endif
        fence_proxy_async();
    }
#pragma unroll
    for (int i = 0; i < NCOLS / 384; ++i) sbias[threadIdx.x + 384 * i] = __ldg(g.bias + threadIdx.x + 384 * i);
    __syncthreads();
#if CLUSTER_M == 2
    cluster_sync();
#endif

    const int group = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
    const int rank = blockIdx.x % CLUSTER_M;
    const int first = blockIdx.x / CLUSTER_M;
    const int step = gridDim.x / CLUSTER_M;
    const int total = ((g.rows + 128 * CLUSTER_M - 1) / (128 * CLUSTER_M)) * NT;

    if (group == 0) {
        setmaxnreg_dec<24>();
        if (threadIdx.x == 0) {
            int s = 0, lap = 0;
#pragma unroll 1
            for (int t = first; t < total; t += step) {
                const int tt = g.rev ? total - 1 - t : t;
                const int m0 = ((tt / NT) * CLUSTER_M + rank) * 128;
                const int n0 = (tt % NT) * 192 + rank * 96;
#pragma unroll 1
                for (int k = 0; k < 2 * DEPTH; k += 64) {
                    const uint32_t bar = full + (uint32_t)(8 * s);
                    const uint32_t to = base + (uint32_t)(s * BL_STAGE_BYTES);
                    mbarrier_wait(empty + (uint32_t)(8 * s), lap ^ 1);
                    mbarrier_arrive_expect(bar, BL_STAGE_BYTES);
                    tma_load(to, map_a, bar, k, m0);
#if CLUSTER_M == 2
                    tma_load_multicast(to + (uint32_t)(16384 + rank * 12288), map_b, bar, (uint16_t)3, k, n0);
#else
                    tma_load(to + 16384u, map_b, bar, k, n0);
#endif
                    if (++s == BL_STAGES) { s = 0; lap ^= 1; }
                }
            }
            // Stay until every consumer of the cluster has made its last arrival here.
#pragma unroll 1
            for (int i = 0; i < BL_STAGES; ++i) {
                mbarrier_wait(empty + (uint32_t)(8 * s), lap ^ 1);
                if (++s == BL_STAGES) { s = 0; lap ^= 1; }
            }
        }
#if CLUSTER_M == 2
        __syncwarp();
        cluster_sync();
#endif
    } else {
        setmaxnreg_inc<240>();
        const int wg = group - 1;
        const int lane = threadIdx.x & 31;
#if CLUSTER_M == 2
        const uint32_t target = cluster_address(empty, (uint32_t)(lane & 1));
#else
        const uint32_t target = empty;
#endif
        float tot[96], part[96];
#pragma unroll
        for (int i = 0; i < 96; ++i) { tot[i] = 0.0f; part[i] = 0.0f; }
        bl_pin(part);
        int s = 0, lap = 0, prev = 0;
        bool valid = false;  // tot holds a tile that must be written
        uint32_t off = 0;
        int bcol = 0;
        float os = 1.0f;
#if ORDER_MODE == 1
        if (wg == 1) bar_sync(1, 256);
#elif ORDER_MODE == 2
        if (wg == 1) bar_arrive(1, 256);
#endif
#pragma unroll 1
        for (int t = first; t < total; t += step) {
            // The first run of k, with the previous tile's epilogue under it.
#pragma unroll
            for (int j = 0; j < 6; ++j) {
                bl_issue(part, base, full, s, lap, wg, j > 0 ? 1 : 0);
                if (j > 0) {
                    wgmma_wait<1>();
                    bl_release(target, prev, lane);
                }
                prev = s;
                if (++s == BL_STAGES) { s = 0; lap ^= 1; }
#if ORDER_MODE == 1
                if (j == 1 && wg == 0 && t == first) bar_arrive(1, 256);
#endif
                if (valid) bl_piece<KIND, NCOLS>(tot, j, g, sbias, off, bcol, os);
            }
            float sc0 = g.c0, sc1 = g.c0;
            {
                const int tt = g.rev ? total - 1 - t : t;
                const int m0 = ((tt / NT) * CLUSTER_M + rank) * 128 + wg * 64;
                const int n0 = (tt % NT) * 192;
                valid = m0 < g.rows;
                const int row = (valid ? m0 : 0) + (int)((threadIdx.x >> 5) & 3) * 16 + (lane >> 2);
                off = (uint32_t)row * (uint32_t)(NCOLS * 4) + (uint32_t)(n0 * 4 + (lane & 3) * 16);
                bcol = n0 + (lane & 3) * 8;
                if constexpr (KIND == 0) {
                    const float u0 = __ldg(g.rowunit + row), u1 = __ldg(g.rowunit + row + 8);
                    os = bl_scale(__ldg(g.seqbound + (row >> g.tshift)));
                    sc0 = u0 * (g.c0 * os);
                    sc1 = u1 * (g.c0 * os);
                }
                if constexpr (KIND == 1) {
                    sc0 = g.c0 * bl_unit(__ldg(g.seqbound + (row >> g.tshift)));
                    sc1 = sc0;
                }
            }
            wgmma_wait<0>();
            bl_pin(part);
            bl_release(target, prev, lane);
#pragma unroll
            for (int i = 0; i < 96; ++i) tot[i] = part[i] * ((i & 2) ? sc1 : sc0);
            bl_pin(tot);

#pragma unroll 1
            for (int c = 1; c < DEPTH / 192; ++c) {
#pragma unroll
                for (int j = 0; j < 6; ++j) {
                    bl_issue(part, base, full, s, lap, wg, j > 0 ? 1 : 0);
                    if (j > 0) {
                        wgmma_wait<1>();
                        bl_release(target, prev, lane);
                    }
                    prev = s;
                    if (++s == BL_STAGES) { s = 0; lap ^= 1; }
                }
                if constexpr (KIND == 1 || KIND == 3) {
                    // Bring the residual into L2 ahead of the epilogue: 2 rows of 6 lines for each quad.
                    if (c == DEPTH / 192 - 1 && valid) {
                        const char* from = g.res + (off + (uint32_t)((lane & 1) * (NCOLS * 32) + (lane & 2) * 192));
#pragma unroll
                        for (int i = 0; i < 3; ++i)
                            asm volatile("prefetch.global.L2 [%0];" : : "l"(from + i * 128));
                    }
                }
                wgmma_wait<0>();
                bl_pin(part);
                bl_release(target, prev, lane);
#pragma unroll
                for (int i = 0; i < 96; ++i) tot[i] = fmaf(part[i], (i & 2) ? sc1 : sc0, tot[i]);
                bl_pin(tot);
            }
        }
#if ORDER_MODE == 2
        if (wg == 0) bar_sync(1, 256);
#endif
        if (valid) {
#pragma unroll
            for (int j = 0; j < 6; ++j) bl_piece<KIND, NCOLS>(tot, j, g, sbias, off, bcol, os);
        }
#if CLUSTER_M == 2
        __syncwarp();
        cluster_sync();
#endif
    }
}

// ---------------------------------------------------------------- attention

__device__ __forceinline__ void bl_load_kv(const CUtensorMap& map, const uint32_t kv, const uint32_t bar0, const int st,
                                           const int col, const int row) {
    const uint32_t to = kv + (uint32_t)(st * 32768);
    const uint32_t kbar = bar0 + (uint32_t)(8 + 8 * st), vbar = bar0 + (uint32_t)(24 + 8 * st);
    mbarrier_arrive_expect(kbar, 16384);
    tma_load(to, map, kbar, 1536 + col, row);
    tma_load(to + 8192u, map, kbar, 1536 + col + 64, row);
    mbarrier_arrive_expect(vbar, 16384);
    tma_load(to + 16384u, map, vbar, 3072 + col, row);
    tma_load(to + 24576u, map, vbar, 3072 + col + 64, row);
}

template <int NW>
__global__ void __launch_bounds__(NW * 128, 2)
bl_attention_kernel(const __grid_constant__ CUtensorMap map, char* __restrict__ ctx,
                    const float* __restrict__ seqbound, const int tokens) {
    extern __shared__ unsigned char bl_raw[];
    __shared__ __align__(8) uint64_t bars[5];  // Q, K of two stages, V of two stages
    const uint32_t base = (smem_address(bl_raw) + 1023u) & ~1023u;
    const uint32_t kv = base + (uint32_t)(NW * 16384);
    const uint32_t bar0 = smem_address(bars);
    const int nq = tokens / (64 * NW), nb = tokens / 64;
    const int qb = (int)blockIdx.x % nq, bh = (int)blockIdx.x / nq;
    const int head = bh % 12, seq = bh / 12;
    const int row0 = seq * tokens, col = head * 128;
    const int qrow = row0 + qb * 64 * NW;

    if (threadIdx.x == 0) {
        for (int i = 0; i < 5; ++i) mbarrier_init(bar0 + (uint32_t)(8 * i), 1);
        fence_proxy_async();
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        mbarrier_arrive_expect(bar0, NW * 16384);
#pragma unroll
        for (int w = 0; w < NW; ++w) {
            tma_load(base + (uint32_t)(w * 16384), map, bar0, col, qrow + 64 * w);
            tma_load(base + (uint32_t)(w * 16384 + 8192), map, bar0, col + 64, qrow + 64 * w);
        }
        bl_load_kv(map, kv, bar0, 0, col, row0);
        if (nb > 1) bl_load_kv(map, kv, bar0, 1, col, row0 + 64);
    }
    __syncwarp();

    const int wg = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
    const int lane = threadIdx.x & 31;
    const float unit = bl_unit(__ldg(seqbound + seq));
    const float c = unit * unit * (0.125f * 1.4426950408889634f);
    const uint64_t qh = wgmma_descriptor(base + (uint32_t)(wg * 16384));
    const uint64_t ql = wgmma_descriptor(base + (uint32_t)(wg * 16384 + 8192));

    float o[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) o[i] = 0.0f;
    float m0 = -INFINITY, m1 = -INFINITY, l0 = 0.0f, l1 = 0.0f;
    mbarrier_wait(bar0, 0);

#pragma unroll 1
    for (int it = 0; it < nb; ++it) {
        const int st = it & 1, par = (it >> 1) & 1;
        const uint32_t tile = kv + (uint32_t)(st * 32768);
        const uint64_t kh = wgmma_descriptor(tile), kl = wgmma_descriptor(tile + 8192u);
        float sv[32];
#pragma unroll
        for (int i = 0; i < 32; ++i) sv[i] = 0.0f;
        bl_pin(sv);
        mbarrier_wait(bar0 + (uint32_t)(8 + 8 * st), par);
        wgmma_fence();
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma<64>(sv, ql + 2 * j, kh + 2 * j, j > 0 ? 1 : 0);
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma<64>(sv, qh + 2 * j, kl + 2 * j, 1);
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma<64>(sv, qh + 2 * j, kh + 2 * j, 1);
        wgmma_commit();
        wgmma_wait<0>();
        bl_pin(sv);

        float n0 = m0, n1 = m1;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            n0 = fmaxf(n0, fmaxf(sv[4 * j], sv[4 * j + 1]));
            n1 = fmaxf(n1, fmaxf(sv[4 * j + 2], sv[4 * j + 3]));
        }
        n0 = fmaxf(n0, __shfl_xor_sync(0xffffffffu, n0, 1));
        n1 = fmaxf(n1, __shfl_xor_sync(0xffffffffu, n1, 1));
        n0 = fmaxf(n0, __shfl_xor_sync(0xffffffffu, n0, 2));
        n1 = fmaxf(n1, __shfl_xor_sync(0xffffffffu, n1, 2));
        const float a0 = bl_exp2((m0 - n0) * c), a1 = bl_exp2((m1 - n1) * c);
        m0 = n0;
        m1 = n1;
        uint32_t ph[16], pl[16];
        float s0 = 0.0f, s1 = 0.0f;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            // Weights carry a factor of 2^7, which cancels against the sum.
            const float p0 = bl_exp2(fmaf(sv[4 * j] - n0, c, 7.0f));
            const float p1 = bl_exp2(fmaf(sv[4 * j + 1] - n0, c, 7.0f));
            const float p2 = bl_exp2(fmaf(sv[4 * j + 2] - n1, c, 7.0f));
            const float p3 = bl_exp2(fmaf(sv[4 * j + 3] - n1, c, 7.0f));
            s0 += p0 + p1;
            s1 += p2 + p3;
            bl_split(p0, p1, ph[2 * j], pl[2 * j]);
            bl_split(p2, p3, ph[2 * j + 1], pl[2 * j + 1]);
        }
        l0 = fmaf(l0, a0, s0);
        l1 = fmaf(l1, a1, s1);
#pragma unroll
        for (int i = 0; i < 32; ++i) o[i] *= (i & 2) ? a1 : a0;
        bl_pin(o);
        bl_pin_words(ph);
        bl_pin_words(pl);

        const uint64_t vh = wgmma_descriptor(tile + 16384u, 8192), vl = wgmma_descriptor(tile + 24576u, 8192);
        mbarrier_wait(bar0 + (uint32_t)(24 + 8 * st), par);
        wgmma_fence();
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma<64, half, true>(o, pl + 4 * j, vh + 128 * j, 1);
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma<64, half, true>(o, ph + 4 * j, vl + 128 * j, 1);
#pragma unroll
        for (int j = 0; j < 4; ++j) wgmma<64, half, true>(o, ph + 4 * j, vh + 128 * j, 1);
        wgmma_commit();
        wgmma_wait<0>();
        bl_pin(o);

        if (it + 2 < nb) {
            __syncthreads();
            if (threadIdx.x == 0) bl_load_kv(map, kv, bar0, st, col, row0 + 64 * (it + 2));
            __syncwarp();
        }
    }

    l0 += __shfl_xor_sync(0xffffffffu, l0, 1);
    l1 += __shfl_xor_sync(0xffffffffu, l1, 1);
    l0 += __shfl_xor_sync(0xffffffffu, l0, 2);
    l1 += __shfl_xor_sync(0xffffffffu, l1, 2);
    const float r0 = 1.0f / l0, r1 = 1.0f / l1;
    const int row = qrow + wg * 64 + (int)((threadIdx.x >> 5) & 3) * 16 + (lane >> 2);
    char* line = ctx + (size_t)row * 3072 + head * 256 + (lane & 3) * 16;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int p = 0; p < 2; ++p) {
            float v[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) v[i] = o[16 * p + 4 * (i >> 1) + 2 * h + (i & 1)] * (h ? r1 : r0);
            char* to = line + h * (8 * 3072) + p * 128;
            bl_store8(to, to + 64, v);
        }
    }
}

// ---------------------------------------------------------------- host

template <int KIND, int NCOLS, int DEPTH>
static void bl_launch_gemm(const float* a, const float* w, const BlArgs& g, int sms, cudaStream_t stream) {
    const int64_t size_a[2] = {2 * DEPTH, (int64_t)g.rows};
    const int64_t box_a[2] = {64, 128};
    const int64_t size_b[2] = {2 * DEPTH, NCOLS};
    const int64_t box_b[2] = {64, 192 / CLUSTER_M};
    const CUtensorMap map_a = tensor_map(reinterpret_cast<const half*>(a), size_a, box_a);
    const CUtensorMap map_b = tensor_map(reinterpret_cast<const half*>(w), size_b, box_b);
    const int bytes = BL_STAGES * BL_STAGE_BYTES + 1024;
    cudaFuncSetAttribute(bl_gemm_kernel<KIND, NCOLS, DEPTH>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    const int total = ((g.rows + 128 * CLUSTER_M - 1) / (128 * CLUSTER_M)) * (NCOLS / 192);
    int clusters = sms / CLUSTER_M;
    if (clusters > total) clusters = total;
    bl_gemm_kernel<KIND, NCOLS, DEPTH><<<clusters * CLUSTER_M, 384, bytes, stream>>>(map_a, map_b, g);
}

template <int NW>
static void bl_launch_attention(const float* qkv, float* ctx, const float* seqbound, int batch, int tokens,
                                cudaStream_t stream) {
    const int64_t size[2] = {4608, (int64_t)batch * tokens};
    const int64_t box[2] = {64, 64};
    const CUtensorMap map = tensor_map(reinterpret_cast<const half*>(qkv), size, box);
    const int bytes = NW * 16384 + 65536 + 1024;
    cudaFuncSetAttribute(bl_attention_kernel<NW>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    const int blocks = batch * 12 * (tokens / (64 * NW));
    bl_attention_kernel<NW><<<blocks, NW * 128, bytes, stream>>>(map, reinterpret_cast<char*>(ctx), seqbound, tokens);
}

extern "C" void run_split(const float* x, float* xs, float* rowunit, float* seqbound, int rows, int tshift, float l1, float bmax, cudaStream_t stream) {
    bl_split_kernel<<<rows / 8, 256, 0, stream>>>(x, reinterpret_cast<char*>(xs), rowunit, seqbound, tshift, l1, bmax);
}

extern "C" void run_gemm(int kind, const float* a, const float* w, const float* bias, float* out, const float* res, const float* rowunit, const float* seqbound, int rows, int tshift, int rev, float c0, float c1, int sms, cudaStream_t stream) {
    BlArgs g;
    g.bias = bias;
    g.out = reinterpret_cast<char*>(out);
    g.res = reinterpret_cast<const char*>(res);
    g.rowunit = rowunit;
    g.seqbound = seqbound;
    g.rows = rows;
    g.tshift = tshift;
    g.rev = rev;
    g.c0 = c0;
    g.c1 = c1;
    if (kind == 0) bl_launch_gemm<0, 2304, 768>(a, w, g, sms, stream);
    else if (kind == 1) bl_launch_gemm<1, 768, 768>(a, w, g, sms, stream);
    else if (kind == 2) bl_launch_gemm<2, 3072, 768>(a, w, g, sms, stream);
    else bl_launch_gemm<3, 768, 3072>(a, w, g, sms, stream);
}

extern "C" void run_attention(const float* qkv, float* ctx, const float* seqbound, int batch, int tokens, cudaStream_t stream) {
    if (tokens % 128 == 0) bl_launch_attention<2>(qkv, ctx, seqbound, batch, tokens, stream);
    else bl_launch_attention<1>(qkv, ctx, seqbound, batch, tokens, stream);
}

extern "C" void run_norm(float* y, const float* gamma, const float* beta, int rows, int to_split, int rev, cudaStream_t stream) {
    if (to_split) bl_norm_kernel<true><<<rows / 8, 256, 0, stream>>>(y, gamma, beta, rev);
    else bl_norm_kernel<false><<<rows / 8, 256, 0, stream>>>(y, gamma, beta, rev);
}
"""

lib = build(SOURCE, CLUSTER_M=CLUSTER_M, ORDER_MODE=ORDER_MODE)

NAMES = [
    "attention_self_query_weight", "attention_self_query_bias", "attention_self_key_weight", "attention_self_key_bias",
    "attention_self_value_weight", "attention_self_value_bias", "attention_output_dense_weight",
    "attention_output_dense_bias", "attention_output_LayerNorm_weight", "attention_output_LayerNorm_bias",
    "intermediate_dense_weight", "intermediate_dense_bias", "output_dense_weight", "output_dense_bias",
    "output_LayerNorm_weight", "output_LayerNorm_bias",
]


def _scale(bound):
    """The power of two that brings `bound` just under 2^15."""
    return 2.0 ** (15 - math.frexp(max(float(bound), 1e-12))[1])


def _swap(t):
    """In each 32 rows, exchanges 8a + 2b + e with 8b + 2a + e (its own inverse)."""
    index = torch.arange(t.shape[0], device=t.device).view(-1, 4, 4, 2).transpose(1, 2).reshape(-1)
    return t[index].contiguous()


def _pack(w):
    """[n, k] float32 -> [n][k / 32][hi 32 | lo 32] halves (viewed as float32), and the scale."""
    n, k = w.shape
    scale = _scale(w.abs().max())
    scaled = w * scale
    hi = scaled.half()
    lo = (scaled - hi.float()).half()
    both = torch.stack((hi.reshape(n, k // 32, 32), lo.reshape(n, k // 32, 32)), dim=2)
    return both.reshape(n, 2 * k).contiguous().view(torch.float32), scale


def prepare(constants):
    wq, bq, wk, bk, wv, bv, wo, bo, g1, e1, w1, b1, w2, b2, g2, e2 = (constants[name].detach() for name in NAMES)
    wqkv = torch.cat((wq, wk, wv), 0)
    bqkv = torch.cat((bq, bk, bv), 0)
    # Q, K and V are stored in swapped order: it cancels in Q K^T, and attention's own store undoes it for V.
    pqkv, sqkv = _pack(wqkv)
    po, so = _pack(_swap(wo))
    p1, s1 = _pack(_swap(w1))
    p2, s2 = _pack(_swap(w2))
    reach = math.sqrt(768.0) * float(g1.abs().max())
    norm_scale = _scale(reach + float(e1.abs().max()))
    act_scale = _scale((reach + float(e1.norm())) * float(w1.norm(dim=1).max()) + float(b1.abs().max()))
    return {
        "wqkv": pqkv, "bqkv": _swap(bqkv), "cqkv": 1.0 / sqkv,
        "l1": float(wqkv.abs().sum(1).max()), "bmax": float(bqkv.abs().max()),
        "wo": po, "bo": bo.contiguous().clone(), "co": 1.0 / so,
        "g1": (g1 * norm_scale).contiguous(), "e1": (e1 * norm_scale).contiguous(),
        "w1": p1, "b1": b1.contiguous().clone(), "c1": 1.0 / (s1 * norm_scale), "half_act": 0.5 * act_scale,
        "w2": p2, "b2": b2.contiguous().clone(), "c2": 1.0 / (s2 * act_scale), "norm_unit": 1.0 / norm_scale,
        "g2": g2.contiguous().clone(), "e2": e2.contiguous().clone(),
        "sms": int(torch.cuda.get_device_properties(wq.device).multi_processor_count),
    }


def custom_kernel(data, prepared=None):
    p = prepared if prepared is not None else prepare(dict(zip(NAMES, data[1:])))
    x = data[0].contiguous()
    batch, tokens = int(x.shape[0]), int(x.shape[1])
    rows = batch * tokens
    tshift = tokens.bit_length() - 1
    sms = p["sms"]

    def empty(*shape):
        return torch.empty(shape, dtype=torch.float32, device=x.device)

    bound = torch.zeros((batch,), dtype=torch.float32, device=x.device)
    unit = empty(rows)
    xs = empty(rows, 768)  # split input, then split attention output
    wide = empty(rows, 3072)  # split QKV (2304 a row), then split activations
    mid = empty(rows, 768)  # first residual sum, then its split LayerNorm
    out = empty(batch, tokens, 768)

    lib.run_split(x, xs, unit, bound, rows, tshift, p["l1"], p["bmax"])
    lib.run_gemm(0, xs, p["wqkv"], p["bqkv"], wide, x, unit, bound, rows, tshift, 1, p["cqkv"], 1.0, sms)
    lib.run_attention(wide, xs, bound, batch, tokens)
    lib.run_gemm(1, xs, p["wo"], p["bo"], mid, x, unit, bound, rows, tshift, 1, p["co"], 1.0, sms)
    lib.run_norm(mid, p["g1"], p["e1"], rows, 1, 0)
    lib.run_gemm(2, mid, p["w1"], p["b1"], wide, x, unit, bound, rows, tshift, 1, p["c1"], p["half_act"], sms)
    lib.run_gemm(3, wide, p["w2"], p["b2"], out, mid, unit, bound, rows, tshift, 0, p["c2"], p["norm_unit"], sms)
    lib.run_norm(out, p["g2"], p["e2"], rows, 0, 1)
    return out
