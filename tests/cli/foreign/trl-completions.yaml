model_name_or_path: example/model-0.5b
dataset_name: example/completions
max_length: 64
output_dir: outputs/completions
