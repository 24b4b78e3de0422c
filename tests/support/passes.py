"""Runs one pass on small IR, and matches what it made against FileCheck directives."""

import io
from contextlib import redirect_stderr

from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.options import Options
from filecheck.parser import Parser, pattern_for_opts

from tilegate.compiler.driver import passes_for, passes_run, stages_of, take_step
from tilegate.compiling import open_pipeline
from tilegate.dialect.ir.bytecode import from_bytecode, to_bytecode
from tilegate.passes.kernels import specialize_gemms
from tilegate.passes.manager import check, target_of


def pin_variant(monkeypatch, variant):
    """Dense GEMMs get just this one, or none, whatever the cost model prefers."""
    monkeypatch.setattr(specialize_gemms, "dense_variants", lambda *_: [variant] if variant else [])


def module_before(name, module, target=None):
    """A copy of `module` that the pipeline has taken up to the next pass called `name`.

    The module is built by hand, or traced with `lower(function, *arguments, target=..., stage="graph")`.
    """
    module = open_pipeline(from_bytecode(to_bytecode(module)), (), target).first_module()
    ahead = _passes_ahead(module)
    names = list(map(str, ahead))
    assert name in names, f"{name} is not among the passes still to run: {', '.join(names)}"
    for entry in ahead[: names.index(name)]:
        take_step(module, entry)
    return module


def run_pass(name, module, target=None):
    """A copy of `module` just after that pass, verified. It can be given to a later pass."""
    module = module_before(name, module, target)
    take_step(module, _passes_ahead(module)[0])
    check(module)
    return module


def _passes_ahead(module):
    with module.context:
        target = target_of(module)
        passes = [entry for stage in stages_of(target)[1:] for entry in passes_for(stage, target)]
        return passes[passes_run(module) :]


def filecheck(module, checks):
    """Matches a module, printed without locations, or any text. Each line of `checks` is a directive.

    As in LLVM, CHECK-COUNT-2 means at least twice unless a CHECK-NOT follows it. Unlike there, a
    CHECK-NOT also covers the text that the next CHECK matches.
    """
    __tracebackhide__ = True
    text = module if isinstance(module, str) else module.get_asm()
    options = Options("checks")
    directive, comment = pattern_for_opts(options)
    for line in filter(str.strip, checks.splitlines()):
        if not directive.search(line):  # FileCheck would pass over it in silence
            raise ValueError(f"not a directive: {line.strip()}")
    with redirect_stderr(io.StringIO()) as complaint:
        parser = Parser(options, io.StringIO(checks), directive, comment)
        status = Matcher(options, FInput("input", text + "\n"), parser).run()
    if status:
        raise AssertionError(f"{complaint.getvalue()}\n{text}")
