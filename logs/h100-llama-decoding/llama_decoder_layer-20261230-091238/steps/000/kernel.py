import torch
import torch.nn.functional as F


def custom_kernel(data):
    (hidden_states, attention_mask, position_embeddings_0, position_embeddings_1, past_key_values_keys, past_key_values_values, past_key_values_cumulative_length, self_attn_q_proj_weight, self_attn_k_proj_weight, self_attn_v_proj_weight, self_attn_o_proj_weight, mlp_gate_proj_weight, mlp_up_proj_weight, mlp_down_proj_weight, input_layernorm_weight, post_attention_layernorm_weight) = data
    slots = attention_mask.shape[3]
    to = hidden_states.to(torch.float32)
    pow = to.pow(2).mean(-1, keepdim=True)
    add = pow + 1e-05
    rsqrt = torch.rsqrt(add)
    mul = to * rsqrt
    to_2 = mul.to(torch.bfloat16)
    input_layernorm = input_layernorm_weight * to_2
    # self_attn
    q_proj = F.linear(input_layernorm, self_attn_q_proj_weight, None).view((1, 1, -1, 64)).transpose(1, 2)
    k_proj = F.linear(input_layernorm, self_attn_k_proj_weight, None).view((1, 1, -1, 64)).transpose(1, 2)
    v_proj = F.linear(input_layernorm, self_attn_v_proj_weight, None).view((1, 1, -1, 64)).transpose(1, 2)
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
    arange = torch.arange(1, device=hidden_states.device)
    add_4 = arange + past_key_values_cumulative_length
    past_key_values_cumulative_length.add_(1)
    past_key_values_keys.index_copy_(2, add_4, add_3)
    past_key_values_values.index_copy_(2, add_4, v_proj)
    part_5 = past_key_values_keys[:, :, None, :, :].expand(1, 8, 4, slots, 64).reshape(1, 32, slots, 64)
    part_6 = past_key_values_values[:, :, None, :, :].expand(1, 8, 4, slots, 64).reshape(1, 32, slots, 64)
    scaled_dot_product_attention = F.scaled_dot_product_attention(add_2, part_5, part_6, attn_mask=attention_mask, dropout_p=0.0, scale=0.125, is_causal=False)
    transpose = scaled_dot_product_attention.transpose(1, 2).contiguous().reshape(1, 1, -1).contiguous()
    o_proj = F.linear(transpose, self_attn_o_proj_weight, None)
    # LlamaDecoderLayer
    add_5 = hidden_states + o_proj
    to_3 = add_5.to(torch.float32)
    pow_2 = to_3.pow(2).mean(-1, keepdim=True)
    add_6 = pow_2 + 1e-05
    rsqrt_2 = torch.rsqrt(add_6)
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
    add_7 = add_5 + down_proj
    return add_7
