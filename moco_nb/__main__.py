import sys

from moco_nb.cli import main

sys.exit(main())
