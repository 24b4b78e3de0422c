"""The work tiles that the producer has looked up. The consumer would wait for global memory to do so."""

from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.pipeline import ScalarPipeline


class TileQueue(ScalarPipeline):
    FIELDS = 4

    def __init__(self, height: int, width: int) -> None:
        super().__init__("work tiles", self.FIELDS)
        self.height, self.width = height, width

    def put(self, iteration: tl.Value, work: WorkTile) -> None:
        self.send(iteration, (work.group, work.start, work.stop, work.column // self.width))

    def take(self, iteration: tl.Value) -> WorkTile:
        work = self.peek(iteration)
        self.release(iteration)
        return work

    def peek(self, iteration: tl.Value) -> WorkTile:
        group, start, stop, column_tile = self.read(iteration, self.FIELDS)
        return WorkTile(group, start, stop, column_tile * self.width, self.height, self.width)
