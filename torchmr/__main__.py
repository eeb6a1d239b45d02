import sys

from torchmr.cli import main

sys.exit(main())
