"""A kernel's legal tilings: those that its schedule's rules allow, and that fit into an SM."""

from collections.abc import Iterator, Mapping

from tilegate.dialect.graph.arguments import either
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.ops import error_at
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.fitting import footprint_of
from tilegate.passes.kernels.ranking import ranking
from tilegate.passes.kernels.select_schedules import schedule_of
from tilegate.passes.layout.footprint import Footprint
from tilegate.passes.schedules.tiling import Rule, Stages, Tiling


class TilingSpace:
    def __init__(self, op: KernelOp, target: Target) -> None:
        self.op, self.target, self.schedule = op, target, schedule_of(op, target)
        self.rules = self.schedule.rules()
        self.asks_planner = target.is_gpu and self.schedule.may_not_fit

    def best(self, pins: Mapping[str, int]) -> Tiling:
        """The first that agrees with `pins` and reaches the schedule's occupancy; failing that, the last."""
        if unknown := sorted(pins.keys() - self.rules.keys()):
            message = f"tiling: got {unknown[0]} = {pins[unknown[0]]!r}; this schedule has no such option"
            help = f"pin {either(list(self.rules))}" if self.rules else "leave the tiling empty"
            raise error_at(self.op, message, self._where, help)
        tiling = None
        for tiling in self.legal(pins):
            if self._reaches_occupancy(tiling):
                break
        if tiling is None:
            raise self._refusal(pins)
        return tiling

    def fastest(self, pins: Mapping[str, int]) -> Tiling:
        """The cost model's first that fits; or, where it ranks none, the rules' best."""
        choices = ranking(self.schedule, pins, self.target.chip) if self.target.chip else []
        fitting = (choice for choice in choices if next(self.legal({**pins, **choice}), None))
        return self.best({**pins, **next(fitting, {})})

    def legal(self, pins: Mapping[str, int]) -> Iterator[Tiling]:
        """All that agree with `pins`, the best first."""
        return self._completions({}, pins)

    def _completions(self, chosen: Tiling, pins: Mapping[str, int]) -> Iterator[Tiling]:
        if len(chosen) == len(self.rules):
            if not self.asks_planner or "stages" in chosen or self._footprint(chosen).fits:
                yield chosen
            return
        key = list(self.rules)[len(chosen)]
        for value in self._values(key, chosen):
            if pins.get(key, value) == value:
                yield from self._completions(chosen | {key: value}, pins)

    def _values(self, key: str, chosen: Tiling) -> Iterator[int]:
        """Those of `rule`. Plans are slow, and one tells whether enough stages fit."""
        rule, first = self.rules[key](**chosen), None
        enough = rule.enough and max(rule.enough, rule.least) if isinstance(rule, Stages) else None
        if enough and self._footprint(chosen | {key: enough}).fits:
            yield (first := enough)
        yield from (value for value in self.rule(key, chosen).values if value != first)

    def rule(self, key: str, chosen: Tiling) -> Rule:
        """The values of one entry, after those `chosen` before it."""
        rule = self.rules[key](**chosen)
        return self._fitting_stages(rule, chosen) if isinstance(rule, Stages) else rule

    def _fitting_stages(self, stages: Stages, chosen: Tiling) -> Rule:
        """Every stage takes the same room, so two plans tell how many fit."""
        least, one_more = (self._footprint(chosen | {"stages": stages.least + more}) for more in (0, 1))
        stage_bytes, spare = one_more.smem_bytes - least.smem_bytes, self.target.smem_bytes - least.smem_bytes
        fitting = range(stages.least, stages.least + spare // stage_bytes + 1) if least.fits else range(0)
        room = spare + stages.least * stage_bytes
        because = f"the pipeline needs {stages.least} stages of {stage_bytes} B, and {room} B are free"
        best = stages.enough or fitting.stop
        return Rule(sorted(fitting, key=lambda count: abs(count - best)), because)

    def _reaches_occupancy(self, tiling: Tiling) -> bool:
        if not self.asks_planner or self.schedule.occupancy == 1:
            return True
        return self._footprint(tiling).smem_bytes * self.schedule.occupancy <= self.target.smem_bytes

    def _footprint(self, tiling: Tiling) -> Footprint:
        return footprint_of(self.op, self.schedule.tiled(tiling))

    def _refusal(self, pins: Mapping[str, int]) -> CompileError:
        """Names the first pin that leaves no legal tiling, where the entries before it are at their best."""
        if (best := next(self.legal({}), None)) is None:
            message = f"no tiling of {self.op.label} fits into an SM of {self.target.name}"
            return error_at(self.op, message, self._where, "use narrower heads")
        chosen: Tiling = {}
        for key in self.rules:
            if key in pins and best[key] != pins[key]:
                rule = self.rule(key, chosen)
                legal = {value: next(self.legal(chosen | {key: value}), None) for value in rule.values}
                if not (found := next((t for value, t in legal.items() if value == pins[key]), None)):
                    too_large = f"{key} = {pins[key]} does not fit into an SM of {self.target.name}"
                    because = too_large if pins[key] in rule.values else rule.because
                    fitting = Rule([value for value in legal if legal[value]], because)
                    return fitting.refusal(self.op, key, pins[key], self._where)
                best = found
            chosen[key] = best[key]
        raise AssertionError(f"{pins} is legal")

    @property
    def _where(self) -> str:
        return f"in the {self.op.schedule} schedule of {self.op.label}"
