# GRPO with a LoRA adapter: the model is rewarded for starting its reply with the right number.
#   axo train examples/grpo_lora.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/counts.jsonl
eval_fraction: 0.2
output_dir: outputs/grpo-lora

use_peft: true
objective: grpo
reward_funcs: [examples/rewards.py:starts_with_answer, examples/rewards.py:starts_with_digit]
reward_weights: [1, 0.25]
num_generations: 8
max_completion_length: 3

per_device_train_batch_size: 4
max_steps: 30
learning_rate: 3e-4
eval_on_start: true
eval_steps: 10
logging_steps: 2
