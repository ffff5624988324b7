# A LoRA adapter that learns to read bar charts. Each chart has four questions, and is computed once for them all.
#   python examples/charts.py draw
#   axo train examples/charts.yaml
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
dataset: outputs/charts/train.jsonl
eval_dataset: outputs/charts/test.jsonl
output_dir: outputs/charts-lora

use_peft: true
sample_packing: true
tree_packing: true
max_seq_length: 512

per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 5e-4
warmup_steps: 3
eval_on_start: true
logging_steps: 5
