"""Fused causal FFT convolution: every input byte is read once, every output byte written once.

Limit attacked: memory traffic, in DRAM (no intermediate leaves the SM) and in shared
memory (one transpose for each direction of the transform).

The product of two real polynomials modulo t^L + i is y_low - i * y_high, so the causal
result is the real part of an L-point complex convolution at frequencies k + 1/4.

Layout: L = R * T. T lanes own a row, with R points each in registers.
  pass 1: quarter-shifted R-point FFT of real input, then a warp-private transpose
  pass 2: twiddle, T-point FFT, filter product, inverse FFT, twiddle, transpose back
  pass 3: inverse R-point FFT, real part only, stored to global memory
Persistent blocks of four warps loop over channels. The warps take turns to put the
channel's filter spectrum in shared memory, and prefetch their next row into registers.
"""

import torch
from warplog_cuda import build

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

// a * conj(w)
__device__ __forceinline__ float2 times_conj(float2 a, float2 w) {
    return make_float2(fmaf(a.x, w.x, a.y * w.y), fmaf(a.y, w.x, -(a.x * w.y)));
}

// The last inverse stage, the quarter shift and the real part, in four operations a point.
template <int R, int T, int STEP, int M>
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
    __stcs(out + n * T, r);
    if constexpr (STEP + 1 < R) {
        emit_row<R, T, STEP + 1, M>(e, o, out);
    }
}

// Load this warp's first task at or after (c, slot). Slot -1 is the filter.
// When no task is left, the first filter is read and never used.
template <int R, int T>
__device__ __forceinline__ void fetch_task(float (&in)[R], const float* x, const float* w,
                                           int batch, int channels, int slots,
                                           int c, int role, int slot, int sub, int t) {
    constexpr int L = R * T;
    constexpr int G = 32 / T;
    while (c < channels && slot >= slots) {
        c += (int)gridDim.x;
        role = (role + 1) & 3;
        slot = (role == 3) ? -1 : role;
    }
    const float* p = w;
    if (c < channels) {
        if (slot < 0) {
            p = w + (long)c * L;
        } else {
            const int b = min(slot * G + sub, batch - 1);
            p = x + ((long)b * channels + c) * L;
        }
    }
    p += t;
#pragma unroll
    for (int i = 0; i < R; i++) in[i] = __ldcs(p + i * T);
}

template <int R, int T, int MINB>
__global__ void __launch_bounds__(128, MINB)
conv_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y,
            int batch, int channels) {
    constexpr int L = R * T;
    constexpr int G = 32 / T;      // rows a warp
    constexpr int PITCH = T + 2;   // float2 a line: an odd number of 16-byte chunks

    extern __shared__ float4 fcv_shared[];
    __shared__ uint64_t bars[2];   // 0: filter is ready, 1: filter is no longer needed

    const int tid = (int)threadIdx.x;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int lane = tid & 31;
    const int sub = lane / T;
    const int t = lane % T;
    const int slots = (batch + G - 1) / G;

    float4* const twiddles = fcv_shared;           // [T / 2][R]
    float4* const spectrum = fcv_shared + L / 2;   // [T / 2][R]
    float4* const ex4 = fcv_shared + L + (warp * G + sub) * (R * PITCH / 2);
    float2* const column = reinterpret_cast<float2*>(ex4) + t;

    float in[R];
    fetch_task<R, T>(in, x, w, batch, channels, slots, (int)blockIdx.x, warp,
                     (warp == 3) ? -1 : warp, sub, t);

    if (tid == 0) {
        mbarrier_init(&bars[0], 32);
        mbarrier_init(&bars[1], 128);
        fence_proxy_async();
    }

    // exp(-2 pi i n2 (k1 + 1/4) / L) for n2 = 2m and 2m + 1.
#pragma unroll 1
    for (int i = tid; i < L / 2; i += 128) {
        const int m = i / R;
        const int k1 = i % R;
        constexpr float unit = 1.0f / (float)(2 * L);
        float s0, c0, s1, c1;
        sincospif((float)((2 * m) * (4 * k1 + 1)) * unit, &s0, &c0);
        sincospif((float)((2 * m + 1) * (4 * k1 + 1)) * unit, &s1, &c1);
        twiddles[i] = make_float4(c0, -s0, c1, -s1);
    }
    __syncthreads();

    int role = warp;
    int lap = 0;
#pragma unroll 1
    for (int c = (int)blockIdx.x; c < channels; c += (int)gridDim.x) {
#pragma unroll 1
        for (int slot = (role == 3) ? -1 : role; slot < slots; slot += 4) {
            const bool is_filter = slot < 0;

            // Pass 1: quarter-shifted R-point transform of real input.
            {
                constexpr float h = 0.70710678118654752440f;
                float2 v[R];
#pragma unroll
                for (int i = 0; i < R / 2; i++) {
                    const float lo = in[i];
                    const float hb = h * in[i + R / 2];
                    v[i] = make_float2(lo + hb, -hb);
                    v[i + R / 2] = make_float2(lo - hb, hb);
                }
                reg_fft<R / 2, 16, -1, 0, R>(v);
#pragma unroll
                for (int p = 0; p < R / 2; p++) column[bit_rev<R>(p) * PITCH] = v[p];
                reg_fft<R / 2, 80, -1, R / 2, R>(v);
#pragma unroll
                for (int p = R / 2; p < R; p++) column[bit_rev<R>(p) * PITCH] = v[p];
            }
            __syncwarp();

            fetch_task<R, T>(in, x, w, batch, channels, slots, c, role, slot + 4, sub, t);

            if (is_filter) {
                mbarrier_wait(&bars[1], lap ^ 1);
            } else {
                mbarrier_wait(&bars[0], lap);
            }
            __syncwarp();

            // Pass 2: each lane takes whole lines of the exchange buffer, in place.
#pragma unroll 1
            for (int j = 0; j < R / T; j++) {
                const int k1 = t + j * T;
                float4* const line = ex4 + k1 * (PITCH / 2);
                float2 a[T];
                float2 tw[T];
#pragma unroll
                for (int m = 0; m < T / 4; m++) {
                    const float4 d0 = line[m];
                    const float4 w0 = twiddles[m * R + k1];
                    const float4 d1 = line[m + T / 4];
                    const float4 w1 = twiddles[(m + T / 4) * R + k1];
                    tw[2 * m] = make_float2(w0.x, w0.y);
                    tw[2 * m + 1] = make_float2(w0.z, w0.w);
                    tw[2 * m + T / 2] = make_float2(w1.x, w1.y);
                    tw[2 * m + 1 + T / 2] = make_float2(w1.z, w1.w);
                    weighted_butterfly(make_float2(d0.x, d0.y), tw[2 * m],
                                       make_float2(d1.x, d1.y), tw[2 * m + T / 2],
                                       a[2 * m], a[2 * m + T / 2]);
                    weighted_butterfly(make_float2(d0.z, d0.w), tw[2 * m + 1],
                                       make_float2(d1.z, d1.w), tw[2 * m + 1 + T / 2],
                                       a[2 * m + 1], a[2 * m + 1 + T / 2]);
                }
                reg_fft<T / 2, 0, -1, 0, T>(a);
                reg_fft<T / 2, 64, -1, T / 2, T>(a);

                if (is_filter) {
                    if (sub == 0) {
                        constexpr float scale = 1.0f / (float)L;
#pragma unroll
                        for (int m = 0; m < T / 2; m++) {
                            spectrum[m * R + k1] =
                                make_float4(scale * a[2 * m].x, scale * a[2 * m].y,
                                            scale * a[2 * m + 1].x, scale * a[2 * m + 1].y);
                        }
                    }
                } else {
                    // Positions 2m and 2m + 1 hold the frequencies k and k + T / 2.
                    float2 z[T];
#pragma unroll
                    for (int k = 0; k < T / 2; k++) {
                        const int m = bit_rev<T / 2>(k);
                        const float4 f = spectrum[m * R + k1];
                        weighted_butterfly(a[2 * m], make_float2(f.x, f.y),
                                           a[2 * m + 1], make_float2(f.z, f.w),
                                           z[k], z[k + T / 2]);
                    }
                    reg_fft<T / 2, 0, 1, 0, T>(z);
                    reg_fft<T / 2, 64, 1, T / 2, T>(z);
#pragma unroll
                    for (int m = 0; m < T / 2; m++) {
                        const float2 r0 = times_conj(z[bit_rev<T>(2 * m)], tw[2 * m]);
                        const float2 r1 = times_conj(z[bit_rev<T>(2 * m + 1)], tw[2 * m + 1]);
                        line[m] = make_float4(r0.x, r0.y, r1.x, r1.y);
                    }
                }
            }
            __syncwarp();

            if (is_filter) {
                mbarrier_arrive(&bars[0]);
            } else {
                if (slot + 4 >= slots) mbarrier_arrive(&bars[1]);

                // Pass 3: a lane reads only the column that it will write next.
                const int b = slot * G + sub;
                if (b < batch) {
                    float2 e[R / 2];
                    float2 o[R / 2];
#pragma unroll
                    for (int m = 0; m < R / 2; m++) e[m] = column[(2 * m) * PITCH];
#pragma unroll
                    for (int m = 0; m < R / 2; m++) o[m] = column[(2 * m + 1) * PITCH];
                    reg_fft<R / 2, 0, 1, 0, R / 2>(e);
                    reg_fft<R / 2, 0, 1, 0, R / 2>(o);
                    emit_row<R, T, 0, R / 2>(e, o, y + ((long)b * channels + c) * L + t);
                }
            }
            __syncwarp();
        }

        // A warp without rows in this channel still keeps in step with both barriers.
        if (role >= slots) {
            mbarrier_wait(&bars[0], lap);
            __syncwarp();
            mbarrier_arrive(&bars[1]);
        }
        role = (role + 1) & 3;
        lap ^= 1;
    }
}

template <int R, int T, int MINB>
int launch_conv(const float* x, const float* w, float* y, int batch, int channels,
                cudaStream_t stream) {
    constexpr int bytes = 16 * R * T + 4 * (32 / T) * R * (T + 2) * 8;
    static int resident = 0;
    cudaError_t status = cudaFuncSetAttribute(conv_kernel<R, T, MINB>,
                                              cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    if (status != cudaSuccess) return (int)status;
    if (resident == 0) {
        int device = 0;
        int sms = 0;
        int per_sm = 0;
        cudaGetDevice(&device);
        cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, conv_kernel<R, T, MINB>, 128,
                                                      (size_t)bytes);
        if (sms < 1) sms = 132;
        if (per_sm < 1) per_sm = 1;
        resident = sms * per_sm;
    }
    const int grid = channels < resident ? channels : resident;
    conv_kernel<R, T, MINB><<<grid, 128, bytes, stream>>>(x, w, y, batch, channels);
    return 0;
}

}  // namespace fcv

extern "C" int fftconv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (batch <= 0 || channels <= 0) return 0;
    if (length == 2048) return fcv::launch_conv<64, 32, 2>(x, w, y, batch, channels, stream);
    if (length == 1024) return fcv::launch_conv<32, 32, 2>(x, w, y, batch, channels, stream);
    if (length == 512) return fcv::launch_conv<32, 16, 3>(x, w, y, batch, channels, stream);
    if (length == 256) return fcv::launch_conv<16, 16, 4>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fftconv(x, weight, out, batch, channels, length)
    return out
