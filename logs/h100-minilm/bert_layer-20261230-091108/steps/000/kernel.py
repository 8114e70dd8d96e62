import torch
import torch.nn.functional as F


def custom_kernel(data):
    (hidden_states, attention_mask, attention_self_query_weight, attention_self_query_bias, attention_self_key_weight, attention_self_key_bias, attention_self_value_weight, attention_self_value_bias, attention_output_dense_weight, attention_output_dense_bias, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, intermediate_dense_weight, intermediate_dense_bias, output_dense_weight, output_dense_bias, output_LayerNorm_weight, output_LayerNorm_bias) = data
    batch = hidden_states.shape[0]
    tokens = hidden_states.shape[1]
    # attention.self
    query = F.linear(hidden_states, attention_self_query_weight, attention_self_query_bias).view(batch, tokens, -1, 32)
    transpose = query.transpose(1, 2)
    key = F.linear(hidden_states, attention_self_key_weight, attention_self_key_bias).view(batch, tokens, -1, 32)
    transpose_2 = key.transpose(1, 2)
    value = F.linear(hidden_states, attention_self_value_weight, attention_self_value_bias).view(batch, tokens, -1, 32)
    transpose_3 = value.transpose(1, 2)
    scaled_dot_product_attention = F.scaled_dot_product_attention(transpose, transpose_2, transpose_3, attn_mask=attention_mask, dropout_p=0.0, scale=0.1767766952966369, is_causal=False)
    transpose_4 = scaled_dot_product_attention.transpose(1, 2).contiguous().reshape(batch, tokens, -1).contiguous()
    # attention.output
    dense = F.linear(transpose_4, attention_output_dense_weight, attention_output_dense_bias)
    add = dense + hidden_states
    LayerNorm = F.layer_norm(add, (384,), weight=attention_output_LayerNorm_weight, bias=attention_output_LayerNorm_bias, eps=1e-12)
    # intermediate
    dense_2 = F.linear(LayerNorm, intermediate_dense_weight, intermediate_dense_bias)
    intermediate_act_fn = F.gelu(dense_2)
    # output
    dense_3 = F.linear(intermediate_act_fn, output_dense_weight, output_dense_bias)
    add_2 = dense_3 + LayerNorm
    LayerNorm_2 = F.layer_norm(add_2, (384,), weight=output_LayerNorm_weight, bias=output_LayerNorm_bias, eps=1e-12)
    return LayerNorm_2
