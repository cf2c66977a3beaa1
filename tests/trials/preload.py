"""Everything slow to import that the forks need."""

import gc
import os
from importlib import import_module

os.environ["TRANSFORMERS_VERBOSITY"] = "error"
for name in ("method.sft", "method.rl.train", "commands.generate", "eval.commands.study"):
    import_module(f"rainbow_padding.{name}")
for name in ("helpers", "torch._dynamo", "torch.distributed.fsdp"):
    import_module(name)
gc.freeze()
