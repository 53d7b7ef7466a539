"""The Ray Serve app: an ingress, a segmentation and a classification deployment.

`serve run mitoray.serving:app model=RUN` starts it, and so does serve.yaml.
"""

from typing import Any


def app(arguments: dict[str, Any]) -> Any:
    from mitoray.serving.application import AppSettings, build_app
    from mitoray.settings import validate

    return build_app(validate(AppSettings, arguments, "The application's arguments"))
