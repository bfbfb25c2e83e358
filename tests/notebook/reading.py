"""Reads a display as its viewer would."""

import base64
import re
from xml.etree import ElementTree


def texts(shown):
    """Every text in the images of a display. Parsing them checks that they are well-formed."""
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', shown._repr_html_())
    elements = [
        e for image in images for e in ElementTree.fromstring(base64.b64decode(image)).iter()
    ]
    tags = {element.tag.partition("}")[2] for element in elements}
    assert tags <= {"svg", "style", "g", "rect", "path", "text", "tspan", "circle"}
    return [e.text for e in elements if e.text and not e.tag.endswith("style")]
