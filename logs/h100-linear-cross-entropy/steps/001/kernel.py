"""Linear + cross-entropy as three wgmma products over the non-ignored rows only.

Limit attacked: tensor-core arithmetic. In the usual range no elementwise pass touches the logits.
Valid rows are compacted on the device and cut into chunks (the ragged chunk comes first). Per chunk:
  product 0: P = exp2(logit * log2e - m) in bf16, laid out [V / 64][chunk][64], with (m, sum) per row and tile.
             m is 0 unless the tile's maximum is out of range; then it is an integer, so rescaling is exact.
  row kernel: total sum, loss, the one-hot term written into P, and 1 / sum folded into the rows of x.
  product 1: dx = P W in float32 (split-K chosen on the device), then scaled and scattered.
  product 2: dW += P^T x, kept in fragment order between chunks.
  product 3: the last chunk's dW product, run in backward, with the upstream scale in its epilogue.
Products: persistent clusters of 2, 128x256x64 tiles, multicast B, 4 stages, 1 producer + 2 consumer groups.
A finished tile stays packed in registers and is stored during the next tile's main loop.
"""

import torch
from warplog_cuda import build

CONSUMER_REGS = 232
TUNE = {"CONSUMER_REGS": [232, 240]}

SOURCE = r"""
#include <cuda_bf16.h>
#include <warplog_hopper.cuh>

typedef __nv_bfloat16 lce_bf;

constexpr uint32_t LCE_STAGE = 49152;
constexpr int LCE_SMEM = 4 * 49152 + 16384 + 64 + 1024;
constexpr float LCE_LOG2E = 1.4426950408889634f;
constexpr float LCE_LN2 = 0.6931471805599453f;

__device__ __forceinline__ uint32_t lce_pack(float lo, float hi) {
    uint32_t r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
__device__ __forceinline__ float lce_lo(uint32_t u) { return __uint_as_float(u << 16); }
__device__ __forceinline__ float lce_hi(uint32_t u) { return __uint_as_float(u & 0xffff0000u); }
__device__ __forceinline__ float lce_ex2(float v) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v));
    return r;
}
__device__ __forceinline__ uint32_t lce_scale2(uint32_t u, float f) { return lce_pack(lce_lo(u) * f, lce_hi(u) * f); }
__device__ __forceinline__ uint4 lce_scale8(uint4 v, float f) {
    return make_uint4(lce_scale2(v.x, f), lce_scale2(v.y, f), lce_scale2(v.z, f), lce_scale2(v.w, f));
}
__device__ __forceinline__ float lce_dot2(uint32_t a, uint32_t b) {
    return fmaf(lce_lo(a), lce_lo(b), lce_hi(a) * lce_hi(b));
}
__device__ __forceinline__ void lce_release(uint32_t bar) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(bar) : "memory");
}

// plan[0].x = number of valid rows; plan[1 + c] = (start, padded rows, valid rows, split of K for dx)
__global__ void __launch_bounds__(1024) lce_prep(const long long* __restrict__ target, int T, long long ignore,
                                                 int* __restrict__ idx, int4* __restrict__ plan, int C, int CH, int D,
                                                 int V, int clusters) {
    __shared__ int cnt[32];
    const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
    int n = 0;
    for (int t0 = 0; t0 < T; t0 += 1024) {
        int t = t0 + threadIdx.x;
        bool ok = false;
        if (t < T) ok = target[t] != ignore;
        unsigned b = __ballot_sync(0xffffffffu, ok);
        if (lane == 0) cnt[warp] = __popc(b);
        __syncthreads();
        int v = cnt[lane];
        int before = __reduce_add_sync(0xffffffffu, lane < warp ? v : 0);
        int total = __reduce_add_sync(0xffffffffu, v);
        if (ok) idx[n + before + __popc(b & ((1u << lane) - 1u))] = t;
        n += total;
        __syncthreads();
    }
    if (threadIdx.x == 0) plan[0] = make_int4(n, 0, 0, 0);
    const int np = (n + 255) & ~255;
    for (int c = warp; c < C; c += 32) {
        int end = max(0, np - (C - 1 - c) * CH);
        int start = max(0, end - CH);
        int rows = end - start;
        int valid = max(0, min(n, end) - start);
        int tiles = (rows / 256) * (D / 256);
        int kt = V / 64;
        int s = lane + 1;
        int key = 0x7fffffff;
        if (s == 1 || s * 8 <= kt) {
            int waves = (tiles * s + clusters - 1) / clusters;
            key = waves * ((kt + s - 1) / s + 16) * 64 + s;
        }
        key = __reduce_min_sync(0xffffffffu, key);
        if (lane == 0) plan[1 + c] = make_int4(start, rows, valid, key & 63);
    }
}

__global__ void __launch_bounds__(128) lce_gather(const lce_bf* __restrict__ x, lce_bf* __restrict__ xc,
                                                  const int* __restrict__ idx, const int4* __restrict__ plan, int c,
                                                  int D) {
    const int4 p = plan[1 + c];
    const int r = blockIdx.x;
    if (r >= p.y) return;
    uint4* to = (uint4*)(xc + (size_t)r * D);
    if (r < p.z) {
        const uint4* from = (const uint4*)(x + (size_t)idx[p.x + r] * D);
        for (int i = threadIdx.x; i < D / 8; i += 128) to[i] = from[i];
    } else {
        for (int i = threadIdx.x; i < D / 8; i += 128) to[i] = make_uint4(0, 0, 0, 0);
    }
}

__global__ void __launch_bounds__(256) lce_rows(lce_bf* P, lce_bf* xc, float* accbuf, const lce_bf* __restrict__ W,
                                                const long long* __restrict__ target, const int* __restrict__ idx,
                                                const int4* __restrict__ plan, float* rowscale, float* rowloss, int c,
                                                int CH, int D, int V, int RS) {
    __shared__ float red[4][8];
    const int4 p = plan[1 + c];
    const int r = blockIdx.x;
    if (r >= p.z) return;
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
    const int nt = V >> 8;
    const int t = (int)target[idx[p.x + r]];
    const int tt = t >> 8;
    float* arow = accbuf + (size_t)r * RS;
    const float2* st = (const float2*)arow;

    float M = -3.0e38f;
    for (int i = tid; i < nt; i += 256) M = fmaxf(M, st[i].x);

    uint4* xrow = (uint4*)(xc + (size_t)r * D);
    const uint4* wrow = (const uint4*)(W + (size_t)t * D);
    float dot = 0.0f;
    for (int i = tid; i < D / 8; i += 256) {
        uint4 a = xrow[i], b = wrow[i];
        dot += (lce_dot2(a.x, b.x) + lce_dot2(a.y, b.y)) + (lce_dot2(a.z, b.z) + lce_dot2(a.w, b.w));
    }

#pragma unroll
    for (int o = 16; o; o >>= 1) M = fmaxf(M, __shfl_xor_sync(0xffffffffu, M, o));
    if (lane == 0) red[0][warp] = M;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++) M = fmaxf(M, red[0][i]);

    float sum = 0.0f, oth = 0.0f;
    int differ = 0;
    for (int i = tid; i < nt; i += 256) {
        float2 s = st[i];
        float v = s.y * exp2f(s.x - M);
        sum += v;
        if (i != tt) oth += v;
        if (s.x != M) differ = 1;
    }
    if (__syncthreads_or(differ)) {
        // Bring every tile to the row's exponent; the factors are powers of two.
        for (int i = warp; i < nt; i += 8) {
            float m = st[i].x;
            if (m != M) {
                float f = exp2f(m - M);
                uint4* q = (uint4*)(P + ((size_t)(i * 4 + (lane >> 3)) * CH + r) * 64 + (lane & 7) * 8);
                uint4 v = make_uint4(0, 0, 0, 0);
                if (f != 0.0f) v = lce_scale8(*q, f);
                *q = v;
            }
        }
        __syncthreads();
    }
    const int col = tt * 256 + tid;
    lce_bf* pe = P + ((size_t)(col >> 6) * CH + r) * 64 + (col & 63);
    if (col != t) oth += __bfloat162float(*pe);

#pragma unroll
    for (int o = 16; o; o >>= 1) {
        sum += __shfl_xor_sync(0xffffffffu, sum, o);
        oth += __shfl_xor_sync(0xffffffffu, oth, o);
        dot += __shfl_xor_sync(0xffffffffu, dot, o);
    }
    if (lane == 0) {
        red[1][warp] = sum;
        red[2][warp] = oth;
        red[3][warp] = dot;
    }
    __syncthreads();
    sum = 0.0f;
    oth = 0.0f;
    dot = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        sum += red[1][i];
        oth += red[2][i];
        dot += red[3][i];
    }
    // The target's entry is P_t - sum = -(the others). The row's factor absorbs its rounding.
    const lce_bf entry = __float2bfloat16(-oth);
    const float ef = __bfloat162float(entry);
    const float rs = (ef < -1.0e-30f ? -oth / ef : 1.0f) / sum;
    if (col == t) *pe = entry;
    if (tid == 0) {
        rowscale[r] = rs;
        rowloss[p.x + r] = fmaf(M, LCE_LN2, -dot) + logf(sum);
    }
    for (int i = tid; i < D / 8; i += 256) xrow[i] = lce_scale8(xrow[i], rs);
    if (p.w > 1) {
        for (int i = tid; i < D / 4; i += 256) ((float4*)arow)[i] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    }
}

__global__ void __launch_bounds__(128) lce_scatter(const float* __restrict__ accbuf, const float* __restrict__ rowscale,
                                                   lce_bf* __restrict__ dx, const int* __restrict__ idx,
                                                   const int4* __restrict__ plan, int c, int D, int RS) {
    const int4 p = plan[1 + c];
    const int r = blockIdx.x;
    if (r >= p.z) return;
    const float f = rowscale[r];
    const float4* from = (const float4*)(accbuf + (size_t)r * RS);
    uint4* to = (uint4*)(dx + (size_t)idx[p.x + r] * D);
    for (int i = threadIdx.x; i < D / 8; i += 128) {
        float4 a = from[2 * i], b = from[2 * i + 1];
        to[i] = make_uint4(lce_pack(a.x * f, a.y * f), lce_pack(a.z * f, a.w * f), lce_pack(b.x * f, b.y * f),
                           lce_pack(b.z * f, b.w * f));
    }
}

__global__ void __launch_bounds__(1024) lce_mean(const float* __restrict__ rowloss, const int4* __restrict__ plan,
                                                 float* __restrict__ loss) {
    __shared__ float red[32];
    const int n = plan[0].x;
    float s = 0.0f;
    for (int i = threadIdx.x; i < n; i += 1024) s += rowloss[i];
#pragma unroll
    for (int o = 16; o; o >>= 1) s += __shfl_xor_sync(0xffffffffu, s, o);
    if ((threadIdx.x & 31) == 0) red[threadIdx.x >> 5] = s;
    __syncthreads();
    if (threadIdx.x < 32) {
        s = red[threadIdx.x];
#pragma unroll
        for (int o = 16; o; o >>= 1) s += __shfl_xor_sync(0xffffffffu, s, o);
        if (threadIdx.x == 0) loss[0] = s / (float)n;
    }
}

__global__ void __launch_bounds__(128) lce_finish_dx(lce_bf* dx, const long long* __restrict__ target, long long ignore,
                                                     const int4* __restrict__ plan, const float* __restrict__ g,
                                                     int D) {
    const int r = blockIdx.x;
    uint4* row = (uint4*)(dx + (size_t)r * D);
    const float f = g[0] / (float)plan[0].x;
    if (target[r] != ignore) {
        for (int i = threadIdx.x; i < D / 8; i += 128) row[i] = lce_scale8(row[i], f);
    } else {
        for (int i = threadIdx.x; i < D / 8; i += 128) row[i] = make_uint4(0, 0, 0, 0);
    }
}

// ---------------------------------------------------------------- products
// MODE 0: logits. 1: dx. 2: dW, not the last chunk. 3: dW, the last chunk.

struct LceWork {
    int tm, tn, k0, nk;
};

template <int MODE>
__device__ __forceinline__ LceWork lce_decode(int it, int mt, int valid, int split, int D, int V) {
    LceWork w;
    const int nd = D >> 8;
    if constexpr (MODE == 0) {
        w.tn = it / mt;
        w.tm = it - w.tn * mt;
        w.k0 = 0;
        w.nk = D >> 6;
    } else if constexpr (MODE == 1) {
        const int tiles = mt * nd, kt = V >> 6;
        const int sp = it / tiles;
        const int t = it - sp * tiles;
        w.tm = t / nd;
        w.tn = t - w.tm * nd;
        w.k0 = sp * kt / split;
        w.nk = (sp + 1) * kt / split - w.k0;
    } else {
        w.tm = it / nd;
        w.tn = it - w.tm * nd;
        w.k0 = 0;
        w.nk = max(4, (valid + 63) >> 6);
    }
    return w;
}

// Store piece j (16 rows x 64 columns) of the warp's held tile.
template <int MODE>
__device__ __forceinline__ void lce_flush(uint32_t (&hold)[64], const int j, int row, int col, int lane, uint32_t buf,
                                          const CUtensorMap& mc, lce_bf* dw, int CH, int D) {
    if constexpr (MODE == 2) {
        lce_bf* to = dw + (size_t)(row + (lane >> 3)) * D + col + 64 * j + (lane & 7) * 8;
#pragma unroll
        for (int u = 0; u < 4; u++) {
            __stcs((uint4*)(to + u * 4 * D), make_uint4(hold[16 * j + 4 * u], hold[16 * j + 4 * u + 1],
                                                        hold[16 * j + 4 * u + 2], hold[16 * j + 4 * u + 3]));
        }
    } else {
        if (lane == 0) tma_store_wait<0>();
        __syncwarp();
#pragma unroll
        for (int u = 0; u < 4; u++) {
            const uint32_t at = buf + (uint32_t)((lane & 15) * 128 + (((2 * u + (lane >> 4)) ^ (lane & 7)) << 4));
            stmatrix_x4(at, &hold[16 * j + 4 * u]);
        }
        fence_proxy_async_shared();
        __syncwarp();
        if (lane == 0) {
            const int c0 = MODE == 0 ? 0 : col + 64 * j;
            const int c1 = MODE == 0 ? ((col >> 6) + j) * CH + row : row;
            tma_store(buf, mc, c0, c1);
            tma_store_commit();
        }
        __syncwarp();
    }
}

template <int MODE>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
lce_gemm(const __grid_constant__ CUtensorMap ma, const __grid_constant__ CUtensorMap mb,
         const __grid_constant__ CUtensorMap mc, const int4* __restrict__ plan, int c, int CH, int D, int V, int RS,
         float* accbuf, lce_bf* dw, const float* __restrict__ g) {
    extern __shared__ __align__(16) unsigned char lce_raw[];
    const int4 p = plan[1 + c];
    if (p.y == 0) return;  // the same in every block

    const uint32_t base = (smem_address(lce_raw) + 1023u) & ~1023u;
    const uint32_t staging = base + 4u * LCE_STAGE;
    const uint32_t full = staging + 16384u;
    const uint32_t empty = full + 32u;
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int lane = threadIdx.x & 31;
    const int cta = blockIdx.x & 1;
    const int first_item = blockIdx.x >> 1;
    const int stride = gridDim.x >> 1;
    const int mt = p.y >> 8;
    const int items = MODE == 0 ? mt * (V >> 8) : MODE == 1 ? mt * (D >> 8) * p.w : (V >> 8) * (D >> 8);

    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t s = 0; s < 4; s++) {
            mbarrier_init(full + 8u * s, 1);
            mbarrier_init(empty + 8u * s, 16);
        }
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();
    cluster_sync();

    if (warp < 4) {
        setmaxnreg_dec<504 - 2 * CONSUMER_REGS>();
        if (threadIdx.x == 0) {
            uint32_t i = 0;
#pragma unroll 1
            for (int it = first_item; it < items; it += stride) {
                const LceWork w = lce_decode<MODE>(it, mt, p.z, p.w, D, V);
                const int row = w.tm * 256 + cta * 128;
                const int col = w.tn * 256 + cta * 128;
                const int kend = w.k0 + w.nk;
#pragma unroll 1
                for (int k = w.k0; k < kend; k++, i++) {
                    const uint32_t s = i & 3u;
                    const uint32_t bar = full + 8u * s;
                    const uint32_t a = base + s * LCE_STAGE;
                    const uint32_t b = a + 16384u + (uint32_t)cta * 16384u;
                    mbarrier_wait(empty + 8u * s, (int)(((i >> 2) & 1u) ^ 1u));
                    mbarrier_arrive_expect(bar, (int)LCE_STAGE);
                    if constexpr (MODE == 0) {
                        tma_load_multicast(b, mb, bar, (uint16_t)3, k * 64, col);
                        tma_load(a, ma, bar, k * 64, row);
                    } else {
                        if constexpr (MODE == 1) {
                            tma_load(a, ma, bar, 0, k * CH + row);
                        } else {
                            const int at = (row >> 6) * CH + k * 64;
                            tma_load(a, ma, bar, 0, at);
                            tma_load(a + 8192u, ma, bar, 0, at + CH);
                        }
                        tma_load_multicast(b, mb, bar, (uint16_t)3, col, k * 64);
                        tma_load_multicast(b + 8192u, mb, bar, (uint16_t)3, col + 64, k * 64);
                    }
                }
            }
        }
        __syncwarp();
        cluster_sync();
    } else {
        setmaxnreg_inc<CONSUMER_REGS>();
        const int cw = warp - 4;
        const uint32_t buf = staging + (uint32_t)cw * 2048u;
        const uint32_t aoff = (uint32_t)(cw >> 2) * 8192u;
        const uint32_t remote = cluster_address(empty, (uint32_t)(lane & 1));
        const bool has_old = p.x != 0;
        float scale = 1.0f;
        if constexpr (MODE == 3) scale = __fdividef(g[0], (float)plan[0].x);

        float acc[128];
        uint32_t hold[64];
#pragma unroll
        for (int n = 0; n < 128; n++) acc[n] = 0.0f;
#pragma unroll
        for (int n = 0; n < 64; n++) hold[n] = 0u;
        int prow = -1, pcol = 0;
        uint32_t i = 0;

#pragma unroll 1
        for (int it = first_item; it < items; it += stride) {
            const LceWork w = lce_decode<MODE>(it, mt, p.z, p.w, D, V);
            const int row = w.tm * 256 + cta * 128 + cw * 16;
            const int col = w.tn * 256;
            const int q = w.nk >> 2;  // at least 1
            int next = 0, piece = 0;

#pragma unroll 1
            for (int k = 0; k < w.nk; k++, i++) {
                const uint32_t s = i & 3u;
                const uint32_t a = base + s * LCE_STAGE + aoff;
                const uint32_t b = base + s * LCE_STAGE + 16384u;
                const uint64_t da = wgmma_descriptor(a, MODE >= 2 ? 8192u : 16u);
                const uint64_t db = wgmma_descriptor(b, MODE != 0 ? 8192u : 16u);
                mbarrier_wait(full + 8u * s, (int)((i >> 2) & 1u));
                wgmma_fence();
#pragma unroll
                for (int step = 0; step < 4; step++) {
                    const uint64_t sa = da + (uint64_t)(step * (MODE >= 2 ? 128 : 2));
                    const uint64_t sb = db + (uint64_t)(step * (MODE != 0 ? 128 : 2));
                    wgmma<256, __nv_bfloat16, (MODE != 0), (MODE >= 2)>(acc, sa, sb, (step > 0 || k > 0) ? 1 : 0);
                }
                wgmma_commit();
                wgmma_wait<1>();
                if (k > 0 && lane < 2) lce_release(remote + 8u * ((i - 1u) & 3u));

                if constexpr (MODE != 1) {
                    if (k == next) {
#pragma unroll
                        for (int j = 0; j < 4; j++) {
                            if (piece == j) {
                                if (prow >= 0) lce_flush<MODE>(hold, j, prow, pcol, lane, buf, mc, dw, CH, D);
                                if constexpr (MODE >= 2) {
                                    const lce_bf* from =
                                        dw + (size_t)(row + (lane >> 3)) * D + col + 64 * j + (lane & 7) * 8;
#pragma unroll
                                    for (int u = 0; u < 4; u++) {
                                        uint4 v = make_uint4(0, 0, 0, 0);
                                        if (has_old) v = __ldcs((const uint4*)(from + u * 4 * D));
                                        hold[16 * j + 4 * u] = v.x;
                                        hold[16 * j + 4 * u + 1] = v.y;
                                        hold[16 * j + 4 * u + 2] = v.z;
                                        hold[16 * j + 4 * u + 3] = v.w;
                                    }
                                }
                            }
                        }
                        piece++;
                        next += q;
                    }
                }
            }
            wgmma_wait<0>();
            fence_registers(acc);
            if (lane < 2) lce_release(remote + 8u * ((i - 1u) & 3u));

            if constexpr (MODE == 0) {
                float a0 = acc[0], a1 = acc[1], b0 = acc[2], b1 = acc[3];
#pragma unroll
                for (int n = 1; n < 32; n++) {
                    a0 = fmaxf(a0, acc[4 * n]);
                    a1 = fmaxf(a1, acc[4 * n + 1]);
                    b0 = fmaxf(b0, acc[4 * n + 2]);
                    b1 = fmaxf(b1, acc[4 * n + 3]);
                }
                float m0 = fmaxf(a0, a1), m1 = fmaxf(b0, b1);
                m0 = fmaxf(m0, __shfl_xor_sync(0xffffffffu, m0, 1));
                m1 = fmaxf(m1, __shfl_xor_sync(0xffffffffu, m1, 1));
                m0 = fmaxf(m0, __shfl_xor_sync(0xffffffffu, m0, 2));
                m1 = fmaxf(m1, __shfl_xor_sync(0xffffffffu, m1, 2));
                m0 *= LCE_LOG2E;
                m1 *= LCE_LOG2E;
                m0 = fabsf(m0) <= 40.0f ? 0.0f : ceilf(m0);
                m1 = fabsf(m1) <= 40.0f ? 0.0f : ceilf(m1);
                float s0 = 0.0f, s1 = 0.0f;
#pragma unroll
                for (int n = 0; n < 32; n++) {
                    const float e0 = lce_ex2(fmaf(acc[4 * n], LCE_LOG2E, -m0));
                    const float e1 = lce_ex2(fmaf(acc[4 * n + 1], LCE_LOG2E, -m0));
                    const float e2 = lce_ex2(fmaf(acc[4 * n + 2], LCE_LOG2E, -m1));
                    const float e3 = lce_ex2(fmaf(acc[4 * n + 3], LCE_LOG2E, -m1));
                    s0 += e0 + e1;
                    s1 += e2 + e3;
                    hold[2 * n] = lce_pack(e0, e1);
                    hold[2 * n + 1] = lce_pack(e2, e3);
                }
                s0 += __shfl_xor_sync(0xffffffffu, s0, 1);
                s1 += __shfl_xor_sync(0xffffffffu, s1, 1);
                s0 += __shfl_xor_sync(0xffffffffu, s0, 2);
                s1 += __shfl_xor_sync(0xffffffffu, s1, 2);
                if ((lane & 3) < 2) {
                    const bool upper = (lane & 1) != 0;
                    float* to = accbuf + (size_t)(row + (lane >> 2) + (upper ? 8 : 0)) * RS + (col >> 7);
                    *(float2*)to = make_float2(upper ? m1 : m0, upper ? s1 : s0);
                }
            } else if constexpr (MODE == 1) {
                float* top = accbuf + (size_t)(row + (lane >> 2)) * RS + col + 2 * (lane & 3);
                float* bottom = top + 8 * RS;
                if (p.w == 1) {
#pragma unroll
                    for (int n = 0; n < 32; n++) {
                        *(float2*)(top + 8 * n) = make_float2(acc[4 * n], acc[4 * n + 1]);
                        *(float2*)(bottom + 8 * n) = make_float2(acc[4 * n + 2], acc[4 * n + 3]);
                    }
                } else {
#pragma unroll
                    for (int n = 0; n < 32; n++) {
                        atomicAdd((float2*)(top + 8 * n), make_float2(acc[4 * n], acc[4 * n + 1]));
                        atomicAdd((float2*)(bottom + 8 * n), make_float2(acc[4 * n + 2], acc[4 * n + 3]));
                    }
                }
            } else {
#pragma unroll
                for (int n = 0; n < 64; n++) {
                    float lo = acc[2 * n] + lce_lo(hold[n]);
                    float hi = acc[2 * n + 1] + lce_hi(hold[n]);
                    if constexpr (MODE == 3) {
                        lo *= scale;
                        hi *= scale;
                    }
                    hold[n] = lce_pack(lo, hi);
                }
            }
            if constexpr (MODE != 1) fence_registers(acc);
            prow = row;
            pcol = col;
            __syncwarp();
        }

        if constexpr (MODE != 1) {
            if (prow >= 0) {
#pragma unroll
                for (int j = 0; j < 4; j++) lce_flush<MODE>(hold, j, prow, pcol, lane, buf, mc, dw, CH, D);
            }
            if constexpr (MODE != 2) {
                if (lane == 0) tma_store_wait<0>();
            }
        }
        __syncwarp();
        cluster_sync();
    }
}

// ---------------------------------------------------------------- host

struct LceSpace {
    lce_bf* P;
    lce_bf* xc;
    float* acc;
    float* rowscale;
    int* idx;
    float* rowloss;
    int4* plan;
};

static LceSpace lce_carve(void* ws, int T, int D, int V, int CH, int RS) {
    const size_t tp = (size_t)((T + 255) / 256) * 256;
    char* at = (char*)ws;
    LceSpace s;
    s.P = (lce_bf*)at;
    at += (size_t)CH * V * 2;
    s.xc = (lce_bf*)at;
    at += (size_t)CH * D * 2;
    s.acc = (float*)at;
    at += (size_t)CH * RS * 4;
    s.rowscale = (float*)at;
    at += (size_t)CH * 4;
    s.idx = (int*)at;
    at += tp * 4;
    s.rowloss = (float*)at;
    at += tp * 4;
    s.plan = (int4*)at;
    return s;
}

static CUtensorMap lce_map(const lce_bf* pointer, int64_t columns, int64_t rows, int64_t box_rows) {
    const int64_t sizes[2] = {columns, rows};
    const int64_t box[2] = {64, box_rows};
    return tensor_map(pointer, sizes, box);
}

extern "C" void lce_forward(void* x, void* weight, void* target, void* ws, void* dx, void* dw, void* loss, long ignore, int T, int D, int V, int CH, int C, int RS, int clusters, cudaStream_t stream) {
    cudaFuncSetAttribute(lce_gemm<0>, cudaFuncAttributeMaxDynamicSharedMemorySize, LCE_SMEM);
    cudaFuncSetAttribute(lce_gemm<1>, cudaFuncAttributeMaxDynamicSharedMemorySize, LCE_SMEM);
    cudaFuncSetAttribute(lce_gemm<2>, cudaFuncAttributeMaxDynamicSharedMemorySize, LCE_SMEM);
    const LceSpace s = lce_carve(ws, T, D, V, CH, RS);
    const lce_bf* W = (const lce_bf*)weight;
    const long long* tg = (const long long*)target;
    lce_bf* dwp = (lce_bf*)dw;
    const float* none = nullptr;
    lce_prep<<<1, 1024, 0, stream>>>(tg, T, (long long)ignore, s.idx, s.plan, C, CH, D, V, clusters);

    const int64_t prows = (int64_t)(V / 64) * CH;
    const CUtensorMap x128 = lce_map(s.xc, D, CH, 128);
    const CUtensorMap x64 = lce_map(s.xc, D, CH, 64);
    const CUtensorMap w128 = lce_map(W, D, V, 128);
    const CUtensorMap w64 = lce_map(W, D, V, 64);
    const CUtensorMap p128 = lce_map(s.P, 64, prows, 128);
    const CUtensorMap p64 = lce_map(s.P, 64, prows, 64);
    const CUtensorMap p16 = lce_map(s.P, 64, prows, 16);
    const int grid = 2 * clusters;

    for (int c = 0; c < C; c++) {
        lce_gather<<<CH, 128, 0, stream>>>((const lce_bf*)x, s.xc, s.idx, s.plan, c, D);
        lce_gemm<0><<<grid, 384, LCE_SMEM, stream>>>(x128, w128, p16, s.plan, c, CH, D, V, RS, s.acc, dwp, none);
        lce_rows<<<CH, 256, 0, stream>>>(s.P, s.xc, s.acc, W, tg, s.idx, s.plan, s.rowscale, s.rowloss, c, CH, D, V, RS);
        lce_gemm<1><<<grid, 384, LCE_SMEM, stream>>>(p128, w64, p16, s.plan, c, CH, D, V, RS, s.acc, dwp, none);
        lce_scatter<<<CH, 128, 0, stream>>>(s.acc, s.rowscale, (lce_bf*)dx, s.idx, s.plan, c, D, RS);
        if (c + 1 < C) {
            lce_gemm<2><<<grid, 384, LCE_SMEM, stream>>>(p64, x64, p16, s.plan, c, CH, D, V, RS, s.acc, dwp, none);
        }
    }
    lce_mean<<<1, 1024, 0, stream>>>(s.rowloss, s.plan, (float*)loss);
}

extern "C" void lce_backward(void* target, void* ws, void* dx, void* dw, void* g, long ignore, int T, int D, int V, int CH, int C, int RS, int clusters, cudaStream_t stream) {
    cudaFuncSetAttribute(lce_gemm<3>, cudaFuncAttributeMaxDynamicSharedMemorySize, LCE_SMEM);
    const LceSpace s = lce_carve(ws, T, D, V, CH, RS);
    lce_bf* dwp = (lce_bf*)dw;
    const float* gp = (const float*)g;
    lce_finish_dx<<<T, 128, 0, stream>>>((lce_bf*)dx, (const long long*)target, (long long)ignore, s.plan, gp, D);
    const CUtensorMap p64 = lce_map(s.P, 64, (int64_t)(V / 64) * CH, 64);
    const CUtensorMap x64 = lce_map(s.xc, D, CH, 64);
    const CUtensorMap d16 = lce_map(dwp, D, V, 16);
    lce_gemm<3><<<2 * clusters, 384, LCE_SMEM, stream>>>(p64, x64, d16, s.plan, C - 1, CH, D, V, RS, s.acc, dwp, gp);
}
"""
lib = build(SOURCE, CONSUMER_REGS=CONSUMER_REGS)

_BUDGET = 1060 * 2**20


def _sizes(x, weight):
    T, D = x.shape
    V = weight.shape[0]
    padded = (T + 255) // 256 * 256
    # A row of the float32 buffer holds first the row's (m, sum) pairs and later its dx.
    RS = max(D, (2 * (V // 256) + 63) // 64 * 64)
    room = _BUDGET - 2 * V * D - 2 * T * D
    fit = room // (2 * V + 2 * D + 4 * RS) // 256 * 256
    CH = min(padded, 4096, max(fit, 1024))
    C = (padded + CH - 1) // CH
    clusters = torch.cuda.get_device_properties(x.device).multi_processor_count // 2
    return T, D, V, CH, C, RS, clusters


def _forward(x, weight, target, ignore):
    sizes = _sizes(x, weight)
    T, D, V, CH, C, RS, _ = sizes
    padded = (T + 255) // 256 * 256
    nbytes = CH * (2 * V + 2 * D + 4 * RS) + 4 * CH + 8 * padded + 16 * (C + 1)
    ws = torch.empty(nbytes, dtype=torch.uint8, device=x.device)
    dw = torch.empty((V, D), dtype=weight.dtype, device=x.device)
    dx = torch.empty((T, D), dtype=x.dtype, device=x.device)
    loss = torch.empty((), dtype=torch.float32, device=x.device)
    lib.lce_forward(x, weight, target, ws, dx, dw, loss, ignore, *sizes)
    return loss, (ws, dx, dw, sizes)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, ignore):
        loss, state = _forward(x, weight, target, ignore)
        ctx.save_for_backward(x, weight, target)
        ctx.ignore = ignore
        ctx.state = state
        return loss

    @staticmethod
    def backward(ctx, grad):
        x, weight, target = ctx.saved_tensors
        state = ctx.state
        ctx.state = None
        if state is None:  # a second backward pass: the first one finished its buffers in place
            _, state = _forward(x, weight, target, ctx.ignore)
        ws, dx, dw, sizes = state
        g = grad.float().contiguous()
        lib.lce_backward(target, ws, dx, dw, g, ctx.ignore, *sizes)
        return dx, dw, None, None


def custom_kernel(data):
    x, weight, target = data[0], data[1], data[2]
    ignore = int(data[3]) if len(data) > 3 else -100
    return _LinearCrossEntropy.apply(x, weight, target, ignore)
