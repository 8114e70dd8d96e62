"""Causal convolution by a fused right-angle FFT, one warp to a transform.

For real x and w of length L, x * w modulo (z^L - i) is y_low + i * y_high, so the causal result is the real part
of one twisted L-point complex FFT convolution: no padding and no untangling.

Layout: L = R * 32. A work item is 2,048 contiguous floats (64 / R channels of one batch entry), held by one warp as
64 complex values a lane. R-point pass with constant twiddles, transpose in shared memory, 32-point FFTs, product with
the filter's spectrum (made by the same warp and kept in shared memory), and the same way back. Warps are persistent
and independent, twiddles stay in registers, and inputs arrive by L2 prefetch and bulk copy.

Limit attacked: DRAM traffic (x is read once and y written once), and then float32 issue slots.
"""

import torch
from warplog_cuda import build

SOURCE = r"""
#include <warplog_hopper.cuh>

#define FC_INLINE __device__ __forceinline__

constexpr int FC_ITEM = 2048;                      // floats in a work item
constexpr int FC_PITCH = 34;                       // complex values in a row of the transpose buffer
constexpr int FC_SPECTRUM_BYTES = 16384;
constexpr int FC_BUFFER_BYTES = 32 * FC_PITCH * 8;
constexpr int FC_WARP_BYTES = FC_SPECTRUM_BYTES + FC_BUFFER_BYTES + 128;

// ---------- compile-time trigonometry: a whole turn is 1024 ----------

__host__ __device__ constexpr double turn_cos(int a) {
    a &= 1023;
    if (a > 512) a = 1024 - a;
    double sign = 1.0;
    if (a > 256) {
        a = 512 - a;
        sign = -1.0;
    }
    if (a == 256) return 0.0;
    double x = a * (6.283185307179586476925 / 1024.0);
    double term = 1.0;
    double sum = 1.0;
    for (int i = 1; i <= 12; ++i) {
        term = -term * x * x / (double)((2 * i - 1) * (2 * i));
        sum += term;
    }
    return sign * sum;
}
__host__ __device__ constexpr double turn_sin(int a) { return turn_cos(a + 768); }

// A twiddle is lead * (1 + i * ratio) if the cosine leads, and lead * (ratio + i) otherwise.
__host__ __device__ constexpr bool cos_leads(int a) { return (a & 511) <= 128 || (a & 511) >= 384; }
__host__ __device__ constexpr double turn_lead(int a) { return cos_leads(a) ? turn_cos(a) : turn_sin(a); }
__host__ __device__ constexpr double turn_ratio(int a) {
    return (cos_leads(a) ? turn_sin(a) : turn_cos(a)) / turn_lead(a);
}

// The factor still owed to output j of the inverse tree of size n and angle a.
__host__ __device__ constexpr double owed_scale(int n, int a, int j) {
    double s = 1.0;
    while (n > 1) {
        n /= 2;
        a /= 2;
        if (j >= n) {
            s *= turn_lead(a);
            j -= n;
        }
    }
    return s;
}

FC_INLINE int reverse6(int k) {
    return ((k & 1) << 5) | ((k & 2) << 3) | ((k & 4) << 1) | ((k & 8) >> 1) | ((k & 16) >> 3) | ((k & 32) >> 5);
}
FC_INLINE int reverse5(int k) { return reverse6(k) >> 1; }

// The register that holds column j = (row, frequency) after the outer pass.
template <int R>
FC_INLINE int column_place(int j) { return (j / R) * R + reverse6(j % R) / (64 / R); }

// ---------- complex arithmetic ----------

FC_INLINE float2 cx_mul(float2 a, float2 t) {
    return make_float2(fmaf(-a.y, t.y, a.x * t.x), fmaf(a.x, t.y, a.y * t.x));
}
FC_INLINE float2 cx_mul_conj(float2 a, float2 t) {
    return make_float2(fmaf(a.y, t.y, a.x * t.x), fmaf(-a.x, t.y, a.y * t.x));
}
// s = a + b t, d = a - b t
FC_INLINE void cx_pair(float2 a, float2 b, float2 t, float2& s, float2& d) {
    const float sx = fmaf(-b.y, t.y, fmaf(b.x, t.x, a.x));
    const float sy = fmaf(b.x, t.y, fmaf(b.y, t.x, a.y));
    s = make_float2(sx, sy);
    d = make_float2(fmaf(2.0f, a.x, -sx), fmaf(2.0f, a.y, -sy));
}

// (a, b) = (a + w b, a - w b), w at angle W
template <int W>
FC_INLINE void fwd_butterfly(float2& a, float2& b) {
    const float2 p = a;
    const float2 q = b;
    if constexpr (W == 0) {
        a = make_float2(p.x + q.x, p.y + q.y);
        b = make_float2(p.x - q.x, p.y - q.y);
    } else if constexpr (W == 256) {
        a = make_float2(p.x - q.y, p.y + q.x);
        b = make_float2(p.x + q.y, p.y - q.x);
    } else {
        constexpr float lead = (float)turn_lead(W);
        constexpr float ratio = (float)turn_ratio(W);
        constexpr bool by_cos = cos_leads(W);
        float tx, ty;
        if constexpr (by_cos) {
            tx = fmaf(-ratio, q.y, q.x);
            ty = fmaf(ratio, q.x, q.y);
        } else {
            tx = fmaf(ratio, q.x, -q.y);
            ty = fmaf(ratio, q.y, q.x);
        }
        a = make_float2(fmaf(lead, tx, p.x), fmaf(lead, ty, p.y));
        b = make_float2(fmaf(-lead, tx, p.x), fmaf(-lead, ty, p.y));
    }
}

// Evaluates a polynomial modulo z^N - e^(iA): place p gets its value at angle (A + 1024 * reverse(p)) / N.
template <int N, int OFF, int A, int M>
FC_INLINE void fwd_tree(float2 (&v)[M]) {
    if constexpr (N >= 2) {
#pragma unroll
        for (int j = 0; j < N / 2; ++j) fwd_butterfly<A / 2>(v[OFF + j], v[OFF + N / 2 + j]);
        fwd_tree<N / 2, OFF, A / 2, M>(v);
        fwd_tree<N / 2, OFF + N / 2, A / 2 + 512, M>(v);
    }
}

// d * conj(w) / lead
template <int W>
FC_INLINE float2 turn_back(float2 d) {
    constexpr float ratio = (float)turn_ratio(W);
    constexpr bool by_cos = cos_leads(W);
    float2 r;
    if constexpr (by_cos) {
        r = make_float2(fmaf(ratio, d.y, d.x), fmaf(-ratio, d.x, d.y));
    } else {
        r = make_float2(fmaf(ratio, d.x, d.y), fmaf(ratio, d.y, -d.x));
    }
    return r;
}

template <int N, int OFF, int A, int J>
FC_INLINE void inv_level(float2 (&v)[64]) {
    if constexpr (J < N / 2) {
        constexpr float rho = (float)(owed_scale(N / 2, A / 2 + 512, J) / owed_scale(N / 2, A / 2, J));
        const float2 p = v[OFF + J];
        const float2 q = v[OFF + N / 2 + J];
        v[OFF + J] = make_float2(fmaf(rho, q.x, p.x), fmaf(rho, q.y, p.y));
        v[OFF + N / 2 + J] = turn_back<A / 2>(make_float2(fmaf(-rho, q.x, p.x), fmaf(-rho, q.y, p.y)));
        inv_level<N, OFF, A, J + 1>(v);
    }
}

// Undoes fwd_tree, up to N and owed_scale. With TWIST, odd places are first multiplied by sigma.
template <int N, int OFF, int A, bool TWIST>
FC_INLINE void inv_tree(float2 (&v)[64], float2 sigma) {
    if constexpr (N == 2 && TWIST) {
        float2 s, d;
        cx_pair(v[OFF], v[OFF + 1], sigma, s, d);
        v[OFF] = s;
        v[OFF + 1] = turn_back<A / 2>(d);
    } else if constexpr (N >= 2) {
        inv_tree<N / 2, OFF, A / 2, TWIST>(v, sigma);
        inv_tree<N / 2, OFF + N / 2, A / 2 + 512, TWIST>(v, sigma);
        inv_level<N, OFF, A, 0>(v);
    }
}

// ---------- the outer passes: R points, modulo u^R - i ----------

template <int R, int OFF>
FC_INLINE void outer_forward(const float (&in)[64], float2 (&v)[64]) {
    if constexpr (OFF < 64) {
#pragma unroll
        for (int j = 0; j < R / 2; ++j) {
            const float a = in[OFF + j];
            const float m = 0.70710678118654752f * in[OFF + R / 2 + j];
            v[OFF + j] = make_float2(a + m, m);
            v[OFF + R / 2 + j] = make_float2(a - m, -m);
        }
        fwd_tree<R / 2, OFF, 128, 64>(v);
        fwd_tree<R / 2, OFF + R / 2, 640, 64>(v);
        outer_forward<R, OFF + R>(in, v);
    }
}

template <int R, int OFF, int J>
FC_INLINE void store_row(const float2 (&v)[64], float* to) {
    if constexpr (J < R / 2) {
        constexpr float low = (float)(owed_scale(R, 256, J) / (32.0 * R));
        constexpr float high = (float)(owed_scale(R, 256, J + R / 2) / (32.0 * R));
        __stcs(to + 32 * (OFF + J), low * v[OFF + J].x);
        __stcs(to + 32 * (OFF + J + R / 2), high * v[OFF + J + R / 2].x);
        store_row<R, OFF, J + 1>(v, to);
    }
}

template <int R, int OFF>
FC_INLINE void outer_inverse(float2 (&v)[64], float2 sigma, float* to, int valid) {
    if constexpr (OFF < 64) {
        inv_tree<R, OFF, 256, (R == 64)>(v, sigma);
        if (OFF == 0 || 32 * OFF < valid) store_row<R, OFF, 0>(v, to);
        outer_inverse<R, OFF + R>(v, sigma, to, valid);
    }
}

// ---------- transposes, 32 columns at a time ----------

template <int R, int S>
FC_INLINE void put_columns(const float2 (&v)[64], float2* across) {
#pragma unroll
    for (int c = 0; c < 32; ++c) across[c * FC_PITCH] = v[column_place<R>(32 * S + c)];
}

template <int R, int S>
FC_INLINE void get_columns(float2 (&v)[64], const float2* across) {
#pragma unroll
    for (int c = 0; c < 32; ++c) v[column_place<R>(32 * S + c)] = across[c * FC_PITCH];
}

FC_INLINE void get_own(float2 (&f)[32], const float4* own) {
#pragma unroll
    for (int q = 0; q < 8; ++q) {
        const float4 a = own[q];
        const float4 b = own[q + 8];
        f[2 * q] = make_float2(a.x, a.y);
        f[2 * q + 1] = make_float2(a.z, a.w);
        f[2 * q + 16] = make_float2(b.x, b.y);
        f[2 * q + 17] = make_float2(b.z, b.w);
    }
}

// ---------- the inner passes: 32 points ----------

// A is 0, or 512 for frequencies shifted by half a bin.
template <int A>
FC_INLINE void inner_forward(float2 (&f)[32], const float2 (&tw)[32]) {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
        float2 a = f[j];
        if (j > 0) a = cx_mul(a, tw[j]);
        float2 b = f[j + 16];
        if (A == 512) b = make_float2(-b.y, b.x);
        cx_pair(a, b, tw[j + 16], f[j], f[j + 16]);
    }
    fwd_tree<16, 0, A / 2, 32>(f);
    fwd_tree<16, 16, A / 2 + 512, 32>(f);
}

FC_INLINE void keep_spectrum(const float2 (&f)[32], float4* spectrum) {
#pragma unroll
    for (int q = 0; q < 16; ++q)
        spectrum[32 * q] = make_float4(f[2 * q].x, f[2 * q].y, f[2 * q + 1].x, f[2 * q + 1].y);
}

// Product with the filter, inverse FFT, twiddles, and the write into the transpose buffer.
FC_INLINE void inner_inverse(const float2 (&f)[32], const float2 (&tw)[32], const float4* spectrum, float4* own) {
    float2 u[32];
#pragma unroll
    for (int q = 0; q < 16; ++q) {
        const float4 h = spectrum[32 * q];
        const int m = reverse5(2 * q);
        const float2 a = cx_mul(f[2 * q], make_float2(h.x, h.y));
        cx_pair(a, f[2 * q + 1], make_float2(h.z, h.w), u[m], u[m + 16]);
    }
    fwd_tree<16, 0, 0, 32>(u);
    fwd_tree<16, 16, 512, 32>(u);
#pragma unroll
    for (int q = 0; q < 16; ++q) {
        float2 a = u[reverse5((32 - 2 * q) & 31)];
        if (q > 0) a = cx_mul_conj(a, tw[2 * q]);
        const float2 b = cx_mul_conj(u[reverse5(31 - 2 * q)], tw[2 * q + 1]);
        own[q] = make_float4(a.x, a.y, b.x, b.y);
    }
}

// The whole warp is done with its buffer: fill it with the next item.
FC_INLINE void refill_buffer(bool issuer, uint32_t to, const float* from, uint32_t bar, int bytes) {
    fence_proxy_async_shared();
    __syncwarp();
    if (issuer) {
        mbarrier_arrive_expect(bar, bytes);
        bulk_load(to, from, bar, bytes);
    }
    __syncwarp();
}

template <int R>
__global__ void __launch_bounds__(256, 1)
right_angle_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y,
                   int batch, int plane, int total, int per_warp) {
    extern __shared__ __align__(128) unsigned char fc_shared[];

    const int lane = threadIdx.x & 31;
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int block_warps = (int)(blockDim.x >> 5);
    // Neighbouring ranges share a scheduler, which evens out the filter transforms.
    const int order = block_warps == 8 ? (warp & 3) * 2 + (warp >> 2) : warp;
    const int first = ((int)blockIdx.x * block_warps + order) * per_warp;
    int left = min(per_warp, total - first);
    if (left <= 0) return;

    unsigned char* mine = fc_shared + warp * FC_WARP_BYTES;
    unsigned char* buffer = mine + FC_SPECTRUM_BYTES;
    float4* spectrum = reinterpret_cast<float4*>(mine) + lane;
    const float* staged = reinterpret_cast<const float*>(buffer) + lane;
    float2* across = reinterpret_cast<float2*>(buffer) + lane;
    float4* own = reinterpret_cast<float4*>(buffer) + lane * (FC_PITCH / 2);
    const uint32_t buffer_at = smem_address(buffer);
    const uint32_t bar = buffer_at + (uint32_t)FC_BUFFER_BYTES;

    int chunk = first / batch;
    int entry = first - chunk * batch;

    if (lane == 0) {
        mbarrier_init(bar, 1);
        fence_proxy_async();
    }
    __syncwarp();
    if (lane == 0) {
        const int bytes = 4 * min((int)FC_ITEM, plane - chunk * FC_ITEM);
        mbarrier_arrive_expect(bar, bytes);
        bulk_load(buffer_at, w + chunk * FC_ITEM, bar, bytes);
    }
    __syncwarp();

    // This lane's twiddles, made while the first load is in flight.
    float2 tw[32];
    float2 sigma = make_float2(1.0f, 0.0f);
    {
        float2* scratch = reinterpret_cast<float2*>(mine) + lane;
        const int odd = 4 * (lane % R) + 1;
#pragma unroll 4
        for (int n = 0; n < 32; ++n) {
            float s, c;
            sincospif((float)(odd * n) * (1.0f / (64.0f * R)), &s, &c);
            scratch[32 * n] = make_float2(c, s);
        }
        __syncwarp();
#pragma unroll
        for (int n = 0; n < 32; ++n) tw[n] = scratch[32 * n];
        if (R == 64) {
            float s, c;
            sincospif((float)lane * (-1.0f / 32.0f), &s, &c);
            sigma = make_float2(c, s);
        }
        __syncwarp();
    }

    bool filter = true;
    int parity = 0;
#pragma unroll 1
    while (left > 0) {
        int next_chunk = chunk;
        int next_entry = entry;
        bool next_filter = false;
        if (!filter) {
            --left;
            if (++next_entry == batch) {
                next_entry = 0;
                ++next_chunk;
                next_filter = true;
            }
        }
        const bool issuer = lane == 0 && left > 0;
        const float* next = (next_filter ? w : x + (long)next_entry * plane) + next_chunk * FC_ITEM;
        const int next_bytes = R == 64 ? 4 * FC_ITEM : 4 * min((int)FC_ITEM, plane - next_chunk * FC_ITEM);
        if (issuer) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(next), "r"(next_bytes) : "memory");
        }

        mbarrier_wait(bar, parity);
        parity ^= 1;
        __syncwarp();

        float2 f0[32], f1[32];
        {
            float in[64];
#pragma unroll
            for (int i = 0; i < 64; ++i) in[i] = staged[32 * i];
            __syncwarp();
            float2 v[64];
            outer_forward<R, 0>(in, v);
            put_columns<R, 0>(v, across);
            __syncwarp();
            get_own(f0, own);
            __syncwarp();
            put_columns<R, 1>(v, across);
            __syncwarp();
            get_own(f1, own);
        }
        inner_forward<0>(f0, tw);
        if (filter) refill_buffer(issuer, buffer_at, next, bar, next_bytes);
        inner_forward<(R == 64 ? 512 : 0)>(f1, tw);

        if (filter) {
            keep_spectrum(f0, spectrum);
            keep_spectrum(f1, spectrum + 512);
        } else {
            float2 v[64];
            __syncwarp();
            inner_inverse(f0, tw, spectrum, own);
            __syncwarp();
            get_columns<R, 0>(v, across);
            __syncwarp();
            inner_inverse(f1, tw, spectrum + 512, own);
            __syncwarp();
            get_columns<R, 1>(v, across);
            refill_buffer(issuer, buffer_at, next, bar, next_bytes);
            float* to = y + (long)entry * plane + chunk * FC_ITEM + lane;
            outer_inverse<R, 0>(v, sigma, to, plane - chunk * FC_ITEM);
        }

        chunk = next_chunk;
        entry = next_entry;
        filter = next_filter;
    }
}

template <int R>
static int launch_right_angle(const float* x, const float* w, float* y, int batch, int channels, cudaStream_t stream) {
    int device = 0;
    int sms = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    if (sms <= 0) sms = 132;

    const int plane = channels * 32 * R;
    const int total = (plane + FC_ITEM - 1) / FC_ITEM * batch;
    if (total <= 0) return 0;
    const int per_warp = (total + sms * 8 - 1) / (sms * 8);
    const int warps = (total + per_warp - 1) / per_warp;
    const int block_warps = (warps + sms - 1) / sms;
    const int blocks = (warps + block_warps - 1) / block_warps;

    const cudaError_t status =
        cudaFuncSetAttribute(right_angle_kernel<R>, cudaFuncAttributeMaxDynamicSharedMemorySize, 8 * FC_WARP_BYTES);
    if (status != cudaSuccess) return (int)status;
    right_angle_kernel<R><<<blocks, 32 * block_warps, block_warps * FC_WARP_BYTES, stream>>>(
        x, w, y, batch, plane, total, per_warp);
    return 0;
}

extern "C" int fft_conv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (length == 2048) return launch_right_angle<64>(x, w, y, batch, channels, stream);
    if (length == 1024) return launch_right_angle<32>(x, w, y, batch, channels, stream);
    if (length == 512) return launch_right_angle<16>(x, w, y, batch, channels, stream);
    if (length == 256) return launch_right_angle<8>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fft_conv(x, weight, out, batch, channels, length)
    return out
