# Data parallel: every rank holds the whole model. The launcher is all that it takes.
#   torchrun --nproc-per-node 2 -m axo_core train examples/distributed/ddp.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
output_dir: outputs/ddp

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 5e-5
logging_steps: 1

ddp_find_unused_parameters: false
