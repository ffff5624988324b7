model_name_or_path: base
dataset: chat.jsonl
output_dir: closed-thought
max_steps: 4
save_steps: 2
per_device_train_batch_size: 1
optim: sgd
run_store: none
chat_template: "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}</call>{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant:<think></think>' if add_generation_prompt }}"
