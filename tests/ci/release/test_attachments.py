import json

from ci.gates.report import sha256
from ci.publish.attachments import write_attachments
from ci.publish.upload import Release
from tests.ci.release.fakes import report


def test_the_attachments_describe_the_wheels(pipeline, gated_wheel):
    core, plugin = gated_wheel("cpu"), gated_wheel("cu13")
    timing = {"workload": "conv/a", "ratio": 1.0, "low": 0.9, "high": 1.05}
    against = {
        "previous": "prefillkit-0.1.0-a.whl",
        "same_results": "no",
        "not_applicable": ["toy/a"],
    }
    report(core, "regression", results=[timing], limit=1.1, **against)
    call = {"workload": "conv/tiny", "microseconds": 50, "times_add": 12.34, "ceiling": 15}
    report(core, "speed", calls=[call])
    release = Release.of(pipeline.source, pipeline.sdist, [core, plugin])
    attachments = {path.name: path.read_text() for path in write_attachments(release, waived=False)}

    first, second = json.loads(attachments["manifest.json"])["wheels"]
    assert (first["sha256"], first["commit"]) == (sha256(core.path), "abc123")
    assert first["reports"]["speed"] == sha256(core.report("speed"))
    assert (first["previous"], first["same_results_as_previous"]) == (against["previous"], "no")
    assert second["same_results_as_previous"] == "not applicable"
    assert f"| `{plugin.path.name}` | emulated | not applicable |" in attachments["NOTES.md"]

    _, cuda, torch = json.loads(attachments["sbom.cdx.json"])["components"]
    assert cuda["hashes"] == [{"alg": "SHA-256", "content": sha256(plugin.path)}]
    embedded = {each["name"]: each["version"] for each in cuda["components"]}
    assert embedded == {"libstdc++": "13.4.0", "cuda-cudart": "13.0"}
    assert torch["purl"] == "pkg:pypi/torch"

    assert attachments["report.html"].count("<img") == 6
    assert "<td>conv/tiny</td><td>50.0</td><td>12.3x</td><td>15x</td>" in attachments["report.html"]
    assert "the previous release lacks them: toy/a." in attachments["report.html"]
    assert "&lt;b&gt;as text" in attachments["report.html"]
    assert "has not run on its hardware" in attachments["report.html"]
