"""Each audit stops the fault that it is for."""

import os
import re
from dataclasses import replace

import pytest

from ci.build.source import ROOT
from ci.build.wheel import FAKE_COMPILER_LABEL
from ci.gates import audit as audit_module
from ci.gates.audit import audit
from ci.gates.evidence import passed_report
from ci.gates.libraries import declared_symbols
from ci.steps import ReleaseError
from ci.variants import all_machines, this_machine
from tests.ci.release.fakes import library, make_wheel

CORE = "prefillkit/libprefillkit_cpu.so"
DEVICE_CODE = 'static const char code[] __attribute__((used, section(".aicore_binary"))) = "%s";'
PROGRAM = DEVICE_CODE % r"\177ELF"
CALLS = 'int g() asm("%s"); static __attribute__((used)) int f() { return g(); }'
ACLNN, CANN_LICENCE = "libcust_opapi.so", "...END OF THE TERMS AND CONDITIONS"
NEWER_GLIBC = "int pthread_kill(); static __attribute__((used)) int f() { return pthread_kill(); }"


@pytest.fixture
def without_twine(monkeypatch):
    """It takes a second to start."""
    monkeypatch.setattr(audit_module, "_twine_check", lambda subject: "left out")


def check(wheel, rebuilt=None):
    audit(wheel, wheel.report("audit"), {}, rebuilt)
    return passed_report(wheel, "audit")


def test_a_sound_wheel_passes(tmp_path):
    report = check(make_wheel(tmp_path), make_wheel(tmp_path / "again").path)
    assert len(report["results"]) == 7


@pytest.mark.parametrize("backend", ["cpu", "cuda", "ascend"])
def test_the_audit_expects_the_operators_that_a_backend_defines(backend):
    """Or a release would be the first to find out."""
    text = "".join(path.read_text() for path in ROOT.glob(f"ops/*/{backend}/*.c*"))
    defined = re.findall(r"^PK_(?:CPU_)?ENTRY_POINTS\((\w+)", text, re.M)
    queries = {name for name in declared_symbols(backend) if name.endswith("_workspace")}
    assert queries == {f"{name}_workspace" for name in defined}


def test_a_description_that_an_index_would_refuse(tmp_path):
    metadata = "Metadata-Version: 2.1\nName: prefillkit\nVersion: 0.2.0\n"
    files = {CORE: library(), "prefillkit-0.2.0.dist-info/METADATA": metadata}
    with pytest.raises(ReleaseError, match="twine check"):
        check(make_wheel(tmp_path, files=files))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"flags": ("-Wl,-rpath,/opt/x,--enable-new-dtags",)}, "the RUNPATH /opt/x"),
        ({"flags": ("-Wl,-rpath,/opt/x,--disable-new-dtags",)}, "the RPATH /opt/x"),
        ({"extra": "int helper;"}, "stray export helper"),
        ({"extra": "int pk_undeclared;"}, "stray export pk_undeclared"),
        ({"without": "pk_conv1d_qkv"}, "lacks export pk_conv1d_qkv"),
        ({"extra": CALLS % "absent", "flags": ()}, "was linked without absent"),
        ({"extra": NEWER_GLIBC, "flags": ()}, "needs manylinux_2_34"),
    ],
)
def test_a_faulty_library(tmp_path, without_twine, fault, reason):
    if "manylinux" in reason and os.confstr("CS_GNU_LIBC_VERSION") < "glibc 2.34":
        pytest.skip("this glibc has no symbol that is too new")
    with pytest.raises(ReleaseError, match=reason):
        check(make_wheel(tmp_path, files={CORE: library(**fault)}))


@pytest.mark.parametrize("files", [{}, {CORE: b""}, {CORE: library(), "a/libz.so.1": library()}])
def test_a_wheel_holds_its_one_library(tmp_path, files):
    with pytest.raises(ReleaseError, match=r"expected libprefillkit_cpu\.so alone"):
        check(make_wheel(tmp_path, files=files))


def test_the_size_budget(tmp_path, without_twine):
    wheel = make_wheel(tmp_path)
    with pytest.raises(ReleaseError, match="over its budget of 1 KiB"):
        check(replace(wheel, variant=replace(wheel.variant, most_kib=1)))


def test_a_second_build_that_differs(tmp_path, without_twine):
    other = make_wheel(tmp_path / "again", files={CORE: library() + b"\0"})
    with pytest.raises(ReleaseError, match=f"a second build differs in {CORE}"):
        check(make_wheel(tmp_path), other.path)


def cann_wheel(folder, plugin=PROGRAM, aclnn=PROGRAM, licence=CANN_LICENCE, **aclnn_fault):
    files = {
        "prefillkit_cann91/libprefillkit_ascend.so": library("ascend", plugin),
        f"prefillkit_cann91/opp/{ACLNN}": library("ascend", aclnn, name=ACLNN, **aclnn_fault),
        "prefillkit_cann91-0.2.0.dist-info/licenses/LICENSE-CANN-PTO": licence,
    }
    return make_wheel(folder, "cann91", files=files)


def test_a_cann_wheel_may_import_canns_own_functions(tmp_path, without_twine):
    check(
        cann_wheel(tmp_path, PROGRAM + CALLS % "rtKernelLaunch", PROGRAM + CALLS % "_ZN2op3LogEv")
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"plugin": ""}, "ascend.so holds no device code"),
        ({"aclnn": DEVICE_CODE % ""}, "opapi.so holds no device code"),
        ({"plugin": PROGRAM + CALLS % "__cxa_call_terminate"}, "without __cxa_call_terminate"),
        (
            {"aclnn": PROGRAM + CALLS % "_ZSt21__glibcxx_assert_failv"},
            "opapi.so was linked without",
        ),
        ({"aclnn": PROGRAM + "int pk_conv1d_qkv;"}, "opapi.so has the stray export pk_conv1d_qkv"),
        ({"without": "aclnnMegaChunkGdn"}, "opapi.so lacks export aclnnMegaChunkGdn"),
        ({"flags": ("-Wl,-rpath,/opt/x",)}, "opapi.so has the R"),
        ({"licence": "See LICENSE for the full text."}, "lacks the full text"),
    ],
)
def test_a_faulty_cann_wheel(tmp_path, without_twine, fault, reason):
    with pytest.raises(ReleaseError, match=reason):
        check(cann_wheel(tmp_path, **fault))


def test_a_cann_wheel_needs_both_libraries(tmp_path):
    with pytest.raises(ReleaseError, match=f"and {ACLNN} alone"):
        check(make_wheel(tmp_path, "cann91"))


def test_the_report_labels_a_fakes_wheel(tmp_path, without_twine):
    labelled = DEVICE_CODE % rf"\177ELF{FAKE_COMPILER_LABEL.decode()}"
    assert "FROM A FAKE" in str(check(cann_wheel(tmp_path, aclnn=labelled))["results"])
    assert "FAKE" not in str(check(cann_wheel(tmp_path))["results"])


def test_a_library_for_another_machine(tmp_path, without_twine):
    (other,) = all_machines().keys() - {this_machine().name}
    with pytest.raises(ReleaseError, match=f"is for {this_machine().name}, expected {other}"):
        check(make_wheel(tmp_path, machine=other))


def test_a_cuda_wheel_needs_every_architecture(tmp_path, without_twine, monkeypatch, program):
    def check_listing(images):
        program("cuobjdump", "".join(f"echo file 1: lib.1.{image}\n" for image in images))
        check(wheel)

    monkeypatch.setattr(audit_module, "conda_prefix", lambda *specs: tmp_path)
    files = {
        "prefillkit_cu13/libprefillkit_cuda.so": library("cuda"),
        "prefillkit_cu13-0.2.0.dist-info/licenses/LICENSE-NVIDIA-CUDA": "NVIDIA",
    }
    wheel = make_wheel(tmp_path, "cu13", files=files)
    images = [
        f"{name}.cubin" if name.startswith("sm") else f"{name.replace('compute', 'sm')}.ptx"
        for name in wheel.variant.architectures
    ]
    check_listing(images * 2)
    with pytest.raises(ReleaseError, match="lacks architecture sm_80"):
        check_listing(images[1:])
    with pytest.raises(ReleaseError, match="some source files lack"):
        check_listing(images + images[1:])
