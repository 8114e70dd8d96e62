"""Linear + cross-entropy as three wgmma products over the non-ignored rows only.

Limit attacked: tensor-core time. There is no softmax pass, and epilogues hide under the next tile's products.

Layout: valid rows are compacted on the device and handled in chunks of up to 2048.
  * logits_kernel stores P = exp2(logit * log2(e) - ref) as [vocabulary / 64][rows][64], with ref a multiple of 64
    chosen per row and tile. row_kernel rescales (exactly) only tiles whose ref is not the row's, and folds 1 / sum
    into the chunk's copy of x.
  * grads_kernel computes dX = P W and dW += P^T x in one balanced persistent launch. Between chunks dW stays in
    accumulator-fragment order; the last chunk runs in backward, applies the upstream scale and writes rows.
  * The target terms (p - 1) are added in float32 by finish_kernel.
Products: clusters of 2 blocks, 128x256x64 a block, B multicast, 4 TMA stages, 1 producer + 2 consumer warp groups.
A finished tile is parked in 64 registers and is processed and stored during the next tile's main loop.
"""

import torch
from warplog_cuda import build

ONE_LOOP = 0
CONSUMER_REGS = 232
TUNE = {"ONE_LOOP": [0, 1], "CONSUMER_REGS": [232, 240]}

SOURCE = r"""
#include <cuda_bf16.h>
#include <warplog_hopper.cuh>

typedef __nv_bfloat16 lce_t;
#define LCE_INLINE __device__ __forceinline__

constexpr uint32_t LCE_STAGE = 49152;
constexpr uint32_t LCE_OUT = 4 * LCE_STAGE;
constexpr uint32_t LCE_FULL = LCE_OUT + 32768;
constexpr uint32_t LCE_EMPTY = LCE_FULL + 32;
constexpr int LCE_SMEM = LCE_FULL + 64 + 1024;
constexpr int LCE_PRODUCER_REGS = (CONSUMER_REGS == 232) ? 40 : 24;
constexpr float LCE_LOG2E = 1.4426950408889634f;
constexpr float LCE_LN2 = 0.6931471805599453f;

// ---------------------------------------------------------------- helpers

struct LceChunk { int mt, start, valid; };

// `after` chunks follow this one. The short chunk comes first, so the last is never empty.
LCE_INLINE LceChunk lce_chunk(int n, int after, int R) {
    int rt = R >> 8;
    int hi = max(0, ((n + 255) >> 8) - after * rt);
    int lo = max(0, hi - rt);
    LceChunk c;
    c.mt = hi - lo;
    c.start = lo * 256;
    c.valid = min(n - c.start, c.mt * 256);
    return c;
}

LCE_INLINE int lce_splits(int tiles, int clusters, int V) { return max(1, min(clusters / tiles, V >> 8)); }

LCE_INLINE uint32_t lce_pack(float lo, float hi) {
    uint32_t r;
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
LCE_INLINE float lce_lo(uint32_t u) { return __uint_as_float(u << 16); }
LCE_INLINE float lce_hi(uint32_t u) { return __uint_as_float(u & 0xffff0000u); }
LCE_INLINE uint32_t lce_max2(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("max.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
LCE_INLINE float lce_ex2(float x) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}
LCE_INLINE void lce_unpack8(uint4 v, float (&f)[8]) {
    f[0] = lce_lo(v.x); f[1] = lce_hi(v.x); f[2] = lce_lo(v.y); f[3] = lce_hi(v.y);
    f[4] = lce_lo(v.z); f[5] = lce_hi(v.z); f[6] = lce_lo(v.w); f[7] = lce_hi(v.w);
}
LCE_INLINE uint4 lce_pack8(const float (&f)[8], float s) {
    return make_uint4(lce_pack(f[0] * s, f[1] * s), lce_pack(f[2] * s, f[3] * s),
                      lce_pack(f[4] * s, f[5] * s), lce_pack(f[6] * s, f[7] * s));
}
LCE_INLINE uint4 lce_scale8(uint4 v, float s) {
    float f[8];
    lce_unpack8(v, f);
    return lce_pack8(f, s);
}
LCE_INLINE void lce_cluster_barrier() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// ---------------------------------------------------------------- the pipeline

LCE_INLINE uint32_t lce_setup() {
    extern __shared__ uint8_t lce_raw[];
    uint32_t base = (smem_address(lce_raw) + 1023u) & ~1023u;
    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t s = 0; s < 4; s++) {
            mbarrier_init(base + LCE_FULL + 8u * s, 1);
            mbarrier_init(base + LCE_EMPTY + 8u * s, 16);
        }
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();
    lce_cluster_barrier();
    return base;
}

// Two boxes of A for this block, and two of the four boxes of B for both blocks.
LCE_INLINE void lce_load(uint32_t base, uint32_t& it, int rank, const CUtensorMap& ma, int ax, int ay, int ady,
                         const CUtensorMap& mb, int bx, int by, int bdx, int bdy) {
    uint32_t s = it & 3u;
    uint32_t full = base + LCE_FULL + 8u * s;
    mbarrier_wait(base + LCE_EMPTY + 8u * s, (int)(((it >> 2) & 1u) ^ 1u));
    mbarrier_arrive_expect(full, (int)LCE_STAGE);
    uint32_t a = base + s * LCE_STAGE;
    uint32_t b = a + 16384u + (uint32_t)rank * 16384u;
    tma_load_multicast(b, mb, full, (uint16_t)3, bx, by);
    tma_load_multicast(b + 8192u, mb, full, (uint16_t)3, bx + bdx, by + bdy);
    tma_load(a, ma, full, ax, ay);
    tma_load(a + 8192u, ma, full, ax, ay + ady);
    it++;
}

struct LceRing { uint32_t base, it, aoff, remote; int lane; };

LCE_INLINE LceRing lce_ring(uint32_t base, int cw, int lane) {
    LceRing r;
    r.base = base;
    r.it = 0;
    r.aoff = (uint32_t)(cw >> 2) * 8192u;
    r.remote = cluster_address(base + LCE_EMPTY, (uint32_t)(lane & 1));
    r.lane = lane;
    return r;
}

// Frees stage it - 1 in both blocks.
LCE_INLINE void lce_release(const LceRing& r, bool go) {
    uint32_t address = r.remote + 8u * ((r.it - 1u) & 3u);
    uint32_t flag = (go && r.lane < 2) ? 1u : 0u;
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}"
                 :: "r"(address), "r"(flag) : "memory");
}

// MODE 0: A[m,k] B[n,k].  MODE 1: A[m,k] B[k,n].  MODE 2: A[k,m] B[k,n].
template <int MODE>
LCE_INLINE void lce_step(float (&acc)[128], LceRing& r, bool first) {
    uint32_t s = r.it & 3u;
    uint32_t tile = r.base + s * LCE_STAGE;
    uint64_t da = wgmma_descriptor(tile + r.aoff, MODE == 2 ? 8192u : 16u);
    uint64_t db = wgmma_descriptor(tile + 16384u, MODE == 0 ? 16u : 8192u);
    mbarrier_wait(r.base + LCE_FULL + 8u * s, (int)((r.it >> 2) & 1u));
    wgmma_fence();
#pragma unroll
    for (int j = 0; j < 4; j++) {
        uint64_t a = da + (uint64_t)(j * (MODE == 2 ? 128 : 2));
        uint64_t b = db + (uint64_t)(j * (MODE == 0 ? 2 : 128));
        wgmma<256, __nv_bfloat16, (MODE != 0), (MODE == 2)>(acc, a, b, (j > 0 || !first) ? 1 : 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    lce_release(r, !first);
    r.it++;
}

template <int MODE>
LCE_INLINE void lce_steps(float (&acc)[128], LceRing& r, int count, bool fresh) {
#pragma unroll 1
    for (int k = 0; k < count; k++) lce_step<MODE>(acc, r, fresh && k == 0);
}

LCE_INLINE void lce_drain(float (&acc)[128], LceRing& r) {
    wgmma_wait<0>();
    fence_registers(acc);
    lce_release(r, true);
}

// One tile of nk >= 4 steps, with the four quarters of the parked tile handled on the way.
template <int MODE, class Side>
LCE_INLINE void lce_tile(float (&acc)[128], uint32_t (&hold)[64], LceRing& r, int nk, Side& side) {
    const int gap = max(1, nk / 5);
#if ONE_LOOP
#pragma unroll 1
    for (int k = 1; k <= nk; k++) {
        lce_step<MODE>(acc, r, k == 1);
        if (k == gap) side.template run<0>(hold);
        if (k == 2 * gap) side.template run<1>(hold);
        if (k == 3 * gap) side.template run<2>(hold);
        if (k == 4 * gap) side.template run<3>(hold);
    }
#else
    lce_steps<MODE>(acc, r, gap, true);
    side.template run<0>(hold);
    lce_steps<MODE>(acc, r, gap, false);
    side.template run<1>(hold);
    lce_steps<MODE>(acc, r, gap, false);
    side.template run<2>(hold);
    lce_steps<MODE>(acc, r, gap, false);
    side.template run<3>(hold);
    lce_steps<MODE>(acc, r, nk - 4 * gap, false);
#endif
    lce_drain(acc, r);
}

// A warp stores 16 rows by 64 columns through its own two 2 KiB buffers.
template <int Q>
LCE_INLINE void lce_store_quarter(uint32_t (&hold)[64], uint32_t out, int lane, const CUtensorMap& map, int x, int y) {
    uint32_t buffer = out + (uint32_t)(Q & 1) * 2048u;
    uint32_t offset = (uint32_t)((lane & 15) * 128 + (((lane >> 4) ^ (lane & 7)) << 4));
    if (lane == 0) tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 4; j++) {
        uint32_t v[4] = {hold[16 * Q + 4 * j], hold[16 * Q + 4 * j + 1], hold[16 * Q + 4 * j + 2],
                         hold[16 * Q + 4 * j + 3]};
        stmatrix_x4(buffer + (offset ^ (uint32_t)(j << 5)), v);
    }
    fence_proxy_async_shared();
    __syncwarp();
    if (lane == 0) {
        tma_store(buffer, map, x, y);
        tma_store_commit();
    }
    __syncwarp();
}

// ---------------------------------------------------------------- logits -> exponentials

struct LceExpSide {
    const CUtensorMap* map;
    float2* stats;
    uint32_t out;
    int lane, R, vi, row;
    bool live;
    float r0, r1, s0, s1;

    template <int Q>
    LCE_INLINE void run(uint32_t (&hold)[64]) {
        if (!live) return;
        if (Q == 0) {
            uint32_t a = hold[0], b = hold[1], c = hold[2], d = hold[3];
#pragma unroll
            for (int i = 4; i < 64; i += 4) {
                a = lce_max2(a, hold[i]);
                b = lce_max2(b, hold[i + 1]);
                c = lce_max2(c, hold[i + 2]);
                d = lce_max2(d, hold[i + 3]);
            }
            a = lce_max2(a, c);
            b = lce_max2(b, d);
            // low half: the upper row's maximum; high half: the lower row's
            uint32_t m = lce_max2(__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632));
            m = lce_max2(m, __shfl_xor_sync(0xffffffffu, m, 1));
            m = lce_max2(m, __shfl_xor_sync(0xffffffffu, m, 2));
            r0 = 64.0f * rintf(lce_lo(m) * (LCE_LOG2E / 64.0f));
            r1 = 64.0f * rintf(lce_hi(m) * (LCE_LOG2E / 64.0f));
            s0 = 0.0f;
            s1 = 0.0f;
        }
#pragma unroll
        for (int i = 0; i < 16; i += 2) {
            uint32_t u = hold[16 * Q + i], v = hold[16 * Q + i + 1];
            float e0 = lce_ex2(fmaf(lce_lo(u), LCE_LOG2E, -r0));
            float e1 = lce_ex2(fmaf(lce_hi(u), LCE_LOG2E, -r0));
            float e2 = lce_ex2(fmaf(lce_lo(v), LCE_LOG2E, -r1));
            float e3 = lce_ex2(fmaf(lce_hi(v), LCE_LOG2E, -r1));
            s0 += e0 + e1;
            s1 += e2 + e3;
            hold[16 * Q + i] = lce_pack(e0, e1);
            hold[16 * Q + i + 1] = lce_pack(e2, e3);
        }
        lce_store_quarter<Q>(hold, out, lane, *map, 0, (vi * 4 + Q) * R + row);
        if (Q == 3) {
            s0 += __shfl_xor_sync(0xffffffffu, s0, 1);
            s1 += __shfl_xor_sync(0xffffffffu, s1, 1);
            s0 += __shfl_xor_sync(0xffffffffu, s0, 2);
            s1 += __shfl_xor_sync(0xffffffffu, s1, 2);
            if ((lane & 2) == 0) {
                bool lower = (lane & 1) != 0;
                stats[vi * R + row + (lane >> 2) + (lower ? 8 : 0)] = make_float2(lower ? r1 : r0, lower ? s1 : s0);
            }
            __syncwarp();
        }
    }
};

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
logits_kernel(const __grid_constant__ CUtensorMap map_x, const __grid_constant__ CUtensorMap map_w,
              const __grid_constant__ CUtensorMap map_out, float2* stats, const int* __restrict__ count,
              int after, int R, int D, int V) {
    const int n = __shfl_sync(0xffffffffu, count[0], 0);
    const int mt = lce_chunk(n, after, R).mt;
    if (mt == 0) return;
    const uint32_t base = lce_setup();
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int rank = blockIdx.x & 1, cid = blockIdx.x >> 1, clusters = gridDim.x >> 1;
    const int total = mt * (V >> 8), nk = D >> 6;

    if (warp < 4) {
        setmaxnreg_dec<LCE_PRODUCER_REGS>();
        if (threadIdx.x == 0) {
            uint32_t it = 0;
#pragma unroll 1
            for (int t = cid; t < total; t += clusters) {
                int vi = t / mt, mi = t - vi * mt;
                int ay = mi * 256 + rank * 128, by = vi * 256 + rank * 128;
#pragma unroll 1
                for (int k = 0; k < nk; k++) lce_load(base, it, rank, map_x, k * 64, ay, 64, map_w, k * 64, by, 0, 64);
            }
        }
        lce_cluster_barrier();
    } else {
        setmaxnreg_inc<CONSUMER_REGS>();
        const int cw = warp - 4, lane = threadIdx.x & 31;
        LceRing ring = lce_ring(base, cw, lane);
        float acc[128];
        uint32_t hold[64];
#pragma unroll
        for (int i = 0; i < 128; i++) acc[i] = 0.0f;
#pragma unroll
        for (int i = 0; i < 64; i++) hold[i] = 0u;
        fence_registers(acc);
        LceExpSide side;
        side.map = &map_out;
        side.stats = stats;
        side.out = base + LCE_OUT + (uint32_t)cw * 4096u;
        side.lane = lane;
        side.R = R;
        side.vi = 0;
        side.row = 0;
        side.live = false;
        side.r0 = side.r1 = side.s0 = side.s1 = 0.0f;
#pragma unroll 1
        for (int t = cid; t < total; t += clusters) {
            int vi = t / mt, mi = t - vi * mt;
            lce_tile<0>(acc, hold, ring, nk, side);
#pragma unroll
            for (int i = 0; i < 64; i++) hold[i] = lce_pack(acc[2 * i], acc[2 * i + 1]);
            side.vi = vi;
            side.row = mi * 256 + rank * 128 + cw * 16;
            side.live = true;
        }
        side.run<0>(hold);
        side.run<1>(hold);
        side.run<2>(hold);
        side.run<3>(hold);
        if (lane == 0) tma_store_wait<0>();
        lce_cluster_barrier();
    }
}

// ---------------------------------------------------------------- dX and dW

template <bool LAST>
struct LceSumSide {
    const CUtensorMap* map;
    uint4* dst;
    uint4* src;
    uint32_t out;
    int lane, stride, x, y;
    bool live, add;

    template <int Q>
    LCE_INLINE void run(uint32_t (&hold)[64]) {
        if (live) {
            if (LAST) {
                lce_store_quarter<Q>(hold, out, lane, *map, x + 64 * Q, y);
            } else {
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                                 :: "l"(dst), "r"(hold[16 * Q + 4 * j]), "r"(hold[16 * Q + 4 * j + 1]),
                                    "r"(hold[16 * Q + 4 * j + 2]), "r"(hold[16 * Q + 4 * j + 3]) : "memory");
                    dst += stride;
                }
            }
        }
        if (add) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(hold[16 * Q + 4 * j]), "=r"(hold[16 * Q + 4 * j + 1]),
                               "=r"(hold[16 * Q + 4 * j + 2]), "=r"(hold[16 * Q + 4 * j + 3])
                             : "l"(src) : "memory");
                src += stride;
            }
        } else {
#pragma unroll
            for (int i = 0; i < 16; i++) hold[16 * Q + i] = 0u;
        }
    }
};

// dW tiles below `head` go to the clusters that have no dX unit; the rest go round all clusters.
LCE_INLINE int lce_next(int t, int head, int spare, int cid, int clusters) {
    if (t >= head) return t + clusters;
    t += spare;
    return t < head ? t : head + cid;
}

template <bool LAST>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
grads_kernel(const __grid_constant__ CUtensorMap map_p, const __grid_constant__ CUtensorMap map_w,
             const __grid_constant__ CUtensorMap map_x, const __grid_constant__ CUtensorMap map_out,
             uint4* dw, float* part, const int* __restrict__ count, const float* __restrict__ upstream,
             int after, int R, int D, int V) {
    const int n = __shfl_sync(0xffffffffu, count[0], 0);
    const LceChunk ch = lce_chunk(n, after, R);
    if (ch.mt == 0) return;
    const uint32_t base = lce_setup();
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int rank = blockIdx.x & 1, cid = blockIdx.x >> 1, clusters = gridDim.x >> 1;
    const int nt = D >> 8, nkv = V >> 6;
    const int tiles = ch.mt * nt;
    const int splits = lce_splits(tiles, clusters, V);
    const int units = tiles * splits;
    const int nk = max(4, (ch.valid + 63) >> 6);
    const int total = (V >> 8) * nt;
    const int spare = max(0, clusters - units);
    const int head = min(total, spare * (2 * (nkv / splits) / (2 * nk + 1)));
    const int first = (cid >= units && cid - units < head) ? cid - units : head + cid;

    if (warp < 4) {
        setmaxnreg_dec<LCE_PRODUCER_REGS>();
        if (threadIdx.x == 0) {
            uint32_t it = 0;
#pragma unroll 1
            for (int u = cid; u < units; u += clusters) {
                int s = u / tiles, t = u - s * tiles;
                int mi = t / nt, ni = t - mi * nt;
                int k0 = s * nkv / splits, k1 = (s + 1) * nkv / splits;
                int ay = mi * 256 + rank * 128, bx = ni * 256 + rank * 128;
#pragma unroll 1
                for (int k = k0; k < k1; k++) lce_load(base, it, rank, map_p, 0, k * R + ay, 64, map_w, bx, k * 64, 64, 0);
            }
#pragma unroll 1
            for (int t = first; t < total; t = lce_next(t, head, spare, cid, clusters)) {
                int vi = t / nt, ni = t - vi * nt;
                int ay = (vi * 4 + rank * 2) * R, bx = ni * 256 + rank * 128;
#pragma unroll 1
                for (int k = 0; k < nk; k++) lce_load(base, it, rank, map_p, 0, ay + k * 64, R, map_x, bx, k * 64, 64, 0);
            }
        }
        lce_cluster_barrier();
    } else {
        setmaxnreg_inc<CONSUMER_REGS>();
        const int cw = warp - 4, lane = threadIdx.x & 31;
        LceRing ring = lce_ring(base, cw, lane);
        float acc[128];
#pragma unroll
        for (int i = 0; i < 128; i++) acc[i] = 0.0f;
        fence_registers(acc);

#pragma unroll 1
        for (int u = cid; u < units; u += clusters) {
            int s = u / tiles, t = u - s * tiles;
            int mi = t / nt, ni = t - mi * nt;
            int k0 = s * nkv / splits, k1 = (s + 1) * nkv / splits;
            lce_steps<1>(acc, ring, max(1, k1 - k0), true);
            lce_drain(acc, ring);
            int row = (s * ch.mt + mi) * 256 + rank * 128 + cw * 16 + (lane >> 2);
            float* p0 = part + (size_t)row * D + ni * 256 + 2 * (lane & 3);
            float* p1 = p0 + (size_t)8 * D;
#pragma unroll
            for (int j = 0; j < 32; j++) {
                *reinterpret_cast<float2*>(p0 + 8 * j) = make_float2(acc[4 * j], acc[4 * j + 1]);
                *reinterpret_cast<float2*>(p1 + 8 * j) = make_float2(acc[4 * j + 2], acc[4 * j + 3]);
            }
            fence_registers(acc);
        }

        uint32_t hold[64];
#pragma unroll
        for (int i = 0; i < 64; i++) hold[i] = 0u;
        float scale = 1.0f;
        if (LAST) scale = __fdividef(upstream[0], (float)n);
        LceSumSide<LAST> side;
        side.map = &map_out;
        side.dst = dw;
        side.src = dw;
        side.out = base + LCE_OUT + (uint32_t)cw * 4096u;
        side.lane = lane;
        side.stride = D >> 3;
        side.x = 0;
        side.y = 0;
        side.live = false;
        side.add = ch.start > 0;
#pragma unroll 1
        for (int t = first; t < total; t = lce_next(t, head, spare, cid, clusters)) {
            int vi = t / nt, ni = t - vi * nt;
            int x = ni * 256, y = vi * 256 + rank * 128 + cw * 16;
            uint32_t index = (uint32_t)y * (uint32_t)(D >> 3) + (uint32_t)(ni * 32 + lane);
            side.src = dw + index;
            lce_tile<2>(acc, hold, ring, nk, side);
#pragma unroll
            for (int i = 0; i < 64; i++) {
                float a = acc[2 * i] + lce_lo(hold[i]), b = acc[2 * i + 1] + lce_hi(hold[i]);
                if (LAST) {
                    a *= scale;
                    b *= scale;
                }
                hold[i] = lce_pack(a, b);
            }
            side.dst = dw + index;
            side.x = x;
            side.y = y;
            side.live = true;
        }
        side.add = false;
        side.template run<0>(hold);
        side.template run<1>(hold);
        side.template run<2>(hold);
        side.template run<3>(hold);
        if (LAST && lane == 0) tma_store_wait<0>();
        lce_cluster_barrier();
    }
}

// ---------------------------------------------------------------- small kernels

// Block 0 lists the valid rows; the others clear the heads of the per-word token lists.
__global__ void __launch_bounds__(1024)
compact_kernel(const long long* __restrict__ target, long long ignore, int tokens, int V, int* count, int* rows, int* heads) {
    const int tid = threadIdx.x;
    if (blockIdx.x > 0) {
        int i = (blockIdx.x - 1) * 1024 + tid;
        if (i < V) heads[i] = -1;
        return;
    }
    __shared__ int sums[32];
    const int per = (tokens + 1023) / 1024;
    const int lo = min(tokens, tid * per), hi = min(tokens, lo + per);
    int mine = 0;
    for (int i = lo; i < hi; i++) mine += (target[i] != ignore) ? 1 : 0;
    int scan = mine;
#pragma unroll
    for (int o = 1; o < 32; o <<= 1) {
        int v = __shfl_up_sync(0xffffffffu, scan, o);
        if ((tid & 31) >= o) scan += v;
    }
    if ((tid & 31) == 31) sums[tid >> 5] = scan;
    __syncthreads();
    int at = scan - mine;
    for (int w = 0; w < (tid >> 5); w++) at += sums[w];
    for (int i = lo; i < hi; i++)
        if (target[i] != ignore) rows[at++] = i;
    if (tid == 1023) count[0] = at;
}

// Collects the dX partials of one chunk, and gathers x for the next. A negative index skips that part.
__global__ void __launch_bounds__(256)
between_kernel(const uint4* __restrict__ x, uint4* __restrict__ xc, const float4* __restrict__ part,
               uint2* __restrict__ dx, const int* __restrict__ count, const int* __restrict__ rows,
               const float* __restrict__ inverse, int collect, int gather, int R, int D, int V, int clusters) {
    const int n = count[0], r = blockIdx.x, tid = threadIdx.x;
    if (gather >= 0) {
        const LceChunk ch = lce_chunk(n, gather, R);
        const int d8 = D >> 3;
        if (r < ch.valid) {
            const int token = rows[ch.start + r];
            for (int i = tid; i < d8; i += 256) xc[(size_t)r * d8 + i] = x[(size_t)token * d8 + i];
        } else if (r < ch.mt * 256) {
            for (int i = tid; i < d8; i += 256) xc[(size_t)r * d8 + i] = make_uint4(0u, 0u, 0u, 0u);
        }
    }
    if (collect >= 0) {
        const LceChunk ch = lce_chunk(n, collect, R);
        if (r < ch.valid) {
            const int d4 = D >> 2;
            const int splits = lce_splits(ch.mt * (D >> 8), clusters, V);
            const int token = rows[ch.start + r];
            const float f = inverse[ch.start + r];
            for (int i = tid; i < d4; i += 256) {
                float a = 0.0f, b = 0.0f, c = 0.0f, d = 0.0f;
                for (int s = 0; s < splits; s++) {
                    float4 v = part[(size_t)(s * ch.mt * 256 + r) * d4 + i];
                    a += v.x; b += v.y; c += v.z; d += v.w;
                }
                dx[(size_t)token * d4 + i] = make_uint2(lce_pack(a * f, b * f), lce_pack(c * f, d * f));
            }
        }
    }
}

// One block a row: the sum of exponentials, the loss, the target's coefficient, and x / sum.
__global__ void __launch_bounds__(128)
row_kernel(const float2* __restrict__ stats, uint4* probs, uint4* xc, const uint4* __restrict__ w,
           const long long* __restrict__ target, const int* __restrict__ count, const int* __restrict__ rows,
           int* heads, int* links, float* inverse, float* coef, float* losses, int after, int R, int D, int V) {
    const LceChunk ch = lce_chunk(count[0], after, R);
    const int r = blockIdx.x, tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
    if (r >= ch.valid) return;
    __shared__ float red[4][4];
    const int pos = ch.start + r, vt = V >> 8, d8 = D >> 3;
    const int token = rows[pos];
    const int t = (int)target[token];

    float top = -3.0e38f, low = 3.0e38f, dot = 0.0f;
#pragma unroll 4
    for (int v = tid; v < vt; v += 128) {
        float ref = stats[(size_t)v * R + r].x;
        top = fmaxf(top, ref);
        low = fminf(low, ref);
    }
    for (int i = tid; i < d8; i += 128) {
        float a[8], b[8];
        lce_unpack8(xc[(size_t)r * d8 + i], a);
        lce_unpack8(w[(size_t)t * d8 + i], b);
#pragma unroll
        for (int j = 0; j < 8; j++) dot = fmaf(a[j], b[j], dot);
    }
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) {
        top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, o));
        low = fminf(low, __shfl_xor_sync(0xffffffffu, low, o));
        dot += __shfl_xor_sync(0xffffffffu, dot, o);
    }
    if (lane == 0) {
        red[0][warp] = top;
        red[1][warp] = low;
        red[2][warp] = dot;
    }
    __syncthreads();
    top = fmaxf(fmaxf(red[0][0], red[0][1]), fmaxf(red[0][2], red[0][3]));
    low = fminf(fminf(red[1][0], red[1][1]), fminf(red[1][2], red[1][3]));
    dot = (red[2][0] + red[2][1]) + (red[2][2] + red[2][3]);

    float sum = 0.0f;
#pragma unroll 4
    for (int v = tid; v < vt; v += 128) {
        float2 s = stats[(size_t)v * R + r];
        sum += s.y * exp2f(s.x - top);
    }
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) sum += __shfl_xor_sync(0xffffffffu, sum, o);
    if (lane == 0) red[3][warp] = sum;

    if (low < top) {  // bring the other tiles to the row's reference: a power of two
        for (int v = warp; v < vt; v += 4) {
            float gap = stats[(size_t)v * R + r].x - top;
            if (gap < 0.0f) {
                uint4* p = probs + ((size_t)(v * 4 + (lane >> 3)) * R + r) * 8 + (lane & 7);
                if (gap < -150.0f) *p = make_uint4(0u, 0u, 0u, 0u);
                else *p = lce_scale8(*p, exp2f(gap));
            }
        }
    }
    __syncthreads();
    sum = (red[3][0] + red[3][1]) + (red[3][2] + red[3][3]);
    const float inv = 1.0f / sum;
    for (int i = tid; i < d8; i += 128) xc[(size_t)r * d8 + i] = lce_scale8(xc[(size_t)r * d8 + i], inv);
    if (tid == 0) {
        float logit = __bfloat162float(__float2bfloat16(dot));
        float z = fmaf(logit, LCE_LOG2E, -top);
        losses[pos] = (log2f(sum) - z) * LCE_LN2;
        inverse[pos] = inv;
        coef[token] = fminf(1.0f, exp2f(z) * inv) - 1.0f;
        reinterpret_cast<unsigned short*>(probs)[((size_t)(t >> 6) * R + r) * 64 + (t & 63)] = 0;
        links[token] = atomicExch(heads + t, token);
    }
}

__global__ void __launch_bounds__(1024)
mean_kernel(const float* __restrict__ losses, const int* __restrict__ count, float* out) {
    __shared__ double sums[32];
    const int n = count[0], tid = threadIdx.x;
    double s = 0.0;
#pragma unroll 4
    for (int i = tid; i < n; i += 1024) s += (double)losses[i];
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) s += __shfl_xor_sync(0xffffffffu, s, o);
    if ((tid & 31) == 0) sums[tid >> 5] = s;
    __syncthreads();
    if (tid < 32) {
        s = sums[tid];
#pragma unroll
        for (int o = 16; o > 0; o >>= 1) s += __shfl_xor_sync(0xffffffffu, s, o);
        if (tid == 0) out[0] = (float)(s / (double)n);
    }
}

// One block a token: the target terms of both gradients, and the upstream scale of dX.
// They are rounded to bfloat16, as the reference rounds the gradient of its logits.
__global__ void __launch_bounds__(256)
finish_kernel(const uint4* __restrict__ x, const uint4* __restrict__ w, const long long* __restrict__ target,
              long long ignore, uint4* __restrict__ dx, uint4* __restrict__ dw, const int* __restrict__ count,
              const int* __restrict__ heads, const int* __restrict__ links, const float* __restrict__ coef,
              const float* __restrict__ upstream, int D) {
    const int token = blockIdx.x, tid = threadIdx.x, d8 = D >> 3;
    const long long t = target[token];
    if (t == ignore) {
        for (int i = tid; i < d8; i += 256) dx[(size_t)token * d8 + i] = make_uint4(0u, 0u, 0u, 0u);
        return;
    }
    const float scale = upstream[0] / (float)count[0];
    const float c = __bfloat162float(__float2bfloat16(coef[token] * scale));
    const bool leader = heads[t] == token;
    for (int i = tid; i < d8; i += 256) {
        const size_t at_x = (size_t)token * d8 + i, at_w = (size_t)t * d8 + i;
        const uint4 soft = dx[at_x], word = w[at_w];
        float a[8], b[8];
        if (leader) {
            lce_unpack8(dw[at_w], a);
            for (int j = token; j >= 0; j = links[j]) {
                const float f = __bfloat162float(__float2bfloat16(coef[j] * scale));
                lce_unpack8(x[(size_t)j * d8 + i], b);
#pragma unroll
                for (int e = 0; e < 8; e++) a[e] = fmaf(f, b[e], a[e]);
            }
            dw[at_w] = lce_pack8(a, 1.0f);
        }
        lce_unpack8(soft, a);
        lce_unpack8(word, b);
#pragma unroll
        for (int e = 0; e < 8; e++) a[e] = fmaf(c, b[e], a[e] * scale);
        dx[at_x] = lce_pack8(a, 1.0f);
    }
}

// ---------------------------------------------------------------- host

static CUtensorMap lce_map(void* pointer, int64_t columns, int64_t rows, int64_t box_rows) {
    const int64_t sizes[2] = {columns, rows};
    const int64_t box[2] = {64, box_rows};
    return tensor_map((const lce_t*)pointer, sizes, box);
}

extern "C" void run_compact(void* target, long ignore, int tokens, int V, void* count, void* rows, void* heads, cudaStream_t stream) {
    compact_kernel<<<1 + (V + 1023) / 1024, 1024, 0, stream>>>((const long long*)target, (long long)ignore, tokens, V,
                                                              (int*)count, (int*)rows, (int*)heads);
}

extern "C" void run_between(void* x, void* xc, void* part, void* dx, void* count, void* rows, void* inverse, int collect, int gather, int R, int D, int V, int clusters, cudaStream_t stream) {
    between_kernel<<<R, 256, 0, stream>>>((const uint4*)x, (uint4*)xc, (const float4*)part, (uint2*)dx, (const int*)count,
                                          (const int*)rows, (const float*)inverse, collect, gather, R, D, V, clusters);
}

extern "C" void run_logits(void* xc, void* w, void* probs, void* stats, void* count, int after, int R, int D, int V, int clusters, cudaStream_t stream) {
    cudaFuncSetAttribute(logits_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, LCE_SMEM);
    CUtensorMap map_x = lce_map(xc, D, R, 64);
    CUtensorMap map_w = lce_map(w, D, V, 64);
    CUtensorMap map_out = lce_map(probs, 64, (int64_t)(V / 64) * R, 16);
    logits_kernel<<<2 * clusters, 384, LCE_SMEM, stream>>>(map_x, map_w, map_out, (float2*)stats, (const int*)count,
                                                           after, R, D, V);
}

extern "C" void run_rows(void* stats, void* probs, void* xc, void* w, void* target, void* count, void* rows, void* heads, void* links, void* inverse, void* coef, void* losses, int after, int R, int D, int V, cudaStream_t stream) {
    row_kernel<<<R, 128, 0, stream>>>((const float2*)stats, (uint4*)probs, (uint4*)xc, (const uint4*)w,
                                      (const long long*)target, (const int*)count, (const int*)rows, (int*)heads,
                                      (int*)links, (float*)inverse, (float*)coef, (float*)losses, after, R, D, V);
}

extern "C" void run_grads(void* probs, void* w, void* xc, void* dw, void* part, void* count, void* upstream, int after, int R, int D, int V, int clusters, cudaStream_t stream) {
    cudaFuncSetAttribute(grads_kernel<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, LCE_SMEM);
    cudaFuncSetAttribute(grads_kernel<false>, cudaFuncAttributeMaxDynamicSharedMemorySize, LCE_SMEM);
    CUtensorMap map_p = lce_map(probs, 64, (int64_t)(V / 64) * R, 64);
    CUtensorMap map_w = lce_map(w, D, V, 64);
    CUtensorMap map_x = lce_map(xc, D, R, 64);
    CUtensorMap map_out = lce_map(dw, D, V, 16);
    if (after == 0) {
        grads_kernel<true><<<2 * clusters, 384, LCE_SMEM, stream>>>(map_p, map_w, map_x, map_out, (uint4*)dw, (float*)part,
                                                                    (const int*)count, (const float*)upstream, after, R, D, V);
    } else {
        grads_kernel<false><<<2 * clusters, 384, LCE_SMEM, stream>>>(map_p, map_w, map_x, map_out, (uint4*)dw, (float*)part,
                                                                     (const int*)count, (const float*)upstream, after, R, D, V);
    }
}

extern "C" void run_mean(void* losses, void* count, void* out, cudaStream_t stream) {
    mean_kernel<<<1, 1024, 0, stream>>>((const float*)losses, (const int*)count, (float*)out);
}

extern "C" void run_finish(void* x, void* w, void* target, long ignore, void* dx, void* dw, void* count, void* heads, void* links, void* coef, void* upstream, int tokens, int D, cudaStream_t stream) {
    finish_kernel<<<tokens, 256, 0, stream>>>((const uint4*)x, (const uint4*)w, (const long long*)target, (long long)ignore,
                                              (uint4*)dx, (uint4*)dw, (const int*)count, (const int*)heads,
                                              (const int*)links, (const float*)coef, (const float*)upstream, D);
}
"""
lib = build(SOURCE, ONE_LOOP=ONE_LOOP, CONSUMER_REGS=CONSUMER_REGS)


def _sizes(x, weight):
    tokens, width = x.shape
    chunk = min(2048, (tokens + 255) // 256 * 256)
    clusters = torch.cuda.get_device_properties(x.device).multi_processor_count // 2
    return tokens, width, weight.shape[0], chunk, clusters


def _forward(x, weight, target, ignore):
    tokens, D, V, R, clusters = _sizes(x, weight)
    chunks = (tokens + R - 1) // R

    def empty(shape, dtype):
        return torch.empty(shape, dtype=dtype, device=x.device)

    probs = empty((V * R,), torch.bfloat16)
    dw = empty((V, D), torch.bfloat16)
    dx = empty((tokens, D), torch.bfloat16)
    # Holds the softmax statistics first, and then the float32 partials of dX.
    part = empty((max(max(clusters, (R // 256) * (D // 256)) * 65536, (V // 256) * R * 2),), torch.float32)
    xc = empty((R, D), torch.bfloat16)
    count = empty((4,), torch.int32)
    rows = empty((tokens,), torch.int32)
    links = empty((tokens,), torch.int32)
    heads = empty((V,), torch.int32)
    inverse = empty((tokens,), torch.float32)
    coef = empty((tokens,), torch.float32)
    losses = empty((tokens,), torch.float32)
    loss = empty((), torch.float32)

    lib.run_compact(target, ignore, tokens, V, count, rows, heads)
    previous = -1
    for after in range(chunks - 1, -1, -1):
        lib.run_between(x, xc, part, dx, count, rows, inverse, previous, after, R, D, V, clusters)
        lib.run_logits(xc, weight, probs, part, count, after, R, D, V, clusters)
        lib.run_rows(part, probs, xc, weight, target, count, rows, heads, links, inverse, coef, losses, after, R, D, V)
        if after > 0:
            # The upstream pointer is not read before the last chunk.
            lib.run_grads(probs, weight, xc, dw, part, count, losses, after, R, D, V, clusters)
        previous = after
    lib.run_mean(losses, count, loss)
    return loss, (probs, dw, dx, part, xc, count, rows, links, heads, inverse, coef)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, ignore):
        loss, state = _forward(x, weight, target, ignore)
        ctx.save_for_backward(x, weight, target)
        ctx.ignore = ignore
        ctx.state = state
        return loss

    @staticmethod
    def backward(ctx, upstream):
        x, weight, target = ctx.saved_tensors
        state, ctx.state = ctx.state, None
        if state is None:  # a second backward pass: the first one used up the partial sums
            state = _forward(x, weight, target, ctx.ignore)[1]
        probs, dw, dx, part, xc, count, rows, links, heads, inverse, coef = state
        tokens, D, V, R, clusters = _sizes(x, weight)
        upstream = upstream.to(torch.float32).contiguous()
        lib.run_grads(probs, weight, xc, dw, part, count, upstream, 0, R, D, V, clusters)
        lib.run_between(x, xc, part, dx, count, rows, inverse, 0, -1, R, D, V, clusters)
        lib.run_finish(x, weight, target, ctx.ignore, dx, dw, count, heads, links, coef, upstream, tokens, D)
        return dx, dw, None, None


def custom_kernel(data):
    x, weight, target, ignore_index = data
    return _LinearCrossEntropy.apply(x, weight, target, int(ignore_index))
