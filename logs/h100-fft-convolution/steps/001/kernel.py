"""Fused causal FFT convolution, one warp a row, one launch.

The product of two real polynomials of L terms, taken modulo z^L + i, is y_low - i * y_high. So the causal
result is the real part of an L-point complex convolution at the points exp(-2 pi i (k + 1/4) / L): no padding,
no untangling of a real FFT, and rows stay independent.

Layout: L = 32 * R, n = R * n1 + n2, k = k1 + 32 * k2. A lane first owns one or two columns n2 (32-point FFTs
with immediate twiddles), then, after a warp-private transpose in shared memory, one k1 (an R-point FFT, the
filter, and the inverse FFT), then its columns again. A block serves one channel, and keeps the filter's
spectrum in shared memory.

Limit attacked: DRAM traffic (only x, weight and y move), and after it float32 issue slots (6-FMA butterflies).
"""

import torch
from warplog_cuda import build

WARPS = 4
SOURCE = r"""
#define DEVFN __device__ __forceinline__

// cos(2 pi k / 128), used only in constant expressions.
__host__ __device__ constexpr double cos128(int k) {
    const double t[33] = {
        1.0,                 0.99879545620517241, 0.99518472667219693,  0.98917650996478101,
        0.98078528040323043, 0.97003125319454397, 0.95694033573220882,  0.94154406518302081,
        0.92387953251128674, 0.90398929312344334, 0.88192126434835505,  0.85772861000027212,
        0.83146961230254524, 0.80320753148064494, 0.77301045336273699,  0.74095112535495911,
        0.70710678118654757, 0.67155895484701833, 0.63439328416364549,  0.59569930449243336,
        0.55557023301960218, 0.51410274419322166, 0.47139673682599764,  0.42755509343028208,
        0.38268343236508978, 0.33688985339222005, 0.29028467725446233,  0.24298017990326387,
        0.19509032201612825, 0.14673047445536175, 0.098017140329560604, 0.049067674327418015,
        0.0};
    int m = ((k % 128) + 128) % 128;
    if (m > 64) m = 128 - m;
    if (m > 32) return -t[64 - m];
    return t[m];
}
__host__ __device__ constexpr double sin128(int k) { return cos128(k - 32); }

__host__ __device__ constexpr int reverse_bits(int value, int bits) {
    int r = 0;
    for (int i = 0; i < bits; ++i) r = 2 * r + ((value >> i) & 1);
    return r;
}
__host__ __device__ constexpr int count_bits(int value) {
    int n = 0;
    while ((value >> n) != 0) ++n;
    return n;
}

DEVFN float2 cx_mul(float2 z, float2 w) {
    return make_float2(fmaf(-z.y, w.y, z.x * w.x), fmaf(z.x, w.y, z.y * w.x));
}
DEVFN float2 cx_mul_conj(float2 z, float2 w) {  // z * conj(w)
    return make_float2(fmaf(z.y, w.y, z.x * w.x), fmaf(-z.x, w.y, z.y * w.x));
}
DEVFN float2 cx_unit(float half_turns) {
    float s, c;
    sincospif(half_turns, &s, &c);
    return make_float2(c, s);
}

// (a, b) <- (a + w b, a - w b)
DEVFN void butterfly(float2& a, float2& b, float2 w) {
    const float ux = fmaf(-b.y, w.y, fmaf(b.x, w.x, a.x));
    const float uy = fmaf(b.x, w.y, fmaf(b.y, w.x, a.y));
    b = make_float2(fmaf(2.0f, a.x, -ux), fmaf(2.0f, a.y, -uy));
    a = make_float2(ux, uy);
}

// The same, with w = exp(2 pi i K / 128).
template <int K>
DEVFN void butterfly_const(float2& a, float2& b) {
    constexpr int k = ((K % 128) + 128) % 128;
    const float ax = a.x, ay = a.y, bx = b.x, by = b.y;
    if constexpr (k == 0) {
        a = make_float2(ax + bx, ay + by);
        b = make_float2(ax - bx, ay - by);
    } else if constexpr (k == 32) {
        a = make_float2(ax - by, ay + bx);
        b = make_float2(ax + by, ay - bx);
    } else {
        constexpr double c = cos128(k);
        constexpr double s = sin128(k);
        constexpr bool by_cos = c * c >= s * s;
        constexpr double big = by_cos ? c : s;
        constexpr double little = by_cos ? s : c;
        constexpr float t = (float)(little / big);
        constexpr float m = (float)big;
        float px, py;
        if constexpr (by_cos) {
            px = fmaf(-t, by, bx);
            py = fmaf(t, bx, by);
        } else {
            px = fmaf(t, bx, -by);
            py = fmaf(t, by, bx);
        }
        a = make_float2(fmaf(m, px, ax), fmaf(m, py, ay));
        b = make_float2(fmaf(-m, px, ax), fmaf(-m, py, ay));
    }
}

// Stage S of the 32-point transform at exp(-2 pi i (k1 + 1/4) / 32).
template <int S, int I>
DEVFN void column_stage(float2* v) {
    if constexpr (I < 16) {
        constexpr int h = 16 >> S;
        constexpr int j = I / h;
        constexpr int p = 2 * h * j + I % h;
        constexpr int angle = -h * (4 * reverse_bits(j, S) + 1);
        butterfly_const<angle>(v[p], v[p + h]);
        column_stage<S, I + 1>(v);
    }
}

// Real input in v[].x, in natural order. Complex output, in bit-reversed order.
DEVFN void column_forward(float2* v) {
    const float r = 0.70710678118654757f;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const float a = v[i].x, b = v[i + 16].x;
        const float q = r * b;
        v[i] = make_float2(fmaf(r, b, a), -q);
        v[i + 16] = make_float2(fmaf(-r, b, a), q);
    }
    column_stage<1, 0>(v);
    column_stage<2, 0>(v);
    column_stage<3, 0>(v);
    column_stage<4, 0>(v);
}

// Twiddles of the even blocks of each stage of the R-point transform. lo[b] = theta^b, hi[a] = theta^(8 a).
template <int R, int I>
DEVFN void make_twiddles(float2* tw, const float2* lo, const float2* hi) {
    if constexpr (I < R / 2) {
        constexpr int S = count_bits(I);
        constexpr int j = 2 * (I - (1 << S) / 2);
        constexpr int h = R >> (S + 1);
        constexpr int angle = -reverse_bits(j, S) * (64 >> S);
        float2 base;
        if constexpr (h < 8) {
            base = lo[h];
        } else {
            base = hi[h / 8];
        }
        if constexpr (angle == 0) {
            tw[I] = base;
        } else {
            constexpr float c = (float)cos128(angle);
            constexpr float s = (float)sin128(angle);
            tw[I] = cx_mul(base, make_float2(c, s));
        }
        make_twiddles<R, I + 1>(tw, lo, hi);
    }
}

// Evaluates at theta * exp(-2 pi i k2 / R): natural order in, bit-reversed order out.
template <int R, int S>
DEVFN void lane_forward(float2* v, const float2* tw) {
    if constexpr ((R >> S) > 1) {
        constexpr int h = R >> (S + 1);
#pragma unroll
        for (int i = 0; i < R / 2; ++i) {
            const int j = i / h;
            const int p = 2 * h * j + i % h;
            float2 b = v[p + h];
            if (j & 1) b = make_float2(b.y, -b.x);  // an odd block's twiddle is -i times its sibling's
            butterfly(v[p], b, tw[(1 << S) / 2 + j / 2]);
            v[p + h] = b;
        }
        lane_forward<R, S + 1>(v, tw);
    }
}

// Plain inverse FFT, bit-reversed order in, natural order out: the stages of half size H, 2 H, ... below END.
template <int M, int H, int I>
DEVFN void inverse_stage(float2* v) {
    if constexpr (I < M / 2) {
        constexpr int j = I % H;
        constexpr int p = 2 * H * (I / H) + j;
        constexpr int angle = j * (64 / H);
        butterfly_const<angle>(v[p], v[p + H]);
        inverse_stage<M, H, I + 1>(v);
    }
}
template <int M, int H, int END>
DEVFN void inverse_stages(float2* v) {
    if constexpr (H < END) {
        inverse_stage<M, H, 0>(v);
        inverse_stages<M, 2 * H, END>(v);
    }
}

// The last inverse stage and the twist together, real part only.
template <int N1>
DEVFN float real_output(const float2* v) {
    const float2 a = v[N1 % 16], b = v[16 + N1 % 16];
    if constexpr (N1 == 0) {
        return a.x + b.x;
    } else {
        constexpr float c0 = (float)cos128(N1);
        constexpr float s0 = (float)(-sin128(N1));
        constexpr float c1 = (float)cos128(5 * N1);
        constexpr float s1 = (float)(-sin128(5 * N1));
        return fmaf(s1, b.y, fmaf(c1, b.x, fmaf(s0, a.y, c0 * a.x)));
    }
}
template <int R, int C, int I>
DEVFN void store_outputs(float* to, const float2* v) {
    if constexpr (I < 16) {
        if constexpr (C == 2) {
            *reinterpret_cast<float2*>(to + R * I) = make_float2(real_output<I>(v), real_output<I>(v + 32));
            *reinterpret_cast<float2*>(to + R * (I + 16)) =
                make_float2(real_output<I + 16>(v), real_output<I + 16>(v + 32));
        } else {
            to[R * I] = real_output<I>(v);
            to[R * (I + 16)] = real_output<I + 16>(v);
        }
        store_outputs<R, C, I + 1>(to, v);
    }
}

DEVFN void prefetch_row(const float* row, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(row)), "r"(bytes)
                 : "memory");
}

// Item 0 is the filter. Rows past the batch are clamped, and never stored.
template <int L, int G>
DEVFN const float* source_row(const float* x, const float* w, int item, int row0, int channel, int batch,
                              int channels) {
    const int b = min(row0 + (item - 1) * G, batch - 1);
    return item == 0 ? w + (long)channel * L : x + ((long)b * channels + channel) * L;
}

template <int R>
__global__ void __launch_bounds__(32 * WARPS, (R == 64 ? 2 : 3))
fftconv_kernel(const float* __restrict__ x, const float* __restrict__ w, float* __restrict__ y, int batch,
               int channels, int per, int ahead) {
    constexpr int L = 32 * R;
    constexpr int C = R == 64 ? 2 : 1;  // columns a lane
    constexpr int P = 32 * C;           // complex values a lane
    constexpr int G = P / R;            // rows an item
    constexpr int PITCH = P / 2 + 1;    // of the transpose buffer, in float4
    extern __shared__ float4 shared_data[];

    const int warps = blockDim.x >> 5;
    const int lane = threadIdx.x & 31;
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const int channel = blockIdx.x;
    const int role = (warp + channel + channel / 132) % warps;  // spreads the filters over the schedulers
    const int first = blockIdx.y * per;
    const int count = min(per, (batch + G - 1) / G - first);
    const int last = max(count, warps - 1);  // every warp makes the first turn, which has the barrier
    const int n2 = (lane * C) % R;
    const int row0 = first * G + (lane * C) / R;

    float4* spectrum = shared_data + lane;  // [R / 2][32]
    float4* buffer = shared_data + 16 * R + warp * (32 * PITCH);
    float4* mine = buffer + lane * PITCH;

    if (n2 == 0) prefetch_row(source_row<L, G>(x, w, role, row0, channel, batch, channels), 4 * L);
    __syncwarp();

    // theta = exp(-2 pi i (k1 + 1/4) / L), where k1 is the lane, bit-reversed.
    float2 lo[8], hi[8], tw[R / 2];
    {
        const int k1 = (int)(__brev((unsigned)lane) >> 27);
        const float angle = (float)(4 * k1 + 1) * (-0.5f / (float)L);
        lo[0] = make_float2(1.0f, 0.0f);
        lo[1] = cx_unit(angle);
        lo[2] = cx_unit(2.0f * angle);
        lo[4] = cx_unit(4.0f * angle);
        lo[3] = cx_mul(lo[2], lo[1]);
        lo[5] = cx_mul(lo[4], lo[1]);
        lo[6] = cx_mul(lo[4], lo[2]);
        lo[7] = cx_mul(lo[4], lo[3]);
        hi[0] = make_float2(1.0f, 0.0f);
        hi[1] = cx_unit(8.0f * angle);
        hi[2] = cx_unit(16.0f * angle);
        hi[4] = cx_unit(32.0f * angle);
        hi[3] = cx_mul(hi[2], hi[1]);
        hi[5] = cx_mul(hi[4], hi[1]);
        hi[6] = cx_mul(hi[4], hi[2]);
        hi[7] = cx_mul(hi[4], hi[3]);
        make_twiddles<R, 0>(tw, lo, hi);
    }

#pragma unroll 1
    for (int item = role; item <= last; item += warps) {
        float2 v[P];

        // Columns: load, 32-point transforms, and into the transpose buffer.
        const float* from = source_row<L, G>(x, w, item, row0, channel, batch, channels) + n2;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
            const int n1 = i / 2 + 16 * (i % 2);
            if constexpr (C == 2) {
                const float2 t = __ldg(reinterpret_cast<const float2*>(from + R * n1));
                v[n1] = make_float2(t.x, 0.0f);
                v[32 + n1] = make_float2(t.y, 0.0f);
            } else {
                v[n1] = make_float2(__ldg(from + R * n1), 0.0f);
            }
        }
#pragma unroll
        for (int c = 0; c < C; ++c) column_forward(v + 32 * c);
#pragma unroll
        for (int p = 0; p < 32; ++p) {
            if constexpr (C == 2) {
                buffer[p * PITCH + lane] = make_float4(v[p].x, v[p].y, v[32 + p].x, v[32 + p].y);
            } else {
                reinterpret_cast<float2*>(buffer + p * PITCH)[lane] = v[p];
            }
        }

        // Into L2: this warp's next item, or else a first item of a block of the next wave.
        {
            const bool more = item + warps <= count;
            const int next_item = more ? item + warps : role;
            const int next_channel = more ? channel : channel + ahead;
            if (n2 == 0 && next_channel < channels)
                prefetch_row(source_row<L, G>(x, w, next_item, row0, next_channel, batch, channels), 4 * L);
        }
        __syncwarp();

        // One k1 a lane: R-point transforms.
#pragma unroll
        for (int i = 0; i < P / 2; ++i) {
            const int q = i / 2 + (P / 4) * (i % 2);
            const float4 t = mine[q];
            v[2 * q] = make_float2(t.x, t.y);
            v[2 * q + 1] = make_float2(t.z, t.w);
        }
#pragma unroll
        for (int g = 0; g < G; ++g) lane_forward<R, 0>(v + g * R, tw);

        if (item == 0) {
            const float scale = 1.0f / (float)L;
#pragma unroll
            for (int q = 0; q < R / 2; ++q)
                spectrum[32 * q] = make_float4(scale * v[2 * q].x, scale * v[2 * q].y, scale * v[2 * q + 1].x,
                                               scale * v[2 * q + 1].y);
        }
        if (item < warps) __syncthreads();  // once for every warp, on its first turn

        if (item != 0 && item <= count) {
            // The filter, fused with the first inverse stage.
#pragma unroll
            for (int q = 0; q < R / 2; ++q) {
                const float4 f = spectrum[32 * q];
#pragma unroll
                for (int g = 0; g < G; ++g) {
                    const int p = g * R + 2 * q;
                    v[p] = cx_mul(v[p], make_float2(f.x, f.y));
                    butterfly(v[p], v[p + 1], make_float2(f.z, f.w));
                }
            }
#pragma unroll
            for (int g = 0; g < G; ++g) inverse_stages<R, 2, R>(v + g * R);

            // Times conj(theta)^n2, and back into the buffer.
#pragma unroll
            for (int q = 0; q < P / 2; ++q) {
                const int n = (2 * q) % R;
                float2 a = v[2 * q], b = v[2 * q + 1];
                if (n % 8 != 0) a = cx_mul_conj(a, lo[n % 8]);
                b = cx_mul_conj(b, lo[n % 8 + 1]);
                if (n / 8 != 0) {
                    a = cx_mul_conj(a, hi[n / 8]);
                    b = cx_mul_conj(b, hi[n / 8]);
                }
                mine[q] = make_float4(a.x, a.y, b.x, b.y);
            }
            __syncwarp();

            // Columns again: inverse 32-point transforms, and the real part out.
            const int row = row0 + (item - 1) * G;
            if (G == 1 || row < batch) {
#pragma unroll
                for (int p = 0; p < 32; ++p) {
                    if constexpr (C == 2) {
                        const float4 t = buffer[p * PITCH + lane];
                        v[p] = make_float2(t.x, t.y);
                        v[32 + p] = make_float2(t.z, t.w);
                    } else {
                        v[p] = reinterpret_cast<const float2*>(buffer + p * PITCH)[lane];
                    }
                }
#pragma unroll
                for (int c = 0; c < C; ++c) inverse_stages<32, 1, 16>(v + 32 * c);
                store_outputs<R, C, 0>(y + ((long)row * channels + channel) * L + n2, v);
            }
            __syncwarp();
        }
    }
}

template <int R>
static int launch_fftconv(const float* x, const float* w, float* y, int batch, int channels, cudaStream_t stream) {
    constexpr int P = R == 64 ? 64 : 32;
    constexpr int G = P / R;
    constexpr int spectrum_bytes = 16 * R * 16;
    constexpr int buffer_bytes = 32 * (P / 2 + 1) * 16;
    const int slots = 132 * (R == 64 ? 2 : 3);
    const int groups = (batch + G - 1) / G;

    // With few channels, split the batch over several blocks.
    int splits = slots / channels;
    const int most = (groups + WARPS - 2) / (WARPS - 1);
    if (splits > most) splits = most;
    if (splits < 1) splits = 1;
    const int per = (groups + splits - 1) / splits;
    splits = (groups + per - 1) / per;
    const int warps = per + 1 < WARPS ? per + 1 : WARPS;

    const cudaError_t status = cudaFuncSetAttribute(fftconv_kernel<R>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                    spectrum_bytes + WARPS * buffer_bytes);
    if (status != cudaSuccess) return (int)status;
    const dim3 grid(channels, splits);
    fftconv_kernel<R><<<grid, 32 * warps, spectrum_bytes + warps * buffer_bytes, stream>>>(x, w, y, batch, channels,
                                                                                          per, slots);
    return 0;
}

extern "C" int fftconv(const float* x, const float* w, float* y, int batch, int channels, int length, cudaStream_t stream) {
    if (batch <= 0 || channels <= 0) return 0;
    if (length == 2048) return launch_fftconv<64>(x, w, y, batch, channels, stream);
    if (length == 1024) return launch_fftconv<32>(x, w, y, batch, channels, stream);
    if (length == 512) return launch_fftconv<16>(x, w, y, batch, channels, stream);
    if (length == 256) return launch_fftconv<8>(x, w, y, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE, WARPS=WARPS)


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    out = torch.empty_like(x)
    lib.fftconv(x, weight, out, batch, channels, length)
    return out
