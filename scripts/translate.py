"""The same as `transformer translate`."""

import sys

from transformer.cli import main

if __name__ == "__main__":
    main(["translate", *sys.argv[1:]])
