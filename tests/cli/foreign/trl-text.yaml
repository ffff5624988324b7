model_name_or_path: example/model-0.5b
dataset_name: example/instructions
dataset_text_field: body
max_length: 64
output_dir: outputs/text
