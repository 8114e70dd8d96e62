"""RK4 for the heat equation as two fused double-stencil passes a step.

With A = dt * f (linear, zero on the border), one RK4 step is exactly
    1 + A + A^2/2 + A^3/6 + A^4/24 = (1 + a0 A + b0 A^2)(1 + a1 A + b1 A^2).
Each factor is one launch that reads and writes the grid once.

Layout: a block owns a 56 x 40 tile and streams along z. TMA fills a ring of planes of u.
Warps 0-3 compute w = A u on the tile plus its rim into shared memory; warps 4-7 trail them and
compute u + (a + b A) w. A thread owns a float4 times several rows, and keeps 8 partial sums a
cell along z. The stencil is divided by its outermost z tap, so the newest sum is the plane itself.

Limit attacked: issue bubbles that keep the passes off the DRAM rate. The two roles run out of
phase, and every wait is followed by work that needs registers only.
"""

import torch
from warplog_cuda import build

UNROLL_BY = 1
SPLIT_BAR = 0
FLIP = 1
PROMO = 2
TUNE = {"UNROLL_BY": [2, 1], "SPLIT_BAR": [1, 0], "FLIP": [1, 0], "PROMO": [2, 0, 3]}

SOURCE = r"""
constexpr int kR1 = 6;
constexpr int kR2 = 5;
constexpr int kTX = 56;
constexpr int kTY = 8 * kR2;
constexpr int kUP = 72;                       // pitch of a plane of u
constexpr int kUH = kTY + 16;
constexpr int kWP = 64;                       // pitch of a plane of w
constexpr int kWH = kTY + 8;
constexpr int kUS = kUP * kUH;
constexpr int kWS = kWP * kWH;
constexpr int kNS = 12;                       // ring slots
constexpr int kAhead = 4;
constexpr int kSmem = (kNS * kUS + 2 * kWS) * 4 + 128;
constexpr int kFull = 1;                      // named barriers 1, 2
constexpr int kEmpty = 3;                     // named barriers 3, 4

// Divided by the outermost z tap: centre, x1..4, y1..4, then (centre, scale) of each factor.
__constant__ float kCoef[16];

__global__ void coef_kernel(const float* alpha, const float* hx, const float* hy, const float* hz,
                            float* dst, double a0, double b0, double a1, double b1) {
    const int t = threadIdx.x;
    if (t >= 16) return;
    const double al = alpha[0], x = hx[0], y = hy[0], z = hz[0];
    const double rx = al / (x * x), ry = al / (y * y), rz = al / (z * z);
    const double dt = 0.05 / (rx + ry + rz);
    const double g = -rz * dt / 560.0;
    const double centre = (-205.0 / 72.0) * 0.05;
    double v = 0.0;
    if (t == 0) {
        v = centre / g;
    } else if (t <= 8) {
        const int d = (t - 1) & 3;
        const double c = d == 0 ? 8.0 / 5.0 : (d == 1 ? -1.0 / 5.0 : (d == 2 ? 8.0 / 315.0 : -1.0 / 560.0));
        v = c * (t <= 4 ? rx : ry) * dt / g;
    } else if (t <= 12) {
        const double a = t <= 10 ? a0 : a1, b = t <= 10 ? b0 : b1;
        v = (t & 1) ? (a / b + centre) / g : b * g * g;
    }
    dst[t] = (float)v;
}

__device__ __forceinline__ float4 fma4(float c, const float4 v, const float4 s) {
    return make_float4(fmaf(c, v.x, s.x), fmaf(c, v.y, s.y), fmaf(c, v.z, s.z), fmaf(c, v.w, s.w));
}

__device__ __forceinline__ float4 add4(const float4 a, const float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

__device__ __forceinline__ float4 ld4(const float* p) { return *reinterpret_cast<const float4*>(p); }

__device__ __forceinline__ void named_sync(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }

__device__ __forceinline__ void named_arrive(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

__device__ __forceinline__ void mbar_wait(uint32_t bar, uint32_t parity) {
    uint32_t ok;
    do {
        asm volatile(
            "{\n.reg .pred p;\n"
            "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
            "selp.u32 %0, 1, 0, p;\n}\n"
            : "=r"(ok) : "r"(bar), "r"(parity) : "memory");
    } while (!ok);
}

__device__ __forceinline__ void tma_plane(const CUtensorMap* map, uint32_t dst, uint32_t bar, int x, int y, int z) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(kUS * 4) : "memory");
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
        ::"r"(dst), "l"(map), "r"(bar), "r"(x), "r"(y), "r"(z) : "memory");
}

__device__ __forceinline__ void sts_if(uint32_t addr, const float4 v, uint32_t cond) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n"
        "@p st.shared.v4.f32 [%0], {%1, %2, %3, %4};\n}\n"
        ::"r"(addr), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(cond) : "memory");
}

__device__ __forceinline__ void stg_if(float* p, const float4 v, uint32_t cond) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n"
        "@p st.global.v4.f32 [%0], {%1, %2, %3, %4};\n}\n"
        ::"l"(p), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(cond) : "memory");
}

// The y terms among a thread's own rows, for the plane fed last: its values are in slot 7 and its
// sum in slot 3. It needs no loads, so it is put off until it can cover those of the next plane.
template <int NR>
__device__ __forceinline__ void own_rows(float4 (&a)[NR][8]) {
#pragma unroll
    for (int j = 0; j < NR; ++j) {
#pragma unroll
        for (int m = 0; m < NR; ++m) {
            const int d = m > j ? m - j : j - m;
            if (d >= 1 && d <= 4) a[m][3] = fma4(kCoef[4 + d], a[j][7], a[m][3]);
        }
    }
}

// Feeds plane p (own values vc, the rest at s) into the partial sums.
// On entry a[j][k] belongs to plane p - 4 + k, and slot 0 has been used up.
template <int NR, int PITCH>
__device__ __forceinline__ void feed_plane(float4 (&a)[NR][8], const float4 (&vc)[NR], const float* s,
                                           const float centre) {
    constexpr float z1 = -896.0f, z2 = 112.0f, z3 = (float)(-128.0 / 9.0);
#pragma unroll
    for (int j = 0; j < NR; ++j) {
        const float4 vl = ld4(s + j * PITCH - 4);
        const float4 vr = ld4(s + j * PITCH + 4);
        float4 hv[8];
#pragma unroll
        for (int h = 0; h < 8; ++h) {
            if (h * NR / 8 == j) {
                const int i = (h & 1) ? NR + h / 2 : h / 2 - 4;
                hv[h] = ld4(s + i * PITCH);
            }
        }
        const float4 v = vc[j];

        // z: shift through the destinations
        a[j][0] = fma4(z3, v, a[j][1]);
        a[j][1] = fma4(z2, v, a[j][2]);
        a[j][2] = fma4(z1, v, a[j][3]);
        a[j][3] = fma4(centre, v, a[j][4]);
        a[j][4] = fma4(z1, v, a[j][5]);
        a[j][5] = fma4(z2, v, a[j][6]);
        a[j][6] = fma4(z3, v, a[j][7]);
        a[j][7] = v;

        // x
        const float e[12] = {vl.x, vl.y, vl.z, vl.w, v.x, v.y, v.z, v.w, vr.x, vr.y, vr.z, vr.w};
#pragma unroll
        for (int d = 1; d <= 4; ++d) {
            const float c = kCoef[d];
            a[j][3].x = fmaf(c, e[4 - d] + e[4 + d], a[j][3].x);
            a[j][3].y = fmaf(c, e[5 - d] + e[5 + d], a[j][3].y);
            a[j][3].z = fmaf(c, e[6 - d] + e[6 + d], a[j][3].z);
            a[j][3].w = fmaf(c, e[7 - d] + e[7 + d], a[j][3].w);
        }

        // y: a share of the halo rows (slot 3 once shifted, slot 4 before)
#pragma unroll
        for (int h = 0; h < 8; ++h) {
            if (h * NR / 8 == j) {
                const int i = (h & 1) ? NR + h / 2 : h / 2 - 4;
#pragma unroll
                for (int m = 0; m < NR; ++m) {
                    const int d = m > i ? m - i : i - m;
                    if (d <= 4) {
                        const int k = m <= j ? 3 : 4;
                        a[m][k] = fma4(kCoef[4 + d], hv[h], a[m][k]);
                    }
                }
            }
        }
    }
}

// lo: planes and rows within lo of a face are not written. flip: walk z downwards, cut tiles first.
template <int NFIX>
__global__ void __launch_bounds__(256, 1)
pass_kernel(const __grid_constant__ CUtensorMap map, float* __restrict__ out, int nrun, int tilesx,
            int nfull, int rem, int nch, int factor, int lo, int flip) {
    extern __shared__ __align__(1024) float smem[];
    const int n = NFIX ? NFIX : nrun;
    float* us = smem;
    float* ws = smem + kNS * kUS;
    const uint32_t us_a = (uint32_t)__cvta_generic_to_shared(smem);
    const uint32_t ws_a = us_a + kNS * kUS * 4;
    const uint32_t bar_a = ws_a + 2 * kWS * 4;
    const int tid = threadIdx.x;

    int tile = blockIdx.x;
    if (flip) {
        const int ncut = (int)gridDim.x - nfull;
        tile = tile < ncut ? tile + nfull : tile - ncut;
    }
    int z0 = lo, z1 = n - lo;
    if (tile >= nfull) {
        const int r = tile - nfull;
        const int chunk = r / rem;
        const int len = n - 2 * lo;
        tile = nfull + (r - chunk * rem);
        z0 = lo + chunk * len / nch;
        z1 = lo + (chunk + 1) * len / nch;
    }
    const int by = tile / tilesx;
    const int x0 = (tile - by * tilesx) * kTX;
    const int y0 = by * kTY;
    const int p0 = z0 > 8 ? z0 - 8 : 0;
    const int count = (z1 + 8 - p0 + 1) & ~1;   // planes fed: even, at least 10
    const int zs = flip ? -1 : 1;
    const int zb = flip ? n - 1 - p0 : p0;      // where the first plane fed lies in memory

    if (tid == 128) {
        for (int i = 0; i < kNS; ++i)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(bar_a + 8 * i) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncwarp();
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
    if (tid == 128) {
        for (int i = 0; i < kAhead; ++i)
            tma_plane(&map, us_a + i * (kUS * 4), bar_a + 8 * i, x0 - 8, y0 - 8, zb + zs * i);
    }
    for (int i = tid; i < 2 * kWS / 4; i += 256)
        reinterpret_cast<float4*>(ws)[i] = make_float4(0.f, 0.f, 0.f, 0.f);
    __syncthreads();

    const int role = __shfl_sync(0xffffffffu, tid >> 7, 0);
    const int tx = tid & 15, ty = (tid & 127) >> 4;

    if (role == 0) {
        // ---- w = A u, zero outside the interior; the first 8 planes written are never read ----
        float4 a[kR1][8];
#pragma unroll
        for (int j = 0; j < kR1; ++j) {
#pragma unroll
            for (int k = 0; k < 8; ++k) a[j][k] = make_float4(0.f, 0.f, 0.f, 0.f);
        }
        const int gx = x0 - 4 + 4 * tx, gy = y0 - 4 + ty * kR1;
        uint32_t mask = 0;
#pragma unroll
        for (int j = 0; j < kR1; ++j)
            if (gx >= 4 && gx < n - 4 && gy + j >= 4 && gy + j < n - 4) mask |= 1u << j;
        asm volatile("" : "+r"(mask));
        const float* src = us + (ty * kR1 + 4) * kUP + 4 * tx + 4;
        const uint32_t dst0 = ws_a + (ty * kR1 * kWP + 4 * tx) * 4;
        const int izero = n - p0;   // from here on, w lies in the far border
        int slot = 0;
        uint32_t phase = 0;
#pragma unroll 1
        for (int i = 0; i < count; i += UNROLL_BY) {
#pragma unroll
            for (int h = 0; h < UNROLL_BY; ++h) {
                const int par = UNROLL_BY == 2 ? h : (i & 1);
                const uint32_t dst = dst0 + par * (kWS * 4);
                const float* s = src + slot * kUS;
                if (SPLIT_BAR) named_sync(kEmpty + par);
                mbar_wait(bar_a + 8 * slot, phase);
                float4 v[kR1];
#pragma unroll
                for (int j = 0; j < kR1; ++j) v[j] = ld4(s + j * kUP);
                own_rows<kR1>(a);
#pragma unroll
                for (int j = 0; j < kR1; ++j)
                    sts_if(dst + j * (kWP * 4), add4(v[j], a[j][0]), mask & (1u << j));
                if (i + h >= izero) {
#pragma unroll 1
                    for (int j = 0; j < kR1; ++j)
                        sts_if(dst + j * (kWP * 4), make_float4(0.f, 0.f, 0.f, 0.f), 1u);
                }
                if (SPLIT_BAR) named_arrive(kFull + par);
                else named_sync(kFull);
                feed_plane<kR1, kUP>(a, v, s, kCoef[0]);
                ++slot;
                if (h == UNROLL_BY - 1 && slot == kNS) {
                    slot = 0;
                    phase ^= 1u;
                }
            }
        }
        if (SPLIT_BAR) {
            named_sync(kEmpty);
            named_sync(kEmpty + 1);
        }
    } else {
        // ---- out = u + (a + b A) w ----
        if (SPLIT_BAR) {
            named_arrive(kEmpty);
            named_arrive(kEmpty + 1);
        }
        float4 a[kR2][8];
        float4 uu[kR2];
        float inside[kR2];
        const float centre = kCoef[9 + 2 * factor];
        const float scale = kCoef[10 + 2 * factor];
        const int cx = tx < 14 ? tx : 13;
        const int gx = x0 + 4 * cx, gy = y0 + ty * kR2;
        uint32_t rows = 0;
#pragma unroll
        for (int j = 0; j < kR2; ++j) {
#pragma unroll
            for (int k = 0; k < 8; ++k) a[j][k] = make_float4(0.f, 0.f, 0.f, 0.f);
            inside[j] = (gx >= 4 && gx < n - 4 && gy + j >= 4 && gy + j < n - 4) ? scale : 0.f;
            if (tx < 14 && gx < n && gy + j >= lo && gy + j < n - lo) rows |= 1u << j;
        }
        asm volatile("" : "+r"(rows));
        const float* wsrc = ws + (ty * kR2 + 4) * kWP + 4 * cx + 4;
        const float* usrc = us + (ty * kR2 + 8) * kUP + 4 * cx + 8;
        const int turn = (tid & 31) == 0 ? ((tid >> 5) & 3) : 4;   // the warps take turns to issue TMA
        const int ilast = count - kAhead;
#pragma unroll 1
        for (int i = 0; i < 8; ++i) {
            named_sync(SPLIT_BAR ? kFull + (i & 1) : kFull);
            if (tid == 128 && i < ilast)
                tma_plane(&map, us_a + (i + kAhead) * (kUS * 4), bar_a + 8 * (i + kAhead), x0 - 8, y0 - 8,
                          zb + zs * (i + kAhead));
            __syncwarp();
            if (SPLIT_BAR) named_arrive(kEmpty + (i & 1));
        }
#pragma unroll
        for (int j = 0; j < kR2; ++j) uu[j] = ld4(usrc + j * kUP);
        const long plane = (long)n * n;
        const long stride = zs * plane;
        float* dst = out + (long)zb * plane + (long)gy * n + gx;
        int slot = 0;   // where plane i + kAhead goes: the slot of plane i - 8
#pragma unroll 1
        for (int i = 8; i < count; i += UNROLL_BY) {
#pragma unroll
            for (int h = 0; h < UNROLL_BY; ++h) {
                const int par = UNROLL_BY == 2 ? h : (i & 1);
                const int it = i + h;
                const int q = p0 + it - 8;
                const uint32_t live = (uint32_t)(q - z0) < (uint32_t)(z1 - z0) ? rows : 0u;
                const float zin = (uint32_t)(q - 4) < (uint32_t)(n - 8) ? 1.f : 0.f;
                const float* s = wsrc + par * kWS;
                named_sync(SPLIT_BAR ? kFull + par : kFull);
                if ((it & 3) == turn && it < ilast)
                    tma_plane(&map, us_a + slot * (kUS * 4), bar_a + 8 * slot, x0 - 8, y0 - 8,
                              zb + zs * (it + kAhead));
                __syncwarp();
                ++slot;
                if (h == UNROLL_BY - 1 && slot == kNS) slot = 0;
                const float* up = usrc + slot * kUS;   // plane it - 7
                float4 v[kR2];
#pragma unroll
                for (int j = 0; j < kR2; ++j) v[j] = ld4(s + j * kWP);
                own_rows<kR2>(a);
#pragma unroll
                for (int j = 0; j < kR2; ++j)
                    stg_if(dst + j * n, fma4(inside[j] * zin, add4(v[j], a[j][0]), uu[j]), live & (1u << j));
                feed_plane<kR2, kWP>(a, v, s, centre);
#pragma unroll
                for (int j = 0; j < kR2; ++j) uu[j] = ld4(up + j * kUP);
                if (SPLIT_BAR) named_arrive(kEmpty + par);
                dst += stride;
            }
        }
    }
    __syncthreads();
}

static int make_map(CUtensorMap* map, const float* p, int n, int promo) {
    cuuint64_t dims[3] = {(cuuint64_t)n, (cuuint64_t)n, (cuuint64_t)n};
    cuuint64_t strides[2] = {(cuuint64_t)n * 4, (cuuint64_t)n * n * 4};
    cuuint32_t box[3] = {(cuuint32_t)kUP, (cuuint32_t)kUH, 1};
    cuuint32_t step[3] = {1, 1, 1};
    return (int)cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 3, (void*)p, dims, strides, box, step,
                                       CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                       (CUtensorMapL2promotion)promo, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <int NFIX>
static int run_steps(const CUtensorMap& m0, const CUtensorMap& mt, const CUtensorMap& mo, float* tmp, float* out,
                     int n, int steps, int sms, int alternate, cudaStream_t stream) {
    cudaFuncSetAttribute(pass_kernel<NFIX>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSmem);
    int tilesx = (n + kTX - 1) / kTX;
    const int tilesy = (n + kTY - 1) / kTY;
    const int tiles = tilesx * tilesy;
    int nfull = tiles / sms * sms;
    const int rem = tiles - nfull;
    int nch = 1;
    long best = -1;
    for (int c = 1; c <= 16 && c * 12 <= n; ++c) {
        const long cost = (long)((rem * c + sms - 1) / sms) * ((n + c - 1) / c + 19);
        if (best < 0 || cost < best) {
            best = cost;
            nch = c;
        }
    }
    const int grid = nfull + rem * nch;
    int cut = rem > 0 ? rem : 1;
    for (long p = 0; p < 2L * steps; ++p) {
        int factor = (int)(p & 1);
        int lo = p < 2 ? 0 : 4;   // the first step writes the borders of both buffers
        int flip = alternate ? factor : 0;
        const CUtensorMap* map = p == 0 ? &m0 : (factor ? &mt : &mo);
        float* dst = factor ? out : tmp;
        cudaLaunchAttribute attr[1];
        attr[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attr[0].val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t cfg = {};
        cfg.gridDim = dim3(grid);
        cfg.blockDim = dim3(256);
        cfg.dynamicSmemBytes = kSmem;
        cfg.stream = stream;
        cfg.attrs = attr;
        cfg.numAttrs = p == 0 ? 0 : 1;
        void* args[10] = {(void*)map, &dst, &n, &tilesx, &nfull, &cut, &nch, &factor, &lo, &flip};
        void (*kernel)(CUtensorMap, float*, int, int, int, int, int, int, int, int) = pass_kernel<NFIX>;
        const cudaError_t err = cudaLaunchKernelExC(&cfg, (const void*)kernel, args);
        if (err != cudaSuccess) return (int)err;
    }
    return (int)cudaGetLastError();
}

extern "C" int rk4(const float* u0, const float* alpha, const float* hx, const float* hy, const float* hz,
                   float* tmp, float* out, float* coef, int n, int steps, int alternate, int promo,
                   double a0, double b0, double a1, double b1, cudaStream_t stream) {
    coef_kernel<<<1, 32, 0, stream>>>(alpha, hx, hy, hz, coef, a0, b0, a1, b1);
    cudaError_t err = cudaMemcpyToSymbolAsync(kCoef, coef, 16 * sizeof(float), 0, cudaMemcpyDeviceToDevice, stream);
    if (err != cudaSuccess) return (int)err;
    int dev = 0, sms = 132;
    cudaGetDevice(&dev);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, dev);
    alignas(64) CUtensorMap m0;
    alignas(64) CUtensorMap mt;
    alignas(64) CUtensorMap mo;
    int rc = make_map(&m0, u0, n, promo);
    if (rc) return rc;
    rc = make_map(&mt, tmp, n, promo);
    if (rc) return rc;
    rc = make_map(&mo, out, n, promo);
    if (rc) return rc;
    if (n == 600) return run_steps<600>(m0, mt, mo, tmp, out, n, steps, sms, alternate, stream);
    return run_steps<0>(m0, mt, mo, tmp, out, n, steps, sms, alternate, stream);
}
"""
lib = build(SOURCE, UNROLL_BY=UNROLL_BY, SPLIT_BAR=SPLIT_BAR)


def _factor(z):
    """(a, b) of the real factor 1 + a z + b z^2 of RK4's polynomial, for the root near z."""
    for _ in range(30):
        slope = 1 + z + z * z / 2 + z**3 / 6
        z = z - (slope + z**4 / 24) / slope
    w = 1 / z
    return -2.0 * w.real, w.real * w.real + w.imag * w.imag


A0, B0 = _factor(complex(-1.7294, 0.8890))
A1, B1 = _factor(complex(-0.2706, 2.5048))


def custom_kernel(data):
    u0, alpha, hx, hy, hz, n_steps = data
    out = torch.empty_like(u0)
    tmp = torch.empty_like(u0)
    coef = torch.empty(64, dtype=torch.float32, device=u0.device)
    lib.rk4(u0, alpha, hx, hy, hz, tmp, out, coef, int(u0.shape[0]), int(n_steps), FLIP, PROMO, A0, B0, A1, B1)
    return out
