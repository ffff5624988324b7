base_model: example/model-1b
load_in_8bit: false
load_in_4bit: false
strict: false
chat_template: chatml
datasets:
  - path: example/conversations
    type: chat_template
    field_messages: conversations
    message_property_mappings: {role: from, content: value}
    roles_to_train: [assistant]
    train_on_eos: turn
val_set_size: 0.0
output_dir: ./outputs/lora
adapter: lora
lora_model_dir:
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
lora_mlp_kernel: true
unsloth_lora_qkv: true
loraplus_lr_ratio: 8
sequence_len: 2048
sample_packing: true
eval_sample_packing: false
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 4
optimizer: adamw_torch
lr_scheduler: rex
learning_rate: 0.0002
warmup_steps: 10
evals_per_epoch: 4
saves_per_epoch: 2
loss_watchdog_threshold: 5.0
early_stopping_patience:
debug:
deepspeed:
fsdp:
fsdp_config:
