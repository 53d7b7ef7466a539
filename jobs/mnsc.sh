#!/bin/sh
# Trains the 'mnsc' preset on the cluster that runs this job: DATA... --out RUN [train's flags]
exec python -m mitoray train --preset mnsc --address auto "$@"
