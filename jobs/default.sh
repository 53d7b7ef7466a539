#!/bin/sh
# Trains the 'default' preset on the cluster that runs this job: DATA... --out RUN [train's flags]
exec python -m mitoray train --preset default --address auto "$@"
