"""Linear head + cross entropy, forward and backward, as three wgmma products and little else.

Limit attacked: tensor-core time (3 x 2*N*D*V flops). No pass over the logits or over dW remains.

Layout
  * Tokens with a label are compacted on the device and cut into chunks of at most 2048 rows.
  * Logits kernel: E = exp(bf16(logit) - shift), stored as [V/64][rows][64], with the target taken
    out, and (shift, sum) for each row and tile. The shift is 0 unless a tile's maximum is extreme;
    the row kernel then brings that row to one common shift, so every input range is handled.
  * Row kernel: loss, normaliser, and Hs = hidden * normaliser (columns permuted, so that a thread's
    accumulators are 16 contiguous bytes of dW).
  * Gradient kernel: dH = E W and dW += E^T Hs in one persistent launch. The last chunk's launch runs
    in backward and applies the upstream number in its epilogue.
  * Finish kernel: the target terms, in float32, their coefficient rounded as the reference does.
  Products: clusters of 2, 128x256x64 tiles, 4 TMA stages, B multicast. A finished tile is packed into
  64 registers, and its epilogue runs under the next tile's products.
"""

import torch
from warplog_cuda import build

SOURCE = r"""
#include <cuda_bf16.h>
#include <math.h>
#include <warplog_hopper.cuh>

constexpr int HL_V = 128256;
constexpr int HL_D = 2048;
constexpr int HL_VT = HL_V / 256;   // 501 tiles
constexpr int HL_VB = HL_V / 64;    // 2004 blocks
constexpr uint32_t HL_STAGE = 49152u;
constexpr uint32_t HL_FULL = 4u * HL_STAGE;
constexpr uint32_t HL_EMPTY = HL_FULL + 32u;
constexpr int HL_SMEM = 4 * 49152 + 1024 + 64;
constexpr unsigned HL_ALL = 0xffffffffu;

// ---------------------------------------------------------------- small helpers

__device__ __forceinline__ uint32_t hl_pack(float lo, float hi) {
    uint32_t r;
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
__device__ __forceinline__ float hl_lo(uint32_t v) { return __uint_as_float(v << 16); }
__device__ __forceinline__ float hl_hi(uint32_t v) { return __uint_as_float(v & 0xffff0000u); }
__device__ __forceinline__ uint32_t hl_scale2(uint32_t v, float f) {
    return hl_pack(hl_lo(v) * f, hl_hi(v) * f);
}
__device__ __forceinline__ uint32_t hl_max2(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("max.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
__device__ __forceinline__ float hl_exp(float x) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x * 1.4426950408889634f));
    return r;
}
__device__ __forceinline__ void hl_store(uint4* p, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(p), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
__device__ __forceinline__ void hl_load(const uint4* p, uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(p) : "memory");
}
__device__ __forceinline__ void hl_exchange(uint32_t& x, uint32_t& y, bool upper, int distance) {
    const uint32_t got = __shfl_xor_sync(HL_ALL, upper ? x : y, distance);
    x = upper ? got : x;
    y = upper ? y : got;
}
// 4x4 transposition of words among the four lanes of a row.
__device__ __forceinline__ void hl_transpose(uint32_t (&r)[4], int q) {
    hl_exchange(r[0], r[1], (q & 1) != 0, 1);
    hl_exchange(r[2], r[3], (q & 1) != 0, 1);
    hl_exchange(r[0], r[2], (q & 2) != 0, 2);
    hl_exchange(r[1], r[3], (q & 2) != 0, 2);
}

// ---------------------------------------------------------------- the ring

__device__ __forceinline__ uint32_t hl_setup() {
    extern __shared__ unsigned char hl_smem[];
    const uint32_t base = (smem_address(hl_smem) + 1023u) & ~1023u;
    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t s = 0; s < 4u; ++s) {
            mbarrier_init(base + HL_FULL + 8u * s, 1);
            mbarrier_init(base + HL_EMPTY + 8u * s, 16);
        }
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();
    cluster_sync();
    return base;
}

// A stage is two boxes of A (this block's own) and four of B (two from each block). Boxes are 64x64.
__device__ __forceinline__ void hl_fill(uint32_t base, uint32_t& it, int rank,
                                        const CUtensorMap& ma, int ax, int ay0, int ay1,
                                        const CUtensorMap& mb, int bx0, int by0, int bx1, int by1) {
    const uint32_t s = it & 3u;
    mbarrier_wait(base + HL_EMPTY + 8u * s, (int)(((it >> 2) & 1u) ^ 1u));
    const uint32_t full = base + HL_FULL + 8u * s;
    const uint32_t tile = base + s * HL_STAGE;
    const uint32_t right = tile + 16384u + (uint32_t)rank * 16384u;
    mbarrier_arrive_expect(full, (int)HL_STAGE);
    tma_load_multicast(right, mb, full, (uint16_t)3, bx0, by0);
    tma_load_multicast(right + 8192u, mb, full, (uint16_t)3, bx1, by1);
    tma_load(tile, ma, full, ax, ay0);
    tma_load(tile + 8192u, ma, full, ax, ay1);
    ++it;
}

struct HlRing {
    uint32_t base, mine, remote, lane, it;
};

__device__ __forceinline__ HlRing hl_ring(uint32_t base, int wg) {
    HlRing r;
    r.base = base;
    r.mine = (uint32_t)wg * 8192u;
    r.lane = threadIdx.x & 31u;
    r.remote = cluster_address(base + HL_EMPTY, r.lane & 1u);
    r.it = 0u;
    return r;
}

// Frees stage it - 1: lanes 0 and 1 each tell one block of the cluster.
__device__ __forceinline__ void hl_release(const HlRing& r) {
    const uint32_t bar = r.remote + 8u * ((r.it - 1u) & 3u);
    asm volatile("{\n"
                 ".reg .pred p;\n"
                 "setp.lt.u32 p, %1, 2;\n"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n"
                 "}\n"
                 :: "r"(bar), "r"(r.lane) : "memory");
}

template <bool TRA, bool TRB, bool OPENING>
__device__ __forceinline__ void hl_step(float (&acc)[128], HlRing& r) {
    const uint32_t s = r.it & 3u;
    const uint32_t tile = (r.base & 0x3ffffu) + s * HL_STAGE;
    const uint64_t a = wgmma_descriptor(tile + r.mine, TRA ? 8192u : 16u);
    const uint64_t b = wgmma_descriptor(tile + 16384u, TRB ? 8192u : 16u);
    mbarrier_wait(r.base + HL_FULL + 8u * s, (int)((r.it >> 2) & 1u));
    wgmma_fence();
#pragma unroll
    for (int kk = 0; kk < 4; ++kk) {
        const uint64_t da = a + (uint64_t)(kk * (TRA ? 128 : 2));
        const uint64_t db = b + (uint64_t)(kk * (TRB ? 128 : 2));
        wgmma<256, __nv_bfloat16, TRB, TRA>(acc, da, db, (OPENING && kk == 0) ? 0 : 1);
    }
    wgmma_commit();
    if (!OPENING) {
        wgmma_wait<1>();
        hl_release(r);
    }
    ++r.it;
}

__device__ __forceinline__ void hl_drain(float (&acc)[128], HlRing& r) {
    wgmma_wait<0>();
    fence_registers(acc);
    hl_release(r);
}

// ---------------------------------------------------------------- logits
// pk[8j + 4h + a] holds row (+ 8h), columns 32j + 8a + 2q and the next one.

struct HlSoft {
    int row, vt;
    int label[2];
    float shift[2], sum[2];
};

__device__ __forceinline__ void hl_prepare(uint32_t (&pk)[64], HlSoft& z, float* target, int q) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const int rel = z.label[h] - z.vt * 256;
        if ((unsigned)rel < 256u && ((rel >> 1) & 3) == q) {
            const int chosen = rel >> 3;
            const bool odd = (rel & 1) != 0;
            const uint32_t keep = odd ? 0x0000ffffu : 0xffff0000u;
            const uint32_t minus_inf = odd ? 0xff800000u : 0x0000ff80u;
            uint32_t found = 0u;
#pragma unroll
            for (int w = 0; w < 32; ++w) {
                const uint32_t v = pk[8 * (w >> 2) + 4 * h + (w & 3)];
                const uint32_t masked = (v & keep) | minus_inf;
                const bool hit = w == chosen;
                found = hit ? v : found;
                pk[8 * (w >> 2) + 4 * h + (w & 3)] = hit ? masked : v;
            }
            target[z.row + 8 * h] = odd ? hl_hi(found) : hl_lo(found);
        }
        __syncwarp();
        uint32_t m2 = pk[4 * h];
#pragma unroll
        for (int w = 1; w < 32; ++w) m2 = hl_max2(m2, pk[8 * (w >> 2) + 4 * h + (w & 3)]);
        float m = fmaxf(hl_lo(m2), hl_hi(m2));
        m = fmaxf(m, __shfl_xor_sync(HL_ALL, m, 1));
        m = fmaxf(m, __shfl_xor_sync(HL_ALL, m, 2));
        m = fabsf(m) <= 40.0f ? 0.0f : m;
        z.shift[h] = z.label[h] < 0 ? __uint_as_float(0x7f800000u) : m;   // padding rows become zeros
        z.sum[h] = 0.0f;
    }
}

template <int PIECE>
__device__ __forceinline__ void hl_emit(uint32_t (&pk)[64], HlSoft& z, uint4* e, int rows, int q) {
    uint4* out = e + (uint32_t)(((z.vt * 4 + PIECE) * rows + z.row) * 8 + q);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int jj = 0; jj < 2; ++jj) {
            uint32_t r[4];
#pragma unroll
            for (int a = 0; a < 4; ++a) {
                const uint32_t v = pk[8 * (2 * PIECE + jj) + 4 * h + a];
                const float x = hl_exp(hl_lo(v) - z.shift[h]);
                const float y = hl_exp(hl_hi(v) - z.shift[h]);
                z.sum[h] += x + y;
                r[a] = hl_pack(x, y);
            }
            hl_transpose(r, q);
            hl_store(out + 64 * h + 4 * jj, r[0], r[1], r[2], r[3]);
        }
    }
}

__device__ __forceinline__ void hl_sums(HlSoft& z, float2* stats, int rows, int q) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        float s = z.sum[h];
        s += __shfl_xor_sync(HL_ALL, s, 1);
        s += __shfl_xor_sync(HL_ALL, s, 2);
        if (q == 0) stats[z.vt * rows + z.row + 8 * h] = make_float2(z.shift[h], s);
    }
    __syncwarp();
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
hl_logits_kernel(const __grid_constant__ CUtensorMap map_h, const __grid_constant__ CUtensorMap map_w,
                 uint4* e, float2* stats, float* target, const int* lab, const int* count,
                 int first, int rows) {
    const uint32_t base = hl_setup();
    const int role = __shfl_sync(HL_ALL, (int)(threadIdx.x >> 7), 0);
    const int rank = (int)(blockIdx.x & 1u);
    const int cid = (int)(blockIdx.x >> 1);
    const int clusters = (int)(gridDim.x >> 1);
    const int valid = min(max(count[0] - first, 0), rows);
    const int mtiles = max(1, (valid + 255) >> 8);
    const int tiles = mtiles * HL_VT;

    if (role == 0) {
        setmaxnreg_dec<40>();
        if (threadIdx.x == 0) {
            uint32_t it = 0u;
#pragma unroll 1
            for (int t = cid; t < tiles; t += clusters) {
                const int vt = t / mtiles;
                const int m = (t - vt * mtiles) * 256 + rank * 128;
                const int n = vt * 256 + rank * 128;
#pragma unroll 1
                for (int k = 0; k < HL_D; k += 64)
                    hl_fill(base, it, rank, map_h, k, m, m + 64, map_w, k, n, k, n + 64);
            }
        }
        __syncwarp();
        cluster_sync();
    } else {
        setmaxnreg_inc<232>();
        const int wg = role - 1;
        HlRing ring = hl_ring(base, wg);
        const int q = (int)(threadIdx.x & 3u);
        const int myrow = rank * 128 + wg * 64 + (int)((threadIdx.x >> 5) & 3u) * 16 + (int)(ring.lane >> 2);
        float acc[128];
        uint32_t pk[64];
#pragma unroll
        for (int i = 0; i < 128; ++i) acc[i] = 0.0f;
#pragma unroll
        for (int i = 0; i < 64; ++i) pk[i] = 0u;
        HlSoft z;
        z.row = 0;
        z.vt = 0;
        z.label[0] = z.label[1] = -1;
        z.shift[0] = z.shift[1] = 0.0f;
        z.sum[0] = z.sum[1] = 0.0f;
        bool have = false;

#pragma unroll 1
        for (int t = cid; t < tiles; t += clusters) {
            if (wg == 1) bar_sync(1, 256);     // the second group runs one step behind the first
            hl_step<false, false, true>(acc, ring);
            hl_step<false, false, false>(acc, ring);
            if (wg == 0) bar_arrive(1, 256);
            if (have) hl_prepare(pk, z, target, q);
            hl_step<false, false, false>(acc, ring);
            if (have) hl_emit<0>(pk, z, e, rows, q);
            hl_step<false, false, false>(acc, ring);
            if (have) hl_emit<1>(pk, z, e, rows, q);
            hl_step<false, false, false>(acc, ring);
            if (have) hl_emit<2>(pk, z, e, rows, q);
            hl_step<false, false, false>(acc, ring);
            if (have) {
                hl_emit<3>(pk, z, e, rows, q);
                hl_sums(z, stats, rows, q);
            }
            z.vt = t / mtiles;
            z.row = (t - z.vt * mtiles) * 256 + myrow;
            z.label[0] = lab[z.row];
            z.label[1] = lab[z.row + 8];
#pragma unroll 1
            for (int k = 6; k < HL_D / 64; ++k) hl_step<false, false, false>(acc, ring);
            hl_drain(acc, ring);
#pragma unroll
            for (int i = 0; i < 64; ++i) {
                const int from = 16 * (i >> 3) + 4 * (i & 3) + 2 * ((i >> 2) & 1);
                pk[i] = hl_pack(acc[from], acc[from + 1]);
            }
            have = true;
        }
        if (have) {
            hl_prepare(pk, z, target, q);
            hl_emit<0>(pk, z, e, rows, q);
            hl_emit<1>(pk, z, e, rows, q);
            hl_emit<2>(pk, z, e, rows, q);
            hl_emit<3>(pk, z, e, rows, q);
            hl_sums(z, stats, rows, q);
        }
        __syncwarp();
        cluster_sync();
    }
}

// ---------------------------------------------------------------- gradients
// For dW, Hs's columns are permuted, so pk[8j + 4h ..+3] is row (+ 8h), columns 32j + 8q ..+7.

template <int PIECE>
__device__ __forceinline__ void hl_put(uint32_t (&pk)[64], uint4* out) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int jj = 0; jj < 2; ++jj) {
            const int j = 2 * PIECE + jj;
            const int i = 8 * j + 4 * h;
            hl_store(out + 2048 * h + 4 * j, pk[i], pk[i + 1], pk[i + 2], pk[i + 3]);
        }
    }
}

template <int PIECE>
__device__ __forceinline__ void hl_get(uint32_t (&pk)[64], const uint4* in) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int jj = 0; jj < 2; ++jj) {
            const int j = 2 * PIECE + jj;
            const int i = 8 * j + 4 * h;
            hl_load(in + 2048 * h + 4 * j, pk[i], pk[i + 1], pk[i + 2], pk[i + 3]);
        }
    }
}

// The first `head` dW tiles go to the `spare` clusters that have no dH tile; the rest go to all.
__device__ __forceinline__ int hl_next(int t, int head, int spare, int cid, int clusters) {
    if (t >= head) return t + clusters;
    return t + spare < head ? t + spare : head + cid;
}

template <bool ADDING>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
hl_grad_kernel(const __grid_constant__ CUtensorMap map_e, const __grid_constant__ CUtensorMap map_w,
               const __grid_constant__ CUtensorMap map_h, uint4* parts, uint4* dw, const int* count,
               const float* upstream, int first, int rows, int padded, int cut, int want_h, int wtiles,
               int last) {
    const uint32_t base = hl_setup();
    const int role = __shfl_sync(HL_ALL, (int)(threadIdx.x >> 7), 0);
    const int rank = (int)(blockIdx.x & 1u);
    const int cid = (int)(blockIdx.x >> 1);
    const int clusters = (int)(gridDim.x >> 1);
    const int total = count[0];
    const int valid = min(max(total - first, 0), rows);
    const int mtiles = max(1, (valid + 255) >> 8);
    const int nk = max(4, (valid + 63) >> 6);
    const int units = want_h ? ((mtiles * 8) << cut) : 0;
    const int spare = max(clusters - units, 0);
    const int head = min(spare * ((HL_VB >> cut) / nk), wtiles);
    const int start = (cid >= units && cid - units < head) ? cid - units : head + cid;

    if (role == 0) {
        setmaxnreg_dec<40>();
        if (threadIdx.x == 0) {
            uint32_t it = 0u;
#pragma unroll 1
            for (int u = cid; u < units; u += clusters) {
                const int part = (u >> 3) / mtiles;
                const int m = ((u >> 3) - part * mtiles) * 256 + rank * 128;
                const int n = (u & 7) * 256 + rank * 128;
                const int k1 = (HL_VB * (part + 1)) >> cut;
#pragma unroll 1
                for (int k = (HL_VB * part) >> cut; k < k1; ++k) {
                    const int y = k * rows + m;
                    hl_fill(base, it, rank, map_e, 0, y, y + 64, map_w, n, 64 * k, n + 64, 64 * k);
                }
            }
#pragma unroll 1
            for (int t = start; t < wtiles; t = hl_next(t, head, spare, cid, clusters)) {
                const int y = ((t >> 3) * 4 + rank * 2) * rows;
                const int n = (t & 7) * 256 + rank * 128;
#pragma unroll 1
                for (int k = 0; k < 64 * nk; k += 64)
                    hl_fill(base, it, rank, map_e, 0, y + k, y + rows + k, map_h, n, k, n + 64, k);
            }
        }
        __syncwarp();
        cluster_sync();
    } else {
        setmaxnreg_inc<232>();
        const int wg = role - 1;
        HlRing ring = hl_ring(base, wg);
        const int q = (int)(threadIdx.x & 3u);
        const int myrow = rank * 128 + wg * 64 + (int)((threadIdx.x >> 5) & 3u) * 16 + (int)(ring.lane >> 2);
        const int corner = myrow * 256 + q;    // in 16-byte units, 256 to a row
        float g = 1.0f;
        if (last) g = total > 0 ? __fdividef(upstream[0], (float)total) : 0.0f;
        float acc[128];
#pragma unroll
        for (int i = 0; i < 128; ++i) acc[i] = 0.0f;

        // dH (not yet normalised) = E W
#pragma unroll 1
        for (int u = cid; u < units; u += clusters) {
            const int part = (u >> 3) / mtiles;
            const int mt = (u >> 3) - part * mtiles;
            const int steps = ((HL_VB * (part + 1)) >> cut) - ((HL_VB * part) >> cut);
            hl_step<false, true, true>(acc, ring);
#pragma unroll 1
            for (int k = 1; k < steps; ++k) hl_step<false, true, false>(acc, ring);
            hl_drain(acc, ring);
            uint4* out = parts + (size_t)(part * padded + first + mt * 256) * 256 + ((u & 7) * 32 + corner);
#pragma unroll
            for (int j = 0; j < 8; ++j) {
#pragma unroll
                for (int h = 0; h < 2; ++h) {
                    uint32_t r[4];
#pragma unroll
                    for (int a = 0; a < 4; ++a)
                        r[a] = hl_pack(acc[16 * j + 4 * a + 2 * h], acc[16 * j + 4 * a + 2 * h + 1]);
                    hl_transpose(r, q);
                    hl_store(out + 2048 * h + 4 * j, r[0], r[1], r[2], r[3]);
                }
            }
        }

        // dW = (dW + E^T Hs) * g. pk first holds the previous result, then this tile's old values.
        uint32_t pk[64];
#pragma unroll
        for (int i = 0; i < 64; ++i) pk[i] = 0u;
        uint32_t before = 0u;
        bool have = false;
#pragma unroll 1
        for (int t = start; t < wtiles; t = hl_next(t, head, spare, cid, clusters)) {
            const uint32_t now = (uint32_t)((t >> 3) * 65536 + (t & 7) * 32 + corner);
            if (wg == 1) bar_sync(1, 256);
            hl_step<true, true, true>(acc, ring);
            if (have) hl_put<0>(pk, dw + before);
            if (ADDING) hl_get<0>(pk, dw + now);
            hl_step<true, true, false>(acc, ring);
            if (wg == 0) bar_arrive(1, 256);
            if (have) hl_put<1>(pk, dw + before);
            if (ADDING) hl_get<1>(pk, dw + now);
            hl_step<true, true, false>(acc, ring);
            if (have) hl_put<2>(pk, dw + before);
            if (ADDING) hl_get<2>(pk, dw + now);
            hl_step<true, true, false>(acc, ring);
            if (have) hl_put<3>(pk, dw + before);
            if (ADDING) hl_get<3>(pk, dw + now);
#pragma unroll 1
            for (int k = 4; k < nk; ++k) hl_step<true, true, false>(acc, ring);
            hl_drain(acc, ring);
            if (ADDING) {
                // Keeps the unpacking of the old values below the main loop.
#pragma unroll
                for (int i = 0; i < 64; ++i) asm volatile("" : "+r"(pk[i]));
            }
#pragma unroll
            for (int i = 0; i < 64; ++i) {
                const int from = 16 * (i >> 3) + 4 * (i & 3) + 2 * ((i >> 2) & 1);
                float x = acc[from], y = acc[from + 1];
                if (ADDING) {
                    x += hl_lo(pk[i]);
                    y += hl_hi(pk[i]);
                }
                pk[i] = hl_pack(x * g, y * g);
            }
            before = now;
            have = true;
        }
        if (have) {
            hl_put<0>(pk, dw + before);
            hl_put<1>(pk, dw + before);
            hl_put<2>(pk, dw + before);
            hl_put<3>(pk, dw + before);
        }
        __syncwarp();
        cluster_sync();
    }
}

// ---------------------------------------------------------------- small kernels

__global__ void __launch_bounds__(1024)
hl_compact_kernel(const long long* __restrict__ labels, int* order, int* lab, int* slot, int* count,
                  int n, int padded) {
    __shared__ int totals[32];
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
    int done = 0;
    for (int begin = 0; begin < n; begin += 1024) {
        const int i = begin + tid;
        const long long l = i < n ? labels[i] : -1LL;
        const bool ok = l >= 0 && l < HL_V;
        const unsigned votes = __ballot_sync(HL_ALL, ok);
        if (lane == 0) totals[warp] = __popc(votes);
        __syncthreads();
        const int v = totals[lane];
        const int ahead = __reduce_add_sync(HL_ALL, lane < warp ? v : 0);
        const int every = __reduce_add_sync(HL_ALL, v);
        const int pos = done + ahead + __popc(votes & ((1u << lane) - 1u));
        if (ok) {
            order[pos] = i;
            lab[pos] = (int)l;
        }
        if (i < n) slot[i] = ok ? pos : -1;
        done += every;
        __syncthreads();
    }
    for (int i = done + tid; i < padded; i += 1024) {
        order[i] = 0;
        lab[i] = -1;
    }
    if (tid == 0) count[0] = done;
}

__global__ void __launch_bounds__(256)
hl_gather_kernel(const uint4* __restrict__ hidden, uint4* __restrict__ hs, const int* __restrict__ order,
                 const int* __restrict__ lab) {
    const int r = blockIdx.x;
    const int source = order[r];
    uint4 v = make_uint4(0u, 0u, 0u, 0u);
    if (lab[r] >= 0) v = hidden[(size_t)source * 256 + threadIdx.x];
    hs[(size_t)r * 256 + threadIdx.x] = v;
}

__global__ void __launch_bounds__(256)
hl_row_kernel(const uint4* __restrict__ hidden, uint32_t* __restrict__ hs, uint4* e,
              const float2* __restrict__ stats, const float* __restrict__ target,
              const int* __restrict__ order, const int* __restrict__ lab, float* __restrict__ scale,
              float* __restrict__ prob, float* __restrict__ losses, int rows) {
    __shared__ float tops[8], sums[8];
    const int r = blockIdx.x, tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
    if (lab[r] < 0) return;    // its row of hs is zero already
    const uint4 x = hidden[(size_t)order[r] * 256 + tid];
    const float t = target[r];
    const float2 a = stats[tid * rows + r];
    float2 b = make_float2(a.x, 0.0f);
    if (tid + 256 < HL_VT) b = stats[(tid + 256) * rows + r];

    float m = fmaxf(a.x, b.x);
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) m = fmaxf(m, __shfl_xor_sync(HL_ALL, m, d));
    if (lane == 0) tops[warp] = m;
    __syncthreads();
#pragma unroll
    for (int w = 0; w < 8; ++w) m = fmaxf(m, tops[w]);

    float s = a.y * expf(a.x - m) + b.y * expf(b.x - m);
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) s += __shfl_xor_sync(HL_ALL, s, d);
    if (lane == 0) sums[warp] = s;
    const int uneven = __syncthreads_or(a.x != m || b.x != m);
    s = 0.0f;
#pragma unroll
    for (int w = 0; w < 8; ++w) s += sums[w];

    const float top = fmaxf(m, t);
    const float others = expf(m - top), own = expf(t - top);
    const float whole = s * others + own;
    const float f = others / whole;
    if (tid == 0) {
        scale[r] = f;
        prob[r] = own / whole;
        losses[r] = (top - t) + logf(whole);
    }
    uint32_t* out = hs + (size_t)r * 1024 + 16 * (tid >> 2) + (tid & 3);
    out[0] = hl_scale2(x.x, f);
    out[4] = hl_scale2(x.y, f);
    out[8] = hl_scale2(x.z, f);
    out[12] = hl_scale2(x.w, f);

    if (uneven) {    // extreme logits: bring the row's tiles to one shift
        for (int i = tid; i < HL_VB * 8; i += 256) {
            const int vb = i >> 3;
            const float used = stats[(vb >> 2) * rows + r].x;
            if (used != m) {
                const float c = expf(used - m);
                uint4* p = e + ((size_t)vb * rows + r) * 8 + (i & 7);
                const uint4 v = *p;
                *p = make_uint4(hl_scale2(v.x, c), hl_scale2(v.y, c), hl_scale2(v.z, c), hl_scale2(v.w, c));
            }
        }
    }
}

__global__ void __launch_bounds__(1024)
hl_mean_kernel(const float* __restrict__ losses, const int* __restrict__ count, float* out) {
    __shared__ double partial[32];
    const int n = count[0], tid = threadIdx.x;
    double s = 0.0;
    for (int i = tid; i < n; i += 1024) s += (double)losses[i];
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) s += __shfl_xor_sync(HL_ALL, s, d);
    if ((tid & 31) == 0) partial[tid >> 5] = s;
    __syncthreads();
    if (tid < 32) {
        s = partial[tid];
#pragma unroll
        for (int d = 16; d > 0; d >>= 1) s += __shfl_xor_sync(HL_ALL, s, d);
        if (tid == 0) out[0] = (float)(s / (double)n);
    }
}

__device__ __forceinline__ void hl_axpy(float (&v)[8], float c, const uint4 x) {
    v[0] = fmaf(c, hl_lo(x.x), v[0]);
    v[1] = fmaf(c, hl_hi(x.x), v[1]);
    v[2] = fmaf(c, hl_lo(x.y), v[2]);
    v[3] = fmaf(c, hl_hi(x.y), v[3]);
    v[4] = fmaf(c, hl_lo(x.z), v[4]);
    v[5] = fmaf(c, hl_hi(x.z), v[5]);
    v[6] = fmaf(c, hl_lo(x.w), v[6]);
    v[7] = fmaf(c, hl_hi(x.w), v[7]);
}
__device__ __forceinline__ uint4 hl_pack8(const float (&v)[8]) {
    return make_uint4(hl_pack(v[0], v[1]), hl_pack(v[2], v[3]), hl_pack(v[4], v[5]), hl_pack(v[6], v[7]));
}
// The target logit's gradient, rounded to bfloat16 as in the reference.
__device__ __forceinline__ float hl_coefficient(float p, float g) {
    return __bfloat162float(__float2bfloat16(fmaf(p, g, -g)));
}

// Block i writes token i's row of dH, and owns the dW row of compact position i if it is the first with its label.
__global__ void __launch_bounds__(256)
hl_finish_kernel(const uint4* __restrict__ hidden, const uint4* __restrict__ weight,
                 const uint4* __restrict__ parts, uint4* dh, uint4* dw, const int* __restrict__ order,
                 const int* __restrict__ lab, const int* __restrict__ slot, const int* __restrict__ count,
                 const float* __restrict__ scale, const float* __restrict__ prob,
                 const float* __restrict__ upstream, int padded, int split, int want_h, int want_w) {
    extern __shared__ unsigned hl_mask[];
    const int i = blockIdx.x, tid = threadIdx.x;
    const int total = count[0];
    const float g = total > 0 ? upstream[0] / (float)total : 0.0f;
    float v[8];

    if (want_h) {
#pragma unroll
        for (int c = 0; c < 8; ++c) v[c] = 0.0f;
        const int pos = slot[i];
        if (pos >= 0) {
            const uint4 w = weight[(size_t)lab[pos] * 256 + tid];
            const float f = scale[pos];
            for (int p = 0; p < split; ++p) hl_axpy(v, f, parts[((size_t)p * padded + pos) * 256 + tid]);
#pragma unroll
            for (int c = 0; c < 8; ++c) v[c] *= g;
            hl_axpy(v, hl_coefficient(prob[pos], g), w);
        }
        dh[(size_t)i * 256 + tid] = hl_pack8(v);
    }

    if (!want_w || i >= total) return;
    const int label = lab[i];
    int earlier = 0, later = 0;
#pragma unroll 4
    for (int begin = 0; begin < padded; begin += 256) {
        const int j = begin + tid;
        const bool hit = lab[j] == label;
        const unsigned votes = __ballot_sync(HL_ALL, hit);
        if ((tid & 31) == 0) hl_mask[j >> 5] = votes;
        earlier |= (int)(hit && j < i);
        later |= (int)(hit && j > i);
    }
    if (__syncthreads_or(earlier)) return;
    const int words = __syncthreads_or(later) ? (padded >> 5) : (i >> 5) + 1;

    uint4* place = dw + (size_t)label * 256 + tid;
    const uint4 old = *place;
#pragma unroll
    for (int c = 0; c < 8; ++c) v[c] = 0.0f;
    for (int w = i >> 5; w < words; ++w) {
        unsigned bits = hl_mask[w];
        while (bits) {
            const int j = w * 32 + __ffs((int)bits) - 1;
            bits &= bits - 1u;
            hl_axpy(v, hl_coefficient(prob[j], g), hidden[(size_t)order[j] * 256 + tid]);
        }
    }
    hl_axpy(v, 1.0f, old);
    *place = hl_pack8(v);
}

// ---------------------------------------------------------------- host

static int hl_blocks() {
    int device = 0, sms = 132;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    return sms < 2 ? 2 : (sms & ~1);
}

static CUtensorMap hl_map(const void* pointer, int64_t columns, int64_t lines) {
    const int64_t sizes[2] = {columns, lines};
    const int64_t box[2] = {64, 64};
    return tensor_map((const __nv_bfloat16*)pointer, sizes, box);
}

extern "C" void run_compact(void* labels, int* order, int* lab, int* slot, int* count, int n, int padded, cudaStream_t stream) {
    hl_compact_kernel<<<1, 1024, 0, stream>>>((const long long*)labels, order, lab, slot, count, n, padded);
}

extern "C" void run_logits(void* hidden, void* weight, void* hs, void* e, float* stats, float* target, int* order, int* lab, int* count, float* scale, float* prob, float* losses, int first, int rows, cudaStream_t stream) {
    cudaFuncSetAttribute(hl_logits_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, HL_SMEM);
    hl_gather_kernel<<<rows, 256, 0, stream>>>((const uint4*)hidden, (uint4*)hs, order + first, lab + first);
    const CUtensorMap map_h = hl_map(hs, HL_D, rows);
    const CUtensorMap map_w = hl_map(weight, HL_D, HL_V);
    const int blocks = hl_blocks();
    hl_logits_kernel<<<blocks, 384, HL_SMEM, stream>>>(map_h, map_w, (uint4*)e, (float2*)stats, target + first,
                                                       lab + first, count, first, rows);
    hl_row_kernel<<<rows, 256, 0, stream>>>((const uint4*)hidden, (uint32_t*)hs, (uint4*)e, (const float2*)stats,
                                            target + first, order + first, lab + first, scale + first,
                                            prob + first, losses + first, rows);
}

extern "C" void run_grad(void* weight, void* hs, void* e, void* parts, void* dw, int* count, float* upstream, int first, int rows, int padded, int cut, int want_h, int want_w, int last, cudaStream_t stream) {
    cudaFuncSetAttribute(hl_grad_kernel<false>, cudaFuncAttributeMaxDynamicSharedMemorySize, HL_SMEM);
    cudaFuncSetAttribute(hl_grad_kernel<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, HL_SMEM);
    const CUtensorMap map_e = hl_map(e, 64, (int64_t)HL_VB * rows);
    const CUtensorMap map_w = hl_map(weight, HL_D, HL_V);
    const CUtensorMap map_h = hl_map(hs, HL_D, rows);
    const int blocks = hl_blocks();
    const int wtiles = want_w ? HL_VT * 8 : 0;
    if (first > 0) {
        hl_grad_kernel<true><<<blocks, 384, HL_SMEM, stream>>>(map_e, map_w, map_h, (uint4*)parts, (uint4*)dw, count,
                                                               upstream, first, rows, padded, cut, want_h, wtiles, last);
    } else {
        hl_grad_kernel<false><<<blocks, 384, HL_SMEM, stream>>>(map_e, map_w, map_h, (uint4*)parts, (uint4*)dw, count,
                                                                upstream, first, rows, padded, cut, want_h, wtiles, last);
    }
}

extern "C" void run_mean(float* losses, int* count, float* out, cudaStream_t stream) {
    hl_mean_kernel<<<1, 1024, 0, stream>>>(losses, count, out);
}

extern "C" void run_finish(void* hidden, void* weight, void* parts, void* dh, void* dw, int* order, int* lab, int* slot, int* count, float* scale, float* prob, float* upstream, int n, int padded, int split, int want_h, int want_w, cudaStream_t stream) {
    hl_finish_kernel<<<n, 256, padded / 8, stream>>>((const uint4*)hidden, (const uint4*)weight, (const uint4*)parts,
                                                     (uint4*)dh, (uint4*)dw, order, lab, slot, count, scale, prob,
                                                     upstream, padded, split, want_h, want_w);
}
"""
lib = build(SOURCE)

VOCAB = 128256
WIDTH = 2048
CHUNK = 2048


def _plan(n):
    """Chunks, rows a chunk (a multiple of 256), and log2 of dH's split along the vocabulary."""
    chunks = (n + CHUNK - 1) // CHUNK
    tiles = ((n + chunks - 1) // chunks + 255) // 256
    cut = (8 // tiles).bit_length() - 1
    return chunks, tiles * 256, cut


def _forward(hidden, labels, weight, need_h, need_w):
    n = labels.numel()
    chunks, rows, cut = _plan(n)
    padded = chunks * rows

    def new(shape, dtype):
        return torch.empty(shape, dtype=dtype, device=hidden.device)

    e = new((VOCAB // 64 * rows, 64), torch.bfloat16)
    dw = new((VOCAB, WIDTH) if need_w else (8,), torch.bfloat16)
    parts = new((padded << cut, WIDTH) if need_h else (8,), torch.bfloat16)
    hs = new((rows, WIDTH), torch.bfloat16)
    stats = new((VOCAB // 256, rows, 2), torch.float32)
    order = new((padded,), torch.int32)
    lab = new((padded,), torch.int32)
    slot = new((n,), torch.int32)
    count = new((1,), torch.int32)
    target = new((padded,), torch.float32)
    scale = new((padded,), torch.float32)
    prob = new((padded,), torch.float32)
    losses = new((padded,), torch.float32)
    loss = new((), torch.float32)

    lib.run_compact(labels, order, lab, slot, count, n, padded)
    for chunk in range(chunks):
        first = chunk * rows
        lib.run_logits(hidden, weight, hs, e, stats, target, order, lab, count, scale, prob, losses, first, rows)
        if chunk + 1 < chunks and (need_h or need_w):
            # The upstream pointer is not read before the last chunk.
            lib.run_grad(weight, hs, e, parts, dw, count, scale, first, rows, padded, cut, int(need_h), int(need_w), 0)
    lib.run_mean(losses, count, loss)
    return loss, (order, lab, slot, count, scale, prob, e, hs, parts, dw)


class HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, labels, weight):
        ctx.need_h = bool(ctx.needs_input_grad[0])
        ctx.need_w = bool(ctx.needs_input_grad[2])
        ctx.spent = False
        loss, state = _forward(hidden, labels, weight, ctx.need_h, ctx.need_w)
        ctx.save_for_backward(hidden, labels, weight, *state)
        return loss

    @staticmethod
    def backward(ctx, upstream):
        hidden, labels, weight, *state = ctx.saved_tensors
        need_h, need_w = ctx.need_h, ctx.need_w
        if ctx.spent and need_w:
            # A second backward through a retained graph: the first gave its dW buffer away.
            state = _forward(hidden, labels, weight, need_h, need_w)[1]
        ctx.spent = True
        order, lab, slot, count, scale, prob, e, hs, parts, dw = state

        n = labels.numel()
        chunks, rows, cut = _plan(n)
        padded = chunks * rows
        upstream = upstream.to(torch.float32).reshape(1).contiguous()
        dh = torch.empty(hidden.shape if need_h else (8,), dtype=hidden.dtype, device=hidden.device)

        lib.run_grad(weight, hs, e, parts, dw, count, upstream, padded - rows, rows, padded, cut, int(need_h), int(need_w), 1)
        lib.run_finish(hidden, weight, parts, dh, dw, order, lab, slot, count, scale, prob, upstream, n, padded, 1 << cut, int(need_h), int(need_w))
        return (dh if need_h else None), None, (dw if need_w else None)


def custom_kernel(data):
    hidden, labels, head_weight = data
    hidden, labels, head_weight = hidden.contiguous(), labels.contiguous(), head_weight.contiguous()
    if torch.is_grad_enabled() and (hidden.requires_grad or head_weight.requires_grad):
        return HeadLoss.apply(hidden, labels, head_weight)
    return _forward(hidden, labels, head_weight, False, False)[0]
