"""What a user's message holds, for protocols that each take other kinds of file."""

from base64 import b64decode
from collections.abc import Callable

from trouper.errors import BadRequest
from trouper.providers.messages import Attachment, UserMessage
from trouper.providers.protocols.history import BLANK, has_text
from trouper.providers.protocols.wire import Json

PDF = "application/pdf"


def content(message: UserMessage, text: Callable[[str], Json], file: Callable[[Attachment], Json | None]) -> list[Json]:
    """Never empty. `file` gives None for what the provider has no part for, and that goes as text if it is any."""
    parts = [text(message.text)] if has_text(message.text) else []
    return parts + [file(each) or text(_as_text(each)) for each in message.attachments] or [text(BLANK)]


def is_image(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("image/") and attachment.media_type != "image/svg+xml"


def url_of(attachment: Attachment) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{attachment.data}"


def _as_text(attachment: Attachment) -> str:
    kind = attachment.media_type
    if attachment.data is None:
        raise BadRequest(f"This provider cannot fetch {kind} from an address. Download the file first.", unsent=True)
    name = attachment.name or kind
    if not (kind == PDF or is_image(attachment) or kind.startswith(("audio/", "video/"))):
        try:
            return f"Attachment {name}:\n{b64decode(attachment.data).decode('utf-8-sig')}"
        except UnicodeError:
            kind += " that is not UTF-8 text"
    raise BadRequest(f"This provider cannot take the attachment {name}: it reads no {kind}.", unsent=True)
