model_name_or_path: vision_base
output_dir: images
dataset: images.jsonl
processor_kwargs:
  do_image_splitting: false
use_peft: true
lora_r: 2
lora_dropout: 0
max_steps: 3
save_steps: 1
logging_steps: 1
per_device_train_batch_size: 2
optim: sgd
learning_rate: 0.5
bf16: false
progress: none
run_store: none
