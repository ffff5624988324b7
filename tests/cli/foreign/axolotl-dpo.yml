base_model: example/model-8b-instruct
rl: dpo
rl_beta: 0.05
dpo_label_smoothing: 0.1
datasets:
  - path: example/preferences
    type: chat_template.default
    split: train_prefs
    field_messages: prompt
    field_chosen: chosen
    field_rejected: rejected
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true
sequence_len: 4096
sample_packing: false
remove_unused_columns: false
micro_batch_size: 2
learning_rate: 5e-6
