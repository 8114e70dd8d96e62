"""Llama decoder layer for one token, as one persistent kernel over losslessly packed weights.

Limit attacked: the DRAM bytes of the weights. `prepare` stores each bf16 weight in 12 bits (sign, all 7 mantissa bits,
and a 4-bit exponent relative to its row's largest). A weight outside that window keeps its full value in a side list,
which the kernel adds in. No weight is rounded, and 87 MiB are streamed instead of 116.
Layout: 128 blocks. In each, one producer thread copies 58 pieces of 12 KiB (QKV, O, gate/up, down) through an 18-slot
shared-memory ring, whatever stage the 8 consumer warps are in. Two pieces are a chunk of 8 rows by 2048 columns, which
the warps expand in registers and feed to mma. Stages exchange their vectors through 16-byte words in L2 that carry the
call's tag. Attention: a block takes one query head and a quarter of the keys, loaded into registers at the start.
"""

import torch
from warplog_cuda import build

K_DEPTH = 3  # pieces in flight on an SM
K_AHEAD = 10  # pieces prefetched into L2 when the ring is full
K_TAIL = 0  # further pieces in flight at the end of the stream
K_COOP = 1  # cooperative launch
TUNE = {"K_DEPTH": [3, 4, 5], "K_AHEAD": [0, 10], "K_TAIL": [0, 3], "K_COOP": [0, 1]}

SOURCE = r"""
constexpr int NBLK = 128;
constexpr int NSLOT = 18;
constexpr int PIECE_BYTES = 12288;
constexpr int NPIECE = 58;
constexpr int NROWS = 184;  // a block's rows: 24 QKV, 16 O, 128 gate/up, 16 down
constexpr int OFF_XS = NSLOT * PIECE_BYTES;
constexpr int OFF_SC = OFF_XS + 4096;
constexpr int OFF_SCALE = OFF_SC + 4096;
constexpr int OFF_CORR = OFF_SCALE + 768;
constexpr int OFF_ML = OFF_CORR + 768;
constexpr int OFF_SQ = OFF_ML + 64;
constexpr int OFF_BAR = OFF_SQ + 64;
constexpr int SMEM_BYTES = OFF_BAR + 384;
// The down stage's input lies in the slots of pieces 40 and 41, which are never refilled.
constexpr int OFF_XH = 4 * PIECE_BYTES;
// Workspace, in 16-byte units. Unit 0 holds the last call's tag.
constexpr int WS_QKV = 16;
constexpr int WS_PART = WS_QKV + 768;
constexpr int WS_X1 = WS_PART + 3072;
constexpr int WS_H = WS_X1 + 512;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct LayerArgs {
    const char* packed;
    const float* scales;
    const uint2* extras;
    const uint4* hid;
    const unsigned char* mask;
    const uint4* cosv;
    const uint4* sinv;
    uint4* kc;
    uint4* vc;
    long long* pos;
    const uint4* ln1;
    const uint4* ln2;
    uint2* out;
    uint4* ws;
    int slots;
    int width;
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

// Eight activations times 2^64, which is exact. It keeps their products with the shifted weights in range.
__device__ __forceinline__ uint4 lift8(uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    const uint32_t f = 0x5f805f80u;
    return make_uint4(bf_mul2(x, f), bf_mul2(y, f), bf_mul2(z, f), bf_mul2(w, f));
}
// Three words to eight bf16 weights, whose exponent fields are 0 to 15.
__device__ __forceinline__ uint4 expand8(uint32_t low0, uint32_t low1, uint32_t tops) {
    const uint32_t top0 = tops & 0x87878787u;
    const uint32_t top1 = __funnelshift_l(tops, tops, 4) & 0x87878787u;
    return make_uint4(__byte_perm(low0, top0, 0x5140), __byte_perm(low0, top0, 0x7362),
                      __byte_perm(low1, top1, 0x5140), __byte_perm(low1, top1, 0x7362));
}
__device__ __forceinline__ void mma_step(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                                         uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void load_piece(uint32_t to, const char* from, uint32_t bar, uint64_t policy) {
    const uint32_t bytes = PIECE_BYTES;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(bar), "l"(policy) : "memory");
}
__device__ __forceinline__ void prefetch_piece(const char* from, uint64_t policy) {
    const uint32_t bytes = PIECE_BYTES;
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
        const char* const source = a.packed + (size_t)blk * (NPIECE * PIECE_BYTES);
        if (lane < NSLOT) {
            mb_init(bar_full + 8 * lane, 1);
            mb_init(bar_empty + 8 * lane, 4);
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        asm volatile("bar.arrive 2, 288;" ::: "memory");
        if (lane == 0) {
#if K_AHEAD != 0
            int pf = 0;
            uint32_t last = (uint32_t)clock64();
#endif
#pragma unroll 1
            for (int c = 0; c < NPIECE; c++) {
                const int s = c % NSLOT;
                const int back = c - (c >= 50 ? K_DEPTH + K_TAIL : K_DEPTH);
                const int safe = back < 0 ? 0 : back;
                const uint32_t back_bar = bar_full + 8 * (safe % NSLOT);
                const int back_par = (safe / NSLOT) & 1;
                const int room_par = (c / NSLOT + 1) & 1;
#if K_AHEAD == 0
                if (c >= NSLOT) mb_wait(bar_empty + 8 * s, room_par);
                if (back >= 0) mb_wait(back_bar, back_par);
                load_piece(sbase + s * PIECE_BYTES, source + c * PIECE_BYTES, bar_full + 8 * s, policy);
#else
                while (true) {
                    const bool room = c < NSLOT || mb_test(bar_empty + 8 * s, room_par);
                    if (room && (back < 0 || mb_test(back_bar, back_par))) break;
                    if ((!room || pf > c) && pf < NPIECE && pf < c + K_AHEAD) {
                        const uint32_t now = (uint32_t)clock64();
                        if (now - last > 940u) {
                            prefetch_piece(source + pf * PIECE_BYTES, policy);
                            pf++;
                            last = now;
                        }
                    }
                }
                load_piece(sbase + s * PIECE_BYTES, source + c * PIECE_BYTES, bar_full + 8 * s, policy);
                if (pf <= c) {
                    pf = c + 1;
                    last = (uint32_t)clock64();
                }
#endif
            }
        }
        return;
    }

    // ------------------------------------------------------------------ consumers
    const uint4* ring = reinterpret_cast<const uint4*>(smem);
    float* sc = reinterpret_cast<float*>(smem + OFF_SC);
    float* att = sc + 512;
    float* scl = reinterpret_cast<float*>(smem + OFF_SCALE);
    float* corr = reinterpret_cast<float*>(smem + OFF_CORR);
    float* ml = reinterpret_cast<float*>(smem + OFF_ML);
    float* sq = reinterpret_cast<float*>(smem + OFF_SQ);
    uint4* const ws = a.ws;

    const int c8 = lane & 7;
    const int head = blk >> 2, split = blk & 3, kvh = blk >> 4;

    uint4 raw = __ldg(a.hid + tid);
    uint4 lw = __ldg(a.ln1 + tid);
    uint32_t tag;
    long long pos64;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(tag) : "l"(ws) : "memory");
    asm volatile("ld.relaxed.gpu.global.s64 %0, [%1];" : "=l"(pos64) : "l"(a.pos) : "memory");
    const uint4 lw2 = __ldg(a.ln2 + tid);
    const uint4 cs = __ldg(a.cosv + c8), sn = __ldg(a.sinv + c8);
    const uint32_t res_bits = __ldg(reinterpret_cast<const unsigned short*>(a.hid) + blk * 16 + (tid & 15));
    float my_scale = 0.0f;
    if (tid < NROWS) my_scale = __ldg(a.scales + blk * NROWS + tid);
    // This thread's first entry of each stage's side list.
    uint2 ex0 = make_uint2(0, 0), ex1 = make_uint2(0, 0), ex2 = make_uint2(0, 0), ex3 = make_uint2(0, 0);
    if (tid < a.width) {
        const uint2* p = a.extras + (size_t)(blk * 4) * a.width + tid;
        ex0 = __ldg(p);
        ex1 = __ldg(p + a.width);
        ex2 = __ldg(p + 2 * a.width);
        ex3 = __ldg(p + 3 * a.width);
    }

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
    if (tid < NROWS) {
        scl[tid] = my_scale;
        corr[tid] = 0.0f;
    }
    __syncwarp();

    tag += 1u;
    const int pos = (int)pos64;
    float res = __uint_as_float(res_bits << 16);
    int slot = 0, par = 0;
    const int side = warp >> 2;

    // Stage 0: QKV. Stage 1: attention and O. Stage 2: gate and up. Stage 3: down.
#pragma unroll 1
    for (int st = 0; st < 4; st++) {
        uint4* xs = reinterpret_cast<uint4*>(smem + (st == 3 ? OFF_XH : OFF_XS));
        if ((st & 1) == 0) {
            if (st == 2) {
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
            xs[tid] = lift8(bf_mul2(lw.x, bf_pack(x[0] * rs, x[1] * rs)), bf_mul2(lw.y, bf_pack(x[2] * rs, x[3] * rs)),
                            bf_mul2(lw.z, bf_pack(x[4] * rs, x[5] * rs)), bf_mul2(lw.w, bf_pack(x[6] * rs, x[7] * rs)));
        } else if (st == 1) {
            {
                uint4 v[6];
                poll_units(v, tag, [&](int i) {
                    const int first = i < 2 ? head * 16 : (i < 4 ? 512 + kvh * 16 : 640 + kvh * 16);
                    return ws + WS_QKV + first + 2 * c8 + (i & 1);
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
                *reinterpret_cast<float2*>(att + warp * 64 + c8 * 8 + (lane >> 3) * 2) = make_float2(o[0], o[1]);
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
                    r0 = fmaf(f, att[w * 64 + d0], r0);
                    r1 = fmaf(f, att[w * 64 + d0 + 1], r1);
                    r2 = fmaf(f, att[w * 64 + d2], r2);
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
                xs[tid] = lift8(bf_pack(x[0] * inv, x[1] * inv), bf_pack(x[2] * inv, x[3] * inv),
                                bf_pack(x[4] * inv, x[5] * inv), bf_pack(x[6] * inv, x[7] * inv));
            }
        } else {
            uint4 v[8];
            poll_units(v, tag, [&](int i) { return ws + WS_H + i * 256 + tid; });
#pragma unroll
            for (int k = 0; k < 4; k++) xs[k * 256 + tid] = lift8(v[2 * k].x, v[2 * k].y, v[2 * k + 1].x, v[2 * k + 1].y);
            // These results depend on every block's attention, so all blocks have read the tag and the position.
            if (blk == 0 && tid == 0) {
                *a.pos = pos64 + 1;
                *reinterpret_cast<uint32_t*>(ws) = tag;
            }
        }
        consumer_sync();

        // The weights that lie outside their row's exponent window: (float value, row << 16 | column).
        {
            uint2 entry = ex0;
            ex0 = ex1;
            ex1 = ex2;
            ex2 = ex3;
            int i = tid;
#pragma unroll 1
            while (i < a.width) {
                if (entry.x != 0u) {
                    const uint32_t bits = reinterpret_cast<const unsigned short*>(xs)[entry.y & 0xffffu];
                    const float input = __uint_as_float(bits << 16) * __uint_as_float(63u << 23);
                    atomicAdd(corr + (entry.y >> 16), __uint_as_float(entry.x) * input);
                }
                i += 256;
                if (i < a.width) entry = __ldg(a.extras + (size_t)(blk * 4 + st) * a.width + i);
            }
            __syncwarp();
        }

        // A chunk is 8 rows by 2048 columns, and a warp takes 8 steps of 32 columns. Column n of the right operand holds
        // the activations of step n. Product j has step 2 j in its rows 0 to 7, and step 2 j + 1 in its rows 8 to 15.
        const int chunks = st == 0 ? 3 : (st == 1 ? 2 : (st == 2 ? 16 : 8));
        const int xmask = st == 3 ? 3 : 0;
#pragma unroll 1
        for (int it = 0; it < chunks; it++) {
            const uint4 xv = xs[(it & xmask) * 256 + tid];
            mb_wait(bar_full + 8 * (2 * slot + side), par);
            __syncwarp();
            const uint4* p = ring + slot * 1536 + warp * 192 + lane;
            uint32_t w[24];
#pragma unroll
            for (int k = 0; k < 6; k++) {
                const uint4 u = p[k * 32];
                w[4 * k] = u.x;
                w[4 * k + 1] = u.y;
                w[4 * k + 2] = u.z;
                w[4 * k + 3] = u.w;
            }
            float d[4][4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const uint4 w0 = expand8(w[6 * j], w[6 * j + 1], w[6 * j + 2]);
                const uint4 w8 = expand8(w[6 * j + 3], w[6 * j + 4], w[6 * j + 5]);
#pragma unroll
                for (int e = 0; e < 4; e++) d[j][e] = 0.0f;
                mma_step(d[j], w0.x, w8.x, w0.y, w8.y, xv.x, xv.y);
                mma_step(d[j], w0.z, w8.z, w0.w, w8.w, xv.z, xv.w);
            }
            const float t0 = d[0][0] + d[0][3], t1 = d[1][0] + d[1][3];
            const float t2 = d[2][0] + d[2][3], t3 = d[3][0] + d[3][3];
            const float ta = (lane & 1) ? t1 : t0, tb = (lane & 1) ? t3 : t2;
            float t = (lane & 2) ? tb : ta;
            t += __shfl_xor_sync(ALL_LANES, t, 1);
            t += __shfl_xor_sync(ALL_LANES, t, 2);
            if ((lane & 3) == 0) sc[(it * 8 + (lane >> 2)) * 8 + warp] = t;
            __syncwarp();
            if (lane == 0) mb_arrive(bar_empty + 8 * (2 * slot + side));
            slot++;
            if (slot == NSLOT / 2) {
                slot = 0;
                par ^= 1;
            }
        }
        consumer_sync();

        const int rows = st == 0 ? 24 : (st == 2 ? 128 : 16);
        if (warp * 32 < rows) {
            const int base = st == 0 ? 0 : (st == 1 ? 24 : (st == 2 ? 40 : 168));
            float val = 0.0f;
            if (tid < rows) {
                const float* p = sc + 8 * (st == 3 ? (tid >> 3) * 32 + (tid & 7) : tid);
                float s = 0.0f;
#pragma unroll 1
                for (int k = 0; k <= xmask; k++) s += sum8(p + 64 * k);
                val = bf_round(fmaf(s, scl[base + tid], corr[base + tid]));
            }
            __syncwarp();
            const float up = __shfl_down_sync(ALL_LANES, val, 4);
            if (st & 1) {
                val = bf_round(res + val);
                res = val;
            }
            if (st == 2) val = bf_round(__fdividef(val, 1.0f + __expf(-val))) * up;
            const float next = __shfl_down_sync(ALL_LANES, val, 1);
            const uint32_t p0 = bf_pack(val, next);
            const uint32_t p1 = __shfl_down_sync(ALL_LANES, p0, 2);
            const int quad = blk * 4 + (tid >> 2);
            const int place = st == 0 ? WS_QKV + blk * 6 + (tid >> 2)
                                      : (st == 1 ? WS_X1 + unit_place(quad) : WS_H + unit_place(blk * 16 + (tid >> 3)));
            const bool writes = tid < rows && (tid & (st == 2 ? 7 : 3)) == 0;
            if (writes && st == 3) a.out[quad] = make_uint2(p0, p1);
            if (writes && st != 3) st_unit(ws + place, p0, p1, 0u, tag);
        }
        consumer_sync();
    }
}

extern "C" int run_layer(void* packed, void* scales, void* extras, void* hid, void* mask, void* cosv, void* sinv, void* kc, void* vc, void* pos, void* ln1, void* ln2, void* out, void* ws, int slots, int width, cudaStream_t stream) {
    LayerArgs a;
    a.packed = (const char*)packed;
    a.scales = (const float*)scales;
    a.extras = (const uint2*)extras;
    a.hid = (const uint4*)hid;
    a.mask = (const unsigned char*)mask;
    a.cosv = (const uint4*)cosv;
    a.sinv = (const uint4*)sinv;
    a.kc = (uint4*)kc;
    a.vc = (uint4*)vc;
    a.pos = (long long*)pos;
    a.ln1 = (const uint4*)ln1;
    a.ln2 = (const uint4*)ln2;
    a.out = (uint2*)out;
    a.ws = (uint4*)ws;
    a.slots = slots;
    a.width = width;
    cudaError_t status = cudaFuncSetAttribute(layer_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SMEM_BYTES);
    if (status != cudaSuccess) return (int)status;
    void* arguments[] = {(void*)&a};
#if K_COOP == 0
    // With an SM for every block, all blocks are resident under a plain launch too.
    int device = 0, sms = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    if (sms >= NBLK) return (int)cudaLaunchKernel((void*)layer_kernel, dim3(NBLK), dim3(288), arguments, SMEM_BYTES, stream);
#endif
    return (int)cudaLaunchCooperativeKernel((void*)layer_kernel, dim3(NBLK), dim3(288), arguments, SMEM_BYTES, stream);
}
"""
lib = build(SOURCE, K_DEPTH=K_DEPTH, K_AHEAD=K_AHEAD, K_TAIL=K_TAIL, K_COOP=K_COOP)

_workspaces = {}


def _pack(weight, first_row):
    """Packs [128 blocks, rows, k] bf16 without loss: the byte stream, the rows' scales, and the side list."""
    weight = weight.contiguous()
    _, rows, k = weight.shape
    bits = weight.view(torch.int16).to(torch.int32) & 0xFFFF
    exponent = (bits >> 7) & 255
    shift = (exponent.amax(dim=2, keepdim=True) - 15).clamp(0, 160)
    exponent = exponent - shift
    fits = (exponent >= 1) & (exponent <= 15)
    code = ((bits & 0x807F) | (exponent.clamp(0, 15) << 7)) * fits.to(torch.int32)
    # 2^(shift - 64): undoes the shift, and the 2^64 on the activations.
    scale = ((shift.reshape(128, rows) + 63) << 23).to(torch.int32).contiguous().view(torch.float32)

    # Every other weight that is not zero keeps its whole value.
    where = (~fits & ((bits & 0x7FFF) != 0)).nonzero()
    block, row, column = where[:, 0], where[:, 1], where[:, 2]
    counts = (block[None, :] == torch.arange(128, device=weight.device)[:, None]).sum(dim=1)
    place = torch.arange(block.numel(), device=weight.device) - (counts.cumsum(0) - counts)[block]
    value = weight[block, row, column].to(torch.float32).contiguous().view(torch.int32)
    key = ((row + first_row) * 65536 + column).to(torch.int32)
    side = (block, place, torch.stack((value, key), dim=1), int(counts.max()))

    chunks = (rows // 8) * (k // 2048)
    code = code.reshape(128, rows // 8, 8, k // 2048, 2048).permute(0, 1, 3, 2, 4)
    code = code.reshape(128 * chunks, 8, 8, 8, 4, 8)  # chunk, row, warp, step, lane of the quad, element
    low = (code & 255).to(torch.uint8)
    high = code >> 8
    first, second = high[..., :4], high[..., 4:].contiguous()
    tops = (first | (second >> 4) | ((torch.roll(second, -1, dims=5) & 15) << 4)).to(torch.uint8)
    stream = torch.cat((low, tops), dim=5)  # 12 bytes for 8 weights
    stream = stream.permute(0, 2, 1, 4, 3, 5).reshape(128 * chunks, 8, 32, 6, 16)  # chunk, warp, lane, load, byte
    stream = stream.permute(0, 1, 3, 2, 4).reshape(128, chunks * 24576)
    return stream, scale, side


def prepare(constants):
    wq, wk, wv, wo, wg, wu, wd = (
        constants[name + "_proj_weight"].detach()
        for name in ("self_attn_q", "self_attn_k", "self_attn_v", "self_attn_o", "mlp_gate", "mlp_up", "mlp_down")
    )
    gate_up = torch.stack((wg.reshape(2048, 4, 2048), wu.reshape(2048, 4, 2048)), dim=1)
    parts = [
        _pack(torch.cat((wq, wk, wv), dim=0).reshape(128, 24, 2048), 0),
        _pack(wo.reshape(128, 16, 2048), 24),
        _pack(gate_up.reshape(128, 128, 2048), 40),
        _pack(wd.reshape(128, 16, 8192), 168),
    ]
    packed = torch.cat([part[0] for part in parts], dim=1).contiguous()
    scales = torch.cat([part[1] for part in parts], dim=1).contiguous()
    assert tuple(packed.shape) == (128, 58 * 12288) and tuple(scales.shape) == (128, 184)
    width = max(4, (max(part[2][3] for part in parts) + 3) // 4 * 4)
    extras = torch.zeros((128 * 4 * width, 2), dtype=torch.int32, device=packed.device)
    for stage, part in enumerate(parts):
        block, place, entries, most = part[2]
        if most > 0:
            extras[(block * 4 + stage) * width + place] = entries
    return packed, scales, extras.reshape(128, 4, width, 2)


def custom_kernel(data, prepared):
    hidden, mask, cos, sin, keys, values, position, _, _, _, _, _, _, _, ln1, ln2 = data
    packed, scales, extras = prepared
    slots = mask.shape[3]
    assert slots <= 640
    workspace = _workspaces.get(hidden.device)
    if workspace is None:
        workspace = torch.zeros(4 * 6656, dtype=torch.int32, device=hidden.device)
        _workspaces[hidden.device] = workspace
    out = torch.empty(hidden.shape, dtype=hidden.dtype, device=hidden.device)
    lib.run_layer(
        packed, scales, extras, hidden, mask, cos, sin, keys, values, position, ln1, ln2, out, workspace,
        slots, extras.shape[2],
    )
    return out
