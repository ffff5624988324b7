base_model: example/model-7b
rl: orpo
orpo_alpha: 0.2
chat_template: chatml
datasets:
  - path: example/preferences
    type: chat_template.argilla
val_set_size: 0.1
sequence_len: 2048
micro_batch_size: 2
learning_rate: 8e-6
lr_scheduler: linear
