# A mixture of 128 experts with the sizes of Qwen3-30B-A3B. It needs the `hf` extra, and no download.
#   hyper-parallel plan configs/qwen3_30b_a3b.yaml --world-size 256 --device h100
# To train it, also give data.path and a model.tokenizer of at most 151,936 tokens.
model:
  hf: configs/qwen3_30b_a3b
  pretrained: false
data:
  seq_len: 16384
parallel:
  shard: 64
  expert: 8
  activation_checkpointing: true
precision:
  param: bf16
optimizer:
  lr: 3e-4
schedule:
  name: wsd
  warmup_steps: 2000
train:
  steps: 50000
  global_batch_size: 256
  micro_batch_size: 1
validation:
  every: 1000
checkpoint:
  every: 1000
