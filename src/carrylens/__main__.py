import sys

from carrylens.cli.main import main

sys.exit(main())
