import pytest
from toolchain import CHECKSUMS, OPTIONS, SOURCE, output_of, require

from nuq_observers._kernels import loader


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """checksums.cpp, compiled for this machine and ready to link."""
    require("g++")
    path = tmp_path_factory.mktemp("driver") / "checksums.o"
    output_of("g++", *OPTIONS, "-O1", f"-I{SOURCE}", "-c", CHECKSUMS, "-o", path)
    return path


@pytest.fixture(scope="session")
def checksums(driver):
    """Those of the installed generic kernels, which test_parity.py holds to the reference."""
    program = driver.with_name("installed")
    library = loader._find("libnuq_cpu.so").resolve()
    output_of("g++", driver, library, f"-Wl,-rpath,{library.parent}", "-o", program)
    lines = output_of(program, 0).splitlines()
    succeeded = {line.split()[0] for line in lines if line.split()[1] == "0"}
    assert len(succeeded) == 19
    return lines
