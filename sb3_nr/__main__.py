"""`python -m sb3_nr`, the same as `sb3-nr`."""

from sb3_nr.cli.main import main

main()
