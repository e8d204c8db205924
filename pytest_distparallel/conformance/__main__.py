import sys

from pytest_distparallel.cli.commands import main

sys.exit(main())
