# QLoRA: the base is held in 4 bits, and only the adapter is trained. Needs `pip install ".[bitsandbytes]"`.
#   axo train examples/qlora.yaml
#   axo merge outputs/qlora outputs/qlora-merged
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chat.jsonl
eval_fraction: 0.125
output_dir: outputs/qlora

load_in_4bit: true
use_peft: true
lora_r: 16
lora_alpha: 32

sample_packing: true
max_seq_length: 256
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 1e-3
warmup_steps: 2
eval_on_start: true
logging_steps: 2
