"""The page, as one document whose policy lets nothing run or load but itself."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse

SCRIPTS = "service", "viewer", "images", "slides", "review", "main"


@cache
def _assemble() -> tuple[str, str]:
    """Returns the document and its policy."""
    own, leaflet = files("mitoray.serving") / "page", files("xstatic.pkg.leaflet") / "data"
    styles = leaflet / "leaflet.css", own / "page.css"
    scripts = [leaflet / "leaflet.js", *(own / f"{name}.js" for name in SCRIPTS)]
    css, script = ("\n".join(f.read_text("utf-8") for f in parts) for parts in (styles, scripts))
    script = script.replace("//# sourceMappingURL", "//")
    style_hash, script_hash = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (css, script)
    )
    policy = (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}';"
        " img-src data: blob:; connect-src 'self'; frame-ancestors 'none'"
    )
    html = (own / "page.html").read_text("utf-8")
    return html.replace("/* styles */", css).replace("/* scripts */", script), policy


def render_page() -> HTMLResponse:
    document, policy = _assemble()
    return HTMLResponse(document, headers={"Content-Security-Policy": policy})
