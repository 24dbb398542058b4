"""Run the kernels' tests on an emulated 64-bit Arm. It needs Debian with `qemu-user`, and changes only one folder."""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EMULATOR = "qemu-aarch64"
PROCESSOR = "neoverse-n1"
CPUINFO = """processor : 0
Features : fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm asimddp
CPU implementer : 0x41
CPU part : 0xd0c
"""
"""What Linux says of that processor. LLVM reads it, and would otherwise get the real one's."""
PLATFORMS = ["manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64"]
KERNEL_TESTS = ["-m", "pytest", "-m", "not gpu and not gpu_emulated", "tests/codegen", "tests/backends/cpu"]


def unpack_python(folder: Path) -> Path:
    """Debian's, with the libraries that it and the wheels need. apt is told that nothing is installed yet."""
    state = folder / "apt"
    for part in ("lists", "archives"):
        (state / part / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::Cache": state,
        "Dir::State": state,
        "Dir::State::status": state / "status",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"], check=True)
    system = folder / "system"
    for package in state.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, system], check=True)
    return system


def install_wheels(version: str, target: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--only-binary=:all:", f"--target={target}"]
    platform = [f"--python-version={version}", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*pip, *platform, "--editable", f"{ROOT}[test,onnx]"], check=True)


def make_python(python: Path) -> None:
    """A virtual environment. Its Python is a script that starts the emulator, so tests can start more of them."""
    folder = python.parents[1]
    system = unpack_python(folder)
    (system / "proc").mkdir(exist_ok=True)
    (system / "proc/cpuinfo").write_text(CPUINFO)
    real = (system / "usr/bin/python3").resolve()
    install_wheels(real.name.removeprefix("python"), folder / "lib" / real.name / "site-packages")
    (folder / "pyvenv.cfg").write_text(f"home = {real.parent}\ninclude-system-site-packages = false\n")
    command = shlex.join([EMULATOR, "-cpu", PROCESSOR, "-L", str(system), "-0", str(python), str(real)])
    python.parent.mkdir(exist_ok=True)
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where Arm's Python is kept, outside the checkout")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for that Python, in place of the kernels' tests")
    options = parser.parse_args()
    if not shutil.which(EMULATOR):
        parser.error(f"there is no {EMULATOR}: apt-get install qemu-user")
    python = options.folder.resolve() / "bin/python"
    if not python.exists():
        make_python(python)
    return subprocess.run([python, *(options.arguments or KERNEL_TESTS)], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
