# A mixture of 16 experts in Qwen3-MoE's architecture, from scratch. It needs the `hf` extra, and no download.
#   hyper-parallel train configs/tiny_moe.yaml --nproc 2
model:
  hf: configs/tiny_moe
  pretrained: false
  tokenizer: bytes
parallel:
  expert: 2
optimizer:
  lr: 5e-3
train:
  steps: 100
  global_batch_size: 8
validation:
  every: 50
  sequences: 32
