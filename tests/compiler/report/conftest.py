"""The modules whose reports are tested. Each is compiled once, and replayed once."""

import runpy

import pytest

import tilegate as tg
from tests.compiler.report.programs import SOURCE, SPECS, facts_of


@pytest.fixture(scope="package")
def layer(tmp_path_factory):
    (file := tmp_path_factory.mktemp("report") / "<b>modèle.py").write_text(SOURCE, encoding="utf-8")
    return runpy.run_path(str(file))["layer"]


@pytest.fixture(scope="package")
def module(layer):
    return tg.compile(layer, *SPECS, target="sm_90a")


@pytest.fixture(scope="package")
def facts(module):
    return facts_of(module)


@pytest.fixture(scope="package", params=["gfx942", "cpu"])
def other_facts(layer, request):
    return facts_of(tg.compile(layer, *SPECS, target=request.param))


@pytest.fixture(scope="package")
def model():
    from tests.compiler.report.model import Model

    return tg.compile(Model().bfloat16(), tg.Spec(("T", 48), "bf16"), target="sm_80")


@pytest.fixture(scope="package")
def model_facts(model):
    return facts_of(model)
