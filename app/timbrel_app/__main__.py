"""Entry point of `python -m timbrel_app`."""

import sys

from timbrel_app.entry_point import main

sys.exit(main())
