# ORPO on preference pairs, training a LoRA adapter. Setting orpo_alpha selects it.
#   axo train examples/orpo_lora.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/preferences.jsonl
eval_fraction: 0.25
output_dir: outputs/orpo-lora

use_peft: true
orpo_alpha: 0.5
orpo_nll_on_prompt: false

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 2
learning_rate: 5e-4
warmup_steps: 2
eval_on_start: true
logging_steps: 2
