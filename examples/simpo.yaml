# SimPO on preference pairs, training all weights.
#   axo train examples/simpo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/preferences.jsonl
eval_fraction: 0.25
output_dir: outputs/simpo

objective: simpo
simpo_beta: 2.0
simpo_gamma: 0.5

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 2
learning_rate: 5e-6
warmup_steps: 2
eval_on_start: true
logging_steps: 2
