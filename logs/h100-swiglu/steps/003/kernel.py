"""SwiGLU at float32 accuracy on fp16 tensor cores (the limit attacked is tensor-core idle time).

prep:  W, V and the first band of x are scaled by powers of two and split into fp16 hi + lo. Rows are
       k-contiguous, in 128-byte groups [32 hi | 32 lo]. W and V are transposed and interleaved by 8,
       so that one thread ends up with g and v of one hidden column.
main:  persistent, clusters of two (x multicast), tiles of 128 weight columns by TOKENS rows of x, three
       wgmma products for each k step. Runs of 128 k start from zero and are added to a float32 total;
       the two consumer groups do so half a run apart. A tile's epilogue runs in slices under the next
       tile's first products. Three spare warps a block split the rest of x meanwhile.
redo:  where one factor cancels to nearly zero and the other is large, the order of summation shows in the
       output. The epilogue lists those few outputs, and the cancelling factor is summed again with plain
       float32 FMAs in k order, as an ordinary float32 product does.
Other shapes use a plain tiled kernel.
"""

import torch
from warplog_cuda import build

TOKENS = 200
GROUP = 8
ROTATE = 8
EARLY = 0
TUNE = {"TOKENS": [192, 200], "GROUP": [8, 11], "ROTATE": [8, 0], "EARLY": [1, 0]}


def _wgmma(n):
    r = n // 2
    d = ", ".join(f"%{i}" for i in range(r))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(r))
    return (
        "__device__ __forceinline__ void product(float (&d)[" + str(r) + "], uint64_t a, uint64_t b, int accumulate) {\n"
        + '    asm volatile("{ .reg .pred p; setp.ne.b32 p, %' + str(r + 2) + ", 0; "
        + "wgmma.mma_async.sync.aligned.m64n" + str(n) + "k16.f32.f16.f16 {" + d + "}, %"
        + str(r) + ", %" + str(r + 1) + ', p, 1, 1, 0, 0; }"\n'
        + "        : " + outputs + ' : "l"(a), "l"(b), "r"(accumulate));\n}\n'
    )


SOURCE = "#include <cuda_fp16.h>\n" + _wgmma(TOKENS) + r"""
constexpr int KDIM = 2048;
constexpr int HDIM = 4096;
constexpr int KBLOCKS = KDIM / 32;
constexpr int ROW16 = KDIM / 4;  // 16-byte units in a split row
constexpr int TILES_N = HDIM / 128;
constexpr int BAND_TILES = GROUP * TILES_N;
constexpr int BAND_ROWS = GROUP * TOKENS;
constexpr int WBLOCKS = 2 * (HDIM / 16);
constexpr int NACC = TOKENS / 2;
constexpr int OCTETS = TOKENS / 8;
constexpr int NSTAGE = 5;
constexpr int LIST_COUNT = 255;  // index in counters of the number of listed outputs
constexpr int LIST_START = 256;  // their 8-byte addresses follow
constexpr int LIST_CAP = 2048;
constexpr int STAGE_BYTES = 16384 + TOKENS * 128;
constexpr int PARAM_OFF = NSTAGE * STAGE_BYTES;
constexpr int UNIT_OFF = PARAM_OFF + 1024;
constexpr int BAR_OFF = UNIT_OFF + 1024;
constexpr int SMEM_BYTES = BAR_OFF + 128 + 1024;

// ---------------------------------------------------------------- helpers
__device__ __forceinline__ void bar_init(uint32_t bar, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(arrivals) : "memory");
}
__device__ __forceinline__ void bar_expect(uint32_t bar, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
__device__ __forceinline__ void bar_wait(uint32_t bar, uint32_t parity) {
    asm volatile("{\n.reg .pred p;\nLAB_WAIT:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra LAB_DONE;\nbra LAB_WAIT;\nLAB_DONE:\n}" ::"r"(bar), "r"(parity) : "memory");
}
__device__ __forceinline__ void bar_release(uint32_t cluster_bar, int active) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                 ::"r"(cluster_bar), "r"(active) : "memory");
}
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(bar) : "memory");
}
__device__ __forceinline__ void tma_load_both(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(bar), "h"((uint16_t)3) : "memory");
}
__device__ __forceinline__ void bulk_load(uint32_t to, const void* from, int bytes, uint32_t bar) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(bar) : "memory");
}
__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}
__device__ __forceinline__ uint64_t descriptor(uint32_t address) {
    return (uint64_t)((address & 0x3FFFF) >> 4) | (1ull << 16) | (64ull << 32) | (1ull << 62);
}
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> __device__ __forceinline__ void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
__device__ __forceinline__ void pin(float (&d)[NACC]) {
#pragma unroll
    for (int i = 0; i < NACC; i++) asm volatile("" : "+f"(d[i])::"memory");
}
// The last panel of x is moved back so that it ends at row M; the overlap is written twice, identically.
__device__ __forceinline__ void locate(int tile, int tiles_m, int M, int& row0, int& pn) {
    const int band = tile / BAND_TILES;
    const int within = tile - band * BAND_TILES;
    const int first = band * GROUP;
    const int height = min(tiles_m - first, GROUP);
    pn = within / height;
    row0 = min((first + within - pn * height) * TOKENS, M - TOKENS);
    if (band & 1) pn = TILES_N - 1 - pn;
}

// ---------------------------------------------------------------- split
__device__ __forceinline__ void scales(float largest, float& unit, float& inverse) {
    int e = (__float_as_int(fmaxf(largest, 1e-30f)) >> 23) - 14;
    unit = __int_as_float(e << 23);
    inverse = __int_as_float((254 - e) << 23);
}
__device__ __forceinline__ void split2(float a, float b, float s, uint32_t& hi, uint32_t& lo) {
    a *= s;
    b *= s;
    __half2 h = __floats2half2_rn(a, b);
    float2 f = __half22float2(h);
    __half2 l = __floats2half2_rn(a - f.x, b - f.y);
    hi = *reinterpret_cast<uint32_t*>(&h);
    lo = *reinterpret_cast<uint32_t*>(&l);
}

// One warp splits one row of x, with BATCH loads in flight a lane.
template <int BATCH>
__device__ __forceinline__ void split_row(const float* x, uint2* X2, float* ux, int row, int lane) {
    const float4* src = reinterpret_cast<const float4*>(x + (size_t)row * KDIM) + lane;
    float4 f[BATCH];
    float m = 0.0f;
#pragma unroll 1
    for (int i = 0; i < 16; i += BATCH) {
#pragma unroll
        for (int j = 0; j < BATCH; j++) f[j] = __ldcg(src + (i + j) * 32);
#pragma unroll
        for (int j = 0; j < BATCH; j++)
            m = fmaxf(fmaxf(m, fmaxf(fabsf(f[j].x), fabsf(f[j].y))), fmaxf(fabsf(f[j].z), fabsf(f[j].w)));
    }
#pragma unroll
    for (int o = 1; o < 32; o *= 2) m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, o));
    float unit, inverse;
    scales(m, unit, inverse);
    if (lane == 0) ux[row] = unit;
    uint2* dst = X2 + (size_t)row * (2 * ROW16) + (lane >> 3) * 16 + (lane & 7);
#pragma unroll 1
    for (int i = 0; i < 16; i += BATCH) {
        if (BATCH < 16) {
#pragma unroll
            for (int j = 0; j < BATCH; j++) f[j] = __ldcs(src + (i + j) * 32);
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            uint2 hi, lo;
            split2(f[j].x, f[j].y, inverse, hi.x, lo.x);
            split2(f[j].z, f[j].w, inverse, hi.y, lo.y);
            dst[(i + j) * 64] = hi;
            dst[(i + j) * 64 + 8] = lo;
        }
    }
}

__global__ void __launch_bounds__(512) prep_kernel(
    const float* __restrict__ x, const float* __restrict__ W, const float* __restrict__ V,
    const float* __restrict__ b, const float* __restrict__ c,
    uint2* __restrict__ X2, uint4* __restrict__ W2, float* __restrict__ ux, float* __restrict__ P,
    int* __restrict__ counters) {
    __shared__ float red[16][16];
    const int t = threadIdx.x, lane = t & 31, warp = t >> 5;
    const int blk = blockIdx.x;
    // counters[0] is the next row of x to split; counters[band] counts that band's finished rows
    if (blk == 0 && t < 256) counters[t] = t == 0 ? BAND_ROWS : 0;
    if (blk < WBLOCKS) {
        float v[16][4];
        const int which = blk & 1;
        const int hg = HDIM / 16 - 1 - (blk >> 1);  // the columns needed first are written last
        const int q = t & 3, kg = t >> 2;
        const float* src = (which ? V : W) + hg * 16 + q * 4;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            int k = (i / 8) * 1024 + kg * 8 + (i % 8);
            float4 f = __ldg(reinterpret_cast<const float4*>(src + (size_t)k * HDIM));
            v[i][0] = f.x; v[i][1] = f.y; v[i][2] = f.z; v[i][3] = f.w;
        }
        float bias = 0.0f;
        if (t < 16) bias = __ldg((which ? c : b) + hg * 16 + t);
#pragma unroll
        for (int e = 0; e < 4; e++) {
            float m = 0.0f;
#pragma unroll
            for (int i = 0; i < 16; i++) m = fmaxf(m, fabsf(v[i][e]));
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 4));
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 8));
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 16));
            if (lane < 4) red[warp][q * 4 + e] = m;
        }
        __syncthreads();
        if (t < 16) P[(hg * 16 + t) * 4 + which * 2 + 1] = bias;
#pragma unroll
        for (int e = 0; e < 4; e++) {
            float m = fmaxf(red[lane >> 2][q * 4 + e], red[8 + (lane >> 2)][q * 4 + e]);
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 4));
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 8));
            m = fmaxf(m, __shfl_xor_sync(0xffffffffu, m, 16));
            float unit, inverse;
            scales(m, unit, inverse);
            const int row = hg * 32 + (q >> 1) * 16 + which * 8 + (q & 1) * 4 + e;
            uint4* dst = W2 + (size_t)row * ROW16 + (kg >> 2) * 8 + (kg & 3);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint4 hi, lo;
                split2(v[8 * i + 0][e], v[8 * i + 1][e], inverse, hi.x, lo.x);
                split2(v[8 * i + 2][e], v[8 * i + 3][e], inverse, hi.y, lo.y);
                split2(v[8 * i + 4][e], v[8 * i + 5][e], inverse, hi.z, lo.z);
                split2(v[8 * i + 6][e], v[8 * i + 7][e], inverse, hi.w, lo.w);
                dst[i * 256] = hi;
                dst[i * 256 + 4] = lo;
            }
            if (t < 4) P[(hg * 16 + q * 4 + e) * 4 + which * 2] = unit;
        }
    } else {
        const int row = (blk - WBLOCKS) * 16 + warp;
        if (row < BAND_ROWS) split_row<16>(x, X2, ux, row, lane);
    }
}

// ---------------------------------------------------------------- main product
__device__ __forceinline__ float gate(float g, float v, float slope) {  // slope = -beta * log2(e)
    float e, r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(slope * g));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(1.0f + e));
    return g * r * v;
}
template <int OFFSET> __device__ __forceinline__ void store_if(float* o, float value, int live) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.cs.f32 [%0+%3], %1; }"
                 ::"l"(o), "f"(value), "r"(live), "n"(OFFSET) : "memory");
}
// The gate. Sets hit to ROW if a change of 1.5e-4 in g or v would move the result by over 0.01 * (1 + |result|).
template <int ROW> __device__ __forceinline__ float watched_gate(float g, float v, float slope, int& hit) {
    float e, r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(slope * g));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(1.0f + e));
    const float swish = g * r, result = swish * v;
    const float risk = fmaf(fmaf(r, fabsf(v), fabsf(swish)), 0.015f, -fabsf(result));
    asm volatile("{ .reg .pred p; setp.gt.f32 p, %1, 0f3F800000; selp.b32 %0, %2, %0, p; }"
                 : "+r"(hit) : "f"(risk), "n"(ROW));
    return result;
}
// Appends the output in row `hit` after o to the list, unless hit is negative or the list is full.
__device__ __forceinline__ void report(int hit, float* o, int* counters) {
    const unsigned long long address = (unsigned long long)o + (unsigned long long)(uint32_t)hit * (HDIM * 4);
    asm volatile("{\n.reg .pred p, q;\n.reg .u32 slot;\n.reg .u64 place;\n"
                 "setp.ge.s32 p, %0, 0;\n"
                 "mov.u32 slot, %4;\n"
                 "@p atom.global.add.u32 slot, [%1], 1;\n"
                 "setp.lt.u32 q, slot, %4;\n"
                 "mad.wide.u32 place, slot, 8, %2;\n"
                 "@q st.global.u64 [place], %3;\n}"
                 ::"r"(hit), "l"(counters + LIST_COUNT), "l"(counters + LIST_START), "l"(address), "n"(LIST_CAP)
                 : "memory");
}
template <int J, int END>
__device__ __forceinline__ void emit(float (&total)[NACC], const float4& p, uint32_t units, float* o, int live, float slope, int& hit) {
    if constexpr (J < END) {
        float u0, u1;
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2+%3];" : "=f"(u0), "=f"(u1) : "r"(units), "n"(J * 32) : "memory");
        const float r0 = watched_gate<8 * J>(
            fmaf(total[4 * J], u0 * p.x, p.y), fmaf(total[4 * J + 2], u0 * p.z, p.w), slope, hit);
        const float r1 = watched_gate<8 * J + 1>(
            fmaf(total[4 * J + 1], u1 * p.x, p.y), fmaf(total[4 * J + 3], u1 * p.z, p.w), slope, hit);
        store_if<(8 * J) * HDIM * 4>(o, r0, live);
        store_if<(8 * J + 1) * HDIM * 4>(o, r1, live);
        emit<J + 1, END>(total, p, units, o, live, slope, hit);
    }
}
template <int J, int END>
__device__ __forceinline__ void finish(float (&total)[NACC], uint32_t base, float* o, int live, float slope, int& hit) {
    float4 p;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(p.x), "=f"(p.y), "=f"(p.z), "=f"(p.w)
                 : "r"(base + PARAM_OFF + (threadIdx.x >> 2) * 16) : "memory");
    emit<J, END>(total, p, base + UNIT_OFF + (threadIdx.x & 3) * 8, o, live, slope, hit);
}
__device__ __forceinline__ void release_previous(uint32_t remote_empty, uint32_t s, int active) {
    bar_release(remote_empty + 8 * (s == 0 ? (uint32_t)(NSTAGE - 1) : s - 1), active);
}
// One stage of 32 k. `later` is zero on the first stage of a run, which overwrites the partial sum.
__device__ __forceinline__ void stage_products(float (&part)[NACC], uint32_t base, int wg, uint32_t remote_empty,
                                               int signals, uint32_t& s, uint32_t& phase, int later) {
    const uint32_t at = base + s * STAGE_BYTES;
    const uint64_t da = descriptor(at + wg * 8192);
    const uint64_t db = descriptor(at + 16384);
    bar_wait(base + BAR_OFF + 8 * s, phase);
    begin_products();
    product(part, da + 4, db, later);  // lo * hi
    product(part, da + 6, db + 2, 1);
#if EARLY
    commit_products();
    await_products<1>();
    release_previous(remote_empty, s, later ? signals : 0);
    begin_products();
#endif
    product(part, da, db + 4, 1);      // hi * lo
    product(part, da + 2, db + 6, 1);
    product(part, da, db, 1);          // hi * hi
    product(part, da + 2, db + 2, 1);
    commit_products();
#if !EARLY
    await_products<1>();
    release_previous(remote_empty, s, later ? signals : 0);
#endif
    const bool wrap = s == NSTAGE - 1;
    s = wrap ? 0u : s + 1;
    phase ^= wrap ? 1u : 0u;
}

// One block for each listed output: the factor that cancels is summed in float32, in k order.
__global__ void __launch_bounds__(256) redo_kernel(
    const float* __restrict__ x, const float* __restrict__ W, const float* __restrict__ V,
    const __half* __restrict__ W2, const float4* __restrict__ P, const int* __restrict__ counters,
    float* out, float slope) {
    __shared__ __align__(16) float xs[KDIM];
    __shared__ __align__(16) float ws[KDIM];
    __shared__ float red[2][8];
    const int t = threadIdx.x;
    const int listed = min(counters[LIST_COUNT], (int)LIST_CAP);
    const unsigned long long* list = reinterpret_cast<const unsigned long long*>(counters + LIST_START);
#pragma unroll 1
    for (int i = blockIdx.x; i < listed; i += gridDim.x) {
        const size_t at = (size_t)((list[i] - (unsigned long long)out) >> 2);
        const int h = (int)(at % HDIM);
        const float* xrow = x + (at / HDIM) * KDIM + t;
        const float4 p = P[h];
        const __half* pg = W2 + (size_t)((h >> 3) * 16 + (h & 7)) * (2 * KDIM) + (t >> 5) * 64 + (t & 31);
        const __half* pv = pg + 8 * 2 * KDIM;
        float g = 0.0f, v = 0.0f;
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const float a = xrow[j * 256];
            xs[j * 256 + t] = a;
            g = fmaf(a, (__half2float(pg[j * 512]) + __half2float(pg[j * 512 + 32])) * p.x, g);
            v = fmaf(a, (__half2float(pv[j * 512]) + __half2float(pv[j * 512 + 32])) * p.z, v);
        }
#pragma unroll
        for (int d = 1; d < 32; d *= 2) {
            g += __shfl_xor_sync(0xffffffffu, g, d);
            v += __shfl_xor_sync(0xffffffffu, v, d);
        }
        if ((t & 31) == 0) {
            red[0][t >> 5] = g;
            red[1][t >> 5] = v;
        }
        __syncthreads();
        g = p.y;
        v = p.w;
#pragma unroll
        for (int w = 0; w < 8; w++) {
            g += red[0][w];
            v += red[1][w];
        }
        const bool gate_cancels = fabsf(g) < fabsf(v);
        const float* column = (gate_cancels ? W : V) + (size_t)t * HDIM + h;
        float gathered[8];
#pragma unroll
        for (int j = 0; j < 8; j++) gathered[j] = __ldcg(column + (size_t)j * 256 * HDIM);
#pragma unroll
        for (int j = 0; j < 8; j++) ws[j * 256 + t] = gathered[j];
        __syncthreads();
        if (t == 0) {
            float sum = 0.0f;
#pragma unroll 16
            for (int k = 0; k < KDIM / 4; k++) {
                const float4 a = reinterpret_cast<const float4*>(xs)[k];
                const float4 w = reinterpret_cast<const float4*>(ws)[k];
                sum = fmaf(a.x, w.x, sum);
                sum = fmaf(a.y, w.y, sum);
                sum = fmaf(a.z, w.z, sum);
                sum = fmaf(a.w, w.w, sum);
            }
            if (gate_cancels) g = sum + p.y;
            else v = sum + p.w;
            out[at] = gate(g, v, slope);
        }
        __syncthreads();
    }
}

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) main_kernel(
    const __grid_constant__ CUtensorMap mapW, const __grid_constant__ CUtensorMap mapX,
    const float* x, uint2* X2, float* ux, const float4* P, int* counters, float* out,
    int M, int tiles_m, int tiles, float slope) {
    extern __shared__ __align__(16) unsigned char smem[];
    const uint32_t raw = (uint32_t)__cvta_generic_to_shared(smem);
    const uint32_t base = (raw + 1023u) & ~1023u;
    const uint32_t full = base + BAR_OFF, empty = full + 8 * NSTAGE;
    const int wg = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
    const int rank = blockIdx.x & 1;
    const int first_tile = blockIdx.x >> 1, tile_step = gridDim.x >> 1;

    if (threadIdx.x == 0) {
#pragma unroll
        for (int s = 0; s < NSTAGE; s++) {
            bar_init(full + 8 * s, 1);
            bar_init(empty + 8 * s, 16);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncthreads();
    sync_cluster();

    if (wg == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x >= 288) {
            // spare warps: claim rows of x in order, split them, and count them by band
            const int lane = threadIdx.x & 31;
#pragma unroll 1
            while (true) {
                int row = 0;
                if (lane == 0) row = atomicAdd(counters, 1);
                row = __shfl_sync(0xffffffffu, row, 0);
                if (row >= M) break;
                split_row<4>(x, X2, ux, row, lane);
                __threadfence();
                asm volatile("fence.proxy.async;" ::: "memory");
                __syncwarp();
                if (lane == 0)
                    asm volatile("red.release.gpu.global.add.s32 [%0], %1;"
                                 ::"l"(counters + row / BAND_ROWS), "r"(1) : "memory");
                __nanosleep(8000);
            }
        } else if (threadIdx.x == 256) {
            uint32_t s = 0, phase = 1;
            int known = 1;  // bands of x that are known to be split
#pragma unroll 1
            for (int tile = first_tile; tile < tiles; tile += tile_step) {
                int row0, pn;
                locate(tile, tiles_m, M, row0, pn);
#pragma unroll 1
                while (known <= tile / BAND_TILES) {
                    const int target = min((int)BAND_ROWS, M - known * BAND_ROWS);
                    int seen;
                    do {
                        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counters + known) : "memory");
                    } while (seen < target);
                    asm volatile("fence.proxy.async;" ::: "memory");
                    known++;
                }
                const int rowW = pn * 256 + rank * 128;
#pragma unroll 1
                for (int kb = 0; kb < KBLOCKS; kb++) {
                    const int column = ((kb + pn * ROTATE) & (KBLOCKS - 1)) * 64;
                    const uint32_t to = base + s * STAGE_BYTES, bar = full + 8 * s;
                    bar_wait(empty + 8 * s, phase);
                    bar_expect(bar, kb == 32 ? STAGE_BYTES + 1024 + TOKENS * 4 : STAGE_BYTES);
                    if ((kb & 1) == rank) tma_load_both(to + 16384, &mapX, column, row0, bar);
                    tma_load(to, &mapW, column, rowW, bar);
                    if (kb == 32) {  // the previous tile's epilogue ended long ago
                        bulk_load(base + PARAM_OFF, P + (rowW >> 1), 1024, bar);
                        bulk_load(base + UNIT_OFF, ux + row0, TOKENS * 4, bar);
                    }
                    if (++s == NSTAGE) {
                        s = 0;
                        phase ^= 1;
                    }
                }
            }
        }
        __syncwarp();
        sync_cluster();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        const int signals = (threadIdx.x & 31) < 2 ? 1 : 0;
        uint32_t remote_empty;
        asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote_empty) : "r"(empty), "r"(threadIdx.x & 1));

        float total[NACC], part[NACC];
#pragma unroll
        for (int i = 0; i < NACC; i++) {
            total[i] = 0.0f;
            part[i] = 0.0f;
        }
        uint32_t s = 0, phase = 0;
        float* o = out;
#pragma unroll 1
        for (int tile = first_tile; tile < tiles; tile += tile_step) {
            // the first run, with the previous tile's epilogue under it
            const int live = tile != first_tile ? 1 : 0;
            pin(part);
            stage_products(part, base, wg, remote_empty, signals, s, phase, 0);
            int hit = -1;
            finish<0, OCTETS / 4>(total, base, o, live, slope, hit);
            stage_products(part, base, wg, remote_empty, signals, s, phase, 1);
            finish<OCTETS / 4, OCTETS / 2>(total, base, o, live, slope, hit);
            stage_products(part, base, wg, remote_empty, signals, s, phase, 1);
            finish<OCTETS / 2, 3 * OCTETS / 4>(total, base, o, live, slope, hit);
            stage_products(part, base, wg, remote_empty, signals, s, phase, 1);
            finish<3 * OCTETS / 4, OCTETS>(total, base, o, live, slope, hit);
            await_products<0>();
            pin(part);
            release_previous(remote_empty, s, signals);
#pragma unroll
            for (int i = 0; i < NACC; i++) total[i] = __fadd_rn(part[i], 0.0f);
            pin(total);

            report(live ? hit : -1, o, counters);
            __syncwarp();

            // the other runs: the two groups end theirs two stages apart
            int left = KBLOCKS - 4, length = wg ? 2 : 4;
#pragma unroll 1
            do {
                pin(part);
                int j = 0;
#pragma unroll 1
                do {
                    stage_products(part, base, wg, remote_empty, signals, s, phase, j);
                } while (++j < length);
                await_products<0>();
                pin(part);
                release_previous(remote_empty, s, signals);
#pragma unroll
                for (int i = 0; i < NACC; i++) total[i] += part[i];
                pin(total);
                left -= length;
                length = min(left, 4);
            } while (left > 0);

            int row0, pn;
            locate(tile, tiles_m, M, row0, pn);
            o = out + (size_t)(row0 + 2 * (int)(threadIdx.x & 3)) * HDIM + (pn * 128 + rank * 64 + (int)(threadIdx.x >> 2));
        }
        int last_hit = -1;
        finish<0, OCTETS>(total, base, o, first_tile < tiles ? 1 : 0, slope, last_hit);
        report(first_tile < tiles ? last_hit : -1, o, counters);
        __syncwarp();
        sync_cluster();
    }
}

// ---------------------------------------------------------------- general shapes
__global__ void __launch_bounds__(256) plain_kernel(
    const float* __restrict__ x, const float* __restrict__ W, const float* __restrict__ V,
    const float* __restrict__ b, const float* __restrict__ c, float* __restrict__ out,
    long M, int K, int H, double beta) {
    __shared__ double xs[64][17], ws[16][16], vs[16][16];
    const int tx = threadIdx.x & 15, ty = threadIdx.x >> 4;
    const int strips = H / 16;
    const long row0 = (long)(blockIdx.x / strips) * 64;
    const int h = (int)(blockIdx.x % strips) * 16 + tx;
    double g[4] = {0.0, 0.0, 0.0, 0.0}, v[4] = {0.0, 0.0, 0.0, 0.0};
#pragma unroll 1
    for (int k0 = 0; k0 < K; k0 += 16) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const long row = row0 + ty + 16 * i;
            float value = 0.0f;
            if (row < M) value = x[row * K + k0 + tx];
            xs[ty + 16 * i][tx] = (double)value;
        }
        ws[ty][tx] = (double)W[(size_t)(k0 + ty) * H + h];
        vs[ty][tx] = (double)V[(size_t)(k0 + ty) * H + h];
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < 16; k++) {
            const double wk = ws[k][tx], vk = vs[k][tx];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const double a = xs[ty + 16 * i][k];
                g[i] += a * wk;
                v[i] += a * vk;
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const long row = row0 + ty + 16 * i;
        if (row < M) {
            const double gg = g[i] + (double)b[h], vv = v[i] + (double)c[h];
            const double z = fmin(-beta * gg, 700.0);
            out[row * H + h] = (float)(gg / (1.0 + exp(z)) * vv);
        }
    }
}

// ---------------------------------------------------------------- host
static bool make_map(CUtensorMap* map, void* address, uint64_t rows, uint32_t box_rows) {
    cuuint64_t sizes[2] = {(cuuint64_t)(2 * KDIM), (cuuint64_t)rows};
    cuuint64_t strides[1] = {(cuuint64_t)(4 * KDIM)};
    cuuint32_t box[2] = {64, box_rows}, steps[2] = {1, 1};
    return cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, address, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

extern "C" int swiglu_fast(const float* x, const float* W, const float* V, const float* b, const float* c, float* X2, float* W2, float* ux, float* P, int* counters, float* out, int M, double beta, cudaStream_t stream) {
    static int sms = 0;
    if (sms == 0) {
        int device = 0;
        cudaGetDevice(&device);
        cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
        cudaFuncSetAttribute(main_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
    }
    prep_kernel<<<WBLOCKS + (BAND_ROWS + 15) / 16, 512, 0, stream>>>(
        x, W, V, b, c, (uint2*)X2, (uint4*)W2, ux, P, counters);

    CUtensorMap mapW, mapX;
    if (!make_map(&mapW, W2, 2 * (uint64_t)HDIM, 128) || !make_map(&mapX, X2, (uint64_t)M, TOKENS)) return 1;
    const int tiles_m = (M + TOKENS - 1) / TOKENS, tiles = tiles_m * TILES_N;
    int clusters = sms / 2;
    if (clusters > tiles) clusters = tiles;
    main_kernel<<<2 * clusters, 384, SMEM_BYTES, stream>>>(
        mapW, mapX, x, (uint2*)X2, ux, (const float4*)P, counters, out, M, tiles_m, tiles,
        (float)(-beta * 1.4426950408889634));
    redo_kernel<<<3 * sms, 256, 0, stream>>>(
        x, W, V, (const __half*)W2, (const float4*)P, counters, out, (float)(-beta * 1.4426950408889634));
    return 0;
}

extern "C" void swiglu_plain(const float* x, const float* W, const float* V, const float* b, const float* c, float* out, long M, int K, int H, double beta, cudaStream_t stream) {
    const long blocks = (M + 63) / 64 * (H / 16);
    plain_kernel<<<(unsigned)blocks, 256, 0, stream>>>(x, W, V, b, c, out, M, K, H, beta);
}
"""
lib = build(SOURCE, TOKENS=TOKENS, GROUP=GROUP, ROTATE=ROTATE, EARLY=EARLY)


def custom_kernel(data):
    x, W, V, b, c, beta = data
    batch, seq, K = x.shape
    H = W.shape[1]
    M = batch * seq
    options = dict(device=x.device, dtype=torch.float32)
    out = torch.empty((batch, seq, H), **options)
    if K == 2048 and H == 4096 and M % 8 == 0 and 4096 <= M <= (1 << 18):
        X2 = torch.empty((M, K), **options)  # holds fp16 hi and lo parts
        W2 = torch.empty((2 * H, K), **options)
        ux = torch.empty((M,), **options)
        P = torch.empty((H, 4), **options)
        counters = torch.empty((256 + 2 * 2048,), device=x.device, dtype=torch.int32)  # counts, then the list
        lib.swiglu_fast(x, W, V, b, c, X2, W2, ux, P, counters, out, M, float(beta))
    else:
        lib.swiglu_plain(x, W, V, b, c, out, M, K, H, float(beta))
    return out
