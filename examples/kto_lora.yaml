# KTO on completions that are each labelled true or false, training a LoRA adapter.
#   axo train examples/kto_lora.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/verdicts.jsonl
eval_fraction: 0.25
output_dir: outputs/kto-lora

use_peft: true
objective: kto
kto_beta: 0.1

per_device_train_batch_size: 8
num_train_epochs: 2
learning_rate: 1e-4
eval_on_start: true
logging_steps: 2
