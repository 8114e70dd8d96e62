"""Causal convolution by fused right-angle FFTs that all run through one small loop body.

For real x and w of 1,024 points, x * w modulo (z^1024 - i) is y_low + i * y_high. A unit of work is 1,024 floats,
held by one warp as 32 complex values a lane. A row of 2,048 is two units: Y0 = X0 W0 and
Y1 = X1 W0 + (X0 W1 - i Y0), with the bracket carried in registers. Rows of 512 or 256 are interleaved, 2 or 4 batch
entries to a unit.

Layout: a block owns a range of rows of at most 6 channels, and keeps their filter spectra in shared memory. Filter,
forward and inverse transforms share one body: a constant 32-point FFT, a warp-private transpose, and a 32-point FFT
with per-lane twiddles. Inputs arrive by L2 prefetch and cp.async.

Limit attacked: instruction fetch (the hot loop is under 32 KB), and then DRAM traffic and float32 issue slots.
"""

import torch
from warplog_cuda import build

PLAN = 2
AHEAD = 2
STREAMING = 0
TUNE = {"PLAN": [0, 1, 2, 3], "AHEAD": [2, 3], "STREAMING": [0, 1]}

# Warps a block, and pairs of twiddles that stay in registers.
WARPS, KEEP = ((8, 8), (12, 2), (12, 0), (12, 4))[PLAN]

SOURCE = r"""
#define FC_INLINE __device__ __forceinline__

constexpr int FC_SLOTS = 6;                        // channels a block
constexpr int FC_PITCH = 34;                       // complex values in a row of the transpose buffer
constexpr int FC_BUFFER_BYTES = 32 * FC_PITCH * 8;
constexpr int FC_TABLE_BYTES = 9 * 512;
constexpr int FC_SPECTRA_AT = FC_TABLE_BYTES + FC_WARPS * FC_BUFFER_BYTES;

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

FC_INLINE int reverse5(int k) {
    return ((k & 1) << 4) | ((k & 2) << 2) | (k & 4) | ((k & 8) >> 2) | ((k & 16) >> 4);
}

// ---------- complex arithmetic ----------

FC_INLINE float2 cx_mul(float2 a, float tx, float ty) {
    return make_float2(fmaf(-a.y, ty, a.x * tx), fmaf(a.y, tx, a.x * ty));
}
// c + a t
FC_INLINE float2 cx_fma(float2 a, float tx, float ty, float cx, float cy) {
    return make_float2(fmaf(-a.y, ty, fmaf(a.x, tx, cx)), fmaf(a.y, tx, fmaf(a.x, ty, cy)));
}

// (a, b) = (a + w b, a - w b), w at angle W
template <int W>
FC_INLINE void fixed_butterfly(float2& a, float2& b) {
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
template <int N, int OFF, int A>
FC_INLINE void fixed_tree(float2 (&v)[32]) {
    if constexpr (N >= 2) {
#pragma unroll
        for (int j = 0; j < N / 2; ++j) fixed_butterfly<A / 2>(v[OFF + j], v[OFF + N / 2 + j]);
        fixed_tree<N / 2, OFF, A / 2>(v);
        fixed_tree<N / 2, OFF + N / 2, A / 2 + 512>(v);
    }
}

// One level of the same tree with this lane's twiddles. An odd group uses i times its neighbour's.
template <int LEVEL>
FC_INLINE void lane_level(float2 (&v)[32], const float2 (&tw)[16]) {
    constexpr int m = 16 >> LEVEL;
    constexpr int count = 1 << LEVEL;
#pragma unroll
    for (int g = 0; g < count; ++g) {
        const float2 t = tw[count / 2 + g / 2];
#pragma unroll
        for (int j = 0; j < m; ++j) {
            const float2 a = v[2 * m * g + j];
            float2 b = v[2 * m * g + m + j];
            if (g & 1) b = make_float2(-b.y, b.x);
            const float2 s = cx_fma(b, t.x, t.y, a.x, a.y);
            v[2 * m * g + j] = s;
            v[2 * m * g + m + j] = make_float2(fmaf(2.0f, a.x, -s.x), fmaf(2.0f, a.y, -s.y));
        }
    }
}

template <int FROM, int TO>
FC_INLINE void take_twiddles(float2 (&tw)[16], const float4 (&kept)[8], const float4* table) {
#pragma unroll
    for (int q = FROM; q < TO; ++q) {
        float4 t;
        if (q < FC_KEEP) {
            t = kept[q];
        } else {
            t = table[32 * q];
        }
        tw[2 * q] = make_float2(t.x, t.y);
        tw[2 * q + 1] = make_float2(t.z, t.w);
    }
}

// ---------- the two ends of a unit ----------

// Reads real inputs, twists them, and does the first stage.
template <int J, int GAP>
FC_INLINE void twist_in(float2 (&u)[32], const float* staged) {
    if constexpr (J < 16) {
        constexpr float ca = (float)turn_cos(8 * J);
        constexpr float sa = (float)turn_sin(8 * J);
        constexpr float cb = (float)turn_cos(8 * J + 128);
        constexpr float sb = (float)turn_sin(8 * J + 128);
        const float a = staged[GAP * J];
        const float b = staged[GAP * (J + 16)];
        const float mx = a * ca;
        const float my = a * sa;
        u[J] = make_float2(fmaf(b, cb, mx), fmaf(b, sb, my));
        u[J + 16] = make_float2(fmaf(b, -cb, mx), fmaf(b, -sb, my));
        twist_in<J + 1, GAP>(u, staged);
    }
}

// The inverse ran on i * conj(Y), so the result is the imaginary part after the twist.
template <int J, int GAP>
FC_INLINE void twist_out(const float2 (&v)[32], float* to) {
    if constexpr (J < 32) {
        constexpr float c = (float)(turn_cos(8 * J) / 1024.0);
        constexpr float s = (float)(turn_sin(8 * J) / 1024.0);
        const float2 a = v[reverse5(J)];
        const float value = fmaf(a.x, s, a.y * c);
#if FC_STREAMING
        __stcs(to + GAP * J, value);
#else
        to[GAP * J] = value;
#endif
        twist_out<J + 1, GAP>(v, to);
    }
}

// A unit is described by one word: valid rows (3 bits), spectrum (4 bits), and offset in 256 floats.
FC_INLINE size_t unit_offset(unsigned unit) { return (size_t)(unit >> 7) * 256; }

template <int P>
FC_INLINE void copy_unit(uint32_t to, const float* base, unsigned unit, long plane, int lane) {
    constexpr int parts = 8 / P;
    constexpr int pitch = 1024 / P + 32 / P;
    const float* from = base + unit_offset(unit) + 4 * lane;
    const int rows = (int)(unit & 7u);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
        const int r = c / parts;
        const int part = c % parts;
        const uint32_t place = to + 4 * (r * pitch + 128 * part);
        if (r == 0) {
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         :
                         : "r"(place), "l"(from + 128 * part)
                         : "memory");
        } else {
            const bool valid = r < rows;
            const float* source = from + (valid ? r * plane : 0L) + 128 * part;
            const int bytes = valid ? 16 : 0;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                         :
                         : "r"(place), "l"(source), "r"(bytes)
                         : "memory");
        }
    }
    asm volatile("cp.async.commit_group;" : : : "memory");
}

template <int P>
FC_INLINE void prefetch_unit(const float* base, unsigned unit, long plane, int lane) {
    const float* from = base + unit_offset(unit);
    const int rows = (int)(unit & 7u);
    const int bytes = 4096 / P;
    if (lane == 0) {
#pragma unroll
        for (int r = 0; r < P; ++r) {
            if (r == 0 || r < rows) {
                asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                             :
                             : "l"(from + r * plane), "r"(bytes)
                             : "memory");
            }
        }
    }
    __syncwarp();
}

// H units to a row, or P rows to a unit.
template <int H, int P>
__global__ void __launch_bounds__(32 * FC_WARPS, 1)
looped_fft_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y, long plane,
                  int batch, int channels, int groups, int total, int per_block) {
    extern __shared__ __align__(128) unsigned char fc_shared[];
    constexpr unsigned everyone = 0xffffffffu;
    constexpr int gap = 32 / P;

    const int lane = threadIdx.x & 31;
    const int warp = __shfl_sync(everyone, (int)(threadIdx.x >> 5), 0);

    const int first = (int)blockIdx.x * per_block;
    const int count = min(per_block, total - first);
    const int first_channel = first / groups;
    const int span = (first + count - 1) / groups - first_channel + 1;
    const int filters = (span * H - warp + FC_WARPS - 1) / FC_WARPS;
    const int steps = filters + H * ((count - warp + FC_WARPS - 1) / FC_WARPS);

    // Lane i describes this warp's i-th unit: first the filters, then the rows.
    unsigned plan;
    {
        const int f = warp + FC_WARPS * lane;
        const unsigned as_filter =
            ((unsigned)((first_channel * H + f) * (4 / P)) << 7) | ((unsigned)(f & 15) << 3) | 1u;
        const int s = max(lane - filters, 0);
        const int item = first + warp + FC_WARPS * (s / H);
        const int part = s % H;
        const int channel = item / groups;
        const int entry = (item - channel * groups) * P;
        const int rows = min(P, batch - entry);
        const unsigned as_row = ((unsigned)(((entry * channels + channel) * H + part) * (4 / P)) << 7) |
                                ((unsigned)(((channel - first_channel) * H + part) & 15) << 3) | (unsigned)rows;
        plan = lane < filters ? as_filter : as_row;
    }

    unsigned char* buffer = fc_shared + FC_TABLE_BYTES + warp * FC_BUFFER_BYTES;
    const float4* table = reinterpret_cast<const float4*>(fc_shared) + lane;
    float4* spectra = reinterpret_cast<float4*>(fc_shared + FC_SPECTRA_AT) + lane;
    const float* staged = reinterpret_cast<const float*>(buffer) + (lane % P) * (1024 / P + gap) + lane / P;
    float2* across = reinterpret_cast<float2*>(buffer) + lane;
    const float4* own = reinterpret_cast<const float4*>(buffer) + lane * (FC_PITCH / 2);
    const uint32_t copy_to = (uint32_t)__cvta_generic_to_shared(buffer) + 16 * lane;

    if (steps > 0) copy_unit<P>(copy_to, filters > 0 ? w : x, __shfl_sync(everyone, plan, 0), plane, lane);

    // The twiddle table, made while the first loads are in flight.
    // Entries 0 to 15 are the tree's, 16 is entry 0 turned by the lane's angle, and 17 is that turn as shears.
#pragma unroll 1
    for (int e = warp; e < 18; e += FC_WARPS) {
        const int odd = 4 * lane + 1;
        int angle;
        if (e == 0) {
            angle = 16 * odd;
        } else if (e == 16) {
            angle = 16 * odd + lane;
        } else if (e == 17) {
            angle = lane;
        } else {
            const int bits = 31 - __clz(e);
            const int turned = reverse5(e - (1 << bits)) >> (5 - bits);
            angle = (8 >> bits) * (odd + 128 * turned);
        }
        float s, c;
        sincospif((float)angle * (1.0f / 2048.0f), &s, &c);
        if (e == 17) c = -__fdividef(s, 1.0f + c);
        reinterpret_cast<float2*>(fc_shared)[((e >> 1) * 32 + lane) * 2 + (e & 1)] = make_float2(c, s);
    }
#pragma unroll
    for (int a = 1; a < FC_AHEAD; ++a) {
        if (a < steps) prefetch_unit<P>(a < filters ? w : x, __shfl_sync(everyone, plan, a), plane, lane);
    }
    __syncthreads();

    float4 kept[8];
#pragma unroll
    for (int q = 0; q < 8; ++q) {
        kept[q] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        if (q < FC_KEEP) kept[q] = table[32 * q];
    }
    float4 kept_turn = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    if (FC_KEEP == 8) kept_turn = table[32 * 8];

    float2 carry[32];
#pragma unroll
    for (int j = 0; j < 32; ++j) carry[j] = make_float2(0.0f, 0.0f);

#pragma unroll 1
    for (int i = 0;; ++i) {
        if (i == filters) __syncthreads();  // every warp comes here exactly once
        if (i >= steps) break;

        const unsigned unit = __shfl_sync(everyone, plan, i);
        asm volatile("cp.async.wait_all;" : : : "memory");
        __syncwarp();

        float2 u[32], v[32];
        twist_in<0, gap>(u, staged);

        int last = i < filters ? 1 : 0;
#pragma unroll 1
        while (true) {
            __syncwarp();
            fixed_tree<16, 0, 0>(u);
#pragma unroll
            for (int p = 0; p < 16; ++p) across[reverse5(p) * FC_PITCH] = u[p];
            fixed_tree<16, 16, 512>(u);
#pragma unroll
            for (int p = 16; p < 32; ++p) across[reverse5(p) * FC_PITCH] = u[p];
            __syncwarp();

            float2 tw[16];
            take_twiddles<0, 1>(tw, kept, table);
#pragma unroll
            for (int q = 0; q < 8; ++q) {
                const float4 a = own[q];
                const float4 b = own[q + 8];
                v[2 * q] = make_float2(a.x, a.y);
                v[2 * q + 1] = make_float2(a.z, a.w);
                v[2 * q + 16] = make_float2(b.x, b.y);
                v[2 * q + 17] = make_float2(b.z, b.w);
            }

            if (last != 0) {
                // Filters and inverses are turned by the lane's angle. The buffer is now free for the next unit.
                float4 turn = kept_turn;
                if (FC_KEEP != 8) turn = table[32 * 8];
                const unsigned next = __shfl_sync(everyone, plan, (i + 1) & 31);
                const unsigned later = __shfl_sync(everyone, plan, (i + FC_AHEAD) & 31);
                tw[0] = make_float2(turn.x, turn.y);
#pragma unroll
                for (int j = 0; j < 16; ++j) {
                    const float px = fmaf(turn.z, v[j].y, v[j].x);
                    const float py = fmaf(turn.w, px, v[j].y);
                    v[j] = make_float2(fmaf(turn.z, py, px), py);
                }
                __syncwarp();
                if (i + 1 < steps) copy_unit<P>(copy_to, i + 1 < filters ? w : x, next, plane, lane);
                // A warp has at most two filters, so this unit is a row.
                if (i + FC_AHEAD < steps) prefetch_unit<P>(x, later, plane, lane);
            }

            lane_level<0>(v, tw);
            take_twiddles<1, 2>(tw, kept, table);
            lane_level<1>(v, tw);
            lane_level<2>(v, tw);
            take_twiddles<2, 4>(tw, kept, table);
            lane_level<3>(v, tw);
            take_twiddles<4, 8>(tw, kept, table);
            lane_level<4>(v, tw);
            if (last != 0) break;

            const float4* spectrum = spectra + 512 * (int)((unit >> 3) & 15u);
            if constexpr (H == 1) {
#pragma unroll
                for (int q = 0; q < 16; ++q) {
                    const float4 h = spectrum[32 * q];
                    v[2 * q] = cx_mul(v[2 * q], h.x, h.y);
                    v[2 * q + 1] = cx_mul(v[2 * q + 1], h.z, h.w);
                }
            } else {
                if (((i - filters) & 1) == 0) {
#pragma unroll
                    for (int q = 0; q < 16; ++q) {
                        const float4 h = spectrum[32 * q];
                        const float4 g = spectrum[32 * q + 512];
                        const float2 a = cx_mul(v[2 * q], h.x, h.y);
                        const float2 b = cx_mul(v[2 * q + 1], h.z, h.w);
                        carry[2 * q] = cx_fma(v[2 * q], g.x, g.y, a.y, -a.x);
                        carry[2 * q + 1] = cx_fma(v[2 * q + 1], g.z, g.w, b.y, -b.x);
                        v[2 * q] = a;
                        v[2 * q + 1] = b;
                    }
                } else {
#pragma unroll
                    for (int q = 0; q < 16; ++q) {
                        const float4 h = spectrum[32 * q - 512];
                        v[2 * q] = cx_fma(v[2 * q], h.x, h.y, carry[2 * q].x, carry[2 * q].y);
                        v[2 * q + 1] = cx_fma(v[2 * q + 1], h.z, h.w, carry[2 * q + 1].x, carry[2 * q + 1].y);
                    }
                }
            }

            // First stage of the inverse, with real and imaginary parts swapped.
#pragma unroll
            for (int q = 0; q < 16; ++q) {
                const float2 a = v[2 * q];
                const float2 b = v[2 * q + 1];
                u[reverse5(2 * q)] = make_float2(a.y + b.y, a.x + b.x);
                u[reverse5(2 * q) + 16] = make_float2(a.y - b.y, a.x - b.x);
            }
            last = channels;  // not zero, but the compiler cannot know it, and so keeps one copy of the body
        }

        if (i < filters) {
            float4* spectrum = spectra + 512 * (int)((unit >> 3) & 15u);
#pragma unroll
            for (int q = 0; q < 16; ++q)
                spectrum[32 * q] = make_float4(v[2 * q].x, v[2 * q].y, v[2 * q + 1].x, v[2 * q + 1].y);
        } else {
            float* to = y + unit_offset(unit) + (lane % P) * plane + lane / P;
            if (P == 1 || lane % P < (int)(unit & 7u)) twist_out<0, gap>(v, to);
        }
    }
}

template <int H, int P>
static int launch_looped(const float* x, const float* w, float* y, int batch, int channels, cudaStream_t stream) {
    int device = 0;
    int sms = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    if (sms <= 0) sms = 132;

    const long plane = (long)channels * (1024 * H / P);
    const int groups = (batch + P - 1) / P;
    const int total = groups * channels;
    if (total <= 0) return 0;

    // A block spans at most FC_SLOTS channels, and a warp has at most 32 units.
    const int most = 14 * FC_WARPS;
    const int unaligned = (FC_SLOTS - 1) * groups;
    int per_block = (total + sms - 1) / sms;
    if (per_block > unaligned) per_block = FC_SLOTS * groups;
    if (per_block > most) per_block = unaligned < most ? unaligned : most;
    const int blocks = (total + per_block - 1) / per_block;

    const int bytes = FC_SPECTRA_AT + FC_SLOTS * H * 8192;
    const cudaError_t status =
        cudaFuncSetAttribute(looped_fft_kernel<H, P>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    if (status != cudaSuccess) return (int)status;
    looped_fft_kernel<H, P><<<blocks, 32 * FC_WARPS, bytes, stream>>>(
        x, w, y, plane, batch, channels, groups, total, per_block);
    return 0;
}

extern "C" int fft_conv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (length == 2048) return launch_looped<2, 1>(x, w, y, batch, channels, stream);
    if (length == 1024) return launch_looped<1, 1>(x, w, y, batch, channels, stream);
    if (length == 512) return launch_looped<1, 2>(x, w, y, batch, channels, stream);
    if (length == 256) return launch_looped<1, 4>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE, FC_WARPS=WARPS, FC_KEEP=KEEP, FC_AHEAD=AHEAD, FC_STREAMING=STREAMING)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fft_conv(x, weight, out, batch, channels, length)
    return out
