model_name_or_path: base
output_dir: sft
dataset: chat.jsonl
chat_template: '{{ strftime_now(''%d %m %Y'') }}{% for m in messages %}<|im_start|>{{ m[''role''] }}

  {{ m[''content''] }}<|im_end|>

  {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant

  {% endif %}'
auto_find_batch_size: true
use_peft: true
lora_r: 2
lora_dropout: 0
max_steps: 3
save_steps: 1
logging_steps: 1
per_device_train_batch_size: 2
optim: sgd
learning_rate: 0.5
bf16: false
progress: none
run_store: none
