# DeepSpeed: zero1.json shards the optimizer state, zero2.json the gradients too, zero3.json the weights too.
#   torchrun --nproc-per-node 2 -m axo_core train examples/distributed/deepspeed.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
output_dir: outputs/deepspeed

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 5e-5
logging_steps: 1

deepspeed: examples/distributed/zero2.json
