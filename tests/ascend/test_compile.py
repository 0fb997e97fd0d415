"""The model route compiles against PTO's real A2/A3 backend, as C++17, and refuses the rest."""

import pytest

from ci.emulators.ascend import build


def compile_vector_code(tmp_path, body):
    source = tmp_path / "probe.cpp"
    source.write_text(
        '#include <array>\n#include "ops/runtime/ascend/vector.h"\n'
        f"using namespace pk::ascend;\nvoid probe(Ub<float> x) {{ {body} }}\n"
    )
    flags = build.kernel_flags("model", "vector")
    build.run_compiler(*flags, f"-I{build.ROOT}", "-fsyntax-only", source)


def test_a_sound_probe_compiles(tmp_path):
    compile_vector_code(tmp_path, "multiply(x, x, x, 64);")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("auto y = x.as<bfloat16_t>(); multiply(y, y, y, 64);", "TMUL has invalid data type"),
        ("x = {.address = 0};", r"C\+\+20 extension"),
        ("(void)std::to_array({x});", "no member named 'to_array'"),
        ("auto tile = flat_tile(x, 64); pto::TABS(tile, tile);", "undeclared identifier 'vabs'"),
    ],
    ids=["dtype that the chip lacks", "C++20 syntax", "C++20 library", "unmodelled intrinsic"],
)
def test_refused_at_compile_time(tmp_path, body, complaint):
    with pytest.raises(build.BuildError, match=complaint):
        compile_vector_code(tmp_path, body)
