"""A function whose name and source are markup."""

from tilegate import Spec
from tilegate.compiler import report

MARKUP = "</script><img src=x onerror=document.title='run'><!-- $facts"
SOURCE = f"""import tilegate as tg
UNRELATED = "not for the page"

def layer(x, w):
    y = x @ w.T  # {MARKUP}
    return y, y + y

layer.__name__ = "{MARKUP}"
"""
SPECS = Spec((4096, 128), "bf16"), Spec((2048, 128), "bf16")


def facts_of(module):
    return report.facts(module._pipeline, module._program.plan)


def pane_of(facts, name):
    return next(pane for pane in facts["panes"] if pane["name"] == name)
