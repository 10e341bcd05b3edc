"""Run by torchrun. Each rank prints the batches that it ran."""

import datetime
import os
import sys
from pathlib import Path

import pytest
import torch

import nuq_observers as nuq
from nuq_observers.adapters.hf import folders

sys.path.insert(0, str(Path(__file__).parents[2]))
import tiny

batches, seen = tiny.batches(5), set()


def note(module, args):
    if isinstance(module, torch.nn.Embedding):
        seen.update(i for i, batch in enumerate(batches) if batch["input_ids"].equal(args[0]))


def without_data(suffix):
    nuq.hf.quantize_to_folder(sys.argv[1], sys.argv[2] + suffix, progress=False)


is_first = os.environ["RANK"] == "0"
torch.nn.modules.module.register_module_forward_pre_hook(note)
nuq.hf.quantize_to_folder(*sys.argv[1:], nuq.hf.NuqConfig(4, 32), batches, progress=False)
sys.stdout.write(f"{os.environ['RANK']}:{','.join(map(str, sorted(seen)))}\n")

if is_first:
    with nuq.merge_across(None):
        without_data("-alone")
    folders._PATIENCE = datetime.timedelta(seconds=0.1)
    with pytest.raises(RuntimeError, match="other ranks have not called"):
        without_data("-never")
store = torch.distributed.FileStore(sys.argv[2] + "-store", 2)
torch.distributed.init_process_group("gloo", store=store, rank=int(not is_first), world_size=2)
if is_first:
    without_data("-local")
torch.distributed.barrier()
with nuq.merge_across(torch.distributed.group.WORLD):
    without_data("-shared")
torch.distributed.destroy_process_group()
