import torch
import torch.nn.functional as F


def custom_kernel(data):
    (hidden_states, position_embeddings_0, position_embeddings_1, self_attn_q_proj_weight, self_attn_k_proj_weight, self_attn_v_proj_weight, self_attn_o_proj_weight, mlp_gate_proj_weight, mlp_up_proj_weight, mlp_down_proj_weight, input_layernorm_weight, post_attention_layernorm_weight) = data
    batch = hidden_states.shape[0]
    tokens = hidden_states.shape[1]
    to = hidden_states.to(torch.float32)
    pow = to.pow(2).mean(-1, keepdim=True)
    add = pow + 1e-05
    rsqrt = torch.rsqrt(add)
    mul = to * rsqrt
    to_2 = mul.to(torch.bfloat16)
    input_layernorm = input_layernorm_weight * to_2
    # self_attn
    q_proj = F.linear(input_layernorm, self_attn_q_proj_weight, None).view((batch, tokens, -1, 64)).transpose(1, 2)
    k_proj = F.linear(input_layernorm, self_attn_k_proj_weight, None).view((batch, tokens, -1, 64)).transpose(1, 2)
    v_proj = F.linear(input_layernorm, self_attn_v_proj_weight, None).view((batch, tokens, -1, 64)).transpose(1, 2)
    unsqueeze = position_embeddings_0.unsqueeze(1)
    unsqueeze_2 = position_embeddings_1.unsqueeze(1)
    mul_2 = q_proj * unsqueeze
    part = q_proj[..., :32]
    part_2 = q_proj[..., 32:].neg()
    cat = torch.cat((part_2, part), dim=-1)
    mul_3 = cat * unsqueeze_2
    add_2 = mul_2 + mul_3
    mul_4 = k_proj * unsqueeze
    part_3 = k_proj[..., :32]
    part_4 = k_proj[..., 32:].neg()
    cat_2 = torch.cat((part_4, part_3), dim=-1)
    mul_5 = cat_2 * unsqueeze_2
    add_3 = mul_4 + mul_5
    scaled_dot_product_attention = F.scaled_dot_product_attention(add_2, add_3, v_proj, attn_mask=None, dropout_p=0.0, scale=0.125, is_causal=True, enable_gqa=True)
    transpose = scaled_dot_product_attention.transpose(1, 2).contiguous().reshape(batch, tokens, -1).contiguous()
    o_proj = F.linear(transpose, self_attn_o_proj_weight, None)
    # LlamaDecoderLayer
    add_4 = hidden_states + o_proj
    to_3 = add_4.to(torch.float32)
    pow_2 = to_3.pow(2).mean(-1, keepdim=True)
    add_5 = pow_2 + 1e-05
    rsqrt_2 = torch.rsqrt(add_5)
    mul_6 = to_3 * rsqrt_2
    to_4 = mul_6.to(torch.bfloat16)
    post_attention_layernorm = post_attention_layernorm_weight * to_4
    # mlp
    gate_proj = F.linear(post_attention_layernorm, mlp_gate_proj_weight, None)
    act_fn = F.silu(gate_proj, inplace=False)
    up_proj = F.linear(post_attention_layernorm, mlp_up_proj_weight, None)
    mul_7 = act_fn * up_proj
    down_proj = F.linear(mul_7, mlp_down_proj_weight, None)
    # LlamaDecoderLayer
    add_6 = add_4 + down_proj
    return add_6
