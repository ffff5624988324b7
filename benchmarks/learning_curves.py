"""Held-out reward during a GRPO run, on several seeds, as the table that plots.py draws.

    python benchmarks/learning_curves.py

Each seed runs examples/grpo_lora.yaml in a fresh process, and holds out other prompts. Any further flag goes to
`axo train`. Run it from the repository's root.
"""

import argparse
import tempfile
import time

from processes import in_fresh_process


def curve(config, flags, seed, metric):
    """The metric at each evaluated step, and the run's seconds."""
    from axo_core import main

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        unrecorded = ["--output_dir", folder, "--run_store", "none", "--save_strategy", "no", "--progress", "plain"]
        history = main(argv=[config, "--seed", seed, *unrecorded, *flags]).state.log_history
    return {entry["step"]: entry[metric] for entry in history if metric in entry}, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--config", default="examples/grpo_lora.yaml")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--metric", default="eval_rewards/starts_with_answer/mean")
    options, flags = parser.parse_known_args()
    curves, seconds = {}, {}
    for seed in options.seeds:
        curves[seed], seconds[seed] = in_fresh_process(curve, options.config, flags, seed, options.metric)
    steps = list(curves[options.seeds[0]])
    print("| seed |", *(f"step {step} |" for step in steps), "seconds |")
    print("|---" * (len(steps) + 2) + "|")
    for seed, values in curves.items():
        print(f"| {seed} |", *(f"{values[step]:.3f} |" for step in steps), f"{seconds[seed]:.0f} |")


if __name__ == "__main__":
    main()
