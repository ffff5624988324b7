model_name_or_path: base
dataset: chat.jsonl
output_dir: channel
max_steps: 4
save_steps: 2
per_device_train_batch_size: 1
optim: sgd
run_store: none
chat_template: "{% for m in messages %}<|im_start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' and not m.tool_calls }}{{ ':' if m.role != 'assistant' }}{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}</call>{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}"
