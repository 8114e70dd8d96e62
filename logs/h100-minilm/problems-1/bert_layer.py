"""BertLayer, a part of a model, with 6 equal calls in each step.

The function lists the PyTorch calls that the module made in a real step. Its weights are arguments, which are drawn at
the scale of the real ones. The kernel will run inside the model, so it must not wait for the GPU, as `.item()` does.

It is kept only if the whole model gets faster than under torch.compile. So where a library's product or attention is at
its floor already, call it, and fuse the work around it.
"""

import torch
import torch.nn.functional as F


def bert_layer(
    hidden_states, attention_mask, attention_self_query_weight, attention_self_query_bias, attention_self_key_weight,
    attention_self_key_bias, attention_self_value_weight, attention_self_value_bias, attention_output_dense_weight,
    attention_output_dense_bias, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias,
    intermediate_dense_weight, intermediate_dense_bias, output_dense_weight, output_dense_bias, output_LayerNorm_weight,
    output_LayerNorm_bias,
):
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


reference = bert_layer


def draw_mask(shape, kept, causal=False):
    """True where a position counts. An entry of the batch is padded at its end or its start, or has no pattern."""
    entries, places = (shape[0] if len(shape) > 1 else 1,) + (1,) * (len(shape) - 1), torch.arange(shape[-1])
    lengths = shape[-1] * (1 - 2 * (1 - kept) * torch.rand(entries))
    mask = torch.where(torch.rand(entries) < 0.3, places.flip(0) < lengths, places < lengths).expand(shape)
    mask = mask.tril(shape[-1] - shape[-2]) if causal else mask
    mask = torch.where(torch.rand(entries) < 0.25, torch.rand(shape) < 0.7, mask)
    return mask | (places == 0) & ~mask.any(dim=-1, keepdim=True)  # no row is empty


def generate_input(batch, tokens):
    return (
        torch.randn((batch, tokens, 384), dtype=torch.float32) * 0.6,  # hidden_states
        draw_mask((batch, 1, tokens, tokens), kept=0.5),  # attention_mask
        torch.randn((384, 384), dtype=torch.float32) * 0.08,  # attention_self_query_weight
        torch.randn((384,), dtype=torch.float32) * 0.2,  # attention_self_query_bias
        torch.randn((384, 384), dtype=torch.float32) * 0.08,  # attention_self_key_weight
        torch.randn((384,), dtype=torch.float32) * 0.0008,  # attention_self_key_bias
        torch.randn((384, 384), dtype=torch.float32) * 0.07,  # attention_self_value_weight
        torch.randn((384,), dtype=torch.float32) * 0.02,  # attention_self_value_bias
        torch.randn((384, 384), dtype=torch.float32) * 0.06,  # attention_output_dense_weight
        torch.randn((384,), dtype=torch.float32) * 0.05,  # attention_output_dense_bias
        (torch.randn((384,), dtype=torch.float32) * 0.2).exp() * 0.6,  # attention_output_LayerNorm_weight
        torch.randn((384,), dtype=torch.float32) * 0.06,  # attention_output_LayerNorm_bias
        torch.randn((1536, 384), dtype=torch.float32) * 0.06,  # intermediate_dense_weight
        torch.randn((1536,), dtype=torch.float32) * 0.09 + -0.05,  # intermediate_dense_bias
        torch.randn((384, 1536), dtype=torch.float32) * 0.04,  # output_dense_weight
        torch.randn((384,), dtype=torch.float32) * 0.05,  # output_dense_bias
        (torch.randn((384,), dtype=torch.float32) * 0.1).exp() * 0.7,  # output_LayerNorm_weight
        torch.randn((384,), dtype=torch.float32) * 0.03 + -0.009,  # output_LayerNorm_bias
    )


CONSTANTS = [
    "attention_self_query_weight", "attention_self_query_bias", "attention_self_key_weight", "attention_self_key_bias",
    "attention_self_value_weight", "attention_self_value_bias", "attention_output_dense_weight",
    "attention_output_dense_bias", "attention_output_LayerNorm_weight", "attention_output_LayerNorm_bias",
    "intermediate_dense_weight", "intermediate_dense_bias", "output_dense_weight", "output_dense_bias",
    "output_LayerNorm_weight", "output_LayerNorm_bias",
]
AS_DRAWN = ["attention_mask"]
SHAPES = [{"batch": 256, "tokens": 128}]
TEST_SHAPES = [{"batch": 2, "tokens": 32}, {"batch": 5, "tokens": 48}]

# For reading only: the source of the modules that made these calls.
#
# class BertLayer:
#     def forward(
#         self,
#         hidden_states: torch.Tensor,
#         attention_mask: torch.FloatTensor | None = None,
#         encoder_hidden_states: torch.FloatTensor | None = None,
#         encoder_attention_mask: torch.FloatTensor | None = None,
#         past_key_values: Cache | None = None,
#         **kwargs: Unpack[TransformersKwargs],
#     ) -> torch.Tensor:
#         self_attention_output, _ = self.attention(
#             hidden_states,
#             attention_mask,
#             past_key_values=past_key_values,
#             **kwargs,
#         )
#         attention_output = self_attention_output
#
#         if self.is_decoder and encoder_hidden_states is not None:
#             if not hasattr(self, "crossattention"):
#                 raise ValueError(
#                     f"If `encoder_hidden_states` are passed, {self} has to be instantiated with cross-attention layers"
#                     " by setting `config.add_cross_attention=True`"
#                 )
#
#             cross_attention_output, _ = self.crossattention(
#                 self_attention_output,
#                 None,  # attention_mask
#                 encoder_hidden_states,
#                 encoder_attention_mask,
#                 past_key_values=past_key_values,
#                 **kwargs,
#             )
#             attention_output = cross_attention_output
#
#         layer_output = apply_chunking_to_forward(
#             self.feed_forward_chunk, self.chunk_size_feed_forward, self.seq_len_dim, attention_output
#         )
#         return layer_output
#
# class BertAttention:
#     def forward(
#         self,
#         hidden_states: torch.Tensor,
#         attention_mask: torch.FloatTensor | None = None,
#         encoder_hidden_states: torch.FloatTensor | None = None,
#         encoder_attention_mask: torch.FloatTensor | None = None,
#         past_key_values: Cache | None = None,
#         **kwargs: Unpack[TransformersKwargs],
#     ) -> tuple[torch.Tensor]:
#         attention_mask = attention_mask if not self.is_cross_attention else encoder_attention_mask
#         attention_output, attn_weights = self.self(
#             hidden_states,
#             encoder_hidden_states=encoder_hidden_states,
#             attention_mask=attention_mask,
#             past_key_values=past_key_values,
#             **kwargs,
#         )
#         attention_output = self.output(attention_output, hidden_states)
#         return attention_output, attn_weights
#
# class BertSelfAttention:
#     def forward(
#         self,
#         hidden_states: torch.Tensor,
#         attention_mask: torch.FloatTensor | None = None,
#         past_key_values: Cache | None = None,
#         **kwargs: Unpack[TransformersKwargs],
#     ) -> tuple[torch.Tensor]:
#         input_shape = hidden_states.shape[:-1]
#         hidden_shape = (*input_shape, -1, self.attention_head_size)
#
#         # get all proj
#         query_layer = self.query(hidden_states).view(*hidden_shape).transpose(1, 2)
#         key_layer = self.key(hidden_states).view(*hidden_shape).transpose(1, 2)
#         value_layer = self.value(hidden_states).view(*hidden_shape).transpose(1, 2)
#
#         if past_key_values is not None:
#             # decoder-only bert can have a simple dynamic cache for example
#             current_past_key_values = past_key_values
#             if isinstance(past_key_values, EncoderDecoderCache):
#                 current_past_key_values = past_key_values.self_attention_cache
#
#             # save all key/value_layer to cache to be re-used for fast auto-regressive generation
#             key_layer, value_layer = current_past_key_values.update(key_layer, value_layer, self.layer_idx)
#
#         attention_interface: Callable = ALL_ATTENTION_FUNCTIONS.get_interface(
#             self.config._attn_implementation, eager_attention_forward
#         )
#
#         attn_output, attn_weights = attention_interface(
#             self,
#             query_layer,
#             key_layer,
#             value_layer,
#             attention_mask,
#             dropout=0.0 if not self.training else self.dropout.p,
#             scaling=self.scaling,
#             **kwargs,
#         )
#         attn_output = attn_output.reshape(*input_shape, -1).contiguous()
#         return attn_output, attn_weights
#
# class BertSelfOutput:
#     def forward(self, hidden_states: torch.Tensor, input_tensor: torch.Tensor) -> torch.Tensor:
#         hidden_states = self.dense(hidden_states)
#         hidden_states = self.dropout(hidden_states)
#         hidden_states = self.LayerNorm(hidden_states + input_tensor)
#         return hidden_states
#
# class BertIntermediate:
#     def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
#         hidden_states = self.dense(hidden_states)
#         hidden_states = self.intermediate_act_fn(hidden_states)
#         return hidden_states
#
# class GELUActivation:
#     def forward(self, input: Tensor) -> Tensor:
#         return self.act(input)
#
# class BertOutput:
#     def forward(self, hidden_states: torch.Tensor, input_tensor: torch.Tensor) -> torch.Tensor:
#         hidden_states = self.dense(hidden_states)
#         hidden_states = self.dropout(hidden_states)
#         hidden_states = self.LayerNorm(hidden_states + input_tensor)
#         return hidden_states
