"""`raybat prepare`, for `ray job submit`."""

import sys

from raybat.cli import main

main(["prepare", *sys.argv[1:]])
