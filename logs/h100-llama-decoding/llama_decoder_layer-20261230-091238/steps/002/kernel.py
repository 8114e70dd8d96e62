"""Llama decoder layer for one token, as one persistent kernel over losslessly packed weights.

Limit attacked: the bytes of the weights in DRAM. `prepare` stores each bfloat16 weight in 12 bits (sign, all 7 mantissa
bits, and a 4-bit exponent within a window of 15 binades, or zero). The few weights outside the window are kept whole in
per-row lists of any length, so every weight keeps its exact value.
Layout: 128 blocks. In each, one producer thread copies 58 chunks of 12 KiB (QKV, O, gate/up, down) through an 18-slot
shared-memory ring, whatever stage the 8 consumer warps are in. These decode to bfloat16 in registers and multiply with
mma, summing in float32. Stages exchange their vectors through 16-byte words in L2 that carry the call's tag. Attention:
a block takes one query head and a quarter of the keys, which it loads into registers at the start.
"""

import torch
from warplog_cuda import build

K_DEPTH = 4  # chunks in flight on an SM
K_AHEAD = 8  # chunks prefetched into L2 when the ring is full
K_INTER = 1  # interleave the blocks' chunks in memory
K_COOP = 0  # cooperative launch
TUNE = {"K_DEPTH": [3, 4, 5], "K_AHEAD": [0, 8], "K_INTER": [0, 1], "K_COOP": [0, 1]}

SOURCE = r"""
constexpr int NBLK = 128;
constexpr int NSLOT = 18;
constexpr int CHUNK_BYTES = 12288;
constexpr int NCHUNK = 58;
constexpr int OFF_X = NSLOT * CHUNK_BYTES;
constexpr int OFF_SC = OFF_X + 4096;
constexpr int OFF_AT = OFF_SC + 4096;
constexpr int OFF_ML = OFF_AT + 2048;
constexpr int OFF_SQ = OFF_ML + 64;
constexpr int OFF_RES = OFF_ML + 128;
constexpr int OFF_BAR = OFF_ML + 256;
constexpr int SMEM_BYTES = OFF_BAR + 16 * NSLOT;
// The two slots of the last gate/up turn are never refilled: they take the MLP's hidden vector.
constexpr int OFF_H = (40 % NSLOT) * CHUNK_BYTES;
static_assert(SMEM_BYTES <= 232448, "shared memory");
// Workspace, in 16-byte units. Unit 0 holds the last call's tag.
constexpr int WS_QKV = 16;
constexpr int WS_PART = WS_QKV + 768;
constexpr int WS_X1 = WS_PART + 3072;
constexpr int WS_H = WS_X1 + 512;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct LayerArgs {
    const uint4* hid;
    const unsigned char* mask;
    const uint4* cosv;
    const uint4* sinv;
    uint4* kc;
    uint4* vc;
    long long* pos;
    const char* packed;
    const uint4* table;
    const uint4* ln1;
    const uint4* ln2;
    unsigned short* out;
    uint4* ws;
    int slots;
    float unscale;
};

__device__ __forceinline__ void mb_init(uint32_t bar, int n) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(n) : "memory");
}
__device__ __forceinline__ void mb_arrive(uint32_t bar) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory");
}
__device__ __forceinline__ bool mb_test(uint32_t bar, int parity) {
    uint32_t ok;
    asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(ok) : "r"(bar), "r"(parity) : "memory");
    return ok != 0;
}
__device__ __forceinline__ void mb_wait(uint32_t bar, int parity) {
    uint32_t ok;
    do {
        asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                     : "=r"(ok) : "r"(bar), "r"(parity) : "memory");
    } while (!ok);
}
__device__ __forceinline__ void consumer_sync() {
    __syncwarp();
    asm volatile("bar.sync 1, 256;" ::: "memory");
}
__device__ __forceinline__ uint4 ld_unit(const uint4* p) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
    return v;
}
__device__ __forceinline__ void st_unit(uint4* p, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
template <int CNT, class Where>
__device__ __forceinline__ void poll_units(uint4 (&v)[CNT], uint32_t tag, Where where) {
    unsigned bad = (1u << CNT) - 1u;
#pragma unroll
    for (int i = 0; i < CNT; i++) v[i] = make_uint4(0, 0, 0, 0);
#pragma unroll 1
    do {
#pragma unroll
        for (int i = 0; i < CNT; i++)
            if (bad & (1u << i)) v[i] = ld_unit(where(i));
        bad = 0;
#pragma unroll
        for (int i = 0; i < CNT; i++) bad |= (v[i].w != tag) ? (1u << i) : 0u;
    } while (bad);
    __syncwarp();
}

__device__ __forceinline__ float bf_lo(uint32_t v) { return __uint_as_float(v << 16); }
__device__ __forceinline__ float bf_hi(uint32_t v) { return __uint_as_float(v & 0xffff0000u); }
__device__ __forceinline__ uint32_t bf_pack(float lo, float hi) {
    uint32_t r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
__device__ __forceinline__ float bf_round(float v) { return __uint_as_float(bf_pack(0.0f, v)); }
__device__ __forceinline__ uint32_t bf_mul2(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
__device__ __forceinline__ uint32_t bf_add2(uint32_t a, uint32_t b) {
    uint32_t r;
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}
// Eight activations times 2^64 (exact), which offsets the small exponents of the decoded weights.
__device__ __forceinline__ uint4 lifted(uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    const uint32_t f = 0x5F805F80u;
    return make_uint4(bf_mul2(x, f), bf_mul2(y, f), bf_mul2(z, f), bf_mul2(w, f));
}
__device__ __forceinline__ void unpack8(uint4 v, float (&x)[8]) {
    x[0] = bf_lo(v.x); x[1] = bf_hi(v.x); x[2] = bf_lo(v.y); x[3] = bf_hi(v.y);
    x[4] = bf_lo(v.z); x[5] = bf_hi(v.z); x[6] = bf_lo(v.w); x[7] = bf_hi(v.w);
}
__device__ __forceinline__ float dot8(uint4 w, const float (&x)[8]) {
    float s = bf_lo(w.x) * x[0];
    s = fmaf(bf_hi(w.x), x[1], s);
    s = fmaf(bf_lo(w.y), x[2], s);
    s = fmaf(bf_hi(w.y), x[3], s);
    s = fmaf(bf_lo(w.z), x[4], s);
    s = fmaf(bf_hi(w.z), x[5], s);
    s = fmaf(bf_lo(w.w), x[6], s);
    s = fmaf(bf_hi(w.w), x[7], s);
    return s;
}
__device__ __forceinline__ uint32_t rope2(uint32_t v, uint32_t c, uint32_t s, uint32_t sign) {
    const uint32_t other = __shfl_xor_sync(ALL_LANES, v, 4) ^ sign;
    return bf_add2(bf_mul2(v, c), bf_mul2(other, s));
}
__device__ __forceinline__ uint4 rope8(uint4 a, uint4 b, uint4 c, uint4 s, uint32_t sign) {
    uint4 r;
    r.x = rope2(a.x, c.x, s.x, sign);
    r.y = rope2(a.y, c.y, s.y, sign);
    r.z = rope2(b.x, c.z, s.z, sign);
    r.w = rope2(b.y, c.w, s.w, sign);
    return r;
}
__device__ __forceinline__ uint4 choose4(bool first, uint4 a, uint4 b) {
    return make_uint4(first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w);
}
// Lanes with `bit` clear get the pair's sum of a, the others that of b.
__device__ __forceinline__ float fold2(float a, float b, int lane, int bit) {
    const bool up = (lane & bit) != 0;
    const float send = up ? a : b, keep = up ? b : a;
    return keep + __shfl_xor_sync(ALL_LANES, send, bit);
}
__device__ __forceinline__ float sum8(const float* p) {
    const float4 a = *reinterpret_cast<const float4*>(p), b = *reinterpret_cast<const float4*>(p + 4);
    return ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
}
// Where a group's unit is stored, so that the readers are coalesced.
__device__ __forceinline__ int unit_place(int u) { return (u & ~511) | ((u & 1) << 8) | ((u & 511) >> 1); }

// Eight weights from their low bytes and one word that holds their signs and upper exponent bits.
__device__ __forceinline__ uint4 decode8(uint32_t lo0, uint32_t lo1, uint32_t n) {
    const uint32_t ha = n & 0x87878787u;
    const uint32_t hb = __funnelshift_l(n, n, 4) & 0x87878787u;
    return make_uint4(__byte_perm(lo0, ha, 0x5140), __byte_perm(lo0, ha, 0x7362),
                      __byte_perm(lo1, hb, 0x5140), __byte_perm(lo1, hb, 0x7362));
}
__device__ __forceinline__ void mma16(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                      uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
// 64 of k for 8 rows. Tile rows 0-7 and even columns take the first 32, tile rows 8-15 and odd columns the rest.
__device__ __forceinline__ void step64(float (&d)[4], float (&e)[4], uint4 lo, uint32_t n0, uint32_t n1, uint4 x) {
    const uint4 w0 = decode8(lo.x, lo.y, n0), w8 = decode8(lo.z, lo.w, n1);
    mma16(d, w0.x, w8.x, w0.y, w8.y, x.x, x.y);
    mma16(e, w0.z, w8.z, w0.w, w8.w, x.z, x.w);
}
// A node lists three whole weights (value in the upper half, k in the lower) and the index of the next node.
__device__ __forceinline__ float node_dot(uint4 n, const unsigned short* x) {
    float s = bf_hi(n.x) * bf_lo((uint32_t)x[n.x & 0xffffu]);
    s = fmaf(bf_hi(n.y), bf_lo((uint32_t)x[n.y & 0xffffu]), s);
    s = fmaf(bf_hi(n.z), bf_lo((uint32_t)x[n.z & 0xffffu]), s);
    return s;
}

__device__ __forceinline__ const char* chunk_source(const LayerArgs& a, int c) {
    const int u = K_INTER ? c * NBLK + (int)blockIdx.x : (int)blockIdx.x * NCHUNK + c;
    return a.packed + (size_t)u * CHUNK_BYTES;
}
__device__ __forceinline__ void load_chunk(uint32_t to, const char* from, uint32_t bar, uint64_t policy) {
    const uint32_t bytes = CHUNK_BYTES;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(bar), "l"(policy) : "memory");
}
__device__ __forceinline__ void prefetch_chunk(const char* from, uint64_t policy) {
    const uint32_t bytes = CHUNK_BYTES;
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy) : "memory");
}

__global__ void __launch_bounds__(288, 1) layer_kernel(const __grid_constant__ LayerArgs a) {
    extern __shared__ __align__(128) unsigned char smem[];
    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5, blk = blockIdx.x;
    const uint32_t sbase = (uint32_t)__cvta_generic_to_shared(smem);
    const uint32_t bar_full = sbase + OFF_BAR, bar_empty = bar_full + 8 * NSLOT;

    // ------------------------------------------------------------------ producer
    if (warp == 8) {
        uint64_t policy;
        asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        if (lane < NSLOT) {
            mb_init(bar_full + 8 * lane, 1);
            mb_init(bar_empty + 8 * lane, 4);
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        asm volatile("bar.arrive 2, 288;" ::: "memory");
        if (lane == 0) {
#if K_AHEAD == 0
#pragma unroll 1
            for (int c = 0; c < NCHUNK; c++) {
                const int s = c % NSLOT;
                const char* from = chunk_source(a, c);
                if (c >= NSLOT) mb_wait(bar_empty + 8 * s, (c / NSLOT - 1) & 1);
                if (c >= K_DEPTH) mb_wait(bar_full + 8 * ((c - K_DEPTH) % NSLOT), ((c - K_DEPTH) / NSLOT) & 1);
                load_chunk(sbase + s * CHUNK_BYTES, from, bar_full + 8 * s, policy);
            }
#else
            int pf = 0;
            uint32_t last = (uint32_t)clock64();
#pragma unroll 1
            for (int c = 0; c < NCHUNK; c++) {
                const int s = c % NSLOT;
                const char* from = chunk_source(a, c);
                while (true) {
                    const bool room = c < NSLOT || mb_test(bar_empty + 8 * s, (c / NSLOT - 1) & 1);
                    if (room && (c < K_DEPTH ||
                                 mb_test(bar_full + 8 * ((c - K_DEPTH) % NSLOT), ((c - K_DEPTH) / NSLOT) & 1)))
                        break;
                    if ((!room || pf > c) && pf < NCHUNK && pf < c + K_AHEAD) {
                        const uint32_t now = (uint32_t)clock64();
                        if (now - last > 930u) {
                            prefetch_chunk(chunk_source(a, pf), policy);
                            pf++;
                            last = now;
                        }
                    }
                }
                load_chunk(sbase + s * CHUNK_BYTES, from, bar_full + 8 * s, policy);
                if (pf <= c) {
                    pf = c + 1;
                    last = (uint32_t)clock64();
                }
            }
#endif
        }
        return;
    }

    // ------------------------------------------------------------------ consumers
    const uint4* ring = reinterpret_cast<const uint4*>(smem);
    float* sc = reinterpret_cast<float*>(smem + OFF_SC);
    float* ao = reinterpret_cast<float*>(smem + OFF_AT);
    float* ml = reinterpret_cast<float*>(smem + OFF_ML);
    float* sq = reinterpret_cast<float*>(smem + OFF_SQ);
    float* resid = reinterpret_cast<float*>(smem + OFF_RES);
    uint4* const ws = a.ws;

    const int c8 = lane & 7;
    const int head = blk >> 2, split = blk & 3, kvh = blk >> 4;

    uint4 raw = __ldg(a.hid + tid);
    uint4 lw = __ldg(a.ln1 + tid);
    const uint4 node1 = ld_unit(a.table + blk * 256 + tid);
    uint32_t tag;
    long long pos64;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(tag) : "l"(ws) : "memory");
    asm volatile("ld.relaxed.gpu.global.s64 %0, [%1];" : "=l"(pos64) : "l"(a.pos) : "memory");
    const uint4 lw2 = __ldg(a.ln2 + tid);
    const uint4 cs = __ldg(a.cosv + c8), sn = __ldg(a.sinv + c8);
    const uint32_t res_bits = __ldg(reinterpret_cast<const unsigned short*>(a.hid) + blk * 16 + (lane & 15));

    const int per = (a.slots + 3) >> 2;
    const int key_end = min(a.slots, (split + 1) * per);
    const int key0 = split * per + (tid >> 3);
    uint4 kreg[5], vreg[5];
    uint32_t mreg[5];
#pragma unroll
    for (int i = 0; i < 5; i++) {
        const int j = key0 + 32 * i;
        kreg[i] = make_uint4(0, 0, 0, 0);
        vreg[i] = make_uint4(0, 0, 0, 0);
        mreg[i] = 0;
        if (j < key_end) {
            const int at = (kvh * a.slots + j) * 8 + c8;
            kreg[i] = __ldcg(a.kc + at);
            vreg[i] = __ldcg(a.vc + at);
            mreg[i] = __ldg(a.mask + j);
        }
    }
    // Bring the exchange buffers into L2: 50 units a block.
    if (tid < 25) {
        const uint4* p = ws + WS_QKV + blk * 50 + tid * 2;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(p) : "memory");
    }
    __syncwarp();
    asm volatile("bar.sync 2, 288;" ::: "memory");

    uint4 node2 = make_uint4(0, 0, 0, 0);
    if (node1.w != 0u) node2 = ld_unit(a.table + node1.w);
    __syncwarp();

    tag += 1u;
    const int pos = (int)pos64;
    const float res = __uint_as_float(res_bits << 16);
    int slot = warp >> 2, par = 0;

    // Phase 0: QKV. Phase 1: attention and O. Phase 2: gate and up. Phase 3: down.
#pragma unroll 1
    for (int ph = 0; ph < 4; ph++) {
        uint4* const xb = reinterpret_cast<uint4*>(smem + (ph == 3 ? OFF_H : OFF_X));
        if (ph == 0 || ph == 2) {
            if (ph == 2) {
                uint4 v[2];
                poll_units(v, tag, [&](int i) { return ws + WS_X1 + i * 256 + tid; });
                raw = make_uint4(v[0].x, v[0].y, v[1].x, v[1].y);
                lw = lw2;
            }
            float x[8];
            unpack8(raw, x);
            float s = 0.0f;
#pragma unroll
            for (int e = 0; e < 8; e++) s = fmaf(x[e], x[e], s);
#pragma unroll
            for (int d = 16; d > 0; d >>= 1) s += __shfl_xor_sync(ALL_LANES, s, d);
            if (lane == 0) sq[warp] = s;
            consumer_sync();
            const float rs = rsqrtf(sum8(sq) * (1.0f / 2048.0f) + 1e-5f);
            xb[tid] = lifted(bf_mul2(lw.x, bf_pack(x[0] * rs, x[1] * rs)), bf_mul2(lw.y, bf_pack(x[2] * rs, x[3] * rs)),
                             bf_mul2(lw.z, bf_pack(x[4] * rs, x[5] * rs)), bf_mul2(lw.w, bf_pack(x[6] * rs, x[7] * rs)));
        } else if (ph == 1) {
            {
                uint4 v[6];
                poll_units(v, tag, [&](int i) {
                    const int start = i < 2 ? head * 16 : (i < 4 ? 512 + kvh * 16 : 640 + kvh * 16);
                    return ws + WS_QKV + start + 2 * c8 + (i & 1);
                });
                const uint32_t sign = c8 < 4 ? 0x80008000u : 0u;
                const uint4 qn = rope8(v[0], v[1], cs, sn, sign);
                const uint4 kn = rope8(v[2], v[3], cs, sn, sign);
                const uint4 vn = make_uint4(v[4].x, v[4].y, v[5].x, v[5].y);
                float q[8];
                unpack8(qn, q);
                float s[5];
                float m = -1e30f;
#pragma unroll
                for (int i = 0; i < 5; i++) {
                    float t = dot8(choose4(key0 + 32 * i == pos, kn, kreg[i]), q);
                    t += __shfl_xor_sync(ALL_LANES, t, 1);
                    t += __shfl_xor_sync(ALL_LANES, t, 2);
                    t += __shfl_xor_sync(ALL_LANES, t, 4);
                    s[i] = mreg[i] ? t * 0.125f : -1e30f;
                    m = fmaxf(m, s[i]);
                }
                m = fmaxf(m, __shfl_xor_sync(ALL_LANES, m, 8));
                m = fmaxf(m, __shfl_xor_sync(ALL_LANES, m, 16));
                float l = 0.0f, o[8];
#pragma unroll
                for (int e = 0; e < 8; e++) o[e] = 0.0f;
#pragma unroll
                for (int i = 0; i < 5; i++) {
                    const float p = mreg[i] ? __expf(s[i] - m) : 0.0f;
                    float f[8];
                    unpack8(choose4(key0 + 32 * i == pos, vn, vreg[i]), f);
                    l += p;
#pragma unroll
                    for (int e = 0; e < 8; e++) o[e] = fmaf(p, f[e], o[e]);
                }
                l += __shfl_xor_sync(ALL_LANES, l, 8);
                l += __shfl_xor_sync(ALL_LANES, l, 16);
#pragma unroll
                for (int e = 0; e < 4; e++) o[e] = fold2(o[e], o[e + 4], lane, 16);
#pragma unroll
                for (int e = 0; e < 2; e++) o[e] = fold2(o[e], o[e + 2], lane, 8);
                // This lane now holds dimensions 8 * c8 + 2 * (lane / 8) + {0, 1}.
                *reinterpret_cast<float2*>(ao + warp * 64 + c8 * 8 + (lane >> 3) * 2) = make_float2(o[0], o[1]);
                if (lane == 0) {
                    ml[warp] = m;
                    ml[8 + warp] = l;
                }
                // Append to the cache.
                if ((head & 3) == 0 && pos >= key0 && pos < key_end && ((pos - key0) & 31) == 0) {
                    const int at = (kvh * a.slots + pos) * 8 + c8;
                    a.kc[at] = kn;
                    a.vc[at] = vn;
                }
            }
            consumer_sync();
            if (tid < 24) {
                const int j = tid >> 3;
                const int d0 = c8 * 8 + 3 * j, d2 = j == 2 ? d0 : d0 + 2;
                float top = ml[0];
#pragma unroll
                for (int w = 1; w < 8; w++) top = fmaxf(top, ml[w]);
                float total = 0.0f, r0 = 0.0f, r1 = 0.0f, r2 = 0.0f;
#pragma unroll
                for (int w = 0; w < 8; w++) {
                    const float f = __expf(ml[w] - top);
                    total = fmaf(f, ml[8 + w], total);
                    r0 = fmaf(f, ao[w * 64 + d0], r0);
                    r1 = fmaf(f, ao[w * 64 + d0 + 1], r1);
                    r2 = fmaf(f, ao[w * 64 + d2], r2);
                }
                const float inv = total > 0.0f ? __fdividef(1.0f, total) : 0.0f;
                const float lse = total > 0.0f ? top + __logf(total) : -1e30f;
                st_unit(ws + WS_PART + (split * 3 + j) * 256 + head * 8 + c8, __float_as_uint(r0 * inv),
                        __float_as_uint(r1 * inv), __float_as_uint(j == 2 ? lse : r2 * inv), tag);
            }
            consumer_sync();
            {
                uint4 v[12];
                poll_units(v, tag, [&](int i) { return ws + WS_PART + i * 256 + tid; });
                const float top = fmaxf(fmaxf(__uint_as_float(v[2].z), __uint_as_float(v[5].z)),
                                        fmaxf(__uint_as_float(v[8].z), __uint_as_float(v[11].z)));
                float total = 0.0f, x[8];
#pragma unroll
                for (int e = 0; e < 8; e++) x[e] = 0.0f;
#pragma unroll
                for (int s = 0; s < 4; s++) {
                    const float f = __expf(__uint_as_float(v[3 * s + 2].z) - top);
                    total += f;
                    x[0] = fmaf(f, __uint_as_float(v[3 * s].x), x[0]);
                    x[1] = fmaf(f, __uint_as_float(v[3 * s].y), x[1]);
                    x[2] = fmaf(f, __uint_as_float(v[3 * s].z), x[2]);
                    x[3] = fmaf(f, __uint_as_float(v[3 * s + 1].x), x[3]);
                    x[4] = fmaf(f, __uint_as_float(v[3 * s + 1].y), x[4]);
                    x[5] = fmaf(f, __uint_as_float(v[3 * s + 1].z), x[5]);
                    x[6] = fmaf(f, __uint_as_float(v[3 * s + 2].x), x[6]);
                    x[7] = fmaf(f, __uint_as_float(v[3 * s + 2].y), x[7]);
                }
                const float inv = __fdividef(1.0f, total);
                xb[tid] = lifted(bf_pack(x[0] * inv, x[1] * inv), bf_pack(x[2] * inv, x[3] * inv),
                                 bf_pack(x[4] * inv, x[5] * inv), bf_pack(x[6] * inv, x[7] * inv));
            }
        } else {
            uint4 v[8];
            poll_units(v, tag, [&](int i) { return ws + WS_H + i * 256 + tid; });
#pragma unroll
            for (int k = 0; k < 4; k++) xb[k * 256 + tid] = lifted(v[2 * k].x, v[2 * k].y, v[2 * k + 1].x, v[2 * k + 1].y);
            // These results depend on every block's attention, so all have read the tag and the position.
            if (blk == 0 && tid == 0) {
                *a.pos = pos64 + 1;
                *reinterpret_cast<uint32_t*>(ws) = tag;
            }
        }
        // In the turns, a warp reads only the activations that it wrote itself.
        __syncwarp();

        // Eight rows by 2048 of k a turn: one chunk for warps 0-3, and one for warps 4-7.
        const int turns = ph == 0 ? 3 : (ph == 1 ? 2 : (ph == 2 ? 16 : 8));
        uint4 xf[4];
#pragma unroll
        for (int j = 0; j < 4; j++) xf[j] = make_uint4(0, 0, 0, 0);
#pragma unroll 1
        for (int it = 0; it < turns; it++) {
            if (it == 0 || ph == 3) {
                const uint4* xp = xb + (it & 3) * 256 + warp * 32 + c8;
#pragma unroll
                for (int j = 0; j < 4; j++) xf[j] = xp[j * 8];
            }
            mb_wait(bar_full + 8 * slot, par);
            __syncwarp();
            const uint4* p = ring + slot * (CHUNK_BYTES / 16) + (warp & 3) * 192 + lane;
            const uint4 na = p[128], l0 = p[0], l1 = p[32], nb = p[160], l2 = p[64], l3 = p[96];
            float d[4] = {0.0f, 0.0f, 0.0f, 0.0f}, e[4] = {0.0f, 0.0f, 0.0f, 0.0f};
            step64(d, e, l0, na.x, na.y, xf[0]);
            step64(d, e, l1, na.z, na.w, xf[1]);
            step64(d, e, l2, nb.x, nb.y, xf[2]);
            step64(d, e, l3, nb.z, nb.w, xf[3]);
            if ((lane & 3) == 0) sc[(it * 8 + (lane >> 2)) * 8 + warp] = (d[0] + e[0]) + (d[3] + e[3]);
            __syncwarp();
            if (lane == 0) mb_arrive(bar_empty + 8 * slot);
            slot += 2;
            if (slot >= NSLOT) {
                slot -= NSLOT;
                par ^= 1;
            }
        }
        consumer_sync();

        // One thread finishes each row of each turn.
        const int rel = tid - (ph == 0 ? 0 : (ph == 1 ? 32 : (ph == 2 ? 64 : 192)));
        const int cnt = turns * 8;
        if (rel >= 0 && (rel & ~31) < cnt) {
            float val = 0.0f;
            if (rel < cnt) {
                const unsigned short* xv = reinterpret_cast<const unsigned short*>(xb) + (ph == 3 ? (lane >> 3) * 2048 : 0);
                const float body = sum8(sc + rel * 8);
                float extra = node_dot(node1, xv) + node_dot(node2, xv);
                uint32_t link = node2.w;
#pragma unroll 1
                while (link != 0u) {
                    const uint4 n = __ldg(a.table + link);
                    extra += node_dot(n, xv);
                    link = n.w;
                }
                val = fmaf(body, a.unscale, extra * __uint_as_float(0x1F800000u));  // 2^-64
            }
            __syncwarp();
            if (ph == 3) {
                val += __shfl_xor_sync(ALL_LANES, val, 8);
                val += __shfl_xor_sync(ALL_LANES, val, 16);
                if (lane < 8) {
                    const int row = (rel >> 5) * 8 + lane;
                    a.out[blk * 16 + row] = (unsigned short)(bf_pack(resid[row] + bf_round(val), 0.0f) & 0xffffu);
                }
            } else {
                val = bf_round(val);
                const float up = __shfl_down_sync(ALL_LANES, val, 4);
                int place;
                bool writes;
                if (ph == 0) {
                    place = WS_QKV + blk * 6 + (lane >> 2);
                    writes = (lane & 3) == 0 && lane < 24;
                } else if (ph == 1) {
                    val = bf_round(res + val);
                    if (lane < 16) resid[lane] = val;
                    place = WS_X1 + unit_place(blk * 4 + (lane >> 2));
                    writes = (lane & 3) == 0 && lane < 16;
                } else {
                    val = bf_round(__fdividef(val, 1.0f + __expf(-val))) * up;
                    place = WS_H + unit_place(blk * 16 + (rel >> 3));
                    writes = (lane & 7) == 0;
                }
                const float next = __shfl_down_sync(ALL_LANES, val, 1);
                const uint32_t p0 = bf_pack(val, next);
                const uint32_t p1 = __shfl_down_sync(ALL_LANES, p0, 2);
                if (writes) st_unit(ws + place, p0, p1, 0u, tag);
            }
        }
        if (ph < 3) consumer_sync();
    }
}

extern "C" int run_layer(void* hid, void* mask, void* cosv, void* sinv, void* kc, void* vc, void* pos, void* packed, void* table, void* ln1, void* ln2, void* out, void* ws, int slots, float unscale, cudaStream_t stream) {
    LayerArgs a;
    a.hid = (const uint4*)hid;
    a.mask = (const unsigned char*)mask;
    a.cosv = (const uint4*)cosv;
    a.sinv = (const uint4*)sinv;
    a.kc = (uint4*)kc;
    a.vc = (uint4*)vc;
    a.pos = (long long*)pos;
    a.packed = (const char*)packed;
    a.table = (const uint4*)table;
    a.ln1 = (const uint4*)ln1;
    a.ln2 = (const uint4*)ln2;
    a.out = (unsigned short*)out;
    a.ws = (uint4*)ws;
    a.slots = slots;
    a.unscale = unscale;
    cudaError_t status = cudaFuncSetAttribute(layer_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
    if (status != cudaSuccess) return (int)status;
    void* arguments[] = {(void*)&a};
#if K_COOP
    return (int)cudaLaunchCooperativeKernel((void*)layer_kernel, dim3(NBLK), dim3(288), arguments, SMEM_BYTES, stream);
#else
    // All blocks must be resident: one an SM.
    int device = 0, sms = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    if (sms < NBLK) return (int)cudaErrorCooperativeLaunchTooLarge;
    return (int)cudaLaunchKernel((void*)layer_kernel, dim3(NBLK), dim3(288), arguments, SMEM_BYTES, stream);
#endif
}
"""
lib = build(SOURCE, K_DEPTH=K_DEPTH, K_AHEAD=K_AHEAD, K_INTER=K_INTER, K_COOP=K_COOP)

_workspaces = {}


def _weight_bits(constants):
    """All weights as int16 bit patterns: [128 blocks * 29 turns * 8 rows, 2048]."""

    def get(name):
        return constants[name + "_proj_weight"].detach()

    qkv = torch.cat([get("self_attn_q"), get("self_attn_k"), get("self_attn_v")], dim=0).reshape(128, 3, 8, 2048)
    o = get("self_attn_o").reshape(128, 2, 8, 2048)
    gate_up = torch.cat([get("mlp_gate").reshape(128, 16, 4, 2048), get("mlp_up").reshape(128, 16, 4, 2048)], dim=2)
    down = get("mlp_down").reshape(128, 2, 8, 4, 2048).permute(0, 1, 3, 2, 4).reshape(128, 8, 8, 2048)
    tiles = torch.cat([qkv, o, gate_up, down], dim=1).contiguous()
    return tiles.view(torch.int16).reshape(128 * 232, 2048)


def _outlier_table(bits, outside):
    """Linked nodes of three whole weights each. Node 256 * block + thread starts the list of that thread's row."""
    heads = 128 * 256
    rows, cols = torch.where(outside)
    within = rows % 232
    owner = (rows // 232) * 256 + within + 8 * (within >= 24).long() + 16 * (within >= 40).long()
    entry = (bits[rows, cols].long() * 65536 + cols).to(torch.int32)
    counts = torch.bincount(owner, minlength=heads)
    first = counts.cumsum(0) - counts
    extra = ((counts + 2) // 3 - 1).clamp(min=0)
    start = heads + extra.cumsum(0) - extra
    table = torch.zeros((heads + int(extra.sum()), 4), dtype=torch.int32, device=bits.device)
    rank = torch.arange(owner.numel(), device=bits.device) - first[owner]
    depth = rank // 3
    node = torch.where(depth == 0, owner, start[owner] + depth - 1)
    link = torch.where(depth < extra[owner], start[owner] + depth, torch.zeros_like(depth))
    flat = table.view(-1)
    flat[node * 4 + rank % 3] = entry
    flat[node * 4 + 3] = link.to(torch.int32)
    return table


def prepare(constants):
    bits = _weight_bits(constants)
    exponent = (bits & 0x7FFF) >> 7

    # The window of exponents base + 1 .. base + 15 that holds the most weights. It affects only the speed.
    histogram = torch.bincount(exponent.reshape(-1)[::13].long(), minlength=256)
    running = histogram.cumsum(0)
    base = int((running[15:196] - running[0:181]).argmax())
    beyond = (exponent <= base) | (exponent > base + 15)
    del exponent

    table = _outlier_table(bits, beyond & ((bits & 0x7FFF) != 0))

    # Inside the window, the code is the bfloat16 of weight * 2^-base, whose upper four exponent bits are zero.
    code = (bits - (base << 7)).masked_fill_(beyond, 0)
    del bits, beyond
    n = 128 * 29
    shape = (n, 8, 8, 4, 2, 4, 8)  # turn, row, warp, step, half, lane % 4, element
    low = (code & 255).to(torch.uint8).reshape(shape)
    high = ((code >> 8) & 255).to(torch.uint8).reshape(shape)
    del code
    low = low.permute(0, 2, 3, 1, 5, 4, 6).reshape(n, 8, 4, 512)
    second = high[..., 4:]
    following = torch.cat([second[..., 1:], second[..., :1]], dim=-1)
    tops = high[..., :4] | (second >> 4) | ((following & 7) << 4)
    tops = tops.reshape(n, 8, 8, 2, 2, 2, 4, 4).permute(0, 2, 3, 1, 6, 4, 5, 7).reshape(n, 8, 2, 512)
    packed = torch.cat([low, tops], dim=2).reshape(128, 58, 12288)
    if K_INTER:
        packed = packed.permute(1, 0, 2)
    return packed.contiguous(), table, 2.0 ** (base - 64)


def custom_kernel(data, prepared):
    hidden, mask, cos, sin, keys, values, position = data[:7]
    ln1, ln2 = data[14], data[15]
    packed, table, unscale = prepared
    slots = mask.shape[3]
    assert slots <= 640
    workspace = _workspaces.get(hidden.device)
    if workspace is None:
        workspace = torch.zeros(4 * 6656, dtype=torch.int32, device=hidden.device)
        _workspaces[hidden.device] = workspace
    out = torch.empty(hidden.shape, dtype=hidden.dtype, device=hidden.device)
    lib.run_layer(hidden, mask, cos, sin, keys, values, position, packed, table, ln1, ln2, out, workspace, slots, unscale)
    return out
