model_name_or_path: base
dataset: marks.jsonl
output_dir: marks
max_steps: 4
save_steps: 2
per_device_train_batch_size: 1
optim: sgd
run_store: none
