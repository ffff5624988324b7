"""The trainers that `training_throughput.py` compares, each at its fastest: no logging or saving."""

import copy

import torch
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer, TrainingArguments

from axo_kernels import cpu_matmul

PAIRED = ("orpo", "dpo", "reward")
OBJECTIVES = {
    "sft": {},
    "orpo": {"orpo_alpha": 0.1},
    "dpo": {"objective": "dpo"},
    "reward": {"objective": "reward"},
    "kto": {"objective": "kto"},
    "distill": {"objective": "distill", "distill_alpha": 1.0},
}


def common(job):
    cuda = torch.cuda.is_available()
    return {
        "output_dir": job["folder"],
        "use_cpu": not cuda,
        "bf16": cuda or job["bf16"],
        "activation_checkpointing": job["checkpointing"],
        "num_train_epochs": 2,  # the first is the warm-up
        "learning_rate": 1e-5,
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": cuda,
    }


def batches(job, micro_batch=None):
    """A step has the same samples whatever its micro-batch."""
    size = micro_batch or job["batch_size"]
    steps = {"gradient_accumulation_steps": job["batch_size"] // size, "train_sampling_strategy": "sequential"}
    return {"per_device_train_batch_size": size, **steps}


def ordered(data, grouped):
    """The samples come shuffled. `group_by_length` leaves so few as they are, so grouping sorts them outright.

    The longest come first, as they do there, so the warm-up touches all the memory that a step needs.
    """
    sides = [name for name in data.column_names if name.endswith("input_ids")]
    return Dataset.from_list(sorted(data, key=lambda row: -max(len(row[name]) for name in sides))) if grouped else data


def stock(model, tokenizer, data, job, grouped=False, micro_batch=None, **options):
    args = TrainingArguments(**common(job), **batches(job, micro_batch), **options)
    return Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), ordered(data, grouped))


def stock_flattened(model, tokenizer, data, job):
    """One row with no padding. Without a cache or a mask, transformers keeps its samples apart by their positions."""
    model.config.use_cache = False
    return Trainer(model, TrainingArguments(**common(job), **batches(job)), DataCollatorWithFlattening(), data)


def trl_sft(model, tokenizer, data, job, grouped=False, micro_batch=None, rows=0):
    from trl import SFTConfig, SFTTrainer

    layout = {"max_length": None, **batches(job, micro_batch)}
    if rows:
        length = -(-job["step_tokens"] // rows)
        layout = {"packing": True, "max_length": max(length, job["longest"]), "per_device_train_batch_size": rows}
    return SFTTrainer(
        model, SFTConfig(**common(job), **layout), train_dataset=ordered(data, grouped), processing_class=tokenizer
    )


def trl_orpo(model, tokenizer, data, job, grouped=False, micro_batch=None):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    class OnTokens(ORPOTrainer):
        """TRL's trainer on the very tokens that the others get."""

        def tokenize_row(self, row, *_, **__):
            sides = {"chosen": "", "rejected": "rejected_"}
            made = {
                f"{side}_{name}": row[key + name] for side, key in sides.items() for name in ("input_ids", "labels")
            }
            return made | {f"{side}_attention_mask": [1] * len(made[f"{side}_input_ids"]) for side in sides}

    data = Dataset.from_list([{**row, "prompt": "p", "chosen": "c", "rejected": "r"} for row in ordered(data, grouped)])
    args = ORPOConfig(**common(job), **batches(job, micro_batch), beta=0.1, remove_unused_columns=False)
    trainer = OnTokens(model=model, args=args, train_dataset=data, processing_class=tokenizer)
    trainer.train_dataset = trainer.train_dataset.remove_columns(["input_ids", "labels"])
    return trainer


def trl_dpo(model, tokenizer, data, job, grouped=False, micro_batch=None):
    from trl import DPOConfig, DPOTrainer

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    def sides(row):
        prompt = next(at for at, label in enumerate(row["labels"]) if label != -100)
        chosen, rejected = row["input_ids"], row["rejected_input_ids"]
        return {"prompt_ids": chosen[:prompt], "chosen_ids": chosen[prompt:], "rejected_ids": rejected[prompt:]}

    data = Dataset.from_list([sides(row) for row in ordered(data, grouped)])
    reference = None if job["lora"] else copy.deepcopy(model)
    args = DPOConfig(**common(job), **batches(job, micro_batch), max_length=None)
    return OnTokens(model, reference, args, train_dataset=data, processing_class=tokenizer)


def trl_reward(model, tokenizer, data, job, grouped=False, micro_batch=None):
    from trl import RewardConfig, RewardTrainer

    sides = [
        {"chosen_ids": row["input_ids"], "rejected_ids": row["rejected_input_ids"]} for row in ordered(data, grouped)
    ]
    args = RewardConfig(**common(job), **batches(job, micro_batch), max_length=None)
    return RewardTrainer(model, args, train_dataset=Dataset.from_list(sides), processing_class=tokenizer)


def trl_kto(model, tokenizer, data, job, grouped=False, micro_batch=None):
    from trl import KTOConfig, KTOTrainer

    class OnTokens(KTOTrainer):
        """It keeps the order, and mismatches completions within each batch as TRL does."""

        def _prepare_dataset(self, dataset, *_):
            def rotated(batch):
                return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}

            return dataset.map(rotated, batched=True, batch_size=micro_batch or job["batch_size"])

    def parts(row):
        ids, prompt = row["input_ids"], row["labels"].count(-100)
        return {"prompt_ids": ids[:prompt], "completion_ids": ids[prompt:], "label": row["label"]}

    data = Dataset.from_list([parts(row) for row in ordered(data, grouped)])
    reference = None if job["lora"] else copy.deepcopy(model)
    args = KTOConfig(**common(job), **batches(job, micro_batch), max_length=None)
    return OnTokens(model, reference, args, train_dataset=data, processing_class=tokenizer)


def trl_distill(model, tokenizer, data, job, grouped=False, micro_batch=None):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    off_policy = {"lmbda": 0, "beta": 0, "seq_kd": False, "temperature": 1.0}
    args = GKDConfig(**common(job), **batches(job, micro_batch), **off_policy, max_length=None)
    collator = DataCollatorForSeq2Seq(tokenizer)
    return GKDTrainer(model, job["teacher"], args, collator, ordered(data, grouped), processing_class=tokenizer)


def axo(model, tokenizer, data, job, packed=False, onednn=True, **options):
    """With no option of its own, unless it is packed or has shots."""
    from axo_core import AxolotlTrainer, AxolotlTrainingArguments

    if not onednn:
        cpu_matmul.mkl_is_slow = lambda: False
    options |= OBJECTIVES[job["task"]]
    layout = batches(job)
    if packed or job["shots"]:
        layout = {"sample_packing": True, "max_seq_length": job["step_tokens"], "per_device_train_batch_size": 1}
    if job["shots"]:
        layout |= {"tree_packing": True, "max_seq_length": 4096}
    args = AxolotlTrainingArguments(**common(job), **layout, **options, progress="none")
    return AxolotlTrainer(model, args, train_dataset=data, processing_class=tokenizer, teacher_model=job["teacher"])


def layouts(name, build, smallest=1):
    """A peer with a step as one padded batch, as one of samples sorted by length, and in its smallest micro-batches.

    The last has the least padding and memory, and the thinnest matmuls.
    """
    return {
        f"{name}-padded": (build, {}),
        f"{name}-grouped": (build, {"grouped": True}),
        f"{name}-accumulated": (build, {"grouped": True, "micro_batch": smallest}),
    }


OURS = {"axo": (axo, {})}
CONTENDERS = {
    "sft": {
        **OURS,
        **layouts("stock", stock),
        "stock-flattened": (stock_flattened, {}),
        **layouts("trl", trl_sft),
        "trl-packed": (trl_sft, {"rows": 1}),
        "trl-packed-short": (trl_sft, {"rows": 4}),  # shorter rows make its dense attention mask cheaper
    },
    "orpo": OURS | layouts("trl", trl_orpo),
    "dpo": OURS | layouts("trl", trl_dpo),
    "reward": OURS | layouts("trl", trl_reward),
    "kto": OURS | layouts("trl", trl_kto, smallest=2),  # its baseline needs another row's completion
    "distill": OURS | layouts("trl", trl_distill),
}
ON_REQUEST = {
    "stock-liger": (stock, {"grouped": True, "use_liger_kernel": True}),  # for SFT on a GPU
    "axo-unfused": (axo, {"fused_layers": False}),
    "axo-packed": (axo, {"packed": True}),
    "axo-passes": (axo, {"max_tokens_per_pass": 512}),  # for the least memory
    "axo-trees": (axo, {"packed": True, "tree_packing": True}),
    "axo-mkl": (axo, {"onednn": False}),  # what the choice of the matmul library is worth
    "axo-compiled": (axo, {"torch_compile": True}),
    "axo-fp8": (axo, {"torch_compile": True, "fp8": True}),
}
