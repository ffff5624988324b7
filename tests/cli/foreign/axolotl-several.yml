base_model: example/model-3b
datasets:
  - path: example/instructions
    type: alpaca
    shards: 2
  - path: example/conversations
    type: chat_template
    field_messages: conversations
  - path: example/corpus
    type: completion
    field: content
test_datasets:
  - path: example/instructions
    type: alpaca
    split: test
tokens: [<think>, </think>]
sequence_len: 2048
sample_packing: true
neftune_noise_alpha: 5
embedding_lr_scale: 0.1
learning_rate: 1e-5
