"""Partitioned right-angle FFT convolution with a hot loop that fits the instruction cache.

Limit attacked: instruction fetch and issue. DRAM sees x, weight and y once.

A product of real polynomials modulo t^N + i is low - i * high. Rows of up to 1,024 points
take its real part. Rows of 2,048 are two blocks of N = 1,024:
    Y0 = H0 X0,   Y1 = H0 X1 + (H1 + i H0) X0.

Layout: N = R * 32. A warp works on 1,024 points at a time (32 / R rows), 32 points a lane.
  pass 1: quarter-shifted R-point FFT of real input, transposed by stmatrix
  pass 2: centred twiddle (in registers), 32-point FFT, filter product, inverse, twiddle
  pass 3: ldmatrix, inverse R-point FFT, real part stored to global memory
The 32-point transforms share one loop body. TMA lands the next input in the warp's transpose
buffer during pass 3. One persistent block an SM hands out filter and row tasks from a list,
and keeps the filter spectra in a ring in shared memory.
"""

import torch
from warplog_cuda import build

WARPS = 8
SHARE = 3  # how many transforms run through the one loop body
POLICY = 3  # 0: no hints, 1: evict-first loads, 2: streaming stores too, 3: as 1 without prefetch
TUNE = {"SHARE": [3, 2, 1], "WARPS": [12, 8], "POLICY": [1, 0, 2, 3]}

SOURCE = r"""
#include <warplog_hopper.cuh>

namespace fcv {

constexpr int kThreads = FC_WARPS * 32;
constexpr int kHold = FC_WARPS > 8 ? 8 : 16;  // pairs of X0 that stay in registers
constexpr int kPitch = 272;                   // a line: 32 real parts, 32 imaginary parts, padding
constexpr int kBuffer = 32 * kPitch;
constexpr int kRingBytes = 65536;
constexpr int kMaxUnits = 128;
constexpr int kTable = 2 * kMaxUnits + 32;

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

// (a, b) <- (a + r b, a - r b), with r = exp(S 2 pi i A / 256).
template <int A, int S>
__device__ __forceinline__ void butterfly(float2& a, float2& b) {
    const float ax = a.x, ay = a.y, bx = b.x, by = b.y;
    if constexpr (A == 0) {
        a = make_float2(ax + bx, ay + by);
        b = make_float2(ax - bx, ay - by);
    } else if constexpr (A == 64) {
        if constexpr (S > 0) {
            a = make_float2(ax - by, ay + bx);
            b = make_float2(ax + by, ay - bx);
        } else {
            a = make_float2(ax + by, ay - bx);
            b = make_float2(ax - by, ay + bx);
        }
    } else if constexpr (A <= 32 || A >= 96) {
        constexpr float c = (float)cos256(A);
        constexpr float tn = (float)(S * sin256(A) / cos256(A));
        const float p = fmaf(-tn, by, bx);
        const float q = fmaf(tn, bx, by);
        a = make_float2(fmaf(c, p, ax), fmaf(c, q, ay));
        b = make_float2(fmaf(-c, p, ax), fmaf(-c, q, ay));
    } else {
        constexpr float s = (float)(S * sin256(A));
        constexpr float ct = (float)(cos256(A) / (S * sin256(A)));
        const float p = fmaf(ct, bx, -by);
        const float q = fmaf(ct, by, bx);
        a = make_float2(fmaf(s, p, ax), fmaf(s, q, ay));
        b = make_float2(fmaf(-s, p, ax), fmaf(-s, q, ay));
    }
}

// X[k] = sum_n v[OFF + n] exp(S 2 pi i n (k + A / 128) / N), left in bit-reversed order.
template <int N, int A, int S, int OFF, int M>
__device__ __forceinline__ void reg_fft(float2 (&v)[M]) {
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        butterfly<A, S>(v[OFF + i], v[OFF + i + N / 2]);
    }
    if constexpr (N > 2) {
        reg_fft<N / 2, A / 2, S, OFF, M>(v);
        reg_fft<N / 2, A / 2 + 64, S, OFF + N / 2, M>(v);
    }
}

// Levels 2 to 5 of a forward 32-point transform. An inverse reads its output backwards.
__device__ __forceinline__ void fft_body(float2 (&v)[32]) {
    reg_fft<16, 0, -1, 0, 32>(v);
    reg_fft<16, 64, -1, 16, 32>(v);
}

// a * w
__device__ __forceinline__ float2 times(float2 a, float2 w) {
    return make_float2(fmaf(a.x, w.x, -(a.y * w.y)), fmaf(a.x, w.y, a.y * w.x));
}

// a * conj(w)
__device__ __forceinline__ float2 times_conj(float2 a, float2 w) {
    return make_float2(fmaf(a.x, w.x, a.y * w.y), fmaf(a.y, w.x, -(a.x * w.y)));
}

// a * w + c
__device__ __forceinline__ float2 times_plus(float2 a, float2 w, float2 c) {
    return make_float2(fmaf(a.x, w.x, fmaf(-a.y, w.y, c.x)), fmaf(a.x, w.y, fmaf(a.y, w.x, c.y)));
}

// 2 p - u
__device__ __forceinline__ float2 mirror(float2 p, float2 u) {
    return make_float2(fmaf(2.0f, p.x, -u.x), fmaf(2.0f, p.y, -u.y));
}

// Four runs of 32 floats, one float of each for a lane.
template <int OFFSET>
__device__ __forceinline__ void load_four(uint32_t address, float& a, float& b, float& c, float& d) {
    uint32_t r0, r1, r2, r3;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4+%5];"
                 : "=r"(r0), "=r"(r1), "=r"(r2), "=r"(r3)
                 : "r"(address), "n"(OFFSET)
                 : "memory");
    a = __uint_as_float(r0);
    b = __uint_as_float(r1);
    c = __uint_as_float(r2);
    d = __uint_as_float(r3);
}

template <int OFFSET>
__device__ __forceinline__ void store_four(uint32_t address, float a, float b, float c, float d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0+%1], {%2, %3, %4, %5};"
                 :
                 : "r"(address), "n"(OFFSET), "r"(__float_as_uint(a)), "r"(__float_as_uint(b)),
                   "r"(__float_as_uint(c)), "r"(__float_as_uint(d))
                 : "memory");
}

template <int R, int J>
__device__ __forceinline__ void load_input(uint32_t address, float (&in)[32]) {
    constexpr int o = (J / (R / 4)) * R + J % (R / 4);
    load_four<o * 128>(address, in[o], in[o + R / 2], in[o + R / 4], in[o + 3 * R / 4]);
    if constexpr (J + 1 < 8) load_input<R, J + 1>(address, in);
}

template <int R, int POS, int END>
__device__ __forceinline__ void store_lines(uint32_t address, const float2 (&v)[32]) {
    constexpr int index = (POS / R) * R + bit_rev<R>(POS % R);
    store_four<index * kPitch>(address, v[POS].x, v[POS + 1].x, v[POS].y, v[POS + 1].y);
    if constexpr (POS + 2 < END) store_lines<R, POS + 2, END>(address, v);
}

template <int R, int J>
__device__ __forceinline__ void load_lines(uint32_t address, float2 (&v)[32]) {
    constexpr int o = (J / (R / 2)) * R + J % (R / 2);
    load_four<o * kPitch>(address, v[o].x, v[o + R / 2].x, v[o].y, v[o + R / 2].y);
    if constexpr (J + 1 < 16) load_lines<R, J + 1>(address, v);
}

template <int R, int Q>
__device__ __forceinline__ void finish_quarters(uint32_t address, float2 (&v)[32]) {
    constexpr int shift = 8 + 64 * (Q & 1) + 32 * ((Q >> 1) & 1);
    constexpr int from = Q * (R / 4);
    reg_fft<R / 4, shift, -1, from, 32>(v);
    store_lines<R, from, from + R / 4>(address, v);
    if constexpr (from + R / 4 < 32) finish_quarters<R, Q + 1>(address, v);
}

// Pass 1. The first two levels use that the input is real.
template <int R>
__device__ __forceinline__ void first_pass(uint32_t in_address, uint32_t ex_address) {
    constexpr float h = 0.70710678118654752440f;
    constexpr float c = 0.92387953251128675613f;
    constexpr float tn = 0.41421356237309504880f;
    float in[32];
    float2 v[32];
    load_input<R, 0>(in_address, in);
#pragma unroll
    for (int j = 0; j < 8; j++) {
        const int o = (j / (R / 4)) * R + j % (R / 4);
        const float x0 = in[o];
        const float x1 = in[o + R / 4];
        const float x2 = in[o + R / 2];
        const float x3 = in[o + 3 * R / 4];
        const float hb = h * x2;
        const float e0 = x0 + hb;
        const float e1 = x0 - hb;
        const float p0 = fmaf(tn, x3, x1);
        const float q0 = fmaf(tn, x1, x3);
        const float p1 = fmaf(-tn, x1, x3);
        const float q1 = fmaf(tn, x3, -x1);
        v[o] = make_float2(fmaf(c, p0, e0), fmaf(-c, q0, -hb));
        v[o + R / 4] = make_float2(fmaf(-c, p0, e0), fmaf(c, q0, -hb));
        v[o + R / 2] = make_float2(fmaf(c, p1, e1), fmaf(c, q1, hb));
        v[o + 3 * R / 4] = make_float2(fmaf(-c, p1, e1), fmaf(-c, q1, hb));
    }
    __syncwarp();
    finish_quarters<R, 0>(ex_address, v);
}

// Reads the lane's line, weights point n by u^(n - 16), and does the first level. tw[m] = u^m.
__device__ __forceinline__ void twiddle_in(const float4* line, const float2 (&tw)[17],
                                           float2 (&v)[32]) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const float4 ar = line[j];
        const float4 ai = line[8 + j];
        const float4 br = line[4 + j];
        const float4 bi = line[12 + j];
        const float2 a[4] = {make_float2(ar.x, ai.x), make_float2(ar.y, ai.y),
                             make_float2(ar.z, ai.z), make_float2(ar.w, ai.w)};
        const float2 b[4] = {make_float2(br.x, bi.x), make_float2(br.y, bi.y),
                             make_float2(br.z, bi.z), make_float2(br.w, bi.w)};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int n = 4 * j + i;
            if (n == 0) {
                const float ux = fmaf(a[i].x, tw[16].x, fmaf(a[i].y, tw[16].y, b[i].x));
                const float uy = fmaf(a[i].y, tw[16].x, fmaf(-a[i].x, tw[16].y, b[i].y));
                v[0] = make_float2(ux, uy);
                v[16] = make_float2(fmaf(-2.0f, b[i].x, ux), fmaf(-2.0f, b[i].y, uy));
            } else {
                const float2 p = times_conj(a[i], tw[16 - n]);
                const float2 u = times_plus(b[i], tw[n], p);
                v[n] = u;
                v[n + 16] = mirror(p, u);
            }
        }
    }
}

// Weights point n of the inverse transform by u^(16 - n), and writes the lane's line.
__device__ __forceinline__ void twiddle_out(float4* line, const float2 (&tw)[17],
                                            const float2 (&v)[32]) {
#pragma unroll
    for (int j = 0; j < 8; j++) {
        float2 r[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int n = 4 * j + i;
            const int m = n < 16 ? 16 - n : n - 16;
            const float2 z = v[bit_rev<32>((32 - n) & 31)];
            if (n < 16) {
                r[i] = times(z, tw[m]);
            } else if (n == 16) {
                r[i] = z;
            } else {
                r[i] = times_conj(z, tw[m]);
            }
        }
        line[j] = make_float4(r[0].x, r[1].x, r[2].x, r[3].x);
        line[8 + j] = make_float4(r[0].y, r[1].y, r[2].y, r[3].y);
    }
}

// The filter product and the first level of the inverse.
// Positions 2m and 2m + 1 hold the frequencies k and k + 16, with k = bit_rev(m).
template <int P>
__device__ __forceinline__ void filter_product(float2 (&v)[32], float2 (&hold)[32],
                                               const float4* spec, float4* stash,
                                               uint32_t ready, int part) {
    float2 z[32];
    if (P == 1 || part == 0) {
        if constexpr (P == 2) {
#pragma unroll
            for (int m = 0; m < 16; m++) {
                if (m < kHold) {
                    hold[2 * m] = v[2 * m];
                    hold[2 * m + 1] = v[2 * m + 1];
                } else {
                    stash[(m - kHold) * 32] =
                        make_float4(v[2 * m].x, v[2 * m].y, v[2 * m + 1].x, v[2 * m + 1].y);
                }
            }
        }
        mbarrier_wait(ready, 0);
        __syncwarp();
#pragma unroll
        for (int m = 0; m < 16; m++) {
            const int k = bit_rev<16>(m);
            const float4 f = spec[m * 32];
            const float2 p = times(v[2 * m], make_float2(f.x, f.y));
            const float2 u = times_plus(v[2 * m + 1], make_float2(f.z, f.w), p);
            z[k] = u;
            z[k + 16] = mirror(p, u);
        }
    } else {
        const uint32_t second = ready + 8u;
        mbarrier_wait(second, 0);
        __syncwarp();
#pragma unroll
        for (int m = 0; m < 16; m++) {
            const int k = bit_rev<16>(m);
            const float4 g = spec[512 + m * 32];
            const float4 f = spec[m * 32];
            float2 a0, b0;
            if (m < kHold) {
                a0 = hold[2 * m];
                b0 = hold[2 * m + 1];
            } else {
                const float4 s = stash[(m - kHold) * 32];
                a0 = make_float2(s.x, s.y);
                b0 = make_float2(s.z, s.w);
            }
            float2 p = times(a0, make_float2(g.x, g.y));
            p = times_plus(v[2 * m], make_float2(f.x, f.y), p);
            float2 u = times_plus(b0, make_float2(g.z, g.w), p);
            u = times_plus(v[2 * m + 1], make_float2(f.z, f.w), u);
            z[k] = u;
            z[k + 16] = mirror(p, u);
        }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) v[i] = z[i];
}

__device__ __forceinline__ void put(float* to, float value) {
#if FC_POLICY == 2
    __stcs(to, value);
#else
    *to = value;
#endif
}

// The quarter shift and the real part, after the shared body.
template <int STEP>
__device__ __forceinline__ void emit_shared(const float2 (&v)[32], float* out) {
    constexpr int p = bit_rev<32>((32 - STEP) & 31);
    constexpr float c = (float)cos256(2 * STEP);
    constexpr float s = (float)(-sin256(2 * STEP));
    if constexpr (STEP == 0) {
        put(out, v[p].x);
    } else {
        put(out + STEP * 32, fmaf(s, v[p].y, c * v[p].x));
    }
    if constexpr (STEP + 1 < 32) emit_shared<STEP + 1>(v, out);
}

// The last inverse level, the quarter shift and the real part, in four operations a point.
template <int R, int STEP, int M>
__device__ __forceinline__ void emit_row(const float2 (&e)[M], const float2 (&o)[M], float* out) {
    constexpr int m = STEP / 2;
    constexpr int n = m + (STEP % 2) * (R / 2);
    constexpr int p = bit_rev<R / 2>(m);
    constexpr int angle = n * (64 / R);
    constexpr float c0 = (float)cos256(angle);
    constexpr float s0 = (float)(-sin256(angle));
    constexpr float c1 = (float)cos256(5 * angle);
    constexpr float s1 = (float)(-sin256(5 * angle));
    float r;
    if constexpr (n == 0) {
        r = e[p].x + o[p].x;
    } else {
        r = fmaf(s1, o[p].y, fmaf(c1, o[p].x, fmaf(s0, e[p].y, c0 * e[p].x)));
    }
    put(out + n * 32, r);
    if constexpr (STEP + 1 < R) emit_row<R, STEP + 1, M>(e, o, out);
}

struct Job {
    const float* x;
    const float* w;
    int batch;
    int channels;
    int first;  // the block's first channel
};

// A task is (local channel << 16) | (slot + 1). Slot -1 is the filter. A negative task is the end.
template <int R, int P>
__device__ __forceinline__ const float* source_of(const Job& job, int task, int part, int g) {
    constexpr int N = 32 * R;
    constexpr int G = 32 / R;
    const int c = job.first + (task >> 16);
    const int slot = (task & 0xffff) - 1;
    int b = slot * G + g;
    if (G > 1) b = min(b, job.batch - 1);
    const int row = slot < 0 ? c : b * job.channels + c;
    const float* base = slot < 0 ? job.w : job.x;
    return base + (long)(row * P + part) * N;
}

// Run by one lane.
template <int R, int P>
__device__ __forceinline__ void request(const Job& job, int task, int part, uint32_t buffer,
                                        uint32_t full) {
    mbarrier_arrive_expect(full, 4096);
#pragma unroll
    for (int g = 0; g < 32 / R; g++) {
        const float* from = source_of<R, P>(job, task, part, g);
        const uint32_t to = buffer + (uint32_t)(g * R * 128);
#if FC_POLICY == 0
        bulk_load(to, from, full, R * 128);
#else
        const uint64_t evict_first = 0x12F0000000000000ull;
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;"
            :
            : "r"(to), "l"(from), "r"(R * 128), "r"(full), "l"(evict_first)
            : "memory");
#endif
    }
}

// The warp has read its buffer: start the next load, and give up the spectrum if asked to.
template <int R, int P>
__device__ __forceinline__ void hand_over(const Job& job, int next, int next_part, uint32_t buffer,
                                          uint32_t full, int lane, bool release, uint32_t done) {
    fence_proxy_async_shared();
    __syncwarp();
    if (lane == 0) {
        if (next >= 0) request<R, P>(job, next, next_part, buffer, full);
        if (release) mbarrier_arrive(done);
    }
    __syncwarp();
}

template <int R, int P>
__global__ void __launch_bounds__(kThreads, 1)
conv_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y,
            int batch, int channels, int slots, int each, int extra) {
    constexpr int N = 32 * R;
    constexpr int G = 32 / R;
    constexpr int RING = 8 / P;
    constexpr int STASH = P == 2 ? (16 - kHold) * 512 : 0;
    constexpr bool THREE = FC_SHARE == 3 && R == 32;

    extern __shared__ __align__(128) float4 fcv_shared[];
    __shared__ float2 twiddle_table[16 * 32];
    __shared__ uint64_t channel_bars[3 * kMaxUnits];  // H0 ready, second spectrum ready, rows done
    __shared__ uint64_t full_bars[FC_WARPS];
    __shared__ int task_table[kTable];
    __shared__ int task_counter;

    const int tid = (int)threadIdx.x;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int lane = tid & 31;

    const int block = (int)blockIdx.x;
    const int start = block * each + min(block, extra);
    const int count = each + (block < extra ? 1 : 0);
    const int first = start / slots;
    const Job job = {x, w, batch, channels, first};

    // The order of tasks: F0, F1, rows of 0, F2, rows of 1, F3, ...
    {
        const int skipped = start - first * slots;
        const int owned = (skipped + count - 1) / slots + 1;
        const int lead = min(owned, 2);
#pragma unroll 1
        for (int t = tid; t < kTable; t += kThreads) {
            int entry = -1;
            if (t < lead) {
                entry = t << 16;
            } else if (t < count + owned) {
                int place = t - lead + 1 + skipped;
                if (owned >= 2 && place >= (owned - 1) * (slots + 1)) place++;
                const int i = place / (slots + 1);
                const int r = place - i * (slots + 1);
                entry = r == 0 ? ((i + 1) << 16) : ((i << 16) | r);
            }
            task_table[t] = entry;
        }
        if (tid < owned) {
            const int rows = min(skipped + count, (tid + 1) * slots) - max(skipped, tid * slots);
            mbarrier_init(&channel_bars[3 * tid], 1);
            mbarrier_init(&channel_bars[3 * tid + 1], 1);
            mbarrier_init(&channel_bars[3 * tid + 2], rows);
        }
        if (lane == 0) mbarrier_init(&full_bars[warp], 1);
        if (tid == 0) task_counter = FC_WARPS;
        fence_proxy_async();
    }
    __syncthreads();

    float4* const mine = fcv_shared + kRingBytes / 16 + warp * ((kBuffer + STASH) / 16);
    float4* const line = mine + lane * (kPitch / 16);
    float4* const stash = mine + kBuffer / 16 + lane;
    const uint32_t buffer = smem_address(mine);
    const uint32_t full = smem_address(&full_bars[warp]);
    const uint32_t bars = smem_address(&channel_bars[0]);
    const int matrix = lane >> 3;
    const uint32_t in_address =
        buffer + (uint32_t)((((matrix & 1) << 1) | (matrix >> 1)) * (R / 4) * 128 + (lane & 7) * 16);
    const uint32_t ex_address =
        buffer + (uint32_t)((matrix & 1) * (R / 2) * kPitch + (matrix >> 1) * 128 + (lane & 7) * 16);

    int task = __shfl_sync(0xffffffffu, task_table[warp], 0);
    if (lane == 0 && task >= 0) request<R, P>(job, task, 0, buffer, full);
    __syncwarp();

    // u^m for m = 1 to 16, with u = exp(-2 pi i (k1 + 1/4) / N).
#pragma unroll 1
    for (int i = tid; i < 16 * 32; i += kThreads) {
        const int m = (i >> 5) + 1;
        const int k1 = i & (R - 1);
        float s, c;
        sincospif((float)(m * (4 * k1 + 1)) * (1.0f / (float)(2 * N)), &s, &c);
        twiddle_table[i] = make_float2(c, -s);
    }
    __syncthreads();

    float2 tw[17];
    tw[0] = make_float2(1.0f, 0.0f);
#pragma unroll
    for (int m = 1; m <= 16; m++) tw[m] = twiddle_table[(m - 1) * 32 + lane];

    float2 hold[32];
#pragma unroll
    for (int i = 0; i < 32; i++) hold[i] = make_float2(0.0f, 0.0f);

    int turn = 0;
#pragma unroll 1
    while (task >= 0) {
        const int phase = turn & 1;
        const int part = P == 2 ? phase : 0;
        const int next_part = P == 2 ? (phase ^ 1) : 0;
        const bool last_part = part == P - 1;

        int next = task;
        if (last_part) {
            if (lane == 0) next = task_table[atomicAdd(&task_counter, 1)];
            next = __shfl_sync(0xffffffffu, next, 0);
        }

        mbarrier_wait(full, phase);
#if FC_POLICY != 3
        if (lane == 0 && next >= 0) {
#pragma unroll
            for (int g = 0; g < G; g++) {
                const float* ahead = source_of<R, P>(job, next, next_part, g);
                asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                             :
                             : "l"(ahead), "r"(R * 128)
                             : "memory");
            }
        }
#endif
        __syncwarp();

        first_pass<R>(in_address, ex_address);
        __syncwarp();

        const int index = task >> 16;
        const int slot = (task & 0xffff) - 1;
        const bool is_filter = slot < 0;
        float4* const spec = fcv_shared + (index & (RING - 1)) * (512 * P) + lane;
        const uint32_t ready = bars + (uint32_t)(24 * index);
        const uint32_t done = ready + 16u;

        float2 v[32];
        twiddle_in(line, tw, v);

#if FC_SHARE == 1
        fft_body(v);
#else
        const int final_stage = is_filter ? 0 : (THREE ? 2 : 1);
#pragma unroll 1
        for (int stage = 0;; stage++) {
            fft_body(v);
            if (stage == final_stage) break;
            if (!THREE || stage == 0) {
                filter_product<P>(v, hold, spec, stash, ready, part);
            } else {
                if constexpr (THREE) {
                    twiddle_out(line, tw, v);
                    __syncwarp();
                    load_lines<R, 0>(ex_address, v);
                    hand_over<R, P>(job, next, next_part, buffer, full, lane, last_part, done);
#pragma unroll
                    for (int i = 0; i < 16; i++) butterfly<0, -1>(v[i], v[i + 16]);
                }
            }
        }
#endif

        if (!is_filter) {
            const int row = slot * G * channels + first + index;
            float* const out = y + (long)(row * P + part) * N + lane;
            if constexpr (THREE) {
                emit_shared<0>(v, out);
            } else {
#if FC_SHARE == 1
                filter_product<P>(v, hold, spec, stash, ready, part);
                fft_body(v);
#endif
                twiddle_out(line, tw, v);
                __syncwarp();
                load_lines<R, 0>(ex_address, v);
                hand_over<R, P>(job, next, next_part, buffer, full, lane, last_part, done);
#pragma unroll
                for (int g = 0; g < G; g++) {
                    if (g == 0 || slot * G + g < batch) {
                        float2 e[R / 2];
                        float2 o[R / 2];
#pragma unroll
                        for (int m = 0; m < R / 2; m++) {
                            e[m] = v[g * R + 2 * m];
                            o[m] = v[g * R + 2 * m + 1];
                        }
                        reg_fft<R / 2, 0, 1, 0, R / 2>(e);
                        reg_fft<R / 2, 0, 1, 0, R / 2>(o);
                        emit_row<R, 0, R / 2>(e, o, out + (long)g * channels * (N * P));
                    }
                }
            }
        } else {
            hand_over<R, P>(job, next, next_part, buffer, full, lane, false, done);
            if (index >= RING) {
                const uint32_t earlier = done - (uint32_t)(24 * RING);
                mbarrier_wait(earlier, 0);
            }
            __syncwarp();

            // Undo the centring of the twiddles and normalise. The second spectrum is H1 + i H0.
            constexpr float scale = 1.0f / (float)N;
            const float2 factor = make_float2(scale * tw[16].x, scale * tw[16].y);
            float4* const to = spec + part * 512;
#pragma unroll
            for (int m = 0; m < 16; m++) {
                float4 old = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
                if (P == 2 && part != 0) old = spec[m * 32];
                const float2 a = times_plus(v[2 * m], factor, make_float2(-old.y, old.x));
                const float2 b = times_plus(v[2 * m + 1], factor, make_float2(-old.w, old.z));
                to[m * 32] = make_float4(a.x, a.y, b.x, b.y);
            }
            __syncwarp();
            if (lane == 0) {
                const uint32_t finished = ready + (uint32_t)(8 * part);
                mbarrier_arrive(finished);
            }
            __syncwarp();
        }

        task = next;
        turn++;
    }
}

template <int R, int P>
int launch_conv(const float* x, const float* w, float* y, int batch, int channels,
                cudaStream_t stream) {
    constexpr int G = 32 / R;
    constexpr int bytes = kRingBytes + FC_WARPS * (kBuffer + (P == 2 ? (16 - kHold) * 512 : 0));
    static int sms = 0;
    cudaError_t status = cudaFuncSetAttribute(conv_kernel<R, P>,
                                              cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    if (status != cudaSuccess) return (int)status;
    if (sms == 0) {
        int device = 0;
        cudaGetDevice(&device);
        cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
        if (sms < 1) sms = 132;
    }
    const int slots = (batch + G - 1) / G;
    if (slots >= 65535) return 2;
    const int units = slots * channels;
    const int waves = (units + sms * kMaxUnits - 1) / (sms * kMaxUnits);
    const int grid = units < sms ? units : sms * waves;
    conv_kernel<R, P><<<grid, kThreads, bytes, stream>>>(x, w, y, batch, channels, slots,
                                                         units / grid, units % grid);
    return 0;
}

}  // namespace fcv

extern "C" int fftconv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (batch <= 0 || channels <= 0) return 0;
    if (length == 2048) return fcv::launch_conv<32, 2>(x, w, y, batch, channels, stream);
    if (length == 1024) return fcv::launch_conv<32, 1>(x, w, y, batch, channels, stream);
    if (length == 512) return fcv::launch_conv<16, 1>(x, w, y, batch, channels, stream);
    if (length == 256) return fcv::launch_conv<8, 1>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE, FC_WARPS=WARPS, FC_SHARE=SHARE, FC_POLICY=POLICY)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fftconv(x, weight, out, batch, channels, length)
    return out
