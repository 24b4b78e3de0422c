"""The work tiles that the producer has looked up. The consumer would wait for global memory to do so."""

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.pipeline import Pipeline


class TileQueue:
    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self.pipeline = Pipeline("work tiles", 2, {"work": ((1, 4), i32)})

    def put(self, iteration: tl.Value, work: WorkTile) -> None:
        with self.pipeline.produce(iteration) as stage:
            for place, value in enumerate((work.group, work.start, work.stop, work.column // self.width)):
                stage["work"][:, place : place + 1].store(value)

    def take(self, iteration: tl.Value) -> WorkTile:
        work = self.peek(iteration)
        self.pipeline.release(iteration)
        return work

    def peek(self, iteration: tl.Value) -> WorkTile:
        stage = self.pipeline.wait(iteration)
        fields = [tl.unsigned(tl.scalar(stage["work"][:, i : i + 1].load())) for i in range(4)]
        group, start, stop, column_tile = fields
        return WorkTile(group, start, stop, column_tile * self.width, self.height, self.width)
