"""What a bare `axo train --help` prints. It imports no library, so that it shows at once."""

from collections.abc import Sequence

# Written out, because reading it from the dataclasses means importing torch. A test holds it to their defaults.
OVERVIEW = """\
usage: axo train [CONFIG.yaml] [--key value ...]

Fine-tunes a causal language model. Every option is a key in the config and a flag, and the flag wins.

  axo train --model_name_or_path MODEL --dataset chat.jsonl --sample_packing --use_peft --output_dir out
  torchrun --nproc-per-node 4 -m axo_core train config.yaml --resume_from_checkpoint auto

Data:
  --dataset                      files, folders, globs or Hub names (name:config@split)
  --eval_dataset                 evaluation data, or a mapping of named sets
  --eval_fraction                or the share of dataset to hold out
  --train_on                     auto, assistant, last, each_turn or all [auto]
  --columns                      your names for the usual columns: '{prompt: q, completion: a}'
  --chat_template                Jinja text, a file, chatml, plain or none
  --max_seq_length               the longest sample, in tokens; unset, the model's context
  --excess_length_strategy       drop, truncate, split or raise; unset, text is split and the rest dropped

Model:
  --model_name_or_path           a folder or a Hub name
  --dtype                        the weights' type; auto trains in float32 [auto]
  --use_peft                     train a LoRA adapter [false]
  --lora_r                       its rank [16]
  --lora_alpha                   its scale, over the rank [32]
  --lora_target_modules          names, or one regex; unset, all linear layers
  --load_in_4bit                 QLoRA [false]
  --adapter_path                 an adapter to continue
  --eos_token                    the end token, added if it is new
  --added_tokens                 further tokens to add and train

Training:
  --output_dir                   where checkpoints and the result go
  --resume_from_checkpoint       auto (continue or start), or a checkpoint's folder
  --sample_packing               fill each row with several samples [false]
  --tree_packing                 also compute each shared prefix once [false]
  --objective                    what to train, such as dpo or grpo; `--help objective` lists all
  --orpo_alpha                   train ORPO on preference pairs, with this weight (such as 0.1)
  --teacher_model_name_or_path   the teacher for distill
  --num_train_epochs             passes over the data [3]
  --max_steps                    or a number of optimizer steps
  --learning_rate                the peak rate; 2e-4 for SFT with LoRA [5e-05]
  --lr_scheduler_type            linear, cosine, constant and others [linear]
  --warmup_steps                 a count, or a fraction of the run [0]
  --per_device_train_batch_size  samples; with packing, multiples of max_seq_length or 2048 [8]
  --gradient_accumulation_steps  micro-batches in a step [1]
  --activation_checkpointing     recompute activations to save memory [false]
  --bf16                         compute in bfloat16; unset, on a GPU or CPU that has it; other GPUs get fp16
  --sequence_parallel_degree     ranks that share each row [1]
  --logging_steps                steps between logs [10]
  --save_steps                   steps between checkpoints [500]
  --check_exactness              only compare the gradient in several layouts [false]
  --progress                     auto, panel, bar, plain or none [auto]

These are the common options, with [defaults]. `axo train --help WORD` searches all; `--help all` lists them."""


def asked_about(argv: Sequence[str]) -> str | None:
    """The word after --help, which is empty if there is none. None if there is no --help."""
    for word, following in zip(argv, [*argv[1:], ""], strict=False):
        if word in ("-h", "--help"):
            return following.lstrip("-").lower().replace("-", "_")
    return None
