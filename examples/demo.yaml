# Teaches a small model to reply in the form of examples/data/chat.jsonl. It takes minutes on a laptop's CPU.
#   axo train examples/demo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
eval_fraction: 0.125
output_dir: outputs/demo

use_peft: true
lora_dropout: 0

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1  # with packing, a step has this many times max_seq_length tokens
per_device_eval_batch_size: 2
num_train_epochs: 1
learning_rate: 1e-3
warmup_steps: 2

eval_on_start: true
logging_steps: 2
