# For nodes that have mitoray's libraries already, as the Dockerfile's image does. Nothing is
# downloaded: the job carries this clone's code, and finds the weights on the head, where
# fetch_weights.py has put them. They are too large for the Jobs API, which takes 100 MiB.
# Submit from the root of a clone.
working_dir: .
excludes: ["/*", "!.", "!/jobs", "!/mitoray", "!/pyproject.toml", "!/README.md"]
env_vars:
  HF_HUB_CACHE: /opt/mitoray/weights
  HF_HUB_OFFLINE: "1"
