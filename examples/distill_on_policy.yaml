# On-policy distillation: the student answers each prompt, and learns the teacher's distribution at its own tokens.
#   axo train examples/distill_on_policy.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
eval_fraction: 0.125
output_dir: outputs/distill-on-policy

use_peft: true
objective: distill
distill_on_policy: true
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
num_generations: 2
max_completion_length: 48

per_device_train_batch_size: 8
max_steps: 20
learning_rate: 5e-4
eval_on_start: true
eval_steps: 10
logging_steps: 2
