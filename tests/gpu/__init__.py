# The exit status of a script that cannot run on this machine.
SKIPPED = 77
