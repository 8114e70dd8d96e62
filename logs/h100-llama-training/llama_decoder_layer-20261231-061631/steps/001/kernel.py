"""Llama decoder layer, forward and backward, for H100.

Limit attacked: the DRAM traffic of the elementwise work around the products.

Layout: activations are row-major [batch * tokens, features], in bfloat16.
  * gate/up + SwiGLU, and (dy @ Wd) + SwiGLU backward, are one persistent wgmma kernel each:
    128x256x64 tiles, 4 TMA stages, clusters of two that multicast the weights. A finished tile is
    packed to bf16 in registers, and its epilogue runs in slices under the next tile's main loop.
  * RMSNorm (with the residual), its backward, and RoPE are single passes that round as the reference.
  * The plain products and attention are library calls.
Saved for backward: q, k, v, the attention output, the middle residual, gate, up and row statistics.
"""

import torch
import torch.nn.functional as F
from warplog_cuda import build

SOURCE = r"""
#include <cuda_bf16.h>
#include <warplog_hopper.cuh>

// ---------------------------------------------------------------- packed bf16 helpers

struct LlVec { uint32_t w[4]; };

__device__ __forceinline__ LlVec ll_load(const uint4* p) {
    const uint4 t = *p;
    LlVec v;
    v.w[0] = t.x; v.w[1] = t.y; v.w[2] = t.z; v.w[3] = t.w;
    return v;
}
__device__ __forceinline__ LlVec ll_load_ahead(const uint4* p) {
    LlVec v;
    asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3])
                 : "l"(__cvta_generic_to_global(p))
                 : "memory");
    return v;
}
__device__ __forceinline__ LlVec ll_zero() {
    LlVec v;
    v.w[0] = 0u; v.w[1] = 0u; v.w[2] = 0u; v.w[3] = 0u;
    return v;
}
__device__ __forceinline__ void ll_store(uint4* p, const LlVec& v) {
    *p = make_uint4(v.w[0], v.w[1], v.w[2], v.w[3]);
}
__device__ __forceinline__ void ll_store_stream(uint4* p, const LlVec& v) {
    __stcs(p, make_uint4(v.w[0], v.w[1], v.w[2], v.w[3]));
}
__device__ __forceinline__ float ll_lo(uint32_t v) { return __uint_as_float(v << 16); }
__device__ __forceinline__ float ll_hi(uint32_t v) { return __uint_as_float(v & 0xffff0000u); }
__device__ __forceinline__ uint32_t ll_pack(float lo, float hi) {
    uint32_t r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
__device__ __forceinline__ uint32_t ll_mul(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
__device__ __forceinline__ uint32_t ll_add(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
__device__ __forceinline__ uint32_t ll_neg(uint32_t a) { return a ^ 0x80008000u; }
__device__ __forceinline__ float ll_sigmoid(float x) {
    float e, r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(x * -1.4426950408889634f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(1.0f + e));
    return r;
}
__device__ __forceinline__ float ll_warp_sum(float v) {
    #pragma unroll
    for (int o = 16; o > 0; o >>= 1) v += __shfl_xor_sync(0xffffffffu, v, o);
    return v;
}

// ---------------------------------------------------------------- products fused with SwiGLU

constexpr uint32_t LL_STAGE = 49152u;  // 16 KiB of A, then 32 KiB of B
constexpr int LL_SMEM = 4 * 49152 + 1024 + 128;

__device__ __forceinline__ void ll_exchange(uint32_t& a, uint32_t& b, bool upper, int mask) {
    const uint32_t got = __shfl_xor_sync(0xffffffffu, upper ? a : b, mask);
    a = upper ? got : a;
    b = upper ? b : got;
}
// 4x4 transpose in a quad: afterwards lane q holds all eight columns of block q.
__device__ __forceinline__ void ll_transpose(LlVec& v, int lane) {
    const bool odd = (lane & 1) != 0, high = (lane & 2) != 0;
    ll_exchange(v.w[0], v.w[1], odd, 1);
    ll_exchange(v.w[2], v.w[3], odd, 1);
    ll_exchange(v.w[0], v.w[2], high, 2);
    ll_exchange(v.w[1], v.w[3], high, 2);
}
// A predicated arrival on a barrier of either block of the cluster.
__device__ __forceinline__ void ll_release(uint32_t bar, bool on) {
    asm volatile("{\n"
                 ".reg .pred ll_p;\n"
                 "setp.ne.b32 ll_p, %1, 0;\n"
                 "@ll_p mbarrier.arrive.shared::cluster.b64 _, [%0];\n"
                 "}\n"
                 :
                 : "r"(bar), "r"((int)on)
                 : "memory");
}

template <int NT>
__device__ __forceinline__ void ll_decode(int t, int pairs, int& m, int& n) {
    const int first = t / (8 * NT) * 8;
    const int height = min(pairs - first, 8);
    const int within = t % (8 * NT);
    n = within / height;
    m = first + within - n * height;
}

// One slice of the pending tile: eight columns of one row for each thread. The queue then moves up.
template <bool BWD>
__device__ __forceinline__ void ll_slice(uint32_t (&p)[64], const LlVec& gv, const LlVec& uv, uint32_t off,
                                         bool ok, int lane, uint4* o0, uint4* o1, uint4* o2) {
    LlVec a;
    #pragma unroll
    for (int i = 0; i < 4; ++i) a.w[i] = p[i];
    ll_transpose(a, lane);
    if constexpr (BWD) {
        LlVec dg, du, h;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float g0 = ll_lo(gv.w[i]), g1 = ll_hi(gv.w[i]);
            const float s0 = ll_sigmoid(g0), s1 = ll_sigmoid(g1);
            const uint32_t act = ll_pack(g0 * s0, g1 * s1);
            const uint32_t da = ll_mul(a.w[i], uv.w[i]);
            h.w[i] = ll_mul(act, uv.w[i]);
            du.w[i] = ll_mul(a.w[i], act);
            dg.w[i] = ll_pack(ll_lo(da) * s0 * (1.0f + g0 * (1.0f - s0)),
                              ll_hi(da) * s1 * (1.0f + g1 * (1.0f - s1)));
        }
        if (ok) {
            ll_store_stream(o0 + off, dg);
            ll_store_stream(o1 + off, du);
            ll_store_stream(o2 + off, h);
        }
        #pragma unroll
        for (int i = 0; i < 60; ++i) p[i] = p[i + 4];
    } else {
        LlVec b, h;
        #pragma unroll
        for (int i = 0; i < 4; ++i) b.w[i] = p[4 + i];
        ll_transpose(b, lane);
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float g0 = ll_lo(a.w[i]), g1 = ll_hi(a.w[i]);
            h.w[i] = ll_mul(ll_pack(g0 * ll_sigmoid(g0), g1 * ll_sigmoid(g1)), b.w[i]);
        }
        if (ok) {
            ll_store_stream(o0 + off, a);
            ll_store_stream(o1 + off, b);
            ll_store_stream(o2 + off, h);
        }
        #pragma unroll
        for (int i = 0; i < 56; ++i) p[i] = p[i + 8];
    }
    __syncwarp();
}

// Forward:  A = normed input, B = 128 gate rows and 128 up rows; writes gate, up, h.
// Backward: A = dy, B = 256 columns of the down weight; reads gate, up; writes dgate, dup, h.
template <bool BWD>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
ll_swiglu_kernel(const __grid_constant__ CUtensorMap ma, const __grid_constant__ CUtensorMap mb0,
                 const __grid_constant__ CUtensorMap mb1, const uint4* gin, const uint4* uin,
                 uint4* o0, uint4* o1, uint4* o2, int rows, int pairs) {
    constexpr int NT = BWD ? 32 : 64;     // tiles across the 8192 columns
    constexpr int SLICES = BWD ? 16 : 8;  // epilogue slices of a tile
    constexpr int GROUPS = SLICES / 2;    // groups of 32 columns
    constexpr int STEPS = 32 / SLICES;    // k steps for each slice

    extern __shared__ __align__(1024) unsigned char ll_shared[];
    const uint32_t base = (smem_address(ll_shared) + 1023u) & ~1023u;
    const uint32_t full = base + 4u * LL_STAGE;
    const uint32_t empty = full + 32u;
    const int cta = (int)(blockIdx.x & 1u);
    const int tiles = pairs * NT;
    const int start = (int)(blockIdx.x >> 1);
    const int hop = (int)(gridDim.x >> 1);

    if (threadIdx.x == 0) {
        #pragma unroll
        for (uint32_t s = 0; s < 4u; ++s) {
            mbarrier_init(full + 8u * s, 1);
            mbarrier_init(empty + 8u * s, 16);
        }
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();
    cluster_sync();

    const int role = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
    if (role == 0) {
        setmaxnreg_dec<24>();
        if (threadIdx.x == 0) {
            #pragma unroll 1
            for (int t = start; t < tiles; t += hop) {
                int m, n;
                ll_decode<NT>(t, pairs, m, n);
                const int row = (2 * m + cta) * 128;
                const int col = BWD ? n * 256 + cta * 128 : n * 128;
                // 32 steps are 8 laps of the ring, so the parity restarts with each tile.
                #pragma unroll 1
                for (int k = 0; k < 32; ++k) {
                    const uint32_t s = (uint32_t)(k & 3);
                    const uint32_t bar = full + 8u * s;
                    const uint32_t to_a = base + s * LL_STAGE;
                    const uint32_t to_b = to_a + 16384u + (uint32_t)cta * 16384u;
                    const int at = k * 64;
                    mbarrier_wait(empty + 8u * s, ((k >> 2) & 1) ^ 1);
                    mbarrier_arrive_expect(bar, 49152);
                    tma_load(to_a, ma, bar, at, row);
                    if constexpr (BWD) {
                        tma_load_multicast(to_b, mb0, bar, (uint16_t)3, col, at);
                        tma_load_multicast(to_b + 8192u, mb0, bar, (uint16_t)3, col + 64, at);
                    } else {
                        if (cta == 0) {
                            tma_load_multicast(to_b, mb0, bar, (uint16_t)3, at, col);
                        } else {
                            tma_load_multicast(to_b, mb1, bar, (uint16_t)3, at, col);
                        }
                    }
                }
            }
        }
        __syncwarp();
        cluster_sync();
    } else {
        setmaxnreg_inc<240>();
        const int lane = (int)(threadIdx.x & 31u);
        const uint32_t remote = cluster_address(empty, (uint32_t)(lane & 1));
        const uint32_t first_a = base + (uint32_t)(role - 1) * 8192u;
        const uint32_t first_b = base + 16384u;
        const uint64_t desc_a = wgmma_descriptor(first_a);
        const uint64_t desc_b = wgmma_descriptor(first_b, BWD ? 8192u : 16u);

        float acc[128];
        uint32_t p[64];
        #pragma unroll
        for (int i = 0; i < 128; ++i) acc[i] = 0.0f;
        #pragma unroll
        for (int i = 0; i < 64; ++i) p[i] = 0u;
        fence_registers(acc);

        int prow = rows;     // this thread's first row in the pending tile: none yet, so stores are masked
        uint32_t pcol = 0u;  // its first column there, in units of 16 bytes

        #pragma unroll 1
        for (int t = start; t < tiles; t += hop) {
            #pragma unroll 1
            for (int c = 0; c < SLICES; ++c) {
                const int row = prow + (c / GROUPS) * 8;
                const uint32_t off = (uint32_t)min(row, rows - 1) * 1024u + pcol + (uint32_t)(c % GROUPS) * 4u;
                LlVec gv = ll_zero(), uv = ll_zero();
                if constexpr (BWD) {
                    gv = ll_load_ahead(gin + off);
                    uv = ll_load_ahead(uin + off);
                }
                #pragma unroll
                for (int j = 0; j < STEPS; ++j) {
                    const int k = c * STEPS + j;
                    const uint32_t s = (uint32_t)(k & 3);
                    const uint64_t stage_a = desc_a + (uint64_t)(s * 3072u);
                    const uint64_t stage_b = desc_b + (uint64_t)(s * 3072u);
                    mbarrier_wait(full + 8u * s, (k >> 2) & 1);
                    wgmma_fence();
                    #pragma unroll
                    for (int kk = 0; kk < 4; ++kk) {
                        uint64_t da = stage_a + (uint64_t)(kk * 2);
                        uint64_t db = stage_b + (uint64_t)(kk * (BWD ? 128 : 2));
                        wgmma<256, __nv_bfloat16, BWD>(acc, da, db, (j > 0 || kk > 0 || c > 0) ? 1 : 0);
                    }
                    wgmma_commit();
                    wgmma_wait<1>();
                    ll_release(remote + 8u * ((s + 3u) & 3u), lane < 2 && k > 0);
                }
                ll_slice<BWD>(p, gv, uv, off, row < rows, lane, o0, o1, o2);
            }

            int m, n;
            ll_decode<NT>(t, pairs, m, n);
            prow = (2 * m + cta) * 128 + ((int)(threadIdx.x >> 5) - 4) * 16 + (lane >> 2);
            pcol = (uint32_t)(n * GROUPS * 4 + (lane & 3));

            wgmma_wait<0>();
            fence_registers(acc);
            ll_release(remote + 24u, lane < 2);

            #pragma unroll
            for (int c = 0; c < SLICES; ++c) {
                #pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int at = 4 * (4 * (c % GROUPS) + i) + 2 * (c / GROUPS);
                    if constexpr (BWD) {
                        p[4 * c + i] = ll_pack(acc[at], acc[at + 1]);
                    } else {
                        p[8 * c + i] = ll_pack(acc[at], acc[at + 1]);
                        p[8 * c + 4 + i] = ll_pack(acc[64 + at], acc[65 + at]);
                    }
                }
            }
            // Pin the packing here, ahead of the next tile's products.
            #pragma unroll
            for (int i = 0; i < 64; ++i) asm volatile("" : "+r"(p[i]) : : "memory");
        }

        // The last tile's epilogue, with its loads one slice ahead.
        LlVec gnext = ll_zero(), unext = ll_zero();
        if constexpr (BWD) {
            const uint32_t off = (uint32_t)min(prow, rows - 1) * 1024u + pcol;
            gnext = ll_load_ahead(gin + off);
            unext = ll_load_ahead(uin + off);
        }
        #pragma unroll 1
        for (int c = 0; c < SLICES; ++c) {
            const int row = prow + (c / GROUPS) * 8;
            const uint32_t off = (uint32_t)min(row, rows - 1) * 1024u + pcol + (uint32_t)(c % GROUPS) * 4u;
            const LlVec gv = gnext, uv = unext;
            if constexpr (BWD) {
                const int c1 = min(c + 1, SLICES - 1);
                const uint32_t off1 = (uint32_t)min(prow + (c1 / GROUPS) * 8, rows - 1) * 1024u + pcol
                                      + (uint32_t)(c1 % GROUPS) * 4u;
                gnext = ll_load_ahead(gin + off1);
                unext = ll_load_ahead(uin + off1);
            }
            ll_slice<BWD>(p, gv, uv, off, row < rows, lane, o0, o1, o2);
        }
        cluster_sync();
    }
}

static int ll_blocks(int tiles) {
    int device = 0, sms = 132;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    int clusters = sms / 2;
    if (clusters < 1) clusters = 1;
    if (clusters > tiles) clusters = tiles;
    return 2 * clusters;
}

extern "C" void swiglu_forward(void* x, void* wg, void* wu, void* g, void* u, void* h, int rows, cudaStream_t stream) {
    cudaFuncSetAttribute(ll_swiglu_kernel<false>, cudaFuncAttributeMaxDynamicSharedMemorySize, LL_SMEM);
    const int pairs = (rows + 255) / 256;
    const int blocks = ll_blocks(pairs * 64);
    const int64_t a_sizes[2] = {2048, (int64_t)rows};
    const int64_t b_sizes[2] = {2048, 8192};
    const int64_t box[2] = {64, 128};
    const CUtensorMap ma = tensor_map((const __nv_bfloat16*)x, a_sizes, box);
    const CUtensorMap mg = tensor_map((const __nv_bfloat16*)wg, b_sizes, box);
    const CUtensorMap mu = tensor_map((const __nv_bfloat16*)wu, b_sizes, box);
    ll_swiglu_kernel<false><<<blocks, 384, LL_SMEM, stream>>>(
        ma, mg, mu, (const uint4*)nullptr, (const uint4*)nullptr, (uint4*)g, (uint4*)u, (uint4*)h, rows, pairs);
}

extern "C" void swiglu_backward(void* dy, void* wd, void* g, void* u, void* dg, void* du, void* h, int rows, cudaStream_t stream) {
    cudaFuncSetAttribute(ll_swiglu_kernel<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, LL_SMEM);
    const int pairs = (rows + 255) / 256;
    const int blocks = ll_blocks(pairs * 32);
    const int64_t a_sizes[2] = {2048, (int64_t)rows};
    const int64_t b_sizes[2] = {8192, 2048};
    const int64_t a_box[2] = {64, 128};
    const int64_t b_box[2] = {64, 64};
    const CUtensorMap ma = tensor_map((const __nv_bfloat16*)dy, a_sizes, a_box);
    const CUtensorMap mb = tensor_map((const __nv_bfloat16*)wd, b_sizes, b_box);
    ll_swiglu_kernel<true><<<blocks, 384, LL_SMEM, stream>>>(
        ma, mb, mb, (const uint4*)g, (const uint4*)u, (uint4*)dg, (uint4*)du, (uint4*)h, rows, pairs);
}

// ---------------------------------------------------------------- RMSNorm

// A warp for each row. With ADD, y becomes x + y, which is also written to twin and is what is normed.
template <bool ADD>
__global__ void __launch_bounds__(128)
ll_norm_kernel(const uint4* __restrict__ x, uint4* __restrict__ y, uint4* __restrict__ twin,
               const uint4* __restrict__ w, uint4* __restrict__ normed, float* __restrict__ rstd, int rows) {
    const int lane = (int)(threadIdx.x & 31u);
    const int row = (int)(blockIdx.x * 4u + (threadIdx.x >> 5));
    if (row >= rows) return;
    const size_t at = (size_t)row * 256 + lane;
    LlVec v[8];
    #pragma unroll
    for (int j = 0; j < 8; ++j) v[j] = ll_load(x + at + 32 * j);
    if constexpr (ADD) {
        LlVec o[8];
        #pragma unroll
        for (int j = 0; j < 8; ++j) o[j] = ll_load(y + at + 32 * j);
        #pragma unroll
        for (int j = 0; j < 8; ++j) {
            #pragma unroll
            for (int i = 0; i < 4; ++i) v[j].w[i] = ll_add(v[j].w[i], o[j].w[i]);
            ll_store(y + at + 32 * j, v[j]);
            ll_store(twin + at + 32 * j, v[j]);
        }
    }
    float sum0 = 0.0f, sum1 = 0.0f;
    #pragma unroll
    for (int j = 0; j < 8; ++j) {
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float a = ll_lo(v[j].w[i]), b = ll_hi(v[j].w[i]);
            sum0 += a * a;
            sum1 += b * b;
        }
    }
    const float r = rsqrtf(ll_warp_sum(sum0 + sum1) * (1.0f / 2048.0f) + 1e-5f);
    if (lane == 0) rstd[row] = r;
    #pragma unroll
    for (int j = 0; j < 8; ++j) {
        const LlVec wv = ll_load(w + lane + 32 * j);
        LlVec res;
        #pragma unroll
        for (int i = 0; i < 4; ++i)
            res.w[i] = ll_mul(wv.w[i], ll_pack(ll_lo(v[j].w[i]) * r, ll_hi(v[j].w[i]) * r));
        ll_store(normed + at + 32 * j, res);
    }
}

// dx = norm backward + dres. dn is replaced by the recomputed output of the norm.
__global__ void __launch_bounds__(256, 3)
ll_norm_back_kernel(uint4* dn, const uint4* __restrict__ x, const uint4* __restrict__ dres,
                    const uint4* __restrict__ w, const float* __restrict__ rstd, uint4* __restrict__ dx,
                    float* __restrict__ partial, int rows) {
    __shared__ float sums[2][8];
    const int tid = (int)threadIdx.x;
    const int hop = (int)gridDim.x;
    const LlVec wv = ll_load(w + tid);
    float dw[8];
    #pragma unroll
    for (int i = 0; i < 8; ++i) dw[i] = 0.0f;

    int row = (int)blockIdx.x;  // the grid never exceeds the rows
    LlVec next_d = ll_load(dn + (size_t)row * 256 + tid);
    LlVec next_x = ll_load(x + (size_t)row * 256 + tid);
    LlVec next_e = ll_load(dres + (size_t)row * 256 + tid);
    float next_r = rstd[row];
    int side = 0;
    #pragma unroll 1
    for (; row < rows; row += hop) {
        const size_t at = (size_t)row * 256 + tid;
        const LlVec d = next_d, xv = next_x, e = next_e;
        const float r = next_r;
        if (row + hop < rows) {
            const size_t ahead = (size_t)(row + hop) * 256 + tid;
            next_d = ll_load(dn + ahead);
            next_x = ll_load(x + ahead);
            next_e = ll_load(dres + ahead);
            next_r = rstd[row + hop];
        }
        LlVec scaled, normed;
        float dot = 0.0f;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float a = ll_lo(xv.w[i]) * r, b = ll_hi(xv.w[i]) * r;
            const uint32_t unit = ll_pack(a, b);
            normed.w[i] = ll_mul(wv.w[i], unit);
            scaled.w[i] = ll_mul(d.w[i], wv.w[i]);
            dw[2 * i] += ll_lo(d.w[i]) * ll_lo(unit);
            dw[2 * i + 1] += ll_hi(d.w[i]) * ll_hi(unit);
            dot += ll_lo(scaled.w[i]) * a + ll_hi(scaled.w[i]) * b;
        }
        ll_store(dn + at, normed);
        dot = ll_warp_sum(dot);
        if ((tid & 31) == 0) sums[side][tid >> 5] = dot;
        __syncthreads();
        float total = 0.0f;
        #pragma unroll
        for (int i = 0; i < 8; ++i) total += sums[side][i];
        side ^= 1;
        const float mean = total * (1.0f / 2048.0f);
        LlVec res;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float a = ll_lo(xv.w[i]) * r, b = ll_hi(xv.w[i]) * r;
            res.w[i] = ll_add(e.w[i], ll_pack(r * (ll_lo(scaled.w[i]) - a * mean),
                                              r * (ll_hi(scaled.w[i]) - b * mean)));
        }
        ll_store(dx + at, res);
    }
    float4* to = reinterpret_cast<float4*>(partial + (size_t)blockIdx.x * 2048 + tid * 8);
    to[0] = make_float4(dw[0], dw[1], dw[2], dw[3]);
    to[1] = make_float4(dw[4], dw[5], dw[6], dw[7]);
}

__global__ void __launch_bounds__(1024)
ll_reduce_kernel(const float* __restrict__ partial, __nv_bfloat16* __restrict__ out, int parts) {
    __shared__ float cells[32][33];
    const int lane = (int)(threadIdx.x & 31u), wid = (int)(threadIdx.x >> 5);
    float sum = 0.0f;
    #pragma unroll 4
    for (int i = wid; i < parts; i += 32) sum += partial[(size_t)i * 2048 + blockIdx.x * 32 + lane];
    cells[wid][lane] = sum;
    __syncthreads();
    const float total = ll_warp_sum(cells[lane][wid]);
    if (lane == 0) out[blockIdx.x * 32 + wid] = __float2bfloat16(total);
}

extern "C" void norm_forward(void* x, void* w, void* normed, float* rstd, int rows, cudaStream_t stream) {
    ll_norm_kernel<false><<<(rows + 3) / 4, 128, 0, stream>>>(
        (const uint4*)x, (uint4*)nullptr, (uint4*)nullptr, (const uint4*)w, (uint4*)normed, rstd, rows);
}

extern "C" void add_norm_forward(void* x, void* y, void* twin, void* w, void* normed, float* rstd, int rows, cudaStream_t stream) {
    ll_norm_kernel<true><<<(rows + 3) / 4, 128, 0, stream>>>(
        (const uint4*)x, (uint4*)y, (uint4*)twin, (const uint4*)w, (uint4*)normed, rstd, rows);
}

extern "C" void norm_backward(void* dn, void* x, void* dres, void* w, float* rstd, void* dx, float* partial, void* dw, int rows, int parts, cudaStream_t stream) {
    ll_norm_back_kernel<<<parts, 256, 0, stream>>>(
        (uint4*)dn, (const uint4*)x, (const uint4*)dres, (const uint4*)w, rstd, (uint4*)dx, partial, rows);
    ll_reduce_kernel<<<64, 1024, 0, stream>>>(partial, (__nv_bfloat16*)dw, parts);
}

// ---------------------------------------------------------------- RoPE

// A block for each row, four threads for each of the 48 heads. Forward splits the joined row, backward joins it.
template <bool BWD>
__global__ void __launch_bounds__(192)
ll_rope_kernel(uint4* joined, uint4* q, uint4* k, uint4* v, const uint4* __restrict__ cosine,
               const uint4* __restrict__ sine, int tokens) {
    const size_t row = blockIdx.x;
    const int head = (int)(threadIdx.x >> 2), part = (int)(threadIdx.x & 3u);
    uint4* whole = joined + row * 384 + head * 8 + part;
    uint4* apart;
    if (head < 32) apart = q + row * 256 + head * 8 + part;
    else if (head < 40) apart = k + row * 64 + (head - 32) * 8 + part;
    else apart = v + row * 64 + (head - 40) * 8 + part;
    const uint4* from = BWD ? apart : whole;
    uint4* to = BWD ? whole : apart;
    LlVec a = ll_load(from), b = ll_load(from + 4);
    if (head < 40) {
        const int at = (int)(blockIdx.x % (unsigned)tokens) * 8 + part;
        const LlVec c1 = ll_load(cosine + at), c2 = ll_load(cosine + at + 4);
        const LlVec s1 = ll_load(sine + at), s2 = ll_load(sine + at + 4);
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint32_t x1 = a.w[i], x2 = b.w[i];
            if constexpr (BWD) {
                a.w[i] = ll_add(ll_mul(x1, c1.w[i]), ll_mul(x2, s2.w[i]));
                b.w[i] = ll_add(ll_mul(x2, c2.w[i]), ll_neg(ll_mul(x1, s1.w[i])));
            } else {
                a.w[i] = ll_add(ll_mul(x1, c1.w[i]), ll_neg(ll_mul(x2, s1.w[i])));
                b.w[i] = ll_add(ll_mul(x2, c2.w[i]), ll_mul(x1, s2.w[i]));
            }
        }
    }
    ll_store(to, a);
    ll_store(to + 4, b);
}

extern "C" void rope_forward(void* joined, void* q, void* k, void* v, void* cosine, void* sine, int rows, int tokens, cudaStream_t stream) {
    ll_rope_kernel<false><<<rows, 192, 0, stream>>>(
        (uint4*)joined, (uint4*)q, (uint4*)k, (uint4*)v, (const uint4*)cosine, (const uint4*)sine, tokens);
}

extern "C" void rope_backward(void* joined, void* q, void* k, void* v, void* cosine, void* sine, int rows, int tokens, cudaStream_t stream) {
    ll_rope_kernel<true><<<rows, 192, 0, stream>>>(
        (uint4*)joined, (uint4*)q, (uint4*)k, (uint4*)v, (const uint4*)cosine, (const uint4*)sine, tokens);
}
"""
lib = build(SOURCE)

HIDDEN = 2048
INNER = 8192
JOINED = 3072
PARTS = 396  # three blocks for each SM


def _norm_backward(dn, x, dres, w, rstd):
    """Returns dx + dres and dw, and replaces dn by the norm's recomputed output."""
    rows = dn.shape[0]
    parts = min(rows, PARTS)
    dx = dn.new_empty(dres.shape)
    dw = dn.new_empty((HIDDEN,))
    partial = torch.empty((parts, HIDDEN), dtype=torch.float32, device=dn.device)
    lib.norm_backward(dn, x, dres, w, rstd, dx, partial, dw, rows, parts)
    return dx, dw


class _Front(torch.autograd.Function):
    """Norm, QKV and RoPE. The input is passed through, so that the residual's gradient is added in our kernel."""

    @staticmethod
    def forward(ctx, x, cos, sin, wq, wk, wv, w):
        batch, tokens, _ = x.shape
        rows = batch * tokens
        wqkv = torch.cat((wq, wk, wv), dim=0)
        normed = x.new_empty((rows, HIDDEN))
        rstd = torch.empty((rows,), dtype=torch.float32, device=x.device)
        lib.norm_forward(x, w, normed, rstd, rows)
        qkv = torch.mm(normed, wqkv.t())
        del normed, wqkv
        q = x.new_empty((batch, tokens, 32, 64))
        k = x.new_empty((batch, tokens, 8, 64))
        v = x.new_empty((batch, tokens, 8, 64))
        lib.rope_forward(qkv, q, k, v, cos, sin, rows, tokens)
        ctx.save_for_backward(x, cos, sin, wq, wk, wv, w, rstd)
        return q, k, v, x.view_as(x)

    @staticmethod
    def backward(ctx, dq, dk, dv, dres):
        x, cos, sin, wq, wk, wv, w, rstd = ctx.saved_tensors
        need = ctx.needs_input_grad
        batch, tokens, _ = x.shape
        rows = batch * tokens
        dq, dk, dv, dres = dq.contiguous(), dk.contiguous(), dv.contiguous(), dres.contiguous()
        dqkv = x.new_empty((rows, JOINED))
        lib.rope_backward(dqkv, dq, dk, dv, cos, sin, rows, tokens)
        buffer = torch.mm(dqkv, torch.cat((wq, wk, wv), dim=0))
        dx, dw = _norm_backward(buffer, x, dres, w, rstd)  # buffer now holds the normed input
        dwq = dwk = dwv = None
        if need[3] or need[4] or need[5]:
            joined = torch.mm(dqkv.t(), buffer)
            dwq = joined[:2048] if need[3] else None
            dwk = joined[2048:2560] if need[4] else None
            dwv = joined[2560:] if need[5] else None
        return (dx if need[0] else None), None, None, dwq, dwk, dwv, (dw if need[6] else None)


class _Back(torch.autograd.Function):
    """Output projection, residual, norm, MLP and the second residual."""

    @staticmethod
    def forward(ctx, attended, x, wo, wg, wu, wd, w):
        batch, tokens, _ = x.shape
        rows = batch * tokens
        middle = torch.mm(attended.view(rows, HIDDEN), wo.t())
        out = x.new_empty((batch, tokens, HIDDEN))
        normed = x.new_empty((rows, HIDDEN))
        rstd = torch.empty((rows,), dtype=torch.float32, device=x.device)
        lib.add_norm_forward(x, middle, out, w, normed, rstd, rows)  # middle and out now hold x + o_proj
        gate = x.new_empty((rows, INNER))
        up = x.new_empty((rows, INNER))
        h = x.new_empty((rows, INNER))
        lib.swiglu_forward(normed, wg, wu, gate, up, h, rows)
        del normed
        out.view(rows, HIDDEN).addmm_(h, wd.t())
        ctx.save_for_backward(attended, middle, rstd, gate, up, wo, wg, wu, wd, w)
        return out

    @staticmethod
    def backward(ctx, dy):
        attended, middle, rstd, gate, up, wo, wg, wu, wd, w = ctx.saved_tensors
        need = ctx.needs_input_grad
        rows = middle.shape[0]
        dy = dy.contiguous()
        dgate = middle.new_empty((rows, INNER))
        dup = middle.new_empty((rows, INNER))
        h = middle.new_empty((rows, INNER))
        lib.swiglu_backward(dy, wd, gate, up, dgate, dup, h, rows)
        dwd = torch.mm(dy.view(rows, HIDDEN).t(), h) if need[5] else None
        del h
        buffer = torch.mm(dgate, wg)
        buffer.addmm_(dup, wu)
        dx, dw = _norm_backward(buffer, middle, dy, w, rstd)  # buffer now holds the normed input
        dwg = torch.mm(dgate.t(), buffer) if need[3] else None
        del dgate
        dwu = torch.mm(dup.t(), buffer) if need[4] else None
        del dup, buffer
        flat = dx.view(rows, HIDDEN)
        dwo = torch.mm(flat.t(), attended.view(rows, HIDDEN)) if need[2] else None
        dattended = torch.mm(flat, wo).view(attended.shape) if need[0] else None
        return dattended, (dx if need[1] else None), dwo, dwg, dwu, dwd, (dw if need[6] else None)


def custom_kernel(data):
    x, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2 = (t.contiguous() for t in data)
    batch, tokens, _ = x.shape
    q, k, v, residual = _Front.apply(x, cos, sin, wq, wk, wv, w1)
    attended = F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2),
        attn_mask=None, dropout_p=0.0, scale=0.125, is_causal=True, enable_gqa=True,
    )
    attended = attended.transpose(1, 2).contiguous().view(batch, tokens, HIDDEN)
    return _Back.apply(attended, residual, wo, wg, wu, wd, w2)
