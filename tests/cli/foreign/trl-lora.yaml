model_name_or_path: example/model-0.5b
datasets:
  - path: example/conversations
  - path: example/conversations
    split: test
use_peft: true
lora_r: 32
lora_alpha: 16
max_length: 2048
dtype: float32
gradient_checkpointing: false
warmup_steps: 0.03
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
pad_to_multiple_of: 1
output_dir: outputs/lora
