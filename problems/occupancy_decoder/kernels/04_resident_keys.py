"""The folded decoder in four launches, with a head's keys in shared memory and a softmax that can skip its maximum.

Layout: the attention's output y overwrites q, of [12 heads, padded, 64]. `padded` rounds up the M = batch * Q queries.
The three CUDA kernels are persistent: TMA fills rings in shared memory, and a warpgroup multiplies 64 queries by wgmma.
- `prepare` (Triton) does all the work on weights and latents: K, V, the folded layer and the tail's quadratic form.
- `query_kernel` makes the hidden layer in registers, a step ahead of the product with the folded layer.
- `attend_kernel` gives a block one head, and three warpgroups use the tensor cores in turn. A warp keeps a running
  maximum only if |q| |k| fails to prove that every weight is a normal float16.
- `tail_kernel` never applies c_proj. With W and b its centred weight and bias, LayerNorm needs only |Wy + b|^2, a
  quadratic form in y, and one block triangle of W'W is enough. out_proj is a dot product with y.

Shapes: `attend_kernel` takes exactly 1,024 latents, with any batch and any number of queries. Any other number of
latents goes to `general_attention`, a plain online softmax in Triton. The other three launches serve every shape.

Limit attacked: the softmax, which keeps the tensor cores waiting. The keys carry the scale, so under the bound a score
goes straight into its exponential, and a polynomial takes some of the exponentials off the special function units.
A model wrote this kernel in step 2 of logs/h100-1d-occupancy-decoder.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from warplog_cuda import build

NPOLY = 2  # of every 16 exponentials, how many are computed by a polynomial
TUNE = {"NPOLY": [2, 0, 4]}


def wgmma(name: str, n: int, a_in_registers: bool = True, b_transposed: bool = False) -> str:
    """A device function for d[64, n] (+)= a[64, 16] b[16, n].

    An operand in shared memory is the low word of a descriptor and an offset to it. The high word is a constant, which
    selects the 128-byte swizzle.
    """
    count = n // 2
    d = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    b, b_offset, accumulate, *rest = (f"%{count + i}" for i in range(7))
    text = "{ .reg .pred p; .reg .b32 dl, dh, el; .reg .b64 da, db; mov.b32 dh, 0x40000040; "
    text += f"setp.ne.b32 p, {accumulate}, 0; add.u32 dl, {b}, {b_offset}; mov.b64 db, {{dl, dh}}; "
    if a_in_registers:
        a_parameters, a_inputs = "const uint32_t* a", '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
        a, flags = "{" + ", ".join(rest) + "}", "1, 1"
    else:
        a_parameters, a_inputs = "uint32_t a, int a_offset", '"r"(a), "r"(a_offset)'
        a, flags = "da", "1, 1, 0"
        text += f"add.u32 el, {rest[0]}, {rest[1]}; mov.b64 da, {{el, dh}}; "
    text += f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{d}}}, {a}, db, p, {flags}, {int(b_transposed)}; }}"
    return f"""DEVICE void {name}(float (&d)[{count}], {a_parameters}, uint32_t b, int b_offset, int accumulate) {{
    asm volatile("{text}"
        : {outputs}
        : "r"(b), "r"(b_offset), "r"(accumulate), {a_inputs});
}}
"""


PRODUCTS = (
    "#include <cuda_fp16.h>\n#define DEVICE __device__ __forceinline__\n"
    + wgmma("product_64", 64)
    + wgmma("product_64_shared", 64, a_in_registers=False)
    + wgmma("value_product", 64, b_transposed=True)
    + wgmma("score_product", 128, a_in_registers=False)
    + wgmma("product_256", 256)
)

COMMON = r"""
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// A float16 matrix that TMA moves in boxes of box_rows x 64, with the 128-byte swizzle.
static CUtensorMap tile_map(void* base, uint64_t rows, uint64_t columns, uint32_t box_rows) {
    CUtensorMap map;
    cuuint64_t sizes[] = {columns, rows}, strides[] = {columns * 2};
    cuuint32_t box[] = {64, box_rows}, steps[] = {1, 1};
    cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, base, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return map;
}

// A slot of a ring has two barriers: "full" counts the bytes that land, and "empty" the warps that are done with them.
DEVICE void barrier_init(uint32_t bar, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(arrivals) : "memory");
}
DEVICE void proxy_fence() { asm volatile("fence.proxy.async;" ::: "memory"); }
DEVICE void shared_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void barrier_expect(uint32_t bar, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEVICE void barrier_release(uint32_t bar, int lane) {  // lane 0 arrives
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
        ::"r"(bar), "r"(lane) : "memory");
}
DEVICE void barrier_wait(uint32_t bar, int parity) {
    asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W; }"
        ::"r"(bar), "r"(parity) : "memory");
}
DEVICE void tma_load(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];"
        ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(bar) : "memory");
}
DEVICE void tma_store(const CUtensorMap* map, int column, int row, uint32_t from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        ::"l"(map), "r"(column), "r"(row), "r"(from) : "memory");
}

// The low word of a descriptor; offsets to it are in units of 16 bytes.
DEVICE uint32_t descriptor(uint32_t address) { return ((address & 0x3FFFF) >> 4) | 0x10000; }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
template <int n> DEVICE void pin(float (&d)[n]) {  // keeps the compiler from moving uses of d across this point
    UNROLL for (int i = 0; i < n; i++) asm volatile("" : "+f"(d[i])::"memory");
}
template <int n> DEVICE void pin(uint32_t (&d)[n]) {
    UNROLL for (int i = 0; i < n; i++) asm volatile("" : "+r"(d[i])::"memory");
}
// Named barriers, by which one warpgroup lets another go on.
DEVICE void await_turn(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEVICE void pass_turn(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

DEVICE uint32_t pack2(float low, float high) {
    uint32_t r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}
DEVICE float2 unpack2(uint32_t v) {
    float2 r;
    asm("{ .reg .b16 ha, hb; mov.b32 {ha, hb}, %2; cvt.f32.f16 %0, ha; cvt.f32.f16 %1, hb; }"
        : "=f"(r.x), "=f"(r.y) : "r"(v));
    return r;
}
DEVICE uint32_t fma_h2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t r;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
    return r;
}
DEVICE float ex2(float x) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}
DEVICE float row_sum(float v) {  // a row of an accumulator lies in four adjacent lanes
    v += __shfl_xor_sync(0xffffffffu, v, 1);
    v += __shfl_xor_sync(0xffffffffu, v, 2);
    return v;
}
DEVICE float row_max(float v) {
    v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, 1));
    v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, 2));
    return v;
}

// A lane's place in a swizzled 16-row tile, for the first step of 16 columns; step k is this ^ (32 * k).
DEVICE uint32_t lane_offset(int lane) { return (lane & 15) * 128 + (((lane >> 4) ^ (lane & 7)) << 4); }
// A warp's 16 x 64 tile, as the left operands of four products.
DEVICE void load_fragments(uint32_t (&a)[16], uint32_t address) {
    UNROLL for (int k = 0; k < 4; k++)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(a[4 * k]), "=r"(a[4 * k + 1]), "=r"(a[4 * k + 2]), "=r"(a[4 * k + 3])
            : "r"(address ^ (uint32_t)(32 * k)) : "memory");
}
"""

QUERY = r"""
// Shared memory: a ring of four 256 x 64 tiles of the folded weight, then q on its way out, the first layer, the folded
// bias and the barriers.
constexpr int Q_STAGE = 131072, Q_FIRST = 196608, Q_BIAS = 221184, Q_BARS = 224256, Q_BYTES = 225408;

DEVICE void fetch_points(uint32_t (&fetched)[4], const unsigned short* points, int row, int M, int t) {
    UNROLL for (int i = 0; i < 2; i++) {
        const unsigned short* p = points + 3L * min(row + 8 * i, M - 1);
        asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(fetched[2 * i]) : "l"(p + (t == 1 ? 2 : 0)) : "memory");
        asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(fetched[2 * i + 1]) : "l"(p + 1) : "memory");
    }
}
// Columns 0..3 are (x, y, z, 1) / 2. The other columns meet zero weights.
DEVICE void point_operand(uint32_t (&a)[4], uint32_t (&fetched)[4], int t) {
    pin(fetched);
    UNROLL for (int i = 0; i < 2; i++) {
        uint32_t raw = (fetched[2 * i] & 0xFFFFu) | ((t == 1 ? 0x3C00u : fetched[2 * i + 1]) << 16);
        a[i] = fma_h2(raw, 0x38003800u, 0u);
        a[2 + i] = raw;
    }
    pin(a);
}
DEVICE void silu_of_halved(float (&u)[32]) {  // silu(2u) = u + u tanh(u)
    UNROLL for (int i = 0; i < 32; i++) {
        float th;
        asm("tanh.approx.f32 %0, %1;" : "=f"(th) : "f"(u[i]));
        u[i] = fmaf(u[i], th, u[i]);
    }
}

// An item is 128 queries by 256 columns of q.
__global__ void __launch_bounds__(384, 1) query_kernel(const __grid_constant__ CUtensorMap weight_map,
        const __grid_constant__ CUtensorMap q_map, const unsigned short* points, const unsigned short* w_in,
        const unsigned short* b_in, const float* bias, int M, int padded, int items) {
    extern __shared__ __align__(1024) unsigned char smem_raw[];
    const uint32_t raw = (uint32_t)__cvta_generic_to_shared(smem_raw);
    const uint32_t base = (raw + 1023) & ~1023u;
    unsigned char* shared = smem_raw + (base - raw);
    const uint32_t full = base + Q_BARS, empty = full + 32;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    if (tid == 0) {
        for (int s = 0; s < 4; s++) {
            barrier_init(full + 8 * s, 1);
            barrier_init(empty + 8 * s, 8);
        }
    }
    // The first layer as a swizzled right operand: a unit is its three weights, its bias and twelve zeros.
    UNROLL for (int i = 0; i < 2; i++) {
        const int n = tid + 384 * i, step = n >> 6, r = n & 63;
        uint4 v;
        v.x = (uint32_t)w_in[3 * n] | ((uint32_t)w_in[3 * n + 1] << 16);
        v.y = (uint32_t)w_in[3 * n + 2] | ((uint32_t)b_in[n] << 16);
        v.z = 0;
        v.w = 0;
        unsigned char* row = shared + Q_FIRST + (step >> 2) * 8192 + r * 128;
        *(uint4*)(row + (((2 * (step & 3)) ^ (r & 7)) << 4)) = v;
        *(uint4*)(row + (((2 * (step & 3) + 1) ^ (r & 7)) << 4)) = make_uint4(0, 0, 0, 0);
        ((float*)(shared + Q_BIAS))[n] = bias[n];
    }
    proxy_fence();
    __syncthreads();
    const int first_item = blockIdx.x, item_stride = gridDim.x;

    if (warp >= 8) {  // the producer
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (tid == 256) {
            int i = 0;
            for (int item = first_item; item < items; item += item_stride) {
                const int third = item % 3;
                NO_UNROLL for (int step = 0; step < 12; step++, i++) {
                    const int s = i & 3;
                    barrier_wait(empty + 8 * s, ((i >> 2) & 1) ^ 1);
                    barrier_expect(full + 8 * s, 32768);
                    tma_load(base + s * 32768, &weight_map, step * 64, third * 256, full + 8 * s);
                }
            }
            // Stay until the consumers have released every slot.
            NO_UNROLL for (int n = 0; n < 4; n++, i++) barrier_wait(empty + 8 * (i & 3), ((i >> 2) & 1) ^ 1);
        }
    } else {  // two consumer warpgroups, which use the tensor cores in turn
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        const int group = warp >> 2, t = lane & 3;
        const int mine = 1 + group, other = 2 - group;
        const int local = warp * 16 + (lane >> 2);
        const uint32_t weight_desc = descriptor(base), first_desc = descriptor(base + Q_FIRST);
        const uint32_t stage = base + Q_STAGE + warp * 8192;
        const uint32_t place = stage + lane_offset(lane);
        if (group == 1) pass_turn(1);
        uint32_t fetched[4], point[4], hidden[16];
        fetch_points(fetched, points, first_item / 3 * 128 + local, M, t);
        point_operand(point, fetched, t);
        {
            float u[32];
            pin(u);
            begin_products();
            product_64(u, point, first_desc, 0, 0);
            commit_products();
            await_products<0>();
            pin(u);
            silu_of_halved(u);
            UNROLL for (int i = 0; i < 16; i++) hidden[i] = pack2(u[2 * i], u[2 * i + 1]);
        }
        int lap = 0;
        NO_UNROLL for (int item = first_item; item < items; item += item_stride, lap ^= 1) {
            fetch_points(fetched, points, (item + item_stride) / 3 * 128 + local, M, t);
            float acc[128];
            pin(acc);
            // A step multiplies 64 hidden units by the folded weight, and makes the next 64 meanwhile.
            UNROLL for (int step = 0; step < 12; step++) {
                const int s = step & 3, next = (step + 1) % 12;
                if (step == 11) point_operand(point, fetched, t);
                float u[32];
                pin(u);
                pin(hidden);
                barrier_wait(full + 8 * s, lap ^ ((step >> 2) & 1));
                await_turn(mine);
                begin_products();
                product_64(u, point, first_desc, (next >> 2) * 512 + (next & 3) * 2, 0);
                commit_products();
                begin_products();
                UNROLL for (int k = 0; k < 4; k++)
                    product_256(acc, &hidden[4 * k], weight_desc, s * 2048 + 2 * k, (step | k) != 0);
                commit_products();
                pass_turn(other);
                await_products<1>();
                pin(u);
                silu_of_halved(u);
                pin(u);
                await_products<0>();
                pin(u);
                barrier_release(empty + 8 * s, lane);
                UNROLL for (int i = 0; i < 16; i++) hidden[i] = pack2(u[2 * i], u[2 * i + 1]);
            }
            pin(hidden);
            pin(acc);
            // Add the bias, and send the warp's 16 rows of four heads out through shared memory.
            const int tile = item / 3, third = item % 3;
            if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
            __syncwarp();
            const float2* bp = (const float2*)(shared + Q_BIAS) + third * 128 + t;
            UNROLL for (int box = 0; box < 4; box++) {
                float2 b[8];
                UNROLL for (int i = 0; i < 8; i++) b[i] = bp[box * 32 + 4 * i];
                UNROLL for (int k = 0; k < 4; k++) {
                    const int j = 8 * (4 * box + k);
                    const float2 ba = b[2 * k], bb = b[2 * k + 1];
                    const uint32_t r0 = pack2(acc[j] + ba.x, acc[j + 1] + ba.y);
                    const uint32_t r1 = pack2(acc[j + 2] + ba.x, acc[j + 3] + ba.y);
                    const uint32_t r2 = pack2(acc[j + 4] + bb.x, acc[j + 5] + bb.y);
                    const uint32_t r3 = pack2(acc[j + 6] + bb.x, acc[j + 7] + bb.y);
                    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                        ::"r"((place ^ (uint32_t)(32 * k)) + box * 2048), "r"(r0), "r"(r1), "r"(r2), "r"(r3)
                        : "memory");
                }
            }
            shared_fence();
            __syncwarp();
            if (lane == 0) {
                UNROLL for (int box = 0; box < 4; box++)
                    tma_store(&q_map, 0, (third * 4 + box) * padded + tile * 128 + warp * 16, stage + box * 2048);
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
            }
            __syncwarp();
        }
        if (group == 0) await_turn(1);
        if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
}

extern "C" void run_query(void* points, void* w_in, void* b_in, void* folded, void* folded_bias, void* q, int M,
        int padded, int sms, cudaStream_t stream) {
    cudaFuncSetAttribute(query_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Q_BYTES);
    const int items = padded / 128 * 3;
    const int blocks = items < sms ? items : sms;
    CUtensorMap weight_map = tile_map(folded, 768, 768, 256), q_map = tile_map(q, 12ull * padded, 64, 16);
    query_kernel<<<blocks, 384, Q_BYTES, stream>>>(weight_map, q_map, (const unsigned short*)points,
        (const unsigned short*)w_in, (const unsigned short*)b_in, (const float*)folded_bias, M, padded, items);
}
"""

ATTEND = r"""
// Shared memory: the head's 1,024 keys, then a ring of three tiles of 128 values, two tiles of q and the barriers.
constexpr int A_V = 131072, A_Q = 180224, A_BARS = 229376, A_BYTES = 230528;
constexpr int A_ROWS = 192;  // queries in a tile: 64 for each consumer warpgroup

DEVICE constexpr bool by_polynomial(int i) { return ((i % 16) * NPOLY) % 16 < NPOLY; }

// 2^x with no special function unit. Adding 1.5 * 2^23 rounds x to an integer, which is shifted into the exponent, and
// a cubic covers the fraction.
DEVICE float ex2_polynomial(float x) {
    const float t = __fadd_rn(x, 12582912.0f);
    const float f = __fsub_rn(x, __fsub_rn(t, 12582912.0f));
    float p = fmaf(0.0551716691f, f, 0.2426111219f);
    p = fmaf(p, f, 0.6932609862f);
    p = fmaf(p, f, 0.9999280740f);
    return __uint_as_float(__float_as_uint(p) + (__float_as_uint(t) << 23));
}

// Turns 128 scores a row, s, into float16 weights, p. A thread has two rows, with outputs o, sums of weights l and,
// if online, running maxima m. FIRST starts a new tile of queries.
template <bool FIRST>
DEVICE void softmax_step(float (&s)[64], uint32_t (&p)[32], float (&o)[32], float (&l)[2], float (&m)[2],
        bool online) {
    if (online) {
        float a = FIRST ? s[0] : m[0], b = FIRST ? s[2] : m[1];
        UNROLL for (int i = 0; i < 16; i++) {
            a = fmaxf(a, fmaxf(s[4 * i], s[4 * i + 1]));
            b = fmaxf(b, fmaxf(s[4 * i + 2], s[4 * i + 3]));
        }
        a = row_max(a);
        b = row_max(b);
        if (!FIRST) {
            const float ca = ex2(m[0] - a), cb = ex2(m[1] - b);
            l[0] *= ca;
            l[1] *= cb;
            UNROLL for (int i = 0; i < 32; i++) o[i] *= (i & 2) ? cb : ca;
        }
        m[0] = a;
        m[1] = b;
        UNROLL for (int i = 0; i < 64; i++) {
            s[i] -= (i & 2) ? b : a;
            if (by_polynomial(i)) s[i] = fmaxf(s[i], -100.0f);  // or its exponent would wrap
        }
    }
    UNROLL for (int i = 0; i < 32; i++) {
        const float e0 = by_polynomial(2 * i) ? ex2_polynomial(s[2 * i]) : ex2(s[2 * i]);
        const float e1 = by_polynomial(2 * i + 1) ? ex2_polynomial(s[2 * i + 1]) : ex2(s[2 * i + 1]);
        if (FIRST && i < 2) l[i & 1] = e0 + e1;
        else l[i & 1] += e0 + e1;
        p[i] = pack2(e0, e1);
    }
    pin(p);
    pin(l);
}

// True if some row of this warp may have a score outside +-14, in the exponent of two.
DEVICE bool needs_maximum(uint32_t (&q)[16], float limit) {
    uint32_t a = 0, b = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        a = fma_h2(q[2 * i], q[2 * i], a);
        b = fma_h2(q[2 * i + 1], q[2 * i + 1], b);
    }
    const float2 fa = unpack2(a), fb = unpack2(b);
    const float bound = row_sum(fmaxf(fa.x + fa.y, fb.x + fb.y));
    return __any_sync(0xffffffffu, !(bound <= limit)) != 0;
}

DEVICE void issue_scores(float (&s)[64], uint32_t q_desc, uint32_t k_desc) {
    begin_products();
    UNROLL for (int k = 0; k < 4; k++) score_product(s, q_desc, 2 * k, k_desc, 2 * k, k != 0);
    commit_products();
}

// One turn: the scores of the next keys, and the present weights times their values.
DEVICE void both_products(float (&s)[64], float (&o)[32], uint32_t (&p)[32], uint32_t q_desc, uint32_t k_desc,
        uint32_t v_desc, int accumulate, int mine, int next) {
    pin(s);
    pin(o);
    await_turn(mine);
    issue_scores(s, q_desc, k_desc);
    pass_turn(next);
    begin_products();
    UNROLL for (int k = 0; k < 8; k++) value_product(o, &p[4 * k], v_desc, 128 * k, k == 0 ? accumulate : 1);
    commit_products();
    await_products<0>();
    pin(s);
    pin(o);
}

// `parts` blocks share a head of a batch, and deal its tiles of queries among themselves.
__global__ void __launch_bounds__(512, 1) attend_kernel(const __grid_constant__ CUtensorMap q_map,
        const __grid_constant__ CUtensorMap k_map, const __grid_constant__ CUtensorMap v_map,
        const float* norms, __half* y, int Q, int padded, int tiles, int parts) {
    extern __shared__ __align__(1024) unsigned char smem_raw[];
    const uint32_t base = ((uint32_t)__cvta_generic_to_shared(smem_raw) + 1023) & ~1023u;
    const uint32_t k_full = base + A_BARS, v_full = k_full + 8, v_empty = k_full + 32;
    const uint32_t q_full = k_full + 56, q_empty = k_full + 72;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    const int head = blockIdx.x % 12, rest = blockIdx.x / 12;
    const int b = rest / parts, part = rest - b * parts;
    const int count = (tiles - part + parts - 1) / parts;
    const int origin = head * padded + b * Q;
    if (tid == 0) {
        barrier_init(k_full, 1);
        for (int s = 0; s < 3; s++) {
            barrier_init(v_full + 8 * s, 1);
            barrier_init(v_empty + 8 * s, 12);
        }
        for (int s = 0; s < 2; s++) {
            barrier_init(q_full + 8 * s, 1);
            barrier_init(q_empty + 8 * s, 12);
        }
        proxy_fence();
    }
    __syncthreads();

    if (warp >= 12) {  // the producers: one thread for K and V, one for q
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (tid == 384) {
            barrier_expect(k_full, 131072);
            NO_UNROLL for (int j = 0; j < 8; j++)
                tma_load(base + j * 16384, &k_map, head * 64, b * 1024 + j * 128, k_full);
            int s = 0, lap = 1;
            NO_UNROLL for (int i = 0; i < count * 8; i++) {
                barrier_wait(v_empty + 8 * s, lap);
                barrier_expect(v_full + 8 * s, 16384);
                tma_load(base + A_V + s * 16384, &v_map, head * 64, b * 1024 + (i & 7) * 128, v_full + 8 * s);
                if (++s == 3) { s = 0; lap ^= 1; }
            }
        } else if (tid == 416) {
            NO_UNROLL for (int i = 0; i <= count; i++) {  // the last tile twice: the pipeline runs one step ahead
                const int s = i & 1;
                barrier_wait(q_empty + 8 * s, ((i >> 1) & 1) ^ 1);
                barrier_expect(q_full + 8 * s, 24576);
                tma_load(base + A_Q + s * 24576, &q_map, 0, origin + (part + min(i, count - 1) * parts) * A_ROWS,
                    q_full + 8 * s);
            }
        }
    } else {  // three consumer warpgroups
        asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        const int group = warp >> 2;
        const int mine = 1 + group, next = group == 2 ? 1 : 2 + group;
        if (group == 2) pass_turn(1);
        // A score squared is at most |q|^2 |k|^2. While |q|^2 <= limit, that is under 190, a little short of 14^2.
        float largest = norms[(b * 16 + (lane & 15)) * 12 + head];
        UNROLL for (int d = 1; d < 16; d *= 2) largest = fmaxf(largest, __shfl_xor_sync(0xffffffffu, largest, d));
        const float limit = __fdividef(190.0f, largest + 1e-20f) - 1e-5f;
        const uint32_t k_desc = descriptor(base);
        uint32_t q_desc = k_desc + (A_Q >> 4) + group * 512;
        float o[32], l[2] = {0.0f, 0.0f}, m[2] = {0.0f, 0.0f};
        uint32_t p[32], q[16];
        UNROLL for (int i = 0; i < 32; i++) o[i] = 0.0f;

        barrier_wait(q_full, 0);
        load_fragments(q, base + A_Q + warp * 2048 + lane_offset(lane));
        bool online = needs_maximum(q, limit);
        barrier_wait(k_full, 0);
        {
            float s[64];
            pin(s);
            issue_scores(s, q_desc, k_desc);
            await_products<0>();
            pin(s);
            softmax_step<true>(s, p, o, l, m, online);
        }
        int slot = 0, lap = 0;
        NO_UNROLL for (int i = 0; i < count; i++) {
            NO_UNROLL for (int j = 1; j < 8; j++) {
                float s[64];
                barrier_wait(v_full + 8 * slot, lap);
                both_products(s, o, p, q_desc, k_desc + j * 1024, k_desc + (A_V >> 4) + slot * 1024, j > 1,
                    mine, next);
                barrier_release(v_empty + 8 * slot, lane);
                if (++slot == 3) { slot = 0; lap ^= 1; }
                softmax_step<false>(s, p, o, l, m, online);
            }
            // The tile's last values share a turn with the next tile's first scores.
            barrier_release(q_empty + 8 * (i & 1), lane);
            const int q_slot = (i + 1) & 1;
            barrier_wait(q_full + 8 * q_slot, ((i + 1) >> 1) & 1);
            load_fragments(q, base + A_Q + q_slot * 24576 + warp * 2048 + lane_offset(lane));
            online = needs_maximum(q, limit);
            q_desc = k_desc + (A_Q >> 4) + q_slot * 1536 + group * 512;

            float s[64];
            barrier_wait(v_full + 8 * slot, lap);
            both_products(s, o, p, q_desc, k_desc, k_desc + (A_V >> 4) + slot * 1024, 1, mine, next);
            barrier_release(v_empty + 8 * slot, lane);
            if (++slot == 3) { slot = 0; lap ^= 1; }

            // V's columns are permuted so that a thread owns runs of eight outputs.
            const int row = (part + i * parts) * A_ROWS + warp * 16 + (lane >> 2);
            __half* to = y + (long)(origin + row) * 64 + (lane & 3) * 8;
            float inverse[2];
            inverse[0] = __fdividef(1.0f, row_sum(l[0]));
            inverse[1] = __fdividef(1.0f, row_sum(l[1]));
            UNROLL for (int r = 0; r < 2; r++) {
                UNROLL for (int c = 0; c < 2; c++) {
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
        if (group == 0) await_turn(1);
    }
}

extern "C" void run_attend(void* q, void* k, void* v, void* norms, void* y, int batch, int Q, int padded, int sms,
        cudaStream_t stream) {
    cudaFuncSetAttribute(attend_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, A_BYTES);
    const int tiles = (Q + A_ROWS - 1) / A_ROWS;
    int parts = sms / (12 * batch);
    if (parts < 1) parts = 1;
    if (parts > tiles) parts = tiles;
    CUtensorMap q_map = tile_map(q, 12ull * padded, 64, A_ROWS);
    CUtensorMap k_map = tile_map(k, 1024ull * batch, 768, 128), v_map = tile_map(v, 1024ull * batch, 768, 128);
    attend_kernel<<<12 * parts * batch, 512, A_BYTES, stream>>>(q_map, k_map, v_map, (const float*)norms, (__half*)y,
        Q, padded, tiles, parts);
}
"""

TAIL = r"""
constexpr int HELD = 9;  // heads of y kept in registers; the others stay in shared memory to the tile's end
// Shared memory: a ring of six heads of y, then one of thirteen 64 x 64 blocks of the Gram matrix G, the vectors of
// `tail_vectors` and the barriers.
constexpr int T_G = 98304, T_VEC = 204800, T_BARS = 210944, T_BYTES = 212480;
constexpr int T_GFULL = T_BARS, T_GEMPTY = T_BARS + 104, T_YFULL = T_BARS + 208, T_YEMPTY = T_BARS + 256;

// Multiplies heads 0..C of y, in a, by their blocks of G, adds head C's terms to the sums, and goes on to head C + 1.
// For a thread's two rows, sums[0..1] are out_proj's dot product and sums[2..3] the quadratic form.
// A tile is 6 laps of the Gram ring and 2 of the y ring, so slots and parities are constants.
template <int C>
DEVICE void tail_column(uint32_t (&a)[12][16], float (&sums)[4], uint32_t base, uint32_t desc, uint32_t y_desc,
        uint32_t place, const float4* vec, int lane, bool leader) {
    constexpr int slot = C % 6, first = C * (C + 1) / 2;
    barrier_wait(base + T_YFULL + 8 * slot, C / 6);
    asm volatile("" : "+r"(place));
    if constexpr (C < HELD) {
        load_fragments(a[C], place + slot * 16384);
        pin(a[C]);
    }
    float acc[32];
    pin(acc);
    UNROLL for (int head = 0; head <= C; head++) {
        const int index = first + head, s = index % 13;
        barrier_wait(base + T_GFULL + 8 * s, (index / 13) & 1);
        begin_products();
        UNROLL for (int k = 0; k < 4; k++) {
            if (head < HELD) product_64(acc, &a[head][4 * k], desc, (T_G >> 4) + s * 512 + 2 * k, (head | k) != 0);
            else product_64_shared(acc, y_desc, (head % 6) * 1024 + 2 * k, desc, (T_G >> 4) + s * 512 + 2 * k, 1);
        }
        commit_products();
        if (head > 0) {
            await_products<1>();
            barrier_release(base + T_GEMPTY + 8 * ((index + 12) % 13), lane);
        }
    }
    await_products<0>();
    pin(acc);
    barrier_release(base + T_GEMPTY + 8 * ((first + C) % 13), lane);
    if constexpr (C >= HELD) load_fragments(a[C], place + slot * 16384);
    pin(a[C]);
    UNROLL for (int j = 0; j < 8; j++) {
        const float4 w = vec[32 * C + 4 * j];
        UNROLL for (int r = 0; r < 2; r++) {
            const float2 v = unpack2(a[C][2 * j + r]);
            sums[r] = fmaf(v.x, w.x, sums[r]);
            sums[r] = fmaf(v.y, w.y, sums[r]);
            sums[2 + r] = fmaf(v.x, acc[4 * j + 2 * r] + w.z, sums[2 + r]);
            sums[2 + r] = fmaf(v.y, acc[4 * j + 2 * r + 1] + w.w, sums[2 + r]);
        }
    }
    pin(sums);
    __syncwarp();
    if constexpr (C < HELD) barrier_release(base + T_YEMPTY + 8 * slot, lane);
    if constexpr (C == 11) {
        UNROLL for (int c = HELD; c < 12; c++) barrier_release(base + T_YEMPTY + 8 * (c % 6), lane);
    }
    if constexpr (C == 0) {
        if (leader) pass_turn(1);  // the second group runs one epilogue behind
    }
    if constexpr (C < 11) tail_column<C + 1>(a, sums, base, desc, y_desc, place, vec, lane, leader);
}

__global__ void __launch_bounds__(384, 1) tail_kernel(const __grid_constant__ CUtensorMap y_map,
        const __grid_constant__ CUtensorMap gram_map, const float* vectors, __half* out, int M, int padded,
        int tiles) {
    extern __shared__ __align__(1024) unsigned char smem_raw[];
    const uint32_t raw = (uint32_t)__cvta_generic_to_shared(smem_raw);
    const uint32_t base = (raw + 1023) & ~1023u;
    unsigned char* shared = smem_raw + (base - raw);
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
    if (tid == 0) {
        for (int s = 0; s < 13; s++) {
            barrier_init(base + T_GFULL + 8 * s, 1);
            barrier_init(base + T_GEMPTY + 8 * s, 8);
        }
        for (int s = 0; s < 6; s++) {
            barrier_init(base + T_YFULL + 8 * s, 1);
            barrier_init(base + T_YEMPTY + 8 * s, 8);
        }
        proxy_fence();
    }
    ((float4*)(shared + T_VEC))[tid] = ((const float4*)vectors)[tid];
    __syncthreads();
    const int start = tiles - 1 - (int)blockIdx.x, stride = gridDim.x;

    if (warp >= 8) {  // the producers: one thread for the Gram matrix, one for y
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (tid == 256) {
            int s = 0, lap = 1;
            NO_UNROLL for (int tile = start; tile >= 0; tile -= stride) {
                NO_UNROLL for (int c = 0; c < 768; c += 64) {
                    NO_UNROLL for (int k = 0; k <= c; k += 64) {
                        barrier_wait(base + T_GEMPTY + 8 * s, lap);
                        barrier_expect(base + T_GFULL + 8 * s, 8192);
                        tma_load(base + T_G + s * 8192, &gram_map, k, c, base + T_GFULL + 8 * s);
                        if (++s == 13) { s = 0; lap ^= 1; }
                    }
                }
            }
            // Stay until the consumers have released every slot. Whole laps are done, so s is 0.
            NO_UNROLL for (int n = 0; n < 13; n++) barrier_wait(base + T_GEMPTY + 8 * n, lap);
        } else if (tid == 288) {
            int s = 0, lap = 1;
            NO_UNROLL for (int tile = start; tile >= 0; tile -= stride) {
                NO_UNROLL for (int c = 0; c < 12; c++) {
                    barrier_wait(base + T_YEMPTY + 8 * s, lap);
                    barrier_expect(base + T_YFULL + 8 * s, 16384);
                    tma_load(base + s * 16384, &y_map, 0, c * padded + tile * 128, base + T_YFULL + 8 * s);
                    if (++s == 6) { s = 0; lap ^= 1; }
                }
            }
        }
    } else {  // two consumer warpgroups, for a tile of 128 queries
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        const uint32_t desc = descriptor(base), y_desc = desc + (warp >> 2) * 512;
        const uint32_t place = base + warp * 2048 + lane_offset(lane);
        const float4* vec = (const float4*)(shared + T_VEC) + (lane & 3);
        const bool leader = warp < 4;
        NO_UNROLL for (int tile = start; tile >= 0; tile -= stride) {
            uint32_t a[12][16];
            float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
            if (!leader) await_turn(1);
            tail_column<0>(a, sums, base, desc, y_desc, place, vec, lane, leader);
            const float dot_constant = vectors[1536], square_constant = vectors[1537], last_bias = vectors[1538];
            UNROLL for (int i = 0; i < 4; i++) sums[i] = row_sum(sums[i]);
            const int t = lane & 3;
            const float dot = (t == 0 ? sums[0] : sums[1]) + dot_constant;
            const float square = (t == 0 ? sums[2] : sums[3]) + square_constant;
            const int row = tile * 128 + warp * 16 + (lane >> 2) + 8 * t;
            const float result = dot * rsqrtf(fmaxf(square, 0.0f) * (1.0f / 768.0f) + 1e-6f) + last_bias;
            if (t < 2 && row < M) out[row] = __float2half_rn(result);
            __syncwarp();
        }
    }
}

extern "C" void run_tail(void* y, void* gram, void* vectors, void* out, int M, int padded, int sms,
        cudaStream_t stream) {
    cudaFuncSetAttribute(tail_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, T_BYTES);
    const int tiles = padded / 128;
    CUtensorMap y_map = tile_map(y, 12ull * padded, 64, 128), gram_map = tile_map(gram, 768, 768, 64);
    tail_kernel<<<(tiles < sms ? tiles : sms), 384, T_BYTES, stream>>>(y_map, gram_map, (const float*)vectors,
        (__half*)out, M, padded, tiles);
}
"""

lib = build(PRODUCTS + COMMON + QUERY + ATTEND + TAIL, NPOLY=NPOLY)


@triton.jit
def gram_tile(w_proj: tl.tensor, gram: tl.tensor, block_row: tl.tensor, block_col: tl.tensor) -> None:
    """A block of G = W'W, for c_proj's centred weight W. One off the diagonal is doubled, for its mirror image."""
    r = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    sum_a = tl.zeros((64, 64), tl.float32)
    sum_b = tl.zeros((64, 64), tl.float32)
    for k0 in range(0, 768, 64):
        a = tl.load(w_proj + (k0 + r)[:, None] * 768 + (block_row * 64 + r)[None, :])
        b = tl.load(w_proj + (k0 + r)[:, None] * 768 + (block_col * 64 + r)[None, :])
        acc = tl.dot(tl.trans(a), b, acc)
        sum_a += a.to(tl.float32)
        sum_b += b.to(tl.float32)
    total_a = tl.sum(sum_a, 0)
    total_b = tl.sum(sum_b, 0)
    g = (acc - total_a[:, None] * total_b[None, :] * (1.0 / 768.0)) * (1.0 + (block_row != block_col).to(tl.float32))
    tl.store(gram + (block_row * 64 + r)[:, None] * 768 + (block_col * 64 + r)[None, :], g.to(tl.float16))


@triton.jit
def fold_tile(w_q: tl.tensor, w_out: tl.tensor, folded: tl.tensor, block_row: tl.tensor, block_col: tl.tensor) -> None:
    """A block of the folded layer, c_q's weight times out_layer's."""
    r = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for k0 in range(0, 768, 64):
        a = tl.load(w_q + (block_row * 64 + r)[:, None] * 768 + (k0 + r)[None, :])
        b = tl.load(w_out + (k0 + r)[:, None] * 768 + (block_col * 64 + r)[None, :])
        acc = tl.dot(a, b, acc)
    tl.store(folded + (block_row * 64 + r)[:, None] * 768 + (block_col * 64 + r)[None, :], acc.to(tl.float16))


@triton.jit
def tail_vectors(
    w_proj: tl.tensor, b_proj: tl.tensor, w_last: tl.tensor, b_last: tl.tensor, vectors: tl.tensor, index: tl.tensor
) -> None:
    """Sixteen columns of the tail's linear terms: u = W'w for out_proj's weight w, and g = W'b for the centred bias.

    A pair of columns is one float4, (u, u, 2g, 2g). Three constants follow the last: w'b, b'b and out_proj's bias.
    """
    every = tl.arange(0, 1024)
    inside = every < 768
    all_w = tl.load(w_last + every, mask=inside, other=0.0).to(tl.float32)
    all_b = tl.load(b_proj + every, mask=inside, other=0.0).to(tl.float32)
    mean_w = tl.sum(all_w, 0) * (1.0 / 768.0)
    mean_b = tl.sum(all_b, 0) * (1.0 / 768.0)
    cols = index * 16 + tl.arange(0, 16)
    r = tl.arange(0, 256)
    u = tl.zeros((16,), tl.float32)
    g = tl.zeros((16,), tl.float32)
    for i in tl.static_range(3):
        w = tl.load(w_proj + (i * 256 + r)[:, None] * 768 + cols[None, :]).to(tl.float32)
        centred_w = tl.load(w_last + i * 256 + r).to(tl.float32) - mean_w
        centred_b = tl.load(b_proj + i * 256 + r).to(tl.float32) - mean_b
        u += tl.sum(w * centred_w[:, None], 0)
        g += tl.sum(w * centred_b[:, None], 0)
    at = (cols // 2) * 4 + cols % 2
    tl.store(vectors + at, u)
    tl.store(vectors + at + 2, 2.0 * g)
    centred = tl.where(inside, all_b - mean_b, 0.0)
    dot_constant = tl.sum(centred * all_w, 0)
    square_constant = tl.sum(centred * centred, 0)
    if index == 0:
        tl.store(vectors + 1536, dot_constant)
        tl.store(vectors + 1537, square_constant)
        tl.store(vectors + 1538, tl.load(b_last).to(tl.float32))


@triton.jit
def fold_bias(w_q: tl.tensor, b_out: tl.tensor, b_q: tl.tensor, folded_bias: tl.tensor, index: tl.tensor) -> None:
    """Eight entries of the folded layer's bias."""
    rows = index * 8 + tl.arange(0, 8)
    r = tl.arange(0, 256)
    acc = tl.zeros((8, 256), tl.float32)
    for i in tl.static_range(3):
        w = tl.load(w_q + rows[:, None] * 768 + (i * 256 + r)[None, :]).to(tl.float32)
        acc += w * tl.load(b_out + i * 256 + r).to(tl.float32)[None, :]
    tl.store(folded_bias + rows, tl.sum(acc, 1) + tl.load(b_q + rows).to(tl.float32))


@triton.jit
def project(latents: tl.tensor, w: tl.tensor, rows: tl.tensor, cols: tl.tensor, latent_rows: tl.tensor) -> tl.tensor:
    r = tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for k0 in range(0, 768, 64):
        a = tl.load(latents + rows[:, None] * 768 + (k0 + r)[None, :], mask=rows[:, None] < latent_rows, other=0.0)
        b = tl.load(w + cols[:, None] * 768 + (k0 + r)[None, :])
        acc = tl.dot(a, tl.trans(b), acc)
    return acc


@triton.jit
def key_tile(
    latents: tl.tensor,
    w_k: tl.tensor,
    k: tl.tensor,
    norms: tl.tensor,
    tile: tl.tensor,
    head: tl.tensor,
    latent_rows: tl.tensor,
) -> None:
    """64 keys of one head, scaled by log2(e) / 8 for a softmax to base 2, and their largest squared norm."""
    # The key bias shifts all of a row's scores alike, so the softmax does not see it.
    r = tl.arange(0, 64)
    rows = tile.to(tl.int64) * 64 + r
    cols = head * 64 + r
    acc = project(latents, w_k, rows, cols, latent_rows) * 0.18033688011112042
    tl.store(k + rows[:, None] * 768 + cols[None, :], acc.to(tl.float16), mask=rows[:, None] < latent_rows)
    tl.store(norms + tile * 12 + head, tl.max(tl.sum(acc * acc, 1), 0))


@triton.jit
def value_tile(
    latents: tl.tensor,
    w_v: tl.tensor,
    b_v: tl.tensor,
    v: tl.tensor,
    tile: tl.tensor,
    head: tl.tensor,
    latent_rows: tl.tensor,
    PERMUTE: tl.constexpr,
) -> None:
    """64 values of one head. PERMUTE orders the columns so that `attend_kernel` can store y 16 bytes at a time."""
    r = tl.arange(0, 64)
    rows = tile.to(tl.int64) * 64 + r
    cols = head * 64 + r
    if PERMUTE:  # noqa: SIM108
        source = head * 64 + (r // 32) * 32 + ((r % 8) // 2) * 8 + ((r // 8) % 4) * 2 + r % 2
    else:
        source = cols
    acc = project(latents, w_v, rows, source, latent_rows) + tl.load(b_v + source).to(tl.float32)[None, :]
    tl.store(v + rows[:, None] * 768 + cols[None, :], acc.to(tl.float16), mask=rows[:, None] < latent_rows)


@triton.jit
def prepare(
    latents: tl.tensor,
    w_out: tl.tensor,
    b_out: tl.tensor,
    w_q: tl.tensor,
    b_q: tl.tensor,
    w_k: tl.tensor,
    w_v: tl.tensor,
    b_v: tl.tensor,
    w_proj: tl.tensor,
    b_proj: tl.tensor,
    w_last: tl.tensor,
    b_last: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    norms: tl.tensor,
    folded: tl.tensor,
    folded_bias: tl.tensor,
    gram: tl.tensor,
    vectors: tl.tensor,
    latent_rows: tl.tensor,
    PERMUTE: tl.constexpr,
) -> None:
    """Many small jobs in one launch. A program's number selects its job."""
    pid = tl.program_id(0)
    if pid < 144:
        if pid % 12 <= pid // 12:
            gram_tile(w_proj, gram, pid // 12, pid % 12)
    elif pid < 288:
        fold_tile(w_q, w_out, folded, (pid - 144) // 12, pid % 12)
    elif pid < 336:
        tail_vectors(w_proj, b_proj, w_last, b_last, vectors, pid - 288)
    elif pid < 432:
        fold_bias(w_q, b_out, b_q, folded_bias, pid - 336)
    elif pid % 24 < 12:
        key_tile(latents, w_k, k, norms, (pid - 432) // 24, pid % 12, latent_rows)
    else:
        value_tile(latents, w_v, b_v, v, (pid - 432) // 24, pid % 12, latent_rows, PERMUTE)


@triton.jit
def general_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    Q: tl.tensor,
    L: tl.tensor,
    padded: tl.tensor,
    tiles: tl.tensor,
) -> None:
    """Attention for any number of latents. A program owns 64 queries of one head."""
    pid = tl.program_id(0)
    h = tl.program_id(1).to(tl.int64)
    b = (pid // tiles).to(tl.int64)
    d = tl.arange(0, 64)
    rows = (pid % tiles) * 64 + d
    at = (h * padded + b * Q + rows)[:, None] * 64 + d[None, :]
    q_tile = tl.load(q + at, mask=rows[:, None] < Q, other=0.0)
    m = tl.full((64,), -1e30, tl.float32)
    total = tl.zeros((64,), tl.float32)
    acc = tl.zeros((64, 64), tl.float32)
    for n0 in range(0, L, 64):
        n = n0 + d
        spot = (b * L + n)[:, None] * 768 + h * 64 + d[None, :]
        k_tile = tl.load(k + spot, mask=n[:, None] < L, other=0.0)
        v_tile = tl.load(v + spot, mask=n[:, None] < L, other=0.0)
        s = tl.dot(q_tile, tl.trans(k_tile))
        s = tl.where(n[None, :] < L, s, -1e30)
        grown = tl.maximum(m, tl.max(s, 1))
        p = tl.exp2(s - grown[:, None])
        c = tl.exp2(m - grown)
        total = total * c + tl.sum(p, 1)
        acc = tl.dot(p.to(tl.float16), v_tile, acc * c[:, None])
        m = grown
    tl.store(y + at, (acc / total[:, None]).to(tl.float16), mask=rows[:, None] < Q)


def custom_kernel(data: Any) -> torch.Tensor:
    queries, latents, w = data
    batch, Q, _ = queries.shape
    L = latents.shape[1]
    device = queries.device
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    M, latent_rows = batch * Q, batch * L
    padded = (M + 255) // 256 * 256  # rows of a head in q and y
    latent_tiles = (latent_rows + 63) // 64
    resident = L == 1024  # the number of keys that attend_kernel holds

    def halves(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float16, device=device)

    def floats(n: int) -> torch.Tensor:
        return torch.empty(n, dtype=torch.float32, device=device)

    k, v, folded, gram = halves(latent_rows, 768), halves(latent_rows, 768), halves(768, 768), halves(768, 768)
    norms, folded_bias, vectors = floats(latent_tiles * 12), floats(768), floats(1544)
    prepare[(432 + 24 * latent_tiles,)](
        latents,
        w["query_in_out_layer_weight"],
        w["query_in_out_layer_bias"],
        w["attn_c_q_weight"],
        w["attn_c_q_bias"],
        w["attn_c_k_weight"],
        w["attn_c_v_weight"],
        w["attn_c_v_bias"],
        w["attn_c_proj_weight"],
        w["attn_c_proj_bias"],
        w["out_proj_weight"],
        w["out_proj_bias"],
        k,
        v,
        norms,
        folded,
        folded_bias,
        gram,
        vectors,
        latent_rows,
        PERMUTE=resident,
        num_warps=4,
        num_stages=4,
    )
    q = halves(12, padded, 64)
    lib.run_query(
        queries, w["query_in_in_layer_weight"], w["query_in_in_layer_bias"], folded, folded_bias, q, M, padded, sms
    )
    y = q  # a block has read a tile of queries before it writes their outputs
    if resident:
        lib.run_attend(q, k, v, norms, y, batch, Q, padded, sms)
    else:
        tiles = (Q + 63) // 64
        general_attention[(tiles * batch, 12)](q, k, v, y, Q, L, padded, tiles, num_warps=4, num_stages=2)
    out = halves(batch, Q, 1)
    lib.run_tail(y, gram, vectors, out, M, padded, sms)
    return out
