"""BertLayer in three launches on fp16 tensor cores, at float32 accuracy (hi/lo parts, three products).

The limit attacked is arithmetic: float32 FMAs are replaced by wgmma, and all other work is fused around it.

1. attention_kernel: a block per sequence. x stays on chip (hi in registers, lo in shared memory). Each head's
   QKV weights stream through a ring, and its attention runs on chip. The context is written as A fragments.
2. up_kernel: a block per 128 rows. Output projection, residual, LayerNorm, then the up projection, with the
   GELU of one chunk under the products of the next. Writes swizzled hi/lo tiles.
3. down_kernel: clusters of two blocks, 128 x 192 each. Short runs of k are added in float32, and the
   LayerNorm statistics are exchanged through distributed shared memory.

Weights are scaled, split, permuted (so that a lane owns whole float4s) and swizzled in prepare.
"""

import math

import torch
from warplog_cuda import build

K_PINGPONG = 1
K_PREFETCH = 1
K_STAGGER = 1
K_RUN = 4
TUNE = {"K_PINGPONG": [1, 0], "K_PREFETCH": [1, 0], "K_STAGGER": [1, 0], "K_RUN": [4, 8]}

SOURCE = r"""
#include <cuda_fp16.h>
#include <warplog_hopper.cuh>

#define BL_DEV __device__ __forceinline__

constexpr uint32_t BL_STAGE = 24576;    // two weight tiles of 96 x 64 halves
constexpr uint32_t BL_RING = 98304;     // after the lo part of the resident operand
constexpr uint32_t BL_EXTRA = 196608;   // after the ring of four stages
constexpr int BL_SMEM_ATTENTION = 231008 + 1024;
constexpr int BL_SMEM_UP = 196608 + 10752 + 64 + 1024;
constexpr uint32_t BL_DOWN_STAGE = 40960;
constexpr int BL_SMEM_DOWN = 204800 + 8192 + 2304 + 256 + 1024;

template <int N> BL_DEV void bl_pin(float (&v)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : "+f"(v[i]) :: "memory");
}
template <int N> BL_DEV void bl_pin_words(uint32_t (&v)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : "+r"(v[i]) :: "memory");
}
BL_DEV void bl_ldg_const(float* v, const float* p) {
    asm volatile("ld.global.nc.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(p));
}
BL_DEV void bl_ldg(float* v, const float* p) {
    asm volatile("ld.global.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(p) : "memory");
}
BL_DEV void bl_ldg_words(uint32_t* v, const char* p) {
    asm volatile("ld.global.nc.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "l"(p));
}
BL_DEV void bl_stg(float* p, const float* v) {
    asm volatile("st.global.v4.f32 [%0], {%1,%2,%3,%4};"
                 :: "l"(p), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
}
BL_DEV void bl_stg_words(char* p, const uint32_t* v) {
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};"
                 :: "l"(p), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}
BL_DEV void bl_lds(float* v, uint32_t a) {
    asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "r"(a) : "memory");
}
BL_DEV void bl_sts(uint32_t a, float v) {
    asm volatile("st.shared.f32 [%0], %1;" :: "r"(a), "f"(v) : "memory");
}
BL_DEV void bl_stmatrix(uint32_t a, const uint32_t* v) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 :: "r"(a), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}
BL_DEV void bl_prefetch(const char* p, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(p), "r"(bytes) : "memory");
}
BL_DEV float bl_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
BL_DEV float bl_rcp(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
BL_DEV float bl_rsqrt(float x) {
    float y;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return fmaf(0.5f * y, fmaf(-x * y, y, 1.0f), y);
}
BL_DEV float bl_quad_sum(float v) {
    v += __shfl_xor_sync(0xffffffffu, v, 1);
    return v + __shfl_xor_sync(0xffffffffu, v, 2);
}
BL_DEV float bl_quad_max(float v) {
    v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, 1));
    return fmaxf(v, __shfl_xor_sync(0xffffffffu, v, 2));
}
BL_DEV void bl_split(float a, float b, uint32_t& hi, uint32_t& lo) {
    __half2 h = __floats2half2_rn(a, b);
    float2 f = __half22float2(h);
    __half2 l = __floats2half2_rn(a - f.x, b - f.y);
    hi = *reinterpret_cast<uint32_t*>(&h);
    lo = *reinterpret_cast<uint32_t*>(&l);
}
// Powers of two with largest * scale in [2^14, 2^15), and unit = 1 / scale.
BL_DEV void bl_scales(float largest, float& scale, float& unit) {
    int e = __float_as_int(largest) >> 23;
    unit = __int_as_float((e - 14) << 23);
    scale = __int_as_float((268 - e) << 23);
}
// erf to float32 accuracy, without branches.
BL_DEV float bl_erf(float a) {
    float t = fabsf(a), s = a * a;
    float r = fmaf(-1.72853470e-5f, t, 3.83197126e-4f);
    float u = fmaf(-3.88396438e-3f, t, 2.42546219e-2f);
    r = fmaf(r, s, u);
    r = fmaf(r, t, -1.06777877e-1f);
    r = fmaf(r, t, -6.34846687e-1f);
    r = fmaf(r, t, -1.28717512e-1f);
    r = fmaf(r, t, -t);
    r = copysignf(1.0f - bl_exp2(r * 1.4426950408889634f), a);
    float p = fmaf(-5.96761703e-4f, s, 4.99119423e-3f);
    p = fmaf(p, s, -2.67681349e-2f);
    p = fmaf(p, s, 1.12819925e-1f);
    p = fmaf(p, s, -3.76125336e-1f);
    p = fmaf(p, s, 1.28379166e-1f);
    p = fmaf(p, a, a);
    float result;
    asm("{\n.reg .pred q;\nsetp.gt.f32 q, %3, 0f3F6D8000;\nselp.f32 %0, %1, %2, q;\n}"
        : "=f"(result) : "f"(r), "f"(p), "f"(t));
    return result;
}

// This lane's stmatrix address within a swizzled tile of 64 rows.
BL_DEV uint32_t bl_lane_offset(int warp, int lane) {
    return (uint32_t)((16 * (warp & 3) + (lane & 7)) * 128 + (((lane >> 3) ^ (lane & 7)) << 4));
}

// Stages 0 to 2 hold the lo part of the weights, and 3 to 5 the hi part: small products come first.
BL_DEV void bl_issue(int s, float (&acc)[48], uint32_t (&ah)[96], uint32_t alo, uint32_t w) {
    const int third = s < 3 ? s : s - 3;
    const uint64_t db = wgmma_descriptor(w);
    if (s >= 3) {
        uint32_t a = alo;
        asm volatile("" : "+r"(a));
        a += (uint32_t)third * 16384u;
        const uint64_t da = wgmma_descriptor(a);
#pragma unroll
        for (int k = 0; k < 8; k++) {
            uint64_t left = da + (uint64_t)((k >> 2) * 512 + (k & 3) * 2);
            uint64_t right = db + (uint64_t)((k >> 2) * 768 + (k & 3) * 2);
            wgmma<96>(acc, left, right, 1);
        }
    }
#pragma unroll
    for (int k = 0; k < 8; k++) {
        uint64_t right = db + (uint64_t)((k >> 2) * 768 + (k & 3) * 2);
        wgmma<96>(acc, &ah[4 * (8 * third + k)], right, (s > 0 || k > 0) ? 1 : 0);
    }
}

// 64 x 96 x 384. The full barriers are at bars, and the empty ones at bars + 32.
BL_DEV void bl_product(float (&acc)[48], uint32_t (&ah)[96], uint32_t alo, uint32_t ring, uint32_t bars,
                       uint32_t& it, int lane) {
#pragma unroll
    for (int i = 0; i < 48; i++) acc[i] = 0.0f;
    bl_pin(acc);
#pragma unroll
    for (int s = 0; s < 6; s++) {
        const uint32_t slot = it & 3u;
        mbarrier_wait(bars + 8u * slot, (int)((it >> 2) & 1u));
        wgmma_fence();
        bl_issue(s, acc, ah, alo, ring + slot * BL_STAGE);
        wgmma_commit();
        if (s > 0) {
            wgmma_wait<1>();
            if (lane == 0) mbarrier_arrive(bars + 32u + 8u * ((it - 1u) & 3u));
        }
        it++;
    }
    wgmma_wait<0>();
    bl_pin(acc);
    if (lane == 0) mbarrier_arrive(bars + 32u + 8u * ((it - 1u) & 3u));
}

BL_DEV void bl_init_ring(uint32_t bars) {
#pragma unroll
    for (uint32_t s = 0; s < 4; s++) {
        mbarrier_init(bars + 8u * s, 1);
        mbarrier_init(bars + 32u + 8u * s, 8);
    }
    fence_proxy_async();
}

// Streams the weights. The last 24 stages also bring the next wave's rows into L2.
BL_DEV void bl_produce(const char* w, uint32_t stages, uint32_t ring, uint32_t bars, const char* ahead,
                       uint32_t piece) {
#pragma unroll 1
    for (uint32_t it = 0; it < stages; it++) {
        const uint32_t slot = it & 3u;
        mbarrier_wait(bars + 32u + 8u * slot, (int)(((it >> 2) & 1u) ^ 1u));
        mbarrier_arrive_expect(bars + 8u * slot, (int)BL_STAGE);
        bulk_load(ring + slot * BL_STAGE, w, bars + 8u * slot, (int)BL_STAGE);
        w += BL_STAGE;
        if (K_PREFETCH && piece != 0 && it + 24u >= stages) {
            bl_prefetch(ahead, piece);
            ahead += piece;
        }
    }
}

// Splits 32 columns (group g) of row half r of the resident operand.
BL_DEV void bl_put(int g, int r, const float* v, float scale, uint32_t (&ah)[96], uint32_t alo, uint32_t offset) {
    uint32_t lo[4];
#pragma unroll
    for (int j = 0; j < 4; j++) bl_split(v[2 * j] * scale, v[2 * j + 1] * scale, ah[8 * g + 2 * j + r], lo[j]);
    bl_stmatrix(alo + (offset ^ (uint32_t)((g & 1) << 6)) + (uint32_t)((g >> 1) * 8192 + r * 1024), lo);
}

__global__ void __launch_bounds__(384, 1) attention_kernel(
    const float* __restrict__ x, const unsigned char* __restrict__ mask, const char* __restrict__ w,
    const float* __restrict__ query_bias, char* __restrict__ context, float* __restrict__ units,
    int tokens, int sms, float weight_unit, float weight_norm, float bias_bound) {
    extern __shared__ __align__(16) unsigned char bl_shared[];
    const uint32_t base = (smem_address(bl_shared) + 1023u) & ~1023u;
    const uint32_t ring = base + BL_RING, keys = base + BL_EXTRA, values = keys + 16384u;
    const uint32_t table = base + 229376u, maxima = base + 230912u, bars = base + 230944u;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int entry = blockIdx.x;

    if (tid == 0) bl_init_ring(bars);
    bl_sts(table + 4u * (uint32_t)tid, query_bias[tid]);
    __syncthreads();

    if (warp >= 8) {
        setmaxnreg_dec<24>();
        if (tid == 256) {
            const bool more = entry + sms < (int)gridDim.x;
            const char* ahead = (const char*)x + (size_t)(more ? entry + sms : entry) * tokens * 1536;
            bl_produce(w, 72u, ring, bars, ahead, more ? (uint32_t)tokens * 64u : 0u);
        }
    } else {
        setmaxnreg_inc<240>();
        const int t = lane & 3;
        const uint32_t group = (uint32_t)(warp >> 2);
        const uint32_t alo = base + group * 49152u;
        const uint32_t offset = bl_lane_offset(warp, lane);

        uint32_t ah[96];
        uint32_t bits[2];
        float factor[2];
        float largest = 0.0f;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = min(16 * warp + 8 * r + (lane >> 2), tokens - 1);
            const float* from = x + ((size_t)entry * tokens + row) * 384 + 4 * t;
            float v[96];
#pragma unroll
            for (int q = 0; q < 24; q++) bl_ldg_const(&v[4 * q], from + 16 * q);
            if (r == 0) {
#pragma unroll
                for (int rr = 0; rr < 2; rr++) {
                    const int mask_row = min(16 * warp + 8 * rr + (lane >> 2), tokens - 1);
                    const unsigned short* m =
                        (const unsigned short*)(mask + ((size_t)entry * tokens + mask_row) * tokens) + t;
                    uint32_t word = 0;
#pragma unroll
                    for (int j = 0; j < 16; j++) {
                        const uint32_t u = __ldg(m + (8 * j < tokens ? 4 * j : 0));
                        word |= ((u & 1u) | ((u >> 7) & 2u)) << (2 * j);
                    }
                    bits[rr] = word & (0xffffffffu >> (32 - (tokens >> 2)));
                }
            }
            float top[4] = {1e-20f, 1e-20f, 1e-20f, 1e-20f};
#pragma unroll
            for (int i = 0; i < 96; i++) top[i & 3] = fmaxf(top[i & 3], fabsf(v[i]));
            const float row_top = bl_quad_max(fmaxf(fmaxf(top[0], top[1]), fmaxf(top[2], top[3])));
            largest = fmaxf(largest, row_top);
            float row_scale;
            bl_scales(row_top, row_scale, factor[r]);
#pragma unroll
            for (int g = 0; g < 12; g++) bl_put(g, r, &v[8 * g], row_scale, ah, alo, offset);
        }
        bl_pin_words(ah);
#pragma unroll
        for (int d = 4; d < 32; d *= 2) largest = fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, d));
        if (lane == 0) bl_sts(maxima + 4u * (uint32_t)warp, largest);
        fence_proxy_async_shared();
        bar_sync(5, 256);
        {
            float all[8];
            bl_lds(&all[0], maxima);
            bl_lds(&all[4], maxima + 16u);
#pragma unroll
            for (int i = 0; i < 8; i++) largest = fmaxf(largest, all[i]);
        }
        // One scale for this sequence's queries, keys, values and context, from a bound on all of them.
        float scale, unit;
        bl_scales(fmaxf(fmaf(largest, weight_norm, bias_bound), 1e-6f), scale, unit);
        factor[0] = factor[0] * scale * weight_unit;
        factor[1] = factor[1] * scale * weight_unit;
        const float to_exponent = unit * unit * (float)(0.1767766952966369 * 1.4426950408889634);
        const bool live = 16 * warp < tokens;
        const int block = entry * (tokens >> 4) + (live ? warp : 0);
        if (live && lane == 0) units[block] = unit;
        char* to = context + (size_t)block * 24576 + lane * 16;

        uint32_t it = 0;
#pragma unroll 1
        for (int head = 0; head < 12; head++) {
            uint32_t qh[8], ql[8];
            {
                float acc[48];
                bl_product(acc, ah, alo, ring, bars, it, lane);
                // The ring is shorter than a head, so every warp has left the previous keys and values.
#pragma unroll
                for (int g = 1; g < 3; g++) {
#pragma unroll
                    for (int r = 0; r < 2; r++) {
                        uint32_t hi[4], lo[4];
#pragma unroll
                        for (int j = 0; j < 4; j++)
                            bl_split(acc[16 * g + 4 * j + 2 * r] * factor[r],
                                     acc[16 * g + 4 * j + 2 * r + 1] * factor[r], hi[j], lo[j]);
                        const uint32_t tile = (g == 1 ? keys : values) + group * 8192u + (uint32_t)(r * 1024);
                        bl_stmatrix(tile + offset, hi);
                        bl_stmatrix(tile + (offset ^ 64u), lo);
                    }
                }
                float b[8];
                bl_lds(&b[0], table + (uint32_t)(head * 128 + t * 16));
                bl_lds(&b[4], table + (uint32_t)(head * 128 + t * 16 + 64));
#pragma unroll
                for (int j = 0; j < 4; j++) {
#pragma unroll
                    for (int r = 0; r < 2; r++)
                        bl_split(fmaf(acc[4 * j + 2 * r], factor[r], b[2 * j] * scale),
                                 fmaf(acc[4 * j + 2 * r + 1], factor[r], b[2 * j + 1] * scale),
                                 qh[2 * j + r], ql[2 * j + r]);
                }
            }
            bl_pin_words(qh);
            bl_pin_words(ql);
            fence_proxy_async_shared();
            bar_sync(5, 256);

            uint32_t ph[32], pl[32];
            float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
            {
                float s[64];
#pragma unroll
                for (int i = 0; i < 64; i++) s[i] = 0.0f;
                bl_pin(s);
                uint32_t place = keys;
                asm volatile("" : "+r"(place));
                const uint64_t dk = wgmma_descriptor(place);
                wgmma_fence();
                wgmma<128>(s, &ql[0], dk, 0);
                wgmma<128>(s, &ql[4], dk + 2, 1);
                wgmma<128>(s, &qh[0], dk + 4, 1);
                wgmma<128>(s, &qh[4], dk + 6, 1);
                wgmma<128>(s, &qh[0], dk, 1);
                wgmma<128>(s, &qh[4], dk + 2, 1);
                wgmma_commit();
                wgmma_wait<0>();
                bl_pin(s);
                bl_pin_words(bits);

                float top[4] = {-3e38f, -3e38f, -3e38f, -3e38f};
#pragma unroll
                for (int i = 0; i < 64; i++) {
                    const bool kept = (bits[(i >> 1) & 1] & (1u << (2 * (i >> 2) + (i & 1)))) != 0u;
                    s[i] = kept ? s[i] : -3e38f;
                    top[i & 3] = fmaxf(top[i & 3], s[i]);
                }
                float row_top[2];
                row_top[0] = bl_quad_max(fmaxf(top[0], top[1]));
                row_top[1] = bl_quad_max(fmaxf(top[2], top[3]));
#pragma unroll
                for (int i = 0; i < 32; i++) {
                    const float p0 = bl_exp2(fmaf(s[2 * i] - row_top[i & 1], to_exponent, 6.0f));
                    const float p1 = bl_exp2(fmaf(s[2 * i + 1] - row_top[i & 1], to_exponent, 6.0f));
                    sums[2 * (i & 1)] += p0;
                    sums[2 * (i & 1) + 1] += p1;
                    bl_split(p0, p1, ph[i], pl[i]);
                }
            }
            bl_pin(sums);
            bl_pin_words(ph);
            bl_pin_words(pl);

            float o[32];
#pragma unroll
            for (int i = 0; i < 32; i++) o[i] = 0.0f;
            bl_pin(o);
            uint32_t place = values;
            asm volatile("" : "+r"(place));
            const uint64_t dv = wgmma_descriptor(place, 16384);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < 8; k++) wgmma<64, half, true>(o, &pl[4 * k], dv + (uint64_t)(128 * k), k > 0 ? 1 : 0);
#pragma unroll
            for (int k = 0; k < 8; k++) wgmma<64, half, true>(o, &ph[4 * k], dv + (uint64_t)(128 * k), 1);
            wgmma_commit();
            float inverse[2];
            inverse[0] = bl_rcp(bl_quad_sum(sums[0] + sums[1]));
            inverse[1] = bl_rcp(bl_quad_sum(sums[2] + sums[3]));
            wgmma_wait<0>();
            bl_pin(o);

            uint32_t oh[8], ol[8];
#pragma unroll
            for (int j = 0; j < 4; j++) {
#pragma unroll
                for (int r = 0; r < 2; r++) {
                    const int i = 4 * j + 2 * r;
                    bl_split((o[i] + o[16 + i]) * inverse[r], (o[i + 1] + o[17 + i]) * inverse[r],
                             oh[2 * j + r], ol[4 * r + j]);
                }
            }
            if (live) {
                bl_stg_words(to, &oh[0]);
                bl_stg_words(to + 512, &oh[4]);
                bl_stg_words(to + 1024, &ol[0]);
                bl_stg_words(to + 1536, &ol[4]);
            }
            to += 2048;
        }
    }
}

// Bias, GELU, split and store of one sixth of a chunk.
BL_DEV void bl_gelu_piece(int s, float (&prev)[48], uint32_t bias, char* to_hi, char* to_lo, float half_scale) {
    const int g = s >> 1, r = s & 1;
    float b[8];
    bl_lds(&b[0], bias + (uint32_t)(g * 128));
    bl_lds(&b[4], bias + (uint32_t)(g * 128 + 64));
    float h[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float v = prev[16 * g + 4 * (i >> 1) + 2 * r + (i & 1)] + b[i];
        const float halved = v * half_scale;
        h[i] = fmaf(halved, bl_erf(v * 0.7071067811865476f), halved);
    }
    uint32_t hi[4], lo[4];
#pragma unroll
    for (int j = 0; j < 4; j++) bl_split(h[2 * j], h[2 * j + 1], hi[j], lo[j]);
    bl_stg_words(to_hi + g * 16384 + r * 1024, hi);
    bl_stg_words(to_lo + g * 16384 + r * 1024, lo);
}

__global__ void __launch_bounds__(384, 1) up_kernel(
    const float* __restrict__ x, const char* __restrict__ context, const float* __restrict__ units,
    const char* __restrict__ w, const float* __restrict__ vectors, float* y, char* hidden,
    int rows, int sms, float out_unit, float norm_scale, float up_unit, float half_scale) {
    extern __shared__ __align__(16) unsigned char bl_shared[];
    const uint32_t base = (smem_address(bl_shared) + 1023u) & ~1023u;
    const uint32_t ring = base + BL_RING, table = base + BL_EXTRA, bars = table + 10752u;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int tile = blockIdx.x;

    if (tid == 0) bl_init_ring(bars);
    {
        float v[7];
#pragma unroll
        for (int i = 0; i < 7; i++) v[i] = vectors[tid + 384 * i];
#pragma unroll
        for (int i = 0; i < 7; i++) bl_sts(table + 4u * (uint32_t)(tid + 384 * i), v[i]);
    }
    __syncthreads();

    if (warp >= 8) {
        setmaxnreg_dec<24>();
        if (tid == 256) {
            const bool more = (tile + sms + 1) * 128 <= rows;
            const char* ahead = context + (size_t)(more ? tile + sms : tile) * 196608;
            bl_produce(w, 120u, ring, bars, ahead, more ? 8192u : 0u);
        }
    } else {
        setmaxnreg_inc<240>();
        const int t = lane & 3;
        const int group = warp >> 2;
        const uint32_t alo = base + (uint32_t)group * 49152u;
        const uint32_t offset = bl_lane_offset(warp, lane);
        const int block = min(tile * 8 + warp, (rows >> 4) - 1);
        const uint32_t lane_table = table + (uint32_t)(t * 16);

        uint32_t ah[96];
        const float factor = units[block] * out_unit;
        {
            const char* from = context + (size_t)block * 24576 + lane * 16;
            uint32_t lo[96];
#pragma unroll
            for (int g = 0; g < 12; g++) {
                bl_ldg_words(&lo[8 * g], from + g * 2048 + 1024);
                bl_ldg_words(&lo[8 * g + 4], from + g * 2048 + 1536);
            }
#pragma unroll
            for (int g = 0; g < 12; g++) {
                bl_ldg_words(&ah[8 * g], from + g * 2048);
                bl_ldg_words(&ah[8 * g + 4], from + g * 2048 + 512);
            }
#pragma unroll
            for (int g = 0; g < 12; g++) {
#pragma unroll
                for (int r = 0; r < 2; r++)
                    bl_stmatrix(alo + (offset ^ (uint32_t)((g & 1) << 6)) + (uint32_t)((g >> 1) * 8192 + r * 1024),
                                &lo[8 * g + 4 * r]);
            }
        }
        bl_pin_words(ah);
        fence_proxy_async_shared();
        bar_sync(3 + group, 128);

        // Output projection and residual. Each thread later reads back only what it wrote itself.
        uint32_t it = 0;
        float* mine = y + ((size_t)tile * 128 + 16 * warp + (lane >> 2)) * 384 + 4 * t;
        {
            const float* from = x + ((size_t)block * 16 + (lane >> 2)) * 384 + 4 * t;
#pragma unroll 1
            for (int c = 0; c < 4; c++) {
                float residual[48];
#pragma unroll
                for (int r = 0; r < 2; r++) {
#pragma unroll
                    for (int q = 0; q < 6; q++)
                        bl_ldg_const(&residual[24 * r + 4 * q], from + 96 * c + r * 3072 + 16 * q);
                }
                float acc[48];
                bl_product(acc, ah, alo, ring, bars, it, lane);
#pragma unroll
                for (int q = 0; q < 6; q++) {
                    float b[4];
                    bl_lds(b, lane_table + (uint32_t)(384 * c + 64 * q));
#pragma unroll
                    for (int r = 0; r < 2; r++) {
                        float v[4];
#pragma unroll
                        for (int i = 0; i < 4; i++)
                            v[i] = fmaf(acc[8 * q + 4 * (i >> 1) + 2 * r + (i & 1)], factor, b[i]) +
                                   residual[24 * r + 4 * q + i];
                        bl_stg(mine + 96 * c + r * 3072 + 16 * q, v);
                    }
                }
            }
        }
        bar_sync(3 + group, 128);

        // LayerNorm: the result is the next resident operand, and the last kernel's residual.
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float v[96];
#pragma unroll
            for (int q = 0; q < 24; q++) bl_ldg(&v[4 * q], mine + r * 3072 + 16 * q);
            float sum[4] = {0.0f, 0.0f, 0.0f, 0.0f};
#pragma unroll
            for (int i = 0; i < 96; i++) sum[i & 3] += v[i];
            const float mean = bl_quad_sum((sum[0] + sum[1]) + (sum[2] + sum[3])) * (1.0f / 384.0f);
            float square[4] = {0.0f, 0.0f, 0.0f, 0.0f};
#pragma unroll
            for (int i = 0; i < 96; i++) {
                v[i] -= mean;
                square[i & 3] = fmaf(v[i], v[i], square[i & 3]);
            }
            const float spread = bl_quad_sum((square[0] + square[1]) + (square[2] + square[3]));
            const float inverse = bl_rsqrt(fmaf(spread, 1.0f / 384.0f, 1e-12f));
#pragma unroll
            for (int g = 0; g < 12; g++) {
                float normal[8];
#pragma unroll
                for (int p = 0; p < 2; p++) {
                    float gain[4], shift[4];
                    bl_lds(gain, lane_table + (uint32_t)(1536 + 128 * g + 64 * p));
                    bl_lds(shift, lane_table + (uint32_t)(3072 + 128 * g + 64 * p));
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        normal[4 * p + i] = fmaf(v[8 * g + 4 * p + i] * inverse, gain[i], shift[i]);
                    bl_stg(mine + r * 3072 + 32 * g + 16 * p, &normal[4 * p]);
                }
                bl_put(g, r, normal, norm_scale, ah, alo, offset);
            }
        }
        bl_pin_words(ah);
        fence_proxy_async_shared();
        bar_sync(3 + group, 128);

        // Up projection. The GELU of a chunk runs between the stages of the next one.
        const uint32_t within = (uint32_t)((16 * warp + (lane >> 2)) * 128 + ((t ^ (lane >> 2)) << 4));
        char* to_hi = hidden + (size_t)tile * 786432 + within;
        char* to_lo = hidden + (size_t)tile * 786432 + (within ^ 64u);
        uint32_t bias = lane_table + 4608u;
        float acc[48], prev[48];
        bl_product(acc, ah, alo, ring, bars, it, lane);
#pragma unroll
        for (int i = 0; i < 48; i++) prev[i] = acc[i] * up_unit;
        bl_pin(prev);
        if (K_PINGPONG && group == 1) bar_arrive(1, 256);
#pragma unroll 1
        for (int c = 1; c < 16; c++) {
#pragma unroll
            for (int s = 0; s < 6; s++) {
                const uint32_t slot = it & 3u;
                mbarrier_wait(bars + 8u * slot, (int)((it >> 2) & 1u));
                if (K_PINGPONG) bar_sync(1 + group, 256);
                wgmma_fence();
                bl_issue(s, acc, ah, alo, ring + slot * BL_STAGE);
                wgmma_commit();
                if (K_PINGPONG) bar_arrive(2 - group, 256);
                bl_gelu_piece(s, prev, bias, to_hi, to_lo, half_scale);
                wgmma_wait<0>();
                if (lane == 0) mbarrier_arrive(bars + 32u + 8u * slot);
                it++;
            }
            bl_pin(acc);
#pragma unroll
            for (int i = 0; i < 48; i++) prev[i] = acc[i] * up_unit;
            bl_pin(prev);
            bias += 384u;
            to_hi += 49152;
            to_lo += 49152;
        }
#pragma unroll
        for (int s = 0; s < 6; s++) bl_gelu_piece(s, prev, bias, to_hi, to_lo, half_scale);
        if (K_PINGPONG && group == 0) bar_sync(1, 256);
    }
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) down_kernel(
    const char* __restrict__ hidden, const char* __restrict__ w, const float* __restrict__ y,
    const float* __restrict__ vectors, float* __restrict__ out, int rows, int tiles, float unit) {
    extern __shared__ __align__(16) unsigned char bl_shared[];
    const uint32_t base = (smem_address(bl_shared) + 1023u) & ~1023u;
    const uint32_t exchange = base + 204800u, table = exchange + 8192u;
    const uint32_t full = table + 2304u, empty = full + 40u, arrived = full + 80u;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int side = blockIdx.x & 1, first = blockIdx.x >> 1, pairs = gridDim.x >> 1;

    if (tid == 0) {
#pragma unroll
        for (uint32_t s = 0; s < 5; s++) {
            mbarrier_init(full + 8u * s, 1);
            mbarrier_init(empty + 8u * s, 8);
        }
#pragma unroll
        for (uint32_t s = 0; s < 16; s++) mbarrier_init(arrived + 8u * s, 32);
        fence_mbarrier_init();
        fence_proxy_async();
    }
    if (tid < 192) {
        float v[3];
#pragma unroll
        for (int i = 0; i < 3; i++) v[i] = vectors[384 * i + 192 * side + tid];
#pragma unroll
        for (int i = 0; i < 3; i++) bl_sts(table + 4u * (uint32_t)(192 * i + tid), v[i]);
    }
    __syncthreads();
    cluster_sync();

    if (warp >= 8) {
        setmaxnreg_dec<40>();
        if (tid == 256) {
            uint32_t slot = 0, lap = 0;
            const char* weights = w + (size_t)side * 48 * 24576;
#pragma unroll 1
            for (int tile = first; tile < tiles; tile += pairs) {
                const char* left = hidden + (size_t)tile * 786432;
#pragma unroll 1
                for (int k = 0; k < 48; k++) {
                    const uint32_t stage = base + slot * BL_DOWN_STAGE, bar = full + 8u * slot;
                    mbarrier_wait(empty + 8u * slot, (int)(lap ^ 1u));
                    mbarrier_arrive_expect(bar, (int)BL_DOWN_STAGE);
                    bulk_load(stage, left + k * 16384, bar, 16384);
                    bulk_load(stage + 16384u, weights + k * 24576, bar, 24576);
                    if (k + 4 < 48)
                        bl_prefetch(left + (k + 4) * 16384 + side * 8192, 8192u);
                    else if (tile + pairs < tiles)
                        bl_prefetch(left + (size_t)pairs * 786432 + (k - 44) * 16384 + side * 8192, 8192u);
                    if (++slot == 5u) {
                        slot = 0;
                        lap ^= 1u;
                    }
                }
            }
        }
    } else {
        setmaxnreg_inc<232>();
        const int t = lane & 3;
        const uint32_t group = (uint32_t)(warp >> 2);
        const uint32_t lane_table = table + (uint32_t)(t * 16);
        uint32_t slot = 0, lap = 0, done = 0;
        bool lead = group == 0;
        float part[96];
#pragma unroll
        for (int i = 0; i < 96; i++) part[i] = 0.0f;
        bl_pin(part);
        if (K_STAGGER && group == 1) bar_sync(1, 256);

#pragma unroll 1
        for (int tile = first; tile < tiles; tile += pairs) {
            const int row = tile * 128 + 16 * warp + (lane >> 2);
            const size_t at = (size_t)row * 384 + 192 * side + 4 * t;
            float total[96];
#pragma unroll
            for (int r = 0; r < 2; r++) {
#pragma unroll
                for (int q = 0; q < 12; q++) bl_ldg_const(&total[48 * r + 4 * q], y + at + r * 3072 + 16 * q);
            }
#pragma unroll 1
            for (int run = 0; run < 48 / K_RUN; run++) {
                uint32_t before = 0;
#pragma unroll
                for (int s = 0; s < K_RUN; s++) {
                    const uint32_t stage = base + slot * BL_DOWN_STAGE;
                    mbarrier_wait(full + 8u * slot, (int)lap);
                    const uint64_t da = wgmma_descriptor(stage + group * 8192u);
                    const uint64_t db = wgmma_descriptor(stage + 16384u);
                    uint64_t a0 = da, a1 = da + 2, a2 = da + 4, a3 = da + 6;
                    wgmma_fence();
                    wgmma<192>(part, a2, db, s > 0 ? 1 : 0);
                    wgmma<192>(part, a3, db + 2, 1);
                    wgmma<192>(part, a0, db + 4, 1);
                    wgmma<192>(part, a1, db + 6, 1);
                    wgmma<192>(part, a0, db, 1);
                    wgmma<192>(part, a1, db + 2, 1);
                    wgmma_commit();
                    if (s > 0) {
                        wgmma_wait<1>();
                        if (lane == 0) mbarrier_arrive(empty + 8u * before);
                    }
                    if (K_STAGGER && s == 1 && lead) {
                        bar_arrive(1, 256);
                        lead = false;
                    }
                    before = slot;
                    slot++;
                    lap ^= slot == 5u ? 1u : 0u;
                    slot = slot == 5u ? 0u : slot;
                }
                wgmma_wait<0>();
                bl_pin(part);
                if (lane == 0) mbarrier_arrive(empty + 8u * before);
#pragma unroll
                for (int i = 0; i < 96; i++) {
                    const int place = 48 * ((i >> 1) & 1) + 2 * (i >> 2) + (i & 1);
                    total[place] = fmaf(part[i], unit, total[place]);
                }
                bl_pin(total);
            }

#pragma unroll
            for (int q = 0; q < 12; q++) {
                float b[4];
                bl_lds(b, lane_table + (uint32_t)(64 * q));
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    total[4 * q + i] += b[i];
                    total[48 + 4 * q + i] += b[i];
                }
            }
            float mean[2], spread[2];
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float sum[4] = {0.0f, 0.0f, 0.0f, 0.0f};
#pragma unroll
                for (int i = 0; i < 48; i++) sum[i & 3] += total[48 * r + i];
                mean[r] = bl_quad_sum((sum[0] + sum[1]) + (sum[2] + sum[3])) * (1.0f / 192.0f);
                float square[4] = {0.0f, 0.0f, 0.0f, 0.0f};
#pragma unroll
                for (int i = 0; i < 48; i++) {
                    const float d = total[48 * r + i] - mean[r];
                    square[i & 3] = fmaf(d, d, square[i & 3]);
                }
                spread[r] = bl_quad_sum((square[0] + square[1]) + (square[2] + square[3]));
            }

            // Swap the statistics of the half rows with the same thread of the other block.
            const uint32_t box = exchange + (done & 1u) * 4096u + (uint32_t)tid * 16u;
            const uint32_t bar = arrived + ((done & 1u) * 8u + (uint32_t)warp) * 8u;
            const uint32_t far_box = cluster_address(box, (uint32_t)(side ^ 1));
            const uint32_t far_bar = cluster_address(bar, (uint32_t)(side ^ 1));
            asm volatile("st.shared::cluster.v4.f32 [%0], {%1,%2,%3,%4};"
                         :: "r"(far_box), "f"(mean[0]), "f"(spread[0]), "f"(mean[1]), "f"(spread[1]) : "memory");
            asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" :: "r"(far_bar) : "memory");
            const uint32_t parity = (done >> 1) & 1u;
            uint32_t ready;
            do {
                asm volatile("{\n.reg .pred q;\n"
                             "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 q, [%1], %2;\n"
                             "selp.u32 %0, 1, 0, q;\n}"
                             : "=r"(ready) : "r"(bar), "r"(parity) : "memory");
            } while (!ready);
            __syncwarp();
            done++;
            float other[4];
            bl_lds(other, box);
            float inverse[2];
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const float d = mean[r] - other[2 * r];
                const float both = fmaf(d * d, 96.0f, spread[r] + other[2 * r + 1]);
                mean[r] = 0.5f * (mean[r] + other[2 * r]);
                inverse[r] = bl_rsqrt(fmaf(both, 1.0f / 384.0f, 1e-12f));
            }
            if (tile * 128 + 16 * warp < rows) {   // rows is a multiple of 16
#pragma unroll
                for (int q = 0; q < 12; q++) {
                    float gain[4], shift[4];
                    bl_lds(gain, lane_table + (uint32_t)(768 + 64 * q));
                    bl_lds(shift, lane_table + (uint32_t)(1536 + 64 * q));
#pragma unroll
                    for (int r = 0; r < 2; r++) {
                        float v[4];
#pragma unroll
                        for (int i = 0; i < 4; i++)
                            v[i] = fmaf((total[48 * r + 4 * q + i] - mean[r]) * inverse[r], gain[i], shift[i]);
                        bl_stg(out + at + r * 3072 + 16 * q, v);
                    }
                }
            }
        }
    }
}

extern "C" void run_attention(const float* x, void* mask, void* w, const float* query_bias, void* context, float* units, int batch, int tokens, int sms, float weight_unit, float weight_norm, float bias_bound, cudaStream_t stream) {
    cudaFuncSetAttribute(attention_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, BL_SMEM_ATTENTION);
    attention_kernel<<<batch, 384, BL_SMEM_ATTENTION, stream>>>(
        x, (const unsigned char*)mask, (const char*)w, query_bias, (char*)context, units, tokens, sms,
        weight_unit, weight_norm, bias_bound);
}

extern "C" void run_up(const float* x, void* context, const float* units, void* w, const float* vectors, float* y, void* hidden, int rows, int sms, float out_unit, float norm_scale, float up_unit, float half_scale, cudaStream_t stream) {
    cudaFuncSetAttribute(up_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, BL_SMEM_UP);
    up_kernel<<<(rows + 127) / 128, 384, BL_SMEM_UP, stream>>>(
        x, (const char*)context, units, (const char*)w, vectors, y, (char*)hidden, rows, sms,
        out_unit, norm_scale, up_unit, half_scale);
}

extern "C" void run_down(void* hidden, void* w, const float* y, const float* vectors, float* out, int rows, int sms, float unit, cudaStream_t stream) {
    cudaFuncSetAttribute(down_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, BL_SMEM_DOWN);
    const int tiles = (rows + 127) / 128;
    const int pairs = tiles < sms / 2 ? tiles : sms / 2;
    down_kernel<<<2 * pairs, 384, BL_SMEM_DOWN, stream>>>(
        (const char*)hidden, (const char*)w, y, vectors, out, rows, tiles, unit);
}
"""
lib = build(SOURCE, K_PINGPONG=K_PINGPONG, K_PREFETCH=K_PREFETCH, K_STAGGER=K_STAGGER, K_RUN=K_RUN)

# A tensor core truncates as it adds. This is the mean relative loss of one addition, given back in the units.
TRUNCATION = 3.2e-8


def _power_of_two(bound, target):
    return 2.0 ** math.floor(math.log2(target / max(float(bound), 1e-12)))


def _order(n, device, stored=False):
    """The logical column at each place of a fragment, or of a stored row of the hidden activations."""
    p = torch.arange(32, device=device)
    j, t, e = p // 8, (p % 8) // 2, p % 2
    if stored:
        j, t = t, j
    within = 16 * (j // 2) + 4 * t + 2 * (j % 2) + e
    return (torch.arange(0, n, 32, device=device)[:, None] + within[None, :]).reshape(-1)


def _swizzle(tiles):
    rows = tiles.shape[-2]
    chunks = tiles.contiguous().reshape(-1, rows, 8, 8)
    r = torch.arange(rows, device=tiles.device)[:, None]
    c = torch.arange(8, device=tiles.device)[None, :]
    return chunks[:, r.expand(rows, 8), c ^ (r % 8)].contiguous().reshape(-1)


def _split(w):
    scale = _power_of_two(w.abs().max(), 16384.0)
    scaled = w.float() * scale
    hi = scaled.half()
    return hi, (scaled - hi.float()).half(), scale


def _pack(w):
    """[n, 384] as chunks of 96 rows: six lo tiles, then six hi tiles, each 96 x 64."""
    n = w.shape[0]
    hi, lo, scale = _split(w[_order(n, w.device)][:, _order(384, w.device)])
    parts = [p.reshape(n // 96, 96, 6, 64).permute(0, 2, 1, 3) for p in (lo, hi)]
    return _swizzle(torch.cat(parts, dim=1)), scale


def prepare(constants):
    c = {name: value.detach() for name, value in constants.items()}
    device = c["attention_self_query_weight"].device
    restore = 1.0 + 20.5 * TRUNCATION

    qkv = torch.stack(
        [c["attention_self_%s_weight" % name].reshape(12, 32, 384) for name in ("query", "key", "value")], dim=1
    ).reshape(1152, 384)
    qkv_packed, qkv_scale = _pack(qkv)
    query_bias = c["attention_self_query_bias"].float().contiguous().clone()

    # The key bias cancels in the softmax. The value bias passes through it, into the projection's bias.
    out_weight = c["attention_output_dense_weight"]
    out_bias = (
        c["attention_output_dense_bias"].double()
        + (out_weight.double() * c["attention_self_value_bias"].double()[None, :]).sum(dim=1)
    ).float()
    out_packed, out_scale = _pack(out_weight)

    gain, shift = c["attention_output_LayerNorm_weight"], c["attention_output_LayerNorm_bias"]
    up_weight, up_bias = c["intermediate_dense_weight"], c["intermediate_dense_bias"]
    up_packed, up_scale = _pack(up_weight)
    root = math.sqrt(384.0)
    norm_scale = _power_of_two((root * gain.abs() + shift.abs()).max(), 32768.0)
    hidden_bound = (
        root * (up_weight * gain[None, :]).square().sum(dim=1).sqrt()
        + ((up_weight * shift[None, :]).sum(dim=1) + up_bias).abs()
    ).max()
    hidden_scale = _power_of_two(hidden_bound, 32768.0)

    down = c["output_dense_weight"][_order(384, device)][:, _order(1536, device, stored=True)]
    hi, lo, down_scale = _split(down)
    down_tiles = torch.cat([hi.reshape(2, 192, 48, 32), lo.reshape(2, 192, 48, 32)], dim=3).permute(0, 2, 1, 3)

    return {
        "sms": int(torch.cuda.get_device_properties(device).multi_processor_count),
        "qkv": qkv_packed,
        "query_bias": query_bias,
        "qkv_unit": restore / qkv_scale,
        "qkv_norm": float(qkv.abs().sum(dim=1).max()),
        "bias_bound": float(query_bias.abs().max()),
        "up": torch.cat([out_packed, up_packed]).contiguous(),
        "up_vectors": torch.cat([out_bias, gain, shift, up_bias]).float().contiguous(),
        "out_unit": restore / out_scale,
        "norm_scale": norm_scale,
        "up_unit": restore / (norm_scale * up_scale),
        "half_scale": 0.5 * hidden_scale,
        "down": _swizzle(down_tiles),
        "down_vectors": torch.cat(
            [c["output_dense_bias"], c["output_LayerNorm_weight"], c["output_LayerNorm_bias"]]
        ).float().contiguous(),
        "down_unit": (1.0 + 3.0 * K_RUN * TRUNCATION) / (hidden_scale * down_scale),
    }


def custom_kernel(data, prepared):
    x = data[0].contiguous()
    batch, tokens, _ = x.shape
    mask = data[1].expand(batch, 1, tokens, tokens).contiguous()
    p = prepared
    rows = batch * tokens
    padded = (rows + 127) // 128 * 128
    device = x.device

    context = torch.empty((rows, 768), dtype=torch.float16, device=device)
    units = torch.empty((rows // 16,), dtype=torch.float32, device=device)
    y = torch.empty((padded, 384), dtype=torch.float32, device=device)
    hidden = torch.empty((padded, 3072), dtype=torch.float16, device=device)
    out = torch.empty((batch, tokens, 384), dtype=torch.float32, device=device)

    lib.run_attention(
        x, mask, p["qkv"], p["query_bias"], context, units, batch, tokens, p["sms"],
        p["qkv_unit"], p["qkv_norm"], p["bias_bound"],
    )
    lib.run_up(
        x, context, units, p["up"], p["up_vectors"], y, hidden, rows, p["sms"],
        p["out_unit"], p["norm_scale"], p["up_unit"], p["half_scale"],
    )
    lib.run_down(hidden, p["down"], y, p["down_vectors"], out, rows, p["sms"], p["down_unit"])
    return out
