#!/bin/sh
# Detects on the cluster that runs this job: MODEL IMAGE_OR_FOLDER... --out DIR [--mpp X]
exec python -m mitoray detect --address auto "$@"
