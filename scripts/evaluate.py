"""The same as `transformer evaluate`."""

import sys

from transformer.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
