"""The zip of associated files, such as labels, that may follow a model."""

from __future__ import annotations

from moco_nb import limits
from moco_nb.errors import LimitExceeded
from moco_nb.formats.flatbuffer_reader import damaged

_END_MARK = b"PK\x05\x06"
_LONGEST_END = 22 + 2**16


def appended_zip(data: memoryview) -> memoryview | None:
    """The archive at the end of the file, if there is one, checked to be readable."""
    if _END_MARK not in bytes(data[-_LONGEST_END:]):
        return None
    import io
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            size = sum(member.file_size for member in members)
            faulty = size > limits.SPLAT_BYTES or archive.testzip()
    except zipfile.BadZipFile:
        return None  # Some weights happen to spell the mark.
    except Exception as error:  # Each compression method raises errors of its own.
        raise damaged(f"its appended files cannot be read ({error})") from None
    if size > limits.SPLAT_BYTES:
        raise LimitExceeded(f"The appended files unpack to over {limits.SPLAT_BYTES} bytes.")
    if faulty:
        raise damaged(f"the appended file {faulty!r} cannot be read")
    return data[min(member.header_offset for member in members) :] if members else None
