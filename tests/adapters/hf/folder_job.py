"""Run by torchrun. Each rank prints the batches that it ran."""

import os
import sys
from pathlib import Path

import torch

import nuq_observers as nuq

sys.path.insert(0, str(Path(__file__).parents[2]))
import tiny

batches, seen = tiny.batches(5), set()


def note(module, args):
    if isinstance(module, torch.nn.Embedding):
        seen.update(i for i, batch in enumerate(batches) if batch["input_ids"].equal(args[0]))


torch.nn.modules.module.register_module_forward_pre_hook(note)
nuq.hf.quantize_to_folder(*sys.argv[1:], nuq.hf.NuqConfig(4, 32), batches, progress=False)
sys.stdout.write(f"{os.environ['RANK']}:{','.join(map(str, sorted(seen)))}\n")
