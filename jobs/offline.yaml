# For nodes that have mitoray's libraries already, as the Dockerfile's image does. Nothing is
# downloaded: the job carries this clone's code, and the weights that fetch_weights.py put in it.
# Submit from the root of a clone.
working_dir: .
excludes: ["/*", "!/jobs", "!/mitoray", "!/pyproject.toml", "!/README.md"]
env_vars:
  HF_HUB_CACHE: jobs/weights
  HF_HUB_OFFLINE: "1"
