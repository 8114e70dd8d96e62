"""X @ W.T with float32 accuracy.

Small T is bound by a chain of cold memory trips. One launch: warps (and optionally the blocks of a cluster) split k,
and each thread issues all its loads at once. A scout warp starts L2 prefetches and runs through the code without
loading, so instruction misses overlap the data's trip. Products are hi/lo split TF32 MMAs from registers (the odd row
uses FMAs), reduced through shared memory.

Large T is bound by L2 traffic and arithmetic. Rows are scaled and split into float16 hi/lo, then a TMA + wgmma kernel
forms the three products on 128 x 96 tiles. Pairs of blocks share X by multicast.
"""

import torch
from warplog_cuda import build

VARIANT = 3
TUNE = {"VARIANT": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}

# blocks that split k, worker warps, scout warp, bulk prefetch, W and X loads interleaved
S_KS, S_WARPS, S_SCOUT, S_PREFETCH, S_MIX = [
    (1, 8, 1, 1, 0),
    (1, 8, 0, 1, 0),
    (4, 8, 1, 1, 0),
    (1, 8, 1, 1, 1),
    (2, 8, 1, 1, 0),
    (1, 8, 1, 0, 0),
    (1, 8, 0, 1, 1),
    (1, 16, 1, 1, 0),
    (4, 8, 0, 0, 0),
    (1, 8, 0, 0, 0),
][VARIANT]


def wgmma(name, n):
    r = n // 2
    d = ", ".join(f"%{i}" for i in range(r))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(r))
    return f"""__device__ __forceinline__ void {name}(float (&d)[{r}], uint64_t a, uint64_t b, int accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{r + 1}, 0; wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 "
        "{{{d}}}, %{r + 2}, %{r}, p, 1, 1, 0, 0; }}"
        : {outputs} : "l"(b), "r"(accumulate), "l"(a)); }}
"""


SOURCE = "#include <cuda_fp16.h>\n" + wgmma("product96", 96) + r"""
__device__ __forceinline__ void bar_init(uint32_t bar, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(arrivals) : "memory");
}
__device__ __forceinline__ void bar_expect(uint32_t bar, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
__device__ __forceinline__ void bar_wait(uint32_t bar, int parity) {
    asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W; }"
        ::"r"(bar), "r"(parity) : "memory");
}
__device__ __forceinline__ uint32_t in_block(uint32_t address, uint32_t rank) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

// ---------------------------------------------------------------- few rows

template <bool KEEP>
__device__ __forceinline__ void load4(float (&v)[4], const float* p, unsigned on) {
    if constexpr (KEEP) {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; "
            "@p ld.global.nc.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4]; }"
            : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(p), "r"(on));
    } else {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; "
            "@p ld.global.nc.L1::no_allocate.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4]; }"
            : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(p), "r"(on));
    }
}

__device__ __forceinline__ void cut(float v, uint32_t& hi, uint32_t& lo) {
    hi = __float_as_uint(v) & 0xffffe000u;
    lo = __float_as_uint(v - __uint_as_float(hi));
}

__device__ __forceinline__ void mma8(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

constexpr int MT = S_KS == 4 ? 2 : 1, COLS = 12 * MT, KG = S_WARPS / MT;
constexpr int WORKERS = S_WARPS * 32, FEW_THREADS = WORKERS + 32 * S_SCOUT, FEW_GRID = 768 / COLS * S_KS;

#if S_KS > 1
#define FEW_CLUSTER __cluster_dims__(S_KS, 1, 1)
#else
#define FEW_CLUSTER
#endif

template <int NT>
__global__ void FEW_CLUSTER __launch_bounds__(FEW_THREADS, 1)
few_rows(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ out, int rows) {
    constexpr int RP = 8 * NT + 1, KW = 512 / S_KS / KG, NJ = KW / 16;
    constexpr int PITCH = MT == 1 ? 12 : 28, PLANE = RP * PITCH;
    constexpr int PLANES = KG + (S_SCOUT ? (S_KS == 1 ? KG : 1) : 0);
    __shared__ __align__(16) float red[PLANES * PLANE];

    // The scout is the first warp to start, and is numbered after the workers.
#if S_SCOUT
    const unsigned worker = threadIdx.x >= 32 ? 1u : 0u;
    const unsigned tid = worker ? threadIdx.x - 32 : threadIdx.x + WORKERS;
#else
    const unsigned worker = 1u;
    const unsigned tid = threadIdx.x;
#endif
    const unsigned warp = tid >> 5, g = (threadIdx.x >> 2) & 7, t = threadIdx.x & 3;
    const unsigned kg = warp / MT, m = warp % MT, rank = blockIdx.x % S_KS;
    const unsigned c0 = blockIdx.x / S_KS * COLS, r0 = blockIdx.y * RP, last = rows - 1;
    const unsigned k0 = rank * (512 / S_KS) + kg * KW + 4 * t;

#if S_KS > 1
    constexpr int QUADS = COLS / 4, ITEMS = RP * QUADS, PER = (ITEMS + S_KS - 1) / S_KS;
    __shared__ float4 inbox[S_KS * PER];
    __shared__ __align__(8) uint64_t arrived;
    const uint32_t bar = (uint32_t)__cvta_generic_to_shared(&arrived);
    const unsigned count = min((unsigned)PER, (unsigned)ITEMS - rank * PER);
#endif

    if (threadIdx.x == 0) {
#if S_PREFETCH
        if (blockIdx.y == 0 && blockIdx.x <= last)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                ::"l"(x + blockIdx.x * 512u), "r"(2048) : "memory");
#if S_KS == 1
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
            ::"l"(w + (c0 + (blockIdx.y & 1) * 6) * 512u), "r"(6 * 2048) : "memory");
#endif
#endif
        asm volatile("prefetch.global.L2 [%0];" ::"l"(out + (r0 * 768u + c0)) : "memory");
#if S_KS > 1
        bar_init(bar, 1);
        bar_expect(bar, count * S_KS * 16);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
    }
    __syncwarp();

    // Indices past the edge are clamped to a valid row, whose duplicate results are dropped.
    float wa[NJ][4], wb[NJ][4], xv[NJ][NT][4], xe[NJ][4];
    const float* pa = w + ((c0 + 12 * m + g) * 512u + k0);
    const float* pb = w + ((c0 + 12 * m + min(g + 8u, 11u)) * 512u + k0);
#if !S_MIX
#pragma unroll
    for (int j = 0; j < NJ; j++) {
        load4<false>(wa[j], pa + 16 * j, worker);
        load4<false>(wb[j], pb + 16 * j, worker);
    }
#endif
    const float* px[NT];
#pragma unroll
    for (int n = 0; n < NT; n++) px[n] = x + (min(r0 + 8u * n + g, last) * 512u + k0);
    const float* pe = x + (min(r0 + 8u * NT, last) * 512u + k0);
#pragma unroll
    for (int j = 0; j < NJ; j++) {
#if S_MIX
        load4<false>(wa[j], pa + 16 * j, worker);
        load4<false>(wb[j], pb + 16 * j, worker);
#endif
#pragma unroll
        for (int n = 0; n < NT; n++) load4<(MT > 1)>(xv[j][n], px[n] + 16 * j, worker);
        load4<(MT > 1)>(xe[j], pe + 16 * j, worker);
    }
#if S_KS > 1
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif

    float top[NT][4], low[NT][4], s0 = 0.0f, s1 = 0.0f;
#pragma unroll
    for (int n = 0; n < NT; n++) {
#pragma unroll
        for (int i = 0; i < 4; i++) { top[n][i] = 0.0f; low[n][i] = 0.0f; }
    }
#pragma unroll
    for (int j = 0; j < NJ; j++) {
#pragma unroll
        for (int h = 0; h < 4; h += 2) {
            uint32_t ah[4], al[4], bh[NT][2], bl[NT][2];
            cut(wa[j][h], ah[0], al[0]);
            cut(wb[j][h], ah[1], al[1]);
            cut(wa[j][h + 1], ah[2], al[2]);
            cut(wb[j][h + 1], ah[3], al[3]);
#pragma unroll
            for (int n = 0; n < NT; n++) {
                cut(xv[j][n][h], bh[n][0], bl[n][0]);
                cut(xv[j][n][h + 1], bh[n][1], bl[n][1]);
            }
#pragma unroll
            for (int n = 0; n < NT; n++) mma8(low[n], al, bh[n]);
#pragma unroll
            for (int n = 0; n < NT; n++) mma8(top[n], ah, bh[n]);
#pragma unroll
            for (int n = 0; n < NT; n++) mma8(low[n], ah, bl[n]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            s0 = fmaf(wa[j][i], xe[j][i], s0);
            s1 = fmaf(wb[j][i], xe[j][i], s1);
        }
    }

    // The odd row: lane t = 0 ends with column g, lane t = 1 with column g + 8.
    float odd = (t & 1) ? s1 : s0;
    const float other = (t & 1) ? s0 : s1;
    odd += __shfl_xor_sync(0xffffffffu, other, 1);
    odd += __shfl_xor_sync(0xffffffffu, odd, 2);

    float* mine = red + kg * PLANE + 12 * m;  // the scout has a plane of its own
#pragma unroll
    for (int n = 0; n < NT; n++) {
        float* p = mine + (8 * n + 2 * t) * PITCH + g;
        p[0] = top[n][0] + low[n][0];
        p[PITCH] = top[n][1] + low[n][1];
        if (g < 4) {
            p[8] = top[n][2] + low[n][2];
            p[PITCH + 8] = top[n][3] + low[n][3];
        }
    }
    if (g + 8 * t < 12) mine[8 * NT * PITCH + g + 8 * t] = odd;

#if S_KS == 1
    const unsigned r = tid / 12, c = tid % 12;
    float* dst = out + ((r0 + r) * 768u + c0 + c);
    unsigned live = (tid < PLANE && r0 + r <= last) ? 1u : 0u;
    asm volatile("" : "+l"(dst), "+r"(live));
    const float* from = red + (worker ? tid : KG * PLANE + threadIdx.x);
    __syncwarp();
    if (worker) asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory");
    if (tid < PLANE || !worker) {
        float s[4];
#pragma unroll
        for (int q = 0; q < 4; q++) s[q] = from[q * PLANE];
#pragma unroll
        for (int q = 4; q < KG; q++) s[q & 3] += from[q * PLANE];
        const float sum = (s[0] + s[1]) + (s[2] + s[3]);
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }"
            ::"l"(dst), "f"(sum), "r"(live) : "memory");
    }
#else
    __syncwarp();
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    __syncthreads();
    if (tid < ITEMS) {
        const float* from = red + (tid / QUADS) * PITCH + 4 * (tid % QUADS);
        float4 s = *reinterpret_cast<const float4*>(from);
#pragma unroll
        for (int q = 1; q < KG; q++) {
            const float4 v = *reinterpret_cast<const float4*>(from + q * PLANE);
            s.x += v.x; s.y += v.y; s.z += v.z; s.w += v.w;
        }
        const unsigned owner = tid / PER, slot = rank * PER + tid % PER;
        const uint32_t to = in_block((uint32_t)__cvta_generic_to_shared(inbox) + 16 * slot, owner);
        const uint32_t signal_at = in_block(bar, owner);
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
            ::"r"(to), "r"(__float_as_uint(s.x)), "r"(__float_as_uint(s.y)), "r"(__float_as_uint(s.z)),
              "r"(__float_as_uint(s.w)), "r"(signal_at) : "memory");
    }
    __syncwarp();
    if (tid < count) {
        const unsigned item = rank * PER + tid, r = r0 + item / QUADS;
        float4* dst = reinterpret_cast<float4*>(out + (r * 768u + c0 + 4 * (item % QUADS)));
        bar_wait(bar, 0);
        float4 s = inbox[tid];
#pragma unroll
        for (int q = 1; q < S_KS; q++) {
            const float4 v = inbox[q * PER + tid];
            s.x += v.x; s.y += v.y; s.z += v.z; s.w += v.w;
        }
        if (r <= last) *dst = s;
    }
#endif
}

extern "C" void qkv_few(const float* x, const float* w, float* out, int rows, cudaStream_t stream) {
#if S_KS == 1
    if (rows <= 18)
        few_rows<1><<<dim3(FEW_GRID, (rows + 8) / 9), FEW_THREADS, 0, stream>>>(x, w, out, rows);
    else
        few_rows<2><<<dim3(FEW_GRID, (rows + 16) / 17), FEW_THREADS, 0, stream>>>(x, w, out, rows);
#else
    if (rows <= 17)
        few_rows<2><<<dim3(FEW_GRID, 1), FEW_THREADS, 0, stream>>>(x, w, out, rows);
    else
        few_rows<4><<<dim3(FEW_GRID, (rows + 32) / 33), FEW_THREADS, 0, stream>>>(x, w, out, rows);
#endif
}

// ---------------------------------------------------------------- many rows

// Workspace row: 512 hi halves, then 512 lo halves. Rows 0..767 are W, and the rest are X.
__global__ void __launch_bounds__(256)
split_rows(const float* __restrict__ x, const float* __restrict__ w, __half* __restrict__ parts,
           float* __restrict__ units, int total) {
    asm volatile("griddepcontrol.launch_dependents;");
    const int row = blockIdx.x * 8 + (threadIdx.x >> 5), lane = threadIdx.x & 31;
    if (row >= total) return;
    const float4* src = reinterpret_cast<const float4*>(row < 768 ? w + (long)row * 512 : x + (long)(row - 768) * 512);
    float4 v[4];
#pragma unroll
    for (int j = 0; j < 4; j++) v[j] = __ldcs(src + lane + 32 * j);
    float m = 1e-30f;
#pragma unroll
    for (int j = 0; j < 4; j++)
        m = fmaxf(m, fmaxf(fmaxf(fabsf(v[j].x), fabsf(v[j].y)), fmaxf(fabsf(v[j].z), fabsf(v[j].w))));
    const unsigned e = (__reduce_max_sync(0xffffffffu, __float_as_uint(m)) >> 23) - 14;
    const float scale = __uint_as_float((254u - e) << 23);
    if (lane == 0) units[row] = __uint_as_float(e << 23);
    uint2* dst = reinterpret_cast<uint2*>(parts + (long)row * 1024);
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const float a = v[j].x * scale, b = v[j].y * scale, c = v[j].z * scale, d = v[j].w * scale;
        __half2 h0 = __floats2half2_rn(a, b), h1 = __floats2half2_rn(c, d);
        const float2 f0 = __half22float2(h0), f1 = __half22float2(h1);
        __half2 l0 = __floats2half2_rn(a - f0.x, b - f0.y), l1 = __floats2half2_rn(c - f1.x, d - f1.y);
        dst[lane + 32 * j] = make_uint2(*reinterpret_cast<uint32_t*>(&h0), *reinterpret_cast<uint32_t*>(&h1));
        dst[128 + lane + 32 * j] = make_uint2(*reinterpret_cast<uint32_t*>(&l0), *reinterpret_cast<uint32_t*>(&l1));
    }
}

__device__ __forceinline__ void box_load(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(bar) : "memory");
}
__device__ __forceinline__ void box_load_both(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;"
        ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(bar), "h"((unsigned short)3) : "memory");
}
__device__ __forceinline__ uint64_t descriptor(uint32_t address) {
    return uint64_t((address & 0x3FFFF) >> 4) | uint64_t(1) << 16 | uint64_t(1024 >> 4) << 32 | 1ull << 62;
}
template <int n> __device__ __forceinline__ void pin(float (&d)[n]) {
#pragma unroll
    for (int i = 0; i < n; i++) asm volatile("" : "+f"(d[i])::"memory");
}

constexpr int A_BYTES = 128 * 128, B_BYTES = 96 * 128, STAGE_BYTES = 2 * A_BYTES + 2 * B_BYTES;
constexpr int SHARED_BYTES = 4 * STAGE_BYTES + 1024 + 64 + 384;

__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(288, 1)
many_rows(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
          float* units, float* out, int rows) {
    extern __shared__ __align__(16) unsigned char raw[];
    const uint32_t start = (uint32_t)__cvta_generic_to_shared(raw);
    const uint32_t base = (start + 1023u) & ~1023u;
    const uint32_t full = base + 4 * STAGE_BYTES, freed = full + 32;
    float* column_units = reinterpret_cast<float*>(raw + (base - start) + 4 * STAGE_BYTES + 64);
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int n0 = (blockIdx.x & 7) * 96, m0 = (blockIdx.x >> 3) * 128, rank = blockIdx.x & 1;

    if (tid == 256) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&map_a) : "memory");
        asm volatile("prefetch.tensormap [%0];" ::"l"(&map_b) : "memory");
    }
    if (tid == 0) {
#pragma unroll
        for (int s = 0; s < 4; s++) {
            bar_init(full + 8 * s, 1);
            bar_init(freed + 8 * s, 16);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    asm volatile("barrier.cluster.wait;" ::: "memory");
    asm volatile("griddepcontrol.wait;" ::: "memory");

    if (warp == 8) {
        if (lane == 0) {
#pragma unroll 1
            for (int i = 0; i < 8; i++) {
                const int s = i & 3;
                if (i >= 4) bar_wait(freed + 8 * s, 0);
                const uint32_t to = base + s * STAGE_BYTES, bar = full + 8 * s;
                bar_expect(bar, STAGE_BYTES);
                // One block of the pair fetches the hi part of X for both, and the other the lo part.
                box_load_both(to + rank * A_BYTES, &map_a, 512 * rank + 64 * i, 768 + m0, bar);
                box_load(to + 2 * A_BYTES, &map_b, 64 * i, n0, bar);
                box_load(to + 2 * A_BYTES + B_BYTES, &map_b, 512 + 64 * i, n0, bar);
            }
        }
        __syncwarp();
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    } else {
        const int row = m0 + 16 * warp + (lane >> 2);
        const float u0 = __ldcg(units + 768 + min(row, rows - 1));
        const float u1 = __ldcg(units + 768 + min(row + 8, rows - 1));
        if (tid < 96) column_units[tid] = __ldcg(units + n0 + tid);
        asm volatile("bar.sync 1, 256;" ::: "memory");
        const uint32_t release = in_block(freed, lane & 1);

        float top[48], low[48];
#pragma unroll
        for (int i = 0; i < 48; i++) { top[i] = 0.0f; low[i] = 0.0f; }
        pin(top);
        pin(low);
        const uint64_t a_first = descriptor(base + (warp >> 2) * 8192);
        const uint64_t b_first = descriptor(base + 2 * A_BYTES);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int s = i & 3;
            bar_wait(full + 8 * s, i >> 2);
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const uint64_t ah = a_first + ((s * STAGE_BYTES + 32 * j) >> 4), al = ah + (A_BYTES >> 4);
                const uint64_t bh = b_first + ((s * STAGE_BYTES + 32 * j) >> 4), bl = bh + (B_BYTES >> 4);
                product96(low, ah, bl, 1);
                product96(top, ah, bh, 1);
                product96(low, al, bh, 1);
            }
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
            if (i >= 1 && i <= 4) {
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (lane < 2)
                    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                        ::"r"(release + 8 * (i - 1)) : "memory");
            }
        }
        // After this barrier both groups are done with stage 0, which then stages the output.
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        asm volatile("bar.sync 1, 256;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin(top);
        pin(low);
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");

        float* tile = reinterpret_cast<float*>(raw + (base - start)) + warp * (16 * 104);
        const int c = 2 * (lane & 3);
        float* put = tile + (lane >> 2) * 104 + c;
        const float* get = tile + (lane >> 3) * 104 + 4 * (lane & 7);
        const int first = m0 + 16 * warp + (lane >> 3);
        float* p = out + (long)first * 768 + n0 + 4 * (lane & 7);
#pragma unroll
        for (int b = 0; b < 3; b++) {
#pragma unroll
            for (int q = 0; q < 4; q++) {
                const int j = 4 * b + q;
                const float2 u = *reinterpret_cast<const float2*>(column_units + 8 * j + c);
                *reinterpret_cast<float2*>(put + 8 * j) = make_float2(
                    (top[4 * j] + low[4 * j]) * u0 * u.x, (top[4 * j + 1] + low[4 * j + 1]) * u0 * u.y);
                *reinterpret_cast<float2*>(put + 8 * 104 + 8 * j) = make_float2(
                    (top[4 * j + 2] + low[4 * j + 2]) * u1 * u.x, (top[4 * j + 3] + low[4 * j + 3]) * u1 * u.y);
            }
            __syncwarp();
            float4 v[4];
#pragma unroll
            for (int a = 0; a < 4; a++) v[a] = *reinterpret_cast<const float4*>(get + 4 * a * 104 + 32 * b);
#pragma unroll
            for (int a = 0; a < 4; a++)
                if (first + 4 * a < rows) *reinterpret_cast<float4*>(p + 4 * a * 768 + 32 * b) = v[a];
        }
    }
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

static CUresult half_map(CUtensorMap* map, void* base, uint64_t rows, uint32_t box_rows) {
    cuuint64_t sizes[] = {1024, rows}, strides[] = {2048};
    cuuint32_t box[] = {64, box_rows}, steps[] = {1, 1};
    return cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, base, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

extern "C" int qkv_many(const float* x, const float* w, float* out, float* parts, float* units, int rows, cudaStream_t stream) {
    static bool ready = false;
    if (!ready) {
        cudaFuncSetAttribute(many_rows, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
        ready = true;
    }
    const int total = rows + 768;
    CUtensorMap map_a, map_b;
    if (half_map(&map_a, parts, total, 128) != CUDA_SUCCESS) return 1;
    if (half_map(&map_b, parts, total, 96) != CUDA_SUCCESS) return 1;

    split_rows<<<(total + 7) / 8, 256, 0, stream>>>(x, w, reinterpret_cast<__half*>(parts), units, total);

    cudaLaunchAttribute attribute;
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(8 * ((rows + 127) / 128));
    config.blockDim = dim3(288);
    config.dynamicSmemBytes = SHARED_BYTES;
    config.stream = stream;
    config.attrs = &attribute;
    config.numAttrs = 1;
    return (int)cudaLaunchKernelEx(&config, many_rows, map_a, map_b, units, out, rows);
}
"""

lib = build(SOURCE, S_KS=S_KS, S_WARPS=S_WARPS, S_SCOUT=S_SCOUT, S_PREFETCH=S_PREFETCH, S_MIX=S_MIX)


def custom_kernel(data):
    X, W = data
    rows = X.shape[0]
    out = X.new_empty((rows, 768))
    if rows <= 136:
        lib.qkv_few(X, W, out, rows)
    else:
        parts = X.new_empty((rows + 768, 512))  # holds 1024 halves a row
        units = X.new_empty((rows + 768,))
        lib.qkv_many(X, W, out, parts, units, rows)
    return out
