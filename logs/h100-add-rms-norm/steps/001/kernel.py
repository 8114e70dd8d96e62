"""Fused residual add + RMS norm, forward and backward.

Limit attacked: DRAM traffic (1 GiB at the timed shape, each tensor once per pass).
Forward: one block per row, 16-byte vectors; saves only total (an output) and rstd.
Backward: persistent blocks walk the rows in reverse (the tail of total is still in L2).
A thread owns 8 columns, prefetches the next tile into registers, and keeps its part of
the weight gradient in float32. A small third kernel sums the per-block partials.
"""

import torch
from warplog_cuda import build

L2MODE = 1
DYNAMIC_TILES = 1
BWD_ROWS = 2
FWD_VECS = 2
TUNE = {"L2MODE": [0, 1, 2, 3], "DYNAMIC_TILES": [0, 1], "BWD_ROWS": [1, 2], "FWD_VECS": [1, 2]}

BWD_PER_SM = 2 if BWD_ROWS == 1 else 1

SOURCE = r"""
#include <cuda_bf16.h>

// Cache policies: 0 normal, 1 evict first, 2 evict last.
constexpr int POL_IN = (L2MODE == 1 || L2MODE == 2) ? 1 : 0;
constexpr int POL_OUT = (L2MODE == 1) ? 1 : 0;
constexpr int POL_TOTAL = (L2MODE != 0) ? 1 : 0;

__device__ unsigned int tile_counter = 0;

template <int P>
__device__ __forceinline__ unsigned long long make_policy() {
    unsigned long long p;
    if constexpr (P == 1) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(p));
    } else {
        asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(p));
    }
    return p;
}

template <int P>
__device__ __forceinline__ uint4 load16(const uint4* a) {
    uint4 v;
    if constexpr (P == 0) {
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(a) : "memory");
    } else {
        unsigned long long p = make_policy<P>();
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(a), "l"(p) : "memory");
    }
    return v;
}

__device__ __forceinline__ uint4 load16_cached(const uint4* a) {
    uint4 v;
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(a) : "memory");
    return v;
}

__device__ __forceinline__ float load_float(const float* a) {
    float v;
    asm volatile("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(a) : "memory");
    return v;
}

template <int P>
__device__ __forceinline__ void store16(uint4* a, const uint4 v) {
    if constexpr (P == 0) {
        asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};"
                     :: "l"(a), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
    } else {
        unsigned long long p = make_policy<P>();
        asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1,%2,%3,%4}, %5;"
                     :: "l"(a), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(p) : "memory");
    }
}

__device__ __forceinline__ void dep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ __forceinline__ void dep_launch() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

__device__ __forceinline__ void unpack8(const uint4 v, float (&f)[8]) {
    f[0] = __uint_as_float(v.x << 16); f[1] = __uint_as_float(v.x & 0xffff0000u);
    f[2] = __uint_as_float(v.y << 16); f[3] = __uint_as_float(v.y & 0xffff0000u);
    f[4] = __uint_as_float(v.z << 16); f[5] = __uint_as_float(v.z & 0xffff0000u);
    f[6] = __uint_as_float(v.w << 16); f[7] = __uint_as_float(v.w & 0xffff0000u);
}

__device__ __forceinline__ unsigned pack2(float lo, float hi) {
    unsigned r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}

__device__ __forceinline__ uint4 pack8(const float (&f)[8]) {
    return make_uint4(pack2(f[0], f[1]), pack2(f[2], f[3]), pack2(f[4], f[5]), pack2(f[6], f[7]));
}

__device__ __forceinline__ float warp_sum(float v) {
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) v += __shfl_xor_sync(0xffffffffu, v, o);
    return v;
}

// Sum of NW <= 16 shared values, delivered to every lane.
template <int NW>
__device__ __forceinline__ float shared_sum(const float* s, int lane) {
    const int i = lane & 15;
    float v = 0.0f;
    if (i < NW) v = s[i];
#pragma unroll
    for (int o = 8; o > 0; o >>= 1) v += __shfl_xor_sync(0xffffffffu, v, o);
    return v;
}

// ------------------------------------------------------------------ forward

template <int W>
__global__ void __launch_bounds__(W / 8 / FWD_VECS)
fwd_kernel(const uint4* x, const uint4* res, const uint4* w, uint4* y, uint4* total, float* rstd,
           float eps, int keep_from) {
    constexpr int T = W / 8 / FWD_VECS;
    constexpr int NW = T / 32;
    __shared__ float red[16];
    const int tid = threadIdx.x, lane = tid & 31;
    const int row = blockIdx.x;
    const size_t base = (size_t)row * (W / 8) + tid;

    uint4 a[FWD_VECS], b[FWD_VECS], wv[FWD_VECS];
#pragma unroll
    for (int v = 0; v < FWD_VECS; v++) {
        a[v] = load16<POL_IN>(x + base + v * T);
        b[v] = load16<POL_IN>(res + base + v * T);
    }
#pragma unroll
    for (int v = 0; v < FWD_VECS; v++) wv[v] = load16_cached(w + tid + v * T);
    dep_launch();

    float ss = 0.0f;
#pragma unroll
    for (int v = 0; v < FWD_VECS; v++) {
        float f[8], g[8];
        unpack8(a[v], f);
        unpack8(b[v], g);
#pragma unroll
        for (int k = 0; k < 8; k++) f[k] += g[k];
        a[v] = pack8(f);
        if (L2MODE == 3 && row >= keep_from) {
            store16<2>(total + base + v * T, a[v]);
        } else {
            store16<0>(total + base + v * T, a[v]);
        }
        unpack8(a[v], f);
#pragma unroll
        for (int k = 0; k < 8; k++) ss = fmaf(f[k], f[k], ss);
    }
    ss = warp_sum(ss);
    if (lane == 0) red[tid >> 5] = ss;
    __syncthreads();
    ss = shared_sum<NW>(red, lane);
    const float rs = rsqrtf(ss * (1.0f / W) + eps);
    if (tid == 0) rstd[row] = rs;
#pragma unroll
    for (int v = 0; v < FWD_VECS; v++) {
        float f[8], g[8];
        unpack8(a[v], f);
        unpack8(wv[v], g);
#pragma unroll
        for (int k = 0; k < 8; k++) f[k] = (f[k] * rs) * g[k];
        store16<POL_OUT>(y + base + v * T, pack8(f));
    }
}

// ----------------------------------------------------------------- backward

struct RowRegs {
    uint4 dy, tot, dt;
    float rs;
};

template <int T>
__device__ __forceinline__ RowRegs fetch_row(const uint4* dy, const uint4* dt, const uint4* total,
                                             const float* rstd, int row, int col) {
    RowRegs r;
    r.dy = make_uint4(0u, 0u, 0u, 0u);
    r.tot = make_uint4(0u, 0u, 0u, 0u);
    r.dt = make_uint4(0u, 0u, 0u, 0u);
    r.rs = 0.0f;
    if (row >= 0) {
        const int i = row * T + col;
        r.dy = load16<POL_IN>(dy + i);
        r.tot = load16<POL_TOTAL>(total + i);
        r.dt = load16<POL_IN>(dt + i);
        r.rs = load_float(rstd + row);
    }
    return r;
}

template <int W>
__global__ void __launch_bounds__((W / 8) * (4096 / W), BWD_PER_SM)
bwd_kernel(const uint4* dy, const uint4* dt, const uint4* total, const uint4* w, const float* rstd,
           uint4* dx, float4* partial, int rows) {
    constexpr int T = W / 8;       // threads a row
    constexpr int G = 4096 / W;    // rows side by side
    constexpr int NW = T / 32;
    constexpr int R = BWD_ROWS;
    constexpr int TILE = G * R;
    __shared__ float red[2][R][16];
    __shared__ int next_tile[2];
    __shared__ float comb[G > 1 ? 8 * T * G : 1];

    const int tid = threadIdx.x, lane = tid & 31;
    const int grp = (G == 1) ? 0 : tid / T;
    const int col = tid - grp * T;
    const int top = rows - 1 - grp;
    const int grid = gridDim.x;

    dep_wait();
    dep_launch();

    int cur = blockIdx.x, nxt = cur + grid;
    RowRegs c[R];
#pragma unroll
    for (int r = 0; r < R; r++) c[r] = fetch_row<T>(dy, dt, total, rstd, top - cur * TILE - r * G, col);
    const uint4 wv = load16_cached(w + col);

    unsigned ticket = 0;
    if (DYNAMIC_TILES && tid == 0) ticket = atomicInc(&tile_counter, 0x7fffffffu);

    float dw[8];
#pragma unroll
    for (int k = 0; k < 8; k++) dw[k] = 0.0f;

    int buf = 0;
#pragma unroll 1
    while (cur * TILE < rows) {
        RowRegs n[R];
#pragma unroll
        for (int r = 0; r < R; r++) n[r] = fetch_row<T>(dy, dt, total, rstd, top - nxt * TILE - r * G, col);

#pragma unroll
        for (int r = 0; r < R; r++) {
            float g[8], t[8], wf[8];
            unpack8(c[r].dy, g);
            unpack8(c[r].tot, t);
            unpack8(wv, wf);
            float dot = 0.0f;
#pragma unroll
            for (int k = 0; k < 8; k++) {
                const float p = g[k] * t[k];
                dw[k] = fmaf(p, c[r].rs, dw[k]);
                dot = fmaf(p, wf[k], dot);
            }
            dot = warp_sum(dot);
            if (lane == 0) red[buf][r][tid >> 5] = dot;
        }
        if (DYNAMIC_TILES && tid == 0) next_tile[buf] = (int)ticket + 2 * grid;
        __syncthreads();
        int after = nxt + grid;
        if (DYNAMIC_TILES) {
            after = next_tile[buf];
            if (tid == 0) ticket = atomicInc(&tile_counter, 0x7fffffffu);
        }

#pragma unroll
        for (int r = 0; r < R; r++) {
            const float dot = shared_sum<NW>(&red[buf][r][grp * NW], lane);
            const float rs = c[r].rs;
            const float coef = -((dot * rs) * (1.0f / W)) * rs;
            float g[8], t[8], wf[8], o[8];
            unpack8(c[r].dy, g);
            unpack8(c[r].tot, t);
            unpack8(wv, wf);
            unpack8(c[r].dt, o);
#pragma unroll
            for (int k = 0; k < 8; k++) o[k] = fmaf(rs, fmaf(t[k], coef, g[k] * wf[k]), o[k]);
            const int row = top - cur * TILE - r * G;
            if (row >= 0) store16<POL_OUT>(dx + (row * T + col), pack8(o));
        }

#pragma unroll
        for (int r = 0; r < R; r++) c[r] = n[r];
        cur = nxt;
        nxt = after;
        buf ^= 1;
    }

    if constexpr (G > 1) {
#pragma unroll
        for (int k = 0; k < 8; k++) comb[k * (T * G) + tid] = dw[k];
        __syncthreads();
        if (grp == 0) {
#pragma unroll
            for (int j = 1; j < G; j++) {
#pragma unroll
                for (int k = 0; k < 8; k++) dw[k] += comb[k * (T * G) + j * T + col];
            }
        }
    }
    if (grp == 0) {
        // Layout of a partial: [half][col] float4, for columns col * 8 + half * 4 + (0..3).
        float4* p = partial + (size_t)blockIdx.x * (2 * T) + col;
        p[0] = make_float4(dw[0], dw[1], dw[2], dw[3]);
        p[T] = make_float4(dw[4], dw[5], dw[6], dw[7]);
    }
}

__global__ void __launch_bounds__(512)
dw_kernel(const uint4* partial, __nv_bfloat16* out, int parts, int width) {
    __shared__ float s[16][32];
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
    const int stride = width >> 2;
    const int j = blockIdx.x * 8 + (tid & 7);
    dep_wait();
    if (blockIdx.x == 0 && tid == 0) tile_counter = 0;

    float acc[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (int p0 = tid >> 3; p0 < parts; p0 += 320) {
        uint4 v[5];
#pragma unroll
        for (int u = 0; u < 5; u++) {
            const int p = p0 + u * 64;
            v[u] = make_uint4(0u, 0u, 0u, 0u);
            if (p < parts) v[u] = load16<0>(partial + (size_t)p * stride + j);
        }
#pragma unroll
        for (int u = 0; u < 5; u++) {
            acc[0] += __uint_as_float(v[u].x);
            acc[1] += __uint_as_float(v[u].y);
            acc[2] += __uint_as_float(v[u].z);
            acc[3] += __uint_as_float(v[u].w);
        }
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 4; k++) {
        acc[k] += __shfl_xor_sync(0xffffffffu, acc[k], 8);
        acc[k] += __shfl_xor_sync(0xffffffffu, acc[k], 16);
        if (lane < 8) s[warp][lane * 4 + k] = acc[k];
    }
    __syncthreads();
    if (tid < 32) {
        float v = 0.0f;
#pragma unroll
        for (int i = 0; i < 16; i++) v += s[i][tid];
        const int q = blockIdx.x * 8 + (tid >> 2);
        const int per_row = width >> 3;
        const int upper = (q >= per_row) ? 1 : 0;
        const int col = q - upper * per_row;
        out[col * 8 + upper * 4 + (tid & 3)] = __float2bfloat16(v);
    }
}

// --------------------------------------------------------------------- host

static cudaError_t launch_dependent(const void* kernel, int grid, int block, void** args, cudaStream_t stream) {
    cudaLaunchConfig_t cfg = {};
    cfg.gridDim = dim3(grid, 1, 1);
    cfg.blockDim = dim3(block, 1, 1);
    cfg.dynamicSmemBytes = 0;
    cfg.stream = stream;
    cudaLaunchAttribute attr[1];
    attr[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attr[0].val.programmaticStreamSerializationAllowed = 1;
    cfg.attrs = attr;
    cfg.numAttrs = 1;
    return cudaLaunchKernelExC(&cfg, kernel, args);
}

template <int W>
static void launch_fwd(const void* x, const void* res, const void* w, void* y, void* total, float* rstd,
                       int rows, float eps, cudaStream_t stream) {
    const int keep_from = rows - (24 << 20) / (2 * W);
    fwd_kernel<W><<<rows, W / 8 / FWD_VECS, 0, stream>>>(
        (const uint4*)x, (const uint4*)res, (const uint4*)w, (uint4*)y, (uint4*)total, rstd, eps, keep_from);
}

template <int W>
static cudaError_t launch_bwd(void** args, int parts, cudaStream_t stream) {
    void (*kernel)(const uint4*, const uint4*, const uint4*, const uint4*, const float*, uint4*, float4*, int) =
        bwd_kernel<W>;
    return launch_dependent((const void*)kernel, parts, (W / 8) * (4096 / W), args, stream);
}

extern "C" int norm_forward(const void* x, const void* res, const void* w, void* y, void* total, float* rstd, int rows, int width, float eps, cudaStream_t stream) {
    switch (width) {
        case 512: launch_fwd<512>(x, res, w, y, total, rstd, rows, eps, stream); break;
        case 1024: launch_fwd<1024>(x, res, w, y, total, rstd, rows, eps, stream); break;
        case 1536: launch_fwd<1536>(x, res, w, y, total, rstd, rows, eps, stream); break;
        case 2048: launch_fwd<2048>(x, res, w, y, total, rstd, rows, eps, stream); break;
        case 2560: launch_fwd<2560>(x, res, w, y, total, rstd, rows, eps, stream); break;
        case 3072: launch_fwd<3072>(x, res, w, y, total, rstd, rows, eps, stream); break;
        case 3584: launch_fwd<3584>(x, res, w, y, total, rstd, rows, eps, stream); break;
        case 4096: launch_fwd<4096>(x, res, w, y, total, rstd, rows, eps, stream); break;
        default: return 1;
    }
    return 0;
}

extern "C" int norm_backward(const void* dy, const void* dt, const void* total, const void* w, const float* rstd, void* dx, float* partial, void* dw, int rows, int width, int parts, cudaStream_t stream) {
    void* args[] = {(void*)&dy, (void*)&dt, (void*)&total, (void*)&w, (void*)&rstd,
                    (void*)&dx, (void*)&partial, (void*)&rows};
    cudaError_t err = cudaSuccess;
    switch (width) {
        case 512: err = launch_bwd<512>(args, parts, stream); break;
        case 1024: err = launch_bwd<1024>(args, parts, stream); break;
        case 1536: err = launch_bwd<1536>(args, parts, stream); break;
        case 2048: err = launch_bwd<2048>(args, parts, stream); break;
        case 2560: err = launch_bwd<2560>(args, parts, stream); break;
        case 3072: err = launch_bwd<3072>(args, parts, stream); break;
        case 3584: err = launch_bwd<3584>(args, parts, stream); break;
        case 4096: err = launch_bwd<4096>(args, parts, stream); break;
        default: return 1;
    }
    if (err != cudaSuccess) return (int)err;
    void* args2[] = {(void*)&partial, (void*)&dw, (void*)&parts, (void*)&width};
    return (int)launch_dependent((const void*)dw_kernel, width / 32, 512, args2, stream);
}
"""

lib = build(
    SOURCE,
    L2MODE=L2MODE,
    DYNAMIC_TILES=DYNAMIC_TILES,
    BWD_ROWS=BWD_ROWS,
    BWD_PER_SM=BWD_PER_SM,
    FWD_VECS=FWD_VECS,
)

_SMS = {}


def _sm_count(device):
    if device not in _SMS:
        _SMS[device] = torch.cuda.get_device_properties(device).multi_processor_count
    return _SMS[device]


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps):
        width = x.shape[-1]
        rows = x.numel() // width
        y = torch.empty_like(x)
        total = torch.empty_like(x)
        rstd = torch.empty(rows, dtype=torch.float32, device=x.device)
        lib.norm_forward(x, residual, weight, y, total, rstd, rows, width, eps)
        ctx.save_for_backward(total, weight, rstd)
        return y, total

    @staticmethod
    def backward(ctx, dy, dtotal):
        total, weight, rstd = ctx.saved_tensors
        width = total.shape[-1]
        rows = total.numel() // width
        dy = dy.contiguous()
        dtotal = dtotal.contiguous()
        tile = (4096 // width) * BWD_ROWS
        parts = min((rows + tile - 1) // tile, _sm_count(total.device) * BWD_PER_SM)
        dx = torch.empty_like(total)
        dw = torch.empty_like(weight)
        partial = torch.empty((parts, width), dtype=torch.float32, device=total.device)
        lib.norm_backward(dy, dtotal, total, weight, rstd, dx, partial, dw, rows, width, parts)
        return dx, dx, dw, None


def custom_kernel(data):
    x, residual, weight, eps = data
    if x.shape[-1] > 4096:
        # Beyond the stated range of widths: stay correct.
        total = x + residual
        wide = total.float()
        normed = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + eps)
        return weight * normed.to(x.dtype), total
    return AddRmsNorm.apply(x, residual, weight, float(eps))
