# A reward model from preference pairs: a LoRA adapter and a new scalar head.
#   axo train examples/reward_lora.yaml
#   axo merge outputs/reward-lora outputs/reward
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/preferences.jsonl
eval_fraction: 0.25
output_dir: outputs/reward-lora

use_peft: true
objective: reward

per_device_train_batch_size: 4
num_train_epochs: 2
eval_on_start: true
logging_steps: 2
