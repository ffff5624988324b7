# Distillation from a larger model, training all weights.
#   axo train examples/distill.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
eval_fraction: 0.25
output_dir: outputs/distill

objective: distill
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
distill_alpha: 0.9

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 2
learning_rate: 5e-5
warmup_steps: 2
eval_on_start: true
logging_steps: 2
