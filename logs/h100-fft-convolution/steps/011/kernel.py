"""Fused causal FFT convolution on the tensor cores, with split-fp16 (hi + lo) operands.

Limit attacked: FP32 instruction issue. The butterflies go to wgmma, and symmetry halves
the tensor work of every pass.

Layout: L = 64 * N2, n = N2 * n1 + n2, at the odd frequencies of a 2L-point transform.
A tile is 64 x 32 values: one row of 2,048, or 32 / N2 shorter rows of adjacent channels.
A warp group owns a tile, with 16 complex values a thread.
  pass 1: real DFT over n1, folded about its centre: one 64 x 32 cosine matrix, in registers
  pass 2: twiddle (and a radix-2 step), then 16-point DFTs, with the data as register operand
  pass 3: filter product (and a radix-2 step), then inverse 16-point DFTs
  pass 4: twiddle, stmatrix, and the folded inverse DFT over k1 (hi and lo rows stacked)
Each row is scaled by a power of two, from a bound on its L1 norm, so fp16 cannot overflow.
A filter is a tile that stops after pass 2. Three independent warp groups share an SM.
The only thing kept between calls is a table of constants that depends on the length alone.
"""

import torch
from warplog_cuda import build

SPLIT = 0      # the remainder comes from 0: a conversion, 1: a mask, 2: an mma with -I
OVERLAP = 0    # split the second half while the first one's products run
RESIDENT = 2   # how many of the two outer matrices stay in registers
TUNE = {"SPLIT": [0, 2, 1], "OVERLAP": [0, 1], "RESIDENT": [0, 1, 2]}

SOURCE = r"""
#include <cuda_fp16.h>
#include <warplog_hopper.cuh>

namespace fcv {

constexpr int GROUPS = 3;
constexpr int THREADS = GROUPS * 128;

// The table, in bytes. It starts with four 32 x 64 swizzled matrices of 4,096 bytes.
constexpr int TAB_PHASE = 16384;
constexpr int TAB_FIRST = 18432;
constexpr int TAB_LAST = 26624;
constexpr int TAB_TWIDDLE = 34816;
constexpr int TAB_BYTES = 51200;

// A warp group's buffers, in bytes. They start with the operand of pass 4.
constexpr int BUF_INPUT = 16384;
constexpr int BUF_SPECTRUM = 24576;
constexpr int BUF_BYTES = 40960;
constexpr int SHARED_BYTES = TAB_BYTES + GROUPS * BUF_BYTES + GROUPS * 128 + 1024;

// ---------------------------------------------------------------- the table of constants

__device__ __forceinline__ unsigned short half_part(double v, int part) {
    const __half hi = __float2half_rn((float)v);
    const __half lo = __float2half_rn((float)(v - (double)__half2float(hi)));
    return part ? __half_as_ushort(lo) : __half_as_ushort(hi);
}

// Fragment position 8 jj + 2 t + c holds the column 4 t + 2 jj + c.
__device__ __forceinline__ int column_at(int p) {
    return 4 * ((p & 7) >> 1) + 2 * (p >> 3) + (p & 1);
}

__device__ __noinline__ double2 unit_root(double half_turns) {
    double sn, cs;
    sincospi(half_turns, &sn, &cs);
    return make_double2(cs, sn);
}

__global__ void table_kernel(float* table, int n2) {
    unsigned short* const halves = reinterpret_cast<unsigned short*>(table);
    float2* const pairs = reinterpret_cast<float2*>(table);
    const int tid = (int)threadIdx.x;
    const int warp = tid >> 5;
    const int g = (tid & 31) >> 2;
    const int t = tid & 3;
    const int own = 8 * warp + g;

#pragma unroll 1
    for (int idx = tid; idx < 1024; idx += 128) {
        const int mat = idx >> 8;
        const int po = (idx >> 4) & 15;
        const int pk = idx & 15;
        const int h = mat & 1;
        double angle;
        bool on = true;
        if (n2 == 32) {
            const int from = (mat < 2) ? column_at(pk) : 2 * (pk & 7) + (pk >> 3);
            angle = (double)(from * (2 * po + h)) / 16.0;
        } else {
            const int from = (mat < 2) ? column_at(pk) : pk;
            const int to = (mat < 2) ? po : column_at(po);
            on = (from / n2) == (to / n2);
            angle = 2.0 * (double)((from % n2) * (to % n2)) / (double)n2;
        }
        const double2 root = unit_root((mat < 2) ? -angle : angle);
#pragma unroll 1
        for (int e = 0; e < 8; e++) {
            const int out_part = e & 1;
            const int in_part = (e >> 1) & 1;
            const int low = e >> 2;
            double v = (out_part == in_part) ? root.x : (out_part ? root.y : -root.y);
            if (!on) v = 0.0;
            const int n = 16 * out_part + po;
            const int k = 32 * low + 16 * in_part + pk;
            halves[mat * 2048 + n * 64 + (((k >> 3) ^ (n & 7)) << 3) + (k & 7)] = half_part(v, low);
        }
    }

    // The register operands of passes 1 and 4.
#pragma unroll 1
    for (int e = 0; e < 32; e++) {
        const int quad = e >> 3;
        const int i = (e >> 1) & 3;
        const int c = e & 1;
        const int place = (quad * 128 + tid) * 8 + 2 * i + c;
        {
            const int k = (i & 1) ? 63 - own : own;
            const int m = 16 * (quad & 1) + 8 * (i >> 1) + 2 * t + c;
            const double v = unit_root((double)((2 * k + 1) * (2 * m + 1)) / 256.0).x;
            halves[TAB_FIRST / 2 + place] = half_part(v, quad >> 1);
        }
        {
            const int k0 = 8 * quad + 2 * t + c;
            const int k = (i >> 1) ? 63 - k0 : k0;
            const double v = unit_root((double)((2 * k + 1) * (2 * own + 1)) / 256.0).x;
            halves[TAB_LAST / 2 + place] = half_part(v, i & 1);
        }
    }

    // Twiddles, times one half. e = 8 h + 4 jj + 2 r + c.
#pragma unroll 1
    for (int e = 0; e < 16; e++) {
        const int column = 16 * (e >> 3) + 4 * t + 2 * ((e >> 2) & 1) + (e & 1);
        const double f = (double)(((e >> 1) & 1) ? 63 - own : own) + 0.5;
        const double2 root = unit_root(-f * (double)(column % n2) / (double)(64 * n2));
        pairs[TAB_TWIDDLE / 8 + ((e >> 1) * 128 + tid) * 2 + (e & 1)] =
            make_float2((float)(0.5 * root.x), (float)(0.5 * root.y));
    }

    // The filter's factor: it undoes the centring and keeps the product within fp16.
#pragma unroll 1
    for (int r = 0; r < 2; r++) {
        const double f = (double)(r ? 63 - own : own) + 0.5;
        const double2 root = unit_root(-f * 63.0 / 128.0);
        const double gain = 1.0 / (double)(1024 * n2 * n2);
        pairs[TAB_PHASE / 8 + tid * 2 + r] =
            make_float2((float)(gain * root.x), (float)(gain * root.y));
    }
}

// ---------------------------------------------------------------- small helpers

template <int N>
__device__ __forceinline__ void hold_floats(float (&v)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : "+f"(v[i])::"memory");
}

template <int N>
__device__ __forceinline__ void hold_words(uint32_t (&v)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : "+r"(v[i])::"memory");
}

__device__ __forceinline__ void group_sync(int id) {
    asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory");
}

__device__ __forceinline__ float4 read_floats(uint32_t address) {
    float4 v;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

__device__ __forceinline__ uint4 read_words(uint32_t address) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

__device__ __forceinline__ void write_floats(uint32_t address, float2 a, float2 b) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "f"(a.x), "f"(a.y), "f"(b.x), "f"(b.y)
                 : "memory");
}

__device__ __forceinline__ void write_matrices(uint32_t address, const uint32_t (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
}

__device__ __forceinline__ void read_fragments(uint32_t (&a)[16], uint32_t address) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint4 v = read_words(address + i * 2048);
        a[4 * i] = v.x;
        a[4 * i + 1] = v.y;
        a[4 * i + 2] = v.z;
        a[4 * i + 3] = v.w;
    }
}

// a w
__device__ __forceinline__ float2 times(float2 a, float2 w) {
    return make_float2(fmaf(a.x, w.x, -(a.y * w.y)), fmaf(a.x, w.y, a.y * w.x));
}

// p + b w
__device__ __forceinline__ float2 plus_times(float2 p, float2 b, float2 w) {
    return make_float2(fmaf(b.x, w.x, fmaf(-b.y, w.y, p.x)), fmaf(b.x, w.y, fmaf(b.y, w.x, p.y)));
}

// (a wa + b wb, a wa - b wb) with the radix-2 step, or else (a wa, b wb)
template <bool RADIX>
__device__ __forceinline__ void weigh_pair(float2& first, float2& second, float2 a, float2 wa,
                                           float2 b, float2 wb) {
    const float2 p = times(a, wa);
    if constexpr (RADIX) {
        first = plus_times(p, b, wb);
        second = make_float2(fmaf(2.0f, p.x, -first.x), fmaf(2.0f, p.y, -first.y));
    } else {
        first = p;
        second = times(b, wb);
    }
}

// a goes to the low half.
__device__ __forceinline__ uint32_t pack_halves(float a, float b) {
    uint32_t r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(b), "f"(a));
    return r;
}

__device__ __forceinline__ float2 unpack_halves(uint32_t v) {
    float2 r;
    asm("{\n"
        ".reg .b16 lower, upper;\n"
        "mov.b32 {lower, upper}, %2;\n"
        "cvt.f32.f16 %0, lower;\n"
        "cvt.f32.f16 %1, upper;\n"
        "}"
        : "=f"(r.x), "=f"(r.y)
        : "r"(v));
    return r;
}

__device__ __forceinline__ float leading_bits(float v) {
    return __uint_as_float(__float_as_uint(v) & 0xffffe000u);
}

// v = hi + lo, packed in order.
template <int MODE, int N>
__device__ __forceinline__ void split_values(const float (&v)[N], uint32_t (&hi)[N / 2],
                                             uint32_t (&lo)[N / 2], uint32_t eye) {
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        float a = v[4 * i], b = v[4 * i + 1], c = v[4 * i + 2], d = v[4 * i + 3];
        uint32_t h0, h1;
        if constexpr (MODE == 1) {
            const float ta = leading_bits(a), tb = leading_bits(b);
            const float tc = leading_bits(c), td = leading_bits(d);
            h0 = pack_halves(ta, tb);
            h1 = pack_halves(tc, td);
            a -= ta;
            b -= tb;
            c -= tc;
            d -= td;
        } else {
            h0 = pack_halves(a, b);
            h1 = pack_halves(c, d);
            if constexpr (MODE == 2) {
                // A product with -I subtracts hi element by element.
                asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                             "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                             : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
                             : "r"(h0), "r"(h1), "r"(eye));
            } else {
                const float2 p = unpack_halves(h0);
                const float2 q = unpack_halves(h1);
                a -= p.x;
                b -= p.y;
                c -= q.x;
                d -= q.y;
            }
        }
        hi[2 * i] = h0;
        hi[2 * i + 1] = h1;
        lo[2 * i] = pack_halves(a, b);
        lo[2 * i + 1] = pack_halves(c, d);
    }
}

// ---------------------------------------------------------------- the products

struct Operand {
    uint32_t low, high;
};

__device__ __forceinline__ Operand make_operand(uint32_t address, uint32_t leading) {
    const uint64_t d = wgmma_descriptor(address, leading);
    Operand r;
    r.low = (uint32_t)d;
    r.high = (uint32_t)(d >> 32);
    return r;
}

// Keeps the derived descriptors from being hoisted into registers.
__device__ __forceinline__ Operand opaque(Operand b) {
    asm volatile("" : "+r"(b.low));
    return b;
}

__device__ __forceinline__ uint64_t moved(Operand b, int bytes) {
    return ((uint64_t)b.high << 32) | (uint64_t)(b.low + (uint32_t)(bytes >> 4));
}

// Small products first.
__device__ __forceinline__ void first_pass(float (&d)[32], uint32_t (&a)[16], Operand b) {
    wgmma<64, half, true>(&d[0], &a[8], moved(b, BUF_INPUT), 0);
    wgmma<64, half, true>(&d[0], &a[12], moved(b, BUF_INPUT + 2048), 1);
    wgmma<64, half, true>(&d[0], &a[0], moved(b, BUF_INPUT + 4096), 1);
    wgmma<64, half, true>(&d[0], &a[4], moved(b, BUF_INPUT + 6144), 1);
    wgmma<64, half, true>(&d[0], &a[0], moved(b, BUF_INPUT), 1);
    wgmma<64, half, true>(&d[0], &a[4], moved(b, BUF_INPUT + 2048), 1);
    wgmma_commit();
}

__device__ __forceinline__ void last_pass(float (&d)[32], uint32_t (&a)[16], Operand b) {
    wgmma<64, half, true>(&d[0], &a[0], moved(b, 8192), 0);
    wgmma<64, half, true>(&d[0], &a[4], moved(b, 10240), 1);
    wgmma<64, half, true>(&d[0], &a[8], moved(b, 12288), 1);
    wgmma<64, half, true>(&d[0], &a[12], moved(b, 14336), 1);
    wgmma<64, half, true>(&d[0], &a[0], moved(b, 0), 1);
    wgmma<64, half, true>(&d[0], &a[4], moved(b, 2048), 1);
    wgmma<64, half, true>(&d[0], &a[8], moved(b, 4096), 1);
    wgmma<64, half, true>(&d[0], &a[12], moved(b, 6144), 1);
    wgmma_commit();
}

template <int I, int OFFSET>
__device__ __forceinline__ void inner_step(float (&d)[16], uint32_t (&hi)[8], uint32_t (&lo)[8],
                                           Operand b) {
    constexpr int bytes = OFFSET + 32 * (I & 1) + (((I >> 1) == 1) ? 64 : 0);
    if constexpr (I < 2) {
        wgmma<32>(&d[0], &lo[4 * (I & 1)], moved(b, bytes), (I > 0) ? 1 : 0);
    } else {
        wgmma<32>(&d[0], &hi[4 * (I & 1)], moved(b, bytes), 1);
    }
}

template <int I, int OFFSET>
__device__ __forceinline__ void inner_chain(float (&d)[16], uint32_t (&hi)[8], uint32_t (&lo)[8],
                                            Operand b) {
    inner_step<I, OFFSET>(d, hi, lo, b);
    if constexpr (I < 5) inner_chain<I + 1, OFFSET>(d, hi, lo, b);
}

template <int I, int OFFSET>
__device__ __forceinline__ void inner_both(float (&d0)[16], uint32_t (&h0)[8], uint32_t (&l0)[8],
                                           float (&d1)[16], uint32_t (&h1)[8], uint32_t (&l1)[8],
                                           Operand b) {
    inner_step<I, OFFSET>(d0, h0, l0, b);
    inner_step<I, OFFSET + 4096>(d1, h1, l1, b);
    if constexpr (I < 5) inner_both<I + 1, OFFSET>(d0, h0, l0, d1, h1, l1, b);
}

// Issues two 16-point complex transforms. Values 0 to 7 are real parts, 8 to 15 imaginary.
template <int OFFSET>
__device__ __forceinline__ void inner_pass(float (&d)[2][16], float (&u)[2][16], Operand matrices,
                                           uint32_t eye) {
    const Operand b = opaque(matrices);
    uint32_t h0[8], l0[8], h1[8], l1[8];
    split_values<FC_SPLIT, 16>(u[0], h0, l0, eye);
    hold_words(h0);
    hold_words(l0);
#if FC_OVERLAP
    hold_floats(d[0]);
    wgmma_fence();
    inner_chain<0, OFFSET>(d[0], h0, l0, b);
    wgmma_commit();
    hold_floats(u[1]);
    split_values<FC_SPLIT, 16>(u[1], h1, l1, eye);
    hold_words(h1);
    hold_words(l1);
    hold_floats(d[1]);
    wgmma_fence();
    inner_chain<0, OFFSET + 4096>(d[1], h1, l1, b);
    wgmma_commit();
#else
    split_values<FC_SPLIT, 16>(u[1], h1, l1, eye);
    hold_words(h1);
    hold_words(l1);
    hold_floats(d[0]);
    hold_floats(d[1]);
    wgmma_fence();
    inner_both<0, OFFSET>(d[0], h0, l0, d[1], h1, l1, b);
    wgmma_commit();
#endif
}

// ---------------------------------------------------------------- the input

// A task is b * channels + c, where c is the tile's first channel and b = -1 is the filter.
template <int RP>
__device__ __forceinline__ int following(int task, int last, int channels, int rows) {
    int n = task + channels;
    if (n >= rows) n += RP - rows - channels;
    return (task == last) ? task : n;
}

template <int N2>
__device__ __forceinline__ void prefetch_tile(const float* x, const float* w_end, int task,
                                              int channels) {
    constexpr int L = 64 * N2;
    const float* p = ((task < 0) ? w_end : x) + (long)task * L;
    int bytes = 8192;
    if constexpr (N2 < 32) {
        bytes = min(32 / N2, channels - (task + channels) % channels) * (L * 4);
    }
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 ::"l"(__cvta_generic_to_global(p)), "r"(bytes)
                 : "memory");
}

// Four columns of the lines 32 + m, 33 + m, 31 - m and 30 - m.
template <int N2>
__device__ __forceinline__ void load_tile(float4 (&in)[4], const float* x, const float* w_end,
                                          int task, int channels, int row, unsigned plus,
                                          unsigned minus) {
    constexpr int L = 64 * N2;
    const float* p = ((task < 0) ? w_end : x) + (long)task * L;
    if constexpr (N2 < 32) {
        // A row past the last channel reads the tile's first row, and is never stored.
        p += ((task + channels) % channels + row < channels) ? row * L : 0;
    }
    const float* const up = p + plus;
    const float* const down = p + minus;
    in[0] = __ldcs(reinterpret_cast<const float4*>(up));
    in[1] = __ldcs(reinterpret_cast<const float4*>(up + N2));
    in[2] = __ldcs(reinterpret_cast<const float4*>(down));
    in[3] = __ldcs(reinterpret_cast<const float4*>(down - N2));
}

// The largest, over the warp's threads of a row, of a thread's sum of magnitudes.
template <int N2>
__device__ __forceinline__ void publish_norm(const float4 (&in)[4], uint32_t address) {
    float part[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        part[i] = (fabsf(in[i].x) + fabsf(in[i].y)) + (fabsf(in[i].z) + fabsf(in[i].w));
    }
    uint32_t top = __float_as_uint((part[0] + part[1]) + (part[2] + part[3]));
    if constexpr (N2 == 32) {
        top = __reduce_max_sync(0xffffffffu, top);
    } else {
        top = max(top, __shfl_xor_sync(0xffffffffu, top, 16));
        top = max(top, __shfl_xor_sync(0xffffffffu, top, 8));
        if constexpr (N2 >= 8) top = max(top, __shfl_xor_sync(0xffffffffu, top, 1));
        if constexpr (N2 >= 16) top = max(top, __shfl_xor_sync(0xffffffffu, top, 2));
    }
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(top) : "memory");
}

// Scales, folds, splits and stores the operand of pass 1. Returns the inverse of the scale.
__device__ __forceinline__ float stage_input(const float4 (&in)[4], uint32_t norms,
                                             uint32_t address) {
    const uint4 m = read_words(norms);
    const uint32_t top = max(max(m.x, m.y), max(m.z, m.w));
    const uint32_t exponent = max(top & 0x7f800000u, 16u << 23);
    const float s = __uint_as_float((264u << 23) - exponent);
#pragma unroll
    for (int u = 0; u < 2; u++) {
        // The odd part is (-1)^m (lower - upper).
        const float4 a = in[(u == 0) ? 2 : 1];
        const float4 b = in[(u == 0) ? 0 : 3];
        const float ax = s * a.x, ay = s * a.y, az = s * a.z, aw = s * a.w;
        float v[8];
        v[0] = fmaf(s, b.x, ax);
        v[1] = fmaf(s, b.y, ay);
        v[2] = fmaf(s, b.z, az);
        v[3] = fmaf(s, b.w, aw);
        v[4] = fmaf(-s, b.x, ax);
        v[5] = fmaf(-s, b.y, ay);
        v[6] = fmaf(-s, b.z, az);
        v[7] = fmaf(-s, b.w, aw);
        uint32_t hi[4], lo[4];
        split_values<((FC_SPLIT == 1) ? 1 : 0), 8>(v, hi, lo, 0u);
        const uint32_t to = address ^ (uint32_t)(u * 144);
        write_matrices(to, hi);
        write_matrices(to + 4096, lo);
    }
    return __uint_as_float(exponent - (10u << 23));
}

// ---------------------------------------------------------------- the kernel

template <int N2>
__global__ void __launch_bounds__(THREADS, 1)
conv_kernel(const float* __restrict__ x, const float* __restrict__ w_end, float* __restrict__ y,
            const float* __restrict__ table, int batch, int channels, int rows, int share,
            int extra) {
    constexpr int L = 64 * N2;
    constexpr int RP = 32 / N2;          // rows a tile
    constexpr bool RADIX = (N2 == 32);

    extern __shared__ uint4 fcv_shared[];
    const uint32_t base = (smem_address(fcv_shared) + 1023u) & ~1023u;

    const int group = __shfl_sync(0xffffffffu, (int)threadIdx.x >> 7, 0);
    const int tid = (int)threadIdx.x & 127;
    const int warp = tid >> 5;
    const int lane = tid & 31;
    const int g = lane >> 2;
    const int t = lane & 3;

    const int worker = group * (int)gridDim.x + (int)blockIdx.x;
    const int count = share + ((worker < extra) ? 1 : 0);
    const int begin = (count > 0) ? worker * share + min(worker, extra) : 0;
    const int finish = begin + max(count, 1) - 1;
    const int tile0 = begin / batch;
    const int tile1 = finish / batch;
    const int last = (finish - tile1 * batch) * channels + tile1 * RP;
    int cur = tile0 * RP - channels;
    int next = (begin - tile0 * batch) * channels + tile0 * RP;
    int after = following<RP>(next, last, channels, rows);

    const int in_row = (4 * (lane & 7)) / N2;
    const int in_column = (4 * (lane & 7)) % N2;
    const int in_m = 8 * warp + 2 * (lane >> 3);
    const unsigned in_plus = (unsigned)(in_column + (32 + in_m) * N2);
    const unsigned in_minus = (unsigned)(in_column + (31 - in_m) * N2);

    float4 in[4];
    load_tile<N2>(in, x, w_end, cur, channels, in_row, in_plus, in_minus);

#pragma unroll 1
    for (int i = (int)threadIdx.x; i < TAB_BYTES / 16; i += THREADS) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     ::"r"(base + (uint32_t)i * 16u), "l"(__cvta_generic_to_global(table + 4 * i))
                     : "memory");
    }
    if (tid == 0) {
        prefetch_tile<N2>(x, w_end, next, channels);
        prefetch_tile<N2>(x, w_end, after, channels);
    }
    __syncwarp();

    const uint32_t buffers = base + TAB_BYTES + (uint32_t)group * BUF_BYTES;
    const uint32_t norms = base + TAB_BYTES + GROUPS * BUF_BYTES + (uint32_t)group * 128u +
                           (RADIX ? 0u : (uint32_t)(lane & 7) * 16u);
    const uint32_t own_norm = norms + (uint32_t)warp * 4u;
    publish_norm<N2>(in, own_norm);

    asm volatile("cp.async.wait_all;" ::: "memory");
    fence_proxy_async_shared();
    __syncthreads();
    if (count == 0) return;

    const int barrier = group + 1;
    const uint32_t constants = base + (uint32_t)tid * 16u;
    const uint32_t spectrum = buffers + BUF_SPECTRUM + (uint32_t)tid * 16u;

    // For stmatrix, this lane addresses line (lane & 7) of matrix (lane >> 3).
    const int line = lane & 7;
    const int which = lane >> 3;
    const uint32_t input_address =
        buffers + BUF_INPUT +
        (uint32_t)((8 * warp + (line & 6)) * 128 + (((2 * which + (line & 1)) ^ (line & 6)) << 4));
    const uint32_t exchange_address =
        buffers +
        (uint32_t)((16 * warp + 8 * (which & 1) + line) * 128 + (((which >> 1) ^ line) << 4));

    const Operand matrices = make_operand(base, 16u);
    const Operand tiles = make_operand(buffers, 8192u);
    const uint32_t eye = ((2 * t == g) ? 0x0000bc00u : 0u) | ((2 * t + 1 == g) ? 0xbc000000u : 0u);

    const int out_row = (4 * t) / N2;
    const int out_column = out_row * L + (4 * t) % N2;
    const unsigned out_plus = (unsigned)(out_column + (32 + 8 * warp + g) * N2);
    const unsigned out_minus = (unsigned)(out_column + (31 - 8 * warp - g) * N2);

    uint32_t a_first[16], a_last[16];
    float acc[32];
    float filter_unit = 0.0f;

    // Pass 1 of the first filter.
    float unit = stage_input(in, norms, input_address);
    read_fragments(a_first, constants + TAB_FIRST);
    fence_proxy_async_shared();
    group_sync(barrier);
    load_tile<N2>(in, x, w_end, next, channels, in_row, in_plus, in_minus);
    {
        float fresh[32];
        const Operand b = opaque(tiles);
        hold_floats(fresh);
        wgmma_fence();
        first_pass(fresh, a_first, b);
        wgmma_wait<0>();
        hold_floats(fresh);
#pragma unroll
        for (int i = 0; i < 32; i++) acc[i] = fresh[i];
    }

    float2 tw[16];   // index 8 h + 4 jj + 2 r + c
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float4 f = read_floats(constants + TAB_TWIDDLE + i * 2048);
        tw[2 * i] = make_float2(f.x, f.y);
        tw[2 * i + 1] = make_float2(f.z, f.w);
    }
#if FC_RESIDENT >= 2
    read_fragments(a_last, constants + TAB_LAST);
#endif

    // At the top, acc is pass 1 of cur, and the loads of next are in flight.
#pragma unroll 1
    for (;;) {
        const int ahead = following<RP>(after, last, channels, rows);
        if (tid == 0) prefetch_tile<N2>(x, w_end, ahead, channels);
        __syncwarp();

        // Pass 2. The imaginary part of a frequency lies in the thread's other row.
        float s[2][16];
        {
            float u[2][16];
#pragma unroll
            for (int e = 0; e < 8; e++) {
                const int p = 8 * (e >> 2) + (e & 3);
                float2 first, second;
                weigh_pair<RADIX>(first, second, make_float2(acc[p], acc[16 + (p ^ 2)]), tw[e],
                                  make_float2(acc[p + 4], acc[20 + (p ^ 2)]), tw[8 + e]);
                u[0][e] = first.x;
                u[0][8 + e] = first.y;
                u[1][e] = second.x;
                u[1][8 + e] = second.y;
            }
            inner_pass<0>(s, u, matrices, eye);
        }
        publish_norm<N2>(in, own_norm);
        wgmma_wait<0>();
        hold_floats(s[0]);
        hold_floats(s[1]);

        if (cur < 0) {
            // A filter: keep its spectrum, which is private to the thread.
            const float4 phase = read_floats(constants + TAB_PHASE);
#pragma unroll
            for (int e = 0; e < 8; e++) {
                const int h = e >> 2;
                const int i = e & 3;
                const float2 f =
                    (i & 2) ? make_float2(phase.z, phase.w) : make_float2(phase.x, phase.y);
                write_floats(spectrum + e * 2048, times(make_float2(s[h][i], s[h][8 + i]), f),
                             times(make_float2(s[h][4 + i], s[h][12 + i]), f));
            }
            filter_unit = unit * (float)(128 * N2);

            group_sync(barrier);
            unit = stage_input(in, norms, input_address);
#if FC_RESIDENT < 1
            read_fragments(a_first, constants + TAB_FIRST);
#endif
            fence_proxy_async_shared();
            group_sync(barrier);
            load_tile<N2>(in, x, w_end, after, channels, in_row, in_plus, in_minus);

            float fresh[32];
            const Operand b = opaque(tiles);
            hold_floats(fresh);
            wgmma_fence();
            first_pass(fresh, a_first, b);
            wgmma_wait<0>();
            hold_floats(fresh);
#pragma unroll
            for (int i = 0; i < 32; i++) acc[i] = fresh[i];
        } else {
            const float scale = unit * filter_unit;

            // Pass 3.
            float z[2][16];
            {
                float u[2][16];
#pragma unroll
                for (int e = 0; e < 8; e++) {
                    const int h = e >> 2;
                    const int i = e & 3;
                    const float4 f = read_floats(spectrum + e * 2048);
                    float2 first, second;
                    weigh_pair<RADIX>(first, second, make_float2(s[h][i], s[h][8 + i]),
                                      make_float2(f.x, f.y), make_float2(s[h][4 + i], s[h][12 + i]),
                                      make_float2(f.z, f.w));
                    if constexpr (RADIX) {
                        u[0][e] = first.x;
                        u[0][8 + e] = first.y;
                        u[1][e] = second.x;
                        u[1][8 + e] = second.y;
                    } else {
                        u[h][i] = first.x;
                        u[h][8 + i] = first.y;
                        u[h][4 + i] = second.x;
                        u[h][12 + i] = second.y;
                    }
                }
                inner_pass<8192>(z, u, matrices, eye);
            }

            // The norms are ready, and every warp has finished with both operand buffers.
            group_sync(barrier);
            unit = stage_input(in, norms, input_address);
            wgmma_wait<0>();
            hold_floats(z[0]);
            hold_floats(z[1]);

            // The conjugate twiddle. Imaginary parts go to the mirrored frequency's line.
#pragma unroll
            for (int h = 0; h < 2; h++) {
                float re[8], im[8];
#pragma unroll
                for (int e = 0; e < 8; e++) {
                    const int side = RADIX ? (e & 1) : h;
                    const int i = RADIX ? (4 * h + (e & 2) + (e >> 2)) : e;
                    const float zr = z[side][i];
                    const float zi = z[side][8 + i];
                    const float2 f = tw[8 * h + e];
                    re[e] = fmaf(zr, f.x, zi * f.y);
                    im[e ^ 2] = fmaf(-zr, f.y, zi * f.x);
                }
                uint32_t hi[4], lo[4];
                const uint32_t to_re = exchange_address ^ (uint32_t)(32 * h);
                const uint32_t to_im = exchange_address ^ (uint32_t)(32 * h + 64);
                split_values<FC_SPLIT, 8>(re, hi, lo, eye);
                write_matrices(to_re, hi);
                write_matrices(to_re + 8192, lo);
                split_values<FC_SPLIT, 8>(im, hi, lo, eye);
                write_matrices(to_im, hi);
                write_matrices(to_im + 8192, lo);
            }
            fence_proxy_async_shared();
#if FC_RESIDENT < 2
            read_fragments(a_last, constants + TAB_LAST);
#endif
#if FC_RESIDENT < 1
            read_fragments(a_first, constants + TAB_FIRST);
#endif
            group_sync(barrier);

            // Pass 4 of this tile, and pass 1 of the next.
            float d[32], fresh[32];
            const Operand b = opaque(tiles);
            hold_floats(d);
            hold_floats(fresh);
            wgmma_fence();
            last_pass(d, a_last, b);
            first_pass(fresh, a_first, b);
            wgmma_wait<(RADIX ? 1 : 0)>();
            hold_floats(d);

            load_tile<N2>(in, x, w_end, after, channels, in_row, in_plus, in_minus);

            float* const out = y + (long)cur * L;
#pragma unroll
            for (int h = 0; h < 2; h++) {
                float even_scale = scale;
                bool wanted = true;
                if constexpr (!RADIX) {
                    even_scale = __shfl_sync(0xffffffffu, scale, 4 * h + t);
                    wanted = cur % channels + out_row + h * (16 / N2) < channels;
                }
                const float odd_scale = (g & 1) ? -even_scale : even_scale;
                float up[4], down[4];
#pragma unroll
                for (int e = 0; e < 4; e++) {
                    const int i = 8 * h + 4 * (e >> 1) + (e & 1);
                    const float p = (d[i] + d[i + 2]) * even_scale;
                    const float q = d[16 + i] + d[18 + i];
                    up[e] = fmaf(-odd_scale, q, p);
                    down[e] = fmaf(odd_scale, q, p);
                }
                const int shift = h * (RADIX ? 16 : 1024);
                if (wanted) {
                    *reinterpret_cast<float4*>(out + out_plus + shift) =
                        make_float4(up[0], up[1], up[2], up[3]);
                    *reinterpret_cast<float4*>(out + out_minus + shift) =
                        make_float4(down[0], down[1], down[2], down[3]);
                }
            }
            if constexpr (!RADIX) __syncwarp();

            wgmma_wait<0>();
            hold_floats(fresh);
#pragma unroll
            for (int i = 0; i < 32; i++) acc[i] = fresh[i];
        }

        if (cur == last) break;
        cur = next;
        next = after;
        after = ahead;
    }
}

template <int N2>
int launch_conv(const float* x, const float* w, float* y, const float* table, int batch,
                int channels, cudaStream_t stream) {
    constexpr int RP = 32 / N2;
    static int sms = 0;
    const cudaError_t status = cudaFuncSetAttribute(
        conv_kernel<N2>, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
    if (status != cudaSuccess) return (int)status;
    if (sms == 0) {
        int device = 0;
        cudaGetDevice(&device);
        cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
        if (sms < 1) sms = 132;
    }
    const int total = ((channels + RP - 1) / RP) * batch;
    const int grid = (total < sms) ? total : sms;
    const int workers = grid * GROUPS;
    conv_kernel<N2><<<grid, THREADS, SHARED_BYTES, stream>>>(
        x, w + (long)channels * (64 * N2), y, table, batch, channels, batch * channels,
        total / workers, total % workers);
    return 0;
}

}  // namespace fcv

extern "C" void make_table(float* table, int length, cudaStream_t stream) {
    fcv::table_kernel<<<1, 128, 0, stream>>>(table, length / 64);
}

extern "C" int fftconv(const float* x, const float* w, float* y, const float* table, int batch, int channels, int length, cudaStream_t stream) {
    if (batch <= 0 || channels <= 0) return 0;
    if (length == 2048) return fcv::launch_conv<32>(x, w, y, table, batch, channels, stream);
    if (length == 1024) return fcv::launch_conv<16>(x, w, y, table, batch, channels, stream);
    if (length == 512) return fcv::launch_conv<8>(x, w, y, table, batch, channels, stream);
    if (length == 256) return fcv::launch_conv<4>(x, w, y, table, batch, channels, stream);
    return 1;
}
"""
lib = build(SOURCE, FC_SPLIT=SPLIT, FC_OVERLAP=OVERLAP, FC_RESIDENT=RESIDENT)

TABLE_FLOATS = 12800
_tables = {}


def _constants(length, device):
    """DFT matrices and twiddles. They depend on the length alone, never on an input."""
    key = (length, device)
    table = _tables.get(key)
    if table is None:
        table = torch.empty(TABLE_FLOATS, dtype=torch.float32, device=device)
        lib.make_table(table, length)
        if not torch.cuda.is_current_stream_capturing():
            _tables[key] = table
    return table


def custom_kernel(data):
    x, weight = data
    batch, channels, length = x.shape
    table = _constants(length, x.device)
    out = torch.empty_like(x)
    lib.fftconv(x, weight, out, table, batch, channels, length)
    return out
