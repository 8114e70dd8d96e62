"""Per-channel histogram in one pass over the input, aimed at the DRAM read limit.

A block owns 128 channels and an interleaved set of rows, with a 128 KiB shared table
laid out as [2][256 bins][2][32 banks]. A warp loads 4 rows x 128 bytes; each row visits
the bytes of a word in a different order, so shared atomics never conflict, and each
address is one PRMT. Blocks (under 65,536 rows each) write packed 16-bit partial tables,
which a small second kernel sums and transposes.
"""

import torch
from warplog_cuda import build

DEPTH = 4
POLICY = 1
USE_PDL = 1
RUNTIME_INC = 1
TUNE = {"DEPTH": [2, 4], "POLICY": [0, 1, 2], "USE_PDL": [0, 1], "RUNTIME_INC": [0, 1]}

SOURCE = r"""
constexpr int NT = 1024;
constexpr int ROWS = NT / 8;
constexpr int TABLE_BYTES = 131072;

__device__ __forceinline__ uint4 load16(const unsigned char* p, unsigned long long pol) {
    uint4 v;
#if POLICY == 0
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
#elif POLICY == 1
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p), "l"(pol));
#else
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p), "l"(pol));
#endif
    return v;
}

__device__ __forceinline__ unsigned permute(unsigned a, unsigned b, unsigned s) {
    unsigned r;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(s));
    return r;
}

__device__ __forceinline__ void count16(unsigned char* t, const uint4& v, const unsigned (&off)[4],
                                        const unsigned (&sel)[4], unsigned inc) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
        atomicAdd((unsigned*)(t + permute(v.x, off[j], sel[j])), inc);
        atomicAdd((unsigned*)(t + permute(v.y, off[j], sel[j]) + 128), inc);
        atomicAdd((unsigned*)(t + permute(v.z, off[j], sel[j]) + 65536), inc);
        atomicAdd((unsigned*)(t + permute(v.w, off[j], sel[j]) + 65664), inc);
    }
}

__global__ void __launch_bounds__(NT, 1)
count_kernel(const unsigned char* __restrict__ x, uint4* __restrict__ part, long length,
             int channels, int groups, int parts, unsigned one) {
    extern __shared__ uint4 table[];
    const int tid = threadIdx.x;
    const int g = blockIdx.x % groups;
    const int p = blockIdx.x / groups;
    const int s = tid & 7;
    const int r = (tid >> 3) & 3;
    const int c0 = g * 128 + s * 16;
    const long row = (long)p * ROWS + (tid >> 3);
    const long row_step = (long)parts * ROWS;
    int n = 0;
    if (c0 < channels && row < length) n = (int)((length - row + row_step - 1) / row_step);
    const long step = row_step * channels;
    const unsigned char* src = x + row * channels + c0;

    unsigned long long pol = 0;
#if POLICY != 0
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(pol));
#endif
#if RUNTIME_INC
    const unsigned inc = one;
#else
    const unsigned inc = 1u;
#endif

    uint4 a[DEPTH], b[DEPTH];
#pragma unroll
    for (int u = 0; u < DEPTH; u++) {
        a[u] = make_uint4(0, 0, 0, 0);
        b[u] = make_uint4(0, 0, 0, 0);
        if (u < n) a[u] = load16(src, pol);
        src += step;
    }

#pragma unroll
    for (int k = 0; k < TABLE_BYTES / 16 / NT; k++) table[k * NT + tid] = make_uint4(0, 0, 0, 0);

    unsigned off[4], sel[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const unsigned jj = j ^ r;
        off[j] = (4 * s + jj) * 4;
        sel[j] = 0x5504u | (jj << 4);
    }
    __syncthreads();

    unsigned char* t = (unsigned char*)table;

    // n counts the rows left; a[] holds the first DEPTH of them.
#pragma unroll 1
    for (; n > 0; n -= 2 * DEPTH) {
#pragma unroll
        for (int u = 0; u < DEPTH; u++) {
            if (DEPTH + u < n) b[u] = load16(src, pol);
            src += step;
        }
#pragma unroll
        for (int u = 0; u < DEPTH; u++) {
            if (u < n) count16(t, a[u], off, sel, inc);
        }
#pragma unroll
        for (int u = 0; u < DEPTH; u++) {
            if (2 * DEPTH + u < n) a[u] = load16(src, pol);
            src += step;
        }
#pragma unroll
        for (int u = 0; u < DEPTH; u++) {
            if (DEPTH + u < n) count16(t, b[u], off, sel, inc);
        }
    }
    __syncthreads();
#if USE_PDL
    asm volatile("griddepcontrol.launch_dependents;");
#endif

    uint4* dst = part + (long)blockIdx.x * 4096;
#pragma unroll
    for (int k = 0; k < 4096 / NT; k++) {
        const int i = k * NT + tid;
        const uint4 lo = table[i];
        const uint4 hi = table[i + 4096];
        dst[i] = make_uint4(lo.x | (hi.x << 16), lo.y | (hi.y << 16),
                            lo.z | (hi.z << 16), lo.w | (hi.w << 16));
    }
}

// Word v * 64 + k * 32 + 4 * s + j of a partial holds bin v of channel 16 s + 4 k + j
// in its low half, and of that channel + 8 in its high half.
__global__ void __launch_bounds__(512, 1)
sum_kernel(unsigned* part, int* out, int channels, int bins, int groups, int parts) {
    __shared__ unsigned tile[128 * 9];
    const int tid = threadIdx.x;
    const int g = blockIdx.x % groups;
    const int vb = blockIdx.x / groups;
    const unsigned* src = part + (long)g * 16384 + vb * 512 + tid;
    const long step = (long)groups * 16384;
#if USE_PDL
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    unsigned lo = 0, hi = 0;
    int p = 0;
#pragma unroll 1
    for (; p + 33 <= parts; p += 33) {
        unsigned w[33];
#pragma unroll
        for (int u = 0; u < 33; u++) {
            w[u] = __ldcg(src);
            src += step;
        }
#pragma unroll
        for (int u = 0; u < 33; u++) {
            lo += w[u] & 0xffffu;
            hi += w[u] >> 16;
        }
    }
#pragma unroll 4
    for (; p < parts; p++) {
        const unsigned w = __ldcg(src);
        src += step;
        lo += w & 0xffffu;
        hi += w >> 16;
    }
    const int c = ((tid >> 2) & 7) * 16 + ((tid >> 5) & 1) * 4 + (tid & 3);
    const int v = tid >> 6;
    tile[c * 9 + v] = lo;
    tile[(c + 8) * 9 + v] = hi;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 2; k++) {
        const int cc = k * 64 + (tid >> 3);
        const int vv = tid & 7;
        const int channel = g * 128 + cc;
        const int bin = vb * 8 + vv;
        if (channel < channels && bin < bins) out[(long)channel * bins + bin] = (int)tile[cc * 9 + vv];
    }
}

extern "C" int histogram(const unsigned char* x, unsigned* part, int* out, long length, int channels,
                         int bins, int groups, int parts, cudaStream_t stream) {
    static bool ready = false;
    if (!ready) {
        cudaError_t e = cudaFuncSetAttribute(count_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, TABLE_BYTES);
        if (e != cudaSuccess) return (int)e;
        ready = true;
    }
    count_kernel<<<groups * parts, NT, TABLE_BYTES, stream>>>(x, (uint4*)part, length, channels, groups, parts, 1u);

    cudaLaunchConfig_t cfg = {};
    cfg.gridDim = dim3(groups * ((bins + 7) / 8));
    cfg.blockDim = dim3(512);
    cfg.dynamicSmemBytes = 0;
    cfg.stream = stream;
    cudaLaunchAttribute attr[1];
    attr[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attr[0].val.programmaticStreamSerializationAllowed = 1;
    cfg.attrs = attr;
    cfg.numAttrs = USE_PDL ? 1 : 0;
    return (int)cudaLaunchKernelEx(&cfg, sum_kernel, part, out, channels, bins, groups, parts);
}
"""
lib = build(SOURCE, DEPTH=DEPTH, POLICY=POLICY, USE_PDL=USE_PDL, RUNTIME_INC=RUNTIME_INC)

SMS = 132


def custom_kernel(data):
    array, num_bins = data
    length, channels = array.shape
    num_bins = int(num_bins)
    out = torch.empty((channels, num_bins), dtype=torch.int32, device=array.device)
    if channels == 0:
        return out
    groups = (channels + 127) // 128
    steps = (length + 127) // 128
    # A block takes at most 511 steps of 128 rows, so its counts fit 16 bits.
    parts = max(1, min(SMS // groups, steps), (steps + 510) // 511)
    part = torch.empty(groups * parts * 16384, dtype=torch.int32, device=array.device)
    lib.histogram(array, part, out, length, channels, num_bins, groups, parts)
    return out
