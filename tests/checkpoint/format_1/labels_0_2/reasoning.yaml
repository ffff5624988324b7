model_name_or_path: base
dataset: reasoning.jsonl
output_dir: reasoning
max_steps: 4
save_steps: 2
per_device_train_batch_size: 1
optim: sgd
run_store: none
chat_template: '{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.reasoning_content if loop.last }}{{ m.content }}<|im_end|>{% endfor %}{{ ''<|im_start|>assistant:'' if add_generation_prompt }}'
