# A text classifier, training all weights. Its classes are the labels in the data.
#   axo train examples/classify.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/replies.jsonl
eval_fraction: 0.25
output_dir: outputs/classify

objective: classify

per_device_train_batch_size: 8
num_train_epochs: 3
eval_on_start: true
logging_steps: 2
