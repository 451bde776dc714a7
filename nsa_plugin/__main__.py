import sys

from nsa_plugin.cli import main

if __name__ == "__main__":
    sys.exit(main())
