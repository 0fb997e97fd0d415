"""The fake of bisheng is strict, and labels what it makes."""

import pytest

from ci.build.wheel import FAKE_COMPILER_LABEL
from ci.emulators.cann.fake_toolkit.bisheng import LABEL, RejectedError, clang_arguments

DEVICE = "-xcce --cce-aicore-arch=dav-c220"


def test_its_label_is_the_one_that_publishing_looks_for():
    assert LABEL.encode() == FAKE_COMPILER_LABEL


def test_all_but_its_own_arguments_go_to_clang():
    words = f"{DEVICE} -O2 -mllvm -cce-aicore-stack-size=0x8000 -fno-such-flag -c a.cpp"
    assert clang_arguments(words.split()) == ["-O2", "-fno-such-flag", "-c", "a.cpp"]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--cce-fatobj-link -Wl,--dependency-file=link.d", "--dependency-file"),
        ("--cce-fatobj-link -Xlinker --dependency-file=link.d", "--dependency-file"),
        ("--cce-fatobj-link --gcc-install-dir=/usr", "--gcc-install-dir"),
        ("--cce-fat-link", "--cce-fat-link"),
        (f"{DEVICE} -std=c++23", r"c\+\+23"),
        (f"{DEVICE} -mllvm -cce-stack=1", "-cce-stack"),
        ("-xcce --cce-aicore-arch=dav-c220-vec", "both kinds of core"),
    ],
)
def test_rejected(words, reason):
    with pytest.raises(RejectedError, match=reason):
        clang_arguments(words.split())


def test_device_code_needs_a_fat_link(tmp_path):
    (tmp_path / "a.o").write_text(LABEL)
    clang_arguments(["--cce-fatobj-link", f"{tmp_path}/a.o"])
    with pytest.raises(RejectedError, match="needs --cce-fatobj-link"):
        clang_arguments([f"{tmp_path}/a.o"])
