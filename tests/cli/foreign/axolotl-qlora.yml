base_model: example/model-7b
load_in_4bit: true
datasets:
  - path: example/instructions
    type: alpaca
adapter: qlora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
lora_fan_in_fan_out:
lora_modules_to_save: [lm_head]
sequence_len: 4096
sample_packing: false
group_by_length: true
micro_batch_size: 2
optimizer: adamw_bnb_8bit
learning_rate: 2.0e-4
bf16: true
sdp_attention: true
gradient_checkpointing: true
