"""BertLayer at float32 accuracy on fp16 tensor cores (limit attacked: float32 FMA arithmetic).

Every operand is scaled by a power of two and split as hi + lo in fp16; a product is three wgmma products.
GEMM operands are stored as rows of [32 hi | 32 lo] groups, and Q, K, V as [64 hi | 64 lo] for each head.
GEMMs: persistent, 128x192 tiles, a TMA producer and two consumer warp groups. Short runs of k are added to a
float32 total, and a tile's epilogue runs in slices under the first products of the next tile.
Weight rows are permuted so that a thread owns 16 contiguous output bytes.
"""

import math

import torch
from warplog_cuda import build

K_RUN = 6
RING_DEPTH = 5
EPI_OVERLAP = 1
TUNE = {"K_RUN": [6, 3, 2], "RING_DEPTH": [5, 4], "EPI_OVERLAP": [1, 0]}

SOURCE = r"""
#include <cuda_fp16.h>
#include <warplog_hopper.cuh>

#define BL_INLINE __device__ __forceinline__

constexpr uint32_t BL_STAGE_BYTES = 40960;

// ---------------------------------------------------------------- helpers

template <int C> BL_INLINE void bl_pin(float (&v)[C]) {
#pragma unroll
    for (int i = 0; i < C; ++i) asm volatile("" : "+f"(v[i]) :: "memory");
}
template <int C> BL_INLINE void bl_pin_words(uint32_t (&v)[C]) {
#pragma unroll
    for (int i = 0; i < C; ++i) asm volatile("" : "+r"(v[i]) :: "memory");
}
BL_INLINE float bl_ex2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
BL_INLINE float bl_rcp(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
BL_INLINE void bl_split(float a, float b, uint32_t& hi, uint32_t& lo) {
    __half2 h = __floats2half2_rn(a, b);
    float2 f = __half22float2(h);
    __half2 l = __floats2half2_rn(a - f.x, b - f.y);
    hi = *reinterpret_cast<uint32_t*>(&h);
    lo = *reinterpret_cast<uint32_t*>(&l);
}
BL_INLINE float2 bl_join(float hi_bits, float lo_bits) {
    uint32_t h = __float_as_uint(hi_bits), l = __float_as_uint(lo_bits);
    float2 a = __half22float2(*reinterpret_cast<__half2*>(&h));
    float2 b = __half22float2(*reinterpret_cast<__half2*>(&l));
    return make_float2(a.x + b.x, a.y + b.y);
}
BL_INLINE void bl_store16(char* p, uint32_t a, uint32_t b, uint32_t c, uint32_t d, int ok) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}\n"
                 :: "l"(p), "r"(a), "r"(b), "r"(c), "r"(d), "r"(ok) : "memory");
}
BL_INLINE void bl_load16(const char* p, float& a, float& b, float& c, float& d) {
    asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "l"(p) : "memory");
}
BL_INLINE void bl_load8(const char* p, float& a, float& b) {
    asm volatile("ld.global.v2.f32 {%0, %1}, [%2];" : "=f"(a), "=f"(b) : "l"(p) : "memory");
}
BL_INLINE float bl_load4(const float* p) {
    float a;
    asm volatile("ld.global.f32 %0, [%1];" : "=f"(a) : "l"(p) : "memory");
    return a;
}
BL_INLINE void bl_shared16(uint32_t at, float& a, float& b, float& c, float& d) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "r"(at) : "memory");
}
// largest / unit lies in [2^14, 2^15)
BL_INLINE void bl_units(float largest, float& unit, float& inverse) {
    int e = (__float_as_int(largest) >> 23) - 14;
    unit = __int_as_float(e << 23);
    inverse = __int_as_float((254 - e) << 23);
}
// The erf form of GELU: max(v, 0) - |v| erfc(|v| / sqrt 2) / 2, with erfc good to float32's absolute precision.
BL_INLINE float bl_gelu(float v) {
    float a = fabsf(v);
    float t = bl_rcp(fmaf(a, 0.231641888f, 1.0f));
    float p = fmaf(0.5307027145f, t, -0.7265760135f);
    p = fmaf(p, t, 0.7107068705f);
    p = fmaf(p, t, -0.142248368f);
    p = fmaf(p, t, 0.127414796f);
    float e = bl_ex2(v * v * -0.7213475204f);
    return fmaf(-a, p * t * e, fmaxf(v, 0.0f));
}
BL_INLINE float bl_warp_sum(float v) {
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) v += __shfl_xor_sync(0xffffffffu, v, o);
    return v;
}
BL_INLINE float bl_warp_max(float v) {
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, o));
    return v;
}

// ---------------------------------------------------------------- row kernels

BL_INLINE void bl_store_split_row(char* row, int lane, const float4 (&v)[6], float scale) {
    char* p = row + (lane >> 3) * 128 + (lane & 7) * 8;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        uint2 hi, lo;
        bl_split(v[i].x * scale, v[i].y * scale, hi.x, lo.x);
        bl_split(v[i].z * scale, v[i].w * scale, hi.y, lo.y);
        *reinterpret_cast<uint2*>(p + i * 512) = hi;
        *reinterpret_cast<uint2*>(p + i * 512 + 64) = lo;
    }
}

__global__ void __launch_bounds__(256) bl_split_kernel(const float* __restrict__ x, char* __restrict__ out,
                                                       float* __restrict__ row_unit, float weight_unit) {
    const int lane = threadIdx.x & 31;
    const int row = (gridDim.x - 1 - blockIdx.x) * 8 + (threadIdx.x >> 5);
    const float4* p = reinterpret_cast<const float4*>(x + (size_t)row * 768) + lane;
    float4 v[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) v[i] = p[i * 32];
    float m = 1e-20f;
#pragma unroll
    for (int i = 0; i < 6; ++i)
        m = fmaxf(m, fmaxf(fmaxf(fabsf(v[i].x), fabsf(v[i].y)), fmaxf(fabsf(v[i].z), fabsf(v[i].w))));
    m = bl_warp_max(m);
    float unit, inverse;
    bl_units(m, unit, inverse);
    if (lane == 0) row_unit[row] = unit * weight_unit;
    bl_store_split_row(out + (size_t)row * 3072, lane, v, inverse);
}

// A bound on |Q|, |K| and |V| of each sequence gives their common unit.
__global__ void __launch_bounds__(32) bl_seq_kernel(const float* __restrict__ row_unit, float* __restrict__ seq,
                                                    int tokens, float gain, float bias_max, float next_unit) {
    float m = 0.0f;
#pragma unroll 8
    for (int i = threadIdx.x; i < tokens; i += 32) m = fmaxf(m, row_unit[blockIdx.x * tokens + i]);
    m = bl_warp_max(m);
    float unit, inverse;
    bl_units(fmaxf(fmaf(m, gain, bias_max), 1e-10f), unit, inverse);
    if (threadIdx.x == 0) {
        seq[4 * blockIdx.x] = unit;
        seq[4 * blockIdx.x + 1] = inverse;
        seq[4 * blockIdx.x + 2] = unit * next_unit;
        seq[4 * blockIdx.x + 3] = 0.0f;
    }
}

template <bool TO_HALVES>
__global__ void __launch_bounds__(256) bl_norm_kernel(const float* y, char* out, const float* __restrict__ gamma,
                                                      const float* __restrict__ beta, float scale) {
    const int lane = threadIdx.x & 31;
    const int row = (gridDim.x - 1 - blockIdx.x) * 8 + (threadIdx.x >> 5);
    const float4* p = reinterpret_cast<const float4*>(y + (size_t)row * 768) + lane;
    float4 v[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) v[i] = p[i * 32];
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 6; ++i) sum += (v[i].x + v[i].y) + (v[i].z + v[i].w);
    const float mean = bl_warp_sum(sum) * (1.0f / 768.0f);
    float sq = 0.0f;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        v[i].x -= mean; v[i].y -= mean; v[i].z -= mean; v[i].w -= mean;
        sq += (v[i].x * v[i].x + v[i].y * v[i].y) + (v[i].z * v[i].z + v[i].w * v[i].w);
    }
    const float rstd = 1.0f / sqrtf(bl_warp_sum(sq) * (1.0f / 768.0f) + 1e-12f);
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        const float4 g = reinterpret_cast<const float4*>(gamma)[i * 32 + lane];
        const float4 b = reinterpret_cast<const float4*>(beta)[i * 32 + lane];
        v[i].x = fmaf(v[i].x * rstd, g.x, b.x);
        v[i].y = fmaf(v[i].y * rstd, g.y, b.y);
        v[i].z = fmaf(v[i].z * rstd, g.z, b.z);
        v[i].w = fmaf(v[i].w * rstd, g.w, b.w);
    }
    if constexpr (TO_HALVES) {
        bl_store_split_row(out + (size_t)row * 3072, lane, v, scale);
    } else {
        float4* o = reinterpret_cast<float4*>(out + (size_t)row * 3072) + lane;
#pragma unroll
        for (int i = 0; i < 6; ++i) o[i * 32] = v[i];
    }
}

// ---------------------------------------------------------------- GEMM
// MODE 0: QKV, split output.  1: float32 residual, float32 output.
// MODE 2: GELU, split output. 3: split residual, float32 output.

BL_INLINE void bl_issue(float (&acc)[96], uint32_t stage, uint32_t a_offset, int accumulate) {
    const uint32_t a_at = stage + a_offset, b_at = stage + 16384u;
    const uint64_t da = wgmma_descriptor(a_at);
    const uint64_t db = wgmma_descriptor(b_at);
    wgmma_fence();
    wgmma<192>(acc, da + 4, db, accumulate);
    wgmma<192>(acc, da + 6, db + 2, 1);
    wgmma<192>(acc, da, db + 4, 1);
    wgmma<192>(acc, da + 2, db + 6, 1);
    wgmma<192>(acc, da, db, 1);
    wgmma<192>(acc, da + 2, db + 2, 1);
    wgmma_commit();
}

// Finishes and stores columns 32 s .. 32 s + 31 of a tile.
template <int MODE, int COLS>
BL_INLINE void bl_finish(float (&tot)[96], int s, char* dst, uint32_t bias_at, int ok, float m0, float m1, float post) {
    if constexpr (MODE == 0 || MODE == 2) {
        float b[8];
        bl_shared16(bias_at + s * 128, b[0], b[1], b[2], b[3]);
        bl_shared16(bias_at + s * 128 + 16, b[4], b[5], b[6], b[7]);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const float mult = r == 0 ? m0 : m1;
            uint32_t hi[4], lo[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                float u = fmaf(tot[16 * s + 4 * j + 2 * r], mult, b[2 * j]);
                float w = fmaf(tot[16 * s + 4 * j + 2 * r + 1], mult, b[2 * j + 1]);
                if constexpr (MODE == 2) {
                    u = bl_gelu(u);
                    w = bl_gelu(w);
                }
                bl_split(u * post, w * post, hi[j], lo[j]);
            }
            char* p = dst + r * (8 * COLS * 4) + (MODE == 0 ? (s >> 1) * 256 + (s & 1) * 64 : s * 128);
            bl_store16(p, hi[0], hi[1], hi[2], hi[3], ok);
            bl_store16(p + (MODE == 0 ? 128 : 64), lo[0], lo[1], lo[2], lo[3], ok);
        }
    } else {
#pragma unroll
        for (int a = 0; a < 2; ++a) {
            float b0, b1, b2, b3;
            bl_shared16(bias_at + s * 128 + a * 64, b0, b1, b2, b3);
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const int i = 16 * s + 8 * a + 2 * r;
                bl_store16(dst + r * (8 * COLS * 4) + s * 128 + a * 64,
                           __float_as_uint(tot[i] + b0), __float_as_uint(tot[i + 1] + b1),
                           __float_as_uint(tot[i + 4] + b2), __float_as_uint(tot[i + 5] + b3), ok);
            }
        }
    }
}

// Loads the residual of a slice into the registers that the slice has just freed.
template <int MODE>
BL_INLINE void bl_residual(float (&tot)[96], int s, const char* src) {
    if constexpr (MODE == 1 || MODE == 3) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
            for (int a = 0; a < 2; ++a) {
                const int i = 16 * s + 8 * a + 2 * r;
                const char* p = src + r * (8 * 3072) + s * 128;
                if constexpr (MODE == 1) {
                    bl_load16(p + a * 64, tot[i], tot[i + 1], tot[i + 4], tot[i + 5]);
                } else {
                    bl_load8(p + a * 32, tot[i], tot[i + 1]);
                    bl_load8(p + a * 32 + 64, tot[i + 4], tot[i + 5]);
                }
            }
        }
    }
}

template <int MODE, int COLS, int DEPTH>
__global__ void __launch_bounds__(384, 1)
bl_gemm_kernel(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
               const float* bias, char* out, const char* res, const float* row_unit, const float* seq,
               int rows, int log_t, float c0, float c1) {
    extern __shared__ __align__(16) unsigned char bl_dynamic[];
    __shared__ __align__(16) float sbias[COLS];
    __shared__ __align__(8) uint64_t bars[2 * RING_DEPTH];
    constexpr int NT = COLS / 192;
    constexpr int KSTEPS = DEPTH / 32;
    constexpr int RUNS = KSTEPS / K_RUN;
    constexpr int PER = 6 / K_RUN;
    static_assert(PER * K_RUN == 6 && RUNS * K_RUN == KSTEPS, "bad run length");

    const uint32_t base = (smem_address(bl_dynamic) + 1023u) & ~1023u;
    const uint32_t full = smem_address(bars);
    const uint32_t empty = full + 8u * RING_DEPTH;
    const int tiles = ((rows + 127) >> 7) * NT;

    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t i = 0; i < RING_DEPTH; ++i) {
            mbarrier_init(full + 8u * i, 1);
            mbarrier_init(empty + 8u * i, 8);
        }
        fence_proxy_async();
    }
#pragma unroll
    for (int i = 0; i < COLS / 384; ++i) sbias[i * 384 + threadIdx.x] = bias[i * 384 + threadIdx.x];
    __syncthreads();

    const int role = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
    if (role == 0) {
        setmaxnreg_dec<24>();
        if (threadIdx.x == 0) {
            uint32_t st = 0;
            int lap = 1;
#pragma unroll 1
            for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
                const int m0 = (tile / NT) * 128, n0 = (tile % NT) * 192;
#pragma unroll 1
                for (int k = 0; k < KSTEPS; ++k) {
                    const uint32_t bar = full + 8u * st;
                    const uint32_t to = base + st * BL_STAGE_BYTES;
                    mbarrier_wait(empty + 8u * st, lap);
                    mbarrier_arrive_expect(bar, (int)BL_STAGE_BYTES);
                    tma_load(to, map_a, bar, k * 64, m0);
                    tma_load(to + 16384u, map_b, bar, k * 64, n0);
                    if (++st == RING_DEPTH) { st = 0; lap ^= 1; }
                }
            }
        }
    } else {
        setmaxnreg_inc<240>();
        const int lane = threadIdx.x & 31;
        const int q = lane & 3;
        const int local_row = (role - 1) * 64 + (int)((threadIdx.x >> 5) & 3) * 16 + (lane >> 2);
        const uint32_t a_offset = (uint32_t)(role - 1) * 8192u;

        float acc[96], tot[96];
#pragma unroll
        for (int i = 0; i < 96; ++i) { acc[i] = 0.0f; tot[i] = 0.0f; }

        uint32_t st = 0, before = 0;
        int lap = 0;
        // The tile whose totals wait to be stored.
        char* dst = out;
        uint32_t bias_at = smem_address(sbias);
        int ok = 0;
        float m0 = c0, m1 = c0, post = c1;

#pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            int row = (tile / NT) * 128 + local_row;
            const int n0 = (tile % NT) * 192;
            const int valid = row < rows ? 1 : 0;
            row = valid ? row : 0;
            const char* src = res;
            float scale = c0;
            if constexpr (MODE == 1 || MODE == 3) {
                src = res + (size_t)row * 3072 + n0 * 4 + q * (MODE == 1 ? 16 : 8);
                const char* ahead = src + (q & 1) * (8 * 3072) + (q >> 1) * 384;
#pragma unroll
                for (int t = 0; t < 3; ++t) asm volatile("prefetch.global.L2 [%0];" :: "l"(ahead + t * 128));
            }
            if constexpr (MODE == 1) scale = bl_load4(seq + 4 * (row >> log_t) + 2);

            // The first run, with the previous tile's epilogue under it.
#pragma unroll
            for (int s = 0; s < K_RUN; ++s) {
                mbarrier_wait(full + 8u * st, lap);
                bl_issue(acc, base + st * BL_STAGE_BYTES, a_offset, s > 0 ? 1 : 0);
                if (s > 0) {
                    wgmma_wait<1>();
                    if (lane == 0) mbarrier_arrive(empty + 8u * before);
                }
                before = st;
                if (++st == RING_DEPTH) { st = 0; lap ^= 1; }
#pragma unroll
                for (int u = 0; u < PER; ++u) {
#if EPI_OVERLAP
                    bl_finish<MODE, COLS>(tot, s * PER + u, dst, bias_at, ok, m0, m1, post);
#endif
                    bl_residual<MODE>(tot, s * PER + u, src);
                }
            }
            wgmma_wait<0>();
            bl_pin(acc);
            if (lane == 0) mbarrier_arrive(empty + 8u * before);
            if constexpr (MODE == 0 || MODE == 2) {
#pragma unroll
                for (int i = 0; i < 96; ++i) tot[i] = acc[i] + 0.0f;
            } else if constexpr (MODE == 1) {
#pragma unroll
                for (int i = 0; i < 96; ++i) tot[i] = fmaf(acc[i], scale, tot[i]);
            } else {
#pragma unroll
                for (int g = 0; g < 12; ++g) {
#pragma unroll
                    for (int r = 0; r < 2; ++r) {
                        const int i = 8 * g + 2 * r;
                        const float2 u = bl_join(tot[i], tot[i + 4]);
                        const float2 w = bl_join(tot[i + 1], tot[i + 5]);
                        tot[i] = fmaf(acc[i], scale, u.x * c1);
                        tot[i + 1] = fmaf(acc[i + 1], scale, u.y * c1);
                        tot[i + 4] = fmaf(acc[i + 4], scale, w.x * c1);
                        tot[i + 5] = fmaf(acc[i + 5], scale, w.y * c1);
                    }
                }
            }
            bl_pin(tot);

            dst = out + (size_t)row * (COLS * 4) + n0 * 4 + q * 16;
            bias_at = smem_address(sbias) + (uint32_t)(n0 * 4 + q * ((MODE == 0 || MODE == 2) ? 32 : 16));
            ok = valid;
            if constexpr (MODE == 0) {
                m0 = bl_load4(row_unit + row);
                m1 = bl_load4(row_unit + row + 8);
                post = bl_load4(seq + 4 * (row >> log_t) + 1);
            }

#pragma unroll 1
            for (int run = 1; run < RUNS; ++run) {
#pragma unroll
                for (int s = 0; s < K_RUN; ++s) {
                    mbarrier_wait(full + 8u * st, lap);
                    bl_issue(acc, base + st * BL_STAGE_BYTES, a_offset, s > 0 ? 1 : 0);
                    if (s > 0) {
                        wgmma_wait<1>();
                        if (lane == 0) mbarrier_arrive(empty + 8u * before);
                    }
                    before = st;
                    if (++st == RING_DEPTH) { st = 0; lap ^= 1; }
                }
                wgmma_wait<0>();
                bl_pin(acc);
                if (lane == 0) mbarrier_arrive(empty + 8u * before);
#pragma unroll
                for (int i = 0; i < 96; ++i) {
                    if constexpr (MODE == 0 || MODE == 2) tot[i] += acc[i];
                    else tot[i] = fmaf(acc[i], scale, tot[i]);
                }
                bl_pin(tot);
            }
#if !EPI_OVERLAP
#pragma unroll
            for (int s = 0; s < 6; ++s) bl_finish<MODE, COLS>(tot, s, dst, bias_at, ok, m0, m1, post);
#endif
        }
#if EPI_OVERLAP
#pragma unroll
        for (int s = 0; s < 6; ++s) bl_finish<MODE, COLS>(tot, s, dst, bias_at, ok, m0, m1, post);
#endif
    }
}

// ---------------------------------------------------------------- attention

BL_INLINE void bl_load_pair(uint32_t to, const CUtensorMap& map, uint32_t bar, int column, int row) {
    tma_load(to, map, bar, column, row);
    tma_load(to + 8192u, map, bar, column + 64, row);
}

template <int GROUPS>
__global__ void __launch_bounds__(128 * GROUPS, 2)
bl_attention_kernel(const __grid_constant__ CUtensorMap map, char* __restrict__ out, const float* __restrict__ seq,
                    int tokens) {
    extern __shared__ __align__(16) unsigned char bl_dynamic[];
    __shared__ __align__(8) uint64_t bars[4];
    const uint32_t q_base = (smem_address(bl_dynamic) + 1023u) & ~1023u;
    const uint32_t kv_base = q_base + (uint32_t)GROUPS * 16384u;
    const uint32_t k_full = smem_address(bars);
    const uint32_t v_full = k_full + 16u;

    const int blocks = tokens >> 6;
    const int parts = blocks / GROUPS;
    const int id = (int)(gridDim.x - 1 - blockIdx.x);
    const int part = id % parts;
    const int head = (id / parts) % 12;
    const int b = (id / parts) / 12;
    const int first = b * tokens;
    const int q_row = first + part * 64 * GROUPS;
    const int k_col = (12 + head) * 128, v_col = (24 + head) * 128;

    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i) mbarrier_init(k_full + 8u * i, 1);
        fence_proxy_async();
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        mbarrier_arrive_expect(k_full, 16384 * (GROUPS + 1));
#pragma unroll
        for (int g = 0; g < GROUPS; ++g)
            bl_load_pair(q_base + (uint32_t)g * 16384u, map, k_full, head * 128, q_row + g * 64);
        bl_load_pair(kv_base, map, k_full, k_col, first);
        mbarrier_arrive_expect(v_full, 16384);
        bl_load_pair(kv_base + 16384u, map, v_full, v_col, first);
        if (blocks > 1) {
            mbarrier_arrive_expect(k_full + 8u, 16384);
            bl_load_pair(kv_base + 32768u, map, k_full + 8u, k_col, first + 64);
            mbarrier_arrive_expect(v_full + 8u, 16384);
            bl_load_pair(kv_base + 49152u, map, v_full + 8u, v_col, first + 64);
        }
    }
    __syncwarp();

    const int group = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
    const int lane = threadIdx.x & 31;
    const float unit = seq[4 * b];
    const float c = unit * unit * 0.18033688011112042f;  // log2(e) / 8
    const uint32_t q_at = q_base + (uint32_t)group * 16384u;

    float o[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) o[i] = 0.0f;
    float top[2] = {-1e30f, -1e30f};
    float total[2] = {0.0f, 0.0f};

#pragma unroll 1
    for (int j = 0; j < blocks; ++j) {
        const uint32_t st = (uint32_t)(j & 1);
        const int lap = (j >> 1) & 1;
        const uint32_t k_at = kv_base + st * 32768u;
        const uint32_t v_at = k_at + 16384u;

        float s[32];
#pragma unroll
        for (int i = 0; i < 32; ++i) s[i] = 0.0f;
        const uint64_t dq = wgmma_descriptor(q_at);
        const uint64_t dk = wgmma_descriptor(k_at);
        mbarrier_wait(k_full + 8u * st, lap);
        bl_pin(s);
        wgmma_fence();
#pragma unroll
        for (int t = 0; t < 4; ++t) wgmma<64>(s, dq + (512 + 2 * t), dk + 2 * t, t > 0 ? 1 : 0);
#pragma unroll
        for (int t = 0; t < 4; ++t) wgmma<64>(s, dq + 2 * t, dk + (512 + 2 * t), 1);
#pragma unroll
        for (int t = 0; t < 4; ++t) wgmma<64>(s, dq + 2 * t, dk + 2 * t, 1);
        wgmma_commit();
        wgmma_wait<0>();
        bl_pin(s);

        uint32_t p_hi[16], p_lo[16];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            float m = top[r];
#pragma unroll
            for (int g = 0; g < 8; ++g) m = fmaxf(m, fmaxf(s[4 * g + 2 * r], s[4 * g + 2 * r + 1]));
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 1));
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 2));
            const float alpha = bl_ex2((top[r] - m) * c);
            top[r] = m;
            float sum = 0.0f;
#pragma unroll
            for (int g = 0; g < 8; ++g) {
                const int i = 4 * g + 2 * r;
                const float u = bl_ex2((s[i] - m) * c) * 1024.0f;
                const float w = bl_ex2((s[i + 1] - m) * c) * 1024.0f;
                sum += u + w;
                bl_split(u, w, p_hi[2 * g + r], p_lo[2 * g + r]);
                o[i] *= alpha;
                o[i + 1] *= alpha;
            }
            total[r] = fmaf(total[r], alpha, sum);
        }

        const uint64_t dv = wgmma_descriptor(v_at, 8192);
        mbarrier_wait(v_full + 8u * st, lap);
        bl_pin(o);
        bl_pin_words(p_hi);
        bl_pin_words(p_lo);
        wgmma_fence();
#pragma unroll
        for (int t = 0; t < 4; ++t) wgmma<64, half, true>(o, p_lo + 4 * t, dv + 128 * t, 1);
#pragma unroll
        for (int t = 0; t < 4; ++t) wgmma<64, half, true>(o, p_hi + 4 * t, dv + (512 + 128 * t), 1);
#pragma unroll
        for (int t = 0; t < 4; ++t) wgmma<64, half, true>(o, p_hi + 4 * t, dv + 128 * t, 1);
        wgmma_commit();
        wgmma_wait<0>();
        bl_pin(o);

        if (j + 2 < blocks) {
            __syncthreads();
            if (threadIdx.x == 0) {
                mbarrier_arrive_expect(k_full + 8u * st, 16384);
                bl_load_pair(k_at, map, k_full + 8u * st, k_col, first + (j + 2) * 64);
                mbarrier_arrive_expect(v_full + 8u * st, 16384);
                bl_load_pair(v_at, map, v_full + 8u * st, v_col, first + (j + 2) * 64);
            }
            __syncwarp();
        }
    }

    // Columns leave in the accumulator's order; the next weight's k axis is permuted to match.
    const int row = q_row + group * 64 + (int)((threadIdx.x >> 5) & 3) * 16 + (lane >> 2);
    char* dst = out + (size_t)row * 3072 + head * 256 + (lane & 3) * 16;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        float sum = total[r];
        sum += __shfl_xor_sync(0xffffffffu, sum, 1);
        sum += __shfl_xor_sync(0xffffffffu, sum, 2);
        const float inverse = 1.0f / sum;
#pragma unroll
        for (int g = 0; g < 2; ++g) {
            uint32_t hi[4], lo[4];
#pragma unroll
            for (int t = 0; t < 4; ++t)
                bl_split(o[16 * g + 4 * t + 2 * r] * inverse, o[16 * g + 4 * t + 2 * r + 1] * inverse, hi[t], lo[t]);
            char* p = dst + r * (8 * 3072) + g * 128;
            *reinterpret_cast<uint4*>(p) = make_uint4(hi[0], hi[1], hi[2], hi[3]);
            *reinterpret_cast<uint4*>(p + 64) = make_uint4(lo[0], lo[1], lo[2], lo[3]);
        }
    }
}

// ---------------------------------------------------------------- host

static CUtensorMap bl_map(const void* pointer, int64_t columns, int64_t rows, int64_t box_rows) {
    const int64_t sizes[2] = {columns, rows};
    const int64_t box[2] = {64, box_rows};
    return tensor_map(static_cast<const half*>(pointer), sizes, box);
}

template <int MODE, int COLS, int DEPTH>
static void bl_gemm(const void* a, const void* w, const float* bias, void* out, const void* res, const float* row_unit,
                    const float* seq, int rows, int log_t, float c0, float c1, int sms, cudaStream_t stream) {
    const CUtensorMap map_a = bl_map(a, 2 * DEPTH, rows, 128);
    const CUtensorMap map_b = bl_map(w, 2 * DEPTH, COLS, 192);
    const int bytes = RING_DEPTH * (int)BL_STAGE_BYTES + 1024;
    cudaFuncSetAttribute(bl_gemm_kernel<MODE, COLS, DEPTH>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    const int tiles = ((rows + 127) / 128) * (COLS / 192);
    const int grid = tiles < sms ? tiles : sms;
    bl_gemm_kernel<MODE, COLS, DEPTH><<<grid, 384, bytes, stream>>>(
        map_a, map_b, bias, static_cast<char*>(out), static_cast<const char*>(res), row_unit, seq, rows, log_t, c0, c1);
}

template <int GROUPS>
static void bl_attention(const void* qkv, void* out, const float* seq, int batch, int tokens, cudaStream_t stream) {
    const CUtensorMap map = bl_map(qkv, 4608, (int64_t)batch * tokens, 64);
    const int bytes = GROUPS * 16384 + (tokens > 64 ? 65536 : 32768) + 1024;
    cudaFuncSetAttribute(bl_attention_kernel<GROUPS>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         GROUPS * 16384 + 65536 + 1024);
    const int grid = batch * 12 * (tokens / (64 * GROUPS));
    bl_attention_kernel<GROUPS><<<grid, 128 * GROUPS, bytes, stream>>>(map, static_cast<char*>(out), seq, tokens);
}

extern "C" void attention_half(const float* x, void* narrow, void* wide, float* y, float* row_unit, float* seq, void* w_qkv, const float* b_qkv, void* w_out, const float* b_out, int batch, int tokens, int log_t, int sms, float qkv_unit, float gain, float bias_max, float out_unit, cudaStream_t stream) {
    const int rows = batch * tokens;
    bl_split_kernel<<<rows / 8, 256, 0, stream>>>(x, static_cast<char*>(narrow), row_unit, qkv_unit);
    bl_seq_kernel<<<batch, 32, 0, stream>>>(row_unit, seq, tokens, gain, bias_max, out_unit);
    bl_gemm<0, 2304, 768>(narrow, w_qkv, b_qkv, wide, nullptr, row_unit, seq, rows, log_t, 1.0f, 1.0f, sms, stream);
    if (tokens % 128 == 0) bl_attention<2>(wide, narrow, seq, batch, tokens, stream);
    else bl_attention<1>(wide, narrow, seq, batch, tokens, stream);
    bl_gemm<1, 768, 768>(narrow, w_out, b_out, y, x, row_unit, seq, rows, log_t, 1.0f, 1.0f, sms, stream);
}

extern "C" void forward_half(float* y, void* narrow, void* wide, const float* gamma1, const float* beta1, void* w_up, const float* b_up, void* w_down, const float* b_down, const float* gamma2, const float* beta2, int rows, int sms, float norm_unit, float up_unit, float act_unit, float down_unit, cudaStream_t stream) {
    bl_norm_kernel<true><<<rows / 8, 256, 0, stream>>>(y, static_cast<char*>(narrow), gamma1, beta1, 1.0f / norm_unit);
    bl_gemm<2, 3072, 768>(narrow, w_up, b_up, wide, nullptr, nullptr, nullptr, rows, 0, norm_unit * up_unit,
                          1.0f / act_unit, sms, stream);
    bl_gemm<3, 768, 3072>(wide, w_down, b_down, y, narrow, nullptr, nullptr, rows, 0, act_unit * down_unit,
                          norm_unit, sms, stream);
    bl_norm_kernel<false><<<rows / 8, 256, 0, stream>>>(y, reinterpret_cast<char*>(y), gamma2, beta2, 1.0f);
}
"""
lib = build(SOURCE, K_RUN=K_RUN, RING_DEPTH=RING_DEPTH, EPI_OVERLAP=EPI_OVERLAP)

NAMES = [
    "attention_self_query_weight", "attention_self_query_bias", "attention_self_key_weight", "attention_self_key_bias",
    "attention_self_value_weight", "attention_self_value_bias", "attention_output_dense_weight",
    "attention_output_dense_bias", "attention_output_LayerNorm_weight", "attention_output_LayerNorm_bias",
    "intermediate_dense_weight", "intermediate_dense_bias", "output_dense_weight", "output_dense_bias",
    "output_LayerNorm_weight", "output_LayerNorm_bias",
]


def _unit(bound):
    """The power of two with bound / unit in [2^14, 2^15)."""
    return 2.0 ** (math.frexp(max(float(bound), 1e-10))[1] - 15)


def _order8(n, device):
    """Accumulator column 8j + 2q + e holds true column 8q + 2j + e (and the other way round)."""
    return torch.arange(n, device=device).view(-1, 4, 4, 2).transpose(1, 2).reshape(-1)


def _order4(n, device):
    """Accumulator column 16a + 8b + 2q + e holds true column 16a + 4q + 2b + e."""
    return torch.arange(n, device=device).view(-1, 2, 4, 2, 2).transpose(2, 3).reshape(-1)


def _pack(w):
    n, k = w.shape
    unit = _unit(w.abs().max())
    scaled = w * (1.0 / unit)
    hi = scaled.half()
    lo = (scaled - hi.float()).half()
    packed = torch.stack((hi.reshape(n, k // 32, 32), lo.reshape(n, k // 32, 32)), dim=2)
    return packed.reshape(n, 2 * k).contiguous(), unit


def prepare(constants):
    wq, bq, wk, bk, wv, bv, wo, bo, g1, be1, w1, b1, w2, b2, g2, be2 = (constants[name].detach() for name in NAMES)
    device = wq.device
    w_qkv = torch.cat((wq, wk, wv), dim=0)
    b_qkv = torch.cat((bq, bk, bv), dim=0).contiguous()
    p_qkv, qkv_unit = _pack(w_qkv[_order8(2304, device)])
    p_out, out_unit = _pack(wo[_order4(768, device)][:, _order8(768, device)])
    p_up, up_unit = _pack(w1[_order8(3072, device)])
    p_down, down_unit = _pack(w2[_order4(768, device)])

    root = math.sqrt(768.0)
    norm_bound = (g1.abs() * root + be1.abs()).max()
    act_bound = ((w1 * g1).norm(dim=1) * root + (w1 * be1).sum(dim=1).abs() + b1.abs()).max()
    return {
        "w_qkv": p_qkv, "b_qkv": b_qkv, "w_out": p_out, "b_out": bo.contiguous().clone(),
        "w_up": p_up, "b_up": b1.contiguous().clone(), "w_down": p_down, "b_down": b2.contiguous().clone(),
        "g1": g1.contiguous().clone(), "be1": be1.contiguous().clone(),
        "g2": g2.contiguous().clone(), "be2": be2.contiguous().clone(),
        "qkv_unit": qkv_unit, "out_unit": out_unit, "up_unit": up_unit, "down_unit": down_unit,
        "gain": float(w_qkv.abs().sum(dim=1).max()) * 32768.0 / qkv_unit,
        "bias_max": float(b_qkv.abs().max()),
        "norm_unit": _unit(norm_bound), "act_unit": _unit(act_bound),
        "sms": int(torch.cuda.get_device_properties(device).multi_processor_count),
    }


def custom_kernel(data, prepared=None):
    p = prepared if prepared is not None else prepare(dict(zip(NAMES, data[1:])))
    x = data[0].contiguous()
    batch, tokens = int(x.shape[0]), int(x.shape[1])
    rows = batch * tokens
    device = x.device
    out = torch.empty((batch, tokens, 768), dtype=torch.float32, device=device)
    narrow = torch.empty((rows, 1536), dtype=torch.float16, device=device)
    wide = torch.empty((rows, 6144), dtype=torch.float16, device=device)
    row_unit = torch.empty((rows,), dtype=torch.float32, device=device)
    seq = torch.empty((4 * batch,), dtype=torch.float32, device=device)
    lib.attention_half(
        x, narrow, wide, out, row_unit, seq, p["w_qkv"], p["b_qkv"], p["w_out"], p["b_out"],
        batch, tokens, tokens.bit_length() - 1, p["sms"], p["qkv_unit"], p["gain"], p["bias_max"], p["out_unit"],
    )
    lib.forward_half(
        out, narrow, wide, p["g1"], p["be1"], p["w_up"], p["b_up"], p["w_down"], p["b_down"], p["g2"], p["be2"],
        rows, p["sms"], p["norm_unit"], p["up_unit"], p["act_unit"], p["down_unit"],
    )
    return out
