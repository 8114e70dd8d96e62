"""Fused causal FFT convolution, with a row spread over two warps.

Limit attacked: occupancy and instruction fetch. 32 points a thread allow 16 warps an SM,
and two of the four passes go through one loop body, so the hot code is about 31 KiB.

The product of two real polynomials modulo t^L + i is y_low - i * y_high, so the causal
result is the real part of an L-point complex convolution at frequencies k + 1/4.
The inverse works on conjugated data, so that every transform has the same sign.

Layout: L = R * T, T = R * S. T threads own a row, with R points each in registers.
  pass 1: constant quarter-shifted R-point FFT of real input, then a transpose
  pass 2: (S = 2: a lane pair splits a line by broadcast loads) shifted FFT, from a table
  pass 3: filter product and a constant FFT, then a transpose
  pass 4: the code of pass 2 with another table, a twist, and the real part is stored
One block an SM owns an equal range of rows. Its groups take rows and filters in turn;
filter spectra are made one channel ahead, in a ring in shared memory.
"""

import torch
from warplog_cuda import build

WARPS = 16
EARLY = 1
STREAMING = 0
TUNE = {"WARPS": [12, 16], "EARLY": [0, 1], "STREAMING": [0, 1]}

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

// a + w b
__device__ __forceinline__ float2 add_product(float2 a, float2 w, float2 b) {
    return make_float2(fmaf(w.x, b.x, fmaf(-w.y, b.y, a.x)),
                       fmaf(w.x, b.y, fmaf(w.y, b.x, a.y)));
}

// a w
__device__ __forceinline__ float2 product(float2 a, float2 w) {
    return make_float2(fmaf(a.x, w.x, -(a.y * w.y)), fmaf(a.y, w.x, a.x * w.y));
}

// (a, b) <- (a + w b, a - w b)
__device__ __forceinline__ void table_butterfly(float2& a, float2& b, float2 w) {
    const float2 u = add_product(a, w, b);
    b = make_float2(fmaf(2.0f, a.x, -u.x), fmaf(2.0f, a.y, -u.y));
    a = u;
}

// An R-point FFT with the thread's own frequency shift, left in bit-reversed order.
template <int R, int LV, int NQ>
__device__ __forceinline__ void shifted_fft(float2 (&v)[R], const float4 (&q)[NQ]) {
    constexpr int H = R >> (LV + 1);
#pragma unroll
    for (int b = 0; b < (1 << LV); b++) {
        const int e = 2 + ((1 << LV) >> 1) + (b >> 1);
        const float4 f = q[e / 2];
        const float wx = (e & 1) ? f.z : f.x;
        const float wy = (e & 1) ? f.w : f.y;
        const float2 w = (b & 1) ? make_float2(wy, -wx) : make_float2(wx, wy);
#pragma unroll
        for (int i = 0; i < H; i++) {
            table_butterfly(v[2 * H * b + i], v[2 * H * b + H + i], w);
        }
    }
    if constexpr (H > 1) {
        shifted_fft<R, LV + 1, NQ>(v, q);
    }
}

// The quarter shift, the scale and the real part.
template <int R, int T, int N1>
__device__ __forceinline__ void emit_row(const float2 (&v)[R], float* out) {
    constexpr int p = bit_rev<R>(N1);
    constexpr int angle = N1 * (64 / R);
    constexpr float c = (float)(cos256(angle) / (double)(R * T));
    constexpr float s = (float)(sin256(angle) / (double)(R * T));
    float r = c * v[p].x;
    if constexpr (N1 > 0) {
        r = fmaf(s, v[p].y, r);
    }
#if FC_STREAMING
    __stcs(out + N1 * T, r);
#else
    out[N1 * T] = r;
#endif
    if constexpr (N1 + 1 < R) {
        emit_row<R, T, N1 + 1>(v, out);
    }
}

template <int R, int T>
__device__ __forceinline__ void load_row(float (&in)[R], const float* p) {
#pragma unroll
    for (int i = 0; i < R; i++) in[i] = __ldcs(p + i * T);
}

template <int WPG>
__device__ __forceinline__ void group_sync(int id) {
    if constexpr (WPG == 2) {
        asm volatile("bar.sync %0, 64;" ::"r"(id) : "memory");
    } else {
        __syncwarp();
    }
}

// A block's tasks: filter 0, filter 1, rows of 0, filter 2, rows of 1, ...
struct Plan {
    int s0, nch, count, head, skip, period;
    unsigned magic;
};

// (channel within the block, slot). Slot -1 is the filter. Past the end: the last filter.
__device__ __forceinline__ int2 decode_task(const Plan& plan, int i) {
    int p = i - plan.head + plan.s0 + 1;
    p += (p >= plan.skip) ? 1 : 0;
    int j = (int)__umulhi((unsigned)p, plan.magic);
    int slot = p - j * plan.period - 1;
    j += (slot < 0) ? 1 : 0;
    if (i < plan.head || i >= plan.count) {
        j = min(i, plan.nch - 1);
        slot = -1;
    }
    return make_int2(j, slot);
}

template <int L, int G>
__device__ __forceinline__ const float* task_source(const float* x, const float* w, int2 task,
                                                    int c0, int sub, int batch, int channels) {
    int b = max(task.y, 0);
    if constexpr (G > 1) {
        b = (task.y < 0) ? 0 : min(task.y * G + sub, batch - 1);
    }
    const float* base = (task.y < 0) ? w : x;
    return base + (long)(b * channels + c0 + task.x) * L;
}

template <int R, int S>
struct Shape {
    static constexpr int T = R * S;                  // threads a row
    static constexpr int L = R * T;
    static constexpr int G = (T < 32) ? 2 : 1;       // rows a group
    static constexpr int WPG = (T > 32) ? 2 : 1;     // warps a group
    static constexpr int GROUPS = FC_WARPS / WPG;
    static constexpr int PITCH = T / 2 + 1;          // float4 a line
    static constexpr int NQ = R / 4 + 1;             // float4 of twiddles a thread and direction
    static constexpr int NB = (L == 2048) ? 4 : 8;   // spectra in the ring
    static constexpr int BYTES = 16 * (2 * NQ * T + NB * (L / 2) + GROUPS * G * R * PITCH);
};

template <int R, int S>
__global__ void __launch_bounds__(FC_WARPS * 32, 1)
conv_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y,
            int batch, int channels, int slots, int share, int extra, unsigned magic) {
    using Sh = Shape<R, S>;
    constexpr int T = Sh::T;
    constexpr int L = Sh::L;
    constexpr int G = Sh::G;
    constexpr int WPG = Sh::WPG;
    constexpr int GROUPS = Sh::GROUPS;
    constexpr int PITCH = Sh::PITCH;
    constexpr int NQ = Sh::NQ;
    constexpr int NB = Sh::NB;

    extern __shared__ float4 fcv_shared[];
    __shared__ uint64_t full_bar[16];    // a channel's spectrum is ready; each is used once
    __shared__ uint64_t empty_bar[16];   // a channel's spectrum is no longer needed

    const int tid = (int)threadIdx.x;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int lane = tid & 31;
    const int group = warp / WPG;
    const int t = tid & (T - 1);
    const int sub = (G > 1) ? (lane >> 4) : 0;

    const int bid = (int)blockIdx.x;
    const int first = bid * share + min(bid, extra);
    const int rows = share + ((bid < extra) ? 1 : 0);
    const int c0 = first / slots;
    Plan plan;
    plan.s0 = first - c0 * slots;
    plan.nch = (plan.s0 + rows - 1) / slots + 1;
    plan.count = rows + plan.nch;
    plan.head = min(plan.nch, 2);
    plan.period = slots + 1;
    plan.skip = (plan.nch > 1) ? (plan.nch - 1) * plan.period : 0x7fffffff;
    plan.magic = magic;

    int index = group;
    int2 cur = decode_task(plan, index);
    float in[R];
    load_row<R, T>(in, task_source<L, G>(x, w, cur, c0, sub, batch, channels) + t);

    float4* const twiddles = fcv_shared;                 // [2][NQ][T]
    float4* const spectra = fcv_shared + 2 * NQ * T;     // [NB][R / 2][T]
    float4* const ex4 = spectra + NB * (L / 2) + (group * G + sub) * (R * PITCH);

    if (tid < plan.nch) {
        const int users = min(plan.s0 + rows, (tid + 1) * slots) - max(plan.s0, tid * slots);
        mbarrier_init(&full_bar[tid], WPG);
        mbarrier_init(&empty_bar[tid], users * WPG);
    }

    // Entry 0: the pair's combination. 1: the inverse's rotation. 2 on: the FFT's levels.
#pragma unroll 1
    for (int i = tid; i < 4 * NQ * T; i += FC_WARPS * 32) {
        const int tt = i % T;
        const int dir = (i / T >= 2 * NQ) ? 1 : 0;
        const int e = i / T - dir * 2 * NQ;
        const int ln = tt / S;
        const int h = tt % S;
        float comb, delta, alpha;
        if (dir == 0) {
            comb = ((float)ln + 0.25f) * (1.0f / (float)R) + (float)h;
            delta = comb * (1.0f / (float)S);
            alpha = 0.0f;
        } else {
            const float n2 = (float)(ln + R * h);
            delta = n2 * (1.0f / (float)T);
            comb = 2.0f * delta;
            alpha = n2 * (1.0f / (float)(2 * L));
        }
        float angle;
        if (e == 0) {
            angle = comb;
        } else if (e == 1) {
            angle = alpha;
        } else if (e == 2) {
            angle = delta + alpha;
        } else {
            const int g = e - 2;
            const int level = 32 - __clz(g);
            const unsigned u = (unsigned)(g - (1 << (level - 1)));
            const unsigned rev = (__brev(u) >> 1) >> (32 - level);
            angle = (delta + (float)rev) * __int_as_float((127 - level) << 23);
        }
        float sn, cs;
        sincospif(angle, &sn, &cs);
        reinterpret_cast<float2*>(twiddles)[((dir * NQ + (e >> 1)) * T + tt) * 2 + (e & 1)] =
            make_float2(cs, -sn);
    }
    __syncthreads();
    if (index >= plan.count) return;

    // Element idx of half h of a line lies at R h + (idx ^ 8 h).
    float2* const forward_column =
        reinterpret_cast<float2*>(ex4) + R * (t / R) + ((t % R) ^ (8 * (t / R)));
    float2* const inverse_column =
        reinterpret_cast<float2*>(ex4) + R * (t % S) + ((t / S) ^ (8 * (t % S)));
    const float4* const line = ex4 + (t / S) * PITCH;

#pragma unroll 1
    for (;;) {
        // Pass 1: quarter-shifted R-point transform of real input.
        {
            constexpr float root = 0.70710678118654752440f;
            float2 a[R];
#pragma unroll
            for (int i = 0; i < R / 2; i++) {
                const float lo = in[i];
                const float hb = root * in[i + R / 2];
                a[i] = make_float2(lo + hb, -hb);
                a[i + R / 2] = make_float2(lo - hb, hb);
            }
            reg_fft<R / 2, 16, 0, R>(a);
#pragma unroll
            for (int p = 0; p < R / 2; p++) forward_column[bit_rev<R>(p) * 2 * PITCH] = a[p];
            reg_fft<R / 2, 80, R / 2, R>(a);
#pragma unroll
            for (int p = R / 2; p < R; p++) forward_column[bit_rev<R>(p) * 2 * PITCH] = a[p];
        }

        index += GROUPS;
        const int2 next = decode_task(plan, index);
        const float* const next_row = task_source<L, G>(x, w, next, c0, sub, batch, channels);
        if (t == 0 && index < plan.count) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                         ::"l"(__cvta_generic_to_global(next_row)), "r"(L * 4)
                         : "memory");
        }
        __syncwarp();

        const bool is_filter = cur.y < 0;
        float4* const spectrum = spectra + (cur.x & (NB - 1)) * (L / 2) + t;

        float2 v[R];
        int dir = 0;
#pragma unroll 1
        for (;;) {
            // Passes 2 and 4. The direction is opaque, so that there is one copy of this code.
            asm volatile("" : "+r"(dir));
            const float4* const tw = twiddles + dir * (NQ * T) + t;
            float4 q[NQ];
            q[0] = tw[0];
            q[1] = tw[T];

            group_sync<WPG>(group + 1);
            if constexpr (S == 2) {
                const float2 wc = make_float2(q[0].x, q[0].y);
#pragma unroll
                for (int m = 0; m < R / 2; m++) {
                    const float4 lo = line[m];
                    const float4 hi = line[R / 2 + (m ^ 4)];
                    v[2 * m] = add_product(make_float2(lo.x, lo.y), wc, make_float2(hi.x, hi.y));
                    v[2 * m + 1] =
                        add_product(make_float2(lo.z, lo.w), wc, make_float2(hi.z, hi.w));
                }
#pragma unroll
                for (int m = 0; m < R; m++) {
                    asm volatile("" : "+f"(v[m].x), "+f"(v[m].y));
                }
            } else {
#pragma unroll
                for (int m = 0; m < R / 2; m++) {
                    const float4 lo = line[m];
                    v[2 * m] = make_float2(lo.x, lo.y);
                    v[2 * m + 1] = make_float2(lo.z, lo.w);
                }
            }
            group_sync<WPG>(group + 1);   // the buffer may be written again

            if (dir != 0) {
                // The other half gets this rotation from the first level's twiddle.
                const float2 rotation = make_float2(q[0].z, q[0].w);
#pragma unroll
                for (int m = 0; m < R / 2; m++) v[m] = product(v[m], rotation);
            }

#pragma unroll
            for (int m = 2; m < NQ; m++) q[m] = tw[m * T];
            shifted_fft<R, 0, NQ>(v, q);

            if (dir != 0 || is_filter) break;

            // Pass 3: the conjugate of the product, and a constant transform.
            mbarrier_wait(&full_bar[cur.x], 0);
            __syncwarp();
            float2 z[R];
#pragma unroll
            for (int k = 0; k < R / 2; k++) {
                // Positions 2m and 2m + 1 hold the frequencies k and k + R / 2.
                const int m = bit_rev<R / 2>(k);
                const float4 f = spectrum[m * T];
                const float2 a = v[2 * m];
                const float2 b = v[2 * m + 1];
                const float px = fmaf(a.x, f.x, -(a.y * f.y));
                const float py = fmaf(-a.x, f.y, -(a.y * f.x));
                const float ux = fmaf(b.x, f.z, fmaf(-b.y, f.w, px));
                const float uy = fmaf(-b.x, f.w, fmaf(-b.y, f.z, py));
                z[k] = make_float2(ux, uy);
                z[k + R / 2] = make_float2(fmaf(2.0f, px, -ux), fmaf(2.0f, py, -uy));
            }
            reg_fft<R / 2, 0, 0, R>(z);
#pragma unroll
            for (int p = 0; p < R / 2; p++) inverse_column[bit_rev<R>(p) * 2 * PITCH] = z[p];
            reg_fft<R / 2, 64, R / 2, R>(z);
#pragma unroll
            for (int p = R / 2; p < R; p++) inverse_column[bit_rev<R>(p) * 2 * PITCH] = z[p];
            __syncwarp();
            if (lane == 0) mbarrier_arrive(&empty_bar[cur.x]);
            __syncwarp();
            dir = 1;
        }

#if FC_EARLY
        load_row<R, T>(in, next_row + t);
#endif

        if (is_filter) {
            if (cur.x >= NB) mbarrier_wait(&empty_bar[cur.x - NB], 0);
            __syncwarp();
            if (sub == 0) {
#pragma unroll
                for (int m = 0; m < R / 2; m++) {
                    spectrum[m * T] =
                        make_float4(v[2 * m].x, v[2 * m].y, v[2 * m + 1].x, v[2 * m + 1].y);
                }
            }
            __syncwarp();
            if (lane == 0) mbarrier_arrive(&full_bar[cur.x]);
        } else {
            const int b = cur.y * G + sub;
            if (G == 1 || b < batch) {
                emit_row<R, T, 0>(
                    v, y + (long)(b * channels + c0 + cur.x) * L + (t / S + R * (t % S)));
            }
        }
        __syncwarp();

        if (index >= plan.count) break;
#if !FC_EARLY
        load_row<R, T>(in, next_row + t);
#endif
        cur = next;
    }
}

template <int R, int S>
int launch_conv(const float* x, const float* w, float* y, int batch, int channels,
                cudaStream_t stream) {
    using Sh = Shape<R, S>;
    constexpr int bytes = Sh::BYTES;
    static int sms = 0;
    cudaError_t status = cudaFuncSetAttribute(conv_kernel<R, S>,
                                              cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    if (status != cudaSuccess) return (int)status;
    if (sms == 0) {
        int device = 0;
        cudaGetDevice(&device);
        cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
        if (sms < 1) sms = 132;
    }
    const int slots = (batch + Sh::G - 1) / Sh::G;
    const int total = slots * channels;
    // Whole waves, with at most 14 channels a block.
    int grid = sms * ((channels + 12 * sms - 1) / (12 * sms));
    if (grid > total) grid = total;
    const unsigned magic = (unsigned)((1ull << 32) / (unsigned long long)(slots + 1)) + 1u;
    conv_kernel<R, S><<<grid, FC_WARPS * 32, bytes, stream>>>(
        x, w, y, batch, channels, slots, total / grid, total % grid, magic);
    return 0;
}

}  // namespace fcv

extern "C" int fftconv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (batch <= 0 || channels <= 0) return 0;
    if (length == 2048) return fcv::launch_conv<32, 2>(x, w, y, batch, channels, stream);
    if (length == 1024) return fcv::launch_conv<32, 1>(x, w, y, batch, channels, stream);
    if (length == 512) return fcv::launch_conv<16, 2>(x, w, y, batch, channels, stream);
    if (length == 256) return fcv::launch_conv<16, 1>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE, FC_WARPS=WARPS, FC_EARLY=EARLY, FC_STREAMING=STREAMING)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fftconv(x, weight, out, batch, channels, length)
    return out
