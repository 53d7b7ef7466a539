#!/bin/sh
# Trains the 'ahbatl' preset on the cluster that runs this job: DATA... --out RUN [train's flags]
exec python -m mitoray train --preset ahbatl --address auto "$@"
