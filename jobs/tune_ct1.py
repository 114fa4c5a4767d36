"""`raybat tune` over search_spaces/ct1.yaml, for `ray job submit`. With no options it runs the synthetic demo."""

import sys

from raybat.cli import main

main(["tune", "--space", "ct1", *sys.argv[1:]])
