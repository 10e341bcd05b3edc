"""From a float network to a C program for a microcontroller.

Trains the conv net of qat_apot.py, fine-tunes it as an all-integer model, compiles the exported C,
and classifies the test set with it. Needs scikit-learn and a C compiler:

    python tutorials/apot_to_c.py --bits 3
"""

import argparse
import subprocess
from pathlib import Path

import torch
from qat_apot import ConvNet, digits, report, train

import nuq_observers as nuq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=4, choices=range(2, 7))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    training, test = digits()
    images, labels = test

    model = ConvNet()
    train(model, training, arguments.epochs, 3e-3)
    report("float", model, test)

    apot = nuq.APoTObserver.with_args(bits=arguments.bits)
    qconfig = nuq.qconfig(apot.with_args(axis=0), apot.with_args(momentum=0.05))
    prepared = nuq.integer.prepare_qat(model, qconfig, example=training[0][:1])
    train(prepared, training, arguments.epochs, 1e-3)
    report("QAT", prepared, test)

    # This raises OverflowError if any input could overflow the chip's accumulators.
    chip = nuq.integer.convert(prepared, accumulator_bits=24)
    print(chip.cost())

    folder = arguments.output.resolve()
    chip.export_c(folder, name="digits", examples=training[0][:8])
    sources, program = [folder / "digits.c", folder / "digits_test.c"], folder / "digits_test"
    subprocess.run(["cc", "-std=c99", "-O2", *sources, "-o", program], check=True)
    subprocess.run([program], check=True)  # It checks itself against the golden vectors.

    # With "-" the program reads codes from stdin, and writes the codes of the logits.
    given = chip.encode(images).numpy().tobytes()
    answer = subprocess.run([program, "-"], input=given, capture_output=True, check=True).stdout
    codes = torch.tensor(list(answer)).view(len(images), -1)
    print(f"{'C':10} {(codes.argmax(1) == labels).float().mean():.1%}")
    print(f"{(codes != prepared.codes(images)).sum()} codes differ from the trained model's.")


if __name__ == "__main__":
    main()
