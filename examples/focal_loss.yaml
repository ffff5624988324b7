#   python examples/focal_loss.py examples/focal_loss.yaml
focal_gamma: 2  # declared in focal_loss.py

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
eval_fraction: 0.125
output_dir: outputs/focal-loss

use_peft: true
sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 1e-3
logging_steps: 2
