"""`nuq check`: what a bug report needs."""

import argparse
import importlib.metadata
import os
import platform
from typing import Any

import torch

import nuq_observers as nuq
from nuq_observers._kernels import loader, self_check

_PACKAGES = "numpy", "safetensors", "transformers", "accelerate", "torchao", "peft", "gguf"


def run(options: argparse.Namespace) -> dict[str, Any]:
    ours = {"nuq_observers": nuq.__version__, "python": platform.python_version()}
    # Unlike the metadata of PyPI's wheel, torch's own string names the CUDA that it was built for.
    versions = {**ours, "torch": str(torch.__version__), **{n: _version(n) for n in _PACKAGES}}
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    cpu = torch.device("cpu")
    backends = [_backend(cpu, name) for name in loader.cpu_backends()[:-1] or ["generic"]]
    backends += [_backend(gpu, "cuda") for gpu in gpus]
    return {
        "versions": versions,
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "NUQ_BACKEND": os.environ.get("NUQ_BACKEND"),
        "in_use": {str(device): nuq.backend(device) for device in (cpu, *gpus)},
        "gpus": {str(gpu): torch.cuda.get_device_name(gpu) for gpu in gpus},
        "backends": backends,
        "ok": not any(own["error"] or any(own["faults"].values()) for own in backends),
    }


def describe(result: dict[str, Any]) -> str:
    lines = {name: version or "not installed" for name, version in result["versions"].items()}
    lines |= {key: result[key] for key in ("platform", "threads", "NUQ_BACKEND") if result[key]}
    for device, name in result["in_use"].items():
        lines[device] = ", ".join(filter(None, [result["gpus"].get(device), f"uses {name}"]))
    for own in result["backends"]:
        faults = [f"{kernel} {fault}" for kernel, fault in own["faults"].items() if fault]
        failure = own["error"] or "; ".join(faults)
        agreement = f"all {len(own['faults'])} kernels agree with the reference"
        lines[f"{own['device']}, {own['backend']}"] = f"FAILED: {failure}" if failure else agreement
    return "\n".join(f"{key:<15} {value}" for key, value in lines.items())


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _backend(device: torch.device, name: str) -> dict[str, Any]:
    record = {"device": str(device), "backend": name}
    try:
        faults = self_check.compare(loader.unchecked(device, name), device)
    except (OSError, RuntimeError) as error:
        return record | {"error": str(error), "faults": {}}
    return record | {"error": None, "faults": faults}
