# The second stage: the rate decays, a third source joins, and the first two read on where they stopped.
#   hyper-parallel train configs/pretrain_stage2.yaml --nproc 8
#   hyper-parallel export runs/stage2 exported/base --average 3
output_dir: runs/stage2
model:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  dim: 960
  layers: 32
  heads: 15
  kv_heads: 5
  ffn_dim: 2560
  tie_embeddings: true
data:
  seq_len: 2048
  isolate_documents: true
  validation_fraction: 0.001
  mix:
    - {path: tokens/web, weight: 4}
    - {path: tokens/code, weight: 2}
    - {path: tokens/math, weight: 2}
optimizer:
  name: muon
  lr: 2e-3
schedule:
  name: linear
  warmup_steps: 0
train:
  steps: 8000
  global_batch_size: 512
  micro_batch_size: 8
validation:
  every: 2000
checkpoint:
  init_from: runs/stage1
  every: 2000
  keep: 3
