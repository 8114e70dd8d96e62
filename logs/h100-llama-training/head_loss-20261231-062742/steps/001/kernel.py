"""Linear head + cross entropy, forward and backward, in exactly three products.

Limit: tensor-core arithmetic (3 x 2*N*V*D), once the passes over the logits are gone.

Layout: rows go in chunks of 2048. A ping-pong wgmma kernel (128x192 a consumer group, clusters
of two sharing the weight tile) writes E = exp(logit - shift) in bfloat16 and float32 row sums
from its epilogue. The shift is the row's target logit; if that is out of range, a device flag
makes a second launch redo the chunk with the true maximum. 1/sum moves onto the small operands
of the two gradient products, which leave the target entries out. The backward pass scales by
the upstream number and adds the target terms in float32, rounded as the reference rounds them.
"""

import torch
from warplog_cuda import build

DIM = 2048
VOCAB = 128256
CHUNK = 2048
COLUMN_TILES = VOCAB // 192

SOURCE = r"""
#include <math.h>
#include <cuda_bf16.h>
#include <warplog_hopper.cuh>

constexpr int HL_D = 2048;
constexpr int HL_V = 128256;
constexpr int HL_BN = 192;
constexpr int HL_NT = HL_V / HL_BN;      // 668, exact
constexpr int HL_KS = HL_D / 64;
constexpr int HL_STAGES = 5;
constexpr int HL_A_BYTES = 128 * 128;
constexpr int HL_B_HALF = 96 * 128;
constexpr int HL_STAGE_BYTES = HL_A_BYTES + 2 * HL_B_HALF;
constexpr int HL_SMEM = 1024 + HL_STAGES * HL_STAGE_BYTES + 16384 + 128;
constexpr float HL_LOG2E = 1.4426950408889634f;
constexpr float HL_LN2 = 0.6931471805599453f;

__device__ __forceinline__ float hl_ex2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ uint32_t hl_pack2(float lo, float hi) {
    uint32_t r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}

__device__ __forceinline__ void hl_unpack8(const uint4 x, float (&f)[8]) {
    f[0] = __uint_as_float(x.x << 16);
    f[1] = __uint_as_float(x.x & 0xffff0000u);
    f[2] = __uint_as_float(x.y << 16);
    f[3] = __uint_as_float(x.y & 0xffff0000u);
    f[4] = __uint_as_float(x.z << 16);
    f[5] = __uint_as_float(x.z & 0xffff0000u);
    f[6] = __uint_as_float(x.w << 16);
    f[7] = __uint_as_float(x.w & 0xffff0000u);
}

__device__ __forceinline__ uint4 hl_pack8(const float (&f)[8]) {
    return make_uint4(hl_pack2(f[0], f[1]), hl_pack2(f[2], f[3]), hl_pack2(f[4], f[5]), hl_pack2(f[6], f[7]));
}

__device__ __forceinline__ bool hl_valid(long long label) { return label >= 0 && label < HL_V; }

__device__ __forceinline__ float hl_scale(const float* g, const float* count) {
    const float c = *count;
    return c > 0.0f ? *g / c : 0.0f;
}

// The gradient of a target logit, rounded as the reference rounds it.
__device__ __forceinline__ float hl_target_term(float p, float s) {
    return __bfloat162float(__float2bfloat16_rn(fmaf(p, s, -s)));
}

// ---------------------------------------------------------------- target logits

__global__ void __launch_bounds__(256) hl_target_kernel(const uint4* __restrict__ h, const uint4* __restrict__ w,
                                                        const long long* __restrict__ labels, float* target,
                                                        float* shift, int* range, int n) {
    const int lane = threadIdx.x & 31;
    const int row = blockIdx.x * 8 + (threadIdx.x >> 5);
    if (row >= n) return;
    const long long label = labels[row];
    if (!hl_valid(label)) {
        if (lane == 0) {
            target[row] = 0.0f;
            shift[row] = INFINITY;  // the whole row of E becomes zero
        }
        return;
    }
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        float a[8], b[8];
        hl_unpack8(h[(size_t)row * 256 + i * 32 + lane], a);
        hl_unpack8(w[(size_t)label * 256 + i * 32 + lane], b);
#pragma unroll
        for (int q = 0; q < 8; ++q) sum = fmaf(a[q], b[q], sum);
    }
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) sum += __shfl_xor_sync(0xffffffffu, sum, o);
    if (lane == 0) {
        target[row] = sum;
        shift[row] = sum * HL_LOG2E;
        atomicMax(range + 2 * label, n - row);      // n - first row with this label
        atomicMax(range + 2 * label + 1, row + 1);  // last row + 1
    }
}

// ---------------------------------------------------------------- logits -> exponentials

// One warp's 16 rows by 192 columns.
__device__ __forceinline__ void hl_emit(float (&a)[96], const CUtensorMap& map_e, uint32_t buffer, const float* shift,
                                        float2* part, int row0, int tile_n, int rows, int lane) {
    if (row0 >= rows) return;
    const int r = row0 + (lane >> 2);
    const float s0 = -shift[min(r, rows - 1)];
    const float s1 = -shift[min(r + 8, rows - 1)];
    float sum0 = 0.0f, sum1 = 0.0f, top0 = -INFINITY, top1 = -INFINITY;
#pragma unroll
    for (int b = 0; b < 3; ++b) {
        uint32_t p[16];
#pragma unroll
        for (int u = 0; u < 8; ++u) {
            const int i = 32 * b + 4 * u;
            top0 = fmaxf(top0, fmaxf(a[i], a[i + 1]));
            top1 = fmaxf(top1, fmaxf(a[i + 2], a[i + 3]));
            const float e0 = hl_ex2(fmaf(a[i], HL_LOG2E, s0));
            const float e1 = hl_ex2(fmaf(a[i + 1], HL_LOG2E, s0));
            const float e2 = hl_ex2(fmaf(a[i + 2], HL_LOG2E, s1));
            const float e3 = hl_ex2(fmaf(a[i + 3], HL_LOG2E, s1));
            sum0 += e0 + e1;
            sum1 += e2 + e3;
            p[2 * u] = hl_pack2(e0, e1);
            p[2 * u + 1] = hl_pack2(e2, e3);
        }
        if (lane == 0) tma_store_wait<0>();
        __syncwarp();
#pragma unroll
        for (int v = 0; v < 4; ++v) {
            const uint32_t at = buffer + (uint32_t)((lane & 15) * 128 + (((2 * v + (lane >> 4)) ^ (lane & 7)) << 4));
            stmatrix_x4(at, p + 4 * v);
        }
        fence_proxy_async_shared();
        __syncwarp();
        if (lane == 0) {
            tma_store(buffer, map_e, tile_n * HL_BN + 64 * b, row0);
            tma_store_commit();
        }
    }
#pragma unroll
    for (int o = 1; o <= 2; o <<= 1) {
        sum0 += __shfl_xor_sync(0xffffffffu, sum0, o);
        sum1 += __shfl_xor_sync(0xffffffffu, sum1, o);
        top0 = fmaxf(top0, __shfl_xor_sync(0xffffffffu, top0, o));
        top1 = fmaxf(top1, __shfl_xor_sync(0xffffffffu, top1, o));
    }
    if ((lane & 3) == 0) {
        if (r < rows) part[tile_n * rows + r] = make_float2(sum0, top0);
        if (r + 8 < rows) part[tile_n * rows + r + 8] = make_float2(sum1, top1);
    }
    __syncwarp();
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
hl_logits_kernel(const __grid_constant__ CUtensorMap map_h, const __grid_constant__ CUtensorMap map_w,
                 const __grid_constant__ CUtensorMap map_e, const float* shift, float2* part, const int* flag,
                 int rows, int redo) {
    if (redo && *flag == 0) return;  // the same for the whole grid

    extern __shared__ unsigned char hl_raw[];
    const uint32_t base = (smem_address(hl_raw) + 1023u) & ~1023u;
    const uint32_t staging = base + (uint32_t)(HL_STAGES * HL_STAGE_BYTES);
    const uint32_t full_bars = staging + 16384u;
    const uint32_t empty_bars = full_bars + 64u;

    if (threadIdx.x == 0) {
#pragma unroll
        for (uint32_t s = 0; s < (uint32_t)HL_STAGES; ++s) {
            mbarrier_init(full_bars + 8u * s, 1);
            mbarrier_init(empty_bars + 8u * s, 8);  // four warps in each of two blocks
        }
        fence_mbarrier_init();
        fence_proxy_async();
    }
    __syncthreads();
    cluster_sync();

    const int side = (int)(blockIdx.x & 1);
    const int first_tile = (int)(blockIdx.x >> 1);
    const int tile_step = (int)(gridDim.x >> 1);
    const int pairs = (rows + 255) >> 8;
    const int tiles = pairs * HL_NT;
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);

    if (warp < 4) {
        setmaxnreg_dec<40>();
        if (threadIdx.x == 0) {
            uint32_t s = 0;
            int lap = 0;
#pragma unroll 1
            for (int t = first_tile; t < tiles; t += tile_step) {
                const int tile_n = t / pairs;
                const int row = (t - tile_n * pairs) * 256 + side * 128;
                const int word = tile_n * HL_BN + side * 96;
#pragma unroll 1
                for (int k = 0; k < HL_KS; ++k) {
                    const uint32_t bar = full_bars + 8u * s;
                    const uint32_t to_a = base + s * (uint32_t)HL_STAGE_BYTES;
                    const uint32_t to_b = to_a + (uint32_t)(HL_A_BYTES + side * HL_B_HALF);
                    mbarrier_wait(empty_bars + 8u * s, lap ^ 1);
                    mbarrier_arrive_expect(bar, HL_STAGE_BYTES);
                    tma_load_multicast(to_b, map_w, bar, (uint16_t)3, k * 64, word);
                    tma_load(to_a, map_h, bar, k * 64, row);
                    if (++s == (uint32_t)HL_STAGES) {
                        s = 0;
                        lap ^= 1;
                    }
                }
            }
        }
        __syncwarp();
        cluster_sync();
    } else {
        setmaxnreg_inc<232>();
        const int lane = (int)(threadIdx.x & 31);
        const int me = (warp >> 2) - 1;
        const uint32_t release = cluster_address(empty_bars, (uint32_t)(lane & 1));
#pragma unroll 1
        for (int j = me; first_tile + j * tile_step < tiles; j += 2) {
            const int t = first_tile + j * tile_step;
            float a0[96], a1[96];
#pragma unroll
            for (int i = 0; i < 96; ++i) {
                a0[i] = 0.0f;
                a1[i] = 0.0f;
            }
            fence_registers(a0);
            fence_registers(a1);
            uint32_t s = (uint32_t)((j * HL_KS) % HL_STAGES);
            int lap = ((j * HL_KS) / HL_STAGES) & 1;
            uint32_t previous = 0;

            if (j > 0) bar_sync(1 + me, 256);
#pragma unroll 1
            for (int k = 0; k < HL_KS; ++k) {
                const uint32_t at_a = base + s * (uint32_t)HL_STAGE_BYTES;
                const uint32_t at_b = at_a + (uint32_t)HL_A_BYTES;
                const uint64_t da = wgmma_descriptor(at_a);
                const uint64_t db = wgmma_descriptor(at_b);
                mbarrier_wait(full_bars + 8u * s, lap);
                wgmma_fence();
#pragma unroll
                for (int q = 0; q < 4; ++q) {
                    const uint64_t upper = da + (uint64_t)(2 * q);
                    const uint64_t lower = da + (uint64_t)(512 + 2 * q);
                    const uint64_t right = db + (uint64_t)(2 * q);
                    wgmma<192, __nv_bfloat16>(a0, upper, right, 1);
                    wgmma<192, __nv_bfloat16>(a1, lower, right, 1);
                }
                wgmma_commit();
                wgmma_wait<1>();
                if (k > 0 && lane < 2) mbarrier_arrive_cluster(release + 8u * previous);
                previous = s;
                if (++s == (uint32_t)HL_STAGES) {
                    s = 0;
                    lap ^= 1;
                }
            }
            __syncwarp();
            if (t + tile_step < tiles) bar_arrive(1 + (me ^ 1), 256);
            wgmma_wait<0>();
            fence_registers(a0);
            fence_registers(a1);
            if (lane < 2) mbarrier_arrive_cluster(release + 8u * previous);
            __syncwarp();

            const int tile_n = t / pairs;
            const int row0 = (t - tile_n * pairs) * 256 + side * 128 + (warp & 3) * 16;
            const uint32_t buffer = staging + (uint32_t)(warp - 4) * 2048u;
            hl_emit(a0, map_e, buffer, shift, part, row0, tile_n, rows, lane);
            hl_emit(a1, map_e, buffer, shift, part, row0 + 64, tile_n, rows, lane);
        }
        if (lane == 0) tma_store_wait<0>();
        __syncwarp();
        cluster_sync();
    }
}

// Row sums. On the first pass, also replaces a shift that is out of range and raises the flag.
__global__ void __launch_bounds__(512) hl_sums_kernel(const float2* __restrict__ part, float* shift, float* total,
                                                      int* flag, int rows, int redo) {
    if (redo && *flag == 0) return;
    __shared__ float2 slices[32][16];
    const int x = threadIdx.x & 15, y = threadIdx.x >> 4;
    const int r = blockIdx.x * 16 + x;
    float sum = 0.0f, top = -INFINITY;
    if (r < rows) {
#pragma unroll 7
        for (int t = y; t < HL_NT; t += 32) {
            const float2 v = part[t * rows + r];
            sum += v.x;
            top = fmaxf(top, v.y);
        }
    }
    slices[y][x] = make_float2(sum, top);
    __syncthreads();
    if (y == 0 && r < rows) {
#pragma unroll
        for (int i = 1; i < 32; ++i) {
            const float2 v = slices[i][x];
            sum += v.x;
            top = fmaxf(top, v.y);
        }
        total[r] = sum;
        if (!redo) {
            const float old = shift[r];
            const float wanted = top * HL_LOG2E;
            if (old < INFINITY && fabsf(wanted - old) > 60.0f) {
                shift[r] = wanted;
                *flag = 1;
            }
        }
    }
}

// A block a row of the chunk. stats points at the chunk's first row, and has six planes of n:
// target logit, shift, sum, 1 / sum, target probability, loss.
__global__ void __launch_bounds__(256) hl_rows_kernel(const uint4* __restrict__ h, const long long* __restrict__ labels,
                                                      unsigned short* e, uint4* __restrict__ scaled, float* stats, int n) {
    const int r = blockIdx.x;
    const size_t at = (size_t)r * 256 + threadIdx.x;
    float f[8];
    hl_unpack8(h[at], f);
    const long long label = labels[r];
    const bool valid = hl_valid(label);
    const float sum = stats[2 * n + r];
    const float inverse = valid ? 1.0f / sum : 0.0f;
#pragma unroll
    for (int q = 0; q < 8; ++q) f[q] *= inverse;
    scaled[at] = hl_pack8(f);
    if (threadIdx.x == 0) {
        float p = 0.0f, loss = 0.0f;
        if (valid) {
            const float x = fmaf(stats[r], HL_LOG2E, -stats[n + r]);
            p = exp2f(x) * inverse;
            loss = logf(sum) - x * HL_LN2;
            e[(size_t)r * HL_V + (size_t)label] = 0;  // the target term is added in float32 later
        }
        stats[3 * n + r] = inverse;
        stats[4 * n + r] = p;
        stats[5 * n + r] = loss;
    }
}

__global__ void __launch_bounds__(1024) hl_mean_kernel(const float* __restrict__ losses,
                                                       const long long* __restrict__ labels, float* out, float* count, int n) {
    __shared__ double sums[32];
    __shared__ int counts[32];
    double sum = 0.0;
    int c = 0;
    for (int i = threadIdx.x; i < n; i += 1024) {
        sum += (double)losses[i];
        c += hl_valid(labels[i]) ? 1 : 0;
    }
#pragma unroll
    for (int o = 16; o > 0; o >>= 1) {
        sum += __shfl_xor_sync(0xffffffffu, sum, o);
        c += __shfl_xor_sync(0xffffffffu, c, o);
    }
    if ((threadIdx.x & 31) == 0) {
        sums[threadIdx.x >> 5] = sum;
        counts[threadIdx.x >> 5] = c;
    }
    __syncthreads();
    if (threadIdx.x < 32) {
        sum = sums[threadIdx.x];
        c = counts[threadIdx.x];
#pragma unroll
        for (int o = 16; o > 0; o >>= 1) {
            sum += __shfl_xor_sync(0xffffffffu, sum, o);
            c += __shfl_xor_sync(0xffffffffu, c, o);
        }
        if (threadIdx.x == 0) {
            *out = (float)(sum / (double)c);
            *count = (float)c;
        }
    }
}

// ---------------------------------------------------------------- backward

__global__ void __launch_bounds__(256) hl_dh_kernel(uint4* dh, const uint4* __restrict__ w,
                                                    const long long* __restrict__ labels, const float* __restrict__ stats,
                                                    const float* __restrict__ g, const float* __restrict__ count, int n) {
    const int r = blockIdx.x;
    const size_t at = (size_t)r * 256 + threadIdx.x;
    const long long label = labels[r];
    if (!hl_valid(label)) {
        dh[at] = make_uint4(0u, 0u, 0u, 0u);
        return;
    }
    float f[8], y[8];
    hl_unpack8(dh[at], f);
    hl_unpack8(w[(size_t)label * 256 + threadIdx.x], y);
    const float s = hl_scale(g, count);
    const float inverse = stats[3 * n + r];
    const float c = hl_target_term(stats[4 * n + r], s);
#pragma unroll
    for (int q = 0; q < 8; ++q) f[q] = fmaf(c, y[q], (f[q] * inverse) * s);
    dh[at] = hl_pack8(f);
}

// Four rows of the vocabulary a block. Target terms are added in the order of the tokens.
__global__ void __launch_bounds__(256) hl_dw_kernel(uint4* dw, const uint4* __restrict__ h,
                                                    const long long* __restrict__ labels, const int2* __restrict__ range,
                                                    const float* __restrict__ probability, const float* __restrict__ g,
                                                    const float* __restrict__ count, int n) {
    const int v0 = blockIdx.x * 4;
    const int lane = threadIdx.x & 31;
    uint4* mine = dw + (size_t)v0 * 256 + threadIdx.x;
    uint4 x[4];
    int2 span[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
        x[r] = mine[r * 256];
        span[r] = range[v0 + r];
    }
    const float s = hl_scale(g, count);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
        float f[8];
        hl_unpack8(x[r], f);
#pragma unroll
        for (int q = 0; q < 8; ++q) f[q] *= s;
        const int end = span[r].y;  // zero if no token has this label
#pragma unroll 1
        for (int b = n - span[r].x; b < end; b += 32) {
            const int i = b + lane;
            const bool match = i < end && labels[i] == (long long)(v0 + r);
            unsigned hits = __ballot_sync(0xffffffffu, match);
            while (hits) {
                const int token = b + __ffs((int)hits) - 1;
                hits &= hits - 1u;
                float y[8];
                hl_unpack8(h[(size_t)token * 256 + threadIdx.x], y);
                const float c = hl_target_term(probability[token], s);
#pragma unroll
                for (int q = 0; q < 8; ++q) f[q] = fmaf(c, y[q], f[q]);
            }
        }
        mine[r * 256] = hl_pack8(f);
    }
}

// ---------------------------------------------------------------- host

extern "C" void run_targets(const void* hidden, const void* weight, const void* labels, float* stats, int* marks, int n, cudaStream_t stream) {
    hl_target_kernel<<<(n + 7) / 8, 256, 0, stream>>>((const uint4*)hidden, (const uint4*)weight,
                                                      (const long long*)labels, stats, stats + n, marks, n);
}

extern "C" void run_chunk(const void* hidden, const void* weight, const void* labels, void* e, void* scaled, float* part, float* stats, int* marks, int n, int first, int rows, int chunk, cudaStream_t stream) {
    int device = 0, sms = 132;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    cudaFuncSetAttribute(hl_logits_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, HL_SMEM);

    const __nv_bfloat16* h = (const __nv_bfloat16*)hidden + (size_t)first * HL_D;
    const __nv_bfloat16* w = (const __nv_bfloat16*)weight;
    const __nv_bfloat16* out = (const __nv_bfloat16*)e;
    const int64_t h_sizes[2] = {HL_D, rows}, h_box[2] = {64, 128};
    const int64_t w_sizes[2] = {HL_D, HL_V}, w_box[2] = {64, 96};
    const int64_t e_sizes[2] = {HL_V, rows}, e_box[2] = {64, 16};
    const CUtensorMap map_h = tensor_map(h, h_sizes, h_box);
    const CUtensorMap map_w = tensor_map(w, w_sizes, w_box);
    const CUtensorMap map_e = tensor_map(out, e_sizes, e_box);

    float* shift = stats + n + first;
    float* total = stats + 2 * n + first;
    int* flag = marks + 2 * HL_V + chunk;
    const int blocks = sms / 2 * 2;
    for (int redo = 0; redo < 2; ++redo) {
        hl_logits_kernel<<<blocks, 384, HL_SMEM, stream>>>(map_h, map_w, map_e, shift, (float2*)part, flag, rows, redo);
        hl_sums_kernel<<<(rows + 15) / 16, 512, 0, stream>>>((const float2*)part, shift, total, flag, rows, redo);
    }
    hl_rows_kernel<<<rows, 256, 0, stream>>>((const uint4*)h, (const long long*)labels + first, (unsigned short*)e,
                                             (uint4*)scaled, stats + first, n);
}

extern "C" void run_mean(const float* stats, const void* labels, float* out, float* count, int n, cudaStream_t stream) {
    hl_mean_kernel<<<1, 1024, 0, stream>>>(stats + 5 * n, (const long long*)labels, out, count, n);
}

extern "C" void run_dh(void* dh, const void* weight, const void* labels, const float* stats, const float* g, const float* count, int n, cudaStream_t stream) {
    hl_dh_kernel<<<n, 256, 0, stream>>>((uint4*)dh, (const uint4*)weight, (const long long*)labels, stats, g, count, n);
}

extern "C" void run_dw(void* dw, const void* hidden, const void* labels, const int* marks, const float* stats, const float* g, const float* count, int n, cudaStream_t stream) {
    hl_dw_kernel<<<HL_V / 4, 256, 0, stream>>>((uint4*)dw, (const uint4*)hidden, (const long long*)labels,
                                               (const int2*)marks, stats + 4 * n, g, count, n);
}
"""
lib = build(SOURCE)


def _flat(hidden, labels, weight):
    return (
        hidden.detach().contiguous().view(-1, DIM),
        labels.contiguous().view(-1),
        weight.detach().contiguous(),
    )


def _forward(h, labels, w, need_h, need_w):
    """The loss, and the unscaled gradients without their target terms."""
    n = h.shape[0]
    device = h.device
    size = min(n, CHUNK)
    chunks = (n + size - 1) // size

    dw = torch.empty((VOCAB, DIM), dtype=h.dtype, device=device) if need_w else None
    e = torch.empty((size, VOCAB), dtype=h.dtype, device=device)
    dh = torch.empty((n, DIM), dtype=h.dtype, device=device) if need_h else None
    scaled = torch.empty((size, DIM), dtype=h.dtype, device=device)
    part = torch.empty((COLUMN_TILES, size, 2), dtype=torch.float32, device=device)
    stats = torch.empty((6, n), dtype=torch.float32, device=device)
    marks = torch.zeros((2 * VOCAB + chunks,), dtype=torch.int32, device=device)
    loss = torch.empty((), dtype=torch.float32, device=device)
    count = torch.empty((1,), dtype=torch.float32, device=device)

    lib.run_targets(h, w, labels, stats, marks, n)
    for chunk in range(chunks):
        first = chunk * size
        rows = min(size, n - first)
        lib.run_chunk(h, w, labels, e, scaled, part, stats, marks, n, first, rows, chunk)
        block = e[:rows]
        if need_h:
            torch.mm(block, w, out=dh[first:first + rows])
        if need_w:
            if chunk == 0:
                torch.mm(block.t(), scaled[:rows], out=dw)
            else:
                dw.addmm_(block.t(), scaled[:rows])
    lib.run_mean(stats, labels, loss, count, n)
    return loss, dh, dw, stats, marks, count


class HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, labels, weight):
        need_h, need_w = ctx.needs_input_grad[0], ctx.needs_input_grad[2]
        h, flat_labels, w = _flat(hidden, labels, weight)
        loss, dh, dw, stats, marks, count = _forward(h, flat_labels, w, need_h, need_w)
        ctx.save_for_backward(hidden, labels, weight, dh, dw, stats, marks, count)
        ctx.spent = False
        return loss

    @staticmethod
    def backward(ctx, grad):
        hidden, labels, weight, dh, dw, stats, marks, count = ctx.saved_tensors
        h, flat_labels, w = _flat(hidden, labels, weight)
        if ctx.spent:
            # A second pass over a retained graph: the first one gave the saved buffers away.
            _, dh, dw, stats, marks, count = _forward(h, flat_labels, w, dh is not None, dw is not None)
        ctx.spent = True

        n = h.shape[0]
        g = grad.detach().to(torch.float32).reshape(1).contiguous()
        if dh is not None:
            lib.run_dh(dh, w, flat_labels, stats, g, count, n)
            dh = dh.view(hidden.shape)
        if dw is not None:
            lib.run_dw(dw, h, flat_labels, marks, stats, g, count, n)
        return dh, None, dw


def custom_kernel(data):
    hidden, labels, head_weight = data
    if torch.is_grad_enabled() and (hidden.requires_grad or head_weight.requires_grad):
        return HeadLoss.apply(hidden, labels, head_weight)
    h, flat_labels, w = _flat(hidden, labels, head_weight)
    return _forward(h, flat_labels, w, False, False)[0]
