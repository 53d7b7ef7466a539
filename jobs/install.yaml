# For nodes that have only Ray and Python 3.14: each installs mitoray with its libraries.
# Submit from the root of a clone.
working_dir: .
excludes: ["/*", "!.", "!/jobs", "!/mitoray", "!/pyproject.toml", "!/README.md"]
pip:
  packages:
    - mitoray[s3] @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
config:
  setup_timeout_seconds: 1800
