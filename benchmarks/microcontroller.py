"""Flash, RAM and instructions of the exported C on an emulated Cortex-M4, beside CMSIS-NN.

It needs Debian's gcc-arm-none-eabi and qemu-system-arm, and for CMSIS-NN libnewlib-arm-none-eabi.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cmsis_nn
import networks
import timing
import torch
from torch import Tensor, nn

import nuq_observers as nuq

NETWORKS = {
    "DS-CNN": (networks.ds_cnn, (1, 49, 10)),
    "ResNet-8": (networks.resnet8, (3, 32, 32)),
    "Autoencoder": (networks.autoencoder, (640,)),
}
COMPILER = "arm-none-eabi-gcc", "-mcpu=cortex-m4", "-O2", "-nostdlib"
SECTIONS = "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"
BOARD = "qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-icount", "shift=0"
UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)
APOT, FITTED = nuq.APoTObserver.with_args, nuq.OptimalObserver.with_args
QCONFIGS = {
    "APoT W4A4": nuq.qconfig(APOT(bits=4, axis=0), APOT(bits=4)),
    "APoT W4A8": nuq.qconfig(APOT(bits=4, axis=0), APOT(bits=8)),
    "APoT W4, uniform A8": nuq.qconfig(APOT(bits=4, axis=0)),
    "Fitted W4A4": nuq.qconfig(FITTED(bits=4, axis=0), FITTED(bits=4)),
    "APoT W2A2": nuq.qconfig(APOT(bits=2, axis=0), APOT(bits=2)),
    "Uniform W8A8": nuq.qconfig(UNIFORM),
}


def measured(folder: Path, *options: object, is_ours: bool = True) -> tuple[int, int, str]:
    """Bytes of flash and of RAM with the stack, and million instructions. Wrong codes raise."""

    def output_of(*command: object, check: bool = True) -> str:
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        words = list(map(str, command))
        return subprocess.run(words, cwd=folder, check=check, text=True, **pipes).stdout

    build = *COMPILER, *SECTIONS, *["-ffreestanding"] * is_ours, "model.c"
    output_of(*build, *options, "-e", "model_run", "-o", "alone")
    text, data, zeroed = map(int, output_of("arm-none-eabi-size", "alone").split()[6:9])
    bench = "-DNUQ_MPS2", "-Wl,--section-start=.vectors=0", "-Wl,-u,vectors", "model_test.c"
    output_of(*build, *bench, *options, "-o", "bench")
    said = output_of(*BOARD, "-kernel", "bench", check=is_ours)
    thousands, stack = map(int, re.search(r"(\d+) thousand .* (\d+) bytes", said).groups())
    return text + data, data + zeroed + stack, f"{thousands / 1000:.2f}"


def rows(model: nn.Module, batches: Tensor, folder: Path, peer: Path | None) -> Iterator[list]:
    for name, qconfig in QCONFIGS.items():
        prepared = nuq.integer.prepare(model, qconfig, batches[0])
        for batch in batches:
            prepared(batch)
        chip = nuq.integer.convert(prepared, progress=False)
        chip.export_c(folder, examples=batches[0, :1])
        cost, (flash, ram, millions) = chip.cost(), measured(folder)
        sizes = (f"{size:,}" for size in (flash, cost.flash_bytes, ram, cost.ram_bytes))
        yield [name, *sizes, millions, measured(folder, "-U__ARM_FEATURE_SIMD32")[2]]
    for bits in (8, 4) if peer else ():
        (folder / "model.c").write_text(cmsis_nn.source(chip, bits))
        flash, _, millions = measured(folder, *cmsis_nn.library(peer), is_ours=False)
        yield [f"CMSIS-NN, W{bits}A8", f"{flash:,}", "", "", "", millions, ""]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--cmsis-nn", type=Path, help="a checkout of its version 5")
    arguments = parser.parse_args()
    timing.set_up(threads=1)
    for name in arguments.networks:
        build, shape = NETWORKS[name]
        model, batches = build(), torch.randn(8, 8, *shape)
        for batch in list(batches) * 4:  # So that the BatchNorms have statistics.
            model(batch)
        header = [
            name,
            "Flash",
            "Predicted",
            "RAM",
            "Predicted",
            "Million instructions",
            "Portable",
        ]
        with tempfile.TemporaryDirectory() as folder:
            timing.print_table(
                header, rows(model.eval(), batches, Path(folder), arguments.cmsis_nn)
            )


if __name__ == "__main__":
    main()
