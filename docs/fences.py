"""For the reference: show each doctest as code, which Markdown would take for a quotation."""

import re

import griffe


class Fences(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", r"```pycon\n\g<0>\n```", obj.docstring.value
            )
