import sys

from tilegate.cli import main

sys.exit(main())
