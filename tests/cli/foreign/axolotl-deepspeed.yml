base_model: example/model-70b
datasets:
  - path: example/instructions
    type: alpaca
deepspeed: deepspeed_configs/zero2.json
context_parallel_size: 2
sequence_len: 32768
sample_packing: true
micro_batch_size: 1
learning_rate: 1e-5
optimizer: adamw_torch
