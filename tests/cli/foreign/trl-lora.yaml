model_name_or_path: example/model-0.5b
datasets:
  - path: example/conversations
  - path: example/instructions
    split: train
use_peft: true
lora_r: 32
lora_alpha: 16
max_length: 2048
dtype: float32
gradient_checkpointing: false
warmup_ratio: 0.03
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
dataset_num_proc: 8
output_dir: outputs/lora
