import argparse

from tilegate import bench

parser = argparse.ArgumentParser(prog="python -m tilegate.bench", description=bench.__doc__)
bench.add_arguments(parser)
raise SystemExit(bench.run(parser.parse_args()))
