"""A slip in ci/variants.toml is named, and never read as something else."""

import pytest

from ci import variants

MATRIX = variants._MATRIX.read_text()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "_MATRIX", tmp_path / "variants.toml")

    def read(text):
        variants._MATRIX.write_bytes(text.encode())
        return variants.all_variants(), variants.all_machines(), variants.supported_ends()

    return read


def test_a_file_from_windows_reads_the_same(read):
    assert read("\ufeff" + MATRIX.replace("\n", "\r\n")) == read(MATRIX)


def test_a_file_that_has_since_still_opens(read):
    assert read(MATRIX.replace('"cuda"', '"cuda"\nsince = "0.2"')) == read(MATRIX)


@pytest.mark.parametrize(
    ("right", "slip", "reason"),
    [
        ("format = 1", "", "has format None, expected 1"),
        ('"3.10"', "3.10", "supported.oldest.python is 3.1, expected text in quotes"),
        ('["gxx_linux-aarch64=14"]', '"gxx"', "aarch64.compiler is 'gxx', expected a list"),
        ('["sm_80", ', "[80, ", r"cu12.architectures is \[80, .*expected a list of texts"),
        ("most_kib = 2048", 'most_kib = "2048"', "expected a whole number"),
        ("most_kib = 2048", "", "variants.cpu lacks most_kib"),
        ("license =", "licence =", "variants.cu12 has 'licence', expected only"),
        ("[variants.cu13]", "[variant.cu13]", "has 'variant', expected only"),
        ("[variants.cu13]", "[variants.cuda13]", "cuda13 .* expected a name like cu"),
        ('"cuda"', '"CUDA"', "cu12.backend is 'CUDA', expected one of"),
        ("\nconda =", "\n# conda =", "variants.cu12 lacks conda"),
        ("\nlicense =", "\n# license =", "cu12.license is 'Apache-2.0', expected ours AND"),
        (" AND ", "\xa0AND\xa0", "cu12.license is .*, expected ours AND"),
        ("{ newest = ", "{ latest = ", "cu12.torch has 'latest', expected only oldest, newest"),
        ("{ aarch64 = ", "{ arm64 = ", "cu12.torch_index has 'arm64', expected only x86_64"),
        ('"cu128"', "128", "cu12.torch_index is .*, expected a table of texts"),
        ("est = {", "est = 1 # {", "supported.oldest is 1, expected a table"),
    ],
)
def test_a_slip_is_named(read, right, slip, reason):
    with pytest.raises(ValueError, match=rf"variants\.toml.*{reason}"):
        read(MATRIX.replace(right, slip))


def test_the_install_gate_cannot_be_left_without_a_python(read):
    with pytest.raises(ValueError, match=r"no entries under \[supported\]"):
        read(MATRIX.replace("\noldest", "\n#").replace("\nnewest", "\n#"))
