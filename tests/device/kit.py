"""What `make gpu-check` carries to a machine that has only torch, numpy and pytest.

`pack` runs where there is a network, and `install` on that machine.
"""

import argparse
import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
KIT, PIP = ROOT / "build/gpu-kit", (sys.executable, "-m", "pip", "--quiet")
NAME, PRESENT = "nuq_observers", ["torch", "numpy", "pytest"]


def needs(name, without, extras=("",), found=None):
    """The installed version of all that a package needs. The search stops at `without`."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found, without = {} if found is None else found, set(map(canonicalize_name, without))
    for own in map(Requirement, importlib.metadata.requires(name) or ()):
        applies = own.marker is None or any(own.marker.evaluate({"extra": e}) for e in extras)
        if applies and (key := canonicalize_name(own.name)) not in {*found, *without}:
            found[key] = importlib.metadata.version(key)
            needs(key, without, ("", *own.extras), found)
    return found


def pack(python, present):
    """The package with its CUDA kernels, and wheels of the versions that are installed here."""
    for old in KIT.glob("*.whl"):
        old.unlink()
    versions = needs(NAME, PRESENT + present, ("", "transformers"))
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]
    target = f"--python-version={python}", "--platform=manylinux2014_x86_64", *platforms
    if wanted := [f"{name}=={version}" for name, version in versions.items()]:
        options = "--no-deps", "--only-binary=:all:", *target, "--dest", KIT
        subprocess.run([*PIP, "download", *options, *wanted], check=True)
    _build(KIT, f"--config-settings=build-dir={KIT}-build")
    print(f"{KIT} holds {sum(path.stat().st_size for path in KIT.iterdir()) / 2**20:.0f} MiB")


def install(folder):
    """Unpacks what this machine lacks. Without a kit, its own nvcc has to build the package."""
    wheels = {path.name.partition("-")[0]: path for path in KIT.glob("*.whl")}
    if NAME not in wheels:
        _build(folder, "--no-index", "--config-settings=cmake.define.NUQ_CUDA_ARCHITECTURES=native")
        (wheels[NAME],) = folder.glob(f"{NAME}-*.whl")
    for name, path in wheels.items():
        if name == NAME or not _is_new_enough(name, path.name.split("-")[1]):
            print("unpacking", path.name)
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(folder)


def _is_new_enough(name, version):
    from packaging.version import Version  # pytest needs it.

    try:
        return Version(importlib.metadata.version(name)) >= Version(version)
    except importlib.metadata.PackageNotFoundError:
        return False


def _build(folder, *options):
    cuda = "--config-settings=cmake.define.NUQ_CUDA=ON"
    command = "wheel", "--no-deps", "--no-build-isolation", cuda, *options, "--wheel-dir", folder
    subprocess.run([*PIP, *command, ROOT], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(required=True)
    (packing := steps.add_parser("pack")).set_defaults(step=pack)
    packing.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    packing.add_argument("--present", nargs="*", default=[], help="other packages that it has")
    (installing := steps.add_parser("install")).set_defaults(step=install)
    installing.add_argument("folder", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("step")(**arguments)
