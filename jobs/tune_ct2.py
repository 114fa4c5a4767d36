"""`raybat tune` over search_spaces/ct2.yaml, for `ray job submit`. With no options it runs the synthetic demo."""

import sys

from raybat.cli import main

main(["tune", "--space", "ct2", *sys.argv[1:]])
