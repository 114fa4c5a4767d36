"""`raybat evaluate`, for `ray job submit`."""

import sys

from raybat.cli import main

main(["evaluate", *sys.argv[1:]])
