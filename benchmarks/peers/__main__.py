"""Calls `module.function` with a JSON list of arguments, and prints its figures as the last line."""

import importlib
import json
import sys

module, function = sys.argv[1].split(".")
measure = getattr(importlib.import_module(f"benchmarks.peers.{module}"), function)
print(json.dumps(measure(*json.loads(sys.argv[2]))))
