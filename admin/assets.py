"""The page's templates and static files, read at import so that no request waits for the disk."""

import codecs
from pathlib import Path

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

TEMPLATES = {path.name: path.read_text("utf-8") for path in _FOLDER.glob("templates/*.html")}
STATIC_FILES = {
    path.name: (path.read_bytes(), media_type)
    for suffix, media_type in _MEDIA_TYPES.items()
    for path in _FOLDER.glob(f"static/*{suffix}")
}
"""The content and media type of each, by name."""

# Werkzeug and Jinja would import these codecs during the first request.
for _codec in ("idna", "unicode-escape"):
    codecs.lookup(_codec)
