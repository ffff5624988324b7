base_model: example/model-135m
pretraining_dataset:
  - path: example/corpus
    name: sample
    type: pretrain
    text_column: content
    split: train
max_steps: 1000
sequence_len: 1024
sample_packing: true
pretrain_multipack_attn: true
streaming_multipack_buffer_size: 10000
micro_batch_size: 1
learning_rate: 5e-4
cosine_min_lr_ratio: 0.1
save_steps: 250
save_total_limit: 3
