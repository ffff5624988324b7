# GRPO on all weights, with two steps on each set of rollouts and a KL term that keeps the model near its start.
#   axo train examples/grpo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/counts.jsonl
eval_fraction: 0.2
output_dir: outputs/grpo

objective: grpo
reward_funcs: [examples/rewards.py:starts_with_answer, examples/rewards.py:starts_with_digit]
reward_weights: [1, 0.25]
num_generations: 8
max_completion_length: 3
grpo_iterations: 2
grpo_beta: 0.02

per_device_train_batch_size: 4
max_steps: 30
learning_rate: 1e-5
eval_on_start: true
eval_steps: 10
logging_steps: 2
