model_name_or_path: example/model-0.5b
dataset_name: example/preferences
beta: 0.1
learning_rate: 8e-6
use_peft: true
lora_target_modules: all-linear
output_dir: outputs/orpo
