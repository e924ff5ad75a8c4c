import sys

from carrylens.cli.main import run

sys.exit(run())
