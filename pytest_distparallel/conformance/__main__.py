import sys

from pytest_distparallel.conformance.cli import main

sys.exit(main())
