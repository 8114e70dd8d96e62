"""Fused causal FFT convolution whose hot loop fits the instruction cache.

Limit attacked: latency, of instruction fetch and of global loads.

The product of two real polynomials modulo t^N + i is low - i * high, so a causal result
is the real part of an N-point complex convolution at frequencies k + 1/4.
A row is H blocks (1 or 2) of N = T * T points:
    y0 = Re inverse(X0 W0),    y1 = Re inverse(X1 W0 + X0 (W1 + i W0)).

Layout: T lanes own a row, with T points each in registers. Every transform, forward or
inverse (by conjugation), of either block or of a filter, runs through ONE loop body:
T-point FFT, warp-private transpose, twiddle, T-point FFT. The twiddle matrix
w^((j + 1/4)(t + 1/4)) is symmetric, so the same registers serve both directions.
A block of eight warps takes a range of rows in channel-major order. It first puts the
spectra of all its filters in shared memory; after that its warps are independent.
Inputs arrive by bulk copy, one step ahead.
"""

import torch
from warplog_cuda import build

K_PREFETCH = 0  # prefetch the next row into L2
K_POLICY = 0    # 0: loads evict first; 1: loads and stores evict first; 2: no hints
K_TABLE = 0     # eighths of the twiddles that are read from shared memory each time
K_ONE_BODY = 0  # forward and inverse share their code
TUNE = {"K_PREFETCH": [0, 1], "K_POLICY": [0, 1, 2], "K_TABLE": [0, 3], "K_ONE_BODY": [0, 1]}

SOURCE = r"""
#include <warplog_hopper.cuh>

namespace fcv {

// cos(2 pi a / 256), used only at compile time.
__host__ __device__ constexpr double cos256(int a) {
    int r = ((a % 256) + 256) % 256;
    if (r > 128) r = 256 - r;
    if (r == 64) return 0.0;
    double x = r * (3.14159265358979323846 / 128.0);
    double term = 1.0;
    double sum = 1.0;
    for (int i = 1; i <= 20; i++) {
        term = -term * x * x / (double)((2 * i - 1) * (2 * i));
        sum += term;
    }
    return sum;
}

__host__ __device__ constexpr double sin256(int a) { return cos256(a - 64); }

// Bit reversal of i < N, for N up to 64.
template <int N>
__host__ __device__ constexpr int bit_rev(int i) {
    return (((i & 1) << 5) | ((i & 2) << 3) | ((i & 4) << 1) |
            ((i & 8) >> 1) | ((i & 16) >> 3) | ((i & 32) >> 5)) / (64 / N);
}

// (a, b) <- (a + r b, a - r b), with r = exp(-2 pi i A / 256).
template <int A>
__device__ __forceinline__ void butterfly(float2& a, float2& b) {
    const float ax = a.x, ay = a.y, bx = b.x, by = b.y;
    if constexpr (A == 0) {
        a = make_float2(ax + bx, ay + by);
        b = make_float2(ax - bx, ay - by);
    } else if constexpr (A == 64) {
        a = make_float2(ax + by, ay - bx);
        b = make_float2(ax - by, ay + bx);
    } else if constexpr (A <= 32 || A >= 96) {
        constexpr float c = (float)cos256(A);
        constexpr float tn = (float)(-sin256(A) / cos256(A));
        const float p = fmaf(-tn, by, bx);
        const float q = fmaf(tn, bx, by);
        a = make_float2(fmaf(c, p, ax), fmaf(c, q, ay));
        b = make_float2(fmaf(-c, p, ax), fmaf(-c, q, ay));
    } else {
        constexpr float s = (float)(-sin256(A));
        constexpr float ct = (float)(-cos256(A) / sin256(A));
        const float p = fmaf(ct, bx, -by);
        const float q = fmaf(ct, by, bx);
        a = make_float2(fmaf(s, p, ax), fmaf(s, q, ay));
        b = make_float2(fmaf(-s, p, ax), fmaf(-s, q, ay));
    }
}

// X[k] = sum_n v[OFF + n] exp(-2 pi i n (k + A / 128) / N), left in bit-reversed order.
template <int N, int A, int OFF, int M>
__device__ __forceinline__ void reg_fft(float2 (&v)[M]) {
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        butterfly<A>(v[OFF + i], v[OFF + i + N / 2]);
    }
    if constexpr (N > 2) {
        reg_fft<N / 2, A / 2, OFF, M>(v);
        reg_fft<N / 2, A / 2 + 64, OFF + N / 2, M>(v);
    }
}

// u = a wa + b wb, v = a wa - b wb.
__device__ __forceinline__ void weighted_butterfly(float2 a, float2 wa, float2 b, float2 wb,
                                                   float2& u, float2& v) {
    const float px = fmaf(a.x, wa.x, -(a.y * wa.y));
    const float py = fmaf(a.x, wa.y, a.y * wa.x);
    const float ux = fmaf(b.x, wb.x, fmaf(-b.y, wb.y, px));
    const float uy = fmaf(b.x, wb.y, fmaf(b.y, wb.x, py));
    u = make_float2(ux, uy);
    v = make_float2(fmaf(2.0f, px, -ux), fmaf(2.0f, py, -uy));
}

// conj(a w)
__device__ __forceinline__ float2 conj_mul(float2 a, float wx, float wy) {
    return make_float2(fmaf(a.x, wx, -(a.y * wy)), fmaf(-a.x, wy, -(a.y * wx)));
}

// conj(a w) + c
__device__ __forceinline__ float2 conj_mad(float2 a, float wx, float wy, float2 c) {
    return make_float2(fmaf(a.x, wx, fmaf(-a.y, wy, c.x)), fmaf(-a.x, wy, fmaf(-a.y, wx, c.y)));
}

// The quarter shift of real input, and the first butterfly stage.
template <int T, int STEP>
__device__ __forceinline__ void take_input(float2 (&a)[T], const float* in) {
    constexpr int angle = STEP * (64 / T);
    constexpr float ca = (float)cos256(angle);
    constexpr float sa = (float)(-sin256(angle));
    constexpr float cb = (float)cos256(angle + 32);
    constexpr float sb = (float)(-sin256(angle + 32));
    const float xa = in[STEP * T];
    const float xb = in[(STEP + T / 2) * T];
    if constexpr (STEP == 0) {
        a[0] = make_float2(fmaf(cb, xb, xa), sb * xb);
        a[T / 2] = make_float2(fmaf(-cb, xb, xa), cb * xb);
    } else {
        const float px = ca * xa;
        const float py = sa * xa;
        a[STEP] = make_float2(fmaf(cb, xb, px), fmaf(sb, xb, py));
        a[STEP + T / 2] = make_float2(fmaf(-cb, xb, px), fmaf(-sb, xb, py));
    }
    if constexpr (STEP + 1 < T / 2) {
        take_input<T, STEP + 1>(a, in);
    }
}

// The quarter shift and the real part.
template <int T, int STEP>
__device__ __forceinline__ void emit_output(const float2 (&a)[T], float* out) {
    constexpr int p = bit_rev<T>(STEP);
    constexpr float c = (float)cos256(STEP * (64 / T));
    constexpr float s = (float)sin256(STEP * (64 / T));
    float r;
    if constexpr (STEP == 0) {
        r = a[p].x;
    } else {
        r = fmaf(s, a[p].y, c * a[p].x);
    }
#if K_POLICY == 1
    __stcs(out + STEP * T, r);
#else
    out[STEP * T] = r;
#endif
    if constexpr (STEP + 1 < T) {
        emit_output<T, STEP + 1>(a, out);
    }
}

// The shared body. On entry the first butterfly stage has been done.
// On exit position p holds index bit_rev(p).
template <int T, int FROM_TABLE>
__device__ __forceinline__ void transform_body(float2 (&a)[T], const float4 (&tw)[T / 2],
                                               const float4* table, float2* column,
                                               const float4* line) {
    constexpr int PITCH = T + 2;
    __syncwarp();
    reg_fft<T / 2, 0, 0, T>(a);
#pragma unroll
    for (int p = 0; p < T / 2; p++) column[bit_rev<T>(p) * PITCH] = a[p];
    reg_fft<T / 2, 64, T / 2, T>(a);
#pragma unroll
    for (int p = T / 2; p < T; p++) column[bit_rev<T>(p) * PITCH] = a[p];
    __syncwarp();
#pragma unroll
    for (int m = 0; m < T / 4; m++) {
        const float4 d0 = line[m];
        const float4 d1 = line[m + T / 4];
        float4 w0, w1;
        if (m < FROM_TABLE) {
            w0 = table[m * T];
            w1 = table[(m + T / 4) * T];
        } else {
            w0 = tw[m];
            w1 = tw[m + T / 4];
        }
        weighted_butterfly(make_float2(d0.x, d0.y), make_float2(w0.x, w0.y),
                           make_float2(d1.x, d1.y), make_float2(w1.x, w1.y),
                           a[2 * m], a[2 * m + T / 2]);
        weighted_butterfly(make_float2(d0.z, d0.w), make_float2(w0.z, w0.w),
                           make_float2(d1.z, d1.w), make_float2(w1.z, w1.w),
                           a[2 * m + 1], a[2 * m + 1 + T / 2]);
    }
    reg_fft<T / 2, 0, 0, T>(a);
    reg_fft<T / 2, 64, T / 2, T>(a);
}

// The conjugated filter product, and the first butterfly stage of the way back.
// MODE 0: the only block. 1: the first of two, which makes the carry. 2: the second.
template <int T, int MODE>
__device__ __forceinline__ void filter_product(float2 (&a)[T], float2 (&carry)[T],
                                               const float4* spec) {
    float2 z[T];
#pragma unroll
    for (int k = 0; k < T / 2; k++) {
        // Positions 2m and 2m + 1 hold the frequencies k and k + T / 2.
        const int m = bit_rev<T / 2>(k);
        const float4 f = spec[m * T];
        const float2 lo = a[2 * m];
        const float2 hi = a[2 * m + 1];
        if constexpr (MODE == 2) {
            const float2 p = conj_mad(lo, f.x, f.y, carry[2 * m]);
            const float2 q = conj_mad(hi, f.z, f.w, carry[2 * m + 1]);
            z[k] = make_float2(p.x + q.x, p.y + q.y);
            z[k + T / 2] = make_float2(p.x - q.x, p.y - q.y);
        } else {
            if constexpr (MODE == 1) {
                const float4 g = spec[(T / 2 + m) * T];
                carry[2 * m] = conj_mul(lo, g.x, g.y);
                carry[2 * m + 1] = conj_mul(hi, g.z, g.w);
            }
            const float2 p = conj_mul(lo, f.x, f.y);
            const float2 u = conj_mad(hi, f.z, f.w, p);
            z[k] = u;
            z[k + T / 2] = make_float2(fmaf(2.0f, p.x, -u.x), fmaf(2.0f, p.y, -u.y));
        }
    }
#pragma unroll
    for (int k = 0; k < T; k++) a[k] = z[k];
}

template <int T, int H>
__device__ __forceinline__ void apply_filter(float2 (&a)[T], float2 (&carry)[T],
                                             const float4* spec, int h) {
    if constexpr (H == 1) {
        filter_product<T, 0>(a, carry, spec);
    } else {
        if (h == 0) {
            filter_product<T, 1>(a, carry, spec);
        } else {
            filter_product<T, 2>(a, carry, spec);
        }
    }
}

// Store W0 (h = 0) or W1 + i W0 (h = 1), scaled, and without the lane's extra phase.
template <int T, int H>
__device__ __forceinline__ void keep_spectrum(const float2 (&a)[T], float4* spec, int h, int t) {
    constexpr int N = T * T;
    constexpr float unit = (float)(3.14159265358979323846 / (8.0 * N));
    constexpr float scale = 1.0f / (float)N;
    const float th = (float)(4 * t + 1) * unit;   // below 0.1
    const float t2 = th * th;
    const float gx = scale * fmaf(t2, fmaf(t2, 1.0f / 24.0f, -0.5f), 1.0f);
    const float gy = scale * th * fmaf(t2, fmaf(t2, 1.0f / 120.0f, -1.0f / 6.0f), 1.0f);
    float4* const to = spec + h * (N / 2);
#pragma unroll
    for (int m = 0; m < T / 2; m++) {
        float4 o = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        if (H > 1 && h != 0) o = spec[m * T];
        const float2 lo = a[2 * m];
        const float2 hi = a[2 * m + 1];
        to[m * T] = make_float4(fmaf(lo.x, gx, fmaf(-lo.y, gy, -o.y)),
                                fmaf(lo.y, gx, fmaf(lo.x, gy, o.x)),
                                fmaf(hi.x, gx, fmaf(-hi.y, gy, -o.w)),
                                fmaf(hi.y, gx, fmaf(hi.x, gy, o.z)));
    }
}

__device__ __forceinline__ void request_block(uint32_t to, const float* from, uint32_t bar,
                                              int bytes) {
    mbarrier_arrive_expect(bar, bytes);
#if K_POLICY == 2
    bulk_load(to, from, bar, bytes);
#else
    const uint64_t evict_first = 0x12F0000000000000ull;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;"
        :
        : "r"(to), "l"(from), "r"(bytes), "r"(bar), "l"(evict_first)
        : "memory");
#endif
}

__device__ __forceinline__ void warm_l2(const float* from, int bytes) {
#if K_PREFETCH
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(from), "r"(bytes) : "memory");
#endif
}

template <int T, int H, int MINB>
__global__ void __launch_bounds__(256, MINB)
conv_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y,
            int batch, int channels, int per_block, int magic) {
    constexpr int N = T * T;
    constexpr int L = N * H;
    constexpr int G = 32 / T;                    // rows a warp
    constexpr int PITCH = T + 2;                 // float2 a line: an odd number of 16-byte chunks
    constexpr int INP = N + (G > 1 ? 16 : 0);    // floats an input slot
    constexpr int FROM_TABLE = (H == 1) ? 0 : (T == 32 ? K_TABLE : 2);

    extern __shared__ __align__(128) float4 fcv_shared[];
    __shared__ uint64_t bars[9];                 // one a warp for its input; 8: filters are ready

    const int tid = (int)threadIdx.x;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int lane = tid & 31;
    const int sub = (G == 1) ? 0 : lane / T;
    const int t = lane % T;
    const int worker = warp * G + sub;

    const float4* const table = fcv_shared + t;                                   // [T / 2][T]
    float* const slot = reinterpret_cast<float*>(fcv_shared + N / 2) + worker * INP;
    float4* const ex4 = fcv_shared + N / 2 + 2 * G * INP + worker * (T * PITCH / 2);
    float4* const spectra = fcv_shared + N / 2 + 2 * G * INP + 4 * G * T * PITCH + t;
    float2* const column = reinterpret_cast<float2*>(ex4) + t;
    const float4* const line = ex4 + t * (PITCH / 2);
    const uint32_t slot_at = smem_address(slot);
    const uint32_t full = smem_address(&bars[warp]);
    const uint32_t ready = smem_address(&bars[8]);

    // This block's rows, in channel-major order. They span at most 7 channels.
    const int r0 = (int)blockIdx.x * per_block;
    const int rows = min(per_block, batch * channels - r0);
    const int c0 = r0 / batch;
    const int q0 = r0 - c0 * batch;
    const int q_last = q0 + rows - 1;
    const int filters = ((q_last * magic) >> 20) + 1;
    const int filter_jobs = (filters + G - 1) / G;
    const int jobs = filter_jobs + (rows + G - 1) / G;

    // A ragged job repeats its last row or filter, and writes the same values twice.
    int cl;
    int off;
    if (warp < filter_jobs) {
        cl = min(worker, filters - 1);
        off = (c0 + cl) * L;
    } else {
        const int q = min(q0 + (warp - filter_jobs) * G + sub, q_last);
        cl = (q * magic) >> 20;
        off = ((q - cl * batch) * channels + c0 + cl) * L;
    }

    if (lane == 0) {
        mbarrier_init(full, G);
        if (warp == 0) mbarrier_init(ready, 32 * filter_jobs);
        fence_proxy_async();
    }
    __syncwarp();
    if (t == 0 && warp < jobs) {
        const float* const from = (warp < filter_jobs ? w : x) + off;
        request_block(slot_at, from, full, 4 * N);
        if (H > 1) warm_l2(from + N, 4 * N);
    }
    __syncwarp();

    // exp(-2 pi i (j + 1/4) (t + 1/4) / N) for j = 2m and 2m + 1.
#pragma unroll 1
    for (int i = tid; i < N / 2; i += 256) {
        const int m = i / T;
        const int odd = 4 * (i % T) + 1;
        constexpr float unit = 1.0f / (float)(8 * N);
        float sa, ca, sb, cb;
        sincospif((float)((8 * m + 1) * odd) * unit, &sa, &ca);
        sincospif((float)((8 * m + 5) * odd) * unit, &sb, &cb);
        fcv_shared[i] = make_float4(ca, -sa, cb, -sb);
    }
    __syncthreads();

    float4 tw[T / 2];
#pragma unroll
    for (int m = 0; m < T / 2; m++) tw[m] = table[m * T];

    float2 carry[T];
#pragma unroll
    for (int k = 0; k < T; k++) carry[k] = make_float2(0.0f, 0.0f);

    int phase = 0;
#pragma unroll 1
    for (int job = warp; job < jobs; job += 8) {
        const bool is_filter = job < filter_jobs;
        const bool more = job + 8 < jobs;

        // Only a warp's first job can be a filter, so the next one is a row.
        const int q = min(q0 + (job + 8 - filter_jobs) * G + sub, q_last);
        const int next_cl = (q * magic) >> 20;
        const int next_off = ((q - next_cl * batch) * channels + c0 + next_cl) * L;
        float4* const spec = spectra + cl * (L / 2);

#pragma unroll 1
        for (int h = 0; h < H; h++) {
            float2 a[T];
            mbarrier_wait(full, phase);
            phase ^= 1;
            take_input<T, 0>(a, slot + t);
            __syncwarp();

            const bool same_row = h + 1 < H;
            if (t == 0 && (same_row || more)) {
                const float* const from =
                    same_row ? (is_filter ? w : x) + (off + N) : x + next_off;
                request_block(slot_at, from, full, 4 * N);
                if (same_row && more) warm_l2(x + next_off, 4 * L);
            }

#if K_ONE_BODY
            int last = is_filter ? 1 : 0;
#pragma unroll 1
            while (true) {
                transform_body<T, FROM_TABLE>(a, tw, table, column, line);
                asm volatile("" : "+r"(last));
                if (last != 0) break;
                if (job < filter_jobs + 8) mbarrier_wait(ready, 0);
                apply_filter<T, H>(a, carry, spec, h);
                last = 1;
            }
            if (is_filter) {
                keep_spectrum<T, H>(a, spec, h, t);
                if (!same_row) mbarrier_arrive(ready);
            } else {
                emit_output<T, 0>(a, y + (off + h * N + t));
            }
#else
            transform_body<T, FROM_TABLE>(a, tw, table, column, line);
            if (is_filter) {
                keep_spectrum<T, H>(a, spec, h, t);
                if (!same_row) mbarrier_arrive(ready);
            } else {
                if (job < filter_jobs + 8) mbarrier_wait(ready, 0);
                apply_filter<T, H>(a, carry, spec, h);
                transform_body<T, FROM_TABLE>(a, tw, table, column, line);
                emit_output<T, 0>(a, y + (off + h * N + t));
            }
#endif
        }
        cl = next_cl;
        off = next_off;
    }
}

template <int T, int H, int MINB>
int launch_conv(const float* x, const float* w, float* y, int batch, int channels,
                cudaStream_t stream) {
    constexpr int N = T * T;
    constexpr int G = 32 / T;
    constexpr int INP = N + (G > 1 ? 16 : 0);
    constexpr int bytes = 16 * (N / 2 + 2 * G * INP + 4 * G * T * (T + 2) + 7 * (N * H / 2));
    static int sms = 0;
    cudaError_t status = cudaFuncSetAttribute(conv_kernel<T, H, MINB>,
                                              cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    if (status != cudaSuccess) return (int)status;
    if (sms == 0) {
        int device = 0;
        int count = 0;
        cudaGetDevice(&device);
        cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
        sms = count > 0 ? count : 132;
    }
    const int total = batch * channels;
    const int resident = sms * MINB;
    int per_block = (total + resident - 1) / resident;
    per_block = (per_block + 4 * G - 1) / (4 * G) * (4 * G);   // even over the four schedulers
    if (per_block > 6 * batch) per_block = 6 * batch;          // at most 7 channels
    const int grid = (total + per_block - 1) / per_block;
    const int magic = ((1 << 20) + batch - 1) / batch;
    conv_kernel<T, H, MINB><<<grid, 256, bytes, stream>>>(x, w, y, batch, channels, per_block, magic);
    return 0;
}

}  // namespace fcv

extern "C" int fftconv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (batch <= 0 || channels <= 0) return 0;
    if (length == 2048) return fcv::launch_conv<32, 2, 1>(x, w, y, batch, channels, stream);
    if (length == 1024) return fcv::launch_conv<32, 1, 1>(x, w, y, batch, channels, stream);
    if (length == 512) return fcv::launch_conv<16, 2, 2>(x, w, y, batch, channels, stream);
    if (length == 256) return fcv::launch_conv<16, 1, 2>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE, K_PREFETCH=K_PREFETCH, K_POLICY=K_POLICY, K_TABLE=K_TABLE, K_ONE_BODY=K_ONE_BODY)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fftconv(x, weight, out, batch, channels, length)
    return out
