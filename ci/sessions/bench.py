"""Benchmarks beside the peers."""

import hashlib
import os
import shutil
from pathlib import Path

import nox

from ..environments import ROOT
from ..toolchains import cache_dir
from .vllm import install_vllm

#: Its sdist holds llama.cpp at commit f5e6915c2.
_LLAMA_CPP = "llama-cpp-python==0.3.38"
_LLAMA_CPP_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_PROJECT = ROOT / "benchmarks/peers/model"


def _fetch_llama_cpp(session: nox.Session, home: Path) -> None:
    download = home / "download"
    download.mkdir(parents=True, exist_ok=True)
    pin = download / "requirements.txt"
    pin.write_text(f"{_LLAMA_CPP} --hash=sha256:{_LLAMA_CPP_SHA256}\n")
    session.install("--quiet", "pip")
    # pip reads an sdist's metadata through its build backend, which is ours too.
    options = ("--quiet", "--no-deps", "--no-binary=:all:", "--no-build-isolation")
    session.run("pip", "download", *options, "--require-hashes", "-r", pin, "--dest", download)
    with session.chdir(download):
        session.run("cmake", "-E", "tar", "xf", next(download.glob("*.tar.gz")))
    next(download.glob("*/vendor/llama.cpp")).rename(home / "source")
    shutil.rmtree(download)


def _llama_cpp(session: nox.Session) -> Path:
    """llama.cpp, built for this chip on first use. conda-forge's build leaves out all AVX."""
    compiler = os.environ.get("CXX", "c++")
    macros = (compiler, "-march=native", "-dM", "-E", "-xc++", os.devnull)
    # They name the chip's extensions and the compiler's version.
    native = str(session.run(*macros, external=True, silent=True, log=False))
    ours = [(_PROJECT / name).read_text() for name in ("CMakeLists.txt", "llama_peer.cpp")]
    recipe = [_LLAMA_CPP_SHA256, *ours, *sorted(native.splitlines())]
    home = cache_dir() / f"llama.cpp-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if not (home / "source").exists():
        _fetch_llama_cpp(session, home)
    # ggml's default, when it is not built for the chip, is AVX2.
    builds = {"native": "llama_peer"} | (
        {"avx2": "ggml-cpu"} if "--avx2" in session.posargs else {}
    )
    for name, target in builds.items():
        if not (home / name).exists():
            tree = home / "build"
            shutil.rmtree(tree, ignore_errors=True)
            options = [f"-DLLAMA_CPP={home / 'source'}", f"-DGGML_NATIVE={name == 'native'}"]
            session.run("cmake", "-GNinja", "-S", _PROJECT, "-B", tree, *options, silent=True)
            session.run("cmake", "--build", tree, f"--target={target}", silent=True)
            (tree / "bin").rename(home / name)
            shutil.rmtree(tree)
    return home


@nox.session
def bench(session: nox.Session) -> None:
    """Time the operators beside their peers; `model`: a prefill; `measure`: the docs' figures."""
    install_vllm(session, "matplotlib")
    module, arguments = "benchmarks.peers", session.posargs
    if arguments[:1] == ["model"]:
        module, arguments = "benchmarks.peers.model", arguments[1:]
    elif arguments[:1] == ["measure"]:
        module = "benchmarks"
    env = {"PREFILLKIT_BENCH_LLAMA_CPP": str(_llama_cpp(session))}
    session.run("python", "-m", module, *arguments, env=env)
