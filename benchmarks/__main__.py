import importlib
import sys

NAMES = ["training"]

for name in sys.argv[1:] or NAMES:
    importlib.import_module(f"benchmarks.{name}").main()
