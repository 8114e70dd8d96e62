"""Fused causal FFT convolution whose hot loop fits the instruction cache.

Limit attacked: instruction fetch. A thread holds only 16 points, so the loop is about
1,300 instructions, and all twiddles and the filter spectrum stay in registers.

The product of two real polynomials modulo t^L + i is y_low - i * y_high, so the causal
result is the real part of an L-point complex convolution at frequencies k + 1/4.

Layout: L = 16 * 16 * M. 16 M threads own a row, and a block of 128 holds 8 / M channels.
  outer passes: quarter-shifted 16-point FFT of real input, and its real-output inverse
  inner passes: 16-point FFT, M-point FFT, filter product and the inverses (warp-private)
Persistent blocks walk a run of rows. An iteration does the inner passes of task i in one
buffer, the outer passes of tasks i - 1 and i + 1 in the other, and loads task i + 2, so
there is one block barrier a row. DRAM sees only x, weight and y.
"""

import torch
from warplog_cuda import build

PLAN = 0
PREFETCH = 1
STREAMING = 0
TUNE = {"PLAN": [1, 0, 2, 3], "PREFETCH": [0, 1], "STREAMING": [0, 1]}

SOURCE = r"""
namespace fcv {

constexpr int NO_TASK = -2;
constexpr int FILTER_TASK = -1;
constexpr int BUFFER_CHUNKS = 1152;   // float4 in one exchange buffer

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
template <int N, int A, int S, int OFF, int SIZE>
__device__ __forceinline__ void reg_fft(float2 (&v)[SIZE]) {
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        butterfly<A, S>(v[OFF + i], v[OFF + i + N / 2]);
    }
    if constexpr (N > 2) {
        reg_fft<N / 2, A / 2, S, OFF, SIZE>(v);
        reg_fft<N / 2, A / 2 + 64, S, OFF + N / 2, SIZE>(v);
    }
}

// a * w
__device__ __forceinline__ float2 times(float2 a, float2 w) {
    return make_float2(fmaf(-a.y, w.y, a.x * w.x), fmaf(a.y, w.x, a.x * w.y));
}

// a * conj(w)
__device__ __forceinline__ float2 times_conj(float2 a, float2 w) {
    return make_float2(fmaf(a.y, w.y, a.x * w.x), fmaf(-a.x, w.y, a.y * w.x));
}

// u = p + b w, v = p - b w.
__device__ __forceinline__ void weighted(float2 p, float2 b, float2 w, float2& u, float2& v) {
    const float ux = fmaf(b.x, w.x, fmaf(-b.y, w.y, p.x));
    const float uy = fmaf(b.x, w.y, fmaf(b.y, w.x, p.y));
    u = make_float2(ux, uy);
    v = make_float2(fmaf(2.0f, p.x, -ux), fmaf(2.0f, p.y, -uy));
}

// u = p + b conj(w), v = p - b conj(w).
__device__ __forceinline__ void weighted_conj(float2 p, float2 b, float2 w, float2& u, float2& v) {
    const float ux = fmaf(b.x, w.x, fmaf(b.y, w.y, p.x));
    const float uy = fmaf(-b.x, w.y, fmaf(b.y, w.x, p.y));
    u = make_float2(ux, uy);
    v = make_float2(fmaf(2.0f, p.x, -ux), fmaf(2.0f, p.y, -uy));
}

// ---------------------------------------------------------------- outer passes

// Quarter-shifted 16-point transform of real input, twiddled, into this thread's column.
template <int M>
__device__ __forceinline__ void first_pass(const float (&in)[16], const float2 (&tw1)[16],
                                           float2* col) {
    constexpr float h = 0.70710678118654752440f;
    constexpr float c = 0.92387953251128675613f;    // cos(pi / 8)
    constexpr float tn = 0.41421356237309504880f;   // tan(pi / 8)
    float2 v[16];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float x0 = in[i], x1 = in[i + 4], x2 = in[i + 8], x3 = in[i + 12];
        const float hb = h * x2;
        const float ap = fmaf(h, x2, x0);
        const float am = fmaf(-h, x2, x0);
        const float p0 = fmaf(tn, x3, x1);
        const float q0 = fmaf(tn, x1, x3);
        const float p1 = fmaf(-tn, x1, x3);
        const float q1 = fmaf(tn, x3, -x1);
        v[i] = make_float2(fmaf(c, p0, ap), fmaf(-c, q0, -hb));
        v[i + 4] = make_float2(fmaf(-c, p0, ap), fmaf(c, q0, -hb));
        v[i + 8] = make_float2(fmaf(c, p1, am), fmaf(c, q1, hb));
        v[i + 12] = make_float2(fmaf(-c, p1, am), fmaf(-c, q1, hb));
    }
    reg_fft<4, 8, -1, 0, 16>(v);
    reg_fft<4, 72, -1, 4, 16>(v);
    reg_fft<4, 40, -1, 8, 16>(v);
    reg_fft<4, 104, -1, 12, 16>(v);
#pragma unroll
    for (int p = 0; p < 16; p++) {
        const int k1 = bit_rev<16>(p);
        col[k1 * 18 * M] = times(v[p], tw1[k1]);
    }
}

template <int M>
__device__ __forceinline__ void load_column(float2 (&o)[16], const float2* col) {
#pragma unroll
    for (int p = 0; p < 16; p++) {
        const int k1 = bit_rev<16>(p);
        o[k1] = col[k1 * 18 * M];
    }
}

// The last inverse stage, the quarter shift and the real part, in four operations a point.
template <int T, int STEP>
__device__ __forceinline__ void emit_row(const float2 (&e)[8], const float2 (&d)[8], float* out) {
    constexpr int m = STEP / 2;
    constexpr int n = m + (STEP % 2) * 8;
    constexpr int p = bit_rev<8>(m);
    constexpr int angle = n * 4;
    constexpr float c0 = (float)cos256(angle);
    constexpr float s0 = (float)(-sin256(angle));
    constexpr float c1 = (float)cos256(5 * angle);
    constexpr float s1 = (float)(-sin256(5 * angle));
    float r;
    if constexpr (n == 0) {
        r = e[p].x + d[p].x;
    } else {
        r = fmaf(s1, d[p].y, fmaf(c1, d[p].x, fmaf(s0, e[p].y, c0 * e[p].x)));
    }
#if FC_STREAMING
    __stcs(out + n * T, r);
#else
    out[n * T] = r;
#endif
    if constexpr (STEP + 1 < 16) {
        emit_row<T, STEP + 1>(e, d, out);
    }
}

template <int M>
__device__ __forceinline__ void last_pass(const float2 (&o)[16], const float2 (&tw1)[16],
                                          float* out) {
    float2 e[8];
    float2 d[8];
#pragma unroll
    for (int m = 0; m < 4; m++) {
        weighted_conj(times_conj(o[2 * m], tw1[2 * m]), o[2 * m + 8], tw1[2 * m + 8],
                      e[m], e[m + 4]);
    }
    reg_fft<4, 0, 1, 0, 8>(e);
    reg_fft<4, 64, 1, 4, 8>(e);
#pragma unroll
    for (int m = 0; m < 4; m++) {
        weighted_conj(times_conj(o[2 * m + 1], tw1[2 * m + 1]), o[2 * m + 9], tw1[2 * m + 9],
                      d[m], d[m + 4]);
    }
    reg_fft<4, 0, 1, 0, 8>(d);
    reg_fft<4, 64, 1, 4, 8>(d);
    emit_row<16 * M, 0>(e, d, out);
}

// ---------------------------------------------------------------- inner passes

template <int M>
__device__ __forceinline__ void load_line(float2 (&a)[16], const float4* line) {
#pragma unroll
    for (int s = 0; s < 8; s++) {
        const int m = bit_rev<8>(s);
        const float4 d = line[m * M];
        a[2 * m] = make_float2(d.x, d.y);
        a[2 * m + 1] = make_float2(d.z, d.w);
    }
}

// 16-point transform and twiddle. Chunk q holds the frequencies rev(q) and rev(q) + 8.
template <int M>
__device__ __forceinline__ void second_pass(float2 (&a)[16], const float2 (&tw2)[16],
                                            float4* line) {
    reg_fft<16, 0, -1, 0, 16>(a);
#pragma unroll
    for (int q = 0; q < 8; q++) {
        const int k = bit_rev<8>(q);
        float2 r0 = a[2 * q];
        float2 r1 = a[2 * q + 1];
        if (M > 1) {
            if (k != 0) r0 = times(r0, tw2[k]);
            r1 = times(r1, tw2[k + 8]);
        }
        line[(q % M) * 9 + (q / M) * M] = make_float4(r0.x, r0.y, r1.x, r1.y);
    }
}

// Gather 16 / M transforms of M points.
template <int M>
__device__ __forceinline__ void load_middle(float2 (&a)[16], const float4* mid) {
#pragma unroll
    for (int s = 0; s < 8; s++) {
        const int i = s / M;
        const int n3 = bit_rev<M>(s % M);
        const float4 d = mid[i * M + n3];
        a[2 * i * M + n3] = make_float2(d.x, d.y);
        a[(2 * i + 1) * M + n3] = make_float2(d.z, d.w);
    }
}

template <int M, int OFF>
__device__ __forceinline__ void third_pass(float2 (&a)[16]) {
    if constexpr (M > 1) {
        reg_fft<M, 0, -1, OFF, 16>(a);
        if constexpr (OFF + M < 16) {
            third_pass<M, OFF + M>(a);
        }
    }
}

// Filter product, merged with the first stage of the inverse M-point transforms.
template <int M, int OFF>
__device__ __forceinline__ void product_inverse(const float2 (&a)[16], const float2 (&f)[16],
                                                float2 (&z)[16]) {
    if constexpr (M == 1) {
        z[OFF] = times(a[OFF], f[OFF]);
    } else {
#pragma unroll
        for (int k = 0; k < M / 2; k++) {
            const int p = OFF + 2 * bit_rev<M / 2>(k);
            weighted(times(a[p], f[p]), a[p + 1], f[p + 1], z[OFF + k], z[OFF + k + M / 2]);
        }
        if constexpr (M > 2) {
            reg_fft<M / 2, 0, 1, OFF, 16>(z);
            reg_fft<M / 2, 64, 1, OFF + M / 2, 16>(z);
        }
    }
    if constexpr (OFF + M < 16) {
        product_inverse<M, OFF + M>(a, f, z);
    }
}

template <int M>
__device__ __forceinline__ void store_middle(const float2 (&z)[16], float4* mid) {
#pragma unroll
    for (int s = 0; s < 8; s++) {
        const int i = s / M;
        const int p = s % M;
        const float2 r0 = z[2 * i * M + p];
        const float2 r1 = z[(2 * i + 1) * M + p];
        mid[i * M + bit_rev<M>(p)] = make_float4(r0.x, r0.y, r1.x, r1.y);
    }
}

// Leaves a[k] in natural order of frequency.
template <int M>
__device__ __forceinline__ void load_back(float2 (&a)[16], const float4* line) {
#pragma unroll
    for (int q = 0; q < 8; q++) {
        const int k = bit_rev<8>(q);
        const float4 d = line[(q % M) * 9 + (q / M) * M];
        a[k] = make_float2(d.x, d.y);
        a[k + 8] = make_float2(d.z, d.w);
    }
}

template <int M>
__device__ __forceinline__ void second_inverse(const float2 (&a)[16], const float2 (&tw2)[16],
                                               float4* line) {
    float2 z[16];
#pragma unroll
    for (int k = 0; k < 8; k++) {
        if (M > 1) {
            float2 p = a[k];
            if (k != 0) p = times_conj(p, tw2[k]);
            weighted_conj(p, a[k + 8], tw2[k + 8], z[k], z[k + 8]);
        } else {
            z[k] = make_float2(a[k].x + a[k + 8].x, a[k].y + a[k + 8].y);
            z[k + 8] = make_float2(a[k].x - a[k + 8].x, a[k].y - a[k + 8].y);
        }
    }
    reg_fft<8, 0, 1, 0, 16>(z);
    reg_fft<8, 64, 1, 8, 16>(z);
#pragma unroll
    for (int p = 0; p < 8; p++) {
        // Positions p and p + 8 hold the samples 2 rev(p) and 2 rev(p) + 1.
        line[bit_rev<8>(p) * M] = make_float4(z[p].x, z[p].y, z[p + 8].x, z[p + 8].y);
    }
}

// ---------------------------------------------------------------- the walk over tasks

struct Walk {
    int left;    // rows that are still to be loaded
    int group;   // group of channels of the next row
    int b;       // batch index of the next row
    int need;    // its filter has not been loaded yet
};

// A ragged last group repeats the last channel, and so stores the same values again.
template <int G>
__device__ __forceinline__ int channel_of(int group, int g, int channels) {
    if constexpr (G == 1) {
        return group;
    } else {
        return min(group * G + g, channels - 1);
    }
}

// Loads the next task. Returns its row, FILTER_TASK or NO_TASK (which reads the first filter).
template <int M>
__device__ __forceinline__ int fetch_task(float (&in)[16], Walk& walk, const float* x,
                                          const float* w, int batch, int channels, int g, int t) {
    constexpr int T = 16 * M;
    constexpr int L = 256 * M;
    constexpr int G = 8 / M;
    const float* p = w;
    int code = NO_TASK;
    int row = 0;
    if (walk.left > 0) {
        row = channel_of<G>(walk.group, g, channels);
        if (walk.need) {
            code = FILTER_TASK;
            walk.need = 0;
        } else {
            row += walk.b * channels;
            code = row;
            p = x;
            walk.left--;
            walk.b++;
            if (walk.b == batch) {
                walk.b = 0;
                walk.group++;
                walk.need = 1;
            }
        }
    }
    p += (long)row * L + t;
#pragma unroll
    for (int i = 0; i < 16; i++) {
#if FC_STREAMING
        in[i] = __ldcs(p + i * T);
#else
        in[i] = __ldcg(p + i * T);
#endif
    }
#if FC_PREFETCH
    if (walk.left > 0 && t == 0) {
        const int ahead = walk.b * channels + channel_of<G>(walk.group, g, channels);
        const size_t address = __cvta_generic_to_global(x + (long)ahead * L);
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(L * 4));
    }
#endif
    return code;
}

template <int M>
__global__ void __launch_bounds__(128, FC_BLOCKS)
conv_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y,
            int batch, int channels, int total, int per_block) {
    constexpr int T = 16 * M;
    constexpr int L = 256 * M;
    constexpr int G = 8 / M;

    __shared__ float4 buffers[2 * BUFFER_CHUNKS];
    __shared__ float2 table[128];

    const int tid = (int)threadIdx.x;
    const int g = (G == 1) ? 0 : tid / T;
    const int t = (G == 1) ? tid : tid % T;
    const int n2 = t / M;
    const int n3 = tid % M;

    // A buffer has 128 / M lines of 9 M chunks.
    float2* const col0 = reinterpret_cast<float2*>(buffers) + g * (16 * 18 * M) +
                         ((n2 >> 1) * M + n3) * 2 + (n2 & 1);
    float4* const line0 = buffers + (tid / M) * (9 * M) + n3;
    float4* const mid0 = buffers + tid * 9;

    const int first = (int)blockIdx.x * per_block;
    Walk walk;
    walk.left = min(per_block, total - first);
    walk.group = first / batch;
    walk.b = first - walk.group * batch;
    walk.need = 1;

    float in[16];
    int cur = fetch_task<M>(in, walk, x, w, batch, channels, g, t);
#if !FC_PREFETCH
    {
        const int ahead = walk.b * channels + channel_of<G>(walk.group, g, channels);
        const size_t address = __cvta_generic_to_global(x + (long)ahead * L + t * 16);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    }
#endif

    // tw1[k] = exp(-2 pi i t (k + 1/4) / L), and tw2[k] = exp(-2 pi i n3 k / T).
    {
        float s, c;
        sincospif((float)((tid & 7) * (tid >> 3)) * (2.0f / (float)T), &s, &c);
        table[tid] = make_float2(c, -s);
    }
#pragma unroll 2
    for (int k = 0; k < 16; k++) {
        float s, c;
        sincospif((float)(t * (4 * k + 1)) * (1.0f / (float)(2 * L)), &s, &c);
        col0[2 * BUFFER_CHUNKS + k * 18 * M] = make_float2(c, -s);
    }
    __syncthreads();

    float2 tw1[16];
    float2 tw2[16];
    float2 f[16];
#pragma unroll
    for (int k = 0; k < 16; k++) {
        tw1[k] = col0[2 * BUFFER_CHUNKS + k * 18 * M];
        tw2[k] = table[k * 8 + n3];
        f[k] = make_float2(0.0f, 0.0f);
    }

    first_pass<M>(in, tw1, col0);
    int next = fetch_task<M>(in, walk, x, w, batch, channels, g, t);
    int prev = NO_TASK;
    int side = 0;

#pragma unroll 1
    do {
        __syncthreads();
        float4* const line = line0 + side;
        float4* const mid = mid0 + side;
        float2* const col = col0 + 2 * (BUFFER_CHUNKS - side);
        float2 a[16];
        float2 o[16];
        int after;

#if FC_ORDER == 3
        if (prev >= 0) {
            load_column<M>(o, col);
            last_pass<M>(o, tw1, y + (long)prev * L + t);
        }
#endif

        load_line<M>(a, line);
#if FC_ORDER == 1 || FC_ORDER == 2
        load_column<M>(o, col);
#endif
        __syncwarp();

#if FC_ORDER == 2 || FC_ORDER == 3
        first_pass<M>(in, tw1, col);
        after = fetch_task<M>(in, walk, x, w, batch, channels, g, t);
#endif

        second_pass<M>(a, tw2, line);
        __syncwarp();
        load_middle<M>(a, mid);

#if FC_ORDER == 1 || FC_ORDER == 2
        if (prev >= 0) last_pass<M>(o, tw1, y + (long)prev * L + t);
#endif

        third_pass<M, 0>(a);
        if (cur < 0) {
            constexpr float scale = 1.0f / (float)L;
#pragma unroll
            for (int k = 0; k < 16; k++) f[k] = make_float2(scale * a[k].x, scale * a[k].y);
        } else {
            float2 z[16];
            product_inverse<M, 0>(a, f, z);
            store_middle<M>(z, mid);
#if FC_ORDER != 1
            __syncwarp();
            load_back<M>(a, line);
            __syncwarp();
            second_inverse<M>(a, tw2, line);
#endif
        }

#if FC_ORDER == 1
        __syncwarp();
        load_back<M>(a, line);
        __syncwarp();
        first_pass<M>(in, tw1, col);
        after = fetch_task<M>(in, walk, x, w, batch, channels, g, t);
        if (cur >= 0) second_inverse<M>(a, tw2, line);
#endif

#if FC_ORDER == 0
        if (prev >= 0) {
            load_column<M>(o, col);
            last_pass<M>(o, tw1, y + (long)prev * L + t);
        }
        first_pass<M>(in, tw1, col);
        after = fetch_task<M>(in, walk, x, w, batch, channels, g, t);
#endif

        prev = cur;
        cur = next;
        next = after;
        side = BUFFER_CHUNKS - side;
    } while (cur != NO_TASK);

    // The last task is always a row.
    __syncthreads();
    {
        float2 o[16];
        load_column<M>(o, col0 + 2 * (BUFFER_CHUNKS - side));
        last_pass<M>(o, tw1, y + (long)prev * L + t);
    }
}

template <int M>
int launch_conv(const float* x, const float* w, float* y, int batch, int channels,
                cudaStream_t stream) {
    constexpr int G = 8 / M;
    static int resident = 0;
    if (resident == 0) {
        int device = 0;
        int sms = 0;
        int per_sm = 0;
        cudaGetDevice(&device);
        cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, conv_kernel<M>, 128, (size_t)0);
        if (sms < 1) sms = 132;
        if (per_sm < 1) per_sm = 1;
        resident = sms * per_sm;
    }
    const int total = ((channels + G - 1) / G) * batch;
    const int per_block = (total + resident - 1) / resident;
    const int grid = (total + per_block - 1) / per_block;
    conv_kernel<M><<<grid, 128, 0, stream>>>(x, w, y, batch, channels, total, per_block);
    return 0;
}

}  // namespace fcv

extern "C" int fftconv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (batch <= 0 || channels <= 0) return 0;
    if (length == 2048) return fcv::launch_conv<8>(x, w, y, batch, channels, stream);
    if (length == 1024) return fcv::launch_conv<4>(x, w, y, batch, channels, stream);
    if (length == 512) return fcv::launch_conv<2>(x, w, y, batch, channels, stream);
    if (length == 256) return fcv::launch_conv<1>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(
    SOURCE,
    FC_ORDER=PLAN,
    FC_BLOCKS=2 if PLAN in (1, 2) else 3,
    FC_PREFETCH=PREFETCH,
    FC_STREAMING=STREAMING,
)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fftconv(x, weight, out, batch, channels, length)
    return out
