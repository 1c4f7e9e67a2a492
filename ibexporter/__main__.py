import sys

from ibexporter.cli.main import main

sys.exit(main())
