#!/bin/sh
# Searches on, on the cluster that runs this job: RUN [tune's flags]
exec python -m mitoray tune --address auto "$@"
