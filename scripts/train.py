"""The same as `transformer train`."""

import sys

from transformer.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
