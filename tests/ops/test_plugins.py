"""Finding a device's plugin, with the CPU library in place of its kernels."""

import shutil
from types import SimpleNamespace

import pytest

from prefillkit import ops
from prefillkit.doctor import doctor
from prefillkit.ops.runtime.library import plugins
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import load_backend, route_cpu_tensors
from tests.ops.inputs import conv_call, topk_call


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def install(variant):
        package, info = (
            tmp_path / f"{tmp_path.name}_{variant}",
            tmp_path / f"{variant}-1.2.dist-info",
        )
        for folder in (package, info):
            folder.mkdir()
        (package / "__init__.py").touch()
        (info / "METADATA").write_text(f"Name: prefillkit-{variant}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(
            f"[prefillkit.plugins]\n{variant} = {package.name}\n"
        )
        return shutil.copy(CpuBackend().path, package / "libprefillkit_cuda.so")

    return install


def test_a_missing_plugin_gives_the_install_command(install):
    install("cu13")
    with pytest.raises(RuntimeError, match=r'pip install "prefillkit\[cann91\]"'):
        plugins.find_plugin("cann91")


def test_torchs_toolkit_picks_between_two_plugins(install):
    libraries = {variant: install(variant) for variant in ("cu12", "cu13")}
    for variant, library in libraries.items():
        assert plugins.find_plugin(variant).load(Backend).path == library


def test_a_plugin_serves_the_operators_that_it_has(install):
    install("cu13")
    backend = plugins.find_plugin("cu13").load(Backend)
    with route_cpu_tensors(backend):
        ops.causal_conv1d_qkv(**conv_call())
    assert backend.calls == 1
    backend.name = "cuda"
    backend.library.pk_conv1d_qkv_workspace = backend.library.pk_index_topk_workspace = None
    with route_cpu_tensors(backend):
        with pytest.raises(ValueError, match=r"lacks .* causal_conv1d_qkv.* -U prefillkit-cu13"):
            ops.causal_conv1d_qkv(**conv_call())
        with pytest.raises(
            ValueError, match=r"index_topk has no cuda kernel; it runs on cpu and triton$"
        ):
            ops.index_topk(**topk_call())


def test_a_plugin_from_before_abi_3_is_refused(install):
    install("cu13")
    with pytest.raises(RuntimeError, match=r"has ABI 2, .* -U prefillkit-cu13"):
        plugins.find_plugin("cu13").load(lambda _: SimpleNamespace(abi_version=2))


def test_a_damaged_plugin_is_named(install):
    install("cu13").write_bytes(b"not a library")
    with pytest.raises(RuntimeError, match=r"prefillkit-cu13 1\.2 is installed but does not load"):
        plugins.find_plugin("cu13").load(Backend)


def test_doctor_says_what_a_plugin_takes(install, monkeypatch, capsys):
    install("cu13")
    monkeypatch.setattr(
        Backend, "has", lambda self, entry: not self.project or "quant" not in entry
    )
    assert doctor()
    printed = capsys.readouterr().out
    assert "sparse_attention: dtype is bfloat16 or float16; D is at most 512" in printed
    assert "split_quant: this plugin lacks" in printed and "causal_attention: no kernel" in printed
    assert "causal_conv1d_qkv_backward: no kernel; it runs in plain torch" in printed


def test_doctor_prints_the_custom_opp_path_of_a_plugin_that_does_not_load(install, capsys):
    package = install("cann91").parent / "opp"
    assert not doctor() and "ASCEND_CUSTOM_OPP_PATH" not in capsys.readouterr().out
    (package / "op_api/lib").mkdir(parents=True)
    (package / "op_api/lib/libcust_opapi.so").touch()
    assert not doctor() and f"ASCEND_CUSTOM_OPP_PATH: {package}\n" in capsys.readouterr().out


def test_another_device_is_refused():
    with pytest.raises(ValueError, match="no kernels for mps tensors"):
        load_backend("mps")
