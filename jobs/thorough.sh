#!/bin/sh
# Trains the 'thorough' preset on the cluster that runs this job: DATA... --out RUN [train's flags]
exec python -m mitoray train --preset thorough --address auto "$@"
