model_name_or_path: base
dataset: chat.jsonl
eval_dataset: chat.jsonl
output_dir: run
chat_template: "{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
added_tokens: ["<eot>"]
use_peft: true
lora_r: 2
lora_target_modules: [q_proj, v_proj]
sample_packing: true
max_seq_length: 64
learning_rate: 0.01
lr_scheduler_type: constant
max_steps: 2
eval_steps: 1
save_steps: 1
metric_for_best_model: perplexity
run_store: none
