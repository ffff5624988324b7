model_name_or_path: base
dataset: chat.jsonl
output_dir: handoff
max_steps: 4
save_steps: 2
per_device_train_batch_size: 1
optim: sgd
run_store: none
chat_template: "{% for m in messages %}<|{{ m.role.replace('tool', 'observation') }}|>{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}</call>{% endfor %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
