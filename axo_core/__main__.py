"""`python -m axo_core`, which is also what `torchrun -m` and `accelerate launch -m` start."""

import sys

from axo_core.cli.entry import run

if __name__ == "__main__":
    sys.exit(run())
