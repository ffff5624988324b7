# DPO on preference pairs, training a LoRA adapter.
#   axo train examples/dpo_lora.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/preferences.jsonl
eval_fraction: 0.25
output_dir: outputs/dpo-lora

use_peft: true
objective: dpo
dpo_beta: 0.1

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 2
learning_rate: 5e-5
warmup_steps: 2
eval_on_start: true
logging_steps: 2
