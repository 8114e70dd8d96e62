"""LlamaDecoderLayer, a part of a model, with 16 equal calls in each step.

The function lists the PyTorch calls that the module made in a real step. Its weights are arguments, which are drawn at
the scale of the real ones. The kernel will run inside the model, so it must not wait for the GPU, as `.item()` does.

It is kept only if the whole model gets faster than under torch.compile. So where a library's product or attention is at
its floor already, call it, and fuse the work around it.

What the 16 calls save for the backward pass is in memory all at once, so save little.
"""

import torch
import torch.nn.functional as F


def llama_decoder_layer(
    hidden_states, position_embeddings_0, position_embeddings_1, self_attn_q_proj_weight, self_attn_k_proj_weight,
    self_attn_v_proj_weight, self_attn_o_proj_weight, mlp_gate_proj_weight, mlp_up_proj_weight, mlp_down_proj_weight,
    input_layernorm_weight, post_attention_layernorm_weight,
):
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


reference = llama_decoder_layer


def generate_input(batch, tokens):
    return (
        torch.randn((batch, tokens, 2048), dtype=torch.bfloat16) * 3.0,  # hidden_states
        torch.randn((1, tokens, 64), dtype=torch.bfloat16) * 0.7 + 0.4,  # position_embeddings_0
        torch.randn((1, tokens, 64), dtype=torch.bfloat16) * 0.5,  # position_embeddings_1
        torch.randn((2048, 2048), dtype=torch.bfloat16) * 0.02,  # self_attn_q_proj_weight
        torch.randn((512, 2048), dtype=torch.bfloat16) * 0.02,  # self_attn_k_proj_weight
        torch.randn((512, 2048), dtype=torch.bfloat16) * 0.02,  # self_attn_v_proj_weight
        torch.randn((2048, 2048), dtype=torch.bfloat16) * 0.02,  # self_attn_o_proj_weight
        torch.randn((8192, 2048), dtype=torch.bfloat16) * 0.02,  # mlp_gate_proj_weight
        torch.randn((8192, 2048), dtype=torch.bfloat16) * 0.02,  # mlp_up_proj_weight
        torch.randn((2048, 8192), dtype=torch.bfloat16) * 0.02,  # mlp_down_proj_weight
        (torch.randn((2048,), dtype=torch.bfloat16) * 0.1).exp() * 1.0,  # input_layernorm_weight
        (torch.randn((2048,), dtype=torch.bfloat16) * 0.1).exp() * 1.0,  # post_attention_layernorm_weight
    )


GRADIENTS = [
    "hidden_states", "self_attn_q_proj_weight", "self_attn_k_proj_weight", "self_attn_v_proj_weight",
    "self_attn_o_proj_weight", "mlp_gate_proj_weight", "mlp_up_proj_weight", "mlp_down_proj_weight",
    "input_layernorm_weight", "post_attention_layernorm_weight",
]
AS_DRAWN = ["position_embeddings_0", "position_embeddings_1"]
SHAPES = [{"batch": 4, "tokens": 2048}]
TEST_SHAPES = [{"batch": 2, "tokens": 128}, {"batch": 3, "tokens": 256}]

# For reading only: the source of the modules that made these calls.
#
# class LlamaDecoderLayer:
#     def forward(
#         self,
#         hidden_states: torch.Tensor,
#         attention_mask: torch.Tensor | None = None,
#         position_ids: torch.LongTensor | None = None,
#         past_key_values: Cache | None = None,
#         use_cache: bool | None = False,
#         position_embeddings: tuple[torch.Tensor, torch.Tensor] | None = None,
#         **kwargs: Unpack[TransformersKwargs],
#     ) -> torch.Tensor:
#         residual = hidden_states
#         hidden_states = self.input_layernorm(hidden_states)
#         # Self Attention
#         hidden_states, _ = self.self_attn(
#             hidden_states=hidden_states,
#             attention_mask=attention_mask,
#             position_ids=position_ids,
#             past_key_values=past_key_values,
#             use_cache=use_cache,
#             position_embeddings=position_embeddings,
#             **kwargs,
#         )
#         hidden_states = residual + hidden_states
#
#         # Fully Connected
#         residual = hidden_states
#         hidden_states = self.post_attention_layernorm(hidden_states)
#         hidden_states = self.mlp(hidden_states)
#         hidden_states = residual + hidden_states
#         return hidden_states
#
# class LlamaAttention:
#     def forward(
#         self,
#         hidden_states: torch.Tensor,
#         position_embeddings: tuple[torch.Tensor, torch.Tensor] | None = None,
#         attention_mask: torch.Tensor | None = None,
#         past_key_values: Cache | None = None,
#         **kwargs: Unpack[TransformersKwargs],
#     ) -> tuple[torch.Tensor, torch.Tensor]:
#         input_shape = hidden_states.shape[:-1]
#         hidden_shape = (*input_shape, -1, self.head_dim)
#
#         query_states = self.q_proj(hidden_states).view(hidden_shape).transpose(1, 2)
#         key_states = self.k_proj(hidden_states).view(hidden_shape).transpose(1, 2)
#         value_states = self.v_proj(hidden_states).view(hidden_shape).transpose(1, 2)
#
#         cos, sin = position_embeddings
#         query_states, key_states = apply_rotary_pos_emb(query_states, key_states, cos, sin)
#
#         if past_key_values is not None:
#             key_states, value_states = past_key_values.update(key_states, value_states, self.layer_idx)
#
#         attention_interface: Callable = ALL_ATTENTION_FUNCTIONS.get_interface(
#             self.config._attn_implementation, eager_attention_forward
#         )
#
#         attn_output, attn_weights = attention_interface(
#             self,
#             query_states,
#             key_states,
#             value_states,
#             attention_mask,
#             dropout=0.0 if not self.training else self.attention_dropout,
#             scaling=self.scaling,
#             **kwargs,
#         )
#
#         attn_output = attn_output.reshape(*input_shape, -1).contiguous()
#         attn_output = self.o_proj(attn_output)
#         return attn_output, attn_weights
#
# class LlamaMLP:
#     def forward(self, x):
#         down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
#         return down_proj
#
# class SiLUActivation:
#     def forward(self, input: Tensor) -> Tensor:
#         return nn.functional.silu(input)
#
# class LlamaRMSNorm:
#     def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
#         input_dtype = hidden_states.dtype
#         hidden_states = hidden_states.to(torch.float32)
#         variance = hidden_states.pow(2).mean(-1, keepdim=True)
#         hidden_states = hidden_states * torch.rsqrt(variance + self.variance_epsilon)
#         return self.weight * hidden_states.to(input_dtype)
