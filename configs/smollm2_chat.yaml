# Fine-tunes SmolLM2-135M-Instruct on chats. It needs the `hf` extra, and downloads the model (270 MB) once.
#   hyper-parallel train configs/smollm2_chat.yaml --nproc 2
#   hyper-parallel export runs/smollm2_chat exported/smollm2_chat --check
# With adapters, add: model.lora=true optimizer.lr=5e-3 output_dir=runs/smollm2_lora
# The data is 96 generated questions on units, whose answers all have one form. Give data.path for your own.
output_dir: runs/smollm2_chat
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/chats.jsonl
  seq_len: 256
  validation_fraction: 0.08
optimizer:
  lr: 3e-4
  weight_decay: 0.01
schedule:
  name: linear
  warmup_steps: 2
train:
  epochs: 1
  global_batch_size: 2
checkpoint:
  keep: 2
log:
  every: 1
sample:
  tokens: 32
