"""Occupancy decoder in four launches, aimed at the fp16 tensor-core floor.

prepare (Triton): K (scaled), V, key norms, folded query weight, centred Gram matrix of the projection.
query   (CUDA):   q = silu(first layer) @ folded weight; the left operand never leaves registers.
attend  (CUDA):   one head a block, K resident. Scores are double-buffered, so a warp's exponentials run under
                  its own products. A group skips the running maximum when |q| |k| proves that exp2 stays in
                  the normal float16 range.
tail    (CUDA):   projection + layer norm + output, as a block-triangular quadratic form of y.
query and tail run in pairs of blocks that share their weights by multicast.
q and y are stored head-major, [12, padded rows, 64].
"""

import torch
import triton
import triton.language as tl
from warplog_cuda import build

TURNS = 2
NPOLY = 2
QREG = 0
# ATT 0: ping-pong. 1: three groups, 64 keys a step. 2: the same, products issued apart. 3: two groups, 128 keys.
ATT = 0
ONES = 0
CLUSTER = 1
TUNE = {"ATT": [0, 1, 2, 3], "NPOLY": [2, 4], "ONES": [0, 1], "CLUSTER": [2, 1]}
assert ATT != 0 or (ONES == 0 and NPOLY == 2)


def wgmma(name, n, transposed, in_registers):
    r = n // 2
    d = ", ".join("%" + str(i) for i in range(r))
    outputs = ", ".join('"+f"(d[' + str(i) + "])" for i in range(r))
    o = ["%" + str(r + i) for i in range(7)]
    text = "{ .reg .pred p; .reg .b32 dl, dh, el; .reg .b64 da, db; mov.b32 dh, 0x40000040; "
    text += "setp.ne.b32 p, " + o[2] + ", 0; add.u32 dl, " + o[0] + ", " + o[1] + "; mov.b64 db, {dl, dh}; "
    if in_registers:
        params = "const uint32_t* a"
        inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
        a = "{" + ", ".join(o[3:7]) + "}"
        last = str(transposed)
    else:
        params = "uint32_t a, int aoff"
        inputs = '"r"(a), "r"(aoff)'
        text += "add.u32 el, " + o[3] + ", " + o[4] + "; mov.b64 da, {el, dh}; "
        a = "da"
        last = "0, " + str(transposed)
    text += "wgmma.mma_async.sync.aligned.m64n" + str(n) + "k16.f32.f16.f16 {" + d + "}, " + a
    text += ", db, p, 1, 1, " + last + "; }"
    return (
        "__device__ __forceinline__ void " + name + "(float (&d)[" + str(r) + "], " + params
        + ", uint32_t b, int boff, int accumulate) {\n"
        + '    asm volatile("' + text + '"\n        : ' + outputs
        + '\n        : "r"(b), "r"(boff), "r"(accumulate), ' + inputs + ");\n}\n"
    )


HEADER = (
    "#include <cuda_fp16.h>\n"
    + wgmma("mma64_rs", 64, 0, True)
    + wgmma("mma64_ss", 64, 0, False)
    + wgmma("mma64_rt", 64, 1, True)
    + wgmma("mma128_rs", 128, 0, True)
    + wgmma("mma128_ss", 128, 0, False)
    + wgmma("mma256_rs", 256, 0, True)
    + wgmma("score_first", 64, 0, True).replace('"+f"', '"=f"')
    + wgmma("score_first", 128, 0, True).replace('"+f"', '"=f"')
    + wgmma("score_more", 64, 0, True)
    + wgmma("score_more", 128, 0, True)
    + wgmma("value_mma", 64, 1, True)
    + wgmma("value_mma", 72, 1, True)
)

SOURCE = HEADER + r"""
#define DEVFN __device__ __forceinline__

static CUtensorMap half_map(void* base, uint64_t rows, uint64_t columns, uint32_t box_rows) {
    CUtensorMap map;
    cuuint64_t sizes[] = {columns, rows}, strides[] = {columns * 2};
    cuuint32_t box[] = {64, box_rows}, steps[] = {1, 1};
    cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, base, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return map;
}

DEVFN void mb_init(uint32_t bar, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(arrivals) : "memory");
}
DEVFN void proxy_fence() { asm volatile("fence.proxy.async;" ::: "memory"); }
DEVFN void shared_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVFN void mb_expect(uint32_t bar, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEVFN void mb_release(uint32_t bar, int lane) {  // lane 0 arrives
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
        ::"r"(bar), "r"(lane) : "memory");
}
DEVFN void mb_wait(uint32_t bar, int parity) {
    asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W; }"
        ::"r"(bar), "r"(parity) : "memory");
}
DEVFN void tma_load(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(bar) : "memory");
}
DEVFN void tma_store(const CUtensorMap* map, int column, int row, uint32_t from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        ::"l"(map), "r"(column), "r"(row), "r"(from) : "memory");
}
#if CLUSTER == 2
#define PAIRED __cluster_dims__(2, 1, 1)
DEVFN void start_together() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}
DEVFN uint32_t peer_base(uint32_t base, int lane) {  // lane r addresses block r of the pair
    uint32_t r;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(r) : "r"(base), "r"(lane & 1));
    return r;
}
DEVFN void pair_release(uint32_t bar, int lane) {
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, 2; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
        ::"r"(bar), "r"(lane) : "memory");
}
DEVFN void pair_load(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;"
        ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(bar), "h"((unsigned short)3) : "memory");
}
#else
#define PAIRED
DEVFN void start_together() { __syncthreads(); }
DEVFN uint32_t peer_base(uint32_t base, int lane) { return base; }
DEVFN void pair_release(uint32_t bar, int lane) { mb_release(bar, lane); }
DEVFN void pair_load(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    tma_load(to, map, column, row, bar);
}
#endif
// The low word of a descriptor; offsets to it are in units of 16 bytes.
DEVFN uint32_t desc_of(uint32_t address) { return ((address & 0x3FFFF) >> 4) | 0x10000; }
DEVFN void wg_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVFN void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> DEVFN void wg_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
template <int n> DEVFN void pin(float (&d)[n]) {
#pragma unroll
    for (int i = 0; i < n; i++) asm volatile("" : "+f"(d[i])::"memory");
}
template <int n> DEVFN void pin(uint32_t (&d)[n]) {
#pragma unroll
    for (int i = 0; i < n; i++) asm volatile("" : "+r"(d[i])::"memory");
}
DEVFN void turn_take(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEVFN void turn_give(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }
DEVFN uint32_t pack2(float low, float high) {
    uint32_t r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}
DEVFN __half2 as_half2(uint32_t v) {
    __half2_raw r;
    r.x = (unsigned short)(v & 0xFFFF);
    r.y = (unsigned short)(v >> 16);
    return __half2(r);
}
DEVFN float2 unpack2(uint32_t v) {
    float2 r;
    asm("{ .reg .b16 ha, hb; mov.b32 {ha, hb}, %2; cvt.f32.f16 %0, ha; cvt.f32.f16 %1, hb; }"
        : "=f"(r.x), "=f"(r.y) : "r"(v));
    return r;
}
DEVFN uint32_t fma_h2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t r;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
    return r;
}
DEVFN float ex2(float x) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}
DEVFN float quad_sum(float v) {
    v += __shfl_xor_sync(0xffffffffu, v, 1);
    v += __shfl_xor_sync(0xffffffffu, v, 2);
    return v;
}
DEVFN float quad_max(float v) {
    v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, 1));
    v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, 2));
    return v;
}
// A lane's place in a swizzled 16-row tile, for the first step of 16 columns; step k is this ^ (32 * k).
DEVFN uint32_t lane_offset(int lane) { return (lane & 15) * 128 + (((lane >> 4) ^ (lane & 7)) << 4); }
DEVFN void load_fragments(uint32_t (&a)[16], uint32_t address) {
#pragma unroll
    for (int k = 0; k < 4; k++)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(a[4 * k]), "=r"(a[4 * k + 1]), "=r"(a[4 * k + 2]), "=r"(a[4 * k + 3])
            : "r"(address ^ (uint32_t)(32 * k)) : "memory");
}

// ------------------------------------------------------------------ query

constexpr int Q_STAGE = 131072, Q_FIRST = 196608, Q_BIAS = 221184, Q_BARS = 224256, Q_BYTES = 225408;

DEVFN void fetch_points(uint32_t (&e)[4], const unsigned short* x, int row, int M, int t) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const unsigned short* p = x + 3L * min(row + 8 * i, M - 1);
        asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(e[2 * i]) : "l"(p + (t == 1 ? 2 : 0)) : "memory");
        asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(e[2 * i + 1]) : "l"(p + 1) : "memory");
    }
}
// Columns 0..3 are (x, y, z, 1) / 2. The other columns meet zero weights.
DEVFN void point_operand(uint32_t (&a)[4], uint32_t (&e)[4], int t) {
    pin(e);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t raw = (e[2 * i] & 0xFFFFu) | ((t == 1 ? 0x3C00u : e[2 * i + 1]) << 16);
        a[i] = fma_h2(raw, 0x38003800u, 0u);
        a[2 + i] = raw;
    }
    pin(a);
}
DEVFN void silu_of_halved(float (&u)[32]) {
#pragma unroll
    for (int i = 0; i < 32; i++) {
        float th;
        asm("tanh.approx.f32 %0, %1;" : "=f"(th) : "f"(u[i]));
        u[i] = fmaf(u[i], th, u[i]);
    }
}

__global__ void PAIRED __launch_bounds__(384, 1) query_kernel(const __grid_constant__ CUtensorMap wmap,
        const __grid_constant__ CUtensorMap qmap, const unsigned short* x, const unsigned short* w1,
        const unsigned short* b1, const float* bias, int M, int Mp, int items) {
    extern __shared__ __align__(1024) unsigned char smem_raw[];
    const uint32_t raw = (uint32_t)__cvta_generic_to_shared(smem_raw);
    const uint32_t base = (raw + 1023) & ~1023u;
    unsigned char* sm = smem_raw + (base - raw);
    const uint32_t full = base + Q_BARS, empty = full + 32;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    if (tid == 0) {
        for (int s = 0; s < 4; s++) {
            mb_init(full + 8 * s, 1);
            mb_init(empty + 8 * s, 8 * CLUSTER);
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int n = tid + 384 * i, kb = n >> 6, r = n & 63;
        uint4 v;
        v.x = (uint32_t)w1[3 * n] | ((uint32_t)w1[3 * n + 1] << 16);
        v.y = (uint32_t)w1[3 * n + 2] | ((uint32_t)b1[n] << 16);
        v.z = 0;
        v.w = 0;
        unsigned char* row = sm + Q_FIRST + (kb >> 2) * 8192 + r * 128;
        *(uint4*)(row + (((2 * (kb & 3)) ^ (r & 7)) << 4)) = v;
        *(uint4*)(row + (((2 * (kb & 3) + 1) ^ (r & 7)) << 4)) = make_uint4(0, 0, 0, 0);
        ((float*)(sm + Q_BIAS))[n] = bias[n];
    }
    proxy_fence();
    start_together();
    const int rank = blockIdx.x % CLUSTER, first_item = blockIdx.x / CLUSTER, item_stride = gridDim.x / CLUSTER;

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (tid == 256) {
            int i = 0;
            for (int item = first_item; item < items; item += item_stride) {
                const int nb = item % 3;
#pragma unroll 1
                for (int kb = 0; kb < 12; kb++, i++) {
                    const int s = i & 3;
                    mb_wait(empty + 8 * s, ((i >> 2) & 1) ^ 1);
                    mb_expect(full + 8 * s, 32768);
                    pair_load(base + s * 32768 + rank * 16384, &wmap, kb * 64, nb * 256 + rank * 128, full + 8 * s);
                }
            }
            // Stay until every arrival from the other block has landed.
#pragma unroll 1
            for (int n = 0; n < 4; n++, i++) mb_wait(empty + 8 * (i & 3), ((i >> 2) & 1) ^ 1);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        const int wg = warp >> 2, t = lane & 3;
        const int mine = 1 + wg, other = 2 - wg;
        const int local = warp * 16 + (lane >> 2);
        const uint32_t wd = desc_of(base), fd = desc_of(base + Q_FIRST);
        const uint32_t stage = base + Q_STAGE + warp * 8192;
        const uint32_t place = stage + lane_offset(lane);
        if (wg == 1) turn_give(1);
        uint32_t e[4], xa[4], p[16];
        const uint32_t peer = peer_base(base, lane);
        fetch_points(e, x, (first_item / 3 * CLUSTER + rank) * 128 + local, M, t);
        point_operand(xa, e, t);
        {
            float u[32];
            pin(u);
            wg_begin();
            mma64_rs(u, xa, fd, 0, 0);
            wg_commit();
            wg_wait<0>();
            pin(u);
            silu_of_halved(u);
#pragma unroll
            for (int i = 0; i < 16; i++) p[i] = pack2(u[2 * i], u[2 * i + 1]);
        }
        int lap = 0;
#pragma unroll 1
        for (int item = first_item; item < items; item += item_stride, lap ^= 1) {
            fetch_points(e, x, ((item + item_stride) / 3 * CLUSTER + rank) * 128 + local, M, t);
            float acc[128];
            pin(acc);
#pragma unroll
            for (int kb = 0; kb < 12; kb++) {
                const int s = kb & 3, next = (kb + 1) % 12;
                if (kb == 11) point_operand(xa, e, t);
                float u[32];
                pin(u);
                pin(p);
                mb_wait(full + 8 * s, lap ^ ((kb >> 2) & 1));
                turn_take(mine);
                wg_begin();
                mma64_rs(u, xa, fd, (next >> 2) * 512 + (next & 3) * 2, 0);
                wg_commit();
                wg_begin();
#pragma unroll
                for (int k = 0; k < 4; k++) mma256_rs(acc, &p[4 * k], wd, s * 2048 + 2 * k, (kb | k) != 0);
                wg_commit();
                turn_give(other);
                wg_wait<1>();
                pin(u);
                silu_of_halved(u);
                pin(u);
                wg_wait<0>();
                pin(u);
                pair_release(peer + Q_BARS + 32 + 8 * s, lane);
#pragma unroll
                for (int i = 0; i < 16; i++) p[i] = pack2(u[2 * i], u[2 * i + 1]);
            }
            pin(p);
            pin(acc);
            const int tile = item / 3 * CLUSTER + rank, nb = item % 3;
            if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
            __syncwarp();
            const float2* bp = (const float2*)(sm + Q_BIAS) + nb * 128 + t;
#pragma unroll
            for (int box = 0; box < 4; box++) {
                float2 b[8];
#pragma unroll
                for (int i = 0; i < 8; i++) b[i] = bp[box * 32 + 4 * i];
#pragma unroll
                for (int k = 0; k < 4; k++) {
                    const int j = 8 * (4 * box + k);
                    const float2 ba = b[2 * k], bb = b[2 * k + 1];
                    const uint32_t r0 = pack2(acc[j] + ba.x, acc[j + 1] + ba.y);
                    const uint32_t r1 = pack2(acc[j + 2] + ba.x, acc[j + 3] + ba.y);
                    const uint32_t r2 = pack2(acc[j + 4] + bb.x, acc[j + 5] + bb.y);
                    const uint32_t r3 = pack2(acc[j + 6] + bb.x, acc[j + 7] + bb.y);
                    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                        ::"r"((place ^ (uint32_t)(32 * k)) + box * 2048), "r"(r0), "r"(r1), "r"(r2), "r"(r3) : "memory");
                }
            }
            shared_fence();
            __syncwarp();
            if (lane == 0) {
#pragma unroll
                for (int box = 0; box < 4; box++)
                    tma_store(&qmap, 0, (nb * 4 + box) * Mp + tile * 128 + warp * 16, stage + box * 2048);
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
            }
            __syncwarp();
        }
        if (wg == 0) turn_take(1);
        if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
}

// ------------------------------------------------------------------ attention, L = 1024

constexpr int A_V = 131072, A_Q = 180224, A_BARS = 229376, A_BYTES = 230528;

DEVFN constexpr bool by_polynomial(int i) { return ((i % 16) * NPOLY) % 16 < NPOLY; }

DEVFN float ex2_fma(float x) {
    const float t = __fadd_rn(x, 12582912.0f);
    const float f = __fsub_rn(x, __fsub_rn(t, 12582912.0f));
    float p = fmaf(0.0551716691f, f, 0.2426111219f);
    p = fmaf(p, f, 0.6932609862f);
    p = fmaf(p, f, 0.9999280740f);
    return __uint_as_float(__float_as_uint(p) + (__float_as_uint(t) << 23));
}

template <bool FIRST>
DEVFN void softmax_step(float (&s)[64], uint32_t (&p)[32], float (&o)[32], float (&l)[2], float (&m)[2], bool online) {
    if (online) {
        float a = FIRST ? s[0] : m[0], b = FIRST ? s[2] : m[1];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            a = fmaxf(a, fmaxf(s[4 * i], s[4 * i + 1]));
            b = fmaxf(b, fmaxf(s[4 * i + 2], s[4 * i + 3]));
        }
        a = quad_max(a);
        b = quad_max(b);
        if (!FIRST) {
            const float ca = ex2(m[0] - a), cb = ex2(m[1] - b);
            l[0] *= ca;
            l[1] *= cb;
#pragma unroll
            for (int i = 0; i < 32; i++) o[i] *= (i & 2) ? cb : ca;
        }
        m[0] = a;
        m[1] = b;
#pragma unroll
        for (int i = 0; i < 64; i++) {
            s[i] -= (i & 2) ? b : a;
            if (by_polynomial(i)) s[i] = fmaxf(s[i], -100.0f);
        }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) {
        const float e0 = by_polynomial(2 * i) ? ex2_fma(s[2 * i]) : ex2(s[2 * i]);
        const float e1 = by_polynomial(2 * i + 1) ? ex2_fma(s[2 * i + 1]) : ex2(s[2 * i + 1]);
        if (FIRST && i < 2) l[i & 1] = e0 + e1;
        else l[i & 1] += e0 + e1;
        p[i] = pack2(e0, e1);
    }
    pin(p);
    pin(l);
}

// True if some row of this warp may have a score outside +-14, in the exponent of two.
DEVFN bool needs_maximum(uint32_t (&q)[16], float limit) {
    uint32_t a = 0, b = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        a = fma_h2(q[2 * i], q[2 * i], a);
        b = fma_h2(q[2 * i + 1], q[2 * i + 1], b);
    }
    const float2 fa = unpack2(a), fb = unpack2(b);
    const float bound = quad_sum(fmaxf(fa.x + fa.y, fb.x + fb.y));
    return __any_sync(0xffffffffu, !(bound <= limit)) != 0;
}

DEVFN void issue_scores(float (&s)[64], uint32_t (&q)[16], uint32_t qd, uint32_t kd) {
    wg_begin();
#pragma unroll
    for (int k = 0; k < 4; k++) {
#if QREG
        mma128_rs(s, &q[4 * k], kd, 2 * k, k != 0);
#else
        mma128_ss(s, qd, 2 * k, kd, 2 * k, k != 0);
#endif
    }
    wg_commit();
}

DEVFN void both_products(float (&s)[64], float (&o)[32], uint32_t (&p)[32], uint32_t (&q)[16], uint32_t qd,
        uint32_t kd, uint32_t vd, int accumulate, int mine, int next) {
    pin(s);
    pin(o);
    if (TURNS != 0) turn_take(mine);
    issue_scores(s, q, qd, kd);
    if (TURNS == 2) turn_give(next);
    wg_begin();
#pragma unroll
    for (int k = 0; k < 8; k++) mma64_rt(o, &p[4 * k], vd, 128 * k, k == 0 ? accumulate : 1);
    wg_commit();
    if (TURNS == 1) turn_give(next);
    wg_wait<0>();
    pin(s);
    pin(o);
}

constexpr int GROUPS = ATT == 3 ? 2 : 3, KEYS = (ATT == 1 || ATT == 2) ? 64 : 128;
constexpr int A_ROWS = 64 * GROUPS, A_THREADS = 128 * (GROUPS + 1);

#if ATT != 0

// A tile is two laps of the V ring, so slots and parities depend on the step alone.
constexpr int STEPS = 1024 / KEYS, RING = STEPS / 2, NS = KEYS / 2, NP = KEYS / 4, NO = ONES ? 36 : 32;
constexpr int F_V = 131072, F_Q = 196608, F_UNIT = 221184, F_BARS = 223232;
constexpr int F_QFULL = 8, F_QEMPTY = 16, F_VFULL = 32, F_VEMPTY = 96;  // K's barrier is at 0
// With the column of ones, the leading offset shrinks as the address grows, and so always reaches F_UNIT.
constexpr int VUNIT = ONES ? -65535 : 1, VSLOT = KEYS * 8 * VUNIT;

DEVFN void issue_qk(float (&s)[NS], uint32_t (&q)[16], uint32_t kd) {
    score_first(s, &q[0], kd, 0, 0);
#pragma unroll
    for (int k = 1; k < 4; k++) score_more(s, &q[4 * k], kd, 2 * k, 1);
}

DEVFN void issue_pv(float (&o)[NO], uint32_t (&p)[NP], uint32_t vd) {
#pragma unroll
    for (int k = 0; k < KEYS / 16; k++) value_mma(o, &p[4 * k], vd, 128 * k * VUNIT, 1);
}

template <int FROM, int TO, bool MIXED>
DEVFN void exponentials(float (&s)[NS], float (&l)[2]) {
#pragma unroll
    for (int i = FROM; i < TO; i += 2) {
        s[i] = (MIXED && by_polynomial(i)) ? ex2_fma(s[i]) : ex2(s[i]);
        s[i + 1] = (MIXED && by_polynomial(i + 1)) ? ex2_fma(s[i + 1]) : ex2(s[i + 1]);
#if !ONES
        l[(i >> 1) & 1] += s[i] + s[i + 1];
#endif
    }
    pin(s);
#if !ONES
    pin(l);
#endif
}

DEVFN void pack_all(uint32_t (&p)[NP], float (&s)[NS]) {
#pragma unroll
    for (int i = 0; i < NP; i++) p[i] = pack2(s[2 * i], s[2 * i + 1]);
    pin(p);
}

// The exponentials of step j, under the scores of step j + 1 and the values of step j - 1.
template <bool WITH_QK, bool WITH_PV>
DEVFN void flow_step(float (&cur)[NS], float (&ahead)[NS], uint32_t (&p)[NP], float (&o)[NO], uint32_t (&q)[16],
        float (&l)[2], uint32_t kd, uint32_t vd, uint32_t bars, int j, int lane) {
    constexpr bool apart = ATT >= 2 && WITH_QK && WITH_PV;
    const int before = (j - 1) & (RING - 1);
    if constexpr (WITH_PV) pin(o);
    wg_begin();
    if constexpr (WITH_QK) issue_qk(ahead, q, kd + (j + 1) * (KEYS * 8));
    if constexpr (WITH_PV && !apart) issue_pv(o, p, vd + before * VSLOT);
    wg_commit();
    pin(cur);
    if constexpr (apart) {
        exponentials<0, NS / 2, true>(cur, l);
        mb_wait(bars, 0);  // complete long ago: it only keeps the schedule in this order
        wg_begin();
        issue_pv(o, p, vd + before * VSLOT);
        wg_commit();
        pin(cur);
        exponentials<NS / 2, NS, true>(cur, l);
    } else {
        exponentials<0, NS, true>(cur, l);
    }
    mb_wait(bars + F_VFULL + 8 * (j & (RING - 1)), (j & RING) != 0);
    wg_wait<0>();
    if constexpr (WITH_QK) pin(ahead);
    if constexpr (WITH_PV) pin(o);
    pin(cur);
    if constexpr (WITH_PV) mb_release(bars + F_VEMPTY + 8 * before, lane);
    pack_all(p, cur);
}

// Loads a tile's queries, and tells whether any row of the group needs the running maximum.
DEVFN bool next_queries(uint32_t (&q)[16], uint32_t place, uint32_t bars, int parity, float limit, int wg, int lane) {
    mb_wait(bars + F_QFULL, parity);
    load_fragments(q, place);
    const uint32_t own = needs_maximum(q, limit) ? 1u : 0u;
    uint32_t found;
    asm volatile("{ .reg .pred pa, pb; setp.ne.u32 pa, %1, 0; bar.red.or.pred pb, %2, 128, pa; selp.u32 %0, 1, 0, pb; }"
        : "=r"(found) : "r"(own), "r"(1 + wg) : "memory");
    mb_release(bars + F_QEMPTY, lane);
    pin(q);
    return __any_sync(0xffffffffu, found != 0) != 0;
}

__global__ void __launch_bounds__(A_THREADS, 1) attend_kernel(const __grid_constant__ CUtensorMap qmap,
        const __grid_constant__ CUtensorMap kmap, const __grid_constant__ CUtensorMap vmap,
        const float* norms, __half* y, int Q, int Mp, int tiles, int parts) {
    extern __shared__ __align__(1024) unsigned char smem_raw[];
    const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem_raw) + 1023) & ~1023u;
    const uint32_t bars = base + F_BARS;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int h = blockIdx.x % 12, rest = blockIdx.x / 12;
    const int b = rest / parts, part = rest - b * parts;
    const int count = (tiles - part + parts - 1) / parts;
    const int origin = h * Mp + b * Q;
    if (tid == 0) {
        mb_init(bars, 1);
        mb_init(bars + F_QFULL, 1);
        mb_init(bars + F_QEMPTY, 4 * GROUPS);
        for (int s = 0; s < RING; s++) {
            mb_init(bars + F_VFULL + 8 * s, 1);
            mb_init(bars + F_VEMPTY + 8 * s, 4 * GROUPS);
        }
    }
#if ONES
    for (int i = tid; i < 512; i += A_THREADS)
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(base + F_UNIT + 4 * i), "r"(0x3C003C00u) : "memory");
#endif
    proxy_fence();
    __syncthreads();

    if (warp >= 4 * GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 3 ? 32 : 24));
        if (tid == 128 * GROUPS) {
            mb_expect(bars, 131072);
#pragma unroll 1
            for (int j = 0; j < 8; j++) tma_load(base + j * 16384, &kmap, h * 64, b * 1024 + j * 128, bars);
#pragma unroll 1
            for (int i = 0; i < count * STEPS; i++) {
                const int s = i & (RING - 1);
                mb_wait(bars + F_VEMPTY + 8 * s, (i & RING) == 0);
                mb_expect(bars + F_VFULL + 8 * s, KEYS * 128);
                tma_load(base + F_V + s * (KEYS * 128), &vmap, h * 64, b * 1024 + (i & (STEPS - 1)) * KEYS,
                    bars + F_VFULL + 8 * s);
            }
        } else if (tid == 128 * GROUPS + 32) {
#pragma unroll 1
            for (int i = 0; i <= count; i++) {  // the last tile twice: the pipeline runs one step ahead
                mb_wait(bars + F_QEMPTY, (i & 1) ^ 1);
                mb_expect(bars + F_QFULL, A_ROWS * 128);
                tma_load(base + F_Q, &qmap, 0, origin + (part + min(i, count - 1) * parts) * A_ROWS, bars + F_QFULL);
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 3 ? 160 : 240));
        const int wg = warp >> 2;
        float largest = norms[(b * 16 + (lane & 15)) * 12 + h];
#pragma unroll
        for (int d = 1; d < 16; d *= 2) largest = fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, d));
        const float limit = __fdividef(190.0f, largest + 1e-20f) - 1e-5f;
        const uint32_t kd = desc_of(base);
#if ONES
        const uint32_t vd = (((base + F_V) & 0x3FFFF) >> 4) | (uint32_t)(((F_UNIT - F_V) >> 4) << 16);
#else
        const uint32_t vd = kd + (F_V >> 4);
#endif
        const uint32_t place = base + F_Q + warp * 2048 + lane_offset(lane);
        uint32_t q[16];
        float sa[NS];
        bool online = next_queries(q, place, bars, 0, limit, wg, lane);
        mb_wait(bars, 0);
        if (wg > 0) __nanosleep(wg * 700);  // keeps the groups' tile boundaries apart
        __syncwarp();
        wg_begin();
        issue_qk(sa, q, kd);
        wg_commit();
        wg_wait<0>();
        pin(sa);
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            float o[NO], l[2] = {0.0f, 0.0f};
            uint32_t p[NP];
            // Both paths leave the last step's weights in p, with its values in shared memory.
            if (!online) {
                float sb[NS];
                flow_step<true, false>(sa, sb, p, o, q, l, kd, vd, bars, 0, lane);
#pragma unroll
                for (int n = 0; n < NO; n++) o[n] = 0.0f;
                pin(o);
#pragma unroll 1
                for (int j = 1; j < STEPS - 1; j += 2) {
                    flow_step<true, true>(sb, sa, p, o, q, l, kd, vd, bars, j, lane);
                    flow_step<true, true>(sa, sb, p, o, q, l, kd, vd, bars, j + 1, lane);
                }
                flow_step<false, true>(sb, sa, p, o, q, l, kd, vd, bars, STEPS - 1, lane);
            } else {
                float ma = -1e30f, mb = -1e30f;
#pragma unroll
                for (int n = 0; n < NO; n++) o[n] = 0.0f;
#pragma unroll 1
                for (int j = 0;; j++) {
                    float na = ma, nb = mb;
#pragma unroll
                    for (int n = 0; n < NS; n += 4) {
                        na = fmaxf(na, fmaxf(sa[n], sa[n + 1]));
                        nb = fmaxf(nb, fmaxf(sa[n + 2], sa[n + 3]));
                    }
                    na = quad_max(na);
                    nb = quad_max(nb);
                    const float ca = ex2(ma - na), cb = ex2(mb - nb);
                    ma = na;
                    mb = nb;
                    l[0] *= ca;
                    l[1] *= cb;
#pragma unroll
                    for (int n = 0; n < NO; n++) o[n] *= (n & 2) ? cb : ca;
#pragma unroll
                    for (int n = 0; n < NS; n++) sa[n] -= (n & 2) ? nb : na;
                    exponentials<0, NS, false>(sa, l);
                    pack_all(p, sa);
                    pin(o);
                    const int slot = j & (RING - 1);
                    mb_wait(bars + F_VFULL + 8 * slot, (j & RING) != 0);
                    if (j == STEPS - 1) break;
                    wg_begin();
                    issue_qk(sa, q, kd + (j + 1) * (KEYS * 8));
                    issue_pv(o, p, vd + slot * VSLOT);
                    wg_commit();
                    wg_wait<0>();
                    pin(sa);
                    pin(o);
                    mb_release(bars + F_VEMPTY + 8 * slot, lane);
                }
            }
            pin(o);
            pin(p);
            wg_begin();
            issue_pv(o, p, vd + (RING - 1) * VSLOT);
            wg_commit();
            online = next_queries(q, place, bars, (i + 1) & 1, limit, wg, lane);
            wg_wait<0>();
            pin(o);
            mb_release(bars + F_VEMPTY + 8 * (RING - 1), lane);
            wg_begin();
            issue_qk(sa, q, kd);
            wg_commit();

            // V's columns are permuted so that a thread owns runs of eight outputs.
            const int row = (part + i * parts) * A_ROWS + warp * 16 + (lane >> 2);
            __half* to = y + (long)(origin + row) * 64 + (lane & 3) * 8;
            float inverse[2];
#if ONES
            inverse[0] = __fdividef(1.0f, o[32]);
            inverse[1] = __fdividef(1.0f, o[34]);
#else
            inverse[0] = __fdividef(1.0f, quad_sum(l[0]));
            inverse[1] = __fdividef(1.0f, quad_sum(l[1]));
#endif
#pragma unroll
            for (int r = 0; r < 2; r++) {
#pragma unroll
                for (int c = 0; c < 2; c++) {
                    const int k = 16 * c + 2 * r;
                    const float w = inverse[r];
                    const uint32_t v0 = pack2(o[k] * w, o[k + 1] * w), v1 = pack2(o[k + 4] * w, o[k + 5] * w);
                    const uint32_t v2 = pack2(o[k + 8] * w, o[k + 9] * w), v3 = pack2(o[k + 12] * w, o[k + 13] * w);
                    asm volatile("{ .reg .pred p; setp.lt.s32 p, %5, %6; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
                        ::"l"(to + r * 512 + c * 32), "r"(v0), "r"(v1), "r"(v2), "r"(v3), "r"(row + 8 * r), "r"(Q)
                        : "memory");
                }
            }
            wg_wait<0>();
            pin(sa);
        }
    }
}

#else

__global__ void __launch_bounds__(512, 1) attend_kernel(const __grid_constant__ CUtensorMap qmap,
        const __grid_constant__ CUtensorMap kmap, const __grid_constant__ CUtensorMap vmap,
        const float* norms, __half* y, int Q, int Mp, int tiles, int parts) {
    extern __shared__ __align__(1024) unsigned char smem_raw[];
    const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem_raw) + 1023) & ~1023u;
    const uint32_t kfull = base + A_BARS, vfull = kfull + 8, vempty = kfull + 32, qfull = kfull + 56, qempty = kfull + 72;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int h = blockIdx.x % 12, rest = blockIdx.x / 12;
    const int b = rest / parts, part = rest - b * parts;
    const int count = (tiles - part + parts - 1) / parts;
    const int origin = h * Mp + b * Q;
    if (tid == 0) {
        mb_init(kfull, 1);
        for (int s = 0; s < 3; s++) {
            mb_init(vfull + 8 * s, 1);
            mb_init(vempty + 8 * s, 12);
        }
        for (int s = 0; s < 2; s++) {
            mb_init(qfull + 8 * s, 1);
            mb_init(qempty + 8 * s, 12);
        }
        proxy_fence();
    }
    __syncthreads();

    if (warp >= 12) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (tid == 384) {
            mb_expect(kfull, 131072);
#pragma unroll 1
            for (int j = 0; j < 8; j++) tma_load(base + j * 16384, &kmap, h * 64, b * 1024 + j * 128, kfull);
            int s = 0, lap = 1;
#pragma unroll 1
            for (int i = 0; i < count * 8; i++) {
                mb_wait(vempty + 8 * s, lap);
                mb_expect(vfull + 8 * s, 16384);
                tma_load(base + A_V + s * 16384, &vmap, h * 64, b * 1024 + (i & 7) * 128, vfull + 8 * s);
                if (++s == 3) { s = 0; lap ^= 1; }
            }
        } else if (tid == 416) {
#pragma unroll 1
            for (int i = 0; i <= count; i++) {  // the last tile twice: the pipeline runs one step ahead
                const int s = i & 1;
                mb_wait(qempty + 8 * s, ((i >> 1) & 1) ^ 1);
                mb_expect(qfull + 8 * s, 24576);
                tma_load(base + A_Q + s * 24576, &qmap, 0, origin + (part + min(i, count - 1) * parts) * 192, qfull + 8 * s);
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        const int wg = warp >> 2;
        const int mine = 1 + wg, next = wg == 2 ? 1 : 2 + wg;
        if (TURNS != 0 && wg == 2) turn_give(1);
        float largest = norms[(b * 16 + (lane & 15)) * 12 + h];
#pragma unroll
        for (int d = 1; d < 16; d *= 2) largest = fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, d));
        const float limit = __fdividef(190.0f, largest + 1e-20f) - 1e-5f;
        const uint32_t kd = desc_of(base);
        uint32_t qd = kd + (A_Q >> 4) + wg * 512;
        float o[32], l[2] = {0.0f, 0.0f}, m[2] = {0.0f, 0.0f};
        uint32_t p[32], q[16];
#pragma unroll
        for (int i = 0; i < 32; i++) o[i] = 0.0f;

        mb_wait(qfull, 0);
        load_fragments(q, base + A_Q + warp * 2048 + lane_offset(lane));
        bool online = needs_maximum(q, limit);
        mb_wait(kfull, 0);
        {
            float s[64];
            pin(s);
            issue_scores(s, q, qd, kd);
            wg_wait<0>();
            pin(s);
            softmax_step<true>(s, p, o, l, m, online);
        }
        int vs = 0, lap = 0;
#pragma unroll 1
        for (int i = 0; i < count; i++) {
#pragma unroll 1
            for (int j = 1; j < 8; j++) {
                float s[64];
                mb_wait(vfull + 8 * vs, lap);
                both_products(s, o, p, q, qd, kd + j * 1024, kd + (A_V >> 4) + vs * 1024, j > 1, mine, next);
                mb_release(vempty + 8 * vs, lane);
                if (++vs == 3) { vs = 0; lap ^= 1; }
                softmax_step<false>(s, p, o, l, m, online);
            }
            mb_release(qempty + 8 * (i & 1), lane);
            const int qs = (i + 1) & 1;
            mb_wait(qfull + 8 * qs, ((i + 1) >> 1) & 1);
            load_fragments(q, base + A_Q + qs * 24576 + warp * 2048 + lane_offset(lane));
            online = needs_maximum(q, limit);
            qd = kd + (A_Q >> 4) + qs * 1536 + wg * 512;

            float s[64];
            mb_wait(vfull + 8 * vs, lap);
            both_products(s, o, p, q, qd, kd, kd + (A_V >> 4) + vs * 1024, 1, mine, next);
            mb_release(vempty + 8 * vs, lane);
            if (++vs == 3) { vs = 0; lap ^= 1; }

            // V's columns are permuted so that a thread owns runs of eight outputs.
            const int row = (part + i * parts) * 192 + warp * 16 + (lane >> 2);
            __half* to = y + (long)(origin + row) * 64 + (lane & 3) * 8;
            float inverse[2];
            inverse[0] = __fdividef(1.0f, quad_sum(l[0]));
            inverse[1] = __fdividef(1.0f, quad_sum(l[1]));
#pragma unroll
            for (int r = 0; r < 2; r++) {
#pragma unroll
                for (int c = 0; c < 2; c++) {
                    const int k = 16 * c + 2 * r;
                    const float w = inverse[r];
                    uint4 v;
                    v.x = pack2(o[k] * w, o[k + 1] * w);
                    v.y = pack2(o[k + 4] * w, o[k + 5] * w);
                    v.z = pack2(o[k + 8] * w, o[k + 9] * w);
                    v.w = pack2(o[k + 12] * w, o[k + 13] * w);
                    if (row + 8 * r < Q) *(uint4*)(to + r * 512 + c * 32) = v;
                }
            }
            __syncwarp();
            softmax_step<true>(s, p, o, l, m, online);
        }
        if (TURNS != 0 && wg == 0) turn_take(1);
    }
}

#endif

// ------------------------------------------------------------------ tail

constexpr int HELD = 9;  // blocks of y kept in registers; the others stay in shared memory to the tile's end
constexpr int T_G = 98304, T_VEC = 204800, T_BARS = 210944, T_BYTES = 212480;
constexpr int T_GFULL = T_BARS, T_GEMPTY = T_BARS + 104, T_YFULL = T_BARS + 208, T_YEMPTY = T_BARS + 256;

// A tile is 6 laps of the Gram ring and 2 of the y ring, so slots and parities are constants.
template <int C>
DEVFN void tail_column(uint32_t (&a)[12][16], float (&sums)[4], uint32_t base, uint32_t d0, uint32_t yd,
        uint32_t place, const float4* vec, int lane, uint32_t peer, bool leader) {
    constexpr int slot = C % 6, first = C * (C + 1) / 2;
    mb_wait(base + T_YFULL + 8 * slot, C / 6);
    asm volatile("" : "+r"(place));
    if constexpr (C < HELD) {
        load_fragments(a[C], place + slot * 16384);
        pin(a[C]);
    }
    float acc[32];
    pin(acc);
#pragma unroll
    for (int kb = 0; kb <= C; kb++) {
        const int index = first + kb, s = index % 13;
        mb_wait(base + T_GFULL + 8 * s, (index / 13) & 1);
        wg_begin();
#pragma unroll
        for (int k = 0; k < 4; k++) {
            if (kb < HELD) mma64_rs(acc, &a[kb][4 * k], d0, (T_G >> 4) + s * 512 + 2 * k, (kb | k) != 0);
            else mma64_ss(acc, yd, (kb % 6) * 1024 + 2 * k, d0, (T_G >> 4) + s * 512 + 2 * k, 1);
        }
        wg_commit();
        if (kb > 0) {
            wg_wait<1>();
            pair_release(peer + T_GEMPTY + 8 * ((index + 12) % 13), lane);
        }
    }
    wg_wait<0>();
    pin(acc);
    pair_release(peer + T_GEMPTY + 8 * ((first + C) % 13), lane);
    if constexpr (C >= HELD) load_fragments(a[C], place + slot * 16384);
    pin(a[C]);
#pragma unroll
    for (int j = 0; j < 8; j++) {
        const float4 w = vec[32 * C + 4 * j];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float2 v = unpack2(a[C][2 * j + r]);
            sums[r] = fmaf(v.x, w.x, sums[r]);
            sums[r] = fmaf(v.y, w.y, sums[r]);
            sums[2 + r] = fmaf(v.x, acc[4 * j + 2 * r] + w.z, sums[2 + r]);
            sums[2 + r] = fmaf(v.y, acc[4 * j + 2 * r + 1] + w.w, sums[2 + r]);
        }
    }
    pin(sums);
    __syncwarp();
    if constexpr (C < HELD) mb_release(base + T_YEMPTY + 8 * slot, lane);
    if constexpr (C == 11) {
#pragma unroll
        for (int c = HELD; c < 12; c++) mb_release(base + T_YEMPTY + 8 * (c % 6), lane);
    }
    if constexpr (C == 0) {
        if (leader) turn_give(1);  // the second group runs one epilogue behind
    }
    if constexpr (C < 11) tail_column<C + 1>(a, sums, base, d0, yd, place, vec, lane, peer, leader);
}

__global__ void PAIRED __launch_bounds__(384, 1) tail_kernel(const __grid_constant__ CUtensorMap ymap,
        const __grid_constant__ CUtensorMap gmap, const float* vectors, __half* out, int M, int Mp, int tiles) {
    extern __shared__ __align__(1024) unsigned char smem_raw[];
    const uint32_t raw = (uint32_t)__cvta_generic_to_shared(smem_raw);
    const uint32_t base = (raw + 1023) & ~1023u;
    unsigned char* sm = smem_raw + (base - raw);
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    if (tid == 0) {
        for (int s = 0; s < 13; s++) {
            mb_init(base + T_GFULL + 8 * s, 1);
            mb_init(base + T_GEMPTY + 8 * s, 8 * CLUSTER);
        }
        for (int s = 0; s < 6; s++) {
            mb_init(base + T_YFULL + 8 * s, 1);
            mb_init(base + T_YEMPTY + 8 * s, 8);
        }
        proxy_fence();
    }
    ((float4*)(sm + T_VEC))[tid] = ((const float4*)vectors)[tid];
    start_together();
    // tiles and the grid are multiples of the cluster's size, so both blocks of a pair make as many trips.
    const int start = tiles - 1 - (int)blockIdx.x, stride = gridDim.x;
    const int rank = blockIdx.x % CLUSTER;

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (tid == 256) {
            int s = 0, lap = 1;
#pragma unroll 1
            for (int tile = start; tile >= 0; tile -= stride) {
#pragma unroll 1
                for (int c = 0; c < 768; c += 64) {
#pragma unroll 1
                    for (int k = 0; k <= c; k += 64) {
                        mb_wait(base + T_GEMPTY + 8 * s, lap);
                        mb_expect(base + T_GFULL + 8 * s, 8192);
                        pair_load(base + T_G + s * 8192 + rank * 4096, &gmap, k, c + rank * 32, base + T_GFULL + 8 * s);
                        if (++s == 13) { s = 0; lap ^= 1; }
                    }
                }
            }
            // Stay until every arrival from the other block has landed. Whole laps are done, so s is 0.
#pragma unroll 1
            for (int n = 0; n < 13; n++) mb_wait(base + T_GEMPTY + 8 * n, lap);
        } else if (tid == 288) {
            int s = 0, lap = 1;
#pragma unroll 1
            for (int tile = start; tile >= 0; tile -= stride) {
#pragma unroll 1
                for (int c = 0; c < 12; c++) {
                    mb_wait(base + T_YEMPTY + 8 * s, lap);
                    mb_expect(base + T_YFULL + 8 * s, 16384);
                    tma_load(base + s * 16384, &ymap, 0, c * Mp + tile * 128, base + T_YFULL + 8 * s);
                    if (++s == 6) { s = 0; lap ^= 1; }
                }
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        const uint32_t d0 = desc_of(base), yd = d0 + (warp >> 2) * 512;
        const uint32_t place = base + warp * 2048 + lane_offset(lane);
        const float4* vec = (const float4*)(sm + T_VEC) + (lane & 3);
        const uint32_t peer = peer_base(base, lane);
        const bool leader = warp < 4;
#pragma unroll 1
        for (int tile = start; tile >= 0; tile -= stride) {
            uint32_t a[12][16];
            float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
            if (!leader) turn_take(1);
            tail_column<0>(a, sums, base, d0, yd, place, vec, lane, peer, leader);
            const float c0 = vectors[1536], c1 = vectors[1537], c2 = vectors[1538];
#pragma unroll
            for (int i = 0; i < 4; i++) sums[i] = quad_sum(sums[i]);
            const int t = lane & 3;
            const float top = (t == 0 ? sums[0] : sums[1]) + c0;
            const float square = (t == 0 ? sums[2] : sums[3]) + c1;
            const int row = tile * 128 + warp * 16 + (lane >> 2) + 8 * t;
            const float result = top * rsqrtf(fmaxf(square, 0.0f) * (1.0f / 768.0f) + 1e-6f) + c2;
            if (t < 2 && row < M) out[row] = __float2half_rn(result);
            __syncwarp();
        }
    }
}

// ------------------------------------------------------------------ host

extern "C" void run_query(void* x, void* w1, void* b1, void* wf, void* bf, void* q, int M, int Mp, int sms, cudaStream_t stream) {
    cudaFuncSetAttribute(query_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Q_BYTES);
    const int items = Mp / (128 * CLUSTER) * 3, most = sms / CLUSTER;
    const int blocks = (items < most ? items : most) * CLUSTER;
    CUtensorMap wmap = half_map(wf, 768, 768, 256 / CLUSTER), qmap = half_map(q, 12ull * Mp, 64, 16);
    query_kernel<<<blocks, 384, Q_BYTES, stream>>>(wmap, qmap, (const unsigned short*)x,
        (const unsigned short*)w1, (const unsigned short*)b1, (const float*)bf, M, Mp, items);
}

extern "C" void run_attend(void* q, void* k, void* v, void* norms, void* y, int batch, int Q, int Mp, int sms, cudaStream_t stream) {
    cudaFuncSetAttribute(attend_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, A_BYTES);
    const int tiles = (Q + A_ROWS - 1) / A_ROWS;
    int parts = sms / (12 * batch);
    if (parts < 1) parts = 1;
    if (parts > tiles) parts = tiles;
    CUtensorMap qmap = half_map(q, 12ull * Mp, 64, A_ROWS);
    CUtensorMap kmap = half_map(k, 1024ull * batch, 768, 128), vmap = half_map(v, 1024ull * batch, 768, KEYS);
    attend_kernel<<<12 * parts * batch, A_THREADS, A_BYTES, stream>>>(qmap, kmap, vmap, (const float*)norms, (__half*)y,
        Q, Mp, tiles, parts);
}

extern "C" void run_tail(void* y, void* gram, void* vectors, void* out, int M, int Mp, int sms, cudaStream_t stream) {
    cudaFuncSetAttribute(tail_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, T_BYTES);
    const int tiles = Mp / 128;
    const int most = sms / CLUSTER * CLUSTER;
    CUtensorMap ymap = half_map(y, 12ull * Mp, 64, 128), gmap = half_map(gram, 768, 768, 64 / CLUSTER);
    tail_kernel<<<(tiles < most ? tiles : most), 384, T_BYTES, stream>>>(ymap, gmap, (const float*)vectors, (__half*)out,
        M, Mp, tiles);
}
"""
lib = build(SOURCE, TURNS=TURNS, NPOLY=NPOLY, QREG=QREG, ATT=ATT, ONES=ONES, CLUSTER=CLUSTER)


@triton.jit
def gram_tile(wp, gram, bi, bj):
    r = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    sa = tl.zeros((64, 64), tl.float32)
    sb = tl.zeros((64, 64), tl.float32)
    for k0 in range(0, 768, 64):
        a = tl.load(wp + (k0 + r)[:, None] * 768 + (bi * 64 + r)[None, :])
        b = tl.load(wp + (k0 + r)[:, None] * 768 + (bj * 64 + r)[None, :])
        acc = tl.dot(tl.trans(a), b, acc)
        sa += a.to(tl.float32)
        sb += b.to(tl.float32)
    ta = tl.sum(sa, 0)
    tb = tl.sum(sb, 0)
    g = (acc - ta[:, None] * tb[None, :] * (1.0 / 768.0)) * (1.0 + (bi != bj).to(tl.float32))
    tl.store(gram + (bi * 64 + r)[:, None] * 768 + (bj * 64 + r)[None, :], g.to(tl.float16))


@triton.jit
def fold_tile(wq, w2, wf, bi, bj):
    r = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for k0 in range(0, 768, 64):
        a = tl.load(wq + (bi * 64 + r)[:, None] * 768 + (k0 + r)[None, :])
        b = tl.load(w2 + (k0 + r)[:, None] * 768 + (bj * 64 + r)[None, :])
        acc = tl.dot(a, b, acc)
    tl.store(wf + (bi * 64 + r)[:, None] * 768 + (bj * 64 + r)[None, :], acc.to(tl.float16))


@triton.jit
def tail_vectors(wp, bp, wo, bo, vectors, index):
    every = tl.arange(0, 1024)
    inside = every < 768
    all_w = tl.load(wo + every, mask=inside, other=0.0).to(tl.float32)
    all_b = tl.load(bp + every, mask=inside, other=0.0).to(tl.float32)
    mean_w = tl.sum(all_w, 0) * (1.0 / 768.0)
    mean_b = tl.sum(all_b, 0) * (1.0 / 768.0)
    cols = index * 16 + tl.arange(0, 16)
    r = tl.arange(0, 256)
    u = tl.zeros((16,), tl.float32)
    g = tl.zeros((16,), tl.float32)
    for i in tl.static_range(3):
        w = tl.load(wp + (i * 256 + r)[:, None] * 768 + cols[None, :]).to(tl.float32)
        cw = tl.load(wo + i * 256 + r).to(tl.float32) - mean_w
        cb = tl.load(bp + i * 256 + r).to(tl.float32) - mean_b
        u += tl.sum(w * cw[:, None], 0)
        g += tl.sum(w * cb[:, None], 0)
    at = (cols // 2) * 4 + cols % 2
    tl.store(vectors + at, u)
    tl.store(vectors + at + 2, 2.0 * g)
    centred = tl.where(inside, all_b - mean_b, 0.0)
    c0 = tl.sum(centred * all_w, 0)
    c1 = tl.sum(centred * centred, 0)
    if index == 0:
        tl.store(vectors + 1536, c0)
        tl.store(vectors + 1537, c1)
        tl.store(vectors + 1538, tl.load(bo).to(tl.float32))


@triton.jit
def fold_bias(wq, b2, bq, bf, index):
    rows = index * 8 + tl.arange(0, 8)
    r = tl.arange(0, 256)
    acc = tl.zeros((8, 256), tl.float32)
    for i in tl.static_range(3):
        w = tl.load(wq + rows[:, None] * 768 + (i * 256 + r)[None, :]).to(tl.float32)
        acc += w * tl.load(b2 + i * 256 + r).to(tl.float32)[None, :]
    tl.store(bf + rows, tl.sum(acc, 1) + tl.load(bq + rows).to(tl.float32))


@triton.jit
def project(lat, w, rows, cols, R):
    r = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for k0 in range(0, 768, 64):
        a = tl.load(lat + rows[:, None] * 768 + (k0 + r)[None, :], mask=rows[:, None] < R, other=0.0)
        b = tl.load(w + cols[:, None] * 768 + (k0 + r)[None, :])
        acc = tl.dot(a, tl.trans(b), acc)
    return acc


@triton.jit
def key_tile(lat, wk, k, norms, tile, head, R):
    # The key bias shifts all of a row's scores alike, so the softmax does not see it.
    r = tl.arange(0, 64)
    rows = tile.to(tl.int64) * 64 + r
    cols = head * 64 + r
    acc = project(lat, wk, rows, cols, R) * 0.18033688011112042
    tl.store(k + rows[:, None] * 768 + cols[None, :], acc.to(tl.float16), mask=rows[:, None] < R)
    tl.store(norms + tile * 12 + head, tl.max(tl.sum(acc * acc, 1), 0))


@triton.jit
def value_tile(lat, wv, bv, v, tile, head, R, PERMUTE: tl.constexpr):
    r = tl.arange(0, 64)
    rows = tile.to(tl.int64) * 64 + r
    cols = head * 64 + r
    if PERMUTE:
        source = head * 64 + (r // 32) * 32 + ((r % 8) // 2) * 8 + ((r // 8) % 4) * 2 + r % 2
    else:
        source = cols
    acc = project(lat, wv, rows, source, R) + tl.load(bv + source).to(tl.float32)[None, :]
    tl.store(v + rows[:, None] * 768 + cols[None, :], acc.to(tl.float16), mask=rows[:, None] < R)


@triton.jit
def prepare(lat, w2, b2, wq, bq, wk, wv, bv, wp, bp, wo, bo, k, v, norms, wf, bf, gram, vectors, R,
            PERMUTE: tl.constexpr):
    pid = tl.program_id(0)
    if pid < 144:
        if pid % 12 <= pid // 12:
            gram_tile(wp, gram, pid // 12, pid % 12)
    elif pid < 288:
        fold_tile(wq, w2, wf, (pid - 144) // 12, pid % 12)
    elif pid < 336:
        tail_vectors(wp, bp, wo, bo, vectors, pid - 288)
    elif pid < 432:
        fold_bias(wq, b2, bq, bf, pid - 336)
    elif pid % 24 < 12:
        key_tile(lat, wk, k, norms, (pid - 432) // 24, pid % 12, R)
    else:
        value_tile(lat, wv, bv, v, (pid - 432) // 24, pid % 12, R, PERMUTE)


@triton.jit
def general_attention(q, k, v, y, Q, L, Mp, tiles):
    pid = tl.program_id(0)
    h = tl.program_id(1).to(tl.int64)
    b = (pid // tiles).to(tl.int64)
    d = tl.arange(0, 64)
    rows = (pid % tiles) * 64 + d
    at = (h * Mp + b * Q + rows)[:, None] * 64 + d[None, :]
    qt = tl.load(q + at, mask=rows[:, None] < Q, other=0.0)
    m = tl.full((64,), -1e30, tl.float32)
    total = tl.zeros((64,), tl.float32)
    acc = tl.zeros((64, 64), tl.float32)
    for n0 in range(0, L, 64):
        n = n0 + d
        spot = (b * L + n)[:, None] * 768 + h * 64 + d[None, :]
        kt = tl.load(k + spot, mask=n[:, None] < L, other=0.0)
        vt = tl.load(v + spot, mask=n[:, None] < L, other=0.0)
        s = tl.dot(qt, tl.trans(kt))
        s = tl.where(n[None, :] < L, s, -1e30)
        grown = tl.maximum(m, tl.max(s, 1))
        p = tl.exp2(s - grown[:, None])
        c = tl.exp2(m - grown)
        total = total * c + tl.sum(p, 1)
        acc = tl.dot(p.to(tl.float16), vt, acc * c[:, None])
        m = grown
    tl.store(y + at, (acc / total[:, None]).to(tl.float16), mask=rows[:, None] < Q)


def custom_kernel(data):
    queries, latents, w = data
    batch, Q, _ = queries.shape
    L = latents.shape[1]
    device = queries.device
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    M, R = batch * Q, batch * L
    Mp = (M + 255) // 256 * 256
    latent_tiles = (R + 63) // 64
    resident = L == 1024

    def halves(*shape):
        return torch.empty(shape, dtype=torch.float16, device=device)

    def floats(n):
        return torch.empty(n, dtype=torch.float32, device=device)

    k, v, wf, gram = halves(R, 768), halves(R, 768), halves(768, 768), halves(768, 768)
    norms, bf, vectors = floats(latent_tiles * 12), floats(768), floats(1544)
    prepare[(432 + 24 * latent_tiles,)](
        latents, w["query_in_out_layer_weight"], w["query_in_out_layer_bias"],
        w["attn_c_q_weight"], w["attn_c_q_bias"], w["attn_c_k_weight"],
        w["attn_c_v_weight"], w["attn_c_v_bias"], w["attn_c_proj_weight"], w["attn_c_proj_bias"],
        w["out_proj_weight"], w["out_proj_bias"], k, v, norms, wf, bf, gram, vectors, R,
        PERMUTE=resident, num_warps=4, num_stages=4,
    )
    q = halves(12, Mp, 64)
    lib.run_query(queries, w["query_in_in_layer_weight"], w["query_in_in_layer_bias"], wf, bf, q, M, Mp, sms)
    y = halves(12, Mp, 64)
    if resident:
        lib.run_attend(q, k, v, norms, y, batch, Q, Mp, sms)
    else:
        tiles = (Q + 63) // 64
        general_attention[(tiles * batch, 12)](q, k, v, y, Q, L, Mp, tiles, num_warps=4, num_stages=2)
    out = halves(batch, Q, 1)
    lib.run_tail(y, gram, vectors, out, M, Mp, sms)
    return out
