"""One launch that runs many layouts: `python -m tests.parallel.worker FOLDER JOBS.json`."""

import gc
import json
import sys
import time
from pathlib import Path

import torch.distributed as dist
from datasets import Dataset
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from axo_core import AxolotlTrainer
from axo_kernels import chunked
from tests.parallel import cases
from tests.parallel.engines import engine, in_use
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer


def layout_job(folder, name, case, degree, scheme, resume):
    split = {"sequence_parallel_degree": degree, "sequence_parallel_scheme": scheme} if degree > 1 else {}
    with engine(name) as options:
        trainer = cases.run(case, folder, **options, **split)
        facts = {"engine": in_use(trainer), "scheme": getattr(trainer, "_sequence_scheme", None)}
    if resume:
        with engine(name) as options:
            cases.run(case, folder / "resumed", folder / "checkpoint-1", **options, **split)
    return facts


class Recording(AxolotlTrainer):
    """Notes the first token of each sample trained on, which the tests make unique."""

    def count_items(self, batch):
        if self.model.training or not hasattr(self, "seen"):
            starts = batch["position_ids"] == 0 if "position_ids" in batch else None
            firsts = (
                batch["input_ids"][:, 0] if starts is None else batch["input_ids"][starts & (batch["sample_ids"] >= 0)]
            )
            self.seen = [*getattr(self, "seen", []), firsts.tolist()]
        return super().count_items(batch)


def numbered(lengths):
    return [{"input_ids": [3 + i] * length, "labels": [3 + i] * length} for i, length in enumerate(lengths)]


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def error_of(action):
    try:
        action()
    except ValueError as error:
        return str(error)


def behaviours(folder):
    """Facts about two ranks that are not comparisons with one process."""
    packed, facts = {"sample_packing": True, "max_seq_length": 8}, {}

    def train(rows, cls=Recording, **options):
        trainer = make_trainer(folder, tiny_model(), rows, cls, **options)
        trainer.train()
        return {
            "seen": everyone(trainer.seen),
            "steps": everyone(trainer.state.global_step),
            "log": trainer.state.log_history,
        }

    facts["three bins"] = train(numbered([8, 8, 8]), **packed)
    facts["eight rows"] = train(numbered([6] * 8), sequence_parallel_degree=2, include_num_input_tokens_seen="all")

    class Drawn(Recording):
        def _get_train_sampler(self, dataset):
            import torch

            torch.manual_seed(dist.get_rank())  # as dropout would, this puts the ranks' generators out of step
            return WeightedRandomSampler([1] * 12, 12, replacement=False)

    class Sharded(Recording):
        def _get_train_sampler(self, dataset):
            return DistributedSampler(dataset)

    for cls in (Drawn, Sharded):
        facts[f"{cls.__name__} packed"] = train(numbered([2, 3, 5] * 4), cls, **packed)
        facts[f"{cls.__name__} padded"] = train(numbered([2, 3, 5] * 4), cls)

    class OwnKeys(Recording):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            rank = dist.get_rank()
            self.store_metrics({f"only_{rank}": rank + 1, "both": rank}, weight=1 + 2 * rank)
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    facts["own keys"] = train(numbered([8, 8]), OwnKeys, **packed)

    trainer = make_trainer(folder, tiny_model(), numbered([8] * 5), **packed)
    if dist.get_rank() == 0:
        facts["length alone"] = len(trainer.get_train_dataloader())
        trainer.log({"note": 1.0})
    for name, options in (("packed", packed), ("padded", {})):
        trainer = make_trainer(folder, tiny_model(), **options)
        facts[f"one row {name}"] = trainer.evaluate(Dataset.from_list(token_rows([7])))["eval_loss"]
        facts[f"three rows {name}"] = trainer.evaluate(Dataset.from_list(token_rows([3, 8, 5])))["eval_loss"]
    subset = type("Subset", (AxolotlTrainer,), {"_get_eval_sampler": lambda self, data: range(8)})
    trainer = make_trainer(folder, tiny_model(), cls=subset, per_device_eval_batch_size=2)
    facts["subset"] = trainer.evaluate(Dataset.from_list(token_rows(range(3, 12))))["eval_loss"]
    unequal = numbered([8, 3, 4 + dist.get_rank()])
    facts["other data"] = everyone(error_of(make_trainer(folder, tiny_model(), unequal, **packed).train))
    facts["degree 3"] = error_of(lambda: make_trainer(folder, tiny_model(), sequence_parallel_degree=3))
    return facts


def main(folder, jobs):
    facts = {}
    chunked._CPU_ROWS = 8  # so that the head takes several chunks, as on real batches
    for job in jobs:
        gc.freeze()  # or each train() would spend most of its time collecting garbage
        start = time.process_time()
        name = "-".join(map(str, job))
        facts[name] = layout_job(folder / name, *job) if job[1:] else behaviours(folder / name)
        if dist.get_rank() == 0:
            print(f"finished {name} in {time.process_time() - start:.1f} s", flush=True)
            (folder / "facts.json").write_text(json.dumps(facts))

    class Failing(AxolotlTrainer):
        def compute_loss(self, *args, **kwargs):
            if dist.get_rank() == 1:
                raise RuntimeError("the failure that ends this job")
            return super().compute_loss(*args, **kwargs)

    # The other ranks wait for this one inside attention.
    make_trainer(folder, tiny_model(), cases.SAMPLES, Failing, sequence_parallel_degree=2).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text()))
