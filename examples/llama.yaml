# Llama 3 8B with a key-value cache, under the names that its checkpoint has.
#   prefill: tcc llama.yaml -o prefill.cu --name prefill
#   decode:  tcc llama.yaml -o decode.cu --name decode -D T=1
# Both take the same weights and caches. Zero the caches before the first run.
name: llama
dims:
  B: 1        # sequences
  T: 8192     # tokens of each in one run
  C: 8192     # positions in the cache
  V: 128256
  L: 32
  D: 4096
  F: 14336
  H: 32       # heads
  G: 8        # heads of keys and values
  E: D / H
  TIED: 0     # 1 if the embedding is also the head
floats: {eps: 1e-5, theta: 500000}
mesh: [{name: tp, size: 8}]
x-small: {B: 2, T: 3, C: 8, V: 50, L: 2, D: 32, F: 48, H: 4, G: 2, tp: 2}

functions:
  norm:
    params: [x]
    inputs: [{name: weight, dtype: bf16, shape: [D]}]
    expr: rms_norm(x, weight, eps=eps)
  columns:    # each rank makes some of the N results
    params: [x, N]
    inputs: [{name: weight, dtype: bf16, shape: [N, D], sharding: [tp, null]}]
    expr: linear(x, weight)
  rows:       # each rank makes one addend of the result
    params: [x, K]
    inputs: [{name: weight, dtype: bf16, shape: [D, K], sharding: [null, tp]}]
    expr: linear(x, weight)
  heads:
    params: [x]
    expr: transpose(reshape(x, shape=[B, T, -1, E]), perm=[0, 2, 1, 3])
  rope:
    params: [x]
    expr: x * cos + concat(-slice(x, dim=3, start=E/2), slice(x, dim=3, stop=E/2), dim=3) * sin
  cached:
    params: [new]
    inputs: [{name: cache, dtype: bf16, shape: [B, G, C, E], sharding: [null, tp, null, null]}]
    nodes: [{name: updated, expr: "scatter(cache, places, new, dim=2)"}]
    outputs: [{name: cache.next, value: updated, alias: cache}]
  self_attention:
    params: [x]
    nodes:
      - {name: q_proj, expr: "columns(x, H * E)"}
      - {name: k_proj, expr: "columns(x, G * E)"}
      - {name: v_proj, expr: "columns(x, G * E)"}
      - {name: k, expr: cached(rope(heads(k_proj)))}
      - {name: v, expr: cached(heads(v_proj))}
      - {name: attended, expr: "attention(rope(heads(q_proj)), k, v, visible)"}
      - {name: merged, expr: "reshape(transpose(attended, perm=[0, 2, 1, 3]), shape=[B, T, H * E])"}
      - {name: o_proj, expr: "rows(merged, H * E)"}
  mlp:
    params: [x]
    nodes:
      - {name: gate_proj, expr: "columns(x, F)"}
      - {name: up_proj, expr: "columns(x, F)"}
      - {name: down_proj, expr: "rows(silu(gate_proj) * up_proj, F)"}
  layer:
    params: [x]
    nodes:
      - {name: input_layernorm, expr: norm(x)}
      - {name: self_attn, expr: self_attention(input_layernorm)}
      - {name: residual, expr: x + self_attn}
      - {name: post_attention_layernorm, expr: norm(residual)}
      - {name: mlp, expr: mlp(post_attention_layernorm)}
      - {expr: residual + mlp}

inputs:
  - {name: input_ids, dtype: i64, shape: [B, T], x-range: [0, V]}
  - {name: position_ids, dtype: i64, shape: [B, T], x-range: [0, C]}
  - {name: model.embed_tokens.weight, dtype: bf16, shape: [V, D], sharding: [tp, null]}

nodes:
  - {name: places, expr: "reshape(position_ids, shape=[B, 1, T, 1])"}
  - {name: visible, expr: "iota(shape=[C], dim=0, dtype=i64) <= places"}
  - {name: pairs, expr: "iota(shape=[E], dim=0, dtype=f32) % (E / 2)"}
  - {name: angles, expr: "cast(places, dtype=f32) / theta ** (pairs * (2 / E))"}
  - {name: cos, expr: "cast(cos(angles), dtype=bf16)"}
  - {name: sin, expr: "cast(sin(angles), dtype=bf16)"}
  - {name: known, expr: (input_ids >= 0) & (input_ids < V) & (position_ids >= 0) & (position_ids < C)}
  - {name: embedded, expr: "take(model.embed_tokens.weight, input_ids)"}
  - name: hidden
    repeat: L
    index: i
    carry: {x: embedded}
    nodes: [{name: "model.layers.{i}", expr: layer(x)}]
  - {name: model.norm, expr: norm(hidden)}
  - {repeat: TIED, nodes: [{name: lm_head, expr: "linear(model.norm, model.embed_tokens.weight)"}]}
  - {repeat: 1 - TIED, nodes: [{name: lm_head, expr: "columns(model.norm, V)"}]}

outputs: [{name: logits, value: lm_head, sharding: [null, null, tp]}]
checks: [{name: known, message: "a token is outside the vocabulary, or a position outside the cache"}]
