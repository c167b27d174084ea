import importlib
import sys
import warnings

import torch

from benchmarks.harness import matmul_rate

NAMES = ["training", "interventions", "analyses", "scaling"]

warnings.simplefilter("ignore")
print(
    f"torch {torch.__version__}, {torch.get_num_threads()} threads, {matmul_rate() / 1e9:.0f} GFLOP/s"
)
for name in sys.argv[1:] or NAMES:
    importlib.import_module(f"benchmarks.{name}").main()
