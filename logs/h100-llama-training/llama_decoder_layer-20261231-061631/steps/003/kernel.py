"""Llama decoder layer, forward and backward, arranged to cut memory traffic.

Activations are row-major [batch * tokens, features]; q, k, v are [batch, tokens, heads, 64].
The plain products and the attention are at their floor in the libraries. What is attacked
is the elementwise traffic around them:
  * gate and up are one TMA product with SwiGLU in its epilogue;
  * dy @ W_down has the SwiGLU backward in its epilogue: dh is never written, h is rebuilt,
    and dgate / dup replace the saved gate / up unless the graph is retained;
  * each RMSNorm is one pass with its residual add; its backward also sums the incoming
    gradients, forms the weight's partial sums and rebuilds the normalised input;
  * RoPE is one pass that also splits (forward) or packs (backward) q, k and v.
Elementwise steps that feed the attention round as the reference does.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

HEAD = 64
SCALE = 0.125
NORM_PROGRAMS = 512


# ---------------------------------------------------------------- RMSNorm


@triton.jit
def _norm_fwd(X, A, W, Y, R, OUT, D: tl.constexpr, ADD: tl.constexpr):
    # With ADD, the sum X + A replaces A, is copied to OUT, and is what gets normalised.
    row = tl.program_id(0)
    cols = tl.arange(0, D)
    off = row * D + cols
    x = tl.load(X + off).to(tl.float32)
    w = tl.load(W + cols).to(tl.float32)
    if ADD:
        total = (x + tl.load(A + off).to(tl.float32)).to(Y.dtype.element_ty)
        tl.store(A + off, total)
        tl.store(OUT + off, total)
        x = total.to(tl.float32)
    r = tl.rsqrt(tl.sum(x * x, axis=0) * (1.0 / D) + 1e-5)
    unit = (x * r).to(Y.dtype.element_ty).to(tl.float32)
    tl.store(Y + off, (w * unit).to(Y.dtype.element_ty))
    tl.store(R + row, r)


@triton.jit
def _norm_bwd(DA, DB, X, W, R, DRES, DX, Y, PART, rows, programs, D: tl.constexpr, TWO: tl.constexpr):
    pid = tl.program_id(0)
    cols = tl.arange(0, D)
    w = tl.load(W + cols).to(tl.float32)
    dw = tl.zeros((D,), dtype=tl.float32)
    for row in range(pid, rows, programs):
        off = row * D + cols
        dn = tl.load(DA + off).to(tl.float32)
        x = tl.load(X + off).to(tl.float32)
        res = tl.load(DRES + off).to(tl.float32)
        r = tl.load(R + row)
        if TWO:
            dn = (dn + tl.load(DB + off).to(tl.float32)).to(DX.dtype.element_ty).to(tl.float32)
        xr = x * r
        unit = xr.to(DX.dtype.element_ty).to(tl.float32)
        dw += dn * unit
        dunit = (dn * w).to(DX.dtype.element_ty).to(tl.float32)
        mean = tl.sum(dunit * xr, axis=0) * (1.0 / D)
        dx = (r * (dunit - xr * mean)).to(DX.dtype.element_ty).to(tl.float32)
        tl.store(DX + off, (dx + res).to(DX.dtype.element_ty))
        tl.store(Y + off, (w * unit).to(DX.dtype.element_ty))
    tl.store(PART + pid * D + cols, dw)


@triton.jit
def _column_sum(PART, OUT, programs, D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    rows = tl.arange(0, ROWS)
    part = tl.load(PART + rows[:, None] * D + cols[None, :], mask=rows[:, None] < programs, other=0.0)
    tl.store(OUT + cols, tl.sum(part, axis=0).to(OUT.dtype.element_ty))


# ---------------------------------------------------------------- RoPE


@triton.jit
def _rotate(src, dst, cos, sin, HEADS: tl.constexpr, BACK: tl.constexpr):
    d = tl.arange(0, 32)[None, :]
    off = tl.arange(0, HEADS)[:, None] * 64 + d
    x1 = tl.load(src + off).to(tl.float32)
    x2 = tl.load(src + off + 32).to(tl.float32)
    c1 = tl.load(cos + d).to(tl.float32)
    c2 = tl.load(cos + d + 32).to(tl.float32)
    s1 = tl.load(sin + d).to(tl.float32)
    s2 = tl.load(sin + d + 32).to(tl.float32)
    a1 = (x1 * c1).to(dst.dtype.element_ty).to(tl.float32)
    a2 = (x2 * c2).to(dst.dtype.element_ty).to(tl.float32)
    if BACK:
        y1 = a1 + (x2 * s2).to(dst.dtype.element_ty).to(tl.float32)
        y2 = a2 - (x1 * s1).to(dst.dtype.element_ty).to(tl.float32)
    else:
        y1 = a1 - (x2 * s1).to(dst.dtype.element_ty).to(tl.float32)
        y2 = a2 + (x1 * s2).to(dst.dtype.element_ty).to(tl.float32)
    tl.store(dst + off, y1.to(dst.dtype.element_ty))
    tl.store(dst + off + 32, y2.to(dst.dtype.element_ty))


@triton.jit
def _rope(PACKED, Q, K, V, COS, SIN, tokens, HQ: tl.constexpr, HK: tl.constexpr, BACK: tl.constexpr):
    row = tl.program_id(0)
    pos = row % tokens
    cos = COS + pos * 64
    sin = SIN + pos * 64
    pq = PACKED + row * ((HQ + 2 * HK) * 64)
    pk = pq + HQ * 64
    pv = pk + HK * 64
    q = Q + row * (HQ * 64)
    k = K + row * (HK * 64)
    v = V + row * (HK * 64)
    cols = tl.arange(0, HK * 64)
    if BACK:
        value = tl.load(v + cols)
        _rotate(q, pq, cos, sin, HQ, BACK)
        _rotate(k, pk, cos, sin, HK, BACK)
        tl.store(pv + cols, value)
    else:
        value = tl.load(pv + cols)
        _rotate(pq, q, cos, sin, HQ, BACK)
        _rotate(pk, k, cos, sin, HK, BACK)
        tl.store(v + cols, value)


# ---------------------------------------------------------------- MLP products


@triton.jit
def _grouped(tile, tiles_m, TILES_N: tl.constexpr, GROUP: tl.constexpr):
    first = tile // (GROUP * TILES_N) * GROUP
    height = tl.minimum(tiles_m - first, GROUP)
    within = tile % (GROUP * TILES_N)
    return first + within % height, within // height


@triton.jit
def _gate_up(A, WG, WU, G, U, H, tiles_m,
             TILES_N: tl.constexpr, STEPS: tl.constexpr,
             BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
             GROUP: tl.constexpr, SMS: tl.constexpr):
    tiles = tiles_m * TILES_N
    for tile in tl.range(tl.program_id(0), tiles, SMS, flatten=True):
        pm, pn = _grouped(tile, tiles_m, TILES_N, GROUP)
        m0 = pm * BM
        n0 = pn * BN
        acc_g = tl.zeros((BM, BN), dtype=tl.float32)
        acc_u = tl.zeros((BM, BN), dtype=tl.float32)
        for step in range(STEPS):
            a = A.load([m0, step * BK])
            bg = WG.load([n0, step * BK])
            bu = WU.load([n0, step * BK])
            acc_g = tl.dot(a, tl.trans(bg), acc_g)
            acc_u = tl.dot(a, tl.trans(bu), acc_u)
        g = acc_g.to(G.dtype)
        u = acc_u.to(G.dtype)
        G.store([m0, n0], g)
        gf = g.to(tl.float32)
        act = (gf / (1.0 + tl.exp(-gf))).to(G.dtype)
        U.store([m0, n0], u)
        H.store([m0, n0], (act.to(tl.float32) * u.to(tl.float32)).to(G.dtype))


@triton.jit
def _swiglu_back(dh16, G, U, DG, DU, H, off, mask):
    g = tl.load(G + off, mask=mask, other=0.0).to(tl.float32)
    u = tl.load(U + off, mask=mask, other=0.0).to(tl.float32)
    dh = dh16.to(tl.float32)
    s = 1.0 / (1.0 + tl.exp(-g))
    act = (g * s).to(H.dtype.element_ty).to(tl.float32)
    dact = (dh * u).to(H.dtype.element_ty).to(tl.float32)
    dg = (dact * s * (1.0 + g * (1.0 - s))).to(H.dtype.element_ty)
    du = (dh * act).to(H.dtype.element_ty)
    h = (act * u).to(H.dtype.element_ty)
    tl.store(DG + off, dg, mask=mask)
    tl.store(DU + off, du, mask=mask)
    tl.store(H + off, h, mask=mask)


@triton.jit
def _down_back(DY, WD, G, U, DG, DU, H, rows, tiles_m,
               N: tl.constexpr, TILES_N: tl.constexpr, STEPS: tl.constexpr,
               BM: tl.constexpr, BN: tl.constexpr, HALF: tl.constexpr, BK: tl.constexpr,
               GROUP: tl.constexpr):
    pm, pn = _grouped(tl.program_id(0), tiles_m, TILES_N, GROUP)
    m0 = pm * BM
    n0 = pn * BN
    acc = tl.zeros((BM, BN), dtype=tl.float32)
    for step in range(STEPS):
        a = DY.load([m0, step * BK])
        b = WD.load([step * BK, n0])
        acc = tl.dot(a, b, acc)
    dh = acc.to(H.dtype.element_ty)
    left, right = tl.split(tl.permute(tl.reshape(dh, (BM, 2, HALF)), (0, 2, 1)))
    rm = m0 + tl.arange(0, BM)
    off = rm[:, None] * N + (n0 + tl.arange(0, HALF))[None, :]
    mask = rm[:, None] < rows
    _swiglu_back(left, G, U, DG, DU, H, off, mask)
    _swiglu_back(right, G, U, DG, DU, H, off + HALF, mask)


# ---------------------------------------------------------------- host side


def _sm_count(device):
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 132


def _graph_is_kept():
    query = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
    return True if query is None else bool(query())


def _run_gate_up(n, wg, wu):
    rows, depth = n.shape
    width = wg.shape[0]
    bm, bn, bk = 128, 128, 64
    g = n.new_empty((rows, width))
    u = n.new_empty((rows, width))
    h = n.new_empty((rows, width))
    tiles_m = triton.cdiv(rows, bm)
    tiles_n = width // bn
    sms = _sm_count(n.device)
    _gate_up[(min(sms, tiles_m * tiles_n),)](
        TensorDescriptor.from_tensor(n, [bm, bk]),
        TensorDescriptor.from_tensor(wg, [bn, bk]),
        TensorDescriptor.from_tensor(wu, [bn, bk]),
        TensorDescriptor.from_tensor(g, [bm, bn]),
        TensorDescriptor.from_tensor(u, [bm, bn]),
        TensorDescriptor.from_tensor(h, [bm, bn]),
        tiles_m,
        TILES_N=tiles_n, STEPS=depth // bk, BM=bm, BN=bn, BK=bk, GROUP=16, SMS=sms,
        num_warps=8, num_stages=3,
    )
    return g, u, h


def _run_down_back(dy, wd, g, u, in_place):
    rows, depth = dy.shape
    width = wd.shape[1]
    bm, bn, bk = 128, 128, 64
    dg = g if in_place else torch.empty_like(g)
    du = u if in_place else torch.empty_like(u)
    h = torch.empty_like(g)
    tiles_m = triton.cdiv(rows, bm)
    tiles_n = width // bn
    _down_back[(tiles_m * tiles_n,)](
        TensorDescriptor.from_tensor(dy, [bm, bk]),
        TensorDescriptor.from_tensor(wd, [bk, bn]),
        g, u, dg, du, h, rows, tiles_m,
        N=width, TILES_N=tiles_n, STEPS=depth // bk, BM=bm, BN=bn, HALF=bn // 2, BK=bk, GROUP=16,
        num_warps=4, num_stages=3,
    )
    return dg, du, h


def _run_norm_back(da, db, x, w, r, dres, want_weight):
    """Returns the input's gradient (with dres added), the normalised input, and the weight's gradient."""
    rows, width = x.shape
    programs = min(rows, NORM_PROGRAMS)
    dx = torch.empty_like(x)
    n = torch.empty_like(x)
    part = torch.empty((programs, width), dtype=torch.float32, device=x.device)
    _norm_bwd[(programs,)](
        da, da if db is None else db, x, w, r, dres, dx, n, part, rows, programs,
        D=width, TWO=db is not None, num_warps=8,
    )
    dw = None
    if want_weight:
        dw = torch.empty_like(w)
        _column_sum[(width // 16,)](part, dw, programs, D=width, ROWS=NORM_PROGRAMS, COLS=16, num_warps=8)
    return dx, n, dw


def _attention(q, k, v):
    """Operands are [batch, heads, tokens, 64]. Returns the output and the backward pass's state."""
    if q.device.type == "cuda":
        res = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True, False, scale=SCALE)
        return res[0], (res[1], res[2], res[3], res[6], res[7])
    group = q.shape[1] // k.shape[1]
    o, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 0.0, True, scale=SCALE)
    return o, (lse,)


def _attention_back(do, q, k, v, o, state):
    if q.device.type == "cuda":
        lse, cum_q, cum_k, seed, offset = state
        tokens = q.shape[2]
        return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            do, q, k, v, o, lse, seed, offset, None, cum_q, cum_k, tokens, tokens, 0.0, True, scale=SCALE)
    heads = k.shape[1]
    group = q.shape[1] // heads
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        do, q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), o, state[0], 0.0, True, scale=SCALE)
    return dq, dk.unflatten(1, (heads, group)).sum(2), dv.unflatten(1, (heads, group)).sum(2)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2):
        hidden, cos, sin, wg, wu, wd, w1, w2 = (t.contiguous() for t in (hidden, cos, sin, wg, wu, wd, w1, w2))
        batch, tokens, width = hidden.shape
        rows = batch * tokens
        hq = wq.shape[0] // HEAD
        hk = wk.shape[0] // HEAD
        x = hidden.view(rows, width)

        wqkv = torch.cat((wq, wk, wv), 0)
        n = x.new_empty((rows, width))
        r1 = torch.empty((rows,), dtype=torch.float32, device=x.device)
        _norm_fwd[(rows,)](x, n, w1, n, r1, n, D=width, ADD=False, num_warps=4)
        qkv = torch.mm(n, wqkv.t())
        del wqkv

        q = x.new_empty((batch, tokens, hq, HEAD))
        k = x.new_empty((batch, tokens, hk, HEAD))
        v = x.new_empty((batch, tokens, hk, HEAD))
        _rope[(rows,)](qkv, q, k, v, cos, sin, tokens, HQ=hq, HK=hk, BACK=False,
                       num_warps=4, enable_fp_fusion=False)
        del qkv

        o, state = _attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        x2 = torch.mm(o.transpose(1, 2).reshape(rows, hq * HEAD), wo.t())

        out = x.new_empty((batch, tokens, width))
        r2 = torch.empty((rows,), dtype=torch.float32, device=x.device)
        _norm_fwd[(rows,)](x, x2, w2, n, r2, out, D=width, ADD=True, num_warps=4)

        g, u, h = _run_gate_up(n, wg, wu)
        del n
        out.view(rows, width).addmm_(h, wd.t())

        ctx.save_for_backward(hidden, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2,
                              r1, r2, q, k, v, o, x2, g, u, *state)
        return out

    @staticmethod
    def backward(ctx, grad):
        (hidden, cos, sin, wq, wk, wv, wo, wg, wu, wd, w1, w2,
         r1, r2, q, k, v, o, x2, g, u, *state) = ctx.saved_tensors
        need = ctx.needs_input_grad
        last_use = not _graph_is_kept()
        if last_use:
            clear = getattr(ctx, "maybe_clear_saved_tensors", None)
            if clear is not None:
                clear()

        batch, tokens, width = hidden.shape
        rows = batch * tokens
        hq = wq.shape[0] // HEAD
        hk = wk.shape[0] // HEAD
        x = hidden.view(rows, width)
        dy = grad.contiguous().view(rows, width)
        # First, so that this thread has a CUDA context before any tensor map is encoded.
        wqkv = torch.cat((wq, wk, wv), 0)

        # MLP
        dg, du, h = _run_down_back(dy, wd, g, u, last_use)
        del g, u
        dwd = torch.mm(dy.t(), h) if need[9] else None
        del h
        da = torch.mm(dg, wg)
        db = torch.mm(du, wu)
        dx2, n, dw2 = _run_norm_back(da, db, x2, w2, r2, dy, need[11])
        del da, db, x2
        dwg = torch.mm(dg.t(), n) if need[7] else None
        del dg
        dwu = torch.mm(du.t(), n) if need[8] else None
        del du, n

        # Attention
        dwo = torch.mm(dx2.t(), o.transpose(1, 2).reshape(rows, hq * HEAD)) if need[6] else None
        dx = dwq = dwk = dwv = dw1 = None
        if need[0] or need[3] or need[4] or need[5] or need[10]:
            do = torch.mm(dx2, wo).view(batch, tokens, hq, HEAD).transpose(1, 2)
            dq, dk, dv = _attention_back(do, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), o, state)
            del do, q, k, v, o
            dq = dq.transpose(1, 2).contiguous()
            dk = dk.transpose(1, 2).contiguous()
            dv = dv.transpose(1, 2).contiguous()
            dqkv = x.new_empty((rows, (hq + 2 * hk) * HEAD))
            _rope[(rows,)](dqkv, dq, dk, dv, cos, sin, tokens, HQ=hq, HK=hk, BACK=True,
                           num_warps=4, enable_fp_fusion=False)
            del dq, dk, dv

            dn = torch.mm(dqkv, wqkv)
            dx_rows, n, dw1 = _run_norm_back(dn, None, x, w1, r1, dx2, need[10])
            del dn, dx2
            if need[0]:
                dx = dx_rows.view(batch, tokens, width)
            if need[3] or need[4] or need[5]:
                dwqkv = torch.mm(dqkv.t(), n)
                k0 = hq * HEAD
                v0 = k0 + hk * HEAD
                dwq = dwqkv[:k0] if need[3] else None
                dwk = dwqkv[k0:v0] if need[4] else None
                dwv = dwqkv[v0:] if need[5] else None

        return dx, None, None, dwq, dwk, dwv, dwo, dwg, dwu, dwd, dw1, dw2


def custom_kernel(data):
    return _Layer.apply(*data)
