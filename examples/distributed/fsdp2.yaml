# FSDP2: weights, gradients and optimizer state are sharded over the ranks. It needs GPUs.
#   torchrun --nproc-per-node 2 -m axo_core train examples/distributed/fsdp2.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
output_dir: outputs/fsdp2

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 5e-5
logging_steps: 1

fsdp: true
fsdp_config:
  version: 2
  reshard_after_forward: true
  state_dict_type: FULL_STATE_DICT
