model_name_or_path: example/model-0.5b-instruct
dataset_name: example/preferences
loss_type: simpo
cpo_alpha: 0.0
beta: 2.5
simpo_gamma: 1.0
output_dir: outputs/aligned
