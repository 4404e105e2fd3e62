"""Removes XMP properties, first those that embed images or point at data that a result lacks."""

import re
from collections.abc import Callable, Sequence
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from .omissions import Omission

GOOGLE = r"http://ns\.google\.com/photos/"
# Each pattern is matched against the start of a property's namespace URI plus its local name.
REMOVED_PROPERTIES = {
    r"http://ns\.adobe\.com/xap/1\.0/(Thumbnails|PageInfo|g/img/)": Omission.PREVIEW,
    r"http://ns\.adobe\.com/hdr-gain-map/": Omission.GAIN_MAP,
    r"http://ns\.apple\.com/(HDRGainMap|pixeldatainfo)/": Omission.GAIN_MAP,
    rf"{GOOGLE}1\.0/camera/(MotionPhoto|MicroVideo)": Omission.MOTION_CLIP,
    rf"{GOOGLE}(1\.0/(depthmap|focus)|dd/1\.0)/": Omission.DEPTH_MAP,
    rf"{GOOGLE}1\.0/(image|container)/": Omission.SECONDARY_IMAGES,
    rf"{GOOGLE}1\.0/audio/": Omission.VENDOR_DATA,
    r"http://purl\.org/dc/terms/provenance": Omission.CONTENT_CREDENTIALS,
}
BASE64_IMAGE = re.compile(r"\s*(data:image/|/9j/|iVBORw0KGgo)")  # a data URI, JPEG or PNG
RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
NOTE_NAMESPACE = "http://ns.adobe.com/xmp/note/"


def sanitize_xmp(packet: bytes, omissions: set[Omission], extension_guid: str = "") -> bytes:
    """Return `packet` without stale properties; unchanged if it has none, b"" if it is damaged.

    xmpNote:HasExtendedXMP is set to `extension_guid`, or removed if that is empty. Adds what was
    removed to `omissions`.
    """
    return _edit_packet(
        packet, lambda root: _sanitize_element(root, omissions, extension_guid), omissions
    )


def remove_xmp_properties(
    packet: bytes, patterns: Sequence[re.Pattern[str]], omissions: set[Omission]
) -> bytes:
    """Remove each property in whose namespace URI plus local name a pattern is found."""

    def remove_matches(element: minidom.Element) -> None:
        for node in _list_properties(element):
            name = f"{node.namespaceURI}{node.localName}"
            if node.prefix != "xmlns" and any(pattern.search(name) for pattern in patterns):
                _remove_property(element, node)
            elif isinstance(node, minidom.Element):
                remove_matches(node)

    return packet and _edit_packet(packet, remove_matches, omissions)


def merge_xmp(packet: bytes, extension: bytes, omissions: set[Omission]) -> bytes:
    """Add the properties of a JPEG's sanitized extended XMP to its main `packet`."""

    def append_descriptions(root: minidom.Element) -> None:
        (target,) = root.ownerDocument.getElementsByTagNameNS(RDF_NAMESPACE, "RDF")  # type: ignore[union-attr]
        (source,) = _parse_packet(extension).getElementsByTagNameNS(RDF_NAMESPACE, "RDF")
        for description in [n for n in source.childNodes if isinstance(n, minidom.Element)]:
            for name, value in source.attributes.items():  # namespace declarations
                description.setAttribute(name, value)
            target.appendChild(description)

    if not (packet and extension):
        return packet or extension
    return _edit_packet(packet, append_descriptions, omissions) or packet


def _parse_packet(packet: bytes) -> minidom.Document:
    # Padding is sometimes NUL, which XML forbids; in UTF-16 a NUL is part of a character.
    is_utf8 = b"\0" not in packet[:4]
    return minidom.parseString(packet.rstrip(b"\0") if is_utf8 else packet)


def _edit_packet(
    packet: bytes, edit_root: Callable[[minidom.Element], None], omissions: set[Omission]
) -> bytes:
    try:
        document = _parse_packet(packet)
        original = document.toxml("utf-8")
        assert document.documentElement is not None
        edit_root(document.documentElement)
    except (ExpatError, RecursionError, LookupError, ValueError):
        omissions.add(Omission.DAMAGED_METADATA)
        return b""
    if document.toxml("utf-8") == original:
        return packet
    return "\n".join(node.toxml() for node in document.childNodes).encode()


def _list_properties(element: minidom.Element) -> list[minidom.Attr | minidom.Element]:
    children = [node for node in element.childNodes if isinstance(node, minidom.Element)]
    return [*element.attributes.values(), *children]


def _remove_property(element: minidom.Element, node: minidom.Attr | minidom.Element) -> None:
    if isinstance(node, minidom.Attr):
        element.removeAttributeNode(node)
    else:
        element.removeChild(node)


def _sanitize_element(
    element: minidom.Element, omissions: set[Omission], extension_guid: str
) -> None:
    for node in _list_properties(element):
        text = node.firstChild if isinstance(node.firstChild, minidom.Text) else None
        name = f"{node.namespaceURI}{node.localName}"
        is_extension_link = name == f"{NOTE_NAMESPACE}HasExtendedXMP"
        if is_extension_link and extension_guid and text:
            if isinstance(node, minidom.Attr):
                node.value = extension_guid
            else:
                text.data = extension_guid
        elif (omission := _classify_property(name, text.data if text else "")) or is_extension_link:
            omissions.update([omission] if omission else [])
            _remove_property(element, node)
        elif isinstance(node, minidom.Element):
            _sanitize_element(node, omissions, extension_guid)
    for declaration in list(element.attributes.values()):
        # Readers detect some features, such as gain maps, by the namespace URI alone.
        if declaration.prefix == "xmlns" and _classify_property(declaration.value, ""):
            element.removeAttributeNode(declaration)


def _classify_property(name: str, value: str) -> Omission | None:
    for pattern, omission in REMOVED_PROPERTIES.items():
        if re.match(pattern, name):
            return omission
    return Omission.PREVIEW if BASE64_IMAGE.match(value) else None
