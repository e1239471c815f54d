# The built-in decoder at the size of Llama 3 8B. Nothing is downloaded.
#   hyper-parallel plan configs/llama_8b.yaml --world-size 1024 --device h100
# As it stands all ranks shard. Add the parallel.replicate and parallel.shard that `plan` ranks first.
# To train it, also give data.path and a model.tokenizer of at most 128,256 tokens.
model:
  dim: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn_dim: 14336
  vocab_size: 128256
  rope_theta: 500000
data:
  seq_len: 4096
precision:
  param: bf16
optimizer:
  name: muon
  lr: 3e-4
  pipeline:
    # Under the default of 512 MiB, matrices of this size leave no room to overlap.
    memory_budget_bytes: 2147483648
schedule:
  name: wsd
  warmup_steps: 2000
  decay_fraction: 0.2
train:
  steps: 50000
  global_batch_size: 1024
  micro_batch_size: 1
validation:
  every: 1000
  sequences: 1024
checkpoint:
  every: 1000
