"""Every delta-rule layer of the installed transformers is supported, or refused with a reason."""

import ast
import re
from pathlib import Path

import pytest
import transformers
from torch import nn

import prefillkit
from prefillkit.models import versions
from prefillkit.models.qwen3_5 import classes
from tests.models.qwen3_5.tiny import no_grad as no_grad

DELTA_RULE = re.compile(r"Delta(Net|Attention|Rule)|delta_(rule|net|attention)|_kda\b")


def delta_rule_layers():
    """The classes that have such a name, or that call a function which has one."""
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if DELTA_RULE.search(source := path.read_text()):
            for cls in (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)):
                calls = (ast.unparse(n.func) for n in ast.walk(cls) if isinstance(n, ast.Call))
                functions = [name for name in calls if name.islower()]
                if any(map(DELTA_RULE.search, [cls.name, *functions])):
                    yield cls.name


def test_none_is_overlooked():
    layers = set(delta_rule_layers())
    assert layers - set(classes.MIXERS) - set(classes.REFUSED) == set()
    if versions.series(transformers.__version__) == versions.series(versions.NEWEST_TESTED):
        assert layers == {*classes.MIXERS, *classes.REFUSED}
    assert "Qwen3_5GatedDeltaNet" in layers


@pytest.mark.parametrize("name", classes.REFUSED)
def test_a_refusal_gives_its_reason(name):
    with pytest.raises(ValueError, match=f"{name} is not supported: .* each key channel"):
        prefillkit.patch(nn.Sequential(type(name, (nn.Module,), {})()))
