"""JSON resource files: every string value is a message. Keys, numbers and layout are not rewritten."""

import json
import re
from functools import partial

from transformer.documents.languages import DocumentLanguages
from transformer.documents.messages import Message
from transformer.documents.text_document import TextDocument

# The json module validates and decodes, but gives no offsets.
_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.?)*+"?)(?P<colon>\s*+:)?|(?P<open>[\[{])|(?P<close>[\]}])')


def _render_string(message: Message, source: str) -> str:
    if not message.is_changed:
        return source
    text = json.dumps(message.render_text(), ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate stays an escape sequence


class JsonDocument(TextDocument):
    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        depth, values = 0, []
        for token in _TOKEN.finditer(self.source):
            depth += bool(token["open"]) - bool(token["close"])
            self.check_depth(depth, token.start())
            if token.lastgroup == "string":
                values.append(token)
        try:
            json.loads(self.source, parse_int=str)
        except json.JSONDecodeError as error:
            self.raise_error(f"line {error.lineno}", f"invalid JSON at column {error.colno} ({error.msg})")
        for token in values:
            message = Message(self, [json.loads(token[0])], self.get_location(token.start()))
            self.replace_range(*token.span(), partial(_render_string, message, token[0]))
