"""`axo pack`: a dataset's lengths, what each limit would cut, and the steps with and without packing."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import takewhile
from types import SimpleNamespace

_HELP = """\
usage: axo pack DATA... --model_name_or_path MODEL [--key value ...]
       axo pack CONFIG.yaml [--key value ...]

Tokenises the data as `axo train` would, and reports its lengths, what each max_seq_length would cut, and the steps
and efficiency of an epoch, packed against padded. The model's weights are not loaded.

  --show N                          print the first N samples, with the trained tokens marked
  --capacities N ...                the values of max_seq_length to compare (default: powers of two)
  --ranks N                         the data-parallel processes of the job (default: 1)
  --device_memory GIB               estimate the peak memory, and the max_tokens_per_pass that fits so large a device

Every option of `axo train` is accepted. These change the report:

  --max_seq_length  --excess_length_strategy  --train_on  --columns  --chat_template  --eval_fraction
  --per_device_train_batch_size  --gradient_accumulation_steps  --multipack_real_batches  --dataloader_drop_last
  --sample_packing_bin_size  --sample_packing_group_size  --sample_packing_sequentially  --sample_packing_effort
  --curriculum_sampling  --keep_together  --chat_template_kwargs  --processor_kwargs"""
_NO_LIMIT = 2**31 - 1


@dataclasses.dataclass
class ReportOptions:
    show: int = 0
    capacities: list[int] | None = None
    ranks: int = 1
    device_memory: float | None = None

    def __post_init__(self) -> None:
        if self.show < 0:
            raise ValueError(f"--show is {self.show}, but cannot be negative.")
        if any(capacity < 2 for capacity in self.capacities or ()):
            raise ValueError("--capacities takes numbers of tokens, each 2 or more.")
        if self.device_memory is not None and not 0 < self.device_memory < math.inf:
            raise ValueError(f"--device_memory is {self.device_memory}, but takes a device's size in GiB, such as 80.")


def run(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return
    if not argv:
        raise ValueError("Give the data and --model_name_or_path, or a config. `axo pack --help` lists the options.")
    # Imported here, so that --help does not wait for torch.
    from axo_core.cli import pack_memory, pack_report
    from axo_core.cli.datasets import DataOptions
    from axo_core.cli.job import OPTION_CLASSES
    from axo_core.cli.processing import Processing
    from axo_core.cli.settings import build, read_settings
    from axo_core.data.classes import with_names_as_labels
    from axo_core.data.layouts import layout_of
    from axo_core.data.length_limit import USUAL_LENGTH
    from axo_core.data.mixture import Mixture
    from axo_core.data.prepare import prepare_mixture
    from axo_core.labels import IGNORE
    from axo_core.loading.adapters import adopt_adapter
    from axo_core.loading.model import load_model_config, locate
    from axo_core.loading.options import ModelOptions
    from axo_core.loading.tokenizer import load_tokenizer
    from axo_core.model.structure import context_length
    from axo_core.objectives import objective_of
    from axo_core.trainer.arguments import AxolotlTrainingArguments

    loose = list(takewhile(lambda word: not word.startswith("--"), argv))
    sources = [word for word in loose if not word.lower().endswith((".yaml", ".yml"))]
    words = [word for word in loose if word not in sources] + list(argv[len(loose) :])
    given = read_settings(words, [*OPTION_CLASSES, ReportOptions])
    if sources:
        given["dataset"] = sources
    elif not given.get("dataset"):
        raise ValueError("No data is named. Put it first, as in: axo pack DATA --model_name_or_path MODEL")
    if given.get("objective") == "grpo" or given.get("distill_on_policy"):
        raise ValueError("This objective has nothing to pack ahead, since each step samples its own tokens.")
    data = build(DataOptions, given)
    data.keep(given.get("keep_together"))
    options = build(ModelOptions, given)
    report = build(ReportOptions, given)
    # The arguments are not built: that would ask for the devices which the job will have, and this machine may not.
    args = {field.name: field.default for field in dataclasses.fields(AxolotlTrainingArguments)} | given
    steps = pack_report.Steps(args, report.ranks)
    if options.adapter_path:
        adopt_adapter(options, given)
    options.model_name_or_path = locate(str(options.model_name_or_path))
    tokenizer, _ = load_tokenizer(options)

    chosen = given.get("excess_length_strategy")
    objective, processing = objective_of(SimpleNamespace(**given)), Processing(options, tokenizer, data.keeps_images)

    def prepare(limit: int | None, context: int | None = None) -> Mixture:
        encoder = data.encoder(processing.current, limit, chosen, context, objective.encoder)
        return prepare_mixture(data.dataset, encoder, data.encoding, steps.seed)

    mixture = processing.run(lambda: prepare(_NO_LIMIT))
    whole = mixture.whole()
    lengths = pack_report.Lengths(whole)
    steps.has_groups = layout_of(whole[0]).is_group
    trains_all = "labels" in whole.column_names and all(IGNORE not in labels[1:] for labels in whole[:64]["labels"])
    is_text = data.train_on != "all" and trains_all
    strategy = chosen or ("split" if is_text else "drop")
    print(pack_report.histogram(lengths), end="\n\n")
    print(pack_report.capacities(lengths, steps, report.capacities, strategy), end="\n\n", flush=True)

    if lengths.sides.max() > (steps.limit or USUAL_LENGTH):
        context = None if steps.limit else context_length(load_model_config(options))
        mixture = prepare(steps.limit, context)
    dataset = mixture.split(data.eval_fraction)[0] if data.eval_fraction else mixture.whole()
    kept = pack_report.Lengths(dataset)
    print(pack_report.verdict(kept, steps))
    if processing.processor is not None:
        print(pack_report.images(dataset, kept))
    print(pack_report.sharing(dataset, steps), flush=True)
    if report.device_memory is not None:
        question = pack_memory.question(given, kept, steps, report.device_memory)
        print(f"\n{pack_memory.report(question, pack_memory.ask(question), report.device_memory)}")
        if processing.processor is not None:
            print("The estimate is for rows of text as long as these. The vision tower's activations come on top.")
    if report.show:
        shown = with_names_as_labels(dataset.take(min(report.show, len(dataset))))
        for index, row in enumerate(shown):
            print(f"\n{pack_report.sample(index, row, tokenizer, has_targets=not objective.has_scalar_head)}")
