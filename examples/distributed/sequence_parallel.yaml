# Sequence parallel: two ranks share each row. More ranks than that form data-parallel groups.
#   torchrun --nproc-per-node 2 -m axo_core train examples/distributed/sequence_parallel.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
output_dir: outputs/sequence-parallel

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 5e-5
logging_steps: 1

sequence_parallel_degree: 2
