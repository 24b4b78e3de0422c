"""Many layers, whose two projections share their kernels."""

from torch import nn

LAYERS = 48


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(48, 48, bias=False), nn.Linear(48, 48, bias=False)

    def forward(self, x):
        hidden = self.up(x)
        y = self.down(hidden)
        return (y - y.mean(-1, keepdim=True)).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, x):
        return self.layers(x)
