# The first of two stages: a decoder of 360 million parameters at a constant rate, on Megatron's token files.
#   hyper-parallel train configs/pretrain_stage1.yaml --nproc 8
# docs/pretraining.md walks through both stages. They have run only at a small size, on CPUs.
output_dir: runs/stage1
model:
  tokenizer: HuggingFaceTB/SmolLM2-135M # The one that made the files.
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
    - {path: tokens/web, weight: 8} # tokens/web.bin and tokens/web.idx
    - {path: tokens/code, weight: {0: 1, 12000: 2}}
optimizer:
  name: muon
  lr: 2e-3
schedule:
  name: constant
  warmup_steps: 2000
train:
  steps: 20000
  global_batch_size: {0: 128, 2000: 256, 6000: 512}
  micro_batch_size: 8
validation:
  every: 2000
checkpoint:
  every: 2000
  keep: 2
  keep_every: 8000
